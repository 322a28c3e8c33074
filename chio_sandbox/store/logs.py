"""Receipt logs: one append-only JSON Lines file for each run."""

import codecs
import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from chio_sandbox.kernel.audit import MAX_LINE_BYTES
from chio_sandbox.kernel.errors import StateError


class LogWriter:
    """Holds a lock on its file, which tells a live run from one that was interrupted."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX)
        except OSError as error:
            raise self._failure(error) from None

    def append(self, line: bytes) -> None:
        data = line + b"\n"
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self.size + written)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self.size)
            raise self._failure(error) from None
        self.size += len(data)

    def sync(self) -> None:
        try:
            os.fdatasync(self._fd)
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        # Forgotten, because Linux reuses the number, and a late receipt would land in some other file.
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def _failure(self, error: OSError) -> StateError:
        return StateError(
            f"{self.path}: can't write the receipt log ({error.strerror}); free some space, or move CHIO_HOME"
        )


def is_being_written(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Lines of bounded length, with their ends."""
    line = file.readline(MAX_LINE_BYTES).removeprefix(codecs.BOM_UTF8)
    while line:
        yield line
        line = file.readline(MAX_LINE_BYTES)
