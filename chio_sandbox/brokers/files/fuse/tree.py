"""Reaching a node's file, as the operations' `Resolver`, and describing it to Linux."""

import errno
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.fuse.coherence import pages
from chio_sandbox.brokers.files.fuse.coherence.leases import Leases
from chio_sandbox.brokers.files.fuse.coherence.mapped_pages import MappedPages
from chio_sandbox.brokers.files.fuse.coherence.watches import Watches
from chio_sandbox.brokers.files.fuse.limits import share_descriptors
from chio_sandbox.brokers.files.fuse.nodes import Handle, Node, Nodes
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine.changes import SHADOWED
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.kernel import paths
from chio_sandbox.linux import fuse

# Bounds staleness where inotify is silent: changes from another machine, via mmap, or via a hard link elsewhere.
CACHE_SECONDS = 1
FRESH_SECONDS = CACHE_SECONDS / 2  # what Linux was told this recently isn't worth telling again
# SQLite learns from these whether another process left a transaction half done. An old answer corrupts the database.
# Git would build on an old list of reftables, and so drop the host's latest refs. Its lock is renamed to the list.
_NEVER_CACHED = ("-journal", "-wal", "-shm", "tables.list", "tables.list.lock")
# Linux detaches a mount if its dentry is invalidated, so the frame's dentries are cached for ever.
_FOR_GOOD = 1 << 30
_MADE_UP_MODES = {"folder": stat.S_IFDIR | 0o755, "file": stat.S_IFREG | 0o644, "link": stat.S_IFLNK | 0o777}
_MADE_UP_INODES = 1 << 61  # overlayfs keeps the top two bits for itself
_KIND_BITS = 0o170000
COARSEST_TICK_NS = 2 * 10**9


def is_settled(status: os.stat_result) -> bool:
    """Whether the ctime is over a tick old. Within one tick, a further change could leave it as it is."""
    return time.time_ns() - status.st_ctime_ns > COARSEST_TICK_NS


