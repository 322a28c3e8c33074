"""Passing a request on and its response back, as streams. The proxy, credentials, models and tools all use this."""

import asyncio
import contextlib
import select
import socket
import ssl
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

import h11

from chio_sandbox.brokers.http import dialling, host_roots, http_server, websocket
from chio_sandbox.brokers.http.http_server import Http
from chio_sandbox.brokers.http.redaction import Mask
from chio_sandbox.brokers.http.wire import BULK

Headers = list[tuple[bytes, bytes]]
Head = h11.Response | h11.InformationalResponse
_Result = TypeVar("_Result")

HANDSHAKE_SECONDS = 30
_KEEP_SECONDS, _MAX_KEPT = 15, 32
_OF_ONE_HOP = frozenset(b"connection keep-alive proxy-authorization proxy-connection te upgrade".split())
_OF_THE_ENCODING = frozenset((b"content-length", b"transfer-encoding", b"content-encoding"))
_OF_THE_BODY = _OF_THE_ENCODING | {b"content-type"}  # it was judged by these, so Connection can't have them dropped
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Unreadable(Exception):
    """A message that can't be passed on safely, and why. The text quotes none of it."""


class Unanswered(Exception):
    """The server gave no response in HTTP."""


class Body:
    """A message's body, piece by piece. What is peeked at is still passed on."""

    def __init__(self, source: Http | None, peeked: bytes = b"", invites: bool = True) -> None:
        """Unless it `invites`, a client that waits for "100 Continue" must get that from the server."""
        self.pieces, self.peeked = _pieces(source, invites), peeked
        self.is_decoded = self._is_whole = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self.peeked:
            yield self.peeked
        async for piece in self.pieces:
            yield piece

    async def peek(self, size: int) -> bytes:
        """At least its first `size` bytes, or all of it."""
        while len(self.peeked) < size and (piece := await anext(self.pieces, b"")):
            self.peeked += piece
        self._is_whole |= len(self.peeked) < size
        return self.peeked

    def decode(self, head: h11.Request | Head) -> "Body":
        coding = value_of(head, b"content-encoding").lower()
        if coding in ("gzip", "x-gzip", "deflate"):
            self.pieces, self.is_decoded = _inflated(self.pieces), True
        elif coding not in ("", "identity"):
            raise Unreadable("a body is compressed in a way that can't be checked; use gzip, or none")
        return self

    def headers(self, head: h11.Request | Head, dropped: Collection[bytes] = ()) -> Headers:
        """Those of `head` that go on with it."""
        listed = {name.strip().encode("latin-1") for name in value_of(head, b"connection").lower().split(",")}
        dropped = {*dropped, *_OF_ONE_HOP, *(listed - _OF_THE_BODY), *(_OF_THE_ENCODING if self.is_decoded else ())}
        if value_of(head, b"transfer-encoding"):
            dropped.add(b"content-length")
        kept = [(name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped]
        framing = (
            (b"Content-Length", b"%d" % len(self.peeked)) if self._is_whole else (b"Transfer-Encoding", b"chunked")
        )
        return [*kept, framing] if self.is_decoded else kept


async def exchange(
    server: Http,
    request: h11.Request,
    body: Body,
    take: Callable[[Http, Head], Awaitable[_Result]],
    client: Http | None = None,
) -> _Result:
    """`take` gets the response, while the body may still be going up. The server learns if `client` hangs up."""

    async def pass_on(event: h11.Event) -> None:
        with contextlib.suppress(OSError, h11.LocalProtocolError):
            await server.send(event)

    async def upload() -> Any:
        """Ends only by a fault of the client's: a server may answer, and close, before it has read the whole body."""
        await pass_on(request)
        async for piece in body:
            await pass_on(h11.Data(piece))
        await pass_on(h11.EndOfMessage())
        if client and not value_of(request, b"upgrade"):
            with contextlib.suppress(OSError):
                await http_server.fail_on_hang_up(client.connection)
            with contextlib.suppress(OSError):
                server.connection.shutdown(socket.SHUT_WR)
        await asyncio.Future()

    async def download() -> _Result:
        while True:
            try:
                head = await server.next_event()
            except TimeoutError:
                raise
            except (OSError, h11.RemoteProtocolError):
                head = None
            if not isinstance(head, Head):
                raise Unanswered
            if head.status_code >= 200 or head.status_code == 101:
                return await take(server, head)
            if head.status_code == 100 and client:
                await client.invite()

    return await http_server.first_of(download(), upload())


class Upstream:
    """One server, and the idle connections to it."""

    def __init__(self, connect: Callable[[], Awaitable[Http]]) -> None:
        self._connect = connect
        self._kept: list[tuple[Http, float]] = []

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Http]:
        """For one exchange. An error resets it."""
        server = self._take_kept() or await self._connect()
        with contextlib.ExitStack() as closing:
            closing.callback(server.connection.close)
            with http_server.resetting_on_error(server.connection):
                yield server
            if server.is_reusable and not server.unparsed() and len(self._kept) < _MAX_KEPT:
                server.start_next()
                self._kept.append((server, time.monotonic()))
                closing.pop_all()

    def close(self) -> None:
        while self._kept:
            self._kept.pop()[0].connection.close()

    def _take_kept(self) -> Http | None:
        while self._kept:
            server, since = self._kept.pop()
            poll = select.poll()
            poll.register(server.connection, select.POLLIN)
            if time.monotonic() - since < _KEEP_SECONDS and not poll.poll(0):
                return server
            server.connection.close()
        return None


