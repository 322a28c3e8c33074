"""Which directory of the state directory a run's cache starts from. The name says who may share it."""

import os
from hashlib import sha256

from chio_sandbox.kernel import paths
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.store import build_caches


def of_downloads(state_directory: str, spec: RunSpec, layer: str) -> str:
    return f"{state_directory}/packages/{_name((layer, spec.workspace, spec.cwd, readable(spec), hidden(spec)))}"


def of_builds(state_directory: str, spec: RunSpec, layer: str) -> str:
    """A fork has the project's until it has built something."""
    own = for_builds(state_directory, spec, layer, spec.fork)
    return own if not spec.fork or os.path.isdir(own) else for_builds(state_directory, spec, layer, None)


def for_builds(state_directory: str, spec: RunSpec, layer: str, fork: str | None) -> str:
    """All of a run's authority counts, but for where in the workspace it may write."""
    authority = (
        readable(spec),
        sorted((prefix, sorted(spec.grant[prefix])) for prefix in spec.grant if not _is_in_workspace(prefix)),
        sorted((sorted(rule.deny), rule.paths) for rule in spec.rules),
        sorted((each.path, sorted(each.operations)) for each in spec.openings),
        sorted(spec.variables),
        spec.backend,  # root's worker is another user in each
        sorted((name, sorted(tools)) for name, tools in spec.profiles.items()),
        *sorted(spec.program_lists.items()),
        (spec.resources, spec.runtime, spec.guards, spec.private, spec.profile_names, sorted(spec.gate.items())),
        "a sub-worker" if spec.parent_run else (spec.agent, spec.token and spec.token["id"]),
    )
    return f"{build_caches.dir_of(state_directory, spec.workspace, fork)}/{os.path.basename(layer)}-{_name(authority)}"


def readable(spec: RunSpec) -> list[str]:
    """The outermost parts of the workspace that the grant lets it read."""
    return paths.outermost(filter(_is_in_workspace, spec.granted("read")))


def hidden(spec: RunSpec) -> tuple[str, ...]:
    """The patterns of what it may not read there all the same."""
    return tuple(sorted({*spec.read_denied, *(each.resource for each in spec.private)}))


def _is_in_workspace(prefix: str) -> bool:
    return paths.is_under(prefix, paths.WORKSPACE)


def _name(subject: object) -> str:
    return sha256(ascii(subject).encode()).hexdigest()[:24]
