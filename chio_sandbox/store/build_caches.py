"""Build caches in the state directory: where they lie, and how much of them stays. They only save time."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from msgspec import Struct

from chio_sandbox.linux import files

MOST_BYTES_EACH = 2 << 30
MOST_BYTES_IN_ALL = 4 << 30
_BLOCK = 4096


class BuildCache(Struct, frozen=True, order=True):
    used_at: float
    directory: str
    bytes: int


def top(state_directory: str) -> str:
    return f"{state_directory}/build-caches"


def dir_of(state_directory: str, workspace: str, fork: str | None = None) -> str:
    """It holds a cache for each tool and grant. A fork's goes with the fork."""
    if fork:
        return f"{state_directory}/forks/{fork}/build-caches"
    return f"{top(state_directory)}/{sha256(os.fsencode(workspace)).hexdigest()[:24]}"


@contextmanager
def locked(directory: str, wait: bool = True) -> Iterator[None]:
    """A project's directory is locked to add to its caches, and a cache's to remove it. Its runs share that lock."""
    with files.closing(os.open(directory, os.O_RDONLY)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def listing(state_directory: str) -> list[BuildCache]:
    """The one that was used longest ago comes first."""
    found = []
    for holder in (
        *_paths_in(top(state_directory)),
        *(f"{f}/build-caches" for f in _paths_in(f"{state_directory}/forks")),
    ):
        for directory in _paths_in(holder):
            size = 0
            with suppress(OSError, ValueError), open(f"{directory}/size") as note:
                size = int(note.read())
            with suppress(OSError):
                found.append(BuildCache(os.stat(directory).st_mtime, directory, size))
    return sorted(found)


def trim(state_directory: str, grown: str) -> None:
    """Enforce the size limits: remove the oldest files in `grown`, then the least recently used caches."""
    entries = list(_entries(f"{grown}/content"))
    size = sum(taken for _, _, taken in entries)
    for _, path, taken in sorted(entries):
        if size <= MOST_BYTES_EACH:
            break
        remove(path)
        size -= taken
    with open(f"{grown}/size", "w") as note:
        note.write(str(size))
    caches = listing(state_directory)
    total = sum(cache.bytes for cache in caches)
    for cache in caches:
        if total > MOST_BYTES_IN_ALL and cache.directory != grown and _remove_if_idle(cache.directory):
            total -= cache.bytes


def expire(state_directory: str, before: float, dry_run: bool = False) -> list[BuildCache]:
    old = (cache for cache in listing(state_directory) if cache.used_at <= before)
    return [cache for cache in old if _remove_if_idle(cache.directory, dry_run)]


def forget(state_directory: str, workspace: str) -> None:
    """Remove a project's caches when the user takes back its runs' changes, since a cache could hold them too."""
    remove(dir_of(state_directory, workspace))


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        return
    except IsADirectoryError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)


def _remove_if_idle(directory: str, dry_run: bool = False) -> bool:
    with suppress(OSError), locked(directory, wait=False):
        if not dry_run:
            remove(directory)
            with suppress(OSError):
                os.rmdir(os.path.dirname(directory))
        return True
    return False


def _paths_in(directory: str) -> list[str]:
    try:
        return [f"{directory}/{name}" for name in os.listdir(directory)]
    except OSError:
        return []


def _entries(directory: str) -> Iterator[tuple[int, str, int]]:
    """Yield each entry's mtime, path and disk usage. A directory counts as newer than everything in it."""
    with os.scandir(directory) as listed:
        for entry in listed:
            status = entry.stat(follow_symlinks=False)
            inner = list(_entries(entry.path)) if entry.is_dir(follow_symlinks=False) else []
            yield from inner
            written = max((status.st_mtime_ns, *(each[0] + 1 for each in inner)))
            yield written, entry.path, max(status.st_blocks * 512, _BLOCK)
