"""The FUSE wire protocol (linux/fuse.h, version 7.31 and later): requests in, replies out."""

import errno
import mmap
import os
import select
import struct
import sys
from collections.abc import Callable
from functools import cache
from struct import Struct
from typing import Any

import msgspec

from chio_sandbox.linux.splicing import Splicer

ROOT_ID = 1
NO_HANDLE = 0
MAX_WRITE = 1 << 20


class Op:
    """The codes of requests. An enum would be slower to load and to compare."""

    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    SETXATTR = 21
    GETXATTR = 22
    LISTXATTR = 23
    REMOVEXATTR = 24
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    FSYNCDIR = 30
    GETLK = 31
    SETLK = 32
    SETLKW = 33
    ACCESS = 34
    CREATE = 35
    INTERRUPT = 36
    BATCH_FORGET = 42
    FALLOCATE = 43
    READDIRPLUS = 44
    RENAME2 = 45
    LSEEK = 46


# Which members of a SETATTR request are set.
SET_MODE, SET_UID, SET_GID, SET_SIZE, SET_ATIME, SET_MTIME, SET_HANDLE, SET_ATIME_NOW, SET_MTIME_NOW = (
    1 << n for n in range(9)
)
OPEN_FOR_EXEC = 0x20
OPEN_DIRECT_IO, OPEN_KEEP_CACHE, OPEN_CACHE_LISTING, OPEN_NO_FLUSH = 1, 2, 8, 32
WRITE_FROM_CACHE = 1
PAST_THE_CACHE = 2  # READ_LOCKOWNER and WRITE_LOCKOWNER, which Linux sets for direct I/O alone
LOCK_IS_FLOCK = 1
SYNC_DATA_ONLY = 1

_DIRECT_IO_ALLOW_MMAP = 1 << 36
_FEATURES = (
    1 << 0  # ASYNC_READ
    | 1 << 1  # POSIX_LOCKS, and
    | 1 << 10  # FLOCK_LOCKS: locks come to us, and so can reach the host
    | 1 << 3  # ATOMIC_O_TRUNC: an open that truncates is one call
    | 1 << 5  # BIG_WRITES
    | 1 << 12  # AUTO_INVAL_DATA: cached pages go when size or mtime changes
    | 1 << 13  # DO_READDIRPLUS, and
    | 1 << 14  # READDIRPLUS_AUTO: a listing also answers look-ups, while Linux finds that it pays
    | 1 << 18  # PARALLEL_DIROPS
    | 1 << 22  # MAX_PAGES
    | 1 << 28  # HANDLE_KILLPRIV_V2: we clear set-id bits, which saves a request for each write
    | 1 << 30  # INIT_EXT
    | _DIRECT_IO_ALLOW_MMAP  # a file opened for appending can still be mapped
)
_MINOR_VERSION = 39
_SECOND = 10**9
_GONE = (errno.ENOENT, errno.ENODEV)  # the request, node or mount
_NAME_ENCODING = sys.getfilesystemencoding()
_HEADER_IN = Struct("=IIQQ8xI4x")
_HEADER_OUT = Struct("=IiQ")
_ATTRIBUTES = Struct("=QQQqqqIIIIIIIII4x")
_ENTRY_OUT = Struct("=Q8xQQ8x")
_OPEN_OUT = Struct("=QI4x")
_STORE_OUT = Struct("=IiQQQI4x")
_DIRECTORY_ENTRY = Struct("=QQII")
_LOCK_IN = ("QQQQIII4x", 0)
_NOTIFY_INVALIDATE_INODE, _NOTIFY_STORE = 2, 4

