"""How much of its past a state directory keeps, and what can be removed."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec import Struct

from chio_sandbox.store import lengths, logs
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir

DAY = 86400


class Notice(Struct, frozen=True):
    given_at: float
    before: float  # it was about the runs that were last used by then


class Retention(Struct, frozen=True):
    seconds: float | None = 90 * DAY  # None is no bound
    size: int | None = 4 << 30
    notice: Notice | None = None


class GrantTerm(Struct, frozen=True):
    parent: str | None
    expires_at: int | None
    revoked_at: int | None


def dead_grants(
    grants: Mapping[str, GrantTerm], runs: Iterable[RunStatus], without_runs: Collection[str], now: float, before: float
) -> list[str]:
    """Whole trees only, since a child's calls and money count against every ancestor. Children come first.

    A tree is dead when no remaining run used it, and it expired `before` then, or was one run's own and is over.
    `grants` is oldest first.
    """
    trees: dict[str, list[str]] = {}
    root_of: dict[str, str] = {}
    for grant, term in grants.items():
        root_of[grant] = root_of.get(term.parent or "", grant)
        trees.setdefault(root_of[grant], []).append(grant)
    needed, own, presented = set(), set(), set()
    for run in runs:
        root = root_of.get(run.grant_id)
        if run.id not in without_runs:
            needed.add(root)
        elif run.issued:
            own.add(root)
        elif run.parent is None:
            presented.add(root)

    def has_ended(grant: str) -> bool:
        term = grants[grant]
        return term.revoked_at is not None or (term.expires_at is not None and term.expires_at <= now)

    def is_dead(root: str) -> bool:
        expires_at, revoked_at = grants[root].expires_at, grants[root].revoked_at
        if expires_at is not None and expires_at <= (now if root in own or root in presented else min(before, now)):
            return True
        # A revoked one stays until it expires, so that whoever presents it is told why it fails.
        return root in own and root not in presented and revoked_at is None and all(map(has_ended, trees[root][1:]))

    return [grant for root, tree in trees.items() if root not in needed and is_dead(root) for grant in reversed(tree)]


def remove_log(directory: StateDir, run: str) -> None:
    """Only once the run's record is removed: a sealed run that has lost its log counts as tampered with."""
    lengths.remove(directory, run)
    for path in (
        directory.commands(run),
        *(directory.resumable(run, part) for part in ("json", "new", "next", "unkept")),
        directory.log(run) + logs.JOURNAL_SUFFIX,
        directory.log(run),
        directory.report(run),
        f"{directory.live}/{run}",
    ):
        with suppress(FileNotFoundError):
            os.unlink(path)


def remove_toolchain_notes(state: StateDir, before: float) -> None:
    """Remove old cached toolchain scans. They only save time, and a launch makes them again."""
    with suppress(FileNotFoundError), os.scandir(f"{state.path}/sifted") as notes:
        for note in notes:
            with suppress(FileNotFoundError):
                if note.stat().st_mtime <= before:
                    os.unlink(note)
