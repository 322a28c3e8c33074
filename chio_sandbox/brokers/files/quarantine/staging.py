"""What a worker's index means for the host's: which entries pass, and which checked-out files pass with them."""

import errno
import os
import stat
from contextlib import suppress
from typing import TYPE_CHECKING

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import sidecars, upper
from chio_sandbox.brokers.files.quarantine.history import Alteration
from chio_sandbox.brokers.files.quarantine.layer import dir_of, is_dir, is_mark, name_of
from chio_sandbox.brokers.files.quarantine.repositories import HostRepository
from chio_sandbox.guards.git import git_index, gitconfig
from chio_sandbox.guards.quarantine import git_config, names
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.quarantine.changes import Changes


class Staging:
    def __init__(self, changes: "Changes") -> None:
        self._changes = changes
        self._layer = changes.layer
        self._unstaged: dict[tuple[str, bytes], bytes | None] = {}  # each with the commit that had it checked out

    def settle(self, path: str, zone: Zone, held: Pinned) -> None:
        changes, layer, git = self._changes, self._layer, dir_of(path)
        repository, status = changes.vetting.repository(git), layer.on_host(path)
        wanted = self._parsed(repository, git, facts.read_small_file(held, sidecars.MAX_INDEX_BYTES)).table
        present = self._parsed(repository, git, sidecars.on_host(layer, path, sidecars.MAX_INDEX_BYTES))
        changed = {name: entries for name, entries in wanted.items() if entries != present.table.get(name)}
        changed |= dict.fromkeys(present.table.keys() - wanted.keys(), ())
        passed, kept, earlier = {}, {}, sidecars.held_entries(layer, path)
        for name, entries in changed.items():
            changes.run.broker.host.require_live()
            before = present.table.get(name, ())
            is_judged = earlier.get(name) == (before, entries)
            if (allowed := before if is_judged else self._allowed(repository, git, name, entries, before)) != before:
                passed[name] = allowed
            if allowed != entries:
                kept[name] = allowed, entries
        if passed or not status:
            content = git_index.edited(present, passed, repository.digest, int(status.st_mtime) if status else 0)
            changes.host_writer.write(path, content, sidecars.mode_on_host(layer, path))
        if kept != earlier:
            sidecars.hold_entries(layer, path, kept)
        changes.bases.note_entries(path, zone, kept)
        changes.shadows.adopt(path)
        for name, entries in passed.items():
            with suppress(OSError):
                self._release(repository, git, name, entries)

    def release_removals(self) -> None:
        """A checkout removes a file before it moves HEAD. The host follows once its own HEAD lacks the file."""
        for (git, name), was in list(self._unstaged.items()):
            repository = self._changes.vetting.repository(git)
            if (head := repository.head(git)) is None or head == was:
                continue
            del self._unstaged[git, name]
            with suppress(OSError), repository.pin() as common:
                if repository.history.has_path(common.fd, head, name):
                    continue
                for changes, path in self._places(repository, git, name):
                    _release_removal(changes, path)

    def _parsed(self, repository: HostRepository, git: str, content: bytes) -> git_index.Index:
        try:
            with suppress(git_index.NeedsExpanding):
                return git_index.parse(content, repository.digest)
            shared = {}
            with self._layer.pin(git) as directory:
                for name, _, _ in self._layer.entries(git, directory):
                    if name.startswith("sharedindex."):
                        with self._layer.pin(f"{git}/{name}") as part:
                            shared[name] = facts.read_small_file(part, sidecars.MAX_INDEX_BYTES)
            with repository.pin() as common:
                return git_index.parse(repository.history.expanded_index(common.fd, content, shared), repository.digest)
        except ValueError:
            raise host.error(errno.EINVAL) from None

    def _allowed(
        self, repository: HostRepository, git: str, name: bytes, entries: tuple[bytes, ...], before: tuple[bytes, ...]
    ) -> tuple[bytes, ...]:
        """What the host's index may have for a path, in place of `entries`."""
        staged = list(map(git_index.entry_of, entries))
        had = {each[:2] for each in map(git_index.entry_of, before)}
        for entry in staged:
            altered = Alteration(name, entry.mode, entry.object_id)
            if stat.S_ISDIR(entry.mode) or (entry[:2] not in had and not repository.passes(git, altered)):
                return before
        if any(each.is_assumed_unchanged or each.is_skipped for each in staged):
            has_same_flags = [each[2:] for each in staged] == [git_index.entry_of(each)[2:] for each in before]
            if not has_same_flags and not self._is_left_out(repository, git, name, staged):
                return git_index.without_flags(entries)
        return entries

    def _is_left_out(
        self, repository: HostRepository, git: str, name: bytes, staged: list[git_index.StagedFile]
    ) -> bool:
        """Whether the user's own sparse checkout omits the file. There git clears skip-worktree if it appears."""
        if any(each.is_assumed_unchanged for each in staged):
            return False
        files = (f"{repository.common}/config", f"{git}/config.worktree")
        settings = {
            k: v for file in files for k, v in (git_config.table(sidecars.on_host(self._layer, file)) or {}).items()
        }
        is_sparse = gitconfig.is_true(os.fsdecode(settings.get(b"core.sparsecheckout", (b"",))[-1]))
        trees = repository.work_trees(git)
        return is_sparse and not any(each.layer.on_host(f"{top}/{os.fsdecode(name)}") for each, top in trees)

    def _release(self, repository: HostRepository, git: str, name: bytes, entries: tuple[bytes, ...]) -> None:
        """Content that the user has committed may be checked out, whatever its name."""
        for changes, path in self._places(repository, git, name):
            if not entries:
                self._unstaged[git, name] = repository.head(git)
                continue
            entry = git_index.entry_of(entries[0])
            altered = Alteration(name, entry.mode, entry.object_id)
            with changes.layer.pin_in_layer(path) as held:
                if (
                    is_mark(held.status)
                    or not repository.is_same(held, altered)
                    or not repository.vouches_for(git, altered)
                ):
                    continue
                if stat.S_ISLNK(held.status.st_mode):
                    continue  # its target would be writable like any source file until the next run
                _make_dirs(changes, dir_of(path))
                content = facts.read_small_file(held, MAX_GUARDED_BYTES)
                if repository.holds(content, altered):
                    if _is_settings(path) or (path != f"/{os.fsdecode(name)}" and not changes.layer.on_host(path)):
                        changes.run.broker.made.note(changes.top + path, content)
                    changes.hand_over(path, content, held.status.st_mode)

    def _places(self, repository: HostRepository, git: str, name: bytes) -> "list[tuple[Changes, str]]":
        """The paths where this run wrote the file in quarantine. A chio.toml counts only if new and below the top."""
        # A worker can commit under any other name, and then put a work tree where that name is held.
        if not self._changes.run.layers[0].zones.is_held_by_name(f"/{os.fsdecode(name)}"):
            return []
        places = [(changes, f"{top}/{os.fsdecode(name)}") for changes, top in repository.work_trees(git)]
        return [
            (changes, path)
            for changes, path in places
            if path in changes.written
            and (zone := changes.zone(path, "file")).git is None
            and zone.rule in (ZoneRule.HELD, ZoneRule.ENVIRONMENT, ZoneRule.IGNORE)
            and not (_is_settings(path) and (path.count("/") == 1 or changes.layer.on_host(path)))
        ]


def _release_removal(changes: "Changes", path: str) -> None:
    layer, hidden = changes.layer, path
    while not layer.in_layer(hidden):  # git has removed the directories that it left empty
        hidden = dir_of(hidden)
    if is_dir(mark := layer.in_layer(hidden)) or not is_mark(mark) or is_dir(layer.on_host(path)):
        return
    changes.host_writer.remove(path)
    while path != hidden and not layer.names_on_host(dir_of(path)):
        changes.host_writer.remove(path := dir_of(path))
    if path == hidden:
        upper.drop(layer, hidden)
    else:
        changes.bases.renew(hidden)


def _is_settings(path: str) -> bool:
    return name_of(path).lower() == names.SETTINGS


def _make_dirs(changes: "Changes", directory: str) -> None:
    missing = []
    while not changes.layer.on_host(directory):
        missing.append(directory)
        directory = dir_of(directory)
    for path in reversed(missing):
        with changes.layer.pin_in_layer(path) as held:
            changes.host_writer.make_dir(path, held.status.st_mode)
        changes.bases.renew(path)
