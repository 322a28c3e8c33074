"""The back end for CHIO_LEDGER: SQLite's, but that a shared grant, with its counters, is in PostgreSQL.

A grant's signed id says which of the two has it, and nothing is ever moved. So no setting of the variable renews a
budget or undoes a revocation. Runs, questions, consents and proofs concern one machine, and stay there.
"""

import heapq
from collections.abc import Callable, Collection
from contextlib import suppress

from chio_sandbox.errors import BusyError, LedgerLost, StateError
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel.fleet import is_shared
from chio_sandbox.kernel.interfaces import Balances, Ledger, Reservation
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.store.interfaces import GrantRecord
from chio_sandbox.store.postgres import pulse
from chio_sandbox.store.postgres.address import Address
from chio_sandbox.store.postgres.database import LedgerDatabase
from chio_sandbox.store.postgres.fleet import PostgresFleet
from chio_sandbox.store.postgres.ledger import PostgresLedger, Site
from chio_sandbox.store.sqlite.database import Database
from chio_sandbox.store.sqlite.deferred_writes import REVOKING, DeferredWrites
from chio_sandbox.store.sqlite.host_state import HostState
from chio_sandbox.store.sqlite.registry import SqliteRegistry, add_grant, grants_where, revoked_among
from chio_sandbox.store.sqlite.shared_state import SqliteState
from chio_sandbox.store.state_dir import StateDir


class PostgresState(SqliteState):
    def __init__(self, url: str, database: Database, directory: StateDir, host: HostState) -> None:
        """Connects to nothing until a shared grant is asked for."""
        address = Address(url)
        super().__init__(database, directory)
        self._writable = lambda: WorkerWritable(host.past().writable)
        self._shared = LedgerDatabase.open(address, directory.path, self._writable)
        self._site = Site(pulse.site_of(directory), self.liveness.is_live, self._fork_of)
        self._ledgers: list[PostgresLedger] = []
        self.fleet = PostgresFleet(self._shared, self._registry.announce)
        self.registry = self._routed = _Registry(database, self._deferred, directory.changes, self.fleet, self._site)

    def ledger(self, run: str = "") -> Ledger:
        shared = PostgresLedger(self._shared, self._site, run)
        if run:
            self._ledgers.append(shared)
        return _Ledger(super().ledger(run), shared)

    def close(self) -> None:
        for ledger in self._ledgers:
            with suppress(StateError):  # the reservation then stays charged
                ledger.resolve_doubt()
        with suppress(ValueError):  # it was closed before
            self._shared.users.remove(self._writable)
        self._routed.close()
        super().close()

    def _fork_of(self, run: str) -> str | None:
        return status.fork if run and (status := self.runs.status_of(run)) else None


class _Ledger(Ledger):
    def __init__(self, local: Ledger, shared: PostgresLedger) -> None:
        self._local, self._shared = local, shared

    def used(self, counter: str) -> int:
        return self._of(counter).used(counter)

    def sharers(self, parent_id: str, now: int) -> list[Json]:
        return self._of(parent_id).sharers(parent_id, now)

    def is_held(self, counter: str, but_for: Collection[str]) -> bool:
        return self._of(counter).is_held(counter, but_for)

    def reserve(self, root_id: str, hold_id: str, fit: Callable[[Balances], Reservation | None]) -> Reservation | None:
        return self._of(root_id).reserve(root_id, hold_id, fit)

    def settle(self, root_id: str, hold_id: str, reservation: Reservation, cost: int) -> None:
        self._of(root_id).settle(root_id, hold_id, reservation, cost)

    def use_nonce(self, nonce: str, until: int, now: int) -> bool:
        return self._local.use_nonce(nonce, until, now)

    def _of(self, name: str) -> Ledger | PostgresLedger:
        return self._shared if is_shared(name) else self._local


class _Registry(SqliteRegistry):
    def __init__(self, database: Database, deferred: DeferredWrites, marks: str, fleet: PostgresFleet, site: Site):
        super().__init__(database, deferred, marks)
        self._fleet, self._shared, self._site = fleet, fleet.database, site
        self._unrevoked: list[tuple[str, str, int]] = []

    def has_changed(self) -> bool:
        if self._unrevoked and self._shared.heard_at and not self._shared.is_in_transaction:  # that may be rolled back
            self.revoke(*self._unrevoked.pop(0))
        is_announced_here = super().has_changed()
        return self._fleet.follower.has_changed(is_announced_here) or is_announced_here

    def grant(self, grant_id: str) -> GrantRecord | None:
        if not is_shared(grant_id):
            return super().grant(grant_id)
        return next(iter(grants_where(self._shared, "id = ?", [grant_id], {})), None)

    def grants(self) -> list[GrantRecord]:
        shared = grants_where(self._shared, "TRUE", (), {})
        return list(heapq.merge(super().grants(), shared, key=lambda record: _age(record.token["id"])))

    def children(self, parent_id: str) -> list[GrantRecord]:
        if not is_shared(parent_id):
            return super().children(parent_id)
        return grants_where(self._shared, "parent = ?", [parent_id], {})

    def grant_ids(self, by_people: bool = False, only_local: bool = False) -> list[str]:
        sql = "SELECT id FROM grants WHERE run IS NULL OR NOT ? ORDER BY rowid"
        rows = [] if only_local else self._shared.rows(sql, by_people)
        return list(heapq.merge(super().grant_ids(by_people), (grant_id for (grant_id,) in rows), key=_age))

    def register(self, token: Json, run: str | None = None) -> None:
        if not is_shared(token["id"]):
            return super().register(token, run)
        with self._shared.transaction(token["id"]):
            return add_grant(self._shared, token, run, "ON CONFLICT DO NOTHING")

    def register_child(self, root_id: str, issue: Callable[[], Json], run: str | None = None) -> Json:
        if not is_shared(root_id):
            return super().register_child(root_id, issue, run)
        child: Json = {}
        try:
            with self._shared.transaction(root_id):
                self._shared.rows("SELECT 1")  # which takes the lock
                add_grant(self._shared, child := issue(), run)
                if run:
                    PostgresLedger(self._shared, self._site, run).lease(root_id)
        except LedgerLost:  # perhaps only the answer was lost
            with self._shared.transaction(root_id):
                if not (child and self.grant(child["id"])):
                    raise
        return child

    def revoke(self, grant_id: str, by: str, now: int) -> None:
        if not is_shared(grant_id):
            return super().revoke(grant_id, by, now)
        try:
            with self._fleet.announced(grant_id):
                self._shared.write(REVOKING, now, by, grant_id)
        except BusyError:
            if not self._shared.heard_at:  # a person must be told; a run, which is ending a sub-worker, tries again
                raise
            self._unrevoked.append((grant_id, by, now))
        return None

    def revoked(self, grant_ids: Collection[str]) -> str | None:
        shared = [each for each in grant_ids if is_shared(each)]
        found = revoked_among(self._fleet.follower.rows, shared) if shared else None
        return found or (super().revoked(grant_ids) if len(shared) < len(grant_ids) else None)


def _age(grant_id: str) -> str:
    """After its prefix, an id starts with the time."""
    return grant_id.partition("-")[2]
