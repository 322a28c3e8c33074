"""How a task ended."""

import pathlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, get_args

from msgspec import Struct

from chio_sandbox.api.usd import USD
from chio_sandbox.tasks.messages import DIFF, LOG, STDERR, STDOUT
from chio_sandbox.tasks.task import Task

Status = Literal["ok", "failed", "timeout", "budget", "revoked", "expired", "cancelled", "lost", "error", "unverified"]


class LostAttempt(Struct, frozen=True):
    """An attempt that began, and whose work did not come back."""

    machine: str
    run: str | None
    reason: str
    spent: USD | None  # with what it still holds; None if that can't be told


class TaskResult(Struct, frozen=True, kw_only=True):
    """If `is_verified`, then `status`, `returncode`, `machine` and `spent` come from the signed log."""

    number: int  # from 1
    task: Task
    directory: pathlib.Path
    status: Status
    reason: str = ""  # empty for "ok"
    returncode: int | None = None
    spent: USD = USD(0)  # with its sub-workers, and without its lost attempts
    is_verified: bool = False
    machine: str | None = None
    run: str | None = None
    commit: str | None = None
    lost: tuple[LostAttempt, ...] = ()
    messages: tuple[str, ...] = ()  # what chio-run would have printed

    @property
    def stdout(self) -> str:
        """Here and in `stderr` and `diff`, bytes that aren't UTF-8 are surrogate escapes."""
        return self._text(STDOUT)

    @property
    def stderr(self) -> str:
        return self._text(STDERR)

    @property
    def diff(self) -> str:
        return self._text(DIFF)

    @property
    def log(self) -> pathlib.Path | None:
        """A bundle, which `chioctl verify`, `receipts` and `report` take."""
        return path if (path := self.directory / LOG).exists() else None

    @property
    def spent_in_all(self) -> USD:
        return sum((attempt.spent for attempt in self.lost if attempt.spent), self.spent)

    def record(self) -> dict[str, Any]:
        """Its line in results.jsonl. The task's variables are left out, as they may be secret."""
        task = self.task
        lost = [
            {
                "machine": each.machine,
                "run": each.run,
                "reason": each.reason,
                "spent": each.spent and str(each.spent.amount),
            }
            for each in self.lost
        ]
        plain = ("number", "status", "reason", "returncode", "is_verified", "machine", "run", "commit", "messages")
        return {
            **{name: getattr(self, name) for name in plain},
            **{name: getattr(task, name) for name in ("project", "ref", "command", "labels")},
            "spent": str(self.spent.amount),
            "lost": lost,
            "directory": self.directory.name,
        }

    def __repr__(self) -> str:
        return f"<TaskResult {self.number} {self.status}, {self.spent}>"

    def _text(self, name: str) -> str:
        path = self.directory / name
        return path.read_bytes().decode(errors="surrogateescape") if path.exists() else ""


def counted(results: Iterable[TaskResult]) -> dict[str, int]:
    counts = Counter(result.status for result in results)
    return {status: counts[status] for status in get_args(Status) if counts[status]}
