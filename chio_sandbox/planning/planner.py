"""Planning a launch. It looks at the host, and changes nothing."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping

import chio_sandbox
from chio_sandbox.brokers.files.view import Resource, View, ViewEntry
from chio_sandbox.confine.launch import CONTROL_DIR, HOME
from chio_sandbox.errors import InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens.rights import DELEGATE
from chio_sandbox.linux.mounts import host_mounts
from chio_sandbox.planning import environment
from chio_sandbox.planning.caches.cache_plan import CachePlan
from chio_sandbox.planning.caches.private_caches import CacheFinder
from chio_sandbox.planning.plan import DEVICES, SCRATCH, SPECIAL_DIRS, Plan
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.planning.toolchains import discovery, runtime
from chio_sandbox.planning.toolchains.runtime import Runtime
from chio_sandbox.planning.toolchains.secret_search import SecretScanner
from chio_sandbox.store.state_dir import StateDir, home_dir, usual_dir

_ON_DEMAND = ("/etc", "/run", *SPECIAL_DIRS)
# Conda looks for settings in /var/lib. What is there on the host is still refused, by its own name.
_EMPTY = ("/dev/pts", "/dev/mqueue", "/opt", "/var/lib", CONTROL_DIR)
_SYMLINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
    "/etc/mtab": "/proc/self/mounts",
    "/var/run": "/run",
}
# Opened by the broker, their files would act with the supervisor's authority.
_CONTROL_FILE_SYSTEMS = """
    proc sysfs cgroup cgroup2 debugfs tracefs securityfs configfs bpf fusectl binfmt_misc
