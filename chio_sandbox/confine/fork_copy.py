"""A fork with no overlayfs: while it has runs, it is a whole copy of the project with the fork's changes in it.

The copy is the fork for exactly as long as its manifest exists, and `upper` is the fork at all other times. Neither
step here harms the tree that it reads, so a crash or a full disk at any point leaves the fork as it was.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from chio_sandbox.brokers.files import fork_trees, host
from chio_sandbox.brokers.files.disk_reserve import DiskReserve
from chio_sandbox.brokers.files.fork_trees import SPARE_WHITEOUT, WHITEOUT, Entries, Manifest, Unchanged
from chio_sandbox.brokers.files.host import Inode, Pinned
from chio_sandbox.confine import fork_index
from chio_sandbox.errors import StateError
from chio_sandbox.hostfs.removing import remove_tree
from chio_sandbox.linux import files, mounts
from chio_sandbox.store.forks import ForkDir

_INDEX = ".git/index"
_MOST_SYNCED_SINGLY = 256
_SECONDS_BETWEEN_NEWS = 3


def lay_out(directory: ForkDir, project: int, forked_at: float, say: Callable[[str], None]) -> None:
    """Call this and `fold` under the fork's lock, while it has no user. This one needs the fork to be folded."""
    draft = f"{directory.manifest}.new"
    try:
        with (
            Pinned(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)) as listed,
            Pinned(files.pin_exact(directory.upper)) as upper,
        ):
            own, opaque = fork_trees.walk(upper.fd)
            with _building(directory.copy, upper, own) as copy:
                copied = _merge(upper.fd, own, opaque, project, copy, Manifest(listed.fd), say)
                for index in copy.indexes:
                    _restamp(copy.top, index, copied, forked_at)
            os.fsync(listed.fd)
        _sync(directory.path)
        os.rename(draft, directory.manifest)
        _sync(directory.path)
    except OSError as error:
        raise StateError(
            f"{directory.path}: can't copy the project there, as a fork needs without overlayfs ({error.strerror})",
            "free some space, or set CHIO_HOME to a directory on a disk with room",
        ) from None
    finally:
        _clear_away(directory)


def fold(directory: ForkDir) -> None:
    """Keep only the changes. If that can't be done now, the copy stays, and serves every command as well."""
    _clear_away(directory)
    with (
        suppress(OSError),
        directory.rearranging(),
        Pinned(os.open(directory.manifest, os.O_RDONLY)) as listed,
        Pinned(files.pin_exact(directory.copy)) as copy,
    ):
        own = fork_trees.changes_in(copy.fd, Manifest(listed.fd))
        with _building(directory.next_upper, copy, own) as upper:
            for path, status in own.items():
                if status is WHITEOUT:
                    upper.white_out(path)
                else:
                    upper.add(path, partial(fork_trees.pin, copy.fd, path), status, may_link=True)
        if upper.has_spare_whiteouts:
            os.close(os.open(directory.needs_copy, os.O_CREAT, 0o600))
        for path in filter(os.path.exists, (directory.contents, directory.originals)):
            _sync(path)
        files.rename(files.AT_FDCWD, directory.next_upper, files.AT_FDCWD, directory.upper, files.RENAME_EXCHANGE)
        _sync(directory.path)
        if not upper.has_spare_whiteouts:
            with suppress(FileNotFoundError):
                os.unlink(directory.needs_copy)
        os.unlink(directory.manifest)
        _sync(directory.path)  # or the manifest could outlast a part of its copy
    _clear_away(directory)


def _clear_away(directory: ForkDir) -> None:
    for tree in (directory.next_upper, *(() if os.path.exists(directory.manifest) else (directory.copy,))):
        with suppress(OSError):
            remove_tree(tree)


def _sync(path: str, sync: Callable[[int], None] | None = None) -> None:
    with Pinned(os.open(path, os.O_RDONLY)) as file:
        (sync or os.fsync)(file.fd)


