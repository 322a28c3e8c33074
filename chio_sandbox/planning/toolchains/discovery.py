"""Finding the toolchains that a command needs.

They come from a fixed list, the caller's variables and the command itself. Nothing in the workspace is read or
followed here, and no symlink that an earlier worker could have made, so a worker can't add a path to a later run.
"""

import os
import re
import sys
from collections.abc import Collection, Iterable, Mapping
from functools import cache, partial

from msgspec import Struct

from chio_sandbox.hostfs.host_files import entries_in, expand, names_in, paths_in, start_of
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.planning.environment import NAMING_A_BUNDLE
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.planning.toolchains import editables, managers
from chio_sandbox.planning.toolchains.managers import Manager
from chio_sandbox.planning.toolchains.runtime import is_system
from chio_sandbox.store.state_dir import xdg_dir

_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share")
_LIBRARIES = ("lib", "lib64", "libexec", "include")
_SITE = "lib/python3*/site-packages"
_PROJECT_SIGNS = (".git", ".hg", "package.json", "pyproject.toml", "setup.py", "Gemfile", "Cargo.toml", "go.mod")
_MAX_LINKED_PROGRAMS = 256
_MAX_CERTIFICATE_BYTES = 4 << 20
_CERTIFICATES = (*NAMING_A_BUNDLE, "SSL_CERT_DIR")
_PUBLIC_TABLES = ("TERMINFO", "TZDIR", "LOCPATH", "LOCALE_ARCHIVE")


class Toolchains(Struct):
    paths: list[str] = []
    symlinks: dict[str, str] = {}
    resource_symlinks: dict[str, str] = {}  # symlinks that lead to a part which lies in a resource
    variables: dict[str, str] = {}
    installations: list[str] = []  # inside `paths`, and to be searched for credentials
    sources: list[str] = []  # those of `paths` that are editable installs
    scratch: list[str] = []  # directories around `paths` where a tool writes
    made_up: dict[str, str] = {}
    for_home: list[str] = []  # those of `paths` that a tool looks for under HOME


