"""Seccomp user notification: a filter parks a system call until the holder of its listener answers."""

import fcntl
import select
import struct
from contextlib import suppress

from msgspec import Struct

RECEIVE, SEND, _IS_VALID, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40082104
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE = _SYNC_WAKE_UP = 1


class Notification(Struct, frozen=True):
    id: int
    pid: int  # the calling thread, as the receiver's pid namespace numbers it
    call: int
    arguments: list[int]


def hand_over_directly(listener: int) -> None:
    """Have each side wake the other on its own processor, which is quicker. Linux can from 6.6."""
    with suppress(OSError):
        fcntl.ioctl(listener, SET_FLAGS, _SYNC_WAKE_UP)


def receive(listener: int) -> Notification | None:
    """Wait for the next call. None once no process is left to make one."""
    while True:
        try:
            _ask(listener, RECEIVE, raw := bytearray(_NOTIFICATION.size))
        except FileNotFoundError:  # its caller was killed or interrupted
            poller = select.poll()
            poller.register(listener, select.POLLHUP)
            if any(events & select.POLLHUP for _, events in poller.poll(0)):
                return None
        else:
            notification, pid, _, call, _, _, *arguments = _NOTIFICATION.unpack(raw)
            return Notification(notification, pid, call, arguments)


def is_waiting(listener: int, notification: int) -> bool:
    """Ask after reading from the caller, since a caller that has died may have left its pid to another."""
    try:
        _ask(listener, _IS_VALID, bytearray(struct.pack("Q", notification)))
    except FileNotFoundError:
        return False
    return True


def answer(listener: int, notification: int, error: int) -> None:
    """Fail the call with `error`. For 0 Linux carries it out, and reads what its arguments point to afresh."""
    with suppress(FileNotFoundError):  # its caller has been killed
        _ask(listener, SEND, bytearray(struct.pack("QqiI", notification, 0, -error, 0 if error else _CONTINUE)))


def _ask(listener: int, request: int, buffer: bytearray) -> None:
    while True:
        with suppress(InterruptedError):  # Python doesn't repeat an ioctl by itself
            fcntl.ioctl(listener, request, buffer)
            return
