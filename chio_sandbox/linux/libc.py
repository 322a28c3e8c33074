"""Calling the C library. Every failure becomes a true OSError."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
libc.memmem.restype = ctypes.c_void_p

# Calls numbered from 424 up have one number on every architecture that we support.
SUPPORTED_MACHINES = ("x86_64", "aarch64")


def checked(result: int, subject: str | None = None) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), subject)
    return result


def syscall(
    number: int, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None, subject: str | None = None
) -> int:
    # ctypes would pass a bare int as 32 bits, leaving the rest of the register undefined.
    widened = [ctypes.c_long(value) if isinstance(value, int) else value for value in arguments]
    return checked(libc.syscall(ctypes.c_long(number), *widened), subject)


def prctl(option: int, first: int = 0, second: int = 0) -> int:
    zero = ctypes.c_ulong(0)
    return checked(libc.prctl(option, ctypes.c_ulong(first), ctypes.c_ulong(second), zero, zero))


def contains(data: bytes, piece: bytes) -> bool:
    """As `piece in data`, and about three times as fast for a short piece of a large buffer."""
    return bool(libc.memmem(bytes(data), ctypes.c_size_t(len(data)), piece, ctypes.c_size_t(len(piece))))
