"""What the broker does differently in a fork: it keeps originals, and makes up for what overlayfs can't do."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.brokers.files import host, originals
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.fork_trees import Manifest
from chio_sandbox.brokers.files.host import End, Pinned
from chio_sandbox.brokers.files.layers import Layers
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.view import View
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.linux.files import ABSENT


class ForkOverlay:
    def __init__(self, view: View, layers: Layers) -> None:
        self._view = view
        self._layers = layers
        self._project = view.resources[0].host
        self._owner = os.geteuid(), os.getegid()
        self._kept: set[str] = set()

    def pin_dir(self, host_path: str) -> int:
        if (relative := self._relative(host_path)) is None:
            return files.pin_exact(host_path)
        try:
            return files.pin_beneath(self._layers.merged, relative)
        except OSError as failure:
            raise OSError(failure.errno, f"{failure.strerror} in the fork", host_path) from None

    def locate(self, host_path: str) -> str:
        relative = self._relative(os.path.normpath(host_path))
        return host_path if relative is None else f"{files.by_descriptor(self._layers.merged)}/{relative}"

    def in_project(self, host_path: str) -> tuple[int, str] | None:
        """The project's own directory, and the way from it to that path."""
        relative = self._relative(host_path)
        return None if relative is None else (self._layers.lower, f"/{relative}")

    def pin_if_unchanged(self, path: str) -> Pinned | None:
        """The project's own file, unless the fork has its own by that name."""
        relative = self._relative(self._view.host_path_of(path))
        return None if relative is None or self._is_ours(relative) else _pin_if_there(self._layers.lower, relative)

    def prepare_change(self, path: str) -> bool:
        relative = self._relative(self._view.host_path_of(path))
        return relative is not None and self._prepare(relative)

    def require_space_to_copy(self, path: str, pinned: Pinned) -> None:
        """Overlayfs copies all of one of the project's files on its first change."""
        if DISK_RESERVE.has(pinned.fd, pinned.status.st_blocks * 512, pinned.status.st_dev):
            return
        if unchanged := self.pin_if_unchanged(path):
            os.close(unchanged.fd)
            DISK_RESERVE.refuse(pinned.fd)

    def rename(self, old: End, new: End, flags: int, provenance: Provenance, require_live: Callable[[], None]) -> None:
        """Overlayfs won't move a directory that the project has a part in, so it is first made the fork's own."""
        moving = (old, new) if flags == files.RENAME_EXCHANGE else (old,)
        self.prepare_change(new[0])
        for path, directory, name in moving:
            if self.prepare_change(path):
                with Pinned(files.pin_beneath(directory.fd, name)) as foreign:
                    host.replace_with_copy(foreign, directory, name, require_live)
        for end in (*moving, None):
            try:
                files.rename(old[1].fd, old[2], new[1].fd, new[2], flags)
                return
            except OSError as failure:
                places = [self._relative(self._view.host_path_of(path)) for path, _, _ in (old, new)]
                if failure.errno != errno.EXDEV or end is None or None in places:
                    raise
            relative = self._relative(self._view.host_path_of(end[0]))
            if relative and stat.S_ISDIR(os.stat(end[2], dir_fd=end[1].fd, follow_symlinks=False).st_mode):
                self._copy_up(relative, require_live)
                _rebuild(end[1], end[2], provenance)

    def _relative(self, host_path: str) -> str | None:
        if not paths.is_under(host_path, self._project):
            return None
        return host_path[len(self._project) + 1 :] or "."

    def _is_ours(self, relative: str) -> bool:
        try:
            os.close(files.pin_beneath(self._layers.upper, relative))
        except OSError as failure:
            if failure.errno not in ABSENT:
                raise
            return False
        return True

    def _prepare(self, relative: str) -> bool:
        """Keep the original, and those of the directories above it, which overlayfs is about to copy too."""
        if self._is_ours(relative):
            return False
        above = os.path.dirname(relative)
        while above and above not in self._kept and not self._is_ours(above):
            self._keep(above)
            above = os.path.dirname(above)
        status = self._keep(relative)
        if status is None or stat.S_ISDIR(status.st_mode):
            return False
        # Overlayfs copies a file with its owner and group, which an ordinary user's mount can't give away.
        return self._owner[0] != 0 and (status.st_uid, status.st_gid) != self._owner

    def _keep(self, relative: str) -> os.stat_result | None:
        if (pinned := _pin_if_there(self._layers.merged, relative)) is None:
            return None
        with pinned:
            if relative not in self._kept:
                originals.keep(relative, pinned, self._layers.originals, self._layers.contents)
                self._kept.add(relative)
            return pinned.status

    def _copy_up(self, top: str, require_live: Callable[[], None]) -> None:
        """The slow part of moving a directory. It can stop anywhere, since it changes no name and no content."""
        pending = [top]
        while pending:
            relative = pending.pop()
            self._prepare(relative)
            with Pinned(files.pin_beneath(self._layers.merged, relative)) as directory:
                _touch(directory)
                for name, _, kind in host.list_dir(directory):
                    require_live()
                    if stat.S_ISDIR(kind):
                        pending.append(f"{relative}/{name}")
                    elif not self._is_ours(f"{relative}/{name}"):
                        with Pinned(files.pin_beneath(directory.fd, name)) as file:
                            if self._prepare(f"{relative}/{name}"):
                                host.replace_with_copy(file, directory, name, require_live)
                            else:
                                DISK_RESERVE.require(file.fd, file.status.st_blocks * 512)
                                _touch(file)


