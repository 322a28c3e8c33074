"""Regular expressions that are compiled when first used. Most runs use few, and each costs up to 2 ms."""

import re
from typing import AnyStr, cast


class _Late:
    def __init__(self, source: str | bytes, flags: int) -> None:
        self._source, self._flags = source, flags

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(re.compile(self._source, self._flags), name)
        setattr(self, name, value)  # so that later uses don't come here
        return value


def compile_late(source: AnyStr, flags: int = 0) -> "re.Pattern[AnyStr]":
    """Call its methods. The functions of `re` won't take it."""
    return cast("re.Pattern[AnyStr]", _Late(source, flags))
