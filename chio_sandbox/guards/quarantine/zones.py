"""The zone of each path in one granted directory. A path here is "" for that directory, or like "/src/app.py"."""

from collections.abc import Collection
from functools import cached_property
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from chio_sandbox.guards.quarantine import names
from chio_sandbox.guards.quarantine.zone import PASSING, Zone, ZoneRule
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Kind

_MAX_REMEMBERED = 4096


class QuarantinePolicy(Struct, frozen=True):
    """What a launch has found on this host. Paths are as grants spell them."""

    holds: bool = True  # if not, every write passes
    hides_credentials: bool = True  # those in git's settings
    named: Collection[str] = ()  # what the user's settings and symlinks have the host run or obey
    endings: Collection[str] = ()  # path suffixes that are run or obeyed, in any work tree
    included: Collection[str] = ()  # files that git's config includes; if not `holds`, only those with credentials
    pushing: Collection[tuple[str, str]] = ()  # the git settings that affect where a push goes


class Marks(Protocol):
    """The files by which a directory is known to be an environment or a repository."""

    def exists(self, path: str) -> bool:
        """Whether `path` exists in the worker's view or on the host."""

    def start_on_host(self, path: str) -> bytes | None:
        """A file's first bytes, or a symlink's target. Empty if there is neither, and None if it is unreadable."""


