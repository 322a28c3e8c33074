"""Removing a fork's directory or a kept home, whatever modes and depth its workers gave what is in it."""

import fcntl
import os
from contextlib import suppress

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.hostfs.removing import remove_tree
from chio_sandbox.store.forks import ForkDir

_GONE = ".gone"


def remove(directory: ForkDir) -> None:
    remove_via(os.path.dirname(directory.path), directory.path)


def remove_via(top: str, path: str) -> None:
    """Remove a directory with one rename into `top`, then delete its files and any that a crash left there."""
    os.rename(path, f"{top}/{os.path.basename(path)}-{os.urandom(4).hex()}{_GONE}")
    with Pinned(os.open(top, os.O_RDONLY)) as forks:
        fcntl.flock(forks.fd, fcntl.LOCK_EX)
        try:
            for name in os.listdir(forks.fd):
                if name.endswith(_GONE):
                    with suppress(OSError):  # the next removal tries again
                        remove_tree(f"{top}/{name}")
        finally:
            fcntl.flock(forks.fd, fcntl.LOCK_UN)
