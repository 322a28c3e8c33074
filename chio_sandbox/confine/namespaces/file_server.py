"""Serving the file broker over FUSE, with the anchor to make the system calls that the broker can't."""

import os
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.brokers.files.fuse.server import FileBroker
from chio_sandbox.brokers.files.fuse.tree import Tree
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import Echo, Sync
from chio_sandbox.linux import fuse


class FuseServer:
    def __init__(self, service: FileService, device: int, anchor: Channel, after_receipt: Callable[[], None]) -> None:
        self._tree = Tree(service, fuse.Connection(device))
        self._anchor = anchor
        self._broker = broker = FileBroker(self._tree, self)
        self.host_events = broker.freshness.fd
        self.await_freshness = broker.freshness.wait
        self.readers: dict[int, Callable[[], None]] = {
            anchor.fileno(): self._take_report,
            device: lambda: broker.serve(after_receipt),
        }
        if self.host_events >= 0:
            self.readers[self.host_events] = broker.freshness.catch_up
        self.notes: list[str] = []

    @property
    def has_waiters(self) -> bool:
        return bool(self._broker.locks.parked)

    def retry(self) -> None:
        self._broker.locks.retry_parked()

    def tick(self) -> None:
        with suppress(EOFError):
            self._broker.retry_undecided()
        self._broker.freshness.tick()
        self._broker.echoes.tick()

    def follow_view(self) -> None:
        from chio_sandbox.brokers.files.fuse import grafting

        grafting.follow_view(self._tree, self._tree.nodes.by_id[fuse.ROOT_ID])

    def echo(self, action: str, path: str, target: str, kind_bits: int) -> None:
        self._ask_anchor(Echo(action, os.fsencode(path), os.fsencode(target), kind_bits))

    def sync(self, pid: int, locked: str) -> None:
        self._ask_anchor(Sync(pid, os.fsencode(locked)))

    def close(self) -> None:
        watches = self._tree.watches
        watches.stop()
        if watches.ran_out:
            self.notes.append(
                "inotify watches ran short, so some directories were slower, and raised no event for the host's edits; "
                f"raise fs.inotify.max_user_{'watches' if watches.directories else 'instances'} with sysctl"
            )

    def _ask_anchor(self, message: Echo | Sync) -> None:
        with suppress(ConnectionError):  # it has gone, and the sandbox with it
            self._anchor.send(message)

    def _take_report(self) -> None:
        if self._anchor.receive() is None:
            self._broker.echoes.note_anchor_gone()
            raise EOFError
        self._broker.echoes.note_done()
