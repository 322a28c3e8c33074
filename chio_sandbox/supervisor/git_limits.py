"""What a run may not do to the repository that it shares with other work trees, or with its fork's original."""

from collections.abc import Iterator

from chio_sandbox.brokers.files.repository import Repository
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Guard
from chio_sandbox.kernel.guards import integrity
from chio_sandbox.kernel.guards.rules import PathRule
from chio_sandbox.kernel.guards.work_trees import OUTSIDE_GIT, OtherWorkTrees, SharedPartsOnly
from chio_sandbox.supervisor import work_trees
from chio_sandbox.supervisor.plan import Plan


def guards(plan: Plan) -> Iterator[Guard]:
    spec, view = plan.spec, plan.view
    found, others = _survey(plan)
    common = found and view.name_of(found.common)
    if spec.fork:
        outside = {OUTSIDE_GIT, *([common] if common and not paths.is_under(common, paths.WORKSPACE) else [])}
        reason = "a fork has no copy of a git folder outside the workspace"
        yield PathRule(integrity.NAME, reason, ("write",), literals=outside)
    if not found or not common:
        return
    writable = [prefix for prefix, operations in spec.grant.items() if "write" in operations]

    def is_held(top: str) -> bool:
        name = view.name_of(top) or "/"
        return not paths.is_under(name, OUTSIDE_GIT) and paths.is_under_any(name, (paths.WORKSPACE, *writable))

    linked = [other for other in others if other.own != other.common]
    if folders := [paths.rebase(other.own, found.common, common) for other in linked if not is_held(other.top)]:
        yield OtherWorkTrees(folders)
    holds_main = any(is_held(other.top) for other in others if other.own == other.common)
    if common == OUTSIDE_GIT and found.own != found.common and not holds_main:
        inside = [each.host for each in view.resources if paths.is_under(each.host, found.common)]
        named = {*spec.grant, *(paths.rebase(host, found.common, common) for host in inside)}
        yield SharedPartsOnly(common, [name for name in named if name.startswith(f"{common}/")])


def looked_for(plan: Plan) -> Iterator[str]:
    """Git checks that each of a repository's work trees is still there."""
    found, others = _survey(plan)
    for each in (*others, *filter(None, [found])):
        yield from (each.top, *paths.ancestors(each.top), *paths.ancestors(each.common))


def _survey(plan: Plan) -> tuple[Repository | None, list[Repository]]:
    found = work_trees.confirmed(plan.spec.workspace)
    return found, list(work_trees.others(found)) if found else []
