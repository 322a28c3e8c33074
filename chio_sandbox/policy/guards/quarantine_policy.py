"""What the host would run or obey that only a look at this host can tell."""

import os
from collections.abc import Iterable, Iterator
from functools import cache

from chio_sandbox.guards import secrets
from chio_sandbox.guards.quarantine import names, zone
from chio_sandbox.guards.quarantine.zones import QuarantinePolicy
from chio_sandbox.hostfs import host_files, strict_reading
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.linux import own_python
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.git import named_programs
from chio_sandbox.policy.guards import selection
from chio_sandbox.policy.resources import writable_host_paths

_RUN_FROM_HOME = """
    .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshenv .zshrc .zprofile .zlogin
    .gitconfig .vimrc .tmux.conf .xprofile .pam_environment .ssh .local/bin .local/lib bin .config/git .config/fish
    .config/nvim .config/autostart .config/systemd .config/environment.d .config/direnv .config/Code/User .claude.json
""".split()  # noqa: SIM905


def choose(plan: Plan) -> QuarantinePolicy:
    spec, workspace = plan.spec, plan.spec.workspace
    hides_credentials = secrets.NAME in spec.guards
    if zone.NAME not in spec.guards:
        included = named_programs.find(workspace, plan.host_home, os.environ).included if hides_credentials else []
        return QuarantinePolicy(False, hides_credentials, included=_names_of(plan, filter(_has_credentials, included)))
    # Symlinks are followed only from the directories where the user's own tools start, so start-up needs no tree walk.
    obeyed = [f"{top}/{entry}" for top in spec.project_dirs for entry in (*names.OBEYED, ".venv", "node_modules")]
    obeyed += strict_reading.paths_in(f"{workspace}/.git/hooks") + [
        f"{workspace}/.git/{entry}" for entry in ("hooks", "config")
    ]
    selection.require_open(plan, obeyed)
    is_symlink = cache(os.path.islink)
    linked = [path for path in obeyed if trace(path, is_symlink).hops]
    from_home = [f"{plan.host_home}/{entry}" for entry in _RUN_FROM_HOME]
    from_home = [path for path in from_home if path not in paths.ancestors(workspace)]
    by_git = named_programs.find(workspace, plan.host_home, os.environ)
    named = selection.names_of(
        plan, (*linked, *from_home, *_shadowing_on_path(plan), *by_git.host_paths, *own_python.installation())
    )
    return QuarantinePolicy(
        True, hides_credentials, named, by_git.relative, _names_of(plan, by_git.included), by_git.pushing
    )


def trusted_program(plan: Plan, name: str) -> str | None:
    """The first on PATH that no worker, of this run or an earlier one, could have written."""
    writable = WorkerWritable((*plan.spec.writable_earlier, *writable_host_paths(plan.view, plan.spec.grant)))
    for directory in filter(os.path.isabs, (*os.get_exec_path(), *os.defpath.split(":"))):
        route = trace(f"{directory}/{name}")
        if os.access(route.real, os.X_OK) and not writable.controls(route):
            return route.real
    return None


def _names_of(plan: Plan, host_paths: Iterable[str]) -> list[str]:
    return [name for path in host_paths if (name := plan.view.name_of(trace(path).real))]


def _has_credentials(settings: str) -> bool:
    from chio_sandbox.guards.quarantine import git_config

    return git_config.without_credentials(found := strict_reading.content(settings)) != found


def _shadowing_on_path(plan: Plan) -> Iterator[str]:
    """In a directory on PATH, each name under which the user's shell now finds a program further on."""
    searched = [os.path.abspath(directory or ".") for directory in os.get_exec_path()]
    for number, directory in enumerate(searched):
        # A virtualenv is held whole, and is by far the commonest case.
        if plan.view.name_of(real := trace(directory).real) and not os.path.exists(
            f"{real}/../{names.VIRTUALENV_MARK}"
        ):
            later = {name for other in searched[number + 1 :] for name in host_files.names_in(other)}
            yield from (
                f"{directory}/{name}"
                for name in {*later, "chio-run", "chioctl", "git"}
                if not os.path.isdir(f"{real}/{name}")
            )
