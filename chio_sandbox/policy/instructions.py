"""Copying the user's global instruction files for a worker. Nothing else of their directories is touched."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from chio_sandbox.brokers.files.view import View
from chio_sandbox.config.settings import Settings
from chio_sandbox.confine.launch import HomeFile
from chio_sandbox.guards.rules import PathRule
from chio_sandbox.hostfs import host_files
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import globs, paths
from chio_sandbox.linux.files import pin_exact
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.resources import Resources, writable_under

_MAX_BYTES = 1 << 20


def added_to(
    spec: RunSpec, sources: list[Settings], resources: Resources, environ: Mapping[str, str], notices: list[str]
) -> RunSpec:
    """A copy is empty if the user has no such file, or it can't be shown."""
    files = list(spec.home_files)
    named = {place: (source, path) for source in sources for place, path in source.wiring.instructions.items()}
    for place, (source, path) in named.items():
        path = re.sub(r"^\$\{(\w+):-([^}]*)\}", lambda match: environ.get(match[1]) or match[2], path)
        path = source.host_path(path, f"{source.source}: run.instructions").path
        content, fault = _read(path, spec, resources) if os.path.lexists(path) else (b"", None)
        if fault:
            notices.append(f"the agent goes without your instructions in {path}, since {fault}")
        files.append(HomeFile(place, os.fsdecode(content), replaces=True, copy_of=path))
    return replace(spec, home_files=tuple(files))


def _on_host(pattern: str, view: View) -> str:
    """A rule that names a symlink holds for where it leads."""
    top = globs.fixed_dir(pattern) if globs.is_pattern(pattern) else pattern
    return paths.rebase(pattern, top.rstrip("/"), trace(view.host_path_of(top)).real)


def _read(path: str, spec: RunSpec, resources: Resources) -> tuple[bytes, str | None]:
    route, view = trace(path), resources.view
    writable = writable_under(spec)
    if link := writable.symlink_on(route):
        return b"", f"a worker could have made the symlink {link}; put the file itself there"
    names = {name for step in (path, *route.steps) for name in (step, view.name_of(step)) if name}
    is_private = any(paths.is_under(name, each.resource) for name in names for each in spec.private)
    denied = [*spec.read_denied, *(_on_host(each, view) for each in spec.read_denied)]
    if is_private or any(map(PathRule("", "", (), patterns=denied).covers, names)):
        return b"", "your settings restrict reading it"
    if not (os.path.isfile(route.real) and os.access(route.real, os.R_OK)):
        return b"", "that is not a readable file"
    # A worker of another run may swap it for a symlink at any moment.
    content = host_files.read_bytes(route.real, _MAX_BYTES + 1, pin=pin_exact)
    return (b"", f"it is larger than {_MAX_BYTES >> 20} MiB") if len(content) > _MAX_BYTES else (content, None)
