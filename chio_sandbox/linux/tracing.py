"""ptrace, and the registers of a thread that it has stopped. Each call raises ProcessLookupError if that has gone."""

import ctypes
import os
import struct
from contextlib import suppress
from typing import NamedTuple

from chio_sandbox.linux.libc import syscall

FORK, VFORK, CLONE, EXEC, SECCOMP, STOP = 1, 2, 3, 4, 7, 128  # events, in the third byte of a wait status
AT_A_CALL = 0x85  # in place of the signal, at a call's entry or exit
ENTRY, EXIT, FILTERED = 1, 2, 3
ALL_THREADS = 0x40000000  # for waiting
INTERRUPTED = (-512, -513, -514, -516)  # results that only a tracer sees, after which Linux may repeat the call
EVERY_SIGNAL = (1 << 64) - 1

_PEEK, _CONTINUE, _UNTIL_CALL, _EVENT_MESSAGE, _GET_SET, _SET_SET = 1, 7, 24, 0x4201, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN, _GET_MASK, _SET_MASK, _CALL_INFO = 0x4206, 0x4207, 0x4208, 0x420A, 0x420B, 0x420E
_MARK_CALLS, _KILL_ON_OUR_EXIT = 1, 1 << 20
_GENERAL, _ARM_CALL = 1, 0x404  # sets of registers
_ARM_SVC = 0xD4000001
_X86_CURRENT_CALL = 15  # orig_rax


class _Machine(NamedTuple):
    ptrace: int
    tgkill: int
    registers: struct.Struct
    counter: int
    instruction_bytes: int
    call: int
    result: int
    arguments: tuple[int, ...]


_IS_ARM = os.uname().machine == "aarch64"
_MACHINE = (
    _Machine(117, 131, struct.Struct("34q"), 32, 4, 8, 0, (0, 1, 2, 3, 4, 5))
    if _IS_ARM
    else _Machine(101, 234, struct.Struct("27q"), 16, 2, 10, 10, (14, 13, 12, 7, 9, 8))
)
_INFO = struct.Struct("B23xq6q")
_buffer = ctypes.create_string_buffer(512)

Registers = list[int]


class Stop(NamedTuple):
    kind: int
    value: int  # the call, or at an EXIT its result
    arguments: list[int]


def seize(pid: int) -> None:
    """Trace it and all that it starts. Linux kills them all when we end, however we end."""
    events = sum(1 << event for event in (FORK, VFORK, CLONE, EXEC, SECCOMP))
    _ptrace(_SEIZE, pid, 0, events | _MARK_CALLS | _KILL_ON_OUR_EXIT)


def resume(thread: int, signal: int, stops_at_calls: bool) -> None:
    _ptrace(_UNTIL_CALL if stops_at_calls else _CONTINUE, thread, 0, signal)


def leave_stopped(thread: int) -> None:
    """It stays stopped as an untraced one would, and we hear of it again at SIGCONT."""
    _ptrace(_LISTEN, thread, 0, 0)


def is_ours(thread: int) -> bool:
    """Whether we have yet to collect its end. Until then, its id passes to no other."""
    with suppress(ChildProcessError):
        os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | os.WNOWAIT | ALL_THREADS)
        return True
    return False


def has_changed(thread: int) -> bool:
    """Whether a stop or an end of its waits to be collected."""
    with suppress(ChildProcessError):
        return bool(os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | os.WNOWAIT | ALL_THREADS))
    return True


def interrupt(thread: int) -> None:
    """It stops with no signal, so neither it nor its parent is told."""
    _ptrace(_INTERRUPT, thread, 0, 0)


def is_thread_of(process: int, thread: int) -> bool:
    with suppress(ProcessLookupError):
        return syscall(_MACHINE.tgkill, process, thread, 0) == 0
    return False


def other_thread(thread: int) -> int:
    """The one just made, or after EXEC the id that this one had before."""
    return _word(_EVENT_MESSAGE, thread, 0)


def stop_of(thread: int) -> Stop:
    _ptrace(_CALL_INFO, thread, _INFO.size, _buffer)
    kind, value, *arguments = _INFO.unpack_from(_buffer)
    return Stop(kind, value, arguments)


def blocked_signals(thread: int) -> int:
    return _word(_GET_MASK, thread, 8)


def block_signals(thread: int, mask: int) -> None:
    _ptrace(_SET_MASK, thread, 8, struct.pack("Q", mask))


def registers_of(thread: int) -> Registers:
    _transfer(_GET_SET, thread, _GENERAL, _MACHINE.registers.size)
    return list(_MACHINE.registers.unpack_from(_buffer))


def set_argument(thread: int, position: int, value: int) -> None:
    """Not for the first, of which Arm keeps a copy."""
    registers = registers_of(thread)
    registers[_MACHINE.arguments[position]] = value
    _store(thread, registers)


def interrupted_call(thread: int) -> tuple[Registers, int, list[int]] | None:
    """For a thread that a signal has reached: its registers as if after the call, the call, and its arguments."""
    registers = registers_of(thread)
    call = registers[_MACHINE.call if _IS_ARM else _X86_CURRENT_CALL]
    if _IS_ARM:  # Linux has stepped back already
        is_interrupted = False
        with suppress(OSError):
            is_interrupted = _word(_PEEK, thread, registers[_MACHINE.counter]) & 0xFFFFFFFF == _ARM_SVC
        registers[_MACHINE.counter] += _MACHINE.instruction_bytes
    else:
        is_interrupted = call >= 0 and registers[_MACHINE.result] == INTERRUPTED[0]
    return (registers, call, [registers[each] for each in _MACHINE.arguments]) if is_interrupted else None


def aim(thread: int, after_a_call: Registers, call: int, arguments: list[int]) -> None:
    """Drop any call that it is in, and step back so that it makes this one."""
    registers = list(after_a_call)
    registers[_MACHINE.counter] -= _MACHINE.instruction_bytes
    for register, value in zip((_MACHINE.call, *_MACHINE.arguments), (call, *arguments), strict=False):
        registers[register] = value
    _store_outside_any_call(thread, registers)


def conclude(thread: int, after_a_call: Registers, result: int) -> None:
    """Drop any call that it is in, and go on as if that had given `result`."""
    registers = list(after_a_call)
    registers[_MACHINE.result] = result
    _store_outside_any_call(thread, registers)


def _store_outside_any_call(thread: int, registers: Registers) -> None:
    if _IS_ARM:
        struct.pack_into("i", _buffer, 0, -1)
        _transfer(_SET_SET, thread, _ARM_CALL, 4)
    else:
        registers[_X86_CURRENT_CALL] = -1
    _store(thread, registers)


def _store(thread: int, registers: Registers) -> None:
    _MACHINE.registers.pack_into(_buffer, 0, *registers)
    _transfer(_SET_SET, thread, _GENERAL, _MACHINE.registers.size)


def _transfer(request: int, thread: int, which: int, size: int) -> None:
    _ptrace(request, thread, which, ctypes.create_string_buffer(struct.pack("PN", ctypes.addressof(_buffer), size)))


def _word(request: int, thread: int, address: int) -> int:
    _ptrace(request, thread, address, _buffer)
    return int(struct.unpack_from("Q", _buffer)[0])


def _ptrace(request: int, thread: int, address: int, data: int | bytes | ctypes.Array[ctypes.c_char]) -> None:
    syscall(_MACHINE.ptrace, request, thread, address, data)
