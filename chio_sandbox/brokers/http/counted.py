"""An outgoing socket. It counts what passes through it, and hides the TLS of an https:// proxy from its users."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any

from chio_sandbox.brokers.http import host_roots, http_server
from chio_sandbox.brokers.http.host_proxy import HostProxy


class CountedSocket(socket.socket):
    def __init__(self, connected: socket.socket) -> None:
        """It takes `connected` over."""
        super().__init__(connected.family, connected.type, connected.proto, connected.detach())
        self.setblocking(False)
        self.sent = self.received = 0
        self.ends_at: HostProxy | None = None  # set if it takes plain requests for a proxy, and is no tunnel
        self.on_close: Callable[[CountedSocket], None] = lambda closed: None
        self._tls: ssl.SSLSocket | None = None

    async def start_tls(self, proxy: str) -> None:
        copy = socket.fromfd(self.fileno(), self.family, self.type)
        copy.setblocking(False)
        self._tls = host_roots.client_context().wrap_socket(copy, server_hostname=proxy, do_handshake_on_connect=False)
        while True:
            try:
                return self._tls.do_handshake()
            except ssl.SSLWantReadError:
                await http_server.readable(self)
            except ssl.SSLWantWriteError:
                await asyncio.sleep(0.01)

    def send(self, *arguments: Any) -> int:
        try:
            self.sent += (count := self._tls.send(*arguments) if self._tls else super().send(*arguments))
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None
        return count

    def recv(self, *arguments: Any) -> bytes:
        try:
            self.received += len(data := self._tls.recv(*arguments) if self._tls else super().recv(*arguments))
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            raise BlockingIOError from None
        return data

    def close(self) -> None:
        if self._tls:
            self._tls.close()
        if self.fileno() >= 0:
            super().close()
            self.on_close(self)
