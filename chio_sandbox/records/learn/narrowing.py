"""From the paths that a run used to a few prefixes. None lies outside the run's own grant."""

import os
import re
from collections import defaultdict
from functools import cached_property

from chio_sandbox.config.allowances import FILE_OPERATIONS, is_brokered
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.records.learn.toml_text import is_spellable
from chio_sandbox.records.learn.usage import ObservedUse
from chio_sandbox.records.verified_runs import PastRun

_MAX_SIBLINGS = 8
_MAX_PREFIXES = 30

# A tool's own directory: which of its files a run needs depends on what the last run left there.
_UNIT = re.compile(
    r"/(\.git|\.hg|\.jj|node_modules|\.venv|site-packages|\.[tn]ox|__pycache__|\.\w+_cache|\.hypothesis)(?=/|\Z)"
)
_BYTECODE = re.compile(r"(.*)/__pycache__(?:/([^/.]+)\.[^/]*pyc[^/]*)?\Z", re.DOTALL)
_COMPANION = re.compile(r"(\.(tmp|lock|new|bak|part)|~|-(journal|wal|shm))\Z")  # named after another file
_WORDS = re.compile(r"([A-Z]?[a-z]{2,}|[A-Z]{2,})([A-Z][a-z]{2,})*[0-9]{0,3}")


