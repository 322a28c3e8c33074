"""How long one awkward request or reply keeps its broker's other calls waiting.

The brokers run here behind a kernel that admits all, and a task on their loop ticks. A stall is the processor time
between two ticks, so the machine's load hardly shows in it. Every connection is to a loopback server of this process.
"""

import argparse
import asyncio
import contextlib
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.launcher import Program
from chio_sandbox.brokers.models import server as models
from chio_sandbox.brokers.net import server as net
from chio_sandbox.brokers.net.variables import NetSettings
from chio_sandbox.brokers.tools import server as tools
from chio_sandbox.brokers.tools.servers import ToolServer
from chio_sandbox.supervisor.launcher_process import LauncherProcess
from support import scripted_tools  # type: ignore[import-not-found]
from support.lone_broker import RecordingKernel, listener, serving  # type: ignore[import-not-found]
from support.model_bench import KEY, routes_from, settings  # type: ignore[import-not-found]

_MIB = 1 << 20
_SLOW_FLOAT = b"2.47032822920623272088284396434110686182529901307162e-324,"
_IMAGE = b'{"type":"input_image","image_url":"data:image/jpeg;base64,/9j/%b"},' % (b"/gAC//4AAv/+AAL/" * 25)
_Case = tuple[str, bytes, bytes]  # the broker, what is sent to it, and what the provider answers


def _post(path: str, body: bytes) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def _model(fields: bytes = b'"x":0', reply: bytes = b"{}", kind: bytes = b"application/json") -> _Case:
    head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Type: %b\r\n\r\n" % kind
    return "models", _post("/gpt/v1/responses", b'{"model":"m",%b}' % fields), head + reply


def _stream(events: bytes) -> _Case:
    return _model(reply=events, kind=b"text/event-stream")


def _tool(arguments: bytes, name: bytes = b"look", more: bytes = b"") -> _Case:
    call = b'{%b"id":1,"method":"tools/call","params":{"name":"%b","arguments":%b}}' % (more, name, arguments)
    return "tools", _post("/t", call), b""


def _keys(count: int) -> bytes:
    return b",".join([b'"%x":0' % (number * 7919 % count) for number in range(count)])


