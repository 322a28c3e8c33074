"""The two ways to a tool server, set up with its credentials and watched for what explains a failure."""

import asyncio
import contextlib
import io
import os
import socket
from collections.abc import AsyncIterator, Mapping
from typing import Any

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from mcp_types import jsonrpc_message_adapter

from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.launcher import ask
from chio_sandbox.brokers.tools.sdk_transport import Transport
from chio_sandbox.brokers.tools.servers import ToolServer

MAX_RESULT = 32 << 20
_MAX_LINE = 8 * MAX_RESULT  # a server may escape every character of a result
_KEPT_BYTES = 1 << 16


class Clues:
    """What one start of a server has shown."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()  # the connection is of no further use
        self.stderr = b""
        self.has_stray_output = False
        self.has_broken_message = False
        self.http_status: int | None = None  # of the last POST, if it failed


@contextlib.asynccontextmanager
async def connect(
    server: ToolServer, variables: Mapping[str, str], launcher: socket.socket, clues: Clues
) -> AsyncIterator[tuple[Any, Any]]:
    async def watch() -> None:
        with passed_on, contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for item in incoming:
                if not isinstance(item, Exception):
                    await passed_on.send(item)
                elif _was_meant_as_a_message(item):  # some call will never get its answer, and we can't tell which
                    clues.has_broken_message = True
                    break
                else:
                    clues.has_stray_output = True  # many servers print a banner
        clues.ended.set()

    passed_on, watched = anyio.create_memory_object_stream[SessionMessage]()
    transport = _stdio(server, launcher, clues) if server.command else _http(server, variables, clues)
    async with transport as (incoming, outgoing):
        watcher = asyncio.create_task(watch())
        try:
            yield watched, outgoing
        finally:
            watcher.cancel()


def _was_meant_as_a_message(error: Exception) -> bool:
    inputs = [problem.get("input") for problem in getattr(error, "errors", list)()]
    return any("jsonrpc" in item if isinstance(item, dict) else str(item).startswith('{"jsonrpc"') for item in inputs)


@contextlib.asynccontextmanager
async def _stdio(server: ToolServer, launcher: socket.socket, clues: Clues) -> AsyncIterator[tuple[Any, Any]]:
    """The SDK's own transport starts the server itself, which this process can't."""

    def keep_stderr() -> None:
        if not (data := stderr.read(_KEPT_BYTES)):
            loop.remove_reader(stderr)
        clues.stderr = (clues.stderr + data)[-_KEPT_BYTES:]

    async def read() -> None:
        while line := await lines.readline():
            try:
                message = jsonrpc_message_adapter.validate_json(line.decode(errors="replace"), by_name=False)
            except ValueError as error:
                await received.send(error)
            else:
                await received.send(SessionMessage(message))

    async def write() -> None:
        async for item in unsent:
            writer.write(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")
            await writer.drain()

    async def relay() -> None:
        """Whichever direction fails, the session sees the connection end."""
        with received, unsent, contextlib.suppress(OSError, ValueError, anyio.BrokenResourceError):
            await http_server.first_of(read(), write())

    loop, lines = asyncio.get_running_loop(), asyncio.StreamReader(_MAX_LINE)
    received, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, unsent = anyio.create_memory_object_stream[SessionMessage]()
    async with contextlib.AsyncExitStack() as stack:
        for stream in (received, incoming, outgoing, unsent):
            stack.enter_context(stream)
        *streams, pidfd = ask(launcher, server.name.encode())
        os.close(pidfd)
        ends = zip(streams, ("wb", "rb", "rb"), strict=True)
        stdin, stdout, stderr = (stack.enter_context(io.FileIO(fd, mode)) for fd, mode in ends)
        loop.add_reader(stderr, keep_stderr)
        stack.callback(loop.remove_reader, stderr)
        reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), stdout)
        stack.callback(reading.close)
        writing, flow = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), stdin
        )
        stack.callback(lambda: None if writing.is_closing() else writing.abort())
        writer = asyncio.StreamWriter(writing, flow, None, loop)
        stack.push_async_callback(http_server.cancel, [asyncio.create_task(relay())])
        yield incoming, outgoing


@contextlib.asynccontextmanager
async def _http(server: ToolServer, variables: Mapping[str, str], clues: Clues) -> AsyncIterator[tuple[Any, Any]]:
    async def note_status(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            clues.http_status = None if response.is_success else response.status_code

    assert server.url
    client = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {variables[server.token_env].strip()}"} if server.token_env else {},
        timeout=None,
        transport=Transport(variables),
        trust_env=False,
        event_hooks={"response": [note_status]},
    )
    # The SDK follows a redirect only within the URL's origin, so the token goes nowhere else.
    transport = streamable_http_client(
        server.url, http_client=client, max_sse_event_size=MAX_RESULT, keep_open_on_network_error=True
    )
    async with client, transport as streams:
        yield streams
