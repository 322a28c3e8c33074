"""What a failed command lacked in the sandbox though no call was refused, and the remedy for each.

Only here is the host asked what it has. The worker has gone by then, and a sub-worker's run has no summary.
"""

import os
import re
import signal
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from chio_sandbox.confine.launch import HOME
from chio_sandbox.diagnostics.summary.advice import Advice, Doubt
from chio_sandbox.diagnostics.summary.mentions import Mentions
from chio_sandbox.hostfs.host_files import paths_in
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import globs, paths
from chio_sandbox.linux import network
from chio_sandbox.planning.environment import HOME_DIRS
from chio_sandbox.planning.plan import SPECIAL_DIRS, Plan
from chio_sandbox.planning.toolchains.managers import download_dirs
from chio_sandbox.policy import workspace
from chio_sandbox.policy.resources import obstacle
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.text import quoted, shown, some_of

# The C library, GnuTLS, shells and git look for these as a matter of course, and have what they need without.
_ROUTINE = (
    "/sys/fs",
    "/etc/gnutls",
    "/run/nscd",
    "/run/systemd",
    "/etc/profile",
    "/etc/gitconfig",
    f"{HOME}/.gitconfig",
)
# Whoever reaches one of these acts as the user, or as root.
_ACTS_AS_THE_USER = r"docker|podman|containerd|crio|libvirt|lxd|agent|ssh|gnupg|keyring|bus|systemd|X11|wayland|tmux"
# So do ssh, Docker, Android's debugger, VNC, X11, Kubernetes, Jupyter, and the debuggers of Chromium and Node.
_RUN_COMMANDS = (22, 2375, 2376, 5037, 5900, 5901, *range(6000, 6020), 6443, 8888, 9222, 9229)
_NOT_ADVISED = "no flag is advised, since whoever reaches it may act as you; run that step outside"
_MAX_JUDGED = 32
_MAX_NAMED = 5


def lines(plan: Plan, outcome: Outcome, advice: Advice) -> Iterator[str]:
    if outcome.status == 128 + signal.SIGINT:
        return
    if outcome.status == 128 + signal.SIGSYS:
        yield "a 32-bit program is killed with this status at its first system call; use a 64-bit build"
    if programs := [*outcome.clues.nesting]:
        yield (
            f"refused a namespace or other inner sandbox to {some_of(programs)}; no flag permits one, so switch it "
            "off (Chromium: --no-sandbox), or run the command without bwrap or unshare"
        )
    mentions = Mentions(plan.spec.command, outcome.clues.output_tails)
    yield from _Missed(plan, outcome, advice, mentions).lines()
    if ports := mentions.refused_ports() - {port for _, port in plan.ports}:
        for port in sorted(ports & network.listening_ports())[:_MAX_NAMED]:
            remedy = _NOT_ADVISED if port in _RUN_COMMANDS else f"{permit_with(plan)} --net localhost:{port}"
            yield f"the host's port {port} is not on the sandbox's own localhost; {remedy}"


def named_sockets(plan: Plan, outcome: Outcome) -> list[str]:
    """The host's sockets outside the resources that a failed command names."""
    named = map(_without_var_run, Mentions(plan.spec.command, outcome.clues.output_tails).paths(HOME))
    return [path for path in dict.fromkeys(named) if is_socket(path) and not plan.view.name_of(path)]


def socket_remedy(path: str, plan: Plan) -> str:
    route = trace(path)
    if paths.is_under_any(route.real, plan.hidden):
        return "no flag permits it"
    if any(re.search(_ACTS_AS_THE_USER, "/".join(each.split("/")[-2:])) for each in (path, route.real)):
        return _NOT_ADVISED
    return f"{permit_with(plan)} --net {quoted(f'unix:{route.real}')}"


def permit_with(plan: Plan) -> str:
    return "permit with a new grant that has" if plan.spec.token else "permit with"


