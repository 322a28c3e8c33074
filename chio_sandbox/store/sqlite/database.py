"""The SQLite file: opening it, its transactions, and waiting for its lock."""

import errno
import fcntl
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from threading import RLock
from typing import Any, Protocol, TypeVar

import msgspec

from chio_sandbox.errors import BusyError, StateError
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.linux import files
from chio_sandbox.store.sqlite import schema, sharing

_PAGE = 4096
_LOCKED = "another process keeps the database locked"
_WITHOUT_LOCKS = ("SQLITE_IOERR_LOCK", "SQLITE_IOERR_RDLOCK", "SQLITE_IOERR_CHECKRESERVEDLOCK")
_SECONDS_BETWEEN_TRIES = 1  # retries at most this far apart count as one wait

_Result = TypeVar("_Result")


class Sql(Protocol):
    """What the statements that SQLite and PostgreSQL have in common need of either."""

    def rows(self, sql: str, *values: object) -> list[Any]: ...

    def write(self, sql: str, *values: object) -> None:
        """Within a transaction, it may be put off until the next read or the commit."""

    def damage(self) -> StateError:
        """What to raise for stored JSON that can't be parsed."""

    def parsed(self, text: str) -> Json:
        try:
            parsed: Json = msgspec.json.decode(text)
        except (msgspec.DecodeError, ValueError):
            raise self.damage() from None
        return parsed


