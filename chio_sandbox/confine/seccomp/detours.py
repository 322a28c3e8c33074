"""What init makes a stopped thread do, for the calls that no other process can make in its place.

A detour is a generator. It yields None to let the thread run to its next entry or exit of a call, or a Paused to ask
the supervisor, whose Resume it then finds in `Tracee.answer`. When it returns, the thread runs freely again.
"""

import errno
import mmap
import os
import signal
import struct
from collections.abc import Generator
from functools import cache
from itertools import accumulate
from typing import TypeVar

from msgspec import Struct

from chio_sandbox.confine.messages import Paused, Resume
from chio_sandbox.linux import seccomp, tracing
from chio_sandbox.linux.files import AT_FDCWD
from chio_sandbox.linux.tracing import Registers, Stop

_Result = TypeVar("_Result")
Steps = Generator[Paused | None, None, _Result]

_AT_EXECVE_CHECK = 0x10000
_DELETED = b" (deleted)"
# A thread that swaps the path must not learn from the error whether a file exists on the host.
_HARMLESS = {-code for code in (errno.E2BIG, errno.EFAULT, errno.ENOEXEC, errno.ENOMEM, errno.ETXTBSY)}
_number = cache(seccomp.number)


class Tracee(Struct, eq=False):
    thread: int
    is_leader: bool
    detour: Steps[None] | None = None
    is_asking: bool = False
    is_suspended: bool = False  # by a signal
    answer: Resume = Resume(0)
    words: bytes | None = None  # those of the program that it may start now, as /proc spells them
    mask: int | None = None  # its own, while we block every signal
    child: "Tracee | None" = None  # the latest
    has_executed: bool = False
    litter: list[int] = []  # what we mapped in the memory that it was born with


def refuse(tracee: Tracee, code: int) -> None:
    tracing.conclude(tracee.thread, tracing.registers_of(tracee.thread), -code)


def change_directory(tracee: Tracee, stop: Stop) -> Steps[None]:
    """The supervisor finds the directory, as for any open, so Linux never reads the path."""
    saved = _hold_signals(tracee)
    flags = os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC
    result = directory = yield from _make(tracee, saved, _number("openat"), AT_FDCWD, stop.arguments[0], flags, 0)
    if directory >= 0:
        result = yield from _make(tracee, saved, _number("fchdir"), directory)
        yield from _make(tracee, saved, _number("close"), directory)
    _release(tracee, saved, result)


def finish_first(tracee: Tracee, saved: Registers, call: int, arguments: list[int]) -> Steps[None]:
    """A signal has come before the supervisor took a call. It waits, since no program expects EINTR from a stat."""
    _hold_signals(tracee)
    _release(tracee, saved, (yield from _make(tracee, saved, call, *arguments)))


def accept(tracee: Tracee, stop: Stop) -> Steps[None]:
    """It waits as usual, but Linux would give the address of a Unix socket. The supervisor gives the right one."""
    tracing.set_argument(tracee.thread, 1, 0)
    connection = yield from _result(tracee)
    tracing.set_argument(tracee.thread, 1, stop.arguments[1])
    if connection >= 0:
        yield Paused(tracee.thread, stop.value, unsigned(stop.arguments), connection)
        if tracee.answer.error:
            saved = _hold_signals(tracee)
            yield from _make(tracee, saved, _number("close"), connection)
            _release(tracee, saved, -tracee.answer.error)


def follow_vfork(tracee: Tracee) -> Steps[None]:
    """A vfork's child shares its parent's memory, so what `execute` maps for it would pile up there."""
    tracee.child = None
    result = yield from _result(tracee)
    if litter := _litter_of(tracee.child):
        saved = _hold_signals(tracee)
        yield from _make(tracee, saved, _number("munmap"), *litter)
        _release(tracee, saved, result)


def execute(tracee: Tracee, stop: Stop) -> Steps[None]:
    """It ends only if the call fails. Otherwise the tracer drops it, and asks `has_started_as_allowed`."""
    is_relative = stop.value == _number("execveat")
    if is_relative and stop.arguments[4] & _AT_EXECVE_CHECK:  # as before Linux 6.14
        return refuse(tracee, errno.EINVAL)
    yield Paused(tracee.thread, stop.value, unsigned(stop.arguments))
    if tracee.answer.error:
        refuse(tracee, tracee.answer.error)
    elif tracee.answer.program:
        saved = _hold_signals(tracee)
        _release(tracee, saved, (yield from _execute_instead(tracee, saved, stop.arguments[2 + is_relative])))
    elif (yield from _result(tracee)) not in (*_HARMLESS, *tracing.INTERRUPTED):
        refuse(tracee, errno.EACCES)
    tracee.words = None


