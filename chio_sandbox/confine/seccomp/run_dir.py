"""The run's private directory, which holds what the other back end keeps in mounts of its own."""

import fcntl
import os
from contextlib import ExitStack

from chio_sandbox.errors import StateError
from chio_sandbox.store import sandboxes
from chio_sandbox.store.state_dir import StateDir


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

    def beside(self, name: str) -> tuple[str, int]:
        """A directory that outlasts this one, for as long as its descriptor is open."""
        return sandboxes.create(self._state, f"{self._run}-{name}")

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
