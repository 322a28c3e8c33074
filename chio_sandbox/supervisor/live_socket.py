"""How `chioctl` and sessions reach a supervisor: by a socket in the state directory, out of workers' sight."""

import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from chio_sandbox.errors import SandboxError
from chio_sandbox.linux import files
from chio_sandbox.store import sandboxes
from chio_sandbox.store.state_dir import StateDir

CATCH_UP = b"?"  # answered by closing the connection
_SECONDS_TO_CATCH_UP = 20


@contextmanager
def address(state: StateDir, run: str) -> Iterator[str]:
    """By way of a descriptor, since a socket's address has room for only 107 bytes."""
    with files.closing(os.open(state.live, os.O_PATH)) as directory:
        yield f"{files.by_descriptor(directory)}/{run}"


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
    with ExitStack() as held:
        asked, silent = {}, []
        for run in sandboxes.names(state):
            if not sandboxes.is_suspended(state, run):  # it catches up before its workers go on
                with suppress(OSError), address(state, run) as at:  # it may have ended, or not yet begun
                    line = held.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
                    line.setblocking(False)
                    try:
                        line.connect(at)
                    except BlockingIOError:  # too many callers wait for it already
                        silent.append(run)
                    line.send(CATCH_UP, socket.MSG_NOSIGNAL)
                    asked[run] = line
        deadline = time.monotonic() + _SECONDS_TO_CATCH_UP
        for run, line in asked.items():
            (answer := select.poll()).register(line, select.POLLIN)
            while not answer.poll(100) and not sandboxes.is_suspended(state, run):
                if time.monotonic() > deadline:
                    silent.append(run)
                    break
    if silent:
        raise SandboxError(
            f"the change is recorded, but neither the supervisor nor the init of run {', '.join(silent)} answers, "
            "so its command may still use the files that it has open",
            "continue them with 'kill -CONT', or end that chio-run with 'kill -KILL'",
        )
