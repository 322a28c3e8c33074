"""File system calls that Python's os module lacks."""

import ctypes
import errno
import fcntl
import os
import signal
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from chio_sandbox.linux.libc import checked, libc, syscall

RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
UTIME_NOW = (1 << 30) - 1
UTIME_OMIT = (1 << 30) - 2
END_OF_FILE = 2**63 - 1
AT_FDCWD = -100
AT_EMPTY_PATH = 0x1000
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)  # how pinning says that a path names nothing

_OPENAT2 = 437
_FICLONE = 0x40049409
_FALLOCATE = {"x86_64": 285, "aarch64": 47}
_GETDENTS = {"x86_64": 217, "aarch64": 61}
_MACHINE = os.uname().machine
_RESOLVE_NO_SYMLINKS = 0x04
_RESOLVE_BENEATH = 0x08
_RESOLVE_IN_ROOT = 0x10
_PATH_MAX = 4096
_PIN = os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC
_HOW_BENEATH = struct.pack("QQQ", _PIN, 0, _RESOLVE_BENEATH | _RESOLVE_NO_SYMLINKS)
_HOW_EXACT = struct.pack("QQQ", _PIN & ~os.O_NOFOLLOW, 0, _RESOLVE_NO_SYMLINKS)
_NAME_ENCODING = sys.getfilesystemencoding()
# Nearly every request makes one of these calls, so their constant arguments are converted once.
_OPENAT2_NUMBER, _HOW_SIZE = ctypes.c_long(_OPENAT2), ctypes.c_size_t(len(_HOW_BENEATH))
_Records = ctypes.c_char * (1 << 15)
_DIRENT = struct.Struct("=Q8xHB")
_FLOCK = struct.Struct("hhqqi4x")


class RangeLock(NamedTuple):
    kind: int  # fcntl.F_RDLCK, F_WRLCK or F_UNLCK
    start: int = 0
    end: int = END_OF_FILE  # inclusive


@contextmanager
def closing(fd: int) -> Iterator[int]:
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def flocked(fd: int, how: int) -> Iterator[int]:
    """Closes `fd`, also if the lock is refused."""
    try:
        fcntl.flock(fd, how)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a child process may have a copy of the descriptor
        os.close(fd)


def write_whole(path: str, content: bytes) -> None:
    """Replace a private file, so that no reader sees a part of it. It is not synced."""
    draft = f"{path}.{os.getpid()}"
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(content)
    os.rename(draft, path)


def path_of(fd: int) -> str:
    """As /proc spells it, so a deleted file's ends in " (deleted)"."""
    return os.readlink(by_descriptor(fd))


def pin_beneath(directory: int, path: str, may_be_absent: bool = False) -> int:
    """An O_PATH descriptor for what `path` names under `directory`. No symlink is followed; a last one is pinned.

    With `may_be_absent`, ENOENT gives -1, since an exception would cost more than the call.
    """
    encoded = path.encode(_NAME_ENCODING, "surrogateescape")
    if len(encoded) < _PATH_MAX:
        fd: int = libc.syscall(_OPENAT2_NUMBER, directory, encoded, _HOW_BENEATH, _HOW_SIZE)
        return fd if fd >= 0 or (may_be_absent and ctypes.get_errno() == errno.ENOENT) else checked(fd)
    cut = encoded.rfind(b"/", 0, _PATH_MAX)
    if cut <= 0:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    if (middle := pin_beneath(directory, os.fsdecode(encoded[:cut]), may_be_absent)) < 0:
        return middle
    try:
        return pin_beneath(middle, os.fsdecode(encoded[cut + 1 :]), may_be_absent)
    finally:
        os.close(middle)


def pin_exact(path: str) -> int:
    """An O_PATH descriptor for a path that was resolved earlier, failing if a symlink has come into it since."""
    return syscall(_OPENAT2, AT_FDCWD, os.fsencode(path), _HOW_EXACT, len(_HOW_EXACT), subject=path)


def pin_in_root(root: int, path: str) -> int:
    """An O_PATH descriptor for what a process with that root would find. No link in /proc/PID is followed."""
    how = struct.pack("QQQ", _PIN & ~os.O_NOFOLLOW, 0, _RESOLVE_IN_ROOT)
    return syscall(_OPENAT2, root, os.fsencode(path), how, len(how))


def by_descriptor(fd: int) -> str:
    """A path to the very inode that `fd` holds, for calls that refuse an O_PATH descriptor."""
    return f"/proc/self/fd/{fd}"


def reopen(fd: int, flags: int) -> int:
    return os.open(by_descriptor(fd), flags)


