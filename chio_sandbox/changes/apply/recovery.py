"""Undoing an apply that did not commit. That needs its journal alone, whatever the changes came from."""

import fcntl
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.changes.apply import journal, signals, steps
from chio_sandbox.changes.apply.journal import ApplyJournal
from chio_sandbox.changes.apply.steps import Step
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.versions import dirs_above
from chio_sandbox.errors import ChioError, StateError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.linux.files import ABSENT
from chio_sandbox.store import forks, journals
from chio_sandbox.store.journals import JournalDir
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.text import shown, some_of

Say = Callable[[str], None]


class HalfApplied(StateError):
    """The journal and the originals are kept, and undoing can be tried again."""


def make_whole(state: StateDir, places: Iterable[str], say: Say) -> None:
    """Before a run in these host directories: wait for an apply that is going, and undo one that was cut short."""
    places = list(places)
    if _concerning(state, places):
        with one_at_a_time(state):
            undo_all(state, places, say)


def undo_all(state: StateDir, places: list[str], say: Say) -> None:
    """Undo every interrupted apply in these places. Call this under `one_at_a_time`."""
    for directory in _concerning(state, places):
        undo(state, directory, say)


def undo(state: StateDir, directory: JournalDir, say: Say) -> None:
    """Under `one_at_a_time`. Raises HalfApplied rather than drop an original."""
    if (kept := journal.read(state, directory, directory.journal)) is None:
        return
    with signals.put_off():
        try:
            left = _undo_steps(kept) if kept.steps else []
            if kept.steps:
                journal.write(directory, replace(kept, steps=[], taken=[]))
            journal.clear_staging(kept)
            os.unlink(directory.journal)
        except OSError as error:
            subject = f"{shown(error.filename)}: " if isinstance(error.filename, str) else ""
            raise _half_applied(kept, f"{subject}{error.strerror}", "check the permissions and the space") from None
    news = f"applying {kept.name} was interrupted, and is now undone"
    if left:
        news += (
            f", but for {some_of(sorted(left), 1)}, which you have changed or moved since; "
            f"an earlier version whose name was taken lies beside it as NAME{steps.RESCUED}"
        )
    say(news)


def abandon(state: StateDir, directory: JournalDir, say: Say) -> None:
    """Undo what can be undone, and move the other originals to where the user can find them."""
    if not os.path.exists(directory.journal):
        return
    with one_at_a_time(state), signals.put_off():
        with suppress(HalfApplied):
            undo(state, directory, say)
        if (kept := journal.read(state, directory, directory.journal)) is None:
            return
        # They can only be moved within the file system that they are on.
        is_in_state = paths.is_under(kept.staging, state.path)
        top = f"{state.path}/rescued/" if is_in_state else f"{kept.workspace}/chio-rescued-"
        top += kept.staging.rpartition("-")[2]
        with suppress(FileNotFoundError), Pinned(files.pin_exact(kept.staging)) as staging:
            for step in kept.steps:
                if steps.holds_original(step, staging.fd):
                    os.makedirs(os.path.dirname(path := f"{top}/{paths.from_wire(step.path)}"), 0o700, exist_ok=True)
                    os.rename(step.slot, path, src_dir_fd=staging.fd)
        journal.clear_staging(kept)
        os.unlink(directory.journal)
    where = f"; the files that it took from there are in {shown(top)}" if os.path.exists(top) else ""
    say(f"{kept.name} stays half applied to {shown(kept.workspace)}{where}")


def recover_all(state: StateDir, say: Say) -> None:
    """For every project. What stands in the way in one doesn't hold up the others."""
    for directory in journals.uncommitted(state):
        try:
            with one_at_a_time(state, wait=False):
                undo(state, directory, say)
        except BlockingIOError:  # an apply is going
            return
        except ChioError as error:
            say(str(error))


@contextmanager
def one_at_a_time(state: StateDir, wait: bool = True) -> Iterator[None]:
    """Hold the apply lock, so that two sources of one project can't both find it unchanged."""
    os.makedirs(forks.top(state), mode=0o700, exist_ok=True)
    with open(f"{forks.top(state)}/apply.lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child process may have a copy of the descriptor


def _concerning(state: StateDir, places: list[str]) -> list[JournalDir]:
    found = []
    for directory in journals.uncommitted(state):
        try:
            workspace = kept.workspace if (kept := journal.read(state, directory, directory.journal)) else None
        except StateError:  # a damaged journal holds up only the project that it is known to be of
            workspace = {fork.id: fork.workspace for fork in forks.listing(state)}.get(os.path.basename(directory.path))
        if workspace and any(paths.overlap(workspace, place) for place in places):
            found.append(directory)
    return found


def _undo_steps(kept: ApplyJournal) -> list[str]:
    """Returns the paths that stay as the user has made them since."""
    made = {paths.from_wire(step.path) for step in kept.steps if step.op == "mkdir"}
    left, stuck = [], []
    with _pin(kept, kept.workspace) as project, _pin(kept, kept.staging) as staging:
        for step in reversed(kept.steps):
            try:
                if not _is_shared(step, made) and not steps.undo(step, project.fd, staging.fd):
                    left.append(paths.from_wire(step.path))
            except steps.Stuck as obstacle:
                stuck.append(obstacle)
        journal.sync_dirs(project.fd, kept.steps)
    if stuck:
        raise _half_applied(kept, *min(obstacle.args for obstacle in stuck))
    return left


def _is_shared(step: Step, made: set[str]) -> bool:
    """Whether the step added a git object that must stay, since the user's later commits may rely on it."""
    path = paths.from_wire(step.path)
    is_new_repository = any(directory in made and f"{directory}/objects" in made for directory in dirs_above(path))
    return step.op == "put" and git_files.is_object(path) and not is_new_repository


def _pin(kept: ApplyJournal, path: str) -> Pinned:
    try:
        return Pinned(files.pin_exact(path))
    except OSError as failure:
        if failure.errno not in ABSENT:
            raise
        raise _half_applied(kept, f"{shown(path)} has gone", "put that directory back") from None


def _half_applied(kept: ApplyJournal, cause: str, cure: str) -> HalfApplied:
    return HalfApplied(
        f"{kept.name} is half applied to {shown(kept.workspace)}, and that can't be undone yet: {cause}",
        f"{cure} and run 'chioctl forks', or give up with 'chioctl discard {kept.id}', which saves your originals",
    )
