"""How `chioctl` and sessions reach a supervisor: by a socket in the state directory, out of workers' sight."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from chio_sandbox.linux import files
from chio_sandbox.store import sandboxes
from chio_sandbox.store.state_dir import StateDir

CATCH_UP = b"?"  # answered by closing the connection
_SECONDS_TO_CATCH_UP = 5  # a supervisor never does after Ctrl-Z, but then init holds its workers


@contextmanager
def address(state: StateDir, run: str) -> Iterator[str]:
    """By way of a descriptor, since a socket's address has room for only 107 bytes."""
    directory = os.open(state.live, os.O_PATH)
    try:
        yield f"{files.by_descriptor(directory)}/{run}"
    finally:
        os.close(directory)


@contextmanager
def listening(state: StateDir, run: str) -> Iterator[socket.socket | None]:
    """None where the file system can't hold a socket. The run goes on, and `chioctl allow` says so."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as listener:
        is_bound = False
        with suppress(OSError):
            os.makedirs(state.live, mode=0o700, exist_ok=True)
            with address(state, run) as path:
                listener.bind(path)
            listener.listen()
            is_bound = True
        try:
            yield listener if is_bound else None
        finally:
            with suppress(OSError):
                os.unlink(f"{state.live}/{run}")


def await_runs(state: StateDir) -> None:
    """Returns once no worker can use what was just taken away. Those of the seccomp back end hold real descriptors."""
    deadline = time.monotonic() + _SECONDS_TO_CATCH_UP
    for run in sandboxes.names(state):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as line, address(state, run) as at:
            line.settimeout(max(deadline - time.monotonic(), 0))
            line.connect(at)
            line.send(CATCH_UP, socket.MSG_NOSIGNAL)
            line.recv(1)
