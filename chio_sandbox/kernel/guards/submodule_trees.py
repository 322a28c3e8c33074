"""Where submodules' settings say that their work trees are. The host's git would follow a link on the way there."""

import re
from collections.abc import Iterator

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Files
from chio_sandbox.kernel.expressions import compile_late
from chio_sandbox.kernel.guards import gitconfig
from chio_sandbox.kernel.guards.work_trees import OUTSIDE_GIT

_UP_THEN_DOWN = compile_late(r"(\.\./)++((?!\.\.?(/|\Z))[^/]++/?)++")
_OF_SUBMODULE = compile_late(r"(/worktrees/[^/]+)?/modules/")
_CONFIGS = ("/config", "/config.worktree")


class SubmoduleTrees:
    def __init__(self, workspace_on_host: str, git_on_host: str | None) -> None:
        self._workspace_on_host = workspace_on_host
        self._git_on_host = git_on_host
        self._searched: set[str] = set()
        self._configs: dict[str, set[str]] = {}  # for each path on the way to a work tree, the files that said so

    def tree(self, folder: str, value: str) -> str | None:
        """Where core.worktree in `folder` leads, if that is beside the `.git` that holds it, or in the workspace."""
        if not _UP_THEN_DOWN.fullmatch(value):
            return None
        if self._git_on_host and paths.is_under(folder, OUTSIDE_GIT):
            if not _OF_SUBMODULE.match(folder, len(OUTSIDE_GIT)):
                return None  # the settings at the top are the main checkout's too
            owner = paths.WORKSPACE
            on_host = paths.normalise(f"{paths.rebase(folder, OUTSIDE_GIT, self._git_on_host)}/{value}") or "/"
            is_inside = paths.is_under(on_host, self._workspace_on_host)
            tree = paths.rebase(on_host, self._workspace_on_host, owner) if is_inside else None
        elif found := re.match(r"(.*?)/\.git/(worktrees/[^/]+/)?modules/", folder):
            owner, tree = found[1], paths.normalise(f"{folder}/{value}")
        else:
            return None
        return tree if tree and tree.startswith(f"{owner}/") and "/.git/" not in f"{tree.lower()}/" else None

    def note(self, config: str, tree: str) -> None:
        for step in (tree, *paths.ancestors(tree)):
            self._configs.setdefault(step, set()).add(config)

    def is_on_the_way(self, path: str, files: Files) -> bool:
        """Each git folder above the path is searched once, when a link is first made beneath it."""
        above = [paths.join(folder, ".git") for folder in paths.ancestors(path) if folder != "/"]
        for git_folder in (*above, *([OUTSIDE_GIT] if self._git_on_host else [])):
            if git_folder not in self._searched and not _is_behind_shut_folder(git_folder, files):
                self._search(git_folder, files)
                self._searched.add(git_folder)
        configs = self._configs.get(path, ())
        return any(paths.is_under(tree, path) for config in configs for tree in self._trees_in(config, files))

    def _search(self, git_folder: str, files: Files) -> None:
        for holder in (f"{git_folder}/modules", f"{git_folder}/worktrees"):
            if files.kind(git_folder) == "folder" and files.kind(holder) == "folder":
                for config in (path for path, _ in files.walk(holder) if path.endswith(_CONFIGS)):
                    for tree in self._trees_in(config, files):
                        self.note(config, tree)

    def _trees_in(self, config: str, files: Files) -> Iterator[str]:
        if files.kind(config) == "file":
            for key, value in gitconfig.parse(files.content(config), skip_odd_lines=True) or ():
                if key == "core.worktree" and (tree := self.tree(paths.split(config)[0], value)):
                    yield tree


def _is_behind_shut_folder(git_folder: str, files: Files) -> bool:
    """A link gets there only if a rename replaces that folder, which is then empty. A shut `.git` doesn't count."""
    try:
        files.kind(git_folder)
    except PermissionError:
        return True
    return False
