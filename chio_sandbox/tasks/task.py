"""A task: what to run, and in which project."""

import os
import re
import shlex
from collections.abc import Mapping

from chio_sandbox.api.arguments import Duration, Path, duration
from chio_sandbox.api.session import Words
from chio_sandbox.api.typecheck import checking
from chio_sandbox.config import labels as label_rules
from chio_sandbox.config import units
from chio_sandbox.errors import InputError
from chio_sandbox.tasks import checkouts

OWN_LABEL = "chio.attempt"  # it ties a signed log to one attempt at one task

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)


class Task:
    """`project` is a directory on the nodes, or a git URL, for which `ref` may name a branch, tag or whole commit id.

    The other arguments are as those of `Computer.run`.
    """

    @checking
    def __init__(
        self,
        project: Path,
        command: Words = (),
        *,
        labels: Mapping[str, str | int] | None = None,
        ref: str | None = None,
        runner: str | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
    ) -> None:
        self.project, self.ref, self.runner = os.fspath(project), ref, runner
        self.command = _words(command)
        self.cwd, self.env, self.timeout = cwd and os.fspath(cwd), dict(env or {}), duration(timeout)
        self.labels: dict[str, str] = {}
        for key, value in (labels or {}).items():
            label_rules.add(self.labels, key, str(value))
        if OWN_LABEL in self.labels or len(self.labels) == label_rules.MAX_LABELS:
            raise InputError(f"a task's run also gets the label {OWN_LABEL}", "leave that name, and room for it, free")
        if not self.project.strip() or "\0" in "".join((self.project, ref or "", *self.command)):
            raise InputError("the project is empty, or it or the command holds a null byte", "correct it")
        if not (self.command or runner):
            raise InputError("the task has no command", "give a command, or a runner")
        if self.timeout is not None:
            units.duration(self.timeout, bare_is_seconds=True)
        if checkouts.is_url(self.project):
            checkouts.check(self.project, ref)
        elif ref is not None:
            raise InputError("ref: the project is a directory, which is forked as it is", "give a file:// URL")
        else:
            self.project = os.path.abspath(os.path.expanduser(self.project))

    def __repr__(self) -> str:
        return f"<Task {shlex.join(self.command) or self.runner!r} in {self.project}>"


def _words(command: Words) -> list[str]:
    if isinstance(command, str) and (found := re.search(r"[|&;<>$`\n]", _QUOTED.sub("", command.strip()))):
        raise InputError(f"command: no shell runs it, to act on {found[0]!r}", 'give ["sh", "-c", "..."], or quote it')
    try:
        return shlex.split(command) if isinstance(command, str) else [os.fsdecode(word) for word in command]
    except ValueError as error:
        raise InputError(f"command: {str(error).lower()}", "correct its quoting, or give a list of words") from None
