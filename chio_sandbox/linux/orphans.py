"""Tracks every descendant as a child subreaper, even one that daemonizes."""

import contextlib
import os

from chio_sandbox.linux.libc import prctl
from chio_sandbox.linux.process import stat_fields

_SET_CHILD_SUBREAPER = 36


def adopt_orphans(does: bool = True) -> None:
    prctl(_SET_CHILD_SUBREAPER, does)


def reap() -> bool:
    """Collects the children that have ended, and says whether any is left."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def children() -> list[int]:
    """A child's id can't pass to another process before it is reaped, so these are safe to signal."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            if int(stat_fields(name)[1]) == os.getpid():
                found.append(int(name))
    return found
