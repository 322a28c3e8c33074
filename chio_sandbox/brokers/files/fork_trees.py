"""Reading the trees that a fork is kept in: overlayfs's upper directory, or a whole copy with its manifest."""

import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

import msgspec

from chio_sandbox.brokers.files import host, originals
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files

Entries = dict[str, os.stat_result]  # by relative path; a directory comes before what it holds

WHITEOUT = os.stat_result((stat.S_IFCHR, *[0] * 9))
# A container's own overlayfs refuses to make a whiteout, so there this stands for one. No worker can set that bit.
SPARE_WHITEOUT = stat.S_IFIFO | stat.S_ISUID
_OPAQUE = "user.overlay.opaque"


class Unchanged(NamedTuple):
    project_ctime_ns: int  # just before it was copied
    copy_mtime_ns: int
    is_readable: bool  # if not, the copy is an empty placeholder


class Manifest:
    """Each name that the project had when it was copied, and whether the copy there is still the project's.

    The runs in the fork append to it before each first change. The last line for a path counts.
    """

    def __init__(self, fd: int) -> None:
        self._fd, self._read_to = fd, 0
        self._decoder = msgspec.json.Decoder(tuple[str, Unchanged | None])
        self._names: dict[str, Unchanged | None] = {}

    def names(self) -> dict[str, Unchanged | None]:
        while (size := os.fstat(self._fd).st_size - self._read_to) > 0:
            lines, end, _ = os.pread(self._fd, size, self._read_to).rpartition(b"\n")
            if not end:
                break
            self._read_to += len(lines) + 1
            for line in filter(None, lines.split(b"\n")):
                with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a full disk cut it short
                    path, unchanged = self._decoder.decode(line)
                    self._names[paths.from_wire(path)] = unchanged
        return self._names

    def note(self, path: str, unchanged: Unchanged | None = None) -> None:
        originals.append(self._fd, b"\n" + msgspec.json.encode((paths.to_wire(path), unchanged)) + b"\n")


def changes_in(copy: int, manifest: Manifest) -> Entries:
    """What an upper directory would hold for this copy."""
    found, _ = walk(copy)
    names = manifest.names()  # read last, since a live run notes a change before it makes it
    entries = found | {path: WHITEOUT for path in names if path not in found and _is_in_dir(path, found)}
    changed: set[str] = set()
    for path, status in entries.items():
        was = None if status is WHITEOUT else names.get(path)
        # A power cut may keep a write, and lose the line before it.
        if not was or (was.copy_mtime_ns != status.st_mtime_ns and not stat.S_ISDIR(status.st_mode)):
            while path and path not in changed:
                changed.add(path)
                path = os.path.dirname(path)
    return {path: status for path, status in entries.items() if path in changed}


def walk(top: int, is_forks: bool = True) -> tuple[Entries, set[str]]:
    """All beneath `top`, and the opaque directories. In the project, a directory closed to us counts as empty."""
    entries: Entries = {}
    opaque, pending = set(), ["."]
    skipped = (FileNotFoundError, NotADirectoryError, *(() if is_forks else (PermissionError,)))
    while pending:
        directory = pending.pop()
        # A run that is still going may remove anything.
        with suppress(*skipped), pin(top, directory) if is_forks else Pinned(files.pin_beneath(top, directory)) as held:
            if is_forks and _OPAQUE in os.listxattr(held.path) and os.getxattr(held.path, _OPAQUE) == b"y":
                opaque.add(directory)
            for name, _, _ in host.list_dir(held):
                with suppress(FileNotFoundError):
                    path = name if directory == "." else f"{directory}/{name}"
                    status = os.stat(name, dir_fd=held.fd, follow_symlinks=False)
                    is_whiteout = is_forks and (stat.S_ISCHR(status.st_mode) or status.st_mode == SPARE_WHITEOUT)
                    entries[path] = WHITEOUT if is_whiteout else status
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(path)
    return entries, opaque


@contextmanager
def pin(top: int, path: str) -> Iterator[Pinned]:
    """Pin one of the fork's files and make it readable, whatever modes the worker left on or above it."""
    try:
        fd = files.pin_beneath(top, path)
    except PermissionError:
        fd = os.dup(top)
        for name in path.split("/"):
            with Pinned(fd) as above, _opened_up(above):
                fd = files.pin_beneath(above.fd, name)
    with Pinned(fd) as pinned, _opened_up(pinned):
        yield pinned


def _is_in_dir(path: str, found: Entries) -> bool:
    above = os.path.dirname(path)
    return not above or (above in found and stat.S_ISDIR(found[above].st_mode))


def _opened_up(pinned: Pinned) -> AbstractContextManager[None]:
    return host.temporary_chmod(pinned, stat.S_IRUSR | (stat.S_IXUSR if stat.S_ISDIR(pinned.status.st_mode) else 0))
