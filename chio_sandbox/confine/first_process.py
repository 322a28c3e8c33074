"""What init does in either back end, once the sandbox is built: it starts commands, watches the limits, and reaps."""

import math
import os
import resource
import select
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from chio_sandbox.confine import events, executing, home, streams
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.joined import JoinedCommands, deliver
from chio_sandbox.confine.launch import Launch
from chio_sandbox.confine.messages import AnyMessage, Signal, StartCommand
from chio_sandbox.confine.watchdog import Watchdog
from chio_sandbox.linux import cgroup
from chio_sandbox.linux.memory import Pool

_GRACE_SECONDS = 1
_IDLE_SECONDS = 2


class FirstProcess(ABC):
    def __init__(self, launch: Launch, channel: Channel) -> None:
        self._launch = launch
        self._channel = channel
        self._pids = min(launch.limits.pids, cgroup.tasks_to_spare() or launch.limits.pids)

    @abstractmethod
    def _fork(self, work: Callable[[socket.socket], None]) -> tuple[int, socket.socket]:
        """As `JoinedCommands` asks."""

    @abstractmethod
    def _workers(self) -> list[int]:
        """Every process in the sandbox but this one."""

    @abstractmethod
    def _changes(self) -> Iterable[tuple[int, int]]:
        """The pid and wait status of each child that has stopped, or has ended and is now reaped."""

    @abstractmethod
    def _signal_all(self, number: int) -> None: ...

    def _take(self, message: AnyMessage) -> None:
        """For a message that only one back end knows."""
        raise TypeError(message)

    def _prepare(self, pools: list[Pool], has_cgroup: bool, scratch: str | None, kept_home: str | None) -> None:
        with step("make the worker's streams"):
            self._streams, ours = streams.make_ends(self._launch.streams)
        self._channel.hand_over(events.StreamEnds(tuple(ours), fds=tuple(ours.values())))
        self._terminals = set(filter(os.isatty, self._streams))
        self._wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        self._watchdog = Watchdog(
            replace(self._launch.limits, pids=self._pids),
            pools,
            self._workers,
            has_cgroup=has_cgroup,
            scratch=scratch,
            kept_home=kept_home,
            on_meeting=lambda limit: self._channel.send(events.LimitMet(limit, self._pids)),
        )
        with step("set the limits"):
            lower_limit(resource.RLIMIT_CORE, 1)  # at 0, Linux would still dump to a piped core_pattern
        self._joined = JoinedCommands(self._launch, self._fork, self._workers, self._channel.send)

    def _start_command(self) -> int:
        """A session has none, and gets 0."""
        pid = 0
        if self._launch.command:
            with step("start the command"):
                pid, unused = self._fork(lambda _: self._become_command())
            unused.close()
        # The pty stays open: closing it ends the relay, yet /dev/tty can be reopened.
        for fd in set(self._streams) - self._terminals:
            os.close(fd)
        return pid

    def _become_command(self) -> None:
        launch = self._launch
        with self._channel.ending_process():
            os.setpgid(0, 0)
            for number, fd in enumerate(self._streams):
                os.dup2(fd, number)
            if "terminal" in launch.streams.kinds:
                _take_foreground(launch.streams.kinds.index("terminal"))
            with step("write the runner's files into HOME"):
                home.populate(launch)
            try:
                os.chdir(launch.cwd)
            except OSError as error:
                self._channel.send(events.NoStart(error.errno or 0))
                os._exit(125)
            code = executing.become(list(map(os.fsencode, launch.command)), executing.variables_of(launch))
            self._channel.send(events.NoExec(code))
            os._exit(executing.status_for(code))

    def _reap_until_exit(self, command: int, readers: Mapping[int, Callable[[], bool]]) -> None:
        """Each reader is called when its descriptor is readable, until it returns false."""
        joined, watchdog, poller = self._joined, self._watchdog, select.poll()
        for fd in (self._wake, self._channel.fileno(), joined.reports, *readers):
            poller.register(fd, select.POLLIN)
        next_watch = time.monotonic() + watchdog.pause
        # The supervisor enforces the deadline. This is the fallback for when the supervisor is suspended.
        seconds = min(timeout := self._launch.limits.timeout or math.inf, self._launch.expires)
        last_limit: Literal["timeout", "expiry"] = "timeout" if timeout < self._launch.expires else "expiry"
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        is_suspended = is_stop_known = False
        while True:
            for fd, _ in poller.poll(max(next_watch - time.monotonic(), 0) * 1000):
                if fd == self._wake:
                    os.read(fd, 4096)
                elif fd == joined.reports:
                    joined.take_reports()
                elif fd in readers:
                    if not readers[fd]():
                        poller.unregister(fd)
                elif (message := self._channel.receive()) is None:
                    return
                elif isinstance(message, StartCommand):
                    joined.start(message.number, message.fds)
                    next_watch = min(next_watch, time.monotonic() + watchdog.pause)
                elif not isinstance(message, Signal):
                    self._take(message)
                elif message.command is not None:
                    joined.send_signal(message.command, message.number)
                elif message.number in (signal.SIGSTOP, signal.SIGCONT):
                    is_suspended = is_stop_known = message.number == signal.SIGSTOP
                    self._signal_all(message.number)  # none may run on while unwatched
                elif command:
                    deliver(message.number, command)
                else:
                    self._channel.send(events.Exited(0))
                    return
            for pid, status in self._changes():
                if os.WIFSTOPPED(status):
                    if not is_suspended:
                        joined.note_stopped(pid)
                    if pid == command and os.WSTOPSIG(status) == signal.SIGTSTP and not is_stop_known:
                        is_stop_known = True  # a stopped supervisor reads nothing, so more reports would block us
                        self._channel.send(events.Stopped())
                elif pid == command:
                    watchdog.note_exit()
                    self._channel.send(events.Exited(os.waitstatus_to_exitcode(status)))
                    return
                else:
                    joined.note_reaped(pid, os.waitstatus_to_exitcode(status))
            joined.sweep()
            if time.monotonic() >= next_watch:
                if limit := (last_limit if time.monotonic() > deadline else watchdog.exceeded()):
                    self._channel.send(events.LimitExceeded(limit))
                    return
                next_watch = time.monotonic() + (
                    watchdog.pause if command or not joined.is_all_idle() else _IDLE_SECONDS
                )


def lower_limit(which: int, value: int) -> None:
    _, hard = resource.getrlimit(which)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(which, (value, value))


def _take_foreground(terminal: int) -> None:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.tcsetpgrp(terminal, os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
