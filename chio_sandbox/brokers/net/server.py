"""Every road out of the worker's network. A connection leads to one host at most, and then ends."""

import asyncio
import contextlib
import errno
import re
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import h11

from chio_sandbox.brokers.credentials.credential import CertificateAuthority, Unlocked
from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.http.counted import CountedSocket
from chio_sandbox.brokers.http.dialling import Dialler, ProxyFailure, Resolver, connect_call, resolve_on_host
from chio_sandbox.brokers.http.http_server import Http
from chio_sandbox.brokers.http.unix_stream import UnixStream
from chio_sandbox.brokers.net import announced, inside, news, plain_http, relay, tls
from chio_sandbox.brokers.net.inside import Accept, SocketSupply
from chio_sandbox.brokers.net.names import NameServer
from chio_sandbox.brokers.net.variables import NetSettings
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import network
from chio_sandbox.kernel.calls import Call, Refused, Undecided
from chio_sandbox.kernel.network import HOSTNAME

if TYPE_CHECKING:
    from chio_sandbox.brokers.credentials.server import CredentialBroker

MAX_CONNECTIONS = 256
_MAX_TARGET = 300  # a name and a port
_MAX_SERVER_NAMES = 1  # as RFC 6066 has it

Talk = Callable[[CountedSocket], Awaitable[None]]


async def serve(context: BrokerContext[NetSettings], resolve: Resolver = resolve_on_host) -> None:
    await NetworkBroker(context, resolve).serve()