""".split()  # noqa: SIM905


def make_plan(spec: RunSpec, state: StateDir, environ: Mapping[str, str]) -> Plan:
    who = environment.caller()
    home = os.path.realpath(home_dir(environ))
    mounts = host_mounts()
    # Runs without CHIO_HOME use the usual directory, so it is hidden even while this run uses another.
    hidden = (
        state.path,
        os.path.realpath(usual_dir(environ)),
        *(mount.path for mount in mounts if mount.kind in _CONTROL_FILE_SYSTEMS),
    )
    refuse_hidden((*(each.host for each in spec.resources), *(each.real for each in spec.sockets)), hidden)

    view = View(list(spec.resources))
    shown = placements(spec, view)
    windows = [mount.path for mount in mounts if "drvfs" in f"{mount.kind} {mount.options}"]
    finder = discovery.ToolchainFinder(spec, environ, home, windows)
    tools = finder.detect()
    made_up = {
        path: text.encode() for path, text in {**environment.etc_files(who, spec.backend), **tools.made_up}.items()
    }
    trust = {}
    if spec.authority:
        from chio_sandbox.planning import credential_view, worker_trust

        roots = spec.authority.certificate, *worker_trust.added_by_host(environ, spec.worker_writable)
        made_up |= worker_trust.files("".join(roots)) | credential_view.files(spec)
        trust = worker_trust.variables()
    mounted, cached = _runtime(
        spec,
        state,
        environ,
        finder,
        tools,
        hidden={*hidden, *_kept_from_runtime(spec, view), *made_up, *_SYMLINKS},
        mount_points={*(mount.path for mount in mounts), *SCRATCH, *shown},
    )
    scratch = tuple(path for path in (*SCRATCH, *cached.roots) if path not in shown)
    served = tuple(f"{place}/" for place in shown)

    def is_served(path: str) -> bool:
        return f"{path}/".startswith(served)

    def is_visible(path: str) -> bool:
        real = finder.trace(path).real
        return is_served(os.path.normpath(path)) or is_served(real) or mounted.covers(real) or real in frame

    for path, resource in sorted(shown.items()):
        _place(view, path, resource, mounted)
    entries = {path: ViewEntry(on_demand=True) for path in (*_ON_DEMAND, HOME)}
    unmasked = [path for each in cached.unmasked.values() for path in each]
    directories = (*_EMPTY, *scratch, *mounted.directories, *mounted.split, *unmasked, home)
    entries |= {path: ViewEntry() for path in directories if path != "/" and path not in entries}
    entries |= {path: ViewEntry("file") for path in (*DEVICES, *mounted.files)}
    entries |= {path: ViewEntry("file", content) for path, content in made_up.items()}
    entries |= {each.real: ViewEntry("file") for each in spec.sockets if not mounted.covers(each.real)}
    symlinks = {**_SYMLINKS, **mounted.symlinks, **tools.symlinks, paths.WORKSPACE: spec.workspace}
    symlinks |= {link: text for link, text in tools.resource_symlinks.items() if not mounted.covers(link)}
    for hops in (*(trace(typed).hops for typed in spec.host_paths), *(each.symlinks for each in spec.sockets)):
        symlinks |= {link: text for link, text in hops.items() if not mounted.covers(link)}
    for path, entry in (
        *entries.items(),
        *((link, ViewEntry("link", os.fsencode(text))) for link, text in symlinks.items()),
    ):
        if path in scratch or not is_served(path):
            view.add(path, entry)
    frame = {path for path, _ in view.entries()}

    return Plan(
        spec=spec,
        who=who,
        view=view,
        shown=shown,
        runtime=mounted,
        caches=cached,
        scratch=scratch,
        kept_home=state.kept_home(spec.workspace, spec.home) if spec.home else None,
        home_symlinks={
            paths.rebase(path, home, HOME): path
            for path in sorted((*spec.host_paths, *spec.runtime, *tools.for_home))
            if path.startswith(home + "/") and not paths.is_under(path, spec.workspace)
        },
        variables={
            **environment.variables(environ, who, spec.cwd, is_visible),
            **tools.variables,
            **trust,
            **spec.git_variables,
            **cached.variables,
        },
        state_directory=state.path,
        hidden=hidden,
        host_home=home,
        control_files=_control_files(spec),
    )


def _runtime(
    spec: RunSpec,
    state: StateDir,
    environ: Mapping[str, str],
    finder: discovery.ToolchainFinder,
    tools: discovery.Toolchains,
    hidden: set[str],
    mount_points: set[str],
) -> tuple[Runtime, CachePlan]:
    asked = [finder.trace(path) for path in spec.runtime]
    named = {route.real for route in asked}
    taken = hidden | named

    def can_replace(path: str) -> bool:
        return finder.is_usable(path, may_hold_workspace=True) and _is_mountable(finder.trace(path).real)

    cached = CacheFinder(spec, state, environ, finder.home, can_replace, hidden, named, mount_points).find()
    finder.add_environments(cached.environments)
    cached.roots += [path for path in tools.scratch if can_replace(path) and not paths.is_under_any(path, taken)]
    # A coordinator may start chio-run by its host path, and an editable install keeps its code elsewhere.
    own = chio_sandbox.__path__ if spec.granted(DELEGATE) else []
    found = [
        route
        for route in map(finder.trace, dict.fromkeys((*tools.paths, *own)))
        if _is_mountable(route.real) and not paths.is_under_any(route.real, cached.layers)
    ]
    # uvx and `uv run --with` put an environment among the unpacked wheels.
    for layer, unmasked in cached.unmasked.items():
        inside = [real for path in tools.paths if (real := finder.trace(path).real).startswith(f"{layer}/archive-v")]
        unmasked[:] = sorted({*unmasked, *(paths.split(real)[0] for real in inside if real.endswith("/pyvenv.cfg"))})
    # Credentials are masked silently, but a look for one at the top of a --runtime directory gets a receipt.
    watched = {path for path in runtime.credentials_in(named) if paths.split(path)[0] in named}
    scanner = SecretScanner(state.path, skipped={*hidden, *cached.roots})
    sources = {finder.trace(path).real for path in tools.sources}
    _scan_for_secrets(scanner, {*(route.real for route in found), *cached.environments}, sources, cached.roots)
    masked = {*scanner.absent, *runtime.credentials_in(set(tools.installations))} - named
    mounted = runtime.assemble(
        [*map(finder.trace, runtime.system_paths()), *found, *asked],
        secrets=masked,
        hidden=hidden | watched,
        mount_points=mount_points,
        replaced=cached.roots,
    )
    mounted.secrets, mounted.stand_ins = sorted(masked), scanner.stand_ins
    # A program expects to write in its own directory, so showing that read-only would only make it fail later.
    own_dirs = (path for path in mounted.directories if path in named and path.startswith(f"{finder.home}/."))
    mounted.amendable = [path for path in own_dirs if path not in mounted.masks]
    mounted.masks |= {path: [] for path in mounted.amendable}
    mounted.directories += cached.layers
    mounted.layered += cached.layers
    for layer, masks in cached.layers.items():
        absent = {*masks, *(path for path in (*masked, *watched) if path.startswith(f"{layer}/"))}
        mounted.masks[layer] = paths.outermost(absent)
    mounted.symlinks |= {link: text for link, text in cached.symlinks.items() if not mounted.covers(link)}
    return mounted, cached


def _kept_from_runtime(spec: RunSpec, view: View) -> set[str]:
    """No guard is asked about the runtime, so what a rule hides must not be in it."""
    ruled = (path for path in spec.read_denied if not view.holder_of(path))
    unreadable = filter(os.path.exists, (os.path.realpath(view.host_path_of(path)) for path in ruled))
    return {*(resource.host for resource in spec.resources), *spec.settings_files, *unreadable}


def _scan_for_secrets(scanner: SecretScanner, found: set[str], sources: set[str], replaced: list[str]) -> None:
    """Of the system's directories, only those are scanned where people put their own scripts and settings."""
    tops = {path for path in found if not runtime.is_system(path) and not paths.is_under(path, "/nix/store")}
    tops |= {path for path in ("/usr/local/bin", "/usr/local/etc") if os.path.realpath(path) == path}
    for top in tops:
        holder = next(
            (directory for directory in paths.ancestors(top) if directory in tops or directory in replaced), None
        )
        if holder not in tops or top in sources:
            scanner.scan(top, is_source=top in sources)


