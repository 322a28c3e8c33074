"""The network broker's protocol. Names come from a fake resolver, and lead only to servers started here."""

import contextlib
import hashlib
import os
import socket
import ssl
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chio_sandbox.brokers.http import dialling, host_proxy, host_roots
from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.net import server, tls
from chio_sandbox.brokers.net.variables import NetSettings
from chio_sandbox.errors import StateError
from support import loopback
from support.lone_broker import SECONDS, RecordingKernel, listener, serving, until
from support.loopback import REMOTE, read_all, read_head

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: keep-alive\r\n\r\nok"


class Proxy:
    def __init__(self):
        self.listener, self.looked_up, self.environ = listener(), [], {}
        self.names = {"good.test": [REMOTE], "also.test": [REMOTE], "evil.test": [REMOTE]}
        self.granted = {"good.test", "also.test", "gone.test", "localhost", REMOTE, "127.0.0.3"}
        self.kernel = RecordingKernel(self._objection)

    def _objection(self, call):
        host, address = call.parameters["host"], call.parameters.get("address")
        if host not in self.granted:
            return "outside the grant"
        return None if address in (None, *self.granted) or host == "localhost" else f"{address} is not public"

    async def resolve(self, host):
        self.looked_up.append(host)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return self.names[host]

    def serve(self):
        return server.serve(
            BrokerContext({"proxy": [self.listener]}, NetSettings(), self.environ, self.kernel), self.resolve
        )

    def send(self, request):
        connection = socket.create_connection(self.listener.getsockname(), SECONDS)
        connection.sendall(request.encode("latin-1"))
        return connection

    def ask(self, request):
        with self.send(request) as connection:
            return read_all(connection).decode()

    def tunnel(self, target):
        connection = self.send(f"CONNECT {target} HTTP/1.1\r\nHost: x\r\n\r\n")
        assert read_head(connection).startswith(b"HTTP/1.1 200 ")
        return connection

    def receipts(self):
        return [
            (verdict, call.parameters["host"], call.parameters.get("address")) for verdict, call in self.kernel.receipts
        ]


@pytest.fixture
def proxy():
    made = Proxy()
    with made.listener, serving(made.serve()) as made.stop:
        yield made


@pytest.fixture
def echo():
    with loopback.tcp(loopback.echo) as running:
        yield running


@pytest.fixture
def web():
    """Answers at once, and then records all that it is sent."""

    def talk(connection):
        head = read_head(connection)
        connection.sendall(OK)
        running.heard.append((head + read_all(connection)).decode())

    with loopback.tcp(talk) as running:
        running.heard = []
        yield running


def test_a_tunnel_has_one_look_up_and_one_receipt_and_passes_a_half_close(proxy):
    content = os.urandom(3 << 20)
    with loopback.tcp(lambda c: c.sendall(hashlib.sha256(read_all(c)).digest())) as summing:
        with proxy.tunnel(f"GOOD.test.:{summing.port}") as tunnel:
            tunnel.sendall(b"data" + content)
            tunnel.shutdown(socket.SHUT_WR)
            assert read_all(tunnel) == hashlib.sha256(b"data" + content).digest()

        assert proxy.looked_up == ["good.test"]
        parameters = {"host": "good.test", "port": summing.port, "address": REMOTE}
        assert [(verdict, call.parameters) for verdict, call in proxy.kernel.receipts] == [("allow", parameters)]


def test_a_server_can_speak_first_and_stop_first(proxy):
    heard = []

    def talk(connection):
        connection.sendall(b"hello")
        connection.shutdown(socket.SHUT_WR)
        heard.append(read_all(connection))

    with loopback.tcp(talk) as greeter, proxy.tunnel(f"good.test:{greeter.port}") as tunnel:
        assert read_all(tunnel) == b"hello"
        tunnel.sendall(b"late")
        tunnel.shutdown(socket.SHUT_WR)
        assert until(lambda: heard) == [b"late"]


def test_bytes_sent_with_the_connect_arrive(proxy, echo):
    with proxy.send(f"CONNECT good.test:{echo.port} HTTP/1.0\r\n\r\nearly") as connection:
        connection.shutdown(socket.SHUT_WR)
        assert read_all(connection).endswith(b"\r\n\r\nearly")


