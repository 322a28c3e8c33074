"""The commands that have joined a live run, and their keepers, as the process that reaps the sandbox tracks them.

A command's tree is known by a tag: its keeper's RLIMIT_LOCKS, which limits nothing. Every descendant inherits it, even
one that leaves its session or is orphaned, and the worker's filter lets none change it.
"""

import itertools
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import Struct, msgpack

from chio_sandbox.confine import events, home, keeper
from chio_sandbox.confine.launch import Launch
from chio_sandbox.linux.syscall_policy import TAG_LIMIT

_FIRST_TAG = 1 << 62
_SECONDS_IDLE = 2  # for each keeper but one
# A terminal sends these to the whole foreground job, and so do we.
_FOR_THE_GROUP = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_ANNOUNCEMENT = msgpack.Decoder(keeper.Announcement)


def deliver(number: int, command: int) -> None:
    with suppress(ProcessLookupError):
        if number in _FOR_THE_GROUP and (group := os.getpgid(command)) != os.getpgid(0):
            os.killpg(group, number)
        else:
            os.kill(command, number)


class _Keeper(Struct, eq=False):
    pid: int
    tag: int
    line: socket.socket
    is_alive: bool = True
    is_doomed: bool = False  # its whole tree is being ended
    is_unsent: bool = False
    idle_since: float = 0
    number: int | None = None  # its job's
    fds: tuple[int, ...] = ()  # the same
    command: int = 0  # the pid that it has started


