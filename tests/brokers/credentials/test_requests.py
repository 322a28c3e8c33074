"""What the broker makes of a request, and what the kernel's rules say to it. The broker runs in this process."""

import asyncio
import base64
import contextlib
import gzip
import http.client
import json
import socket
import ssl
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from chio_sandbox.brokers.credentials import certificates, ready_made
from chio_sandbox.brokers.credentials.server import CredentialBroker
from chio_sandbox.brokers.http import http_server
from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.http.redaction import Mask
from chio_sandbox.config import config_file
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import credentials
from chio_sandbox.policy.credentials import unlocked
from support import forge as forges
from support import lone_broker, loopback
from support.forge import TOKEN

AUTHORITY = certificates.new_authority()
NAME = "forge.invalid"
JSON = {"Content-Type": "application/json"}
PUSH = {"Content-Type": "application/x-git-receive-pack-request"}
FETCH = {"Content-Type": "application/x-git-upload-pack-request"}
MASKED = b"X" * len(TOKEN)


@pytest.fixture(scope="module")
def forge(tmp_path_factory):
    with forges.running(tmp_path_factory.mktemp("forge"), NAME) as made:
        yield made


@contextlib.contextmanager
def brokered(forge, *tables):
    """Each table is a credential for the forge. `ask` gives the status, or the reason of a refusal."""
    common = {"hosts": [forge.host], "key_env": "KEY", "ca_file": f"{forge.root.parent}/forge.pem"}
    document = {"credentials": {f"c{number}": common | tomllib.loads(text) for number, text in enumerate(tables)}}
    known = ready_made.combined(config_file.from_document(document, "test", "/", "/").credentials)
    environ = {"KEY": TOKEN, "OTHER": "another-key-altogether"}
    table = {name: unlocked(known[name], environ, WorkerWritable(())) for name in document["credentials"]}

    def objection(call):
        name = call.server.partition(".")[2]
        return credentials.objection(name, call.tool, call.parameters, known[name].rules)

    async def resolve(host):
        return ["127.0.0.1"]

    def connect(server_name=NAME):
        context = ssl.create_default_context(cadata=AUTHORITY.certificate)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.check_hostname = server_name == NAME
        return context.wrap_socket(plain(), server_hostname=server_name)

    def plain():
        return socket.create_connection(listener.getsockname(), lone_broker.SECONDS)

    def fetch(method, path, body=None, headers=(), connect=connect):
        with contextlib.closing(http.client.HTTPConnection(forge.host)) as client:
            client.sock = connect()
            client.request(method, path, body, dict(headers))
            return (reply := client.getresponse()), reply.read()

    def ask(*request, **options):
        forge.seen.clear()
        reply, body = fetch(*request, **options)
        if kernel.receipts[-1][0] == "allow":
            return reply.status
        assert not forge.seen
        return body.decode()

    kernel = lone_broker.RecordingKernel(objection)
    broker = CredentialBroker(table, AUTHORITY, BrokerContext({}, None, {}, kernel), resolve)
    with lone_broker.listener() as listener:
        serving = http_server.serve_connections(
            listener, lambda client: broker.serve(client, b"", NAME, forge.port), asyncio.Semaphore(9)
        )
        with lone_broker.serving(serving):
            yield SimpleNamespace(ask=ask, fetch=fetch, connect=connect, plain=plain, kernel=kernel, table=table)


def test_the_path_that_is_judged_is_the_path_that_is_sent(forge):
    with brokered(forge, 'allow = ["GET /repos/app/**", "GET /users/*/name"]\ndeny = ["* /repos/app/keys"]') as it:
        for path, sent in {
            "//repos/./x/../%61pp//a%2fb/?q=/../": "/repos/app/a%2Fb/?q=/../",
            f"https://{forge.host}/repos/app/100%": "/repos/app/100%25",
        }.items():
            assert (it.ask("GET", path), forge.seen[0][1]) == (200, sent)
        for path in ("/repos/app/../admin", "/repos/app/%2e%2E/admin", "/repos/apps", "/users/a%2Fkeys%2Fb/name"):
            assert "is not allowed" in it.ask("GET", path)
        for end in ("..%2fadmin", "%252e%252e/admin", "..;/admin", "..\\admin", "keys%00", "keys%3F"):
            assert "servers differ" in it.ask("GET", f"/repos/app/{end}")
        for end in ("keys", "KEYS/1", "keys.json", "keys;a=b", "%6beys/", "keys%2F1"):
            assert "is ruled out" in it.ask("GET", f"/repos/app/{end}")
        assert "over 2048" in it.ask("GET", "/" + "{" * 1000)


