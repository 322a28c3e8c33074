"""Which of the worker's descriptors is which socket. Nothing tells us of a close, so we look now and then."""

import errno
import os
import resource
import stat
from contextlib import suppress

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.seccomp.interfaces import Caller, Processes
from chio_sandbox.confine.seccomp.switchboard import Socket, Switchboard

_BETWEEN_SEARCHES = 256
_SHARE_OF_DESCRIPTORS = 4  # the copies may take one in so many of the supervisor's


class SocketTable:
    def __init__(self, processes: Processes, board: Switchboard) -> None:
        self._processes, self._board = processes, board
        self._known: dict[int, Socket] = {}  # by inode
        self._until_search = 0

    def close(self) -> None:
        for each in self._known.values():
            each.let_go()

    def get(self, caller: Caller, fd: int) -> Socket | None:
        """None for one that socketpair made."""
        return self._known.get(inode_at(caller, fd))

    def add(self, inode: int, made: Socket) -> None:
        self._known[inode] = made
        self._until_search -= 1

    def make_room(self) -> None:
        if self._until_search > 0:
            return
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE_OF_DESCRIPTORS
        if len(self._known) >= min(_BETWEEN_SEARCHES, most // 2):
            self._search()
        if self._copies() >= most:
            self._search()
        if (room := most - self._copies()) <= 0:
            raise error(errno.ENFILE)
        self._until_search = min(room, max(_BETWEEN_SEARCHES, len(self._known) // 4))

    def _copies(self) -> int:
        return sum(bool(each.copy) for each in self._known.values())

    def _search(self) -> None:
        """A socket may be on its way from one process to another, so it must be missed twice."""
        held = set()
        for pid in self._processes.pids():
            with suppress(OSError):
                for name in os.listdir(directory := f"/proc/{pid}/fd"):
                    with suppress(OSError):
                        held.add(os.readlink(f"{directory}/{name}"))
        for inode, each in [*self._known.items()]:
            was_missed, each.is_missed = each.is_missed, f"socket:[{inode}]" not in held
            if was_missed and each.is_missed and each.waiters is None:
                each.let_go()
                self._board.release(self._known.pop(inode))


def inode_at(caller: Caller, fd: int) -> int:
    try:
        status = os.stat(f"fd/{fd}", dir_fd=caller.proc)
    except FileNotFoundError:
        raise error(errno.EBADF) from None
    if not stat.S_ISSOCK(status.st_mode):
        raise error(errno.ENOTSOCK)
    return status.st_ino
