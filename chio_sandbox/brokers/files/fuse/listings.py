"""Requests that list directories, and the listings that we and Linux keep between them."""

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from time import monotonic

from msgspec import Struct

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.fuse.nodes import Node
from chio_sandbox.brokers.files.fuse.tree import FRESH_SECONDS, Tree, is_settled
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.brokers.files.quarantine.layer import Merged
from chio_sandbox.kernel.touches import TouchJudge
from chio_sandbox.linux import files, fuse
from chio_sandbox.linux.fuse import Request

_FRAME_TYPES = {"folder": stat.S_IFDIR, "file": stat.S_IFREG, "link": stat.S_IFLNK}
_UNKNOWN_INODE = 0xFFFFFFFF  # not 0, which the C library takes for a deleted entry
MAX_OPEN_DIRS = 4096
KEPT_SECONDS = 3  # by then the first leases on its names are ending, and a new listing renews them together
_MAX_CACHED_ENTRIES = 1 << 19
# A directory is read in stages, so that its first entry doesn't cost all of it. Each starts over, since a descriptor
# that we kept could be moved out of the workspace.
_FIRST_STAGE, _STAGE_GROWTH = 1024, 8

_Found = tuple[str, int, int]  # a name, its inode number and its type bits
_Entry = tuple[str, bytes]  # a name, and its record in a listing


class _Entries(Struct):
    so_far: list[_Entry]
    is_whole: bool = False


class _Version(Struct):
    """What a directory was when Linux began to keep its listing."""

    inode: host.Inode
    changed: int
    judge: TouchJudge  # which says what names are shown, and is replaced when a grant comes or goes
    fresh_until: float


class _Listing(Struct):
    node: Node
    admitted: bool
    kept_as: _Version | None = None
    is_outdated: bool = False  # it was read when the directory was no longer `kept_as`


