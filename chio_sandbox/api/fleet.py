"""The machines that share a ledger."""

import os

from chio_sandbox.admin import manage_fleet, manage_grants
from chio_sandbox.api.arguments import Path
from chio_sandbox.api.people import Agent, name_of
from chio_sandbox.api.typecheck import checked
from chio_sandbox.errors import AuthorityError
from chio_sandbox.kernel.fleet import Machine
from chio_sandbox.records.verify import verification
from chio_sandbox.records.verify.verdict import LogVerdict
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store


@checked
class Fleet:
    """Those of the ledger that $CHIO_LEDGER names. `state` stands in for $CHIO_HOME."""

    def __init__(self, state: Path | None = None) -> None:
        self._state = manage_grants.own_state() if state is None else StateDir(os.fspath(state))

    @property
    def has_ledger(self) -> bool:
        with Store(self._state) as store:
            return store.fleet is not None

    @property
    def this_machine(self) -> Machine | None:
        """None with no ledger, or if it has never joined. One that was removed has a `removed_at`."""
        with Store(self._state) as store:
            return store.fleet.machine(store.kernel_signer().public_key) if store.fleet else None

    def join(self, name: str) -> Machine:
        return manage_fleet.join(self._state, name)

    def hosts(self) -> list[Machine]:
        """Oldest first, with those that were removed."""
        return manage_fleet.machines(self._state)[0]

    def remove(self, name: str, *, by: Agent | str | None = None) -> None:
        manage_grants.remove_machine(self._state, name, name_of(by))

    def verify(self, path: Path) -> list[LogVerdict]:
        """A log or a bundle, from this machine or a joined one. Raises AuthorityError unless each log is whole."""
        verdicts = list(verification.check_file(os.fspath(path), None, state=self._state))
        for verdict in verdicts:
            if verdict.status != "ok":
                raise AuthorityError(f"{verdict.log} is {verdict.status}: {verdict.problem}", "ask for a new copy")
        return verdicts
