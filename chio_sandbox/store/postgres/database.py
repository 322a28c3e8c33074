"""Transactions on the ledger, and how long each may wait. Writes ride with the next read or the commit."""

import atexit
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock, RLock
from typing import Any

from chio_sandbox.errors import BusyError, StateError
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.store.postgres import pulse, schema
from chio_sandbox.store.postgres.address import Address
from chio_sandbox.store.postgres.link import DIED, Link, silence
from chio_sandbox.store.postgres.schema import Statement
from chio_sandbox.store.sqlite.database import Sql

PATIENCE_SECONDS = 5  # then a command fails, and a run refuses calls
_SECONDS_FOR_A_CALL = 2
_SECONDS_BETWEEN_TRIES = 0.2
_SECONDS_LOCKED = 30
_COMMIT: Statement = "COMMIT", ()
_opening = Lock()
_opened: dict[tuple[int, str, str], "LedgerDatabase"] = {}


class LedgerDatabase(Sql):
    """A process's stores share one, since a link is slow to start, and a confined supervisor can start none."""

    def __init__(self, address: Address, state: str) -> None:
        self.address, self._state = address, state
        self.users: list[Callable[[], WorkerWritable]] = []  # one for each open store
        self.lock = RLock()
        self.is_serving = False  # a worker's calls are tried again, so none waits here for the ledger to return
        self.heard_at: Callable[[], float] | None = None  # for a run: when its machine last heard from the ledger
        self.failure: StateError | None = None  # of the last request
        self._link: Link | None = None
        self._unsent: list[Statement] | None = None  # None outside a transaction
        self._retry_at = self._locked_at = 0.0
        self._locked_since = math.inf

    @classmethod
    def open(cls, address: Address, state: str, writable: Callable[[], WorkerWritable]) -> "LedgerDatabase":
        with _opening:
            _end_links(but_for=(key := (os.getpid(), address.url, state)))
            database = _opened.setdefault(key, cls(address, state))
            database.users.append(writable)
        return database

    @property
    def is_in_transaction(self) -> bool:
        return self._unsent is not None

    @property
    def trouble(self) -> StateError:
        """Why nothing has been heard."""
        return DIED if self._link and self._link.has_died else self.failure or silence(self.address.name)

    def wait_until_reachable(self) -> None:
        """In a run, where a request is tried only once."""
        deadline = pulse.now() + PATIENCE_SECONDS
        while self.heard_at and pulse.now() < deadline:
            with suppress(BusyError):
                self.rows("SELECT 1")
                return
            time.sleep(_SECONDS_BETWEEN_TRIES)

    def end_link(self) -> None:
        if self._link:
            self._link.end()
        self._link = None

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self.read([(sql, values)])[0]

    def read(self, queries: Iterable[Statement]) -> list[list[Any]]:
        """The rows of each query, in one round trip, and outside a transaction as of one moment."""
        asked = list(queries)
        with self.lock:
            if self._unsent is None:
                return self._send([("BEGIN ISOLATION LEVEL REPEATABLE READ", ()), *asked, _COMMIT])[1:-1]
            statements, self._unsent = [*self._unsent, *asked], []
            return self._send(statements)[-len(asked) :]

    def write(self, sql: str, *values: object) -> None:
        assert self._unsent is not None
        self._unsent.append((sql, values))

    def damage(self) -> StateError:
        return StateError(f"the ledger at {self.address.name} has a damaged grant", "restore it")

    @contextmanager
    def transaction(self, lock: str) -> Iterator[None]:
        """No other with that `lock` runs meanwhile. A nested one joins the outer one.

        One that reads nothing is sent whole, and again if no answer comes, so a repeat must change nothing.
        """
        with self.lock:
            if self._unsent is not None:
                yield
                return
            self._unsent = [("BEGIN ISOLATION LEVEL READ COMMITTED", ()), (schema.LOCK, [lock])]
            try:
                yield
            except Exception:
                if not (self._is_start(self._unsent) or self.failure):
                    with suppress(StateError):
                        self._send([("ROLLBACK", ())])
                raise
            else:
                self._send([*self._unsent, _COMMIT])
            finally:
                self._unsent = None

    def ask(self, deed: str, detail: object = None, may_repeat: bool = True) -> Any:
        """Call it under `lock`."""
        link, now = self._started_link(), pulse.now()
        if may_repeat and isinstance(self.failure, BusyError) and now < self._retry_at:
            raise type(self.failure)(self.failure.cause, self.failure.remedy)
        heard_at = self.heard_at() if self.heard_at else now
        if may_repeat and now - heard_at > (_SECONDS_FOR_A_CALL if self.is_serving else PATIENCE_SECONDS):
            raise silence(self.address.name)
        deadline = now if self.is_serving else heard_at + PATIENCE_SECONDS
        while True:
            try:
                result = link.ask(deed, detail, max(deadline - pulse.now(), _SECONDS_FOR_A_CALL))
            except StateError as error:
                self.failure = error
                if type(error) is BusyError:
                    self._note_locked(error)
                if not (may_repeat and isinstance(error, BusyError)) or pulse.now() >= deadline:
                    self._retry_at = pulse.now() + _SECONDS_BETWEEN_TRIES * may_repeat
                    raise
                time.sleep(_SECONDS_BETWEEN_TRIES)
            else:
                self.failure = None
                return result

    def _started_link(self) -> Link:
        if self._link and self._link.has_died and not self.heard_at:
            self.end_link()
        if self._link is None:
            self.address.require_unwritable(self.users[-1]())
            self._link = Link(self.address, self._state)
        return self._link

    def _note_locked(self, error: StateError) -> None:
        """Calls must not wait for ever on a lock that some other program keeps."""
        now = pulse.now()
        self._locked_since = min(self._locked_since, now) if now - self._locked_at < PATIENCE_SECONDS else now
        self._locked_at = now
        if now - self._locked_since > _SECONDS_LOCKED:
            self._locked_since = math.inf
            raise StateError(error.cause, error.remedy)

    def _send(self, statements: list[Statement]) -> list[list[Any]]:
        results: list[list[Any]] = self.ask("run", statements, may_repeat=self._is_start(statements))
        if self._unsent is not None:
            self._locked_since = math.inf
        return results

    @staticmethod
    def _is_start(statements: list[Statement]) -> bool:
        return bool(statements) and statements[0][0].startswith("BEGIN")


@atexit.register
def _end_links(but_for: object = None) -> None:
    """Those that no store uses. After a fork, the parent's are left to it."""
    for key, database in list(_opened.items()):
        if key != but_for and key[0] == os.getpid() and not database.users:
            _opened.pop(key).end_link()
