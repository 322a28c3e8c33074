"""A Unix socket that stands in for a TCP connection, and so must be able to end in a reset.

Linux resets one only if it is closed with something unread. So the last byte that came is left there.
"""

import asyncio
import os
import select
import socket

from chio_sandbox.linux import pipes

_SMALL = 24 << 10  # a byte keeps all that was written with it, and much more could fill the peer's buffer for good


class UnixStream(socket.socket):
    def __init__(self, connected: socket.socket) -> None:
        """It takes `connected` over."""
        self._arrivals = select.epoll()  # the socket itself is always readable
        super().__init__(connected.family, connected.type, connected.proto, connected.detach())
        self.setblocking(False)
        self._arrivals.register(self, select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET)
        self._kept = 0
        self._is_bulk = self._is_whole = self._has_ended = False

    async def receive(self, most: int) -> bytes:
        while True:
            self._has_ended |= any(events & select.EPOLLRDHUP for _, events in self._arrivals.poll(0))
            if (waiting := pipes.unread_bytes(self.fileno())) > self._kept:
                break
            if self._has_ended:
                if code := self.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    raise OSError(code, os.strerror(code))
                return b""
            await readable(self._arrivals.fileno())
        self._is_bulk |= waiting > _SMALL
        if not (self._is_bulk or self._is_whole) and (
            data := self.recv(self._kept + most, socket.MSG_PEEK)[self._kept :]
        ):
            self.recv(self._kept + len(data) - 1)
            self._kept = 1
            return data
        self._let_go()
        data = await asyncio.get_running_loop().sock_recv(self, most)
        self._is_bulk &= pipes.unread_bytes(self.fileno()) > 0
        return data

    def keep_last_of(self, size: int) -> None:
        """Drop so many bytes, which have come already, and keep the one after them."""
        self.recv(size)
        self._kept = 1

    def shutdown(self, how: int) -> None:
        """What we have sent is whole, so no reset may follow it."""
        self._is_whole = True
        self._let_go()
        super().shutdown(how)

    def close(self) -> None:
        self._arrivals.close()
        super().close()

    def _let_go(self) -> None:
        self.recv(self._kept)
        self._kept = 0


async def readable(source: socket.socket | int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source)


async def receive(connection: socket.socket, most: int) -> bytes:
    await asyncio.sleep(0)  # sock_recv doesn't yield while there is data, so one fast stream would starve the loop
    if isinstance(connection, UnixStream):
        return await connection.receive(most)
    return await asyncio.get_running_loop().sock_recv(connection, most)
