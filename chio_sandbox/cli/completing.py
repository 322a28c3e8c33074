"""Names for the shell to complete. It makes no state directory, and a fault only means that there are none."""

import os
import re
from contextlib import suppress

from chio_sandbox.admin import manage_approvals
from chio_sandbox.brokers.credentials.ready_made import READY_MADE
from chio_sandbox.config import bundled, config_file
from chio_sandbox.errors import ChioError
from chio_sandbox.guards import GUARD_NAMES
from chio_sandbox.kernel import accounts, profiles
from chio_sandbox.policy import workspace
from chio_sandbox.store import forks, undo
from chio_sandbox.store.state_dir import StateDir, home_dir, user_settings_file
from chio_sandbox.store.store import Store

_MAX_NAMES = 200
_PLAIN = re.compile(r"[\w.=+-]+", re.ASCII)  # a completion script must be given nothing that it could expand


def names(kind: str, start: str) -> list[str]:
    """Newest first, for ids."""
    with suppress(ChioError, OSError):
        return [name for name in _all(kind) if name.startswith(start) and _PLAIN.fullmatch(name)][:_MAX_NAMES]
    return []


def _all(kind: str) -> list[str]:
    fixed = {
        "guard": GUARD_NAMES,
        "role": accounts.ROLES,
        "operation": ("read", "write"),
        "gate": [f"{tier}={verdict}" for tier in profiles.TIERS for verdict in profiles.VERDICTS],
    }
    if kind in fixed:
        return list(fixed[kind])
    if kind == "runner":
        return sorted(name[:-5] for name in os.listdir(bundled.directory("runners")) if name.endswith(".toml"))
    if kind == "program":
        directories = filter(os.path.isdir, os.get_exec_path())
        return sorted(
            {name for directory in directories if os.access(directory, os.R_OK) for name in os.listdir(directory)}
        )
    state = StateDir.from_environment(os.environ)
    if kind in ("route", "server", "profile", "credential"):
        return _defined(kind)
    if not os.path.exists(state.database):
        return []
    with Store(state) as store:
        if kind == "agent":
            return list(store.agents().values())
        found = _ids(kind, store)
        return ["last", *reversed(found)] if found else []


def _ids(kind: str, store: Store) -> list[str]:
    if kind == "fork or run":
        return _ids("kept run", store) + _ids("fork", store)
    if kind == "kept run":
        return [record.id for record in undo.listing(store.directory)]
    if kind == "run":
        return [record.id for record in store.runs.records()]
    if kind == "fork":
        return [fork.id for fork in forks.listing(store.directory)]
    if kind == "consent":
        return [consent["body"]["id"] for consent, withdrawn_at in store.registry.consents() if withdrawn_at is None]
    if kind == "question":
        return [call.id for call in manage_approvals.waiting(store.directory)]
    return store.registry.grant_ids()


def _defined(kind: str) -> list[str]:
    """By the user's own file, or the workspace's."""
    home, found = home_dir(os.environ), ["anthropic", "openai", "default"] if kind == "route" else []
    found += READY_MADE if kind == "credential" else ()
    files = [user_settings_file(os.environ)]
    with suppress(ChioError):
        files.append(f"{workspace.find(workspace.current_dir(), home)}/{workspace.FILE_NAME}")
    for path in files:
        with suppress(ChioError):
            settings = config_file.parse(config_file.read_bytes(path, regular_only=True), path, home)
            named = [each.name for each in (settings.routes if kind == "route" else settings.credentials)]
            found += (
                named
                if kind in ("route", "credential")
                else settings.servers
                if kind == "server"
                else settings.profiles
            )
    return list(dict.fromkeys(found))
