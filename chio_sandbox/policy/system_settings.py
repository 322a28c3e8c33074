"""Binding a run or a grant by the system-wide settings.

What the user typed, or what is signed already, is refused if it goes beyond them. A default, or a value from a file,
is lowered, as is a run's part of a fleet grant. The kernel checks each call as well
(`kernel/system_limits.py`).
"""

import os
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from chio_sandbox.config import system_file, units
from chio_sandbox.config.options import RunOptions, flag
from chio_sandbox.config.settings import SIGNED_IN, Settings
from chio_sandbox.errors import InputError
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.guards.git.work_trees import OUTSIDE_TOP
from chio_sandbox.kernel import fleet, network, paths
from chio_sandbox.kernel.profiles import VERDICTS
from chio_sandbox.kernel.system_limits import SystemLimits
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import merging
from chio_sandbox.policy.grants.fleet_grants import GRANT_BOUNDS, capped
from chio_sandbox.policy.resources import Resources
from chio_sandbox.policy.rule_paths import RulePaths
from chio_sandbox.policy.sources import SettingsSources

_OPTION_OF = {"instructions": "read"}  # it shows a file of the host's too
_REMEDY = "only an administrator can change that"


def bound(
    spec: RunSpec, path: str, options: RunOptions, sources: SettingsSources, resources: Resources, notices: list[str]
) -> RunSpec:
    if (found := system_file.read(path, sources.typed.home)) is None:
        return spec
    system, stated = found
    _require_allowed(system, _options_used(options, sources, spec))
    _require_permitted(system, spec.grant)
    for guard in sorted(set(GUARD_NAMES) - set(spec.guards)):
        _require_optional(system, guard)
    if "budget" in system.ceilings and (spec.home or "").endswith(SIGNED_IN):
        raise InputError(f"{_ceiling(system, 'budget')}, and no budget bounds an agent that signs in", "use an API key")
    for key, value in stated.labels.items():
        if sources.typed.labels.get(key, value) != value:
            raise InputError(f"{options.label('labels')}: {path} fixes {key} as {value}", "use another key")
    checker = RulePaths(resources.view)
    rules = [resources.named_rule(checker.expanded(rule, is_new=False)) for rule in stated.rules]
    return replace(
        _under_ceilings(spec, system, options, sources, notices),
        system=system,
        gate={**spec.gate, **dict(_stricter_gate(spec, system, options, sources.typed))},
        rules=tuple(dict.fromkeys((*rules, *spec.rules))),
        labels={**spec.labels, **stated.labels},
        settings_files=(*spec.settings_files, paths.split(path)[0], path),
    )


def require_addable(
    system: SystemLimits, options: RunOptions, grant: rights.Rights, cents_in_all: int, defined: Iterable[str] = ()
) -> None:
    """For a further grant to a live run. The ceiling is on all the money that the run has been given."""
    _require_allowed(system, [*((name, options.label(name)) for name in options.given()), *_implied_by(grant)])
    _require_allowed(system, (("credentials", f"defining the credential {name}") for name in defined))
    _require_permitted(system, grant)
    _require_within(system, "budget", cents_in_all, f"the run would have had {units.show_money(cents_in_all)} in all")


def require_optional(path: str, home: str, guard: str) -> None:
    """For a command that can switch a guard off outside any run."""
    if os.path.lexists(os.path.dirname(path)) and (found := system_file.read(path, home)):
        _require_optional(found[0], guard)


def _require_optional(system: SystemLimits, guard: str) -> None:
    if guard in system.guards:
        raise InputError(f"the {guard} guard can't be switched off, since {system.file} requires it", _REMEDY)


def _require_allowed(system: SystemLimits, used: Iterable[tuple[str, str]]) -> None:
    """`used` has each option's name, with what a message should call it."""
    for name, origin in used:
        if name in system.forbidden:
            raise InputError(f"{origin} is forbidden by {system.file}", _REMEDY)


def _require_permitted(system: SystemLimits, grant: rights.Rights) -> None:
    """Refuses a resource of which nothing could be used. Of a wider one, the kernel admits the permitted part."""
    for resource, operations in grant.items():
        if not any(_is_of_use(system, right) for right in rights.each({resource: operations})) and operations:
            raise InputError(f"{resource} is not permitted by {system.file}", _REMEDY)


