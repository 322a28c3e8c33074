"""What a source has changed."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from chio_sandbox.changes.apply.open_files import database_files
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import Difference, Version, are_alike, dirs_above, in_tree_order, is_folder
from chio_sandbox.errors import InputError
from chio_sandbox.kernel.calls import Kind
from chio_sandbox.text import shown


class Change(NamedTuple):
    path: str  # relative to the project
    status: Literal["added", "modified", "deleted"]
    kind: Kind  # of what the fork has there, or of what it deleted
    in_git: bool  # under a `.git`: applied, but in no patch


def differences(source: Source) -> list[Difference]:
    """Parents come before their children."""
    found = []
    for path in sorted(source.touched(), key=in_tree_order):
        if source.passes_over(path):
            continue
        before, after = source.before(path), source.after(path)
        if not are_equivalent(path, before, after):
            found.append(Difference(path, before, after))
    return found


def chosen(source: Source, found: list[Difference], paths: Sequence[str]) -> list[Difference]:
    """The changes under `paths` (all, if empty), with their new parent directories and the rest of any database."""
    if not paths or "." in paths:
        return found
    asked, unmatched, taken = set(paths), set(paths), set()
    for path, _, _ in found:
        if matched := asked.intersection((*database_files(path), *dirs_above(path))):
            unmatched -= matched
            taken.add(path)
    if unmatched:
        raise InputError(
            f"{source.name} has no change at {shown(min(unmatched))}", f"'chioctl diff {source.id} --stat' lists them"
        )
    holders = {directory for path, _, after in found if after and path in taken for directory in dirs_above(path)}
    return [each for each in found if each.path in taken or (each.path in holders and not is_folder(each.before))]


def are_equivalent(path: str, one: Version | None, other: Version | None) -> bool:
    return git_files.mean_the_same(path, one, other) or are_alike(one, other)


def as_changes(found: Iterable[Difference]) -> list[Change]:
    """A directory is named only if nothing in it implies the change."""
    found = list(found)
    holders = {directory for path, _, _ in found for directory in dirs_above(path)}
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
