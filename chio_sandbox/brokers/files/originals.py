"""What each path held when a fork first changed it. Diffs start from these, and conflicts are told by them.

Every run in the fork appends to the same two files. The first entry for a path is the one that counts.
"""

import errno
import os
import stat
from contextlib import suppress

import msgspec

from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.kernel import paths

MAX_KEPT_BYTES = 16 << 20


class Original(msgspec.Struct, frozen=True):
    path: str  # relative to the project, in the spelling of receipts
    mode: int
    size: int
    inode: int
    mtime_ns: int
    ctime_ns: int
    offset: int | None  # of its bytes, or a symlink's text, among the kept contents


def keep(path: str, pinned: Pinned, originals: int, contents: int) -> None:
    content, offset = _content_of(pinned), None
    status = os.fstat(pinned.fd)  # after the read, so that a change during it shows
    if content is not None:
        DISK_RESERVE.require(contents, len(content))
        append(contents, content)
        offset = os.lseek(contents, 0, os.SEEK_CUR) - len(content)
    size = status.st_size if content is None else len(content)
    times = status.st_mtime_ns, status.st_ctime_ns
    original = Original(paths.to_wire(path), status.st_mode, size, status.st_ino, *times, offset)
    append(originals, b"\n" + msgspec.json.encode(original))  # a line that was cut short spoils no other


def read(path: str) -> dict[str, Original]:
    found: dict[str, Original] = {}
    with suppress(FileNotFoundError), open(path, "rb") as lines:
        for line in lines:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                original = msgspec.json.decode(line, type=Original)
                found.setdefault(paths.from_wire(original.path), original)
    return found


def _content_of(pinned: Pinned) -> bytes | None:
    if stat.S_ISLNK(pinned.status.st_mode):
        return os.readlink(b"", dir_fd=pinned.fd)
    if stat.S_ISREG(pinned.status.st_mode) and pinned.status.st_size <= MAX_KEPT_BYTES:
        with suppress(PermissionError), open(os.open(pinned.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(pinned.status.st_size + 1)
    return None


def append(fd: int, data: bytes) -> None:
    if os.write(fd, data) != len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