_CHUNKED = b" HTTP/1.1\r\nHost: a\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
_CASES: dict[str, Callable[[], _Case]] = {
    "request: a tool type of underscores": lambda: _model(b'"tools":[{"type":"%bx"}]' % (b"_" * 34)),
    "request: the price table, loaded": lambda: (
        "models",
        _post("/listed/v1/responses", b'{"model":"gpt-4%bx"}' % (b"-0" * 97)),
        b"",
    ),
    "request: a run of accents": lambda: _model(b'"x":"%b"' % ("\u0301" * 16_000 + "\u0316" * 16_000).encode()),
    "request: 250 kB of ligatures": lambda: _model(b'"x":"%b"' % ("\ufdfa".encode() * 83_000)),
    "request: 31 MiB of escapes": lambda: _model(b'"x":"\\ud83d\\ude00%b"' % (b"\\n" * (31 * _MIB // 2))),
    "request: 31 MiB in one name": lambda: _model(b'"%b":0' % ("\u0390".encode() * (31 * _MIB // 2))),
    "request: 240,000 names": lambda: _model(_keys(240_000)),
    "request: 240,000 blocks": lambda: _model(b'"input":[%b0]' % (b'{"id":"a"},' * 120_000 + b"0," * 9000)),
    "request: 80,000 messages": lambda: _model(b'"input":[%b{}]' % (b'{"role":"user","content":"a"},' * 80_000)),
    "request: 31 MiB of conversation": lambda: _model(b'"input":"\\ud83d\\ude00%b"' % (b"\\n" * (31 * _MIB // 2))),
    "request: 60,000 images": lambda: _model(b'"input":[%b{}]' % (_IMAGE * 60_000)),
    "request: 1.9 million names": lambda: _model(_keys(1_900_000)),
    "request: 31 MiB of tiny values": lambda: _model(b'"x":[%b0]' % (b"[]," * 10 * _MIB)),
    "request: slow floats": lambda: _model(b'"x":[%b0]' % (_SLOW_FLOAT * 240_000)),
    "request: integers of 64 digits": lambda: _model(b'"x":[%b0]' % ((b"9" * 64 + b",") * 240_000)),
    "request: integers of 4,000 digits": lambda: _model(b'"x":[%b0]' % ((b"9" * 4000 + b",") * 8000)),
    "request: chunks of one byte": lambda: (
        "models",
        b"POST /gpt/v1/responses" + _CHUNKED + b"1\r\n \r\n" * 200_000 + b"0\r\n\r\n",
        b"",
    ),
    "reply: 30 MiB of tiny values": lambda: _model(reply=b'{"x":[%b0]}' % (b"[]," * 10 * _MIB)),
    "reply: 31 MiB of one field": lambda: _model(reply=b'{%b"x":0}' % (b'"type":0,' * (31 * _MIB // 9))),
    "reply: 8 MiB of broken characters": lambda: _model(reply=b'{"x":"%b"}' % (b"\xff" * (8 * _MIB - 9))),
    "stream: empty events": lambda: _stream(b"\n" * _MIB),
    "stream: an event of many lines": lambda: _stream(b"data:\n" * 4 * _MIB + b"\n"),
    "stream: a delta of half keys": lambda: _stream(b'data: {"delta":"%b"}\n\n' % (KEY[:11].encode() * 100_000)),
    "tools: 4 MiB of tiny values": lambda: _tool(b'{"x":[%b0]}' % (b"[]," * 1_390_000)),
    "tools: 240,000 names": lambda: _tool(b"{%b}" % _keys(240_000)),
    "tools: slow floats": lambda: _tool(b'{"x":[%b0]}' % (_SLOW_FLOAT * 70_000)),
    "tools: long integers": lambda: _tool(b'{"x":[%b0]}' % ((b"9" * 4000 + b",") * 1000)),
    "tools: many long ids": lambda: _tool(b"{}", more=b'"id":%b,' % (b"9" * 4000) * 1000),
    "tools: a result of 31 MiB": lambda: _tool(b'{"size":%d}' % (31 * _MIB), b"big"),
    "tools: a chunk's line of blanks": lambda: (
        "tools",
        b"POST /t" + _CHUNKED + b"1;" + b" " * 60_000 + b"\n\r\n",
        b"",
    ),
    "proxy: a header of blanks": lambda: ("net", b"GET / HTTP/1.1\r\nHost:" + b" " * 60_000 + b"\0\r\n\r\n", b""),
    "proxy: 15,000 headers": lambda: ("net", b"GET / HTTP/1.1\r\nHost: a\r\n" + b"a:\r\n" * 15_000 + b"\r\n", b""),
    "proxy: a host of colons": lambda: ("net", b"CONNECT [" + b":" * 60_000 + b" HTTP/1.1\r\nHost: a\r\n\r\n", b""),
}


class _Clock:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._last, self.longest = time.process_time(), 0.0

    def tick(self) -> None:
        now = time.process_time()
        self._last, self.longest = now, max(self.longest, now - self._last)


def _drain(connection: socket.socket, count: int = sys.maxsize) -> None:
    while count > 0 and (data := connection.recv(_MIB)):
        count -= len(data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    words = parser.parse_args().words or [""]
    on_loop, kernel, answer = _Clock(), RecordingKernel(), [b""]
    provider, ports = socket.create_server(("127.0.0.1", 0)), {name: listener() for name in ("models", "tools", "net")}

    def provide() -> None:
        while True:
            with provider.accept()[0] as connection, contextlib.suppress(OSError):
                head, _, body = connection.recv(1 << 16).partition(b"\r\n\r\n")
                _drain(connection, int(head.lower().partition(b"content-length:")[2].split()[0]) - len(body))
                connection.sendall(answer[0])

    async def tick_on_loop() -> None:
        while True:
            await asyncio.sleep(0.001)
            on_loop.tick()

    async def serve(directory: str) -> None:
        origin = f"http://127.0.0.1:{provider.getsockname()[1]}"
        known = routes_from(settings(origin, "price = 0"), settings(origin, "", ("listed", "unused")))
        routes = {name: known[name] for name in ("gpt", "listed")}
        server = ToolServer("t", command=(sys.executable, "-S", scripted_tools.__file__, f"{directory}/heard", ""))
        launcher = LauncherProcess({"t": {b"t": Program(server.command, {})}}, {}).sockets["t"]
        sockets = {
            "models": [ports["models"]],
            "tools": [ports["tools"]],
            "proxy": [ports["net"]],
            "tool_servers": [launcher],
        }
        async with asyncio.TaskGroup() as group:
            group.create_task(models.serve(BrokerContext(sockets, routes, {"TEST_KEY": KEY}, kernel)))
            group.create_task(tools.serve(BrokerContext(sockets, {"t": server}, {}, kernel)))
            group.create_task(net.serve(BrokerContext(sockets, NetSettings(), {}, kernel)))
            group.create_task(tick_on_loop())

    threading.Thread(target=provide, daemon=True).start()
    print(f"{'milliseconds':40}{'stall':>8}  status")
    with tempfile.TemporaryDirectory() as directory, serving(serve(directory)):
        for name in (name for name in _CASES if any(word in name for word in words)):
            broker, request, answer[0] = _CASES[name]()
            kernel.receipts.clear()
            time.sleep(0.05)
            on_loop.restart()
            with socket.create_connection(ports[broker].getsockname()) as connection:
                connection.sendall(request)
                status = connection.recv(12)[9:].decode()
                with contextlib.suppress(ConnectionError):
                    _drain(connection)
            time.sleep(0.05)
            print(f"{name:40}{on_loop.longest * 1000:8.0f}  {status}", flush=True)


if __name__ == "__main__":
    main()
