"""Which commits and files a repository on the host vouches for.

Its refs and reflogs are the user's, or were vetted on their way there. So whatever they lead to is safe to check out.
"""

import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from chio_sandbox.brokers.files import facts
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import renames, sidecars, stacks, upper
from chio_sandbox.brokers.files.quarantine.bases import ref_on_host
from chio_sandbox.brokers.files.quarantine.history import Alteration, GitQueries
from chio_sandbox.brokers.files.quarantine.layer import dir_of, is_dir
from chio_sandbox.guards.git import git_objects
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.guards.quarantine import git_config, git_submodules, git_texts
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.kernel import paths

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.quarantine.changes import Changes

WorkTree = tuple["Changes", str]  # a layer, and a directory in it

SUBMODULE = 0o160000
MAX_REF_BYTES = 256 << 20
_TRUNKS = ("refs/heads/main", "refs/heads/master")
_UNREADABLE = "git can't read its commits"


class HostRepository:
    def __init__(self, changes: "Changes", common: str) -> None:
        run = changes.run
        self._changes = changes
        self._layer = changes.layer
        self.common = common
        self.digest = sidecars.digest_of(changes.layer, common)
        self.history = GitQueries(run.git(), run.new_draft(), self.digest, lambda: run.broker.host.require_live())
        self.remembered: set[bytes] = set()  # what its refs have named during this run
        self._known: set[bytes] | None = None  # the commits among those
        self._kept_alive: set[bytes] = set()
        self._versions: set[Alteration] = set()
        self._first_heads: dict[str, bytes | None] = {}  # each git directory's HEAD, before the worker moved it

    def pin(self) -> Pinned:
        return self._layer.pin_on_host(self.common)

    def objection(self, git: str, names: set[bytes]) -> str | None:
        """Why a ref in the git directory `git` may not name these objects."""
        heads = self.heads(git)
        if not (names := names - self.remembered):
            return None
        try:
            with self.pin() as common:
                found = self.history.commits_among(common.fd, names)
                if None in found.values() or len(found) < len(names):
                    return "it names something that is not a commit here"
                commits = set(filter(None, found.values()))
                # Try without the reflogs first: they reach many commits, and seldom matter.
                for is_thorough in (False, True):
                    altered = self.history.alterations(common.fd, commits, self._commits(common.fd, is_thorough))
                    if (
                        held := next((each for each in altered if not self.passes(git, each, is_thorough)), None)
                    ) is None:
                        break
                else:
                    return f"a commit changes {os.fsdecode(held.path if held else b'')}"
                known, is_held = self._commits(common.fd, False), partial(self.is_held, git)
                # An earlier run may have left another branch checked out.
                heads |= {
                    each
                    for name in _TRUNKS
                    for each in git_texts.objects_in(ref_on_host(self._layer, self.common, name))
                }
                if path := renames.carried_into(self.history, common.fd, commits, known, heads, is_held):
                    return f"a merge could carry a commit into {os.fsdecode(path)}"
        except OSError:
            return _UNREADABLE
        self.remembered |= names
        self._known = (self._known or set()) | commits
        return None

    def keep_alive(self, names: set[bytes]) -> None:
        """Pack a held ref's objects into the layer. No ref on the host reaches them, so `git gc` would prune them."""
        changes, fresh = self._changes, names - self._kept_alive - self.remembered
        with suppress(OSError), self.pin() as common:
            if fresh and self._known:  # a new clone's history can be fetched again
                self._kept_alive |= fresh
                for made in self.history.pack(common.fd, fresh, self._known):
                    path = f"{self.common}/objects/pack/{os.path.basename(made)}"
                    changes.bases.note(path, Zone(ZoneRule.HELD, path, quiet=True))
                    with Pinned(os.open(made, os.O_PATH)) as pinned:
                        upper.copy_in(self._layer, path, pinned, changes.run.broker.host.require_live)

    def is_held(self, git: str, altered: Alteration) -> bool:
        """Whether a worker could not have written that path itself, in any work tree that would check it out."""
        path = "/" + os.fsdecode(altered.path)
        if not paths.is_normal(path):
            return True
        trees = {*self.work_trees(git), *self.work_trees(self.common), (self._changes.run.layers[0], "")}
        for changes, top in trees:
            changes.layer.on_host(top + path)  # raises if an unreadable directory hides the marker files
        zones = (changes.zone(top + path, "link" if stat.S_ISLNK(altered.mode) else "file") for changes, top in trees)
        return any(zone.rule not in (ZoneRule.PASSES, ZoneRule.IGNORE) for zone in zones)

    def vouches_for(self, git: str, altered: Alteration) -> bool:
        """Whether the user has committed exactly this version of the path, or has it in the work tree now."""
        if altered in self._versions:
            return True
        path = "/" + os.fsdecode(altered.path)
        for changes, top in self.work_trees(git):
            if not changes.zones.is_held_by_name(top + path):
                continue
            with suppress(OSError):
                if not changes.layer.on_host(top + path):
                    if not altered.mode:
                        return True
                    continue
                with changes.layer.pin_on_host(top + path) as pinned:
                    if self.is_same(pinned, altered):
                        self._versions.add(altered)
                        return True
        with self.pin() as common:
            self._versions |= self.history.versions(common.fd, self._commits(common.fd, True), altered.path)
        return altered in self._versions

    def is_same(self, pinned: Pinned, altered: Alteration) -> bool:
        mode = pinned.status.st_mode
        if stat.S_ISLNK(mode):
            return altered.mode == stat.S_IFLNK and self.holds(os.readlink(b"", dir_fd=pinned.fd), altered)
        if altered.mode != (0o100755 if mode & stat.S_IXUSR else 0o100644) or not stat.S_ISREG(mode):
            return False
        return self.holds(facts.read_small_file(pinned, MAX_GUARDED_BYTES), altered)

    def holds(self, content: bytes, altered: Alteration) -> bool:
        return altered.object_id in (each.hex().encode() for each in git_objects.ids_of(content))

    def head(self, git: str) -> bytes | None:
        """The commit that the host has checked out."""
        text = ref_on_host(self._layer, git, "HEAD")
        if text.startswith(b"ref: "):
            text = ref_on_host(self._layer, self.common, os.fsdecode(text.removeprefix(b"ref: ")))
        return next(iter(git_texts.objects_in(text)), None)

    def heads(self, git: str) -> set[bytes]:
        """What the host has checked out in a work tree and in the main one, and what it had before this run."""
        now = {each: self.head(each) for each in (git, self.common)}
        self._first_heads = now | self._first_heads
        return set(filter(None, (*now.values(), *self._first_heads.values())))

    def is_misdirected(self, git: str, name: bytes, path: bytes, urls: tuple[bytes, ...]) -> bool:
        """Whether a submodule that the user has committed, known by its name or else its path, gets other URLs."""
        settings = git_config.table(self._changes.shadows.shown(sidecars.on_host(self._layer, f"{self.common}/config")))
        bases = [
            url for key, urls in (settings or {}).items() if re.fullmatch(rb"remote\..+\.url", key) for url in urls
        ]
        bases = bases or [os.fsencode(changes.on_host + top) for changes, top in self.work_trees(git)]
        self.heads(git)
        if (head := self._first_heads[git]) is None:
            return False
        with self.pin() as common:
            modules = git_config.table(self.history.content(common.fd, head, b".gitmodules")) or {}
        return git_submodules.is_misdirected(
            modules, name or git_submodules.name_at(modules, path), urls, bases or [b""]
        )

    def work_trees(self, git: str) -> list[WorkTree]:
        """The work tree of the git directory `git`, as a list that is empty if it is outside the run's layers."""
        on_host = self._changes.on_host + git
        if git != self.common:
            top = os.path.dirname(os.fsdecode(sidecars.on_host(self._layer, f"{git}/gitdir")).rstrip("\n"))
        else:
            settings = git_config.table(sidecars.on_host(self._layer, f"{git}/config")) or {}
            top = os.fsdecode(settings.get(b"core.worktree", (b".." if on_host.endswith("/.git") else b"",))[-1])
        place = self._changes.run.place_of(os.path.normpath(os.path.join(on_host, top))) if top else None
        return [place] if place else []

    def names_in(self, directories: Collection[str]) -> Iterator[bytes]:
        pending = [f"{self.common}/{name}" for name in (*directories, "HEAD", "packed-refs")]
        pending += [
            f"{own}/{name}" for own in self._below(f"{self.common}/worktrees") for name in (*directories, "HEAD")
        ]
        for git in (self.common, *self._below(f"{self.common}/worktrees")):
            yield from stacks.ids_on_host(self._layer, git, with_logs="logs" in directories)
        while pending:
            path = pending.pop()
            if is_dir(self._layer.on_host(path)):
                pending += self._below(path)
            elif self._changes.zone(path, "file").rule is ZoneRule.REF:
                yield from git_texts.objects_in(sidecars.on_host(self._layer, path, MAX_REF_BYTES))

    def passes(self, git: str, altered: Alteration, is_thorough: bool = True) -> bool:
        if altered.mode == SUBMODULE:  # `git submodule update` would check that commit out
            inner = self._submodule(git, altered)
            if inner and inner.has(altered.object_id) and inner.objection(inner.common, {altered.object_id}):
                return False
        if not self.is_held(git, altered) or altered in self._versions:
            return True
        return is_thorough and self.vouches_for(git, altered)

    def has(self, name: bytes) -> bool:
        with self.pin() as common:
            return bool(self.history.commits_among(common.fd, [name]))

    def _submodule(self, git: str, altered: Alteration) -> "HostRepository | None":
        for changes, top in self.work_trees(git):
            pointer = f"{top}/{os.fsdecode(altered.path)}/.git"
            text = os.fsdecode(sidecars.on_host(changes.layer, pointer)).removeprefix("gitdir: ").rstrip("\n")
            place = changes.run.place_of(
                os.path.normpath(os.path.join(changes.on_host + dir_of(pointer), text or ".git"))
            )
            if place and place[0].layer.on_host(f"{place[1]}/objects") and place != (self._changes, self.common):
                return place[0].vetting.repository(place[1])
        return None

    def _commits(self, common: int, is_thorough: bool) -> set[bytes]:
        if self._known is None or is_thorough:
            directories = ("refs", "logs") if is_thorough else ("refs",)
            named = self.remembered | set(self.names_in(directories))
            for changes in self._changes.run.layers:  # a clone of the project is as good as the project
                git = {paths.WORKSPACE: "/.git", OUTSIDE_GIT: ""}.get(changes.top)
                if git is not None and (changes, git) != (self._changes, self.common):
                    named.update(changes.vetting.repository(git).names_in(directories))
            fresh = named - (self._known or set())
            found = self.history.commits_among(common, fresh).values() if fresh else ()
            self._known = (self._known or set()) | set(filter(None, found))
        return self._known

    def _below(self, directory: str) -> list[str]:
        return [f"{directory}/{name}" for name in self._layer.names_on_host(directory)]
