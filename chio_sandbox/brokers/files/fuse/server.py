"""Every request that a worker can make of the file broker. Any other is answered ENOSYS."""

import errno
from collections.abc import Callable
from time import monotonic

from chio_sandbox.brokers.files.fuse.attributes import Attributes
from chio_sandbox.brokers.files.fuse.coherence import echoes
from chio_sandbox.brokers.files.fuse.coherence.freshness import Freshness
from chio_sandbox.brokers.files.fuse.contents import Contents
from chio_sandbox.brokers.files.fuse.listings import Listings
from chio_sandbox.brokers.files.fuse.locks import Locks
from chio_sandbox.brokers.files.fuse.lookups import Lookups
from chio_sandbox.brokers.files.fuse.names import Names
from chio_sandbox.brokers.files.fuse.nodes import Handle
from chio_sandbox.brokers.files.fuse.tree import Tree
from chio_sandbox.brokers.files.operations.opening import opens_to_change
from chio_sandbox.brokers.files.pacing import Pacer
from chio_sandbox.kernel.calls import Refused, Undecided
from chio_sandbox.linux import fuse, inotify
from chio_sandbox.linux.fuse import Op, Request
from chio_sandbox.linux.syscall_policy import INIT_THREADS

# Returns the reply, or None if there is none or it is sent later.
_Handler = Callable[..., bytes | memoryview | None]

_BURST_SECONDS = 0.005  # how long signals and messages can be kept waiting

_RENAMING = frozenset((Op.RENAME, Op.RENAME2))
# Which of a request's arguments are names in a directory.
_NAMES_IN: dict[int, slice] = {
    **dict.fromkeys((Op.LOOKUP, Op.MKNOD, Op.MKDIR, Op.UNLINK, Op.RMDIR, Op.LINK, Op.CREATE), slice(-1, None)),
    **dict.fromkeys(_RENAMING, slice(-2, None)),
    Op.SYMLINK: slice(1),
}
_CHANGING = frozenset((*_NAMES_IN, Op.WRITE, Op.FALLOCATE, Op.SETATTR, Op.SETXATTR, Op.REMOVEXATTR)) - {Op.LOOKUP}
_ABOUT_LOCKS = frozenset((Op.GETLK, Op.SETLK, Op.SETLKW, Op.FLUSH, Op.RELEASE))
_MAY_RAISE_EVENTS = _CHANGING | _ABOUT_LOCKS | {Op.OPEN}


