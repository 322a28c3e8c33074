"""Connections that come over a Unix socket, each after the address and port that it is meant for.

Reading that announcement tells the client that it is connected. A worker could forge one, which is judged all the same.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.http.unix_stream import UnixStream
from chio_sandbox.brokers.net.inside import HeldHandler
from chio_sandbox.brokers.net.variables import ANNOUNCEMENT_BYTES
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import network

_TRIES, _SECONDS_BETWEEN_TRIES = 15_000, 0.002


async def serve(listener: socket.socket, handle: HeldHandler, note: Callable[[str, int], None], most: int) -> None:
    """As `inside.serve_held`."""

    async def serve_one(client: socket.socket) -> None:
        async def accept() -> None:
            assert isinstance(client, UnixStream)
            client.keep_last_of(ANNOUNCEMENT_BYTES)

        for _ in range(_TRIES):
            with contextlib.suppress(BlockingIOError):
                target = _target(client)
                break
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        else:
            raise TimeoutError
        await handle(*target, client, accept)

    def too_late(client: socket.socket) -> None:
        note(*_target(client))

    await http_server.serve_connections(listener, serve_one, asyncio.Semaphore(most), UnixStream, too_late)


def _target(client: socket.socket) -> tuple[str, int]:
    """Raises BlockingIOError until all of it has come."""
    if len(text := client.recv(ANNOUNCEMENT_BYTES + 1, socket.MSG_PEEK | socket.MSG_DONTWAIT)) <= ANNOUNCEMENT_BYTES:
        raise ConnectionAbortedError if http_server.has_hung_up(client) else BlockingIOError
    with contextlib.suppress(InputError, ValueError):
        host, port = text.decode("ascii").split()
        if network.is_address(host := network.normal_host(host)) and 0 < int(port) < 1 << 16:
            return host, int(port)
    raise ConnectionAbortedError
