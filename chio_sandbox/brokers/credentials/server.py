"""A connection to a credential's host: open its TLS, have each request admitted, and pass it on with the key."""

import contextlib
import socket
import ssl
import weakref
from functools import lru_cache, partial
from typing import Any

import h11

from chio_sandbox.brokers.credentials import admitting, certificates, git_push, keys, ranges, reading, ready_made, ssh
from chio_sandbox.brokers.credentials.credential import CertificateAuthority, Unlocked
from chio_sandbox.brokers.http import dialling, forwarding, http_server
from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.http.dialling import ProxyFailure
from chio_sandbox.brokers.http.forwarding import Body, Unanswered, Unreadable, Upstream
from chio_sandbox.brokers.http.http_server import Http
from chio_sandbox.brokers.http.redaction import Mask
from chio_sandbox.brokers.http.wire import BULK, Wire
from chio_sandbox.kernel import credentials, network
from chio_sandbox.kernel.calls import Refused
from chio_sandbox.kernel.receipts.canonical import Json

_TLS_HANDSHAKE = b"\x16"
# A cookie can be a login of its own, and a range or a character set could disguise an echo of the key.
_NOT_TO_SERVER = frozenset(b"host cookie range request-range accept-charset accept-encoding expect".split())
_NOT_TO_WORKER = frozenset(b"set-cookie set-cookie2 alt-svc".split())
_MAX_REPOSITORIES, _MAX_EARLIER_KEYS = 4096, 3


class CredentialBroker:
    def __init__(
        self,
        table: dict[str, Unlocked],
        authority: CertificateAuthority,
        context: BrokerContext[Any],
        resolve: dialling.Resolver,
    ) -> None:
        self.credentials, self._authority = table, authority
        self.kernel, self._launcher = context.kernel, next(iter(context.sockets.get("ssh", ())), None)
        self._reach = partial(dialling.reach, environ=context.environ, resolve=resolve)
        # Once it has freed so large a block, glibc keeps a stream's buffers, and doesn't fault them in for each piece.
        bytes(16 * BULK)
        self.repositories: dict[tuple[str, int, str], None] = {}  # where a server has offered git's fetch
        self._sent: dict[str, tuple[str, ...]] = {}  # each credential's latest keys
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._server_names: weakref.WeakKeyDictionary[object, str | None] = weakref.WeakKeyDictionary()

    def claims(self, host: str, port: int | None = None) -> bool:
        return bool(self._those_for(host, port) or (host == ssh.TUNNEL_HOST and self._launcher))

    async def serve(self, connection: socket.socket, opening: bytes, host: str, port: int) -> None:
        """`opening` is what has been read from the connection so far."""
        if host == ssh.TUNNEL_HOST and self._launcher:
            return await ssh.serve(Wire(connection, opening), self.credentials, self.kernel, self._launcher)
        opening = opening or await http_server.receive(connection)
        client = Http(connection, opening=opening)
        known = self._those_for(host, port)
        if host in network.LOCALHOST:  # the server's certificate is for the spelling that the settings have
            host = network.split_target(known[0].settings.rules.target_for(host, port) or host)[0]
        visit = _Visit(self, client, host, port, known)
        try:
            if opening.startswith(_TLS_HANDSHAKE):
                await client.wire.start_tls(self._context_for(host))
                visit.server_name = self._server_names.get(client.wire.tls)
            while await visit.take_request():
                client.start_next()
            await client.wire.end()
        except ssl.SSLError as error:
            if "ALERT" in (error.reason or "") or error.reason == "DECRYPTION_FAILED_OR_BAD_RECORD_MAC":
                await visit.refuse("a program does not trust this run's certificates; point it at $SSL_CERT_FILE")
        finally:
            for upstream in visit.upstreams.values():
                upstream.close()

    async def connect(self, host: str, port: int, credential: Unlocked, is_tls: bool) -> Http:
        try:
            server = Http(await self._reach(host, port), h11.CLIENT)
        except ProxyFailure as failure:
            target = network.show_target(host, port)
            raise ProxyFailure(502, f"can't connect to {target} ({failure}); check that it is up") from None
        return await forwarding.secured(server, host, credential.trusted) if is_tls else server

    def keys_to_hide(self, credential: Unlocked) -> tuple[str, ...]:
        """After a renewal, a server may still show an earlier one."""
        name = credential.settings.name
        self._sent[name] = (*dict.fromkeys((credential.key, *self._sent.get(name, ()))),)[: 1 + _MAX_EARLIER_KEYS]
        return self._sent[name]

    def _those_for(self, host: str, port: int | None) -> list[Unlocked]:
        return [each for each in self.credentials.values() if each.settings.rules.target_for(host, port)]

    def _context_for(self, host: str) -> ssl.SSLContext:
        if host not in self._contexts:
            if len(self._contexts) > 100:  # a wildcard covers any number
                self._contexts.clear()
            context = self._contexts[host] = certificates.server_context(self._authority, host)
            context.sni_callback = lambda tls, name, _: self._server_names.__setitem__(tls, name)
        return self._contexts[host]


