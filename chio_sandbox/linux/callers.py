"""Reading a parked system call's arguments from the process that made it, which shares our root and /proc."""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.linux.files import AT_FDCWD, by_descriptor
from chio_sandbox.linux.libc import checked, libc

_PIECE = 4096  # no page is smaller, so a piece is either mapped or not
_MAX_SYMLINKS = 40
MAX_PATH, MAX_ARGUMENT_BYTES = 4095, 6 << 20  # Linux's own limits


class Unknowable(Exception):
    """Linux won't show us what the caller can see for itself."""


class Memory:
    """Raises the OSError that Linux would give the call itself. A read can wait for the file behind a mapping."""

    def __init__(self, read: Callable[[int, int], bytes]) -> None:
        """`read` takes an address and a size."""
        self._read = read
        self._pieces: dict[int, bytes] = {}

    def string(self, address: int, most: int, too_long: int) -> bytes:
        found = b""
        while len(found) <= most:
            piece, start = self._piece(address + len(found))
            if (end := piece.find(0, start)) >= 0 and len(found) + end - start <= most:
                return found + piece[start:end]
            found += piece[start:]
        raise OSError(too_long, os.strerror(too_long))

    def strings(self, address: int, most: int) -> list[bytes]:
        """A list like argv, which with its pointers may take `most` bytes."""
        found: list[bytes] = []
        while address and (pointer := self._pointer(address + 8 * len(found))):
            found.append(self.string(pointer, most, errno.E2BIG))
            most -= len(found[-1]) + 9
        return found

    def _pointer(self, address: int) -> int:
        piece, start = self._piece(address)
        if start > _PIECE - 8:
            piece, start = piece[start:] + self._piece(address + 8)[0], 0
        return int(struct.unpack_from("P", piece, start)[0])

    def _piece(self, address: int) -> tuple[bytes, int]:
        number, start = divmod(address % (1 << 64), _PIECE)
        if number not in self._pieces:
            if len(self._pieces) > 64:  # scattered strings must not make us hold all of the caller's memory
                self._pieces.clear()
            self._pieces[number] = self._read(number * _PIECE, _PIECE)
        return self._pieces[number], start


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Within one page."""
    buffer, one = ctypes.create_string_buffer(size), ctypes.c_ulong(1)
    ours, theirs = (struct.pack("PN", at, size) for at in (ctypes.addressof(buffer), address))
    try:
        checked(libc.process_vm_readv(pid, ours, one, theirs, one, ctypes.c_ulong(0)))
    except OSError as error:
        raise error if error.errno == errno.EFAULT else Unknowable() from None
    return buffer.raw


def name_of(fd: int) -> bytes:
    try:
        return os.readlink(os.fsencode(by_descriptor(fd)))
    except OSError:  # a relative path can lead deeper than Linux will spell
        raise Unknowable from None


def program_name(pinned: int) -> bytes:
    """The real path of a file that can be started. It closes the descriptor. To open the file would be a file call."""
    try:
        mode = stat.S_IFREG | stat.S_IXUSR
        with suppress(OSError):  # the host has just replaced it, and Linux will look again
            mode = os.fstat(pinned).st_mode
        if not (stat.S_ISREG(mode) and mode & 0o111):
            raise OSError(errno.EACCES, "not a program")
        return name_of(pinned)
    finally:
        os.close(pinned)


def pin(pid: int, directory: int, path: bytes) -> int:
    """An O_PATH descriptor of what `path` is to that process, starting at its descriptor `directory`.

    Linux can't resolve it for us, since /proc/self, where /dev/fd leads too, would then be our own.
    """
    if not path.startswith(b"/"):
        path = b"/proc/%d/%b/%b" % (pid, b"cwd" if directory == AT_FDCWD else b"fd/%d" % directory, path)
    pending, symlinks = path.split(b"/")[::-1], 0
    at = os.open("/", os.O_PATH)
    try:
        while pending:
            if not (name := pending.pop()):
                continue
            found = _step(pid, at, name)
            if isinstance(found, bytes):
                if (symlinks := symlinks + 1) > _MAX_SYMLINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                pending += found.split(b"/")[::-1]
                found = os.open("/" if found.startswith(b"/") else ".", os.O_PATH, dir_fd=at)
            os.close(at)
            at = found
    except BaseException as error:
        os.close(at)
        if isinstance(error, OSError) and error.errno == errno.ESTALE:  # Linux would start the whole path again
            raise Unknowable from None
        raise
    return at


def _step(pid: int, at: int, name: bytes) -> int | bytes:
    """A descriptor of `name`, or the text to follow in its place."""
    try:
        text = os.readlink(name, dir_fd=at)
    except OSError as error:
        if error.errno == errno.EINVAL:
            return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at)
        if error.errno in (errno.EACCES, errno.ENAMETOOLONG) and name_of(at).startswith(b"/proc/"):
            raise Unknowable from None  # a process that is not dumpable, or a link that leads too deep to spell
        raise
    top, _, rest = name_of(at)[1:].partition(b"/")
    if top != b"proc":
        return text
    if not rest:
        return b"%d" % pid if name in (b"self", b"thread-self") else text
    if os.path.exists(b"/proc/self/task/" + rest.partition(b"/")[0]):  # only we may follow our own
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return os.open(name, os.O_PATH, dir_fd=at)  # such a link leads to a file, whatever its text says