class ToolchainFinder:
    def __init__(self, spec: RunSpec, environ: Mapping[str, str], home: str, foreign: Collection[str]) -> None:
        """`foreign` are the mounts of another system, whose programs can't run in the sandbox."""
        self._foreign = foreign
        self._command_dirs: tuple[str, ...] = ()
        self._found = Toolchains()
        self._spec = spec
        self._environ = environ
        self.home = home
        self._data_dir = os.path.realpath(xdg_dir(environ, "DATA", ".local/share"))
        self._resources = [resource.host for resource in spec.resources]
        self._writable = spec.worker_writable
        self._seen: set[str] = set()
        self.trace = cache(partial(trace, is_symlink=cache(os.path.islink)))  # the paths share most directories

    def detect(self) -> Toolchains:
        environ, command = self._environ, self._spec.command[0]
        directories = [
            directory for directory in environ.get("PATH", os.defpath).split(":") if os.path.isabs(directory)
        ]
        directories = [directory for directory in directories if not paths.is_under_any(directory, self._foreign)]
        candidates = (
            [os.path.join(self._spec.cwd, command)] if "/" in command else [f"{f}/{command}" for f in directories]
        )
        if program := next(filter(os.path.isfile, candidates), None):
            self._command_dirs = tuple(paths.split(step)[0] for step in self.trace(program).steps)
        for manager in managers.MANAGERS:
            if root := managers.dir_of(manager.variable, manager.default, environ, self.home):
                self._add_manager(manager, root)
        # Our own Python is the likeliest base of a virtualenv whose symlinks we may not follow.
        self._add_program_dir(f"{sys.base_prefix}/bin")
        for root in managers.SHARED_ROOTS:
            self._add(root)
        for base in managers.CONDA_BASES:
            if os.path.isdir(f"{(base := base.replace('~', self.home, 1))}/conda-meta"):
                self._add_program_dir(f"{base}/bin")
        for directory in directories:
            self._add_program_dir(os.path.normpath(directory), follow_symlinks=True)
        for variable in ("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT"):
            if os.path.isabs(environ.get(variable, "")):
                self._add_program_dir(f"{environ[variable]}/bin")
        for variable in ("CONDA_EXE", "MAMBA_EXE", "SHELL"):
            if os.path.isabs(environ.get(variable, "")):
                self._add_program(environ[variable])
        if program:
            self._add_program(program)
            if (directory := os.path.dirname(os.path.normpath(program))).endswith("/bin"):
                self._add_program_dir(directory)
        self._add_gems()
        self._add_public_data()
        return self._found

    def add_environments(self, directories: list[str]) -> None:
        """The interpreters and editable installs that the virtualenvs in these directories need."""
        for directory in directories:
            for settings in expand(directory, ("pyvenv.cfg", "*/pyvenv.cfg")):
                self._add_program_dir(f"{paths.split(settings)[0]}/bin")

    def is_usable(self, path: str, may_hold_workspace: bool = False) -> bool:
        """Whether it may be followed, and is not the file broker's to show."""
        real = self.trace(path).real
        return self._may_follow(path, may_hold_workspace) and not paths.is_under_any(real, self._resources)

    def _may_follow(self, path: str, may_hold_workspace: bool = False) -> bool:
        """Whether no worker could have redirected it, and it is not so wide as to show the user's own files.

        Other resources have no say, so that granting a part of a toolchain takes nothing away.
        """
        route, workspace = self.trace(path), self._spec.workspace
        if self._writable.symlink_on(route):
            return False
        if paths.is_under(workspace, route.real) and not (may_hold_workspace or paths.is_under(route.real, "/usr")):
            return False
        return not paths.is_under(route.real, workspace) and not paths.is_under(self.home, route.real)

    def _add(self, path: str) -> bool:
        """Whether the worker will find it, if only in a resource."""
        if not os.access(path, os.F_OK) or not self._may_follow(path):
            return False
        route = self.trace(path)
        if not paths.is_under_any(route.real, self._resources):
            self._found.paths.append(path)
        else:
            self._found.resource_symlinks |= route.hops
        return True

    def _add_manager(self, manager: Manager, root: str) -> None:
        found = self._found
        if not [path for path in expand(root, manager.parts) if self._add(path)]:
            return
        found.variables[manager.variable] = root
        for prefix in expand(root, manager.installations):
            self._note_installation(prefix)
        if manager.writes_state and self.is_usable(root, may_hold_workspace=True):
            found.scratch.append(self.trace(root).real)
        for directory in paths.ancestors(self._spec.workspace):
            for pin in expand(directory, manager.pins):
                # A directory above the workspace may be part of a fresh clone, whose symlinks could lead anywhere.
                is_sound = os.path.isfile(pin) and (directory == self.home or not os.path.islink(pin))
                if is_sound and self._add(pin) and directory == self.home:
                    found.for_home.append(pin)
        if manager.variable == "MISE_DATA_DIR":
            settings = managers.mise_settings_file(self._environ)
            if os.path.isabs(settings) and os.path.isfile(settings) and self.is_usable(settings):
                found.made_up[managers.MISE_SYSTEM_SETTINGS] = managers.mise_versions(settings)
            # Its trust keeps a project's settings from running code as the user. In here, they run as the worker.
            found.variables["MISE_TRUSTED_CONFIG_PATHS"] = self._spec.workspace
        if ".tool-versions" in manager.pins:
            found.for_home += filter(self._add, expand(self.home, manager.pins))

    def _note_installation(self, prefix: str) -> None:
        real = self.trace(prefix).real
        if real in self._found.installations:
            return
        self._found.installations.append(real)
        for site in expand(real, [_SITE]):
            if self._may_follow(site) and not self._writable.covers(self.trace(site).real):
                for package in editables.packages(site):
                    self._add_package(package)

    def _add_package(self, package: str) -> None:
        if package not in self._seen and not os.path.islink(package) and self.is_usable(package):
            self._seen.add(package)
            if self._add(package):
                self._found.sources.append(package)

    def _add_program_dir(self, directory: str, follow_symlinks: bool = False) -> None:
        if directory in self._seen or not os.path.isdir(directory) or not self._may_follow(directory):
            return
        self._seen.add(directory)
        real = self.trace(directory).real
        if self._is_project(real) and not real.endswith("/bin") and real not in self._command_dirs:
            for name in names_in(real):
                self._add_program(f"{directory}/{name}")
            return
        self._add(directory)
        prefix, name = paths.split(real)
        if paths.is_under(real, "/usr"):
            self._found.installations.append(prefix)
            return
        is_virtualenv = os.path.isfile(f"{prefix}/pyvenv.cfg")
        if self._writable.covers(real):
            # A worker could have left the signs of an installation, so only what is plainly Python's is shown.
            packages = expand(prefix, [_SITE]) if is_virtualenv else []
            self._add_parts(prefix, (*(path.removeprefix(f"{prefix}/") for path in packages), "pyvenv.cfg"))
            if packages and os.path.islink(f"{prefix}/lib64"):
                self._found.symlinks[f"{prefix}/lib64"] = "lib"
        elif is_virtualenv:
            self._add_parts(prefix, (*_PREFIX_PARTS, "pyvenv.cfg"))
            self._note_installation(prefix)
            self._add_program(f"{real}/python")
        elif _is_whole_installation(prefix):
            if self._add(prefix):
                for installation in expand(prefix, ("", "envs/*")):
                    self._note_installation(installation)
        elif (
            name in ("bin", "sbin")
            and not (self._is_personal(prefix) or directory.endswith("/.local/bin"))
            and (real in self._command_dirs or not self._is_project(prefix))
        ):
            self._add_parts(prefix, _PREFIX_PARTS)
            self._note_installation(prefix)
        else:  # a directory of the user's own, where pipx and its like leave symlinks
            if name == "bin" and prefix != self.home and self._is_personal(prefix):
                self._add_parts(prefix, _LIBRARIES)
            symlinks = [entry.path for entry in entries_in(real) if entry.is_symlink()] if follow_symlinks else []
            for symlink in symlinks[:_MAX_LINKED_PROGRAMS]:
                self._add_program(symlink)

    def _add_program(self, program: str) -> None:
        """The program, each symlink that leads to it, the installation around it, and its interpreter."""
        if program in self._seen or not os.path.isfile(program) or not self._may_follow(program):
            return
        self._seen.add(program)
        if not os.access(program, os.X_OK):
            return
        self._add(program)
        route = self.trace(program)
        for step in route.steps:
            directory = paths.split(step)[0]
            if directory.endswith(("/bin", "/sbin")):
                self._add_program_dir(directory)
        if self._writable.covers(route.real):
            return
        holder, is_package, _ = route.real.partition("/node_modules/")
        if is_package and (paths.split(route.real)[0] in self._command_dirs or not self._is_project(holder)):
            self._add(f"{holder}/node_modules")  # its dependencies lie in it or beside it
        if interpreter := _interpreter_of(route.real):
            self._add_program(interpreter)

    def _add_gems(self) -> None:
        """Ruby looks for the user's gems under HOME, and for the others where these variables say."""
        for name in ("GEM_HOME", "GEM_PATH"):
            directories = self._environ.get(name, "").split(":")
            kept = [each for each in directories if not each or (os.path.isabs(each) and self._add_gem_dir(each))]
            self._found.variables |= {name: ":".join(kept)} if any(kept) else {}
        own = expand(self.home, [".gem/ruby/*"]) or expand(self._data_dir, ["gem/ruby/*"])
        if own := list(filter(self._add_gem_dir, own)):
            # An empty last entry stands for Ruby's own directories.
            self._found.variables["GEM_PATH"] = ":".join((*own, self._found.variables.get("GEM_PATH", "")))

    def _add_gem_dir(self, directory: str) -> bool:
        if paths.is_under_any(self.trace(directory).real, self._resources):  # the broker judges it
            return True
        if is_usable := self._may_follow(directory) and os.path.isdir(f"{directory}/specifications"):
            self._add_parts(self.trace(directory).real, managers.GEM_PARTS)
            self._found.resource_symlinks |= self.trace(directory).hops
        return is_usable

    def _add_parts(self, prefix: str, parts: Iterable[str]) -> None:
        for path in expand(prefix, parts):
            if paths.is_under(self.trace(path).real, prefix):
                self._add(path)

    def _add_public_data(self) -> None:
        """Certificates, terminal descriptions, time zones and locales that the caller's variables point to."""
        for variable in (*_CERTIFICATES, *_PUBLIC_TABLES):
            if not os.path.isabs(path := self._environ.get(variable, "")):
                continue
            real = self.trace(path).real
            if paths.is_under_any(real, self._resources):  # the broker judges it
                self._found.variables[variable] = path
                continue
            is_public = is_system(real) and not paths.is_under(real, "/etc")
            is_public = is_public or real.startswith(("/etc/ssl/certs", "/etc/pki/ca-trust", "/etc/pki/tls/certs"))
            if (is_public or variable in _PUBLIC_TABLES or not _may_hold_a_key(real)) and self._add(path):
                self._found.variables[variable] = path
        if "TERMINFO" not in self._found.variables and self._add(own := f"{self.home}/.terminfo"):
            self._found.variables["TERMINFO"] = own

    def _is_project(self, directory: str) -> bool:
        """Somebody's work, of which only the programs are wanted. A tool that is cloned goes to a hidden directory."""
        place = directory.removeprefix(self.home)
        is_installed = "/." in place or "/node_modules/" in place or "/gems/" in place
        is_installed = is_installed or paths.is_under_any(directory, ("/opt", "/usr", *managers.SHARED_ROOTS))
        return not is_installed and any(os.access(f"{directory}/{sign}", os.F_OK) for sign in _PROJECT_SIGNS)

    def _is_personal(self, prefix: str) -> bool:
        """Whether the "share" beside its programs is where applications keep a user's data and tokens."""
        return prefix == self.home or prefix.endswith("/.local") or f"{prefix}/share" == self._data_dir


def _may_hold_a_key(path: str) -> bool:
    for file in paths_in(path) if os.path.isdir(path) else [path]:
        text = start_of(file, _MAX_CERTIFICATE_BYTES)
        if "PRIVATE KEY" in text or "-----BEGIN " not in text or os.path.getsize(file) > _MAX_CERTIFICATE_BYTES:
            return True
    return False


def _is_whole_installation(prefix: str) -> bool:
    """Conda, a JDK or Go, each of which needs more than the usual parts."""
    signs = (("conda-meta",), ("release", "bin/java"), ("pkg/tool", "bin/go"))
    return any(all(os.path.exists(f"{prefix}/{sign}") for sign in together) for together in signs)


def _interpreter_of(script: str) -> str | None:
    found = re.match(r"#![ \t]*(/\S*)", start_of(script, 256), re.ASCII)
    return found[1] if found else None
