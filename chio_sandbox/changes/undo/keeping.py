"""A run's part in undo: its recorder, and what is said and pruned afterwards."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

from chio_sandbox.brokers.files.undo import UndoRecorder
from chio_sandbox.config import units
from chio_sandbox.config.settings import error_context
from chio_sandbox.errors import ChioError
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.store.undo import UndoDir
from chio_sandbox.text import plural, shown

SIZE_VARIABLE = "CHIO_UNDO_SIZE"
DEFAULT_SIZE = 4 << 30
_WORTH_PRUNING_BYTES = 1 << 20


def size_bound(environ: Mapping[str, str]) -> int:
    """0 if nothing is to be kept."""
    if not (asked := environ.get(SIZE_VARIABLE, "").strip()):
        return DEFAULT_SIZE
    with error_context(SIZE_VARIABLE):
        return 0 if asked == "0" else units.size(asked)


@contextmanager
def keeping(spec: RunSpec, run: str, store: Store, say: Callable[[str], None]) -> Iterator[UndoRecorder | None]:
    """It must be left after the worker and its sub-workers have gone."""
    if not (bound := size_bound(os.environ)):
        yield None
        return
    directory = UndoDir(store.directory, _topmost(store, spec.parent_run) if spec.parent_run else run)
    roots = [each.directory for each in spec.resources]
    recorder = UndoRecorder(directory.log, directory.kept, partial(directory.create, roots), bound)
    said: set[int | None] = set()

    def explain(path: str, failure: OSError) -> None:
        if failure.errno not in said:
            said.add(failure.errno)
            say(f"stopped a change to {shown(path)}, since it could not be undone: {_why(failure, bound)}")

    def add_roots(more: list[str]) -> None:
        roots[:] = dict.fromkeys((*roots, *more))
        if directory.record():
            directory.create(roots)

    recorder.on_refusal, recorder.add_roots = explain, add_roots
    try:
        yield recorder
    finally:
        recorder.close(is_last=not spec.parent_run)
        if not spec.parent_run and os.path.exists(directory.log):
            with suppress(OSError):
                directory.count(recorder.history.count_deleted())


def afterwards(state: StateDir, run: str, quiet: bool) -> list[str]:
    """Prune if the run has kept much, and return the lines for the summary."""
    directory = UndoDir(state, run)
    if not os.path.exists(directory.log):
        return []
    totals, bound, lines = directory.totals(), size_bound(os.environ), []
    if totals.deleted and not quiet:
        lines.append(f"it deleted {plural(totals.deleted, 'file')} of yours; to go back: chioctl undo {run}")
    if totals.bytes > bound:
        size = f"{units.show_size(totals.bytes)}, over {SIZE_VARIABLE} ({units.show_size(bound)})"
        lines.append(f"what it deleted takes {size}, so it can be undone for a day at most")
    if totals.bytes >= _WORTH_PRUNING_BYTES:
        from chio_sandbox.changes.undo.pruning import prune

        with suppress(OSError, ChioError):  # the daily pruning tries again
            prune(state, bound)
    return lines


def _topmost(store: Store, run: str) -> str:
    while (status := store.runs.status_of(run)) and status.parent:
        run = status.parent
    return run


def _why(failure: OSError, bound: int) -> str:
    off = f"set {SIZE_VARIABLE}=0 to run without undo"
    if failure.errno == errno.EDQUOT:
        return f"this run's copies would pass {units.show_size(bound)}; raise {SIZE_VARIABLE}, or {off}"
    if failure.errno == errno.ENOSPC:
        return f"the state directory's disk has no room for a copy; free some with 'chioctl gc', or {off}"
    return f"no copy can be made ({failure.strerror}); change it yourself, or {off}"
