"""A connection's bytes, plain or inside TLS. TLS is spoken in memory, since its first bytes may have been read."""

import asyncio
import contextlib
import socket
import ssl

from chio_sandbox.brokers.http import unix_stream

BULK = 1 << 18


class Wire:
    def __init__(self, connection: socket.socket, opening: bytes = b"") -> None:
        self.connection, self._opening = connection, opening
        self.tls: ssl.SSLObject | None = None
        self.patience: float | None = None  # seconds for which the peer may be silent
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """As the server, unless its name is given."""
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        while True:
            try:
                self.tls.do_handshake()
            except ssl.SSLWantReadError:
                await self._flush()
                await self._fill()
            else:
                return await self._flush()

    async def receive(self, most: int = BULK) -> bytes:
        """Nothing at the end."""
        if self.tls is None:
            return await self._read(most)
        pieces: list[bytes] = []
        while True:
            try:
                while most and (piece := self.tls.read(min(most, 1 << 14))):
                    pieces.append(piece)
                    most -= len(piece)
            except ssl.SSLWantReadError:
                if not pieces:
                    await self._fill()
                    continue
            except (ssl.SSLZeroReturnError, ssl.SSLEOFError):  # many peers just close, and HTTP frames its own messages
                pass
            return b"".join(pieces)

    async def send(self, data: bytes) -> None:
        if self.tls is None:
            return await asyncio.get_running_loop().sock_sendall(self.connection, data)
        if data:
            self.tls.write(data)
        return await self._flush()

    async def end(self) -> None:
        if self.tls:
            with contextlib.suppress(ssl.SSLError):
                self.tls.unwrap()
            await self._flush()

    async def _read(self, most: int) -> bytes:
        if self._opening:
            data, self._opening = self._opening[:most], self._opening[most:]
            return data
        async with asyncio.timeout(self.patience):
            return await unix_stream.receive(self.connection, most)

    async def _fill(self) -> None:
        if data := await self._read(BULK):
            self._incoming.write(data)
        else:
            self._incoming.write_eof()

    async def _flush(self) -> None:
        if self._outgoing.pending:
            await asyncio.get_running_loop().sock_sendall(self.connection, self._outgoing.read())
