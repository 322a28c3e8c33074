"""The one table of the calls that a worker never makes by itself.

A row names the handler, then its arguments. `pN` is register N as it is, and `iN` as a C int. Any other is a constant.
"""

import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from operator import itemgetter

_CONSTANTS = {
    "0": 0,
    "1": 1,
    "CWD": -100,
    "NOFOLLOW": 0x100,
    "REMOVEDIR": 0x200,
    "EMPTY": 0x1000,  # with a path of 0, the call is about the descriptor
    "CREAT": os.O_CREAT | os.O_WRONLY | os.O_TRUNC,
}

# Linux parks these, and the supervisor answers.
PARKED = {
    "open": "open CWD p0 i1 i2",
    "creat": "open CWD p0 CREAT i1",
    "openat": "open i0 p1 i2 i3",
    "stat": "stat CWD p0 0 p1",
    "lstat": "stat CWD p0 NOFOLLOW p1",
    "newfstatat": "stat i0 p1 i3 p2",
    "statx": "statx i0 p1 i2 p4",
    "statfs": "statfs p0 p1",
    "access": "access CWD p0 0 i1",
    "faccessat": "access i0 p1 0 i2",
    "faccessat2": "access i0 p1 i3 i2",
    "readlink": "readlink CWD p0 p1 i2",
    "readlinkat": "readlink i0 p1 p2 i3",
    "getcwd": "getcwd p0 p1",
    "getdents64": "list i0 p1 i2",
    "mkdir": "mkdir CWD p0 i1",
    "mkdirat": "mkdir i0 p1 i2",
    "mknod": "mknod CWD p0 i1",
    "mknodat": "mknod i0 p1 i2",
    "symlink": "symlink CWD p1 p0",
    "symlinkat": "symlink i1 p2 p0",
    "link": "link CWD p0 CWD p1 0",
    "linkat": "link i0 p1 i2 p3 i4",
    "unlink": "remove CWD p0 0",
    "rmdir": "remove CWD p0 REMOVEDIR",
    "unlinkat": "remove i0 p1 i2",
    "rename": "rename CWD p0 CWD p1 0",
    "renameat": "rename i0 p1 i2 p3 0",
    "renameat2": "rename i0 p1 i2 p3 i4",
    "truncate": "truncate p0 p1",
    "ftruncate": "ftruncate i0 p1",
    "fallocate": "allocate i0 i1 p2 p3",
    "chmod": "chmod CWD p0 0 i1",
    "fchmod": "chmod i0 0 EMPTY i1",
    "fchmodat": "chmod i0 p1 0 i2",
    "chown": "chown CWD p0 0 i1 i2",
    "lchown": "chown CWD p0 NOFOLLOW i1 i2",
    "fchown": "chown i0 0 EMPTY i1 i2",
    "fchownat": "chown i0 p1 i4 i2 i3",
    "utimensat": "set_times i0 p1 i3 p2",
    "getxattr": "get_xattr CWD p0 0 p1 p2 p3",
    "lgetxattr": "get_xattr CWD p0 NOFOLLOW p1 p2 p3",
    "fgetxattr": "get_xattr i0 0 EMPTY p1 p2 p3",
    "listxattr": "list_xattrs CWD p0 0 p1 p2",
    "llistxattr": "list_xattrs CWD p0 NOFOLLOW p1 p2",
    "flistxattr": "list_xattrs i0 0 EMPTY p1 p2",
    "setxattr": "set_xattr CWD p0 0 p1 p2 p3 i4",
    "lsetxattr": "set_xattr CWD p0 NOFOLLOW p1 p2 p3 i4",
    "fsetxattr": "set_xattr i0 0 EMPTY p1 p2 p3 i4",
    "removexattr": "remove_xattr CWD p0 0 p1",
    "lremovexattr": "remove_xattr CWD p0 NOFOLLOW p1",
    "fremovexattr": "remove_xattr i0 0 EMPTY p1",
    "inotify_init": "new_queue 0",
    "inotify_init1": "new_queue i0",
    "inotify_add_watch": "watch i0 p1 i2",
    "inotify_rm_watch": "unwatch i0 i1",
    "socket": "socket i0 i1 i2",
    "bind": "bind i0 p1 i2",
    "listen": "listen i0 i1",
    "connect": "connect i0 p1 i2",
    "getsockname": "own_address i0 p1 p2",
    "getpeername": "peer_address i0 p1 p2",
    "getsockopt": "get_option i0 i1 i2 p3 p4",
    "setsockopt": "set_option i0 i1 i2 p3 i4",
    "pidfd_open": "open_process i0 i1",
    "capget": "capabilities p0 p1",
    "uname": "uname p0",
    **dict.fromkeys(("ptrace", "shmget", "semget", "msgget", "mq_open"), "lack"),
    "openat2": "withhold",
    # This and sendfile can sleep on a socket or terminal with a pipe locked. The dispatcher would then hang, past even
    # SIGKILL, as it opened or closed that pipe.
    "splice": "withhold",
}

