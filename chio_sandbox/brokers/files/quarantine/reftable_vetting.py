"""What a worker's reftables mean for the host's. Each ref and reflog is judged as the file for it would be.

The host gets those that pass in a table of our own writing, and never one of the worker's.
"""

import errno
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import sidecars, stacks, upper
from chio_sandbox.guards.git import git_reftable
from chio_sandbox.guards.git.git_objects import Damaged
from chio_sandbox.guards.git.git_reftable import DIRECTORY, LIST, LOG, Stack, Table, Values
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.kernel import paths

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.quarantine.changes import Changes

Entries = dict[bytes, Values]

_MOST_JUDGED_APART = 64  # more are held together, as in a packed list
_MAX_LOG_BYTES = 3000  # git can't compact a record that, with its name, overflows a block of 4 KiB
_OF_A_WORK_TREE = re.compile(rb"[A-Z_]+|refs/(bisect|worktree|rewritten)/[^\0]+")
_NO_TABLES = Stack(b"", lambda name: git_reftable.parse(b""))


class ReftableVetting:
    def __init__(self, changes: "Changes") -> None:
        self._changes = changes
        self._layer = changes.layer
        self._rewritten: set[str] = set()  # the git directories whose tables are all of this run's writing
        self._whys: dict[tuple[str, bytes], str] = {}

    def settle(self, path: str, zone: Zone, held: Pinned) -> None:
        changes, layer, git = self._changes, self._layer, stacks.git_of(path)
        if not stacks.is_used(layer, git) or changes.bases.is_overtaken(path):
            return
        present = stacks.on_host(layer, git) or _NO_TABLES
        try:
            wanted = Stack(facts.read_small_file(held, MAX_GUARDED_BYTES), lambda n: self._table(git, n, present))
            # The worker's git has compacted the host's other tables, so the table that we write replaces them.
            shared = [name for name, table in wanted.tables.items() if table is present.tables.get(name)]
            staying = shared if shared == list(present.tables)[: len(shared)] else []
            self._take(git, zone, present, wanted.entries, staying, is_last_look=False)
        except Damaged:
            changes.bases.note_root(path, zone, "it is not as git writes it, or is too big")
            return
        for each in (path, *(f"{git}/{DIRECTORY}/{name}" for name in (*wanted.tables, *present.tables))):
            upper.drop(layer, each)
        stacks.shown_list(layer, git)

    def look_again(self, path: str, zone: Zone) -> None:
        """Vet the held refs again, since their objects may have reached the host by now."""
        git, writer = stacks.git_of(path), self._changes.host_writer
        if not any(stacks.zone_of(key).rule is ZoneRule.REF for key in stacks.held_over(self._layer, git)):
            return
        writer.create_empty(f"{path}.lock")
        try:
            with stacks.reading():
                present = stacks.on_host(self._layer, git) or _NO_TABLES
                held = {key: values for key, (_, values) in stacks.held_over(self._layer, git).items()}
                self._take(git, zone, present, present.entries | held, list(present.tables), is_last_look=True)
        finally:
            writer.remove(f"{path}.lock")

    def _table(self, git: str, name: str, present: Stack) -> Table:
        self._changes.run.broker.host.require_live()
        path = f"{git}/{DIRECTORY}/{name}"
        if name in present.tables and not self._layer.in_layer(path):
            return present.tables[name]
        try:
            with self._layer.pin(path) as pinned:
                if host.kind_of(pinned.status.st_mode) != "file":
                    raise Damaged
                table = git_reftable.parse(facts.read_small_file(pinned, git_reftable.MAX_BYTES))
        except OSError as failure:
            raise Damaged if failure.errno in (errno.ENOENT, errno.EFBIG) else failure from None
        if table.id_size != stacks.id_size_of(self._layer, git):
            raise Damaged
        return table

    def _take(
        self, git: str, zone: Zone, present: Stack, wanted: Entries, staying: list[str], is_last_look: bool
    ) -> None:
        layer, path = self._layer, f"{git}/{LIST}"
        earlier, changed = stacks.held_over(layer, git), git_reftable.differences(present.entries, wanted)
        # An entry that would overwrite a later change on the host stays held, and the next run sets it aside.
        kept = {key: (earlier[key][0], changed[key]) for key in stacks.overtaken(layer, git, earlier) if key in changed}
        for key, (base, values) in () if is_last_look else earlier.items():
            target = _target_of(key, values)  # the ref there may pass by now, unless git is just renaming it
            if changed.get(key) == values and (target is None or target not in wanted):
                kept[key] = base, values
        for key in earlier.keys() - kept.keys():  # a branch that is renamed while it is held would be lost
            if key.startswith(b"refs/heads/") and changed.get(key) == ():
                kept[key] = present.entries[key], ()
        fresh = {key: values for key, values in changed.items() if key not in kept}
        for key, why in self._objections(git, present.entries, fresh, set(kept)).items():
            kept[key], self._whys[git, key] = (present.entries.get(key, ()), fresh.pop(key)), why
        if fresh or not staying or len(staying) < len(present.tables):
            self._write(git, present, present.entries | fresh, staying)
        sidecars.hold_entries(layer, path, kept)
        if named := sorted(key for key in kept if not stacks.zone_of(key).quiet):
            first = min(named, key=lambda key: not self._whys.get((git, key)))
            why = ": ".join(filter(None, (os.fsdecode(first), self._whys.get((git, first)))))
            self._changes.bases.note_root(path, zone, why + (" and more" if named[1:] else ""))
        self._changes.vetting.release_removals()

    def _objections(self, git: str, present: Entries, fresh: Entries, held: set[bytes]) -> dict[bytes, str]:
        """The keys that may not pass, each with the reason if it needs one."""
        vetting, id_size = self._changes.vetting, stacks.id_size_of(self._layer, git)
        repository, is_anothers = vetting.repository(git), self._is_anothers(git, present)
        repository.heads(git)  # record the HEADs before they move
        is_linked = repository.common != git
        found: dict[bytes, str] = {}
        named: dict[bytes, set[bytes]] = {}
        for key, values in fresh.items():
            zone = stacks.zone_of(key)
            if is_anothers and _OF_A_WORK_TREE.fullmatch(key):
                found[key] = "it belongs to another work tree"
            elif not (zone.rule is ZoneRule.REF if values else zone.removable):
                found[key] = ""
            elif is_linked and values and not _OF_A_WORK_TREE.fullmatch(key.removesuffix(LOG)):
                found[key] = "it would hide the repository's own"  # from a push, though not from `git log`
            elif not _is_fit(key, values, present.get(key, ())):
                found[key] = "it is not as git writes it"
            elif zone.rule is ZoneRule.REF:
                repository.remembered |= stacks.ids_in(key, present.get(key, ()), id_size)
                named[key] = stacks.ids_in(key, values, id_size)
        # Vet all the ids in one query first, which settles most of the per-ref checks below.
        every = set().union(*named.values())
        if len(named) > 1 and (why := repository.objection(git, every)) and len(named) > _MOST_JUDGED_APART:
            repository.keep_alive(every)
            found |= {key: why for key, ids in named.items() if not ids <= repository.remembered}
        fellows = {os.fsdecode(key) for key in named if fresh[key]}
        for key in sorted((key for key in named if fresh[key] and key not in found), key=_heads_last):
            self._changes.run.broker.host.require_live()
            path, (first, *rest) = f"{git}/{stacks.entry_of(key)}", fresh[key]
            if key.endswith(LOG):
                added = set(fresh[key]).difference(present.get(key, ()))
                texts = [b"".join(git_reftable.line_of(record, id_size) for record in added)]
            else:
                texts = [first, *rest]
            target = _target_of(key, fresh[key])
            if target and (target in found or target in held) and target not in present:
                found[key] = "it leads to a quarantined branch"
            elif why := next(filter(None, (vetting.ref_objection(path, git, t, b"", fellows) for t in texts)), None):
                found[key] = why
        return found

    def _is_anothers(self, git: str, present: Entries) -> bool:
        """Whether `git` has the HEAD of a work tree that the run can't write. A guard refuses a loose HEAD there."""
        if b"HEAD" not in present:
            return False
        changes = self._changes
        if trees := changes.vetting.repository(git).work_trees(git):
            return not any(paths.is_under_any(each.on_host + top, changes.run.writable) for each, top in trees)
        return changes.top + git == OUTSIDE_GIT or self._layer.on_host(f"{git}/gitdir") is not None

    def _write(self, git: str, present: Stack, entries: Entries, staying: list[str]) -> None:
        writer, path = self._changes.host_writer, f"{git}/{LIST}"
        if git not in self._rewritten:  # undo and forks then keep every table, which the host's git may compact away
            staying = []
        below = Stack(git_reftable.listing_of(staying), present.tables.__getitem__)
        changes = git_reftable.differences(below.entries, entries)
        start, table = below.table_with(changes, stacks.id_size_of(self._layer, git))
        name, mode = f"{start}-{os.urandom(4).hex()}.ref", sidecars.mode_on_host(self._layer, path)
        replaces = len(staying) < len(present.tables)
        writer.write(f"{git}/{DIRECTORY}/{name}", table, mode, is_synced=replaces)
        writer.write(path, git_reftable.listing_of([*staying, name]), mode, is_synced=replaces)
        self._rewritten.add(git)
        for gone in present.tables.keys() - staying:
            with suppress(OSError):
                writer.remove(f"{git}/{DIRECTORY}/{gone}")


def _target_of(key: bytes, values: Values) -> bytes | None:
    return values[0][5:] if values and values[0].startswith(b"ref: ") and not key.endswith(LOG) else None


def _is_fit(key: bytes, values: Values, present: Values) -> bool:
    """Whether the host's git could still update refs if it had this entry."""
    if key.endswith(LOG):
        return all(len(record) <= _MAX_LOG_BYTES for record in set(values).difference(present))
    target = _target_of(key, values)
    return target is None or stacks.zone_of(target).rule is ZoneRule.REF


def _heads_last(key: bytes) -> bool:
    """Sort key that vets HEADs last, since a HEAD may point to a ref in the same batch."""
    return key.endswith(b"HEAD")