def test_a_host_outside_the_grant_is_never_resolved_and_the_refusal_names_the_flag(proxy, echo):
    for request in (f"CONNECT evil.test:{echo.port}", f"GET http://evil.test:{echo.port}/"):
        status, *_, body = proxy.ask(f"{request} HTTP/1.1\r\nHost: good.test\r\n\r\n").splitlines()
        assert status == f"HTTP/1.1 403 {body}"
        flag = f"--net evil.test:{echo.port}"
        assert body.endswith(f"grant; permit with {flag}, or ask the user to run: chioctl allow last {flag}")

    assert (proxy.looked_up, echo.connections) == ([], 0)
    assert proxy.receipts() == [("deny", "evil.test", None)] * 2


def test_an_address_that_is_refused_is_not_dialled_and_the_refusal_names_it(proxy, echo):
    proxy.granted.remove(REMOTE)

    assert f"--net {REMOTE}:{echo.port}\r\n" in proxy.ask(f"CONNECT good.test:{echo.port} HTTP/1.0\r\n\r\n")
    assert (proxy.receipts(), echo.connections) == ([("deny", "good.test", REMOTE)], 0)


def test_a_name_that_does_not_resolve_leaves_one_receipt(proxy):
    assert "502 chio-run: gone.test can't be resolved" in proxy.ask("CONNECT gone.test:443 HTTP/1.0\r\n\r\n")
    assert proxy.receipts() == [("deny", "gone.test", None)]


def test_each_address_tried_has_a_receipt_and_a_dead_one_goes_last(proxy):
    proxy.names["good.test"] = [REMOTE, "127.0.0.3"]
    with loopback.tcp(loopback.echo, address="127.0.0.3") as second, socket.socket() as deaf:
        deaf.bind((REMOTE, second.port))
        for _ in range(2):
            proxy.tunnel(f"good.test:{second.port}").close()
        assert "502 chio-run: can't connect" in proxy.ask(f"CONNECT {REMOTE}:{second.port} HTTP/1.0\r\n\r\n")

    assert [address for _, _, address in proxy.receipts()] == [REMOTE, "127.0.0.3", "127.0.0.3", REMOTE]


def test_public_addresses_come_first_and_the_families_take_turns():
    def order(*addresses):
        return dialling.in_order("a.example", [*addresses], lambda address: False)

    assert order("10.0.0.1", "2606::2", "2606::1", "8.8.8.8") == ["2606::2", "8.8.8.8", "2606::1"]
    assert order("fd00::1", "10.0.0.2", "10.0.0.1")[0] == order("10.0.0.1", "fd00::1", "10.0.0.2")[0] == "10.0.0.1"


def test_odd_spellings_and_bad_requests_get_a_reason_and_a_receipt(proxy, echo):
    hosts = ["2130706434", "0x7f.0.0.2", "0177.0.0.2", "127.2", "x:hunter2@good.test", "[::ffff:127.0.0.2%25lo]"]
    requests = [f"CONNECT {host}:{echo.port} HTTP/1.0\r\n\r\n" for host in (*hosts, "*.test", "good.test..", "\xe9")]
    requests += [f"GET http://{host}:{echo.port}/ HTTP/1.0\r\n\r\n" for host in (*hosts, "good.test\\@evil.test")]
    requests += ["GET / HTTP/1.0\r\n\r\n", f"GET https://good.test:{echo.port}/ HTTP/1.0\r\n\r\n", "\x16\x03\x01\x00"]
    requests += [f"GET http://good.test:{echo.port}/ HTTP/1.0\r\nX: {'x' * 200_000}\r\n\r\n"]

    assert {proxy.ask(request)[:22] for request in requests} == {"HTTP/1.1 400 chio-run:", "HTTP/1.1 431 chio-run:"}
    assert [verdict for verdict, _, _ in proxy.receipts()] == ["deny"] * len(requests)
    assert (proxy.looked_up, echo.connections) == ([], 0)
    assert "hunter2" not in repr(proxy.kernel.receipts)


def test_plain_http_carries_one_request_to_the_admitted_host(proxy, web):
    first = f"GET http://good.test:{web.port}?a=b HTTP/1.1\r\nHost: evil.test\r\nProxy-Authorization: x\r\n"
    first += "Connection: keep-alive, Hop\r\nHop: 1\r\nUpgrade: h2c\r\nKept: 1\r\n\r\n"

    answer = proxy.ask(f"{first}GET http://evil.test:{web.port}/ HTTP/1.1\r\nHost: evil.test\r\n\r\n")

    assert answer == "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok"
    sent = f"GET /?a=b HTTP/1.1\r\nHost: good.test:{web.port}\r\nKept: 1\r\nConnection: close\r\n\r\n"
    assert until(lambda: web.heard) == [sent]
    assert proxy.receipts() == [("allow", "good.test", REMOTE)]


