"""A worker's connections on plain asyncio: accepting a bounded number, and HTTP/1.1 on each."""

import asyncio
import contextlib
import re
import select
import socket
import struct
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from http.client import responses
from typing import Any, TypeVar

import h11

from chio_sandbox.brokers.http import unix_stream
from chio_sandbox.brokers.http.unix_stream import readable as readable
from chio_sandbox.brokers.http.wire import BULK, Wire

CHUNK = 1 << 16
MAX_HEAD = 1 << 16
HEAD_SECONDS = 60
_LINGER_SECONDS = 2
_MAX_AT_THE_END = 100
HALF_CLOSE_SECONDS = 1  # a client may stop sending at once; one whose call still waits after this long has left
_POLL_SECONDS = 0.05
# h11 takes time by the square of a run of blanks in a head or in a chunk's line.
_BLANKS, _AS_SPACES = b" " * 256, bytes.maketrans(b"\t\r\n", b"   ")
_RESET_ON_CLOSE, _FLUSH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)

_Result = TypeVar("_Result")
Handler = Callable[[socket.socket], Awaitable[None]]


async def serve_connections(
    listener: socket.socket,
    handle: Handler,
    slots: asyncio.Semaphore,
    wrap_unix: Callable[[socket.socket], socket.socket] = lambda connection: connection,
    too_late: Callable[[socket.socket], None] | None = None,
) -> None:
    """Until cancelled. A connection beyond `slots` waits in the backlog. At the end, `too_late` gets those unserved.

    A fault of a peer's ends its connection. Any other error ends them all, and is raised.
    """

    async def serve_one(connection: socket.socket) -> None:
        with contextlib.suppress(OSError, h11.ProtocolError), owning(connection):
            await handle(connection)
            await linger(connection)

    def drop(connection: socket.socket) -> None:
        with contextlib.suppress(OSError), contextlib.closing(connection):
            if too_late:
                too_late(connection)

    def finish(task: "asyncio.Task[None]") -> None:
        drop(running.pop(task))  # a task that was cancelled before its start has not
        slots.release()
        if not task.cancelled() and (error := task.exception()) and not failure.done():
            failure.set_exception(error)

    async def accept() -> None:
        while True:
            await readable(listener)
            await slots.acquire()
            try:
                connection, _ = listener.accept()
                connection = wrap_unix(connection) if connection.family == socket.AF_UNIX else connection
            except OSError:  # the peer has given up, or there is no descriptor just now
                slots.release()
                await asyncio.sleep(_POLL_SECONDS)
                continue
            task = asyncio.create_task(serve_one(connection))
            running[task] = connection
            task.add_done_callback(finish)

    listener.setblocking(False)
    running: dict[asyncio.Task[None], socket.socket] = {}
    failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    try:
        await first_of(accept(), failure)
    finally:
        await cancel(running)
        with contextlib.suppress(OSError):
            for _ in range(_MAX_AT_THE_END if too_late else 0):
                drop(listener.accept()[0])


@contextlib.contextmanager
def owning(connection: socket.socket) -> Iterator[None]:
    with connection, resetting_on_error(connection):
        yield


@contextlib.contextmanager
def resetting_on_error(connection: socket.socket) -> Iterator[None]:
    """After an error, a cancellation or our death, closing it resets it, so that a cut stream never looks whole."""
    connection.setblocking(False)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    yield
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FLUSH_ON_CLOSE)


async def receive(connection: socket.socket, most: int = CHUNK) -> bytes:
    return await unix_stream.receive(connection, most)


async def send(connection: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(connection, data)


def has_hung_up(connection: socket.socket) -> bool:
    """Whether the peer has stopped sending, even if some of what it sent is unread."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    return bool(poll.poll(0))


async def fail_on_hang_up(connection: socket.socket, after: float = _POLL_SECONDS) -> Any:
    await asyncio.sleep(after)
    while not has_hung_up(connection):
        await asyncio.sleep(_POLL_SECONDS)
    raise ConnectionAbortedError


async def first_of(*rivals: "Coroutine[Any, Any, _Result] | asyncio.Future[_Result]") -> _Result:
    """The outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(rival) for rival in rivals]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel(tasks)


async def all_of(*parts: Coroutine[Any, Any, None]) -> None:
    """The first error cancels the rest, and is raised as it is."""
    tasks = [asyncio.ensure_future(part) for part in parts]
    try:
        for ended in (await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))[0]:
            ended.result()
    finally:
        await cancel(tasks)


