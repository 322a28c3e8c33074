"""A sandbox that lives across commands."""

import os
import shlex
import subprocess
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Self, Unpack

from chio_sandbox.admin.joining import Line
from chio_sandbox.api.arguments import Path
from chio_sandbox.api.command import Command, CommandArguments, CompletedCommand, Owner
from chio_sandbox.api.process import Process
from chio_sandbox.api.receipts import History, Receipt
from chio_sandbox.api.typecheck import checked
from chio_sandbox.api.usd import USD
from chio_sandbox.confine import jobs
from chio_sandbox.errors import InputError, SandboxError, SessionEnded
from chio_sandbox.records import log_reader
from chio_sandbox.store.commands import Commands
from chio_sandbox.store.store import Store

Words = str | Sequence[Path | bytes]
_SECONDS_TO_SEAL = 30


class CompletionArguments(CommandArguments, total=False):
    input: str | bytes | None
    capture_output: bool
    check: bool
    max_output: int | None  # in bytes, for each captured stream
    truncate: bool  # past it, keep the end and let the command go on


@checked
class Session:
    """One sandbox, grant and log. Get one with `session()`. Any thread may use it."""

    def __init__(self, supervisor: Process) -> None:
        self._supervisor, self._state = supervisor, supervisor._state
        self.run_id, self.grant_id, self.allow = supervisor.run, supervisor.grant_id, supervisor.allow
        self._lock = threading.Lock()
        self._started: list[Line] = []
        self._end = weakref.finalize(self, _end, supervisor, os.getpid())
        try:
            line = self._line()
            entered = self._command(line, "enter", ["."], {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL})
            if entered._completed(None, None, False).returncode:
                raise SandboxError("the session's HOME can't be set up", "if it is a kept one, remove it")
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and error.filename == ".":
                raise InputError(f"cwd: {error.strerror}", "give a directory that the grant can read") from None
            raise
        self.cwd = line.cwd

    def start(self, command: Words, **options: Unpack[CommandArguments]) -> Command:
        """Like `subprocess.Popen`."""
        line = self._line()
        begun = self._command(line, "run", words_of(command, options.get("shell")), options, True)._detached()
        with self._lock:  # to hang up would end a command that the caller merely keeps no name for
            self._started = [line, *filter(_is_running, self._started)]
        return begun

    def run(self, command: Words, **options: Unpack[CompletionArguments]) -> CompletedCommand:
        """Like `subprocess.run`. A time-out ends all that the command has started, and nothing else."""
        return self._run(self._line(), command, options)

    def read_file(self, path: Path, *, limit: int | None = None) -> bytes:
        """As a command would read it. Raises OutputLimitExceeded if it has more than `limit` bytes."""
        return self._transfer(self._line(), path, None, limit)

    def write_file(self, path: Path, data: bytes | str) -> None:
        """As a command would write it, making the directories that it lacks."""
        self._transfer(self._line(), path, data, None)

    def close(self) -> None:
        """Ends every process in it, and returns once its log is sealed."""
        self._end()
        self._supervisor.wait()

    @property
    def history(self) -> History:
        return self._supervisor.history

    @property
    def receipts(self) -> list[Receipt]:
        return self._supervisor.receipts

    @property
    def denied(self) -> list[Receipt]:
        return self._supervisor.denied

    @property
    def messages(self) -> list[str]:
        return self._supervisor.messages

    @property
    def ended_by(self) -> str | None:
        """None while it lives, and "exit" once it was closed."""
        return self._supervisor.ended_by

    @property
    def spent(self) -> USD:
        """Once it has ended."""
        return self._supervisor.spent

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Session {self.run_id}>"

    def _line(self) -> Line:
        return Line(self._state, self.run_id)

    def _run(self, line: Line, command: Words, options: CompletionArguments) -> CompletedCommand:
        if options.get("input") is not None:
            options["stdin"] = subprocess.PIPE
        if options.get("capture_output"):
            options["stdout"], options["stderr"] = subprocess.PIPE, options.get("stderr") or subprocess.PIPE
        limit = _checked_limit(options.get("max_output"))
        begun = self._command(line, "run", words_of(command, options.get("shell")), options)
        result = begun._completed(options.get("input"), limit, options.get("truncate", False))
        if options.get("check"):
            result.check_returncode()
        return result

    def _transfer(self, line: Line, path: Path, data: bytes | str | None, limit: int | None) -> bytes:
        pipe, null, limit = subprocess.PIPE, subprocess.DEVNULL, _checked_limit(limit)
        streams: CommandArguments = {"stdin": null if data is None else pipe, "stdout": pipe, "stderr": null}
        begun = self._command(line, "read" if data is None else "write", [path], streams)
        result = begun._completed(data, limit, False)
        if (code := result.returncode) < 0:
            raise InterruptedError(f"{os.fspath(path)}: signal {-code} ended the transfer")
        if code:
            raise OSError(code, os.strerror(code), os.fspath(path))
        return bytes(result.stdout)

    def _command(
        self,
        line: Line,
        action: jobs.Action,
        words: Sequence[Path | bytes],
        options: CommandArguments,
        waits: bool = False,
    ) -> Command:
        variables = {os.fsencode(name): os.fsencode(value) for name, value in (options.get("env") or {}).items()}
        if any(not name or b"=" in name for name in variables):
            raise InputError("env: a name is empty, or holds '='", "give the value apart")
        if not words or (action == "run" and not words[0]):
            raise InputError("no command given", 'give one, as in ["pytest", "-x"]')
        encoded, cwd = list(map(os.fsencode, words)), os.fsencode(options.get("cwd") or "")
        owner = Owner(explaining=self._explaining, receipts=self._receipts_between)
        return Command(owner, line, lambda streams: jobs.Job(action, encoded, streams, cwd, variables, waits), options)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except SessionEnded:
            with suppress(subprocess.TimeoutExpired):
                self._supervisor.wait(_SECONDS_TO_SEAL)
                why = self._supervisor._explanation or ("it was closed" if self.ended_by else "its supervisor died")
                raise SessionEnded(f"the session {self.run_id} has ended: {why}", "open a new one") from None
            raise

    @cached_property
    def _log_facts(self) -> tuple[str, Commands]:
        with Store(self._state) as store:
            return store.kernel_signer().public_key, Commands(self._state, self.run_id)

    def _receipts_between(self, start: int, end: int) -> Iterator[Receipt]:
        log = self._state.log(self.run_id)
        if start < end and (first := log_reader.first_receipt(log)):
            for line, listed in log_reader.lines(log, start=start):
                if listed:
                    with self._lock:
                        receipt = Receipt(line, listed, first.run_facts, *self._log_facts)
                    yield receipt
                if (start := start + len(line)) >= end:
                    return


def words_of(command: Words, shell: bool | None) -> Sequence[Path | bytes]:
    if shell:
        return ["/bin/sh", "-c", *([command] if isinstance(command, str) else command)]
    return shlex.split(command) if isinstance(command, str) else command


def _is_running(line: Line) -> bool:
    with suppress(SessionEnded):
        return not line.wait(0)
    return False


def _checked_limit(limit: int | None) -> int | None:
    if limit is not None and limit < 0:
        raise InputError(f"a limit of {limit} bytes is negative", "give 0 or more, or None")
    return limit


def _end(supervisor: Process, owner: int) -> None:
    if os.getpid() == owner:  # and not in a forked child, as it exits
        supervisor.terminate()
        supervisor.wait()
