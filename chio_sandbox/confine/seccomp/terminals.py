"""The worker's pseudo-terminals. They are in the host's /dev/pts, so it reaches only those that are pinned here."""

import errno
import fcntl
import os
import stat
import struct

from chio_sandbox.brokers.files.host import Pinned, error
from chio_sandbox.confine.seccomp.interfaces import Caller, Place
from chio_sandbox.linux import files
from chio_sandbox.linux.process import stat_fields

_TOP = "/dev/pts"
_CONTROLLING, _MULTIPLEXER = os.makedev(5, 0), os.makedev(5, 2)
_TIOCGPTN = 0x80045430
_MOST = 1024


class Terminals:
    def __init__(self) -> None:
        self._pins: dict[str, int] = {}  # once its terminal has closed, a pin opens nothing, whoever has the number

    def adopt(self, master: int) -> None:
        (number,) = struct.unpack("I", fcntl.ioctl(master, _TIOCGPTN, bytes(4)))
        self._live()[str(number)] = os.open(f"{_TOP}/{number}", os.O_PATH)

    def pin(self, shown: str) -> Pinned:
        """For any of the view's devices. The plan has named each of those outside /dev/pts."""
        if not shown.startswith(f"{_TOP}/"):
            return Pinned(os.open(shown, os.O_PATH))
        if (name := shown[len(_TOP) + 1 :]) == "ptmx":
            return Pinned(os.open("/dev/ptmx", os.O_PATH))
        if name not in self._live():
            raise error(errno.ENOENT)
        return Pinned(os.dup(self._pins[name]))

    def entries(self) -> list[tuple[str, int, int]]:
        return [
            ("ptmx", 2, stat.S_IFCHR),
            *((name, os.fstat(pin).st_ino, stat.S_IFCHR) for name, pin in self._live().items()),
        ]

    def open(self, caller: Caller, device: Place, flags: int) -> int:
        pin, number = device.pinned.fd, device.pinned.status.st_rdev
        if number == _CONTROLLING:  # opened here, it would be the supervisor's own
            controlling = int(stat_fields(caller.thread)[4])
            pin = next((each for each in self._live().values() if os.fstat(each).st_rdev == controlling), -1)
            if pin < 0:
                raise error(errno.ENXIO)
        elif number == _MULTIPLEXER and len(self._live()) >= _MOST:
            raise error(errno.ENOSPC)
        fd = files.reopen(pin, flags)
        try:
            if number == _MULTIPLEXER:
                self.adopt(fd)
        except OSError:
            os.close(fd)
            raise
        return fd

    def _live(self) -> dict[str, int]:
        for name in [name for name, pin in self._pins.items() if not os.fstat(pin).st_nlink]:
            os.close(self._pins.pop(name))
        return self._pins