# For each request: its fixed fields (x skips what we don't use), and how many names follow them.
_LAYOUTS = {
    Op.INIT: ("IIII", 0),  # major, minor, readahead, flags
    Op.LOOKUP: ("", 1),
    Op.FORGET: ("Q", 0),  # count
    Op.BATCH_FORGET: ("I4x", 0),
    Op.GETATTR: ("", 0),
    Op.SETATTR: ("I4xQQ8xqq8xII4xI4xII4x", 0),  # valid, handle, size, atime, mtime, their ns, mode, uid, gid
    Op.READLINK: ("", 0),
    Op.SYMLINK: ("", 2),  # name, text
    Op.MKNOD: ("I12x", 1),  # mode
    Op.MKDIR: ("I4x", 1),  # mode
    Op.UNLINK: ("", 1),
    Op.RMDIR: ("", 1),
    Op.RENAME: ("Q", 2),  # new directory
    Op.RENAME2: ("QI4x", 2),  # new directory, flags
    Op.LINK: ("Q", 1),  # existing node
    Op.OPEN: ("I4x", 0),  # flags
    Op.CREATE: ("II8x", 1),  # flags, mode
    Op.READ: ("QQII", 0),  # handle, offset, size, read flags
    Op.WRITE: ("QQ4xI8xI4x", 0),  # handle, offset, write flags, open flags
    Op.FLUSH: ("Q8xQ", 0),  # handle, lock owner
    Op.RELEASE: ("Q", 0),
    Op.FSYNC: ("QI", 0),  # handle, flags
    Op.FALLOCATE: ("QQQI", 0),  # handle, offset, length, mode
    Op.LSEEK: ("QqI", 0),  # handle, offset, whence
    Op.OPENDIR: ("", 0),
    Op.READDIR: ("QQI", 0),  # handle, offset, size
    Op.READDIRPLUS: ("QQI", 0),
    Op.RELEASEDIR: ("Q", 0),
    Op.FSYNCDIR: ("Q", 0),
    Op.STATFS: ("", 0),
    Op.ACCESS: ("I", 0),  # mask
    Op.SETXATTR: ("4xI", 1),  # flags
    Op.GETXATTR: ("I4x", 1),  # room
    Op.LISTXATTR: ("I", 0),  # room
    Op.REMOVEXATTR: ("", 1),
    Op.GETLK: _LOCK_IN,  # handle, owner, start, end, kind, pid, flags
    Op.SETLK: _LOCK_IN,
    Op.SETLKW: _LOCK_IN,
    Op.INTERRUPT: ("Q", 0),  # the request to interrupt
}


def _decoder(fields: str, names: int) -> tuple[Callable[[bytes | memoryview], tuple[Any, ...]], int, int]:
    layout = Struct(f"={_HEADER_IN.size}x{fields}")
    return layout.unpack_from, layout.size, names


_DECODERS = {int(op): _decoder(*layout) for op, layout in _LAYOUTS.items()}
_UNKNOWN = _decoder("", 0)


class ProtocolError(Exception):
    """A message that Linux would never send."""


class Request(msgspec.Struct, gc=False):
    op: int
    unique: int
    node: int
    pid: int
    arguments: tuple[Any, ...]  # the fields, then the names
    data: bytes | memoryview  # what follows them; a view lasts only until the next request is received


def decode(message: bytes | memoryview) -> Request:
    try:
        length, op, unique, node, pid = _HEADER_IN.unpack_from(message)
        if length != len(message):
            raise ValueError("the length is wrong")
        unpack_fields, end, names = _DECODERS.get(op, _UNKNOWN)
        arguments = unpack_fields(message)
        data = message[end:] if length > end else b""
        while names:
            name, data = bytes(data).split(b"\0", 1)
            arguments += (name.decode(_NAME_ENCODING, "surrogateescape"),)
            names -= 1
    except (struct.error, ValueError) as error:
        raise ProtocolError(f"malformed FUSE request: {error}") from None
    return Request(op, unique, node, pid, arguments, data)


def errno_of(failure: OSError) -> int:
    """Linux rejects a reply with 512 or more, as NFS can give. ENOSYS would switch the operation off for good."""
    return failure.errno if failure.errno and failure.errno < 512 and failure.errno != errno.ENOSYS else errno.EIO


