"""What binds a worker whatever we answer: no capabilities, a Landlock domain that only executes, and filters."""

import errno
import fcntl
import os
import signal
import socket
from collections.abc import Collection, Iterable, Iterator

from chio_sandbox.confine.channel import step
from chio_sandbox.confine.seccomp import calls
from chio_sandbox.linux import landlock, process, seccomp, syscall_policy
from chio_sandbox.linux.seccomp import ALLOW, ERRNO, NOTIFY, TRACE, BpfRule, at_least, differs, equal

CLONE_UNTRACED = 0x00800000

# The dispatcher has no handler for these. Programs do without them, as on an older Linux or on Arm.
_WITHHELD = ("fchmodat2", "futimesat", "getdents", "utime", "utimes")
_IPC = [call for call in syscall_policy.ALLOWED if call.startswith(("mq_", "msg", "sem", "shm"))]
_BY_PID = ["capget", "pidfd_open"]

# Duplicating, flags, locks, the owner, pipe sizes and seals. Not leases or F_NOTIFY, which reach the host's programs,
# nor F_SETOWN_EX, whose pid is in memory.
_FCNTLS = (*range(12), 16, 36, 37, 38, 1025, 1027, 1028, *range(1030, 1035))
_TERMINAL_IOCTLS, _DEVICE_IOCTLS, _TIOCGPTPEER = ord("T") << 8, 0x8900, 0x5441
_SET_DUMPABLE, _SCHED_CORE, _SET_OWNER = 4, 62, 15
_SO_PASSPIDFD, _SO_PEERPIDFD = 76, 77
_LAST_PLAIN_OPTION = socket.SO_SNDTIMEO
_CLOCK_KIND, _PROCESS_CLOCK = 0x80000004, 0x80000000


def filters_for(has_own_ipc: bool = False, has_own_pids: bool = False) -> tuple[bytes, ...]:
    """The supervisor compiles them while init loads."""
    parked = calls.PARKED.keys() - {*_IPC * has_own_ipc, *_BY_PID * has_own_pids}
    return (
        seccomp.instructions_for(ALLOW, (*_parking(parked), *(_aiming_at_init() if has_own_pids else _aiming()))),
        seccomp.instructions_for(ALLOW, (*_refusals(), *(BpfRule(TRACE, call) for call in calls.TRACED))),
        seccomp.instructions_for(ERRNO | errno.ENOSYS, _allow_list(parked, has_own_ipc, has_own_pids)),
    )


class Wall:
    def __init__(self, executable: Iterable[str], filters: Iterable[bytes]) -> None:
        """Init makes it before any worker runs, who could otherwise change where those paths lead."""
        with step("apply Landlock"):
            self._ruleset = landlock.make_ruleset(dict.fromkeys(executable, landlock.EXECUTE | landlock.READ_FILE))
        with step("apply the system call filter"):
            if os.getsid(0) != os.getpid():  # a worker can join any process group of its session, and signal it
                raise OSError(errno.EPERM, "init has no session of its own")
        self._parking, self._refusals, self._allow_list = map(seccomp.program_of, filters)

    def enter_partly(self) -> None:
        """For init. Commands inherit it, so it can refuse no call that they park or that init must trace."""
        seccomp.apply(self._allow_list)

    def enter(self) -> int:
        """For a child of init, after `enter_partly`. Returns the listener; parked calls wait until it is served."""
        with step("drop capabilities"):
            process.drop_last_capability()
            process.forbid_new_privileges()
            process.allow_inspection()
        with step("apply Landlock"):
            landlock.enter(self._ruleset)
        with step("apply the system call filter"):
            seccomp.apply(self._refusals)
            return seccomp.apply_with_listener(self._parking)


def _allow_list(parked: Collection[str], has_own_ipc: bool, has_own_pids: bool) -> Iterator[BpfRule]:
    """It has the parked calls too, since a refusal here would win over their parking."""
    native = {*syscall_policy.ALLOWED, *syscall_policy.ALLOWED_BY_NUMBER, "socketpair"}
    native -= {*_WITHHELD, "fcntl", *(() if has_own_ipc else _IPC)}
    yield from seccomp.allowing(native.union(parked))
    yield from (BpfRule(ALLOW, "fcntl", (equal(1, command),)) for command in (*_FCNTLS, *[_SET_OWNER] * has_own_pids))


