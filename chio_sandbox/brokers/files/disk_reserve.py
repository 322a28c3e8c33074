"""Keeping a reserve on each disk that a run writes to. It goes by what is free, so it needs no list of writers."""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from chio_sandbox.linux import files
from chio_sandbox.linux.disks import Reserve

_SMALL_BYTES = 1 << 20
_LONGEST_TRUST_SECONDS = 0.05


class DiskReserve:
    """It refuses nothing until `keep` is called."""

    def __init__(self) -> None:
        self.met_at: str | None = None  # a path on the disk whose reserve the run last met
        self.is_near = False  # whether, at the last look, a fast writer could have spent one before the next tick
        self._state: str | None = None
        self._asked: int | None = None
        self._reserves: dict[int, Reserve] = {}  # these two go by device
        self._ample_until: dict[int, float] = {}
        self._watched: dict[str | int, Reserve] = {}
        self._next_look = 0.0

    def keep(self, state: str, others: Iterable[str | int], asked: int | None) -> None:
        """`is_spent` watches the disks of the state directory and of the `others`, which are paths or descriptors."""
        self._state, self._asked = state, asked
        for place in (state, *others):
            self.watch(place)

    def watch(self, place: str | int) -> None:
        with suppress(OSError):
            self._watched[place] = self._reserve_of(os.stat(place).st_dev, os.statvfs(place))
        self._next_look = 0

    def has(self, fd: int, size: int, device: int = -1) -> bool:
        """Whether the disk of `fd` can take `size` more bytes. With `device`, small sizes reuse a recent statvfs."""
        if self._state is None or (size <= _SMALL_BYTES and monotonic() < self._ample_until.get(device, 0)):
            return True
        device, space = os.fstat(fd).st_dev, os.statvfs(fd)
        seconds = self._reserve_of(device, space).seconds_left(space, size)
        self._ample_until[device] = monotonic() + min(seconds, _LONGEST_TRUST_SECONDS)
        return seconds >= 0

    def require(self, fd: int, size: int, device: int = -1) -> None:
        if not self.has(fd, size, device):
            self.refuse(fd)

    def require_to_allocate(self, fd: int, status: os.stat_result, offset: int, length: int) -> None:
        self.require(fd, max(min(length, max(offset + length, status.st_size) - status.st_blocks * 512), 0))

    def is_spent(self) -> bool:
        """Whether the run must end because writes that can't be refused have used half of a reserve."""
        if self._state is None or (now := monotonic()) < self._next_look:
            return False
        self._next_look, self.is_near = now + _LONGEST_TRUST_SECONDS, False
        for place, reserve in self._watched.items():
            with suppress(OSError):
                seconds = reserve.seconds_to_end(os.statvfs(place))
                self._next_look = min(self._next_look, now + seconds)
                self.is_near |= seconds < _LONGEST_TRUST_SECONDS
                if seconds < 0:
                    self.met_at = place if isinstance(place, str) else files.path_of(place)
                    return True
        return False

    def _reserve_of(self, device: int, space: os.statvfs_result) -> Reserve:
        if device not in self._reserves:
            self._reserves[device] = Reserve(space, self._asked)
        return self._reserves[device]

    def refuse(self, fd: int) -> None:
        if self._state:
            is_with_state = os.statvfs(fd).f_blocks == os.statvfs(self._state).f_blocks  # a fork has its own device
            self.met_at = self._state if is_with_state else files.path_of(fd)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


DISK_RESERVE = DiskReserve()  # a process supervises one run, and whatever copies a file for it may ask
