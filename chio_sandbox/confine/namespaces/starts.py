"""Init's threads that take the worker's parked calls, and tell the supervisor of each program that is to start.

They are in init since it is the workers' ancestor, as Yama requires, and shares their view. They are threads since
a read of a worker's path or memory can wait for the file broker, while the limits must still be watched.
"""

import errno
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from chio_sandbox.confine import events
from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.keeper import Announcement
from chio_sandbox.linux import callers, descriptors, notifications, process, seccomp, syscall_policy
from chio_sandbox.linux.files import AT_EMPTY_PATH, AT_FDCWD
from chio_sandbox.linux.notifications import Notification

_AT_EXECVE_CHECK = 0x10000
_RETRY_SECONDS = 0.1


class StartWatchers:
    def __init__(self, supervisor: Channel, announcement: Callable[[int], Announcement | None]) -> None:
        self._announcement = announcement
        self._supervisor = supervisor
        self._execve, self._execveat = seccomp.number("execve"), seccomp.number("execveat")
        self._listener = -1
        self._has_listener = threading.Event()
        self._undecided: list[Notification] = []  # their paths wait for the user's answer
        self._has_undecided = threading.Semaphore(0)
        # Linux spares process 1 a fatal signal only if the thread that it is sent to doesn't block it.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        for expected, work in zip(syscall_policy.INIT_THREADS, (self._serve, self._serve, self._retry), strict=True):
            (thread := threading.Thread(target=self._confined, args=[work], daemon=True)).start()
            if thread.native_id != expected:  # the worker's filter protects them by these ids
                raise OSError(errno.ESRCH, f"thread {expected} has the id {thread.native_id}")
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)

    def watch(self, listener: int) -> None:
        notifications.hand_over_directly(listener)
        self._listener = listener
        self._has_listener.set()

    def _confined(self, work: Callable[[], None]) -> None:
        with self._supervisor.ending_process():
            process.drop_capabilities(keep=process.WAKE_ALARM, may_trace=True)  # each thread has its own
            seccomp.allow_only(syscall_policy.INIT, all_threads=False)
            work()

    def _serve(self) -> None:
        self._has_listener.wait()
        while call := notifications.receive(self._listener):
            self._take(call)
        threading.Event().wait()  # the main thread has yet to report how the command ended

    def _retry(self) -> None:
        while self._has_undecided.acquire():
            time.sleep(_RETRY_SECONDS / len(self._undecided))
            self._take(self._undecided.pop(0))

    def _take(self, call: Notification) -> None:
        if call.call == self._execve and (said := self._announcement(call.pid)):
            self._report(call, said)
        elif call.call == self._execve:
            self._take_start(call, AT_FDCWD, *call.arguments[:2], flags=0)
        elif call.call != self._execveat:
            self._refuse_nesting(call)
        elif call.arguments[4] & _AT_EXECVE_CHECK:  # it starts nothing, and a register can't be changed
            notifications.answer(self._listener, call.id, 0)
        else:
            directory = (call.arguments[0] + (1 << 31)) % (1 << 32) - (1 << 31)
            self._take_start(call, directory, *call.arguments[1:3], flags=call.arguments[4])

    def _refuse_nesting(self, call: Notification) -> None:
        with suppress(OSError), open(f"/proc/{call.pid}/comm", "rb") as name:
            program = name.read().removesuffix(b"\n").decode(errors="backslashreplace")
            self._supervisor.send(events.NestingRefused(program))
        notifications.answer(self._listener, call.id, errno.EPERM)

    def _take_start(self, call: Notification, directory: int, path_at: int, words_at: int, *, flags: int) -> None:
        """A call that can't start anything, as most of a PATH search can't, fails here and has no receipt."""
        memory, path, file, cwd, words = callers.Memory(partial(callers.read_memory, call.pid)), b"", b"", b"", []
        try:
            with suppress(callers.Unknowable):
                path = memory.string(path_at, callers.MAX_PATH, errno.ENAMETOOLONG)
                if not (path or flags & AT_EMPTY_PATH):
                    raise OSError(errno.ENOENT, "no path")
                with suppress(callers.Unknowable):
                    file = callers.program_name(callers.pin(call.pid, directory, path))
                words = memory.strings(words_at, callers.MAX_ARGUMENT_BYTES)
        except OSError as error:
            if error.errno == errno.EINPROGRESS:  # the file broker is still asking the user
                self._undecided.append(call)
                self._has_undecided.release()
            else:
                notifications.answer(self._listener, call.id, error.errno or errno.EIO)
            return
        with suppress(OSError):
            cwd = os.readlink(b"/proc/%d/cwd" % call.pid)
        self._report(call, Announcement(path or file, file, cwd, words))

    def _report(self, call: Notification, said: Announcement) -> None:
        with descriptors.packed(said.words) as held:
            name = os.path.basename(said.path)
            self._supervisor.send(events.Starting(call.id, name, said.file, said.cwd, fds=(held,)))
