"""Private caches that start with what the user has downloaded already.

Each lies at its host path, or cargo would rebuild every dependency on each change between native and confined.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec import Struct, field

from chio_sandbox.kernel import paths
from chio_sandbox.supervisor import managers
from chio_sandbox.supervisor.managers import Cache
from chio_sandbox.supervisor.patterns import expand, matches, names_in, start_of
from chio_sandbox.supervisor.spec import RunSpec

_TOX_SETTINGS = {"tox.ini": "", "setup.cfg": "[tox:tox]", "pyproject.toml": "[tool.tox", "tox.toml": ""}


class Caches(Struct):
    roots: list[str] = field(default_factory=list)  # scratch in the worker's view
    layers: dict[str, list[str]] = field(default_factory=dict)  # each copy-on-write folder, and what is hidden in it
    variables: dict[str, str] = field(default_factory=dict)


def find(
    spec: RunSpec,
    environ: Mapping[str, str],
    home: str,
    is_usable: Callable[[str], bool],
    taken: Collection[str],
    mount_points: Collection[str],
) -> Caches:
    """`taken` are the paths that are hidden, or shown in another way. No layer overlaps one."""
    found = Caches()
    is_offline = not any("connect" in operations for operations in spec.grant.values())
    tops = [folder for folder in (spec.cwd, *paths.ancestors(spec.cwd)) if paths.is_under(folder, spec.workspace)]
    if is_offline:
        found.variables |= _tox_without_an_index(tops)
    for cache in managers.CACHES:
        if cache.hint and not any(os.path.lexists(f"{top}/{cache.hint}") for top in tops):
            continue
        found.variables |= dict(cache.variables)
        named = managers.folder_of(cache.variable, cache.default, environ, home)
        if named is None or not is_usable(named) or paths.is_under_any(root := os.path.realpath(named), taken):
            continue
        layers = [
            path
            for path in expand(root, cache.parts)
            if os.path.realpath(path) == path and os.path.isdir(path)
            if not any(paths.overlap(path, other) for other in (*taken, *found.roots))
            if not any(point.startswith(f"{path}/") for point in mount_points)
        ]
        if layers or expand(root, cache.settings):
            found.roots.append(root)
            found.layers |= {path: sorted(set(_hidden_in(path, cache))) for path in layers}
            found.variables |= {cache.variable: root, **dict(cache.offline if layers and is_offline else ())}
    return found


def _tox_without_an_index(tops: list[str]) -> dict[str, str]:
    """By default tox installs an sdist, for which pip fetches the build backend anew at every run.

    A wheel is built in the environment that tox has made already. A project's own choice is left alone.
    """
    for top in (top for top in tops if os.path.lexists(f"{top}/.tox")):
        for name, sign in _TOX_SETTINGS.items():
            if not os.path.islink(path := f"{top}/{name}") and (text := start_of(path)) and sign in text:
                if re.search(r"^\s*(package|use_?develop)\s*=", text[text.index(sign) :], re.MULTILINE):
                    return {}
                is_ini = not name.endswith(".toml") or "legacy_tox_ini" in text
                table = "testenv" if is_ini else "tool.tox.env_run_base" if sign else "env_run_base"
                return {"TOX_OVERRIDE": f"{table}.package=wheel"}
    return {}


def _hidden_in(folder: str, cache: Cache) -> Iterator[str]:
    if not cache.only:
        return
    allowed = [pattern.partition("/") for pattern in cache.only]
    for name in names_in(folder):
        inner = [rest for first, _, rest in allowed if matches(name, first)]
        if not inner or os.path.islink(path := f"{folder}/{name}"):
            yield f"{folder}/{name}"
        elif all(inner):
            yield from (f"{path}/{entry}" for entry in (*names_in(path), *cache.never) if entry not in inner)
    yield from (f"{folder}/{name}" for name in cache.never)
