"""Moving bytes to and from a session's command until it ends. It never gets a descriptor of the caller's."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.admin.joining import Line
from chio_sandbox.linux import pipes
from chio_sandbox.supervisor.stdio.escapes import EscapeFilter

_CHUNK = 1 << 16

Sink = Callable[[bytes], object]


class Pump:
    """It owns the descriptors that it is given."""

    def __init__(self, line: Line) -> None:
        self.outputs: dict[int, Sink] = {}
        self.borrowed: list[int] = []  # to close at the end
        self.failure: OSError | None = None  # a file of the caller's would not take the output
        self._line = line
        self._input: int | None = None
        self._source: int | None = None
        self._unsent = memoryview(b"")

    def feed(self, pipe: int, source: int | bytes) -> None:
        os.set_blocking(pipe, False)
        self._input = pipe
        if isinstance(source, int):
            self.borrowed.append(source := os.dup(source))
            self._source = source
        else:
            self._unsent = memoryview(source)

    def copy(self, pipe: int, target: int) -> None:
        self.borrowed.append(target := os.dup(target))
        passed = EscapeFilter(sys.getfilesystemencoding()).passed if os.isatty(target) else bytes

        def write(data: bytes) -> None:
            left = memoryview(passed(data))
            while left:
                try:
                    left = left[os.write(target, left) :]
                except BlockingIOError:
                    _ready({target: select.POLLOUT}, None)

        self.outputs[pipe] = write

    def until_ended(self, deadline: float | None = None) -> bool:
        """False if the deadline came first. Then it may be called again."""
        while not self._line.ended:
            if self._input is not None and self._source is None and not self._unsent:
                os.close(self._input)
                self._input = None
            wanted = dict.fromkeys((*self.outputs, self._line.fileno()), select.POLLIN)
            if self._input is not None:
                wanted |= {self._input: select.POLLOUT} if self._unsent else {self._source or 0: select.POLLIN}
            for fd in _ready(wanted, deadline):
                if fd in self.outputs:
                    self._take(fd, _CHUNK)
                elif fd == self._line.fileno():
                    self._line.wait(0)
                else:
                    self._advance_input()
            if deadline is not None and time.monotonic() >= deadline and not self._line.ended:
                return False
        return True

    def close(self) -> None:
        """Deliver what has been written so far. What the command left running may write on, to no one."""
        for pipe in list(self.outputs):
            if waiting := pipes.unread_bytes(pipe):
                self._take(pipe, waiting)
        for pipe in self.outputs:
            discard(pipe)
        for fd in self.borrowed + ([] if self._input is None else [self._input]):
            os.close(fd)
        self.outputs, self.borrowed, self._input = {}, [], None

    def _take(self, pipe: int, most: int) -> None:
        try:
            os.set_blocking(pipe, False)  # the command can open its own pipe, and take what we have just seen there
            if data := os.read(pipe, most):
                self.outputs[pipe](data)
                return
        except BlockingIOError:
            return
        except BrokenPipeError:  # closing the pipe passes that on
            pass
        except OSError as error:
            self.failure = error
        del self.outputs[pipe]
        os.close(pipe)

    def _advance_input(self) -> None:
        assert self._input is not None
        try:
            if self._unsent:
                self._unsent = self._unsent[os.write(self._input, self._unsent[:_CHUNK]) :]
            elif self._source is not None:
                self._unsent = memoryview(os.read(self._source, _CHUNK))
                self._source = self._source if self._unsent else None
        except BlockingIOError:
            pass
        except OSError:
            self._source, self._unsent = None, memoryview(b"")


def discard(pipe: int) -> None:
    """Close it once no writer is left, so that a server in the background doesn't die of SIGPIPE."""

    def drain() -> None:
        with suppress(OSError):
            os.set_blocking(pipe, True)
            while os.read(pipe, _CHUNK):
                pass
        os.close(pipe)

    if _ready({pipe: select.POLLHUP}, 0):
        os.close(pipe)
    else:
        threading.Thread(target=drain, daemon=True).start()


def _ready(wanted: dict[int, int], deadline: float | None) -> list[int]:
    poller = select.poll()
    for fd, event in wanted.items():
        poller.register(fd, event)
    return [fd for fd, _ in poller.poll(None if deadline is None else 1000 * max(deadline - time.monotonic(), 0))]
