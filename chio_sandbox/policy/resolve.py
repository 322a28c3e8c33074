"""From options to a RunSpec: choose the workspace, load the settings, merge them, and note what looks wrong."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from chio_sandbox.brokers.credentials.credential import Credential
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import SIGNED_IN, Wiring, error_context, from_options
from chio_sandbox.confine import backends
from chio_sandbox.confine.launch import AUTO, SESSION, Limits
from chio_sandbox.errors import InputError
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens.grant_rules import Rule
from chio_sandbox.planning import worker_git
from chio_sandbox.planning.spec import NEW_FORK, RunSpec
from chio_sandbox.policy import merging, notices, services, workspace
from chio_sandbox.policy.env_and_home import with_env_and_home_files
from chio_sandbox.policy.git.outside_git import OutsideGit
from chio_sandbox.policy.resources import Resources
from chio_sandbox.policy.sources import SettingsSources, load
from chio_sandbox.policy.started_by import started_by
from chio_sandbox.store.state_dir import StateDir, home_dir, user_settings_file

Purpose = Literal["run", "judge", "issue"]  # only a run needs a command, keys and programs
SYSTEM_FILE = "/etc/chio/system.toml"


class Resolved(Struct, frozen=True):
    spec: RunSpec
    notices: tuple[str, ...]
    untrusted_resources: tuple[str, ...] = ()  # declared by a file that isn't trusted, so they can't be granted
    grant_is_from_file: bool = False  # a --allow flag for the workspace would replace it
    digests: dict[str, str] = {}
    credentials: tuple[Credential, ...] = ()  # as the settings state them, granted or not


def resolve(options: RunOptions, environ: Mapping[str, str], state: StateDir, purpose: Purpose = "run") -> Resolved:
    cwd, home = options.cwd or workspace.current_dir(), home_dir(environ)
    typed = from_options(options, cwd, home)
    if options.backend is None and environ.get("CHIO_BACKEND"):
        typed.set_value("backend", environ["CHIO_BACKEND"], "CHIO_BACKEND")
    past = workspace.read_past(state)
    root, root_as_typed = workspace.choose(options, typed, environ, WorkerWritable(past.writable), state)
    resources = Resources(root, home, state, past)
    presented = None
    if options.grant is not None:
        from chio_sandbox.policy.grants.presented import present

        presented = present(options.grant, options, typed, state)
    sources = load(options, typed, resources, environ, state)
    ordered, untrusted = sources.in_order, sources.untrusted
    has_token = merging.values(ordered).get("home", "").endswith(SIGNED_IN)
    is_wired = options.sign_in or has_token or any(source.wiring != Wiring() for source in ordered)
    if is_wired:
        from chio_sandbox.policy import instructions, signing_in  # a plain run has no need of these

        signs_in = signing_in.apply(options, ordered)

    resources.declare(ordered)
    git = OutsideGit(resources, home, state, is_named=options.workspace is not None)
    runtime = tuple(resources.checked_runtime(path) for source in ordered for path in source.runtime)
    if untrusted:
        untrusted.declare_resources(resources, runtime)

    granting = [typed] if options.ignores_granting_files else ordered
    in_fork = bool(options.fork or options.in_fork or (presented and presented.defaults.get("fork")))
    grant = presented.rights if presented else git.added_to(merging.grant(granting, resources), in_fork)
    rules, said = _rules(sources, resources)
    if presented and presented.is_for_fleet:
        from chio_sandbox.policy.grants import fleet_grants

        grant = fleet_grants.in_project(grant, sources, resources, git, in_fork)
    resources.refuse_symlinks_writable_by(grant)
    values = _values(sources, resources)
    values |= {"fork": _fork(options, root, state), "openings": merging.openings(granting, resources)}
    if purpose == "run":
        values["backend"] = backends.choose(values.get("backend", AUTO))
    user_dir = os.path.dirname(user_settings_file(environ))
    files = (source.source for source in (sources.user, sources.runner, sources.chosen) if source)
    spec = RunSpec(
        command=_command(sources) if purpose == "run" else ("true",),
        cwd=cwd if paths.is_under(cwd, root) else root,
        resources=tuple(resources.view.resources),
        grant=grant,
        workspace_as_typed=root_as_typed,
        others_as_typed=(*(path.path for source in ordered for path, _ in source.host_paths), *git.spellings),
        runtime=runtime,
        writable_earlier=past.writable,
        written=past.written,
        rules=rules,
        settings_files=(os.path.realpath(user_dir), user_dir, *files, *services.ca_files(ordered)),
        certificates=tuple(services.certificates(environ)),
        **(presented.overriding(values) if presented else values),
    )

    if presented and presented.is_for_fleet:
        spec = fleet_grants.under_settings(spec, sources)
    if os.path.lexists(os.path.dirname(SYSTEM_FILE)):
        from chio_sandbox.policy import system_settings  # most machines have none

        spec = system_settings.bound(spec, SYSTEM_FILE, options, sources, resources, said)
    said += notices.about_settings(options, sources, spec, state)
    if purpose == "run":
        said += git.notices(grant, in_fork)
        spec = with_env_and_home_files(spec, ordered, environ)
        if is_wired:
            said += [signing_in.notice(spec, signs_in)] if signs_in else []
            spec = instructions.added_to(spec, ordered, resources, environ, said)
        spec = services.connected(spec, ordered, environ, said)
        if spec.system:
            system_settings.require_permitted_servers(spec.system, spec)
        if confined := [name for name, server in spec.servers.items() if server.grant is not None]:
            from chio_sandbox.policy.server_runs import require_apart, spec_of

            own = {name: spec_of(name, spec, sources, Resources(root, home, state, past), environ) for name in confined}
            require_apart(spec := replace(spec, server_runs=own), environ)
        spec = worker_git.with_git_settings(spec, environ, home, said)
    elif purpose == "judge":
        spec = services.as_defined(spec, ordered, environ)
    else:
        said += notices.about_issuing(sources)
    if options.budget is not None and purpose != "judge":  # one in a file also serves runs that call no model
        with error_context(options.label("budget")):
            services.require_priced_route(spec, ordered, environ)
    if untrusted and (ignored := untrusted.notice()):
        said.append(ignored)
    from_file = not typed.limits_workspace and any(source.limits_workspace for source in ordered)
    credentials = tuple(each for source in ordered for each in source.credentials)
    return Resolved(spec, tuple(said), tuple(resources.ungrantable), from_file, sources.digests, credentials)


def _values(sources: SettingsSources, resources: Resources) -> dict[str, Any]:
    """The members of a RunSpec that follow from the settings alone."""
    ordered = sources.in_order
    values = merging.values(ordered)
    private = [
        *merging.private(ordered, resources),
        *(sources.untrusted.private(resources) if sources.untrusted else ()),
    ]
    limits = Limits(**{name: values.pop(name) for name in asdict(Limits()) if name in values})
    budget = values.pop("budget", None)
    return values | {
        "limits": limits,
        "budget_cents": budget,
        "needs_proof": any(source.needs_proof for source in ordered),
        "guards": tuple(name for name in GUARD_NAMES if not any(name in source.guards_off for source in ordered)),
        "profile_names": tuple(dict.fromkeys(name for source in ordered for name in source.profile_names)),
        "profiles": {name: tools for source in ordered for name, tools in source.profiles.items()},
        "labels": {key: value for source in ordered for key, value in source.labels.items()},
        "started_by": started_by(),
        "published": {outer: inner for source in ordered for outer, inner in source.published.items()},
        "programs": {name: listed for source in ordered for name, listed in source.programs.items()},
        "gate": merging.gate(ordered),
        "private": tuple(dict.fromkeys(private)),
    }


def _fork(options: RunOptions, root: str, state: StateDir) -> str | None:
    if options.in_fork is None:
        return None
    from chio_sandbox.store import forks  # it loads json, which a plain run has no need of

    own = [fork for fork in forks.listing(state) if fork.workspace == root] if options.in_fork == "last" else []
    if options.in_fork == "last" and forks.last_was_unkept(state, root, own[-1] if own else None):
        return NEW_FORK  # which is just as empty
    with error_context(options.label("in_fork")):
        fork = own[-1] if own else forks.find(state, options.in_fork)
    if fork.workspace != root:
        raise InputError(
            f"fork {fork.id} is a fork of {fork.workspace}", "change to that directory, or pass --workspace"
        )
    return fork.id


def _command(sources: SettingsSources) -> tuple[str, ...]:
    """With --runner, the words after "--" are further arguments to its command."""
    if sources.runner and sources.runner.command and sources.typed.command != SESSION:
        return sources.runner.command + sources.typed.command
    command = next((source.command for source in reversed(sources.in_order) if source.command), ())
    if not command and sources.untrusted and sources.untrusted.stated.command:
        raise InputError(
            f"no command given, and {sources.untrusted.stated.source} is not trusted to give one",
            "put it after '--', or read that file and run 'chioctl trust'",
        )
    if not command or not command[0]:
        raise InputError("no command given", "put it after '--', as in: chio-run -- pytest")
    return command


def _rules(sources: SettingsSources, resources: Resources) -> tuple[tuple[Rule, ...], list[str]]:
    """The rules, and a notice for each that seems to match nothing."""
    if not any(each.rules for each in sources.in_order):
        return (), []
    from chio_sandbox.policy.rule_paths import RulePaths

    checker = RulePaths(resources.view)
    # The options have rules only from a signed grant.
    rules = [
        checker.expanded(rule, is_new=each is not sources.typed) for each in sources.in_order for rule in each.rules
    ]
    # The user's own file serves every workspace, so its rules may well name what this one lacks.
    local = [rule for each in (sources.local, sources.chosen, sources.document) if each for rule in each.rules]
    doubts = [checker.doubts[rule] for rule in local if rule in checker.doubts]
    return tuple(dict.fromkeys(map(resources.named_rule, rules))), doubts