def test_a_body_has_one_framing_and_may_wait_for_continue(proxy):
    heard = []

    def talk(connection):
        heard.append(read_head(connection))
        connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        heard.append(read_head(connection))
        connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nuntil the end")

    framing = "Content-Length: 1\r\nTransfer-Encoding: chunked\r\nConnection: transfer-encoding\r\nExpect: 100-continue"
    with (
        loopback.tcp(talk) as web,
        proxy.send(f"POST http://good.test:{web.port}/ HTTP/1.1\r\nHost: x\r\n{framing}\r\n\r\n") as connection,
    ):
        assert read_head(connection).startswith(b"HTTP/1.1 100")
        connection.sendall(b"4;odd\r\nbody\r\n0\r\n\r\n")
        assert read_all(connection).endswith(b"until the end\r\n0\r\n\r\n")

    assert b"Content-Length" not in heard[0]
    assert heard[1] == b"4\r\nbody\r\n0\r\n\r\n"


def test_a_host_far_too_long_is_refused_before_it_is_taken_apart(proxy):
    assert "400 chio-run: the host's name is too long" in proxy.ask(f"CONNECT [{':' * 60_000} HTTP/1.0\r\n\r\n")
    assert proxy.receipts() == [("deny", "", None)]


def test_a_broken_response_reaches_the_client_as_a_failure(proxy):
    """Garbage becomes a 502, and a truncated body becomes a reset."""

    def answering(answer):
        with loopback.tcp(lambda c: read_head(c) and c.sendall(answer)) as web:
            return proxy.ask(f"GET http://good.test:{web.port}/ HTTP/1.0\r\n\r\n")

    assert "502 chio-run: good.test" in answering(b"SSH-2.0\r\n\r\n")
    with pytest.raises(ConnectionResetError):
        answering(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n")


def hello(name):
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    return outgoing.read()


def in_records(opening, size):
    parts = [opening[start : start + size] for start in range(5, len(opening), size)]
    return b"".join(opening[:3] + len(part).to_bytes(2) + part for part in parts)


def test_tls_for_another_name_passes_only_if_that_is_granted_too(proxy, echo):
    def passes(opening, host="good.test"):
        with proxy.tunnel(f"{host}:{echo.port}") as tunnel, contextlib.suppress(ConnectionError):
            tunnel.sendall(opening[:9])
            tunnel.sendall(opening[9:])
            return tunnel.makefile("rb").read(len(opening)) == opening
        return False

    assert passes(hello("good.test")) and passes(in_records(hello("also.test"), 50))
    assert passes(hello("evil.test"), REMOTE)
    assert not passes(hello("evil.test")) and not passes(in_records(hello("evil.test"), 50))
    assert not passes(b"\x15\x03\x01\x00\x02\x01\x5a" + hello("evil.test"))
    assert [host for verdict, host, _ in proxy.receipts() if verdict == "deny"] == ["evil.test"] * 2 + ["good.test"]
    assert ("allow", "also.test") in [each[:2] for each in proxy.receipts()], "which spends a grant for one call"


HELLO = hello("a.test")


@given(st.integers(0, len(HELLO) - 1), st.binary(min_size=1, max_size=3))
def test_a_malformed_tls_hello_raises_only_the_expected_errors(position, damage):
    """A truncated one always raises Incomplete."""
    with pytest.raises(tls.Incomplete):
        tls.server_names(HELLO[: position or 1])
    with contextlib.suppress(tls.Incomplete, ValueError):
        tls.server_names(HELLO[:position] + damage + HELLO[position + len(damage) :])


def test_a_client_that_leaves_abandons_its_parked_call(proxy, echo):
    proxy.kernel.parks = lambda call: True
    with proxy.send(f"CONNECT good.test:{echo.port} HTTP/1.0\r\n\r\n"):
        until(lambda: proxy.kernel.parked)

    until(lambda: proxy.kernel.abandoned)
    assert echo.connections == 0


def test_the_end_of_the_grant_resets_both_ends_of_a_tunnel(proxy):
    reset = threading.Event()

    def talk(connection):
        with pytest.raises(ConnectionResetError):
            loopback.echo(connection)
        reset.set()

    with loopback.tcp(talk) as far, proxy.tunnel(f"good.test:{far.port}") as tunnel:
        proxy.stop()
        with pytest.raises(ConnectionResetError):
            tunnel.recv(1)
        assert reset.wait(SECONDS)


def test_a_receipt_that_cannot_be_written_stops_the_broker_before_any_dial(proxy, echo):
    def fail(call):
        raise StateError("the disk is full")

    proxy.kernel.parks = fail
    with pytest.raises(ConnectionResetError):
        proxy.ask(f"CONNECT good.test:{echo.port} HTTP/1.0\r\n\r\n")

    with pytest.raises(StateError):
        proxy.stop(by_itself=True)
    assert echo.connections == 0


def test_connections_beyond_the_bound_wait_their_turn(monkeypatch, echo):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 2)
    proxy, target = Proxy(), f"good.test:{echo.port}"
    with proxy.listener, serving(proxy.serve()):
        first, second = proxy.tunnel(target), proxy.tunnel(target)
        with second, proxy.send(f"CONNECT {target} HTTP/1.0\r\n\r\n") as third:
            for _ in range(20):
                second.sendall(b"x")
                assert second.recv(1) == b"x"
            assert len(proxy.receipts()) == 2
            first.close()
            assert read_head(third).startswith(b"HTTP/1.1 200")


