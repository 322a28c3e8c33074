"""Init's thread that is confined as a worker is, and forks every command.

Landlock, seccomp and capabilities belong to a thread, so its children are born confined, under the one filter whose
listener init serves. As a part of process 1, it can't be killed or stopped from inside.
"""

import errno
import os
import queue
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from chio_sandbox.confine.channel import step
from chio_sandbox.confine.launch import Launch
from chio_sandbox.confine.namespaces import program_wall, rootfs
from chio_sandbox.linux import landlock, process, seccomp, syscall_policy

_Result = TypeVar("_Result")


class Starter:
    def __init__(self, set_limits: Callable[[], None]) -> None:
        self._set_limits = set_limits
        self._asked: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        (thread := threading.Thread(target=self._serve, daemon=True)).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if thread.native_id != syscall_policy.STARTER_THREAD:  # the worker's filter protects it by this id
            raise OSError(errno.ESRCH, f"thread {syscall_policy.STARTER_THREAD} has the id {thread.native_id}")

    def apply_filter(self, launch: Launch) -> int | None:
        """Returns the filter's listener, if the host has one to spare."""
        return self._call(partial(_apply_filter, launch))

    def apply_landlock(self, launch: Launch, executable: list[str] | None) -> None:
        """Call it in the finished view."""
        self._call(partial(_apply_landlock, launch, executable))

    def fork(self, work: Callable[[socket.socket], None]) -> tuple[int, socket.socket]:
        return self._call(partial(self._fork, work))

    def _call(self, work: Callable[[], _Result]) -> _Result:
        self._asked.put(work)
        answer: _Result | Exception = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _serve(self) -> None:
        while True:
            try:
                self._answers.put(self._asked.get()())
            except Exception as error:
                self._answers.put(error)

    def _fork(self, work: Callable[[socket.socket], None]) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            if pid := os.fork():
                return pid, ours
            try:
                ours.close()
                process.drop_last_capability()
                landlock.set_apart()
                self._set_limits()
                # Python ignores two. Init's handler of the third writes to a descriptor whose number a keeper reuses.
                for number in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD):
                    signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
                work(theirs)
            finally:
                os._exit(125)


def _apply_filter(launch: Launch) -> int | None:
    with step("drop capabilities"):
        process.drop_capabilities(keep=process.WAKE_ALARM)
    with step("apply the system call filter"):
        return seccomp.install(may_preallocate=not launch.kept_home)


def _apply_landlock(launch: Launch, executable: list[str] | None) -> None:
    with step("apply Landlock"):
        landlock.restrict(rootfs.landlock_rights(launch))
    if executable is not None:
        program_wall.enforce(executable)
