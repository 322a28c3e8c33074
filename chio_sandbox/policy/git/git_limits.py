"""What a run may not do to the repository that it shares with other work trees, or with its fork's original."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from chio_sandbox.guards import integrity
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT, OtherWorkTrees, SharedPartsOnly
from chio_sandbox.guards.rules import PathRule
from chio_sandbox.hostfs import git_repository, git_settings, git_work_trees, strict_reading
from chio_sandbox.hostfs.git_repository import Repository
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Guard
from chio_sandbox.planning.plan import Plan
from chio_sandbox.store.worker_made import WorkerMade, is_gone


def guards(plan: Plan) -> Iterator[Guard]:
    """A worker can keep a repository from being confirmed, so that only ever lifts a limit."""
    spec, view = plan.spec, plan.view
    found = _repository(plan)
    common = view.name_of(found.common)
    if spec.fork:
        outside = {OUTSIDE_GIT, *([common] if common and not paths.is_under(common, paths.WORKSPACE) else [])}
        reason = "a fork has no copy of a git directory outside the workspace"
        yield PathRule(integrity.NAME, reason, ("write",), literals=outside)
    if not common:
        return
    writable = spec.granted("write")

    def is_in_grant(top: str) -> bool:
        name = view.name_of(top) or "/"
        return not paths.is_under(name, OUTSIDE_GIT) and paths.is_under_any(name, (paths.WORKSPACE, *writable))

    def is_foreign(own: str) -> bool:
        top, name = paths.split(os.path.join(own, git_repository.line_in(f"{own}/gitdir")))
        return name != ".git" or not (is_in_grant(os.path.realpath(top)) or is_gone(f"{top}/.git"))

    linked = [own for own in strict_reading.paths_in(f"{found.common}/worktrees") if own != found.own]
    if directories := [paths.rebase(own, found.common, common) for own in linked if is_foreign(own)]:
        yield OtherWorkTrees(directories)
    mains = (other.top for other in git_work_trees.others(found) if other.own == other.common)
    if common == OUTSIDE_GIT and found.own != found.common and not any(map(is_in_grant, mains)):
        inside = [each.host for each in view.resources if paths.is_under(each.host, found.common)]
        named = {*spec.grant, *(paths.rebase(host, found.common, common) for host in inside)}
        yield SharedPartsOnly(common, [name for name in named if name.startswith(f"{common}/")])


def looked_for(plan: Plan) -> Iterator[str]:
    """Git checks that each of a repository's work trees is still there."""
    found = git_work_trees.confirmed(plan.spec.workspace)
    for each in (*git_work_trees.others(found), found) if found else ():
        yield from (each.top, *paths.ancestors(each.top), *paths.ancestors(each.common))


def _repository(plan: Plan) -> Repository:
    top = plan.spec.workspace
    found, pointer = git_settings.claimed(top), f"{top}/.git"
    is_suspect = os.path.isfile(pointer) and (
        not git_repository.line_in(pointer) or WorkerMade(plan.state_directory).has(pointer)
    )
    if is_suspect and not git_work_trees.confirmed(top):
        fault = "does not point to a repository that links back to it, and a worker may have changed it"
        remedy = "remove it, or run 'git worktree repair' or 'git submodule update' in the main checkout"
        raise strict_reading.unreadable(pointer, fault, remedy)
    # A grant that was issued earlier keeps its git directory, whatever the files say now.
    return replace(
        found, common=next((each.host for each in plan.view.resources if each.name == OUTSIDE_GIT), found.common)
    )
