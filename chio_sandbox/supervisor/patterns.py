"""Looking around the host. The glob module would compile an expression for each pattern, at every start."""

import os
from collections.abc import Iterable
from functools import cache

from chio_sandbox.kernel import paths

_MAX_BYTES = 1 << 16


def names_in(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def start_of(path: str) -> str:
    """Empty unless it is a readable regular file."""
    try:
        if not os.path.isfile(path):
            return ""
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return os.fsdecode(file.read(_MAX_BYTES) or b"")
    except OSError:
        return ""


def matches(name: str, pattern: str) -> bool:
    """A pattern has at most one "*"."""
    start, star, end = pattern.partition("*")
    return name.startswith(start) and name[len(start) :].endswith(end) if star else name == pattern


def expand(folder: str, patterns: Iterable[str]) -> list[str]:
    """What exists of these relative paths. The empty one is `folder` itself."""
    found = []
    listed = cache(names_in)
    for pattern in patterns:
        if "*" not in pattern:
            path = paths.join(folder, pattern) if pattern else folder
            found += [path] if os.access(path, os.F_OK) else []
            continue
        reached = [folder]
        for segment in pattern.split("/"):
            if "*" in segment:
                reached = [paths.join(at, name) for at in reached for name in listed(at) if matches(name, segment)]
            else:
                reached = [path for at in reached if os.access(path := paths.join(at, segment), os.F_OK)]
        found += reached
    return found
