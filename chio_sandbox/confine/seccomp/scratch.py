"""How much scratch space a worker uses. We make every change, so files are counted by inode and never sought.

Each is pinned from a change until it can change no more. So it counts wherever it moves, and with no name at all.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Collection
from contextlib import suppress
from time import monotonic

from chio_sandbox.brokers.files.host import Inode, Pinned, error, inode_of, temporary_chmod
from chio_sandbox.confine.seccomp.file_calls import share_of_descriptors
from chio_sandbox.confine.seccomp.interfaces import Place, Processes
from chio_sandbox.linux import files, holders

_BYTES_PER_FILE, _SPARE_FILES = 4096, 1024
_MOST_PINS = 8192
_SECONDS_BETWEEN_SEARCHES = 1


class Scratch:
    def __init__(self, mounts: Collection[str], most_bytes: int, processes: Processes) -> None:
        """`mounts` are the paths in the view of those that count."""
        self._mounts, self._most_bytes, self._processes = mounts, most_bytes, processes
        self._sizes: dict[Inode, int] = {}
        self._bytes = 0
        self._pins: dict[Inode, int] = {}
        self._fresh: set[Inode] = set()  # changed since the last tick
        self._most_pins, self._next_search = share_of_descriptors(4, _MOST_PINS), 0.0

    def watch(self, place: Place) -> None:
        """Before it is changed, opened for writing or removed. For a directory, before it gains a name."""
        if place.kind == "writable" and place.mount in self._mounts:
            if len(self._pins) >= self._most_pins:
                self._require_room()
            if (inode := inode_of(place.pinned.status)) not in self._pins:
                self._pins[inode] = os.dup(place.pinned.fd)
            self._fresh.add(inode)

    def add(self, directory: Place, made: str | int) -> None:
        """After `watch` of the directory: a new name in it, or the descriptor of a new file."""
        if directory.mount in self._mounts:
            at = directory.pinned.fd
            pin = files.reopen(made, os.O_PATH) if isinstance(made, int) else files.pin_beneath(at, made)
            self._fresh.add(inode := inode_of(os.fstat(pin)))
            if self._pins.setdefault(inode, pin) != pin:
                os.close(pin)

    def exceeds(self) -> bool:
        self._measure(searches=monotonic() > self._next_search)
        if self._is_over():
            self._measure(searches=True)
        return self._is_over()

    def close(self) -> None:
        while self._pins:
            os.close(self._pins.popitem()[1])

    def _is_over(self) -> bool:
        return self._bytes > self._most_bytes or len(self._sizes) > self._most_bytes // _BYTES_PER_FILE + _SPARE_FILES

    def _require_room(self) -> None:
        self._measure(searches=True)
        if len(self._pins) >= self._most_pins:
            raise error(errno.ENFILE)

    def _measure(self, searches: bool) -> None:
        """A search of the workers' mappings and descriptors settles what a lease can't."""
        doubtful = {}
        for inode, pin in list(self._pins.items()):
            is_open = _is_open(pin) if searches or inode in self._fresh else True
            status = os.fstat(pin)
            self._bytes += status.st_blocks * 512 - self._sizes.get(inode, 0)
            self._sizes[inode] = status.st_blocks * 512
            # On overlayfs no lease shows a mapping, which keeps a deleted file alive and can fill a hole.
            could_hide = status.st_size > self._sizes[inode] * bool(status.st_nlink) and stat.S_ISREG(status.st_mode)
            if is_open is None or (not is_open and could_hide):
                doubtful[inode] = status
            elif not is_open:
                self._release(inode)
        self._fresh.clear()
        if searches:
            in_use = holders.held_by(self._processes.pids(), doubtful.values()) if doubtful else ()
            for inode in doubtful.keys() - in_use:
                self._release(inode)
            self._next_search = monotonic() + _SECONDS_BETWEEN_SEARCHES

    def _release(self, inode: Inode) -> None:
        with Pinned(self._pins.pop(inode)) as last:
            self._bytes -= self._sizes.pop(inode)
            if last.status.st_nlink:
                self._sizes[inode] = last.status.st_blocks * 512
                self._bytes += self._sizes[inode]


def _is_open(pin: int) -> bool | None:
    """For writing, or at all if it is deleted. None if Linux won't say."""
    with suppress(OSError), Pinned(os.dup(pin)) as file:
        if not stat.S_ISREG(file.status.st_mode):
            return False
        with temporary_chmod(file, stat.S_IRUSR):
            return files.is_open(pin, fcntl.F_RDLCK if file.status.st_nlink else fcntl.F_WRLCK)
    return None
