"""Choosing a run's guards, and telling them which places on this host they must protect."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

import chio_sandbox
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Guard
from chio_sandbox.kernel.guards import gitconfig, host_executed, integrity, secrets
from chio_sandbox.kernel.guards.rules import ImportPathRule, KeptName, PathRule, is_pattern
from chio_sandbox.supervisor.links import trace
from chio_sandbox.supervisor.plan import Plan
from chio_sandbox.supervisor.spec import Rule

_RUN_FROM_HOME = """
    .profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshenv .zshrc .zprofile .zlogin
    .gitconfig .vimrc .tmux.conf .xprofile .pam_environment .ssh .local/bin bin .config/git .config/fish .config/nvim
    .config/autostart .config/systemd .config/environment.d .config/direnv .config/Code/User .claude.json
""".split()  # noqa: SIM905
_IMPORTED_BY_US = (
    "chio_sandbox",
    "click",
    "cryptography",
    "msgspec",
    "_cffi_backend",
    "typing_extensions",
    "bcrypt",
)
_IMPORTED_BY_PYTHON = ("sitecustomize", "usercustomize", "apport_python_hook", "org")


def build_guards(plan: Plan) -> list[Guard]:
    spec = plan.spec
    hidden = [name for path in plan.hidden if (name := plan.view.name_of(path))]
    guards: list[Guard] = [integrity.IntegrityGuard()]
    if hidden:
        guards.append(PathRule(integrity.NAME, "no worker may see it", ("see", "read", "write"), literals=hidden))
    if obeyed := _names(plan, spec.settings_files):
        guards.append(PathRule(integrity.NAME, "later runs take their settings from it", ("write",), literals=obeyed))
    guards += [_rule_guard(plan, rule) for rule in spec.rules]
    # Links are followed only from the folders where the user's own tools start, so start-up needs no tree walk.
    tops = [folder for folder in (spec.cwd, *paths.ancestors(spec.cwd)) if paths.is_under(folder, spec.workspace)]
    if secrets.NAME in spec.guards:
        links = [path for top in tops for path in _entries(top) if secrets.has_secret_name(path)]
        guards.append(secrets.SecretsGuard(set(_names(plan, filter(os.path.islink, links)))))
    if host_executed.NAME in spec.guards:
        guards += _host_executed_guards(plan, tops)
    return guards


def workspace_parents(plan: Plan) -> set[str]:
    view = plan.view
    return {view.name_of(folder) or view.outside_name(folder) for folder in paths.ancestors(plan.spec.workspace)}


def _host_executed_guards(plan: Plan, tops: list[str]) -> Iterator[Guard]:
    name, workspace = host_executed.NAME, plan.spec.workspace
    yield host_executed.HostExecutedGuard(workspace)
    guarded = [f"{top}/{entry}" for top in tops for entry in host_executed.GUARDED]
    guarded += _entries(f"{workspace}/.git/hooks") + [f"{workspace}/.git/{entry}" for entry in ("hooks", "config")]
    linked = [path for path in guarded if os.path.realpath(path) != path]
    from_home = [f"{plan.host_home}/{entry}" for entry in _RUN_FROM_HOME]
    if run_by_host := _names(plan, (*linked, *from_home, *_named_by_git(plan))):
        yield PathRule(name, host_executed.REASON, ("write",), literals=run_by_host)
    if os.path.lexists(f"{workspace}/.git"):
        reason = "without it, a later run would take a folder further up for its workspace"
        yield KeptName(name, reason, f"{paths.WORKSPACE}/.git")
    if own := _names(plan, _own_installation()):
        yield PathRule(name, "chio-run itself is installed there", ("write",), literals=own)
    if searched := _names(plan, map(os.path.abspath, sys.path)):
        modules = {*sys.stdlib_module_names, *_IMPORTED_BY_US, *_IMPORTED_BY_PYTHON}
        yield ImportPathRule(name, "the next chio-run would import it", searched, modules)


def _rule_guard(plan: Plan, rule: Rule) -> Guard:
    """A rule that names a link holds for what the link leads to as well."""
    literal = [plan.view.host_path_of(path) for path in rule.paths if not is_pattern(path)]
    reason = f"the rule {rule.name} denies it"
    return PathRule(rule.name, reason, rule.deny, literals=_names(plan, literal), patterns=rule.paths)


def _names(plan: Plan, host_paths: Iterable[str]) -> list[str]:
    """What grants call these paths and the links on the way to them, where they lie in a resource."""
    routes = map(trace, host_paths)
    steps = {step for route in routes for step in (*route.hops, route.real)}
    return sorted(name for step in steps if (name := plan.view.name_of(step)))


def _own_installation() -> Iterator[str]:
    yield from (*chio_sandbox.__path__, sys.executable, os.path.abspath(sys.argv[0]))
    for prefix in {sys.prefix, sys.base_prefix}:
        yield from (f"{prefix}/{part}" for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
    yield from (folder for folder in sys.path if folder.endswith("-packages"))


def _named_by_git(plan: Plan) -> Iterator[str]:
    """Hook folders, included files and monitors that the user's git settings already name."""
    home, workspace = plan.host_home, plan.spec.workspace
    pending = [f"{workspace}/.git/config", f"{home}/.gitconfig", f"{home}/.config/git/config"]
    for config in pending:
        settings = None
        with suppress(OSError):
            if os.path.isfile(config):
                with open(config, "rb") as file:
                    settings = gitconfig.parse(file.read(1 << 20))
        for key, value in settings or ():
            path = home + value[1:] if value.startswith("~/") else value
            if value and key in ("core.hookspath", "core.fsmonitor") and value not in ("true", "false"):
                yield os.path.join(workspace, path)
            elif value and key.startswith(("include.", "includeif.")) and key.endswith(".path"):
                included = os.path.join(os.path.dirname(config), path)
                yield included
                if len(pending) < 32:
                    pending.append(included)


def _entries(folder: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder)]
    except OSError:
        return []
