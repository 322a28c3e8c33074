"""Editable installs. A worker sees what a plain install would have shown it: the packages, not the project."""

import os
import re
from collections.abc import Iterator

from chio_sandbox.kernel.guards.secrets import has_secret_name
from chio_sandbox.supervisor.patterns import expand, start_of

_MAX_ENTRIES = 5000
_SECRET_SIGNS = ("PRIVATE KEY", '"client_secret"', '"refresh_token"')


def packages(site: str) -> Iterator[str]:
    """`site` is a site-packages folder that no worker could write, so what it says is the user's word."""
    try:
        names = [name for name in os.listdir(site) if name.endswith((".pth", "_finder.py"))]
    except OSError:
        return
    for name in sorted(names):
        lines = start_of(f"{site}/{name}").splitlines()
        if name.endswith(".pth"):
            for folder in (os.path.normpath(line) for line in lines if line.startswith("/")):
                yield from _packages_in(folder, site, name)
        elif name.startswith("__editable__"):  # setuptools maps each package to its folder
            mapping = next((line for line in lines if line.startswith("MAPPING")), "")
            for path in re.findall(r"': '(/[^']+)'", mapping):
                yield path if os.path.isdir(path) else f"{path}.py"


def secrets_in(package: str) -> list[str] | None:
    """Source folders hold keys at any depth. None if this one is too large to search at every start."""
    found, pending, room = [], [package], _MAX_ENTRIES
    while pending:
        try:
            with os.scandir(pending.pop()) as listing:
                entries = list(listing)
        except OSError:
            continue
        if (room := room - len(entries)) < 0:
            return None
        for entry in entries:
            if not entry.name.endswith(".py") and _is_secret(entry):
                found.append(entry.path)
            elif entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False):
                pending.append(entry.path)
    return found


def _is_secret(entry: os.DirEntry[str]) -> bool:
    if entry.name.endswith((".pem", ".p8", ".asc", ".json")) and entry.is_file(follow_symlinks=False):
        text = start_of(entry.path)
        return any(sign in text for sign in _SECRET_SIGNS)
    return entry.name in (".git", ".npmrc") or has_secret_name(entry.path)


def _packages_in(folder: str, site: str, pth_name: str) -> list[str]:
    if folder.endswith("/src"):
        return [folder]
    # The project's own top is on the path. Only the installation may say which names in it are packages.
    project = pth_name.removesuffix(".pth").removeprefix("__editable__.").removeprefix("_editable_impl")
    project = os.path.basename(folder) if project == "easy-install" else project.partition("-")[0]
    project = project.lstrip("_").replace("-", "_")
    listed = [name for path in expand(site, [f"{project}-*/top_level.txt"]) for name in start_of(path).split()]
    names = [name for name in listed or {project, project.lower()} if name.isidentifier()]
    return expand(folder, [f"{name}{ending}" for name in names for ending in ("", ".py")])
