"""An open state directory: this machine's keys and records, and the back end that holds the shared state."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.receipts.signing import Signer
from chio_sandbox.store import keys, spare
from chio_sandbox.store.interfaces import SharedState
from chio_sandbox.store.sqlite.database import Database
from chio_sandbox.store.sqlite.host_state import HostState
from chio_sandbox.store.sqlite.shared_state import SqliteState
from chio_sandbox.store.state_dir import StateDir

if TYPE_CHECKING:
    from chio_sandbox.store.postgres.fleet import PostgresFleet


class Store:
    def __init__(self, directory: StateDir, *, may_use_spare: bool = True) -> None:
        """A run may not use the spare disk space, since it would never give it back."""
        directory.create()
        self.directory = directory
        self._has_spare = may_use_spare and spare.release(directory)
        self._database = Database(directory.database, was_used=os.path.lexists(directory.kernel_key))
        self._signers: dict[str, Signer] = {}
        self.host = HostState(self._database)
        self.agents = self.host.agents
        self.fleet: PostgresFleet | None = None
        shared = self._choose_back_end()
        self.registry, self.runs, self.is_live = shared.registry, shared.runs, shared.liveness.is_live
        self.ledger, self.approvals, self._close_shared = shared.ledger, shared.approvals, shared.close
        if not self._has_spare:
            spare.hold(directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close_shared()
        self._database.close()
        if self._has_spare:
            spare.hold(self.directory)

    def _choose_back_end(self) -> SharedState:
        """Only the environment names a ledger, so that no file in a project can."""
        if not (url := os.environ.get("CHIO_LEDGER")):
            return SqliteState(self._database, self.directory)
        from chio_sandbox.store.postgres.shared_state import PostgresState

        shared = PostgresState(url, self._database, self.directory, self.host)
        self.fleet = shared.fleet
        return shared

    def check_integrity(self) -> None:
        self._database.check_integrity()

    def limit_waits(self, seconds: float) -> None:
        """How long to wait for another process's lock before failing."""
        self._database.patience = seconds
        if self.fleet:
            self.fleet.database.is_serving = False

    def limit_call_waits(self, seconds: float) -> None:
        """How long a worker's call waits for that lock before BusyError asks for another try."""
        self._database.brief_patience = seconds
        if self.fleet:
            self.fleet.database.is_serving = True

    def wait_until_unlocked(self) -> None:
        with self._database.transaction():
            pass
        if self.fleet:
            self.fleet.database.wait_until_reachable()

    def kernel_signer(self) -> Signer:
        """A key is made only for a new store: a fresh one would silently disown every earlier receipt."""
        return self._pinned_signer("kernel_key", self.directory.kernel_key, must_exist=self.directory.has_logs)

    def agent_signer(self, agent: str) -> Signer:
        """An agent keeps its key, since grants and receipts know it by nothing else."""
        return self._pinned_signer(f"agent_key:{agent}", self.directory.agent_key(agent), must_exist=lambda: False)

    def _pinned_signer(self, setting: str, path: str, *, must_exist: Callable[[], bool]) -> Signer:
        if setting in self._signers:
            return self._signers[setting]
        known = self.host.setting(setting)
        signer = (keys.load if known or must_exist() else keys.load_or_create)(path)
        if known is None:
            self.host.set_once(setting, signer.public_key)
        elif known != signer.public_key:
            raise StateError(
                f"{path}: not the key that this directory's receipts name",
                "restore the original, or set CHIO_HOME to a new directory",
            )
        self._signers[setting] = signer
        return signer
