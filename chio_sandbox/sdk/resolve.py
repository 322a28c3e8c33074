"""Merging every source of settings into one run.

Later sources win: the user's file, the runner, the workspace's file, --config, then the flags. A workspace's
file that isn't trusted is the exception: of all that it says, only what narrows the run is taken.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from chio_sandbox.brokers.files.view import Resource, View
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.errors import InputError
from chio_sandbox.sdk import bundled, config_file, workspace
from chio_sandbox.sdk.settings import BOUNDS, OPERATIONS, HostPath, Settings, from_flags
from chio_sandbox.store.state import StateFolder, home_folder, xdg_folder
from chio_sandbox.supervisor.links import trace
from chio_sandbox.supervisor.plan import SCRATCH, SPECIAL_FOLDERS
from chio_sandbox.supervisor.spec import GUARD_NAMES, Limits, Rule, RunSpec

Grant = dict[str, frozenset[str]]


@dataclass(frozen=True)
class Resolved:
    spec: RunSpec
    notices: tuple[str, ...]
    untrusted_resources: tuple[str, ...]  # declared by a file that isn't trusted, so they can't be granted
    grant_is_from_file: bool  # a --allow flag for the workspace would replace it


def resolve(flags: Mapping[str, Any], environ: Mapping[str, str], state: StateFolder) -> Resolved:
    cwd, home = workspace.current_folder(), home_folder(environ)
    typed = from_flags(flags, cwd, home)
    root, root_as_typed = _choose_workspace(flags.get("workspace"), typed, cwd, environ)
    user_folder = f"{xdg_folder(environ, 'CONFIG', '.config')}/chio"
    own_files = [f"{user_folder}/config.toml"] if os.path.exists(f"{user_folder}/config.toml") else []
    own_files += [bundled.runner(flags["runner"])] if flags.get("runner") else []
    chosen = [typed.host_path(flags["config"], "--config").path] if flags.get("config") is not None else []
    sources = [_read(path, home) for path in own_files]
    if os.path.realpath(f"{root}/{workspace.FILE_NAME}") not in map(os.path.realpath, chosen):
        sources += filter(None, [workspace.read_settings(root, home, state)])
    sources += [*(_read(path, home) for path in chosen), typed]
    trusted = [source for source in sources if source.is_trusted]

    resources = _Resources(root, home)
    resources.declare(sources)
    resources.add_host_paths(path for source in trusted for path, _ in source.host_paths)
    grant, notices = _merge_grants(sources, resources)
    values = _merge_values(sources, notices)
    variables = {name: value for source in trusted for name, value in source.variables.items()}
    spec = RunSpec(
        command=_command(trusted, bool(flags.get("runner"))),
        cwd=cwd if paths.is_under(cwd, root) else root,
        resources=tuple(resources.view.resources),
        grant=grant,
        host_paths=(root_as_typed, *(path.path for source in trusted for path, _ in source.host_paths)),
        runtime=tuple(resources.checked_runtime(path, state) for source in trusted for path in source.runtime),
        variables=tuple(
            (name, environ[name] if value is None else value)
            for name, value in variables.items()
            if value is not None or name in environ
        ),
        rules=tuple(resources.named_rule(rule) for source in sources for rule in source.rules),
        guards=tuple(name for name in GUARD_NAMES if not any(name in source.guards_off for source in trusted)),
        settings_files=(os.path.realpath(user_folder), user_folder, *own_files, *chosen),
        limits=Limits(**{field.name: values.pop(field.name) for field in fields(Limits) if field.name in values}),
        budget_cents=values.pop("budget", None),
        **values,
    )
    untrusted = next((source for source in sources if not source.is_trusted), None)
    if untrusted and (notices := notices + _widening_parts(untrusted)):
        notices = [
            f"{untrusted.source} is not trusted, so it can only narrow this run; ignored: {', '.join(notices)}. "
            "Read it, then run 'chioctl trust'"
        ]
    from_file = not typed.limits_workspace and any(source.limits_workspace for source in sources)
    return Resolved(spec, tuple(notices), tuple(resources.untrusted), from_file)


def _read(path: str, home: str) -> Settings:
    return config_file.parse(config_file.read_bytes(path), path, home)


def _choose_workspace(asked: str | None, typed: Settings, cwd: str, environ: Mapping[str, str]) -> tuple[str, str]:
    """Its real path, and the spelling that the user knows it by."""
    if asked is None:
        logical = environ.get("PWD", cwd)
        return workspace.find(cwd, typed.home), logical if os.path.realpath(logical) == cwd else cwd
    path = typed.host_path(asked, "--workspace").path
    root = os.path.realpath(path)
    if not os.path.isdir(root):
        raise InputError(f"--workspace {asked}: no such folder; check the path")
    if workspace.is_too_wide(root, typed.home) or root in SPECIAL_FOLDERS:
        raise InputError(f"--workspace {asked}: {root} is too wide to be a workspace; name a project's folder")
    return root, path


def _command(trusted: list[Settings], has_runner: bool) -> tuple[str, ...]:
    """With --runner, the words after "--" are further arguments to its command."""
    *files, typed = trusted
    preset = next((source.command for source in reversed(files) if source.command), ())
    command = preset + typed.command if has_runner else typed.command or preset
    if not command or not command[0]:
        raise InputError("no command given; put it after '--', as in: chio-run -- pytest")
    return command


def _merge_values(sources: list[Settings], ignored: list[str]) -> dict[str, Any]:
    defaults = {**vars(Limits()), "expires": RunSpec.expires}
    values: dict[str, Any] = {}
    for source in sources:
        for name, value in source.values.items():
            present = values.get(name, defaults.get(name))
            if source.is_trusted or (name in BOUNDS and (present is None or value <= present)):
                values[name] = value
            else:
                ignored.append(name)
    return values


def _merge_grants(sources: list[Settings], resources: "_Resources") -> tuple[Grant, list[str]]:
    """A source that names any path in the workspace replaces the workspace grant. All else adds up."""
    in_workspace: Grant = {paths.WORKSPACE: frozenset(OPERATIONS)}
    added: Grant = {}
    ignored = []
    for source in sources:
        stated: Grant = {}
        for prefix, operations, origin in source.allowances:
            if paths.is_under(prefix, paths.WORKSPACE):
                _add(stated, prefix, operations)
            elif source.is_trusted:
                _add(added, resources.grantable(prefix, origin), operations)
            else:
                ignored.append(f"the grant of {prefix}")
        if source.limits_workspace:
            in_workspace = stated if source.is_trusted else _intersect(in_workspace, stated)
        for path, operations in source.host_paths if source.is_trusted else ():
            _add(added, resources.grantable(resources.name_of(path), path.origin), operations)
    for prefix, operations in added.items():
        _add(in_workspace, prefix, operations)
    return in_workspace, ignored


def _add(grant: Grant, prefix: str, operations: frozenset[str]) -> None:
    if operations:
        grant[prefix] = grant.get(prefix, frozenset()) | operations


def _intersect(first: Grant, second: Grant) -> Grant:
    both: Grant = {}
    for one, operations in first.items():
        for other, other_operations in second.items():
            if paths.is_under(one, other) or paths.is_under(other, one):
                _add(both, max(one, other, key=len), operations & other_operations)
    return both


def _widening_parts(source: Settings) -> list[str]:
    parts = {
        "run.command": source.command,
        "run.env": source.variables,
        "run.read and run.write": source.host_paths,
        "run.runtime": source.runtime,
        "run.no_guards": source.guards_off,
    }
    return [name for name, value in parts.items() if value]


class _Resources:
    def __init__(self, root: str, home: str) -> None:
        self.view = View([Resource(paths.WORKSPACE, root)])
        self.untrusted: list[str] = []
        self._root = root
        self._home = home

    def declare(self, sources: list[Settings]) -> None:
        declared: dict[str, tuple[HostPath, bool]] = {}
        for source in sources:
            for name, folder in source.resources.items():
                if source.is_trusted or name not in declared:
                    declared[name] = folder, source.is_trusted
        for name, (folder, is_trusted) in declared.items():
            real = self._real(folder)
            for other in self.view.resources:
                if other.host == real or paths.is_under(name, other.name) or paths.is_under(other.name, name):
                    raise InputError(f"{folder.origin}: {name} overlaps {other.name}; declare each folder once")
            self.view.resources.append(Resource(name, real, os.path.isdir(real)))
            self.untrusted += [] if is_trusted else [name]

    def add_host_paths(self, asked: Iterable[HostPath]) -> None:
        """One that lies in no resource becomes a resource, named by its own path."""
        for real in sorted(map(self._real, asked), key=len):
            if self.view.name_of(real) is None:
                self.view.resources.append(Resource(self.view.outside_name(real), real, os.path.isdir(real)))

    def name_of(self, path: HostPath) -> str:
        name = self.view.name_of(self._real(path))
        assert name, "add_host_paths has made a resource of it"
        return name

    def grantable(self, prefix: str, origin: str) -> str:
        holder = self.view.holder_of(prefix)
        if holder is None:
            if inside := self.view.name_of(prefix):
                raise InputError(f"{origin}: grants call that path {inside}; write that instead")
            known = ", ".join(resource.name for resource in self.view.resources)
            raise InputError(
                f"{origin}: {prefix} is in no resource (there is {known}); "
                "declare one with --resource NAME=FOLDER, or use -r or -w for a host path"
            )
        if holder.name in self.untrusted:
            raise InputError(
                f"{origin}: {holder.name} is declared by a {workspace.FILE_NAME} that is not trusted; "
                "read that file, then run 'chioctl trust'"
            )
        return prefix

    def checked_runtime(self, path: HostPath, state: StateFolder) -> str:
        real = self._real(path)
        if workspace.is_too_wide(real, self._home) or real in SCRATCH or paths.is_under(real, state.path):
            raise InputError(
                f"{path.origin}: a worker may not have all of {real} unwatched; name the tool's own folder"
            )
        if name := self.view.name_of(real):
            raise InputError(f"{path.origin}: it lies in a resource, as {name}; grant that instead")
        return path.path

    def named_rule(self, rule: Rule) -> Rule:
        """A rule may give a host path. It then holds under the name that grants use for that path too."""
        named = [self.view.name_of(path) or self.view.outside_name(path) for path in rule.paths]
        extra = [
            name for path, name in zip(rule.paths, named, strict=True) if not paths.is_under(path, paths.WORKSPACE)
        ]
        return replace(rule, paths=tuple(dict.fromkeys((*rule.paths, *extra))))

    def _real(self, asked: HostPath) -> str:
        route = trace(asked.path)
        if route.passes_through(self._root) and not paths.is_under(route.real, self._root):
            raise InputError(
                f"{asked.origin}: a link in the workspace leads this to {route.real}, and a worker could have "
                "made that link; give the real path if you mean it"
            )
        if (
            route.real == "/"
            or any(paths.is_under(route.real, folder) for folder in ("/proc", "/sys"))
            or route.real == "/dev"
        ):
            raise InputError(f"{asked.origin}: a worker can't be given {route.real}; name the folders that it needs")
        if not (os.path.isdir(route.real) or os.path.isfile(route.real)):
            problem = "is not a file or folder" if os.path.lexists(route.real) else "does not exist"
            raise InputError(f"{asked.origin}: {route.real} {problem}; check the path, or create it first")
        return route.real
