"""From a host's name to a connection: check the name, resolve it once, admit an address, and dial that address."""

import asyncio
import contextlib
import errno
import os
import re
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import NoReturn
from weakref import WeakKeyDictionary

from chio_sandbox.brokers.http import host_proxy, http_server
from chio_sandbox.brokers.http.async_kernel import AsyncKernel
from chio_sandbox.brokers.http.counted import CountedSocket
from chio_sandbox.brokers.http.host_proxy import HostProxy
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import further, network
from chio_sandbox.kernel.calls import Call, Refused, Undecided
from chio_sandbox.kernel.scope import Scope

_POLL_SECONDS = 0.1
_MAX_LOOKUPS = 16
_MAX_ADDRESSES = 3
_MAX_REMEMBERED = 1024
_SECONDS_WITH_OTHERS_LEFT, _SECONDS_FOR_THE_LAST = 5, 30

Resolver = Callable[[str], Awaitable[list[str]]]  # gives at least one address, or raises OSError


class ProxyFailure(Exception):
    """What the worker is told."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def connect_call(host: str, port: int, address: str | None = None, defect: str | None = None) -> Call:
    return Call(
        "net", "connect", {"host": host, "port": port} | ({"address": address} if address else {}), defect=defect
    )


class Dialler:
    def __init__(self, kernel: AsyncKernel, resolve: Resolver, environ: Mapping[str, str]) -> None:
        """`environ` has the host's proxy variables."""
        self._kernel, self._resolve, self._environ = kernel, resolve, environ
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)
        self._dead: set[tuple[str, int]] = set()  # tried last, so that a broken route costs one wait and one receipt
        self._open: set[CountedSocket] = set()
        self._admitted: WeakKeyDictionary[asyncio.Task[object], Call] = WeakKeyDictionary()  # connected or not yet

    async def dial(self, host: str, port: int, client: socket.socket | None, is_plain: bool = False) -> CountedSocket:
        """`host` is in its normal form. Each address that is dialled has a receipt of its own.

        A wait for approval ends if `client` hangs up. With `is_plain`, the caller must check the result's `ends_at`.
        """
        await self.check(host, port, client)
        try:
            proxy = host_proxy.proxy_for(host, port, is_plain, self._environ)
        except InputError as error:
            await self.refuse(502, str(error), host, port)
        try:
            addresses = in_order(host, await self._addresses(host), lambda address: (address, port) in self._dead)
        except OSError as error:
            if not proxy:
                await self.refuse(502, f"{host} can't be resolved ({error.strerror}); check the name", host, port)
            return await self._through(proxy, host, port, None, client, is_plain)
        if proxy and not host_proxy.is_exempt(addresses[0], port, self._environ):
            return await self._through(proxy, host, port, addresses[0], client, is_plain)
        for address in addresses:
            await self.admit(call := connect_call(host, port, address), client)
            try:
                seconds = _SECONDS_FOR_THE_LAST if address == addresses[-1] else _SECONDS_WITH_OTHERS_LEFT
                connection = await _connect(address, port, seconds)
            except OSError as error:
                problem = _in_words(error)
                if len(self._dead) < _MAX_REMEMBERED:
                    self._dead.add((address, port))
            else:
                self._dead.discard((address, port))
                return self.counted(connection, call)
        raise ProxyFailure(502, f"can't connect to {network.show_target(host, port)} ({problem}); check that it is up")

    async def admit(self, call: Call, client: socket.socket | None) -> None:
        watching = [http_server.fail_on_hang_up(client, http_server.HALF_CLOSE_SECONDS)] if client else []
        try:
            await http_server.first_of(self._kernel.admit(call), *watching)
        except Refused as refused:
            raise _forbidden(refused, call) from None
        if carrying := asyncio.current_task():
            self._admitted[carrying] = call

    def counted(self, connection: socket.socket, call: Call) -> CountedSocket:
        """Closing it records the byte counts for `call`, which has been admitted."""

        def record(closed: CountedSocket) -> None:
            self._open.discard(closed)
            self._kernel.closed(call, closed.sent, closed.received)

        made = connection if isinstance(connection, CountedSocket) else CountedSocket(connection)
        made.on_close, made.sent, made.received = record, 0, 0
        self._open.add(made)
        return made

    def close(self) -> None:
        for connection in [*self._open]:
            connection.close()

    def cut_outside(self, scope: Scope) -> None:
        for carrying, call in self._admitted.items():
            if call.tool == "connect" and not further.covers(scope, call):
                carrying.cancel()

    async def check(self, host: str, port: int, client: socket.socket | None = None) -> None:
        """With --ask, it waits for the user's answer. A client that gives up first leaves a refusal."""
        call, waited = connect_call(host, port), 0.0
        while True:
            try:
                return self._kernel.check(call)
            except Refused as refused:
                raise _forbidden(refused, call) from None
            except Undecided:
                try:
                    await asyncio.sleep(_POLL_SECONDS)
                    if (
                        (waited := waited + _POLL_SECONDS) > http_server.HALF_CLOSE_SECONDS
                        and client
                        and http_server.has_hung_up(client)
                    ):
                        raise ConnectionAbortedError
                except (asyncio.CancelledError, ConnectionAbortedError):
                    with contextlib.suppress(Refused):
                        self._kernel.check(connect_call(host, port, defect="it was given up while it waited"))
                    raise

    async def refuse(self, status: int, defect: str, host: str = "", port: int = 0) -> NoReturn:
        with contextlib.suppress(Refused):
            await self._kernel.admit(connect_call(host, port, defect=defect))
        raise ProxyFailure(status, defect)

    async def _addresses(self, host: str) -> list[str]:
        async def resolve(name: str) -> list[str]:
            async with self._lookups:
                return await self._resolve(name)

        return await _addresses_of(host, resolve)

    async def _through(
        self, proxy: HostProxy, host: str, port: int, address: str | None, client: socket.socket | None, is_plain: bool
    ) -> CountedSocket:
        """The proxy is asked for the address that was checked. Many take only names, so then for the name."""
        for target in dict.fromkeys((address or host, host)):
            call = connect_call(host, port, address if target == address else None)
            call.parameters["proxy"] = str(proxy)
            await self.admit(call, client)
            try:
                with contextlib.ExitStack() as on_failure:
                    connection = on_failure.enter_context(await _connect_to_proxy(proxy, self._resolve))
                    status = 200 if is_plain else await _ask_for_tunnel(connection, proxy, target, port)
                    if status // 100 == 2:
                        on_failure.pop_all()
                        made = self.counted(connection, call)
                        made.ends_at = proxy if is_plain else None
                        return made
            except OSError as error:
                problem = f"can't be used ({_in_words(error)}); check that it is up"
                break
            if status == 407:
                problem = "wants a login; put it in HTTPS_PROXY, as http://USER:PASSWORD@HOST:PORT"
                break
            problem = f"answered {status}; if {host} needs no proxy, add it to NO_PROXY"
        return await self.refuse(502, f"the host's proxy {proxy} {problem}", host, port)


