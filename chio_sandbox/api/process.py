"""Confined commands, shaped like those of `subprocess`."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from chio_sandbox import errors
from chio_sandbox.admin import allowing
from chio_sandbox.api import forking
from chio_sandbox.api.arguments import Amount, Paths, absolute, names
from chio_sandbox.api.grant import Grant
from chio_sandbox.api.people import Agent, name_of
from chio_sandbox.api.popen import ForkedPopen
from chio_sandbox.api.receipts import History, Receipt
from chio_sandbox.api.typecheck import checking
from chio_sandbox.api.usd import USD
from chio_sandbox.config.options import RunOptions
from chio_sandbox.confine.launch import SESSION
from chio_sandbox.kernel import money
from chio_sandbox.policy.workspace import supervisor_variables
from chio_sandbox.runs.spawning import (
    QUICK,
    SMALL,
    RunEnded,
    RunFailed,
    RunJob,
    RunLaunched,
    RunNotice,
    SupervisorChannel,
)
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED


class _Record:
    """What a run left."""

    _state: StateDir
    run: str
    grant_id: str

    @property
    def history(self) -> History:
        return History(
            self._state, lambda store: [self.run, *(each.id for each in store.runs.descendants_of(self.run))]
        )

    @property
    def receipts(self) -> list[Receipt]:
        """With those of its sub-workers."""
        return self.history.receipts()

    @property
    def denied(self) -> list[Receipt]:
        return self.history.receipts(outcome="deny")


class Process(ForkedPopen, _Record):
    """A confined command. The pid is its supervisor's: signals pass on, and SIGKILL ends the whole sandbox."""

    def __init__(
        self,
        state: StateDir,
        options: RunOptions,
        streams: Mapping[str, Any],
        is_owned: bool,
        environ: Mapping[str, str] | None,
    ) -> None:
        self._state = state
        self._channel = channel = SupervisorChannel()
        variables = dict(filter(_is_variable, supervisor_variables(state, environ).items()))
        super().__init__(list(options.command), partial(_start, RunJob(options, variables, is_owned), channel), streams)
        with channel.wakeups:
            while channel.wakeups.read(1) and all(isinstance(report, RunNotice) for report in channel.read()[0]):
                pass
        begun = channel.first(RunLaunched) or self._ended_at_once()
        self.run, self.grant_id = begun.run, begun.grant_id

    @property
    def messages(self) -> list[str]:
        """What chio-run would have printed so far."""
        return [report.text for report in self._channel.read()[0] if isinstance(report, RunNotice)]

    @property
    def ended_by(self) -> str | None:
        """Such as "exit", "signal", "budget", "timeout", "expiry" or "revocation". None while it runs."""
        ended = self._channel.first(RunEnded)
        return ended.ended_by if ended else None

    @property
    def _explanation(self) -> str | None:
        ended = self._channel.first(RunEnded)
        return ended.explanation if ended else None

    @property
    def spent(self) -> USD:
        """By it and its sub-workers, once it has ended."""
        ended = self._channel.first(RunEnded)
        return USD(money.as_text(ended.spent if ended else 0))

    @checking
    def allow(
        self,
        *,
        read: Paths = (),
        write: Paths = (),
        net: str | Iterable[str] = (),
        credential: str | Iterable[str] = (),
        budget: Amount | None = None,
        by: Agent | str | None = None,
    ) -> Grant:
        """Add to the live run. Returns once the command has it. Revoking the result takes back only that."""
        options = RunOptions(
            from_api=True,
            read=absolute(read),
            write=absolute(write),
            net=names(net),
            credential=names(credential),
            budget=None if budget is None else str(USD(budget).amount),
        )
        return Grant(self._state, allowing.allow(self._state, self.run, options, name_of(by)))

    def _ended_at_once(self) -> RunEnded:
        """Under a grant that has expired or was revoked, a command gets the status 124, however soon that was."""
        status, ended = self.wait(), self._channel.first(RunEnded)
        if status != SANDBOX_FAILED and ended:
            return ended
        complaint = self.communicate()[1] or b""
        if failed := self._channel.first(RunFailed):
            raise getattr(errors, failed.kind, errors.ChioError)(failed.cause, failed.remedy)
        if not (ended and ended.explanation):
            said = "; ".join(self.messages) or repr(complaint[-2000:])
            raise errors.SandboxError(f"the supervisor died ({said}); run 'chioctl doctor'")
        raise (errors.AuthorityError if ended.ended_by == "refused" else errors.SandboxError)(ended.explanation)


def _start(job: RunJob, channel: SupervisorChannel, streams: list[int]) -> forking.Supervisor:
    with ExitStack() as stack:
        stack.callback(os.close, directory := os.open(job.options.workspace or ".", os.O_PATH | os.O_DIRECTORY))
        fds = [*streams, directory, *stack.enter_context(channel.passing(job))]
        next_kind = SMALL if job.options.command == SESSION else QUICK  # sessions come by the hundred
        return forking.start(job.variables, fds, next_kind)


def _is_variable(item: tuple[str, str]) -> bool:
    if "=" in item[0] or "\0" in "".join(item):
        raise errors.InputError(f"environ: {item[0]!r} has '=' in its name, or a null byte", "remove it")
    return bool(item[0])


class CompletedRun(subprocess.CompletedProcess[Any], _Record):
    def __init__(self, process: Process, stdout: Any, stderr: Any) -> None:
        super().__init__(process.args, process.returncode, stdout, stderr)
        self._state, self.run, self.grant_id = process._state, process.run, process.grant_id
        self.messages, self.ended_by, self.spent = process.messages, process.ended_by, process.spent