def _sync_own(top: Pinned, own: Entries) -> None:
    """One sync of the file system is quicker than many of files, but also writes out all of the project's copy."""
    kept = [path for path, status in own.items() if stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)]
    is_many = len(kept) > _MOST_SYNCED_SINGLY
    for path in ["."] if is_many else [*kept, "."]:
        with fork_trees.pin(top.fd, path) as pinned:
            _sync(pinned.path, mounts.sync_file_system if is_many else None)


_Pin = Callable[[], AbstractContextManager[Pinned]]


class _Builder:
    """Fills a new tree, parents first. Its directories stay open to us until `finish`."""

    def __init__(self, top: Pinned) -> None:
        self.top = top
        self._directories: list[tuple[str, _Pin, os.stat_result]] = []
        self._first_names: dict[Inode, str] = {}
        self._reserve = DiskReserve()
        self._reserve.keep(top.path, (), None)
        self._may_clone = True
        self.has_spare_whiteouts = False
        self.indexes: list[str] = []  # git's

    def add(self, path: str, pin: _Pin, status: os.stat_result, may_link: bool = False) -> os.stat_result:
        """Returns the new file's status."""
        with self._place(path) as (at, name), pin() as original:
            if stat.S_IFMT(original.status.st_mode) != stat.S_IFMT(status.st_mode):
                raise host.error(errno.ENOENT)
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=at)
                self._directories.append((path, pin, status))
                return status
            if may_link:
                files.link(original.fd, at, name)
                return status
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink("", dir_fd=original.fd), name, dir_fd=at)
            elif stat.S_ISREG(status.st_mode):
                self._copy_file(original, at, name)
                self.indexes += [path] if f"/{path}".endswith(f"/{_INDEX}") else []
            else:
                os.mknod(name, stat.S_IFMT(status.st_mode), dir_fd=at)
            _make_like(status, at, name)
            return os.stat(name, dir_fd=at, follow_symlinks=False)

    def add_keeping_links(self, path: str, pin: _Pin, status: os.stat_result) -> None:
        first = self._first_names.setdefault(host.inode_of(status), path)
        is_link = first != path and not stat.S_ISDIR(status.st_mode)
        self.add(path, partial(fork_trees.pin, self.top.fd, first) if is_link else pin, status, may_link=is_link)

    def add_placeholder(self, path: str, status: os.stat_result) -> os.stat_result:
        with self._place(path) as (at, name):
            (os.mkdir if stat.S_ISDIR(status.st_mode) else os.mknod)(name, 0, dir_fd=at)
            return os.stat(name, dir_fd=at, follow_symlinks=False)

    def white_out(self, path: str) -> None:
        with self._place(path) as (at, name):
            try:
                os.mknod(name, stat.S_IFCHR, dir_fd=at)
            except PermissionError:
                os.mknod(name, SPARE_WHITEOUT, dir_fd=at)
                if os.stat(name, dir_fd=at).st_mode != SPARE_WHITEOUT:
                    raise
                self.has_spare_whiteouts = True

    def finish(self) -> None:
        for path, pin, status in reversed(self._directories):
            with self._place(path) as (at, name):
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError), pin() as original:
                    host.copy_attributes(original.path, f"{files.by_descriptor(at)}/{name}")
                _make_like(status, at, name)

    @contextmanager
    def _place(self, path: str) -> Iterator[tuple[int, str]]:
        above, name = os.path.split(path)
        with Pinned(files.pin_beneath(self.top.fd, above or ".")) as parent:
            yield parent.fd, name

    def _copy_file(self, original: Pinned, at: int, name: str) -> None:
        with (
            Pinned(files.reopen(original.fd, os.O_RDONLY | os.O_NONBLOCK)) as source,
            Pinned(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at)) as copy,
        ):
            self._may_clone = self._may_clone and files.clone(source.fd, copy.fd)
            self._reserve.require(copy.fd, 0 if self._may_clone else source.status.st_blocks * 512, copy.status.st_dev)
            if not self._may_clone:
                host.copy_data(source.fd, copy.fd)
            host.copy_attributes(source.fd, copy.fd)


