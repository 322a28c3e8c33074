"""Seccomp user notification: a filter parks a system call until the holder of its listener answers."""

import errno
import fcntl
import os
import select
import struct
from contextlib import suppress

from msgspec import Struct

RECEIVE, SEND, _IS_VALID, _ADD, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTIFICATION, _ANSWER, _ADDITION = struct.Struct("QI4xi12x48s"), struct.Struct("QqiI"), struct.Struct("QIIII")
_FIRST_INNER_ERRNO = 512  # Linux's own, which NFS lets out; some would make it repeat the call
MAY_REPEAT = int(os.uname().release.partition(".")[0]) < 7  # see `keep_from_repeating`; it was fixed late in 6
_CONTINUE = _SYNC_WAKE_UP = _AT_NUMBER = 1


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
    while not (call := take(listener)):
        poller = select.poll()
        poller.register(listener, select.POLLHUP)
        if any(events & select.POLLHUP for _, events in poller.poll(0)):
            return None
    return Notification(*call[:3], list(struct.unpack("6Q", call[3])))


def take(listener: int) -> tuple[int, int, int, bytes] | None:
    """The next call's id, thread, number and registers. None if it was given up, or a signal has come to us.

    It waits unless the listener was readable.
    """
    try:
        fcntl.ioctl(listener, RECEIVE, raw := bytearray(_NOTIFICATION.size))
    except (FileNotFoundError, InterruptedError):
        return None
    return _NOTIFICATION.unpack(raw)


def is_waiting(listener: int, notification: int) -> bool:
    """Ask after reading from the caller, since a caller that has died may have left its pid to another."""
    try:
        _ask(listener, _IS_VALID, bytearray(struct.pack("Q", notification)))
    except FileNotFoundError:
        return False
    return True


def answer(listener: int, notification: int, error: int, result: int | None = None) -> None:
    """End the call with `error` or `result`. With neither, Linux carries it out, and reads its memory afresh."""
    if error:
        said = _ANSWER.pack(notification, 0, -error if error < _FIRST_INNER_ERRNO else -errno.EIO, 0)
    else:
        said = _ANSWER.pack(notification, result or 0, 0, _CONTINUE if result is None else 0)
    try:
        _ask(listener, SEND, bytearray(said))
    except FileNotFoundError:  # its caller has been killed
        return


def add_descriptor(listener: int, notification: int, ours: int, closes_on_exec: bool, at: int | None = None) -> int:
    """Give the caller a copy of a descriptor, and return its number there.

    Linux could answer the call in the same step. But if we were stopped or frozen just then, the call would return 0.
    """
    placing = (0, ours, 0) if at is None else (_AT_NUMBER, ours, at)
    return _ask(listener, _ADD, bytearray(_ADDITION.pack(notification, *placing, closes_on_exec and os.O_CLOEXEC)))


def keep_from_repeating(listener: int, notification: int, any_fd: int) -> None:
    """Older versions of Linux drop an answer that comes just as a signal wakes the caller, and repeat its call.

    They don't once it has been woken to take a descriptor. It can take none at this number.
    """
    with suppress(OSError):
        add_descriptor(listener, notification, any_fd, True, at=(1 << 31) - 1)


def _ask(listener: int, request: int, buffer: bytearray) -> int:
    while True:
        try:
            return int(fcntl.ioctl(listener, request, buffer))
        except InterruptedError:  # Python doesn't repeat an ioctl by itself
            continue