def test_a_request_cannot_pass_for_another(forge):
    with brokered(forge, 'allow = ["GET,POST /**"]') as it:
        for name in ("X-HTTP-Method-Override", "x_http_method_override", "X-Original-URL", "Content_Type"):
            assert "overrides" in it.ask("POST", "/a", b"", {name: "DELETE"})
        assert "overrides" in it.ask("POST", "/a?b&%5Fmethod=DELETE")
        for body, headers in ((b"_method=delete", {}), (b'{"_method": "PUT"}', JSON)):
            assert "overrides its method" in it.ask("POST", "/a", body, headers)
        assert it.ask("POST", "/a", b"payment_method=card") == 200
        assert "another host" in it.ask("GET", "/a", None, {"Host": "other.invalid"})
        assert "another host" in it.ask("GET", "https://other.invalid/a", None, {"Host": forge.host})
        assert "TLS handshake names another" in it.ask("GET", "/a", connect=lambda: it.connect("other.invalid"))
        assert "in the clear" in it.ask("GET", "/a", connect=it.plain)
        assert "no such method" in it.ask("CONNECT", forge.host)
        with it.plain() as client:
            client.sendall(b"SSH-2.0-client\r\n\r\n")
            assert b"is no tunnel" in loopback.read_all(client)


def commands(*lines):
    return b"".join(b"%04x%s" % (len(line) + 4, line.encode()) for line in lines) + b"0000"


def test_the_push_rule_holds_however_a_push_is_spelled(forge):
    def update(ref, new="b" * 40):
        return f"{'a' * len(new)} {new} {ref}"

    good, url = update("refs/heads/agent/a/b"), "/acme/app/git-receive-pack"
    with brokered(forge, 'push = ["acme/app:agent/*"]\nallow = ["* /**"]') as it:
        sound = commands(f"shallow {'c' * 40}", f"{good}\0 report-status") + b"PACK"
        assert it.ask("POST", url, gzip.compress(sound), PUSH | {"Content-Encoding": "gzip"}) == 200
        assert forge.seen[0][2]["Content-Length"] == str(len(sound))
        for lines, reason in (
            ([good, update("refs/heads/main")], "branch main may not"),
            ([update("refs/heads/agent/a", "0" * 64)], "can't be deleted"),
            ([update("refs/notes/agent/a")], "not a branch"),
            ([update("refs/heads/agent/../main")], "does not send"),
            ([f"{good}\n{update('refs/heads/main')}"], "does not send"),
            ([good, f"{good}\0push-options"], "push option"),
            (["push-cert\0 report-status", update("refs/heads/main")], "signed push"),
            ([good] * 51, "over 50"),
        ):
            assert reason in it.ask("POST", url, commands(*lines), PUSH)
        parts = gzip.compress(commands(good)[:-4]) + gzip.compress(commands(update("refs/heads/main")))
        assert "branch main may not" in it.ask("POST", url, parts, PUSH | {"Content-Encoding": "gzip"})
        assert "can't be checked" in it.ask("POST", url, sound, PUSH | {"Content-Encoding": "br"})
        assert "does not start" in it.ask("POST", url, commands(good)[:-4], PUSH)
        assert "no branch of acme/other" in it.ask("POST", url.replace("app", "other"), sound, PUSH)
        for path, headers in ((url + "/", PUSH), (url + "?a", PUSH), (url.upper(), PUSH), (url, {})):
            assert "not in the form" in it.ask("POST", path, sound, headers)