class _Visit:
    """One connection of the worker's."""

    def __init__(self, broker: CredentialBroker, client: Http, host: str, port: int, known: list[Unlocked]) -> None:
        self._broker, self._client, self._host, self._port, self._known = broker, client, host, port, known
        self._credential = known[0]
        self._asked: Json = {"host": host, "port": port}
        self._range: ranges.Range | None = None
        self.server_name: str | None = None
        self.upstreams: dict[str, Upstream] = {}

    async def take_request(self) -> bool:
        """Whether the connection can take another."""
        client, self._asked = self._client, {"host": self._host, "port": self._port}
        body = Body(client)
        try:
            try:
                try:
                    if not (request := await client.request()):
                        return False
                except TimeoutError:
                    return False
                except h11.RemoteProtocolError:
                    raise Unreadable("a credential's host takes only HTTP/1.1 requests, and is no tunnel") from None
                await self._pass_on(request, body)
            except Unreadable as fault:
                await self._admit(str(fault))
        except Refused as refused:
            await self._tell_refusal(body, f"chio-run: {refused}")
        except ProxyFailure as failure:
            self._broker.kernel.notify(f"the credential {self._credential.settings.name}: {failure}")
            await self._tell(failure.status, f"chio-run: {failure}")
        return client.is_reusable

    async def refuse(self, defect: str) -> None:
        with contextlib.suppress(Refused):
            await self._admit(defect)

    async def _pass_on(self, request: h11.Request, body: Body) -> None:
        asked, client, host, port = self._asked, self._client, self._host, self._port
        is_tls = client.wire.tls is not None
        usual_port = credentials.HTTPS_PORT if is_tls else 80
        if query := reading.read_head(request, asked, usual_port):
            asked["query_hash"] = self._broker.kernel.salted_hash(query.encode())
        if self.server_name and not reading.names(self.server_name, host, port, port):
            raise Unreadable("the TLS handshake names another host than its connection; correct the client")
        if not (is_tls or host in network.LOCALHOST or (network.is_address(host) and host.startswith("127."))):
            raise Unreadable("the key would cross the network in the clear; use https")
        is_fetching = asked.get("git") == credentials.FETCH and request.method == b"POST"
        if is_fetching and self._repository() not in self._broker.repositories:
            del asked["git"]  # many servers ignore a path's end, so elsewhere this would be a POST to anything
        await reading.read_body(request, asked, body)
        known = [self._broker.credentials.get(each.settings.name, each) for each in self._known]  # as last renewed
        named = [each for each in known if keys.is_named_in(request, each)]
        credential = self._credential = admitting.best_match(named or known, asked, self._broker.kernel)
        await self._admit()

        name, authority = credential.settings.name, network.show_target(host, None if port == usual_port else port)
        headers = [(b"Host", authority.encode()), *body.headers(request, _NOT_TO_SERVER)]
        self._range = ranges.wanted_by(request, self._mask(is_described=True).longest)
        headers += [(b"Range", self._range.widened)] if self._range else []
        takes_gzip = "gzip" in forwarding.value_of(request, b"accept-encoding") and not self._range
        headers.append((b"Accept-Encoding", b"gzip" if takes_gzip else b"identity"))
        if asked.get("websocket"):
            headers = forwarding.asking_for_websocket(headers)
        headers = keys.with_key(headers, credential, "git" in asked)
        head = h11.Request(method=request.method, target=asked["path"] + query, headers=headers)
        if name not in self.upstreams:
            self.upstreams[name] = Upstream(partial(self._broker.connect, host, port, credential, is_tls))
        server = None
        try:
            async with self.upstreams[name].connection() as server:
                status = await forwarding.exchange(server, head, body, self._relay, client)
            # A server that had no use for the body may read it as the start of the next request, which has the key.
            if forwarding.has_body(head) and (status >= 300 or request.method not in (b"POST", b"PUT", b"PATCH")):
                self.upstreams[name].close()
        except ssl.SSLCertVerificationError as error:
            raise ProxyFailure(502, f"{authority} is not trusted ({error.verify_message}); set ca_file") from None
        except Unanswered:
            if server and server.is_reused:
                raise ConnectionAbortedError from None  # it closed just as we used it, and clients retry that
            raise ProxyFailure(502, f"{authority} did not answer in HTTP; check the scheme and the port") from None

    async def _relay(self, server: Http, head: h11.Response | h11.InformationalResponse) -> int:
        name, repositories = self._credential.settings.name, self._broker.repositories
        status, kind = head.status_code, forwarding.value_of(head, b"content-type")
        if status == 401:
            cure = f"renew its key with: chioctl allow last --credential {name}/{credentials.tool_of(self._asked)}"
            self._broker.kernel.notify(f"{self._host} does not accept the credential {name}; {cure}")
        if self._asked.get("git") and kind.startswith(f"application/x-{credentials.FETCH}-advertisement"):
            repositories[self._repository()] = repositories.pop(self._repository(), None)
            if len(repositories) > _MAX_REPOSITORIES:
                del repositories[next(iter(repositories))]
        is_partial = status == 206 or (status != 416 and forwarding.value_of(head, b"content-range"))
        head, part = ranges.trimmed(head, self._range) if self._range and is_partial else (head, None)
        mask = self._mask(is_described="json" in kind)
        await forwarding.relay(server, head, self._client, mask, _NOT_TO_WORKER, keeps_alive=True, part=part)
        return status

    def _mask(self, is_described: bool) -> Mask:
        has_tokens = is_described and self._credential.settings.like in ready_made.FORGES
        return _mask(*self._broker.keys_to_hide(self._credential), fields=ready_made.TOKEN_FIELDS if has_tokens else ())

    def _repository(self) -> tuple[str, int, str]:
        return self._host, self._port, credentials.repository_of(self._asked["path"])

    async def _admit(self, defect: str | None = None) -> None:
        name = self._credential.settings.name
        await admitting.admit(self._broker.kernel, name, self._asked, self._client.connection, defect)

    async def _tell_refusal(self, body: Body, line: str) -> None:
        if not self._asked.get("refs"):
            return await self._tell(403, line)
        report = git_push.refusal(body, self._asked, line)
        while await self._client.next_of_body():  # git reads no answer until it has sent its pack
            pass
        return await self._client.reply(200, report, ("Content-Type", f"application/x-{credentials.PUSH}-result"))

    async def _tell(self, status: int, line: str) -> None:
        if self._client.state.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError
        await self._client.explain(status, line)


_mask = lru_cache(Mask)
