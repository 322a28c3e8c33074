"""Starting a program as a shell would, in a process that is confined already."""

import errno
import os
from collections.abc import Callable, Mapping

from chio_sandbox.confine.launch import Launch
from chio_sandbox.linux import process

Variables = Mapping[bytes, bytes]


def search(command: list[bytes], variables: Variables, start: Callable[[bytes, list[bytes], Variables], int]) -> int:
    """What `start` gives for the first file on PATH that it can start. Raises the most telling error."""
    name, failure = command[0], OSError(errno.ENOENT, "not found")
    tops = [b""] if b"/" in name else [(top or b".") + b"/" for top in variables[b"PATH"].split(b":")]
    for candidate in (top + name for top in tops):
        try:
            try:
                return start(candidate, command, variables)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                return start(b"/bin/sh", [b"sh", candidate, *command[1:]], variables)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                failure = error
    raise failure


def become(command: list[bytes], variables: Variables) -> int:
    """Returns only on failure, with an errno. No worker may share our Landlock domain: we hold the caller's secrets."""
    process.allow_inspection()  # so that what we execute can be read for its receipt
    try:
        return search(command, variables, os.execve)
    except OSError as error:
        return error.errno or errno.EIO


def status_for(code: int) -> int:
    """That of a command that could not be started."""
    return 127 if code == errno.ENOENT else 126


def variables_of(launch: Launch) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in launch.variables.items()}
