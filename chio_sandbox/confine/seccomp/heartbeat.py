"""Workers run only while the supervisor keeps up, since it alone can end the use of their open files.

It notes the time at each tick, and during long work. If it is stopped or frozen, that note grows old, and init holds
every thread. As with Ctrl-Z, that cuts some of their calls short, so a healthy supervisor must not let it happen.
"""

import os
import struct
from _thread import get_ident
from collections.abc import Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chio_sandbox.kernel.calls import Refusal

_SECONDS_TO_RENEW, _SECONDS_TO_HOLD, _SECONDS_TO_MARK = 0.05, 2, 5
_NOTE = struct.Struct("dd")  # the times of the last renewal and of the tick before it


class Heartbeat:
    def __init__(self, fd: int, changes: int) -> None:
        """`changes` is the file that is rewritten at each revocation."""
        self._fd, self._changes, self._thread = fd, changes, get_ident()
        self._last_look = self._last_tick = monotonic()
        self.renew(None)

    def renew(self, ended: "Refusal | None") -> None:
        """Call it once the run has caught up with revocations. It has then seen all from before the last call."""
        if not (ended and ended.term == "revocation"):  # the run is about to be ended
            self._write()
        self._last_look = self._last_tick = monotonic()
        self._last_change = os.pread(self._changes, 64, 0)

    def prolong(self, needs_a_tick: Iterable[Callable[[], object]]) -> None:
        """During long work. Whoever revokes any grant waits for a tick or the mark, so that stops it too."""
        if monotonic() > self._last_look + _SECONDS_TO_RENEW and get_ident() == self._thread:
            if os.pread(self._changes, 64, 0) == self._last_change and not any(each() for each in needs_a_tick):
                self._write()
            self._last_look = monotonic()

    def _write(self) -> None:
        os.pwrite(self._fd, _NOTE.pack(monotonic(), self._last_tick), 0)


class HeartbeatMonitor:
    def __init__(self, fd: int, mark: int) -> None:
        """`mark` is the file that `sandboxes.is_suspended` reads."""
        self.is_suspended = False
        self._fd, self._mark = fd, mark
        self._is_marked, self._marked_until = False, 0.0

    def has_lapsed(self, seconds: float = _SECONDS_TO_HOLD) -> bool:
        return self.is_suspended or monotonic() > self._note()[0] + seconds

    def lets_go(self) -> bool:
        """While all are held. `revoke` doesn't wait for a marked run, so that must catch up before any goes on.

        The mark comes later than the hold, or a supervisor with slow ticks would be marked anew before it had.
        """
        if (is_away := self.has_lapsed(_SECONDS_TO_MARK)) != self._is_marked:
            os.ftruncate(self._mark, is_away)
            self._is_marked, self._marked_until = is_away, monotonic()
        return not (is_away or self.has_lapsed()) and self._note()[1] > self._marked_until

    def _note(self) -> tuple[float, ...]:
        return _NOTE.unpack(os.pread(self._fd, _NOTE.size, 0))
