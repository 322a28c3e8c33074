"""Kept homes in the state directory: which there are, and who is using one.

Beside each lies a mark, named like it with a dot in front. Runs share an flock on it, its time is the last use, and
its random start tells this home from an earlier one of the same name. It is never unlinked, so no lock is ever lost.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chio_sandbox.linux import files
from chio_sandbox.store.state_dir import StateDir

_IDENTITY_LENGTH = 16


def mark(home: str) -> str:
    return "{}/.{}".format(*os.path.split(home))


def identity(home: str) -> str:
    """Empty if it has been removed."""
    with suppress(FileNotFoundError), open(mark(home)) as file:
        return file.read(_IDENTITY_LENGTH) if os.path.isdir(home) else ""
    return ""


@contextmanager
def using(state: StateDir, home: str) -> Iterator[None]:
    state.create()
    os.makedirs(os.path.dirname(home), mode=0o700, exist_ok=True)
    with locked(home, fcntl.LOCK_SH) as fd:
        # Two first runs may start at once, and must agree on the identity.
        with locked(os.path.dirname(home), fcntl.LOCK_EX):
            if not identity(home):
                os.pwrite(fd, os.urandom(_IDENTITY_LENGTH // 2).hex().encode(), 0)
                os.makedirs(home, mode=0o700, exist_ok=True)
        os.utime(fd)
        yield
        os.utime(fd)


@contextmanager
def locked(home: str, how: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> Iterator[int]:
    """By default, raises BlockingIOError if a run is using it."""
    with files.flocked(os.open(mark(home), os.O_RDWR | os.O_CREAT, 0o600), how) as fd:
        yield fd