def refuse_hidden(host_paths: Iterable[str], hidden: Collection[str]) -> None:
    for path in host_paths:
        if paths.is_under_any(path, hidden):
            raise InputError(f"{path}: no worker may see the state directory or Linux's controls", "leave it out")


def placements(spec: RunSpec, view: View) -> dict[str, Resource]:
    """The workspace appears at its host path, and every other resource at its name.

    A resource that lies inside another appears there too, under its own name, so that the outer one's grant
    can't reach it.
    """
    workspace, *others = spec.resources
    asked_by_path = {view.holder_of(view.name_of(trace(path).real) or "/") for path in spec.host_paths}
    places = [(workspace.host, workspace)]
    for resource in others:
        if resource.name != view.outside_name(resource.host):
            places.append((resource.name, resource))
        if resource in asked_by_path:
            places.append((resource.host, resource))
    places += [
        (paths.rebase(inner.host, outer.host, place), inner)
        for place, outer in places
        for inner in spec.resources
        if inner is not outer and paths.is_under(inner.host, outer.host)
    ]
    shown = dict(places)
    for place, resource in places:
        for other_place, other in places:
            is_natural = resource.host == paths.rebase(place, other_place, other.host)
            if paths.is_under(place, other_place) and not is_natural:
                raise InputError(f"{other.name} and {resource.name} would both appear at {place}", "rename one")
    return shown


def _place(view: View, path: str, resource: Resource, mounted: Runtime) -> None:
    is_at_home = path == resource.host
    taken = (*mounted.directories, *mounted.files, *mounted.symlinks, *_ON_DEMAND, *SCRATCH, *_SYMLINKS)
    if paths.is_under(path, HOME) or (not is_at_home and any(paths.overlap(path, other) for other in taken)):
        raise InputError(f"{resource.name}: the sandbox needs {path} for itself", "give the resource another name")
    entry = view.add(path, ViewEntry("folder" if resource.is_dir else "file"))
    assert entry, "resources are placed first, so nothing is in the way"
    entry.resource = resource


def _control_files(spec: RunSpec) -> dict[str, bytes]:
    """What the worker finds in the control directory. Our own Python is always in its view."""
    starters = {f"bin/{name}": os.fsencode(_starter(name)) for name in ("chio-run", "chioctl")}
    copies = {file.control_name: os.fsencode(file.content) for file in spec.home_files if file.copy_of and file.content}
    with open(f"{os.path.dirname(__file__)}/inside.py", "rb") as client:
        return {**starters, **copies, "inside.py": client.read()}


def _starter(name: str) -> str:
    """It needs no shell, which a profile may forbid, unless Python's path doesn't fit on a #! line."""
    python, client = os.path.realpath(sys.executable), f"{CONTROL_DIR}/inside.py"
    if python.split() == [python] and len(os.fsencode(python)) < 200:
        start = f"import sys; sys.argv.insert(1, {name!r}); __file__ = {client!r}; exec(open(__file__, 'rb').read())"
        return f"#!{python} -IS\n{start}\n"
    python = python.replace("'", "'\\''")
    return f"#!/bin/sh\nexec '{python}' -I -S {client} {name} \"$@\"\n"


def _is_mountable(real: str) -> bool:
    """Whether a detected toolchain can be shown. Root's launcher can't enter another user's private directory."""
    if real in SCRATCH or real in _ON_DEMAND or paths.is_under_any(real, SPECIAL_DIRS):
        return False
    return os.geteuid() != 0 or all(
        status.st_uid == 0 or status.st_mode & os.X_OK
        for status in map(os.stat, filter(os.path.exists, paths.ancestors(real)))
    )
