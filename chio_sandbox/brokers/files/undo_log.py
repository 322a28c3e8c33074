"""What a plain run did to the user's files: the events of its undo log, and what they add up to.

A run and its sub-workers append to one log, and each replays it, as `diff` and `undo` do later.
Paths are the host's, and in events they have the spelling of receipts.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain

import msgspec
from msgspec import Struct

from chio_sandbox.kernel import paths


class Stamp(Struct, frozen=True, array_like=True):
    """The stat fields that a rename preserves, and that an edit or a chmod changes."""

    mode: int
    inode: int
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns)


class _Event(Struct, frozen=True, array_like=True, tag=str.lower):
    pass


class Kept(_Event, frozen=True):
    """Comes before a change to something that the run didn't make."""

    path: str
    stamp: Stamp
    owner: tuple[int, int]
    slot: str | None  # the name of its content in the kept directory. None while the file itself still has that
    copied_bytes: int = 0  # none for a hard link


class Created(_Event, frozen=True):
    path: str


class Removed(_Event, frozen=True):
    path: str


class Stayed(_Event, frozen=True):
    """The removal of this path failed."""

    path: str


class Moved(_Event, frozen=True):
    """A rename. It is logged before the attempt, and again with `is_done` if it succeeded."""

    old: str
    new: str
    inode: int
    exchanges: bool
    is_done: bool


class Written(_Event, frozen=True):
    """The run was the last to change the file that has this stamp."""

    device: int
    stamp: Stamp


class Left(_Event, frozen=True):
    """What a path held when the run ended. A run that was killed has none of these."""

    path: str
    stamp: Stamp
    owner: tuple[int, int]
    slot: str | None


class Restored(_Event, frozen=True):
    """An undo made a new file that stands for an earlier one."""

    new: Stamp
    earlier: Stamp


Event = Kept | Created | Removed | Stayed | Moved | Written | Left | Restored


@cache
def _decoder() -> "msgspec.json.Decoder[Event]":
    """A run that changes nothing has no use for it."""
    return msgspec.json.Decoder(Event)


class TrackedPath:
    """A name in the tree as the run has it. Moving a directory moves one of these, whatever the directory holds."""

    __slots__ = ("children", "is_removed", "left", "origin")

    def __init__(self, origin: str | None, is_removed: bool = False) -> None:
        self.origin = origin  # where it was before the run. None if the run made it
        self.is_removed = is_removed
        self.left: Left | None = None
        self.children: dict[str, TrackedPath] = {}

    def child(self, name: str) -> "TrackedPath":
        if (found := self.children.get(name)) is None:
            found = self.children[name] = TrackedPath(self.origin and paths.join(self.origin, name))
        return found


