"""One command of a session, shaped like those of `subprocess`."""

import io
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import IO, Any, Self, TypedDict

from chio_sandbox.admin.joining import Line
from chio_sandbox.api import pumping
from chio_sandbox.api.arguments import Duration, Path, duration
from chio_sandbox.api.receipts import Receipt
from chio_sandbox.api.typecheck import checked
from chio_sandbox.api.usd import USD
from chio_sandbox.config import units
from chio_sandbox.confine import jobs
from chio_sandbox.confine.streams import StreamKind, StreamPlan
from chio_sandbox.errors import ChioError, InputError, SessionEnded
from chio_sandbox.kernel import money

Stream = int | IO[Any] | None
_KINDS: dict[object, StreamKind] = {subprocess.DEVNULL: "null", subprocess.STDOUT: "stdout"}


class CommandArguments(TypedDict, total=False):
    stdin: Stream
    stdout: Stream
    stderr: Stream
    text: bool | None
    encoding: str | None
    errors: str | None
    shell: bool
    cwd: Path | None  # as commands see it, from the session's own
    env: Mapping[str, Path] | None
    timeout: Duration | None


class OutputLimitExceeded(ChioError):
    """A command printed more than `max_output`, or a file is longer than `limit`."""

    code = "output"
    limit: int
    stdout: Any
    stderr: Any


class Owner(TypedDict):
    """What a command needs of its session."""

    explaining: Callable[[], AbstractContextManager[None]]  # gives a SessionEnded its cause
    receipts: Callable[[int, int], Iterator[Receipt]]  # those between two offsets in the log


class _Result:
    _owner: Owner
    _ended: jobs.Ended | None

    @property
    def receipts(self) -> list[Receipt]:
        """Once it has ended: the session's from its start to its end, so also those of what ran beside it."""
        return (
            [each for each in self._owner["receipts"](*self._ended.log) if not each.is_routine] if self._ended else []
        )

    @property
    def denied(self) -> list[Receipt]:
        return [each for each in self.receipts if each.outcome == "deny"]

    @property
    def spent(self) -> USD:
        return USD(money.as_text(self._ended.spent if self._ended else 0))

    @property
    def timed_out(self) -> bool:
        return bool(self._ended and self._ended.timed_out)