def test_a_head_is_parsed_up_to_its_limit_and_no_further(proxy):
    def status(size):
        return proxy.ask("GET http://evil.test/ HTTP/1.0\r\nA: ".ljust(size - 4, "a") + "\r\n\r\n").split()[1]

    assert (status(64 << 10), status((64 << 10) + 1)) == ("403", "431")


@pytest.mark.parametrize("blanks", [" " * 60_000, "\r\n " * 10_000], ids=["spaces", "folded lines"])
def test_a_long_run_of_blanks_in_a_head_is_refused(proxy, blanks):
    assert "not a sound HTTP request" in proxy.ask(f"GET http://evil.test/ HTTP/1.0\r\nA:{blanks}b\r\n\r\n")


def test_a_long_run_of_blanks_passes_in_a_body_and_in_a_tunnel(proxy, echo):
    body = b"a" + b" " * 20_000 + b"b"
    chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    with loopback.tcp(lambda c: read_head(c) and c.sendall(chunked)) as web:
        assert proxy.ask(f"GET http://good.test:{web.port}/ HTTP/1.0\r\n\r\n").endswith(f"\r\n\r\n{body.decode()}")
    with proxy.send(f"CONNECT good.test:{echo.port} HTTP/1.0\r\n\r\n{body.decode()}") as tunnel:
        assert read_head(tunnel).startswith(b"HTTP/1.1 200 ")
        tunnel.shutdown(socket.SHUT_WR)
        assert read_all(tunnel) == body


def test_a_close_after_the_grant_has_ended_reaches_the_server_as_a_reset(proxy):
    endings = []

    def talk(connection):
        try:
            endings.append(read_all(connection))
        except ConnectionResetError:
            endings.append("reset")

    with loopback.tcp(talk) as far, proxy.tunnel(f"{REMOTE}:{far.port}") as tunnel:
        proxy.kernel.has_ended = lambda: True
        tunnel.shutdown(socket.SHUT_WR)
        assert until(lambda: endings) == ["reset"]


def test_a_connection_that_is_cut_has_its_byte_counts(proxy, echo):
    with proxy.tunnel(f"good.test:{echo.port}") as tunnel:
        tunnel.sendall(b"12345")
        assert tunnel.recv(5, socket.MSG_WAITALL) == b"12345"
        proxy.stop()
    assert proxy.kernel.counts == [("good.test", 5, 5)]


LOGIN = "Proxy-Authorization: Basic bWU6cEBzcw=="


@pytest.fixture
def corporate(proxy):
    """It answers each request with the next of `answers`, and then echoes."""

    def talk(connection):
        running.heard.append(head := read_head(connection).decode())
        connection.sendall(running.answers.pop(0).replace("HEAD", head).encode())
        if head.startswith("CONNECT"):
            loopback.echo(connection)

    with loopback.tcp(talk, address="127.0.0.1") as running:
        running.heard = []
        proxy.environ |= dict.fromkeys(("HTTPS_PROXY", "http_proxy"), f"http://me:p%40ss@localhost:{running.port}")
        yield running


