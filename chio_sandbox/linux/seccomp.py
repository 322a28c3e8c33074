"""System call filters, compiled by the system's libseccomp."""

import ctypes
import errno
import os
import resource
import socket
from collections.abc import Iterable, Iterator
from functools import cache

from msgspec import Struct

from chio_sandbox.linux import descriptors, process, syscall_policy
from chio_sandbox.linux.libc import syscall

# Where filters disagree, the earlier of these wins.
_KILL_PROCESS, ERRNO, NOTIFY, TRACE, ALLOW = 0x80000000, 0x00050000, 0x7FC00000, 0x7FF00000, 0x7FFF0000
_SET_MODE_FILTER = 1
_ALL_THREADS, _NEW_LISTENER, _FAIL_WITH_ESRCH, _WAIT_KILLABLE = 1, 8, 16, 32
_ATTRIBUTE_BAD_ARCH = 2
_NOT_EQUAL, _GREATER_OR_EQUAL, _MASKED_EQUAL = 1, 5, 7
_PUNCH_HOLE = 2
_LOW_32_BITS = 0xFFFFFFFF
_INSTRUCTION_BYTES = 8
_NAMESPACES = (
    process.NEW_MOUNT,
    process.NEW_CGROUP,
    process.NEW_UTS,
    process.NEW_IPC,
    process.NEW_USER,
    process.NEW_PID,
    process.NEW_NET,
)

# Refused protocols: asking for one makes the host load its module. What is left is TCP, UDP and ICMP, and the netlink
# protocols for routes (0) and socket statistics (4).
_RARE_PROTOCOLS = {socket.AF_INET: ((33,), 59), socket.AF_INET6: ((33,), 59), socket.AF_NETLINK: ((1, 2, 3), 5)}


class Comparison(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


class BpfRule(Struct, frozen=True):
    action: int
    call: str
    conditions: tuple[Comparison, ...] = ()  # all of which must hold


class BpfProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


@cache
def library() -> ctypes.CDLL:
    """Call this while the host's files are still in reach."""
    lib = ctypes.CDLL("libseccomp.so.2")
    lib.seccomp_init.restype = ctypes.c_void_p
    lib.seccomp_init.argtypes = [ctypes.c_uint32]
    lib.seccomp_attr_set.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32]
    lib.seccomp_rule_add_array.argtypes = [
        ctypes.c_void_p,
        ctypes.c_uint32,
        ctypes.c_int,
        ctypes.c_uint,
        ctypes.c_void_p,
    ]
    lib.seccomp_export_bpf.argtypes = [ctypes.c_void_p, ctypes.c_int]
    lib.seccomp_release.argtypes = [ctypes.c_void_p]
    return lib


def install(may_preallocate: bool = True) -> int | None:
    """Quick, once `compiled` has been called. Returns a listener for `notifications`, which a worker must not hold.

    A process can have only one listener above it. Where the host has taken that, as WSL may, there is none.
    """
    process.forbid_new_privileges()
    arguments, calls = compiled()
    listener, programs = None, [calls] if may_preallocate else [build(ALLOW, [NO_PREALLOCATION]), calls]
    try:
        listener = apply_with_listener(arguments)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        programs.insert(0, compiled(ERRNO | errno.EPERM)[0])
    for program in programs:
        apply(program)
    return listener


def allow_only(calls: syscall_policy.Calls, all_threads: bool = True) -> None:
    """Allow only `calls`, in this thread or every one, and in all that they start. Any other call gets ENOSYS."""
    apply(allowing_only(*calls), all_threads)


@cache
def allowing_only(*calls: str | syscall_policy.When) -> BpfProgram:
    """Call it in an idle moment, and `allow_only` will be quick."""
    return build(ERRNO | errno.ENOSYS, _listing(ALLOW, calls))


def forbid(calls: syscall_policy.Calls, all_threads: bool = True) -> None:
    """Make `calls` fail with ENOSYS, on which the C library falls back from clone3 to clone."""
    apply(forbidding(*calls), all_threads)


@cache
def forbidding(*calls: str | syscall_policy.When) -> BpfProgram:
    return build(ALLOW, _listing(ERRNO | errno.ENOSYS, calls))


def apply(program: BpfProgram, all_threads: bool = False) -> None:
    flags = _ALL_THREADS | _FAIL_WITH_ESRCH if all_threads else 0
    syscall(number("seccomp"), _SET_MODE_FILTER, flags, ctypes.addressof(program))


def apply_with_listener(program: BpfProgram) -> int:
    flags = _NEW_LISTENER | _WAIT_KILLABLE  # once a call has been received, no signal handler interrupts it
    return syscall(number("seccomp"), _SET_MODE_FILTER, flags, ctypes.addressof(program))


@cache
def compiled(on_nesting: int = NOTIFY) -> list[BpfProgram]:
    """Two filters, since one can't both allow a call and refuse some of its arguments. The stricter wins."""
    arguments = [BpfRule(NOTIFY, call) for call in ("execve", "execveat") if on_nesting == NOTIFY]
    arguments += *nesting(on_nesting), *refused_to_every_worker(), *_rare_sockets()
    for thread in (1, syscall_policy.STARTER_THREAD, *syscall_policy.INIT_THREADS):  # init enforces the limits
        arguments.append(BpfRule(ERRNO | errno.EPERM, "prlimit64", (equal(0, thread),)))
    calls = allowing((*syscall_policy.ALLOWED, *syscall_policy.ALLOWED_BY_NUMBER, "socket", "socketpair"))
    return [build(ALLOW, arguments), build(ERRNO | errno.ENOSYS, calls)]