class NetworkBroker:
    def __init__(self, context: BrokerContext[NetSettings], resolve: Resolver) -> None:
        self._sockets, self._kernel, self._settings = context.sockets, context.kernel, context.settings
        self._dialler = Dialler(context.kernel, resolve, context.environ)
        self._supplies = {
            name: SocketSupply(each, width)
            for name, width in {"supply": 1, "sockets": 1, "ports": 2}.items()
            for each in self._sockets.get(name, ())
        }
        self._credentials: CredentialBroker | None = None
        self._context, self._resolve = context, resolve
        self._visits: dict[asyncio.Task[object] | None, tuple[str, int]] = {}  # to credentials' hosts
        self._use(context.settings.credentials, context.settings.authority)
        self._names = NameServer(context.kernel, self._is_claimed)

    def _use(self, table: dict[str, Unlocked], authority: CertificateAuthority | None) -> None:
        if self._credentials:
            lost = [each.settings.rules for name, each in self._credentials.credentials.items() if name not in table]
            self._credentials.credentials = table
            for visit, target in self._visits.items():
                if visit and any(rules.target_for(*target) for rules in lost):
                    visit.cancel()
        elif authority:
            from chio_sandbox.brokers.credentials import server  # it loads cryptography

            self._credentials = server.CredentialBroker(table, authority, self._context, self._resolve)

    def _is_claimed(self, host: str, port: int | None = None) -> bool:
        return bool(self._credentials and self._credentials.claims(host, port))

    async def serve(self) -> None:
        def each(name: str) -> Sequence[socket.socket]:
            return self._sockets.get(name, ())

        # These are counted separately, so that a full pool of database connections can't starve the proxy.
        proxied, forwarded, direct, incoming = (asyncio.Semaphore(MAX_CONNECTIONS) for _ in range(4))
        serve = http_server.serve_connections
        with contextlib.closing(self._dialler):
            await http_server.all_of(
                *(self._follow(supervisor, forwarded) for supervisor in each("news")),  # first, as news may be waiting
                *(serve(listener, self._proxy, proxied, UnixStream) for listener in each("proxy")),
                *(serve(listener, self._forward, forwarded) for listener in each("forward")),
                *(serve(listener, partial(self._to_socket, n), forwarded) for n, listener in enumerate(each("socket"))),
                *(serve(listener, self._incoming, incoming) for listener in each("published")),
                *(
                    inside.serve_held(watcher, self._supplies["supply"], self._direct, self._note_refusal, direct)
                    for watcher in each("held")
                ),
                *(announced.serve(one, self._direct, self._note_refusal, MAX_CONNECTIONS) for one in each("announced")),
                *map(self._names.serve, each("names")),
            )

    async def _follow(self, supervisor: socket.socket, slots: asyncio.Semaphore) -> None:
        def take() -> None:
            for each, listeners in news.waiting(supervisor):
                self._use(each.credentials, each.authority)
                self._dialler.cut_outside(each.scope)
                for listener in listeners:
                    tasks.create_task(http_server.serve_connections(listener, self._forward, slots))

        loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as tasks:
            loop.add_reader(supervisor, take)
            try:
                take()
                await loop.create_future()
            finally:
                loop.remove_reader(supervisor)

    async def carry(
        self,
        host: str,
        port: int,
        client: socket.socket,
        opening: bytes = b"",
        accept: Accept | None = None,
        talk: Talk | None = None,
    ) -> None:
        """Every road leads here. `opening` is what the client has sent so far, and `talk` is for plain HTTP."""
        if self._credentials and self._is_claimed(host, port):
            if accept:
                await accept()
            self._visits[visit := asyncio.current_task()] = host, port
            try:
                await self._credentials.serve(client, opening, host, port)
            finally:
                del self._visits[visit]
            return
        is_held = client.family != socket.AF_UNIX and not client.getsockname()[1]  # so it can't be seen to hang up
        server = await self._dialler.dial(host, port, None if is_held else client, is_plain=bool(talk))
        with http_server.owning(server):
            if accept:
                await accept()
            await (talk(server) if talk else self._tunnel(client, opening, server, host, port))

    async def _direct(self, address: str, port: int, client: socket.socket, accept: Accept) -> None:
        async def talk(server: CountedSocket) -> None:
            if not server.ends_at:
                await self._tunnel(client, b"", server, host, port)
            elif request := await (http := Http(client)).request():
                try:
                    authority = network.show_target(host, None)
                    await plain_http.exchange(http, request, authority, request.target.decode(), server)
                except ProxyFailure as failure:
                    await http.explain(failure.status, f"chio-run: {failure}")

        host = self._names.host_at(address)
        with _failing_by_reset():
            await self.carry(host, port, client, accept=accept, talk=talk if port == 80 else None)

    def _note_refusal(self, address: str, port: int) -> None:
        if not self._is_claimed(host := self._names.host_at(address), port):
            with contextlib.suppress(Refused, Undecided):
                self._kernel.check(connect_call(host, port))

    async def _forward(self, client: socket.socket) -> None:
        """The listener has the address and the port that the host's server has."""
        address, port = client.getsockname()[:2]
        with _failing_by_reset():
            await self.carry(self._names.host_at(address), port, client)

    async def _to_socket(self, number: int, client: socket.socket) -> None:
        """Only bytes are read, so a descriptor that either side sends is dropped."""
        host = self._settings.sockets[number].host
        with _failing_by_reset():
            await self._dialler.admit(call := connect_call(host, 0), client)
            try:
                connection = await self._supplies["sockets"].get(number)
            except OSError as error:
                if error.errno not in (errno.ESTALE, errno.ELOOP):
                    raise
                await self._dialler.refuse(502, "the socket has been replaced since the launch; start again", host)
        with http_server.owning(server := self._dialler.counted(connection, call)):
            await relay.both_ways(client, server, self._kernel)

    async def _incoming(self, connection: socket.socket) -> None:
        """From the host, to a published port."""
        port = self._settings.published[host_port := connection.getsockname()[1]]
        call = Call("net", "accept", {"host": HOSTNAME, "port": port, "host_port": host_port})
        with _failing_by_reset():
            await self._dialler.admit(call, connection)
        with self._dialler.counted(connection.dup(), call) as visitor:
            if ports := self._supplies.get("ports"):
                worker: socket.socket = UnixStream(await ports.get(port))
            else:
                worker = await inside.connect(self._supplies["supply"], port)
            with http_server.owning(worker):
                await relay.both_ways(worker, visitor, self._kernel)

    async def _proxy(self, connection: socket.socket) -> None:
        client = Http(connection)
        try:
            try:
                request = await client.request()
            except h11.RemoteProtocolError as error:
                await self._dialler.refuse(
                    error.error_status_hint, "not a sound HTTP request; use this as an HTTP proxy"
                )
            if request:
                await (self._connect if request.method == b"CONNECT" else self._fetch)(client, request)
        except ProxyFailure as failure:
            await client.explain(failure.status, f"chio-run: {failure}")

    async def _fetch(self, client: Http, request: h11.Request) -> None:
        url = re.fullmatch(r"(?i:http)://([^/?#]*)([^#]*)(?:#.*)?", request.target.decode())
        if not url:
            await self._dialler.refuse(400, "the proxy takes http:// URLs and CONNECT; for https, send CONNECT")
        host, port = await self._target(url[1], default_port=80)
        authority = network.show_target(host, None if port == 80 else port)
        path = "/" + url[2].removeprefix("/")

        async def talk(server: CountedSocket) -> None:
            await plain_http.exchange(client, request, authority, path, server)

        await self.carry(host, port, client.connection, plain_http.as_sent(client, request, authority, path), talk=talk)

    async def _connect(self, client: Http, request: h11.Request) -> None:
        async def accept() -> None:
            await http_server.send(client.connection, b"HTTP/1.1 200 Connection established\r\n\r\n")

        host, port = await self._target(request.target.decode(), default_port=443)
        await self.carry(host, port, client.connection, client.state.trailing_data[0], accept)

    async def _tunnel(self, client: socket.socket, opening: bytes, server: socket.socket, host: str, port: int) -> None:
        async def upload() -> None:
            await relay.upload(await self._opening(client, opening, host, port), client, server, self._kernel)

        with _failing_by_reset():
            await http_server.all_of(upload(), relay.download(server, client))

    async def _target(self, text: str, default_port: int) -> tuple[str, int]:
        if len(text) > _MAX_TARGET:
            await self._dialler.refuse(400, "the host's name is too long; give a name such as pypi.org, or one address")
        try:
            host, port = network.split_target(text)
            return network.normal_host(host), port or default_port
        except InputError as error:
            await self._dialler.refuse(400, str(error), text.rpartition("@")[2][:80])

    async def _opening(self, client: socket.socket, opening: bytes, host: str, port: int) -> bytes:
        """The client's first bytes. If they are TLS for another name than `host`, that name must be granted too.

        Hosts share addresses, and the name is what picks one. A grant of an address covers every name on it.
        """
        if host == "localhost" or network.is_address(host):
            return opening
        opening = opening or await http_server.receive(client)
        while True:
            try:
                if len(names := tls.server_names(opening)) > _MAX_SERVER_NAMES:
                    raise ValueError
                names = [network.normal_host(name) for name in names]
            except tls.Incomplete:
                if not (more := await http_server.receive(client)):
                    raise ConnectionAbortedError from None
                opening += more
            except (ValueError, InputError):
                await self._dialler.refuse(400, "the TLS handshake is malformed, so its host is unknown", host, port)
            else:
                for name in set(names) - {host}:
                    await self._dialler.admit(connect_call(name, port), None)
                return opening


@contextlib.contextmanager
def _failing_by_reset() -> Iterator[None]:
    """Where the protocol is unknown, a reset is all that we can say."""
    try:
        yield
    except ProxyFailure:
        raise ConnectionAbortedError from None
