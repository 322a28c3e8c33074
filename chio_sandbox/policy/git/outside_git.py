"""The git directory of a linked work tree or a submodule, which lies outside the workspace.

It is the only thing that a file in the workspace can add to a grant, so that file's claim is checked first.
"""

import os
from collections.abc import Iterator

from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT, OUTSIDE_TOP
from chio_sandbox.hostfs import git_repository, git_work_trees
from chio_sandbox.hostfs.git_repository import Repository
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens.rights import Rights
from chio_sandbox.policy import workspace
from chio_sandbox.policy.resources import Resources
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.worker_made import WorkerMade
from chio_sandbox.text import quoted, shown

_WORKSPACE_GIT = f"{paths.WORKSPACE}/.git"


class OutsideGit:
    """Declares it in `resources`, if it is sound. `is_named` says that the user chose the workspace."""

    def __init__(self, resources: Resources, home: str, state: StateDir, is_named: bool) -> None:
        self._resources, self._home, self._state = resources, home, state
        root = resources.root
        self._doubt: str | None = None
        self._directory: str | None = None
        self.spellings: tuple[str, ...] = ()  # the host paths at which the worker's git will look for it
        if not os.path.isfile(f"{root}/.git"):
            return
        claimed = git_repository.at(root)
        self._directory = directory = os.path.realpath(claimed.common)
        present = next((each for each in resources.view.resources if each.host == directory), None)
        if paths.is_under(directory, root) or not os.path.isdir(directory):
            return
        if present is None:
            self._doubt = self._doubt_about(root, is_named) or self._obstacle(directory)
            if self._doubt:
                return
            resources.add(OUTSIDE_GIT, directory)
        elif git_work_trees.confirmed(root) is None:  # the user, or a signed grant, has named the directory already
            return
        route = trace(claimed.common)
        is_users_symlink = route.hops and not resources.worker_writable.symlink_on(route)
        self.spellings = (directory, claimed.common) if is_users_symlink else (directory,)

    def added_to(self, grant: Rights, in_fork: bool) -> Rights:
        """It is granted as the workspace's own `.git` is, unless the grant names it. A fork has no copy of it."""
        view = self._resources.view
        if not self._directory or self._doubt or view.name_of(self._directory) != OUTSIDE_GIT:
            return grant
        if any(paths.is_under(prefix, OUTSIDE_GIT) for prefix in grant):
            return grant
        around = [
            paths.rebase(self._directory, each.host, each.name) for each in view.resources if self._holds(each.host)
        ]
        covering = (
            ops for prefix, ops in grant.items() for name in (_WORKSPACE_GIT, *around) if paths.is_under(name, prefix)
        )
        operations = frozenset[str]().union(*covering) - ({"write"} if in_fork else set())
        return {**grant, OUTSIDE_GIT: operations} if operations & {"read", "write"} else grant

    def notices(self, grant: Rights, in_fork: bool) -> Iterator[str]:
        name = self._directory and self._resources.view.name_of(self._directory)
        is_granted = name and paths.is_under_any(name, grant)
        if self._directory and self._doubt and not is_granted and paths.is_under_any(_WORKSPACE_GIT, grant):
            yield (
                f"git won't work here: .git leads to {shown(self._directory)}, but {self._doubt}; "
                f"if that is this project's repository, permit with -w {quoted(self._directory)}"
            )
        elif self.spellings and is_granted and in_fork:
            yield "a fork can only read a git directory outside the workspace; stage and commit after 'chioctl apply'"

    def _holds(self, host: str) -> bool:
        return self._directory is not None and paths.is_under(self._directory, host)

    def _doubt_about(self, top: str, is_named: bool = False) -> str | None:
        pointer, claimed, found = f"{top}/.git", git_repository.at(top), git_work_trees.confirmed(top)
        if found is None:
            return "that directory does not name this work tree as its own ('git worktree repair' fixes a moved one)"
        if os.path.islink(pointer) or self._resources.worker_writable.symlink_on(trace(claimed.common)):
            return "it does so by a symlink that a worker could have made"
        if os.lstat(pointer).st_uid not in (os.geteuid(), os.stat(found.common).st_uid):
            return "another user wrote that pointer"
        if WorkerMade(self._state.path).has(pointer) and (
            is_named or not self._parent_workspace_grants_same_git_dir(found)
        ):
            return "a worker wrote that pointer"
        return None

    def _parent_workspace_grants_same_git_dir(self, found: Repository) -> bool:
        """Whether, without the pointer, the run would have had a workspace further up with the same git directory."""
        parent = paths.split(found.top)[0]
        if os.path.lexists(f"{found.top}/{workspace.FILE_NAME}") or workspace.is_too_wide(parent, self._home):
            return False
        outer = workspace.find(parent, self._home, self._state)
        around = git_work_trees.confirmed(outer)
        return around is not None and paths.is_under(found.common, around.common) and not self._doubt_about(outer)

    def _obstacle(self, directory: str) -> str | None:
        view = self._resources.view
        if workspace.is_too_wide(directory, self._home) or paths.is_under(directory, self._state.path):
            return "that directory is never granted automatically"
        for each in view.resources:
            if paths.is_under(each.name, OUTSIDE_TOP) or paths.is_under(each.host, OUTSIDE_TOP):
                return f"the name {OUTSIDE_TOP} is taken"
            if self._holds(each.host) and each.name != view.outside_name(each.host):
                return f"it lies in the resource {each.name}"
        return None
