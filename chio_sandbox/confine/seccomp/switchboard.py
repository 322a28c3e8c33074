"""Who listens where. Each listener is a Unix socket in the run's private directory, and we connect to nothing else.

So the worker's ports, paths and abstract names are only keys of a table here, and none leads to a socket of the host's.
"""

import errno
import os
import socket
from collections import deque
from collections.abc import Hashable, Iterator
from itertools import count, cycle, islice
from threading import Event

from msgspec import Struct

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.seccomp.addresses import ANY_4, ANY_6, Address, IpAddress
from chio_sandbox.linux import files

BACKLOG = 4096
_SPARE_PORTS = range(32768, 61000)
_V6_ONLY = socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
_SHARES_PORT = socket.SOL_SOCKET, socket.SO_REUSEPORT


class Socket(Struct, eq=False):
    """A socket as the worker believes it to be."""

    family: int
    kind: int
    own: Address
    peer: Address | None = None
    options: dict[tuple[int, int], bytes] = {}
    copy: socket.socket | None = None  # until it listens or is connected; after that it would hide the worker's close
    key: Hashable = None  # what it is bound to: a port, an abstract name, or the inode or path of a node
    holder: tuple[str, int] | None = None  # the descriptor that bound it, in /proc, and the inode there
    file: str = ""  # where it really listens
    arrivals: "deque[Socket] | None" = None  # the other ends of the connections that it has yet to accept
    waiters: list[Event] | None = None  # only while the network broker decides on its connection
    failure: int = 0  # of a connect that didn't wait
    is_spent: bool = False  # refused, though Linux has it connected
    is_missed: bool = False  # by the last search of the workers' descriptors

    def has(self, option: tuple[int, int]) -> bool:
        return any(self.options.get(option, b""))

    def covers(self, address: Address) -> bool:
        if isinstance(self.own, bytes) or isinstance(address, bytes) or self.own.ip == address.ip:
            return True
        if self.own.ip == ANY_6:
            return not (address.is_v4 and self.has(_V6_ONLY))
        return self.own.ip == ANY_4 and address.is_v4

    def let_go(self) -> None:
        if self.copy:
            self.copy.close()
        self.copy = None


class Switchboard:
    def __init__(self, directory: int) -> None:
        self._directory, self._numbers, self._ports = files.by_descriptor(directory), count(), cycle(_SPARE_PORTS)
        self._bound: dict[Hashable, list[Socket]] = {}
        self._testers = {
            kind: socket.socketpair(type=kind | socket.SOCK_NONBLOCK)
            for kind in map(int, (socket.SOCK_STREAM, socket.SOCK_SEQPACKET))
        }

    def close(self) -> None:
        for pair in self._testers.values():
            for end in pair:
                end.close()

    def spare_port(self) -> int:
        for port in islice(self._ports, len(_SPARE_PORTS)):
            if (socket.SOCK_STREAM, port) not in self._bound:
                return port
        raise error(errno.EADDRNOTAVAIL)

    def claim(self, claimant: Socket, key: Hashable) -> None:
        self.require_free(claimant, key)
        claimant.key = key
        self._bound.setdefault(key, []).append(claimant)

    def require_free(self, claimant: Socket, key: Hashable) -> None:
        """By Linux's rules, so with SO_REUSEADDR on both only a listener is in the way."""
        for other in self._at(key):
            overlaps = other is not claimant and (other.covers(claimant.own) or claimant.covers(other.own))
            is_shared = other.has(_SHARES_PORT) and claimant.has(_SHARES_PORT)
            is_in_the_way = other.file or (_is_held(other) and not (_reuses(other) and _reuses(claimant)))
            if overlaps and is_in_the_way and not is_shared:
                raise error(errno.EADDRINUSE)

    def vacate(self, key: Hashable) -> None:
        for each in [*self._bound.get(key, ())]:
            self.release(each)

    def release(self, ended: Socket) -> None:
        if (key := ended.key) is not None:
            ended.key = None
            self._bound[key].remove(ended)
            if not self._bound[key]:
                del self._bound[key]
            if ended.file:
                os.unlink(ended.file)

    def listen(self, listener: Socket, real: socket.socket, backlog: int = BACKLOG) -> None:
        real.bind(file := f"{self._directory}/{next(self._numbers)}")
        real.listen(backlog)
        listener.file = file

    def find(self, key: Hashable, address: Address) -> Socket | None:
        """Listeners that share a port take turns."""
        found = next((each for each in self._at(key) if each.file and each.covers(address)), None)
        if found:
            self._bound[key].remove(found)
            self._bound[key].append(found)
        return found

    def join(self, client: Socket, real: socket.socket, listener: Socket, target: Address) -> None:
        """It never blocks, though `real` may be set to, since only this thread adds to a backlog. Raises EAGAIN."""
        if (code := self._test(listener)) != errno.EISCONN or (code := real.connect_ex(listener.file)):
            raise error(code)
        client.peer = target if isinstance(target, IpAddress) or listener.arrivals is None else listener.own
        if listener.arrivals is not None:
            listener.arrivals.append(Socket(listener.family, listener.kind, client.peer, client.own))

    def _at(self, key: Hashable) -> Iterator[Socket]:
        for each in [*self._bound.get(key, ())]:
            if each.file and self._test(each) == errno.ECONNREFUSED:
                self.release(each)
            else:
                yield each

    def _test(self, listener: Socket) -> int:
        """Linux looks for the listener, and for room in its backlog, before it sees that the tester is connected."""
        return self._testers[listener.kind][0].connect_ex(listener.file)


def _is_held(bound: Socket) -> bool:
    try:
        return bool(bound.holder and os.stat(bound.holder[0]).st_ino == bound.holder[1])
    except OSError:
        return False


def _reuses(bound: Socket) -> bool:
    """One whose real end we lack is taken to allow it."""
    if not bound.copy or bound.kind == socket.SOCK_DGRAM:
        return isinstance(bound.own, IpAddress)
    return isinstance(bound.own, IpAddress) and bool(bound.copy.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR))
