"""Counts of calls, money spent and held, and the proofs that have been used."""

from collections.abc import Callable, Collection
from contextlib import suppress

from chio_sandbox.errors import BusyError
from chio_sandbox.kernel.interfaces import Balances, Ledger, Reservation
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.store.interfaces import Liveness
from chio_sandbox.store.sqlite.database import Database, Sql

_PRUNE_SECONDS = 600
USED = "SELECT used FROM counts WHERE counter = ?"


class SqliteLedger(Ledger):
    def __init__(self, database: Database, liveness: Liveness, run: str) -> None:
        self._db, self._liveness, self._run = database, liveness, run
        self._prune_at = 0

    def used(self, counter: str) -> int:
        return self._db.one(USED, counter) or 0

    def sharers(self, parent_id: str, now: int) -> list[Json]:
        # A killed coordinator takes its sub-workers along, but can't revoke their grants.
        sql = "SELECT token, run FROM grants WHERE parent = ? AND share > 0 AND revoked_at IS NULL AND expires_at > ?"
        rows = self._db.rows(sql, parent_id, now)
        return [self._db.parsed(token) for token, run in rows if run is None or self._liveness.is_live(run)]

    def is_held(self, counter: str, but_for: Collection[str]) -> bool:
        holds = self._db.rows("SELECT counter, run, id FROM holds")
        left_out = {(run, hold) for name, run, hold in holds if name in but_for}
        for run in {run for name, run, hold in holds if name == counter and (run, hold) not in left_out}:
            if run == self._run or self._liveness.is_live(run):
                return True
            with suppress(BusyError), self._db.transaction(patience=0):
                self._db.rows("DELETE FROM holds WHERE run = ?", run)  # it crashed, and so its holds stay charged
        return False

    def reserve(self, root_id: str, hold_id: str, fit: Callable[[Balances], Reservation | None]) -> Reservation | None:
        with self._db.briefly():  # SQLite has one lock for all roots
            if (reservation := fit(self)) is not None:
                enter(self._db, self._run, hold_id, reservation)
        return reservation

    def settle(self, root_id: str, hold_id: str, reservation: Reservation, cost: int) -> None:
        with self._db.briefly():
            for counters, refund in reservation.refunds(cost):
                _add(self._db, counters, -refund)
            self._db.rows("DELETE FROM holds WHERE run = ? AND id = ?", self._run, hold_id)

    def use_nonce(self, nonce: str, until: int, now: int) -> bool:
        with self._db.briefly():
            if now >= self._prune_at:
                self._prune_at = now + _PRUNE_SECONDS
                self._db.rows("DELETE FROM nonces WHERE until < ?", now - _PRUNE_SECONDS)
            return self._db.changed("INSERT OR IGNORE INTO nonces VALUES (?, ?)", nonce, until)


def enter(database: Sql, run: str, hold_id: str, reservation: Reservation) -> None:
    for counters, amount in ((reservation.calls, 1), *reservation.parts):
        _add(database, counters, amount)
    for counter in reservation.budgets:
        database.write("INSERT INTO holds VALUES (?, ?, ?)", counter, run, hold_id)


def _add(database: Sql, counters: Collection[str], amount: int) -> None:
    sql = "INSERT INTO counts VALUES (?, ?) ON CONFLICT (counter) DO UPDATE SET used = counts.used + excluded.used"
    for counter in counters:
        database.write(sql, counter, amount)
