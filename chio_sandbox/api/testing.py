"""What the pytest fixture gives: a computer with a state directory of its own, and defaults that suit a test."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Unpack

from chio_sandbox.api.arguments import Path
from chio_sandbox.api.computer import Computer, Fork
from chio_sandbox.api.process import CompletedRun, Process
from chio_sandbox.api.session import Words
from chio_sandbox.api.typecheck import checked
from chio_sandbox.api.workspace import BaseWorkspace, RunArguments
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.config.options import RunOptions
from chio_sandbox.errors import ChioError
from chio_sandbox.store import forks as stored_forks
from chio_sandbox.store.state_dir import StateDir


@checked
class _ForTests(BaseWorkspace):
    _started: list[Process]  # shared by all the workspaces of one test

    def start(self, command: Words = (), **options: Unpack[RunArguments]) -> Process:
        self._started.append(process := super().start(command, **options))
        return process

    def run(
        self,
        command: Words = (),
        *,
        input: str | bytes | None = None,
        capture_output: bool | None = None,
        check: bool = False,
        **options: Unpack[RunArguments],
    ) -> CompletedRun:
        """Captures text unless told otherwise. What chio-run would have said goes where pytest shows it on failure."""
        options.setdefault("text", not isinstance(input, bytes))
        captures = not options.keys() & {"stdout", "stderr"} if capture_output is None else capture_output
        result = super().run(command, input=input, capture_output=captures, **options)
        for message in result.messages:
            print(f"chio-run: {message}", file=sys.stderr)
        if check:
            result.check_returncode()
        return result


class SandboxFork(_ForTests, Fork):
    pass


@checked
class Sandbox(_ForTests, Computer):
    def at(self, folder: Path, *, config: Path | Mapping[str, Any] | None = None) -> "Sandbox":
        """Another workspace, or other settings. Relative paths start at this workspace."""
        settings = config if config is None or isinstance(config, Mapping) else self.path / config
        opened = Computer.open(self.path / folder, config=settings, state=self._state.path)
        other = Sandbox(self._state, opened._workspace, opened._options, None)
        other._started = self._started
        return other

    def fork(self) -> SandboxFork:
        fork = SandboxFork(self, super().fork().id)
        fork._started = self._started
        return fork


@contextmanager
def sandbox(workspace: Path, state: Path) -> Iterator[Sandbox]:
    """Leaves no process and no fork. The workspace is checked only when it is used: a test may want another."""
    made = Sandbox(StateDir(os.fspath(state)), os.path.realpath(workspace), RunOptions(), None)
    made._started = []
    try:
        yield made
    finally:
        for process in made._started:
            with process:
                process.kill()
        for fork in stored_forks.listing(made._state):
            with suppress(ChioError):
                fork_commands.discard(made._state, fork)
