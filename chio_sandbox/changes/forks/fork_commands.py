"""Looking at forks, applying them and discarding them. All of it is safe in a threaded program.

A fork is named by its record, its id, the start of its id, or "last".
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from chio_sandbox.changes.apply import applying, recovery
from chio_sandbox.changes.apply.journal import Progress
from chio_sandbox.changes.apply.recovery import Say
from chio_sandbox.changes.comparison import Change
from chio_sandbox.changes.forks.trees import ForkSource
from chio_sandbox.changes.review import reviewing
from chio_sandbox.changes.source import Source
from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.kernel.paths import ancestors, is_under
from chio_sandbox.store import forks
from chio_sandbox.store.forks import ForkDir, ForkRecord
from chio_sandbox.store.journals import JournalDir
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.text import shown

Paths = Iterable[str | os.PathLike[str]]  # relative to the project, or absolute


class Overview(NamedTuple):
    id: str
    workspace: str
    created_at: float
    changes: int | None  # None if they can't be told, as when the project has gone
    git_changes: int | None
    in_use: bool


class NothingKept(InputError):
    """For diff, apply and discard this is no failure: they have nothing to do."""


def choose(asked: str | None, environ: Mapping[str, str]) -> tuple[StateDir, ForkRecord]:
    """By default, and for "last", the latest fork of the innermost project that the current directory lies in."""
    state = StateDir.from_environment(environ)
    if asked not in (None, "last"):
        return state, forks.find(state, asked or "")
    from chio_sandbox.policy import workspace

    cwd = workspace.current_dir()
    here, newest = cwd, None
    with suppress(InputError):
        here, tops = workspace.enclosing(cwd, home_dir(environ), state)
        around = [fork for fork in forks.listing(state) if fork.workspace in tops]
        newest = max(around, key=lambda fork: (len(fork.workspace), fork.created_at), default=None)
    if any(forks.last_was_unkept(state, top, newest) for top in {cwd, newest.workspace if newest else here}):
        raise NothingKept("this project's last fork had no changes, and was not kept", "'chioctl forks' lists others")
    if newest:
        return state, newest
    raise InputError("this project has no fork", "make one with 'chio-run --fork', or name one from 'chioctl forks'")


def overviews(state: StateDir) -> Iterator[Overview]:
    for fork in forks.listing(state):
        counts: tuple[int | None, int | None] = None, None
        with suppress(ChioError):
            found = changes(state, fork, git=True)
            in_git = sum(change.in_git for change in found)
            counts = len(found) - in_git, in_git
        yield Overview(*fork, *counts, bool(ForkDir(state, fork.id).users()))


def source_of(state: StateDir, fork: ForkRecord | str) -> ForkSource:
    return ForkSource(state, forks.find(state, fork if isinstance(fork, str) else fork.id))


def is_named(state: StateDir, word: str) -> bool:
    """Whether a word on a command line is meant as a fork, and not as a path."""
    if word == "last" or (forks.is_id(word) and not os.path.lexists(word)):
        return True
    matches = [ForkDir(state, fork_id) for fork_id in forks.starting_with(state, word)]
    for directory in matches:
        if word != directory.id and any(
            os.path.lexists(f"{top}/{word}") for top in (".", directory.upper, directory.copy)
        ):
            raise InputError(
                f"{word!r} is a path, and the start of fork {directory.id}", f"write '-- {word}' or the whole id"
            )
    return bool(matches)


def paths_in(source: Source, asked: Paths, start: str | None = None) -> list[str]:
    """As the project spells them. Relative ones start at `start` if that is in the project, and else at its top."""
    top, found = source.workspace, []
    for each in [os.fspath(path) for path in asked]:
        if not each or "\0" in each:
            raise InputError(f"{each!r} is no path", "give '.' for the whole directory")
        path = os.path.normpath(os.path.join(start if start and is_under(start, top) else top, each))
        # The way to the project may lead through symlinks, but no name inside it is followed.
        ways = (way for way in (path, *ancestors(path)) if not is_under(path, top) and os.path.realpath(way) == top)
        if not is_under(path, way := next(ways, top)):
            raise InputError(
                f"{shown(each)} is outside {shown(top)}, the project of {source.name}", "give a path in it"
            )
        found.append(os.path.relpath(path, way))
    return found


def changes(state: StateDir, fork: ForkRecord | str, *, git: bool = False, paths: Paths = ()) -> list[Change]:
    """With `git`, also those under `.git`."""
    source = source_of(state, fork)
    with reviewing(source, paths_in(source, paths)) as review:
        return [change for change in review.changes() if git or not change.in_git]


def diff(state: StateDir, fork: ForkRecord | str, *, paths: Paths = (), ignored: bool = False) -> bytes:
    return b"".join(stream_diff(state, fork, paths=paths, ignored=ignored))


def stream_diff(
    state: StateDir, fork: ForkRecord | str, *, paths: Paths = (), ignored: bool = False
) -> Iterator[bytes]:
    source = source_of(state, fork)
    with reviewing(source, paths_in(source, paths), ignored=ignored) as review:
        yield from review.pieces()


def apply(
    state: StateDir,
    fork: ForkRecord | str,
    progress: Progress | None = None,
    *,
    paths: Paths = (),
    git: bool = True,
    force: bool = False,
    guarded: bool = True,
) -> list[Change]:
    """As `applying.apply`. The fork is removed, unless it has changes left."""
    source = source_of(state, fork)
    return applying.apply(source, progress, paths=paths_in(source, paths), git=git, force=force, guarded=guarded)


def discard(state: StateDir, fork: ForkRecord | str) -> None:
    source_of(state, fork).discard()


def give_up(source: Source, say: Say) -> None:
    """Before discarding it: end an apply that was interrupted, even if it can't be undone."""
    with source.explained():
        recovery.abandon(source.state, JournalDir(source.directory), say)


def orphaned_by_discarding(source: Source) -> list[str]:
    """The refs that a quarantine holds. Their commits are in the project, where git finds them by id for a while."""
    with suppress(ChioError):
        if not isinstance(source, ForkSource):
            with reviewing(source) as review:
                return [shown(f"dropping {line}") for line in review.git.lines]
    return []


def recover(state: StateDir, say: Say = lambda news: None) -> list[str]:
    """Settle the applies that were interrupted. Returns the ids of the forks that turned out wholly applied."""
    recovery.recover_all(state, say)
    finished = []
    for fork in forks.listing(state):
        if os.path.exists(ForkDir(state, fork.id).applied):
            source = ForkSource(state, fork)
            # A held lock is an apply that is still going.
            with source.explained(), suppress(BlockingIOError, InputError), source.held(wait=False):
                finished += [fork.id] if applying.settle(source, say) and not forks.exists(state, fork.id) else []
    return finished
