"""The one place where a route's key is used: it goes to that route's own address, and never comes back."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar
from urllib.parse import quote, urlsplit

import h11

from chio_sandbox import __version__
from chio_sandbox.brokers.http import forwarding
from chio_sandbox.brokers.http.forwarding import Body, Head
from chio_sandbox.brokers.http.http_server import Http
from chio_sandbox.brokers.http.redaction import SHORTEST_SECRET, Redactor, SplitSecret
from chio_sandbox.brokers.models.endpoints import Endpoint
from chio_sandbox.brokers.models.routes import Route, key_of

Headers = list[tuple[str, str]]
_Result = TypeVar("_Result")

_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}
# Lists of what passes, since gateways have headers of their own that choose the account or the next host.
_TO_PROVIDER = re.compile(
    r"accept|user-agent|anthropic-(version|beta|dangerous-direct-browser-access)|openai-beta|originator|x-app"
    r"|(session|thread)[-_]id|x-client-request-id|x-openai-subagent|x-(stainless|claude-code|openai-internal)-[a-z0-9-]+"
    r"|x-codex-(?!exclude)[a-z0-9-]+",  # those ask for fields to be left out of the reply, and we bill by its fields
    re.IGNORECASE,
)
_TRACING = re.compile(  # those of them that say nothing about how to read the request
    r"accept|(session|thread)[-_]id|x-client-request-id|x-(stainless|claude-code)-.*|x-codex-(turn|window)-.*",
    re.IGNORECASE,
)
_TO_WORKER = re.compile(
    r"content-type|(x-)?request-id|retry-after(-ms)?|x-should-retry|openai-(model|processing-ms|version)"
    r"|(anthropic-ratelimit|x-ratelimit|x-codex)-[a-z0-9-]+",
    re.IGNORECASE,
)


class Provider:
    def __init__(self, route: Route, environ: Mapping[str, str]) -> None:
        self.route, self._url = route, urlsplit(route.base_url)
        self.upstream = forwarding.Upstream(lambda: forwarding.connect(route.base_url, environ, route.timeout))
        key = key_of(route, environ)
        self._headers = {"content-type": "application/json", "accept-encoding": "identity"}
        if key:
            self._headers |= (
                {name: key} if (name := _KEY_HEADERS.get(route.api)) else {"authorization": f"Bearer {key}"}
            )
        self._secret = key if len(key) >= SHORTEST_SECRET else ""
        self.redactor = Redactor([self._secret])

    async def ask(
        self,
        endpoint: Endpoint,
        is_beta: bool,
        headers: Headers,
        body: bytes,
        take: Callable[[Http, Head], Awaitable[_Result]],
    ) -> _Result:
        """Raises ProxyFailure if nothing was sent."""
        passed = _passed(headers)
        if "user-agent" not in dict(passed):
            passed.append(("user-agent", f"chio-sandbox/{__version__}"))
        if body or endpoint.method == "POST":
            passed.append(("content-length", str(len(body))))
        target = quote(self._url.path, safe="/%:@") + endpoint.path + ("?beta=true" if is_beta else "")
        async with self.upstream.connection() as server:
            passed += [("host", self._url.netloc.encode("idna").decode()), *self._headers.items()]
            request = h11.Request(method=endpoint.method, target=target, headers=passed)
            return await forwarding.exchange(server, request, Body(None, body), take)

    def split_key(self) -> SplitSecret:
        return SplitSecret(self._secret)

    def headers_for_worker(self, reply: Head) -> Headers:
        received = ((name.decode(), value.decode("latin-1")) for name, value in reply.headers)
        return [
            (name.lower(), self.redactor.text(value))
            for name, value in received
            if _TO_WORKER.fullmatch(name) and _is_plain(value) and self.redactor.text(name) == name
        ]


def steering(headers: Headers) -> Headers:
    """The headers that reach the provider, and could change its count of a request."""
    chosen = (header for header in _passed(headers) if not _TRACING.fullmatch(header[0]))
    return sorted(chosen, key=lambda header: header[0])


def _passed(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if _TO_PROVIDER.fullmatch(name) and _is_plain(value)]


def _is_plain(value: str) -> bool:
    return value.isascii() and value.isprintable()
