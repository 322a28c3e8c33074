"""Counts of calls, and money spent and held, in PostgreSQL.

Only its own run gives a hold back. A lease says just whether that run may yet do so, and whether its shares last.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from chio_sandbox.errors import BusyError, LedgerLost
from chio_sandbox.kernel.interfaces import Balances, Reservation
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.store.postgres import pulse, schema
from chio_sandbox.store.postgres.database import LedgerDatabase
from chio_sandbox.store.sqlite.ledger import USED, enter

_Query = tuple[str, tuple[object, ...]]

_SHARERS = """
SELECT token, expires_at, run, site FROM grants LEFT JOIN leases USING (run)
WHERE parent = ? AND share > 0 AND revoked_at IS NULL AND (run IS NULL OR until > now()) ORDER BY rowid"""
_HOLDERS = """
SELECT DISTINCT run, site FROM holds hold JOIN leases USING (run) WHERE counter = ? AND until > now() AND NOT EXISTS (
    SELECT FROM holds WHERE run = hold.run AND id = hold.id AND counter = ANY(string_to_array(?, ' ')))"""
_LEASING = f"""
INSERT INTO leases VALUES (?, ?, ?, ?, {schema.LEASE_END}, ?, ?) ON CONFLICT (run) DO UPDATE SET site = excluded.site,
until = excluded.until, last_hold = coalesce(excluded.last_hold, leases.last_hold),
charged = leases.charged + excluded.charged"""
_IS_OPEN = "EXISTS (SELECT FROM holds WHERE run = ? AND id = ?)"
_WAS_ENTERED = "EXISTS (SELECT FROM leases WHERE run = ? AND last_hold = ?)"
_SECONDS_FOR_A_GLANCE = 0.1
_MAX_QUERIES = 256


class Site(NamedTuple):
    """This machine's runs, of which we know more than their leases say."""

    name: str
    is_live: Callable[[str], bool]
    fork_of: Callable[[str], str | None]


class _Balances(Balances):
    """`read` returns None if the ledger can't be asked just now."""

    def __init__(self, database: LedgerDatabase, site: Site, run: str, read: Callable[[_Query], Any]) -> None:
        self._db, self._site, self._run, self._read = database, site, run, read

    def used(self, counter: str) -> int:
        return next((used for (used,) in self._read((USED, (counter,))) or ()), 0)

    def sharers(self, parent_id: str, now: int) -> list[Json]:
        rows = self._read((_SHARERS, (parent_id,))) or ()
        return [self._db.parsed(token) for token, end, run, site in rows if end > now and self._is_live(run, site)]

    def is_held(self, counter: str, but_for: Collection[str]) -> bool:
        rows = self._read((_HOLDERS, (counter, " ".join(but_for))))
        return rows is None or any(run == self._run or self._is_live(run, site) for run, site in rows)

    def _is_live(self, run: str, site: str | None) -> bool:
        return site != self._site.name or self._site.is_live(run)


class PostgresLedger(_Balances):
    def __init__(self, database: LedgerDatabase, site: Site, run: str) -> None:
        super().__init__(database, site, run, self._glance)
        self._fork = site.fork_of(run)
        self._queries: dict[_Query, None] = {}  # a call asks what the last one did, so all go in one round trip
        self._glanced: dict[_Query, Any] = {}
        self._glance_until = 0.0
        self._doubt: tuple[str, str, Reservation] | None = None  # a reservation whose commit got no answer

    def reserve(self, root_id: str, hold_id: str, fit: Callable[[Balances], Reservation | None]) -> Reservation | None:
        seen: dict[_Query, Any] = {}
        reservation = None

        def read(query: _Query) -> Any:
            if query not in seen:
                seen.update(self._read_with_the_usual(query))
            return seen[query]

        with self._db.lock:
            self.resolve_doubt()
            try:
                with self._db.transaction(root_id):
                    read((USED, (root_id,)))  # so the lock is ours before a commit is sent, as `resolve_doubt` needs
                    if (reservation := fit(_Balances(self._db, self._site, self._run, read))) is None:
                        self._glance_until = 0
                    else:
                        enter(self._db, self._run, hold_id, reservation)
                        self.lease(root_id, hold_id, _total(reservation.parts))
            except LedgerLost:
                self._doubt = (root_id, hold_id, reservation) if reservation else self._doubt
                raise
        return reservation

    def settle(self, root_id: str, hold_id: str, reservation: Reservation, cost: int) -> None:
        with self._db.lock:
            self.resolve_doubt()
            with self._db.transaction(root_id):
                self._give_back(hold_id, _IS_OPEN, (), list(reservation.refunds(cost)))
            self._glance_until = 0

    def lease(self, root_id: str, hold_id: str | None = None, amount: int = 0) -> None:
        self._db.write(_LEASING, self._run, root_id, self._fork, self._site.name, hold_id, amount)

    def resolve_doubt(self) -> None:
        """Its call was not admitted, so the reservation is taken back if it was entered after all."""
        if self._doubt and not self._db.is_in_transaction:
            root_id, hold_id, reservation = self._doubt
            with self._db.transaction(root_id):  # which waits for the one in doubt to end, either way
                self._give_back(hold_id, _WAS_ENTERED, reservation.calls, reservation.parts)
                self._db.write("UPDATE leases SET last_hold = NULL WHERE run = ?", self._run)
            self._doubt = None

    def _give_back(
        self, hold_id: str, condition: str, calls: Collection[str], parts: list[tuple[Collection[str], int]]
    ) -> None:
        """The transaction makes `condition` false, so it is safe to repeat."""
        write, hold = self._db.write, (self._run, hold_id)
        for counters, amount in ((calls, 1), *parts):
            if counters:
                sql = f"UPDATE counts SET used = used - ? WHERE counter = ANY(?) AND {condition}"
                write(sql, amount, list(counters), *hold)
        write(f"UPDATE leases SET charged = charged - ? WHERE run = ? AND {condition}", _total(parts), self._run, *hold)
        write(f"DELETE FROM holds WHERE run = ? AND id = ? AND {condition}", *hold, *hold)

    def _glance(self, query: _Query) -> Any:
        """Outside `reserve`, a run's reading only says whether a call is worth trying, so it may be a moment old."""
        with self._db.lock:
            if not (self._run and self._db.heard_at) or self._db.is_in_transaction:
                return self._db.rows(query[0], *query[1])
            if query not in self._glanced or pulse.now() >= self._glance_until:
                with suppress(BusyError):
                    self.resolve_doubt()
                    self._glanced = self._read_with_the_usual(query)
                    self._glance_until = pulse.now() + _SECONDS_FOR_A_GLANCE
            return self._glanced.get(query)

    def _read_with_the_usual(self, query: _Query) -> dict[_Query, Any]:
        if len(self._queries) > _MAX_QUERIES:
            self._queries.clear()
        self._queries[query] = None
        return dict(zip(self._queries, self._db.read(self._queries), strict=True))


def _total(parts: Iterable[tuple[Collection[str], int]]) -> int:
    return sum(amount for _, amount in parts)
