"""An inotify watch on each of the host's directories that Linux knows. Linux may cache only what lies in one."""

import errno
import os
import select
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.brokers.files.fuse.nodes import Node
from chio_sandbox.linux import inotify, pipes

# Use only a quarter of the inotify watch limit, which the user's editor and the worker's watchers share.
_SHARE = 4
_FEW_EVENTS = 448  # bytes: room for the events of one request, in a buffer that Python makes cheaply


class Watches:
    def __init__(self) -> None:
        self.fd = -1
        self.ran_out = False
        self.directories: dict[int, list[Node]] = {}  # by watch
        self._most = 0
        poller = select.poll()
        self.has_events_within: Callable[[int], object] = poller.poll  # milliseconds
        with suppress(OSError):  # without an inotify instance, nothing is cached
            self._most, self.fd = inotify.most_watches() // _SHARE, inotify.new_queue()
            poller.register(self.fd, select.POLLIN)

    def add(self, node: Node, behind: list[int]) -> None:
        """`behind` holds each directory whose names show in the node. It is watched only if all of them are."""
        before, node.watches = node.watches, ()
        try:
            for directory in behind:
                if len(self.directories) - len(before) >= self._most:
                    raise OSError(errno.ENOSPC, "no watch is left")
                watch = inotify.add_watch(self.fd, directory)
                self.directories.setdefault(watch, []).append(node)
                node.watches += (watch,)
        except OSError as failure:
            self.ran_out |= failure.errno == errno.ENOSPC
            self.remove(node)
        self._leave(node, before)

    def remove(self, node: Node) -> None:
        self._leave(node, node.watches)
        node.watches = ()

    def unread_bytes(self) -> int:
        """The bytes waiting in the inotify queue. Thread-safe."""
        try:
            return pipes.unread_bytes(self.fd)
        except (OSError, ValueError):
            return 0

    def read(self) -> list[inotify.Event]:
        """All that has happened so far, and no more, however busy the host is."""
        try:
            records = os.read(self.fd, _FEW_EVENTS)
        except BlockingIOError:
            return []
        if len(records) > _FEW_EVENTS - inotify.LARGEST_EVENT and (size := self.unread_bytes()):
            records += os.read(self.fd, size)
        return inotify.decode(records)

    def stop(self) -> None:
        """Remove every watch, and leave the descriptor for the supervisor's exit to close.

        Closing it while Linux is still freeing a watch takes over 10 ms, which even an exit waits for.
        """
        fd, self.fd = self.fd, -1
        for watch in self.directories if fd >= 0 else ():
            inotify.remove_watch(fd, watch)

    def _leave(self, node: Node, watches: tuple[int, ...]) -> None:
        for watch in watches:
            self.directories[watch].remove(node)
            if not self.directories[watch]:
                del self.directories[watch]
                inotify.remove_watch(self.fd, watch)