class Listings:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._operations = LookupOperations(tree.service, tree)
        self._open: dict[int, _Listing] = {}
        self._entries: dict[int, _Entries] = {}
        self._cached = 0
        self._kept_by_linux: dict[Node, tuple[_Version, _Entries]] = {}
        self._ids = count(1)

    def opendir(self, request: Request, node: Node) -> bytes:
        is_admitted, status = self._operations.open_dir(node, is_at_limit=len(self._open) >= MAX_OPEN_DIRS)
        if is_admitted and node.was_replaced:
            raise node.absence()
        handle, listing = next(self._ids), _Listing(node, is_admitted)
        flags = self._let_linux_keep(handle, listing, status) if status else 0
        self._open[handle] = listing
        node.listings += 1
        return fuse.open_reply(handle, flags)

    def readdir(self, request: Request, node: Node, handle: int, offset: int, room: int) -> bytes:
        entries = self._next_entries(handle, offset, room, extra=0)
        return b"".join([packed for _, packed in entries]) or self._end_of(handle)

    def readdirplus(self, request: Request, node: Node, handle: int, offset: int, room: int) -> bytes:
        entries = self._next_entries(handle, offset, room, extra=len(fuse.NO_ENTRY))
        wanted = self._worth_looking_up(node, entries)
        if offset:  # these names were read for an earlier request, and the directory may have moved since
            wanted = self._tree.kernel.seen_among(node.path, wanted)
        found = {}
        if wanted and self._listing(handle).admitted:
            with suppress(OSError), self._tree.pin(node) as pinned:
                self._tree.host.require_mode(pinned.status, os.X_OK)
                for name in wanted:
                    try:
                        status = self._tree.status_at(pinned, node, name)
                    except OSError:
                        continue
                    if not stat.S_ISSOCK(status.st_mode):  # a look-up is the only sign of a connection
                        found[name] = self._tree.entry_reply(node, name, status)[1]
        return b"".join([found.get(name, fuse.NO_ENTRY) + packed for name, packed in entries]) or self._end_of(handle)

    def fsyncdir(self, request: Request, node: Node, handle: int) -> bytes:
        if self._listing(handle).admitted and not node.is_orphan:
            with self._tree.pin(node) as pinned, host.Pinned(files.reopen(pinned.fd, os.O_RDONLY)) as opened:
                os.fsync(opened.fd)
        return b""

    def releasedir(self, request: Request, handle: int) -> bytes:
        if listing := self._open.pop(handle, None):
            listing.node.listings -= 1
            if listing.kept_as:
                listing.node.listed_times = None
            if listing.kept_as and not listing.is_outdated and handle in self._entries:
                kept, now = self._kept_by_linux, monotonic()
                while kept and kept[oldest := next(iter(kept))][0].fresh_until < now:
                    del kept[oldest]
                kept[listing.node] = listing.kept_as, self._entries[handle]
        self._uncache(handle)
        return b""

    def _let_linux_keep(self, handle: int, listing: _Listing, status: os.stat_result) -> int:
        """The flags of the open. A dir that is listed again at once, and hasn't changed, needn't be read again."""
        tree, node = self._tree, listing.node
        version, entries = self._kept_by_linux.pop(node, None) or (None, _Entries([]))
        # Two readers of one cache could be left with positions in different listings.
        # In a fork, a directory's ctime says nothing of the project's directory beneath it.
        if node.listings or tree.host.fork or not tree.linux.drops_listings_on_open or not is_settled(status):
            return 0
        if tree.kernel.is_private(node.path):  # each read must stop when consent is withdrawn
            return 0
        node.listed_times = status.st_mtime_ns, status.st_ctime_ns
        state, now = (host.inode_of(status), status.st_ctime_ns, tree.kernel.judge.touches), monotonic()
        if version and (version.inode, version.changed, version.judge) == state and now < version.fresh_until:
            listing.kept_as = version
            self._cache(handle, entries)  # should Linux lose its copy half way, it goes on in the same listing
            return fuse.OPEN_CACHE_LISTING | fuse.OPEN_KEEP_CACHE
        listing.kept_as = _Version(*state, now + KEPT_SECONDS)
        return fuse.OPEN_CACHE_LISTING

    def _next_entries(self, handle: int, offset: int, room: int, extra: int) -> list[_Entry]:
        """As many as fit in `room`, if each takes `extra` bytes more."""
        listing = self._listing(handle)
        self._operations.require_listable(listing.node, listing.admitted)
        read = (offset and self._entries.get(handle)) or _Entries([])
        if offset >= len(read.so_far) and not read.is_whole:
            read = self._read_on(listing, read.so_far, min(max(_FIRST_STAGE, offset * _STAGE_GROWTH), sys.maxsize))
            self._cache(handle, read)
        entries = read.so_far
        end, total = offset, len(entries)
        while end < total and (room := room - extra - len(entries[end][1])) >= 0:
            end += 1
        return entries[offset:end]

    def _end_of(self, handle: int) -> bytes:
        """The reply that ends a listing. An outdated one must not be cached: Linux could mix versions or keep it."""
        return fuse.END_OF_UNKEPT_LISTING if self._open[handle].is_outdated else b""

    def _worth_looking_up(self, directory: Node, entries: list[_Entry]) -> set[str]:
        """The names worth a READDIRPLUS look-up. Skip recent ones: git lists a directory right after statting it."""
        known, now, lasts_until = directory.children or {}, monotonic(), self._tree.leases.lasts_until
        long_ago, next_listing = now - FRESH_SECONDS, now + KEPT_SECONDS
        names = {
            name
            for name, _ in entries
            if (node := known.get(name)) is None
            or not (node.looked_up_at > long_ago or node.just_closed or lasts_until(node, next_listing))
        }
        return names.difference((".", ".."), directory.entry.children if directory.entry else ())

    def _cache(self, handle: int, entries: _Entries) -> None:
        """Cache a listing within a bound, since the memory is the supervisor's. An evicted one is read again."""
        self._uncache(handle)
        while self._entries and self._cached + len(entries.so_far) > _MAX_CACHED_ENTRIES:
            self._uncache(next(iter(self._entries)))
        self._entries[handle] = entries
        self._cached += len(entries.so_far)

    def _uncache(self, handle: int) -> None:
        if entries := self._entries.pop(handle, None):
            self._cached -= len(entries.so_far)

    def _listing(self, handle: int) -> _Listing:
        if handle not in self._open:
            raise host.error(errno.EBADF)
        return self._open[handle]

    def _read_on(self, listing: _Listing, so_far: list[_Entry], total: int) -> _Entries:
        """Add the names that `so_far` lacks, up to `total` in all."""
        tree, node, known = self._tree, listing.node, dict(so_far)
        if listing.admitted:
            with tree.pin(node) as pinned:
                bits = tree.device_bits[pinned.status.st_dev]
                found = self._with_frame(node, self._operations.scan(node, pinned), bits)
                new = list(islice((each for each in found if each[0] not in known), total - len(so_far)))
                if kept := listing.kept_as:
                    after = tree.host.status(node.path, node.resource) if isinstance(pinned, Merged) else None
                    after = after or os.fstat(pinned.fd)
                    listing.is_outdated |= (kept.inode, kept.changed) != (host.inode_of(after), after.st_ctime_ns)
        else:
            ways = self._operations.entries_on_the_way(node).items()
            on_the_way = ((name, tree.inode_number(*host.inode_of(status)), status.st_mode) for name, status in ways)
            new = [each for each in self._with_frame(node, on_the_way, 0) if each[0] not in known]
        entries = so_far + [
            (name, fuse.directory_entry(number, position, mode, name))
            for position, (name, number, mode) in enumerate(new, len(so_far) + 1)
        ]
        return _Entries(entries, is_whole=len(entries) != total)

    def _with_frame(self, node: Node, found: Iterator[_Found], device_bits: int) -> Iterator[_Found]:
        tree, frame = self._tree, node.entry.children if node.entry else {}
        for name, directory in ((".", node), ("..", node.parent or node)):
            yield name, tree.inode_number(*directory.inode) if directory.inode else _UNKNOWN_INODE, stat.S_IFDIR
        if node.entry and node.entry.on_demand and not node.resource:
            frame = tree.service.late_entries.entries_in(node.path) | frame
        shown = {
            name: each for name, each in frame.items() if not each.resource or tree.kernel.sees(each.resource.name)
        }
        for name, number, mode in found:
            if name not in frame or shown.pop(name, None) is not None:
                yield name, number ^ device_bits, mode
        for name, entry in shown.items():
            yield name, _UNKNOWN_INODE, _FRAME_TYPES[entry.kind]
