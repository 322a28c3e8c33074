"""Model calls from real sandboxes, against the real ledger."""

import contextlib
import hmac
import json
import re
import select
import socket
import ssl
import threading
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from support import loopback
from support.model_bench import CLIENT, KEY, Raw, Say, ScriptedProvider, provider_of, rendered, settings, spent
from support.project import TIMEOUT, ok

STREAM = {"content-type": "text/event-stream"}


@pytest.fixture
def provider(project):
    with provider_of(project) as made:
        yield made


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


def settlements(project):
    asked = [receipt["action"]["parameters"] for receipt in project.receipts()]
    return [parameters for parameters in asked if parameters.get("op") == "settle"]


def issued(project, *arguments):
    return json.loads(ok(project.ctl(*arguments, "--json")).stdout)["id"]


@pytest.mark.thorough
def test_the_official_clients_work_unchanged_and_never_see_the_key(project, provider):
    provider.script = lambda asked: Say("one two", input_tokens=100, output_tokens=10)
    source = """
        import os, anthropic, openai

        gpt, claude = openai.OpenAI(), anthropic.Anthropic()
        ask = {"model": "m", "messages": [{"role": "user", "content": "A private question".title()}]}
        print(gpt.chat.completions.create(**ask).choices[0].message.content)
        print("".join(part.choices[0].delta.content or "" for part in gpt.chat.completions.create(**ask, stream=True)))
        print(gpt.responses.create(model="m", input="Hello").output_text)
        with gpt.responses.stream(model="m", input="Hello") as stream:
            print(stream.get_final_response().output_text)
        print(claude.messages.create(**ask, max_tokens=100).content[0].text)
        with claude.beta.messages.stream(**ask, max_tokens=100, betas=["a-flag"]) as stream:
            print("".join(stream.text_stream))
        print(claude.messages.count_tokens(**ask).input_tokens)
        for refused in (
            lambda: gpt.files.list(),
            lambda: claude.messages.create(**ask, max_tokens=9, tools=[{"type": "web_search_20250305", "name": "w"}]),
            lambda: gpt.responses.create(model="m", input="x" * 400_000),
        ):
            try:
                refused()
            except (openai.PermissionDeniedError, anthropic.PermissionDeniedError) as error:
                print(error.message)
        print(os.environ)
    """

    run = project.python(source, "--model", "gpt", "--model", "claude", "--budget", "1")

    assert run.returncode == 123, run.stderr
    *answers, listing, search, large, _ = run.stdout.splitlines()
    assert answers == [*["one two"] * 6, "100"]
    assert ("is not brokered" in listing, "web_search" in search, "budget" in large) == (True, True, True)
    assert spent(run) == 6 * Decimal("0.00045")
    assert [KEY in str(asked.headers) for asked in provider.asked] == [True] * 7
    kept = b"".join(file.read_bytes() for file in project.state.rglob("*") if file.is_file())
    assert KEY not in run.stdout + run.stderr
    assert (KEY.encode() in kept, b"Private Question" in kept, b"request_hash" in kept) == (False, False, True)
    ok(project.ctl("verify"))


@pytest.mark.thorough
def test_each_fault_gets_its_error_and_the_ledger_adds_up(each_user, gate):
    faults = {
        "hangs": lambda asked: gate.wait(TIMEOUT) and Say(),
        "cuts": lambda asked: Raw(rendered(asked, Say("a b")).chunks[:4], headers=STREAM, cut=True),
        "garbage": lambda asked: Raw([b"\xff<html>"]),
        "redirects": lambda asked: Raw([], 307, {"location": "/elsewhere"}),
        "echoes": lambda asked: Raw([asked.headers["authorization"].encode()], 401),
    }
    source = f"""{CLIENT}
    replies = [post(model=name, stream=True, max_output_tokens=1000) for name in {list(faults)}]
    print(json.dumps([*replies, post("not json"), post(" ", {{"content-length": str(1 << 30)}})]))
    """
    with provider_of(each_user, 'price = { input = 0, output = 100 }\ntimeout = "2s"') as provider:
        provider.script = lambda asked: faults[asked.body["model"]](asked)
        run = ok(each_user.python(source, "--model", "gpt", "--budget", "1"))

    statuses, bodies = zip(*json.loads(run.stdout), strict=True)
    assert statuses == (504, 200, 502, 502, 401, 400, 413)
    words = ("silent", "broke off", "not a JSON", "redirected", "Bearer [redacted]", "not a JSON", "over 32 MiB")
    assert [word for word, body in zip(words, bodies, strict=True) if word not in body] == []
    assert [Decimal(each["cost"]) for each in settlements(each_user)] == [Decimal("0.1")] * 3 + [0, 0]
    assert spent(run) == Decimal("0.3")
    assert "2 refused" in run.stderr
    assert "USD 0.30 of that is assumed, since the provider did not report the whole cost of 3 calls" in run.stderr


