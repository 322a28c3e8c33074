"""What a person could add to a live run so that a call passes: for `chioctl why`, outside and inside the sandbox."""

import os
from collections.abc import Iterator

from chio_sandbox.brokers.files.view import View
from chio_sandbox.config import allowances
from chio_sandbox.confine.launch import HOME
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.supervisor.session import Authority
from chio_sandbox.supervisor.tally import RefusedPath
from chio_sandbox.text import quoted, shown

_MAX_LISTED = 20


def flag_for(view: View, refusal: RefusedPath, may_look: bool = True) -> str | None:
    """The option of `chioctl allow`, if there is one. With `may_look`, it tells whether the path exists."""
    resource = refusal.path or ""
    if refusal.term == "budget":
        return "--budget USD"
    if refusal.term != "scope" or not resource or resource.endswith(":0"):
        return None
    if refusal.operation in allowances.FILE_OPERATIONS:
        path = view.host_path_of(resource)
        path = paths.split(path)[0] if may_look and not os.path.lexists(path) else path
        return f"{'-w' if refusal.writes else '-r'} {quoted(path)}"
    resource = refusal.needs or resource
    return allowances.flag_for(resource) if paths.is_under_any(resource, ("/net", "/credentials")) else None


def for_the_worker(authority: Authority, target: str | None, cwd: str) -> Iterator[str]:
    """It tells nothing of the host, not even whether a name outside the grant exists."""
    kernel, view = authority.kernel, authority.plan.view
    if target is None:
        refusals = [
            each
            for each in authority.tally.refusals.values()
            if each.operation not in allowances.FILE_OPERATIONS
            or (each.path and kernel.sees(each.path) and not kernel.judge.scope.covers(each.path, each.operation))
        ]
    else:
        refusals = list(_would_be_refused(authority, target, cwd))
    wanted = [(each, flag) for each in refusals if (flag := flag_for(view, each, may_look=target is None))][
        -_MAX_LISTED:
    ]
    for each, flag in wanted:
        what = each.path or ""
        if each.operation in allowances.FILE_OPERATIONS and _is_renamed(view, what):
            flag = f"{flag.split()[0]} PATH, with the path that {what} has on the host"
        elif each.operation in allowances.FILE_OPERATIONS:
            what = view.host_path_of(what)
        how = f"ask the user to run, outside the sandbox: chioctl allow {authority.run} {flag}"
        how = "a sub-worker has only what its coordinator passed on" if authority.plan.spec.parent_run else how
        yield shown(f"{each.operation} {what}: {each.reason}; {how}")
    if target is None:
        yield "A path outside the grant looks as if it did not exist. To ask about one: chioctl why PATH"
    elif not wanted:
        yield shown(f"the grant covers {target}; a guard or a rule may still refuse it")


def _would_be_refused(authority: Authority, target: str, cwd: str) -> Iterator[RefusedPath]:
    plan, scope = authority.plan, authority.kernel.judge.scope
    if target.startswith("/net/"):
        resource = allowances.any_resource(target)
        for right in rights.each({resource: frozenset({"connect"})}):
            if not any(map(right.lies_within, scope.permits)):
                yield RefusedPath(resource, "kernel", "outside the grant", "scope", "connect")
                return
        return
    if not (path := paths.normalise(target if target.startswith("/") else f"{cwd}/{target}")):
        raise InputError(f"{target[:80]!r} is not a path", "write it like ../data or /net/pypi.org")
    path = paths.rebase(path, HOME, plan.host_home) if paths.is_under(path, HOME) else path
    name = path if plan.view.holder_of(path) else plan.view.name_of(path) or plan.view.outside_name(path)
    if name != path and _is_renamed(plan.view, name):  # or a worker could confirm a guess at its host path
        name = plan.view.outside_name(path)
    for access in allowances.FILE_OPERATIONS:
        if not scope.covers(name, access):
            yield RefusedPath(name, "kernel", "outside the grant", "scope", access)


def _is_renamed(view: View, name: str) -> bool:
    """Whether it lies in a named resource that the worker doesn't see at its host path too."""
    at_home = [path for path, entry in view.entries() if entry.resource and entry.resource.host == path]
    return bool(view.holder_of(name)) and not paths.is_under_any(view.host_path_of(name), at_home)
