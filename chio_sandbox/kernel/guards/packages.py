"""Installed packages, which often ship test keys and their authors' editor settings."""

import re

_IN_PACKAGE = re.compile(r"/(node_modules|site-packages|dist-packages)/[^/]+/")


def is_in_package(path: str) -> bool:
    return _IN_PACKAGE.search(path) is not None
