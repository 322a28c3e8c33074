"""The worker's side of the tool broker: MCP's streamable HTTP, at one path for each server."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Callable, Mapping

import h11
from msgspec import UNSET, DecodeError, json

from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.http.http_server import Http
from chio_sandbox.brokers.tools import surrogates
from chio_sandbox.brokers.tools.methods import INTERNAL_ERROR, INVALID_REQUEST, MAX_CALLS, Methods, RpcError, RpcMessage
from chio_sandbox.brokers.tools.servers import ToolServer
from chio_sandbox.brokers.tools.upstream import Fields, ToolUpstream

MAX_BODY = 4 << 20
MAX_HELD = 128 << 20  # of all requests and unread replies together
KEEP_ALIVE_SECONDS = 15
_MAX_CONNECTIONS = MAX_CALLS + 16  # room for the cancellations of calls that are parked
_BODY_SECONDS = 60
_GOODBYE_SECONDS = 0.25
_CANCELLED = -32800
_NO_ROOM = "other tool calls hold too much memory; let them finish, and read their results"
_JSON = ("Content-Type", "application/json")


async def serve(context: BrokerContext[Mapping[str, ToolServer]]) -> None:
    surrogates.install()
    (listener,), (launcher,), kernel = context.sockets["tools"], context.sockets["tool_servers"], context.kernel
    upstreams = {
        name: ToolUpstream(each, context.environ, launcher, kernel.notify) for name, each in context.settings.items()
    }
    broker = _ToolBroker(context.settings, Methods(upstreams, kernel))
    try:
        await http_server.serve_connections(listener, broker.handle, asyncio.Semaphore(_MAX_CONNECTIONS))
    finally:
        with contextlib.suppress(TimeoutError):  # the launcher ends what is left
            async with asyncio.timeout(_GOODBYE_SECONDS):
                await asyncio.gather(*(upstream.close() for upstream in upstreams.values()))


class _ToolBroker:
    def __init__(self, servers: Mapping[str, ToolServer], methods: Methods) -> None:
        self._servers, self._methods = servers, methods
        # A session's id only tells apart clients that number their requests alike. Nothing is stored for it.
        self._under_way: dict[asyncio.Task[bytes], tuple[str, bytes, object]] = {}
        self._held: dict[Http, int] = {}

    async def handle(self, connection: socket.socket) -> None:
        client = Http(connection)
        try:
            if request := await client.request():
                await self._route(client, request)
        except h11.RemoteProtocolError as error:
            await _fail(client, RpcError(INVALID_REQUEST, "not a sound HTTP request", error.error_status_hint))
        except RpcError as error:
            await _fail(client, error)
        finally:
            self._held.pop(client, None)

    def _hold(self, client: Http, count: int) -> bool:
        """Whether there is room for `count` more bytes until this connection ends."""
        if has_room := sum(self._held.values()) + count <= MAX_HELD:
            self._held[client] = self._held.get(client, 0) + count
        return has_room

    async def _route(self, client: Http, request: h11.Request) -> None:
        server, headers = request.target.decode().partition("?")[0].strip("/"), dict(request.headers)
        session = headers.get(b"mcp-session-id", b"")
        if server not in self._servers:
            if request.method == b"POST" and re.fullmatch(r"[\w-]{1,64}", server):
                defect = f"the tool server {server} is outside the grant; permit with --tool {server}"
                await self._methods.refuse(server, defect, INVALID_REQUEST, 404)
            raise RpcError(INVALID_REQUEST, f"no tool server is here; use one of /{', /'.join(self._servers)}", 404)
        if request.method == b"DELETE" and session:
            self._cancel(lambda key: key[:2] == (server, session))
            return await client.reply(200)
        if request.method != b"POST":  # there is no stream of a server's own messages
            return await client.reply(405, b"", ("Allow", "POST, DELETE"))
        message = await self._message(client, server)
        if message.method and message.id is not UNSET:
            return await self._respond(client, server, session, message, b"event-stream" in headers.get(b"accept", b""))
        if message.method == "notifications/cancelled" and (params := message.params):
            self._cancel(lambda key: key == (server, session, params.request_id))
        return await client.reply(202)

    async def _message(self, client: Http, server: str) -> RpcMessage:
        body = bytearray()
        async with asyncio.timeout(_BODY_SECONDS):
            while chunk := await client.next_of_body():
                body += chunk
                if len(body) > MAX_BODY:
                    defect = f"the request is larger than {MAX_BODY >> 20} MiB; send less"
                    await self._methods.refuse(server, defect, INVALID_REQUEST, 413)
                if not self._hold(client, len(chunk)):
                    await self._methods.refuse(server, _NO_ROOM, INVALID_REQUEST, 503)
        try:
            return json.decode(body, type=RpcMessage)
        except (DecodeError, UnicodeError, RecursionError):
            defect = "the body is not one JSON-RPC message; send each in a request of its own"
            if b"\\ud" in body.lower():
                defect += ", with no half of a surrogate pair in its text"
            await self._methods.refuse(server, defect, INVALID_REQUEST, 400)

    async def _respond(self, client: Http, server: str, session: bytes, message: RpcMessage, may_stream: bool) -> None:
        async def answer() -> bytes:
            body = _envelope(id=message.id, result=await self._methods.answer(server, message, reply.note_progress))
            if not self._hold(client, len(body)):
                raise RpcError(INTERNAL_ERROR, f"the result was dropped, since {_NO_ROOM}")
            return body

        reply = _RpcReply(client, message, may_stream)
        work = asyncio.create_task(answer())
        self._under_way[work] = (server, session, message.id)
        try:
            await http_server.first_of(reply.deliver(work), http_server.fail_on_hang_up(client.connection))
        finally:
            del self._under_way[work]
            await http_server.cancel([work])

    def _cancel(self, is_meant: Callable[[tuple[str, bytes, object]], bool]) -> None:
        for work, key in self._under_way.items():
            if is_meant(key):
                work.cancel()


class _RpcReply:
    """Plain JSON where it can be, since clients bound the size of an event. It becomes a stream for progress, and
    for a wait that is long enough for a client to give up on a silent connection."""

    def __init__(self, client: Http, message: RpcMessage, may_stream: bool) -> None:
        self._client, self._id, self._may_stream = client, message.id, may_stream
        self._token = message.params.meta.progress_token if message.params and message.params.meta else None
        self._headers = [("Mcp-Session-Id", os.urandom(16).hex())] if message.method == "initialize" else []
        self._progress: Fields | None = None  # only the latest, so that a slow reader costs no memory
        self._news = asyncio.Event()
        self._is_stream = False

    def note_progress(self, progress: Fields) -> None:
        if self._token is not None and self._may_stream:
            self._progress = progress
            self._news.set()

    async def deliver(self, work: "asyncio.Task[bytes]") -> None:
        work.add_done_callback(lambda _: self._news.set())
        while self._progress or not work.done():
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS if self._may_stream else None):
                    await self._news.wait()
            except TimeoutError:
                await self._stream(b": waiting\n\n")
            self._news.clear()
            progress, self._progress = self._progress, None
            if progress:
                params = {**progress, "progressToken": self._token}
                await self._stream(_event(_envelope(method="notifications/progress", params=params)))
        try:
            if work.cancelled():
                raise RpcError(_CANCELLED, "the request was cancelled")
            status, body = 200, work.result()
        except RpcError as error:
            status, body = error.status, _envelope(id=self._id, error=error.fields)
        if self._is_stream:
            await self._client.send(h11.Data(_event(body)), h11.EndOfMessage())
        else:
            await self._client.reply(status, body, _JSON, *self._headers)

    async def _stream(self, data: bytes) -> None:
        if not self._is_stream:
            self._is_stream = True
            await self._client.send(http_server.response(200, ("Content-Type", "text/event-stream"), *self._headers))
        await self._client.send(h11.Data(data))


async def _fail(client: Http, error: RpcError) -> None:
    await client.reply(error.status, _envelope(id=None, error=error.fields), _JSON)


def _envelope(**fields: object) -> bytes:
    return json.encode({"jsonrpc": "2.0", **fields})


def _event(message: bytes) -> bytes:
    return b"event: message\ndata: " + message + b"\n\n"
