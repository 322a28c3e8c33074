"""File locks, taken on the host's file so that host processes see them. A request that must wait is parked."""

import errno
import fcntl
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.nodes import Handle, Node
from chio_sandbox.brokers.files.tree import Tree
from chio_sandbox.kernel.guards.integrity import is_wal_index
from chio_sandbox.linux import files, fuse
from chio_sandbox.linux.files import RangeLock
from chio_sandbox.linux.fuse import Request

_FLOCK_COMMANDS = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}


@dataclass(slots=True)
class _Holder:
    """One lock owner's own open of a file: the host then settles conflicts between owners."""

    fd: int
    access: int
    pid: int = 0


class Locks:
    def __init__(self, tree: Tree, handles: dict[int, Handle]) -> None:
        self._tree = tree
        self._handles = handles
        self._holders: dict[host.Inode, dict[int, _Holder]] = {}
        self._claims: dict[host.Inode, int] = {}
        self._claim_users: Counter[host.Inode] = Counter()
        self._claiming: set[Handle] = set()
        self._parked: dict[int, Callable[[], None]] = {}
        self._granted: queue.SimpleQueue[tuple[int, int]] | None = None

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def adopt(self, handle: Handle) -> None:
        """Lock a database's shared index against the host for as long as the worker has it open.

        The worker's own locks on it then go to an empty stand-in, where they meet only each other.
        """
        claimed = self._tree.provenance.claimed
        if handle.inode not in claimed:
            if not (handle.writes and is_wal_index(handle.node.path)):
                return
            fd = os.dup(handle.fd)
            try:
                files.set_lock(fd, RangeLock(fcntl.F_WRLCK))
            except OSError:
                os.close(fd)
                raise host.error(errno.EBUSY) from None
            self._claims[handle.inode], claimed[handle.inode] = fd, os.memfd_create("locks")
        self._claim_users[handle.inode] += 1
        self._claiming.add(handle)

    def getlk(
        self,
        request: Request,
        node: Node,
        handle_id: int,
        owner: int,
        start: int,
        end: int,
        kind: int,
        *_: int,
    ) -> bytes:
        handle = self._handle(handle_id)
        holders = self._holders.get(handle.inode, {})
        fd = holders[owner].fd if owner in holders else self._tree.provenance.claimed.get(handle.inode, handle.fd)
        lock = files.conflicting_lock(fd, RangeLock(kind, start, end))
        if lock is None:
            return fuse.lock_reply(fcntl.F_UNLCK, 0, 0, 0)
        others = (holder for other, holder in holders.items() if other != owner)
        return fuse.lock_reply(*lock, next((h.pid for h in others if lock in files.held_locks(h.fd)), 0))

    def setlk(
        self,
        request: Request,
        node: Node,
        handle_id: int,
        owner: int,
        start: int,
        end: int,
        kind: int,
        *rest: int,
    ) -> None:
        pid, flags = rest

        def attempt() -> None:
            handle = self._handle(handle_id)
            if flags & fuse.LOCK_IS_FLOCK:
                fcntl.flock(handle.fd, _FLOCK_COMMANDS[kind] | fcntl.LOCK_NB)
            elif kind != fcntl.F_UNLCK or owner in self._holders.get(handle.inode, ()):
                holder = self._holder(handle, owner, kind)
                files.set_lock(holder.fd, RangeLock(kind, start, end))
                holder.pid = pid or holder.pid
            if kind == fcntl.F_UNLCK or handle.inode in self._claims:
                self._tree.connection.reply(request.unique)
            else:
                self._reply_with_fresh_pages(node, request.unique)

        try:
            attempt()
        except BlockingIOError:
            if request.op != fuse.Op.SETLKW:
                raise
            self._parked[request.unique] = attempt

    def retry_parked(self) -> None:
        for unique, attempt in list(self._parked.items()):
            try:
                attempt()
            except BlockingIOError:
                continue
            except OSError as failure:
                self._tree.connection.fail(unique, failure.errno or errno.EIO)
            del self._parked[unique]

    def interrupt(self, request: Request, unique: int) -> None:
        """Without an answer, a killed process would wait for its lock for ever."""
        if self._parked.pop(unique, None):
            self._tree.connection.fail(unique, errno.EINTR)

    def flush(self, request: Request, handle_id: int, owner: int) -> bytes:
        """Closing any descriptor of a file drops the process's locks on it."""
        if self._holders and (handle := self._handles.get(handle_id)):
            self._drop(handle, owner)
        return b""

    def release(self, handle: Handle) -> None:
        """Close the handle. Locks that belong to an open file, not to a process, go with it."""
        for owner in list(handle.lock_owners):
            self._drop(handle, owner)
        os.close(handle.fd)
        if handle in self._claiming:
            self._claiming.remove(handle)
            self._claim_users -= Counter([handle.inode])
            if handle.inode not in self._claim_users:
                os.close(self._claims.pop(handle.inode))
                os.close(self._tree.provenance.claimed.pop(handle.inode))

    def _handle(self, handle_id: int) -> Handle:
        self._tree.require_live()
        if handle_id not in self._handles:
            raise host.error(errno.ENOLCK)
        return self._handles[handle_id]

    def _holder(self, handle: Handle, owner: int, kind: int) -> _Holder:
        holders = self._holders.setdefault(handle.inode, {})
        handle.lock_owners.add(owner)
        present = holders.get(owner)
        unfit = {fcntl.F_RDLCK: os.O_WRONLY, fcntl.F_WRLCK: os.O_RDONLY}.get(kind)
        if present and present.access != unfit:
            return present
        arena = self._tree.provenance.claimed.get(handle.inode)
        holder = _open_holder(handle.fd, handle.writes) if arena is None else _open_holder(arena, True)
        if present:  # it was opened for reading alone, so its locks are shared and can overlap their copies
            for lock in files.held_locks(present.fd):
                files.set_lock(holder.fd, lock)
            os.close(present.fd)
        holders[owner] = holder
        return holder

    def _drop(self, handle: Handle, owner: int) -> None:
        holders = self._holders.get(handle.inode, {})
        if holder := holders.pop(owner, None):
            os.close(holder.fd)
            for other in handle.node.handles or ():
                other.lock_owners.discard(owner)
        handle.lock_owners.discard(owner)
        if not holders:
            self._holders.pop(handle.inode, None)

    def _reply_with_fresh_pages(self, node: Node, unique: int) -> None:
        """Whoever held the lock before may have changed the file, so cached pages go before the answer does."""
        if self._granted is None:
            self._granted = queue.SimpleQueue()
            threading.Thread(target=self._answer_granted, args=(self._granted,), daemon=True).start()
        self._granted.put((node.id, unique))

    def _answer_granted(self, granted: queue.SimpleQueue[tuple[int, int]]) -> None:
        while True:
            node_id, unique = granted.get()
            with suppress(OSError):  # the run has ended
                self._tree.connection.drop_pages(node_id)
            with suppress(OSError):
                self._tree.connection.reply(unique)


def _open_holder(fd: int, writes: bool) -> _Holder:
    if not writes:
        return _Holder(files.reopen(fd, os.O_RDONLY), os.O_RDONLY)
    try:
        return _Holder(files.reopen(fd, os.O_RDWR), os.O_RDWR)
    except PermissionError:
        # The mode no longer allows a new open, as with a lock file created read-only. Share the handle's.
        return _Holder(os.dup(fd), os.O_RDWR)
