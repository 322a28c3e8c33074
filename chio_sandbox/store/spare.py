"""A little disk space that is held for when the state directory's disk is full, so that revoking and cleaning work."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chio_sandbox.linux import files
from chio_sandbox.store.state_dir import StateDir

# Several files, since SQLite needs inodes as well as bytes, and so that a part can be put back.
_PIECES = 8
_PIECE_BYTES = 128 << 10


@contextmanager
def released(state: StateDir) -> Iterator[None]:
    was_released = release(state)
    try:
        yield
    finally:
        if was_released:
            hold(state)


def release(state: StateDir) -> bool:
    """Gives the space up if the disk is full, and says whether it did."""
    if not _is_full(state):
        return False
    for path in _pieces(state):
        with suppress(OSError):
            os.unlink(path)
    return True


def hold(state: StateDir) -> None:
    """Reserve as much of the spare space as there is room for."""
    pieces = _pieces(state)
    if os.path.lexists(pieces[-1]):
        return
    with suppress(OSError):
        space = os.statvfs(state.path)
        # Random bytes, since some file systems store zeros in no space at all.
        filling = os.urandom(min(_PIECE_BYTES, space.f_blocks * space.f_frsize // (4 * _PIECES)))
        os.makedirs(os.path.dirname(pieces[0]), mode=0o700, exist_ok=True)
        for path in pieces:
            with (
                suppress(FileExistsError),
                open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file,
            ):
                try:
                    file.write(filling)
                    file.flush()
                except OSError:
                    os.unlink(path)
                    raise


def _pieces(state: StateDir) -> list[str]:
    return [f"{state.path}/spare/{number}" for number in range(_PIECES)]


def _is_full(state: StateDir) -> bool:
    try:
        space = os.statvfs(state.path)
        if space.f_bavail * space.f_frsize < _PIECES * _PIECE_BYTES or (space.f_files and space.f_favail < _PIECES):
            return True
        # A user's quota shows only when it is met.
        with files.closing(os.open(state.path, os.O_WRONLY | os.O_TMPFILE, 0o600)) as fd:
            os.posix_fallocate(fd, 0, _PIECE_BYTES)
    except OSError as error:
        return error.errno in (errno.ENOSPC, errno.EDQUOT)
    return False
