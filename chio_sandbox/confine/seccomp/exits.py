"""The brokers' places on the switchboard, which are a worker's only ways out, and the one way in."""

import errno
import socket
from collections.abc import Hashable, Iterator
from contextlib import suppress

from chio_sandbox.brokers.files.host import error
from chio_sandbox.brokers.net.variables import ANNOUNCEMENT_BYTES
from chio_sandbox.confine import events
from chio_sandbox.confine.launch import CONTROL_DIR, BindSocket, Launch
from chio_sandbox.confine.seccomp.addresses import ANY_4, ANY_6, LOCAL_4, LOCAL_6, IpAddress
from chio_sandbox.confine.seccomp.switchboard import Socket, Switchboard
from chio_sandbox.errors import SandboxError

NAMES_PORT = 53
_STREAM = socket.SOCK_STREAM


class Exits:
    def __init__(self, launch: Launch, board: Switchboard) -> None:
        self._launch, self._board = launch, board
        self._forwarded = {port for name, port in launch.listeners if name == "forward"}
        self.ports, self._brokers_end = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)

    def open(self) -> Iterator[events.Event]:
        """Their receiver gets the only copy of each listener."""
        yield events.ControlSocket(fds=(self._listening(f"{CONTROL_DIR}/socket"),))
        for each in self._launch.operations:
            if isinstance(each, BindSocket):
                yield events.RelayedSocket(fds=(self._listening(each.path),))
        served = [each for each in (*self._launch.listeners, ("names", NAMES_PORT)) if each[0] != "forward"]
        made = [(name, self._listening((_STREAM, port), IpAddress(LOCAL_4, port))) for name, port in served]
        made += [("announced", self._listening(key)) for key in ("outside", "forward")]
        made.append(("ports", self._brokers_end.detach()))
        yield events.BrokerSockets(tuple(name for name, _ in made), fds=tuple(fd for _, fd in made))

    def forward(self, ports: list[int], is_granted: bool) -> None:
        for port in ports:
            if any(self._board.find((_STREAM, port), IpAddress(ip, port)) for ip in (LOCAL_4, LOCAL_6)):
                raise SandboxError(
                    f"can't forward port {port} into the sandbox, where a server has it",
                    "stop that server, or give the same flag to a new chio-run",
                )
        self._forwarded.update(ports if is_granted else ())

    def is_outside(self, address: IpAddress) -> bool:
        is_local = address.is_loopback or address.ip in (ANY_4, ANY_6)
        return not is_local or address.host in self._launch.foreign_addresses

    def is_forwarded(self, address: IpAddress) -> bool:
        return address.port in self._forwarded and address.ip in (LOCAL_4, LOCAL_6, ANY_4, ANY_6)

    def dial(self, client: Socket, real: socket.socket, target: IpAddress) -> None:
        """The announcement fills the send buffer, so the socket is writable only once the broker has read it.

        As with TCP, a program can thus wait for the verdict, or give up. A refusal leaves an error on the socket.
        """
        if not (broker := self._board.find("outside" if self.is_outside(target) else "forward", target)):
            raise error(errno.ECONNREFUSED)
        self._board.join(client, real, broker, target)
        real.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * ANNOUNCEMENT_BYTES)
        with suppress(OSError):  # the broker has gone, or another thread has spoilt its own connection
            for part in (f"{target.host} {target.port}".encode().ljust(ANNOUNCEMENT_BYTES), b" "):
                real.send(part, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def let_in(self) -> None:
        """The network broker asks for a connection to a server of the worker's, for a published port."""
        with suppress(OSError):
            if port := int.from_bytes(self.ports.recv(2)):
                try:
                    with socket.socket(socket.AF_UNIX) as real:
                        self._visit(real, port)
                        socket.send_fds(self.ports, [b"\0"], [real.fileno()])
                except OSError as failure:
                    self.ports.send(bytes([failure.errno or errno.EIO]))
                return
        raise EOFError

    def _visit(self, real: socket.socket, port: int) -> None:
        for target in (IpAddress(LOCAL_4, port), IpAddress(LOCAL_6, port)):
            if listener := self._board.find((_STREAM, port), target):
                visitor = Socket(listener.family, _STREAM, target._replace(port=self._board.spare_port()))
                return self._board.join(visitor, real, listener, target)
        raise error(errno.ECONNREFUSED)

    def _listening(self, key: Hashable, own: IpAddress | None = None) -> int:
        self._board.claim(listener := Socket(socket.AF_UNIX, _STREAM, own or b""), key)
        with socket.socket(socket.AF_UNIX) as real:
            self._board.listen(listener, real)
            return real.detach()
