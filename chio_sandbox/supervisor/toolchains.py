"""Finding the toolchains that a command needs.

They come from a fixed list, the caller's PATH and the command itself. Nothing in a resource is read or
followed here, and no link that an earlier worker could have made, so a worker can't add a path to a later run.
"""

import glob
import os
import sys
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct, field

from chio_sandbox.kernel import paths
from chio_sandbox.store.state import xdg_folder
from chio_sandbox.supervisor.links import trace
from chio_sandbox.supervisor.spec import RunSpec

# The variable that moves a tool's folder, its default in the home folder, and the parts that hold programs.
# The variable is set for the worker too, since its own HOME is elsewhere.
_MANAGED: tuple[tuple[str, str, tuple[str, ...]], ...] = (
    ("PYENV_ROOT", ".pyenv", ("",)),
    ("PYTHONUSERBASE", ".local", ("lib/python3*",)),
    ("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", ("",)),
    ("RUSTUP_HOME", ".rustup", ("toolchains", "update-hashes", "settings.toml")),
    ("NVM_DIR", ".nvm", ("versions", "alias", "nvm.sh")),
    ("VOLTA_HOME", ".volta", ("bin", "tools")),
    ("MISE_DATA_DIR", ".local/share/mise", ("installs", "shims")),
    ("ASDF_DATA_DIR", ".asdf", ("",)),
    ("RBENV_ROOT", ".rbenv", ("",)),
)
_SHARED_ROOTS = ("/nix/store", "/home/linuxbrew/.linuxbrew", "/opt/hostedtoolcache")
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_MAX_LINKED_PROGRAMS = 256


class Toolchains(Struct):
    paths: list[str] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)


def detect(spec: RunSpec, environ: Mapping[str, str], home: str) -> Toolchains:
    command = spec.command[0]
    finder = _Finder(spec, home, os.path.realpath(xdg_folder(environ, "DATA", ".local/share")))
    for variable, default, parts in _MANAGED:
        root = environ.get(variable) or f"{home}/{default}"
        found = [path for part in parts for path in glob.glob(f"{glob.escape(root)}/{part}")]
        if os.path.isabs(root) and found:
            finder.found.variables[variable] = root
            for path in found:
                finder.add(path)
    # Our own Python is the likeliest base of a virtualenv whose links we may not follow.
    finder.add_program_folder(f"{sys.base_prefix}/bin")
    for root in _SHARED_ROOTS:
        finder.add(root)
    folders = [folder for folder in environ.get("PATH", os.defpath).split(":") if os.path.isabs(folder)]
    for folder in folders:
        finder.add_program_folder(os.path.normpath(folder), follow_links=True)
    for variable in ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT"):
        if os.path.isabs(environ.get(variable, "")):
            finder.add_program_folder(f"{environ[variable]}/bin")
    candidates = [os.path.join(spec.cwd, command)] if "/" in command else [f"{folder}/{command}" for folder in folders]
    if program := next(filter(os.path.isfile, candidates), None):
        finder.add_program(program)
        if (folder := os.path.dirname(os.path.normpath(program))).endswith("/bin"):
            finder.add_program_folder(folder)
    return finder.found


class _Finder:
    def __init__(self, spec: RunSpec, home: str, data_folder: str) -> None:
        self.found = Toolchains()
        self._home = os.path.realpath(home)
        self._data_folder = data_folder
        self._resources = [resource.host for resource in spec.resources]
        self._tainted = spec.tainted
        self._seen: set[str] = set()

    def add(self, path: str) -> None:
        if os.path.exists(path) and self._is_usable(path):
            self.found.paths.append(path)

    def add_program_folder(self, folder: str, follow_links: bool = False) -> None:
        if folder in self._seen or not os.path.isdir(folder) or not self._is_usable(folder):
            return
        self._seen.add(folder)
        self.add(folder)
        real = os.path.realpath(folder)
        prefix, name = paths.split(real)
        if paths.is_under(real, "/usr"):
            return
        is_virtualenv = os.path.isfile(f"{prefix}/pyvenv.cfg")
        if paths.is_under_any(real, self._tainted):
            # A worker could have left the signs of an installation, so only what is plainly Python's is shown.
            packages = glob.glob("lib/python3*/site-packages", root_dir=prefix) if is_virtualenv else []
            self._add_parts(prefix, (*packages, "pyvenv.cfg"))
            if packages and os.path.islink(f"{prefix}/lib64"):
                self.found.links[f"{prefix}/lib64"] = "lib"
        elif is_virtualenv:
            self._add_parts(prefix, (*_PREFIX_PARTS, "pyvenv.cfg"))
            self.add_program(f"{real}/python")
        elif _is_whole_installation(prefix):
            self.add(prefix)
        elif name in ("bin", "sbin") and not self._is_personal(prefix) and not folder.endswith("/.local/bin"):
            self._add_parts(prefix, _PREFIX_PARTS)
        elif follow_links:  # a folder of the user's own, where pipx and its like leave links
            for link in _links_in(real):
                self.add_program(link)

    def add_program(self, program: str) -> None:
        """The program, each link that leads to it, the installation around it, and its interpreter."""
        if program in self._seen or not os.path.isfile(program) or not self._is_usable(program):
            return
        self._seen.add(program)
        if not os.access(program, os.X_OK):
            return
        self.add(program)
        route = trace(program)
        for step in (*route.hops, route.real):
            folder = paths.split(step)[0]
            if folder.endswith(("/bin", "/sbin")):
                self.add_program_folder(folder)
        if not paths.is_under_any(route.real, self._tainted) and (interpreter := _interpreter_of(route.real)):
            self.add_program(interpreter)

    def _add_parts(self, prefix: str, parts: Iterable[str]) -> None:
        for part in parts:
            if paths.is_under(os.path.realpath(path := paths.join(prefix, part)), prefix):
                self.add(path)

    def _is_personal(self, prefix: str) -> bool:
        """Whether the "share" beside its programs is where applications keep a user's data and tokens."""
        return prefix == self._home or prefix.endswith("/.local") or f"{prefix}/share" == self._data_folder

    def _is_usable(self, path: str) -> bool:
        """Not a worker's to shape, and not so wide that it would show the user's own files."""
        route = trace(path)
        if any(paths.is_under_any(link, self._tainted) for link in route.hops):
            return False
        return not paths.is_under(self._home, route.real) and not any(
            route.passes_through(resource)
            or paths.is_under(route.real, resource)
            or (paths.is_under(resource, route.real) and not paths.is_under(route.real, "/usr"))
            for resource in self._resources
        )


def _is_whole_installation(prefix: str) -> bool:
    """Conda, a JDK or Go, each of which needs more than the usual parts."""
    return any(os.path.exists(f"{prefix}/{sign}") for sign in ("conda-meta", "release", "pkg/tool"))


def _links_in(folder: str) -> Iterator[str]:
    try:
        with os.scandir(folder) as entries:
            yield from [entry.path for entry in entries if entry.is_symlink()][:_MAX_LINKED_PROGRAMS]
    except OSError:
        return


def _interpreter_of(script: str) -> str | None:
    try:
        with open(script, "rb") as file:
            line = file.readline(256)
    except OSError:
        return None
    words = line[2:].split() if line.startswith(b"#!") else []
    return os.fsdecode(words[0]) if words and words[0].startswith(b"/") else None
