"""What a fleet grant means: it is issued from no project, and each project that it runs in may narrow it."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from msgspec.structs import replace

from chio_sandbox.config.allowances import is_brokered
from chio_sandbox.config.options import RunOptions
from chio_sandbox.errors import InputError
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens.rights import DELEGATE, Rights
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import merging, workspace
from chio_sandbox.policy.resources import Resources
from chio_sandbox.policy.sources import SettingsSources


@contextmanager
def in_no_project(options: RunOptions) -> Iterator[RunOptions]:
    """With an empty workspace, so that nothing of the issuer's project, such as a freed secret, is signed."""
    if options.in_fork:
        raise InputError("a fleet grant holds in every project and fork", "leave the fork out")
    with tempfile.TemporaryDirectory(prefix="chio-") as empty:
        yield replace(options, workspace=empty)


def require_real_paths(spec: RunSpec, options: RunOptions) -> None:
    """Other machines get the path that is signed, and a symlink in the issuer's project may have come with a clone."""
    declared = (os.path.expanduser(each.partition("=")[2]) for each in options.resource)
    for typed in (*spec.others_as_typed, *map(os.path.abspath, declared)):
        if (real := os.path.realpath(typed)) != typed:
            raise InputError(f"{typed} leads to {real} by a symlink", "give a fleet grant the real path")


def notices_of_issue(cwd: str, home: str) -> Iterator[str]:
    try:
        file = f"{workspace.find(cwd, home)}/{workspace.FILE_NAME}"
    except InputError:  # this is no project
        return
    if os.path.lexists(file):
        yield f"{file} binds only runs in its own project; to put its rules in the grant, give it with --config"


def in_project(granted: Rights, sources: SettingsSources, resources: Resources, notices: list[str]) -> Rights:
    """The project's file, trusted or not, and --config can take away from the workspace, and add nothing."""
    inside: Rights = {name: operations for name, operations in granted.items() if paths.is_under(name, paths.WORKSPACE)}
    outside: Mapping[str, frozenset[str]] = {name: granted[name] for name in granted if name not in inside}
    for name in outside:
        if not (is_brokered(name) or resources.view.holder_of(name)):
            raise InputError(
                f"the grant names {name} by its host path, and that lies in this run's own resources",
                "issue one that names it under /workspace, with --allow",
            )
    for file in (sources.untrusted.stated if sources.untrusted else sources.local, sources.chosen):
        if file and file.limits_workspace:
            allowed = {name: operations | {DELEGATE} for name, operations in merging.workspace_grant([file]).items()}
            inside = merging.intersection(inside, allowed)
        if file and (caps := [name for name in ("budget", "max_calls") if name in file.values]):
            notices.append(f"{file.source}: a fleet grant's own caps hold in place of its {' and '.join(caps)}")
    if resources.view.holder_of(OUTSIDE_GIT):
        notices.append("git won't work here: a fleet grant leaves out a git directory outside the project; use a clone")
    return {name: operations for name, operations in {**inside, **outside}.items() if operations - {DELEGATE}}