class ForkCopy(ForkOverlay):
    """A plain tree, in which only the manifest tells the project's files from the fork's."""

    def __init__(self, view: View, layers: Layers) -> None:
        super().__init__(view, layers)
        assert layers.manifest is not None
        self._manifest = Manifest(layers.manifest)

    def require_space_to_copy(self, path: str, pinned: Pinned) -> None:
        pass

    def rename(self, old: End, new: End, flags: int, provenance: Provenance, require_live: Callable[[], None]) -> None:
        for path, directory, name in (old, new):
            self.prepare_change(path)
            relative = self._relative(self._view.host_path_of(path))
            if relative in self._manifest.names() and (moved := _pin_if_there(directory.fd, name)):
                os.close(moved.fd)
                names = self._manifest.names() if stat.S_ISDIR(moved.status.st_mode) else {}
                for inner in [each for each in names if each.startswith(f"{relative}/")]:
                    require_live()
                    self._take(inner)
        files.rename(old[1].fd, old[2], new[1].fd, new[2], flags)

    def _is_ours(self, relative: str) -> bool:
        return not self._manifest.names().get(relative)

    def _prepare(self, relative: str) -> bool:
        for path in reversed((f"/{relative}", *paths.ancestors(f"/{relative}"))):
            self._take(path[1:])
        return False

    def _take(self, relative: str) -> None:
        """If the user has changed it since, the original is the copy, whose late ctime makes that a conflict."""
        if not (unchanged := self._manifest.names().get(relative)):
            return
        if not unchanged.is_readable:
            raise host.error(errno.EACCES)  # an apply would put the empty placeholder in the real one's stead
        source = self._layers.merged
        with suppress(OSError), Pinned(files.pin_beneath(self._layers.lower, relative)) as present:
            source = self._layers.lower if present.status.st_ctime_ns == unchanged.project_ctime_ns else source
        if pinned := _pin_if_there(source, relative):
            with pinned:
                originals.keep(relative, pinned, self._layers.originals, self._layers.contents)
        self._manifest.note(relative)


def _rebuild(parent: Pinned, name: str, provenance: Provenance) -> None:
    """Move all that a directory holds into new directories, which then take its name. On failure, move it back."""
    draft = f".chio-{os.urandom(8).hex()}"
    directories: list[tuple[str, os.stat_result]] = []  # relative to the directory; parents come first
    try:
        _move_contents(parent, name, draft, directories, provenance)
        for relative, _ in reversed(directories[1:]):
            _remove_dir(parent, name + relative)
        os.rename(draft, name, src_dir_fd=parent.fd, dst_dir_fd=parent.fd)
    except OSError:
        drafts: list[tuple[str, os.stat_result]] = []
        with suppress(OSError):
            _move_contents(parent, draft, name, drafts, provenance)
            for relative, _ in reversed(drafts):
                _remove_dir(parent, draft + relative)
        raise
    finally:
        for relative, status in reversed(directories):
            with suppress(OSError), _pin_dir(parent, name + relative) as directory:
                with suppress(PermissionError):
                    os.chown(directory.path, status.st_uid, status.st_gid)
                os.utime(directory.path, ns=(status.st_atime_ns, status.st_mtime_ns))
                os.chmod(directory.path, stat.S_IMODE(status.st_mode))


def _move_contents(
    parent: Pinned, old: str, new: str, directories: list[tuple[str, os.stat_result]], provenance: Provenance
) -> None:
    pending = [""]
    while pending:
        relative = pending.pop()
        above, name = os.path.split(new + relative)
        with Pinned(files.pin_beneath(parent.fd, above or ".")) as holder, suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=holder.fd)
        with _pin_dir(parent, old + relative) as source, _pin_dir(parent, new + relative) as target:
            directories.append((relative, source.status))
            host.copy_attributes(source.path, target.path)
            for directory in (source, target):
                os.chmod(directory.path, stat.S_IMODE(source.status.st_mode) | stat.S_IRWXU)
            for name, _, kind in host.list_dir(source):
                if stat.S_ISDIR(kind):
                    pending.append(f"{relative}/{name}")
                    continue
                with Pinned(files.pin_beneath(source.fd, name)) as file:
                    was_own = provenance.is_own(file.status)
                    files.rename(source.fd, name, target.fd, name, files.RENAME_NOREPLACE)
                    if was_own:
                        provenance.note_written(os.fstat(file.fd))  # the move changed its ctime


def _pin_dir(parent: Pinned, relative: str) -> Pinned:
    """Open a directory with O_PATH. Raises ESTALE if another run in the fork has put a symlink there."""
    pinned = Pinned(files.pin_beneath(parent.fd, relative))
    if not stat.S_ISDIR(pinned.status.st_mode):
        os.close(pinned.fd)
        raise host.error(errno.ESTALE)
    return pinned


def _remove_dir(parent: Pinned, relative: str) -> None:
    above, name = os.path.split(relative)
    with _pin_dir(parent, above or ".") as holder:
        os.rmdir(name, dir_fd=holder.fd)


def _touch(pinned: Pinned) -> None:
    status = pinned.status
    files.set_times(pinned.fd, divmod(status.st_atime_ns, 10**9), divmod(status.st_mtime_ns, 10**9))


def _pin_if_there(top: int, relative: str) -> Pinned | None:
    try:
        return Pinned(files.pin_beneath(top, relative))
    except OSError as failure:
        if failure.errno not in ABSENT:
            raise
        return None
