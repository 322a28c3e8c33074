"""Calls that make a socket or give it an address. Linux makes none of them for a worker.

Whatever a worker asks for, it gets a Unix stream or packet socket. Those take no address from sendto or sendmsg.
"""

import errno
import os
import select
import socket
import stat
import struct
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from threading import Event

from chio_sandbox.brokers.files.host import error, inode_of
from chio_sandbox.confine.launch import Launch
from chio_sandbox.confine.seccomp import addresses, loopback_device
from chio_sandbox.confine.seccomp.addresses import ANY_4, ANY_6, LOCAL_4, LOCAL_6, Address, IpAddress
from chio_sandbox.confine.seccomp.exits import NAMES_PORT, Exits
from chio_sandbox.confine.seccomp.interfaces import Answer, Caller, Continue, Give, Processes, Wait
from chio_sandbox.confine.seccomp.naming import NamingCalls
from chio_sandbox.confine.seccomp.socket_options import SocketOptions
from chio_sandbox.confine.seccomp.socket_table import SocketTable, inode_at
from chio_sandbox.confine.seccomp.switchboard import BACKLOG, Socket, Switchboard
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.linux.files import AT_FDCWD

_UNIX, _NETLINK = socket.AF_UNIX, socket.AF_NETLINK
_STREAM, _DATAGRAM, _PACKETS = socket.SOCK_STREAM, socket.SOCK_DGRAM, socket.SOCK_SEQPACKET
_FLAGS = socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC
_IP = {(_STREAM, 0), (_STREAM, socket.IPPROTO_TCP), (_DATAGRAM, 0), (_DATAGRAM, socket.IPPROTO_UDP)}
# For each family, its types with their protocols, and the address of a new socket.
_OFFERED: dict[int, tuple[set[tuple[int, int]], Address]] = {
    _UNIX: ({(kind, protocol) for kind in (_STREAM, _DATAGRAM, _PACKETS) for protocol in (0, _UNIX)}, b""),
    socket.AF_INET: ({*_IP}, IpAddress(ANY_4, 0)),
    socket.AF_INET6: ({*_IP}, IpAddress(ANY_6, 0)),
    _NETLINK: ({(_DATAGRAM, 0), (socket.SOCK_RAW, 0)}, loopback_device.OWN_ADDRESS),
}
_SEND_BUFFER = 2 << 20  # about what TCP grows to; Linux may give less
_SECONDS_WHILE_FULL = 0.02
_NO_DATAGRAMS = (
    "a program tried to use UDP or a Unix datagram socket, and the seccomp back end carries no datagrams; for DNS, "
    "have it use the system's resolver or the proxy, and otherwise use --backend namespaces"
)


