"""Reading a directory of the host's with a layer over it. A path here is "" for the directory, or like "/src/app.py".

The layer's own marks have the set-uid bit, which no worker can set. On a directory it says that this merely mirrors
the host's, to hold what lies further down. Anything else that has it is a whiteout, which hides its name.
A directory that comes as a plain `Pinned` is the host's alone, so the layer need not be asked about names in it.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import chain

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.linux import files
from chio_sandbox.linux.files import ABSENT

MIRROR = stat.S_ISUID | stat.S_IRWXU
SIDECAR = ".chio-held"  # ends the name of a mark that holds the quarantined part of the file beside it
TABLES = "/reftable/tables.list"  # in a git directory
_START_BYTES = 256


class Held(Pinned):
    """A file or directory that only the layer has."""

    __slots__ = ()


class Merged(Pinned):
    """The host's directory, where the layer has one too."""

    __slots__ = ()


class Remade(Merged):
    """It was made in place of the host's, in which a worker may still be. So it has the number of the layer's."""

    __slots__ = ("pin_upper",)
    pin_upper: Callable[[], Held]


class Layer:
    def __init__(self, base: int, upper: int) -> None:
        """The caller still owns both descriptors, and must close them."""
        self.base = base
        self.upper = upper
        self.remade: set[host.Inode] = set()  # the host's directories that are to come as `Remade`

    def pin(self, path: str) -> Pinned:
        return self.pin_over(path) or self.pin_on_host(path)

    def pin_over(self, path: str) -> Pinned | None:
        """Open `path` with O_PATH through the layer. None if the layer doesn't override it."""
        if (fd := files.pin_beneath(self.upper, f".{path}", may_be_absent=True)) < 0:
            return None
        held = Held(fd)
        mode = held.status.st_mode
        if not stat.S_ISDIR(mode) and not mode & stat.S_ISUID:
            return held
        if not stat.S_ISDIR(mode):
            os.close(held.fd)
            raise host.error(errno.ENOENT)
        try:
            fd = files.pin_beneath(self.base, f".{path}/.", may_be_absent=True)
        except OSError as failure:
            if failure.errno not in ABSENT:
                os.close(held.fd)
                if failure.errno == errno.EACCES:
                    return None
                raise
            fd = -1
        if fd < 0 and not mode & stat.S_ISUID:
            return held
        os.close(held.fd)
        if fd < 0:
            return None
        merged, numbered = Merged(fd), None
        if host.inode_of(merged.status) in self.remade and not mode & stat.S_ISUID:
            merged, numbered = Remade(fd), held.status
            merged.pin_upper = lambda: self.pin_in_layer(path)
        merged.status = _merged(merged.status, held.status, numbered or merged.status)
        return merged

    def pin_on_host(self, path: str) -> Pinned:
        if pinned := self.find_on_host(path):
            return pinned
        raise host.error(errno.ENOENT)

    def find_on_host(self, path: str) -> Pinned | None:
        try:
            fd = files.pin_beneath(self.base, f".{path}", may_be_absent=True)
        except OSError as failure:
            if failure.errno in (errno.ENOTDIR, errno.ELOOP) and self.in_layer(dir_of(path)):
                return None  # the layer's directory stands in place of something else
            raise
        return Pinned(fd) if fd >= 0 else None

    def pin_in_layer(self, path: str) -> Held:
        return Held(files.pin_beneath(self.upper, f".{path}"))

    def in_layer(self, path: str) -> os.stat_result | None:
        """Return the lstat of the layer's entry, even if it is a whiteout or a mirror directory."""
        return _status(self.upper, path)

    def on_host(self, path: str) -> os.stat_result | None:
        return _status(self.base, path)

    def has_say(self, path: str) -> bool:
        """Whether the layer has an entry at `path`, or a whiteout over one of its ancestors."""
        try:
            fd = files.pin_beneath(self.upper, f".{path}", may_be_absent=True)
        except OSError:
            return True
        if fd >= 0:
            os.close(fd)
        return fd >= 0

    def entries(self, path: str, directory: Pinned) -> list[tuple[str, int, int]]:
        """List the merged directory, in the format of `host.list_dir`."""
        return list(chain.from_iterable(self.scan(path, directory)))

    def scan(self, path: str, directory: Pinned) -> host.Batches:
        """As `host.scan_dir`."""
        return host.scan_dir(directory) if type(directory) is Pinned else host.started(self._scan(path, directory))

    def _scan(self, path: str, directory: Pinned) -> host.Batches:
        """The layer comes first, so a name that passes to the host meanwhile isn't missed."""
        is_merged, overridden = isinstance(directory, Merged), set()
        with Pinned(os.dup(directory.fd)) as lower, self.pin_in_layer(path) as upper:
            for batch in host.scan_dir(upper):
                shown = []
                for entry in batch:
                    name, _, kind = entry
                    if kind == stat.S_IFDIR and is_merged and is_dir(_status_in(lower.fd, name)):
                        continue
                    may_be_mark = kind in (stat.S_IFDIR, stat.S_IFIFO) or name.endswith(SIDECAR)
                    if not may_be_mark or not is_mark(_status_in(upper.fd, name)):
                        shown.append(entry)
                    elif kind == stat.S_IFDIR:
                        continue
                    overridden.add(name)
                yield shown
            for batch in host.scan_dir(lower) if is_merged else ():
                yield [entry for entry in batch if entry[0] not in overridden]

    def names_on_host(self, path: str) -> list[str]:
        try:
            with Pinned(files.pin_beneath(self.base, f".{path}/.")) as directory:
                return [name for name, _, _ in host.list_dir(directory)]
        except OSError as failure:
            if failure.errno not in ABSENT:
                raise
            return []

    def walk_layer(self, top: str, skipped: str = "") -> Iterator[tuple[str, os.stat_result]]:
        """All that the layer has at and beneath `top`, marks included. Parents come before their children."""
        pending = [top]
        while pending:
            if status := self.in_layer(path := pending.pop()):
                yield path, status
                if stat.S_ISDIR(status.st_mode):
                    with self.pin_in_layer(path) as directory, host.temporary_chmod(directory, stat.S_IRWXU):
                        pending += [f"{path}/{name}" for name, _, _ in host.list_dir(directory) if name != skipped]

    def exists(self, path: str) -> bool:
        """Whether `path` exists for the worker or on the host. False on EACCES, as it can't be written either."""
        with suppress(PermissionError):
            return bool(self.on_host(path) or ((status := self.in_layer(path)) and not is_mark(status)))
        return False

    def start_on_host(self, path: str) -> bytes | None:
        try:
            pinned = self.pin_on_host(path)
        except OSError as failure:
            if failure.errno not in (*ABSENT, errno.EACCES):
                raise
            return b""
        with pinned, suppress(PermissionError):
            if stat.S_ISLNK(pinned.status.st_mode):
                return os.readlink(b"", dir_fd=pinned.fd)
            if not stat.S_ISREG(pinned.status.st_mode):
                return b""
            with Pinned(files.reopen(pinned.fd, os.O_RDONLY | os.O_NONBLOCK)) as opened:
                return os.read(opened.fd, _START_BYTES)
        return None


