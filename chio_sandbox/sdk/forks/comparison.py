"""What a fork has changed."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from chio_sandbox.kernel.calls import Kind
from chio_sandbox.sdk.forks import git_files
from chio_sandbox.sdk.forks.trees import Trees, Version, are_alike, folders_above

# Tools make these anew, and would run or believe what they find there. Nobody reviews them.
CACHES = frozenset(("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".import_linter_cache"))


class Change(NamedTuple):
    path: str  # relative to the project
    status: Literal["added", "modified", "deleted"]
    kind: Kind  # of what the fork has there, or of what it deleted
    in_git: bool  # under a `.git`: applied, but in no patch


class Difference(NamedTuple):
    path: str
    before: Version | None
    after: Version | None


def differences(trees: Trees) -> list[Difference]:
    """Parents come before their children."""
    found = []
    for path in trees.touched():
        if is_cache(path) or git_files.is_lock(path):
            continue
        before, after = trees.before(path), trees.after(path)
        if before and before.kind == "special" and trees.is_special_in_fork(path):
            continue
        if not are_equivalent(path, before, after):
            found.append(Difference(path, before, after))
    return found


def are_equivalent(path: str, one: Version | None, other: Version | None) -> bool:
    return git_files.mean_the_same(path, one, other) or are_alike(one, other)


def is_cache(path: str) -> bool:
    return not CACHES.isdisjoint(path.split("/"))


def as_changes(found: Iterable[Difference]) -> list[Change]:
    """A folder is named only if nothing in it implies the change."""
    found = list(found)
    holders = {folder for path, _, _ in found for folder in folders_above(path)}
    changes = []
    for path, before, after in found:
        if version := after or before:
            if version.kind == "folder" and not (before and after) and path in holders:
                continue
            status: Literal["added", "modified", "deleted"] = (
                "modified" if before and after else "added" if after else "deleted"
            )
            changes.append(Change(path, status, version.kind, git_files.is_in_git(path)))
    return changes