def forgotten_nodes(request: Request) -> list[tuple[int, int]]:
    """The (node, count) pairs of a BATCH_FORGET."""
    return list(struct.iter_unpack("=QQ", request.data[: len(request.data) // 16 * 16]))


def page_buffer(size: int) -> memoryview:
    """A page-aligned buffer. Some CPUs copy several times faster when source and target share a page offset."""
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


class Connection:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = page_buffer(MAX_WRITE + 2 * mmap.PAGESIZE)[mmap.PAGESIZE - _DECODERS[Op.WRITE][1] :]
        self._splicer = Splicer(fd)
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        self.has_request_within: Callable[[int], object] = poller.poll  # milliseconds
        os.set_blocking(fd, False)

    def receive(self) -> Request | None:
        """None if nothing is waiting. Raises EOFError once the file system is unmounted."""
        try:
            length = os.readv(self.fd, [self._buffer])
        except (BlockingIOError, FileNotFoundError):
            return None
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                raise EOFError from None
            raise
        return decode(self._buffer[:length])

    def reply(self, unique: int, payload: bytes | memoryview = b"") -> None:
        self._send(_HEADER_OUT.pack(_HEADER_OUT.size + len(payload), 0, unique), payload)

    def reply_from_file(self, unique: int, fd: int, offset: int, size: int) -> bool:
        """Reply by splicing from a file. Returns False if that failed, so that the caller must still reply."""
        try:
            return self._splicer.send(_HEADER_OUT.pack(_HEADER_OUT.size + size, 0, unique), fd, offset, size)
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return True

    def fail(self, unique: int, code: int) -> None:
        self._send(_HEADER_OUT.pack(_HEADER_OUT.size, -code, unique))

    def expire_attributes(self, node: int) -> None:
        """We never ask for pages to be dropped. That waits for reads in flight, so it would deadlock the
        serving thread, and leave any other thread unkillable if the supervisor died meanwhile."""
        payload = struct.pack("=Qqq", node, -1, 0)
        self._notify(_HEADER_OUT.pack(_HEADER_OUT.size + len(payload), _NOTIFY_INVALIDATE_INODE, 0), payload)

    def fill_cache(self, node: int, content: bytes | memoryview) -> None:
        """Store content in the page cache. This takes page locks, so use it only on a node that nobody has open."""
        size = len(content)
        self._notify(_STORE_OUT.pack(_STORE_OUT.size + size, _NOTIFY_STORE, 0, node, 0, size), content)

    def _notify(self, *parts: bytes | memoryview) -> None:
        """Recent Linux answers EINVAL before the connection is up and after it has ended, when nothing is cached."""
        try:
            self._send(*parts)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise

    def _send(self, *parts: bytes | memoryview) -> None:
        try:
            os.writev(self.fd, parts)
        except OSError as error:
            if error.errno not in _GONE:
                raise


def _agreed_features(init: Request) -> int:
    offered: int = init.arguments[3] | int.from_bytes(init.data[:4], "little") << 32
    return offered & _FEATURES


class Abilities(msgspec.Struct, frozen=True):
    """FUSE behaviour that differs between the Linux versions that we support."""

    mixes_cached_and_uncached: bool = False  # an uncached write drops the pages it overlaps, and mapping works: 6.6
    drops_listings_on_open: bool = False  # 6.9 to 6.13 may keep one that we didn't ask it to keep


def abilities(init: Request) -> Abilities:
    return Abilities(bool(_agreed_features(init) & _DIRECT_IO_ALLOW_MMAP), init.arguments[1] not in (40, 41))


def init_reply(request: Request) -> bytes:
    _, minor, readahead, _ = request.arguments
    wanted = _agreed_features(request)
    # Releases are background requests. A wide window keeps them in order with the calls that follow them.
    background, congestion = 1024, 768
    return struct.pack(
        "=IIIIHHIIHHI28x",
        *(7, min(minor, _MINOR_VERSION), readahead, wanted & 0xFFFFFFFF, background, congestion),
        *(MAX_WRITE, 1, MAX_WRITE // 4096, 0, wanted >> 32),
    )


def attributes(
    inode: int, mode: int, links: int, size: int, blocks: int, atime: int, mtime: int, ctime: int, uid: int, gid: int
) -> bytes:
    """The times are in nanoseconds."""
    return _ATTRIBUTES.pack(
        inode, size, blocks,
        atime // _SECOND, mtime // _SECOND, ctime // _SECOND, atime % _SECOND, mtime % _SECOND, ctime % _SECOND,
        mode, links, uid, gid, 0, 4096,
    )  # fmt: skip


def entry_reply(node: int, name_seconds: int, attribute_seconds: int, packed: bytes) -> bytes:
    return _ENTRY_OUT.pack(node, name_seconds, attribute_seconds) + packed


@cache
def absent_reply(seconds: int) -> bytes:
    return entry_reply(0, seconds, 0, bytes(_ATTRIBUTES.size))


# Too short to be a dirent, so it ends a listing. Linux caches a listing as complete only after an empty reply.
END_OF_UNKEPT_LISTING = bytes(8)
NO_ENTRY = absent_reply(0)  # in a READDIRPLUS reply, leaves the name to be looked up


def attributes_reply(seconds: int, packed: bytes) -> bytes:
    return struct.pack("=Q8x", seconds) + packed


def open_reply(handle: int, flags: int = 0) -> bytes:
    return _OPEN_OUT.pack(handle, flags)


def size_reply(size: int) -> bytes:
    return struct.pack("=I4x", size)


def offset_reply(offset: int) -> bytes:
    return struct.pack("=Q", offset)


def lock_reply(kind: int, start: int, end: int, pid: int) -> bytes:
    return struct.pack("=QQII", start, end, kind, pid)


def statfs_reply(s: os.statvfs_result) -> bytes:
    return struct.pack(
        "=QQQQQIII28x",
        s.f_blocks,
        s.f_bfree,
        s.f_bavail,
        s.f_files,
        s.f_ffree,
        s.f_bsize,
        s.f_namemax,
        s.f_frsize,
    )


def directory_entry(inode: int, next_offset: int, mode: int, name: str) -> bytes:
    encoded = name.encode(_NAME_ENCODING, "surrogateescape")
    return _DIRECTORY_ENTRY.pack(inode, next_offset, len(encoded), mode >> 12) + encoded + bytes(-len(encoded) % 8)