def test_a_fetch_is_no_way_to_post(forge):
    url, wants = "/files/git-upload-pack", commands(f"want {'a' * 40}")
    offer = {"Content-Type": "application/x-git-upload-pack-advertisement"}
    forge.special["/files/info/refs"] = lambda it: it.reply(200, b"0000", offer)
    with brokered(forge, "") as it:
        for path in ("/files", "/job/app/doDelete"):
            assert it.ask("GET", f"{path}/info/refs?service=git-upload-pack") == 200
        assert "not allowed" in it.ask("POST", "/job/app/doDelete/git-upload-pack", wants, FETCH)
        assert it.ask("POST", url, wants, FETCH | {"Connection": "content-type"}) == 200
        assert forge.seen[0][2]["Content-Type"] == FETCH["Content-Type"]
        assert "not allowed" in it.ask("POST", url + "?branch=main", wants, FETCH)
        assert "not allowed" in it.ask("POST", url, wants, JSON)
        assert "not in the form" in it.ask("POST", url, b'{"branch": "main"}', FETCH)


@pytest.mark.parametrize(
    ("like", "passing", "refused"),
    [
        (
            "github",
            "GET /repos/o/r/contents/hooks, POST /repos/o/r/pulls, PATCH /api/v3/repos/o/r/issues/1, "
            "DELETE /repos/o/r/issues/1/labels/a, DELETE /repos/o/r/issues/1/labels/a%2Fb",
            """PATCH /repos/o/r/git/refs/heads/main, DELETE /repos/o/r, PUT /repos/o/r/pulls/1/merge,
            PUT /repos/o/r/contents/a/pulls, POST /repos/o/r/merges, POST /repositories/1/git/refs, POST /user/keys,
            POST /repos/o/r/releases, POST /repos/o/r/actions/runners/registration-token, GET /graphql?query=a,
            GET /copilot_internal/v2/token, GET /api/v3/repositories/1/secret-scanning/alerts, GET /orgs/o/hooks,
            GET /user/codespaces/a?internal=true, GET /repos/o/r/actions/organization-variables,
            GET /orgs/o/actions/variables, GET /orgs/o/actions/runners/downloads,
            PATCH /repos/o%2Fr%2Fgit%2Frefs/heads/issues/1""",
        ),
        (
            "gitlab",
            "GET /api/v4/projects/g%2Fp/repository/files/auth%2Fa.py, GET /api/v4/user, GET /g/admin/info/refs, "
            "GET /git/api/v4/projects/1/repository/files/api%2Fgraphql%2Fa.py, "
            "POST /api/v4/projects/1/issues, POST /api/v4/projects/g%2Fs%2Fp/merge_requests",
            """PUT /api/v4/projects/1/merge_requests/1/merge, POST /api/v4/projects/1/merge_requests/1/notes,
            POST /api/v4/projects/1/repository/files/issues, POST /api/v4/projects/1/access_tokens, GET /jwt/auth,
            GET /api/v4/projects/g%2Fp/variables.json, GET /api/graphql.json?query=a, GET /git/jwt/auth,
            GET /a/git/api/v4/projects/1/variables, GET /git/api/graphql?query=a, GET /git/oauth/applications,
            GET /git/-/user_settings/personal_access_tokens, GET /git/admin/runners, GET /git/api/v4/runners""",
        ),
        ("npm", "GET /@a%2fb, PUT /@a%2fb", "GET /-/npm/v1/tokens, GET /artifactory/api/npm/auth, PUT /-/user/a"),
        ("pypi", "GET /api/v4/projects/1/packages/pypi/simple/", "GET /api/v4/projects/1/variables, GET /jwt/auth"),
    ],
)
def test_a_ready_made_credential_keeps_its_limits_whatever_is_allowed(forge, like, passing, refused):
    with brokered(forge, f'like = "{like}"\nallow = ["* /**"]') as it:
        assert {it.ask(*request.split()) for request in passing.split(",")} == {200}
        for request in refused.split(","):
            assert f"{'deny' if 'GET' in request or like == 'npm' else 'limit'} under" in it.ask(*request.split())


