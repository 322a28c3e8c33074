"""What a child inherits, apart from its variables, descriptors and working directory."""

import ctypes
import os
import re

from chio_sandbox.linux.libc import libc

_OWN = "/proc/thread-self"
_FILES = ("limits", "cgroup", "oom_score_adj", "coredump_filter", "loginuid", "attr/current", "attr/exec")
_NAMESPACES = ("cgroup", "ipc", "mnt", "net", "pid_for_children", "time_for_children", "user", "uts")
_RIGHTS = rb"[UG]id|Groups|Cap|NoNewPrivs|Seccomp"
_HABITS = rb"Umask|SigBlk|SigIgn|Specul|THP|Cpus_allowed|Mems_allowed"
_OF_STAT = (2, 3, 4, 16, 37, 38)  # process group, session, terminal, niceness, real-time priority and policy
_GET_SECUREBITS, _GET_TIMERSLACK, _ONLY_ASK = 27, 30, -1
_POPULATE_WRITE = 23
_IOPRIO_GET = {"x86_64": 252, "aarch64": 31}


def of_this_thread() -> list[object]:
    """A value to compare with an earlier one. It lacks Landlock's rules, which `is_within_reach` notices."""
    stat, root = _read(f"{_OWN}/stat").rpartition(b")")[2].split(), os.stat("/")
    return [
        _status(_OWN, _RIGHTS + b"|" + _HABITS),
        rights_of(os.getpid()),
        [stat[field] for field in _OF_STAT if stat],
        [_read(f"{_OWN}/{name}") for name in _FILES],
        [_target(f"{_OWN}/ns/{name}") for name in _NAMESPACES],
        (root.st_dev, root.st_ino),
        (libc.prctl(_GET_SECUREBITS), libc.prctl(_GET_TIMERSLACK), libc.personality(_ONLY_ASK)),
        libc.syscall(_IOPRIO_GET.get(os.uname().machine, -1), 1, 0),
    ]


def is_within_reach(pid: int) -> bool:
    """Not if it has ended, or if we have taken on Landlock rules that it lacks, since those forbid this look."""
    return bool(_target(f"/proc/{pid}/root"))


def rights_of(pid: int) -> list[bytes]:
    """Its ids, capabilities and number of seccomp filters."""
    return _status(f"/proc/{pid}", _RIGHTS)


def unshare_memory() -> None:
    """After a fork, copy our parent's writable pages now, and not one at a time as each is first written."""
    for start, end in re.findall(rb"(\w+)-(\w+) rw-p", _read("/proc/self/maps")):
        libc.madvise(ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16)), _POPULATE_WRITE)


def _status(directory: str, names: bytes) -> list[bytes]:
    return re.findall(rb"\n(?:%b).*" % names, _read(f"{directory}/status"))


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:  # this Linux was built without it
        return b""


def _target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