async def reach(host: str, port: int, environ: Mapping[str, str], resolve: Resolver) -> socket.socket:
    """For a request that the kernel has admitted, to a server that the user's settings name. No address is judged."""

    try:
        if not (proxy := host_proxy.proxy_for(host, port, False, environ)):
            return await _connect_to(host, port, resolve)
        with contextlib.ExitStack() as on_failure:
            connection = on_failure.enter_context(await _connect_to_proxy(proxy, resolve))
            if await _ask_for_tunnel(connection, proxy, host, port) // 100 == 2:
                on_failure.pop_all()
                return connection
        raise ProxyFailure(502, "HTTPS_PROXY gave no tunnel")
    except InputError as error:
        raise ProxyFailure(502, str(error)) from None
    except OSError as error:
        raise ProxyFailure(502, "HTTPS_PROXY gave no tunnel: " * bool(proxy) + _in_words(error)) from None


async def _connect_to_proxy(proxy: HostProxy, resolve: Resolver) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(CountedSocket(await _connect_to(proxy.host, proxy.port, resolve)))
        if proxy.is_tls:
            async with asyncio.timeout(_SECONDS_FOR_THE_LAST):
                await connection.start_tls(proxy.host)
        on_failure.pop_all()
        return connection


async def _connect_to(host: str, port: int, resolve: Resolver) -> socket.socket:
    *others, last = (await _addresses_of(host, resolve))[:_MAX_ADDRESSES]
    for address in others:
        with contextlib.suppress(OSError):
            return await _connect(address, port, _SECONDS_WITH_OTHERS_LEFT)
    return await _connect(last, port, _SECONDS_FOR_THE_LAST)


