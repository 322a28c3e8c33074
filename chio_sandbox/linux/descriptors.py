"""The pidfd and memfd system calls, and passing descriptors and data between processes.

Python has these calls only if it was built against a recent C library, and conda's builds are not.
"""

import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from chio_sandbox.linux.libc import syscall

MAX_PASSED = 253  # in one message; Linux calls it SCM_MAX_FD
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}
_MFD_CLOEXEC = 1


def of_process(pid: int, flags: int = 0) -> int:
    """Open a pidfd, which is readable once the process has exited. Unlike a pid, it is never reused."""
    return syscall(_PIDFD_OPEN, pid, flags)


def send_signal(process: int, number: int) -> None:
    syscall(_PIDFD_SEND_SIGNAL, process, number, None, 0)


def receive(connection: socket.socket, max_bytes: int) -> tuple[bytes, list[int]]:
    """socket.recv_fds ignores its flags, and without MSG_CMSG_CLOEXEC a new program would inherit the descriptors."""
    data, extras, _, _ = connection.recvmsg(max_bytes, socket.CMSG_LEN(4 * MAX_PASSED), socket.MSG_CMSG_CLOEXEC)
    return data, [fd for _, _, fds in extras for fd in memoryview(fds).cast("i")]


@contextmanager
def holding(name: str, data: bytes) -> Iterator[int]:
    """A memfd with `data` in it, to pass to another process, which reads it with `take`."""
    fd = memory_file(name)
    try:
        written = 0
        while written < len(data):
            written += os.write(fd, data[written:])
        yield fd
    finally:
        os.close(fd)


def take(fd: int) -> bytes:
    """All the data of a file from `holding`. It closes the file."""
    try:
        return os.pread(fd, os.fstat(fd).st_size, 0)
    finally:
        os.close(fd)


def packed(items: Iterable[bytes]) -> AbstractContextManager[int]:
    """A file to pass with a message, for a list that can be too long for one. No item may hold a zero byte."""
    return holding("list", b"\0".join((*items, b"")))


def unpacked(fd: int) -> list[str]:
    """What was `packed`. It closes the file."""
    return os.fsdecode(take(fd)).split("\0")[:-1]


def memory_file(name: str) -> int:
    return syscall(_MEMFD_CREATE[os.uname().machine], name.encode(), _MFD_CLOEXEC)
