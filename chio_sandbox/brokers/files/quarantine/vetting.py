"""Vets a file that git has finished writing, and gives the host the parts that pass."""

import hashlib
import os
import stat
import zlib
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import sidecars, stacks, upper
from chio_sandbox.brokers.files.quarantine.bases import ref_on_host
from chio_sandbox.brokers.files.quarantine.host_writer import REPOSITORY
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, TABLES, dir_of, is_dir, name_of
from chio_sandbox.guards.git import gitconfig
from chio_sandbox.guards.quarantine import git_config, git_texts
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.kernel import paths

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.quarantine.changes import Changes
    from chio_sandbox.brokers.files.quarantine.reftable_vetting import ReftableVetting
    from chio_sandbox.brokers.files.quarantine.repositories import HostRepository
    from chio_sandbox.brokers.files.quarantine.staging import Staging

_PIECE_BYTES = 1 << 20
_MAX_REF_BYTES = 256 << 20
_MAX_CHANGED_SETTINGS = 1000
_NO_LOOSE_REFS = b"this repository uses the reftable format\n"  # git's stub file at refs/heads


class Vetting:
    def __init__(self, changes: "Changes") -> None:
        self._changes = changes
        self._layer = changes.layer
        self._repositories: dict[tuple[str, str], HostRepository] = {}
        self._staging: Staging | None = None
        self._held_branches: set[str] = set()  # held branches that git has begun to remove
        self._submodule_trees: dict[str, set[str]] = {}  # for each git directory that was searched

    def repository(self, git: str) -> "HostRepository":
        from chio_sandbox.brokers.files.quarantine.repositories import HostRepository

        key = sidecars.common_of(self._layer, git), sidecars.digest_of(self._layer, git)
        if key not in self._repositories:
            self._repositories[key] = HostRepository(self._changes, key[0])
        return self._repositories[key]

    @cached_property
    def reftables(self) -> "ReftableVetting":
        from chio_sandbox.brokers.files.quarantine.reftable_vetting import ReftableVetting

        return ReftableVetting(self._changes)

    def settle(self, path: str, zone: Zone, held: Pinned) -> None:
        if not is_dir(self._layer.on_host(dir_of(path))) or is_dir(self._layer.on_host(path)):
            return
        with host.temporary_chmod(held, stat.S_IRUSR):
            match zone.rule:
                case ZoneRule.OBJECT:
                    self._object(path, held)
                case ZoneRule.PACK:
                    self._pack(path, zone, held)
                case ZoneRule.CONFIG:
                    self._config(path, zone, held)
                case ZoneRule.INDEX:
                    self._staged().settle(path, zone, held)
                case ZoneRule.TABLES:
                    self.reftables.settle(path, zone, held)
                case _:
                    self._text(path, zone, held)

    def remember_refs(self, path: str, zone: Zone) -> None:
        """Remember a ref's objects before it is removed, since git renames a branch by deleting it first."""
        with suppress(OSError):
            named = git_texts.objects_in(sidecars.on_host(self._layer, path, _MAX_REF_BYTES))
            self.repository(zone.git or "").remembered |= named

    def are_packed_refs_held(self, zone: Zone) -> bool:
        """If packed-refs is held, loose refs must stay: git removes those it packed, and the host would lose them."""
        return self._layer.in_layer(f"{sidecars.common_of(self._layer, zone.git or '')}/packed-refs") is not None

    def is_held_branch(self, path: str, zone: Zone) -> bool:
        """Whether this is a held branch. Git deletes a branch to rename it, and the host would lose both names."""
        if path.startswith(f"{zone.git}/refs/heads/") and self._layer.in_layer(path):
            self._held_branches.add(path)
        return path in self._held_branches

    def sees_other_refs(self, zone: Zone) -> bool:
        """Whether the layer overrides refs or the index, so that the worker's git can't tell what the host needs."""
        return any(
            path.endswith(f"/index{SIDECAR}")
            or self._changes.zone(path, "file").rule in (ZoneRule.REF, ZoneRule.TABLES)
            or (path.endswith(TABLES + SIDECAR) and stacks.holds_refs(self._layer, path.removesuffix(SIDECAR)))
            for path, status in self._layer.walk_layer(zone.git or "", skipped="objects")
            if not is_dir(status)
        )

    def is_listed(self, table: str) -> bool:
        """Whether the host's git needs that reftable."""
        return os.fsencode(name_of(table)) in sidecars.on_host(self._layer, f"{dir_of(table)}/tables.list").split()

    def release_removals(self) -> None:
        if self._staging:
            self._staging.release_removals()

    def is_way_to_submodule(self, path: str) -> bool:
        """Whether `path` is or holds a submodule's work tree. The host's git would write through a symlink there."""
        changes = self._changes
        places = [(changes, f"{directory.rstrip('/')}/.git") for directory in paths.ancestors(path)]
        places += [(each, "") for each in changes.run.layers if each.zone("", "folder").git == ""]
        return any(
            paths.is_under(tree, changes.on_host + path) for each, git in places for tree in each.vetting._trees(git)
        )

    def _trees(self, git: str) -> set[str]:
        try:
            self._layer.on_host(git)
        except PermissionError:
            return set()  # unreadable: only a rename over it, which needs it empty, can put a symlink inside
        if git not in self._submodule_trees:
            found, pending = set(), [f"{git}/modules", f"{git}/worktrees"]
            while pending:
                directory = pending.pop()
                for name in self._layer.names_on_host(directory):
                    if name in ("config", "config.worktree"):
                        settings = gitconfig.parse(sidecars.on_host(self._layer, f"{directory}/{name}"), True) or ()
                        found |= {self._tree(directory, value) for key, value in settings if key == "core.worktree"}
                    if name not in ("objects", "refs", "logs", "hooks"):
                        pending.append(f"{directory}/{name}")
            self._submodule_trees[git] = found
        return self._submodule_trees[git]

    def _tree(self, git: str, value: str) -> str:
        return os.path.normpath(os.path.join(self._changes.on_host + git, value))

    def _staged(self) -> "Staging":
        if self._staging is None:
            from chio_sandbox.brokers.files.quarantine.staging import Staging

            self._staging = Staging(self._changes)
        return self._staging

    def _text(self, path: str, zone: Zone, held: Pinned) -> None:
        changes, limit = self._changes, _MAX_REF_BYTES if zone.rule is ZoneRule.REF else MAX_GUARDED_BYTES
        content, present = facts.read_small_file(held, limit), sidecars.on_host(self._layer, path, limit)
        if content == present and self._layer.on_host(path) and zone.rule is not ZoneRule.IGNORE:
            upper.drop(self._layer, path)
            return
        if zone.rule is ZoneRule.REF:
            why = self._unpacks_held_branch(path, zone, content, present)
            if why := why or self.ref_objection(path, zone.git or "", content, present):
                self._hold_ref(path, zone, why)
                return
            if path == f"{zone.git}/HEAD" and not self._layer.on_host(path):
                changes.run.broker.made.note(changes.top + dir_of(path), REPOSITORY)
        elif zone.rule is ZoneRule.POINTER:
            if not self._pointer_passes(path, content, present):
                return
        elif zone.rule is ZoneRule.EXCLUDE:
            if git_texts.patterns_in(content) != git_texts.patterns_in(present):
                return
        elif git_texts.ignores_itself(content) and not git_texts.ignores_itself(present):
            changes.bases.note_root(path, zone, "it would hide itself and other files from git")
            return
        else:
            changes.hand_over(path, content, held.status.st_mode)
            return
        changes.host_writer.write(path, content, held.status.st_mode & 0o666)
        upper.drop(self._layer, path)
        if zone.rule is ZoneRule.REF:
            self._held_branches.discard(path)
            self.release_removals()

    def _unpacks_held_branch(self, path: str, zone: Zone, content: bytes, present: bytes) -> str | None:
        if path != f"{zone.git}/packed-refs":
            return None
        gone = git_texts.refs_named("packed-refs", present, content) - git_texts.refs_named("packed-refs", content, b"")
        held = (name for name in sorted(gone) if self.is_held_branch(f"{zone.git}/{name}", zone))
        return next((f"it drops {name}" for name in held), None)

    def _pointer_passes(self, path: str, content: bytes, present: bytes) -> bool:
        """Whether a git pointer file passes. The user's own may follow a move, but not name another repository."""
        changes = self._changes
        if path == "/.git" and (changes.top == paths.WORKSPACE or present):
            return False
        if not git_texts.pointer_passes(changes.on_host + path, content, [each.on_host for each in changes.run.layers]):
            return False
        if name_of(path).lower() != ".git":
            return sidecars.common_of(self._layer, dir_of(path)) != dir_of(path)
        if not self._layer.on_host(path) or changes.is_workers_own(path):
            changes.run.broker.made.note(changes.top + path, content)
            return True
        return git_texts.lead_alike(content, present)

    def _hold_ref(self, path: str, zone: Zone, why: str) -> None:
        """Hold a ref, and keep its directories in the layer, since the host's git removes empty ref directories."""
        self._changes.bases.note_root(path, zone, why)
        directory = dir_of(path)
        while "/refs/" in dir_of(directory) and (status := self._layer.on_host(directory)):
            with upper.pin_mirror(self._layer, directory) as mirror:
                os.chmod(mirror.path, stat.S_IMODE(status.st_mode))
            directory = dir_of(directory)

    def ref_objection(
        self, path: str, git: str, content: bytes, present: bytes, fellows: Collection[str] = ()
    ) -> str | None:
        """Why the ref file may not pass, or None. `fellows` are the refs that are set in the same update."""
        if (path, content) == (f"{git}/refs/heads", _NO_LOOSE_REFS) and stacks.is_used(self._layer, git):
            return None
        if (named := git_texts.objects_named(path[len(git) + 1 :], content, present)) is None:
            return "it is not as git writes it"
        if rival := self._rival(git, git_texts.refs_named(path[len(git) + 1 :], content, present), fellows):
            return f"git could take it for {rival}"
        if content.startswith(b"ref: "):
            common, name = sidecars.common_of(self._layer, git), content[5:].rstrip()
            is_held = self._layer.in_layer(f"{common}/{os.fsdecode(name)}") or (
                common != git and name in stacks.held_over(self._layer, common)
            )
            if is_held and not ref_on_host(self._layer, common, os.fsdecode(name)):
                return "it leads to a quarantined branch"
        if not named and not present:
            return None
        repository = self.repository(git)
        repository.remembered |= git_texts.objects_in(present) if len(present) < _PIECE_BYTES else set()
        if why := repository.objection(git, named):
            repository.keep_alive(named)
        return why

    def _rival(self, git: str, names: set[str], fellows: Collection[str]) -> str | None:
        """A ref with the same short name as a new one, such as a tag `main`, changes what `git diff main` shows."""
        common = sidecars.common_of(self._layer, git)
        for name in names:
            self._changes.run.broker.host.require_live()
            if not ref_on_host(self._layer, common, name):
                for rival in git_texts.rivals_of(name):
                    if rival in names or rival in fellows or ref_on_host(self._layer, common, rival):
                        return rival
        return None

    def _object(self, path: str, held: Pinned) -> None:
        """Pass a loose object only if it hashes to its name. A false one could alter a reviewed commit."""
        name = "".join(path.split("/")[-2:])
        with self._changes.host_writer.draft(path, 0o444, held) as draft:
            digest, inflater = hashlib.sha1() if len(name) == 40 else hashlib.sha256(), zlib.decompressobj()
            os.lseek(draft.fd, 0, os.SEEK_SET)
            with suppress(zlib.error):
                while not inflater.eof and (piece := inflater.unconsumed_tail or os.read(draft.fd, _PIECE_BYTES)):
                    self._changes.run.broker.host.require_live()
                    digest.update(inflater.decompress(piece, _PIECE_BYTES))
                digest.update(inflater.flush())
            if not inflater.eof or digest.hexdigest() != name:
                return
            draft.commit()
        upper.drop(self._layer, path)

    def _pack(self, path: str, zone: Zone, held: Pinned) -> None:
        """A pack passes together with its index, which git writes last."""
        if not path.endswith(".idx"):
            return
        pack, writer = path.removesuffix(".idx") + ".pack", self._changes.host_writer
        with (
            self._layer.pin_in_layer(pack) as original,
            writer.draft(pack, 0o444, original) as new_pack,
            writer.draft(path, 0o444, held) as new_index,
        ):
            self.repository(zone.git or "").history.require_sound_pack(new_pack.fd, new_index.fd)
            if self._layer.on_host(path):
                writer.remove(path)  # so that an index never sits beside the wrong pack
            new_pack.commit()
            new_index.commit()
        for each in (pack, path):
            upper.drop(self._layer, each)

    def _config(self, path: str, zone: Zone, held: Pinned) -> None:
        changes, layer = self._changes, self._layer
        present = sidecars.on_host(layer, path)
        wanted = git_config.table(facts.read_small_file(held, MAX_GUARDED_BYTES))
        if wanted is None:
            return
        seen, real = git_config.table(changes.shadows.shown(present)), git_config.table(present)
        changed = {
            key: wanted.get(key, ()) for key in {**(seen or {}), **wanted} if wanted.get(key) != (seen or {}).get(key)
        }
        if len(changed) > _MAX_CHANGED_SETTINGS:
            return
        passed = {key: values for key, values in changed.items() if self._setting_passes(path, key, values, real)}
        if passed or not (changed or layer.on_host(path)):
            changes.host_writer.write(path, git_config.edited(present, passed), sidecars.mode_on_host(layer, path))
        kept = {key: ((seen or {}).get(key, ()), values) for key, values in changed.items() if key not in passed}
        if kept != sidecars.held_entries(layer, path):
            sidecars.hold_entries(layer, path, kept)
        changes.bases.note_entries(path, zone, kept)
        changes.shadows.adopt(path)

    def _setting_passes(
        self, path: str, key: bytes, values: tuple[bytes, ...], present: git_config.Table | None
    ) -> bool:
        changes, git = self._changes, dir_of(path)
        changes.run.broker.host.require_live()
        if not changes.zones.policy.holds:
            return True
        if present is None or name_of(path) != "config":  # a work tree's own file overrides what is judged here
            return False
        is_new = git in changes.made_dirs or not present
        if not is_new and git_config.steers_with(key, values, changes.zones.policy.pushing):
            return False
        if key.endswith(b".url") and self._misdirects_submodule(git, key, values, present):
            return False
        return self._is_own_tree(path, key, values, present) or git_config.passes(
            key,
            values,
            present,
            is_new,
            has_branch=lambda name: bool(ref_on_host(self._layer, git, f"refs/heads/{name}")),
        )

    def _misdirects_submodule(self, git: str, key: bytes, urls: tuple[bytes, ...], present: git_config.Table) -> bool:
        """The URL in the settings overrides that in .gitmodules, and a clone's first remote is where it pushes."""
        if key.startswith(b"submodule."):
            return self.repository(git).is_misdirected(git, key[10:-4], b"", urls)
        if git_config.remotes(present):
            return False
        for owner in (directory.rstrip("/") for directory in paths.ancestors(git or "/")):
            if self._changes.zone(owner, "folder").git == owner:
                outer, name, path = owner, git.removeprefix(f"{owner}/modules/"), ""
            elif is_dir(self._layer.on_host(outer := f"{owner}/.git")) and outer != git:
                name, path = "", dir_of(git)[len(owner) + 1 :]
            else:
                continue
            if self.repository(outer).is_misdirected(outer, os.fsencode(name), os.fsencode(path), urls):
                return True
        return False

    def _is_own_tree(self, path: str, key: bytes, values: tuple[bytes, ...], present: git_config.Table) -> bool:
        """Whether this is a new submodule's core.worktree, naming a project directory with no symlink in its path."""
        git = dir_of(path)
        if key != b"core.worktree" or key in present or len(values) != 1 or "/modules/" not in git:
            return False
        value = os.fsdecode(values[0])
        place = self._changes.run.place_of(tree := self._tree(git, value))
        if place is None or not place[1] or os.path.normpath(value) != value or not value.startswith("../"):
            return False
        changes, top = place
        if changes.zone(top, "folder").rule is not ZoneRule.PASSES or not is_dir(changes.layer.on_host(top)):
            return False
        for trees in self._submodule_trees.values():
            trees.add(tree)
        return True