class NarrowedGrant:
    def __init__(self, run: PastRun, usage: ObservedUse) -> None:
        self.view, self.scope = run.view, run.scope
        self.needed: dict[str, set[str]] = {"read": set(), "write": set()}
        self.touched: dict[str, set[str]] = {"read": set(), "write": set()}
        self.whole: dict[str, set[str]] = {"read": set(), "write": set()}  # all that lies under these counts as used
        self.reasons: dict[str, str] = {}  # why a prefix is there, where no receipt names it
        self.skips_bytecode = False
        self._usage = usage
        self._granted = {name: ops for name, ops in rights.of_scope(self.scope).items() if not is_brokered(name)}
        asked = map(paths.from_wire, [path for each in run.stated for path in each["asked"]["paths"]][1:])
        self.spellings = {os.path.realpath(typed): typed for typed in asked}
        self._take_changes(compiles=any("compile" in word for word in run.command))
        self._take_reads()
        self._take_lookups()
        for resource, operations in usage.handed_on.items():
            for operation in operations.intersection(FILE_OPERATIONS):
                self._need(operation, resource, "sub-workers are granted it")
        for operation in FILE_OPERATIONS:
            self.needed[operation] = self._few(
                operation, {self._statable(operation, p) for p in self.needed[operation]}
            )

    def is_by_path(self, name: str) -> bool:
        """Whether the worker knew it by its host path, as -r and -w show it."""
        holder = self.view.holder_of(name)
        if holder is None or holder.name == paths.WORKSPACE:
            return False
        return holder.name in (holder.host, f"/host{holder.host}") or any(
            self.view.holder_of(self.view.name_of(real) or "/") == holder for real in self.spellings
        )

    def _take_changes(self, compiles: bool) -> None:
        usage = self._usage
        for path in usage.edited - usage.placed:
            self._use("write", path)
        for path in usage.tested_for_writing:
            self.touched["write"].add(path)
            self._need("write", path, "the run asked whether it may write it")
        for path in usage.placed | usage.removed | usage.moved:
            if not compiles and (path in usage.placed or path in usage.temporary) and _BYTECODE.match(path):
                self.skips_bytecode = True
                self._use("read", path)
                continue
            # The next run finds there what this one left. And a new name may give no more access than the old one.
            for operation in FILE_OPERATIONS:
                self._use(operation, path)
                if path in usage.emptied and path not in usage.placed and not _UNIT.search(path):
                    self.whole[operation].discard(path)
                if path in usage.placed and self._varies(path):
                    self._need(operation, paths.split(path)[0], "it gets files whose names vary")

    def _take_reads(self) -> None:
        for path in self._usage.read:
            self._use("read", path)
            if (cached := _BYTECODE.match(path)) and cached[2]:  # once the source is edited, Python reads that
                self._use("read", f"{cached[1]}/{cached[2]}.py")
            elif path.endswith("/.git/index") and self.scope.covers(tree := path.removesuffix("/.git/index"), "read"):
                self.whole["read"].add(tree)
                self._need("read", tree, "git may read any file whose time has changed")
        for path in self._usage.listed:
            self.touched["read"].add(path)
            self._need("read", path, "the run listed it")
            if _UNIT.search(path):
                self._use("read", path)

    def _take_lookups(self) -> None:
        usage = self._usage
        if not usage.knows_lookups:
            for prefix, operations in self._granted.items():
                self._need("read" if "read" in operations else "write", prefix, "the run may have looked at any of it")
        present = self.needed["read"] | self.needed["write"]
        ways = paths.with_ancestors(present)
        for path in usage.looked_up - {refusal.resource for refusal in usage.refusals}:
            self.touched["read"].add(path)
            if _UNIT.search(path):
                self._use("read", path)
            if path in ways or paths.is_under_any(path, present):
                continue
            # A directory that was only on the way to granted paths shows only while one of those is granted.
            below = (prefix for prefix in self._granted if paths.is_under(prefix, path))
            shown_by = path if self.scope.covers(path) else next(below, path)
            self._need("read" if self.scope.covers(shown_by, "read") else "write", shown_by, "only looked at")

    def _use(self, operation: str, path: str) -> None:
        unit = _UNIT.search(path)
        prefix = path[: unit.end()] if unit and self.scope.covers(path[: unit.end()], operation) else path
        self.touched[operation].add(prefix)
        self.whole[operation].add(prefix)
        self._need(operation, prefix)

    def _need(self, operation: str, prefix: str, reason: str | None = None) -> None:
        if self.scope.covers(prefix, operation):
            self.needed[operation].add(prefix)
            if reason:
                self.reasons.setdefault(prefix, reason)

    def _varies(self, path: str) -> bool:
        """Whether the next run may choose another name. A wrong yes only grants the directory."""
        usage, name = self._usage, paths.split(path)[1]
        if _UNIT.search(path):
            return False
        stem = _COMPANION.sub("", path)
        if stem != path and any(stem in known for known in (usage.placed, usage.edited, usage.read)):
            return stem in usage.placed and self._varies(stem)
        parts = re.findall("[A-Za-z0-9]+", name)
        is_random = any(len(part) >= 6 and not _WORDS.fullmatch(part) for part in parts)
        return path in usage.temporary or is_random or re.search(r"\d{4}|\Atmp\w{6}", name) is not None

    def _statable(self, operation: str, path: str) -> str:
        """The nearest prefix that settings can state. A host path must exist, and can't itself be replaced."""
        usage, by_path = self._usage, self.is_by_path(path)
        if by_path and any(self.view.holder_of(end) == self.view.holder_of(path) for end in self._movers):
            path = self._common_to_moves(operation, path)
        for step in (path, *paths.ancestors(path)):
            if not self.scope.covers(step, operation):
                break
            path = step
            if not is_spellable(step) or "*" in step:
                continue
            host = self.view.host_path_of(step)
            is_fixed = not by_path or (
                os.path.exists(host)
                and not os.path.islink(host)
                and not any(paths.is_under_any(step, names) for names in (usage.placed, usage.removed))
            )
            if is_fixed:
                break
        return path

    @cached_property
    def _movers(self) -> list[str]:
        return paths.outermost(paths.split(end)[0] for end in self._usage.moved)

    def _common_to_moves(self, operation: str, path: str) -> str:
        """Two host paths are two resources, and a rename can't cross from one to the other."""
        ends = [end for end in self._movers if self.view.holder_of(end) == self.view.holder_of(path)]
        common = os.path.commonpath(ends)
        return common if paths.is_under(path, common) and self.scope.covers(common, operation) else path

    def _few(self, operation: str, prefixes: set[str]) -> set[str]:
        """Many siblings become their directory. Then the deepest do, until the list can be read."""
        prefixes = set(paths.outermost(prefixes))
        deepest = max((prefix.count("/") for prefix in prefixes), default=0)
        for is_forced in (False, True):
            for depth in range(deepest, 1, -1):
                if is_forced and len(prefixes) <= _MAX_PREFIXES:
                    break
                siblings = defaultdict(list)
                for prefix in prefixes:
                    if prefix.count("/") == depth:
                        siblings[paths.split(prefix)[0]].append(prefix)
                crowded = [directory for directory, held in siblings.items() if is_forced or len(held) > _MAX_SIBLINGS]
                if directories := {directory for directory in crowded if self.scope.covers(directory, operation)}:
                    prefixes = set(paths.outermost(prefixes | directories))
        return prefixes
