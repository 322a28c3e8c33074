"""Checking a source's changes for conflicts with the project as it is now."""

from collections.abc import Mapping

from chio_sandbox.changes.comparison import are_equivalent
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.source import Source, is_cache
from chio_sandbox.changes.versions import Difference, Version, dirs_above, in_tree_order, is_folder
from chio_sandbox.errors import ChioError
from chio_sandbox.text import some_of


class ForkConflict(ChioError):
    """The project has changed where the fork did. `reasons` says how, for each path."""

    code = "conflict"

    def __init__(self, cause: str, remedy: str, fork_id: str, reasons: Mapping[str, str]) -> None:
        super().__init__(cause, remedy)
        self.fork_id, self.reasons, self.paths = fork_id, dict(reasons), list(reasons)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.cause, self.remedy, self.fork_id, self.reasons)


def obstacle(source: Source, reasons: Mapping[str, str], cause: str, remedy: str) -> ForkConflict:
    ordered = dict(sorted(reasons.items(), key=lambda item: (git_files.is_in_git(item[0]), item[0])))
    named = some_of([f"{path} ({reason})" for path, reason in ordered.items()])
    return ForkConflict(f"nothing was {source.done}: {cause} {named}", remedy, source.id, ordered)


def changed_since(source: Source, reasons: Mapping[str, str], force_helps: bool = True) -> ForkConflict:
    by_hand = f"merge by hand from 'chioctl diff {source.id}'"
    if all(map(git_files.is_in_git, reasons)):
        remedy = f"pass --no-git to {source.command} the files without the commits"
    elif force_helps:
        remedy = f"{by_hand}, or overwrite your files with --force"
    else:
        remedy = (
            f"{by_hand}, or move aside what is in the way, "
            f"since {source.command} never removes a directory of yours or goes through a symlink"
        )
    return obstacle(source, reasons, f"since {source.since}, the project has changed at", remedy)


def edits(source: Source, found: list[Difference], force: bool, known: Mapping[str, str]) -> list[Difference]:
    """From what the project holds now to what it is to hold, parents first. Raises ForkConflict.

    `force` overwrites the user's files, but never a directory of theirs, nor anything under `.git`.
    `known` are the conflicts that were found earlier.
    """
    planned: dict[str, Difference] = {}
    reasons = dict(known)
    for path, before, after in found:
        now = source.now(path)
        if are_equivalent(path, now, after) or (is_folder(now) and is_folder(after) and not is_folder(before)):
            continue
        reason = _reason(path, before, now, source.made_at)
        if reason and git_files.is_note(path):
            continue
        takes_dir = is_folder(now) and not (is_folder(before) or is_folder(after))
        if reason and (not force or takes_dir or git_files.is_in_git(path)):
            reasons.setdefault(path, reason)
        planned[path] = Difference(path, now, after)

    checked = set(planned)
    for path, now, after in list(planned.values()):
        if is_folder(now) and not is_folder(after) and path not in reasons:
            _empty(source, path, planned, reasons)
        for directory in dirs_above(path) if after else ():
            if directory in checked:
                break
            checked.add(directory)
            if is_folder(present := source.now(directory)):
                break
            if present is None and (force or git_files.is_in_git(directory)):  # git removes its own when they are empty
                planned[directory] = Difference(directory, None, source.after(directory))
            else:
                reasons[directory] = "replaced" if present else "deleted"
    if reasons:
        outermost = (path for path in reasons if reasons.keys().isdisjoint(dirs_above(path)))
        force_helps = not force and _force_helps(source, found)
        raise changed_since(source, {path: reasons[path] for path in outermost}, force_helps)
    return [planned[path] for path in sorted(planned, key=in_tree_order)]


def _force_helps(source: Source, found: list[Difference]) -> bool:
    try:
        edits(source, found, True, {})
    except ForkConflict as conflict:
        return all(map(git_files.is_in_git, conflict.paths))  # those have a cure of their own
    return True


def _reason(path: str, before: Version | None, now: Version | None, forked_at: float) -> str | None:
    if before is None or now is None:
        return "created" if now else "deleted" if before else None
    if not are_equivalent(path, before, now):
        return "changed" if before.kind == now.kind else "replaced"
    # The worker may have read the file earlier, and have written over this change unawares. Git takes locks.
    if before.changed_at > forked_at and before.kind != "folder" and not git_files.is_in_git(path):
        return "changed before the fork wrote to it"
    return None


def _empty(source: Source, top: str, planned: dict[str, Difference], reasons: dict[str, str]) -> None:
    """A directory that is to go takes its caches along, and nothing else that the fork didn't delete."""
    pending = [top]
    while pending:
        directory = pending.pop()
        for path in (f"{directory}/{name}" for name in source.names_now(directory)):
            if path in planned or (now := source.now(path)) is None:
                continue
            if is_cache(path):
                planned[path] = Difference(path, now, None)
                pending += [path] if now.kind == "folder" else []
            else:
                reasons[path] = "created in a directory that is to go"
