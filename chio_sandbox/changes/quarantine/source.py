"""A quarantine as a source of changes, which are shown and applied as a fork's are."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import sidecars, stacks, upkeep, upper
from chio_sandbox.brokers.files.quarantine.bases import Bases
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, TABLES, Layer, is_dir, is_mark
from chio_sandbox.changes.apply import applying
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import BLANK_DIR, BLANK_FILE, Version
from chio_sandbox.errors import InputError
from chio_sandbox.guards.quarantine import git_config, names
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.guards.quarantine.zones import QuarantinePolicy, Zones
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.policy.git import named_programs
from chio_sandbox.store import build_caches, spare
from chio_sandbox.store.quarantines import QuarantineDir
from chio_sandbox.store.state_dir import StateDir

ID = "quarantine"
# Of an environment, these run as soon as it is active, whatever is imported. So they are spelled out.
_RUNS_AT_ONCE = re.compile(r"/(\.?bin/[^/]+|[^/]+\.pth|(site|user)customize[^/]*(/.*)?|pyvenv\.cfg|activate\.d/.+)\Z")


class QuarantineSource(Source):
    summed_up_as = "installed"

    def __init__(self, state: StateDir, top: str) -> None:
        self._directory = QuarantineDir.of(state.path, top)
        super().__init__(state, top, self._directory.path, ID, "the quarantine")
        self.since = "a run changed it"

    def load(self, stack: ExitStack) -> None:
        self._entries: dict[str, os.stat_result | None] = {}  # None for what is deleted
        self._sidecars: set[str] = set()
        self._tables: dict[str, bytes] = {}  # with the refs that are held over the host's
        if self._directory.top() is None:
            return
        self._layer = layer = Layer(
            self.project, stack.enter_context(Pinned(files.pin_exact(self._directory.upper))).fd
        )
        self._zones = Zones(paths.WORKSPACE, QuarantinePolicy(), layer)
        for path, status in layer.walk_layer("", skipped=names.BYTECODE):
            if not path or self._zone(path, status).rule in (ZoneRule.CACHE, ZoneRule.LOCK):
                continue
            if not is_mark(status):
                if host.kind_of(status.st_mode) != "special":
                    self._entries[path[1:]] = status
            elif path.endswith(TABLES + SIDECAR):
                made = stacks.files_with_held(layer, stacks.git_of(path.removesuffix(SIDECAR)), with_caches=False)
                self._tables |= {each[1:]: content for each, content in made.items()}
            elif path.endswith(SIDECAR):
                self._sidecars.add(path[1:].removesuffix(SIDECAR))
            if not is_dir(status) and not path.endswith(SIDECAR):
                self._entries |= {each: None for each in self._on_host_at(path[1:]) if each not in self._entries}

    def touched(self) -> list[str]:
        return [*self._entries.keys() | self._sidecars | self._tables.keys()]

    def before(self, path: str) -> Version | None:
        return self.now(path)

    def after(self, path: str) -> Version | None:
        if path in self._tables and path not in self._entries:
            return BLANK_FILE.holding(self._tables[path])
        if path in self._sidecars and path not in self._entries:
            held, now = sidecars.held_entries(self._layer, f"/{path}"), self.now(path) or BLANK_FILE
            return now.holding(sidecars.with_held(self._layer, f"/{path}", now.content(), held))
        if path not in self._entries:  # a directory above, which the host has removed
            return BLANK_DIR
        status = self._entries[path]
        return status and Version.on_disk(status, partial(self._pin, path))

    def clashes(self, taken: list[str], force: bool) -> dict[str, str]:
        if not taken:
            return {}
        by_git = named_programs.find(self.workspace, os.path.expanduser("~"), os.environ)
        included = set(map(os.path.realpath, by_git.included))
        for path in filter(self._entries.get, taken):
            is_settings = (
                f"{self.workspace}/{path}" in included or self._zones.of(f"/{path}", "file").rule is ZoneRule.CONFIG
            )
            if is_settings and git_config.without_credentials(now := sidecars.on_host(self._layer, f"/{path}")) != now:
                raise InputError(
                    f"the quarantine would replace all of {path}, and so drop your credentials from it",
                    "apply the other paths by name, then run 'chioctl discard quarantine'",
                )
        bases = Bases(self._layer, self._directory.bases)
        entries, spelt = upkeep.standing(self._layer, bases.read()), {paths.to_wire(f"/{path}") for path in taken}
        found = upkeep.overtaken(bases, entries)
        above = paths.with_ancestors(f"/{path}" for path in taken)
        roots = (root[1:] for root, base in found.items() if root in above and not base.quiet)
        refs = (ref[1:] for ref, _ in upkeep.overtaken_refs(self._layer, [b for b in entries if b.root in spelt], None))
        return {root: "changed" for root in roots if not force or git_files.is_in_git(root)} | dict.fromkeys(
            refs, "changed"
        )

    def entry_of(self, path: str, is_dir: bool) -> str | None:
        """Whatever git ignores, only an environment's bulk is summed up."""
        zone = self._zones.of(f"/{path}", "folder" if is_dir else "file")
        if zone.rule is not ZoneRule.ENVIRONMENT or zone.root == f"/{path}":
            return None
        return None if _RUNS_AT_ONCE.search(f"/{path}") and not is_dir else f"{zone.root[1:]}/"

    @contextmanager
    def held(self, wait: bool = True) -> Iterator[None]:
        self.state.create()
        with self._directory.opened() as use, use.alone() as is_alone:
            if not is_alone:
                raise InputError("the quarantine is in use by a run", "wait for that to end, or see 'chioctl ps'")
            yield

    def applied(self, taken: list[str], is_whole: bool) -> None:
        if self._directory.top() is None:
            return
        with self.opened():
            layer, bases = self._layer, Bases(self._layer, self._directory.bases)
            for path in (f"/{path}" for path in reversed(taken)):
                upper.drop(layer, path + SIDECAR)
                if not is_dir(layer.in_layer(path)) or not layer.on_host(path):
                    upper.drop(layer, path)
            upkeep.drop_unchanged(layer, {f"/{path}" for path in taken})
            roots = paths.with_ancestors(f"/{path}" for path in taken)
            entries = upkeep.standing(layer, bases.read())
            bases.rewrite([bases.restamped(base) if paths.from_wire(base.root) in roots else base for base in entries])

    def discard(self) -> None:
        with self.explained(), spare.released(self.state), self.held():
            if os.path.isdir(self.workspace):
                applying.settle(self)
            upper.remove_dir(self._directory.path)
            build_caches.forget(self.state.path, self.workspace)

    def _zone(self, path: str, status: os.stat_result) -> Zone:
        is_hiding = is_mark(status) and not is_dir(status)
        return self._zones.of(path, host.kind_of(((is_hiding and self._layer.on_host(path)) or status).st_mode))

    def _on_host_at(self, top: str) -> Iterator[str]:
        pending = [top]
        while pending:
            if now := self.now(path := pending.pop()):
                yield path
                pending += [f"{path}/{name}" for name in self.names_now(path)] if now.kind == "folder" else []

    @contextmanager
    def _pin(self, path: str) -> Iterator[Pinned]:
        with (
            self._layer.pin_in_layer(f"/{path}") as pinned,
            host.temporary_chmod(pinned, stat.S_IRUSR if stat.S_ISREG(pinned.status.st_mode) else 0),
        ):
            yield pinned
