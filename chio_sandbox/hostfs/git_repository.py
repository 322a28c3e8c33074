"""Finding a work tree's git directories. Git itself is never run: a worker can shape its settings."""

import os
from collections.abc import Callable

from msgspec import Struct

from chio_sandbox.hostfs.host_files import read_bytes
from chio_sandbox.kernel import paths

_MAX_POINTER_BYTES = 8192


class Repository(Struct, frozen=True):
    """As the files on disk claim it to be. A worker may have written them, so no access follows from this alone."""

    top: str  # of the work tree
    own: str  # holds this work tree's HEAD and index
    common: str  # holds the objects, refs, hooks and settings


def at(top: str, locate: Callable[[str], str] = str) -> Repository:
    """`locate` says where a host path is to be read, which for a fork is not in the project."""
    pointer = line_in(locate(f"{top}/.git"))
    own = os.path.join(top, pointer.removeprefix("gitdir:").lstrip() or ".git")
    common = line_in(locate(f"{own}/commondir"))
    return Repository(top, own, os.path.join(own, common) if common else own)


def around(path: str, locate: Callable[[str], str] = str) -> Repository | None:
    """The nearest one at or above `path`."""
    tops = (top for top in (path, *paths.ancestors(path)) if os.path.lexists(locate(paths.join(top, ".git"))))
    return next((at(top, locate) for top in tops), None)


def line_in(path: str) -> str:
    return os.fsdecode(read_bytes(path, _MAX_POINTER_BYTES)).rstrip("\r\n").partition("\0")[0]
