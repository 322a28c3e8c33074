"""A workspace's chio.toml may come with a clone or from a worker. Until the user pins its hash, it only narrows.

All of that rule is here. The rest of policy/ merges `UntrustedFile.narrowing` like any other source.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import asdict

from chio_sandbox.config import config_file
from chio_sandbox.config.settings import BOUNDS, Allowance, Settings
from chio_sandbox.confine.launch import Limits
from chio_sandbox.errors import InputError
from chio_sandbox.guards.git.work_trees import OUTSIDE_TOP
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.consent import Privacy
from chio_sandbox.kernel.profiles import VERDICTS
from chio_sandbox.planning.spec import DEFAULT_LIFETIME
from chio_sandbox.policy import merging, workspace
from chio_sandbox.policy.resources import Resources
from chio_sandbox.policy.workspace import FILE_NAME
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.store.store import Store


class UntrustedFile:
    """`earlier` are the sources that it would override. `files_grant` is false if no file has a say in the grant."""

    def __init__(self, stated: Settings, earlier: list[Settings], files_grant: bool) -> None:
        self.stated = stated
        self._earlier = earlier
        self._ignored: list[str] = []
        # A setting that is not named here has no effect, so a new one is safe by default.
        self.narrowing = Settings(
            stated.source,
            stated.base,
            stated.home,
            limits_workspace=stated.limits_workspace,
            allowances=self._intersected_grant() if files_grant else [],
            values=self._lower_bounds(),
            gate=self._stricter_gate(),
            rules=stated.rules,
            needs_proof=stated.needs_proof,
            profile_names=stated.profile_names,
        )

    def declare_resources(self, resources: Resources, runtime: Iterable[str]) -> None:
        """Call this last. It may set a directory apart, but never rename a resource or hide what the user asked for."""
        others = resources.view.resources
        asked_for = [*(resource.host for resource in others[1:]), *map(os.path.realpath, runtime)]
        declared = {resource.name for resource in others}
        for name, directory in self.stated.resources.items():
            if name in declared:
                continue
            real = resources.real_path(directory)
            is_reserved = paths.overlap(name, OUTSIDE_TOP)  # what is at its .git gets granted with the workspace
            if (
                is_reserved
                or any(paths.is_under(host, real) for host in asked_for)
                or any(
                    other.host == real or paths.overlap(name, other.name) or paths.overlap(name, other.host)
                    for other in others
                )
            ):
                self._ignored.append(f"the resource {name}")
            else:
                resources.add(name, real)
                resources.ungrantable.append(name)

    def private(self, resources: Resources) -> list[Privacy]:
        """It may ask for further consents. Its [people] serve only those, so it replaces no key in another file."""
        people = {name: key for source in (*self._earlier, self.stated) for name, key in source.people.items()}
        return list(merging.private_in(self.stated, people, resources))

    def notice(self) -> str | None:
        stated = self.stated
        widening = {
            "run.command": stated.command,
            "run.env": stated.variables,
            "run.read": [path for path, operations in stated.host_paths if "write" not in operations],
            "run.write": [path for path, operations in stated.host_paths if "write" in operations],
            "run.publish": stated.published,
            "run.runtime": stated.runtime,
            "run.no_guards": stated.guards_off,
            "run.files and run.seed": stated.home_files,
            "run.resume": stated.resume,
            "grant.delegable": stated.is_delegable,
            "[labels]": stated.labels,
            "run.tool_entry": stated.wiring.tool_entry,
            "run.instructions": stated.wiring.instructions,
            "run.sign_in": stated.wiring.sign_in or stated.wiring.signs_in,
            "[models]": stated.routes,
            "[tools]": stated.servers,
            "[credentials]": stated.credentials,
            "[profiles]": stated.profiles,  # an undefined profile allows nothing, so a definition widens it
        }
        if not (ignored := [*self._ignored, *(name for name, value in widening.items() if value)]):
            return None
        return (
            f"{stated.source} {'was edited and is no longer' if stated.was_trusted else 'is not'} trusted, "
            f"so it can only narrow this run; ignored: {', '.join(ignored)}. Read it, then run 'chioctl trust'"
        )

    def _intersected_grant(self) -> list[Allowance]:
        outside = [each.prefix for each in self.stated.allowances if not paths.is_under(each.prefix, paths.WORKSPACE)]
        self._ignored += [f"the grant of {prefix}" for prefix in outside]
        if not self.stated.limits_workspace:
            return []
        asked = merging.workspace_grant([self.stated])
        both = merging.intersection(merging.workspace_grant(self._earlier), asked)
        self._ignored += [f"part of the grant of {path}" for path, ops in asked.items() if both.get(path) != ops]
        return [Allowance(prefix, operations, self.stated.source) for prefix, operations in both.items()]

    def _lower_bounds(self) -> dict[str, Any]:
        # Without a budget no priced call is admitted, so even the first one widens a run.
        present = {**asdict(Limits()), "expires": DEFAULT_LIFETIME, "budget": 0, **merging.values(self._earlier)}
        lower = {
            name: value
            for name, value in self.stated.values.items()
            if name in BOUNDS and (present.get(name) is None or value <= present[name])
        }
        self._ignored += [name for name in self.stated.values if name not in lower]
        return lower

    def _stricter_gate(self) -> dict[str, str]:
        present = merging.gate(self._earlier)
        stricter = {
            tier: verdict
            for tier, verdict in self.stated.gate.items()
            if VERDICTS.index(verdict) >= VERDICTS.index(present.get(tier, "allow"))
        }
        self._ignored += [f"gate.{tier}" for tier in self.stated.gate if tier not in stricter]
        return stricter


def read_workspace_file(root: str, home: str, state: StateDir) -> Settings | None:
    """Trust is judged on the very bytes that are parsed."""
    path = f"{root}/{FILE_NAME}"
    if not os.path.lexists(path):
        return None
    content = config_file.read_bytes(path, regular_only=True)
    settings = config_file.parse(content, path, home)
    settings.is_trusted = False
    if os.path.exists(state.database):
        with Store(state) as store:
            pinned = store.host.trusted_hash(path)
        settings.is_trusted, settings.was_trusted = pinned == settings.digest, pinned is not None
    return settings


def pin(target: str | None, environ: Mapping[str, str], revoke: bool = False) -> Settings:
    """Pin, or unpin, the content of a workspace's file. `target` is the file or its directory."""
    home, target = home_dir(environ), target and os.path.expanduser(target)
    if target is not None and not os.path.isdir(target):
        if os.path.basename(target) != FILE_NAME:
            if not os.path.lexists(target):
                raise InputError(f"{target}: no such file or directory", "check the path")
            raise InputError(f"{target}: only a workspace's {FILE_NAME} needs trust", "pass other files with --config")
        target = os.path.dirname(target) or "."
    root = workspace.find(workspace.current_dir(), home) if target is None else os.path.realpath(target)
    path = f"{root}/{FILE_NAME}"
    content = b"" if revoke else config_file.read_bytes(path, regular_only=True)
    settings = config_file.parse(content, path, home)
    with Store(StateDir.from_environment(environ)) as store:
        settings.was_trusted = store.host.trusted_hash(path) is not None
        if revoke:
            store.host.distrust(path)
        else:
            store.host.trust(path, settings.digest)
    return settings