class FileBroker:
    def __init__(self, tree: Tree, anchor: echoes.Anchor) -> None:
        self._tree = tree
        self.echoes = echoes.Echoes(tree, anchor)
        self.freshness = Freshness(tree, self.echoes)
        self._unsigned = tree.service.unsigned
        self._pacer = Pacer(tree.connection.has_request_within, self._unsigned)
        self._undecided: dict[int, tuple[Request, Undecided]] = {}
        self._handles = handles = dict[int, Handle]()
        self.locks = locks = Locks(tree, handles, self.echoes)
        contents = Contents(tree, locks, handles)
        lookups, listings, names, attributes = Lookups(tree), Listings(tree), Names(tree), Attributes(tree, handles)
        self._about_nodes: dict[int, _Handler] = {
            Op.LOOKUP: lookups.lookup,
            Op.GETATTR: lookups.getattr,
            Op.READLINK: lookups.readlink,
            Op.ACCESS: lookups.access,
            Op.STATFS: lookups.statfs,
            Op.OPENDIR: listings.opendir,
            Op.READDIR: listings.readdir,
            Op.READDIRPLUS: listings.readdirplus,
            Op.FSYNCDIR: listings.fsyncdir,
            Op.OPEN: contents.open,
            Op.CREATE: contents.create,
            Op.READ: contents.read,
            Op.WRITE: contents.write,
            Op.FALLOCATE: contents.fallocate,
            Op.LSEEK: contents.lseek,
            Op.FSYNC: contents.fsync,
            Op.MKDIR: names.mkdir,
            Op.MKNOD: names.mknod,
            Op.SYMLINK: names.symlink,
            Op.LINK: names.link,
            Op.UNLINK: names.unlink,
            Op.RMDIR: names.rmdir,
            Op.RENAME: names.rename,
            Op.RENAME2: names.rename2,
            Op.SETATTR: attributes.setattr,
            Op.GETXATTR: attributes.getxattr,
            Op.LISTXATTR: attributes.listxattr,
            Op.SETXATTR: attributes.setxattr,
            Op.REMOVEXATTR: attributes.removexattr,
            Op.GETLK: locks.getlk,
            Op.SETLK: locks.setlk,
            Op.SETLKW: locks.setlk,
        }
        self._housekeeping: dict[int, _Handler] = {
            Op.INIT: self._init,
            Op.FORGET: lookups.forget,
            Op.BATCH_FORGET: lookups.forget_many,
            Op.INTERRUPT: self._interrupt,
            Op.FLUSH: locks.flush,
            Op.RELEASE: contents.release,
            Op.RELEASEDIR: listings.releasedir,
        }
        # Each says whether the anchor has to finish something first. If so, it has the request answered later.
        self._gates: dict[int, Callable[[Request, echoes.Answer], bool]] = {
            **dict.fromkeys(_ABOUT_LOCKS, locks.holds_up),
            Op.OPEN: self.echoes.holds_up_opening,
            Op.ACCESS: self.echoes.holds_up_entering,
        }

    def serve(self, after_receipt: Callable[[], None]) -> None:
        """Answer requests for as long as they follow each other closely, but for one burst at most.

        Raises EOFError once unmounted. Any other error has failed its request, and must end the run.
        """
        kernel, receive, await_request = self._tree.kernel, self._tree.connection.receive, self._pacer.await_request
        gates, answer, receipts, end = self._gates, self._answer, kernel.receipts, monotonic() + _BURST_SECONDS
        while await_request():
            if (request := receive()) and not (request.op in gates and gates[request.op](request, answer)):
                answer(request)
            if kernel.receipts != receipts:
                receipts = kernel.receipts
                self._unsigned.keep_bounded()
                after_receipt()
            # A lock that was just given up must be offered to those who wait, before its holder takes it again.
            if self.locks.parked or monotonic() > end:
                await_request()
                return

    def retry_undecided(self) -> None:
        """A parked request starts over, so it is judged on the files as they are by then."""
        for unique, (request, waiting) in list(self._undecided.items()):
            if waiting.is_ready():
                del self._undecided[unique]
                self._answer(request)
                self._pacer.await_request()

    def _init(self, request: Request, *_: int) -> bytes:
        self._tree.linux = fuse.abilities(request)
        return fuse.init_reply(request)

    def _interrupt(self, request: Request, unique: int) -> None:
        if parked := self._undecided.pop(unique, None):
            self._tree.connection.fail(unique, errno.EINTR)
            self._tree.kernel.abandon(parked[1].call)
        else:
            self.locks.interrupt(request, unique)

    def _events_raised_by(self, request: Request) -> int:
        """The inotify events that one of `_MAY_RAISE_EVENTS` may raise. Any other is the host's own change."""
        op = request.op
        if op not in _ABOUT_LOCKS:
            return inotify.CHANGES if op in _CHANGING or opens_to_change(request.arguments[0]) else 0
        if (handle := self._handles.get(request.arguments[0])) is None:
            return 0
        if handle.writes and op == Op.RELEASE:  # the quarantine may let the file through
            return inotify.CHANGES
        # A lock has a descriptor of its own.
        return inotify.CLOSE_WRITE if handle.writes or handle.inode in self._tree.provenance.locked else 0

    def _changed_by(self, request: Request) -> list[echoes.Dentry]:
        """The names on which the host's events are this request's doing."""
        nodes, op = self._tree.nodes.by_id, request.op
        if (node := nodes.get(request.node)) is None:
            return []
        if op not in _NAMES_IN:
            return [(node, ""), (node.parent or node, node.name)]
        names = request.arguments[_NAMES_IN[op]]
        if op in _RENAMING:
            return [(node, names[0]), (nodes.get(request.arguments[0], node), names[1])]
        return [(node, names[0])]

    def _answer(self, request: Request) -> None:
        tree, op = self._tree, request.op
        connection, has_events_within = tree.connection, tree.watches.has_events_within
        reply: bytes | memoryview | None
        try:
            if has_events_within(0):
                self.freshness.catch_up()
            is_echo = not request.pid and op in echoes.OPS  # only the anchor has no pid in the sandbox
            raised = 0 if is_echo or op not in _MAY_RAISE_EVENTS else self._events_raised_by(request)
            if is_echo:
                reply = self.echoes.answer(request, node := tree.nodes.by_id[request.node])
                reply = self._about_nodes[Op.LOOKUP](request, node, *request.arguments) if reply is None else reply
            elif handler := self._about_nodes.get(op):
                # Linux resolves "." and ".." itself and sends one component at a time. Nothing else rechecks that.
                for name in request.arguments[_NAMES_IN[op]] if op in _NAMES_IN else ():
                    if "/" in name or name in ("", ".", ".."):
                        raise OSError(errno.EINVAL, "not a single name")
                reply = handler(request, tree.nodes.by_id[request.node], *request.arguments)
            else:
                reply = self._housekeeping.get(op, self._unknown)(request, *request.arguments)
            # Drain events before replying. Otherwise the host's reaction could be taken for the worker's own change.
            if raised and has_events_within(0):
                self.freshness.catch_up(self._changed_by(request), raised)
        except Undecided as waiting:
            if request.pid in INIT_THREADS:  # it serves every program's start, so it comes back later
                connection.fail(request.unique, errno.EINPROGRESS)
            else:
                request.data = bytes(request.data)
                self._undecided[request.unique] = request, waiting
        except Refused:
            connection.fail(request.unique, errno.EACCES)
        except OSError as failure:
            connection.fail(request.unique, fuse.errno_of(failure))
        except OverflowError:
            connection.fail(request.unique, errno.EINVAL)
        except BaseException:
            connection.fail(request.unique, errno.EIO)
            raise
        else:
            if reply is not None:
                connection.reply(request.unique, reply)

    def _unknown(self, request: Request) -> None:
        self._tree.connection.fail(request.unique, errno.ENOSYS)
