"""Making a kept home the worker's own. Root's worker is another user on each back end."""

import os
from contextlib import suppress


def prepare(home: str, uid: int, gid: int) -> None:
    """No symlink is followed, and Linux clears the set-id bits of a file that changes owner."""
    os.makedirs(home, mode=0o700, exist_ok=True)
    if os.stat(home).st_uid == uid:
        return
    with suppress(RecursionError):  # only a worker that meant harm goes so deep, and it harms itself
        for _, directories, names, directory in os.fwalk(home):
            for name in (*directories, *names):
                with suppress(FileNotFoundError):
                    os.chown(name, uid, gid, dir_fd=directory, follow_symlinks=False)
    os.chown(home, uid, gid)
