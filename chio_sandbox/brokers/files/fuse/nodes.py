"""The names that Linux currently knows. A node is a name, not an inode: an open carries no path, so two
hard links sharing a node would share their rights."""

import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct, field

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.brokers.files.view import ViewEntry
from chio_sandbox.kernel import paths
from chio_sandbox.linux import fuse


class Node(Target, eq=False, kw_only=True):
    id: int
    parent: "Node | None"  # None for the root, and for an orphan
    name: str
    children: "dict[str, Node] | None" = None
    handles: "list[Handle] | None" = None
    lookups: int = 0
    inode: host.Inode | None = None
    version: tuple[int, int] | None = None  # the size and mtime that Linux was last told
    told_mtime: int = 0  # as Linux was last told it, which may be a nanosecond off
    has_old_pages: bool = False  # the next attributes must make Linux drop its cached pages
    host_changes: int = 0  # the host's changes since Linux last surely had the right size
    size_in_linux: int = 0  # as it was last told, or as the worker has extended the file since
    cached_end: int = 0  # past this offset, the cached pages have not been filled from the file
    outgrown: tuple[int, ...] = ()  # sizes that the host has appended to while the file was open
    watches: tuple[int, ...] = ()  # on the host's directories behind it
    was_entered: bool = False  # it may be some process's working directory
    looked_up_at: float = 0  # by the monotonic clock
    is_linked: bool = False  # remembered after Linux forgets it, to admit changes made through a name that has gone
    just_closed: bool = False  # a directory that lost its search bit while Linux may have names in it cached
    listings: int = 0  # how many times the directory is open
    listed_times: tuple[int, int] | None = None  # its mtime and ctime as of an open listing that Linux keeps
    is_read_in_bits: bool = False  # a large file read in small pieces, so better cached
    was_replaced: bool = False  # an orphan by the host's doing, whose name Linux may still have cached

    def child(self, name: str) -> "Node | None":
        return self.children.get(name) if self.children else None

    def absence(self) -> OSError:
        """The error for an orphan. ESTALE makes Linux look the name up again; ENOENT would hide its replacement."""
        return host.error(errno.ESTALE if self.was_replaced else errno.ENOENT)

    def descendants(self) -> "Iterator[Node]":
        """Parents come before their children."""
        pending = [self]
        while pending:
            children = list((pending.pop().children or {}).values())
            yield from children
            pending += children


class Handle(Struct, eq=False):
    """An admitted open of a file."""

    id: int
    node: Node
    fd: int
    access: int  # O_RDONLY, O_WRONLY or O_RDWR
    inode: host.Inode
    withheld: Sequence[tuple[int, int]] = ()  # the parts that read as zeros, in order
    closes_unheard: bool = False
    small_reads: int = 0
    writing_process: int = 0  # the last one to take a write lock through it
    is_closing: bool = False  # its release waits for the anchor
    lock_owners: set[int] = field(default_factory=set)

    @property
    def writes(self) -> bool:
        return self.access != os.O_RDONLY


class _ById(dict[int, Node]):
    def __missing__(self, node_id: int) -> Node:
        raise host.error(errno.ESTALE)


class Nodes:
    def __init__(self, root: ViewEntry, max_kept: int, unwatch: Callable[[Node], None]) -> None:
        self._unwatch = unwatch
        self._kept: dict[Node, int] = {}
        self._max_kept = max_kept
        self.by_id = _ById({fuse.ROOT_ID: Node("/", None, root, stat.S_IFDIR, id=fuse.ROOT_ID, parent=None, name="")})
        self._last_id = fuse.ROOT_ID

    def named(self, inode: host.Inode) -> list[Node]:
        """The nodes that were names of this inode when last looked at. Slow."""
        return [node for node in self.by_id.values() if node.inode == inode and not node.is_orphan]

    def keep(self, node: Node, pin: int) -> None:
        """Hold on to the file of a name that has gone, until Linux forgets it.

        Another process may be between its look-up and its open, or hold the file in a way that opens nothing.
        `pin` is an O_PATH descriptor, which is ours from now on.
        """
        self._kept[node] = pin
        if len(self._kept) > self._max_kept:
            os.close(self._kept.pop(next(iter(self._kept))))

    def held(self, node: Node) -> int | None:
        """A descriptor of the node's file that doesn't depend on its name."""
        return node.handles[-1].fd if node.handles else self._kept.get(node)

    def add(self, parent: Node, name: str, entry: ViewEntry | None = None) -> Node:
        if parent.children and name in parent.children:
            self.orphan(parent.children[name], was_replaced=True)
        self._last_id += 1
        node = Node(paths.join(parent.path, name), parent.resource, entry, id=self._last_id, parent=parent, name=name)
        if entry and entry.resource:
            node.resource, node.path = entry.resource, entry.resource.name
        self.by_id[node.id] = node
        self._attach(node, parent, name)
        return node

    def orphan(self, node: Node, was_replaced: bool = False) -> None:
        if node.parent and node.parent.children:
            del node.parent.children[node.name]
        for gone in [node, *node.descendants()] if node.children else [node]:
            if gone.watches:
                self._unwatch(gone)
            gone.parent = gone.children = None
            gone.is_orphan, gone.was_replaced = gone.entry is None, was_replaced
            if gone.is_orphan and gone.lookups <= 0:  # Linux has forgotten it already
                self.by_id.pop(gone.id, None)

    def move(self, moves: list[tuple[Node, Node, str]]) -> None:
        """Give each node a new parent and name, all at once. What had such a name is orphaned."""
        for node, _, _ in moves:
            if node.parent and node.parent.children:
                del node.parent.children[node.name]
        for node, parent, name in moves:
            if replaced := parent.child(name):
                self.orphan(replaced)
            self._attach(node, parent, name)
            for moved in (node, *node.descendants()):
                assert moved.parent
                moved.path, moved.resource = paths.join(moved.parent.path, moved.name), parent.resource

    def forget(self, node_id: int, count: int) -> None:
        node = self.by_id.get(node_id)
        if node:
            node.lookups -= count
        while node and node.entry is None and node.lookups <= 0:
            parent = node.parent
            if node.children or (node.is_linked and parent):
                return
            self.orphan(node)
            if node in self._kept:
                os.close(self._kept.pop(node))
            node = parent

    def _attach(self, node: Node, parent: Node, name: str) -> None:
        node.parent, node.name, node.is_orphan = parent, name, False
        if parent.children is None:
            parent.children = {}
        parent.children[name] = node
