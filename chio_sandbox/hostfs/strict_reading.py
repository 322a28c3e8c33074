"""Reading the files that a run's guards are chosen from.

A worker can chmod or enlarge these files, so fail when one is unreadable or too large. Another user's unreadable file
counts as absent: the user's own tools can't read it either, and no worker can open it.
"""

import os
import stat

from chio_sandbox.errors import InputError
from chio_sandbox.hostfs import host_files, symlinks
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.kernel import paths
from chio_sandbox.text import quoted


class UnreadableFile(InputError):
    """A file that decides what to guard can't be read."""


def unreadable(path: str, fault: str, remedy: str) -> UnreadableFile:
    return UnreadableFile(f"can't tell what to guard, since {_quoted(path)} {fault}", remedy)


def status_of(path: str) -> os.stat_result | None:
    """Follows symlinks. None if nothing is there."""
    try:
        return os.stat(path)
    except PermissionError:
        directories = paths.ancestors(symlinks.trace(path).real)
        _require(max(filter(os.path.lexists, directories), key=len, default="/"), os.X_OK)
    except (OSError, ValueError):
        pass
    return None


def content(path: str) -> bytes:
    status = status_of(path)
    if status is None or not stat.S_ISREG(status.st_mode):
        return b""
    _require(path, os.R_OK)
    found = host_files.read_bytes(path, MAX_GUARDED_BYTES + 1)
    if len(found) > MAX_GUARDED_BYTES:
        raise unreadable(path, f"is larger than {MAX_GUARDED_BYTES >> 20} MiB", "shorten it")
    return found


def paths_in(directory: str) -> list[str]:
    status = status_of(directory)
    if status is None or not stat.S_ISDIR(status.st_mode):
        return []
    _require(directory, os.R_OK | os.X_OK)
    return host_files.paths_in(directory)


def _require(path: str, access: int) -> None:
    if not os.access(path, access) and os.stat(path).st_uid == os.geteuid():
        mode = "u+rx" if os.path.isdir(path) else "u+r"
        raise unreadable(path, "can't be read", f"run: chmod {mode} {_quoted(path)}")


def _quoted(path: str) -> str:
    return quoted(path) if path.isprintable() else ascii(path)
