"""Workers run only while the supervisor keeps up, since it alone can end the use of their open files.

It notes the time at each tick. If it is stopped, frozen or busy, that note grows old, and init holds every thread.
"""

import os
import struct
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chio_sandbox.kernel.calls import Refusal

_SECONDS = 1
_TIME = struct.Struct("d")


class Lender:
    def __init__(self, fd: int) -> None:
        self._fd, self._last_tick = fd, monotonic()
        self.renew(None)

    def renew(self, ended: "Refusal | None") -> None:
        """Call it once the run has caught up with revocations. It has then seen all from before the last call."""
        if not (ended and ended.term == "revocation"):  # the run is about to be ended
            os.pwrite(self._fd, _TIME.pack(self._last_tick), 0)
        self._last_tick = monotonic()


class Lease:
    def __init__(self, fd: int, mark: int) -> None:
        """`mark` is the file that `sandboxes.is_suspended` reads."""
        self.is_suspended = False
        self._fd, self._mark = fd, mark
        self._is_marked, self._marked_until = False, 0.0

    def has_lapsed(self) -> bool:
        return self.is_suspended or monotonic() > self._renewed() + _SECONDS

    def lets_go(self, has_lapsed: bool) -> bool:
        """While all are held. `revoke` doesn't wait for a marked run, so that must catch up before any goes on."""
        if has_lapsed != self._is_marked:
            os.ftruncate(self._mark, has_lapsed)
            self._is_marked, self._marked_until = has_lapsed, monotonic()
        return not has_lapsed and self._renewed() > self._marked_until

    def _renewed(self) -> float:
        return float(_TIME.unpack(os.pread(self._fd, _TIME.size, 0))[0])
