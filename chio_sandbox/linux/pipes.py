"""Pipe calls that Python's os module lacks."""

import ctypes
import fcntl
import struct
import termios

from chio_sandbox.linux.libc import checked, libc

_NONBLOCK = 2


def tee(source: int, target: int, most: int) -> int:
    """Copy bytes from one pipe to another, leaving them in the first."""
    return checked(libc.tee(source, target, ctypes.c_size_t(most), _NONBLOCK))


def unread_bytes(pipe: int) -> int:
    count: int = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]
    return count
