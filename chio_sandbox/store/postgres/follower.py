"""What a live run knows of revocations, machines and accounts, so that its calls needn't ask the ledger.

It asks again when the pulse names a change to one of them. Knowledge that is too old no longer counts.
"""

from contextlib import suppress
from typing import Any

from chio_sandbox.errors import LedgerLost, StateError
from chio_sandbox.store.postgres import pulse
from chio_sandbox.store.postgres.database import PATIENCE_SECONDS, LedgerDatabase

_SECONDS_BETWEEN_LOOKS = 0.04


class Follower:
    """Call it under the kernel's lock. Until `start`, it passes every question on."""

    def __init__(self, database: LedgerDatabase) -> None:
        self._db = database
        self._pulse_file = ""
        self._known: dict[tuple[str, tuple[object, ...]], list[Any]] = {}
        self._is_stale = self._has_news = False
        self._latest: list[tuple[int, str]] = []
        self._heard_at = self._current_at = self._look_at = 0.0
        self.loss: LedgerLost | None = None
        self.last_loss: LedgerLost | None = None

    def start(self) -> None:
        with self._db.lock:
            self._pulse_file = self._db.ask("follow")
        self._db.heard_at = self._last_heard
        self._current_at = self._last_heard()
        self._look()

    def stop(self) -> None:
        if self._pulse_file:
            self._look()
            with self._db.lock, suppress(StateError):
                try:
                    self._db.ask("rest")
                finally:
                    self._db.heard_at, self._pulse_file = None, ""

    def rows(self, sql: str, *values: object) -> list[Any]:
        if not self._pulse_file:
            return self._db.rows(sql, *values)
        if (sql, values) not in self._known:
            self._known[sql, values] = self._db.rows(sql, *values)
        return self._known[sql, values]

    def has_changed(self, is_announced_here: bool) -> bool:
        """A change that was made on this machine counts at once, without waiting for the pulse."""
        self._is_stale |= is_announced_here
        if self._pulse_file and (is_announced_here or pulse.now() >= self._look_at):
            self._look()
        has_news, self._has_news = self._has_news, False
        return has_news

    def _last_heard(self) -> float:
        if last := pulse.read(self._pulse_file):
            self._heard_at = max(self._heard_at, last.asked_at)
        return self._heard_at

    def _look(self) -> None:
        last = pulse.read(self._pulse_file)
        if last and last.changes != self._latest:
            subjects = {subject for number, subject in last.changes if (number, subject) not in self._latest}
            has_gap = last.changes[-1:] and last.changes[-1][0] > 1 and last.changes[-1] not in self._latest
            self._is_stale |= bool(has_gap) or any(subjects.intersection(values) for _, values in self._known)
            self._latest = last.changes
        # Another run's link may hear from the ledger while ours is turned away.
        self._is_stale |= isinstance(self._db.failure, LedgerLost)
        if self._is_stale:
            with suppress(StateError):
                self._known = dict(zip(self._known, self._db.read(self._known), strict=True))
                self._is_stale, self._has_news = False, True
        if last and not self._is_stale:
            self._current_at = max(self._current_at, last.asked_at)
        self._look_at = pulse.now() + _SECONDS_BETWEEN_LOOKS
        if (pulse.now() - self._current_at >= PATIENCE_SECONDS) != bool(self.loss):
            why = self._db.trouble
            self.loss = None if self.loss else LedgerLost(why.cause, why.remedy)
            self.last_loss, self._has_news = self.loss or self.last_loss, True
