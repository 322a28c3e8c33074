"""Loading a run's settings. Later sources win: the user's file, the runner, the workspace's, --config, the options."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import Settings, error_context
from chio_sandbox.errors import InputError
from chio_sandbox.policy import workspace
from chio_sandbox.policy.resources import Resources
from chio_sandbox.store.state_dir import StateDir, user_settings_file

if TYPE_CHECKING:
    from chio_sandbox.policy.trust import UntrustedFile


class SettingsSources(Struct, frozen=True):
    user: Settings | None
    runner: Settings | None
    local: Settings | None  # the workspace's file, or only its narrowing part if it is not trusted
    chosen: Settings | None  # --config
    document: Settings | None  # a dict given to the Python API
    typed: Settings
    untrusted: "UntrustedFile | None"

    @property
    def in_order(self) -> list[Settings]:
        return list(filter(None, (self.user, self.runner, self.local, self.chosen, self.document, self.typed)))

    @property
    def digests(self) -> dict[str, str]:
        """Of --config, and of the workspace's file by whether it is trusted."""
        own = {"untrusted": self.untrusted.stated} if self.untrusted else {"trusted": self.local}
        return {role: file.digest for role, file in {"config": self.chosen, **own}.items() if file}


def load(
    options: RunOptions, typed: Settings, resources: Resources, environ: Mapping[str, str], state: StateDir
) -> SettingsSources:
    home, user_file = typed.home, user_settings_file(environ)
    user = _read(user_file, home) if os.path.lexists(user_file) else None
    runner = local = chosen = document = untrusted = None
    if options.runner is not None:
        from chio_sandbox.config import bundled

        with error_context(options.label("runner")):
            runner_file = bundled.runner(options.runner)
        runner = _read(runner_file, home)
    if options.config is not None:
        asked = typed.host_path(options.config, f"{options.label('config')} {options.config}")
        resources.followed(asked)
        chosen = _read(asked.path, home)
    own_file = f"{resources.root}/{workspace.FILE_NAME}"
    if os.path.lexists(own_file) and not (chosen and os.path.realpath(chosen.source) == own_file):
        from chio_sandbox.policy import trust

        local = trust.read_workspace_file(resources.root, home, state)
        if local and not local.is_trusted:
            files_grant = options.grant is None and not options.ignores_granting_files
            untrusted = trust.UntrustedFile(local, list(filter(None, (user, runner))), files_grant)
            local = untrusted.narrowing
    if options.document is not None:
        from chio_sandbox.config import config_file

        document = config_file.from_document(options.document[0], "config", options.document[1], home)
    return SettingsSources(user, runner, local, chosen, document, typed, untrusted)


def _read(path: str, home: str) -> Settings:
    from chio_sandbox.config import config_file

    return config_file.read(path, home)


def require_unchanged(
    before: Mapping[str, str], now: Mapping[str, str], root: str, run: str, config: str | None, remedy: str
) -> None:
    """For the `digests` of a run's files, when those are read again. `remedy` is for `config`, which None leaves out.

    Nobody types these files' names again, so nobody would think of reading what a worker has made of them.
    """
    own = before.get("trusted") or before.get("untrusted")
    if own and "trusted" not in now and now.get("untrusted") != own:
        raise InputError(
            f"{root}/{workspace.FILE_NAME} has changed or gone since run {run} began",
            "put it back, or read it and run 'chioctl trust'",
        )
    if config and now.get("config") != before.get("config"):
        raise InputError(f"{config} has changed since run {run} began", f"read it, then {remedy}")