class JoinedCommands:
    def __init__(
        self,
        launch: Launch,
        fork: Callable[[Callable[[socket.socket], None]], tuple[int, socket.socket]],
        workers: Callable[[], Iterable[int]],
        tell: Callable[[events.CommandEnded], None],
    ) -> None:
        """`fork` runs some work in a child that is confined as a worker, and gives each side one end of a socket."""
        self.hears_of_starts = False  # whether `announcement` is asked about each program
        self.reports, self._reporting = os.pipe()  # call `take_reports` when it is readable
        os.set_blocking(self.reports, False)
        self._launch, self._fork, self._workers, self._tell = launch, fork, workers, tell
        self._is_home_ready = bool(launch.command)
        inherited = resource.getrlimit(TAG_LIMIT)[0]
        self._tags = itertools.count((inherited if inherited >= 0 else _FIRST_TAG) - 1, -1)  # a limit can only fall
        self._keepers: dict[int, _Keeper] = {}  # by tag
        self._idle: list[_Keeper] = []

    def start(self, number: int, fds: tuple[int, ...]) -> None:
        """It takes over the job's descriptor and its caller's."""
        try:
            each = self._idle.pop() if self._idle else self._new_keeper()
            each.number, each.fds, each.command = number, fds, 0
            socket.send_fds(each.line, [b"."], fds)
        except ConnectionError:  # a worker has just killed it
            each.is_unsent = True
        except OSError as error:
            for fd in fds:
                os.close(fd)
            self._tell(events.CommandEnded(number, 125, error.errno or 0))

    def announcement(self, pid: int) -> keeper.Announcement | None:
        """What a process is about to start, if it is a keeper's new child. Any thread may ask."""
        said = None
        with suppress(OSError):
            each = self._keepers.get(resource.prlimit(pid, TAG_LIMIT)[1]) if self._keepers else None
            while each and (data := each.line.recv(keeper.MAX_ANNOUNCEMENT, socket.MSG_DONTWAIT)):
                said, each.command = _ANNOUNCEMENT.decode(data), pid  # any but the last came to nothing
        return said

    def send_signal(self, number: int, which: int) -> None:
        """SIGKILL ends the whole tree."""
        for each in self._keepers.values():
            if each.number == number and which == signal.SIGKILL:
                each.is_doomed = True
            elif each.number == number and (pid := each.command or each.pid) in self._workers():
                deliver(which, pid)

    def take_reports(self) -> None:
        with suppress(BlockingIOError):
            for pid, code in keeper.REPORT.iter_unpack(os.read(self.reports, keeper.REPORT.size << 12)):
                if not (each := self._find(pid)) or each.is_doomed:
                    continue
                if code == keeper.FREE:
                    self.announcement(pid)  # one that came to nothing must not pass for the next program's
                    each.idle_since = time.monotonic()
                    self._idle.append(each)
                else:
                    self._finish(each, code)

    def note_stopped(self, pid: int) -> None:
        if (each := self._find(pid)) and each.pid == pid and not _has_hung_up(each.line):
            os.kill(pid, signal.SIGCONT)

    def note_reaped(self, pid: int, code: int) -> None:
        self.take_reports()
        if not (each := self._find(pid)) or each.is_doomed:
            return
        each.is_alive = False
        if each.number is not None and code < 0 and not each.command and (each.is_unsent or _left_unread(each.line)):
            self._forget(each)
            self.start(each.number, each.fds)
        elif pid == each.command or not (each.command and _exists(each.command)):  # else the command is our child now
            self._finish(each, code)
            self._forget(each)

    def sweep(self) -> None:
        """Call it after reaping. A tree always has a child of ours at its top, so a look that finds none is right."""
        gone = set(doomed := {tag for tag, each in self._keepers.items() if each.is_doomed})
        for pid in sorted(self._workers(), reverse=True) if doomed else ():
            with suppress(OSError):
                if (tag := resource.prlimit(pid, TAG_LIMIT)[1]) in doomed:
                    gone.discard(tag)
                    os.kill(pid, signal.SIGKILL)
                    if (group := os.getpgid(pid)) != os.getpgid(0):  # this also stops what is forking right now
                        os.killpg(group, signal.SIGKILL)
        for tag in gone:
            self._finish(self._keepers[tag], -signal.SIGKILL)
            self._forget(self._keepers[tag])
        if self._idle[1:] and time.monotonic() - self._idle[0].idle_since > _SECONDS_IDLE:
            self._forget(self._idle[0])

    def is_all_idle(self) -> bool:
        """Whether the sandbox has no process but a keeper that waits."""
        return len(self._keepers) == len(self._idle) <= 1 and {*self._workers()} <= {each.pid for each in self._idle}

    def _new_keeper(self) -> _Keeper:
        def serve(line: socket.socket) -> None:
            if not self._is_home_ready:
                home.populate(self._launch)
            keeper.Keeper(self._launch, line, self._reporting, self.hears_of_starts).serve()

        (pid, line), tag = self._fork(serve), next(self._tags)
        self._is_home_ready = True
        resource.prlimit(pid, TAG_LIMIT, (tag, tag))
        return self._keepers.setdefault(tag, _Keeper(pid, tag, line))

    def _find(self, pid: int) -> _Keeper | None:
        return next(
            (each for each in self._keepers.values() if pid in (each.command, each.is_alive and each.pid)), None
        )

    def _finish(self, each: _Keeper, code: int) -> None:
        if each.number is not None:
            self._tell(events.CommandEnded(each.number, code))
        for fd in each.fds:
            os.close(fd)
        each.number, each.fds, each.command = None, (), 0

    def _forget(self, each: _Keeper) -> None:
        self._idle = [other for other in self._idle if other is not each]
        del self._keepers[each.tag]
        each.line.close()  # on which it exits


def _has_hung_up(line: socket.socket) -> bool:
    """As a keeper has that became its command."""
    with suppress(OSError):
        return not line.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return False


def _left_unread(line: socket.socket) -> bool:
    try:
        line.recv(1, socket.MSG_DONTWAIT)
    except OSError as error:
        return isinstance(error, ConnectionResetError)
    return False


def _exists(pid: int) -> bool:
    with suppress(ProcessLookupError):
        os.kill(pid, 0)
        return True
    return False
