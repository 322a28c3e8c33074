"""Telling the guard of git's history what this run hides, and keeping what a search has found for later runs."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256

import msgspec

from chio_sandbox.guards.git import gitconfig
from chio_sandbox.guards.git.git_history import Findings, GitHistoryGuard, Unsearchable
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.guards.rules import PathRule
from chio_sandbox.hostfs import git_repository, host_files
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Files
from chio_sandbox.linux.files import write_whole
from chio_sandbox.planning.plan import Plan


def guard(plan: Plan, read_rules: Sequence[PathRule], secrets: Callable[[Files], Iterable[str]]) -> GitHistoryGuard:
    """`secrets` gives the credential files that the run is refused."""
    view, workspace = plan.view, plan.spec.workspace
    is_outside = view.holder_of(OUTSIDE_GIT)
    found = OUTSIDE_GIT if is_outside else view.name_of(os.path.realpath(git_repository.at(workspace).common))
    common = found or f"{paths.WORKSPACE}/.git"

    histories: dict[str, _History | None] = {}

    def history_of(directory: str, files: Files) -> _History | None:
        if directory not in histories:
            tops = set(_tops(view.host_path_of(directory), view.host_path_of(common), workspace))
            stored = _stored_in(directory, list(secrets(files)), files)
            history = _History(plan, read_rules, stored, directory, sorted(tops))
            histories[directory] = history if history.may_hide() else None
        return histories[directory]

    return GitHistoryGuard(common, history_of)


def _stored_in(directory: str, secrets: list[str], files: Files) -> list[str]:
    """Those whose very bytes git has, as after `git rm --cached`. The others cost no search of the history."""
    if not secrets:
        return []
    from chio_sandbox.guards.git.git_objects import Objects, ids_of

    objects = Objects(f"{directory}/objects", files)
    return [path for path in secrets if any(map(objects.has, ids_of(files.content(path))))]


def _tops(directory: str, common: str, workspace: str) -> Iterator[str]:
    """The work trees that a git dir may serve. A submodule's name is its first path, and its settings its last."""
    if paths.is_under(directory, common):
        top, rest = workspace, directory[len(common) :]
    else:
        top, _, rest = f"{directory}/".rpartition("/.git/")
    if "modules/" not in rest:
        yield top
        return
    yield f"{top}/{rest.partition('modules/')[2].replace('/modules/', '/')}".rstrip("/")
    if stated := dict(gitconfig.parse(host_files.read_bytes(f"{directory}/config")) or ()).get("core.worktree"):
        yield os.path.realpath(os.path.join(directory, stated))


class _History:
    def __init__(
        self, plan: Plan, rules: Sequence[PathRule], secrets: list[str], directory: str, tops: list[str]
    ) -> None:
        spec = plan.spec
        self._view, self._rules, self._directory, self._tops = plan.view, rules, directory, tops
        self._readable = spec.granted("read")
        self._private = sorted((*secrets, *(each.resource for each in spec.private)))
        self._failure: Unsearchable | None = None
        self.hides = lru_cache(1 << 16)(self._hides)
        places = [(each.name, each.host) for each in spec.resources if any(paths.overlap(each.host, t) for t in tops)]
        granted = [prefix for prefix in self._readable if any(paths.overlap(prefix, name) for name, _ in places)]
        asked = ascii((self._view.host_path_of(directory), sorted(spec.read_denied), granted, self._private, places))
        self._file = f"{plan.state_directory}/git-history/{sha256(asked.encode()).hexdigest()}"

    def may_hide(self) -> bool:
        return any(self._hiding_places())

    def search(self, files: Files, may_read: Callable[[str], bool]) -> Findings:
        from chio_sandbox.guards.git.git_objects import Damaged
        from chio_sandbox.policy.git.git_search import Search

        def readable_file(relative: str) -> str | None:
            return next((name for name in self._names(relative) if paths.is_normal(name) and may_read(name)), None)

        if self._failure:
            raise self._failure
        found = self._load()
        try:
            if Search(self._directory, files, found, self.hides, lambda: self._present(files), readable_file).run():
                self._save(found)
        except Unsearchable as failure:
            self._failure = failure
            raise
        except (Damaged, PermissionError):
            remedy = "see what 'git fsck' says outside the sandbox"
            raise Unsearchable(
                f"part of the git directory is damaged or unreadable, and may hide a file; {remedy}"
            ) from None
        return found

    def _names(self, relative: str) -> Iterator[str]:
        """What lies in no resource is not hidden by this run: its repository was granted as such."""
        return filter(None, (self._view.name_of(paths.join(top, relative)) for top in self._tops))

    def _hides(self, relative: str) -> bool:
        return any(map(self._is_hidden, self._names(relative)))

    def _is_hidden(self, name: str) -> bool:
        return (
            not any(paths.overlap(name, prefix) for prefix in self._readable)
            or any(paths.is_under(name, prefix) for prefix in self._private)
            or any(rule.covers(name) for rule in self._rules)
        )

    def _hiding_places(self) -> Iterator[str]:
        """Whatever is hidden in the work trees lies beneath one of these."""
        inner = (each.name for each in self._view.resources for top in self._tops if paths.is_under(each.host, top))
        for top in {*filter(None, map(self._view.name_of, self._tops)), *inner}:
            if not paths.is_under_any(top, self._readable):
                yield top
            starts = (*self._private, *(start for rule in self._rules for start in rule.starts))
            yield from (max(top, start, key=len) for start in starts if paths.overlap(top, start))

    def _present(self, files: Files) -> Iterator[tuple[str, str]]:
        for place in set(self._hiding_places()):
            kind = files.kind(place)
            found = files.walk(place) if kind == "folder" else [(place, kind)]
            for path in (path for path, kind in found if kind == "file" and self._is_hidden(path)):
                host_path = self._view.host_path_of(path)
                yield from ((host_path[len(top) + 1 :], path) for top in self._tops if paths.is_under(host_path, top))

    def _load(self) -> Findings:
        with suppress(FileNotFoundError, msgspec.DecodeError), open(self._file, "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=Findings)
        return Findings()

    def _save(self, found: Findings) -> None:
        """Before the worker goes on. Without it, taking a file out of the index would free it for the next run."""
        os.makedirs(os.path.dirname(self._file), mode=0o700, exist_ok=True)
        write_whole(self._file, msgspec.msgpack.encode(found))
