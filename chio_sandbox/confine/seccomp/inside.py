"""Init's side of the namespaces. With a root of its own, it is process 1, and the process that it began as only waits.

Init then knows the sandbox's pids, and the supervisor the host's. Linux translates the owner of a descriptor, so one
that a thread owns names that thread to both.
"""

import errno
import fcntl
import os
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from chio_sandbox.confine.channel import Channel, StepFailed
from chio_sandbox.confine.messages import AnyMessage, Done, Failed, Mounted, Paused, Started, Unshared
from chio_sandbox.linux import descriptors, mounts, process, seccomp

END = signal.SIGTERM  # on which the supervisor's child ends every process
_SET_OWNER, _GET_OWNER, _THREAD, _OWNER = 15, 16, 0, struct.Struct("ii")


class PidOneChannel(Channel):
    """Init's channel, once it is process 1."""

    def send(self, message: AnyMessage) -> None:
        if isinstance(message, Paused):
            with _owned_by(message.thread) as token:
                super().send(replace(message, fds=(token,)))
        else:
            super().send(message)


def enter(channel: Channel, has_root: bool) -> tuple[int, ...]:
    """Returns what `enter_root` needs. The supervisor sends nothing until we are in the run's cgroup."""
    given = channel.receive()
    assert isinstance(given, Unshared)
    for namespace in given.fds[2 * has_root :]:
        process.enter(namespace)
        os.close(namespace)
    if has_root:
        process.unshare(process.NEW_PID)
        if init := os.fork():
            _wait_for(init)
        process.die_with_parent()
        os.setsid()
        with _owned_by(os.getpid()) as token:
            channel.send(Started(fds=(token,)))
    return given.fds[: 2 * has_root]


def enter_root(line: int, namespace: int) -> None:
    """After this, no file of the host's is in view but the worker's own."""
    builder = Channel.of(line)
    process.enter(namespace)
    os.close(namespace)
    with suppress(ConnectionError):  # its last message says why
        builder.hand_over(Mounted(fds=(mounts.new("proc", mounts.UNPRIVILEGED | mounts.NO_EXEC),)))
    answer = builder.receive()
    builder.close()
    if isinstance(answer, Failed):
        raise StepFailed(os.fsdecode(answer.step), answer.code, os.fsdecode(answer.detail))
    if not isinstance(answer, Done):
        raise OSError(errno.ESRCH, "the process that builds it has died")


def owner_of(token: int) -> int:
    """For the supervisor: the thread's id on the host, or 0 if it has gone. It closes the descriptor."""
    try:
        return int(_OWNER.unpack(fcntl.fcntl(token, _GET_OWNER, bytes(_OWNER.size)))[1])
    finally:
        os.close(token)


@contextmanager
def _owned_by(thread: int) -> Iterator[int]:
    with descriptors.holding("owner", b"") as token:
        with suppress(ProcessLookupError):
            fcntl.fcntl(token, _SET_OWNER, _OWNER.pack(_THREAD, thread))
        yield token


def _wait_for(init: int) -> None:
    """Linux reports the end of process 1 only after that of every other."""
    process.close_all_but(0, 1, 2)
    handle = descriptors.of_process(init)
    signal.signal(END, lambda *_: descriptors.send_signal(handle, signal.SIGKILL))
    process.drop_last_capability()
    process.forbid_new_privileges()
    seccomp.allow_only(["brk", "exit_group", "mmap", "munmap", "pidfd_send_signal", "rt_sigreturn", "wait4"])
    os.waitpid(init, 0)
    os._exit(0)
