"""A command that outlasts the tool call which started it, for the SDK's exec_command and write_stdin."""

import asyncio
import codecs
import contextlib
import os
import time

from chio_sandbox import Command, SessionEnded
from chio_sandbox.adapters.lease import MAX_OUTPUT, shell_status

_POLL_SECONDS = 0.01
_READ_SIZE = 1 << 20  # a whole pipe


class BackgroundJob:
    """Its output is read all the time, so that it never waits for the model, and only the end of that is kept."""

    def __init__(self, command: Command) -> None:
        assert command.stdout
        self._command, self._pipe = command, command.stdout
        self._output, self._input = bytearray(), bytearray()
        self._is_over = False  # what it left running may still print, to no one
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._loop = asyncio.get_running_loop()
        for stream in filter(None, (command.stdin, command.stdout)):
            os.set_blocking(stream.fileno(), False)
        self._loop.add_reader(self._pipe, self._read)

    def send(self, data: bytes) -> None:
        if self._command.stdin is None:
            raise RuntimeError("stdin is not available for this process")  # the SDK goes by these very words
        self._input += data

    async def collect(self, seconds: float) -> tuple[str, int | None]:
        """The new output once it exits or the time is up, and its status if it has one."""
        deadline = time.monotonic() + seconds
        while (returncode := self._command.poll()) is None and time.monotonic() < deadline:
            self._write()
            await asyncio.sleep(_POLL_SECONDS)
        self._read()
        output = self._decoder.decode(self._output, final=returncode is not None)
        self._output.clear()
        self._is_over = returncode is not None
        return output, None if returncode is None else shell_status(returncode)

    def close(self) -> None:
        with contextlib.suppress(SessionEnded):
            if self._command.poll() is None:
                self._command.kill()
        self._stop_reading()
        if self._command.stdin:
            self._command.stdin.close()

    def _write(self) -> None:
        if self._input and self._command.stdin and not self._command.stdin.closed:
            with contextlib.suppress(BlockingIOError, BrokenPipeError):
                del self._input[: os.write(self._command.stdin.fileno(), self._input)]

    def _read(self) -> None:
        if not self._pipe.closed:
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(self._pipe.fileno(), _READ_SIZE)):
                    self._stop_reading()
                self._output += b"" if self._is_over else data
                del self._output[:-MAX_OUTPUT]

    def _stop_reading(self) -> None:
        if not self._pipe.closed:
            self._loop.remove_reader(self._pipe)
            self._pipe.close()
