"""The worker's name server. A granted name gets a made-up address of its own, and no query goes any further."""

import asyncio
import contextlib
import re
import socket
import struct
from collections.abc import Callable

from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.http.async_kernel import AsyncKernel
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import network
from chio_sandbox.kernel.calls import Call, Refused, Undecided
from chio_sandbox.kernel.network import HOSTNAME

_FIRST_ADDRESS = 240 << 24 | 1 << 16 | 1  # 240.1.0.1, in a reserved range that no real host has
_MAX_NAMES, _MAX_AT_THE_END, _MAX_STREAMS = 65_000, 100, 256
_HEADER_BYTES, _MAX_QUERY_BYTES = 12, 512
_A_RECORD, _AAAA_RECORD, _SRV_RECORD = (struct.pack("!HH", kind, 1) for kind in (1, 28, 33))  # the type and the class
_NO_HOST = re.compile(r"\.(in-addr\.arpa|ip6\.arpa|[0-9]+)\Z")  # a reverse look-up, or a mistyped address
_SERVICE = re.compile(r"\A(_[^.]+\.)+")
_FOUND, _FAILED, _NO_SUCH_NAME = 0, 2, 3
_AUTHORITATIVE_ANSWER = 0x8580
_OWN = ("localhost", "localhost.localdomain", HOSTNAME)


class NameServer:
    def __init__(self, kernel: AsyncKernel, has_credential: Callable[[str], bool] = lambda name: False) -> None:
        self._kernel, self._has_credential = kernel, has_credential
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._verdicts: dict[str, bool] = {}

    def host_at(self, address: str) -> str:
        """The name that was given this address, or else the address."""
        return "localhost" if address in network.LOCALHOST else self._names.get(address, address)

    async def serve(self, server: socket.socket) -> None:
        if server.type == socket.SOCK_STREAM:
            slots = asyncio.Semaphore(_MAX_STREAMS)
            return await http_server.serve_connections(server, self._answer_stream, slots, too_late=self._answer_late)
        server.setblocking(False)
        try:
            while True:
                await http_server.readable(server)
                self._answer_next(server)
        except asyncio.CancelledError:  # a program that didn't wait for its answer has been refused all the same
            for _ in range(_MAX_AT_THE_END):
                self._answer_next(server)
            raise

    async def _answer_stream(self, client: socket.socket) -> None:
        unread = b""
        while True:
            try:
                more = client.recv(_MAX_QUERY_BYTES)  # before any wait, since the run may be ending
            except BlockingIOError:
                pass
            else:
                if not more:
                    return
                unread = self._answer_each(client, unread + more)
            await http_server.readable(client)

    def _answer_each(self, client: socket.socket, unread: bytes) -> bytes:
        """Each message follows its length. Returns what is left."""
        while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
            answer, unread = self.answer(unread[2:end][:_MAX_QUERY_BYTES]), unread[end:]
            if not answer or client.send(len(answer).to_bytes(2) + answer, socket.MSG_DONTWAIT) < 2 + len(answer):
                raise ConnectionAbortedError
        return unread

    def _answer_late(self, client: socket.socket) -> None:
        self._answer_each(client, client.recv(_MAX_QUERY_BYTES, socket.MSG_DONTWAIT))

    def _answer_next(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            query, client = server.recvfrom(_MAX_QUERY_BYTES)
            if answer := self.answer(query):
                server.sendto(answer, client)

    def answer(self, query: bytes) -> bytes | None:
        """None for what is not one plain question."""
        labels, end = [], _HEADER_BYTES
        while end < len(query) and 0 < query[end] < 64:
            labels.append(query[end + 1 : end + 1 + query[end]])
            end += 1 + query[end]
        if len(query) < end + 5 or query[end] or query[2] & 0xF8 or query[4:6] != b"\0\1":
            return None
        name = b".".join(labels).decode("ascii", "backslashreplace").lower().removesuffix(".")
        code, address = self._look_up(name, query[end + 1 : end + 5])
        # It points at the question's name, and may be kept for no time.
        record = b"\xc0\x0c" + _A_RECORD + struct.pack("!IH", 0, 4) + socket.inet_aton(address) if address else b""
        counts = struct.pack("!5H", _AUTHORITATIVE_ANSWER | code, 1, bool(record), 0, 0)
        return query[:2] + counts + query[_HEADER_BYTES : end + 5] + record

    def _look_up(self, name: str, kind: bytes) -> tuple[int, str | None]:
        wants_address = kind == _A_RECORD
        if name in _OWN or name.endswith(".localhost"):
            return _FOUND, "127.0.0.1" if wants_address else None
        if not name or _NO_HOST.search(name):
            return _NO_SUCH_NAME, None
        if kind not in (_A_RECORD, _AAAA_RECORD):  # as in _grpc_config.HOST, which is a question about HOST
            name = _SERVICE.sub("", name)
        # A resolver asks for IPv6 as well, which would double each receipt.
        if wants_address or name not in self._verdicts:
            if len(self._verdicts) >= _MAX_NAMES:
                self._verdicts.clear()
            self._verdicts[name] = self._is_granted(name)
        if not self._verdicts[name]:
            return _NO_SUCH_NAME, None
        if kind == _SRV_RECORD:
            self._kernel.notify(f"the sandbox has no SRV records for {name}; give the program its servers' own names")
        if not wants_address:
            return _FOUND, None
        if name not in self._addresses:
            if len(self._addresses) >= _MAX_NAMES:
                self._kernel.notify(f"the command has looked up {_MAX_NAMES:,} names, and can look up no further one")
                return _FAILED, None
            address = self._addresses[name] = socket.inet_ntoa((_FIRST_ADDRESS + len(self._addresses)).to_bytes(4))
            self._names[address] = name
        return _FOUND, self._addresses[name]

    def _is_granted(self, name: str) -> bool:
        try:
            try:
                if network.normal_host(name) != name:  # a connection is judged, and dialled, by this very text
                    raise InputError(f"{name[:80]!r} is not a host", "give a name such as pypi.org")
                if self._has_credential(name):
                    return True
                call = Call("net", "connect", {"host": name, "lookup": True})
            except InputError as error:
                call = Call("net", "connect", {"host": name[:80], "port": 0}, defect=str(error))
            self._kernel.check(call)
        except Refused:
            return False
        except Undecided:  # a resolver won't wait, so the question is asked of the connection, which has a port
            pass
        return True
