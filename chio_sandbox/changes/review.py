"""Showing what any source would change. All that an apply would do is in the patch, or named in a note above it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from chio_sandbox.changes import patch
from chio_sandbox.changes.comparison import Change, as_changes, chosen, differences
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.git.history import HistoryChanges
from chio_sandbox.changes.ignoring import Ignoring
from chio_sandbox.changes.patch import FileStat, Patch
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import Difference, dirs_above
from chio_sandbox.errors import InputError
from chio_sandbox.text import plural, shown


class Review:
    """With `ignored`, files that git ignores are spelled out like the others."""

    def __init__(self, source: Source, paths: Sequence[str] = (), *, git: bool = True, ignored: bool = False) -> None:
        self._source, self._paths, self._spells_ignored = source, paths, ignored
        every = differences(source)
        wanted = [each for each in chosen(source, every, paths) if git or not git_files.is_in_git(each.path)]
        self.taken = [each.path for each in wanted]
        taken = set(self.taken)
        self.git = HistoryChanges(source, wanted)
        self._rest = HistoryChanges(source, [each for each in every if each.path not in taken])
        if split := sorted(self.git.parts.keys() & self._rest.parts.keys()):
            raise InputError("git's refs and objects make sense only together", f"name all of {shown(split[0])}")
        self.found = self.git.found

    def is_whole(self) -> bool:
        return not self._rest.found

    def leave_out(self, paths: set[str]) -> None:
        """Before anything is listed."""
        self.found = [each for each in self.found if each.path not in paths]

    def changes(self) -> list[Change]:
        """With those under `.git`."""
        return as_changes(self.found)

    def listed(self) -> list[Change]:
        """Without those that `notes` sum up."""
        spelled = {each.path for each in self._spelled}
        return [change for change in self.changes() if change.path in spelled and not change.in_git]

    def pieces(self) -> Iterator[bytes]:
        """The patch in pieces of whole lines, in bounded memory. `git apply` skips the notes at its top."""
        for note in self.notes():
            yield f"# {note}\n".encode()
        yield from Patch(self._source.workspace, self._spelled).pieces()

    def stats(self) -> list[FileStat]:
        return list(Patch(self._source.workspace, self._spelled).stats())

    def notes(self, details: bool = True) -> Iterator[str]:
        """A line for each thing that the patch leaves out. Without `details`, only the refs and the ignored files."""
        yield from map(shown, (*self.git.lines, *self._source.notes()))
        if details:
            yield from self._in_git()
            yield from map(shown, self._beyond_git())
        if self._ignored:
            named = ", ".join(f"{shown(entry)} ({_counted(entry, found)})" for entry, found in self._ignored.items())
            source = self._source
            way = f"; {source.command} takes them too, and 'chioctl diff {source.id} --ignored' shows them"
            yield f"{source.summed_up_as or 'ignored by git'}: {named}{way if details else ''}"

    @cached_property
    def _ignored(self) -> dict[str, list[Difference]]:
        entries, source = defaultdict(list), self._source
        entry_of = source.entry_of if source.summed_up_as else Ignoring(source).entry_of
        for each in () if self._spells_ignored else self.found:
            is_dir = all(version.kind == "folder" for version in (each.before, each.after) if version)
            entry = None if git_files.is_in_git(each.path) else entry_of(each.path, is_dir)
            # Whoever names an ignored path wants to see it.
            if entry and not any(entry.rstrip("/") in (asked, *dirs_above(asked)) for asked in self._paths):
                entries[entry].append(each)
        return {entry: found for entry, found in entries.items() if not self._is_only_a_holder(found)}

    @cached_property
    def _spelled(self) -> list[Difference]:
        summed_up = {each.path for found in self._ignored.values() for each in found}
        return [each for each in self.found if each.path not in summed_up]

    @cached_property
    def _named(self) -> set[str]:
        return {change.path for change in self.changes()}

    def _is_only_a_holder(self, found: list[Difference]) -> bool:
        return self._named.isdisjoint(each.path for each in found)

    def _in_git(self) -> Iterator[str]:
        routine: dict[str, Counter[str]] = defaultdict(Counter)
        for path, before, after in self.found:
            if not git_files.is_in_git(path) or path not in self._named:
                continue
            top = git_files.dir_of(path)
            if git_files.is_object(path) or path.startswith(f"{top}/lfs/objects/"):
                routine[top]["objects"] += 1
            elif path in self.git.told or path.startswith((f"{top}/logs/", f"{top}/packed-refs")):
                routine[top]["refs and reflogs"] += 1
            elif git_files.is_note(path) or git_files.is_index(path) or path.endswith(".sample"):
                routine[top]["sample hooks" if path.endswith(".sample") else path[len(top) + 1 :]] += 1
            else:
                yield shown(f"{path}: {'modified' if before and after else 'added' if after else 'deleted'}")
                yield from (f"  {shown(line)}" for line in patch.changed_lines(before, after) if after)
        for top, counts in routine.items():
            named = (name if count == 1 else f"{name} ({plural(count, 'file')})" for name, count in counts.items())
            yield shown(f"{top}: changes to {', '.join(named)}")

    def _beyond_git(self) -> Iterator[str]:
        """A patch knows only files and symlinks, and of their modes only whether the owner may run them."""
        for path, before, after in self._spelled:
            if git_files.is_in_git(path) or path not in self._named:
                continue
            if before and after and before.kind == after.kind:
                if before.mode != after.mode and {before.mode, after.mode} != {0o644, 0o755}:
                    yield f"{path}: mode {before.mode:03o} becomes {after.mode:03o}"
                continue
            for version, verb in ((before, "deleted"), (after, "added")):
                if version and version.kind not in ("file", "link"):
                    yield f"{path}: {'directory' if version.kind == 'folder' else 'special file'} {verb}"


@contextmanager
def reviewing(source: Source, paths: Sequence[str] = (), *, ignored: bool = False) -> Iterator[Review]:
    with source.opened():
        yield Review(source, paths, ignored=ignored)


def _counted(entry: str, found: list[Difference]) -> str:
    counts = Counter(change.status for change in as_changes(found))
    return ", ".join(f"{count:,} {status}" if entry.endswith("/") else status for status, count in counts.items())
