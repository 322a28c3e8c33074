"""What the broker does between two requests: watch for the next one, and sign receipts while none comes."""

from collections.abc import Callable
from os import sched_yield
from time import monotonic

from chio_sandbox.brokers.files.service import UnsignedReceipts

# Waking a sleeping core costs more than most requests do, and a program's requests come in quick runs.
_WATCH_SECONDS = 150e-6
# On a busy machine, polling takes the CPU from others and costs us our time slice, so back off after misses.
_MISSES_ALLOWED = 4
_RETRY_EVERY = 16
_LOST_TURN_SECONDS = 0.001
_REST_SECONDS = 0.06  # after a lost turn


class Pacer:
    def __init__(self, has_request_within: Callable[[int], object], unsigned: UnsignedReceipts) -> None:
        """`has_request_within` takes milliseconds."""
        self._has_request_within = has_request_within
        self._unsigned = unsigned
        self._misses = 0
        self._rests_until = 0.0

    def await_request(self) -> bool:
        """Whether a request is waiting. If none is, every receipt is signed, and the caller may sleep."""
        has_request_within = self._has_request_within
        if has_request_within(0) or self._watch():
            return True
        while self._unsigned.sign_next():
            if has_request_within(0):
                return True
        return False

    def _watch(self) -> bool:
        start = now = monotonic()
        if (self._misses < _MISSES_ALLOWED or self._misses % _RETRY_EVERY == 0) and now >= self._rests_until:
            while now - start < _WATCH_SECONDS:
                if self._has_request_within(0):
                    self._misses = 0
                    return True
                sched_yield()  # Linux may have woken the worker on this very core
                now = monotonic()
            if now - start > _LOST_TURN_SECONDS:
                self._rests_until = now + _REST_SECONDS
        self._misses += 1
        return False
