"""The commands that have joined a live run, as the unkillable process that reaps the sandbox keeps track of them.

A command's tree is known by a tag: its RLIMIT_LOCKS, which limits nothing. Every descendant inherits it, whether or not
it leaves its session or is orphaned, and the worker's filter lets none change it.
"""

import os
import resource
import signal
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress

from chio_sandbox.confine import events, executing, home
from chio_sandbox.confine.launch import Launch
from chio_sandbox.linux import process
from chio_sandbox.linux.syscall_policy import TAG_LIMIT

_FIRST_TAG = 1 << 62
# A terminal sends these to the whole foreground job, and so do we.
_FOR_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


def deliver(number: int, command: int) -> None:
    with suppress(ProcessLookupError):
        if number in _FOR_THE_GROUP and (group := os.getpgid(command)) > 1:
            os.killpg(group, number)
        else:
            os.kill(command, number)


class JoinedCommands:
    def __init__(
        self,
        launch: Launch,
        fork: Callable[[Callable[[socket.socket], None]], tuple[int, socket.socket]],
        workers: Callable[[], Iterable[int]],
        report: Callable[[events.CommandEnded], None],
    ) -> None:
        """`fork` runs some work in a child that is confined as a worker, and gives each side one end of a socket."""
        self._launch, self._fork, self._workers, self._report = launch, fork, workers, report
        self._variables = executing.variables_of(launch)
        self._is_home_ready = bool(launch.command)
        inherited = resource.getrlimit(TAG_LIMIT)[0]
        self._base = (inherited if inherited >= 0 else _FIRST_TAG) - 1  # tags count down, as a limit can only fall
        self._spare: tuple[int, socket.socket] | None = None
        self._running: dict[int, int] = {}  # each command's number, by its pid
        self._doomed: dict[int, int | None] = {}  # the commands whose trees are being ended, each with its status

    def start(self, number: int, job: int, caller: int) -> None:
        try:
            self.prepare()
            assert self._spare
            (pid, line), self._spare = self._spare, None
            with line:
                resource.prlimit(pid, TAG_LIMIT, (self._base - number,) * 2)
                os.kill(pid, signal.SIGCONT)  # a worker may have stopped it
                self._running[pid] = number
                with suppress(ConnectionError):  # a worker has just killed it, which reaping tells
                    socket.send_fds(line, [b"."], [job, caller])
        except OSError as error:
            self._report(events.CommandEnded(number, 125, error.errno or 0))
        finally:
            os.close(job)
            os.close(caller)

    def prepare(self) -> None:
        """Fork the next command's process ahead of need, since that takes longer than a short command does."""
        if not self._spare:
            is_home_ready = self._is_home_ready
            self._spare = self._fork(lambda line: self._await_job(line, is_home_ready))
            self._is_home_ready = True

    def send_signal(self, number: int, which: int) -> None:
        """SIGKILL ends the whole tree."""
        for pid in (pid for pid, each in self._running.items() if each == number):
            deliver(which, pid)
            if which == signal.SIGKILL:
                self._doomed[number] = None

    def note_reaped(self, pid: int, code: int) -> None:
        if self._spare and pid == self._spare[0]:
            self._spare[1].close()
            self._spare = None
        elif (number := self._running.pop(pid, None)) in self._doomed:
            self._doomed[number] = code
        elif number is not None:
            self._report(events.CommandEnded(number, code))
            with suppress(OSError):
                self.prepare()

    def sweep(self) -> None:
        """Call it after reaping. A tree always has a child of ours at its top, so a look that finds none is right."""
        left = set()
        for pid in sorted(self._workers(), reverse=True) if self._doomed else ():
            with suppress(OSError):
                if (number := self._base - resource.prlimit(pid, TAG_LIMIT)[1]) in self._doomed:
                    left.add(number)
                    os.kill(pid, signal.SIGKILL)
                    if (group := os.getpgid(pid)) > 1:  # this also stops what is forking right now
                        os.killpg(group, signal.SIGKILL)
        for number, code in list(self._doomed.items()):
            if number not in left and code is not None:
                del self._doomed[number]
                self._report(events.CommandEnded(number, code))

    def _await_job(self, line: socket.socket, is_home_ready: bool) -> None:
        os.setsid()  # so that its process groups hold no other command's processes
        process.close_all_but(0, 1, 2, line.fileno())
        if not is_home_ready:
            home.populate(self._launch)
        executing.do_job(self._launch, self._variables, line)
