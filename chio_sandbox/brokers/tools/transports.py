"""The SDK's two transports, set up with a server's credentials and watched for what explains a failure."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any

import anyio
import httpx2
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from chio_sandbox.brokers.tools.messages import MAX_RESULT
from chio_sandbox.brokers.tools.servers import ToolServer

_KEPT_BYTES = 1 << 16
_CONNECT_SECONDS = 30


class Clues:
    """What one start of a server has shown."""

    def __init__(self) -> None:
        self.ended = asyncio.Event()  # the connection is of no further use
        self.stderr = b""
        self.has_stray_output = False
        self.has_broken_message = False
        self.http_status: int | None = None  # of the last POST, if it failed


@contextlib.asynccontextmanager
async def connect(server: ToolServer, variables: Mapping[str, str], clues: Clues) -> AsyncIterator[tuple[Any, Any]]:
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
    async with (_stdio if server.command else _http)(server, variables, clues) as (incoming, outgoing):
        watcher = asyncio.create_task(watch())
        try:
            yield watched, outgoing
        finally:
            watcher.cancel()


def _was_meant_as_a_message(error: Exception) -> bool:
    inputs = [problem.get("input") for problem in getattr(error, "errors", list)()]
    return any("jsonrpc" in item if isinstance(item, dict) else str(item).startswith('{"jsonrpc"') for item in inputs)


@contextlib.asynccontextmanager
async def _stdio(server: ToolServer, variables: Mapping[str, str], clues: Clues) -> AsyncIterator[tuple[Any, Any]]:
    def keep_stderr() -> None:
        with contextlib.suppress(BlockingIOError):
            clues.stderr = (clues.stderr + os.read(readable, _KEPT_BYTES))[-_KEPT_BYTES:]

    # The SDK adds a few variables of this process's, which has none of those.
    env = {"PATH": server.path} | ({"HOME": variables["HOME"]} if "HOME" in variables else {})
    for name, is_given, value in (entry.partition("=") for entry in server.env):
        if name != "PATH":
            env[name] = value if is_given else variables[name]
    parameters = StdioServerParameters(command=server.command[0], args=[*server.command[1:]], env=env, cwd=server.cwd)
    loop = asyncio.get_running_loop()
    readable, writable = os.pipe()
    os.set_blocking(readable, False)
    loop.add_reader(readable, keep_stderr)
    try:
        with open(writable, "w") as stderr:
            async with stdio_client(parameters, stderr) as streams:
                yield streams
    finally:
        loop.remove_reader(readable)
        os.close(readable)


@contextlib.asynccontextmanager
async def _http(server: ToolServer, variables: Mapping[str, str], clues: Clues) -> AsyncIterator[tuple[Any, Any]]:
    async def note_status(response: httpx2.Response) -> None:
        if response.request.method == "POST":
            clues.http_status = None if response.is_success else response.status_code

    assert server.url
    client = httpx2.AsyncClient(
        headers={"Authorization": f"Bearer {variables[server.token_env].strip()}"} if server.token_env else {},
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        trust_env=server.url.startswith("https:"),  # a proxy of the host's would see a token that travels in the clear
        event_hooks={"response": [note_status]},
    )
    # The SDK follows a redirect only within the URL's origin, so the token goes nowhere else.
    transport = streamable_http_client(
        server.url, http_client=client, max_sse_event_size=MAX_RESULT, keep_open_on_network_error=True
    )
    async with client, transport as streams:
        yield streams
