"""System call filters, compiled by the system's libseccomp."""

import ctypes
import errno
import os
import resource
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from chio_sandbox.linux import descriptors, process, syscall_policy
from chio_sandbox.linux.libc import prctl, syscall

_ALLOW = 0x7FFF0000
_KILL_PROCESS = 0x80000000
_ERRNO = 0x00050000
_NOTIFY = 0x7FC00000
_SET_MODE_FILTER = 1
_ALL_THREADS, _NEW_LISTENER, _FAIL_WITH_ESRCH, _WAIT_KILLABLE = 1, 8, 16, 32
_ATTRIBUTE_BAD_ARCH = 2
_NOT_EQUAL, _GREATER_OR_EQUAL, _MASKED_EQUAL = 1, 5, 7
_PUNCH_HOLE = 2
_LOW_32_BITS = 0xFFFFFFFF
_SET_SECCOMP, _MODE_FILTER, _INSTRUCTION_BYTES = 22, 2, 8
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


class _Comparison(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_uint), ("op", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


class _Program(ctypes.Structure):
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
    listener, programs = None, [calls] if may_preallocate else [_without_preallocation(), calls]
    try:
        flags = _NEW_LISTENER | _WAIT_KILLABLE  # once a call has been received, no signal handler interrupts it
        listener = syscall(number("seccomp"), _SET_MODE_FILTER, flags, ctypes.addressof(arguments))
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        programs.insert(0, compiled(_ERRNO | errno.EPERM)[0])
    for program in programs:
        prctl(_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program))
    return listener


def allow_only(calls: syscall_policy.Calls, all_threads: bool = True) -> None:
    """Allow only `calls`, in this thread or every one, and in all that they start. Any other call gets ENOSYS."""
    _apply(allowing_only(*calls), all_threads)


@cache
def allowing_only(*calls: str | syscall_policy.When) -> _Program:
    """Call it in an idle moment, and `allow_only` will be quick."""
    return _listing(calls, _ALLOW, default=_ERRNO | errno.ENOSYS)


def forbid(calls: syscall_policy.Calls, all_threads: bool = True) -> None:
    """Make `calls` fail with ENOSYS, on which the C library falls back from clone3 to clone."""
    _apply(_listing(calls, _ERRNO | errno.ENOSYS, default=_ALLOW), all_threads)


