"""Receipts, and the history that holds them."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypedDict, Unpack

from chio_sandbox.api.arguments import Path
from chio_sandbox.api.people import Agent, name_of
from chio_sandbox.api.typecheck import checked
from chio_sandbox.diagnostics.describe import table
from chio_sandbox.errors import StateError
from chio_sandbox.ids import shortened
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.receipts import receipt_format
from chio_sandbox.records import log_reader, query
from chio_sandbox.records.exporting import is_covered
from chio_sandbox.records.listed_receipt import ListedReceipt, RunFacts
from chio_sandbox.records.recovery import recover
from chio_sandbox.records.times import When
from chio_sandbox.records.verify import verification
from chio_sandbox.store.commands import Commands
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store


class Receipt:
    """One signed decision. Its members are as the log has them; `verifies` says whether they can be believed."""

    def __init__(
        self, line: bytes, listed: ListedReceipt, facts: RunFacts, kernel_key: str, commands: Commands
    ) -> None:
        listed = listed.with_words_from(commands)
        self._line, self._listed, self._kernel_key = line, listed, kernel_key
        self.id: str = listed.id
        self.run: str = listed.metadata.run
        self.number: int = listed.metadata.seq
        self.agent: str = listed.metadata.agent
        self.user: str = facts.user  # these four are the run's, from its launch receipt
        self.machine: str = facts.machine
        self.project: str = facts.project
        self.labels: dict[str, str] = dict(facts.labels)
        self.grant_id: str = listed.capability_id
        self.operation: str = listed.operation  # read, write, invoke, connect, settle, launch, exec, delegate, exit
        self.resource: str = listed.resource  # such as /workspace/src/app.py or /models/default
        self.outcome: str = listed.decision.verdict  # allow or deny
        self.reason: str | None = paths.from_wire(listed.decision.reason) or None
        self.guard: str | None = listed.decision.guard or None
        self.is_routine: bool = listed.metadata.routine  # a refusal that isn't news, as of a search for settings

    @property
    def path(self) -> str | None:
        """The resource, if it is a file."""
        return self.resource if self._listed.tool_server == "fs" else None

    @property
    def command(self) -> list[str] | None:
        """Of a launch, an exec or a delegation. It comes from the state directory: `wire` has only its hash."""
        return self._listed.command or None

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self._listed.timestamp, UTC)

    @property
    def wire(self) -> dict[str, Any]:
        """In Chio's wire format."""
        return dict(json.loads(self._line))

    def verifies(self) -> bool:
        """Whether it is intact, and signed by this state directory's kernel."""
        return receipt_format.inspect(self.wire, [self._kernel_key]).ok

    def describe(self) -> str:
        wire = self.wire
        signer = "your kernel" if wire.get("kernel_key") == self._kernel_key else "another kernel"
        holds = "signature verifies" if self.verifies() else "SIGNATURE DOES NOT VERIFY"
        rows = {
            "receipt": shortened(f"rcpt-{self.id}"),
            "request": f"{self.agent} {self.operation} {self._listed.subject}",
            "verdict": f"{self.outcome}: {self.reason}" if self.reason else self.outcome,
            "grant": shortened(self.grant_id),
            "policy": f"sha256 {shortened(str(wire.get('policy_hash')))}",
            "signed": f"{signer} {shortened(str(wire.get('kernel_key')))}, {holds}",
        }
        return "\n".join(table((label, [text]) for label, text in rows.items()))

    def __repr__(self) -> str:
        return f"<Receipt {self.outcome} {self.operation} {self.resource!r}>"


class RunFilters(TypedDict, total=False):
    """As those of `chioctl runs`. A timedelta is that long ago, and a label whose value is None may have any."""

    since: When | None
    until: When | None
    on: When | None
    user: str | None
    labels: Mapping[str, str | None] | None


@checked
class History:
    """The receipts of some runs: a computer's, a fork's, or one run's with its sub-workers'."""

    def __init__(self, state: StateDir, runs: Callable[[Store], list[str]]) -> None:
        self._state = state
        self._runs = runs

    def runs(self, **filters: Unpack[RunFilters]) -> list[str]:
        """Their ids, oldest first."""
        wanted = query.checked(**filters, dashes="")
        with Store(self._state) as store:
            runs = self._runs(store)
            return [run for run in runs if is_covered(store, run, wanted)]

    def receipts(
        self,
        *,
        outcome: str | None = None,
        agent: Agent | str | None = None,
        path: Path | None = None,
        run: str | None = None,
        routine: bool = False,
        did: str | None = None,
        **filters: Unpack[RunFilters],
    ) -> list[Receipt]:
        """Oldest first. `path` may be any resource. With `routine`, also the refusals that aren't news."""
        top, activities = None if path is None else os.fspath(path), () if did is None else (did,)
        wanted = query.checked(**filters, agent=name_of(agent), outcome=outcome, path=top, did=activities, dashes="")
        return [receipt for receipt in self._matching(run, wanted) if routine or not receipt.is_routine]

    def verify(self) -> None:
        """Raises StateError, naming the place, unless every log is untouched, and whole or still being written."""
        with Store(self._state) as store:
            for run in self._runs(store):
                is_live = store.is_live(run)
                key = None if store.fleet and not is_live else store.kernel_signer().public_key  # None asks the ledger
                (verdict,) = verification.check_file(self._state.log(run), key, state=self._state)
                if verdict.run not in (None, run):
                    raise StateError(f"{verdict.log}: this is the log of run {verdict.run}", "restore the right one")
                if verdict.problem and not (is_live and verdict.status == "unfinished"):
                    raise StateError(f"{verdict.log}: {verdict.problem}", f"'chioctl verify --run {run}' says more")

    def _matching(self, only: str | None, wanted: query.Query) -> Iterator[Receipt]:
        with Store(self._state) as store:
            runs, key = [run for run in self._runs(store) if only in (None, run)], store.kernel_signer().public_key
            for run in runs:
                recover(store, run)
            runs = [run for run in runs if is_covered(store, run, wanted)]
        for run in runs:
            commands, matches, facts = Commands(self._state, run), wanted.matcher(), None
            with suppress(FileNotFoundError):  # the run has yet to start its log, or it was pruned
                for line, listed in log_reader.receipts(self._state.log(run)):
                    facts = facts or listed.run_facts
                    if matches(listed):
                        yield Receipt(line, listed, facts, key, commands)