@pytest.mark.parametrize(
    ("name", "statuses", "targets"),
    [
        ("good.test", [200], [REMOTE]),
        ("good.test", [403, 200], [REMOTE, "good.test"]),
        ("gone.test", [200], ["gone.test"]),
    ],
    ids=["the checked address", "a proxy that takes only names", "a name that only the proxy knows"],
)
def test_the_hosts_proxy_carries_a_tunnel(proxy, corporate, name, statuses, targets):
    corporate.answers = [f"HTTP/1.1 {status} Words\r\n\r\nbanner" for status in statuses]
    with proxy.tunnel(f"{name}:22") as tunnel:
        tunnel.sendall(b"hello")
        tunnel.shutdown(socket.SHUT_WR)
        assert read_all(tunnel) == b"bannerhello"
    assert corporate.heard == [f"CONNECT {each}:22 HTTP/1.1\r\nHost: {each}:22\r\n{LOGIN}\r\n\r\n" for each in targets]
    assert proxy.receipts() == [("allow", name, REMOTE if each == REMOTE else None) for each in targets]
    assert {call.parameters["proxy"] for _, call in proxy.kernel.receipts} == {f"localhost:{corporate.port}"}
    assert until(lambda: proxy.kernel.counts) == [(name, 5, 11)]


def test_the_hosts_proxy_is_no_way_round_the_check_of_an_address(proxy, corporate):
    proxy.names["good.test"] = ["127.0.0.9"]
    assert "127.0.0.9 is not public" in proxy.ask("CONNECT good.test:443 HTTP/1.0\r\n\r\n")
    assert corporate.connections == 0


def test_plain_http_goes_to_the_hosts_proxy_whose_password_never_comes_back(proxy, corporate):
    corporate.answers = [OK.decode(), "HTTP/1.1 503 No\r\n\r\nHEAD", "HTTP/1.1 407 No\r\n\r\nHEAD"]
    assert proxy.ask("GET http://good.test/a HTTP/1.0\r\n\r\n").endswith("ok")
    assert corporate.heard == [
        f"GET http://good.test/a HTTP/1.1\r\nHost: good.test\r\n{LOGIN}\r\nConnection: close\r\n\r\n"
    ]

    asked = ("GET http://good.test/", "TRACE http://good.test/", "CONNECT good.test:443")
    answers = [proxy.ask(f"{each} HTTP/1.0\r\n\r\n") for each in asked]
    assert [answer.split()[1] for answer in answers] == ["503", "400", "502"]
    assert "wants a login" in answers[2]
    assert "Basic" not in "".join(answers)


def test_an_https_proxy_carries_a_tunnel_once_its_certificate_is_trusted(proxy, tmp_path, monkeypatch):
    def talk(connection):
        heard.append(read_head(connection).decode())
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\nbanner")
        loopback.echo(connection)

    heard, pem, data = [], loopback.certificate(tmp_path / "proxy.pem", "localhost"), bytes(range(256)) * 40_000
    with loopback.tcp(talk, address="127.0.0.1", certificate=pem) as running:
        proxy.environ["HTTPS_PROXY"] = f"https://me:p%40ss@localhost:{running.port}"
        assert "certificate is not valid" in proxy.ask("CONNECT good.test:22 HTTP/1.0\r\n\r\n") and not heard
        monkeypatch.setattr(host_roots, "client_context", lambda: ssl.create_default_context(cafile=pem))
        with proxy.tunnel("good.test:22") as tunnel:
            threading.Thread(target=tunnel.sendall, args=[data], daemon=True).start()
            with tunnel.makefile("rb") as echoed:
                assert echoed.read(6 + len(data)) == b"banner" + data
    assert LOGIN in heard[0]


@pytest.mark.parametrize("url", ["socks5://me:secret@a.invalid", "http://me:se/cret@a.invalid", "http://me:secret@[a"])
def test_a_proxy_setting_that_cannot_be_used_is_named_but_not_quoted(proxy, url):
    proxy.environ["https_proxy"] = url
    answer = proxy.ask("CONNECT good.test:443 HTTP/1.0\r\n\r\n")
    assert ("HTTPS_PROXY can't be used" in answer, "cret" in answer) == (True, False)


def test_no_proxy_takes_domains_addresses_ranges_and_ports():
    environ = {
        "HTTPS_PROXY": "proxy.invalid:3128",
        "no_proxy": "A.test, .b.test *.c.test,d.test:22,10.0.0.0/8,[fd00::1]",
    }
    direct = ["a.test", "x.a.test", "x.b.test", "x.c.test", "10.1.2.3", "fd00::1", "localhost", REMOTE]
    proxied = ["xa.test", "d.test", "11.0.0.1", "fd00::2"]
    assert [host for host in (*direct, *proxied) if host_proxy.proxy_for(host, 443, False, environ)] == proxied
    assert not host_proxy.proxy_for("d.test", 22, False, environ)
    assert not host_proxy.proxy_for("xa.test", 80, True, environ)