class Sockets:
    def __init__(
        self, launch: Launch, directory: int, paths: Walker, making: NamingCalls, processes: Processes, notes: list[str]
    ) -> None:
        self._paths, self._making, self._notes = paths, making, notes
        self._board = Switchboard(directory)
        self._table = SocketTable(processes, self._board)
        self.exits = Exits(launch, self._board)
        self.events = select.epoll()
        self._watched: dict[int, Callable[[], None]] = {}
        self.handlers: dict[str, Callable[..., Answer]] = {
            "socket": self._socket,
            "pair": _pair,
            "bind": self._bind,
            "listen": self._listen,
            "connect": self._connect,
            "send_to": self._send_to,
            "own_address": partial(self._address, is_own=True),
            "peer_address": partial(self._address, is_own=False),
            "ask_device": loopback_device.answer_ioctl,
            **SocketOptions(self._settled).handlers,
        }

    def close(self) -> None:
        for each in (self._table, self._board, self.exits.ports, self.events):
            each.close()

    def take_event(self) -> None:
        for fd, _ in self.events.poll(0, 1):
            self._watched[fd]()

    def accepted(self, caller: Caller, fd: int, at: int, length_at: int, connection: int) -> None:
        """Linux hands connections out in the order in which we made them."""
        if not (listener := self._table.get(caller, fd)) or not listener.arrivals:
            raise error(errno.ECONNABORTED)  # another thread has closed it
        made = listener.arrivals.popleft()
        made.options = dict(listener.options)
        self._table.make_room()
        self._table.add(inode_at(caller, connection), made)
        if at:
            addresses.write(caller, made.family, made.peer or b"", at, length_at)

    def _socket(self, caller: Caller, family: int, kind_and_flags: int, protocol: int) -> Give:
        if family not in _OFFERED:
            raise error(errno.EAFNOSUPPORT)
        if (kind := kind_and_flags & ~_FLAGS, protocol) not in _OFFERED[family][0]:
            raise error(errno.EPROTONOSUPPORT)
        return self._give(Socket(family, kind, _OFFERED[family][1]), kind_and_flags)

    def _give(self, made: Socket, flags: int) -> Give:
        self._table.make_room()
        if made.kind in (_STREAM, _PACKETS):
            made.copy = socket.socket(_UNIX, made.kind)
            fd = os.dup(made.copy.fileno())
        else:  # we keep the far end, so that a program which waits for a message just waits
            theirs, far = socket.socketpair(type=_PACKETS)
            fd, made.copy = theirs.detach(), far
            if made.family == _NETLINK:
                loopback_device.pose_as_linux(far)
                self._watch(far, select.EPOLLIN, partial(self._answer_netlink, made, far))
            else:
                far.shutdown(socket.SHUT_RD)
        os.set_blocking(fd, not flags & socket.SOCK_NONBLOCK)
        self._table.add(os.fstat(fd).st_ino, made)
        return Give(fd, bool(flags & socket.SOCK_CLOEXEC))

    def _bind(self, caller: Caller, fd: int, at: int, length: int) -> int:
        if (found := self._table.get(caller, fd)) and found.family == _NETLINK:
            return 0
        if not found or not found.copy or found.peer is not None or found.key is not None:
            raise error(errno.EINVAL)
        if found.kind == _DATAGRAM:
            self._note_datagrams()
            # Such a program, as musl's resolver, may ignore failed sends and wait long. Others may only hold a port.
            if caller.descriptor_state(fd)[1] & os.O_NONBLOCK:
                raise error(errno.ENETUNREACH)
        self._name(caller, fd, found, addresses.read(caller, found.family, at, length))
        return 0

    def _name(self, caller: Caller, fd: int, found: Socket, address: Address) -> None:
        key: Hashable
        if isinstance(address, IpAddress):
            if self.exits.is_outside(address):
                raise error(errno.EADDRNOTAVAIL)
            if self.exits.is_forwarded(address) and found.kind == _STREAM:
                raise error(errno.EADDRINUSE)
            address = address._replace(port=address.port or self._board.spare_port())
            key = found.kind, address.port
        elif address[:1] > b"\0":
            try:
                node = self._making.make_node(caller, AT_FDCWD, os.fsdecode(address), stat.S_IFSOCK | 0o777)
            except FileExistsError:
                raise error(errno.EADDRINUSE) from None
            self._board.vacate(key := ("node", inode_of(node.pinned.status)))  # an earlier node had that number
        else:
            key = found.kind, (address := address or b"\0" + os.urandom(3).hex()[:5].encode())
        unbound, found.own = found.own, address
        try:
            self._board.claim(found, key)
        except OSError:
            found.own = unbound
            raise
        found.holder = f"/proc/{caller.status('Tgid')}/fd/{fd}", inode_at(caller, fd)

    def _listen(self, caller: Caller, fd: int, backlog: int) -> int:
        if (found := self._table.get(caller, fd)) and found.file:
            return 0
        if found and found.kind not in (_STREAM, _PACKETS):
            raise error(errno.EOPNOTSUPP)
        if not found or not found.copy or found.peer is not None or (found.key is None and found.family == _UNIX):
            raise error(errno.EINVAL)
        if found.key is None:
            self._name(caller, fd, found, IpAddress(ANY_4 if found.family == socket.AF_INET else ANY_6, 0))
        self._board.require_free(found, found.key)
        # TCP's clients try again when a backlog is full, so a short one would be noticed here.
        self._board.listen(found, found.copy, backlog if found.family == _UNIX else BACKLOG)
        found.arrivals = deque(maxlen=2 * BACKLOG)
        found.let_go()
        return 0

    def _connect(self, caller: Caller, fd: int, at: int, length: int) -> Answer:
        if not (found := self._settled(caller, fd)):
            raise error(errno.EISCONN)
        if found.family == _NETLINK:
            return 0
        target, flags = addresses.read(caller, found.family, at, length), caller.descriptor_state(fd)[1]
        blocks = not flags & os.O_NONBLOCK
        if found.kind == _DATAGRAM:
            return self._refuse_datagrams(caller, target)
        if found.waiters is not None or found.failure:
            return _outcome(found, 0 if blocks else errno.EALREADY)
        if found.is_spent:  # a program may try again with the same socket
            fresh = self._give(found := Socket(found.family, found.kind, found.own, None, found.options), flags)
            caller.held.append(fresh.fd)
            caller.replace(fd, fresh.fd, fresh.closes_on_exec)
        if not found.copy:
            raise error(errno.EISCONN)
        try:
            if isinstance(target, bytes):
                self._board.join(found, found.copy, self._unix_listener(caller, found.kind, target), target)
                found.let_go()
                return 0
            self._dial(found, found.copy, target)
        except BlockingIOError:
            if isinstance(target, bytes) and not blocks:
                raise
            return _waiting(Event(), _SECONDS_WHILE_FULL, lambda: self._connect(caller, fd, at, length))
        if not blocks:  # as with TCP, even if it has been made or refused already
            raise error(errno.EINPROGRESS)
        return _outcome(found, 0)

    def _unix_listener(self, caller: Caller, kind: int, target: bytes) -> Socket:
        keys: list[Hashable] = [(kind, target)]
        if target[:1] > b"\0":
            node = self._paths.find(caller, AT_FDCWD, os.fsdecode(target))
            if not stat.S_ISSOCK(node.mode):
                raise error(errno.ECONNREFUSED)
            self._paths.require_access(node, os.W_OK)
            keys = [node.shown, ("node", inode_of(node.pinned.status))]
        for key in keys:
            if listener := self._board.find(key, target):
                return listener
        raise error(errno.ECONNREFUSED)

    def _dial(self, found: Socket, real: socket.socket, target: IpAddress) -> None:
        assert isinstance(found.own, IpAddress)
        local = LOCAL_4 if target.is_v4 else LOCAL_6
        target = target._replace(ip=local) if target.ip in (ANY_4, ANY_6) else target
        unbound, port = found.own, found.own.port or self._board.spare_port()
        found.own = IpAddress(unbound.ip if unbound.is_loopback and unbound.is_v4 == target.is_v4 else local, port)
        try:
            if target.port and (self.exits.is_outside(target) or self.exits.is_forwarded(target)):
                self.exits.dial(found, real, target)
                found.waiters = []
                self._watch(real, select.EPOLLOUT, partial(self._settle, found))
            elif listener := self._board.find((_STREAM, target.port), target):
                self._board.join(found, real, listener, target)
                _open_up(found, real)
            else:
                found.failure = errno.ECONNREFUSED
        finally:
            found.own = unbound if found.peer is None else found.own

    def _settled(self, caller: Caller, fd: int) -> Socket | None:
        if found := self._table.get(caller, fd):
            self._settle(found)
        return found

    def _settle(self, found: Socket) -> None:
        if (waiters := found.waiters) is None or not (real := found.copy):
            return
        (poller := select.poll()).register(real, select.POLLOUT)
        for _, happened in poller.poll(0):
            self.events.unregister(real)
            if happened & select.POLLERR:
                found.failure, found.peer, found.is_spent = errno.ECONNREFUSED, None, True
            _open_up(found, real)
            found.waiters = None
            for each in waiters:
                each.set()

    def _address(self, caller: Caller, fd: int, at: int, length_at: int, is_own: bool) -> Answer:
        if not (found := self._settled(caller, fd)):
            return Continue()
        if (address := found.own if is_own else found.peer if found.waiters is None else None) is None:
            raise error(errno.ENOTCONN)
        addresses.write(caller, found.family, address, at, length_at)
        return 0

    def _send_to(self, caller: Caller, fd: int) -> Continue:
        """This only gives a better error."""
        if (found := self._table.get(caller, fd)) and found.kind == _DATAGRAM and found.family != _NETLINK:
            self._note_datagrams()
            raise error(errno.ENETUNREACH)
        return Continue()

    def _refuse_datagrams(self, caller: Caller, target: Address) -> int:
        """The C library connects such sockets to sort addresses and to look for syslog, which is worth no note."""
        if isinstance(target, IpAddress):
            if target.port == NAMES_PORT:
                self._note_datagrams()
            raise error(errno.ENETUNREACH)
        if target[:1] > b"\0":
            self._paths.find(caller, AT_FDCWD, os.fsdecode(target))
        raise error(errno.ECONNREFUSED)

    def _note_datagrams(self) -> None:
        if _NO_DATAGRAMS not in self._notes:
            self._notes.append(_NO_DATAGRAMS)

    def _watch(self, real: socket.socket, events: int, work: Callable[[], None]) -> None:
        self._watched[real.fileno()] = work
        self.events.register(real, events)

    def _answer_netlink(self, made: Socket, far: socket.socket) -> None:
        with suppress(OSError):
            return loopback_device.answer_netlink(far)
        self.events.unregister(far)
        return made.let_go()


