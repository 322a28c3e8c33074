"""The worker's /proc: a list of names in Linux's, with the sandbox's own processes only."""

import errno
import os
import re
import stat
from collections.abc import Callable

from chio_sandbox.brokers.files.host import Pinned, error, list_dir
from chio_sandbox.confine.seccomp import builder
from chio_sandbox.confine.seccomp.interfaces import Caller, Place, Processes
from chio_sandbox.confine.seccomp.mounts import Mounts
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.network import HOSTNAME
from chio_sandbox.linux import files
from chio_sandbox.linux.process import stat_fields

_OF_THE_MACHINE = paths.with_ancestors(
    f"/proc/{name}"
    for name in """
    cgroups cpuinfo diskstats filesystems loadavg meminfo mounts self stat swaps thread-self uptime version vmstat
    sys/crypto/fips_enabled sys/fs/file-max sys/fs/nr_open sys/fs/pipe-max-size sys/kernel/cap_last_cap
    sys/kernel/hostname sys/kernel/ngroups_max sys/kernel/osrelease sys/kernel/ostype sys/kernel/overflowgid
    sys/kernel/overflowuid sys/kernel/pid_max sys/kernel/random/boot_id sys/kernel/random/entropy_avail
    sys/kernel/random/uuid sys/kernel/threads-max sys/kernel/version sys/net/core/somaxconn
    sys/net/ipv4/ip_local_port_range sys/vm/max_map_count sys/vm/mmap_min_addr sys/vm/overcommit_memory
    sys/vm/overcommit_ratio sys/vm/swappiness
    """.split()  # noqa: SIM905
)
_OF_A_PROCESS = re.compile(
    r"/proc/([0-9]{1,9})(?:/task/[0-9]+)?(?:/(auxv|cgroup|children|cmdline|comm|cwd|environ|exe|gid_map|io|limits|maps"
    r"|mountinfo|mounts|oom_score|oom_score_adj|root|schedstat|smaps|smaps_rollup|stat|statm|status|task|uid_map|wchan"
    r"|fd|fdinfo|fd/[0-9]+|fdinfo/[0-9]+))?"
)
_PRIVATE = ("auxv", "cwd", "environ", "exe", "fd", "io", "maps", "smaps")  # how their names start
_HAS_NOT_EXECUTED = 0x40
_MOST_REWRITTEN = 1 << 20
_MAPPED_FILE = re.compile(rb"(?<= )/.*")


class Procfs:
    def __init__(self, mounts: Mounts, processes: Processes) -> None:
        self._mounts = mounts
        root = mounts.spaces.root
        self._top = root + builder.PROC if root else "/proc"
        self._is_ours: Callable[[int], bool] = (lambda pid: pid > 1) if root else processes.is_ours

    def pin(self, shown: str) -> Pinned:
        """A symlink is not followed."""
        if shown in _OF_THE_MACHINE:
            return Pinned(os.open(self._top + shown.removeprefix("/proc"), os.O_PATH | os.O_NOFOLLOW))
        if not (match := _OF_A_PROCESS.fullmatch(shown)):
            raise error(errno.ENOENT)
        # Pinned before it is judged, so that the pid can't pass to another process in between.
        with Pinned(os.open(f"{self._top}/{match[1]}", os.O_PATH)) as process:
            if not self._is_ours(int(match[1])):
                raise error(errno.ENOENT)
            return Pinned(files.pin_beneath(process.fd, f".{shown[match.end(1) :]}"))

    def require_inspectable(self, caller: Caller, shown: str) -> None:
        """Linux would keep a run's commands apart, and each from our own processes. It sees only us, though."""
        match = _OF_A_PROCESS.fullmatch(shown)
        if not (match and (match[2] or "").startswith(_PRIVATE)) or match[1] in _ids_of(caller):
            return
        facts = stat_fields(pid := int(match[1]), self._top)
        while int(facts[6]) & _HAS_NOT_EXECUTED:  # so it may be a copy of init
            if not self._is_ours(parent := int(facts[1])):
                raise error(errno.EACCES)
            facts = stat_fields(parent, self._top)
        if _tag_of(pid, self._top) != _tag_of(caller.thread, "/proc"):
            raise error(errno.EACCES)

    def entries(self, directory: Place) -> list[tuple[str, int, int]]:
        if directory.shown == "/proc":
            return [
                each
                for each in list_dir(directory.pinned)
                if (self._is_ours(int(each[0])) if each[0].isdigit() else f"/proc/{each[0]}" in _OF_THE_MACHINE)
            ]
        listed = {f"{directory.shown}/{each[0]}": each for each in list_dir(directory.pinned)}
        return [each for path, each in listed.items() if path in _OF_THE_MACHINE or _OF_A_PROCESS.fullmatch(path)]

    def plain_text(self, caller: Caller, shown: str) -> str | None:
        """What a symlink says. None for one that stands for a process's open file."""
        name = paths.split(shown)[1]
        if name in ("self", "thread-self"):
            return ("{}" if name == "self" else "{}/task/{}").format(*_ids_of(caller))
        return {"mounts": "self/mounts", "root": "/"}.get(name)

    def made_up(self, place: Place) -> bytes | None:
        """What a file says instead, if its own text is about the host's view."""
        name = paths.split(place.shown)[1]
        if stat.S_ISREG(place.mode) and name in ("maps", "smaps"):
            with open(place.pinned.path, "rb") as file:
                if len(text := file.read(_MOST_REWRITTEN)) == _MOST_REWRITTEN:
                    return None  # a worker could make it gigabytes long, and the copy would be our memory
            shown = _MAPPED_FILE.sub(self._as_shown, text)
            return None if shown == text else shown
        if name in ("mounts", "mountinfo"):
            form = "chio {1} chio {2} 0 0\n" if name == "mounts" else "{0} 1 0:0 / {1} {2} - chio chio {2}\n"
            rows = (
                (_escaped(each.path), "ro" if each.kind == "read-only" else "rw")
                for each in self._mounts.table.values()
            )
            return os.fsencode("".join(form.format(number, *row) for number, row in enumerate(rows, 1)))
        return {"cgroup": b"0::/\n", "hostname": f"{HOSTNAME}\n".encode()}.get(name)

    def _as_shown(self, match: re.Match[bytes]) -> bytes:
        return os.fsencode(next(self._mounts.shown_paths(path := os.fsdecode(match[0])), path))


def _ids_of(caller: Caller) -> list[str]:
    """Those of its process and its thread, as it knows them."""
    return [caller.status(field).split()[-1] for field in ("NStgid", "NSpid")]


def _tag_of(pid: int, top: str) -> list[bytes]:
    """The limit by which a command's processes are known."""
    with open(f"{top}/{pid}/limits", "rb") as file:
        return [line for line in file if line.startswith(b"Max file locks")]


def _escaped(path: str) -> str:
    return re.sub(r"[ \t\n\\]", lambda match: f"\\{ord(match[0]):03o}", path)