def _listing(calls: Iterable[str | syscall_policy.When], action: int, default: int) -> _Program:
    programs: list[bytes] = []
    with _filter(programs, default) as rules:
        for each in calls:
            if isinstance(each, str):
                rules.add(action, each)
            elif number(each.call) >= 0:  # aarch64 has no `open`
                rules.add(action, each.call, _Comparison(each.argument, _MASKED_EQUAL, each.mask, each.value))
    return _Program(len(programs[0]) // _INSTRUCTION_BYTES, programs[0])


def _apply(program: _Program, all_threads: bool) -> None:
    flags = _ALL_THREADS | _FAIL_WITH_ESRCH if all_threads else 0
    syscall(number("seccomp"), _SET_MODE_FILTER, flags, ctypes.addressof(program))


@cache
def compiled(on_nesting: int = _NOTIFY) -> list[_Program]:
    """Two filters, since one can't both allow a call and refuse some of its arguments. The stricter wins."""
    programs: list[bytes] = []
    with _filter(programs, default=_ALLOW) as arguments:
        for call in ("execve", "execveat") if on_nesting == _NOTIFY else ():
            arguments.add(_NOTIFY, call)
        for call in ("clone", "unshare"):
            for flag in _NAMESPACES:
                arguments.add(on_nesting, call, _Comparison(0, _MASKED_EQUAL, flag, flag))
        time = process.NEW_TIME  # in clone, this bit is part of the exit signal
        arguments.add(on_nesting, "unshare", _Comparison(0, _MASKED_EQUAL, time, time))
        # A later listener would be asked before ours, and could let those calls through.
        arguments.add(on_nesting, "seccomp", _Comparison(1, _MASKED_EQUAL, _NEW_LISTENER, _NEW_LISTENER))
        for request in syscall_policy.FORBIDDEN_IOCTLS:
            arguments.add(_ERRNO | errno.EPERM, "ioctl", _equal(1, request))
        # Other families reach past a network namespace (vsock) or into rarely used parts of Linux.
        usable = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
        for call in ("socket", "socketpair"):
            for family in set(range(max(usable))).difference(usable):
                arguments.add(_ERRNO | errno.EAFNOSUPPORT, call, _equal(0, family))
            arguments.add(_ERRNO | errno.EAFNOSUPPORT, call, _Comparison(0, _GREATER_OR_EQUAL, max(usable) + 1, 0))
        for family, (refused, first_of_the_rest) in _RARE_PROTOCOLS.items():
            rest = _Comparison(2, _GREATER_OR_EQUAL, first_of_the_rest, 0)
            for protocol in (*(_equal(2, each) for each in refused), rest):
                arguments.add(_ERRNO | errno.EPROTONOSUPPORT, "socket", _equal(0, family), protocol)
        for thread in (1, syscall_policy.STARTER_THREAD, *syscall_policy.INIT_THREADS):  # init enforces the limits
            arguments.add(_ERRNO | errno.EPERM, "prlimit64", _equal(0, thread))
        # Only a core limit of exactly 1 keeps a crash from the host's handler. Programs that ask for 0, as gpg
        # does, have what they want already, so they are told that it worked.
        for fixed_limit in (resource.RLIMIT_CORE, syscall_policy.TAG_LIMIT):
            arguments.add(_ERRNO, "setrlimit", _equal(0, fixed_limit))
            sets_it = _equal(1, fixed_limit), _Comparison(2, _NOT_EQUAL, 0, 0)
            arguments.add(_ERRNO, "prlimit64", _equal(0, 0), *sets_it)
            arguments.add(_ERRNO | errno.EPERM, "prlimit64", _Comparison(0, _GREATER_OR_EQUAL, 2, 0), *sets_it)
    with _filter(programs, default=_ERRNO | errno.ENOSYS) as calls:
        for name in (*syscall_policy.ALLOWED, "socket", "socketpair"):
            calls.add(_ALLOW, name)
        for name, fixed in syscall_policy.ALLOWED_BY_NUMBER.items():
            calls.add(_ALLOW, name if number(name) >= 0 else fixed)
        for name in syscall_policy.FORBIDDEN:
            calls.add(_ERRNO | errno.EPERM, name)
    return [_Program(len(program) // _INSTRUCTION_BYTES, program) for program in programs]


def _without_preallocation() -> _Program:
    """Refuse fallocate, which can fill a disk at once. libc then writes the blocks, which the watchdog can see."""
    programs: list[bytes] = []
    with _filter(programs, default=_ALLOW) as arguments:
        arguments.add(_ERRNO | errno.EOPNOTSUPP, "fallocate", _Comparison(1, _MASKED_EQUAL, _PUNCH_HOLE, 0))
    return _Program(len(programs[0]) // _INSTRUCTION_BYTES, programs[0])


class _Filter:
    def __init__(self, context: int) -> None:
        self._context = context

    def add(self, action: int, call: str | int, *comparisons: _Comparison) -> None:
        known = number(call) if isinstance(call, str) else call
        if known < 0 and not comparisons:
            return  # this architecture has no such call, or libseccomp doesn't know it; the default refuses it
        count = len(comparisons)
        array = (_Comparison * count)(*comparisons) if count else None
        _checked(library().seccomp_rule_add_array(self._context, action, known, count, array))


@contextmanager
def _filter(programs: list[bytes], default: int) -> Iterator[_Filter]:
    context = library().seccomp_init(default)
    if not context:
        raise OSError(errno.EINVAL, "libseccomp could not make a filter")
    try:
        # A foreign ABI numbers its calls differently, so no rule would apply to it.
        _checked(library().seccomp_attr_set(context, _ATTRIBUTE_BAD_ARCH, _KILL_PROCESS))
        yield _Filter(context)
        with open(descriptors.memory_file("filter"), "rb") as exported:
            _checked(library().seccomp_export_bpf(context, exported.fileno()))
            exported.seek(0)
            programs.append(exported.read())
    finally:
        library().seccomp_release(context)


def _equal(argument: int, value: int) -> _Comparison:
    # Linux reads these arguments as 32 bits, so whatever is in the upper half must not matter here either.
    return _Comparison(argument, _MASKED_EQUAL, _LOW_32_BITS, value)


def number(name: str) -> int:
    return int(library().seccomp_syscall_resolve_name(name.encode()))


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
