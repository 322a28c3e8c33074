"""Git knows a file by its inode and ctime, which a copy doesn't keep. So a copied index is told the new ones.

Otherwise git would read every file again, and `git apply --index` and its kin would take them all for changed.
"""

import hashlib
import os
import struct
from collections.abc import Callable

from chio_sandbox.guards.git import git_index
from chio_sandbox.guards.git.git_objects import Damaged

MAX_BYTES = 64 << 20
_STATUS = struct.Struct(">10I")  # ctime and mtime in two parts each, device, inode, mode, user, group and size

Copied = tuple[os.stat_result, os.stat_result]  # the project's file, and its copy


def restamped(index: bytes, copied: Callable[[str], Copied | None], forked_at: float) -> bytes:
    """Only cached file times change, and only in entries that were fresh. The length stays the same."""
    try:
        statuses = git_index.read(index).statuses
    except Damaged:
        return index
    new, at = bytearray(index), 0
    for path, packed in statuses.items():
        if (at := index.find(packed, at)) < 0:
            return index
        cached = _STATUS.unpack(packed)
        if pair := copied(os.fsdecode(path)):
            was, now = (_as_cached(status, cached[6]) for status in pair)
            is_projects = cached[:2] == was[:2] and cached[5] == was[5]
            is_earlier_copys = pair[0].st_ctime <= forked_at < cached[0] + cached[1] / 1e9
            if (is_projects or is_earlier_copys) and (cached[2:4], cached[9]) == (was[2:4], was[9]):
                _STATUS.pack_into(new, at, *now)
        at += len(packed)
    for digest, size in (("sha1", 20), ("sha256", 32)):
        if hashlib.new(digest, index[:-size]).digest() == index[-size:]:  # git may have left it out
            new[-size:] = hashlib.new(digest, new[:-size]).digest()
    return bytes(new)


def _as_cached(status: os.stat_result, mode: int) -> tuple[int, ...]:
    times = (*divmod(status.st_ctime_ns, 10**9), *divmod(status.st_mtime_ns, 10**9))
    owner = os.geteuid(), os.getegid()  # as the broker shows every file
    return tuple(each & 0xFFFFFFFF for each in (*times, status.st_dev, status.st_ino, mode, *owner, status.st_size))
