"""What `chioctl gc` removes, and what it keeps although it is old."""

import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from chio_sandbox.admin import manage_grants
from chio_sandbox.changes.forks import fork_commands, removal
from chio_sandbox.changes.quarantine.of_forks import ForkQuarantine
from chio_sandbox.changes.undo.pruning import expire
from chio_sandbox.config import units
from chio_sandbox.config.settings import error_context
from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.kernel import paths
from chio_sandbox.records import history, verified_runs
from chio_sandbox.records.progress import size_of
from chio_sandbox.store import build_caches, logs, retention, sandboxes
from chio_sandbox.store import forks as stored_forks
from chio_sandbox.store.forks import ForkDir, ForkRecord
from chio_sandbox.store.interfaces import RunRecord
from chio_sandbox.store.store import Store
from chio_sandbox.text import plural

_SECONDS_TO_START = 120  # a run enters the database before its log is there and locked
_FIRST_BATCH, _LARGEST_BATCH = 16, 2048


class Pruned(NamedTuple):
    kind: Literal["run", "fork", "grant", "originals", "cache"]
    id: str
    removed: bool
    bytes: int = 0
    detail: str = ""  # what it was; for one that is kept, why


class Family(NamedTuple):
    """A coordinator and its sub-workers go together or not at all, or a report would lack a part."""

    runs: list[RunRecord]
    last_active: float
    is_live: bool


def prune(older_than: str, unapplied: bool, dry_run: bool) -> Iterator[Pruned]:
    with error_context("--older-than"):
        age = 0 if re.fullmatch(r"0+ ?[smhd]?", older_than.strip()) else units.duration(older_than)
    if not os.path.lexists(manage_grants.own_state().path):
        return
    with history.open_history() as store:
        before = time.time() - age if age else math.inf  # a clock that was set back leaves times in the future
        for run, size in expire(store.directory, age, dry_run).items():
            if size:
                yield Pruned("originals", run, True, size, "which undo kept")
        for cache in build_caches.expire(store.directory.path, before, dry_run):
            if cache.bytes:
                yield Pruned("cache", os.path.basename(cache.directory), True, cache.bytes, "of builds")
        if not dry_run:
            sandboxes.sweep(store.directory)
        yield from _prune_forks(store, before, unapplied, dry_run)
        yield from _prune_runs(store, before, dry_run)


def families(store: Store) -> list[Family]:
    members: dict[str, list[RunRecord]] = {}
    top_of: dict[str, str] = {}
    for record in history.stored_runs(store):
        top_of[record.id] = top_of.get(verified_runs.parent_of(store, record.id) or "", record.id)
        members.setdefault(top_of[record.id], []).append(record)
    return [
        Family(runs, max(_last_active(store, run.id) for run in runs), any(_is_live(store, run) for run in runs))
        for runs in members.values()
    ]


def remove_runs(store: Store, doomed: list[Family], before: float, *, was_asked: bool) -> list[str]:
    """Returns the grants that went with them.

    On a full disk only a small transaction fits, so the first is small, and its logs make room for a larger one.
    """
    grants, start, count = [], 0, _FIRST_BATCH
    while True:
        runs = {run.id for family in doomed[start : start + count] for run in family.runs}
        grants += store.runs.remove(runs, time.time(), before, was_asked)
        for run in runs:
            retention.remove_log(store.directory, run)
        start, count = start + count, min(2 * count, _LARGEST_BATCH)
        if start >= len(doomed):
            return grants


def remove_empty_forks(store: Store, before: float) -> None:
    """Only those in which nothing at all was written, whatever a diff would leave out."""
    for _ in _prune_forks(store, before, unapplied=False, dry_run=False, only_empty=True):
        pass


def size_of_run(store: Store, run: str) -> int:
    log = store.directory.log(run)
    return size_of(log) + size_of(log + logs.JOURNAL_SUFFIX) + size_of(store.directory.report(run))


def _prune_runs(store: Store, before: float, dry_run: bool) -> list[Pruned]:
    found, doomed = [], []
    for family in families(store):
        if family.last_active <= before and family.is_live:
            found.append(Pruned("run", family.runs[0].id, False, detail="it is running"))
        elif family.last_active <= before:
            found += [_described(store, run.id) for run in family.runs]
            doomed.append(family)
    if dry_run:
        grants = store.runs.dead_grants({each.id for each in found if each.removed}, time.time(), before)
    else:
        grants = remove_runs(store, doomed, before, was_asked=True)
    return found + [Pruned("grant", grant, True) for grant in grants]


def _described(store: Store, run: str) -> Pruned:
    status = store.runs.status_of(run)
    return Pruned("run", run, True, size_of_run(store, run), paths.from_wire(status.command or "") if status else "")


def _last_active(store: Store, run: str) -> float:
    with suppress(OSError):
        return os.stat(store.directory.log(run)).st_mtime
    status = store.runs.status_of(run)
    return status.started_at if status else 0


def _is_live(store: Store, record: RunRecord) -> bool:
    status = None if record.head else store.runs.status_of(record.id)
    is_starting = (
        status and time.time() < status.started_at + _SECONDS_TO_START and os.path.exists(f"/proc/{status.pid}")
    )
    return bool(is_starting) or store.is_live(record.id)


def _prune_forks(
    store: Store, before: float, unapplied: bool, dry_run: bool, only_empty: bool = False
) -> Iterator[Pruned]:
    old = [fork for fork in stored_forks.listing(store.directory) if _last_used(store, fork) <= before]
    granted = {facts["fork"] for facts in manage_grants.listing(store.directory)} if old else set()
    for fork in old:
        directory = ForkDir(store.directory, fork.id)
        try:
            with directory.locked(wait=False):  # held throughout, so that no run changes it after we have looked
                if only_empty and (os.listdir(directory.upper) or ForkQuarantine(store.directory, fork).roots()):
                    continue
                changes = _count_changes(store, fork)
                if reason := _why_kept(directory, changes, fork.id in granted, unapplied):
                    yield Pruned("fork", fork.id, False, detail=reason)
                    continue
                size = sum(each.st_size for each in files_under(directory.path))
                if not dry_run:
                    removal.remove(directory)
        except BlockingIOError:
            yield Pruned("fork", fork.id, False, detail="it is in use")
        except InputError:  # it has gone meanwhile
            continue
        else:
            lost = f", with {plural(changes, 'unapplied change')}" if changes else ""
            yield Pruned("fork", fork.id, True, size, f"of {fork.workspace}{lost}")


def _why_kept(directory: ForkDir, changes: int | None, is_granted: bool, unapplied: bool) -> str | None:
    if directory.users():
        return "it is in use"
    if directory.has_unfinished_apply():
        return "applying it was interrupted; 'chioctl forks' settles that"
    if is_granted:
        return "a grant on it still holds"
    if changes == 0 or unapplied:
        return None
    state = "its project can't be compared with it" if changes is None else f"it has {plural(changes, 'change')}"
    return f"{state}; apply or discard it, or pass --unapplied"


def _count_changes(store: Store, fork: ForkRecord) -> int | None:
    with suppress(ChioError, OSError):
        return len(fork_commands.changes(store.directory, fork, git=True)) + len(
            ForkQuarantine(store.directory, fork).roots()
        )
    return None


def _last_used(store: Store, fork: ForkRecord) -> float:
    runs = (run.id for run in store.runs.on_computer(fork.workspace) if run.fork == fork.id)
    return max((fork.created_at, *(_last_active(store, run) for run in runs)))


def files_under(top: str) -> Iterator[os.stat_result]:
    pending = [top]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                else:
                    yield entry.stat(follow_symlinks=False)
