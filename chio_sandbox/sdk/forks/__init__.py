"""Looking at forks, applying them and discarding them. All of it is safe in a threaded program.

A fork is named by its record, its id, the start of its id, or "last".
"""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chio_sandbox.kernel.errors import ChioError, InputError, StateError
from chio_sandbox.sdk.forks import conflicts, git_files, journal, removal
from chio_sandbox.sdk.forks.comparison import Change, as_changes, differences
from chio_sandbox.sdk.forks.conflicts import ForkConflict
from chio_sandbox.sdk.forks.journal import Progress
from chio_sandbox.sdk.forks.patch import FileStat, Patch
from chio_sandbox.sdk.forks.planting import ForkRefused, require_harmless
from chio_sandbox.sdk.forks.trees import Trees, pin_project
from chio_sandbox.sdk.text import shown
from chio_sandbox.store import forks
from chio_sandbox.store.forks import ForkFolder, ForkRecord
from chio_sandbox.store.state import StateFolder, home_folder

__all__ = [
    "Change",
    "FileStat",
    "ForkConflict",
    "ForkRefused",
    "Overview",
    "apply",
    "changes",
    "choose",
    "diff",
    "discard",
    "exists",
    "overviews",
    "recover",
    "state_of",
    "stats",
    "stream_diff",
]


class Overview(NamedTuple):
    id: str
    workspace: str
    created_at: float
    changes: int | None  # None if they can't be told, as when the project has gone
    git_changes: int | None
    in_use: bool


def state_of(environ: Mapping[str, str]) -> StateFolder:
    return StateFolder.from_environment(environ)


def exists(state: StateFolder, fork: ForkRecord) -> bool:
    return os.path.exists(ForkFolder(state, fork.id).record)


def choose(asked: str | None, environ: Mapping[str, str]) -> tuple[StateFolder, ForkRecord]:
    """By default, and for "last", the latest fork of the innermost project that the current folder lies in."""
    state = StateFolder.from_environment(environ)
    if asked not in (None, "last"):
        return state, forks.find(state, asked or "")
    from chio_sandbox.sdk import workspace

    cwd = workspace.current_folder()
    with suppress(InputError):
        here = workspace.find(cwd, home_folder(environ))
        around = [fork for fork in forks.listing(state) if os.path.commonpath((cwd, fork.workspace)) == fork.workspace]
        # A fork of a folder further up is another project's, unless nothing marks this folder as a project.
        is_marked = any(os.path.lexists(f"{here}/{marker}") for marker in (workspace.FILE_NAME, ".git"))
        if around := [fork for fork in around if len(fork.workspace) >= len(here) or not is_marked]:
            return state, max(around, key=lambda fork: (len(fork.workspace), fork.created_at))
    raise InputError("this project has no fork; make one with 'chio-run --fork', or name one from 'chioctl forks'")


def overviews(state: StateFolder) -> Iterator[Overview]:
    for fork in forks.listing(state):
        counts: tuple[int | None, int | None] = None, None
        with suppress(ChioError):
            found = changes(state, fork, git=True)
            in_git = sum(change.in_git for change in found)
            counts = len(found) - in_git, in_git
        yield Overview(*fork, *counts, bool(ForkFolder(state, fork.id).users()))


def changes(state: StateFolder, fork: ForkRecord | str, *, git: bool = False) -> list[Change]:
    """With `git`, also those under `.git`."""
    with _trees(state, fork) as trees:
        return [change for change in as_changes(differences(trees)) if git or not change.in_git]


def diff(state: StateFolder, fork: ForkRecord | str) -> bytes:
    return b"".join(stream_diff(state, fork))


def stream_diff(state: StateFolder, fork: ForkRecord | str) -> Iterator[bytes]:
    """The patch in pieces of whole lines, in bounded memory."""
    with _trees(state, fork) as trees:
        yield from Patch(trees.fork.workspace, differences(trees)).pieces()


