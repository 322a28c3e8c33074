"""The file broker's part of the view: its resources, and the frame of made-up names that leads to them."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from chio_sandbox.brokers.files.host import Inode, Pinned, error, inode_of
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.brokers.files.view import ViewEntry
from chio_sandbox.confine.seccomp.copies import write_file
from chio_sandbox.confine.seccomp.file_calls import Latest
from chio_sandbox.confine.seccomp.interfaces import Place
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files

Entry = tuple[str, int, int]  # a name, its inode number and its type bits

_TYPES = {"folder": stat.S_IFDIR, "file": stat.S_IFREG, "link": stat.S_IFLNK}
_UNKNOWN_INODE = 0xFFFFFFFF
_MOST_UNREAD = 1024


class ServedFiles:
    """The operations' `Resolver`. Nothing is remembered of a name, so there is nothing to keep in step."""

    def __init__(self, service: FileService, frame: str) -> None:
        """In `frame`, each made-up name becomes a real file at its first use, so that it can be handed over."""
        self._service = service
        self._host = service.host
        self._looking = LookupOperations[Target](service, self)
        self._frame = frame
        self._frame_pin = files.pin_exact(frame)
        self._made: dict[str, tuple[str, bytes]] = {"/": ("folder", b"")}
        os.chmod(frame, 0o755)
        self._unread = Latest[tuple[str, Inode], int](_MOST_UNREAD)  # listings admitted at an open, and not yet begun

    def admit_listing(self, directory: Place) -> None:
        """At the open of one that is served, ahead of one call of `entries`."""
        if self._looking.open_dir(directory)[0]:
            key = directory.path, inode_of(directory.pinned.status)
            self._unread.keep(key, self._unread.get(key, 0) + 1)

    def pin(self, target: Target) -> Pinned:
        if target.resource is None:
            raise error(errno.EACCES)
        if target.is_orphan and isinstance(target, Place):
            return Pinned(os.dup(target.pinned.fd))
        pinned = self._host.pin(target.path, target.resource)
        if target.mode and stat.S_IFMT(target.mode) != stat.S_IFMT(pinned.status.st_mode):
            os.close(pinned.fd)
            raise error(errno.ESTALE)
        return pinned

    def pin_held(self, target: Target) -> Pinned:
        return self.pin(target)

    def pin_parent(self, target: Target) -> Pinned:
        return self.pin(Target(paths.split(target.path)[0], target.resource, mode=stat.S_IFDIR))

    def status_in(self, directory: Target, name: str, path: str) -> os.stat_result | None:
        try:
            with self._host.pin(path, directory.resource) as pinned:
                return pinned.status
        except FileNotFoundError:
            return None

    def has_writer(self, target: Target) -> bool:
        with self.pin(target) as pinned:
            return inode_of(pinned.status) in self._service.provenance.writers

    def follow_new_inode(self, target: Target, copy: Pinned) -> None:
        if isinstance(target, Place):
            self._host.on_copied(target.path, inode_of(target.pinned.status), copy)

    def note_changed(self, target: Target, child: str | None = None) -> None:
        pass

    def note_removed(self, directory: Target, name: str, removed: Pinned, after: os.stat_result) -> None:
        if inode_of(after) in (provenance := self._service.provenance).writers:
            provenance.lost_names[inode_of(after)] = paths.join(directory.path, name)

    def _pin_served(self, shown: str, target: Target, is_late: bool) -> Pinned:
        """Raises ENOENT for a name that the worker may not see, there or not."""
        if is_late and not (target.entry or target.resource):
            target.entry = self._service.late_entries.look_up(shown)
            if target.entry is None:
                raise error(errno.ENOENT)
        if target.entry is None:
            above, name = paths.split(target.path)
            return self._looking.pin_name(Target(above, target.resource), name)
        if target.resource and self._looking.sees(target.path):
            target.mode = _TYPES[target.entry.kind]
            with suppress(OSError):  # the frame stands even where the host has nothing
                return self.pin(target)
            if target.path == target.resource.name and not target.resource.is_dir:  # a file that is granted alone
                raise error(errno.ENOENT)
        return self._pin_made_up(shown, target.entry)

    def _pin_made_up(self, shown: str, entry: ViewEntry) -> Pinned:
        if self._made.get(shown) != (entry.kind, entry.content):
            for directory in reversed(list(paths.ancestors(shown))):
                self._make_up(directory, ViewEntry())
            self._make_up(shown, entry)
        return Pinned(files.pin_beneath(self._frame_pin, f".{shown}"))

    def _make_up(self, shown: str, entry: ViewEntry) -> None:
        if self._made.get(shown) == (entry.kind, entry.content):
            return
        if self._made.pop(shown, None):  # a further grant has changed it
            os.unlink(self._frame + shown)
        if entry.kind == "folder":
            os.mkdir(self._frame + shown, 0o755)
        elif entry.kind == "link":
            os.symlink(entry.content, self._frame + shown)
        else:
            write_file(self._frame + shown, entry.content, 0o755 if entry.is_program else 0o644)
        self._made[shown] = entry.kind, entry.content

    def _served_entries(self, directory: Place) -> Iterator[Entry]:
        if is_admitted := bool(self._unread.get(key := (directory.path, inode_of(directory.pinned.status)))):
            self._unread[key] -= 1
        else:
            is_admitted, _ = self._looking.open_dir(directory)
        self._looking.require_listable(directory, is_admitted)
        if is_admitted and not directory.entry:
            return self._looking.scan(directory, directory.pinned)
        if is_admitted:  # what is pinned may be made up
            with self.pin(directory) as pinned:
                found = self._looking.scan(directory, pinned)
        else:
            ways = self._looking.entries_on_the_way(directory).items()
            found = ((name, status.st_ino, stat.S_IFMT(status.st_mode)) for name, status in ways)
        frame = directory.entry.children if directory.entry else {}
        if directory.entry and directory.entry.on_demand and not directory.resource:
            frame = self._service.late_entries.entries_in(directory.path) | frame
        made_up = [
            (name, _UNKNOWN_INODE, _TYPES[entry.kind])
            for name, entry in frame.items()
            if not entry.resource or self._service.kernel.sees(entry.resource.name)
        ]
        return chain(made_up, (each for each in found if each[0] not in frame))