def _parking(parked: Iterable[str]) -> Iterator[BpfRule]:
    """A handler may get harmless arguments too, but none of the others may pass it by."""
    for call in parked:
        match calls.PARKED[call].split():
            case ["get_option", *_]:
                others = {socket.SO_TYPE, socket.SO_ERROR, socket.SO_REUSEPORT}
                others.update(range(_LAST_PLAIN_OPTION + 1, socket.SO_ACCEPTCONN))
                yield from _either(call, *(equal(2, option) for option in others))
                yield from _either(call, differs(1, socket.SOL_SOCKET), at_least(2, socket.SO_ACCEPTCONN + 1))
            case ["set_option", *_]:
                kept = equal(2, socket.SO_SNDBUF), equal(2, socket.SO_REUSEPORT)
                yield from _either(call, differs(1, socket.SOL_SOCKET), *kept)
            case _:
                yield BpfRule(NOTIFY, call)
    yield from seccomp.nesting(NOTIFY)
    yield BpfRule(NOTIFY, "clone", (equal(0, CLONE_UNTRACED, CLONE_UNTRACED),))
    yield BpfRule(NOTIFY, "ioctl", (equal(1, _DEVICE_IOCTLS, 0xFF00),))
    yield BpfRule(NOTIFY, "sendfile", (equal(2, 0, mask=(1 << 64) - 1),))  # with an offset it reads a file
    yield BpfRule(NOTIFY, "sendto", (differs(4, 0),))
    # A datagram socket could send to any address. Of the types, only STREAM and SEQPACKET end in the bits 01.
    yield from _either("socketpair", differs(0, socket.AF_UNIX), equal(1, 0, mask=1), equal(1, 2, mask=2))


def _aiming() -> Iterator[BpfRule]:
    for call, row in calls.AIMED.items():
        match row.split():
            case ["process", _]:  # 0 is the caller
                yield BpfRule(TRACE, call, (differs(0, 0),))
            case ["priority", _, _, a_process]:
                yield from _either(call, differs(0, int(a_process)), differs(1, 0), action=TRACE)
            case ["clock", _]:
                yield BpfRule(TRACE, call, (equal(0, _PROCESS_CLOCK, _CLOCK_KIND),))
            case ["owner", _, _]:
                yield BpfRule(TRACE, call, (equal(1, fcntl.F_SETOWN),))
            case _:
                yield BpfRule(TRACE, call)


def _aiming_at_init() -> Iterator[BpfRule]:
    """In a pid namespace only init needs guarding. Linux keeps signals from it, but would let these change it."""
    yield from (rule for rule in _aiming() if rule.call in ("setpriority", "ioprio_set"))
    yield from (
        BpfRule(TRACE, call, (equal(0, 1),)) for call in calls.AIMED if call.startswith(("sched_set", "prlimit"))
    )
    yield BpfRule(TRACE, "setpgid", (equal(1, 1),))


def _either(call: str, *conditions: seccomp.Comparison, action: int = NOTIFY) -> list[BpfRule]:
    return [BpfRule(action, call, (condition,)) for condition in conditions]


def _refusals() -> Iterator[BpfRule]:
    """ERRNO alone makes the call return 0, and do nothing."""
    yield from seccomp.refused_to_every_worker()
    # File systems have requests, such as chattr's, that change a file through a read-only descriptor.
    for kind in (_TERMINAL_IOCTLS, _DEVICE_IOCTLS):  # their top bits differ
        for bit in (1 << number for number in range(8, 15)):
            yield BpfRule(ERRNO | errno.ENOTTY, "ioctl", (equal(1, kind & 0x8000 | ~kind & bit, 0x8000 | bit),))
    yield BpfRule(ERRNO | errno.EPERM, "ioctl", (equal(1, _TIOCGPTPEER),))  # programs then open the terminal by name
    yield BpfRule(ERRNO, "prctl", (equal(0, _SET_DUMPABLE),))  # the dispatcher could no longer read its calls
    yield BpfRule(ERRNO | errno.EINVAL, "prctl", (equal(0, _SCHED_CORE),))  # it takes a pid
    yield from (BpfRule(ERRNO | errno.EPERM, call) for call in ("process_vm_readv", "process_vm_writev"))
    # A terminal sends this signal to its foreground group, which can be init's. Init blocks the rest, or ends the run.
    yield BpfRule(ERRNO | errno.EINVAL, "fcntl", (equal(1, fcntl.F_SETSIG), equal(2, signal.SIGSTOP)))
    plain = equal(1, socket.SOL_SOCKET)
    for call, option in (("setsockopt", _SO_PASSPIDFD), ("getsockopt", _SO_PEERPIDFD)):  # the peer may be a broker
        yield BpfRule(ERRNO | errno.ENOPROTOOPT, call, (plain, equal(2, option)))