def as_handed_over(directory: Pinned) -> AbstractContextManager[Pinned]:
    """What a worker that holds descriptors itself gets for it."""
    return directory.pin_upper() if isinstance(directory, Remade) else nullcontext(directory)


def is_mark(status: os.stat_result | None) -> bool:
    return status is not None and bool(status.st_mode & stat.S_ISUID)


def is_dir(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


def dir_of(path: str) -> str:
    return path.rpartition("/")[0]


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def _status(top: int, path: str) -> os.stat_result | None:
    try:
        fd = files.pin_beneath(top, f".{path}", may_be_absent=True)
    except OSError as failure:
        if failure.errno not in ABSENT:
            raise
        return None
    if fd < 0:
        return None
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)


def _status_in(directory: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=directory, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _merged(base: os.stat_result, upper: os.stat_result, numbered: os.stat_result) -> os.stat_result:
    """Stat a merged directory. Its inode number must last, as programs notice a change. nlink 1 means unknown."""
    shown = base if is_mark(upper) else upper
    links = base.st_nlink if upper.st_nlink == 2 else 1
    further = {
        "st_atime_ns": shown.st_atime_ns,
        "st_mtime_ns": max(shown.st_mtime_ns, upper.st_mtime_ns),
        "st_ctime_ns": max(base.st_ctime_ns, upper.st_ctime_ns),
        "st_blocks": base.st_blocks,
        "st_blksize": base.st_blksize,
        "st_rdev": base.st_rdev,
    }
    return os.stat_result((shown.st_mode, numbered.st_ino, numbered.st_dev, links, *base[4:]), further)