class Tree:
    def __init__(self, service: FileService, connection: fuse.Connection) -> None:
        self.service = service
        self.host = service.host
        self.view = view = service.host.view
        self.provenance = service.provenance
        self.kernel = service.kernel
        self.connection = connection
        self.shares = share_descriptors()
        self.watches = Watches()
        self.nodes = Nodes(view.root, self.shares.orphans, self.watches.remove)
        self.leases = Leases()
        self.mapped_pages = MappedPages()
        self.open_on: dict[host.Inode, set[Handle]] = {}
        self.linux = fuse.Abilities()  # known from the first request on
        self.on_copied: Callable[[Node, Pinned], None] = lambda node, copy: None
        self.host.on_copied = self._follow_copy
        self.owner = self.host.owner
        self._is_root = self.owner[0] == 0
        self._has_closed_dirs = False
        # The worker sees one device, so numbers from the host's others are moved out of each other's way.
        self.device_bits: dict[int, int] = defaultdict(lambda: len(self.device_bits) << 48)
        self._started = (time.time_ns(),) * 3

    def pin(self, node: Node) -> Pinned:
        if node.resource is None:
            raise host.error(errno.EACCES)
        if node.is_orphan:
            if (held := self.nodes.held(node)) is None:
                raise node.absence()
            return Pinned(os.dup(held))
        if self._has_closed_dirs and self._is_root:
            self._require_searchable(node.parent)
        pinned = self.host.pin(node.path, node.resource)
        if self.is_same_file(node, pinned.status):
            return pinned
        os.close(pinned.fd)
        if node.entry is None:
            self.nodes.orphan(node, was_replaced=True)
        raise host.error(errno.ESTALE)

    def pin_held(self, node: Node) -> Pinned:
        try:
            return self.pin(node)
        except OSError as failure:
            if failure.errno == errno.ENOENT and node.entry is None:
                self.nodes.orphan(node, was_replaced=True)
            if (held := self.nodes.held(node)) is None:
                raise
            return Pinned(os.dup(held))

    def pin_parent(self, node: Node) -> Pinned:
        assert node.parent
        return self.pin(node.parent)

    def has_writer(self, node: Node) -> bool:
        return any(handle.writes for handle in node.handles or ())

    def follow_new_inode(self, node: Node, copy: Pinned) -> None:
        node.inode = host.inode_of(copy.status)
        self.on_copied(node, copy)

    def note_changed(self, node: Node, child: str | None = None) -> None:
        if changed := node if child is None else node.child(child):
            self.connection.expire_attributes(changed.id)

    def note_removed(self, directory: Node, name: str, removed: Pinned, after: os.stat_result) -> None:
        if node := directory.child(name):
            self.nodes.orphan(node)
            # A directory that still has a name is not the one we removed: the host swapped it just now.
            if node.inode == host.inode_of(removed.status) and not (stat.S_ISDIR(after.st_mode) and after.st_nlink):
                self.nodes.keep(node, os.dup(removed.fd))

    def name_to_change(self, node: Node) -> Node:
        """A file that lost this name but has another is admitted, and changed, under the other."""
        if not node.is_orphan or self.has_writer(node):
            return node
        with self.pin(node) as pinned:
            if not pinned.status.st_nlink or not self.provenance.is_named_here(pinned.status):
                return node
            inode = host.inode_of(pinned.status)
        for other in self.nodes.named(inode):
            with suppress(OSError), self.pin(other) as pinned:
                if host.inode_of(pinned.status) == inode:
                    return other
        return node

    def attach(self, handle: Handle) -> None:
        handle.node.handles = [*(handle.node.handles or ()), handle]
        self.open_on.setdefault(handle.inode, set()).add(handle)

    def detach(self, handle: Handle) -> None:
        node, sharers = handle.node, self.open_on[handle.inode]
        assert node.handles
        node.handles.remove(handle)
        node.handles = node.handles or None  # most nodes are opened once, and there may be millions
        sharers.remove(handle)
        if not sharers:
            del self.open_on[handle.inode]

    def is_same_file(self, node: Node, status: os.stat_result) -> bool:
        """A node follows its name to a new inode, unless open handles tie its cached pages to the old one."""
        if node.mode and (node.mode ^ status.st_mode) & _KIND_BITS:
            return False
        return not node.handles or node.entry is not None or node.inode == host.inode_of(status)

    def status_at(self, pinned: Pinned, directory: Node, name: str) -> os.stat_result:
        """The lstat of `name` in the directory that `pinned` holds."""
        if type(pinned) is Pinned and name not in SHADOWED:
            return os.stat(name, dir_fd=pinned.fd, follow_symlinks=False)
        with self.host.pin_in(pinned, paths.join(directory.path, name), directory.resource) as found:
            return found.status

    def status_in(self, directory: Node, name: str, path: str) -> os.stat_result | None:
        try:
            # Root bypasses the search bit, so check the directory's mode again unless it was seen lately.
            is_unknown = self._is_root and time.monotonic() - directory.looked_up_at > CACHE_SECONDS
            if directory.is_orphan or self._has_closed_dirs or is_unknown:
                with self.pin(directory) as pinned:
                    self.host.require_mode(pinned.status, os.X_OK)
                    return self.status_at(pinned, directory, name)
        except FileNotFoundError:
            return None
        if (found := self.host.find(path, directory.resource)) is None:
            return None
        os.close(found.fd)
        return found.status

    def status_if_any(self, directory: Node, name: str) -> os.stat_result | None:
        """Like `status_in`, but for the broker's own use: it checks no permission, and any error gives None."""
        if directory.resource is None or directory.is_orphan:
            return None
        try:
            return self.host.status(paths.join(directory.path, name), directory.resource)
        except OSError:
            return None

    def entry_reply(self, parent: Node, name: str, status: os.stat_result, is_kept: bool = True) -> tuple[Node, bytes]:
        node = parent.children.get(name) if parent.children else None
        if node is None or not self.is_same_file(node, status):
            node = self.nodes.add(parent, name)
        node.lookups += 1
        node.looked_up_at = time.monotonic()
        seconds, packed = self.describe(node, status)
        is_kept = is_kept and bool(parent.watches) and (seconds > 0 or not name.endswith(_NEVER_CACHED))
        return node, fuse.entry_reply(node.id, (seconds or CACHE_SECONDS) if is_kept else 0, seconds, packed)

    def frame_reply(self, node: Node) -> bytes:
        return fuse.entry_reply(node.id, _FOR_GOOD, *self.describe_frame(node))

    def changed_reply(self, node: Node, status: os.stat_result) -> bytes:
        """The answer to a change of attributes.

        Linux drops cached pages when it learns of a new mtime, except from this answer. So for an open file
        the mtime is a nanosecond off and expires at once, and the next look at it does the dropping.
        """
        return fuse.attributes_reply(*self.describe(node, status, skew=1 if node.handles else 0))

    def reply_for_gone(self, directory: Node, name: str, kind: int) -> bytes:
        """An entry for a name that the host has removed, so that the anchor can remove it too."""
        if (node := directory.child(name)) is None:
            node = self.nodes.add(directory, name)
            node.mode, node.lookups = kind, 1
            self.nodes.orphan(node, was_replaced=True)
        else:
            node.lookups += 1
        if (held := self.nodes.held(node)) is not None:  # a wrong size would cut its cached pages off
            return fuse.entry_reply(node.id, 0, 0, self.describe(node, os.fstat(held))[1])
        packed = fuse.attributes(_MADE_UP_INODES + node.id, node.mode, 1, 0, 0, *self._started, *self.owner)
        return fuse.entry_reply(node.id, 0, 0, packed)

    def expire(self, node: Node) -> None:
        """Have Linux ask about the file again, and read it anew even if its times are the same."""
        node.has_old_pages |= bool(node.handles)
        self.connection.expire_attributes(node.id)

    def watch(self, node: Node) -> int:
        """Start hearing of changes in a directory, or to a file granted alone. Returns the latest ctime behind it."""
        assert node.resource and node.parent
        behind = self.host.pin_dirs_behind(node.path, node.resource)
        try:
            self.watches.add(node if node.resource.is_dir else node.parent, behind)
            return max((os.fstat(fd).st_ctime_ns for fd in behind), default=0)
        finally:
            for fd in behind:
                os.close(fd)

    def describe(self, node: Node, status: os.stat_result, skew: int = 0) -> tuple[int, bytes]:
        """How long Linux may keep these attributes, and the attributes."""
        mode, parent = status.st_mode, node.parent
        is_heard = parent is not None and (bool(parent.watches) or node.entry is not None)
        if not (is_dir := stat.S_ISDIR(mode)):
            mode &= ~host.SET_ID_BITS
        elif not mode & stat.S_IXUSR:
            self._has_closed_dirs = True
        if parent and (node.entry or is_dir):
            is_heard &= self._is_watched(node, status)
        size, mtime, links = status.st_size, status.st_mtime_ns, status.st_nlink
        inode = status.st_dev, status.st_ino
        if node.is_orphan and inode in self.provenance.kept_by_link:
            links -= 1
        if node.handles and size > node.size_in_linux:
            pages.note_outgrown(node)
        node.mode, node.inode, node.version, node.size_in_linux = mode, inode, (size, mtime), size
        if (listed := node.listed_times) and listed[0] == mtime and listed[1] != status.st_ctime_ns:
            skew = 1  # on a rewind, only a new mtime makes Linux drop the listing
        if node.has_old_pages and not skew:
            node.has_old_pages, skew = False, int(mtime == node.told_mtime)
        node.told_mtime = mtime = mtime ^ skew if skew else mtime  # one object for both, in the usual case
        device, number = self.host.shown_inodes.get(inode, inode)
        uid, gid = self.owner
        number ^= self.device_bits[device]
        packed = fuse.attributes(
            number, mode, links, size, status.st_blocks, status.st_atime_ns, mtime, status.st_ctime_ns, uid, gid
        )
        may_have_twin = links > 1 or node.is_orphan or inode in self.open_on
        if (
            skew
            or not is_heard
            or node.name.endswith(_NEVER_CACHED)
            or (may_have_twin and self._has_twin(node, status))
        ):
            return 0, packed
        leased = self.leases.grant(node, status) if node.entry is None and is_settled(status) else 0
        return leased if leased > CACHE_SECONDS else CACHE_SECONDS, packed

    def describe_frame(self, node: Node) -> tuple[int, bytes]:
        assert node.entry
        if node.resource and self.kernel.sees(node.path):
            try:
                with self.pin(node) as pinned:
                    if host.kind_of(pinned.status.st_mode) == node.entry.kind:
                        return self.describe(node, pinned.status)
            except OSError:
                pass  # the frame stands even where the host has nothing
        node.mode = _MADE_UP_MODES[node.entry.kind] | 0o111 * node.entry.is_program
        size, links = len(node.entry.content), 2 if node.entry.kind == "folder" else 1
        packed = fuse.attributes(_MADE_UP_INODES + node.id, node.mode, links, size, 0, *self._started, *self.owner)
        return CACHE_SECONDS if node.resource else _FOR_GOOD, packed

    def inode_number(self, device: int, number: int) -> int:
        return number ^ self.device_bits[device]

    def _is_watched(self, node: Node, status: os.stat_result) -> bool:
        """Watch the directory. False if that fails, or if it changed between `status` and the start of the watch."""
        assert node.resource and node.parent
        directory = node if node.resource.is_dir else node.parent
        if directory.watches and node.inode == host.inode_of(status):
            return True
        return self.watch(node) <= status.st_ctime_ns and bool(directory.watches)

    def _has_twin(self, node: Node, status: os.stat_result) -> bool:
        """Whether the file can change through another node, which Linux can't know is the same file."""
        if node.is_orphan or (status.st_nlink > 1 and self.provenance.is_linked_here(status)):
            return True
        return node.inode in self.open_on and any(handle.node is not node for handle in self.open_on[node.inode])

    def _require_searchable(self, directory: Node | None) -> None:
        while directory:
            if not directory.mode & stat.S_IXUSR and directory.resource:
                with self.host.pin(directory.path, directory.resource) as pinned:
                    self.host.require_mode(pinned.status, os.X_OK)
            directory = directory.parent

    def _follow_copy(self, path: str, inode: host.Inode, copy: Pinned) -> None:
        """Switch the handles that were opened by `path` to the copy."""
        on_host, now = self.view.host_path_of(path), host.inode_of(copy.status)
        for node in {handle.node for handle in self.open_on.get(inode, ())}:
            if self.view.host_path_of(node.path) == on_host and not node.is_orphan:
                if writers := sum(handle.writes for handle in node.handles or ()):
                    self.provenance.move_writers(inode, now, writers)
                with host.temporary_chmod(copy, stat.S_IRUSR | stat.S_IWUSR):
                    self.follow_new_inode(node, copy)
