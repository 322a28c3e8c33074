"""Prints what a program can see of its sockets. It names only addresses that it has bound itself."""

# ruff: noqa: B023

import asyncio
import errno
import http.server
import json
import multiprocessing
import os
import select
import socket
import struct
import tempfile
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener
from socket import AF_INET, AF_INET6, AF_UNIX, IPPROTO_TCP, SO_ERROR, SOL_SOCKET

LOCAL = "127.0.0.1"
HAS_IPV6 = bool(os.environ.get("HAS_IPV6"))


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def bound(address=(LOCAL, 0), family=AF_INET, kind=socket.SOCK_STREAM, options=()):
    made = socket.socket(family, kind)
    for level, name in options:
        made.setsockopt(level, name, 1)
    made.bind(address)
    return made


def both_ends(server, address, family):
    with socket.socket(family) as client:
        if code := client.connect_ex(address):
            return errno.errorcode[code]
        served, peer = server.accept()
        with served:
            same = [peer == served.getpeername(), peer[1] == client.getsockname()[1]]
            return [*same, peer[0], served.getsockname()[0], client.getpeername()[0], served.family.name]


def addresses():
    yield socket.socket().getsockname(), outcome(socket.socket().getpeername)
    with socket.create_server(("", 0)) as server:
        for host in (LOCAL, "127.0.0.9", "0.0.0.0"):
            yield both_ends(server, (host, server.getsockname()[1]), AF_INET)
    for is_dual in (True, False) if HAS_IPV6 else ():
        with socket.create_server(("::", 0), family=AF_INET6, dualstack_ipv6=is_dual) as server:
            port = server.getsockname()[1]
            yield both_ends(server, ("::1", port), AF_INET6), outcome(lambda: bool(bound(("", port))))
            if is_dual:
                yield both_ends(server, (LOCAL, port), AF_INET), both_ends(server, (f"::ffff:{LOCAL}", port), AF_INET6)
    with socket.socket() as unbound:
        unbound.listen()
        yield unbound.getsockname()[0], unbound.getsockname()[1] > 1023


def binding():
    for option in (None, socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        options = [(SOL_SOCKET, option)] if option else []
        with bound(options=options) as first:
            yield outcome(lambda: bool(bound(first.getsockname(), options=options)))
            first.listen()
            yield outcome(lambda: bound(first.getsockname(), options=options).listen())
            yield outcome(first.bind, (LOCAL, 0)), first.getsockopt(SOL_SOCKET, socket.SO_ACCEPTCONN)
            address = first.getsockname()
        yield outcome(lambda: bound(address).listen())


def connecting():
    with bound() as server, socket.socket() as client, socket.socket() as hasty:
        address = server.getsockname()
        yield outcome(client.connect, address)
        hasty.setblocking(False)
        yield outcome(hasty.connect, address), bool(select.select([], [hasty], [], 60)[1])
        yield hasty.getsockopt(SOL_SOCKET, SO_ERROR), hasty.getsockopt(SOL_SOCKET, SO_ERROR)
        server.listen(1)
        yield outcome(client.connect, address), outcome(client.connect, address), outcome(client.listen)
        with socket.create_connection(address, 60) as timed:
            yield timed.getpeername() == address


def options():
    with bound(options=[(IPPROTO_TCP, socket.TCP_NODELAY)]) as server:
        server.listen()
        with socket.create_connection(server.getsockname()), server.accept()[0] as served:
            again = socket.socket(fileno=os.dup(served.fileno()))
            yield again.family.name, again.type.name, again.proto, again.getsockopt(IPPROTO_TCP, socket.TCP_NODELAY)
    yield socket.socket().getsockopt(IPPROTO_TCP, socket.TCP_KEEPCNT) > 0
    yield outcome(socket.socket(AF_UNIX).setsockopt, IPPROTO_TCP, socket.TCP_NODELAY, 1)
    yield socket.socket(type=socket.SOCK_DGRAM).getsockopt(SOL_SOCKET, socket.SO_TYPE)
    yield socket.if_nametoindex("lo"), socket.if_indextoname(1), socket.if_nameindex()[0]


def unix():
    for directory in (".", tempfile.mkdtemp()):
        os.chdir(directory)
        with bound("named", AF_UNIX) as server, socket.socket(AF_UNIX) as client:
            yield server.getsockname(), outcome(client.connect, "named"), outcome(bound, "named", AF_UNIX)
            server.listen()
            os.rename("named", "moved")
            yield outcome(client.connect, "named"), outcome(client.connect, "moved"), client.getpeername()
            served, peer = server.accept()
            yield peer, served.getsockname(), oct(os.stat("moved").st_mode)
            socket.send_fds(client, [b"."], [server.fileno()])
            yield socket.socket(fileno=socket.recv_fds(served, 1, 1)[1][0]).getsockname()
            yield outcome(socket.socket(AF_UNIX, socket.SOCK_SEQPACKET).connect, "moved")
            yield struct.unpack("3i", served.getsockopt(SOL_SOCKET, socket.SO_PEERCRED, 12))[1] == os.getuid()
        yield outcome(socket.socket(AF_UNIX).connect, "moved"), outcome(socket.socket(AF_UNIX).connect, ".")
        os.unlink("moved")
    with bound(name := b"\0" + os.urandom(8), AF_UNIX) as server:
        yield outcome(bound, name, AF_UNIX), server.getsockname() == name, len(bound("", AF_UNIX).getsockname())
        server.listen(0)
        first, second = (socket.socket(AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) for _ in range(2))
        yield outcome(first.connect, name), outcome(second.connect, name)
        second.setblocking(True)
        waiting = ThreadPoolExecutor().submit(second.connect, name)
        server.accept()
        yield waiting.result(60)
    first, second = socket.socketpair(type=socket.SOCK_DGRAM)
    yield first.send(b"a"), first.send(b"bc"), second.recv(9).decode(), second.recv(9).decode()


def servers():
    web = http.server.ThreadingHTTPServer((LOCAL, 0), http.server.SimpleHTTPRequestHandler)
    web.RequestHandlerClass.log_message = lambda *_: None
    threading.Thread(target=web.serve_forever, daemon=True).start()
    get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    yield [*{each.status for each in ThreadPoolExecutor(4).map(get, [f"http://{LOCAL}:{web.server_port}/"] * 8)}]

    async def echo(reader, writer):
        writer.write(await reader.read())
        await writer.drain()
        writer.close()

    async def ask():
        async with await asyncio.start_server(echo, LOCAL, 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(bytes(8 << 20))
            writer.write_eof()
            return len(await reader.read())

    yield asyncio.run(ask())
    with Listener() as listener:
        child = multiprocessing.get_context("fork").Process(target=lambda: Client(listener.address).send("child"))
        child.start()
        yield listener.accept().recv()


def endurance():
    """A server outlasts many sockets that were never used."""
    with socket.create_server((LOCAL, 0)) as server, socket.socket() as early:
        for _ in range(1500):
            socket.socket().close()
        early.connect(server.getsockname())
        yield server.accept()[1] == early.getsockname()


if __name__ == "__main__":
    topics = addresses, binding, connecting, options, unix, servers, endurance
    print(json.dumps({topic.__name__: [*topic()] for topic in topics}))