def test_the_key_goes_only_to_a_server_with_a_trusted_certificate(project):
    key, now = ed25519.Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=A test's provider")
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    made = made.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
    pem = made.sign(key, None).public_bytes(Encoding.PEM)
    pem = project.write("../tls.pem", pem + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context, provider = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ScriptedProvider()
    context.load_cert_chain(pem)
    provider.socket = context.wrap_socket(provider.socket, server_side=True)
    project.write("../home/.config/chio/config.toml", settings(provider.origin.replace("http", "https")))
    call = (f"{CLIENT}\n    print(*post())", "--model", "gpt", "--budget", "1")

    with provider:
        unknown = ok(project.python(*call, env={"TEST_KEY": KEY}))
        trusted = ok(project.python(*call, env={"TEST_KEY": KEY, "SSL_CERT_FILE": str(pem)}))

    assert (unknown.stdout[:3], "certificate is not valid" in unknown.stdout) == ("502", True)
    assert (trusted.stdout[:3], len(provider.asked)) == ("200", 1)


@pytest.mark.parametrize("scheme", ["", pytest.param("https://", marks=pytest.mark.thorough)])
def test_https_proxy_gets_a_tunnel_and_never_the_key(project, scheme):
    """The provider's name is one that nothing resolves, so only our proxy can lead to it."""
    heads, carried = [], []

    def pipe(one, other):
        """In one thread, since a TLS socket can't be shared."""
        while ready := select.select([one, other], [], [], TIMEOUT)[0]:
            if not (data := ready[0].recv(1 << 16)):
                return
            carried.append(data)
            (other if ready[0] is one else one).sendall(data)

    def tunnel(client):
        heads.append(loopback.read_head(client))
        if b"refused.invalid" in heads[-1]:
            return client.sendall(b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n")
        with socket.create_connection(provider.server_address, TIMEOUT) as server:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            return pipe(server, client)

    def call(host):
        project.write("../home/.config/chio/config.toml", settings(f"https://{host}"))
        env = {"TEST_KEY": KEY, "SSL_CERT_FILE": str(pem), "HTTPS_PROXY": f"{scheme}localhost:{proxy.port}"}
        return ok(project.python(f"{CLIENT}\n    print(*post())", "--model", "gpt", "--budget", "1", env=env)).stdout

    pem = loopback.certificate(project.write("../tls.pem", ""), "provider.invalid,DNS:localhost")
    context, provider = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ScriptedProvider()
    context.load_cert_chain(pem)
    provider.socket = context.wrap_socket(provider.socket, server_side=True)
    with provider, loopback.tcp(tunnel, address="127.0.0.1", certificate=scheme and pem) as proxy:
        assert call("provider.invalid").startswith("200")
        assert "certificate is not valid" in call("impostor.invalid")
        assert "HTTPS_PROXY gave no tunnel" in call("refused.invalid")

    assert heads[0].startswith(b"CONNECT provider.invalid:443 ")
    assert [asked.headers["authorization"] for asked in provider.asked] == [f"Bearer {KEY}"]
    assert KEY.encode() not in b"".join(heads + carried)


def test_the_largest_counts_get_a_refusal_and_a_receipt(project, provider):
    source = f"""{CLIENT}
    print(post(n=2 * 10**9, best_of=2 * 10**9, n_cmpl=2 * 10**9)[0], post(n=1024, max_output_tokens=2 * 10**9)[0])
    """
    assert project.python(source, "--model", "gpt", "--budget", "1").stdout == "400 403\n"
    assert [each["decision"]["verdict"] for each in project.receipts() if each["tool_server"] == "models"] == [
        "deny"
    ] * 2


def test_a_call_with_a_huge_cap_does_not_hold_up_the_next(project, provider, gate):
    def first_waits_for_second(asked):
        chunks = rendered(asked, Say("x")).chunks
        yield chunks[0]
        assert gate.wait(TIMEOUT) if asked.number == 0 else not gate.set()
        yield from chunks[1:]

    provider.script = lambda asked: Raw(first_waits_for_second(asked), headers=STREAM)
    source = f"""{CLIENT}
    first = send(stream=True, max_output_tokens=1_000_000)
    print("completed" in post(stream=True)[1], b"completed" in first.read())
    """

    assert ok(project.python(source, "--model", "gpt", "--budget", "2")).stdout == "True True\n"


@pytest.mark.thorough
def test_64_calls_from_four_siblings_use_the_parents_budget_and_never_pass_it(project, provider):
    def bills_all_it_can(asked):
        time.sleep(0.05)  # so that calls overlap; nothing depends on how long
        return Say("x", input_tokens=len(asked.raw), output_tokens=asked.cap)

    provider.script = bills_all_it_can
    parent = issued(project, "grant", "--to", "lead", "--model", "gpt", "--budget", "2", "--delegable")
    source = f"""{CLIENT}
    print("ready")
    input()
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        caps = [3000] * 12 + [500, 8000, 20_000, None]
        print(json.dumps([status for status, _ in pool.map(lambda cap: post(max_output_tokens=cap), caps)]))
    """
    with contextlib.ExitStack() as stack:
        workers = []
        for number in range(4):
            grant = issued(project, "delegate", parent, "--to", f"sibling-{number}", "--model", "gpt", "--budget", "2")
            workers.append(worker := stack.enter_context(project.start_python(source, "--grant", grant)))
            stack.callback(worker.kill)
        for worker in workers:
            assert worker.stdout.readline() == "ready\n", worker.stderr.read()
        for worker in workers:
            print(file=worker.stdin)
        outputs = [worker.communicate(timeout=TIMEOUT) for worker in workers]

    assert [worker.returncode for worker in workers] == [123 * ("403" in out) for out, _ in outputs], outputs
    statuses = [status for out, _ in outputs for status in json.loads(out)]
    billed = Decimal(sum(3 * len(asked.raw) + 15 * asked.cap for asked in provider.asked)) / 10**6
    assert (len(statuses), set(statuses), statuses.count(200)) == (64, {200, 403}, len(provider.asked))
    assert Decimal("1.80") <= billed <= 2
    assert sum(Decimal(usd) for _, err in outputs for usd in re.findall(r"spent USD ([\d.]+)", err)) == billed


@contextlib.contextmanager
def mid_stream(project, provider):
    """A worker that is reading an endless stream, for which 90 cents of its grant's dollar are held."""
    was_cut = threading.Event()

    def endless():
        try:
            while True:
                yield b": more\n\n"
                time.sleep(0.02)
        finally:
            was_cut.set()

    provider.script = lambda asked: Raw(endless(), headers=STREAM)
    grant = issued(project, "grant", "--to", "worker", "--model", "gpt", "--budget", "1")
    source = (
        f"{CLIENT}\n    reply = send(stream=True, max_output_tokens=9000)\n    print(reply.status)\n    reply.read()"
    )
    with project.start_python(source, "--grant", grant) as worker:
        try:
            assert worker.stdout.readline() == "200\n"
            yield worker, grant
            assert was_cut.wait(TIMEOUT)
        finally:
            worker.kill()


def test_revoking_the_grant_cuts_a_stream_and_charges_its_hold(project):
    with provider_of(project, "price = { input = 0, output = 100 }") as provider:
        with mid_stream(project, provider) as (worker, grant):
            ok(project.ctl("revoke", grant))
            assert worker.wait(TIMEOUT) == 124
        ((cost, basis),) = ((each["cost"], each["basis"]) for each in settlements(project))
    assert (Decimal(cost), basis) == (Decimal("0.9"), "hold")


@pytest.mark.thorough
def test_a_hold_stays_charged_after_a_crash(project):
    with provider_of(project, "price = { input = 0, output = 100 }") as provider:
        with mid_stream(project, provider) as (worker, grant):
            worker.kill()
        provider.script = lambda asked: Say("x", output_tokens=asked.cap)

        run = project.python(f"{CLIENT}\n    print(post()[0], post()[0])", "--grant", grant)

    assert (run.stdout, provider.asked[1].cap) == ("200 403\n", 1000)
    assert "budget" in run.stderr


def test_only_the_holder_of_the_salt_can_test_a_guess_at_a_request(project, provider):
    body = '{"model": "m", "input": "yes"}'
    ok(project.python(f"{CLIENT}    post({body!r})", "--model", "gpt", "--budget", "1"))

    [signed] = {receipt["action"]["parameters"].get("request_hash") for receipt in project.receipts()} - {None}
    ok(project.ctl("export", "--with-commands", "-o", project.top / "bundle"))
    salt, *_ = re.findall(r'"salt":"(\w{32})"', project.read("../bundle"))  # the launch's
    assert signed == hmac.new(salt.encode(), body.encode(), "sha256").hexdigest()
