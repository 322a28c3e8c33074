"""Requests that open files, and those that use the handles."""

import errno
import os
from itertools import count

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.fuse.caching import MANY_SMALL_READS, SMALL_READ, Caching
from chio_sandbox.brokers.files.fuse.coherence import pages
from chio_sandbox.brokers.files.fuse.locks import Locks
from chio_sandbox.brokers.files.fuse.nodes import Handle, Node
from chio_sandbox.brokers.files.fuse.tree import Tree
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.opening import Opened, OpenOperations, opens_to_change, redacted
from chio_sandbox.linux import files, fuse
from chio_sandbox.linux.fuse import Request

_MAX_AWAITED_RETRIES = 4096
_MADE_UP = fuse.NO_HANDLE  # the handle of every made-up file, such as /etc/passwd
_KEEP_SIZE, _PUNCH_HOLE = 1, 2


class Contents:
    def __init__(self, tree: Tree, locks: Locks, handles: dict[int, Handle]) -> None:
        self._tree = tree
        self._operations = OpenOperations(tree.service, tree)
        self._locks = locks
        self._caching = Caching(tree, locks)
        self._handles = handles
        self._ids = count(_MADE_UP + 1)
        self._sent_back: dict[int, str] = {}  # for each thread, the path that we had it look up again
        # Reused, since Linux would have to map and clear a new buffer for each large read.
        self._buffer = fuse.page_buffer(fuse.MAX_WRITE)
        tree.on_copied = self._follow_copy

    def open(self, request: Request, node: Node, flags: int) -> bytes:
        tree, changes = self._tree, opens_to_change(flags)
        if node.resource is None and not changes:
            return fuse.open_reply(_MADE_UP, fuse.OPEN_NO_FLUSH)  # it can hold no lock for a close to drop
        current = self._pin_if_current(request, node) if node.resource else None
        try:
            named = tree.name_to_change(node) if changes else node
            opened = self._operations.open(named, flags, bool(flags & fuse.OPEN_FOR_EXEC), self._is_at_limit(), current)
        finally:
            if current:
                os.close(current.fd)
        if changes:
            tree.mapped_pages.forget(node)
        return self._register(node, opened, flags)

    def create(self, request: Request, directory: Node, flags: int, mode: int, name: str) -> bytes:
        self._sent_back.pop(request.pid, None)
        opened = self._operations.create(directory, name, flags, mode, self._is_at_limit())
        node, entry = self._tree.entry_reply(directory, name, opened.status)
        return entry + self._register(node, opened, flags)

    def read(
        self, request: Request, node: Node, handle_id: int, offset: int, size: int, origin: int
    ) -> bytes | memoryview | None:
        if handle_id == _MADE_UP and node.entry:
            return node.entry.content[offset : offset + size]
        handle = self._use(handle_id)
        is_answered = False
        if handle.withheld:
            return redacted(handle.withheld, os.pread(handle.fd, size, offset), offset)
        if size < SMALL_READ:
            handle.small_reads += 1
        elif node.version and offset + size <= node.version[0] and node not in self._tree.mapped_pages:
            is_answered = self._tree.connection.reply_from_file(request.unique, handle.fd, offset, size)
        data = None if is_answered else self._read(handle.fd, offset, size)
        if not origin & fuse.PAST_THE_CACHE and (length := size if data is None else len(data)):
            pages.note_filled(node, offset + length)
            self._tree.mapped_pages.note(node, offset, data or b"")
        return data

    def write(self, request: Request, node: Node, handle_id: int, offset: int, origin: int, flags: int) -> bytes:
        handle = self._use(handle_id)
        tree, data = self._tree, request.data
        DISK_RESERVE.require(handle.fd, len(data), handle.inode[0])
        if not origin & fuse.WRITE_FROM_CACHE:
            tree.mapped_pages.forget(node)
            # Asked of each write, since fcntl can switch O_APPEND.
            return fuse.size_reply(pages.write(handle, offset, data, bool(flags & os.O_APPEND), origin, tree.linux))
        kept = pages.worth_writing_back(handle, offset, pages.with_appends_restored(handle, offset, data))
        for at, part in tree.mapped_pages.changes(node, offset, kept):
            if pages.write(handle, at, part, False, origin, tree.linux) < len(part):
                raise host.error(errno.ENOSPC)
        return fuse.size_reply(len(data))

    def fallocate(self, request: Request, node: Node, handle_id: int, offset: int, length: int, mode: int) -> bytes:
        handle = self._use(handle_id)
        if not mode & _PUNCH_HOLE:
            DISK_RESERVE.require_to_allocate(handle.fd, os.fstat(handle.fd), offset, length)
        self._tree.mapped_pages.forget(node)
        files.allocate(handle.fd, mode, offset, length)
        if not mode & _KEEP_SIZE:
            node.size_in_linux = max(node.size_in_linux, offset + length)
        return b""

    def lseek(self, request: Request, node: Node, handle: int, offset: int, whence: int) -> bytes:
        if handle == _MADE_UP and node.entry:
            if offset >= len(node.entry.content):
                raise host.error(errno.ENXIO)
            return fuse.offset_reply(offset if whence == os.SEEK_DATA else len(node.entry.content))
        return fuse.offset_reply(os.lseek(self._use(handle).fd, offset, whence))

    def fsync(self, request: Request, node: Node, handle: int, flags: int) -> bytes:
        if handle != _MADE_UP:
            (os.fdatasync if flags & fuse.SYNC_DATA_ONLY else os.fsync)(self._use(handle).fd)
        return b""

    def release(self, request: Request, handle_id: int) -> bytes:
        handle = self._handles.pop(handle_id, None)
        if handle is None:
            return b""
        self._tree.detach(handle)
        if not handle.node.handles:
            self._tree.mapped_pages.stop(handle.node)
            handle.node.outgrown = ()
        if handle.small_reads > MANY_SMALL_READS:
            handle.node.is_read_in_bits = True
        try:
            if handle.writes:
                self._operations.note_writer_closed(handle.node, handle.fd)
            if handle.node.is_orphan and self._tree.nodes.held(handle.node) is None:
                self._tree.nodes.keep(handle.node, files.reopen(handle.fd, os.O_PATH))
        finally:
            self._locks.release(handle)
        return b""

    def _is_at_limit(self) -> bool:
        return len(self._handles) >= self._tree.shares.handles

    def _pin_if_current(self, request: Request, node: Node) -> Pinned | None:
        """Pin the file if Linux's attributes are current. Otherwise raise ESTALE once, to force a new look-up."""
        is_retry = self._sent_back.pop(request.pid, None) == node.path
        try:
            pinned = self._tree.pin(node)
            status = pinned.status
            is_same = (status.st_size, status.st_mtime_ns) == node.version and host.inode_of(status) == node.inode
            if is_same and not node.is_orphan:
                return pinned
            os.close(pinned.fd)
        except PermissionError:
            return None  # admission comes first, and the open then fails the same way
        except OSError as failure:
            if failure.errno not in (errno.ENOENT, errno.ESTALE) or (is_retry and not node.is_orphan):
                raise
        self._tree.connection.expire_attributes(node.id)
        if not is_retry:
            self._sent_back[request.pid] = node.path
            if len(self._sent_back) > _MAX_AWAITED_RETRIES:
                del self._sent_back[next(iter(self._sent_back))]
            raise host.error(errno.ESTALE)
        return None

    def _follow_copy(self, node: Node, copy: Pinned) -> None:
        """The name has an inode of its own now. Its readers must see the changes, and keep their locks."""
        for handle in list(node.handles or ()):
            with Pinned(files.reopen(copy.fd, handle.access)) as reopened:
                self._tree.detach(handle)
                try:
                    self._locks.move(handle, reopened)
                finally:
                    self._tree.attach(handle)

    def _register(self, node: Node, opened: Opened, flags: int) -> bytes:
        node.inode = inode = host.inode_of(opened.status)
        handle = Handle(next(self._ids), node, opened.fd, opened.access, inode, opened.withheld)
        try:
            self._locks.adopt(handle)
        except OSError:
            os.close(opened.fd)
            raise
        self._handles[handle.id] = handle
        others = node.handles
        self._tree.attach(handle)
        if opened.access != os.O_RDONLY:
            self._tree.provenance.writers[inode] += 1
        return fuse.open_reply(handle.id, self._caching.choose(handle, flags, others, opened.status))

    def _read(self, fd: int, offset: int, size: int) -> bytes | memoryview:
        """Read into the shared buffer. The result is valid only until the next read."""
        if size > len(self._buffer):  # where pages are larger than 4 KiB
            return os.pread(fd, size, offset)
        return self._buffer[: os.preadv(fd, [self._buffer[:size]], offset)]

    def _use(self, handle: int) -> Handle:
        if (found := self._handles.get(handle)) is None:
            raise host.error(errno.EBADF)
        self._operations.require_usable(found.node, found.writes)
        return found
