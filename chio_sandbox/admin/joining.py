"""Starting a command in a live run, from outside: for a session, and for `chioctl exec`."""

import os
import select
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress

from msgspec import msgpack

from chio_sandbox.admin import allowing
from chio_sandbox.confine import jobs
from chio_sandbox.confine.streams import plan_streams
from chio_sandbox.errors import InputError, SandboxError, SessionEnded
from chio_sandbox.linux import descriptors
from chio_sandbox.policy import workspace
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import live_socket
from chio_sandbox.supervisor.loop import PASSED_ON, signals_as_bytes
from chio_sandbox.supervisor.stdio.relay import Relay


class Line:
    """One command's connection. It is readable once the command has ended. Any thread may use it."""

    def __init__(self, state: StateDir, run: str) -> None:
        self.ended: jobs.Ended | None = None
        self.exec_errno: int | None = None
        self.cwd = ""  # the run's own
        self._state, self._run = state, run
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._receiving = threading.Lock()
        self._is_killed = False

    def __del__(self) -> None:
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def begin(self, job: jobs.Job, timeout: float | None = None) -> dict[str, int]:
        """Returns our ends of the command's streams."""
        if b"\0" in b"".join((*job.words, job.cwd, *job.variables, *job.variables.values())):
            raise InputError("the command, a path or a variable holds a null byte", "remove it")
        try:
            with live_socket.address(self._state, self._run) as address:
                self._socket.connect(address)
            with descriptors.holding("job", msgpack.encode(job)) as given:
                jobs.send(self._socket, jobs.Join(timeout), given)
            if self._is_killed:
                self.kill()
            said, fds = jobs.receive(self._socket)
        except (FileNotFoundError, ConnectionError):
            raise self._gone() from None
        except BaseException:
            self.kill()
            raise
        if isinstance(said, jobs.NotBegun):
            raise OSError(said.errno, os.strerror(said.errno), *[os.fsdecode(job.cwd or b".")][: said.is_about_cwd])
        if isinstance(said, jobs.Begun):
            self.cwd = os.fsdecode(said.cwd)
            if len(fds) == len(said.names):
                return dict(zip(said.names, fds, strict=True))
            self.kill()
            for fd in fds:
                os.close(fd)
            raise SandboxError("this process has too many open files", "run fewer commands at once, or raise ulimit -n")
        self._take(said)  # it was killed before it had streams, so it gets some that are at their end
        piped = [str(number) for number, kind in enumerate(job.streams.kinds) if kind == "pipe"]
        return {name: _spent_pipe(name == "0") for name in piped}

    def wait(self, seconds: float | None = None, for_start: bool = False) -> jobs.Ended | None:
        """None if the command is still running after that long. Raises SessionEnded if the run has ended first."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        milliseconds = None if seconds is None else 1000 * max(seconds, 0)
        while not (self.ended or (for_start and self.exec_errno is not None)) and poller.poll(milliseconds):
            with self._receiving:
                if not self.ended and poller.poll(0):
                    self._take(jobs.receive(self._socket)[0])
        return self.ended

    def send_signal(self, number: int) -> None:
        with suppress(ConnectionError):
            jobs.send(self._socket, jobs.SendSignal(signal.Signals(number).value))

    def kill(self) -> None:
        """End the command's whole tree, even if it is yet to begin."""
        self._is_killed = True
        with suppress(OSError):
            self.send_signal(signal.SIGKILL)

    def _take(self, said: jobs.Said | None) -> None:
        if isinstance(said, jobs.Executed):
            self.exec_errno = said.errno
        elif isinstance(said, jobs.Ended):
            self.ended = said
            self._socket.shutdown(socket.SHUT_RD)
        else:
            raise self._gone()

    def _gone(self) -> SessionEnded:
        return SessionEnded(
            f"run {self._run} has ended, or can't be reached",
            f"see with 'chioctl ps' that it is live, and that {self._state.live} can hold a socket",
        )


def execute(state: StateDir, asked: str, command: Sequence[str]) -> int:
    """Run the command on our own standard streams, as chio-run does. Returns its status."""
    streams = plan_streams()
    with Store(state) as store:
        run = allowing.live_run(store, asked, workspace.current_dir(), "start one with chio-run")
    allowing.require_awake(run)
    term = {b"TERM": os.environb[b"TERM"]} if streams.modes and b"TERM" in os.environb else {}
    line = Line(state, run.id)
    ends = line.begin(jobs.Job("run", list(map(os.fsencode, command)), streams, variables=term, tells_of_start=True))
    line.wait(for_start=True)
    with signals_as_bytes() as signals:
        relay = Relay(streams, ends, lambda: None)
        try:
            while not (ended := line.wait(0)):
                if signals in select.select([line.fileno(), signals], [], [])[0]:
                    for number in os.read(signals, 64):
                        if number in PASSED_ON:
                            line.send_signal(number)
                        relay.claim_terminal()
                        relay.copy_size()
        finally:
            relay.finish(keep_waiting=lambda: not _has_any(signals, PASSED_ON))
    if relay.failure:
        raise SandboxError(f"some of the command's output was lost ({relay.failure.strerror})", "check where it goes")
    return ended.code if ended.code >= 0 else 128 - ended.code


def _has_any(signals: int, numbers: Sequence[int]) -> bool:
    with suppress(BlockingIOError):
        return any(number in numbers for number in os.read(signals, 64))
    return False


def _spent_pipe(is_writer: bool) -> int:
    ends = os.pipe()
    os.close(ends[not is_writer])
    return ends[is_writer]