def allowing(calls: Iterable[str]) -> list[BpfRule]:
    """The rules of a worker's allow-list."""
    return [*_listing(ALLOW, calls), *_listing(ERRNO | errno.EPERM, syscall_policy.FORBIDDEN)]


def nesting(action: int) -> Iterator[BpfRule]:
    for call in ("clone", "unshare"):
        for flag in _NAMESPACES:
            yield BpfRule(action, call, (equal(0, flag, flag),))
    time = process.NEW_TIME  # in clone, this bit is part of the exit signal
    yield BpfRule(action, "unshare", (equal(0, time, time),))
    # A later listener would be asked before ours, and could let those calls through.
    yield BpfRule(action, "seccomp", (equal(1, _NEW_LISTENER, _NEW_LISTENER),))


def refused_to_every_worker() -> Iterator[BpfRule]:
    for request in syscall_policy.FORBIDDEN_IOCTLS:
        yield BpfRule(ERRNO | errno.EPERM, "ioctl", (equal(1, request),))
    # Only a core limit of exactly 1 keeps a crash from the host's handler. Programs that ask for 0, as gpg
    # does, have what they want already, so they are told that it worked.
    for fixed_limit in (resource.RLIMIT_CORE, syscall_policy.TAG_LIMIT):
        yield BpfRule(ERRNO, "setrlimit", (equal(0, fixed_limit),))
        sets_it = equal(1, fixed_limit), differs(2, 0)
        yield BpfRule(ERRNO, "prlimit64", (equal(0, 0), *sets_it))
        yield BpfRule(ERRNO | errno.EPERM, "prlimit64", (at_least(0, 2), *sets_it))


def _rare_sockets() -> Iterator[BpfRule]:
    # Other families reach past a network namespace (vsock) or into rarely used parts of Linux.
    usable = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    for call in ("socket", "socketpair"):
        for family in set(range(max(usable))).difference(usable):
            yield BpfRule(ERRNO | errno.EAFNOSUPPORT, call, (equal(0, family),))
        yield BpfRule(ERRNO | errno.EAFNOSUPPORT, call, (at_least(0, max(usable) + 1),))
    for family, (refused, first_of_the_rest) in _RARE_PROTOCOLS.items():
        for protocol in (*(equal(2, each) for each in refused), at_least(2, first_of_the_rest)):
            yield BpfRule(ERRNO | errno.EPROTONOSUPPORT, "socket", (equal(0, family), protocol))


def _listing(action: int, calls: Iterable[str | syscall_policy.When]) -> Iterator[BpfRule]:
    for each in calls:
        if isinstance(each, str):
            yield BpfRule(action, each)
        elif number(each.call) >= 0:  # aarch64 has no `open`
            yield BpfRule(action, each.call, (equal(each.argument, each.value, each.mask),))


def build(default: int, rules: Iterable[BpfRule]) -> BpfProgram:
    return program_of(instructions_for(default, rules))


def program_of(instructions: bytes) -> BpfProgram:
    return BpfProgram(len(instructions) // _INSTRUCTION_BYTES, instructions)


def instructions_for(default: int, rules: Iterable[BpfRule]) -> bytes:
    """Rules with different actions must not overlap, since libseccomp keeps no order among them."""
    context = library().seccomp_init(default)
    if not context:
        raise OSError(errno.EINVAL, "libseccomp could not make a filter")
    try:
        # A foreign ABI numbers its calls differently, so no rule would apply to it.
        _checked(library().seccomp_attr_set(context, _ATTRIBUTE_BAD_ARCH, _KILL_PROCESS))
        for rule in rules:
            # This architecture may have no such call, or libseccomp may not know it. The allow-list then refuses it.
            if (known := number(rule.call)) >= 0 or rule.conditions:
                count = len(rule.conditions)
                array = (Comparison * count)(*rule.conditions) if count else None
                _checked(library().seccomp_rule_add_array(context, rule.action, known, count, array))
        with open(descriptors.memory_file("filter"), "rb") as exported:
            _checked(library().seccomp_export_bpf(context, exported.fileno()))
            exported.seek(0)
            return exported.read()
    finally:
        library().seccomp_release(context)


def equal(argument: int, value: int, mask: int = _LOW_32_BITS) -> Comparison:
    # Linux reads these arguments as 32 bits, so whatever is in the upper half must not matter here either.
    return Comparison(argument, _MASKED_EQUAL, mask, value)


def differs(argument: int, value: int) -> Comparison:
    """This and `at_least` go by all 64 bits, so they are no ground for allowing a call."""
    return Comparison(argument, _NOT_EQUAL, value, 0)


def at_least(argument: int, value: int) -> Comparison:
    return Comparison(argument, _GREATER_OR_EQUAL, value, 0)


# fallocate can fill a disk at once. libc then writes the blocks, which the watchdog can see.
NO_PREALLOCATION = BpfRule(ERRNO | errno.EOPNOTSUPP, "fallocate", (equal(1, 0, _PUNCH_HOLE),))


def number(name: str) -> int:
    """Negative if there is no such call here."""
    return syscall_policy.ALLOWED_BY_NUMBER.get(name) or int(library().seccomp_syscall_resolve_name(name.encode()))


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
