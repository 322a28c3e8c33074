"""The seccomp back end's wall by itself, around a real process. Whatever it parks is answered with one marker."""

import json
import subprocess
import sys

from chio_sandbox.confine.seccomp import calls
from chio_sandbox.linux import seccomp, syscall_policy
from support.project import HAS_NAMESPACES

TRIALS = """
import errno, json, os, socket, sys, threading
from chio_sandbox.confine.seccomp.wall import Wall, filters_for
from chio_sandbox.linux import libc, notifications, process, seccomp

def outcome(call, *arguments):
    try:
        return libc.syscall(seccomp.number(call), *arguments, *[0] * (6 - len(arguments))) and "done" or 0
    except OSError as error:
        return "parked" if error.errno == errno.EDOM else errno.errorcode[error.errno]

trials = json.load(sys.stdin)
os.setsid()
wall, (ours, theirs) = Wall([], filters_for()), socket.socketpair()
process.forbid_new_privileges()
wall.enter_partly()
if not os.fork():
    socket.send_fds(theirs, [b"."], [wall.enter()])
    said = [outcome(*trial) for trial in trials]
    os.write(1, json.dumps(said).encode())
    os._exit(0)
listener = socket.recv_fds(ours, 1, 1)[1][0]
def refuse():
    while call := notifications.receive(listener):
        notifications.answer(listener, call.id, errno.EDOM)
threading.Thread(target=refuse, daemon=True).start()
os.wait()
os._exit(0)
"""

TRACED = "ENOSYS"  # with no tracer
NO_PID, NO_FD, HIGH = (1 << 31) - 1, -1, 1 << 32
# Each call that Linux makes for a worker whatever its arguments. None takes a path. Those that take a pid or a socket
# address are in the next two lists, so a new name in the policy fails here until someone has thought about it.
NAMING_NOTHING = """
    alarm arch_prctl brk capset close close_range copy_file_range dup dup2 dup3 epoll_create epoll_create1 epoll_ctl
    epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 exit exit_group fadvise64 fchdir fdatasync flock
    fstat fstatfs fsync futex futex_requeue futex_wait futex_waitv futex_wake get_mempolicy getcpu getegid geteuid
    getgid getgroups getitimer getpgrp getpid getppid getrandom getresgid getresuid getrlimit getrusage gettid
    gettimeofday getuid io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit
    landlock_add_rule landlock_create_ruleset landlock_restrict_self lseek madvise map_shadow_stack mbind membarrier
    memfd_create mincore mlock mlock2 mlockall mmap mprotect mremap mseal msync munlock munlockall munmap nanosleep
    pause personality pipe pipe2 pkey_alloc pkey_free pkey_mprotect poll ppoll pread64 preadv preadv2 pselect6 pwrite64
    pwritev pwritev2 read readahead readv recvfrom recvmmsg recvmsg restart_syscall rseq rt_sigaction rt_sigpending
    rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sched_get_priority_max sched_get_priority_min sched_yield
    select set_mempolicy set_robust_list set_tid_address setfsgid setfsuid setgid setgroups setitimer setregid
    setresgid setresuid setreuid setrlimit setuid shutdown sigaltstack signalfd signalfd4 sync
    sync_file_range syncfs sysinfo tee time timer_delete timer_getoverrun timer_gettime timer_settime timerfd_create
    timerfd_gettime timerfd_settime times umask vmsplice write writev
"""
# Linux keeps these to the caller's children, or to a pidfd or a connected socket that the dispatcher gave.
KEPT_IN_BY_LINUX = "pidfd_send_signal sendmmsg sendmsg sendto wait4 waitid"
BY_ARGUMENT = {
    ("ioctl", NO_FD, 0x5401): "EBADF",  # TCGETS
    ("ioctl", NO_FD, 0x5412): "EPERM",  # TIOCSTI
    ("ioctl", NO_FD, 0x40086602): "ENOTTY",  # FS_IOC_SETFLAGS
    ("ioctl", NO_FD, 0x8901): "parked",  # FIOSETOWN
    **{("ioctl", NO_FD, request ^ 1 << bit): "ENOTTY" for request in (0x5401, 0x8901) for bit in range(8, 16)},
    ("fcntl", NO_FD, 3): "EBADF",  # F_GETFL
    ("fcntl", NO_FD, 8, NO_PID): TRACED,  # F_SETOWN
    **{("fcntl", NO_FD, command): "ENOSYS" for command in (15, 1024, 1026, 1036, 1999)},
    ("prctl", 4, 0): 0,  # PR_SET_DUMPABLE
    ("prctl", 3): "done",  # PR_GET_DUMPABLE, which is still 1
    ("prctl", 62, 0, NO_PID): "EINVAL",
    ("setpgid", 0, 0): TRACED,
    ("setsockopt", NO_FD, 6, 1): "parked",  # TCP_NODELAY
    ("setsockopt", NO_FD, 1, 2): "EBADF",
    ("setsockopt", NO_FD, 1, 76): "ENOPROTOOPT",
    ("getsockopt", NO_FD, 1, 77): "ENOPROTOOPT",
    **{("getsockopt", NO_FD, 1, option): "EBADF" for option in (2, 17, 30)},
    **{("getsockopt", NO_FD, *option): "parked" for option in ((1, 4), (1, 28), (1, 38), (1, 39), (6, 1))},
    **{("socketpair", 1, kind | 0o2000000): "EFAULT" for kind in (1, 5)},
    **{("socketpair", *kind): "parked" for kind in ((1, 2), (1, 3), (1, 0o4002), (2, 1))},
    ("kill", 0, 0): TRACED,
    ("getpgid", 0): "done",
    ("getpriority", 0, 0): "done",
    **{("getpriority", kind, 0): TRACED for kind in (1, 2)},
    **{("ioprio_get", kind, 0): TRACED for kind in (2, 3)},
    ("prlimit64", NO_PID, syscall_policy.TAG_LIMIT, 1): "EPERM",
    ("clock_gettime", 1): "EFAULT",
    **{(call, (~(1 << 23) << 3 | 2) % HIGH): TRACED for call in calls.AIMED if "clock" in call},
    ("timer_create", (~(1 << 23) << 3 | 2) % HIGH): TRACED,
    ("clone", 0x00800800): "parked",  # CLONE_UNTRACED, with a flag that alone would make the call invalid
    ("unshare", 0x10000000): "parked" if HAS_NAMESPACES else "EPERM",  # a container refuses it first
    ("seccomp", 1, 8): "parked",
    ("sendfile", NO_FD, NO_FD): "parked",
    ("sendfile", NO_FD, NO_FD, HIGH): "EFAULT",
    ("process_vm_readv", NO_PID): "EPERM",
    ("process_vm_writev", NO_PID): "EPERM",
}
POLICY = {*syscall_policy.ALLOWED, *syscall_policy.ALLOWED_BY_NUMBER, "socket", "socketpair"}


