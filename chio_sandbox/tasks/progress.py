"""Telling of a batch on standard error: a line for each task as it ends."""

import sys
from contextlib import suppress

from chio_sandbox.api.usd import USD
from chio_sandbox.tasks.result import TaskResult, counted
from chio_sandbox.text import plural, shown


class TaskProgress:
    def __init__(self, total: int, is_wanted: bool) -> None:
        self._total, self._is_wanted = total, is_wanted
        self._results: list[TaskResult] = []
        self._spent = USD(0)

    def say(self, line: str) -> None:
        if self._is_wanted:
            with suppress(OSError, ValueError):  # the tasks go on if the terminal has gone
                print(shown(line), file=sys.stderr, flush=True)

    def note(self, result: TaskResult) -> None:
        self._results.append(result)
        self._spent += result.spent_in_all
        if result.run or result.lost or result.status not in ("cancelled", "revoked", "expired"):
            labels = "".join(f" {key}={value}" for key, value in result.task.labels.items())
            where = f" on {result.machine}" if result.machine else ""
            again = f", after {plural(len(result.lost), 'lost attempt')}" if result.lost else ""
            why = f": {result.reason}" if result.reason else ""
            so_far = f"[{len(self._results)}/{self._total}, {self._spent}]"
            self.say(f"{so_far} task {result.number}{labels}: {result.status}{where}{again}{why}")

    def finish(self, directory: str) -> None:
        counts = ", ".join(f"{count:,} {status}" for status, count in counted(self._results).items())
        self.say(f"{plural(self._total, 'task')}: {counts}; {self._spent} spent; see {directory}/summary.html")
