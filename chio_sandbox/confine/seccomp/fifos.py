"""FIFOs. The worker opens a private stand-in for each, so it reaches no process outside through one of the host's."""

import errno
import os
from collections.abc import Callable
from functools import partial
from threading import Event

from msgspec import Struct, field

from chio_sandbox.brokers.files.host import Inode, Pinned, error, inode_of
from chio_sandbox.confine.seccomp.interfaces import Give, Wait
from chio_sandbox.linux import pipes

_MOST = 1024


class _Opening(Struct, eq=False):
    """An open that waits for the other end. Every open passes here, so no thread has to block in Linux."""

    fd: int  # a writer's is -1 until there is a reader
    done: Event = field(default_factory=Event)
    is_cancelled: bool = False

    def wait(self) -> int:
        self.done.wait()
        if self.is_cancelled:
            raise error(errno.EINTR)
        return self.fd


class _Fifo(Struct):
    original: int  # pinned, so that no other file gets its number
    path: str
    waiting: list[_Opening] = []


class Fifos:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._known: dict[Inode, _Fifo] = {}

    def stand_in(self, original: Pinned) -> os.stat_result:
        if (inode := inode_of(original.status)) not in self._known:
            self._make_room()
            os.mkfifo(path := f"{self._directory}/fifo-{os.urandom(8).hex()}", 0o600)
            self._known[inode] = _Fifo(os.dup(original.fd), path)
        return os.stat(self._known[inode].path)

    def original_of(self, stand_in: str) -> list[int]:
        return [fifo.original for fifo in self._known.values() if fifo.path == stand_in]

    def open(self, original: Pinned, flags: int, give: Callable[[int], Give]) -> Give | Wait:
        """After `stand_in`."""
        fifo, access, blocks = self._known[inode_of(original.status)], flags & os.O_ACCMODE, not flags & os.O_NONBLOCK
        try:
            fd = os.open(fifo.path, access | os.O_NONBLOCK)
        except OSError as failure:
            if failure.errno != errno.ENXIO or not blocks:
                raise
            fd = -1
        for other in [each for each in fifo.waiting if fd >= 0 and (each.fd < 0 or access != os.O_RDONLY)]:
            if other.fd < 0:
                other.fd = os.open(fifo.path, os.O_WRONLY | os.O_NONBLOCK)
            fifo.waiting.remove(other)
            other.done.set()
        if fd >= 0 and (access != os.O_RDONLY or not blocks or _has_writer(fd)):
            return give(fd)
        fifo.waiting.append(opening := _Opening(fd))
        return Wait(opening.wait, give, partial(_cancel, fifo, opening))

    def _make_room(self) -> None:
        if len(self._known) >= _MOST:
            for inode, fifo in list(self._known.items()):
                if not os.fstat(fifo.original).st_nlink:
                    os.close(self._known.pop(inode).original)
                    os.unlink(fifo.path)
        if len(self._known) >= _MOST:
            raise error(errno.ENFILE)


def _cancel(fifo: _Fifo, opening: _Opening) -> None:
    if opening in fifo.waiting:
        fifo.waiting.remove(opening)
        if opening.fd >= 0:
            os.close(opening.fd)
        opening.is_cancelled = True
        opening.done.set()


def _has_writer(reader: int) -> bool:
    """Or has had one, whose bytes are still there. It takes none of those."""
    ends = os.pipe()
    try:
        return pipes.tee(reader, ends[1], 1) > 0
    except BlockingIOError:
        return True
    finally:
        for end in ends:
            os.close(end)
