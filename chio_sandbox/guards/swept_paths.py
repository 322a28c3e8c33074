"""Remembering paths during a run that may make and remove millions."""

from collections.abc import Callable
from contextlib import suppress

_SPARE = 500


class SweptPaths(set[str]):
    _most = _SPARE

    def sweep(self, is_there: Callable[[str], object]) -> None:
        """Forget the paths that have gone. It looks only once their number has doubled, so each pays for two looks."""
        if len(self) > self._most:
            for path in list(self):
                with suppress(OSError):
                    if not is_there(path):
                        self.remove(path)
            self._most = 2 * len(self) + _SPARE
