"""The single changes that an apply makes to the project.

Each can be undone from what is on disk alone, whether or not it was made, and any number of times.
A file that leaves the project is moved to the staging directory, so undoing brings back the very file.
"""

import errno
import os
import stat
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.changes.apply import open_files
from chio_sandbox.changes.versions import Stamp, stamp_of
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.linux.files import ABSENT
from chio_sandbox.text import shown

RESCUED = ".before-apply"


class Step(Struct, frozen=True, omit_defaults=True):
    op: Literal["take", "put", "swap", "mkdir", "rmdir", "chmod"]
    path: str  # in the spelling of receipts
    slot: str = ""  # a name in the staging directory
    old: Stamp | None = None
    new: Stamp | None = None
    old_mode: int = 0
    new_mode: int = 0
    owner: tuple[int, int] = (-1, -1)  # of a directory


class ChangedSinceCheck(Exception):
    """The path changed between the check and the step."""


class Stuck(Exception):
    """Undoing must wait for the user. Its arguments are the cause and the cure."""


def make(step: Step, project: int, staging: int) -> None:
    above, name = os.path.split(paths.from_wire(step.path))
    try:
        with Pinned(files.pin_beneath(project, above or ".")) as directory:
            if step.op == "take":
                _move(directory.fd, name, staging, step.slot)
            elif step.op in ("put", "swap"):
                if _stamp(staging, step.slot) != step.new:
                    raise ChangedSinceCheck
                if step.op == "put":
                    _move(staging, step.slot, directory.fd, name)
                else:
                    files.rename(staging, step.slot, directory.fd, name, files.RENAME_EXCHANGE)
            elif step.op == "mkdir":
                _make_dir(directory.fd, name, step.new_mode, step.owner)
            elif step.op == "rmdir":
                os.rmdir(name, dir_fd=directory.fd)
            else:
                _change_mode(directory.fd, name, step.new_mode)
    except OSError as failure:
        if failure.errno in (*ABSENT, errno.EEXIST, errno.ENOTEMPTY):
            raise ChangedSinceCheck from None
        raise OSError(failure.errno, failure.strerror, paths.from_wire(step.path)) from None
    # Nobody can open the old file any more, so this is the last word on whether it was in use.
    if step.old and (_stamp(staging, step.slot) != step.old or _is_held(staging, step.slot)):
        raise ChangedSinceCheck


def undo(step: Step, project: int, staging: int) -> bool:
    """False if the user has changed the path since, which is then left as it is. Raises Stuck."""
    path = paths.from_wire(step.path)
    above, name = os.path.split(path)
    try:
        try:
            directory = Pinned(files.pin_beneath(project, above or "."))
        except OSError as failure:
            if failure.errno not in ABSENT:
                raise
            if step.op == "rmdir" or holds_original(step, staging) or _has_left(step, staging):
                raise Stuck(f"the directory {shown(above)} has gone", "put it back") from None
            return True
        with directory:
            if step.slot:
                return _undo_file(step, directory.fd, name, staging)
            return _undo_dir(step, directory.fd, name)
    except OSError as failure:
        raise OSError(failure.errno, failure.strerror, path) from None


def holds_original(step: Step, staging: int) -> bool:
    return step.op in ("take", "swap") and _stamp(staging, step.slot) not in (None, step.new)


def _has_left(step: Step, staging: int) -> bool:
    return step.op == "put" and _stamp(staging, step.slot) is None


def _undo_file(step: Step, directory: int, name: str, staging: int) -> bool:
    if not (holds_original(step, staging) or _has_left(step, staging)):
        return True
    if (present := _stamp(directory, name)) is None or present != step.new:
        if step.op == "put":
            return False
        return _bring_back(staging, step.slot, directory, name) and step.op == "take"
    if _is_held(directory, name):
        raise Stuck(f"{shown(paths.from_wire(step.path))} is open in a program", "close it")
    if step.op == "put":
        _move(directory, name, staging, step.slot)
    else:
        files.rename(staging, step.slot, directory, name, files.RENAME_EXCHANGE)
    return True


def _undo_dir(step: Step, directory: int, name: str) -> bool:
    mode = _mode(directory, name)
    if step.op == "mkdir" and mode is not None:
        try:
            os.rmdir(name, dir_fd=directory)
        except OSError as failure:
            if failure.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
    elif step.op == "rmdir" and (_stamp(directory, name) is None or mode == 0o700):
        _make_dir(directory, name, step.old_mode, step.owner)
    elif step.op == "chmod" and mode == step.new_mode:
        _change_mode(directory, name, step.old_mode)
    return step.op != "rmdir" or _mode(directory, name) is not None


def _bring_back(staging: int, slot: str, directory: int, name: str) -> bool:
    """Restore the original. If its name is taken, put it beside that name and return False."""
    stem = os.fsdecode(os.fsencode(name)[:200]) + RESCUED
    for candidate in (name, stem):
        with suppress(FileExistsError):
            _move(staging, slot, directory, candidate)
            return candidate == name
    _move(staging, slot, directory, f"{stem}-{os.urandom(4).hex()}")
    return False


def _is_held(directory: int, name: str) -> bool:
    with Pinned(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)) as pinned:
        return open_files.is_held(pinned)


def _move(old_dir: int, old_name: str, new_dir: int, new_name: str) -> None:
    try:
        files.rename(old_dir, old_name, new_dir, new_name, files.RENAME_NOREPLACE)
    except OSError as failure:
        if failure.errno != errno.EINVAL:  # NFS has no flags. Linux has found the new name free by now
            raise
        files.rename(old_dir, old_name, new_dir, new_name, 0)


def _make_dir(directory: int, name: str, mode: int, owner: tuple[int, int]) -> None:
    with suppress(FileExistsError):  # an undo that was cut short leaves it with this mode
        os.mkdir(name, 0o700, dir_fd=directory)
    with _pin_dir(directory, name) as made:
        if (made.status.st_uid, made.status.st_gid) != owner:
            with suppress(PermissionError):
                os.chown(made.path, *owner)
        if stat.S_IMODE(made.status.st_mode) != mode:
            os.chmod(made.path, mode)


def _change_mode(directory: int, name: str, mode: int) -> None:
    with _pin_dir(directory, name) as pinned:
        os.chmod(pinned.path, mode)


def _pin_dir(directory: int, name: str) -> Pinned:
    return Pinned(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=directory))


def _mode(directory: int, name: str) -> int | None:
    """The directory's permission bits. None if `name` is no directory."""
    try:
        mode = os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode
    except FileNotFoundError:
        return None
    return stat.S_IMODE(mode) if stat.S_ISDIR(mode) else None


def _stamp(directory: int, name: str) -> Stamp | None:
    try:
        return stamp_of(os.stat(name, dir_fd=directory, follow_symlinks=False))
    except FileNotFoundError:
        return None
