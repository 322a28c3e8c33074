"""Letting Linux keep a quiet file's name and attributes for longer than we promise that they are fresh.

Inotify misses some changes. So we look at each such file ourselves as often as Linux would have asked, which costs far
less than a request.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from operator import attrgetter
from time import monotonic

from chio_sandbox.brokers.files.fuse.nodes import Node

# The seconds, and how many leases there may be. Most files are never asked about a second time.
_FIRST, _RENEWED = (4, 4096), (30, 8192)
LONGEST_SECONDS = _RENEWED[0]
_LATE_SECONDS = 1  # Linux counts from when it takes the answer
_SLOW_SECONDS = 0.2

Told = tuple[int, ...]
told_by: Callable[[os.stat_result], Told] = attrgetter(
    "st_ino", "st_mode", "st_nlink", "st_size", "st_atime_ns", "st_mtime_ns", "st_ctime_ns"
)


class Leases:
    def __init__(self) -> None:
        self._held: dict[Node, tuple[Told, float]] = {}
        self._paused_until = 0.0

    def grant(self, node: Node, status: os.stat_result) -> int:
        """The lease's seconds, or 0. The ctime must be settled, so that any change shows in it."""
        seconds, most = _RENEWED if node.lookups > 1 else _FIRST
        if (now := monotonic()) < self._paused_until or (len(self._held) >= most and node not in self._held):
            return 0
        self._held[node] = told_by(status), now + seconds + _LATE_SECONDS
        return seconds

    def note_rechecked(self, seconds: float) -> None:
        """On a slow file system, looking at each leased file would leave no time for requests."""
        if seconds > _SLOW_SECONDS:
            self._paused_until = monotonic() + LONGEST_SECONDS

    def lasts_until(self, node: Node, moment: float) -> bool:
        return node in self._held and self._held[node][1] - _LATE_SECONDS >= moment

    def by_directory(self, expire: Callable[[int], None]) -> dict[Node, dict[Node, Told]]:
        """What Linux may still have. A node that has lost its name can't be looked at, so it is expired."""
        now, directories = monotonic(), defaultdict[Node, dict[Node, Told]](dict)
        for node, (told, end) in list(self._held.items()):
            if now < end and node.parent:
                directories[node.parent][node] = told
                continue
            del self._held[node]
            if now < end:
                expire(node.id)
        return directories
