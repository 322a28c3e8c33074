"""The SQLite back end, which serves the processes of one state directory."""

from collections.abc import Callable

from chio_sandbox.kernel.interfaces import Ledger
from chio_sandbox.store.interfaces import Question, SharedState
from chio_sandbox.store.logs import LogLocks
from chio_sandbox.store.sqlite.approval_queue import SqliteApprovals
from chio_sandbox.store.sqlite.database import Database
from chio_sandbox.store.sqlite.deferred_writes import DeferredWrites
from chio_sandbox.store.sqlite.ledger import SqliteLedger
from chio_sandbox.store.sqlite.registry import SqliteRegistry
from chio_sandbox.store.sqlite.runs import SqliteRuns
from chio_sandbox.store.state_dir import StateDir


class SqliteState(SharedState):
    def __init__(self, database: Database, directory: StateDir) -> None:
        self._db = database
        self._deferred = deferred = DeferredWrites(database)
        self.liveness = LogLocks(directory)
        self.registry = self._registry = SqliteRegistry(database, deferred, directory.changes)
        self.runs = SqliteRuns(database, deferred, self.registry)
        deferred.enter_notes()

    def ledger(self, run: str = "") -> Ledger:
        return SqliteLedger(self._db, self.liveness, run)

    def approvals(self, run: str = "", on_asking: Callable[[Question], None] = lambda _: None) -> SqliteApprovals:
        return SqliteApprovals(self._db, self.liveness, run, on_asking)

    def close(self) -> None:
        self._registry.close()
