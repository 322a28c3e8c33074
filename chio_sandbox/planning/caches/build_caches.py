"""Build caches that stay warm between a project's runs.

A cache holds what its runs could read, and later runs execute it. So runs share one only if their authority is the
same, and only one that could change the sources anyway adds to it. A worker never writes there itself: its changes
go to scratch space, and the plain files among them are copied once it has gone.
"""

import fcntl
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress

from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.linux.disks import Reserve
from chio_sandbox.planning.caches import cache_dirs
from chio_sandbox.planning.plan import Plan
from chio_sandbox.store import build_caches as stored
from chio_sandbox.store import sandboxes
from chio_sandbox.store.state_dir import StateDir

_MAX_DEPTH = 8
_MAX_NAMES = 100_000  # from one run
_PLAINLY = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


def prepare(plan: Plan, layer: str) -> int:
    """Returns a descriptor whose lock keeps the cache from being pruned."""
    directory = cache_dirs.of_builds(plan.state_directory, plan.spec, layer)
    os.makedirs(stored.top(plan.state_directory), mode=0o700, exist_ok=True)
    os.makedirs(directory, exist_ok=True)
    fcntl.flock(mark := os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    os.makedirs(f"{directory}/content", exist_ok=True)  # only now, as it may have been pruned meanwhile
    os.chmod(f"{directory}/content", 0o755)
    os.utime(directory)
    return mark


def keep(plan: Plan, built: Mapping[str, int], ended_well: bool) -> None:
    """It only saves time, so it may fail. `built` has the directory of each cache's changes, which this closes."""
    spec = plan.spec
    # Consent can be withdrawn, and a sub-worker's grant is never used again.
    may_add = "write" in spec.grant.get(paths.WORKSPACE, ()) and not spec.private and not spec.parent_run
    for layer, changes in built.items():
        with suppress(OSError):
            if may_add and ended_well and os.listdir(changes):
                _add(plan, layer, changes)
        os.close(changes)
    sandboxes.sweep(StateDir(plan.state_directory))  # where a back end with no mounts had put those


def _add(plan: Plan, layer: str, changes: int) -> None:
    state, spec = plan.state_directory, plan.spec
    directory = cache_dirs.for_builds(state, spec, layer, spec.fork)
    os.makedirs(os.path.dirname(directory), exist_ok=True)
    with stored.locked(os.path.dirname(directory)):
        copier = _Copier(directory, os.fstat(changes), spec.limits.reserve)
        if spec.fork and not os.path.isdir(directory):
            copier.start_from(cache_dirs.of_builds(state, spec, layer))
        try:
            copier.copy(changes, f"{directory}/content", _MAX_DEPTH)
        finally:
            stored.trim(state, directory)


class _Copier:
    def __init__(self, directory: str, owner: os.stat_result, reserve: int | None) -> None:
        """Root's worker is another user, and must own what it is to change."""
        above = os.path.dirname(directory)
        self._directory, self._draft = directory, f"{above}/draft"
        self._owner = owner.st_uid, owner.st_gid
        self._reserve = Reserve(os.statvfs(above), reserve)
        self._bytes_left, self._names_left = stored.MOST_BYTES_EACH, _MAX_NAMES

    def start_from(self, other: str) -> None:
        stored.remove(self._draft)
        for directory, _, names in os.walk(other):
            self._make_dir(copy := paths.rebase(directory, other, self._draft))
            for name in names if directory != other else ():
                os.link(f"{directory}/{name}", f"{copy}/{name}")
        os.rename(self._draft, self._directory)

    def copy(self, source: int, target: str, depth: int) -> None:
        for name, status in self._entries(source):
            path, is_dir = f"{target}/{name}", stat.S_ISDIR(status.st_mode)
            if not (is_dir and depth) and not stat.S_ISREG(status.st_mode):
                stored.remove(path)  # overlayfs marks a removal with a device
                continue
            with suppress(PermissionError), files.closing(os.open(name, _PLAINLY, dir_fd=source)) as opened:
                if not is_dir:
                    self._copy_file(opened, status, path)
                    continue
                if "user.overlay.opaque" in os.listxattr(opened) or not os.path.isdir(path):
                    stored.remove(path)
                    self._make_dir(path)
                self.copy(opened, path, depth - 1)

    def _entries(self, directory: int) -> Iterator[tuple[str, os.stat_result]]:
        for name in os.listdir(directory):
            status = os.stat(name, dir_fd=directory, follow_symlinks=False)
            if self._names_left and status.st_size <= self._bytes_left:
                if self._reserve.seconds_left(os.statvfs(self._directory), status.st_size) < 0:
                    return
                self._names_left -= 1
                self._bytes_left -= status.st_size
                yield name, status

    def _copy_file(self, source: int, status: os.stat_result, path: str) -> None:
        """By a rename, since a fork may have a hard link to the earlier one, and another run may be reading it."""
        stored.remove(self._draft)
        with open(self._draft, "xb") as draft:
            os.fchown(draft.fileno(), *self._owner)
            os.fchmod(draft.fileno(), 0o700 if status.st_mode & stat.S_IXUSR else 0o600)
            while os.sendfile(draft.fileno(), source, None, 1 << 30):
                pass
        if os.path.isdir(path):
            stored.remove(path)
        os.rename(self._draft, path)

    def _make_dir(self, path: str) -> None:
        os.mkdir(path, 0o755)
        if os.path.dirname(path) not in (os.path.dirname(self._draft), self._draft):
            os.chown(path, *self._owner)