class Database(Sql):
    def __init__(self, path: str, *, was_used: bool = False) -> None:
        """`was_used` says that an empty file is one that lost its content, not one that never had any."""
        self.path = path
        self.patience = 30.0  # seconds to wait for another process's lock
        self.brief_patience = math.inf  # the same for `briefly`, once there are calls that can be tried again
        self._busy_since = self._last_busy = -math.inf
        self._is_durable = False
        self._lock = RLock()
        with (
            self._explained(),
            files.closing(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)) as directory,
        ):
            # SQLite does not wait its turn when several processes switch a new file to WAL mode.
            self._patiently(lambda: fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB))
            if os.path.lexists(path):
                self._check_size(was_used)
            else:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            if may_be_shared := sharing.may_be_shared(directory):
                self._leave_wal()
            self._db = self._connect()
            try:
                self._migrate(may_be_shared)
                self.is_in_wal_mode: bool = self.one("PRAGMA journal_mode") == "wal"
            except BaseException:
                self._db.close()
                raise

    def close(self) -> None:
        self._db.close()

    def check_integrity(self) -> None:
        if (result := self.one("PRAGMA quick_check(1)")) != "ok":
            raise self._damaged(result)

    def _check_size(self, was_used: bool) -> None:
        # SQLite would take a very short file for a new database, and read zeros for the rest of a truncated page.
        size = os.stat(self.path).st_size
        if os.path.isfile(self.path) and (size % _PAGE or (was_used and not size)):
            raise self._damaged("it was cut short, or is no database")

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)

    def _leave_wal(self) -> None:
        """WAL's index is shared memory, which two machines don't share: each would overwrite the other's commits.

        While a run has the file open in that mode, this is left for a later command.
        """
        with suppress(BusyError), self._explained(), closing(self._connect()) as alone:
            alone.execute("PRAGMA locking_mode = EXCLUSIVE")  # which reads the WAL without that index
            alone.execute("PRAGMA journal_mode = DELETE")

    def _migrate(self, may_be_shared: bool) -> None:
        self.rows("PRAGMA temp_store = MEMORY")  # a supervisor can't write to /tmp
        version = self.one("PRAGMA user_version")
        if version > schema.VERSION:
            raise StateError(f"{self.path}: made by a newer chio-sandbox (version {version})", "upgrade this one")
        if version not in (*schema.UPGRADES, schema.VERSION) or (
            version == 0 and self.one("SELECT count(*) FROM sqlite_master")
        ):
            raise self._damaged("its tables are not chio-sandbox's")
        self.rows("PRAGMA synchronous = NORMAL")
        if version == 0:  # only for a new file: a shared directory looks local to the server that exports it
            self.rows(f"PRAGMA page_size = {_PAGE}")
            self.rows(f"PRAGMA journal_mode = {'DELETE' if may_be_shared else 'WAL'}")
        if version < schema.VERSION:
            with self.transaction():
                # The version is read again, since another machine may have upgraded the file meanwhile.
                while upgrade := schema.UPGRADES.get(self.one("PRAGMA user_version")):
                    for statement in upgrade[1].split(";"):
                        self.rows(statement)
                    self.rows(f"PRAGMA user_version = {upgrade[0]}")

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self._patiently(lambda: self._db.execute(sql, values).fetchall())

    def write(self, sql: str, *values: object) -> None:
        self.rows(sql, *values)

    def changed(self, sql: str, *values: object) -> bool:
        return self._patiently(lambda: self._db.execute(sql, values).rowcount > 0)

    def one(self, sql: str, *values: object) -> Any:
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def damage(self) -> StateError:
        return StateError(f"{self.path}: a stored grant or consent is damaged", "restore the database")

    @contextmanager
    def transaction(self, patience: float = math.inf, *, durably: bool = False) -> Iterator[None]:
        """A nested transaction joins the outer one. `durably` costs an fsync, so that a power cut can't undo it."""
        is_outermost = self._patiently(lambda: self._begin(durably), patience)
        try:
            yield
            if is_outermost:
                self.rows("COMMIT")
        finally:
            try:
                if is_outermost and self._db.in_transaction:
                    self.rows("ROLLBACK")
            finally:
                self._lock.release()

    @contextmanager
    def briefly(self) -> Iterator[None]:
        """A transaction for a worker's call. Its BusyError asks for another try, so that other calls go on meanwhile.

        A lock that outlasts our patience is a plain StateError.
        """
        now = time.monotonic()
        if now - self._last_busy > _SECONDS_BETWEEN_TRIES:
            self._busy_since = now
        try:
            with self.transaction(self.brief_patience if self._busy_since == now else 0):
                self._last_busy = -math.inf
                yield
        except BusyError:
            self._last_busy = time.monotonic()
            if self._last_busy - self._busy_since >= self.patience:
                raise StateError(*self._who_locks()) from None
            raise

    def _begin(self, durably: bool) -> bool:
        """Begin a transaction unless one is open. On success, `self._lock` is left acquired once more."""
        if is_outermost := not self._db.in_transaction:
            if durably != self._is_durable:
                self._db.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
                self._is_durable = durably
            self._db.execute("BEGIN EXCLUSIVE")  # without WAL, anything less would wait for readers at the commit
        self._lock.acquire()
        return is_outermost

    def _patiently(self, attempt: Callable[[], _Result], patience: float = math.inf) -> _Result:
        """We wait here and not in SQLite, so that other threads can read meanwhile, and can cut the wait short."""
        started = time.monotonic()
        while True:
            try:
                with self._lock, self._explained():
                    return attempt()
            except BusyError:
                if (waited := time.monotonic() - started) >= self.patience:
                    raise BusyError(*self._who_locks()) from None
                if waited >= patience:
                    raise
                time.sleep(min(0.0005 + waited / 8, 0.02))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:  # SQLite's own message quoted the damage
            raise self._damaged("it holds text that is not UTF-8") from None
        except (sqlite3.Error, OSError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL) or isinstance(error, BlockingIOError):
                raise BusyError(f"{self.path}: {_LOCKED}", "try again") from None
            if getattr(error, "sqlite_errorname", "") in _WITHOUT_LOCKS or getattr(error, "errno", 0) == errno.ENOLCK:
                raise StateError(
                    f"{self.path}: its file system gives no locks",
                    "mount it with locking, or set CHIO_HOME to a directory on a local disk",
                ) from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise self._damaged(error) from None
            raise StateError(
                f"{self.path}: can't use the database ({_brief(error)})",
                "check its permissions and the free disk space",
            ) from None

    def _who_locks(self) -> tuple[str, str]:
        return f"{self.path}: {_LOCKED}", sharing.remedy_for_lock(self.path)

    def _damaged(self, detail: object) -> StateError:
        return StateError(
            f"{self.path}: the database is damaged ({_brief(detail)})",
            "restore it, or move it aside to start a new one (keys and receipt logs are separate files)",
        )


def _brief(detail: object) -> str:
    """SQLite's messages can run over several lines and quote damaged bytes."""
    return "".join(char if char.isprintable() else " " for char in str(detail)[:200])