def test_graphql_is_judged_by_its_document(forge):
    def ask(document, path="/graphql"):
        return it.ask("POST", path, document if '"query"' in document else json.dumps({"query": document}), JSON)

    with brokered(forge, 'like = "github"') as it:
        assert ask('query A { a(b: "mutation { c }") { ...F } } fragment F on A { d } # mutation') == 200
        assert it.kernel.receipts[-1][1].tool == "read"
        assert '"GRAPHQL createPullRequest"] under' in ask("mutation { createPullRequest { a } }")
    with brokered(forge, 'like = "github"\nallow = ["* /**"]') as it:
        assert ask("mutation { createPullRequest { a } }") == 200
        for document in (
            "mutation { createPullRequest: deleteRef { a } }",
            "query A { a } mutation B { mergePullRequest { a } }",
            "mutation { ... on Mutation { updateRef { a } } }",
            "{ repository { a: tempCloneToken } }",
            '{"query": "mutation { deleteRef { a } }", "query": "{ a }"}',
            '[{"query": "mutation { deleteRef { a } }"}]',
            '{"query": "{ a }", "extensions": {"persistedQuery": 1}}',
            "{" * 5000,
            'query A { a(b: ["""c""""""d"]) } mutation B { deleteRef { a } } # """]) }',
            'query A { a(b: ["""c\\""""]) } mutation B { deleteRef { a } } # """]) }',
        ):
            assert "not in limit" in ask(document)
        assert "not in limit" in ask("{ a }", "/graphql?query=mutation")
        assert "not in limit" in it.ask("GET", "/cable", None, {"Upgrade": "websocket", "Connection": "Upgrade"})


def test_a_forges_other_tokens_are_masked(forge):
    described = b'{"name": "a", "temp_clone_token": "ABCDEF", "runners_token":"GR13"}'
    forge.special["/repo"] = lambda it: it.reply(200, [bytes([byte]) for byte in described], JSON)
    with brokered(forge, 'like = "github"') as it:
        assert it.fetch("GET", "/repo")[1] == b'{"name": "a", "temp_clone_token": "XXXXXX", "runners_token":"XXXX"}'


def test_of_two_credentials_for_a_host_the_fitting_one_is_used(forge):
    with brokered(forge, 'key_env = "OTHER"', 'allow = ["GET,PUT /**"]\nheader = "X-Api-Key"') as it:
        assert (it.ask("GET", "/a"), it.ask("PUT", "/a")) == (401, 200)
        assert (forge.seen[0][2]["X-Api-Key"], forge.seen[0][2]["Authorization"]) == (TOKEN, None)
        own = {"Authorization": f"token {it.table['c1'].placeholder}", "Range": "bytes=0-5,7-9", "Cookie": "a=b"}
        assert it.ask("GET", "/a", None, own) == 200
        assert [forge.seen[0][2][name] for name in own] == [f"token {TOKEN}", None, None]


def test_a_range_is_served_and_cannot_cut_an_echo_up(forge):
    def serve(it):
        first, last = it.headers["Range"].removeprefix("bytes=").split("-")
        part = range(len(content))[slice(int(first), int(last or 9999) + 1) if first else slice(-int(last), None)]
        part = part[int(it.headers.get("Late", 0)) :][: int(it.headers.get("Most", 9999))]
        stated = {"Content-Range": f"bytes {part[0]}-{part[-1]}/{len(content)}"}
        it.reply(int(it.headers.get("Status", 206)), [content[at : at + 1] for at in part], stated)

    def fetch(wanted, **headers):
        reply, body = it.fetch("GET", "/file", None, {"Range": f"bytes={wanted}", **headers})
        return reply.status, reply.headers["Content-Range"], body

    content, forge.special["/file"] = (bytes(range(250)) * 4).join([b"", TOKEN.encode(), b""]), serve
    masked = content.replace(TOKEN.encode(), MASKED)
    with brokered(forge, "") as it:
        for wanted, first, last in (
            ("0-0", 0, 0),
            ("990-1010", 990, 1010),
            ("1020-1020", 1020, 1020),
            ("1030-", 1030, 2039),
            ("-1010", 1030, 2039),
            ("-5000", 0, 2039),
            ("2000-5000", 2000, 2039),
        ):
            assert fetch(wanted) == (206, f"bytes {first}-{last}/2040", masked[first : last + 1])
        assert fetch("2040-") == (416, "bytes */2040", b"")
        assert fetch("1260-1270", Status=200) == (206, "bytes 1260-1270/2040", masked[1260:1271])
        assert masked[:1000].startswith(fetch("0-", Most=1030)[2])
        assert b"another part of the file" in fetch("1020-", Late=5)[2]


