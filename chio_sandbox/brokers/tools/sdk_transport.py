"""The MCP SDK takes an httpx2 client. This has it send by `forwarding.py`, and open no connection of its own."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial

import h11
import httpx2

from chio_sandbox.brokers.http import forwarding
from chio_sandbox.brokers.http.dialling import ProxyFailure
from chio_sandbox.brokers.http.forwarding import Body, Head, Upstream
from chio_sandbox.brokers.http.http_server import Http


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._upstreams: dict[str, Upstream] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        async def take(server: Http, head: Head) -> Head:
            return head

        url, body = request.url, Body(None, await request.aread())
        origin = f"{url.scheme}://{url.netloc.decode()}"
        upstream = self._upstreams.setdefault(origin, Upstream(partial(forwarding.connect, origin, self._environ)))
        with _as_the_sdk_expects():
            async with contextlib.AsyncExitStack() as in_use:
                server = await in_use.enter_async_context(upstream.connection())
                sent = h11.Request(method=request.method, target=url.raw_path, headers=request.headers.raw)
                head = await forwarding.exchange(server, sent, body, take)
                stream = _Stream(server, in_use.pop_all())
        return httpx2.Response(head.status_code, headers=head.headers.raw_items(), stream=stream)

    async def aclose(self) -> None:
        for upstream in self._upstreams.values():
            upstream.close()


class _Stream(httpx2.AsyncByteStream):
    def __init__(self, server: Http, in_use: contextlib.AsyncExitStack) -> None:
        self._server, self._in_use = server, in_use

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _as_the_sdk_expects():
            while piece := await self._server.next_of_body():
                yield piece

    async def aclose(self) -> None:
        await self._in_use.aclose()


@contextlib.contextmanager
def _as_the_sdk_expects() -> Iterator[None]:
    try:
        yield
    except ProxyFailure as failure:
        raise httpx2.ConnectError(str(failure)) from None
    except (OSError, h11.ProtocolError, forwarding.Unanswered):  # their text may quote a header
        raise httpx2.ReadError("it gave no whole answer in HTTP") from None
