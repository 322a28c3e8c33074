"""Answers to the questions that guards ask about files."""

import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.view import View
from chio_sandbox.hostfs import git_repository
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Kind
from chio_sandbox.linux import files

_MAX_INDEX_BYTES = 256 << 20


class HostFacts:
    def __init__(self, view: View, files_on_host: Host, provenance: Provenance) -> None:
        self._view = view
        self._host = files_on_host
        self._provenance = provenance
        self._locate: Callable[[str], str] = files_on_host.fork.locate if files_on_host.fork else str
        self._tracked: dict[host.Inode, int] = {}

    def kind(self, path: str) -> Kind | None:
        status = self._status(path)
        return status and host.kind_of(status.st_mode)

    def content(self, path: str) -> bytes:
        with self._pin(path) as pinned:
            if stat.S_ISLNK(pinned.status.st_mode):
                return os.readlink(b"", dir_fd=pinned.fd)
            return read_small_file(pinned, MAX_GUARDED_BYTES)

    def size(self, path: str) -> int:
        with self._pin(path) as pinned:
            return pinned.status.st_size

    def piece(self, path: str, offset: int, size: int) -> bytes:
        with self._pin(path) as pinned, open_file(pinned) as opened:
            return os.pread(opened.fd, size, offset)

    def walk(self, path: str) -> Iterator[tuple[str, Kind]]:
        pending = [path]
        while pending:
            directory = pending.pop()
            with self._host.pin(directory) as pinned:
                entries = [
                    (paths.join(directory, name), host.kind_of(mode))
                    for name, _, mode in self._host.entries(pinned, directory)
                ]
            for entry in entries:
                self._host.require_live()  # judging a large directory must not hold up the end of the run
                yield entry
            pending += [child for child, kind in entries if kind == "folder"]

    def is_tracked(self, path: str) -> bool:
        """Looks for the content's object id in the index, so an entry with the right name proves nothing."""
        from chio_sandbox.guards.git import git_objects

        with self._pin(path) as pinned:
            inode, changed = host.inode_of(pinned.status), pinned.status.st_ctime_ns
            if self._tracked.get(inode) == changed:
                return True  # and stays so while git rewrites the index around it
            content = read_small_file(pinned, MAX_GUARDED_BYTES)
        object_ids = git_objects.ids_of(content)
        for index in _indexes(self._view.host_path_of(path), self._locate):
            if any(object_id in index for object_id in object_ids):
                self._tracked[inode] = changed
                return True
        return False

    def is_in_history(self, path: str) -> bool:
        from chio_sandbox.guards.git.git_objects import Objects, ids_of

        found = git_repository.around(paths.split(self._view.host_path_of(path))[0], self._locate)
        common = found and self._view.name_of(os.path.realpath(found.common))
        return bool(common) and any(map(Objects(f"{common}/objects", self).has, ids_of(self.content(path))))

    def tracked_content(self, path: str) -> bytes:
        from chio_sandbox.guards.git import git_index, git_objects

        host_path = self._view.host_path_of(path)
        found = git_repository.around(paths.split(host_path)[0], self._locate)
        common = found and self._view.name_of(os.path.realpath(found.common))
        if found is None or common is None:
            return b""
        wanted = os.fsencode(host_path.removeprefix(paths.join(found.top, "")))
        with suppress(git_objects.Damaged):
            for index in _indexes(host_path, self._locate):
                if object_id := dict(git_index.blobs(index)).get(wanted):
                    return git_objects.Objects(f"{common}/objects", self).read(object_id)[:MAX_GUARDED_BYTES]
        return b""

    def is_own(self, path: str) -> bool:
        status = self._status(path)
        return status is not None and self._provenance.is_own(status)

    def is_linked(self, path: str) -> bool:
        with self._pin(path) as pinned:
            return pinned.status.st_nlink > 1

    def is_locked_outside(self, path: str) -> bool:
        status = self._status(path)
        if status is None or not stat.S_ISREG(status.st_mode) or host.inode_of(status) in self._provenance.locked:
            return False
        # A lock in the project doesn't show in a fork, which would copy the database in mid-write.
        original = self._host.fork.pin_if_unchanged(path) if self._host.fork else None
        if original is None and self._host.hands_over:
            return False  # both sides map the same pages, and the lock may well be the worker's
        with original or self._pin(path) as pinned, open_file(pinned) as opened:
            return files.conflicting_lock(opened.fd, files.RangeLock(fcntl.F_WRLCK)) is not None

    def _status(self, path: str) -> os.stat_result | None:
        status = self._host.status(path)
        self._host.judged.setdefault(path, set()).add(status and host.inode_of(status))
        return status

    def _pin(self, path: str) -> host.Pinned:
        pinned = self._host.pin(path)
        self._host.judged.setdefault(path, set()).add(host.inode_of(pinned.status))
        return pinned


def open_file(pinned: host.Pinned) -> host.Pinned:
    if not stat.S_ISREG(pinned.status.st_mode):
        raise host.error(errno.EINVAL)
    return host.Pinned(files.reopen(pinned.fd, os.O_RDONLY))


def read_small_file(pinned: host.Pinned, limit: int) -> bytes:
    if pinned.status.st_size > limit:
        raise host.error(errno.EFBIG)
    with open_file(pinned) as opened, open(opened.fd, "rb", closefd=False) as file:
        return file.read(pinned.status.st_size + 1)


def _indexes(host_path: str, locate: Callable[[str], str]) -> Iterator[bytes]:
    """The index files of the nearest repository. Git itself is never run: the worker can shape its settings.

    `locate` says where a host path is to be read, which for a fork is not in the project.
    """

    def read(path: str, limit: int) -> bytes:
        with host.Pinned(os.open(locate(path), os.O_PATH)) as pinned:
            return read_small_file(pinned, limit)

    found = git_repository.around(paths.split(host_path)[0], locate)
    if found is None:
        return
    with suppress(OSError, ValueError):
        room = _MAX_INDEX_BYTES
        for name in sorted(os.listdir(locate(found.own))):
            if name == "index" or name.startswith("sharedindex."):
                index = read(f"{found.own}/{name}", room)
                room -= len(index)
                if index.startswith(b"DIRC"):
                    yield index
