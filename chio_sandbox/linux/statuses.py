"""The structures that stat, statx and statfs fill in."""

import ctypes
import os
import struct

from chio_sandbox.linux.libc import checked, libc

_IS_ARM = os.uname().machine == "aarch64"
_STAT = struct.Struct("=QQIIIIQ8xqi4xq6q8x" if _IS_ARM else "=QQQIII4xQqqq6q24x")
_STATX = struct.Struct("=II8xIIIH2xQQQ8xqI4x16xqI4xqI4x4I112x")
_STATX_BASIC_STATS = 0x7FF
_STATFS = struct.Struct("=15Q")
_STATFS_FLAGS = 10
_NS = 10**9


def as_stat(status: os.stat_result, mode: int, uid: int, gid: int) -> bytes:
    middle = (mode, status.st_nlink) if _IS_ARM else (status.st_nlink, mode)
    sizes = status.st_size, status.st_blksize, status.st_blocks
    times = *divmod(status.st_atime_ns, _NS), *divmod(status.st_mtime_ns, _NS), *divmod(status.st_ctime_ns, _NS)
    return _STAT.pack(status.st_dev, status.st_ino, *middle, uid, gid, status.st_rdev, *sizes, *times)


def as_statx(status: os.stat_result, mode: int, uid: int, gid: int) -> bytes:
    head = _STATX_BASIC_STATS, status.st_blksize, status.st_nlink, uid, gid, mode
    times = *divmod(status.st_atime_ns, _NS), *divmod(status.st_ctime_ns, _NS), *divmod(status.st_mtime_ns, _NS)
    devices = os.major(status.st_rdev), os.minor(status.st_rdev), os.major(status.st_dev), os.minor(status.st_dev)
    return _STATX.pack(*head, status.st_ino, status.st_size, status.st_blocks, *times, *devices)


def as_statfs(fd: int, is_read_only: bool) -> bytes:
    checked(libc.fstatfs(fd, buffer := ctypes.create_string_buffer(_STATFS.size)))
    fields = list(_STATFS.unpack(buffer.raw))
    fields[_STATFS_FLAGS] |= os.ST_RDONLY if is_read_only else 0
    return _STATFS.pack(*fields)
