"""Listing and reading host files. What is missing, unreadable or of the wrong kind counts as empty."""

import fnmatch
import os
import stat
from collections.abc import Callable, Iterable

from chio_sandbox.kernel import paths

MAX_GUARDED_BYTES = 4 << 20  # the most that a guard lets a worker write to a file that it judges
_MAX_WHOLE_BYTES = 1 << 26


def entries_in(directory: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except OSError:
        return []


def names_in(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def paths_in(directory: str) -> list[str]:
    return [f"{directory}/{name}" for name in names_in(directory)]


def expand(directory: str, patterns: Iterable[str]) -> list[str]:
    """The existing paths that match these relative patterns. The empty one is `directory` itself."""
    found: list[str] = []
    for pattern in patterns:
        places = [directory]
        for part in filter(None, pattern.split("/")):
            places = [paths.join(place, name) for place in places for name in _names_like(place, part)]
        found += filter(os.path.exists, places)
    return found


def _names_like(directory: str, pattern: str) -> list[str]:
    return fnmatch.filter(names_in(directory), pattern) if "*" in pattern else [pattern]


def read_bytes(
    path: str, limit: int = MAX_GUARDED_BYTES, pin: Callable[[str], int] = lambda path: os.open(path, os.O_PATH)
) -> bytes:
    """Up to `limit` bytes. Only a regular file is opened, so a FIFO can't hold us up."""
    try:
        pinned = pin(path)
    except (OSError, ValueError):
        return b""
    try:
        if not stat.S_ISREG((status := os.fstat(pinned)).st_mode):
            return b""
        with open(f"/proc/self/fd/{pinned}", "rb", buffering=0) as file:
            return file.read(min(status.st_size, limit))
    except OSError:
        return b""
    finally:
        os.close(pinned)


def whole_of(path: str) -> str:
    """Empty for a symlink or a huge file too, since a worker may have made it."""
    content = read_bytes(path, _MAX_WHOLE_BYTES + 1, pin=lambda path: os.open(path, os.O_PATH | os.O_NOFOLLOW))
    return os.fsdecode(content) if len(content) <= _MAX_WHOLE_BYTES else ""


def start_of(path: str, limit: int = 1 << 16) -> str:
    """Unlike `read_bytes` it needs no /proc, so it also serves a process that is confined."""
    try:
        if not os.path.isfile(path):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.read(limit) or b"")
    except OSError:
        return ""
