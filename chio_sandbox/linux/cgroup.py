"""The caller's memory cgroup, and one for the worker where the host lets us make it."""

import os
from contextlib import suppress

from msgspec import Struct

from chio_sandbox.linux.mounts import host_mounts

_PREFIX = "chio-run-"
_SYSTEMD_UNITS = (".scope", ".service")
_TASKS_KEPT = 32


class ControlFiles(Struct, frozen=True):
    limit: str
    swap: str
    events: str
    held: tuple[str, ...]  # the memory.stat fields for what Linux can't simply reclaim


_V1 = ControlFiles(
    "memory.limit_in_bytes", "memory.memsw.limit_in_bytes", "memory.oom_control", ("total_rss", "total_shmem")
)
_V2 = ControlFiles("memory.max", "memory.swap.max", "memory.events", ("anon", "shmem"))


class Hierarchy(Struct, frozen=True):
    directories: list[str]  # our own cgroup, then each one above it that we can see
    files: ControlFiles


def own_hierarchy(controller: str = "memory") -> Hierarchy:
    with suppress(OSError), open("/proc/self/cgroup") as table:
        rows = [line.rstrip("\n").split(":", 2) for line in table]
        own = {name: path for _, controllers, path in rows for name in controllers.split(",")}
        is_v1 = controller in own
        path = own.get(controller if is_v1 else "", "")
        for mount in host_mounts():
            is_ours = mount.kind == "cgroup" and controller in mount.options if is_v1 else mount.kind == "cgroup2"
            if is_ours and f"{path}/".startswith(f"{mount.root.rstrip('/')}/"):
                names = [name for name in path[len(mount.root) :].split("/") if name]
                directories = ["/".join((mount.path, *names[:depth])) for depth in range(len(names), -1, -1)]
                return Hierarchy([] if ".." in names else directories, _V1 if is_v1 else _V2)
    return Hierarchy([], _V2)


