"""What the supervisor gives up for good once its other processes have started. git inherits the same limits."""

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from chio_sandbox.errors import SandboxError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import cgroup, files, landlock, process, seccomp
from chio_sandbox.planning.plan import Plan

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.layers import Layers
    from chio_sandbox.confine.backend import Confinement


def confine_supervisor(plan: Plan, fork: "Layers | None", sandbox: "Confinement", output_dirs: Iterable[str]) -> None:
    """Call it before any thread starts: Landlock and seccomp bind one thread and those that it starts later."""
    cgroups = cgroup.own_hierarchy().directories[-1:] if sandbox.has_cgroup else []
    writable = [plan.state_directory, os.devnull, *_changed_resources(plan, fork), *cgroups, *output_dirs]
    try:
        process.forbid_new_privileges()
        landlock.restrict_writing([*writable, *sandbox.writable])
        sandbox.begin()
        seccomp.forbid(sandbox.forbidden)
    except OSError as error:
        raise SandboxError(
            f"the supervisor can't confine itself ({error})", "'chioctl doctor' checks this host"
        ) from None


def can_write(plan: Plan, directory: str) -> bool:
    """Whether the supervisor that `plan` launched has kept the right to write there."""
    return paths.is_under_any(directory, set(_changed_resources(plan, None)))


def _changed_resources(plan: Plan, fork: "Layers | None") -> Iterator[str]:
    """The workspace always counts, since what an earlier run left in its quarantine may pass to it."""
    workspace = plan.spec.workspace
    yield files.by_descriptor(fork.merged) if fork else workspace
    written = [name for name, operations in plan.spec.grant.items() if "write" in operations]
    for resource in plan.view.resources:
        is_written = any(paths.is_under(name, resource.name) or paths.is_under(resource.name, name) for name in written)
        if is_written and not paths.is_under(resource.host, workspace):
            yield resource.directory  # a file may be replaced
