"""Replaying the host's file changes as inotify events inside the sandbox.

Linux raises an event only for a system call. So the anchor, which stands outside the worker's pid namespace, makes
the call that matches each change, and the answers here say that it succeeded. None of them changes the host.
"""

import errno
import os
import stat
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import NamedTuple, Protocol

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.fuse.nodes import Node
from chio_sandbox.brokers.files.fuse.tree import Tree
from chio_sandbox.kernel import paths
from chio_sandbox.linux import fuse
from chio_sandbox.linux.fuse import Op, Request

Answer = Callable[[Request], None]
Dentry = tuple[Node, str]  # a directory, and a name in it

_MAKING = (Op.MKNOD, Op.MKDIR, Op.SYMLINK)
_REMOVING = (Op.UNLINK, Op.RMDIR)
OPS = frozenset((*_MAKING, *_REMOVING, Op.LOOKUP, Op.RENAME, Op.RENAME2, Op.SETATTR, Op.OPEN, Op.CREATE))

_MAX_WAITING = 1 << 16
_MAX_PATH = 4096
_ROUNDS_PER_TICK = 8  # a log that grows all the time must not keep two processes busy


class Anchor(Protocol):
    """The anchor process. It reports back after each action, whether or not that succeeded."""

    def echo(self, action: str, path: str, target: str, kind_bits: int) -> None: ...

    def sync(self, pid: int, locked: str) -> None: ...


class HostEvent(NamedTuple):
    action: str  # make, move (to here), leave (by a move), remove, modify, attrib, close or drop (cached pages)
    place: Dentry
    kind: int = 0  # the file's type bits
    source: Dentry | None = None  # of a move, if it is in view


class _Errand(NamedTuple):
    """A request to the anchor to sync a locked file, and the files that the locking process has mapped."""

    pid: int  # 0 if none of its mappings matter
    locked: Node
    drops: bool
    then: Callable[[], None]


