"""A launch plan and a workspace's settings, for people to read."""

from collections.abc import Iterable, Iterator, Mapping

from chio_sandbox.brokers.credentials.credential import Credential
from chio_sandbox.brokers.models.routes import Route
from chio_sandbox.brokers.tools.servers import ToolServer
from chio_sandbox.config import units
from chio_sandbox.config.settings import Settings, Wiring
from chio_sandbox.confine import backends
from chio_sandbox.confine.launch import HOME
from chio_sandbox.kernel.system_limits import SystemLimits
from chio_sandbox.kernel.tokens import grant_rules
from chio_sandbox.linux import cgroup, memory
from chio_sandbox.planning.plan import Plan
from chio_sandbox.text import quoted, shown

_LABEL_WIDTH = 11


def plan_lines(plan: Plan) -> Iterator[str]:
    spec, limits = plan.spec, plan.spec.limits
    width = max(map(len, spec.grant), default=0)
    limiter = "cgroup" if limits.memory and cgroup.is_delegated() else "polling watchdog"
    sections = {
        "command": [" ".join(map(quoted, spec.command))],
        "start in": [spec.cwd],
        "back end": [backends.described(spec.backend)],
        "agent": [spec.agent],
        "labels": [f"{key}={value}" for key, value in spec.labels.items()],
        "grant": [f"{prefix:{width}}  {', '.join(sorted(ops))}" for prefix, ops in spec.grant.items()] or ["no files"],
        "expires": [f"in {units.show_duration(spec.expires)}"],
        "calls": ["no limit" if spec.max_calls is None else f"at most {spec.max_calls}"],
        "budget": [] if spec.budget_cents is None else [units.show_money(spec.budget_cents)],
        "fork": [spec.fork] if spec.fork else [],
        "proof": ["each call needs a proof of possession"] if spec.needs_proof else [],
        "profile": list(spec.profile_names),
        "programs": program_rows({name: spec.programs.get(name) for name in spec.profile_names}),
        "gate": [f"{tier}: {verdict}" for tier, verdict in spec.gate.items()],
        "ask": [f"for paths and hosts, waiting {units.show_duration(spec.approval_timeout)}"] if spec.ask else [],
        "consent": [f"{each.resource} needs that of {each.person}" for each in spec.private],
        "models": [f"{name}: {route.api} at {route.base_url}" for name, route in spec.routes.items()],
        "tools": [f"{name}: {_server(server)}" for name, server in spec.servers.items()],
        "credential": [line for each in spec.credentials.values() for line in _credential(each.settings)],
        "guards": [", ".join(("integrity", *spec.guards))],
        "rules": [grant_rules.describe(rule.record()) for rule in spec.rules],
        "system": list(_system_lines(spec.system)) if spec.system else [],
        "resources": [
            f"{resource.name} is {resource.host}, shown at {place}" for place, resource in plan.shown.items()
        ],
        "runtime": sorted((*plan.runtime.directories, *plan.runtime.files)),
        "left out": plan.runtime.secrets,
        "scratch": [f"{', '.join(plan.scratch)}: private, {units.show_size(limits.scratch)} in all"],
        "home": [f"{HOME} is kept as {spec.home}"] if spec.home else [],
        "network": ["a private loopback, from which only what is granted can be reached"],
        "published": _published(spec.published),
        "read-only": [f"~/{f.path} is a copy of {f.copy_of}" for f in spec.home_files if f.copy_of and f.content],
        "variables": [" ".join(sorted(plan.all_variables))],
        "limits": [
            f"memory: {f'{units.show_size(limits.memory)}, by a {limiter}' if limits.memory else free_memory()}",
            f"disk: all but a reserve of {units.show_size(limits.reserve) if limits.reserve else '5%, from 16M to 1G'}",
            f"pids: {min(limits.pids, cgroup.tasks_to_spare() or limits.pids)}",
            f"timeout: {units.show_duration(limits.timeout) if limits.timeout else 'none'}",
            f"receipt log: {units.show_size(limits.log)}, or {limits.refusals} refusals",
        ],
    }
    return table(sections.items())


def _system_lines(system: SystemLimits) -> Iterator[str]:
    """Its rules, gate and labels are shown with the others."""
    yield f"bound by {system.file}"
    for kind, rights in system.permitted.items():
        yield f"permits under /{kind}: {', '.join(dict.fromkeys(each.resource for each in rights)) or 'nothing'}"
    ceilings = [f"{name} {units.show_setting(name, most)}" for name, most in system.ceilings.items()]
    for verb, names in (("at most", ceilings), ("requires", system.guards), ("forbids", system.forbidden)):
        if names:
            yield f"{verb}: {', '.join(names)}"