async def _addresses_of(host: str, resolve: Resolver) -> list[str]:
    return ["127.0.0.1", "::1"] if host == "localhost" else [host] if network.is_address(host) else await resolve(host)


async def _ask_for_tunnel(connection: socket.socket, proxy: HostProxy, host: str, port: int) -> int:
    """The proxy's status. Nothing past its answer is read, since a server may speak first."""
    target = network.show_target(host, port).encode()
    lines = (b"CONNECT %s HTTP/1.1" % target, *map(b": ".join, ((b"Host", target), *proxy.headers)))
    head = b""
    async with asyncio.timeout(_SECONDS_FOR_THE_LAST):
        await http_server.send(connection, b"\r\n".join(lines) + b"\r\n\r\n")
        while not head.endswith((b"\n\r\n", b"\n\n")) and len(head) < http_server.MAX_HEAD:
            if not (byte := await http_server.receive(connection, 1)):
                break
            head += byte
    if not (status := re.fullmatch(rb"HTTP/1\.[01] (\d{3}).*\n\r?\n", head, re.DOTALL)):
        raise OSError(errno.EPROTO, "")
    return int(status[1])


def _in_words(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return "its TLS or its certificate is not valid"
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "no answer"


def in_order(host: str, addresses: list[str], is_dead: Callable[[str], bool]) -> list[str]:
    """Those to try: public ones in the resolver's order, taking turns between IPv4 and IPv6, and then the rest.

    The rest are sorted, so that the address that a refusal asks for is the one that the next run tries.
    """
    ranks: dict[str, tuple[bool, bool, int]] = {}
    stable = sorted(addresses, key=lambda address: (":" in address, address))
    for address in (*filter(network.is_public, addresses), *stable):
        turn = sum((":" in other) == (":" in address) for other in ranks)
        ranks.setdefault(address, (network.needs_naming(host, address), is_dead(address), turn))
    return sorted(ranks, key=ranks.__getitem__)[:_MAX_ADDRESSES]


async def resolve_on_host(host: str) -> list[str]:
    """In a daemon thread: a look-up can't be interrupted, and the loop's executor would wait for it at the end."""
    loop = asyncio.get_running_loop()
    answers: asyncio.Queue[list[str] | OSError] = asyncio.Queue()

    def look_up() -> None:
        answer: list[str] | OSError
        try:
            found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
            answer = [network.normal_host(str(entry[4][0]).partition("%")[0]) for entry in found]
        except OSError as error:
            answer = error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(answers.put_nowait, answer)

    threading.Thread(target=look_up, daemon=True).start()
    if isinstance(answer := await answers.get(), OSError):
        raise answer
    return answer


async def _connect(address: str, port: int, seconds: float) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
        connection.setblocking(False)
        async with asyncio.timeout(seconds):
            await asyncio.get_running_loop().sock_connect(connection, (address, port))
        on_failure.pop_all()
        return connection


def _forbidden(refused: Refused, call: Call) -> ProxyFailure:
    """The name is checked first, so if an address is then outside the scope, that is what the grant lacks."""
    host, port = call.parameters["host"], call.parameters["port"]
    reason, missing = str(refused), call.parameters.get("address") or host
    if refused.refusal.term == "scope":
        target = network.show_target(missing, None if port in network.WEB_PORTS else port)
        flag = f"--net {target!r}" if ":" in missing else f"--net {target}"
        reason += f"; permit with {flag}, or ask the user to run: chioctl allow last {flag}"
    return ProxyFailure(403, f"refused {network.show_target(host, port)}: {reason}")