def stats(state: StateFolder, fork: ForkRecord | str) -> list[FileStat]:
    with _trees(state, fork) as trees:
        return list(Patch(trees.fork.workspace, differences(trees)).stats())


def apply(
    state: StateFolder,
    fork: ForkRecord | str,
    progress: Progress | None = None,
    *,
    git: bool = True,
    force: bool = False,
    guarded: bool = True,
) -> list[Change]:
    """Make all of the fork's changes in the project, or none, and remove the fork. Returns them, with git's.

    Without `git`, changes under `.git` are left out, and a fork that has any is kept. `force` overwrites files
    that the user has changed. `guarded` is the host-executed guard.
    """
    fork = _record(state, fork)
    recover(state, fork.workspace, but=fork.id)
    folder = ForkFolder(state, fork.id)
    with _explained(fork), _unused(folder), _one_at_a_time(state):
        if _settle(fork, folder):
            return []
        with Trees(fork, folder) as trees:
            found = differences(trees)
            wanted = [difference for difference in found if git or not git_files.is_in_git(difference.path)]
            edits = conflicts.edits(trees, wanted, force)
            require_harmless(state, trees, edits, guarded)
            try:
                journal.carry_out(trees, folder, edits, len(wanted) < len(found), progress or (lambda *_: None))
            finally:
                _settle(fork, folder)
    return as_changes(wanted)


def discard(state: StateFolder, fork: ForkRecord | str) -> None:
    fork = _record(state, fork)
    folder = ForkFolder(state, fork.id)
    with _explained(fork), _unused(folder):
        if os.path.isdir(fork.workspace) and folder.has_unfinished_apply():
            with _one_at_a_time(state):
                if _settle(fork, folder):
                    return
        removal.remove(folder)


def recover(state: StateFolder, workspace: str | None = None, but: str | None = None) -> list[tuple[str, bool]]:
    """Settle the applies that were interrupted. For each, the fork's id, and whether it turned out applied."""
    settled = []
    for fork in forks.listing(state):
        folder = ForkFolder(state, fork.id)
        if workspace in (None, fork.workspace) and fork.id != but and folder.has_unfinished_apply():
            # A held lock is an apply that is still going.
            with (
                _explained(fork),
                suppress(BlockingIOError, InputError),
                folder.locked(wait=False),
                _one_at_a_time(state),
            ):
                if folder.has_unfinished_apply():
                    was_committed = os.path.exists(folder.applied)
                    _settle(fork, folder)
                    settled.append((fork.id, was_committed))
    return settled


def _settle(fork: ForkRecord, folder: ForkFolder) -> bool:
    """True if the fork has gone."""
    with pin_project(fork) as project:
        if is_done := journal.settle(folder, project.fd):
            removal.remove(folder)
    return is_done


def _record(state: StateFolder, fork: ForkRecord | str) -> ForkRecord:
    return forks.find(state, fork if isinstance(fork, str) else fork.id)


@contextmanager
def _trees(state: StateFolder, fork: ForkRecord | str) -> Iterator[Trees]:
    fork = _record(state, fork)
    with _explained(fork), Trees(fork, ForkFolder(state, fork.id)) as trees:
        yield trees


@contextmanager
def _unused(folder: ForkFolder) -> Iterator[None]:
    with folder.locked():
        if users := folder.users():
            pids = ", ".join(sorted({user.split("-")[0] for user in users}))
            raise InputError(f"fork {folder.id} is in use by a run (pid {pids}); wait for that to end, or end it")
        yield


@contextmanager
def _one_at_a_time(state: StateFolder) -> Iterator[None]:
    """Two forks of one project must not both find it unchanged."""
    with open(f"{forks.top(state)}/apply.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child process may have a copy of the descriptor


@contextmanager
def _explained(fork: ForkRecord) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        subject = f"{shown(error.filename)}: " if isinstance(error.filename, str) else ""
        raise StateError(
            f"fork {fork.id}: {subject}{error.strerror}; check the permissions and the free space, and try again"
        ) from None
