"""What one path holds at one time."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.kernel.calls import Kind

PIECE_BYTES = 1 << 20

Stamp = tuple[int, int, int]  # inode number, size and mtime: what a rename leaves alone and an edit doesn't
Pin = Callable[[], AbstractContextManager[Pinned]]


class Version(NamedTuple):
    kind: Kind
    mode: int  # the permission bits that may be carried over
    size: int
    stamp: Stamp
    changed_at: float
    read: Callable[[], Iterator[bytes]] | None  # content or symlink target, in pieces of PIECE_BYTES, if known
    owner: tuple[int, int] = (-1, -1)
    pin: Pin | None = None  # a file with these very bytes, whose holes and attributes are then copied too

    @classmethod
    def on_disk(cls, status: os.stat_result, pin: Pin | None) -> "Version":
        """Without `pin`, its content is unknown."""
        kind, owner = host.kind_of(status.st_mode), (status.st_uid, status.st_gid)
        read = partial(_read, pin) if pin and kind in ("file", "link") else None
        changed_at = status.st_ctime_ns / 1e9
        return cls(kind, carried_mode(status.st_mode), status.st_size, stamp_of(status), changed_at, read, owner, pin)

    def holding(self, content: bytes) -> "Version":
        """The same file or symlink, with other bytes."""

        def read() -> Iterator[bytes]:
            return (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))

        return self._replace(size=len(content), stamp=(0, len(content), 0), read=read, pin=None)

    def content(self) -> bytes:
        return b"".join(self.read()) if self.read else b""


BLANK_FILE, BLANK_DIR = Version("file", 0o644, 0, (0, 0, 0), 0, None), Version("folder", 0o755, 0, (0, 0, 0), 0, None)


class Difference(NamedTuple):
    path: str
    before: Version | None
    after: Version | None


def is_folder(version: Version | None) -> bool:
    return version is not None and version.kind == "folder"


def are_alike(one: Version | None, other: Version | None) -> bool:
    if one is None or other is None:
        return one is other
    return (one.kind, one.mode) == (other.kind, other.mode) and have_same_content(one, other)


def have_same_content(one: Version, other: Version) -> bool:
    if one.kind not in ("file", "link"):
        return True
    if one.size != other.size:
        return False
    if one.read is None or other.read is None:
        return one.stamp == other.stamp
    return all(ours == theirs for ours, theirs in zip_longest(one.read(), other.read()))


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def dirs_above(path: str) -> Iterator[str]:
    """Nearest first, and without the top."""
    while path := path.rpartition("/")[0]:
        yield path


def in_tree_order(path: str) -> list[str]:
    return path.split("/")


def carried_mode(mode: int) -> int:
    """On a directory, set-gid only chooses the group of new files."""
    return stat.S_IMODE(mode) & ~(stat.S_ISUID if stat.S_ISDIR(mode) else host.SET_ID_BITS)


def _read(pin: Pin) -> Iterator[bytes]:
    with pin() as pinned:
        if stat.S_ISLNK(pinned.status.st_mode):
            yield os.readlink(b"", dir_fd=pinned.fd)
            return
        opened = facts.open_file(pinned)
    with opened, open(opened.fd, "rb", closefd=False) as file:
        yield from iter(partial(file.read, PIECE_BYTES), b"")