def tasks_to_spare() -> int | None:
    """How many more processes and threads our cgroups have room for, less a few for us and the caller."""
    rooms = []
    for directory in own_hierarchy("pids").directories:
        with suppress(OSError, ValueError):
            rooms.append(int(_words(f"{directory}/pids.max")[0]) - int(_words(f"{directory}/pids.current")[0]))
    return max(min(rooms) - min(min(rooms) // 4, _TASKS_KEPT), 1) if rooms else None


class OomKills:
    """Detects OOM kills after this object is made: in a cgroup, or else anywhere on the host."""

    def __init__(self, hierarchy: Hierarchy) -> None:
        counters = (f"{directory}/{hierarchy.files.events}" for directory in hierarchy.directories)
        self._path = next(filter(os.path.exists, counters), "/proc/vmstat")
        self._before = self._count()

    def has_killed(self) -> bool:
        return self._count() > self._before

    def _count(self) -> int:
        with suppress(OSError, ValueError):
            return int(_words(self._path, after="oom_kill")[0])
        return 0


class MemoryCgroup:
    def __init__(self, parent: str, files: ControlFiles) -> None:
        self._parent = parent
        self._path = f"{parent}/{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}"
        self._leaf: str | None = None
        self.hierarchy = Hierarchy([self._path], files)

    @classmethod
    def create(cls, limit: int, *children: int) -> "MemoryCgroup | None":
        """Put our children under a limit, or return None if no cgroup is delegated to us."""
        hierarchy = own_hierarchy()
        parent, files = _parent_for(hierarchy, {os.getpid(), *children}), hierarchy.files
        if parent is None:
            return None
        group = cls(parent, files)
        try:
            os.mkdir(group._path)
            for pid in children:
                group.admit(pid)
            if files is _V2 and not _enables_memory(parent):
                group._move_to_leaf()
            _write(f"{group._path}/{files.limit}", limit)
            with suppress(FileNotFoundError):  # swap is not accounted on every host
                _write(f"{group._path}/{files.swap}", limit if files is _V1 else 0)  # memsw is memory plus swap
        except OSError:
            group._leave_leaf()
            for pid in children:
                with suppress(OSError):
                    _write(f"{hierarchy.directories[0]}/cgroup.procs", pid)
            group.remove()
            return None
        return group

    def admit(self, pid: int) -> None:
        _write(f"{self._path}/cgroup.procs", pid)

    def has_met_its_limit(self) -> bool:
        """Whether this cgroup hit its own limit. If not, the host or an ancestor cgroup ran out of memory."""
        if self.hierarchy.files is _V2:
            return _words(f"{self._path}/memory.events", after="oom")[0] != "0"
        peak, limit = (int(_words(f"{self._path}/memory.{name}_in_bytes")[0]) for name in ("max_usage", "limit"))
        return peak >= limit * 0.95

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)
        self._leave_leaf()

    def _move_to_leaf(self) -> None:
        """In version 2, a cgroup that enables a controller for its children may hold no process itself."""
        self._leaf = f"{self._path}-supervisor"
        os.mkdir(self._leaf)
        _write(f"{self._leaf}/cgroup.procs", os.getpid())
        _write(f"{self._parent}/cgroup.subtree_control", "+memory")

    def _leave_leaf(self) -> None:
        leaf, self._leaf = self._leaf, None
        if leaf:
            with suppress(OSError):
                _write(f"{self._parent}/cgroup.subtree_control", "-memory")
                for pid in _words(f"{leaf}/cgroup.procs"):
                    with suppress(ProcessLookupError):
                        _write(f"{self._parent}/cgroup.procs", pid)
                os.rmdir(leaf)


def is_delegated() -> bool:
    return _parent_for(own_hierarchy(), {os.getpid()}) is not None


def _parent_for(hierarchy: Hierarchy, ours: set[int]) -> str | None:
    """Choose a parent cgroup that keeps the worker under all its caller's limits, and moves no other process."""
    with suppress(OSError, IndexError):
        own = hierarchy.directories[0]
        if os.access(own, os.W_OK):
            if hierarchy.files is _V1 or _enables_memory(own):
                return own
            is_ours_alone = set(map(int, _words(f"{own}/cgroup.procs"))) <= ours
            if is_ours_alone and "memory" in _words(f"{own}/cgroup.controllers"):
                return own
        above = hierarchy.directories[1]
        # Only systemd may manage the cgroup above one of its units.
        may_go_beside = hierarchy.files is _V2 and not own.endswith(_SYSTEMD_UNITS) and os.access(above, os.W_OK)
        if may_go_beside and _enables_memory(above) and not _has_limits(own):
            return above
    return None


def _enables_memory(directory: str) -> bool:
    return "memory" in _words(f"{directory}/cgroup.subtree_control")


def _has_limits(directory: str) -> bool:
    names = (name for name in os.listdir(directory) if name.endswith((".max", ".high", "cpuset.cpus", "cpuset.mems")))
    return any(_words(f"{directory}/{name}")[:1] not in ([], ["max"]) for name in names)


def remove_abandoned(hierarchy: Hierarchy) -> None:
    """A supervisor that was killed leaves its cgroup, empty. Linux refuses to remove one that is in use."""
    for parent in hierarchy.directories[: 1 if hierarchy.files is _V1 else 2]:
        with suppress(OSError):
            for name in os.listdir(parent):
                if name.startswith(_PREFIX) and not os.path.exists(f"/proc/{name.split('-')[2]}"):
                    with suppress(OSError):
                        os.rmdir(f"{parent}/{name}")


def _words(path: str, after: str | None = None) -> list[str]:
    with open(path) as file:
        words = file.read().split()
    return words if after is None else words[words.index(after) + 1 :]


def _write(path: str, value: int | str) -> None:
    with open(path, "r+") as file:
        file.write(str(value))