def _require_within(system: SystemLimits, name: str, value: float | None, origin: str) -> None:
    """None stands for no bound."""
    if name in system.ceilings and (value is None or value > system.ceilings[name]):
        raise InputError(f"{origin}: {_ceiling(system, name)}", "ask for no more than that")


def require_permitted_servers(system: SystemLimits, spec: RunSpec) -> None:
    """Anyone can give a route or a tool server a permitted name, so where it leads must be permitted too."""
    urls: dict[str, str | None] = {f"the route {name}": route.base_url for name, route in spec.routes.items()}
    urls.update((f"the tool server {name}", server.url) for name, server in spec.servers.items())
    for what, url in urls.items():
        if url and "net" in system.permitted:
            parts = urlsplit(url)
            target = network.normal_host(parts.hostname or ""), parts.port or (443 if parts.scheme == "https" else 80)
            if not system.permits_host(*target):
                raise InputError(
                    f"{what} is at {network.show_target(*target)}, which is not permitted by {system.file}", _REMEDY
                )


def _is_of_use(system: SystemLimits, right: rights.Right) -> bool:
    if right.host is None:
        return system.permits_tool(right.server, None if right.tool == "*" else right.tool)
    return ("*" in right.host and system.permitted.get("net") != ()) or system.permits_host(right.host, right.port)


def _options_used(options: RunOptions, sources: SettingsSources, spec: RunSpec) -> Iterator[tuple[str, str]]:
    """However they were given. A runner is ours, and is forbidden as a whole."""
    yield from ((name, options.label(name)) for name in options.given() if name not in options.implied)
    if sources.document:
        yield "config", "config"
    for source in sources.in_order:
        if source is not sources.runner:
            keys = source.keys | ({"env"} if source.variables else set())  # signing in adds variables too
            yield from ((_OPTION_OF.get(key, key), f"{source.source}: {key}") for key in sorted(keys))
    yield from _implied_by(spec.grant)


def _implied_by(grant: rights.Rights) -> list[tuple[str, str]]:
    names = {"delegable" for operations in grant.values() if rights.DELEGATE in operations}
    for resource, operations in grant.items():
        if not paths.is_under_any(resource, (paths.WORKSPACE, OUTSIDE_TOP)):
            names |= operations & {"read", "write"}
    return [(name, f"the grant needs {flag(name)}, which") for name in sorted(names)]


def _stricter_gate(
    spec: RunSpec, system: SystemLimits, options: RunOptions, typed: Settings
) -> Iterator[tuple[str, str]]:
    for tier, verdict in system.gate.items():
        if VERDICTS.index(spec.gate.get(tier, "allow")) < VERDICTS.index(verdict):
            if tier in typed.gate:
                raise InputError(f"{options.label('gate')}: {system.file} sets {tier} to {verdict}", _REMEDY)
            yield tier, verdict


def _under_ceilings(
    spec: RunSpec, system: SystemLimits, options: RunOptions, sources: SettingsSources, notices: list[str]
) -> RunSpec:
    if spec.token and fleet.holds_anywhere(spec.token):  # it is for many runs, and a ceiling is for each
        spec = capped(spec, system.ceilings, system.file)
    present = asdict(spec.limits) | {name: getattr(spec, member) for name, member in GRANT_BOUNDS.items()}
    present["budget"] = present["budget"] or 0  # with none, no priced call is admitted
    lowered = {}
    for name, most in system.ceilings.items():
        if spec.token and name in GRANT_BOUNDS:
            _require_within(system, name, present[name], "the grant that was presented goes too far")
        elif name in sources.typed.values:
            _require_within(system, name, present[name], options.label(name))
        elif present[name] is None or present[name] > most:
            lowered[name] = most
            if name in merging.values(sources.in_order):
                notices.append(f"{_ceiling(system, name)}, so your settings' value was lowered")
    of_grant = {member: lowered.pop(name) for name, member in GRANT_BOUNDS.items() if name in lowered}
    return replace(spec, **of_grant, limits=replace(spec.limits, **lowered))


def _ceiling(system: SystemLimits, name: str) -> str:
    return f"{system.file} limits {name} to {units.show_setting(name, system.ceilings[name])}"
