"""A worker's thread that waits in a call, as /proc shows it. Its descriptors there never pass to a reused pid."""

import errno
import os
import signal
import sys
from contextlib import suppress

from chio_sandbox.brokers.files.host import error
from chio_sandbox.linux import callers, notifications

_ENCODING = sys.getfilesystemencoding()
_USUAL_PATH_BYTES = 256
_EVERY_SIGNAL = (1 << 64) - 1 - (1 << signal.SIGKILL - 1) - (1 << signal.SIGSTOP - 1)
_NOT_FATAL = sum(
    1 << signal.Signals[f"SIG{name}"] - 1 for name in ("CHLD", "CONT", "URG", "WINCH", "STOP", "TSTP", "TTIN", "TTOU")
)


class Thread:
    """Reading or writing it raises the OSError that Linux would give its call."""

    def __init__(self, thread: int, call: str, listener: int = -1, notification: int = 0) -> None:
        """With no listener, init holds it. Raises ESRCH if it has gone."""
        self.thread, self.call, self.listener, self.notification = thread, call, listener, notification
        self.held: list[int] = []  # descriptors of ours, which the dispatcher closes once the handler is done
        self.proc = self._memory = -1
        try:
            self.proc = os.open(f"/proc/{thread}", os.O_PATH)
            self._memory = os.open("mem", os.O_RDWR, dir_fd=self.proc)
            if not (self.is_waiting() if listener >= 0 else int(self.status("TracerPid"))):
                raise error(errno.ESRCH)
        except OSError as failure:
            self.close()
            raise error(errno.ESRCH) if failure.errno == errno.ENOENT else failure from None

    def __enter__(self) -> "Thread":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for fd in {self.proc, self._memory} - {-1}:
            os.close(fd)
        self.proc = self._memory = -1

    def is_waiting(self) -> bool:
        return self.listener >= 0 and notifications.is_waiting(self.listener, self.notification)

    def is_alive(self) -> bool:
        """If so, its number has been its own all along."""
        return os.access("mem", os.F_OK, dir_fd=self.proc)

    def is_signalled(self) -> bool:
        """Whether a signal waits that would end a slow call. Linux lets none end one that we or init hold."""
        try:
            status = read_text("status", self.proc)
            own, shared, blocked, ignored, caught = (
                int(field_of(status, field), 16) for field in ("SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt")
            )
        except OSError:
            return False
        if blocked == _EVERY_SIGNAL:  # init has put its signals off until the call ends
            blocked = 0
        return bool((own | shared) & ~blocked & ~ignored & (caught | ~_NOT_FATAL))

    def read(self, address: int, size: int) -> bytes:
        with suppress(OSError, OverflowError):
            if len(data := os.pread(self._memory, size, address)) == size:
                return data
        if size:
            raise error(errno.EFAULT)
        return b""

    def string(self, address: int) -> str:
        """A path or a name. A read ends at the first page that isn't mapped."""
        try:
            if (end := (data := os.pread(self._memory, _USUAL_PATH_BYTES, address)).find(0)) < 0:
                end = (data := os.pread(self._memory, callers.MAX_PATH + 1, address)).find(0)
        except (OSError, OverflowError):
            raise error(errno.EFAULT) from None
        if end < 0:
            raise error(errno.ENAMETOOLONG if len(data) > callers.MAX_PATH else errno.EFAULT)
        return data[:end].decode(_ENCODING, "surrogateescape")

    def strings(self, address: int) -> list[bytes]:
        return callers.Memory(self.read).strings(address, callers.MAX_ARGUMENT_BYTES)

    def write(self, address: int, data: bytes) -> None:
        try:
            if os.pwrite(self._memory, data, address) == len(data):
                return
        except (OSError, OverflowError):
            pass
        raise error(errno.EFAULT)

    def status(self, field: str) -> str:
        return field_of(read_text("status", self.proc), field)

    def descriptor_state(self, fd: int) -> tuple[int, int]:
        """Its position and its flags."""
        try:
            text = read_text(f"fdinfo/{fd}", self.proc)
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        return int(field_of(text, "pos")), int(field_of(text, "flags"), 8)

    def add(self, ours: int, closes_on_exec: bool) -> int:
        """Give it a copy of a descriptor, and return the copy's number."""
        if self.listener < 0:  # its whole command ended while the call waited
            raise error(errno.ESRCH)
        return notifications.add_descriptor(self.listener, self.notification, ours, closes_on_exec)

    def replace(self, fd: int, ours: int, closes_on_exec: bool) -> None:
        notifications.add_descriptor(self.listener, self.notification, ours, closes_on_exec, at=fd)


def read_text(name: str, directory: int | None = None) -> str:
    """A small file in /proc. It gains a first line break, so that every field has one before it."""
    fd = os.open(name, os.O_RDONLY, dir_fd=directory)
    try:
        return "\n" + os.read(fd, 1 << 16).decode("latin-1")
    finally:
        os.close(fd)


def field_of(text: str, field: str) -> str:
    """Linux escapes line breaks in a program's name, so no worker can forge a field. A dying one lacks some."""
    if (start := text.find(f"\n{field}:")) < 0:
        raise error(errno.ESRCH)
    return text[start + len(field) + 2 : text.index("\n", start + 1)].strip()
