"""Choosing a run's guards, and telling them which places on this host they must protect."""

import os
from collections.abc import Iterable, Iterator
from functools import cache

from chio_sandbox.errors import InputError
from chio_sandbox.guards import integrity, secrets
from chio_sandbox.guards.git.pointers import PointerNotes
from chio_sandbox.guards.git.ref_format import RefFormat
from chio_sandbox.guards.quarantine import zone
from chio_sandbox.guards.rules import KeptSymlinks, PathRule
from chio_sandbox.hostfs import strict_reading
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import globs, paths
from chio_sandbox.kernel.calls import Files, Guard
from chio_sandbox.kernel.tokens.grant_rules import Rule
from chio_sandbox.linux import own_python
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.git import git_limits
from chio_sandbox.policy.guards.secret_symlinks import SymlinkSearch
from chio_sandbox.store.state_dir import chosen_dir, usual_dir
from chio_sandbox.store.worker_made import WorkerMade


class MadeHere:
    """`WorkerMade`, by the names that this run's grant uses."""

    def __init__(self, plan: Plan, made: WorkerMade | None) -> None:
        self._view = plan.view
        self._made = made or WorkerMade(plan.state_directory)

    def note(self, path: str, content: bytes = b"") -> None:
        self._made.note(self._view.host_path_of(path), content)

    def has(self, path: str, content: bytes = b"") -> bool:
        return self._made.has(self._view.host_path_of(path), content)


def build_guards(plan: Plan, marks: WorkerMade | None = None) -> list[Guard]:
    spec, made = plan.spec, MadeHere(plan, marks)
    states = (usual_dir(os.environ), chosen_dir(os.environ))
    hidden = [name for path in plan.hidden if (name := plan.view.name_of(path))]
    guards: list[Guard] = [integrity.IntegrityGuard()]
    if hidden:
        guards.append(PathRule(integrity.NAME, "no worker may see it", ("see", "read", "write"), literals=hidden))
    if obeyed := names_of(plan, (*spec.settings_files, *states)):
        guards.append(PathRule(integrity.NAME, "later runs take their settings from it", ("write",), literals=obeyed))
    if roots := names_of(plan, spec.certificates):
        reason = "SSL_CERT_FILE or SSL_CERT_DIR names it, so it decides which servers get your keys"
        guards.append(PathRule(integrity.NAME, reason, ("write",), literals=roots))
    guards += git_limits.guards(plan)
    if zone.NAME in spec.guards:
        guards.append(RefFormat())
    elif own := [
        n for n in names_of(plan, own_python.installation()) if not (spec.fork and paths.is_under(n, paths.WORKSPACE))
    ]:
        reason = "chio-run loads code from it during the run; install chio-sandbox elsewhere, or keep the quarantine on"
        guards.append(PathRule(integrity.NAME, reason, ("write",), literals=own))
    of_rules = [guard for rule in spec.rules if "invoke" not in rule.deny for guard in _rule_guards(plan, rule)]
    guards += of_rules
    guards += _reading_guards(plan, made, of_rules)
    return [*guards, PointerNotes(made, is_own_held=zone.NAME in spec.guards)]


def workspace_parents(plan: Plan) -> set[str]:
    """The directories in which, and for which, tools look as a matter of routine."""
    view = plan.view
    directories = {*paths.ancestors(plan.spec.workspace), *git_limits.looked_for(plan)}
    return {view.name_of(directory) or view.outside_name(directory) for directory in directories}


def _kept_symlinks(plan: Plan, name: str, host_paths: Iterable[str]) -> Iterator[Guard]:
    if kept := {link for path in host_paths for hop in trace(path).hops if (link := plan.view.name_of(hop))}:
        yield KeptSymlinks(name, kept)


def _rule_guards(plan: Plan, rule: Rule) -> Iterator[Guard]:
    """A rule holds under every name of what it names: through a symlink, and in each resource that shows it."""
    view = plan.view
    named = [view.host_path_of(path) for path in rule.paths if "*" not in path and "?" not in path]
    literals = names_of(plan, named)
    patterns = list(rule.paths)
    for pattern in filter(globs.is_pattern, rule.paths):
        directory = globs.fixed_dir(pattern)
        named.append(view.host_path_of(directory))
        route = trace(named[-1])
        require_open(plan, [route.real])
        literals += filter(None, map(view.name_of, route.hops))
        on_host = paths.rebase(pattern, directory.rstrip("/"), route.real)
        if "read" in rule.deny and plan.spec.system and rule.origin == plan.spec.system.file:
            shown = (*plan.runtime.directories, *plan.runtime.files)  # which --runtime and PATH let a user choose
            named += [top for top in shown if list(globs.remainders(on_host, trace(top).real))]
        patterns += [each.name + rest for each in view.resources for rest in globs.remainders(on_host, each.host)]
    reason = f"the rule {rule.name} denies it"
    guard = PathRule(rule.name, reason, rule.deny, literals=literals, patterns=dict.fromkeys(patterns))
    if "read" in rule.deny:
        _require_out_of_runtime(plan, rule, [trace(path).real for path in named])
    yield guard
    yield from _kept_symlinks(plan, rule.name, named)


def _require_out_of_runtime(plan: Plan, rule: Rule, host_paths: list[str]) -> None:
    """No call there comes to a guard. The plan leaves out what a rule names outright, but can't follow a pattern."""
    for path in host_paths:
        if plan.runtime.covers(path) and plan.view.name_of(path) is None and os.path.lexists(path):
            raise InputError(
                f"{rule.origin}: the rule {rule.name} can't hold in {path}, which is part of the read-only runtime",
                "name the files or directories there without a pattern, and they are left out of it",
            )


def _reading_guards(plan: Plan, made: MadeHere, of_rules: list[Guard]) -> Iterator[Guard]:
    """The secrets guard, and the guard of git's history if the run hides anything."""
    spec, suspects = plan.spec, set[str]()
    if secrets.NAME in spec.guards:
        search = SymlinkSearch(plan.view, spec.project_dirs)
        opened = {each.path: each.operations for each in spec.openings if not spec.keeps_on(secrets.NAME)}
        yield (guard := secrets.SecretsGuard(search, made, opened))
        suspects = set(search.suspects)

    def refused(files: Files) -> Iterable[str]:
        return guard.refused_among(sorted(suspects), files) if suspects else ()

    reading = [each for each in of_rules if isinstance(each, PathRule) and each.judges_reads]
    readable = spec.granted("read")
    if suspects or reading or spec.private or not all(paths.is_under_any(r.name, readable) for r in spec.resources):
        from chio_sandbox.policy.git import hidden_history

        yield hidden_history.guard(plan, reading, refused)


def names_of(plan: Plan, host_paths: Iterable[str]) -> list[str]:
    """What grants call these paths, the symlinks on the way to them, and the resources that lie under them."""
    is_symlink = cache(os.path.islink)  # most paths start alike
    routes = [trace(path, is_symlink) for path in host_paths]
    require_open(plan, (route.real for route in routes))
    steps = {step for route in routes for step in route.steps}
    steps |= {each.host for each in plan.view.resources for route in routes if paths.is_under(each.host, route.real)}
    return sorted(name for step in steps if (name := plan.view.name_of(step)))


def require_open(plan: Plan, host_paths: Iterable[str]) -> None:
    """A directory that a worker has made unreadable would hide a symlink in it, and so that symlink's target."""
    writable = plan.spec.worker_writable.plus(*(each.host for each in plan.view.resources))
    for path in host_paths:
        if writable.covers(path):
            strict_reading.status_of(path)
