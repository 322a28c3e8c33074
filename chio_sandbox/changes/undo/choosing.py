"""Which run, and which of its paths, a command means."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress

from chio_sandbox.changes.comparison import differences
from chio_sandbox.changes.forks.fork_commands import NothingKept
from chio_sandbox.changes.forks.fork_commands import choose as choose_fork
from chio_sandbox.changes.undo.keeping import SIZE_VARIABLE
from chio_sandbox.changes.undo.showing import RunChanges, named, relative
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths as names
from chio_sandbox.policy import workspace
from chio_sandbox.records import history
from chio_sandbox.store import forks
from chio_sandbox.store import undo as stored
from chio_sandbox.store.interfaces import RunRecord
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.store.store import Store
from chio_sandbox.store.undo import UndoDir, UndoRecord
from chio_sandbox.text import shown

_LONG_ID = re.compile(r"[0-9]{8}-[0-9]{6}(-[0-9a-f]{0,8})?")
_SHORT_ID = re.compile(r"[0-9a-f]{4,8}")


def choose(words: Sequence[str], dashed: int, environ: Mapping[str, str]) -> tuple[StateDir, UndoRecord, list[str]]:
    """From a command line's "[RUN] [PATH]...", of which the last `dashed` words are surely paths."""
    state, cwd = StateDir.from_environment(environ), workspace.current_dir()
    is_named = len(words) > dashed and (dashed > 0 or words[0] == "last" or _is_run(state, words[0]))
    asked, *given = words if is_named else ("last", *words)
    project = _project_around(state, cwd, environ) if asked == "last" else ""
    return state, *resolve(state, project, asked, given, cwd)


def resolve(
    state: StateDir, project: str, asked: str, given: Iterable[str | os.PathLike[str]], start: str
) -> tuple[UndoRecord, list[str]]:
    """`given` paths start at `start`, and those that it returns at the run's workspace."""
    on_host = [_real(start, os.fspath(path)) for path in given]
    record = latest(state, project, on_host) if asked == "last" else find(state, asked)
    return record, [relative(path, record.workspace) for path in on_host]


def to_show(
    words: Sequence[str], dashed: int, environ: Mapping[str, str], by_default: bool
) -> tuple[RunChanges, list[str]] | None:
    """For commands that take forks too, and so None unless a run is named.

    `by_default`, the latest run will do in a project that has no fork.
    """
    state, first = StateDir.from_environment(environ), words[0] if len(words) > dashed else ""
    is_named = _is_run(state, first) and not forks.starting_with(state, first)
    is_fork = bool(first) and (forks.is_id(first) or bool(forks.starting_with(state, first)))
    if is_named or (by_default and not is_fork and not _has_fork(environ)):
        with nullcontext() if is_named else suppress(InputError):
            _, record, paths = choose(words, dashed, environ)
            return RunChanges(state, record), paths
    return None


def latest(state: StateDir, project: str, paths: Sequence[str] = ()) -> UndoRecord:
    """The latest run that has not been undone, and changed something, or something at or under those host paths."""
    for record in reversed(stored.listing(state)):
        if record.workspace == project and not record.undoes and not _is_undone(state, record.id):
            with (source := RunChanges(state, record)).opened():
                changed = (os.path.normpath(f"{project}/{each.path}") for each in differences(source))
                if any(not paths or names.is_under_any(path, paths) for path in changed):
                    return record
    where = f" at {named(relative(path, project) for path in paths)}" if paths else ""
    raise InputError(f"no run in {shown(project)} has a change to undo{where}", "'chioctl runs' lists the runs")


def find(state: StateDir, asked: str) -> UndoRecord:
    known = [directory.id for directory in stored.directories(state)]
    if not os.path.exists(state.database):
        raise InputError(f"there is no run {asked[:80]!r}, since nothing has run yet")
    with Store(state) as store:
        every = sorted({*known, *(each.id for each in history.stored_runs(store))})
        run = history.select_stored(store, [RunRecord(each, "", None, None) for each in every], asked).id
        status = store.runs.status_of(run)
    if record := UndoDir(state, run).record():
        return record
    if status and status.fork:
        raise InputError(f"run {run} worked in fork {status.fork}", f"'chioctl diff {status.fork}' shows its changes")
    if status and status.parent:
        raise InputError(
            f"run {run} was a sub-worker, whose changes go with its coordinator's", f"name {status.parent}"
        )
    raise InputError(f"nothing is kept of run {run}: it changed no file, is too old, or ran with {SIZE_VARIABLE}=0")


def _project_around(state: StateDir, cwd: str, environ: Mapping[str, str]) -> str:
    here, tops = workspace.enclosing(cwd, home_dir(environ), state)
    return next((record.workspace for record in reversed(stored.listing(state)) if record.workspace in tops), here)


def _has_fork(environ: Mapping[str, str]) -> bool:
    """One that was not kept counts until the next run, so that a diff shows no earlier run's changes in its place."""
    try:
        return bool(choose_fork(None, environ))
    except NothingKept:
        with Store(state := StateDir.from_environment(environ)) as store:
            runs = store.runs.on_computer(workspace.find(workspace.current_dir(), home_dir(environ), state))
        return not runs or runs[-1].fork is not None
    except InputError:
        return False


def _is_run(state: StateDir, word: str) -> bool:
    """A date or a word such as "cafe" is more likely a file that has been deleted, so it must fit a random part."""
    if _LONG_ID.fullmatch(word):
        return True
    if not _SHORT_ID.fullmatch(word):
        return False
    parts = (directory.id.rpartition("-")[2] for directory in stored.directories(state))
    if any(part.startswith(word) or part.endswith(word) for part in parts):
        return True
    return len(word) == 8 and not word.isdigit() and not os.path.lexists(word)


def _real(start: str, path: str) -> str:
    """Resolve symlinks in the parent directories, but not in the last component."""
    if not path or "\0" in path:
        raise InputError(f"{path!r} is no path", "give '.' for the whole directory")
    directory, name = os.path.split(os.path.normpath(os.path.join(start, path)))
    return os.path.join(os.path.realpath(directory), name)


def _is_undone(state: StateDir, record_id: str) -> bool:
    by = UndoDir(state, record_id).undone_by()
    return by is not None and not _is_undone(state, by)