class Echoes:
    def __init__(self, tree: Tree, anchor: Anchor) -> None:
        self._tree = tree
        self._anchor = anchor
        self._waiting: dict[HostEvent, None] = {}
        self._round: deque[HostEvent] = deque()
        self._rounds_left = _ROUNDS_PER_TICK
        self._errands: deque[_Errand] = deque()
        self._now: HostEvent | _Errand | None = None
        self._opened: set[Node] = set()  # on this errand
        self._going: Dentry | None = None
        self._coming: Dentry | None = None
        self._numbers = count()
        self._has_anchor = True

    def add(self, *echoes: HostEvent) -> None:
        for echo in echoes:
            # Linux would take the new mtime from the echo's answer, and keep the old pages.
            if echo.action in ("modify", "attrib") and (node := echo.place[0].child(echo.place[1])) and node.handles:
                self.add(HostEvent("drop", echo.place))
            self._waiting.pop(echo, None)  # requeue it after the events that came in between
            if len(self._waiting) < _MAX_WAITING:
                self._waiting[echo] = None
            elif echo.place[0].parent:  # a watcher answers an event on the directory by reading all of it
                self._waiting[HostEvent("attrib", (echo.place[0].parent, echo.place[0].name))] = None

    def sync_mappings(self, pid: int, locked: Node, drops: bool, then: Callable[[], None]) -> None:
        """Write back what a process has changed through its shared mappings. `drops` has them read anew too.

        With neither, the anchor only has Linux fetch the file's attributes, after all that it was asked before.
        """
        self._errands.append(_Errand(pid, locked, drops, then))
        self.send_next()

    def holds_up_opening(self, request: Request, answer: Answer) -> bool:
        """Whether a worker's open must wait for the anchor."""
        if not request.pid or not (node := self._tree.nodes.by_id.get(request.node)):
            return False
        now, changes, flags = self._now, node.host_changes, request.arguments[0]
        is_open = isinstance(now, HostEvent) and now.action == "close" and now.place == (node.parent, node.name)
        # An open that truncates holds the file's lock, which an echo may be waiting for.
        if flags & os.O_TRUNC or not (changes or (is_open and flags & fuse.OPEN_FOR_EXEC)):
            return False

        def resume() -> None:
            if node.host_changes == changes:
                node.host_changes = 0
            answer(request)

        # Running a file fails while the anchor has it open for writing. And Linux may have an old size, at which
        # sendfile would stop: it ignores an answer that crosses an expiry, and may take an echo's answer late.
        self.sync_mappings(0, node, drops=False, then=resume)
        return True

    def holds_up_entering(self, request: Request, answer: Answer) -> bool:
        """Whether chdir must wait. A new directory has no dentry until its echo ends, so getcwd would fail."""
        node, coming = self._tree.nodes.by_id.get(request.node), self._coming
        if not (node and coming and paths.is_under(node.path, paths.join(coming[0].path, coming[1]))):
            return False
        self.sync_mappings(0, node, drops=False, then=lambda: answer(request))
        return True

    def tick(self) -> None:
        self._rounds_left = _ROUNDS_PER_TICK
        self.send_next()

    def note_done(self) -> None:
        done, self._now, self._going, self._coming = self._now, None, None, None
        if isinstance(done, _Errand):
            if done.drops and done.locked not in self._opened:  # no name leads to it any more
                self._tree.expire(done.locked)
            self._opened.clear()
            done.then()
        self.send_next()

    def note_anchor_gone(self) -> None:
        """Answer all that waited for the anchor, since a process can't exit while its last close is unanswered."""
        self._has_anchor = False
        self.note_done()

    def send_next(self) -> None:
        while self._errands and not self._has_anchor:
            self._errands.popleft().then()
        while self._now is None and self._has_anchor:
            if self._errands:
                self._now = errand = self._errands.popleft()
                self._tree.connection.expire_attributes(errand.locked.id)
                # The locked file may be mapped only later, or by another process.
                path = _path_in_view(errand.locked.parent, errand.locked.name) if errand.locked.parent else ""
                self._anchor.sync(errand.pid, path[:_MAX_PATH])
            elif self._round:
                self._send(self._round.popleft())
            elif self._waiting and self._rounds_left and not self._tree.kernel.why_ended():
                self._round, self._waiting = deque(self._waiting), {}
                self._rounds_left -= 1
            else:
                return

    def answer(self, request: Request, node: Node) -> bytes | None:
        """For the anchor's requests among OPS. None for a look-up that is to be answered as anyone's is."""
        now, op = self._now, request.op
        if op == Op.LOOKUP:
            return self._look_up((node, request.arguments[0]))
        if isinstance(now, _Errand) and op == Op.OPEN:
            return self._open_mapped(node, now)
        if not isinstance(now, HostEvent):
            raise host.error(errno.EPERM)
        if op in (Op.SETATTR, Op.OPEN):
            return self._touch(node, now, op)
        name = request.arguments[0 if op == Op.SYMLINK else -1]
        if op in _MAKING and now.action == "make" and (node, name) == now.place:
            if (status := self._tree.status_if_any(*now.place)) and stat.S_IFMT(status.st_mode) == now.kind:
                return self._tree.entry_reply(node, name, status, is_kept=False)[1]
        elif op in (*_REMOVING, Op.RENAME2) and self._going and self._give_up(self._going):
            return b""
        elif op == Op.RENAME2 and now.source:  # the old name is in use again
            self.add(now._replace(source=None))
        raise host.error(errno.ENOENT)

    def _send(self, echo: HostEvent) -> None:
        action, place, kind, source = echo
        node, going, coming = place[0].child(place[1]), None, None
        if action in ("make", "move") and self._is_in_use(place):
            action = "attrib"
        elif action == "close" and node and node.handles and node.mode & stat.S_IXUSR:
            return
        if action in ("make", "move"):
            going, coming = (source or self._elsewhere()) if action == "move" else None, place
        elif action in ("remove", "leave"):
            going, coming = place, self._elsewhere() if action == "leave" else None
        ends = [_path_in_view(*end) for end in (going, coming) if end] or [_path_in_view(*place)]
        if all(0 < len(path) < _MAX_PATH for path in ends):
            self._now, self._going, self._coming = echo._replace(action=action), going, coming
            self._anchor.echo("move" if going and coming else action, ends[0], ends[-1], kind)

    def _elsewhere(self) -> Dentry:
        """A made-up name for the other end of a move into or out of the worker's view."""
        return self._tree.nodes.by_id[fuse.ROOT_ID], f".chio-elsewhere-{next(self._numbers)}"

    def _is_in_use(self, place: Dentry) -> bool:
        """Whether the worker uses this file. An echo drops the dentry, so the file would then look deleted."""
        node, status = place[0].child(place[1]), self._tree.status_if_any(*place)
        if not node or not status or not self._tree.is_same_file(node, status):
            return False
        return any(each.handles or each.was_entered for each in (node, *node.descendants()))

    def _look_up(self, place: Dentry) -> bytes | None:
        now = self._now
        if not isinstance(now, HostEvent) or place not in (now.place, self._going, self._coming):
            return None
        directory, name = place
        if directory.entry and name in directory.entry.children:
            return None
        if is_in_use := place == self._coming and self._is_in_use(place):  # since the echo was sent
            self.add(HostEvent("attrib", place))
        if (is_in_use or place != self._coming) and (status := self._tree.status_if_any(*place)):
            return self._tree.entry_reply(directory, name, status, is_kept=False)[1]
        if place != self._going:
            raise host.error(errno.ENOENT)
        return self._tree.reply_for_gone(directory, name, now.kind)

    def _give_up(self, place: Dentry) -> bool:
        if self._tree.status_if_any(*place):
            return False
        if node := place[0].child(place[1]):
            self._tree.nodes.orphan(node, was_replaced=True)
        return True

    def _touch(self, node: Node, echo: HostEvent, op: int) -> bytes:
        if node is not echo.place[0].child(echo.place[1]):
            raise host.error(errno.ESTALE)
        with self._tree.pin(node) as pinned:
            if op == Op.SETATTR:
                return self._tree.changed_reply(node, pinned.status)
        return fuse.open_reply(
            fuse.NO_HANDLE, fuse.OPEN_NO_FLUSH | (0 if echo.action == "drop" else fuse.OPEN_KEEP_CACHE)
        )

    def _open_mapped(self, node: Node, errand: _Errand) -> bytes:
        """A close writes changed pages back. An open that doesn't keep the cache does too, and then drops them."""
        self._opened.add(node)
        if errand.drops and errand.pid and any(handle.access == os.O_RDWR for handle in node.handles or ()):
            self._tree.mapped_pages.start(node)
        keeping = fuse.OPEN_KEEP_CACHE | (0 if errand.pid else fuse.OPEN_NO_FLUSH)
        return fuse.open_reply(fuse.NO_HANDLE, 0 if errand.drops else keeping)


def _path_in_view(directory: Node, name: str) -> str:
    """The entry's path in the worker's view. Empty if the directory has been removed."""
    names = [name]
    while directory.parent:
        names.append(directory.name)
        directory = directory.parent
    return "" if directory.is_orphan else paths.join("/", "/".join(reversed(names)))
