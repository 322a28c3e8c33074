"""What a run changed, path by path, from its undo log and from what is on disk now. Git is never asked."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

from msgspec.structs import replace

from chio_sandbox.brokers.files import host, undo_log
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.undo import has_happened, pin_at, status_at
from chio_sandbox.brokers.files.undo_log import Kept, Left, Stamp, TrackedPath
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.versions import Version, carried_mode
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths
from chio_sandbox.store import undo
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.undo import UndoDir, UndoRecord
from chio_sandbox.text import shown

UNKNOWN = Version("file", 0o644, -1, (0, 0, 0), 0, None)  # it is like no other


class Effects:
    """Paths are the host's. One that is in neither `found` nor `left` was not changed."""

    def __init__(self, state: StateDir, record: UndoRecord) -> None:
        self._state, self._record = state, record
        self._directory = UndoDir(state, record.id)
        self._history = history = undo_log.read(self._directory.log)
        if history.unconfirmed and has_happened(history.unconfirmed):
            history.add(replace(history.unconfirmed, is_done=True))
        self.found: dict[str, Version] = {}  # before the run. Without `read`, a file's content has been lost
        self.left: dict[str, Version] = {}  # after it. UNKNOWN if it has been changed since, and there is no copy
        self.read_from: dict[str, str] = {}  # for each path in `found`, where its content lay last
        self.interims = [
            Interim(paths.from_wire(kept.path), path)
            for kept in history.interims
            if os.path.lexists(path := f"{self._directory.kept}/{kept.slot}")
        ]
        # Undo must not pass over those. Git's own notes, and the times in its index, are nobody's work.
        self.overtaken = {
            path for path, _ in self.interims if not (git_files.is_note(path) or git_files.is_index(path))
        }
        for origin, kept in history.originals.items():
            self.found[origin], self.read_from[origin] = self._kept(kept), paths.from_wire(kept.path)
        for path, place in history.touched():
            self._visit(path, place)
        # A FIFO or socket is of no use without the process that made it.
        self.found = {
            path: version for path, version in self.found.items() if version.kind in ("file", "link", "folder")
        }
        self.left = {
            path: each for path, each in self.left.items() if each.kind != "special" or path not in history.originals
        }

    def _visit(self, path: str, place: TrackedPath) -> None:
        if place.is_removed:
            return
        status = status_at(path)
        stamp = status and self._earliest(Stamp.of(status))
        is_runs = stamp is not None and self._history.accounts_for(place, stamp)
        present = status and on_disk(path, status)
        is_moved = place.origin not in (None, path)
        if present and present.kind == "folder" and not _may_enter(path) and (is_moved or place.children):
            raise InputError(f"what the run did in {shown(path)} can't be seen", "open that directory with chmod u+rx")
        if place.left:
            left = present if present and stamp == place.left.stamp and not place.left.slot else self._kept(place.left)
        elif present is None:
            if place.origin not in self._history.originals:
                return
            left = UNKNOWN if self.found[place.origin].kind != "folder" else self.found[place.origin]
        elif is_runs or present.kind not in ("file", "link") or (is_moved and self._is_untouched(place, status)):
            left = present
        else:
            left = UNKNOWN
        self.left[path] = left
        if place.origin and self._history.lacks_content(place):
            self._find_in_place(place.origin, path, present if is_lost(left) else left)
        found = self.found.get(place.origin or "", left)
        if is_moved and present and present.kind == left.kind == found.kind == "folder":
            for name in _names_in(path):
                place.child(name)

    def _find_in_place(self, origin: str, path: str, version: Version | None) -> None:
        """The run moved it or changed its mode, and never wrote to it."""
        if version and (known := self.found.get(origin, version)).kind == version.kind:
            self.found[origin] = version._replace(mode=known.mode)
            self.read_from[origin] = path

    def _is_untouched(self, place: TrackedPath, status: os.stat_result | None) -> bool:
        """For a file that only went along with its directory."""
        assert status
        mtime = self._earliest(Stamp.of(status)).mtime_ns
        return place.origin not in self._history.originals and min(mtime, status.st_ctime_ns) <= self._record.started_ns

    def _kept(self, event: Kept | Left) -> Version:
        stamp, slot = event.stamp, f"{self._directory.kept}/{event.slot}"
        kind, compared = host.kind_of(stamp.mode), (stamp.inode, stamp.size, stamp.mtime_ns)
        version = Version(kind, carried_mode(stamp.mode), stamp.size, compared, 0, None, event.owner)
        if event.slot and (status := status_at(slot)):
            is_written_to = status.st_ino == stamp.inode and status.st_mtime_ns != stamp.mtime_ns  # through a hard link
            if not is_written_to:
                copy = Version.on_disk(status, partial(_pin, slot, is_ours=True))
                return version._replace(size=copy.size, read=copy.read, pin=copy.pin)
        return version

    def _earliest(self, stamp: Stamp) -> Stamp:
        """Undoing a later run makes new files, which stand for those that this run left."""
        while stamp not in self._history.written and stamp in self._restored:
            stamp = self._restored[stamp]
        return stamp

    @cached_property
    def _restored(self) -> dict[Stamp, Stamp]:
        undos = (each for each in undo.listing(self._state) if each.undoes and each.order > self._record.order)
        logs = (undo_log.read(UndoDir(self._state, each.id).log) for each in undos)
        return {new: earlier for log in logs for new, earlier in log.restored.items() if new != earlier}


class Interim(NamedTuple):
    path: str  # of a file that was saved from outside while the run went on, which the run then replaced
    copy: str


def is_lost(version: Version) -> bool:
    return version.kind in ("file", "link") and version.read is None


def on_disk(path: str, status: os.stat_result) -> Version:
    return Version.on_disk(status, partial(_pin, path, is_ours=status.st_uid == os.geteuid()))


@contextmanager
def _pin(path: str, is_ours: bool) -> Iterator[Pinned]:
    if (pinned := pin_at(path)) is None:
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    with pinned, host.temporary_chmod(pinned, stat.S_IRUSR) if is_ours else nullcontext():
        yield pinned


def _may_enter(directory: str) -> bool:
    with _pin(directory, is_ours=False) as pinned:
        return os.access(pinned.path, os.R_OK | os.X_OK)


def _names_in(directory: str) -> list[str]:
    with _pin(directory, is_ours=False) as pinned:
        return [name for name, _, _ in host.list_dir(pinned)]
