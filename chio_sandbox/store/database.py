"""Grants, runs, call counts and trusted files, in SQLite. No SQL leaves this module."""

import fcntl
import os
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from chio_sandbox.kernel.errors import StateError

# Entry N takes a database from version N to N + 1. Released entries never change.
_MIGRATIONS = (
    (
        "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
        "CREATE TABLE grants (id TEXT PRIMARY KEY, token TEXT NOT NULL)",
        "CREATE TABLE counts (counter TEXT PRIMARY KEY, used INTEGER NOT NULL)",
        "CREATE TABLE trusted_files (path BLOB PRIMARY KEY, sha256 TEXT NOT NULL)",
        "CREATE TABLE writable_paths (path BLOB PRIMARY KEY)",
        "CREATE TABLE workspaces (path BLOB PRIMARY KEY)",
        """CREATE TABLE runs (
               number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, agent TEXT NOT NULL,
               grant_id TEXT NOT NULL REFERENCES grants, started_at INTEGER NOT NULL,
               receipts INTEGER, head TEXT)""",
    ),
)
_SMALLEST_PAGE = 512


class RunRecord(NamedTuple):
    id: str
    agent: str
    receipts: int | None  # these two are None until the run has sealed its log
    head: str | None


class Past(NamedTuple):
    """Host paths of earlier runs."""

    workspaces: frozenset[str]
    writable: frozenset[str]  # a link under one may be a worker's, whichever workspace a later run has


class Database:
    def __init__(self, path: str, *, was_used: bool = False) -> None:
        """`was_used` says that an empty file is one that lost its content, not one that never had any."""
        self._path = path
        with self._explained():
            # SQLite does not wait its turn when several processes switch a new file to WAL mode.
            folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                if os.path.lexists(path):
                    self._check_size(was_used)
                else:
                    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
                self._db = sqlite3.connect(path, timeout=30, isolation_level=None)
                try:
                    self._migrate()
                except BaseException:
                    self._db.close()
                    raise
            finally:
                os.close(folder)

    def close(self) -> None:
        self._db.close()

    def setting(self, name: str) -> str | None:
        value: str | None = self._one("SELECT value FROM settings WHERE name = ?", name)
        return value

    def set_once(self, name: str, value: str) -> None:
        self._run("INSERT OR IGNORE INTO settings VALUES (?, ?)", name, value)

    def used(self, counter: str) -> int:
        return self._one("SELECT used FROM counts WHERE counter = ?", counter) or 0

    def take(self, caps: Mapping[str, int]) -> bool:
        with self._transaction():
            if any(self.used(counter) >= cap for counter, cap in caps.items()):
                return False
            for counter in caps:
                self._run(
                    "INSERT INTO counts VALUES (?, 1) ON CONFLICT (counter) DO UPDATE SET used = used + 1", counter
                )
        return True

    def trusted_hash(self, path: str) -> str | None:
        digest: str | None = self._one("SELECT sha256 FROM trusted_files WHERE path = ?", os.fsencode(path))
        return digest

    def trust(self, path: str, digest: str) -> None:
        self._run("INSERT OR REPLACE INTO trusted_files VALUES (?, ?)", os.fsencode(path), digest)

    def distrust(self, path: str) -> None:
        self._run("DELETE FROM trusted_files WHERE path = ?", os.fsencode(path))

    def note_places(self, workspace: str, writable: Iterable[str]) -> None:
        self._run("INSERT OR IGNORE INTO workspaces VALUES (?)", os.fsencode(workspace))
        for path in writable:
            self._run("INSERT OR IGNORE INTO writable_paths VALUES (?)", os.fsencode(path))

    def past(self) -> Past:
        tables = (self._run(f"SELECT path FROM {table}") for table in ("workspaces", "writable_paths"))
        return Past(*(frozenset(os.fsdecode(path) for (path,) in rows) for rows in tables))

    def begin_run(self, run: str, agent: str, grant_id: str, token: str, now: int) -> None:
        with self._transaction():
            self._run("INSERT OR IGNORE INTO grants VALUES (?, ?)", grant_id, token)
            self._run(
                "INSERT INTO runs (id, agent, grant_id, started_at) VALUES (?, ?, ?, ?)",
                run,
                agent,
                grant_id,
                now,
            )

    def finish_run(self, run: str, receipts: int, head: str | None) -> None:
        self._run("UPDATE runs SET receipts = ?, head = ? WHERE id = ?", receipts, head, run)

    def runs(self) -> list[RunRecord]:
        """Oldest first."""
        return [RunRecord(*row) for row in self._run("SELECT id, agent, receipts, head FROM runs ORDER BY number")]

    def check_integrity(self) -> None:
        if (result := self._one("PRAGMA quick_check(1)")) != "ok":
            raise self._damaged(result)

    def _check_size(self, was_used: bool) -> None:
        # SQLite would take the shortest stumps for a new database, and read zeros for the rest of a cut page.
        size = os.stat(self._path).st_size
        if os.path.isfile(self._path) and (size % _SMALLEST_PAGE or (was_used and not size)):
            raise self._damaged("it was cut short, or is no database")

    def _migrate(self) -> None:
        version = self._one("PRAGMA user_version")
        if version > len(_MIGRATIONS):
            raise StateError(f"{self._path}: made by a newer chio-sandbox (version {version}); upgrade this one")
        if version < 0 or (version == 0 and self._one("SELECT count(*) FROM sqlite_master")):
            raise self._damaged("its tables are not chio-sandbox's")
        self._run("PRAGMA synchronous = NORMAL")
        if version < len(_MIGRATIONS):
            self._run("PRAGMA journal_mode = WAL")
            with self._transaction():
                for statements in _MIGRATIONS[version:]:
                    for statement in statements:
                        self._run(statement)
                self._run(f"PRAGMA user_version = {len(_MIGRATIONS)}")

    def _run(self, sql: str, *values: object) -> list[Any]:
        with self._explained():
            return self._db.execute(sql, values).fetchall()

    def _one(self, sql: str, *values: object) -> Any:
        rows = self._run(sql, *values)
        return rows[0][0] if rows else None

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._run("BEGIN IMMEDIATE")
        with self._explained(), self._db:
            yield

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:  # SQLite's own message quoted the damage
            raise self._damaged("it holds text that is not UTF-8") from None
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(error) from None
            raise StateError(
                f"{self._path}: can't use the database ({_brief(error)}); check its permissions and the free disk space"
            ) from None

    def _damaged(self, detail: object) -> StateError:
        return StateError(
            f"{self._path}: the database is damaged ({_brief(detail)}); restore it, or move it aside to start a new "
            "one (keys and receipt logs are separate files)"
        )


def _brief(detail: object) -> str:
    """SQLite's messages can run over several lines and quote damaged bytes."""
    return "".join(char if char.isprintable() else " " for char in str(detail)[:200])