class UndoHistory:
    def __init__(self) -> None:
        self.originals: dict[str, Kept] = {}  # by origin
        # For each original that `compact` has dropped, the hash of its origin, and whether the user would miss it.
        self.compacted: dict[int, bool] = {}
        self.interims: list[Kept] = []  # what someone else saved during the run, and the run then replaced
        self.written: set[Stamp] = set()
        self.restored: dict[Stamp, Stamp] = {}
        self.copied_bytes = 0
        self.unconfirmed: Moved | None = None  # a rename that is the log's last word
        self._top = TrackedPath("/")
        self._latest: dict[tuple[int, int], Stamp] = {}  # of each inode, so that `written` grows only with those

    def replay(self, lines: bytes) -> None:
        for line in filter(None, lines.split(b"\n")):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):  # a full disk may have cut it short
                self.add(_decoder().decode(line))

    def add(self, event: Event) -> None:
        self.unconfirmed = None
        match event:
            case Written():
                inode = event.device, event.stamp.inode
                self.written.discard(self._latest.get(inode, event.stamp))
                self.written.add(event.stamp)
                self._latest[inode] = event.stamp
            case Created():
                self._put(event.path, TrackedPath(None))
            case Removed():
                self._remove(*paths.split(paths.from_wire(event.path)))
            case Stayed():
                place = self.place(paths.from_wire(event.path))
                place.is_removed, place.origin = False, place.origin if place.origin in self.originals else None
            case Kept():
                self._add_kept(event)
            case Moved() if event.is_done:
                moved, other = (self.place(paths.from_wire(path)) for path in (event.old, event.new))
                moved.is_removed = other.is_removed = False
                self._put(event.old, other if event.exchanges else TrackedPath(None))
                if not event.exchanges:
                    self._remove(*paths.split(paths.from_wire(event.old)))
                self._put(event.new, moved)
            case Moved():
                self.unconfirmed = event
            case Left():
                self.place(paths.from_wire(event.path)).left = event
            case Restored():
                self.restored[event.new] = event.earlier

    def forget(self, inode: tuple[int, int]) -> None:
        """It has no name left. Some file systems never use its number again."""
        if stamp := self._latest.pop(inode, None):
            self.written.discard(stamp)

    def compact(self, path: str) -> None:
        """After a removal that worked. The log has the original, and the run need only know that it has gone.

        A directory stays, since the user may make it again, and all that is then in it must count as an original.
        """
        directory, name = paths.split(path)
        holder = self.place(directory)
        if holder.origin and (place := holder.children.get(name)) and place.is_removed and not place.children:
            origin = paths.join(holder.origin, name)
            if place.origin == origin and (kept := self.originals.get(origin)) and kept.slot:
                self.compacted[hash(origin)] = _would_be_missed(origin, self.originals.pop(origin))
                del holder.children[name]

    def count_deleted(self) -> int:
        """A file that was moved, or replaced by another, is not missed."""
        left = ((path, place.origin) for path, place in self.touched() if not place.is_removed)
        present = {hash(name) for names in left for name in names}
        whole = ((hash(origin), _would_be_missed(origin, kept)) for origin, kept in self.originals.items())
        return sum(is_missed and key not in present for key, is_missed in chain(whole, self.compacted.items()))

    def place(self, path: str) -> TrackedPath:
        place = self._top
        for name in filter(None, path.split("/")):
            place = place.children.get(name) or self._add_child(place, name)
        return place

    def touched(self) -> Iterator[tuple[str, TrackedPath]]:
        """Parents come first, and children that are added to one meanwhile come too."""
        pending = [("/", self._top)]
        while pending:
            path, place = pending.pop()
            if place.origin != path or path in self.originals:
                yield path, place
            pending += [(paths.join(path, name), child) for name, child in place.children.items()]

    def accounts_for(self, place: TrackedPath, stamp: Stamp) -> bool:
        """Whether the file is as the run found it or made it."""
        original = self.originals.get(place.origin or "")
        return stamp in self.written or (original is not None and original.stamp == stamp)

    def lacks_content(self, place: TrackedPath) -> bool:
        """Whether the only copy of what the user had is the file at this place."""
        original = self.originals.get(place.origin or "")
        return place.origin is not None and (original is None or (not original.slot and has_content(original.stamp)))

    def _add_child(self, holder: TrackedPath, name: str) -> TrackedPath:
        child = holder.child(name)
        was_no_dir = (found := self.originals.get(holder.origin or "")) and not stat.S_ISDIR(found.stamp.mode)
        if was_no_dir or hash(child.origin) in self.compacted:  # so what has the name now is not what the run found
            child.origin = None
        return child

    def _add_kept(self, kept: Kept) -> None:
        place = self.place(paths.from_wire(kept.path))
        place.is_removed = False
        self.copied_bytes += kept.copied_bytes
        if place.origin and self.lacks_content(place):
            first = self.originals.get(place.origin, kept)
            stamp = msgspec.structs.replace(kept.stamp, mode=first.stamp.mode)
            self.originals[place.origin] = msgspec.structs.replace(kept, stamp=stamp)
        elif not self.accounts_for(place, kept.stamp):  # two workers may have kept it at once
            self.interims.append(kept)

    def _remove(self, directory: str, name: str) -> None:
        """A name that the run made and removed is forgotten, since it may go through millions."""
        holder = self.place(directory)
        place = holder.children.get(name) or self._add_child(holder, name)
        place.is_removed = True
        hides_original = holder.origin is not None and paths.join(holder.origin, name) in self.originals
        if not (place.origin or place.children or hides_original):
            del holder.children[name]

    def _put(self, path: str, place: TrackedPath) -> None:
        directory, name = paths.split(paths.from_wire(path))
        self.place(directory).children[name] = place


def has_content(stamp: Stamp) -> bool:
    return stat.S_ISREG(stamp.mode) or stat.S_ISLNK(stamp.mode)


def _would_be_missed(origin: str, kept: Kept) -> bool:
    return has_content(kept.stamp) and "/.git/" not in origin


def encoded(event: Event) -> bytes:
    """With a line end on both sides, so that a line which was cut short spoils no other."""
    return b"\n%b\n" % msgspec.json.encode(event)


def read(log: str) -> UndoHistory:
    history = UndoHistory()
    with suppress(FileNotFoundError), open(log, "rb") as lines:
        for line in lines:
            history.replay(line)
    return history