async def secured(server: Http, host: str, trusted: str = "") -> Http:
    """With TLS started. `trusted` has further certificates. Raises ssl.SSLCertVerificationError or Unanswered."""
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(server.connection.close)
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await server.wire.start_tls(host_roots.client_context(trusted), host)
        except ssl.SSLCertVerificationError:
            raise
        except OSError as error:
            raise Unanswered from error
        on_failure.pop_all()
    return server


async def connect(url: str, environ: Mapping[str, str], patience: float | None = None) -> Http:
    """To a server that the user's settings name, for a request that is admitted. Raises ProxyFailure."""
    parts = urlsplit(url)
    is_tls = parts.scheme == "https"
    try:
        host, port = (parts.hostname or "").rstrip(".").encode("idna").decode(), parts.port or (443 if is_tls else 80)
        # Only a tunnel goes through the host's proxy, which could otherwise read the key.
        server = Http(await dialling.reach(host, port, environ if is_tls else {}, dialling.resolve_on_host), h11.CLIENT)
        server.wire.patience = patience
        return await secured(server, host) if is_tls else server
    except (ssl.SSLError, Unanswered):
        raise dialling.ProxyFailure(502, "its TLS or its certificate is not valid") from None
    except UnicodeError:
        raise dialling.ProxyFailure(502, "its name is not valid") from None


async def relay(
    server: Http,
    head: Head,
    client: Http,
    mask: Mask | None = None,
    dropped: Collection[bytes] = (),
    keeps_alive: bool = False,
    part: range | None = None,
) -> None:
    """Passes a response, or that `part` of its body, with no trailers. To be masked, it must be decompressed."""
    body = Body(server)
    if mask and head.status_code not in (101, 204, 304):
        body.decode(head)
    hide = mask.whole if mask else bytes
    headers = [(hide(name), hide(value)) for name, value in body.headers(head, dropped)]
    if head.status_code == 101:
        assert mask, "only such a request keeps its Upgrade header"
        await client.send(
            h11.InformationalResponse(status_code=101, reason=hide(head.reason), headers=headers + _UPGRADE)
        )
        return await websocket.relay(client, server, mask)
    headers += [] if keeps_alive else [(b"Connection", b"close")]
    await client.send(h11.Response(status_code=head.status_code, reason=hide(head.reason), headers=headers))
    passed = 0
    async for piece in _masked(body, mask) if mask else body:
        wanted = piece if part is None else piece[max(part.start - passed, 0) : max(part.stop - passed, 0)]
        passed += len(piece)
        await client.send(h11.Data(wanted))
    return await client.send(h11.EndOfMessage())


async def _masked(body: Body, mask: Mask) -> AsyncIterator[bytes]:
    held = b""
    async for piece in body:
        piece, held = mask.part(held + piece)
        yield piece
    if held:
        yield mask.whole(held)


def asking_for_websocket(headers: Headers) -> Headers:
    """With no extension, since compressed frames could not be masked."""
    return [*(pair for pair in headers if pair[0].lower() != b"sec-websocket-extensions"), *_UPGRADE]


def has_body(request: h11.Request) -> bool:
    return bool(value_of(request, b"transfer-encoding") or value_of(request, b"content-length").strip("0"))


def value_of(head: h11.Request | Head, name: bytes) -> str:
    return ", ".join(value.decode("latin-1") for each, value in head.headers if each == name)


async def _pieces(source: Http | None, invites: bool) -> AsyncIterator[bytes]:
    while source and (piece := await source.next_of_body(invites)):
        yield piece


async def _inflated(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In bounded pieces, however well it was compressed."""
    inflater = None
    async for data in pieces:
        while data or (inflater and not inflater.eof):
            if inflater is None or inflater.eof:
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
            try:
                piece = inflater.decompress(data, BULK)
            except zlib.error:
                raise Unreadable("a compressed body is damaged; retry") from None
            data = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if piece:
                yield piece
                await asyncio.sleep(0)
            elif not data:
                break
    if inflater and not inflater.eof:
        raise Unreadable("a compressed body is cut short; retry")