def _pair(caller: Caller, family: int, kind_and_flags: int, protocol: int, at: int) -> int:
    """Between two ends, packets do all that datagrams do."""
    if family != _UNIX or kind_and_flags & ~_FLAGS not in (_DATAGRAM, socket.SOCK_RAW):
        raise error(errno.EOPNOTSUPP if family != _UNIX else errno.ESOCKTNOSUPPORT)
    caller.read(at, 8)
    first, second = socket.socketpair(_UNIX, _PACKETS | kind_and_flags & _FLAGS, protocol)
    with first, second:
        fds = [caller.add(end.fileno(), bool(kind_and_flags & socket.SOCK_CLOEXEC)) for end in (first, second)]
    caller.write(at, struct.pack("2i", *fds))
    return 0


def _open_up(found: Socket, real: socket.socket) -> None:
    real.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    found.let_go()


def _outcome(found: Socket, pending: int) -> Answer:
    """What connect gives. A socket that doesn't block has an errno for a connection that is `pending`."""
    if found.waiters is not None:
        if pending:
            raise error(pending)
        found.waiters.append(decided := Event())
        return _waiting(decided, None, partial(_outcome, found, 0))
    code, found.failure = found.failure, 0
    if code:
        raise error(code)
    return 0


def _waiting(event: Event, seconds: float | None, then: Callable[[], Answer]) -> Wait:
    def work() -> int:
        event.wait(seconds)
        if cancelled.is_set():
            raise error(errno.EINTR)
        return 0

    def cancel() -> None:
        cancelled.set()
        event.set()

    cancelled = Event()
    return Wait(work, lambda _: then(), cancel)