async def cancel(tasks: "Iterable[asyncio.Future[Any]]") -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Http:
    """One side of a connection. h11 parses and frames anew all that passes, so no two readers can disagree."""

    def __init__(
        self, connection: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER] = h11.SERVER, opening: bytes = b""
    ) -> None:
        self.connection, self.wire = connection, Wire(connection, opening)
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD - 1)
        self.is_reused = False
        self._is_head = self._is_chunked = False
        self._unfed = b""

    @property
    def is_reusable(self) -> bool:
        return self.state.our_state is h11.DONE and self.state.their_state is h11.DONE

    def start_next(self) -> None:
        self.state.start_next_cycle()
        self.is_reused, self._is_head = True, False

    def unparsed(self) -> bytes:
        """What has been read beyond the last message."""
        return self.state.trailing_data[0] + self._unfed

    async def request(self) -> h11.Request | None:
        """None if the peer sent nothing. Raises h11.RemoteProtocolError if it didn't send HTTP."""
        async with asyncio.timeout(HEAD_SECONDS):
            event = await self.next_event()
        if not isinstance(event, h11.Request):
            return None
        self._is_head = event.method == b"HEAD"
        if event.method == b"CONNECT" and self._unfed:
            self.state.receive_data(self._unfed)  # the tunnel's first bytes, which h11 only keeps
            self._unfed = b""
        return event

    async def next_event(self) -> object:
        while (event := self.state.next_event()) is h11.NEED_DATA:
            if self.state.their_state is h11.SEND_BODY and not self._is_chunked:  # there is nothing to parse
                self.state.receive_data(self._unfed or await self.wire.receive(BULK))
                self._unfed = b""
                continue
            # h11 keeps back only what it has yet to parse. So a run that is fed in part stays there, but for a body's.
            if _BLANKS in (unparsed := self.state.trailing_data[0]).translate(_AS_SPACES):
                raise h11.RemoteProtocolError("too many blanks in a row")
            # h11 bounds only an incomplete head, and would parse a longer one that a single read completes.
            is_download = self.state.our_role is h11.CLIENT and self.state.their_state is h11.SEND_BODY
            data = self._unfed or await self.wire.receive((BULK if is_download else MAX_HEAD) - len(unparsed))
            run = data.translate(_AS_SPACES).find(_BLANKS)
            end = len(data) if run < 0 else run + 4 * len(_BLANKS)
            self.state.receive_data(data[:end])
            self._unfed = data[end:]
        if isinstance(event, h11.Request | h11.Response):
            self._is_chunked = any(name == b"transfer-encoding" for name, _ in event.headers)
        return event

    async def invite(self) -> None:
        """Tells a client that waits for it to send its body."""
        if self.state.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, reason="Continue", headers=[]))

    async def next_of_body(self, invites: bool = True) -> bytes:
        """The next piece of the body, or nothing at its end."""
        if self.state.their_state is not h11.SEND_BODY:
            return b""
        if invites:
            await self.invite()
        event = await self.next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    async def send(self, *events: h11.Event) -> None:
        await self.wire.send(b"".join(self.state.send(event) or b"" for event in events))

    async def reply(self, status: int, body: bytes = b"", *headers: tuple[str, str], reason: str = "") -> None:
        head = response(status, *headers, ("Content-Length", str(len(body))), reason=reason)
        await self.send(head, h11.Data(b"" if self._is_head else body), h11.EndOfMessage())

    async def explain(self, status: int, text: str) -> None:
        """Many clients show only the status line, so the text goes there too."""
        line = re.sub("[^ -~]", " ", text.encode("ascii", "backslashreplace").decode())
        await self.reply(status, f"{line}\n".encode(), ("Content-Type", "text/plain"), reason=line[:1000])


def response(status: int, *headers: tuple[str, str], reason: str = "") -> h11.Response:
    phrase = reason or responses.get(status, "")
    return h11.Response(status_code=status, reason=phrase, headers=[*headers, ("Connection", "close")])


async def linger(connection: socket.socket) -> None:
    """Closing with input unread would reset the connection, and the peer could lose our answer."""
    connection.shutdown(socket.SHUT_WR)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_SECONDS):
            while await receive(connection):
                pass
