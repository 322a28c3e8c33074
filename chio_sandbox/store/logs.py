"""Receipt logs: one append-only JSON Lines file for each run."""

import errno
import fcntl
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.receipts.call_journal import MAX_JOURNAL_LINE_BYTES
from chio_sandbox.kernel.receipts.chain import MAX_LINE_BYTES
from chio_sandbox.store.state_dir import StateDir

JOURNAL_SUFFIX = ".unsigned"
_SLOT_BYTES = MAX_JOURNAL_LINE_BYTES + 2
_AMPLE_BYTES = 256 << 20


class LogWriter:
    """Holds a lock on its file, which tells a live run from one that was interrupted."""

    def __init__(self, path: str, *, resume: bool = False) -> None:
        """To `resume` the log of a run that is live raises BlockingIOError."""
        self.path = path
        self.journal = JournalWriter(path + JOURNAL_SUFFIX)
        self._fd = -1
        self._has_lasting_name = resume
        try:
            self._fd = os.open(path, os.O_WRONLY | (os.O_NOFOLLOW if resume else os.O_CREAT | os.O_EXCL), 0o600)
            fcntl.flock(self._fd, fcntl.LOCK_EX | (fcntl.LOCK_NB if resume else 0))
            self.size = os.fstat(self._fd).st_size
        except OSError as error:
            self.close()
            raise error if isinstance(error, BlockingIOError) else _failure(path, error) from None

    def append(self, line: bytes) -> None:
        try:
            self.size += _write_at(self._fd, line + b"\n", self.size)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self.size)
            raise _failure(self.path, error) from None

    def has_ample_room(self) -> bool:
        most = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        with suppress(OSError):
            space = os.fstatvfs(self._fd)
            return most == resource.RLIM_INFINITY and space.f_bavail * space.f_frsize >= _AMPLE_BYTES
        return False

    def end_line_at(self, size: int) -> None:
        """Drop what a crash left of a further line."""
        os.ftruncate(self._fd, size)
        self.size = size
        self.append(b"")

    def sync(self) -> None:
        try:
            os.fdatasync(self._fd)
            if not self._has_lasting_name:
                sync_dir(os.path.dirname(self.path))
                self._has_lasting_name = True
        except OSError as error:
            raise _failure(self.path, error) from None

    def close(self) -> None:
        self.journal.close()
        # Forget the fd first: Linux reuses the number, and a late receipt would land in another file.
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


class JournalWriter:
    """A small file of slots, each of which is used again once its line is no longer needed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None  # made when first needed
        self._needed: list[int] = []  # the slot of each line, oldest first
        self._free: list[int] = []

    def add(self, line: bytes) -> None:
        slot = self._free[-1] if self._free else len(self._needed)
        try:
            if self._fd is None:
                self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            _write_at(self._fd, b"\n%b\n" % line, slot * _SLOT_BYTES)  # newlines fence off remains of older lines
        except OSError as error:
            raise _failure(self._path, error) from None
        self._needed.append(self._free.pop() if self._free else slot)

    def release_oldest(self, count: int) -> None:
        self._free += self._needed[:count]
        del self._needed[:count]

    def close(self) -> None:
        """The file stays only if it holds a call that the log lacks."""
        fd, self._fd = self._fd, -1
        if fd is not None and fd >= 0:
            os.close(fd)
            if not self._needed:
                with suppress(OSError):
                    os.unlink(self._path)


def sync_dir(path: str) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems can't fsync a directory
            raise
    finally:
        os.close(fd)


def _write_at(fd: int, data: bytes, offset: int) -> int:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, data[written:], offset + written)
    return written


def _failure(path: str, error: OSError) -> StateError:
    return StateError(f"{path}: can't write the receipt log ({error.strerror})", "free some space, or move CHIO_HOME")


class LogLocks:
    """Liveness on one machine: a run is live while its LogWriter holds the lock."""

    def __init__(self, directory: StateDir) -> None:
        self._directory = directory

    def is_live(self, run: str) -> bool:
        with suppress(FileNotFoundError), open(self._directory.log(run), "rb") as log:
            return is_being_written(log)
        return False


def is_being_written(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def read_lines(file: BinaryIO) -> Iterator[bytes]:
    """Lines of bounded length, with their ends."""
    while line := file.readline(MAX_LINE_BYTES):
        yield line
