"""The directories in which live runs keep their private files, where no mount can hold those. Each is locked."""

import fcntl
import os
from contextlib import AbstractContextManager, suppress

from chio_sandbox.hostfs.removing import remove_tree
from chio_sandbox.linux import files
from chio_sandbox.store.state_dir import StateDir


def create(state: StateDir, run: str) -> tuple[str, int]:
    """The new directory, and the descriptor whose lock keeps it from being swept."""
    os.makedirs(top := _top(state), mode=0o700, exist_ok=True)
    with _opened(top) as all_runs:
        fcntl.flock(all_runs, fcntl.LOCK_SH)
        os.mkdir(path := f"{top}/{run}", 0o700)
        fcntl.flock(lock := os.open(path, os.O_RDONLY), fcntl.LOCK_EX)
    return path, lock


def sweep(state: StateDir) -> None:
    """Remove what no live run holds. What fails is left for the next sweep."""
    with suppress(OSError):
        with _opened(top := _top(state)) as all_runs:
            fcntl.flock(all_runs, fcntl.LOCK_EX)  # so no run is between making its directory and locking it
            names = os.listdir(all_runs)
        for name in names:
            with suppress(OSError), _opened(f"{top}/{name}") as directory:
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(f"{top}/{name}")


def new_mark(directory: str) -> int:
    """A file to which the run's init gives a size while it holds every worker, as after Ctrl-Z."""
    return os.open(f"{directory}/suspended", os.O_WRONLY | os.O_CREAT, 0o600)


def is_suspended(state: StateDir, run: str) -> bool:
    """If so, nobody need wait for the run to hear of a revocation."""
    with suppress(OSError):
        return bool(os.path.getsize(f"{_top(state)}/{run}/suspended"))
    return False


def _top(state: StateDir) -> str:
    return f"{state.path}/sandboxes"


def _opened(path: str) -> AbstractContextManager[int]:
    return files.closing(os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))


def names(state: StateDir) -> list[str]:
    with suppress(OSError):
        return os.listdir(_top(state))
    return []