def program_rows(lists: Mapping[str, Iterable[str] | None]) -> list[str]:
    return [f"{name}: {', '.join(listed) or 'none'}" for name, listed in lists.items() if listed is not None]


def free_memory() -> str:
    pool = min(memory.pools(cgroup.own_hierarchy()), key=memory.Pool.spare)
    return f"what is free (now {units.show_size(max(pool.spare(), 0))}), but for {units.show_size(pool.reserve)}"


def widening_lines(settings: Settings) -> Iterator[str]:
    """What a file can do only once it is trusted."""
    sections = {
        "declares": [f"{name} as {directory.path}" for name, directory in settings.resources.items()],
        "grants": [
            *(f"{each.prefix}: {', '.join(sorted(each.operations))}" for each in settings.allowances),
            *(f"{path.path}: {', '.join(sorted(operations))}" for path, operations in settings.host_paths),
        ],
        "delegates": ["all that it grants"] if settings.is_delegable else [],
        "models": [f"{route.name}: {_route(route)}" for route in settings.routes],
        "runs": [f"{name}, outside the sandbox: {_server(server)}" for name, server in settings.servers.items()],
        "credential": [line for each in settings.credentials for line in _credential(each)],
        "profiles": [f"{name}: {', '.join(sorted(tools))}" for name, tools in settings.profiles.items()],
        "programs": program_rows(settings.programs),
        "gate": [f"{tier}: {verdict}" for tier, verdict in settings.gate.items()],
        "labels": [f"{key}={value}" for key, value in settings.labels.items()],
        "home files": [file.path for file in settings.home_files],
        "shows": [f"{path}, as ~/{place}" for place, path in settings.wiring.instructions.items()],
        "signs in": _sign_in(settings.wiring),
        "runtime": [path.path for path in settings.runtime],
        "variables": [name if value is not None else f"{name}, from you" for name, value in settings.variables.items()],
        "publishes": _published(settings.published),
        "guards off": settings.guards_off,
        "command": [" ".join(map(quoted, settings.command))] if settings.command else [],
        "sets": [f"{name} = {units.show_setting(name, value)}" for name, value in sorted(settings.values.items())],
    }
    return table(sections.items())


def _published(ports: dict[int, int]) -> list[str]:
    return [f"the worker's port {inner} as the host's localhost:{outer}" for outer, inner in ports.items()]


def _sign_in(wiring: Wiring) -> list[str]:
    rows = ["in every run of an agent that can, with the token inside and no budget"] if wiring.signs_in else []
    if stated := wiring.sign_in:
        given = (*(each.prefix for each in stated.hosts), *stated.variables, *(file.path for file in stated.files))
        rows.append(f"with {', '.join(given)}")
    return rows


def _route(route: Route) -> str:
    sends = f"sends {route.key_env or 'its key'} to {route.base_url or 'its usual server'}"
    return f"{sends}; sets {', '.join(sorted(route.stated))}"


def _credential(credential: Credential) -> Iterator[str]:
    rules, stated = credential.rules, credential.stated
    sources = (
        *credential.key_env,
        *[f"the output of {' '.join(map(quoted, credential.key_command))}"] * bool(credential.key_command),
    )
    yield f"{credential.name}: sends {' or '.join(sources) or 'its key'} to {', '.join(rules.hosts) or 'its hosts'}"
    yield from (f"  {key}: {', '.join(values)}" for key in ("ssh", "allow", "push") if (values := getattr(rules, key)))
    if others := stated - {"hosts", "ssh", "allow", "push", "key_env", "key_command"}:
        yield f"  sets {', '.join(sorted(others))}"


def _server(server: ToolServer) -> str:
    secrets = [name for name in (*server.env, server.token_env) if name]
    said = (server.url or " ".join(map(quoted, server.command))) + (f", with {', '.join(secrets)}" if secrets else "")
    if server.grant is None:
        return said
    granted = (f"{key} {' '.join(map(quoted, items))}" for key, items in server.grant.items())
    return f"{said}; confined, and granted {', '.join(granted) or 'nothing'}"


def table(sections: Iterable[tuple[str, list[str]]]) -> Iterator[str]:
    for label, rows in sections:
        for number, row in enumerate(rows):
            yield f"{'' if number else label:{_LABEL_WIDTH}}{shown(row)}"
