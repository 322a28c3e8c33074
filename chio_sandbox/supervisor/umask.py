"""Serving with no umask, since Linux has applied the worker's own to each mode that the file broker is given."""

import os
from _frozen_importlib_external import SourceFileLoader  # loaded already, unlike `importlib.machinery`
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from chio_sandbox.kernel import paths


@contextmanager
def lifted() -> Iterator[None]:
    """Bytecode still gets the caller's. A late import would make a __pycache__ in which any user could plant code."""
    umask, write = os.umask(0), SourceFileLoader.set_data

    def write_masked(loader: SourceFileLoader, path: str, data: Any, *, _mode: int = 0o666) -> None:
        with suppress(OSError):  # Python does without a cache that it can't write
            for folder in reversed(list(paths.ancestors(os.path.abspath(path)))):
                with suppress(FileExistsError):
                    os.mkdir(folder, 0o777 & ~umask)
            write(loader, path, data, _mode=_mode & ~umask)

    SourceFileLoader.set_data = write_masked  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        os.umask(umask)
        SourceFileLoader.set_data = write  # type: ignore[method-assign]
