"""What a fleet grant means: it is issued from no project, and each project that it runs in may narrow it."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from chio_sandbox.config.allowances import is_brokered
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import Settings
from chio_sandbox.errors import InputError
from chio_sandbox.guards.git.work_trees import OUTSIDE_GIT
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.fleet import Cap
from chio_sandbox.kernel.tokens.rights import DELEGATE, Rights
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import merging, workspace
from chio_sandbox.policy.git.outside_git import OutsideGit
from chio_sandbox.policy.resources import Resources
from chio_sandbox.policy.sources import SettingsSources

GRANT_BOUNDS = {"expires": "expires", "max_calls": "max_calls", "budget": "budget_cents"}  # a RunSpec's members
_OF_THE_PROJECT = paths.WORKSPACE, OUTSIDE_GIT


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


def with_outside_git(spec: RunSpec) -> RunSpec:
    """Any project may be a linked work tree, so what the grant says of `.git` is signed for that directory too."""
    covering = (ops for name, ops in spec.grant.items() if paths.is_under(f"{paths.WORKSPACE}/.git", name))
    operations = frozenset[str]().union(*covering)
    return replace(spec, grant={**spec.grant, OUTSIDE_GIT: operations}) if operations - {DELEGATE} else spec


def in_project(
    granted: Rights, sources: SettingsSources, resources: Resources, git: OutsideGit, in_fork: bool
) -> Rights:
    """The project's file, trusted or not, and --config can take away from the workspace, and add nothing."""
    inside, of_git = ({name: granted[name] for name in granted if paths.is_under(name, top)} for top in _OF_THE_PROJECT)
    outside = {name: granted[name] for name in granted if not paths.is_under_any(name, _OF_THE_PROJECT)}
    for name in outside:
        if not (is_brokered(name) or resources.view.holder_of(name)):
            raise InputError(
                f"the grant names {name} by its host path, and that lies in this run's own resources",
                "issue one that names it under /workspace, with --allow",
            )
    for file in _of_the_run(sources):
        if file.limits_workspace:
            inside = _within(inside, merging.workspace_grant([file]))
        if named := {
            each.prefix: each.operations for each in file.allowances if paths.is_under(each.prefix, OUTSIDE_GIT)
        }:
            of_git = _within(of_git, named)
    # The name stands only for a directory that a run with no signed grant would get as well.
    left = {**inside, **merging.intersection(of_git, git.added_to(inside, in_fork)), **outside}
    return {name: operations for name, operations in left.items() if operations - {DELEGATE}}


def under_settings(spec: RunSpec, sources: SettingsSources) -> RunSpec:
    """The lowest bound holds, whichever file states it."""
    for file in filter(None, (sources.user, *_of_the_run(sources))):
        spec = capped(spec, file.values, file.source)
    return spec


def capped(spec: RunSpec, values: Mapping[str, Any], origin: str) -> RunSpec:
    for name, member in GRANT_BOUNDS.items():
        present = (spec.budget_cents or 0) if name == "budget" else getattr(spec, member)
        if name in values and (present is None or values[name] < present):
            cap = Cap(math.ceil(values[name]), origin, os.urandom(8).hex())
            lowered: dict[str, Any] = {member: cap.most, "caps": {**spec.caps, name: cap}}
            spec = replace(spec, **lowered)
    return spec


def _of_the_run(sources: SettingsSources) -> Iterator[Settings]:
    own = sources.untrusted.stated if sources.untrusted else sources.local
    return filter(None, (own, sources.chosen, sources.document))


def _within(granted: Rights, allowed: Rights) -> dict[str, frozenset[str]]:
    return dict(merging.intersection(granted, {name: operations | {DELEGATE} for name, operations in allowed.items()}))
