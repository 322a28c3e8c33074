"""A worker's inotify. A real queue would show it hidden names, so it gets a socket, and we pass on what it may see."""

import errno
import os
import socket
import stat
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct, field
from msgspec.structs import replace

from chio_sandbox.brokers.files.host import Inode, error, inode_of, list_dir
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.dispatcher import Dispatcher
from chio_sandbox.confine.seccomp.interfaces import Answer, Caller, Give, Place
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.kernel.paths import join
from chio_sandbox.linux import inotify
from chio_sandbox.linux.files import AT_FDCWD
from chio_sandbox.linux.inotify import Event

_READING = 0x31  # ACCESS, CLOSE_NOWRITE and OPEN, which the dispatcher's own looking would raise without end
_EVENTS, _UNMOUNT, _DONT_FOLLOW, _ADD_TO_MASK = 0xFFF, 0x2000, 0x200_0000, 0x2000_0000
_MAX_UNSENT = 16384  # as in Linux
_LAYER_CHECKS_PER_TICK = 500


class _Watch(Struct, eq=False):
    number: int
    place: Place  # no longer pinned, or its removal would raise no event
    mask: int


class _Queue(Struct, eq=False):
    real: int
    line: socket.socket
    watches: dict[int, _Watch] = {}  # by real number; what the quarantine also holds has two
    unsent: deque[Event] = field(default_factory=deque)


