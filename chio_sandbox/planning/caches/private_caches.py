"""Private caches that start with what the user has downloaded already.

Each lies at its host path, or cargo would rebuild every dependency on each change between native and confined.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from hashlib import sha256

from chio_sandbox.confine.launch import HOME
from chio_sandbox.hostfs.host_files import entries_in, expand, names_in, start_of
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import paths
from chio_sandbox.planning.caches import pnpm
from chio_sandbox.planning.caches.cache_plan import CachePlan, DownloadCache, NpmCache
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.planning.toolchains import managers
from chio_sandbox.planning.toolchains.managers import Cache, Downloads, Environments
from chio_sandbox.store.state_dir import StateDir

_OWN_DIR = "/var/cache/chio"
_MAX_SUBDIRS = 64


class CacheFinder:
    def __init__(
        self,
        spec: RunSpec,
        state: StateDir,
        environ: Mapping[str, str],
        home: str,
        is_usable: Callable[[str], bool],
        hidden: Collection[str],
        asked: Collection[str],
        mount_points: Collection[str],
    ) -> None:
        """No layer shows a path that is `hidden`, or shown in another way because the user `asked` for it."""
        self._found = CachePlan()
        self._spec, self._state, self._home = spec, state, home
        self._moved = managers.moved_by_settings(environ, home, spec.worker_writable)
        self._environ = {**environ, **self._moved}
        self._is_usable, self._asked, self._mount_points = is_usable, asked, mount_points
        self._taken = {*hidden, *asked}
        self._granted = {*asked, *(resource.host for resource in spec.resources[1:])}
        self._is_offline = not (spec.granted("connect") or spec.credentials or spec.ask)
        self._tops = spec.project_dirs

    def find(self) -> CachePlan:
        for cache in managers.CACHES:
            self._add_cache(cache)
        for signs, always, offline in managers.UNASKED_REQUESTS:
            if any(os.path.lexists(f"{top}/{sign}") for top in self._tops for sign in signs):
                self._found.variables |= always | (offline if self._is_offline else {})
        if any(os.path.lexists(f"{top}/pyproject.toml") for top in self._tops):  # a TOML parser is slow to load
            writable = self._spec.worker_writable
            self._environ["POETRY_VIRTUALENVS_PATH"] = managers.poetry_environments(self._environ, writable)
        for kind in managers.ENVIRONMENTS:
            self._add_environments(kind)
        if pnpm.is_in_use(self._environ, self._tops):
            self._add_pnpm_store()
        for program, tool in managers.DOWNLOADS.items():
            self._add_downloads(program, tool)
        for program, variable in {} if self._spec.home else managers.BUILD_CACHES.items():
            self._add_build_cache(program, variable)
        for layer, masks in self._found.layers.items():
            inner = [path for path in self._granted if path.startswith(f"{layer}/")]
            masks += inner
            # In scratch, what the user named gets a mount point of its own.
            self._found.roots += [layer] if (inner or layer in self._asked) and layer not in self._found.roots else []
        return self._found

    def _add_cache(self, cache: Cache) -> None:
        found = self._found
        projects = [top for top in self._tops if cache.hint and os.path.lexists(f"{top}/{cache.hint}")]
        named = managers.dir_of(cache.variable, cache.default, self._environ, self._home)
        is_whole = bool(cache.hint and named and self._add_whole(named))
        if cache.hint and not projects and not is_whole:
            return
        found.variables |= dict(cache.variables)
        if named is None:
            return
        layers = [root := os.path.realpath(named)]
        if not is_whole:
            if not self._can_replace(named):
                return
            layers = self._layers_in(root, cache.parts)
            if not layers and not expand(root, cache.settings):
                return
            self._replace(named)
            found.layers |= {path: sorted(set(_hidden_in(path, cache))) for path in layers}
            found.emptied += [] if cache.parts else [root]
            for layer in layers if cache.hint else ():
                self._choose_packages(cache, root, layer, projects)
        found.variables |= {cache.variable: root, **dict(cache.offline if layers and self._is_offline else ())}

    def _choose_packages(self, cache: Cache, root: str, layer: str, projects: list[str]) -> None:
        from chio_sandbox.planning.caches import cache_dirs, uv_packages

        if cache.hint == "uv.lock":
            self._found.unmasked[layer] = uv_packages.archives(root, projects)
        else:
            spec = self._spec
            workspace = spec.workspace if "read" in spec.grant.get(paths.WORKSPACE, ()) else None
            hidden = cache_dirs.hidden(spec)
            name = sha256(ascii((root, workspace, hidden, projects)).encode()).hexdigest()[:24]
            directory = f"{self._state.path}/packages/{name}"
            self._found.npm[layer] = NpmCache(directory, root, tuple(projects), workspace, hidden)

    def _add_environments(self, kind: Environments) -> None:
        """Only the path of the project chooses them, and nothing that is written in it."""
        named = managers.dir_of(kind.variable, kind.default, self._environ, self._home)
        if named is None or not self._can_replace(named):
            return
        hashes = [_path_hash(top + kind.hashed) for top in self._tops if os.path.lexists(f"{top}/{kind.project_file}")]
        parts = tuple(part.format(digest) for digest in hashes for part in kind.parts)
        if self._is_in_kept_home(kind.default, parts):
            return
        if layers := self._layers_in(root := os.path.realpath(named), parts):
            self._replace(named)
            self._found.layers |= {layer: [] for layer in layers}
            self._found.environments += layers
            self._found.variables[kind.variable] = named
            chosen = start_of(f"{root}/envs.toml").split("\n[")  # Poetry's note of each project's Python
            if own := [table.lstrip("[") for table in chosen if any(f"-{digest}]" in table for digest in hashes)]:
                self._found.tool_settings[f"{root}/envs.toml"] = "".join(f"[{table}\n" for table in own)

    def _is_in_kept_home(self, default: str, parts: tuple[str, ...]) -> bool:
        """What was installed there stays in use."""
        if not self._spec.home:
            return False
        base, _, rest = default.partition("/")
        kept = self._state.kept_home(self._spec.workspace, self._spec.home)
        return bool(expand(kept + {"~": "/", "CACHE": "/.cache/", "DATA": "/.local/share/"}[base] + rest, parts))

    def _add_downloads(self, program: str, tool: Downloads) -> None:
        found, (variable, default, part) = self._found, tool.place
        if (named := managers.dir_of(variable, default, self._environ, self._home)) is None:
            return
        root = os.path.realpath(named)
        layer = paths.join(root, part) if part else root
        is_whole = layer in self._asked
        if not is_whole and (not self._is_used(program, tool) or self._is_in_kept_home(default, (part,))):
            return
        if os.path.realpath(layer) != layer or not os.path.isdir(layer) or not self._is_usable(named):
            return
        if self._overlaps(layer, (*self._taken - {layer}, *found.layers)):
            return
        if root not in found.roots:
            self._replace(named)
        found.layers[layer] = []
        if not is_whole:
            found.downloads[layer] = DownloadCache(program, self._moved)
        if variable != managers.MAVEN_REPOSITORY:
            found.variables[variable] = root
            return
        if len(root.split()) > 1:  # Maven splits its options at spaces
            found.symlinks[f"{_OWN_DIR}/maven"], root = root, f"{_OWN_DIR}/maven"
        # Without the user's settings, Maven would refuse what its notes say came from a mirror.
        found.variables["MAVEN_OPTS"] = f"-D{variable}={root} -Daether.enhancedLocalRepository.trackingFilename=_chio"

    def _is_used(self, program: str, tool: Downloads) -> bool:
        if any(program in map(os.path.basename, word.split()) for word in self._spec.command):
            return True
        return any(os.access(f"{directory}/{sign}", os.F_OK) for directory in self._nearby for sign in tool.signs)

    @cached_property
    def _nearby(self) -> list[str]:
        inner = ([each.path for each in entries_in(top) if each.is_dir(follow_symlinks=False)] for top in self._tops)
        return [*self._tops, *(directory for directories in inner for directory in directories[:_MAX_SUBDIRS])]

    def _add_build_cache(self, program: str, variable: str) -> None:
        directories = filter(os.path.isabs, self._environ.get("PATH", "").split(":"))
        is_installed = any(os.access(f"{directory}/{program}", os.X_OK) for directory in directories)
        is_command = os.path.basename(self._spec.command[0]) == program
        if (is_installed or is_command) and self._can_replace(layer := f"{_OWN_DIR}/{program}"):
            self._found.roots.append(layer)
            self._found.layers[layer] = []
            self._found.builds.append(layer)
            self._found.variables[variable] = layer

    def _add_pnpm_store(self) -> None:
        """An empty one at the host's path. A record that names anything but a store is not followed."""
        record, usual = pnpm.record_in(self._tops), pnpm.usual_store(self._environ)
        store = usual if self._stand_in_for(usual) else f"{HOME}/.local/share/pnpm/store"
        if (recorded := pnpm.recorded_store(record)) and (directory := paths.split(recorded)[0]) != usual:
            is_workers = paths.is_under_any(directory, (HOME, self._spec.workspace))
            if is_workers or (os.path.isdir(f"{recorded}/files") and self._stand_in_for(directory)):
                store = directory
        files = pnpm.settings_files(store, record, self._is_offline) | pnpm.verifications(self._environ, self._tops)
        self._found.tool_settings |= {f"{HOME}/{name}": text for name, text in files.items()}

    def _stand_in_for(self, directory: str) -> bool:
        if self._add_whole(directory):
            return True
        if can_replace := self._can_replace(directory):
            self._replace(directory)
        return can_replace

    def _add_whole(self, directory: str) -> bool:
        """A cache that the user names comes with all its packages, and still takes changes."""
        real = os.path.realpath(directory)
        if real not in self._asked or any(paths.overlap(real, other) for other in self._taken - {real}):
            return False
        self._replace(directory)
        self._found.layers[real] = []
        return True

    def _can_replace(self, directory: str) -> bool:
        real = os.path.realpath(directory)
        return self._is_usable(directory) and not paths.is_under_any(real, (*self._taken, *self._found.roots))

    def _replace(self, directory: str) -> None:
        route = trace(directory)
        self._found.roots.append(route.real)
        self._found.symlinks |= route.hops

    def _overlaps(self, layer: str, others: Collection[str]) -> bool:
        """Granting a part of a cache takes nothing away."""
        inner = {path for path in self._granted if path.startswith(f"{layer}/")}
        return any(paths.overlap(layer, other) for other in others if other not in inner)

    def _layers_in(self, root: str, parts: tuple[str, ...]) -> list[str]:
        return [
            path
            for path in expand(root, parts)
            if os.path.realpath(path) == path and os.path.isdir(path)
            if not self._overlaps(path, (*self._taken, *self._found.roots))
            if not any(point.startswith(f"{path}/") for point in self._mount_points if point not in self._granted)
        ]


def _path_hash(path: str) -> str:
    """What Poetry, Hatch and Pipenv put in the name of a project's environment."""
    from base64 import urlsafe_b64encode

    return urlsafe_b64encode(sha256(os.fsencode(path)).digest()[:6]).decode()


def _hidden_in(directory: str, cache: Cache) -> Iterator[str]:
    if not cache.only:
        return
    allowed = [pattern.partition("/") for pattern in cache.only]
    for name in names_in(directory):
        inner = [rest for first, _, rest in allowed if fnmatchcase(name, first)]
        if not inner or os.path.islink(path := f"{directory}/{name}"):
            yield f"{directory}/{name}"
        elif all(inner):
            entries = (*names_in(path), *cache.never)
            yield from (f"{path}/{entry}" for entry in entries if not any(fnmatchcase(entry, each) for each in inner))
    yield from (f"{directory}/{name}" for name in cache.never)
