"""What every adapter is told: where its sandboxes start from, and what they may do."""

import os
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel, field_validator

from chio_sandbox import Computer, Fork, Grant, InputError


class ChioSettings(BaseModel, frozen=True, extra="allow"):
    """Any other field is an argument of `Fork.session`, which checks it."""

    project: Path | None = None  # forked for each sandbox; None stands for an empty one
    config: Path | dict[str, Any] | None = None  # as for `Computer.open`
    grant: str | None = None
    keep: bool | None = None  # whether a fork with changes outlives its sandbox; None leaves that to the adapter
    harness_packages: bool = False  # whether the harness's virtualenv is a toolchain, as it would be for chio-run

    @field_validator("grant", mode="before")
    @classmethod
    def _named(cls, grant: object) -> object:
        """Harnesses store their settings as JSON."""
        return grant.id if isinstance(grant, Grant) else os.fspath(grant) if isinstance(grant, Path) else grant

    def __hash__(self) -> int:
        """Inspect uses settings as keys, and their lists and dicts have no hash."""
        return hash((self.project, self.grant))

    def computer(self) -> Computer:
        """The project that each sandbox is a fork of. A grant for all of them is issued on it."""
        if self.project is not None:
            return Computer.open(self.project, config=self.config)
        # One lasting directory, so that a grant can cover many sandboxes and a kept fork outlives a restart.
        empty = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chio-sandbox/empty")
        try:
            empty.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{empty}: {error.strerror}", "set XDG_CACHE_HOME to a writable directory") from None
        computer = Computer.open(empty, config=self.config)
        if any(empty.iterdir()) or computer.quarantine.changes():
            raise InputError(
                f"{empty} is not empty, so no sandbox would be",
                "move its files away, and run 'chioctl discard quarantine' there",
            )
        return computer

    def environ(self, project: Path) -> dict[str, str]:
        """The harness's variables, less those that lead to its packages, among which may be an eval's answers."""
        own = Path(sys.prefix).resolve()
        if self.harness_packages or own.is_relative_to(project):
            return dict(os.environ)
        environ = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
        if sys.prefix != sys.base_prefix:
            path = (each for each in os.get_exec_path() if not Path(each).resolve().is_relative_to(own))
            environ["PATH"] = ":".join(path)
        return environ

    def find_fork(self, fork_id: str | None) -> Fork | None:
        """Only among the project's own."""
        return next((fork for fork in self.computer().forks() if fork.id == fork_id), None)
