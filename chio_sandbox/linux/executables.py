"""What Linux runs a program file with: the interpreter on its #! line, or the dynamic loader that it names."""

import errno
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

_ELF_64 = b"\x7fELF\x02\x01"
_INTERP, _NOTE, _GNU_STACK = 3, 4, 0x6474E551
_SEGMENT = struct.Struct("<IIQQQQQQ")
_MACHINE = b"\xb7\0" if os.uname().machine == "aarch64" else b"\x3e\0"
_SCRIPT = rb"#![ \t]*([^ \t\n\0]+)"
_MAX_TABLE_BYTES = 1 << 16
HEAD_BYTES = 4096


def interpreter_words(head: bytes) -> list[str]:
    """Of a script's first line, as Linux reads it: a path, and at most one argument. Empty for any other file."""
    line = re.match(_SCRIPT, head[:256].ljust(256, b"\0"))
    if not line or line.end(1) == 256:  # the path may have been cut short
        return []
    rest, newline, _ = line.string[line.end(1) :].partition(b"\n")
    argument = (rest if newline else rest[:-1]).strip(b" \t") if rest[:1] != b"\0" else b""
    return [os.fsdecode(word.partition(b"\0")[0]) for word in (line[1], argument) if word]


def needs(path: str) -> tuple[list[str], str | None]:
    """The words of its #! line, and its loader."""
    with suppress(OSError), open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
        return interpreter_words(head), loader_of(file.fileno(), head)
    return [], None


def is_native(head: bytes) -> bool:
    """Whether it is a 64-bit program for this processor."""
    return head.startswith(_ELF_64) and head[16:18] in (b"\2\0", b"\3\0") and head[18:20] == _MACHINE


def loader_of(fd: int, head: bytes) -> str | None:
    """Raises ENOEXEC for a damaged file."""
    try:
        for _, kind, offset, size in _segments(head, partial(os.pread, fd)):
            if kind == _INTERP:
                return os.fsdecode(os.pread(fd, min(size, HEAD_BYTES), offset).partition(b"\0")[0])
    except (struct.error, OverflowError, OSError):
        raise OSError(errno.ENOEXEC, os.strerror(errno.ENOEXEC)) from None
    return None


def only_as_loader(loader: bytes) -> bytes:
    """A copy that still loads programs, but can't be started itself, and so can't be told which file to run.

    It names an empty loader of its own, in place of a segment that nothing needs. Linux refuses that in a program,
    and doesn't look for it in a loader.
    """
    segments = list(_segments(loader, lambda size, offset: loader[offset : offset + size]))
    spare = [at for wanted in (_GNU_STACK, _NOTE) for at, kind, _, _ in segments if kind == wanted]
    if not spare:
        raise OSError(0, "it has no segment to spare")
    return loader[: spare[0]] + _SEGMENT.pack(_INTERP, *[0] * 7) + loader[spare[0] + _SEGMENT.size :]


def _segments(head: bytes, read: Callable[[int, int], bytes]) -> Iterator[tuple[int, int, int, int]]:
    """Where each one's header is, its type, and its offset and size in the file. `read` takes a size and an offset."""
    if head.startswith(_ELF_64):
        start, count = struct.unpack_from("<32xQ16xH", head)
        table = read(min(count * _SEGMENT.size, _MAX_TABLE_BYTES), start)  # patchelf may move it to the file's end
        for at in range(0, count * _SEGMENT.size, _SEGMENT.size):
            kind, _, offset, _, _, size, _, _ = _SEGMENT.unpack_from(table, at)
            yield start + at, kind, offset, size
