"""Keeps Linux's caches coherent with the host: each change that the worker didn't make expires what it touches.

Linux never caches a name's absence, and a cached name leads to a node that is looked for by its path. So expiring
attributes is enough, and that takes no lock. Having Linux drop a name would wait for the directory's lock, in a way
that nothing could end if the supervisor were killed meanwhile.
"""

import os
import stat
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from time import monotonic, sleep, time_ns

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.fuse.coherence.echoes import Dentry, Echoes, HostEvent
from chio_sandbox.brokers.files.fuse.coherence.leases import LONGEST_SECONDS, Told, told_by
from chio_sandbox.brokers.files.fuse.nodes import Node
from chio_sandbox.brokers.files.fuse.tree import CACHE_SECONDS, COARSEST_TICK_NS, Tree
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR
from chio_sandbox.kernel import paths
from chio_sandbox.linux import inotify
from chio_sandbox.linux.inotify import Event

_CONTENT_ECHOES = {inotify.MODIFY: "modify", inotify.ATTRIB: "attrib", inotify.CLOSE_WRITE: "close"}
_LOOK_SECONDS = 0.0002
_RECHECK_SECONDS = CACHE_SECONDS * 0.6  # leaves room for the wait until an idle supervisor's next tick


class Freshness:
    def __init__(self, tree: Tree, echoes: Echoes) -> None:
        self._tree = tree
        self._watches = tree.watches
        self.fd = tree.watches.fd  # readable when there is something to catch up with
        self._echoes = echoes
        self._begun = self._finished = 0  # calls of `catch_up`
        self._listable: dict[Node, bool] = {}  # valid during one `catch_up` call
        self._to_compare: deque[tuple[Node, int]] = deque()  # directories to rescan, each with its start time
        self._overdue = -1  # the count at which another thread last gave up waiting
        self._rechecked_at = monotonic()
        self._whole_until = time_ns()  # no event from before this time was lost

    def catch_up(self, own: Collection[Dentry] = (), own_kinds: int = 0) -> None:
        """Process pending inotify events, except the current request's own: `own_kinds` on the names in `own`."""
        self._begun += 1
        try:
            now, foreign, own_moves, has_lost_some = time_ns(), [], set(), False
            for event in self._watches.read():
                has_lost_some |= event.mask == inotify.OVERFLOW
                for directory in self._watches.directories.get(event.watch, ()):
                    if (place := (directory, event.name)) not in own or not event.mask & own_kinds:
                        foreign.append((event, place))
                    if event.cookie and place in own:
                        own_moves.add(event.cookie)
            if foreign:
                self._take([each for each in foreign if each[0].cookie not in own_moves])
            if has_lost_some:
                self._compare_all(since=self._whole_until - COARSEST_TICK_NS)
            self._whole_until = now
            self._echoes.send_next()
        finally:
            self._listable.clear()
            self._finished += 1

    def tick(self) -> None:
        """Expire each leased file that has changed unheard, or that the worker may no longer see."""
        if (now := monotonic()) - self._rechecked_at >= _RECHECK_SECONDS:
            self._rechecked_at = now
            for directory, leased in self._tree.leases.by_directory(self._tree.connection.expire_attributes).items():
                self._recheck(directory, leased)
            self._tree.leases.note_rechecked(monotonic() - now)

    def wait(self) -> None:
        """Wait until pending events are processed. Other threads call this before they pass data to the worker."""
        begun, deadline = self._begun, monotonic() + LONGEST_SECONDS  # by then nothing is cached any more
        while self._overdue != begun >= self._finished and (self._watches.unread_bytes() or self._is_catching_up()):
            if monotonic() > deadline:
                self._overdue = begun
            sleep(_LOOK_SECONDS)

    def _is_catching_up(self) -> bool:
        return self._begun != self._finished

    def _recheck(self, directory: Node, leased: dict[Node, Told]) -> None:
        tree = self._tree
        with suppress(OSError), tree.pin(directory) as pinned:
            seen = tree.kernel.seen_among(directory.path, [node.name for node in leased])
            for node in [node for node in leased if node.name in seen]:
                try:
                    status = tree.status_at(pinned, directory, node.name)
                except OSError:
                    continue
                if told_by(status) == leased[node]:
                    del leased[node]
                # Linux walks through a name without asking for its attributes, so these two need an echo.
                elif (kind := stat.S_IFMT(status.st_mode)) != stat.S_IFMT(node.mode):
                    self._echoes.add(HostEvent("make", (directory, node.name), kind))
                elif kind == stat.S_IFDIR and status.st_mode != node.mode:
                    self._echoes.add(HostEvent("attrib", (directory, node.name)))
        for node in leased:
            tree.connection.expire_attributes(node.id)

    def _take(self, heard: list[tuple[Event, Dentry]]) -> None:
        heard = [(event, place) for event, place in heard if not place[1] or self._is_shown(*place)]
        sources = {event.cookie: place for event, place in heard if event.mask & inotify.MOVED_FROM}
        arrived = {event.cookie for event, _ in heard if event.mask & inotify.MOVED_TO}
        fleeting = set()  # names that came and went unseen
        mirrored = set()  # directories that only gained a part in the quarantine's layer, which marks it by a chmod
        for event, place in heard:
            directory, name = place
            node = directory.child(name) if name else directory
            if event.mask & inotify.IGNORED:
                self._expire(directory, and_beneath=True)
                self._watches.remove(directory)
            elif not event.mask & inotify.NAMES:
                self._expire(node, and_beneath=bool(event.mask & inotify.IS_DIR))
                if name and place not in fleeting and place not in mirrored:
                    self._echoes.add(HostEvent(_CONTENT_ECHOES[event.mask & ~inotify.IS_DIR], place))
            elif directory.entry and name in directory.entry.children:
                self._expire(node)
                self._echoes.add(HostEvent("modify", place))
            elif status := self._tree.status_if_any(directory, name):
                is_unchanged = node and (node.inode, node.mode) == (host.inode_of(status), status.st_mode)
                if event.mask & inotify.CREATE and is_unchanged and node and node.watches:
                    mirrored.add(place)
                if event.mask & (inotify.CREATE | inotify.MOVED_TO):
                    self._came(place, status, "move" if event.cookie else "make", sources.get(event.cookie))
                self._expire(node, and_beneath=not node or node.inode != host.inode_of(status))
                self._expire(directory)
                self._compare_dirs()
            else:
                self._expire(node, and_beneath=True)
                self._expire(directory)
                if node is None and event.mask & (inotify.CREATE | inotify.MOVED_TO):
                    fleeting.add(place)
                    if source := sources.get(event.cookie):
                        self._went(source, event.mask, "leave")
                elif place not in fleeting and event.cookie not in arrived:
                    self._went(place, event.mask, "leave" if event.cookie else "remove")

    def _came(self, place: Dentry, status: os.stat_result, action: str, source: Dentry | None = None) -> None:
        node, kind = place[0].child(place[1]), stat.S_IFMT(status.st_mode)
        is_known = node is not None and node.inode == host.inode_of(status)
        # The inode number isn't enough: a file system may reuse that of a file that was just removed.
        if node and kind == stat.S_IFDIR:
            is_known &= bool(node.watches)
            self._tree.watch(node)  # it may be new, or a layer may have gained its own part of it
        elif node:
            is_known &= node.version == (status.st_size, status.st_mtime_ns)
        if not is_known:
            self._echoes.add(HostEvent(action, place, kind, source))
            if node and kind == stat.S_IFREG:  # inside it is the same inode still, and may be watched itself
                self._echoes.add(HostEvent("modify", place), HostEvent("close", place))
            elif node and kind == stat.S_IFDIR == stat.S_IFMT(node.mode):  # it was filled before it could be watched
                self._to_compare.append((node, 0))

    def _went(self, place: Dentry, mask: int, action: str) -> None:
        self._echoes.add(HostEvent(action, place, stat.S_IFDIR if mask & inotify.IS_DIR else stat.S_IFREG))

    def _compare_all(self, since: int) -> None:
        """Events were lost, so look at every watched directory for what has changed `since`, in nanoseconds."""
        directories = dict.fromkeys(node for nodes in self._watches.directories.values() for node in nodes)
        for directory in directories:
            for node in (directory, *(directory.children or {}).values()):
                self._expire(node)
        self._to_compare += [(directory, since) for directory in directories]
        self._compare_dirs()

    def _compare_dirs(self) -> None:
        tree = self._tree
        while self._to_compare:
            directory, since = self._to_compare.popleft()
            names = dict.fromkeys(directory.children or ())
            with suppress(OSError), tree.pin(directory) as pinned:
                names |= dict.fromkeys(
                    name for name, _, _ in tree.host.entries(pinned, directory.path, directory.resource)
                )
                if pinned.status.st_ctime_ns > since and directory.parent:  # it may have lost names that we never knew
                    self._echoes.add(HostEvent("attrib", (directory.parent, directory.name)))
            for name in names:
                if self._is_shown(directory, name):
                    self._compare(directory, name, since)

    def _compare(self, directory: Node, name: str, since: int) -> None:
        place, node, status = (directory, name), directory.child(name), self._tree.status_if_any(directory, name)
        if status is None:
            if node and not node.entry:
                self._echoes.add(HostEvent("remove", place, stat.S_IFMT(node.mode)))
        elif status.st_ctime_ns > since:
            self._expire(node)
            if not node or (not node.entry and (node.inode != host.inode_of(status) or stat.S_ISDIR(node.mode))):
                self._came(place, status, "make")
            if stat.S_ISREG(status.st_mode):
                self._echoes.add(HostEvent("modify", place), HostEvent("close", place))

    def _is_shown(self, directory: Node, name: str) -> bool:
        """An event must tell of no name that is outside the grant, or that a listing would keep from the worker."""
        if (node := directory.child(name)) and node.entry:
            return node.resource is not None and self._tree.kernel.sees(node.path)
        if directory.resource is None or directory.is_orphan or name.endswith(SIDECAR):
            return False
        is_no_secret = node is not None or self._would_list(directory, name)
        return is_no_secret and self._tree.kernel.sees(paths.join(directory.path, name))

    def _would_list(self, directory: Node, name: str) -> bool:
        kernel = self._tree.kernel
        if (ways := kernel.ways_through(directory.path)) is not None:
            return name in ways
        if directory not in self._listable:
            self._listable[directory] = bool(directory.mode & stat.S_IRUSR) and kernel.may_read(directory.path)
        return self._listable[directory]

    def _expire(self, node: Node | None, and_beneath: bool = False) -> None:
        if node:
            node.host_changes += 1
            for each in (node, *(node.descendants() if and_beneath else ())):
                self._tree.expire(each)