@contextmanager
def _building(path: str, like: Pinned, own: Entries) -> Iterator[_Builder]:
    """The fork's `own` files are on the disk by the end, since the tree that they came from is about to go."""
    os.mkdir(path, 0o700)
    with Pinned(files.pin_exact(path)) as top:
        yield (builder := _Builder(top))
        builder.finish()
        host.copy_attributes(like.path, top.path)
        _sync_own(top, own)
    _make_like(like.status, files.AT_FDCWD, path)


def _merge(
    upper: int,
    own: Entries,
    opaque: Collection[str],
    project: int,
    copy: _Builder,
    manifest: Manifest,
    say: Callable[[str], None],
) -> dict[str, fork_index.Copied]:
    """Returns what came from the project."""
    for path, status in _with_progress(own, "the fork's changes", say):
        if status is WHITEOUT:
            manifest.note(path)
        else:
            copy.add_keeping_links(path, partial(fork_trees.pin, upper, path), status)
    copied, showing = {}, {""}  # the second has the project's directories that the fork doesn't cover
    for path, status in _with_progress(fork_trees.walk(project, is_forks=False)[0], "the project for the fork", say):
        if host.kind_of(status.st_mode) == "device":
            continue
        is_shown, unchanged = os.path.dirname(path) in showing, None
        if is_shown and path not in own:
            try:
                made = copy.add(path, partial(_pin_readable, project, path), status)
                copied[path] = status, made
            except (FileNotFoundError, NotADirectoryError):  # the user has just removed it
                continue
            except PermissionError:
                made = copy.add_placeholder(path, status)
            unchanged = Unchanged(status.st_ctime_ns, made.st_mtime_ns, is_readable=path in copied)
        manifest.note(path, unchanged)
        if is_shown and stat.S_ISDIR(own.get(path, status).st_mode) and path not in opaque:
            showing.add(path)
    return copied


def _with_progress(entries: Entries, what: str, say: Callable[[str], None]) -> Iterator[tuple[str, os.stat_result]]:
    said_at = time.monotonic()
    for done, entry in enumerate(entries.items()):
        if time.monotonic() - said_at >= _SECONDS_BETWEEN_NEWS:
            say(f"copying {what}: {done:,} of {len(entries):,} files")
            said_at = time.monotonic()
        yield entry


def _pin_readable(project: int, path: str) -> Pinned:
    """A file that can't be read fails as it is opened, before anything is made."""
    pinned = Pinned(files.pin_beneath(project, path))
    if stat.S_ISDIR(pinned.status.st_mode) and not os.access(pinned.path, os.R_OK | os.X_OK):
        os.close(pinned.fd)
        raise host.error(errno.EACCES)
    return pinned


def _restamp(copy: Pinned, path: str, copied: dict[str, fork_index.Copied], forked_at: float) -> None:
    with Pinned(files.pin_beneath(copy.fd, path)) as index:
        status, top = index.status, path.removesuffix(_INDEX)
        if status.st_size <= fork_index.MAX_BYTES and os.access(index.path, os.R_OK | os.W_OK):
            with open(index.path, "r+b") as file:
                content = fork_index.restamped(file.read(), lambda name: copied.get(top + name), forked_at)
                file.seek(0)
                file.write(content)
            os.utime(index.path, ns=(status.st_atime_ns, status.st_mtime_ns))  # git distrusts entries as late as this


def _make_like(status: os.stat_result, at: int, name: str) -> None:
    """The owner comes last, since root in a container may have no power over another's file."""
    if not stat.S_ISLNK(status.st_mode):
        dropped = 0 if stat.S_ISDIR(status.st_mode) else host.SET_ID_BITS
        os.chmod(name, stat.S_IMODE(status.st_mode) & ~dropped, dir_fd=at)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=at, follow_symlinks=False)
    if (status.st_uid, status.st_gid) != (os.geteuid(), os.getegid()):
        with suppress(OSError):  # only root can keep another user's ownership
            os.chown(name, status.st_uid, status.st_gid, dir_fd=at, follow_symlinks=False)
