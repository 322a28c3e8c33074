"""The ledger's machines, shared accounts and checkpoints, and a run's attachment to it."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chio_sandbox.errors import ChioError, LedgerLost, StateError
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.fleet import Machine, is_shared
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.store.fleet import Checkpoint, FleetStore
from chio_sandbox.store.postgres.database import PATIENCE_SECONDS, LedgerDatabase
from chio_sandbox.store.postgres.follower import Follower
from chio_sandbox.store.sqlite.registry import account_of, put_account

_NOW = "extract(epoch FROM clock_timestamp())::float8"
_MACHINES = "SELECT key, name, joined_at, removed_at FROM machines"
_CHECKPOINTS = f"SELECT {', '.join(Checkpoint._fields)} FROM checkpoints"
_HEALTH = """
SELECT current_setting('server_version'), sum(numbackends)::int, current_setting('max_connections'),
current_setting('fsync') FROM pg_stat_database"""
_RECORDING = """
INSERT INTO checkpoints SELECT ?, key, ?, ?, ? FROM machines WHERE key = ? AND removed_at IS NULL
AND NOT EXISTS (SELECT FROM checkpoints WHERE run = ? AND machine = key AND is_last) ON CONFLICT DO NOTHING"""


class Charge(NamedTuple):
    run: str
    fork: str | None
    amount: int  # nano-dollars, with its open holds


class PostgresFleet(FleetStore):
    def __init__(self, database: LedgerDatabase, announce_here: Callable[[], None]) -> None:
        self.database, self.follower, self._announce_here = database, Follower(database), announce_here

    @contextmanager
    def following(self, token: Json, say: Callable[[str], None]) -> Iterator[None]:
        """For the whole of a run. Enter it before the supervisor is confined, since the link must not be."""
        if is_shared(str(token.get("id"))):
            self.follower.start()
        try:
            yield
        finally:
            self.follower.stop()
            if lost := self.follower.last_loss:
                until = "the end, and open holds stay charged" if self.follower.loss else "it was back"
                say(f"{lost.cause}, so after {PATIENCE_SECONDS} s all calls were refused until {until}; {lost.remedy}")

    @contextmanager
    def announced(self, subject: str) -> Iterator[None]:
        """A change that live runs must learn of. The one lock keeps the numbers in the order of the commits."""
        with self.database.transaction("changes"):
            yield
            self.database.write("INSERT INTO changes SELECT coalesce(max(number), 0) + 1, ? FROM changes", subject)
        self._announce_here()

    def now(self) -> float:
        return float(self.database.rows(f"SELECT {_NOW}")[0][0])

    def machine(self, key: str) -> Machine | None:
        if lost := self.follower.loss:
            raise LedgerLost(lost.cause, lost.remedy)
        return next((Machine(*row) for row in self.follower.rows(f"{_MACHINES} WHERE key = ?", key)), None)

    def machines(self) -> list[Machine]:
        return [Machine(*row) for row in self.database.rows(f"{_MACHINES} ORDER BY rowid")]

    def join(self, key: str, name: str) -> None:
        with self.announced(key):
            self.database.write(f"INSERT INTO machines VALUES (?, ?, floor({_NOW})) ON CONFLICT DO NOTHING", key, name)

    def remove(self, key: str) -> None:
        sql = f"UPDATE machines SET removed_at = floor({_NOW}) WHERE key = ? AND removed_at IS NULL"
        with self.announced(key):
            self.database.write(sql, key)

    def shared_account(self, key: str) -> Account | None:
        return account_of(self.follower.rows, key)

    def share_account(self, key: str, account: Account) -> None:
        with self.announced(key):
            put_account(self.database, key, account)

    def record(self, checkpoints: Collection[Checkpoint]) -> None:
        if checkpoints:
            with self.database.transaction(min(each.run for each in checkpoints)):
                for run, machine, receipts, head, is_last in checkpoints:
                    self.database.write(_RECORDING, run, receipts, head, is_last, machine, run)

    def stand_by(self) -> None:
        """Start the link for `offer`, before the supervisor is confined. It connects to nothing yet."""
        with self.database.lock, suppress(ChioError):
            self.database.ask("rest")

    def offer(self, run: str, key: str, receipts: int, head: str) -> None:
        """Record the end of a run that doesn't need the server. It is tried once, and a failure is no fault."""
        self.database.is_serving = True
        with suppress(ChioError):
            self.record([Checkpoint(run, key, receipts, head, True)])

    def checkpoints_of(self, run: str) -> list[Checkpoint]:
        return self._checkpoints("run", run)

    def checkpoints_by(self, machine: str) -> list[Checkpoint]:
        return self._checkpoints("machine", machine)

    def charges(self, root_id: str) -> list[Charge]:
        """For each run, on any machine, that has drawn on the grant or a child of it."""
        rows = self.database.rows("SELECT run, fork, charged FROM leases WHERE root = ? ORDER BY run", root_id)
        return [Charge(*row) for row in rows]

    def described(self, key: str) -> str:
        """For `doctor`, on the machine with that key."""
        ((version, used, limit, fsync),) = self.database.rows(_HEALTH)
        if fsync != "on":
            raise StateError(
                f"the ledger at {self.database.address.name} has fsync off, so a power cut could free spent money",
                "turn it on in postgresql.conf",
            )
        machine, started = self.machine(key), time.monotonic()
        ahead, waited = self.now() - time.time(), time.monotonic() - started
        standing = f"is {machine.name}" if machine else "has not joined: run 'chioctl fleet join'"
        standing = "was removed" if machine and machine.removed_at else standing
        clock = f"; its clock is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} ours" * (abs(ahead) > 2)
        return (
            f"PostgreSQL {version.split()[0]} at {self.database.address.name} answers in {waited * 1000:.0f} ms, "
            f"with {used} of {limit} connections in use{clock}; this machine {standing}"
        )

    def _checkpoints(self, column: str, value: str) -> list[Checkpoint]:
        rows = self.database.rows(f"{_CHECKPOINTS} WHERE {column} = ? ORDER BY run, receipts, is_last", value)
        return [Checkpoint(*row) for row in rows]
