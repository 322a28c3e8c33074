"""Installed packages, which often ship test keys and their authors' editor settings."""

from chio_sandbox.kernel.expressions import compile_late

_IN_PACKAGE = compile_late(r"/(node_modules|site-packages|dist-packages)/[^/]+/")


def is_in_package(path: str) -> bool:
    return _IN_PACKAGE.search(path) is not None