def has_started_as_allowed(tracee: Tracee) -> bool:
    """Linux has loaded a program, from a path and words that another thread could change. None of it has run yet."""
    try:
        with open(f"/proc/{tracee.thread}/cmdline", "rb") as words, open(f"/proc/{tracee.thread}/maps", "rb") as maps:
            rows = [row.split(None, 5) for row in maps.read().split(b"\n")]
            # Paths, since overlayfs shows other device and inode numbers here.
            mapped = {row[5].removesuffix(_DELETED) for row in rows if row[5:] and not row[5].startswith(b"[")}
            allowed = {path.replace(b"\n", b"\\012").removesuffix(_DELETED) for path in tracee.answer.mapped}
            return words.read() == tracee.words and mapped == allowed
    except OSError:
        return False


def restore_signals(tracee: Tracee) -> None:
    if tracee.mask is not None:
        tracing.block_signals(tracee.thread, tracee.mask)
    tracee.mask = None


def _execute_instead(tracee: Tracee, saved: Registers, variables: int) -> Steps[int]:
    """The new path and words get pages of their own, since some languages leave no room beneath the stack."""
    words, program = tracee.words or b"", tracee.answer.program + b"\0"
    starts = list(accumulate((len(word) + 1 for word in words.split(b"\0")[:-1]), initial=len(program)))[:-1]
    table = 8 * (len(starts) + 1)
    size, kind = table + len(program) + len(words), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    place = yield from _make(tracee, saved, _number("mmap"), 0, size, mmap.PROT_READ | mmap.PROT_WRITE, kind, -1, 0)
    if place <= 0:
        return -errno.ENOMEM
    tracee.litter = tracee.litter if tracee.has_executed else [place, size]
    pointers = struct.pack(f"{len(starts) + 1}Q", *(place + table + start for start in starts), 0)
    try:
        with open(f"/proc/{tracee.thread}/mem", "r+b", buffering=0) as memory:
            tracing.stop_of(tracee.thread)  # which raises if another thread's new program has taken over this id
            os.pwrite(memory.fileno(), pointers + program + words, place)
    except OSError:  # another thread has unmapped it
        result = -errno.EFAULT
    else:
        result = yield from _make(tracee, saved, _number("execve"), place + table, place, variables)
    tracee.litter = tracee.litter if tracee.has_executed else []
    yield from _make(tracee, saved, _number("munmap"), place, size)
    return result if result in _HARMLESS else -errno.EACCES


def _make(tracee: Tracee, saved: Registers, call: int, *arguments: int) -> Steps[int]:
    """Have the thread make a call, by the instruction with which it made its own."""
    result = tracing.INTERRUPTED[0]
    while result in tracing.INTERRUPTED:  # as by SIGSTOP, which nothing blocks
        tracing.aim(tracee.thread, saved, call, list(arguments))
        stop = yield from _next_but(tracee, tracing.EXIT)
        _require(tracee, [stop.value, *stop.arguments[: len(arguments)]] == [call, *arguments])
        result = yield from _result(tracee)
    return result


def _result(tracee: Tracee) -> Steps[int]:
    stop = yield from _next_but(tracee, tracing.FILTERED)
    _require(tracee, stop.kind == tracing.EXIT)
    return stop.value


def _next_but(tracee: Tracee, kind: int) -> Steps[Stop]:
    yield None
    while (stop := tracing.stop_of(tracee.thread)).kind == kind:
        yield None
    return stop


def _require(tracee: Tracee, is_on_course: bool) -> None:
    """Another thread may have overwritten its code. No call of its own choice may pass as a part of the detour."""
    if not is_on_course:
        os.kill(tracee.thread, signal.SIGKILL)


def _hold_signals(tracee: Tracee) -> Registers:
    tracee.mask = tracing.blocked_signals(tracee.thread)
    tracing.block_signals(tracee.thread, tracing.EVERY_SIGNAL)
    return tracing.registers_of(tracee.thread)


def _release(tracee: Tracee, saved: Registers, result: int) -> None:
    tracing.conclude(tracee.thread, saved, result)
    restore_signals(tracee)


def _litter_of(child: Tracee | None) -> list[int]:
    return child.litter if child else []


def unsigned(registers: list[int]) -> list[int]:
    return [each % (1 << 64) for each in registers]