@checked
class Command(_Result):
    """Like `subprocess.Popen`, for a command in a session."""

    def __init__(
        self, owner: Owner, line: Line, job: Callable[[StreamPlan], jobs.Job], options: CommandArguments
    ) -> None:
        self._owner, self._line, self._ended = owner, line, None
        stdin = options.get("stdin")
        given = subprocess.DEVNULL if stdin is None else stdin, options.get("stdout"), options.get("stderr")
        if subprocess.STDOUT in given[:2]:
            raise InputError("only stderr can be STDOUT", "give PIPE, DEVNULL or a file")
        targets = [
            number if each is None else each if isinstance(each, int) else each.fileno()
            for number, each in enumerate(given)
        ]
        statuses = [os.fstat(target) if target not in (*_KINDS, subprocess.PIPE) else None for target in targets]
        if statuses[1] and statuses[2] and os.path.samestat(statuses[1], statuses[2]):
            targets[2] = subprocess.STDOUT  # two pipes into one file would lose the order of the writes
        encoding, errors = options.get("encoding"), options.get("errors")
        self._text = None
        if options.get("text") or encoding or errors:
            codec = io.TextIOWrapper(io.BytesIO(), encoding, errors)
            self._text = codec.encoding, codec.errors or "strict"
        self.timeout = seconds(options.get("timeout"))
        made = job(StreamPlan(tuple(_KINDS.get(target, "pipe") for target in targets)))
        self.args = list(map(os.fsdecode, made.words))
        with owner["explaining"]():
            ends = line.begin(made, self.timeout)
        self._pump = pumping.Pump(line)  # for the caller's own files, and then for `communicate`
        self._copying: threading.Thread | None = None
        self._kept: dict[int, bytearray] = {}
        self._gathering: pumping.Pump | None = None
        self._is_cut = False
        self._pipes = {int(name): fd for name, fd in ends.items() if targets[int(name)] == subprocess.PIPE}
        self._files: dict[int, IO[Any]] = {}
        for number, pipe in ((int(name), fd) for name, fd in ends.items() if int(name) not in self._pipes):
            (self._pump.copy if number else self._pump.feed)(pipe, targets[number])

    stdin = property(lambda self: self._files.get(0))
    stdout = property(lambda self: self._files.get(1))
    stderr = property(lambda self: self._files.get(2))

    @property
    def returncode(self) -> int | None:
        """Negative for a signal."""
        return self._ended.code if self._ended else None

    @property
    def start_error(self) -> OSError | None:
        """Why the program could not be started. The status is then 126 or 127."""
        code = self._line.exec_errno
        return OSError(code, os.strerror(code), self.args[0]) if code else None

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: int | float | None = None) -> int:
        """As in `subprocess`, this `timeout` leaves the command running."""
        return self._wait(timeout)

    def _wait(self, timeout: float | None = None) -> int:
        with self._owner["explaining"]():
            ended = self._line.wait(timeout)
        if not ended:
            raise subprocess.TimeoutExpired(self.args, timeout or 0)
        if self._copying:
            self._copying.join()
        self._ended = ended
        if failure := self._pump.failure:
            raise failure
        return ended.code

    def communicate(self, input: str | bytes | None = None, timeout: int | float | None = None) -> tuple[Any, Any]:
        """Returns when the command itself has ended, even if something that it started still holds its output."""
        if not self._gathering:
            data, self._gathering = self._encoded(input), pumping.Pump(self._line)
            for number, file in self._files.items():
                if not file.closed:
                    self._pipes[number] = os.dup(file.fileno())
                    with suppress(BrokenPipeError):
                        file.close()
            self._gather(self._gathering, data, None, False)
        with self._owner["explaining"]():
            if not self._gathering.until_ended(None if timeout is None else time.monotonic() + timeout):
                raise subprocess.TimeoutExpired(self.args, timeout or 0)
        self._gathering.close()
        self.wait()
        return self._decoded(1), self._decoded(2)

    def send_signal(self, number: int) -> None:
        self._line.send_signal(number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """End it with all that it has started."""
        self._line.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self.kill()
        with suppress(SessionEnded):
            for number, file in self._files.items():
                if number and self._line.ended and not file.closed:
                    pumping.discard(os.dup(file.fileno()))
                with suppress(BrokenPipeError):
                    file.close()
            self.wait()

    def _detached(self) -> Self:
        """For `start`."""
        with suppress(SessionEnded):  # the next call says so
            self._line.wait(for_start=True)
        for number in list(self._pipes):
            file: IO[Any] = open(self._pipes.pop(number), "rb" if number else "wb")  # noqa: SIM115
            self._files[number] = io.TextIOWrapper(file, *self._text, line_buffering=not number) if self._text else file
        if self._pump.borrowed:
            self._copying = threading.Thread(target=_copy, args=[self._pump], daemon=True)
            self._copying.start()
        return self

    def _completed(self, input: str | bytes | None, limit: int | None, truncate: bool) -> "CompletedCommand":
        """For `run`, which needs no thread."""
        try:
            self._gather(self._pump, self._encoded(input), limit, truncate)
            with self._owner["explaining"]():
                self._pump.until_ended()
        except BaseException:
            self.kill()
            raise
        finally:
            self._pump.close()
        self._wait()
        result = CompletedCommand(self, self._decoded(1), self._decoded(2))
        if self._is_cut and not truncate:
            error = OutputLimitExceeded(f"{self.args[0]}: more than {limit} bytes", "raise the limit, or ask for less")
            error.limit, error.stdout, error.stderr = limit or 0, result.stdout, result.stderr
            raise error
        if self.timed_out:
            raise subprocess.TimeoutExpired(self.args, self.timeout or 0, result.stdout, result.stderr)
        return result

    def _gather(self, pump: pumping.Pump, data: bytes, limit: int | None, truncate: bool) -> None:
        def keep(kept: bytearray, chunk: bytes) -> None:
            kept += chunk
            if limit is not None and len(kept) > limit:
                if not (truncate or self._is_cut):
                    self.kill()
                self._is_cut = True
                del kept[slice(0, len(kept) - limit) if truncate else slice(limit, None)]

        for number in [each for each in self._pipes if each]:
            pump.outputs[self._pipes.pop(number)] = partial(keep, self._kept.setdefault(number, bytearray()))
        if 0 in self._pipes:
            pump.feed(self._pipes.pop(0), data)

    def _encoded(self, input: str | bytes | None) -> bytes:
        return input.encode(*self._text or ()) if isinstance(input, str) else input or b""

    def _decoded(self, number: int) -> str | bytes | None:
        if (kept := self._kept.get(number)) is None or not self._text:
            return kept if kept is None else bytes(kept)
        encoding, errors = self._text
        is_whole = not (self._is_cut or (self._ended and self._ended.timed_out))  # else a character may be cut in two
        return io.TextIOWrapper(io.BytesIO(kept), encoding, errors if is_whole else "replace").read()


class CompletedCommand(subprocess.CompletedProcess[Any], _Result):
    def __init__(self, command: Command, stdout: Any, stderr: Any) -> None:
        super().__init__(command.args, command.returncode or 0, stdout, stderr)
        self._owner, self._ended, self.start_error = command._owner, command._ended, command.start_error
        self.truncated = command._is_cut


def seconds(timeout: Duration | None) -> float | None:
    return None if timeout is None else units.duration(duration(timeout), True)


def _copy(pump: pumping.Pump) -> None:
    with suppress(SessionEnded):
        pump.until_ended()
    pump.close()
