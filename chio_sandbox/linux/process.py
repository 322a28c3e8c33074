"""Namespaces, capabilities and the other attributes of a process."""

import ctypes
import errno
import os
import signal
import struct
from contextlib import suppress

from chio_sandbox.linux.libc import checked, libc, prctl, syscall

NEW_MOUNT = 0x00020000
NEW_CGROUP = 0x02000000
NEW_UTS = 0x04000000
NEW_IPC = 0x08000000
NEW_USER = 0x10000000
NEW_PID = 0x20000000
NEW_NET = 0x40000000
NEW_TIME = 0x00000080
DAC_OVERRIDE, DAC_READ_SEARCH, SYS_PTRACE, WAKE_ALARM = 1, 2, 19, 35

_SET_PDEATHSIG, _SET_DUMPABLE, _CAPBSET_DROP, _SET_SECUREBITS, _SET_NO_NEW_PRIVS = 1, 4, 24, 28, 38
# NOROOT and NO_CAP_AMBIENT_RAISE, each locked, and KEEP_CAPS locked off: uid 0 regains nothing by exec.
_SECUREBITS = 0b1110_0011
_CAPABILITY_VERSION_3 = 0x20080522
_RT_SIGACTION = {"x86_64": 13, "aarch64": 134}
_SIGNALS_OF_LIBC = (32, 33)


def unshare(namespaces: int) -> None:
    checked(libc.unshare(namespaces))


def enter(namespace: int) -> None:
    checked(libc.setns(namespace, 0))


def die_with_parent() -> None:
    """Set PR_SET_PDEATHSIG to SIGKILL. A change of uid or gid clears it, so call this again after one."""
    prctl(_SET_PDEATHSIG, signal.SIGKILL)


def spoilt_by_spawning() -> list[int]:
    """The signals that have their default action here, and that glibc's posix_spawn makes a child ignore."""
    return [number for number in _SIGNALS_OF_LIBC if not any(_sigaction(number, None)[:8])]


def restore_default_action(number: int) -> None:
    """The C library's own sigaction refuses those."""
    _sigaction(number, bytes(32))


def _sigaction(number: int, action: bytes | None) -> bytes:
    syscall(_RT_SIGACTION[os.uname().machine], number, action, before := ctypes.create_string_buffer(32), 8)
    return before.raw


def be_killed_first() -> None:
    """When memory runs out, Linux then chooses this process or its descendants before any ordinary one."""
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def close_all_but(*kept: int) -> None:
    """Close all other descriptors. os.closerange is avoided: some Python builds make one call per number."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd not in kept:
            with suppress(OSError):  # one of them was the listing's own
                os.close(fd)


def map_own_ids(uid: int, gid: int) -> None:
    """In a new user namespace, keep the ids that we had before it."""
    map_ids("self", f"{uid} {uid} 1", f"{gid} {gid} 1")


def map_ids(pid: int | str, uid_map: str, gid_map: str) -> None:
    for name, text in (("setgroups", "deny"), ("uid_map", uid_map), ("gid_map", gid_map)):
        with open(f"/proc/{pid}/{name}", "w") as file:
            file.write(text)


def mapped_ids(name: str) -> list[range]:
    """The ids that exist in our user namespace, by "uid_map" or "gid_map"."""
    with open(f"/proc/self/{name}") as table:
        rows = [[int(field) for field in line.split()] for line in table]
    return [range(first, first + count) for first, _, count in rows]


def stat_fields(pid: int | str, top: str = "/proc") -> list[bytes]:
    """The fields of its `stat` that follow the name."""
    with open(f"{top}/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def keep_only(kept: int) -> None:
    """Close all other descriptors, and point the standard streams at /dev/null."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(null, fd)
    close_all_but(0, 1, 2, kept)


def forbid_inspection() -> None:
    """Keep other processes of the same uid out of our memory, environment and descriptors."""
    prctl(_SET_DUMPABLE, 0)


def allow_inspection() -> None:
    prctl(_SET_DUMPABLE, 1)


def replace_command_line(name: bytes) -> None:
    """Overwrite argv in memory, since anyone who can see the process can read /proc/PID/cmdline."""
    start, end = map(int, stat_fields("self")[45:47])
    ctypes.memmove(start, name[: end - start - 1].ljust(end - start, b"\0"), end - start)


def drop_capabilities(keep: int, may_trace: bool = False) -> None:
    """Drop every capability but `keep`. Neither this process nor anything that it runs can get one back.

    Linux lets a process reschedule another only if it has all of that one's capabilities. So keeping one
    that does nothing in a user namespace (CAP_WAKE_ALARM) keeps a worker from starving us. With `may_trace`,
    we can also read the memory of our user namespace's processes that are not dumpable.
    """
    prctl(_SET_SECUREBITS, _SECUREBITS)
    for capability in range(64):
        try:
            prctl(_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL: past the last one that this Linux knows
                raise
    _set_permitted(1 << keep, effective=may_trace << SYS_PTRACE)
    forbid_new_privileges()


def keep_only_capability(capability: int) -> None:
    """Drop all other capabilities of a process outside the sandbox. It has none unless root started it."""
    header, sets = struct.pack("Ii", _CAPABILITY_VERSION_3, 0), ctypes.create_string_buffer(24)
    checked(libc.capget(header, sets))
    kept = struct.unpack_from("I", sets)[0] & 1 << capability
    checked(libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)))
    forbid_new_privileges()


def forbid_new_privileges() -> None:
    prctl(_SET_NO_NEW_PRIVS, 1)


def drop_last_capability() -> None:
    _set_permitted(0)


def _set_permitted(mask: int, effective: int = 0) -> None:
    sets = struct.pack("6I", effective, mask & 0xFFFFFFFF | effective, 0, 0, mask >> 32, 0)
    checked(libc.capset(struct.pack("Ii", _CAPABILITY_VERSION_3, 0), sets))
