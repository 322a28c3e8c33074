"""Notices about settings that are accepted, though they are most likely a mistake. Nothing here decides anything."""

import os
from collections.abc import Iterator
from contextlib import suppress

from chio_sandbox.brokers.files.view import View
from chio_sandbox.config.allowances import is_brokered
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import Settings
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import merging, workspace
from chio_sandbox.policy.sources import SettingsSources
from chio_sandbox.store.state_dir import StateDir, home_dir, user_settings_file
from chio_sandbox.store.store import Store


def about_settings(options: RunOptions, sources: SettingsSources, spec: RunSpec, state: StateDir) -> Iterator[str]:
    typed = sources.typed
    yield from _missing_paths(typed, spec)
    yield from _unwired_tools(options, sources, spec)
    if options.workspace is None:
        yield from workspace.skipped(typed.base, spec.workspace, typed.home, state)
    if options.grant is None and not options.ignores_granting_files:
        yield from _empty_grant(sources, spec)
    is_named = "agent" in merging.values(sources.in_order)
    if is_named and not os.path.exists(state.agent_key(spec.agent)) and os.path.exists(state.database):
        yield from _misspelt_agent(state, spec.agent)


def about_issuing(sources: SettingsSources) -> Iterator[str]:
    if (chosen := sources.chosen) and (chosen.gate or chosen.private or chosen.profile_names):
        yield f"{chosen.source}: a grant holds no profile, gate or [private]; give that file to chio-run too"


def about_profile(state: StateDir, name: str) -> str | None:
    from chio_sandbox.config import config_file
    from chio_sandbox.policy import trust

    home, sources = home_dir(os.environ), []
    with suppress(InputError):
        sources.append(config_file.read(user_settings_file(os.environ), home))
    with suppress(InputError):  # the current directory needn't be in a workspace
        if local := trust.read_workspace_file(workspace.find(workspace.current_dir(), home, state), home, state):
            sources.append(local)
    defining = [source for source in sources if name in source.profiles]
    if any(source.is_trusted for source in defining):
        return None
    if defining:
        return f"the profile {name} allows nothing until you read {defining[0].source} and run 'chioctl trust'"
    from chio_sandbox import ids

    suggestion = ids.suggestion(name, [known for source in sources for known in source.profiles])
    return (
        f"no settings file in reach defines the profile {name}, and without one it allows nothing; "
        f"{suggestion}define it under [profiles.{name}]"
    )


def _missing_paths(typed: Settings, spec: RunSpec) -> Iterator[str]:
    """A path that the worker may write needn't exist yet. One that it may only read is most likely misspelt."""
    writable = spec.granted("write")
    for each in typed.allowances:
        if not is_brokered(each.prefix) and not any(paths.overlap(each.prefix, other) for other in writable):
            host_path = View(list(spec.resources)).host_path_of(each.prefix)
            if not os.path.lexists(host_path):
                yield f"{each.origin}: {host_path} does not exist, so there is nothing to read yet; check the path"


def _unwired_tools(options: RunOptions, sources: SettingsSources, spec: RunSpec) -> Iterator[str]:
    is_agent = sources.runner and "agent" in sources.runner.values
    names = rights.names_under(spec.grant, "/tools")
    if is_agent and names and not any(source.wiring.tool_entry for source in sources.in_order):
        yield (
            f"{options.runner} doesn't speak MCP, so it won't see the tools of {', '.join(names)}; "
            "programs that it starts find them in CHIO_MCP_CONFIG"
        )


def _empty_grant(sources: SettingsSources, spec: RunSpec) -> Iterator[str]:
    if any(paths.is_under(prefix, paths.WORKSPACE) for prefix in spec.grant):
        return
    for source in (sources.user, sources.untrusted.stated if sources.untrusted else sources.local, sources.chosen):
        if source and source.limits_workspace and not source.allowances:
            yield (
                f"{source.source}: [grant.resources] is empty, so nothing in the workspace is granted; "
                f'remove that table, or write "{paths.WORKSPACE}" = [] in it if you mean that'
            )


def _misspelt_agent(state: StateDir, name: str) -> Iterator[str]:
    """A misspelt name would escape the profile and host scope of the agent who was meant."""
    from difflib import get_close_matches

    with Store(state) as store:
        accounts = filter(None, map(store.registry.account, store.agents()))
        bound = {each.name.lower(): each.name for each in accounts if each.profile or each.hosts is not None}
    for close in get_close_matches(name.lower(), bound, n=1, cutoff=0.65 if len(name) <= 4 else 0.75):
        yield f"{name} is a new agent, which no profile or host scope binds; did you mean {bound[close]}?"
