"""The run in which a tool server with a grant of its own is confined."""

import os
from collections.abc import Mapping

from chio_sandbox.brokers.files.view import View
from chio_sandbox.brokers.tools import servers
from chio_sandbox.config import tool_settings
from chio_sandbox.config.settings import Settings, error_context
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import merging, relied_on, services, system_settings
from chio_sandbox.policy.resources import Resources, writable_host_paths
from chio_sandbox.policy.sources import SettingsSources
from chio_sandbox.store.state_dir import home_dir


def spec_of(
    name: str, spec: RunSpec, sources: SettingsSources, resources: Resources, environ: Mapping[str, str]
) -> RunSpec:
    """`resources` is new. Of the run's own spec the server gets what narrows, and nothing that grants."""
    server, system = spec.servers[name], spec.system
    with error_context(f"tools.{name}.grant"):
        own = tool_settings.granted(server.grant or {}, home_dir(environ))
        named = (Settings(each.source, each.base, each.home, resources=each.resources) for each in sources.in_order)
        resources.declare([*named, own])
        runtime = tuple(map(resources.checked_runtime, own.runtime))
        if sources.untrusted:
            sources.untrusted.declare_resources(resources, runtime)
        grant = merging.grant([own], resources)
        resources.refuse_symlinks_writable_by(grant)
        if system:
            system_settings.require_addable(system, tool_settings.as_options(server.grant or {}), grant, 0)
        scripts = (path for path in servers.host_paths(server) if path in server.command[1:] and os.path.isfile(path))
        its = RunSpec(
            command=server.command,
            cwd=spec.workspace,
            start_in=server.cwd,
            resources=tuple(resources.view.resources),
            grant=grant,
            workspace_as_typed=spec.workspace_as_typed,
            others_as_typed=tuple(path.path for path, _ in own.host_paths),
            runtime=(*runtime, *(path for path in scripts if not resources.view.name_of(os.path.realpath(path)))),
            writable_earlier=spec.writable_earlier,
            written=spec.written,
            variables=tuple(servers.environment(server, environ).items()),
            rules=tuple(map(resources.named_rule, spec.rules)),
            openings=merging.openings([own], resources),
            guards=spec.guards,
            settings_files=spec.settings_files,
            certificates=spec.certificates,
            agent=f"tools.{name}"[:64],
            expires=spec.expires,
            max_calls=int(system.ceilings["max_calls"]) if system and "max_calls" in system.ceilings else None,
            limits=spec.limits,
            backend=spec.backend,
            profile_names=tuple(own.profile_names),
            profiles=spec.profiles,
            programs=spec.programs,
            gate=system.gate if system else {},
            private=spec.private,
            labels=spec.labels,
            started_by=spec.started_by,
            system=system,
            serves=name,
        )
        return services.connected(its, [*sources.in_order, own], environ, [])


def require_apart(spec: RunSpec, environ: Mapping[str, str]) -> None:
    """A worker can write through a server whatever that server can, so none may write what runs outside."""
    runs = (spec, *spec.server_runs.values())
    writable = (path for run in runs for path in writable_host_paths(View(list(run.resources)), run.grant))
    with error_context("a tool server's grant"):
        relied_on.require_unwritable(relied_on.of_run(spec, environ), writable)
