"""What the broker does between two requests: watch for the next one, and sign receipts while none comes."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

# Waking a sleeping core costs more than most requests do, and a program's requests come in quick runs.
_WATCH_SECONDS = 150e-6
# On a busy machine the worker may be waiting for this very core, so watching in vain soon becomes rare.
_MISSES_ALLOWED = 4
_RETRY_EVERY = 16
_MAX_UNSIGNED = 32


class Backlog(Protocol):
    """Calls that are on record, and whose receipts are still to be signed."""

    @property
    def unsigned(self) -> int: ...

    def sign_next(self) -> None: ...


class Pacer:
    def __init__(self, has_request: Callable[[], bool], backlog: Backlog | None) -> None:
        self._has_request = has_request
        self._backlog = backlog
        self._misses = 0

    def await_request(self) -> bool:
        """Whether a request is waiting. If none is, every receipt is signed, and the caller may sleep."""
        backlog = self._backlog
        while backlog and backlog.unsigned >= _MAX_UNSIGNED:
            backlog.sign_next()  # at least while the worker wakes to the last reply
        if self._has_request() or self._watch():
            return True
        while backlog and backlog.unsigned:
            backlog.sign_next()
            if self._has_request():
                return True
        return False

    def _watch(self) -> bool:
        if self._misses < _MISSES_ALLOWED or self._misses % _RETRY_EVERY == 0:
            end = monotonic() + _WATCH_SECONDS
            while monotonic() < end:
                if self._has_request():
                    self._misses = 0
                    return True
        self._misses += 1
        return False