# These change nothing, so no harm is done if a signal makes Linux start one again after its answer.
REPEATABLE = {
    call
    for call, row in PARKED.items()
    if row.startswith(("stat", "access", "readlink", "get", "list_", "own_", "peer_", "uname")) and call != "getsockopt"
}

# These are parked only with the rare arguments that `wall.py` names.
PARKED_RARELY = {
    **dict.fromkeys(("clone", "unshare", "seccomp"), "nest p0"),
    "ioctl": "ask_device i1 p2",
    "sendfile": "withhold",
    "sendto": "send_to i0",
    "socketpair": "pair i0 i1 i2 p3",
}

# Init judges these, which name a process. The clocks and fcntl do so only with the arguments that `wall.py` names.
AIMED = {
    "kill": "kill i0 i1",
    **dict.fromkeys(("tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"), "process i0"),
    **dict.fromkeys(("getpgid", "getsid", "get_robust_list", "prlimit64"), "process i0"),
    **{f"sched_{verb}{what}": "process i0" for verb in ("get", "set") for what in ("affinity", "attr", "param")},
    **dict.fromkeys(("sched_getscheduler", "sched_setscheduler", "sched_rr_get_interval"), "process i0"),
    **dict.fromkeys(("getpriority", "setpriority"), "priority i0 i1 0"),
    **dict.fromkeys(("ioprio_get", "ioprio_set"), "priority i0 i1 1"),
    **dict.fromkeys(("clock_gettime", "clock_getres", "clock_nanosleep", "timer_create"), "clock i0"),
    "fcntl": "owner i1 i2",
    "setpgid": "regroup i0 i1",
    "setsid": "regroup 0 0",
}

# Only the thread itself can make these, so init stops it. Those with a handler are brought to the supervisor.
TRACED = {
    "execve": "execute CWD p0 0 p1",
    "execveat": "execute i0 p1 i4 p2",
    "accept": "accepted i0 p1 p2",
    "accept4": "accepted i0 p1 p2",
    **dict.fromkeys(("chdir", "clone", "fork", "vfork"), ""),
}


def arguments_for(row: str, registers: Sequence[int]) -> Sequence[int]:
    return reader_of(row)(struct.pack("6Q", *registers))


@cache
def reader_of(row: str) -> Callable[[bytes], Sequence[int]]:
    """It takes the six registers, and returns the handler's arguments."""
    words, constants = row.split()[1:], tuple(_CONSTANTS.values())
    unpack = struct.Struct("".join("i4x" if f"i{number}" in words else "Q" for number in range(6))).unpack
    order = [6 + list(_CONSTANTS).index(word) if word in _CONSTANTS else int(word[1]) for word in words]
    pick = itemgetter(*order, 0, 0)  # with fewer than two, it would give no tuple
    return lambda registers: pick(unpack(registers) + constants)[:-2]
