"""Anything that holds changes to a project, and so can be compared with it, shown as a patch and applied."""

import math
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.versions import Difference, Version
from chio_sandbox.errors import InputError, StateError
from chio_sandbox.linux import files
from chio_sandbox.linux.files import ABSENT
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.text import shown

# Tools make these anew, and would run or believe what they find there. Nobody reviews them.
CACHES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".import_linter_cache"))


class Source(ABC):
    """Paths are relative to the project. Versions can be asked for, and read, only inside `opened`."""

    project: int  # a descriptor, while it is open
    may_remove_repositories = False  # without being forced to
    command, done = "apply", "applied"  # the one that acts on its changes, and its participle
    caveats: Sequence[str] = ()  # about its patch, once it has been opened
    summed_up_as = ""  # its word for what `entry_of` sums up. Without one, a review sums up what git ignores
    made_at = math.inf  # a `before` that was changed later than this may never have been seen by the worker

    def __init__(self, state: StateDir, workspace: str, directory: str, id: str, name: str) -> None:
        self.state = state
        self.workspace = workspace  # the project's real path
        self.directory = directory  # in the state directory, for the journal
        self.id = id  # what chioctl takes for it
        self.name = name  # for messages: "fork 51c07ae"
        self.since = f"{name} was made"  # completes "since ..., the project has changed"

    @abstractmethod
    def load(self, stack: ExitStack) -> None:
        """Read what it holds now. `stack` closes what it opens."""

    @abstractmethod
    def touched(self) -> list[str]:
        """Every path that it changes, in any order. A removed directory must come with all that was in it."""

    @abstractmethod
    def before(self, path: str) -> Version | None:
        """What the project is expected to hold at a touched path."""

    @abstractmethod
    def after(self, path: str) -> Version | None:
        """What the project is to hold at a touched path, or at a directory above one."""

    @abstractmethod
    def applied(self, paths: list[str], is_whole: bool) -> None:
        """The project has taken these paths. `is_whole` if no change is left. It comes again after a crash."""

    def discard(self) -> None:
        raise InputError(f"{self.name} can't be discarded")

    def held(self, wait: bool = True) -> AbstractContextManager[None]:
        """Keeps runs from changing it during an apply. Without `wait`, it may raise BlockingIOError."""
        return nullcontext()

    def require_harmless(self, edits: list[Difference], guarded: bool) -> None:
        """The last check before an apply starts. Each edit starts from what the project holds now."""
        return

    def reaching_project(self, edits: list[Difference], guarded: bool) -> list[Difference]:
        """The edits that are to reach the project."""
        return edits

    def clashes(self, taken: list[str], force: bool) -> dict[str, str]:
        """The conflicts over these paths that `before` doesn't show."""
        return {}

    def entry_of(self, path: str, is_dir: bool) -> str | None:
        """The path under which a review only counts this one. A directory's ends in a slash."""
        return None

    def notes(self) -> Iterator[str]:
        """Further lines for the top of its patch."""
        return iter(())

    def passes_over(self, path: str) -> bool:
        """Whether a change there is neither shown nor applied."""
        return is_cache(path) or git_files.is_lock(path)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self.explained(), ExitStack() as stack:
            self.project = stack.enter_context(self.pin_project()).fd
            self.load(stack)
            yield

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            subject = f"{shown(error.filename)}: " if isinstance(error.filename, str) else ""
            raise StateError(
                f"{self.name}: {subject}{error.strerror}", "check the permissions and the free space, and try again"
            ) from None

    def pin_project(self) -> Pinned:
        try:
            return Pinned(files.pin_exact(self.workspace))
        except OSError as error:
            raise InputError(
                f"{self.workspace}: {error.strerror}", f"put the project back there, or run 'chioctl discard {self.id}'"
            ) from None

    def now(self, path: str) -> Version | None:
        try:
            with self._pin_in_project(path) as pinned:
                is_readable = not stat.S_ISREG(pinned.status.st_mode) or os.access(pinned.path, os.R_OK)
                return Version.on_disk(pinned.status, partial(self._pin_in_project, path) if is_readable else None)
        except OSError as failure:
            if failure.errno in ABSENT:
                return None
            raise

    def names_now(self, directory: str) -> list[str]:
        with self._pin_in_project(directory) as pinned:
            return sorted(name for name, _, _ in host.list_dir(pinned))

    @contextmanager
    def _pin_in_project(self, path: str) -> Iterator[Pinned]:
        try:
            pinned = Pinned(files.pin_beneath(self.project, path))
        except OSError as failure:
            raise OSError(failure.errno, failure.strerror, f"{self.workspace}/{path}") from None
        with pinned:
            yield pinned


def is_cache(path: str) -> bool:
    return not CACHES.isdisjoint(path.split("/"))
