"""The runs, and the record of those that were removed."""

import os
import time
from collections.abc import Collection

from msgspec.structs import asdict, replace

from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.store.interfaces import GrantStore, Removal, RunRecord, RunStatus, RunStore
from chio_sandbox.store.sqlite.database import Database
from chio_sandbox.store.sqlite.deferred_writes import DeferredWrites

# SQLite's own choice would use a removed run's number again.
_NEXT_NUMBER = "1 + max(ifnull((SELECT max(number) FROM runs), 0), ifnull((SELECT max(number) FROM removals), 0))"


class SqliteRuns(RunStore):
    def __init__(self, database: Database, deferred: DeferredWrites, registry: GrantStore) -> None:
        self._db, self._deferred, self._registry = database, deferred, registry
        self._progress: dict[str, tuple[int, int, int]] = {}
        self._next_progress_at = 0.0

    def begin(self, run: RunStatus, own_grant: Json | None = None) -> None:
        stored = {**asdict(run), "computer": run.computer and os.fsencode(run.computer)}
        sql = f"INSERT INTO runs (number, {', '.join(stored)}) VALUES ({_NEXT_NUMBER}, {', '.join('?' * len(stored))})"
        with self._db.transaction():
            if own_grant:
                self._registry.register(own_grant)
            self._db.rows(sql, *stored.values())

    def note_progress(self, run: str, counts: tuple[int, int, int]) -> None:
        if counts != self._progress.get(run, (0, 0, 0)) and time.monotonic() >= self._next_progress_at:
            with self._db.transaction(patience=0):
                self._db.rows("UPDATE runs SET allowed = ?, refused = ?, spent = ? WHERE id = ?", *counts, run)
            self._progress[run] = counts
            if not self._db.is_in_wal_mode:  # each commit then waits for the disk
                self._next_progress_at = time.monotonic() + 1

    def finish(self, run: str, receipts: int, head: str | None, counts: tuple[int, int, int] = (0, 0, 0)) -> None:
        self._deferred.write("finished", run, receipts, head, *counts)

    def records(self) -> list[RunRecord]:
        return [RunRecord(*row) for row in self._db.rows("SELECT id, agent, receipts, head FROM runs ORDER BY number")]

    def status_of(self, run: str) -> RunStatus | None:
        return next(iter(self._statuses("id = ?", run)), None)

    def unsealed(self) -> list[RunStatus]:
        return self._statuses("receipts IS NULL")

    def on_computer(self, computer: str) -> list[RunStatus]:
        return self._statuses("computer = ?", os.fsencode(computer))

    def under_grant(self, grant_id: str) -> list[RunStatus]:
        return self._statuses("grant_id = ?", grant_id)

    def subworkers_of(self, run: str) -> list[RunStatus]:
        return self._statuses("parent = ?", run)

    def finished_own_grants(self) -> set[str]:
        return {grant_id for (grant_id,) in self._db.rows("SELECT grant_id FROM runs WHERE issued AND receipts")}

    def dead_grants(self, without_runs: Collection[str], now: float, before: float) -> list[str]:
        from chio_sandbox.store import retention

        rows = self._db.rows("SELECT id, parent, expires_at, revoked_at FROM grants ORDER BY rowid")
        grants = {grant_id: retention.GrantTerm(*rest) for grant_id, *rest in rows}
        return retention.dead_grants(grants, self._statuses("1"), without_runs, now, before)

    def remove(self, runs: Collection[str], now: float, before: float, was_asked: bool) -> list[str]:
        with self._db.transaction():  # so that no run begins under a grant between the look and the removal
            grants = self.dead_grants(runs, now, before)
            for run in runs:
                stored = self._db.rows("SELECT receipts, number FROM runs WHERE id = ?", run)
                receipts, number = stored[0] if stored else (None, None)
                sql = "INSERT OR IGNORE INTO removals VALUES (?, ?, ?, ?, ?)"
                self._db.rows(sql, run, receipts, int(now), was_asked, number)
                for table, column in (("holds", "run"), ("questions", "run"), ("runs", "id")):
                    self._db.rows(f"DELETE FROM {table} WHERE {column} = ?", run)
            for grant in grants:
                self._db.rows("DELETE FROM counts WHERE counter >= ? AND counter < ?", f"{grant}#", f"{grant}$")
                self._db.rows("DELETE FROM grants WHERE id = ?", grant)
        return grants

    def removals(self) -> list[Removal]:
        rows = self._db.rows(f"SELECT {', '.join(Removal.__struct_fields__)} FROM removals ORDER BY run")
        return [Removal(*row) for row in rows]

    def numbered(self, first: int, others: Collection[int]) -> dict[int, RunRecord | Removal]:
        where = f"WHERE number >= ?1 OR number IN ({', '.join(f'{number:d}' for number in others)})"
        rows = self._db.rows(  # one statement, so that a run which is removed meanwhile is in one of the two
            f"SELECT number, 1, id, agent, receipts, head FROM runs {where} UNION ALL "
            f"SELECT number, 0, {', '.join(Removal.__struct_fields__)} FROM removals {where} ORDER BY 1",
            first,
        )
        return {number: RunRecord(*row) if is_stored else Removal(*row) for number, is_stored, *row in rows}

    def _statuses(self, condition: str, *values: object) -> list[RunStatus]:
        sql = f"SELECT {', '.join(RunStatus.__struct_fields__)} FROM runs WHERE {condition} ORDER BY number"
        runs = (RunStatus(*row) for row in self._db.rows(sql, *values))
        return [replace(run, computer=run.computer and os.fsdecode(run.computer)) for run in runs]