def read_dir(fd: int) -> Iterator[list[tuple[str, int, int]]]:
    """Each entry's name, inode number and type bits (0 if unknown), a batch at a time.

    os.scandir needs a stat to tell a FIFO from a socket, which a directory without its search bit refuses.
    """
    buffer, call, room = _Records(), ctypes.c_long(_GETDENTS[_MACHINE]), 5000  # the first few may be all that is wanted
    while length := checked(libc.syscall(call, fd, buffer, room)):
        records, at, entries, room = bytes(memoryview(buffer)[:length]), 0, [], len(buffer)
        while at < length:
            number, size, kind = _DIRENT.unpack_from(records, at)
            start = at + _DIRENT.size
            name = records[start : records.index(0, start)].decode(_NAME_ENCODING, "surrogateescape")
            if name not in (".", ".."):
                entries.append((name, number, kind << 12))
            at += size
        yield entries


def rename(old_dir: int, old_name: str, new_dir: int, new_name: str, flags: int) -> None:
    checked(libc.renameat2(old_dir, os.fsencode(old_name), new_dir, os.fsencode(new_name), flags))


def link(fd: int, directory: int, name: str) -> None:
    """Make a hard link to the inode that `fd` holds. A symlink is linked itself, not followed."""
    os.link(by_descriptor(fd), name, dst_dir_fd=directory, follow_symlinks=True)


def clone(source: int, copy: int) -> bool:
    """Have `copy` share the blocks of `source`, where the file system can."""
    try:
        fcntl.ioctl(copy, _FICLONE, source)
    except OSError:
        return False
    return True


def set_times(fd: int, accessed: tuple[int, int], modified: tuple[int, int]) -> None:
    checked(libc.utimensat(fd, b"", struct.pack("qqqq", *accessed, *modified), AT_EMPTY_PATH))


def allocate(fd: int, mode: int, offset: int, length: int) -> None:
    syscall(_FALLOCATE[_MACHINE], fd, mode, offset, length)


def append(fd: int, data: bytes | memoryview) -> int:
    """Write at the file's end, whatever flags `fd` has. RWF_APPEND won't do: overlayfs ignores it on Linux 6.1."""
    flags = fcntl.fcntl(fd, fcntl.F_GETFL)
    fcntl.fcntl(fd, fcntl.F_SETFL, flags | os.O_APPEND)
    try:
        return os.write(fd, data)
    finally:
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)


def set_lock(fd: int, lock: RangeLock) -> None:
    """Set an OFD lock without waiting. Unlike a POSIX lock, closing another descriptor can't drop it."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _pack_lock(lock))


def conflicting_lock(fd: int, lock: RangeLock) -> RangeLock | None:
    kind, _, start, length, _ = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _pack_lock(lock)))
    return None if kind == fcntl.F_UNLCK else RangeLock(kind, start, start + length - 1 if length else END_OF_FILE)


def has_writer(fd: int) -> bool:
    """Whether any process has the file open for writing, which is when Linux refuses a read lease.

    False where we can't have a lease at all: on another user's file, or on some network file systems.
    """
    return bool(_is_lease_refused(fd, fcntl.F_RDLCK))


def is_open(pin: int, lease: int) -> bool | None:
    """Whether any process has the file open: with F_RDLCK, for writing. None where we can't have a lease at all."""
    try:
        fd = reopen(pin, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        return _is_lease_refused(fd, lease)
    finally:
        os.close(fd)


def _is_lease_refused(fd: int, lease: int) -> bool | None:
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a lease break then sends SIGURG, which is ignored, not SIGIO
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, lease)
    except OSError as error:
        return error.errno == errno.EAGAIN or None
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def held_locks(fd: int) -> list[RangeLock]:
    return [
        RangeLock(
            fcntl.F_RDLCK if "READ" in row else fcntl.F_WRLCK,
            int(row[-2]),
            END_OF_FILE if row[-1] == "EOF" else int(row[-1]),
        )
        for row in _lock_rows(fd, "OFDLCK")
    ]


def held_flock(fd: int) -> int | None:
    """LOCK_SH or LOCK_EX, if the open file holds either."""
    return next((fcntl.LOCK_SH if "READ" in row else fcntl.LOCK_EX for row in _lock_rows(fd, "FLOCK")), None)


def _lock_rows(fd: int, family: str) -> list[list[str]]:
    with open(f"/proc/self/fdinfo/{fd}") as info:
        return [row for row in map(str.split, info) if family in row]


def _pack_lock(lock: RangeLock) -> bytes:
    length = 0 if lock.end >= END_OF_FILE else lock.end - lock.start + 1
    return _FLOCK.pack(lock.kind, os.SEEK_SET, lock.start, length, 0)