class Zones:
    def __init__(self, top: str, policy: QuarantinePolicy, marks: Marks | None = None) -> None:
        """`top` is what grants call the directory."""
        self.policy = policy
        self.top = top.rstrip("/")
        self._marks = marks or _NoMarks()
        self._named = frozenset(policy.named)
        self._endings = tuple(f"/{ending}" for ending in policy.endings)
        self._above_named = {directory for path in self._named for directory in paths.ancestors(path)}
        self._above_endings = tuple(
            {directory for path in self._endings for directory in paths.ancestors(path)} - {"/"}
        )
        self._directories: dict[str, Zone] = {}
        self._is_top_environment = False

    def forget(self) -> None:
        """Drop the cached zones, since a marker file may have been added or removed."""
        self._directories.clear()

    def seen_through(self, source: Marks, new: str, old: str) -> "Zones":
        """The zones as they will be once the directory `old` in `source` has moved to `new`."""
        return Zones(self.top, self.policy, _Moved(self._marks, source, new, old))

    def is_held_by_name(self, path: str, kind: Kind = "file") -> bool:
        """Whether the name alone holds `path`. That needs no marker file, so it was true in earlier runs too."""
        return not self._unmarked.of(path, kind).passes

    def is_named(self, path: str) -> bool:
        """Whether the user's settings have the host run or obey it, or a directory that holds it."""
        return any(map(self._is_named, (self.top + path, *paths.ancestors(self.top + path))))

    def _is_named(self, full: str) -> bool:
        return full in self._named or full.endswith(self._endings)

    @cached_property
    def _unmarked(self) -> "Zones":
        return Zones(self.top, self.policy)

    def of(self, path: str, kind: Kind) -> Zone:
        zone = self._of_dir(path) if kind == "folder" else self._below(path, kind)
        if self.policy.holds:
            return zone
        if kind == "file" and self.top + path in self.policy.included:
            return Zone(ZoneRule.CONFIG, path, removable=True)
        return replace(zone, removable=True) if zone.rule is ZoneRule.CONFIG else PASSING

    def _of_dir(self, path: str) -> Zone:
        if (zone := self._directories.get(path)) is None:
            if len(self._directories) > _MAX_REMEMBERED:
                self.forget()
            unknown = [path]
            while unknown[-1] and (above := unknown[-1].rpartition("/")[0]) not in self._directories:
                unknown.append(above)
            for directory in reversed(unknown):
                zone = self._directories[directory] = self._below(directory, "folder") if directory else self._of_top()
        assert zone
        return zone

    def _of_top(self) -> Zone:
        self._is_top_environment = self._is_marked_environment("")
        if self._is_repository(""):
            return Zone(ZoneRule.DATA, git="")
        for directory in reversed((self.top, *paths.ancestors(self.top or "/"))):
            spelt, name = directory.lower(), paths.split(directory)[1].lower()
            is_held = names.is_environment(spelt, name) or names.is_obeyed(spelt, name) or name == ".git"
            if is_held or directory in self._named:
                return Zone(ZoneRule.HELD)
        return PASSING

    def _below(self, path: str, kind: Kind) -> Zone:
        directory, _, name = path.rpartition("/")
        above, full = self._directories.get(directory) or self._of_dir(directory), self.top + path
        spelt, name = full.lower(), name.lower()
        if not above.passes:
            is_bytecode = name == names.BYTECODE and above.rule is ZoneRule.ENVIRONMENT
            if is_bytecode:
                return Zone(ZoneRule.CACHE, path, quiet=True)
            return above if above.root else replace(above, root=path)
        if self._is_named(full):
            return Zone(ZoneRule.HELD, path)
        if kind != "folder" and (full in self._above_named or (kind == "link" and full.endswith(self._above_endings))):
            return Zone(ZoneRule.HELD, path)
        if above.git is not None or name == ".git" or (kind == "folder" and self._is_repository(path)):
            from chio_sandbox.guards.quarantine import git_layout  # slow to load, and only git's users need it

            if above.git is None:
                return git_layout.zone_of_top(path, kind)
            return git_layout.zone_in(above.git, path, kind, self._marks.exists)
        if name == names.BYTECODE and kind == "folder":
            return Zone(ZoneRule.CACHE, path, removable=True, quiet=True)
        if self._is_environment(path, kind, spelt, name):
            return Zone(ZoneRule.ENVIRONMENT, path)
        is_mark = kind != "folder" and name in (names.VIRTUALENV_MARK, "head", names.BYTECODE)
        if names.is_obeyed(spelt, name) or (kind == "link" and names.is_holder(spelt, name)):
            return Zone(ZoneRule.HELD, path)
        if is_mark and (
            name != "head" or path.endswith(names.REPOSITORY_MARK) or self._marks.exists(f"{directory}/refs")
        ):
            return Zone(ZoneRule.HELD, path)
        is_vetted = name == ".gitignore" and kind == "file" and not names.may_ignore_itself(directory)
        return Zone(ZoneRule.IGNORE, path, removable=True) if is_vetted else PASSING

    def _is_environment(self, path: str, kind: Kind, spelt: str, name: str) -> bool:
        if names.is_environment(spelt, name):
            return True
        if self._is_top_environment and path.count("/") == 1 and name in names.ENVIRONMENT_PARTS:
            return True
        if kind != "folder":
            return False
        # The last is a bare repository of a worker's own, whose settings nothing has vetted.
        exists = self._marks.exists
        return self._is_marked_environment(path) or (exists(f"{path}/HEAD") and exists(f"{path}/refs"))

    def _is_marked_environment(self, directory: str) -> bool:
        return any(self._marks.exists(f"{directory}/{mark}") for mark in (names.VIRTUALENV_MARK, names.CONDA_MARK))

    def _is_repository(self, directory: str) -> bool:
        """Git obeys any directory with the right entries. Only the host's HEAD counts, so no worker can sway this."""
        if not directory and self.top.lower().endswith("/.git"):
            return True
        start = self._marks.start_on_host(f"{directory}/HEAD")
        return start is None or names.is_head(start)


class _NoMarks:
    def exists(self, path: str) -> bool:
        return False

    def start_on_host(self, path: str) -> bytes | None:
        return b""


class _Moved(Struct, frozen=True):
    marks: Marks
    source: Marks
    new: str
    old: str

    def exists(self, path: str) -> bool:
        marks, path = self._now(path)
        return marks.exists(path)

    def start_on_host(self, path: str) -> bytes | None:
        marks, path = self._now(path)
        return marks.start_on_host(path)

    def _now(self, path: str) -> tuple[Marks, str]:
        return (self.source, self.old + path[len(self.new) :]) if paths.is_under(path, self.new) else (self.marks, path)
