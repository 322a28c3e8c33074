"""The run's private directory, which holds what the other back end keeps in mounts of its own."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.errors import StateError
from chio_sandbox.linux import files
from chio_sandbox.store import sandboxes
from chio_sandbox.store.state_dir import StateDir

_SLICE_SECONDS = 0.005
_NAMES_AT_ONCE = 256
_BYTES_PER_NAME, _SPARE_NAMES = 4096, 1024
_PATH_BYTES_PER_NAME = 256  # a deep directory counts as several, since it takes more time and memory to count
_TO_LIST = stat.S_IRUSR | stat.S_IXUSR


class RunDir:
    def __init__(self, state: StateDir, run: str) -> None:
        self._state, self._run = state, run
        self.before_removal = ExitStack()
        try:
            self.path, self._lock = sandboxes.create(state, run)
            for part in ("scratch", "frame", "control", "net", "standins"):
                os.mkdir(f"{self.path}/{part}", 0o700)
            self.suspended = sandboxes.new_mark(self.path)
        except OSError as error:
            raise StateError(
                f"{state.path}: can't make the run's directory there ({error.strerror})",
                "set CHIO_HOME to a directory that you can write, on a disk with room",
            ) from None
        self.standins = f"{self.path}/standins"
        self.net = os.open(f"{self.path}/net", os.O_RDONLY)
        self._count: Iterator[tuple[int, int]] | None = None

    def beside(self, name: str) -> tuple[str, int]:
        """A directory that outlasts this one, for as long as its descriptor is open."""
        return sandboxes.create(self._state, f"{self._run}-{name}")

    def exceeds(self, most_bytes: int) -> bool:
        """Counts a little more of the scratch space at each call. Only the door's thread may call it."""
        self._count, until = self._count or self._totals(), time.monotonic() + _SLICE_SECONDS
        for size, names in self._count:
            if size > most_bytes or names > most_bytes // _BYTES_PER_NAME + _SPARE_NAMES:
                return True
            if time.monotonic() > until:
                return False
        self._count = None
        return False

    def close(self) -> None:
        """Call it once every process of the worker's has gone."""
        if self._lock >= 0:
            self.before_removal.close()
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # a forked process may have a copy
            os.close(self._lock)
            os.close(self.net)
            os.close(self.suspended)
            self._lock = -1
            sandboxes.sweep(self._state)

    def _totals(self) -> Iterator[tuple[int, int]]:
        """The bytes and names so far. A file that the worker moves meanwhile still counts once."""
        size, for_depth, counted = 0, 0, set()
        pending: list[tuple[str, list[str] | None]] = [("scratch", None)]
        while pending:
            path, names = pending.pop()
            with suppress(OSError), ExitStack() as held:
                directory = self._listable(held, path)
                if names is None:
                    names = os.listdir(directory.path)
                if len(names) > _NAMES_AT_ONCE:
                    pending.append((path, names))
                for name in [names.pop() for _ in names[:_NAMES_AT_ONCE]]:
                    with suppress(FileNotFoundError):
                        status = os.stat(name, dir_fd=directory.fd, follow_symlinks=False)
                        if status.st_ino not in counted:
                            counted.add(status.st_ino)
                            if stat.S_ISDIR(status.st_mode):
                                pending.append((f"{path}/{name}", None))
                                for_depth += len(path) // _PATH_BYTES_PER_NAME
                            else:
                                size += status.st_blocks * 512
            yield size, len(counted) + for_depth

    def _listable(self, held: ExitStack, path: str) -> Pinned:
        """A worker can't hide files by closing their directory: its mode is widened until `held` unwinds."""
        try:
            directory = held.enter_context(Pinned(files.pin_beneath(self._lock, f"{path}/.")))
        except PermissionError:
            directory = held.enter_context(Pinned(os.dup(self._lock)))
            for name in path.split("/"):
                with ExitStack() as step:
                    _widen(step, directory)
                    directory = Pinned(files.pin_beneath(directory.fd, name))
                held.close()
                held.enter_context(directory)
        _widen(held, directory)
        return directory


def _widen(held: ExitStack, directory: Pinned) -> None:
    if stat.S_ISDIR(mode := directory.status.st_mode) and mode & _TO_LIST != _TO_LIST:
        os.chmod(directory.path, stat.S_IMODE(mode) | _TO_LIST)
        held.callback(os.chmod, directory.path, stat.S_IMODE(mode))
    elif not stat.S_ISDIR(mode):
        raise NotADirectoryError