def test_a_body_that_a_server_may_leave_unread_is_the_last_on_its_connection(forge):
    forge.special["/refused"] = lambda it: it.reply(405, b"")
    with brokered(forge, 'allow = ["GET,POST /**"]') as it:
        for method, path, body, connections in (
            ("GET", "/a", None, 1),
            ("POST", "/a", b"a", 1),
            ("GET", "/a", b"DELETE /a HTTP/1.1\r\nX: ", 2),
            ("POST", "/refused", b"DELETE /a HTTP/1.1\r\nX: ", 2),
        ):
            before = forge.connections
            with contextlib.closing(http.client.HTTPConnection(forge.host)) as client:
                client.sock = it.connect()
                for _ in range(2):
                    client.request(method, path, body)
                    client.getresponse().read()
            assert forge.connections - before == connections


def test_a_websocket_works_and_its_frames_are_masked(forge):
    def frame(first, payload):
        return bytes([first, len(payload)]) + payload

    def talk(it):
        it.accept_websocket()
        it.wfile.write(frame(1, it.rfile.read(7)[6:] + b" " + key[:9]) + frame(0x89, key) + frame(0x80, key[9:]))
        it.wfile.write(b"\x82\x7f" + len(large).to_bytes(8) + large)

    key, forge.special["/socket"] = TOKEN.encode(), talk
    large = b" " * ((1 << 20) - 9) + key
    with brokered(forge, "") as it:
        refusal = it.ask("GET", "/socket", None, {"Upgrade": "websocket", "Connection": "Upgrade"})
        assert 'permit with allow = ["GET /**", "WEBSOCKET /socket"]' in refusal
    with brokered(forge, 'allow = ["WEBSOCKET /socket"]') as it, it.connect() as client:
        head = f"GET /socket HTTP/1.1\r\nHost: {forge.host}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        client.sendall(f"{head}Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n".encode())
        assert loopback.read_head(client).startswith(b"HTTP/1.1 101")
        client.sendall(b"\x81\x81\0\0\0\0!")
        received = loopback.read_all(client)
    small = frame(1, b"! ") + frame(0x89, MASKED) + frame(0x80, MASKED)
    assert received == small + b"\2\x7f" + ((1 << 20) - 9).to_bytes(8) + large[: -len(key)] + frame(0x80, MASKED)
    assert (forge.seen[-1][2]["Sec-WebSocket-Extensions"], it.kernel.receipts[-1][1].tool) == (None, "write")


@pytest.mark.parametrize("secret", [TOKEN, "/a+b/Cd=Ef+Gh/Ij~Kl"])
def test_no_cut_of_a_stream_lets_a_form_of_the_key_through(secret):
    mask, key = Mask(secret), secret.encode()
    escaped = b"".join(bytes([each]) if chr(each).isalnum() else b"%%%02X" % each for each in key)
    encoded = [base64.b64encode(b"ab:"[:lead] + key) for lead in range(3)]
    for form in (key, escaped, key.replace(b"/", b"\\/"), *encoded):
        text = b"said " + form + b"!"
        assert (whole := mask.whole(text)).count(b"X") >= len(key) and len(whole) == len(text)
        for cut in range(len(text)):
            first, held = mask.part(text[:cut])
            assert first + b"".join(mask.part(held + text[cut:])) == whole


def test_what_is_held_back_does_not_confirm_a_guess():
    right, wrong = (Mask(TOKEN).part(f"a {guess}".encode()) for guess in (TOKEN[:12], TOKEN[:4] + "a" * 8))
    assert right[0] == wrong[0] == b"a "
    assert Mask(TOKEN).part(b"data: first") == (b"data: first", b"")


def test_a_large_compressed_reply_passes_whole(forge):
    content = Path(http.client.__file__).read_bytes() * 20 + bytes(3 << 20)
    forge.special["/large"] = lambda it: it.reply(200, gzip.compress(content, 1), {"Content-Encoding": "gzip"})
    with brokered(forge, "") as it:
        assert it.fetch("GET", "/large")[1] == content
