"""The only way to protected files: from a resource's descriptor downwards, never through a symlink."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING, Protocol, TypeVar

from chio_sandbox.brokers.files.host import Batches, Inode, Pinned, error, inode_of, scan_dir
from chio_sandbox.brokers.files.view import Resource, View
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Kind
from chio_sandbox.linux import files

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.fork import ForkOverlay
    from chio_sandbox.brokers.files.layers import Layers
    from chio_sandbox.brokers.files.quarantine.changes import Changes

_T = TypeVar("_T")


class ChangeRecorder(Protocol):
    """Hears of each change to the user's own files, by host path, before it is made. An OSError stops the change."""

    def creating(self, path: str, directory: Pinned) -> None: ...

    def changing(self, path: str, pinned: Pinned, may_write: bool) -> None: ...

    def removing(self, path: str, pinned: Pinned) -> None: ...

    def removed(self) -> None:
        """Confirm that the last removal succeeded. Without this call, the recorder checks the disk itself."""

    def moving(self, old: str, new: str, moved: Pinned, replaced: Pinned | None, exchanges: bool) -> None: ...


class Host:
    def __init__(self, view: View, workspace: "Layers | None" = None, recorder: ChangeRecorder | None = None) -> None:
        """With `workspace`, a fork stands in for the project, and for every resource that lies in the project."""
        self.view = view
        self._recorder = recorder
        # Linux refuses to write to a file whose owner isn't mapped, so every file is shown as the caller's.
        self.owner = os.geteuid(), os.getegid()
        self.require_live: Callable[[], None] = lambda: None  # long work calls it, and it raises once the run has ended
        self.on_long_work: Callable[[], None] = lambda: None  # the back end's, for each such call that passes
        # Set by the back end. Descriptors opened by that path on that inode must be switched to the copy.
        self.on_copied: Callable[[str, Inode, Pinned], None] = lambda path, inode, copy: None
        self.on_dir_replaced: Callable[[Pinned, Pinned], None] = lambda old, new: None
        self.hands_over = False  # whether the worker gets the descriptors themselves, and so shares pages and locks
        self.fork: ForkOverlay | None = None
        self.layers: dict[str, tuple[Changes, str]] = {}  # each resource's quarantine, and where it lies in that
        self.shown_inodes: dict[Inode, Inode] = {}  # the first number of each file that a fork has renumbered
        if workspace:
            from chio_sandbox.brokers.files import fork

            self.fork = (fork.ForkOverlay if workspace.manifest is None else fork.ForkCopy)(view, workspace)
        self.judged: dict[str, set[Inode | None]] = {}  # what guards have found at each path, for this call
        self._anchors: dict[str, int] = {}
        for resource in view.resources:
            self.open(resource)

    def open(self, resource: Resource) -> None:
        if resource.name not in self._anchors:
            self._anchors[resource.name] = (self.fork.pin_dir if self.fork else files.pin_exact)(resource.directory)

    def close(self) -> None:
        while self._anchors:
            os.close(self._anchors.popitem()[1])

    def pin(self, path: str, resource: Resource | None = None) -> Pinned:
        if pinned := self.find(path, resource):
            return pinned
        raise error(errno.ENOENT)

    def find(self, path: str, resource: Resource | None = None) -> Pinned | None:
        """As `pin`, with None if nothing is there."""
        resource = resource or self.view.holder_of(path)
        if resource is None:
            return None
        below = path[len(resource.name) :]
        try:
            if place := self.layers.get(resource.name):
                changes, below = place[0], place[1] + below
                return changes.layer.pin_over(below) or changes.pin_shadow(below) or changes.layer.find_on_host(below)
            start = "." if resource.is_dir else paths.split(resource.host)[1]
            return Pinned(files.pin_beneath(self._anchors[resource.name], start + below))
        except FileNotFoundError:
            return None
        except OSError as failure:
            # A directory on the way is no longer one. ESTALE has Linux look the whole path up again.
            raise error(errno.ESTALE) if failure.errno in (errno.ELOOP, errno.ENOTDIR) else failure from None

    def pin_dirs_behind(self, path: str, resource: Resource) -> list[int]:
        """O_PATH descriptors of each directory whose entries show at `path`. For a lone file, its parents."""
        below = path[len(resource.name) :]
        places = [(self._anchors[resource.name], below)]
        if layer := self.layers.get(resource.name):
            places.append((layer[0].layer.upper, layer[1] + below if resource.is_dir else paths.split(layer[1])[0]))
        on_host = resource.host + below if resource.is_dir else paths.split(resource.host)[0]
        if self.fork and (in_project := self.fork.in_project(on_host)):
            places.append(in_project)
        pins = []
        for top, relative in places:
            with suppress(OSError):
                pins.append(files.pin_beneath(top, f".{relative}/."))
        return pins

    def anchor_of(self, resource: Resource) -> int:
        """The resource's directory, or the one that holds its file."""
        return self._anchors[resource.name]

    def place(self, path: str, resource: Resource | None = None) -> "tuple[Changes, str] | None":
        """The quarantine that holds `path`, and the path relative to it."""
        resource = resource or self.view.holder_of(path)
        layer = self.layers.get(resource.name) if resource else None
        return (layer[0], layer[1] + path[len(resource.name) :]) if layer and resource else None

    def pin_in(self, directory: Pinned, path: str, resource: Resource | None) -> Pinned:
        """Open the last component of `path` with O_PATH, relative to this very directory."""
        if place := self.place(path, resource):
            over = None if type(directory) is Pinned else place[0].layer.pin_over(place[1])
            if over := over or place[0].pin_shadow(place[1]):
                return over
        return Pinned(files.pin_beneath(directory.fd, path.rpartition("/")[2]))

    def entries(self, directory: Pinned, path: str, resource: Resource | None = None) -> list[tuple[str, int, int]]:
        """As `list_dir`, with what is in quarantine."""
        return list(chain.from_iterable(self.scan(directory, path, resource)))

    def scan(self, directory: Pinned, path: str, resource: Resource | None = None) -> Batches:
        place = self.place(path, resource)
        return place[0].layer.scan(place[1], directory) if place else scan_dir(directory)

    def make(
        self, directory: Pinned, path: str, resource: Resource | None, kind: Kind, make: Callable[[int], _T]
    ) -> _T:
        """`make` takes the descriptor of the directory that is to get the new name."""
        if place := self.place(path, resource):
            return place[0].make(place[1], kind, directory, make)
        self.creating(path, directory)
        return make(directory.fd)

    def creating(self, path: str, directory: Pinned) -> None:
        if self.fork:
            self.fork.prepare_change(paths.split(path)[0])
        if kept := self.recorder_of(path):
            kept[0].creating(kept[1], directory)

    def changing(self, path: str, pinned: Pinned, may_write: bool) -> bool:
        """Tell the recorder and the fork of a coming change. True if the caller must copy the file first."""
        if kept := self.recorder_of(path):
            kept[0].changing(kept[1], pinned, may_write)
        return self.prepare_change(path)

    def removing(self, path: str, pinned: Pinned) -> None:
        self.prepare_change(path)
        if kept := self.recorder_of(path):
            kept[0].removing(kept[1], pinned)

    def remove(self, path: str, directory: Pinned, doomed: Pinned) -> None:
        self.removing(path, doomed)
        (os.rmdir if stat.S_ISDIR(doomed.status.st_mode) else os.unlink)(paths.split(path)[1], dir_fd=directory.fd)
        if self._recorder and not self.fork:
            self._recorder.removed()

    def status(self, path: str, resource: Resource | None = None) -> os.stat_result | None:
        try:
            pinned = self.find(path, resource)
        except OSError as failure:
            if failure.errno == errno.ESTALE:
                return None
            raise
        if pinned is None:
            return None
        os.close(pinned.fd)
        return pinned.status

    def require_as_judged(self, path: str, status: os.stat_result | None) -> None:
        """Raise ESTALE unless the guards judged this very inode. The host may have swapped the file meanwhile."""
        if path in self.judged and self.judged[path] != {status and inode_of(status)}:
            raise error(errno.ESTALE)

    def require_mode(self, status: os.stat_result, access: int) -> None:
        """Check the owner's mode bits when we are root, since Linux would let the broker bypass them."""
        if self.owner[0] == 0 and (status.st_mode >> 6) & access != access:
            raise error(errno.EACCES)

    def require_access(self, pinned: Pinned, access: int) -> None:
        """As `require_mode`, where no host call follows that would make the ordinary user's check."""
        status = pinned.status
        if access == os.R_OK and status.st_uid == self.owner[0] and status.st_mode & stat.S_IRUSR:
            return  # no access list or mount option takes that from the owner
        self.require_mode(status, access)
        if not os.access(pinned.path, access):
            raise error(errno.EACCES)

    def prepare_change(self, path: str) -> bool:
        """Comes before any change to what is at `path`, or to the names in it. True if it must be copied first."""
        return self.fork is not None and self.fork.prepare_change(path)

    def recorder_of(self, path: str) -> tuple[ChangeRecorder, str] | None:
        """The undo recorder and the host path. None without undo, or in a fork, which keeps its own originals."""
        if self._recorder is None:
            return None
        on_host = self.view.host_path_of(path)
        return None if self.fork and paths.is_under(on_host, self.view.resources[0].host) else (self._recorder, on_host)

    def statvfs(self, resource: Resource) -> os.statvfs_result:
        return os.statvfs(self._anchors[resource.name])