def outcomes(trials):
    command = [sys.executable, "-c", TRIALS]
    result = subprocess.run(command, input=json.dumps(list(trials)), capture_output=True, text=True, timeout=120)
    assert result.stdout, result.stderr
    return dict(zip(trials, json.loads(result.stdout), strict=True))


def test_each_call_that_names_something_is_parked_or_refused():
    judged = {*NAMING_NOTHING.split(), *KEPT_IN_BY_LINUX.split(), *(call for call, *_ in BY_ARGUMENT)}
    here = [call for call in POLICY - judged | calls.PARKED.keys() if seccomp.number(call) >= 0]
    # With no tracer, a traced call gets ENOSYS too. The arguments name nothing that exists.
    said = outcomes([(call, NO_PID, NO_PID) for call in here])
    assert {trial[0]: outcome for trial, outcome in said.items()} == {
        call: "parked" if call in calls.PARKED else "ENOSYS" for call in here
    }


def test_arguments_decide_the_rest():
    assert outcomes(BY_ARGUMENT) == BY_ARGUMENT


def test_the_upper_half_of_a_register_lets_nothing_past():
    stopped = [trial for trial, outcome in BY_ARGUMENT.items() if outcome not in ("done", "EBADF", "EFAULT")]
    widened = {
        (call, *(each | HIGH if isinstance(each, int) and each >= 0 else each for each in arguments)): (
            call,
            *arguments,
        )
        for call, *arguments in stopped
    }
    assert {widened[trial]: said for trial, said in outcomes(widened).items()} == {
        trial: BY_ARGUMENT[trial] for trial in stopped
    }
