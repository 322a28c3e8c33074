"""The supervisor's part in the commands that join its run: starting and ending them, and telling how they ended."""

import itertools
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec import Struct

from chio_sandbox.confine import events, jobs
from chio_sandbox.confine.backend import Confinement
from chio_sandbox.errors import SandboxError
from chio_sandbox.supervisor.session import Authority

_TICKS_TO_DIE = 600  # half a minute, not counting any time for which we are suspended


class Loop(Protocol):
    def also_read(self, fd: int, read: Callable[[], None]) -> None: ...

    def stop_reading(self, fd: int) -> None: ...


class _Joined(Struct):
    connection: socket.socket
    deadline: float
    log_size: int
    spent: int
    timed_out: bool = False
    ticks_since_kill: int | None = None


class Joining:
    def __init__(self, sandbox: Confinement, authority: Authority, watch: Loop) -> None:
        self._sandbox, self._authority, self._watch = sandbox, authority, watch
        self._numbers = itertools.count()
        self.live: dict[int, _Joined] = {}

    def take(self, connection: socket.socket) -> None:
        """The connection's first message has arrived. Each program is admitted as it starts, as a worker's is."""
        asked, fds = jobs.receive(connection)
        if isinstance(asked, jobs.Join):
            number, deadline = next(self._numbers), math.inf if asked.timeout is None else asked.timeout
            self.live[number] = _Joined(connection, time.monotonic() + deadline, *self._progress())
            self._watch.also_read(connection.fileno(), partial(self._hear, number))
            self._sandbox.start_command(number, fds[0], connection.fileno())
        for fd in fds:
            os.close(fd)

    def tick(self) -> None:
        """Raises if a tree outruns its kill or can't die, since only the run's end then frees its caller."""
        for number, joined in self.live.items():
            if joined.ticks_since_kill is not None:
                joined.ticks_since_kill += 1
                if joined.ticks_since_kill > _TICKS_TO_DIE:
                    raise SandboxError("a command outlived its kill", "see what it started with 'chioctl receipts'")
            elif time.monotonic() >= joined.deadline:
                joined.timed_out = True
                self._signal(number, signal.SIGKILL)

    def note_ended(self, ended: events.CommandEnded) -> None:
        joined, (log_size, spent) = self.live.pop(ended.number), self._progress()
        timed_out = joined.timed_out and ended.code == -signal.SIGKILL
        result = jobs.Ended(ended.code, timed_out, (joined.log_size, log_size), spent - joined.spent)
        self._watch.stop_reading(joined.connection.fileno())
        with joined.connection, suppress(OSError):  # the caller has gone
            jobs.send(joined.connection, jobs.NotBegun(ended.errno) if ended.errno else result)

    def _hear(self, number: int) -> None:
        connection = self.live[number].connection
        said, _ = jobs.receive(connection)
        if not isinstance(said, jobs.SendSignal):
            self._watch.stop_reading(connection.fileno())
        self._signal(number, said.number if isinstance(said, jobs.SendSignal) else signal.SIGKILL)

    def _signal(self, number: int, which: int) -> None:
        if which == signal.SIGKILL:
            self.live[number].ticks_since_kill = self.live[number].ticks_since_kill or 0
        self._sandbox.signal_command(number, which)

    def _progress(self) -> tuple[int, int]:
        self._authority.recorder.sign_all()
        return self._authority.log.size, self._authority.kernel.spent
