"""Removing a tree that a worker has built, whatever its depth and modes, without following any symlink in it."""

import os
import stat
from contextlib import suppress

from chio_sandbox.linux import files


def remove_tree(path: str) -> None:
    """Each directory is moved to the top before it is emptied, so no path grows long and no call recurses."""
    with files.closing(_open_up(files.AT_FDCWD, path)) as top:
        pending = ["."]
        while pending:
            name = pending.pop()
            pending += _empty(top, name)
            if name != ".":
                os.rmdir(name, dir_fd=top)
    os.rmdir(path)


def _empty(top: int, name: str) -> list[str]:
    """Returns the names that its directories now have in `top`."""
    moved, directory = [], _open_up(top, name)
    try:
        for child in os.listdir(directory):
            with suppress(IsADirectoryError):
                os.unlink(child, dir_fd=directory)
                continue
            os.close(_open_up(directory, child))  # moving a directory writes to it
            moved.append(os.urandom(12).hex())
            os.rename(child, moved[-1], src_dir_fd=directory, dst_dir_fd=top)
    finally:
        os.close(directory)
    return moved


def _open_up(parent: int, name: str) -> int:
    with files.closing(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)) as pin:
        if os.fstat(pin).st_mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(files.by_descriptor(pin), stat.S_IRWXU)
        return files.reopen(pin, os.O_RDONLY)
