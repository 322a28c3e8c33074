"""The public members of `subprocess.Popen`, for a process that is the fork server's child and not ours."""

import io
import os
import select
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, ClassVar

from chio_sandbox.api.forking import Supervisor
from chio_sandbox.api.typecheck import checked
from chio_sandbox.errors import InputError

_SECONDS_AFTER_CTRL_C = 0.25  # the run has had it too, and may seal its log before anyone kills it


@checked
class ForkedPopen(subprocess.Popen[Any]):
    """Popen's own constructor would start a child, so it is not called."""

    _supervisor: Supervisor | None = None  # until it has ended
    _dropped: ClassVar[set["ForkedPopen"]] = set()

    def __init__(self, args: list[str], start: Callable[[list[int]], Supervisor], asked: Mapping[str, Any]) -> None:
        for each in self._dropped.copy():
            each.poll()
        self.args, self.returncode = args, None
        self.encoding, self.errors = asked.get("encoding"), asked.get("errors")
        self.universal_newlines = bool(asked.get("text") or self.encoding or self.errors)
        self._unsent: memoryview | None = None
        self._received: dict[IO[Any], bytearray] = {}
        self._grace = _SECONDS_AFTER_CTRL_C
        with ExitStack() as theirs, ExitStack() as ours:
            fds: list[int] = []
            for number, name in enumerate(("stdin", "stdout", "stderr")):
                given, file = asked.get(name), None
                if given == subprocess.PIPE:
                    end, fd = os.pipe() if number else reversed(os.pipe())
                    theirs.callback(os.close, fd)
                    file = self._opened(end, "rb" if number else "wb", asked.get("bufsize", -1), ours)
                elif given == subprocess.STDOUT:
                    if name != "stderr":
                        raise InputError("only stderr can be STDOUT", "give PIPE, DEVNULL or a file")
                    fd = fds[1]
                elif given == subprocess.DEVNULL or (given is None and not _is_inherited(number)):
                    theirs.callback(os.close, fd := os.open(os.devnull, os.O_RDWR))
                else:
                    fd = number if given is None else given if isinstance(given, int) else given.fileno()
                fds.append(fd)
                setattr(self, name, file)
            self._supervisor = start(fds)
            ours.pop_all()
        self.pid = self._supervisor.pid

    def poll(self) -> int | None:
        return self._status(0)

    def wait(self, timeout: int | float | None = None) -> int:
        with self._interruptible():
            if (status := self._status(timeout)) is None:
                raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return status

    def send_signal(self, sig: int) -> None:
        if supervisor := self._supervisor:
            supervisor.send_signal(sig)

    def communicate(
        self, input: str | bytes | bytearray | memoryview | None = None, timeout: int | float | None = None
    ) -> tuple[Any, Any]:
        with self._interruptible():
            if self._unsent is None:
                if timeout is None and self._pipes() in ([self.stdout], [self.stderr]):
                    with self._pipes()[0] as only:
                        rest = only.read()  # with what an earlier `readline` left in the buffer
                    self.wait()
                    return (rest, None) if self.stdout else (None, rest)
                self._unsent = memoryview(self._encoded(input) if isinstance(input, str) else bytes(input or b""))
                self._received = {file: bytearray() for file in (self.stdout, self.stderr) if file}
            elif input:
                raise ValueError("the input can be given only to the first call of communicate")
            deadline = None if timeout is None else time.monotonic() + timeout
            if not self._exchange(deadline) or self._status(deadline and deadline - time.monotonic()) is None:
                so_far = (bytes(self._received[file]) or None if file else None for file in (self.stdout, self.stderr))
                raise subprocess.TimeoutExpired(self.args, timeout or 0, *so_far)
        return self._output(self.stdout), self._output(self.stderr)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            for file in reversed(self._pipes()):
                file.close()
        finally:
            if kind is KeyboardInterrupt:
                self._give_grace()
            else:
                self.wait()

    def __del__(self) -> None:
        if self._supervisor and self._pipes():  # closing them would end a command that merely has no name
            self._dropped.add(self)

    def _opened(self, fd: int, mode: str, size: int, stack: ExitStack) -> IO[Any]:
        by_line = self.universal_newlines and size == 1
        file = stack.enter_context(open(fd, mode, -1 if by_line else size))  # noqa: SIM115
        if not self.universal_newlines:
            return file
        return io.TextIOWrapper(file, self.encoding, self.errors, line_buffering=by_line, write_through=True)

    def _pipes(self) -> list[IO[Any]]:
        return [file for file in (self.stdin, self.stdout, self.stderr) if file]

    def _status(self, seconds: float | None) -> int | None:
        if (supervisor := self._supervisor) and (status := supervisor.status(seconds)) is not None:
            self.returncode, self._supervisor = status, None  # which frees its descriptors
            self._dropped.discard(self)
        return self.returncode

    def _exchange(self, deadline: float | None) -> bool:
        """Until every pipe is closed. False if the deadline came first."""
        while True:
            if self.stdin and not self.stdin.closed:
                with suppress(BrokenPipeError):
                    self.stdin.flush() if self._unsent else self.stdin.close()
            if not (files := {file.fileno(): file for file in self._pipes() if not file.closed}):
                return True
            if (left := deadline and deadline - time.monotonic()) and left < 0:
                return False
            poller = select.poll()
            for fd, file in files.items():
                poller.register(fd, select.POLLOUT if file is self.stdin else select.POLLIN)
            for fd, _ in poller.poll(left and min(left, 60) * 1000):
                if files[fd] is self.stdin and self._unsent:
                    try:
                        self._unsent = self._unsent[os.write(fd, self._unsent[: select.PIPE_BUF]) :]
                    except BrokenPipeError:
                        self._unsent = memoryview(b"")
                elif piece := os.read(fd, 1 << 16):
                    self._received[files[fd]] += piece
                else:
                    files[fd].close()

    def _encoded(self, text: str) -> bytes:
        if isinstance(self.stdin, io.TextIOWrapper):
            return text.encode(self.stdin.encoding, self.stdin.errors or "strict")
        if text and self.stdin:
            raise TypeError("the input must be bytes, unless you pass text=True")
        return b""

    def _output(self, file: IO[Any] | None) -> str | bytes | None:
        if isinstance(file, io.TextIOWrapper):
            return io.TextIOWrapper(io.BytesIO(self._received[file]), file.encoding, file.errors).read()
        return bytes(self._received[file]) if file else None

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._give_grace()
            raise

    def _give_grace(self) -> None:
        seconds, self._grace = self._grace, 0
        self._status(seconds)


def _is_inherited(number: int) -> bool:
    """Not if it was closed, even if its number has been used again."""
    with suppress(OSError):
        return os.get_inheritable(number)
    return False