class InotifyCalls:
    def __init__(self, dispatcher: Dispatcher, service: FileService, paths: Walker) -> None:
        self._dispatcher = dispatcher
        dispatcher.each_tick(self._tick)
        self._host, self._kernel, self._paths = service.host, service.kernel, paths
        self._looking = LookupOperations(service, paths)
        self._queues: dict[Inode, _Queue] = {}  # by the inode of the worker's end
        self._unchecked: list[tuple[_Queue, _Watch]] = []
        self._receipts = 0
        self.handlers: dict[str, Callable[..., Answer]] = {
            "new_queue": self._new_queue,
            "watch": self._watch,
            "unwatch": self._unwatch,
        }

    def _tick(self) -> None:
        """Any call may have put something in quarantine, where no watch was waiting for it."""
        if not self._unchecked and self._receipts != self._kernel.receipts:
            self._receipts = self._kernel.receipts
            self._unchecked = [(queue, each) for queue in self._queues.values() for each in set(queue.watches.values())]
        for _ in range(min(len(self._unchecked), _LAYER_CHECKS_PER_TICK)):
            queue, watch = self._unchecked.pop()
            for name in self._watch_layer(queue, watch) if watch.number in queue.watches else ():
                for kind in (inotify.CREATE if name else 0, inotify.MODIFY, inotify.CLOSE_WRITE):
                    if kind & watch.mask:
                        self._pass_on(queue, Event(watch.number, kind, 0, name))
        for queue in self._queues.values():
            _send(queue)

    def _new_queue(self, caller: Caller, flags: int) -> Give:
        if flags & ~(os.O_NONBLOCK | os.O_CLOEXEC):
            raise error(errno.EINVAL)
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            key = inode_of(os.fstat(theirs.fileno()))
            queue = self._queues[key] = _Queue(inotify.new_queue(), ours)
            self._dispatcher.also_read(queue.real, partial(self._relay, queue))
            self._dispatcher.also_read(ours.fileno(), partial(self._close, key))
            theirs.setblocking(not flags & os.O_NONBLOCK)
            return Give(theirs.detach(), bool(flags & os.O_CLOEXEC))

    def _close(self, key: Inode) -> None:
        """The worker has closed its end, or written to it, as no program does to a real one."""
        queue = self._queues.pop(key)
        queue.watches.clear()
        self._dispatcher.stop_reading(queue.real)
        self._dispatcher.stop_reading(queue.line.fileno())
        os.close(queue.real)
        queue.line.close()

    def _queue_of(self, caller: Caller, fd: int) -> _Queue:
        try:
            return self._queues[inode_of(os.stat(f"fd/{fd}", dir_fd=caller.proc))]
        except (KeyError, FileNotFoundError) as failure:
            raise error(errno.EINVAL if isinstance(failure, KeyError) else errno.EBADF) from None

    def _watch(self, caller: Caller, fd: int, address: int, mask: int) -> int:
        queue = self._queue_of(caller, fd)
        if not mask or not (path := caller.string(address)):
            raise error(errno.ENOENT if mask else errno.EINVAL)
        place = self._paths.find(caller, AT_FDCWD, path, follows=not mask & _DONT_FOLLOW)
        if place.kind != "served":
            self._paths.require_access(place, os.R_OK)
        elif stat.S_ISDIR(place.mode):
            self._looking.open_dir(place)  # events tell what a listing would
        else:
            self._looking.access(place, os.R_OK)
        silent = _READING if place.resource or place.kind == "writable" else _EVENTS  # the rest has masks, or is fixed
        mask = mask & ~(silent | _DONT_FOLLOW) & 0xFFFFFFFF | _UNMOUNT
        number = inotify.add_watch(queue.real, place.pinned.fd, mask)
        watch = queue.watches.setdefault(number, _Watch(number, place, mask))
        watch.place, watch.mask = place, mask | (watch.mask if mask & _ADD_TO_MASK else 0)
        self._watch_layer(queue, watch)
        return watch.number

    def _watch_layer(self, queue: _Queue, watch: _Watch) -> list[str]:
        """Watch the quarantine's side of it too. If that is new, returns the files there, or "" for itself."""
        place = watch.place
        if place.resource and (held := self._host.place(place.path, place.resource)):
            with suppress(OSError), held[0].layer.pin_in_layer(held[1]) as upper:
                if (number := inotify.add_watch(queue.real, upper.fd, watch.mask)) not in queue.watches:
                    queue.watches[number] = watch
                    return [name for name, _, _ in list_dir(upper)] if stat.S_ISDIR(upper.status.st_mode) else [""]
        return []

    def _unwatch(self, caller: Caller, fd: int, number: int) -> int:
        queue = self._queue_of(caller, fd)
        if not (watch := queue.watches.get(number)) or watch.number != number:
            raise error(errno.EINVAL)
        inotify.remove_watch(queue.real, number)
        return 0

    def _relay(self, queue: _Queue) -> None:
        for event in inotify.decode(os.read(queue.real, 1 << 16)):
            self._pass_on(queue, event)
        _send(queue)

    def _pass_on(self, queue: _Queue, event: Event) -> None:
        if event.mask & inotify.OVERFLOW:
            queue.unsent.append(event)
            return
        if event.watch not in queue.watches:  # an event that raced with the watch's removal can follow its last
            return
        watch = queue.watches.pop(event.watch) if event.mask & inotify.IGNORED else queue.watches[event.watch]
        if event.watch != watch.number:
            if watch.number not in queue.watches:  # the worker has removed it
                inotify.remove_watch(queue.real, event.watch)
                return
            if not event.mask & inotify.CHANGES:  # only the quarantine's copy has gone
                return
        if len(queue.unsent) < _MAX_UNSENT and self._may_hear(watch.place, event.name):
            queue.unsent.append(replace(event, watch=watch.number))
            if len(queue.unsent) == _MAX_UNSENT:
                queue.unsent.append(Event(-1, inotify.OVERFLOW, 0, ""))

    def _may_hear(self, place: Place, name: str) -> bool:
        """A directory that has moved may have left the grant, so its names wait until it is watched by its new path."""
        if not (name and place.resource):
            return True
        if name.endswith(SIDECAR) or not (
            self._kernel.sees(join(place.path, name)) and self._kernel.keeps_open(place.path)
        ):
            return False
        ways = self._kernel.ways_through(place.path)
        if not (self._kernel.may_read(place.path) if ways is None else name in ways):  # a listing would not show it
            return False
        with suppress(OSError):
            if status := self._host.status(place.path, place.resource):
                self._host.require_mode(status, os.R_OK)
                return inode_of(status) == inode_of(place.pinned.status)
        return False


def _send(queue: _Queue) -> None:
    """One event to a message, so that no read gets part of one. What finds no room waits for the next tick."""
    with suppress(OSError):
        while queue.unsent:
            queue.line.send(inotify.encode(queue.unsent[0]), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            queue.unsent.popleft()
