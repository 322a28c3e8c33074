"""Reading the three versions of a path: as the fork found it, as the fork has it, and as the project has it now.

Nothing here mounts anything or follows a link.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import zip_longest
from typing import NamedTuple

from chio_sandbox.brokers.files import facts, host, originals
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.kernel.calls import Kind
from chio_sandbox.kernel.errors import InputError, StateError
from chio_sandbox.linux import files
from chio_sandbox.store.forks import ForkFolder, ForkRecord

PIECE_BYTES = 1 << 20
_OPAQUE = "user.overlay.opaque"

Stamp = tuple[int, int, int]  # inode number, size and mtime: what a rename leaves alone and an edit doesn't


class Version(NamedTuple):
    kind: Kind
    mode: int  # the permission bits that may be carried over
    size: int
    stamp: Stamp
    changed_at: float
    read: Callable[[], Iterator[bytes]] | None  # a file's bytes or a link's text, in pieces. None if unknown

    def content(self) -> bytes:
        return b"".join(self.read()) if self.read else b""


class Trees:
    def __init__(self, fork: ForkRecord, folder: ForkFolder) -> None:
        self.fork = fork
        self._folder = folder
        self._stack = ExitStack()

    def __enter__(self) -> "Trees":
        with self._stack as stack:
            self.project = stack.enter_context(pin_project(self.fork)).fd
            self._upper = stack.enter_context(Pinned(files.pin_exact(self._folder.upper))).fd
            self._contents = stack.enter_context(Pinned(os.open(self._folder.contents, os.O_CREAT, 0o600))).fd
            self._entries: dict[str, os.stat_result] = {}
            self._opaque: set[str] = set()
            self._walk_upper()
            # Read last: a run that is still going writes an original before it makes the change.
            self._originals = originals.read(self._folder.originals)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def touched(self) -> list[str]:
        """Every path that the fork has its own say about. Parents come before their children."""
        return sorted({*self._entries, *filter(self._is_covered, self._originals)}, key=in_tree_order)

    def before(self, path: str) -> Version | None:
        if (kept := self._originals.get(path)) is None:
            return None
        stamp = kept.inode, kept.size, kept.mtime_ns
        read: Callable[[], Iterator[bytes]] | None = None
        if kept.offset is not None:
            read = partial(self._read_kept, kept.offset, kept.size)
        elif stat.S_ISREG(kept.mode) and (now := self.now(path)) and now.stamp == stamp:
            read = now.read
        return Version(host.kind_of(kept.mode), _mode(kept.mode), kept.size, stamp, kept.ctime_ns / 1e9, read)

    def after(self, path: str) -> Version | None:
        """FIFOs and sockets are not carried over, and a device is how overlayfs marks a deletion."""
        status = self._entries.get(path)
        if status is None or host.kind_of(status.st_mode) in ("special", "device"):
            return None
        return _version(status, partial(_read, partial(self.pin_in_fork, path)))

    def now(self, path: str) -> Version | None:
        try:
            with self._pin_in_project(path) as pinned:
                is_readable = not stat.S_ISREG(pinned.status.st_mode) or os.access(pinned.path, os.R_OK)
                read = partial(_read, partial(self._pin_in_project, path)) if is_readable else None
                return _version(pinned.status, read)
        except OSError as failure:
            if failure.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def is_special_in_fork(self, path: str) -> bool:
        return path in self._entries and host.kind_of(self._entries[path].st_mode) == "special"

    def names_now(self, folder: str) -> list[str]:
        with self._pin_in_project(folder) as pinned:
            return sorted(name for name, _, _ in host.list_folder(pinned))

    @contextmanager
    def pin_in_fork(self, path: str) -> Iterator[Pinned]:
        """Readable, whatever modes the worker left on it and above it."""
        try:
            fd = files.pin_beneath(self._upper, path)
        except PermissionError:
            fd = os.dup(self._upper)
            for name in path.split("/"):
                with Pinned(fd) as above, _opened_up(above):
                    fd = files.pin_beneath(above.fd, name)
        with Pinned(fd) as pinned, _opened_up(pinned):
            yield pinned

    @contextmanager
    def _pin_in_project(self, path: str) -> Iterator[Pinned]:
        try:
            pinned = Pinned(files.pin_beneath(self.project, path))
        except OSError as failure:
            raise OSError(failure.errno, failure.strerror, f"{self.fork.workspace}/{path}") from None
        with pinned:
            yield pinned

    def _walk_upper(self) -> None:
        pending = ["."]
        while pending:
            folder = pending.pop()
            # A run that is still going may remove anything.
            with suppress(FileNotFoundError, NotADirectoryError), self.pin_in_fork(folder) as pinned:
                if _OPAQUE in os.listxattr(pinned.path) and os.getxattr(pinned.path, _OPAQUE) == b"y":
                    self._opaque.add(folder)
                for name, _, _ in host.list_folder(pinned):
                    with suppress(FileNotFoundError):
                        path = name if folder == "." else f"{folder}/{name}"
                        self._entries[path] = status = os.stat(name, dir_fd=pinned.fd, follow_symlinks=False)
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(path)

    def _is_covered(self, path: str) -> bool:
        """Whether a folder above it was deleted or replaced, so that the project's file no longer shows."""
        return any(
            folder in self._opaque or (folder in self._entries and not stat.S_ISDIR(self._entries[folder].st_mode))
            for folder in folders_above(path)
        )

    def _read_kept(self, offset: int, size: int) -> Iterator[bytes]:
        for start in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - start)
            if len(piece := os.pread(self._contents, length, offset + start)) < length:
                raise StateError(f"{self._folder.contents} is cut short; copy what you need from {self._folder.upper}")
            yield piece


def pin_project(fork: ForkRecord) -> Pinned:
    try:
        return Pinned(files.pin_exact(fork.workspace))
    except OSError as error:
        raise InputError(
            f"{fork.workspace}: {error.strerror}; put the project back there, or run 'chioctl discard {fork.id}'"
        ) from None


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


def folders_above(path: str) -> Iterator[str]:
    """Nearest first, and without the top."""
    while path := path.rpartition("/")[0]:
        yield path


def in_tree_order(path: str) -> list[str]:
    return path.split("/")


def _version(status: os.stat_result, read: Callable[[], Iterator[bytes]] | None) -> Version:
    kind = host.kind_of(status.st_mode)
    read = read if kind in ("file", "link") else None
    return Version(kind, _mode(status.st_mode), status.st_size, stamp_of(status), status.st_ctime_ns / 1e9, read)


def _mode(mode: int) -> int:
    """On a folder, set-gid only chooses the group of new files."""
    return stat.S_IMODE(mode) & ~(stat.S_ISUID if stat.S_ISDIR(mode) else host.SET_ID_BITS)


def _read(pin: Callable[[], AbstractContextManager[Pinned]]) -> Iterator[bytes]:
    with pin() as pinned:
        if stat.S_ISLNK(pinned.status.st_mode):
            yield os.readlink(b"", dir_fd=pinned.fd)
            return
        opened = facts.open_file(pinned)
    with opened, open(opened.fd, "rb", closefd=False) as file:
        yield from iter(partial(file.read, PIECE_BYTES), b"")


def _opened_up(pinned: Pinned) -> AbstractContextManager[None]:
    return host.opened_up(pinned, stat.S_IRUSR | (stat.S_IXUSR if stat.S_ISDIR(pinned.status.st_mode) else 0))
