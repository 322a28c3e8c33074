"""File locks, taken on the host's file so that host processes see them. A request that must wait is parked."""

import errno
import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.fuse.coherence.echoes import Answer, Echoes
from chio_sandbox.brokers.files.fuse.nodes import Handle, Node
from chio_sandbox.brokers.files.fuse.tree import Tree
from chio_sandbox.brokers.files.fuse.wal_claims import WalClaims
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.guards.integrity import is_wal_index
from chio_sandbox.linux import files, fuse
from chio_sandbox.linux.files import RangeLock
from chio_sandbox.linux.fuse import Request

SQLITE_HEADER = b"SQLite format 3\0"
_FLOCK_COMMANDS = {fcntl.F_RDLCK: fcntl.LOCK_SH, fcntl.F_WRLCK: fcntl.LOCK_EX, fcntl.F_UNLCK: fcntl.LOCK_UN}


class _Holder(Struct):
    """An open file description for one lock owner, so that the host's OFD locks settle conflicts between owners."""

    fd: int
    access: int
    pid: int = 0
    borrowed: Handle | None = None  # whose open file it shares, when it could not have its own


class Locks:
    def __init__(self, tree: Tree, handles: dict[int, Handle], echoes: Echoes) -> None:
        self._tree = tree
        self._echoes = echoes
        self._handles = handles
        self._holders: dict[host.Inode, dict[int, _Holder]] = {}
        self._holder_count = 0
        self._must_hear_closes = False
        self._claims = WalClaims(tree.provenance.locked)
        self._held_up: dict[int, bool] = {}  # the requests that wait for the anchor; True once interrupted
        self.parked: dict[int, Callable[[], None]] = {}

    def adopt(self, handle: Handle) -> None:
        if handle.inode in self._claims:
            self._claims.join(handle)
        elif is_wal_index(handle.node.path):
            self._require_room(WalClaims.DESCRIPTORS_EACH)
            self._claims.start(handle)

    def forgo_flushes(self, handle: Handle) -> int:
        """FOPEN_NOFLUSH for an open that is unlikely to be locked. Its POSIX locks then last until its last close."""
        handle.closes_unheard = not self._must_hear_closes and len(self._tree.open_on[handle.inode]) == 1
        return fuse.OPEN_NO_FLUSH if handle.closes_unheard else 0

    def getlk(
        self, request: Request, node: Node, handle_id: int, owner: int, start: int, end: int, kind: int, *_: int
    ) -> bytes:
        handle = self._handle(handle_id)
        holders = self._holders.get(handle.inode, {})
        fd = holders[owner].fd if owner in holders else self._claims.arena(handle.inode) or handle.fd
        lock = files.conflicting_lock(fd, RangeLock(kind, start, end))
        if lock is None:
            return fuse.lock_reply(fcntl.F_UNLCK, 0, 0, 0)
        others = (holder for other, holder in holders.items() if other != owner)
        return fuse.lock_reply(*lock, next((h.pid for h in others if lock in files.held_locks(h.fd)), 0))

    def setlk(
        self, request: Request, node: Node, handle_id: int, owner: int, start: int, end: int, kind: int, *rest: int
    ) -> None:
        pid, flags = rest

        def attempt() -> None:
            handle = self._handle(handle_id)
            is_sqlite = kind != fcntl.F_UNLCK and _is_sqlite(handle)
            is_raised = is_sqlite and self._holds_any(handle, owner)
            if flags & fuse.LOCK_IS_FLOCK:
                fcntl.flock(handle.fd, _FLOCK_COMMANDS[kind] | fcntl.LOCK_NB)
            elif kind != fcntl.F_UNLCK or owner in self._holders.get(handle.inode, ()):
                self._part_from_unheard(handle, owner)
                holder = self._holder(handle, owner, kind)
                files.set_lock(holder.fd, RangeLock(kind, start, end))
                holder.pid = pid or holder.pid
                if (kind, start, end) == RangeLock(fcntl.F_UNLCK):
                    self._drop(handle, owner)
            reply = partial(self._tree.connection.reply, request.unique)
            if kind == fcntl.F_UNLCK or handle.inode in self._claims or is_raised:
                return reply()
            if kind == fcntl.F_WRLCK and not is_sqlite:
                handle.writing_process = request.pid
            # The last holder may have changed the file, and through a mapping that leaves no trace in its times.
            return self._echoes.sync_mappings(0 if is_sqlite else request.pid, node, drops=True, then=reply)

        try:
            attempt()
        except BlockingIOError:
            if request.op != fuse.Op.SETLKW:
                raise
            if self._held_up.get(request.unique):
                raise host.error(errno.EINTR) from None
            self.parked[request.unique] = attempt

    def holds_up(self, request: Request, answer: Answer) -> bool:
        """Whether mappings must be saved first. Such requests keep their order."""
        if (handle := self._handles.get(request.arguments[0])) is None:
            return False
        if not (self._held_up or handle.writing_process):  # as for nearly every close
            return False
        # A close returns before its release is answered, and the next request must not meet the old lock.
        follows_close = any(other.is_closing for other in self._tree.open_on[handle.inode])
        if not (follows_close or self._must_save_mappings(request, handle)):
            return False

        def resume() -> None:
            answer(request)
            del self._held_up[request.unique]

        handle.is_closing = request.op == fuse.Op.RELEASE
        self._held_up[request.unique] = False
        self._echoes.sync_mappings(request.pid or handle.writing_process, handle.node, drops=False, then=resume)
        return True

    def retry_parked(self) -> None:
        for unique, attempt in list(self.parked.items()):
            try:
                attempt()
            except BlockingIOError:
                continue
            except OSError as failure:
                self._tree.connection.fail(unique, fuse.errno_of(failure))
            del self.parked[unique]

    def interrupt(self, request: Request, unique: int) -> None:
        """Answer an interrupted lock request. Without an answer, a killed process would wait for ever."""
        if self.parked.pop(unique, None):
            self._tree.connection.fail(unique, errno.EINTR)
        elif unique in self._held_up:
            self._held_up[unique] = True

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
        self._claims.leave(handle)

    def move(self, handle: Handle, copy: Pinned) -> None:
        """Point a read-only handle at a new copy of its file, and take its locks along."""
        if held := files.held_flock(handle.fd):
            fcntl.flock(copy.fd, held | fcntl.LOCK_NB)
        owners = self._holders.get(handle.inode, {})
        ranges = {owner: files.held_locks(owners[owner].fd) for owner in handle.lock_owners if owner in owners}
        for owner in ranges:
            self._drop(handle, owner)
        self._claims.leave(handle)
        os.dup2(copy.fd, handle.fd, inheritable=False)
        handle.inode = host.inode_of(copy.status)
        self.adopt(handle)
        for owner, locks in ranges.items():
            for lock in locks:
                files.set_lock(self._holder(handle, owner, lock.kind).fd, lock)

    def _must_save_mappings(self, request: Request, handle: Handle) -> bool:
        """Whether the request may release a write lock while a mapping, which needs an O_RDWR handle, may be dirty."""
        if not handle.writing_process or request.op == fuse.Op.GETLK:
            return False
        if request.op in (fuse.Op.SETLK, fuse.Op.SETLKW) and request.arguments[4] == fcntl.F_WRLCK:
            return False
        ended = handle if request.op == fuse.Op.RELEASE else None
        return any(each.access == os.O_RDWR and each is not ended for each in self._handles.values())

    def _holds_any(self, handle: Handle, owner: int) -> bool:
        holder = self._holders.get(handle.inode, {}).get(owner)
        return holder is not None and bool(files.held_locks(holder.fd))

    def _part_from_unheard(self, handle: Handle, owner: int) -> None:
        """Detach the owner from no-flush handles: it may have closed one, whose release must not drop the new lock."""
        for other in self._tree.open_on[handle.inode]:
            if other.closes_unheard:
                self._must_hear_closes = True
                if other is not handle:
                    other.lock_owners.discard(owner)

    def _require_room(self, descriptors: int) -> None:
        if self._holder_count + WalClaims.DESCRIPTORS_EACH * len(self._claims) + descriptors > self._tree.shares.locks:
            raise host.error(errno.ENOLCK)

    def _handle(self, handle_id: int) -> Handle:
        self._tree.host.require_live()
        if handle_id not in self._handles:
            raise host.error(errno.ENOLCK)
        return self._handles[handle_id]

    def _holder(self, handle: Handle, owner: int, kind: int) -> _Holder:
        present = self._holders.get(handle.inode, {}).get(owner)
        unfit = {fcntl.F_RDLCK: os.O_WRONLY, fcntl.F_WRLCK: os.O_RDONLY}.get(kind)
        if present and present.access != unfit:
            handle.lock_owners.add(owner)
            return present
        self._require_room(0 if present else 1)
        holder = self._open_holder(handle, owner)
        if present:  # it was opened for reading alone, so its locks are shared and can overlap their copies
            for lock in files.held_locks(present.fd):
                files.set_lock(holder.fd, lock)
            self._close(present)
        self._holder_count += 1
        self._holders.setdefault(handle.inode, {})[owner] = holder
        handle.lock_owners.add(owner)
        return holder

    def _open_holder(self, handle: Handle, owner: int) -> _Holder:
        arena = self._claims.arena(handle.inode)
        access = os.O_RDWR if handle.writes or arena is not None else os.O_RDONLY
        try:
            return _Holder(files.reopen(handle.fd if arena is None else arena, access | os.O_NONBLOCK), access)
        except PermissionError:
            # The mode no longer allows a new open, as with a lock file created read-only. Two owners that
            # borrowed one handle would not exclude each other.
            holders = self._holders.get(handle.inode, {})
            if any(holder.borrowed is handle for other, holder in holders.items() if other != owner):
                raise host.error(errno.ENOLCK) from None
            return _Holder(os.dup(handle.fd), handle.access, borrowed=handle)

    def _drop(self, handle: Handle, owner: int) -> None:
        holders = self._holders.get(handle.inode, {})
        if holder := holders.pop(owner, None):
            self._close(holder)
            for other in self._tree.open_on.get(handle.inode, ()):
                other.lock_owners.discard(owner)
        handle.lock_owners.discard(owner)
        if not holders:
            self._holders.pop(handle.inode, None)

    def _close(self, holder: _Holder) -> None:
        if holder.borrowed:  # the open file outlives this descriptor, and so would its locks
            files.set_lock(holder.fd, RangeLock(fcntl.F_UNLCK))
        os.close(holder.fd)
        self._holder_count -= 1


def _is_sqlite(handle: Handle) -> bool:
    """SQLite writes through no mapping, and the first of a transaction's many locks keeps other writers out."""
    with suppress(OSError):
        return os.pread(handle.fd, len(SQLITE_HEADER), 0) == SQLITE_HEADER
    return False