def is_socket(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(os.stat(path).st_mode)
    return False


class _Missed:
    def __init__(self, plan: Plan, outcome: Outcome, advice: Advice, mentions: Mentions) -> None:
        self._plan, self._clues, self._advice = plan, outcome.clues, advice
        self._refused = {plan.view.host_path_of(each.path) for each in outcome.tally.refusals.values() if each.path}
        self._downloads = download_dirs(plan.host_home)
        self._mentioned = list(dict.fromkeys(_without_var_run(path) for path in mentions.paths(HOME)))
        self._named_sockets = named_sockets(plan, outcome)

    def lines(self) -> Iterator[str]:
        found = list(islice(filter(self._is_absent_inside, dict.fromkeys(self._candidates())), _MAX_JUDGED))
        sockets = dict.fromkeys((*self._sockets_in_resources(), *self._sockets_among(found)))
        granted = {each.real for each in self._plan.spec.sockets}
        for path in islice((each for each in sockets if os.path.realpath(each) not in granted), _MAX_NAMED):
            yield f"{shown(path)} is a dead end inside; {socket_remedy(path, self._plan)}"
        found = [path for path in found if not any(paths.is_under(socket, path) for socket in sockets)]
        doubts = {path: self._doubt_about(path) for path in found}
        safe = [path for path in found if doubts[path] is None]
        safe = [path for path in safe if not paths.is_under_any(paths.split(path)[0], safe)]
        doubted = [path for path in found if doubts[path] and not any(paths.overlap(path, each) for each in safe)]
        doubted = [path for path in doubted if not any(other.startswith(f"{path}/") for other in doubted)]
        if safe:
            flags = " ".join(f"--runtime {quoted(path)}" for path in safe[:_MAX_NAMED])
            yield f"only the host has {some_of(safe, _MAX_NAMED)}; if the command needs that, permit with {flags}"
        if large := [path for path in doubted if doubts[path] == Doubt(None)]:
            yield f"only the host has {some_of(large)}, too large to search for secrets; check it, then pass --runtime"
        if rest := [path for path in doubted if path not in large]:
            yield f"only the host has {some_of(rest)}; no flag is advised for what may be private, or is the host's own"

    def _candidates(self) -> Iterator[str]:
        """Host paths, the likeliest cause first. A look-up tells only the first name that is missing."""
        plan, misses = self._plan, self._clues.misses
        for path in self._mentioned:
            if paths.is_under(path, HOME):
                if not (plan.kept_home and os.path.lexists(paths.rebase(path, HOME, plan.kept_home))):
                    yield from self._in_home(path)
            elif paths.is_under_any(path, misses) or paths.is_under_any(path, (*plan.scratch, *plan.runtime.secrets)):
                yield path
            else:
                refused = next(filter(self._refused.__contains__, paths.ancestors(path)), None)
                yield from [path] if refused and self._advice.doubt_about(refused) else ()
        for path in reversed(misses):
            if path not in _ROUTINE and not self._is_made_at_launch(path):
                yield from self._in_home(path) if paths.is_under(path, HOME) else [path]

    def _in_home(self, path: str) -> Iterator[str]:
        """The program's whole directory, since one file of it is seldom enough, and then the path itself."""
        on_host = paths.rebase(path, HOME, home := self._plan.host_home)
        if paths.is_under_any(path, self._plan.home_symlinks) or not os.path.exists(on_host):
            return
        downloads = [each for each in self._downloads if paths.overlap(each, on_host) and os.path.isdir(each)]
        common = {HOME, *(f"{HOME}/{name}" for name in HOME_DIRS)}
        if path in common:
            return
        if downloads:
            yield from (each for each in downloads if each not in self._plan.runtime.layered)
            return
        top = next(each for each in (path, *paths.ancestors(path)) if paths.split(each)[0] in common)
        if not self._is_made_at_launch(top):
            yield paths.rebase(top, HOME, home)
        if not self._is_made_at_launch(path):
            yield on_host

    def _is_made_at_launch(self, path: str) -> bool:
        """Whether the launch itself made that name, or one beneath it."""
        plan = self._plan
        files = (f"{HOME}/{file.path}" for file in plan.spec.home_files)
        return any(paths.is_under(each, path) for each in (*plan.home_symlinks, *plan.caches.tool_settings, *files))

    def _is_absent_inside(self, path: str) -> bool:
        plan, runtime = self._plan, self._plan.runtime
        if not os.path.exists(path) or path in plan.scratch or path in self._refused:
            return False
        if paths.is_under_any(path, runtime.secrets):
            return True
        if plan.view.name_of(path) or any(paths.is_under(place, path) for place in plan.shown):
            return False
        # What is shown at its host path can still be missed under the worker's HOME.
        return not runtime.covers(path) or paths.rebase(path, plan.host_home, HOME) in self._clues.misses

    def _doubt_about(self, path: str) -> Doubt | None:
        plan, route = self._plan, trace(path)
        kept_out = [globs.fixed_dir(each) if globs.is_pattern(each) else each for each in plan.spec.read_denied]
        barred = (
            *plan.hidden,
            *plan.spec.settings_files,
            *plan.runtime.secrets,
            *map(plan.view.host_path_of, kept_out),
        )
        if (
            any(paths.overlap(route.real, each) for each in (*barred, *(each.host for each in plan.view.resources)))
            or (paths.is_under_any(route.real, SPECIAL_DIRS) and not route.real.startswith("/dev/shm/"))
            or plan.spec.worker_writable.symlink_on(route)
            or workspace.is_too_wide(route.real, plan.host_home)
            or obstacle(route.real)
        ):
            return Doubt(path)
        return None if path in self._downloads else self._advice.doubt_about(path)

    def _sockets_in_resources(self) -> Iterator[str]:
        names = (name for name, is_workers in reversed(self._clues.sockets.items()) if not is_workers)
        return filter(is_socket, map(self._plan.view.host_path_of, names))

    def _sockets_among(self, found: Iterable[str]) -> Iterator[str]:
        sockets = [*filter(is_socket, found), *self._named_sockets]
        yield from sockets
        for directory in found:
            if directory.startswith("/run/") and not any(paths.is_under(each, directory) for each in sockets):
                yield from islice(filter(is_socket, paths_in(directory)), 1)


def _without_var_run(path: str) -> str:
    return paths.rebase(path, "/var/run", "/run") if paths.is_under(path, "/var/run") else path
