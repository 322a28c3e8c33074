"""What a granted directory holds that the run did not use.

A directory that was listed has to be granted whole, or names would vanish from it. A rule then keeps its unused
entries visible, but shut.
"""

import os
from collections import deque

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.globs import is_pattern
from chio_sandbox.records.learn.narrowing import NarrowedGrant
from chio_sandbox.records.learn.toml_text import is_spellable

_MAX_IN_A_DIR = 40
_MAX_IN_ALL = 80
_MAX_DIRS_READ = 2000


class Exceptions:
    def __init__(self, narrowing: NarrowedGrant) -> None:
        self._narrowing = narrowing
        self.is_complete = True
        touched, whole = narrowing.touched, narrowing.whole
        self.unused = self._find("read", touched["read"] | touched["write"], whole["read"] | whole["write"])
        shut = {path.removesuffix("/*") for path in self.unused}
        unchanged = self._find("write", touched["write"], whole["write"])
        self.unchanged = [
            path for path in unchanged if path not in self.unused and shut.isdisjoint(paths.ancestors(path))
        ]

    def _find(self, operation: str, touched: set[str], whole: set[str]) -> list[str]:
        """Nearest the top first, since those cover most."""
        used = paths.with_ancestors(touched)
        holders = {paths.split(path)[0] for path in used}
        pending, found = deque(sorted(self._narrowing.needed[operation])), list[str]()
        for _ in range(_MAX_DIRS_READ):
            if not pending:
                return sorted(found)
            directory = pending.popleft()
            if paths.is_under_any(directory, whole):
                continue
            entries, is_plain = self._entries(directory)
            pending += [path for path, is_dir in entries if is_dir and path in used]
            idle = [(path, is_dir) for path, is_dir in entries if path not in used]
            if len(idle) > 1 and is_plain and directory not in holders:
                idle = [(f"{directory}/*", True)]
            room = min(_MAX_IN_A_DIR, _MAX_IN_ALL - len(found))
            if len(idle) > room:
                self.is_complete = False
                idle = [entry for entry in idle if entry[1]][:room]
            found += [path for path, _ in idle]
        self.is_complete = False
        return sorted(found)

    def _entries(self, directory: str) -> tuple[list[tuple[str, bool]], bool]:
        """Those that a rule can name without covering something else, and whether that is all of them."""
        view = self._narrowing.view
        host = view.host_path_of(directory)
        try:
            with os.scandir(host) as listing:
                entries = [] if os.path.islink(host) else list(listing)
        except OSError:
            return [], False
        fit = [
            (path, entry.is_dir(follow_symlinks=False))
            for entry in entries
            if is_spellable(path := paths.join(directory, entry.name))
            and not (is_pattern(path) or entry.is_symlink() or entry.name == "__pycache__")  # a rule follows a link
            and not any(paths.is_under(resource.host, entry.path) for resource in view.resources)
        ]
        return sorted(fit), len(fit) == len(entries)
