"""A memory cgroup beneath the caller's own, where the host lets us make one."""

import os
from contextlib import suppress

from msgspec import Struct

from chio_sandbox.linux.mounts import host_mounts

_PREFIX = "chio-run-"


class _Dialect(Struct, frozen=True):
    limit: str
    swap: str
    swap_counts_memory: bool
    events: str


_V1 = _Dialect("memory.limit_in_bytes", "memory.memsw.limit_in_bytes", True, "memory.oom_control")
_V2 = _Dialect("memory.max", "memory.swap.max", False, "memory.events")


class MemoryCgroup:
    def __init__(self, path: str, dialect: _Dialect) -> None:
        self._path = path
        self._dialect = dialect

    @classmethod
    def create(cls, limit: int, pid: int) -> "MemoryCgroup | None":
        """Put `pid` under a limit, or return None if no cgroup is delegated to us."""
        parent, dialect = _delegated_parent()
        if parent is None:
            return None
        group = cls(f"{parent}/{_PREFIX}{os.getpid()}-{os.urandom(4).hex()}", dialect)
        try:
            os.mkdir(group._path)
            group._write(dialect.limit, limit)
            with suppress(FileNotFoundError):  # swap is not accounted on every host
                group._write(dialect.swap, limit if dialect.swap_counts_memory else 0)
            group._write("cgroup.procs", pid)
        except OSError:
            group.remove()
            return None
        return group

    def has_killed(self) -> bool:
        with open(f"{self._path}/{self._dialect.events}") as events:
            return any(line.startswith("oom_kill ") and int(line.split()[1]) for line in events)

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)

    def _write(self, name: str, value: int) -> None:
        with open(f"{self._path}/{name}", "r+") as file:
            file.write(str(value))


def is_delegated() -> bool:
    return _delegated_parent()[0] is not None


def _delegated_parent() -> tuple[str | None, _Dialect]:
    """Our own cgroup, never one beside it: the worker must stay under the limits that bind its caller."""
    with suppress(OSError), open("/proc/self/cgroup") as table:
        rows = [line.rstrip("\n").split(":", 2) for line in table]
        own = {controller: path for _, controllers, path in rows for controller in controllers.split(",")}
        for mount in host_mounts():
            is_v1 = mount.kind == "cgroup" and "memory" in mount.options
            path = own.get("memory" if is_v1 else "")
            if not (is_v1 or mount.kind == "cgroup2") or path is None or not path.startswith(mount.root):
                continue
            folder = os.path.normpath(f"{mount.path}/{path[len(mount.root) :]}")
            if os.access(folder, os.W_OK) and (is_v1 or _hands_down_memory(folder)):
                return folder, _V1 if is_v1 else _V2
    return None, _V2


def _hands_down_memory(folder: str) -> bool:
    with open(f"{folder}/cgroup.subtree_control") as controllers:
        return "memory" in controllers.read().split()


def remove_abandoned() -> None:
    """A supervisor that was killed leaves its cgroup, empty. Linux refuses to remove one that is in use."""
    parent, _ = _delegated_parent()
    for name in os.listdir(parent) if parent else ():
        if name.startswith(_PREFIX) and not os.path.exists(f"/proc/{name.removeprefix(_PREFIX).split('-')[0]}"):
            with suppress(OSError):
                os.rmdir(f"{parent}/{name}")
