"""Turning a task's attempts into its result, and keeping that in the batch's directory as it arrives."""

import json
import os
import pathlib
from contextlib import suppress

from msgspec.structs import replace

from chio_sandbox.api.arguments import Path
from chio_sandbox.api.grant import Grant
from chio_sandbox.api.usd import USD
from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.kernel import money, paths
from chio_sandbox.records import output_file
from chio_sandbox.tasks import summary
from chio_sandbox.tasks.checking import Checker
from chio_sandbox.tasks.messages import FILES, LOG, Attempt, Batch, Finished
from chio_sandbox.tasks.result import LostAttempt, Status, TaskResult
from chio_sandbox.tasks.task import Task
from chio_sandbox.text import some_of

_STATUS_OF: dict[str, Status] = {"timeout": "timeout", "budget": "budget", "revocation": "revoked", "expiry": "expired"}
_STATUS_OF |= dict.fromkeys(("refused", "no_start", "failure"), "error")


class ResultsDir:
    def __init__(self, out: Path | None, batch: Batch, grant: Grant, tasks: list[Task]) -> None:
        self._batch, self._grant, self._tasks = batch, grant, tasks
        self._checker = Checker(grant)
        self.path = grant._state.export(f"tasks-{batch.id}") if out is None else self._chosen(os.fspath(out))
        os.makedirs(self.path, mode=0o700, exist_ok=True)

    def keep(self, finished: Finished, stopped_as: Status | None, failure: ChioError | None) -> TaskResult:
        number = finished.number + 1
        directory = pathlib.Path(self.path, f"{number:0{len(str(len(self._tasks)))}}")
        lost = tuple(self._lost(each) for each in finished.attempts if each.outcome == "lost" and each.fork)
        result = TaskResult(
            number=number, task=self._tasks[finished.number], directory=directory, status="lost", lost=lost
        )
        last = finished.attempts[-1] if finished.attempts else None
        if last and last.files:
            directory.mkdir()
            for name in filter(last.files.__contains__, FILES):
                (directory / name).write_bytes(last.files[name])
        if last and last.outcome == "ran":
            result = self._checked(replace(result, commit=last.commit, messages=tuple(last.messages)), last, stopped_as)
        elif stopped_as:
            result = replace(result, status=stopped_as, reason=lost[-1].reason if lost else "it never began")
        elif last and last.outcome != "lost":
            refusals = [each for each in finished.attempts if each.outcome != "lost"]
            reason = next((each for each in refusals if each.outcome == "refused"), last).reason
            machines = some_of([each.machine for each in refusals if each.reason == reason])
            result = replace(result, status="error", reason=f"no node could run it; on {machines}: {reason}")
        else:
            result = replace(result, reason=last.reason if last else str(failure))
        with open(f"{self.path}/results.jsonl", "a") as file:
            file.write(json.dumps(result.record()) + "\n")
        return result

    def summarise(self, results: list[TaskResult]) -> None:
        budget = None
        with suppress(ChioError):  # the ledger may be away
            budget = self._grant.budget
        pathlib.Path(self.path, "summary.html").write_bytes(summary.render(self._batch, budget, results).encode())

    def _checked(self, result: TaskResult, attempt: Attempt, stopped_as: Status | None) -> TaskResult:
        try:
            signed = self._checker.signed(str(result.directory / LOG), attempt.key)
        except ChioError as error:
            why = f"its log does not verify: {error}" if result.log else "its log did not come back"
            spent = _usd(self._checker.spent_in(attempt.fork) or 0)
            return replace(
                result, status="unverified", reason=why, machine=attempt.machine, run=attempt.run, spent=spent
            )
        status = _STATUS_OF.get(signed.ended_by, "failed" if signed.returncode else "ok")
        reason = attempt.reason or (f"exit {signed.returncode}" if signed.returncode else "")
        if attempt.was_stopped and signed.ended_by in ("exit", "signal"):  # a command may exit 0 when told to stop
            status, reason = stopped_as or "cancelled", "it was stopped while it ran"
        nanos = max(signed.spent, self._checker.spent_in(attempt.fork) or 0) if signed.cut_short else signed.spent
        notes = (f"the log of sub-worker {run} has no end, and may lack its last calls" for run in signed.cut_short)
        result = replace(result, status=status, reason=reason, returncode=signed.returncode, spent=_usd(nanos))
        result = replace(result, messages=(*notes, *result.messages))
        return replace(result, is_verified=True, machine=signed.machine, run=signed.run)

    def _lost(self, attempt: Attempt) -> LostAttempt:
        spent = self._checker.spent_in(attempt.fork)
        return LostAttempt(attempt.machine, attempt.run, attempt.reason, None if spent is None else _usd(spent))

    def _chosen(self, out: str) -> str:
        """Its parent is judged as a file's would be, since a worker may have left a symlink on the way."""
        state, top = self._grant._state, os.path.abspath(os.path.expanduser(out))
        if os.path.lexists(top):
            if os.path.islink(top) or not os.path.isdir(top) or os.listdir(top):
                raise InputError(f"{out} exists already", "name a new or empty directory for the results")
            path = os.path.dirname(output_file.named(f"{top}/results.jsonl", state).path)
        else:
            path = output_file.named(top, state).path
        for project in {task.project for task in self._tasks if os.path.isabs(task.project)}:
            if paths.is_under(path, os.path.realpath(project)):
                raise InputError(f"{out} is in {project}, where tasks could read the results", "name one outside it")
        return path


def _usd(nanos: int) -> USD:
    return USD(money.as_text(nanos))
