"""The broker's side of the worker's network: new sockets in it, and the connections that Linux holds there."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Awaitable, Callable

import h11

from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.net.publishing import LOOPBACK
from chio_sandbox.linux import held_connections
from chio_sandbox.linux.held_connections import HeldConnection

_MAX_REMEMBERED, _MAX_AT_THE_END = 4096, 100
_SECONDS_TO_ANSWER = 30
_TRIES_WHILE_BUSY, _SECONDS_BETWEEN_TRIES = 250, 0.02

Accept = Callable[[], Awaitable[None]]  # tells a client that it is connected
HeldHandler = Callable[[str, int, socket.socket, Accept], Awaitable[None]]


class SocketSupply:
    """Asks another process for one socket at a time."""

    def __init__(self, supplier: socket.socket, width: int = 1) -> None:
        self._supplier, self._width, self._turn = supplier, width, asyncio.Lock()
        supplier.setblocking(False)

    async def get(self, number: int) -> socket.socket:
        """Raises OSError. A request is seen through, or the next one would get its answer."""
        return await asyncio.shield(self._get(number))

    async def _get(self, number: int) -> socket.socket:
        async with self._turn:
            for _try in range(_TRIES_WHILE_BUSY):
                self._supplier.send(number.to_bytes(self._width))
                await http_server.readable(self._supplier)
                code, fds, _, _ = socket.recv_fds(self._supplier, 1, 1)
                if int.from_bytes(code) != errno.EAGAIN:
                    break
                await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        if not fds:
            raise OSError(int.from_bytes(code) or errno.ECONNREFUSED, "no socket")
        made = socket.socket(fileno=fds[0])
        made.setblocking(False)
        return made


async def connect(supply: SocketSupply, port: int) -> socket.socket:
    """To a server of the worker's, on either of its loopback addresses. Raises OSError."""
    for family, address in LOOPBACK:
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(await supply.get(family))
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                await asyncio.get_running_loop().sock_connect(connection, (address, port))
            on_failure.pop_all()
            return connection
    raise ConnectionRefusedError


async def serve_held(
    watcher: socket.socket,
    supply: SocketSupply,
    handle: HeldHandler,
    note: Callable[[str, int], None],
    slots: asyncio.Semaphore,
) -> None:
    """Until cancelled. `handle` gets the address, the port, and a socket that is connected once it has accepted.

    At the end, `note` gets those that came too late for that.
    """

    async def serve_one(held: HeldConnection) -> None:
        is_accepted = False

        async def accept() -> None:
            nonlocal is_accepted
            held_connections.pose_as_server(held, client)
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                await asyncio.get_running_loop().sock_connect(client, (held.source, held.source_port))
            is_accepted = True

        try:
            with (
                contextlib.suppress(OSError, h11.ProtocolError),
                http_server.owning(client := await supply.get(held.family)),
            ):
                del unhandled[held]
                await handle(held.address, held.port, client, accept)
                await http_server.linger(client)
        finally:  # a revocation cancels this
            if not is_accepted:
                with contextlib.suppress(OSError):
                    held_connections.refuse(held, watcher)
        if is_accepted:
            with contextlib.suppress(OSError), await supply.get(held.family) as twin:
                held_connections.end_time_wait(held, twin)

    def next_new() -> HeldConnection | None:
        held = held_connections.next_held(watcher)
        if held in seen or not (held.source == "::1" or held.source.startswith("127.")):
            return None
        seen[held] = unhandled[held] = None
        if len(seen) > _MAX_REMEMBERED:
            del seen[next(iter(seen))]
        return held

    watcher.setblocking(False)
    seen: dict[HeldConnection, None] = {}  # a client repeats its SYN while it waits
    unhandled: dict[HeldConnection, None] = {}
    try:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await http_server.readable(watcher)
                if held := next_new():
                    await slots.acquire()
                    tasks.create_task(serve_one(held)).add_done_callback(lambda _: slots.release())
    except asyncio.CancelledError:
        with contextlib.suppress(BlockingIOError):
            for _ in range(_MAX_AT_THE_END):
                next_new()
        for held in unhandled:
            note(held.address, held.port)
        raise
