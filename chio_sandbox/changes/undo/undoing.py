"""Undoing a run."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from chio_sandbox.changes.apply import applying
from chio_sandbox.changes.apply.journal import Progress
from chio_sandbox.changes.comparison import Change, are_equivalent, chosen
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.review import Review
from chio_sandbox.changes.undo.effects import Effects, is_lost
from chio_sandbox.changes.undo.reversal import Redo, Reversal
from chio_sandbox.changes.undo.showing import RunChanges, interim_notes, name_of, named, relative
from chio_sandbox.changes.versions import Difference, dirs_above
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths as names
from chio_sandbox.linux import mounts
from chio_sandbox.store import build_caches
from chio_sandbox.store.journals import JournalDir
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.store.undo import UndoDir, UndoRecord


class Undone(NamedTuple):
    run: str
    changes: list[Change]  # what the undo did. A path outside the workspace starts with "../"
    id: str | None  # the undo's own, by which it can be shown and undone. None if it changed nothing


def undo(
    state: StateDir,
    record: UndoRecord,
    progress: Progress | None = None,
    say: Callable[[str], None] = lambda note: None,
    *,
    paths: Sequence[str] = (),
    git: bool = True,
    force: bool = False,
    guarded: bool = True,
) -> Undone:
    """All of its changes at or under `paths`, which start at the workspace, or none. Raises ForkConflict."""
    directory, shown_as = UndoDir(state, record.id), RunChanges(state, record)
    with shown_as.explained(), _ended(state, record):
        _settle(state, record)
        effects = Effects(state, record)
        for note in interim_notes(effects, record.workspace):
            say(note)
        wanted = _wanted(shown_as, effects, paths, git, force, say)
        reversals = _by_root(state, record, effects, wanted)
        for reversal in reversals if len(reversals) > 1 else ():  # a conflict under one root must stop them all
            with reversal.opened():
                applying.planned(reversal, Review(reversal), force)
        redo, changes = Redo(state, record), []
        try:
            for reversal in reversals:
                reversal.redo = redo
                os.makedirs(reversal.directory, mode=0o700, exist_ok=True)
                made = applying.apply(reversal, progress, force=force, guarded=guarded, say=say)
                reversal.applied([], is_whole=True)  # in case the apply could not tidy up
                top = relative(reversal.workspace, record.workspace)
                changes += [each._replace(path=os.path.normpath(f"{top}/{each.path}")) for each in made]
        except BaseException:
            _take_back(state, redo, reversals)
            raise
        redo.close()
        build_caches.forget(state.path, record.workspace)
        with suppress(OSError):
            redo.directory.count(0)
        if not paths:
            directory.mark_undone(redo.id)
    return Undone(record.id, changes if redo.has_changed else [], redo.id if redo.has_changed else None)


def _wanted(
    shown_as: RunChanges, effects: Effects, paths: Sequence[str], git: bool, force: bool, say: Callable[[str], None]
) -> list[str]:
    """Paths on the host."""
    top = shown_as.workspace
    back = [
        Difference(name, effects.left.get(path), effects.found.get(path))
        for path in effects.found.keys() | effects.left.keys()
        if not shown_as.passes_over(name := relative(path, top)) and (git or not git_files.is_in_git(path))
    ]
    back = chosen(shown_as, [each for each in back if not are_equivalent(*each)], paths)
    if repositories := _new_repositories(back):
        say(f"left in place, since undo never deletes commits: {named(repositories)}")
        holders = {directory for path in repositories for directory in dirs_above(path)}
        back = [
            each
            for each in back
            if repositories.isdisjoint((each.path, *dirs_above(each.path))) and (each.after or each.path not in holders)
        ]
    lost = {path for path, _, found in back if found and is_lost(found)}
    if lost and not force:
        raise InputError(
            f"nothing was undone: the earlier content of {named(lost)} is no longer kept",
            "pass --force to undo the rest",
        )
    if lost:
        say(f"left as they are, since the earlier content is no longer kept: {named(lost)}")
    return [os.path.normpath(f"{top}/{each.path}") for each in back if each.path not in lost]


def _new_repositories(back: list[Difference]) -> set[str]:
    """The git directories that would go with objects in them. Those of one that was only moved come back elsewhere."""
    going = {path for path, _, after in back if after is None}
    returning = {os.path.basename(path) for path, _, after in back if after and git_files.is_object(path)}
    objects = (path for path in going if git_files.is_object(path) and os.path.basename(path) not in returning)
    return {
        directory
        for path in objects
        for directory in dirs_above(path)
        if f"{directory}/HEAD" in going and git_files.is_in_git(directory)
    }


def _by_root(state: StateDir, record: UndoRecord, effects: Effects, wanted: list[str]) -> list[Reversal]:
    roots, reversals = _roots(record), dict[str, Reversal]()
    for path in wanted:
        root = next(directory for directory in (path, *names.ancestors(path)) if directory in roots)
        if root not in reversals:
            reversals[root] = Reversal(state, record, root, effects)
        reversals[root].paths.append(path)
    return [reversals[root] for root in sorted(reversals)]


def _roots(record: UndoRecord) -> set[str]:
    """The roots to apply separately. An apply renames files into place, so each mount needs its own."""
    granted = set(record.roots)
    points = (mount.path for mount in mounts.host_mounts())
    mounted = {point for point in points if names.is_under_any(point, granted) and os.path.isdir(point)}
    return {record.workspace, *names.outermost(granted), *mounted}


def _settle(state: StateDir, record: UndoRecord) -> None:
    for root in _roots(record):
        applying.settle(Reversal(state, record, root))


def _take_back(state: StateDir, redo: Redo, reversals: list[Reversal]) -> None:
    """The root that failed is as it was. Those before it are put back from what this undo has kept."""
    redo.close()
    if redo.has_changed and (record := redo.directory.record()):
        undo(state, record, guarded=False)
    elif not any(JournalDir(each.directory).has_unfinished_apply() for each in reversals):
        redo.directory.remove()


@contextmanager
def _ended(state: StateDir, record: UndoRecord) -> Iterator[None]:
    busy = InputError(f"{name_of(record)} is still going, or is being undone", "wait for that to end, or end it")
    with Store(state) as store:
        if not record.undoes and store.is_live(record.id):
            raise busy
    with ExitStack() as stack:
        try:
            stack.enter_context(UndoDir(state, record.id).locked())
        except BlockingIOError:
            raise busy from None
        yield
