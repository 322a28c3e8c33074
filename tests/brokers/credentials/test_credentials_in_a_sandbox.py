"""curl and git in real sandboxes, against a loopback server that wants a token and echoes it."""

import base64
import gzip
import json
import os
import subprocess
import sys

import pytest

from chio_sandbox import Computer
from support import forge as forges
from support import loopback
from support.forge import COMMIT, PUSHES, TOKEN
from support.launching import CHIO_RUN, descendants, on_altered_host
from support.loopback import REMOTE
from support.memory import memory_of
from support.project import BIN, TIMEOUT, ok
from support.puppet import confined

FORMS = (TOKEN, TOKEN[4:20], TOKEN[20:], base64.b64encode(f"x-access-token:{TOKEN}".encode()).decode()[24:-4])


@pytest.fixture
def forge(project):
    with forges.running(project.top) as made:
        yield made


def requests(project):
    return [
        (receipt["decision"]["verdict"], receipt["tool_name"], asked.get("method"), asked.get("path"))
        for receipt in project.receipts()
        if receipt["tool_server"].startswith("credentials.") and (asked := receipt["action"]["parameters"])
    ]


def test_curl_uses_a_token_that_it_never_sees(each_user):
    project, echo = each_user, f"the key is {TOKEN}.".encode()
    with forges.running(project.top) as forge:
        forge.special |= {
            "/zipped": lambda it: it.reply(200, gzip.compress(echo), {"Content-Encoding": "gzip"}),
            "/split": lambda it: it.reply(200, [bytes([byte]) for byte in echo]),
            "/moved": lambda it: it.reply(302, b"", {"Location": f"/echo?key={TOKEN}"}),
            "/brotli": lambda it: it.reply(200, echo, {"Content-Encoding": "br"}),
        }
        forges.define(project, forge)
        run = project.sh(
            f"""
            curl -sSiL {forge.url}/echo {forge.url}/zipped {forge.url}/split {forge.url}/moved
            curl -sSi -u "me:$FORGE_TOKEN" -H "User-Agent: $FORGE_TOKEN" {forge.url}/basic
            env -u CURL_CA_BUNDLE -u SSL_CERT_FILE curl -sS -H "Authorization: Bearer my-own" {forge.url}/a/../own
            curl -sS -X DELETE {forge.url}/repos/app
            curl -sS {forge.url}/brotli
            env; cat /proc/*/environ /etc/chio/*.pem 2>/dev/null; echo; echo "$FORGE_TOKEN"
            """,
            "--credential=forge",
        )
    placeholder = ok(run).stdout.splitlines()[-1]
    assert (placeholder[:4], len(placeholder)) == ("ghp_", len(TOKEN))
    log = json.dumps(project.receipts())
    assert not [form for form in (*FORMS, "another-secret", "PRIVATE KEY") if form in run.stdout + run.stderr + log]
    assert run.stdout.count(f"the key is {'X' * len(TOKEN)}.") == 2
    sent = {path: headers for _, path, headers in forge.seen}
    assert sent["/basic"]["Authorization"] == f"Basic {base64.b64encode(f'me:{TOKEN}'.encode()).decode()}"
    assert (sent["/basic"]["User-Agent"], sent["/own"]["Authorization"]) == (placeholder, f"Bearer {TOKEN}")
    assert forge.connections == 4 and "/repos/app" not in sent
    assert [each for each in requests(project) if each[3] != "/brotli"][4:] == [
        ("allow", "read", "GET", "/echo"),
        ("allow", "read", "GET", "/basic"),
        ("allow", "read", "GET", "/own"),
        ("deny", "write", "DELETE", "/repos/app"),
    ]
    cure = 'permit with allow = ["GET /**", "DELETE /repos/app"] under [credentials.forge]'
    assert cure in run.stdout and cure in run.stderr


@pytest.mark.thorough
def test_a_refusal_is_listed_and_explained(project, forge):
    forges.define(project, forge)
    ok(project.sh(f"curl -s {forge.url}/a; curl -sX PUT {forge.url}/b", "--credential=forge"))
    assert f"/credentials/forge/write PUT {forge.host}/b" in ok(project.ctl("receipts")).stdout
    assert "credential  NO   PUT /b is not allowed" in project.ctl("why", "last").stdout
    assert '"/credentials/forge/read" = ["invoke"]' in ok(project.ctl("learn")).stdout
    ok(project.sh(f"curl -s --path-as-is {forge.url}/..%2f", "--credential=forge"))
    assert "request     NO   servers differ" in project.ctl("why", "last").stdout
    explained = project.ctl("why", "/credentials/forge", "--credential=forge").stdout
    assert "/credentials/forge/read: allowed" in explained and "/credentials/forge/push: refused" in explained


def test_when_git_lacks_a_login_the_summary_names_the_credential(project, forge):
    forges.repository(forge.root / "app.git")
    forges.define(project, forge)
    said = (
        "ssh: Could not resolve hostname github.com: Name or service not known\n"
        "git@own.invalid: Permission denied (publickey).\nfatal: Could not read from remote repository."
    )
    script = f"echo '{said}' >&2; GIT_TERMINAL_PROMPT=0 git -c http.sslVerify=false ls-remote {forge.url}/app.git"

    summary = project.sh(script, "--net", forge.host).stderr

    assert "localhost stays outside the sandbox; if git needs it, pass --credential forge," in summary
    assert "pass --credential github," in summary
    assert "own.invalid stays outside the sandbox; if git needs it, give ssh under [credentials.NAME]" in summary


def test_ps_finds_the_memory_of_a_worker_that_has_a_credential(project, forge):
    forges.define(project, forge)
    with confined(project, "--credential=forge") as worker:
        worker.do("started = True")
        assert json.loads(ok(project.ctl("ps", "--json")).stdout)["memory"] > 1 << 20


def test_git_pushes_only_to_the_named_branches(project, forge):
    repository = forges.repository(forge.root / "app.git")
    forges.define(project, forge, 'push = ["agent/*"]\nallow = ["* /**"]')
    run = project.sh("cd /tmp" + PUSHES.format(url=forge.url, commit=COMMIT), "--credential=forge")
    forges.assert_only_the_named_branch_moved(run, repository)
    listed = [receipt["action"]["parameters"].get("refs") for receipt in project.receipts("--outcome", "allow")]
    assert [ref["ref"] for refs in filter(None, listed) for ref in refs] == ["refs/heads/agent/new"]


def test_the_default_lets_git_fetch_and_tells_it_why_it_cannot_push(project):
    with forges.running(project.top, REMOTE, REMOTE, is_tls=False) as forge:
        forges.repository(forge.root / "app.git")
        forges.define(project, forge)
        run = project.sh(f"cd /tmp; git clone -q {forge.url}/app.git && git -C app push", "--credential=forge")
    assert "remote: chio-run: no branch of app may be pushed" in run.stderr


STREAM = """
import sys, urllib.request
reply = urllib.request.urlopen(sys.argv[1])
print(reply.readline().decode(), end="", flush=True)
print(reply.read())
"""


@pytest.mark.thorough
def test_a_granted_credential_streams_until_it_is_revoked(project, forge):
    def events():
        yield b"data: first\n"
        forge.proceed.wait(TIMEOUT)

    forge.special["/events"] = lambda it: it.reply(200, events())
    forges.define(project, forge)
    ok(project.ctl("grant", "--to=default", "--credential=forge", "--out", project.top / "grant.json"))
    grant = json.loads((project.top / "grant.json").read_text())["id"]
    command = (sys.executable, "-c", STREAM, f"{forge.url}/events")
    with project.start(BIN / "chio-run", "--grant", grant, "--", *command) as run:
        assert run.stdout.readline() == "data: first\n"
        ok(project.ctl("revoke", grant))
        out, err = run.communicate(timeout=TIMEOUT)
    assert (out, "revoked" in err) == ("", True)


@pytest.mark.thorough
def test_a_sub_worker_gets_only_the_part_that_is_handed_on(project, forge):
    forges.define(project, forge, 'allow = ["GET,POST /**"]\nkey_command = ["printenv", "FORGE_TOKEN"]')
    curl = f"curl -so /dev/null -w '%{{http_code}} ' {forge.url}/x"
    script = f"""
        {curl} -d a=b
        chio-run --credential forge/read -- sh -c "{curl}; {curl} -d a=b"
        chio-run -- {curl}
        chio-run --credential github -- true
    """
    run = project.sh(script, "--credential=forge", "--delegable")
    assert run.stdout == "200 200 403 000 ", run.stderr
    assert "outside the parent grant" in run.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read the memory of these processes")
@pytest.mark.parametrize("flags", [["--credential=forge"], []])
def test_no_process_of_the_sandbox_has_the_key_in_its_memory(project, forge, flags):
    forges.define(project, forge)
    command = (BIN / "chio-run", *flags, "--", "sh", "-c", "ls /proc/$$/fd; echo ready; read word")
    with project.start(*command, stdin=subprocess.PIPE) as run:
        assert "".join(run.stdout.readline() for _ in range(4)) == "0\n1\n2\nready\n"
        own = os.readlink("/proc/self/ns/user")
        inside = [pid for pid in descendants(run.pid) if os.readlink(f"/proc/{pid}/ns/user") != own]
        holders = [pid for pid in (run.pid, *inside) if any(TOKEN.encode() in part for part in memory_of(pid))]
        run.communicate("\n", timeout=TIMEOUT)
    assert (len(inside), holders) == (3, [run.pid])


@pytest.mark.thorough
def test_a_program_grants_a_credential_and_renews_its_key(project, forge, environment, monkeypatch):
    expired = TOKEN[::-1]
    forge.special["/log"] = lambda it: it.reply(200, f"{expired} {TOKEN}".encode())
    forges.define(project, forge)
    monkeypatch.setenv("FORGE_TOKEN", expired)
    computer, script = Computer.open(project.workspace), f"curl -s {forge.url}/log; echo; read word"
    grant = computer.grant(to="default", resources={"/workspace": ["read"], "/credentials/forge/read": ["invoke"]})
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with computer.start(f"{script}; {script}", shell=True, grant=grant, **streams) as run:
        assert run.stdout.readline() == "who?\n"
        monkeypatch.setenv("FORGE_TOKEN", TOKEN)
        run.allow(credential="forge/read")
        assert run.communicate("\n\n", timeout=TIMEOUT)[0].split() == ["X" * len(TOKEN)] * 2
    assert any("chioctl allow last --credential forge/read" in message for message in run.messages)
    assert len([each for each in run.receipts if "/credentials/forge/read GET" in each.describe()]) == 2


def test_no_key_goes_to_a_server_that_is_not_trusted(project, forge):
    forge.context, context = None, forge.context
    forges.define(project, forge)
    forge.context = context
    run = project.sh(f"curl -s {forge.url}/x; curl -s --cacert /dev/null {forge.url}/x", "--credential=forge")
    assert "is not trusted (self-signed certificate); set ca_file" in run.stdout.replace("self signed", "self-signed")
    assert "set ca_file" in run.stderr and not forge.seen


@pytest.mark.thorough
def test_a_name_is_reached_with_or_without_the_proxy_and_on_no_other_port(project):
    name = "forge.example.test"
    with forges.running(project.top, name, REMOTE) as forge, loopback.tcp(loopback.echo) as other:
        forges.repository(forge.root / "app.git")
        forges.define(project, forge, 'like = "gitlab"')
        script = f"""
            git ls-remote git@{name}:app.git main
            env -u https_proxy -u HTTPS_PROXY git ls-remote {forge.url}/app.git main
            curl -sS https://{name}:{other.port}
        """
        names = project.write("../hosts", f"{REMOTE} {name}\n")
        change = f"bind({str(names)!r}, '/etc/hosts')"
        run = on_altered_host(project, change, CHIO_RUN, "--credential=forge", "--", "sh", "-c", script)
    assert (run.stdout.count("refs/heads/main"), other.connections) == (2, 0), run.stderr
    assert f"permit with --net {name}:{other.port}" in run.stderr


@pytest.mark.thorough
def test_a_profile_and_the_gate_narrow_a_credential(project, forge):
    forges.define(project, forge, 'allow = ["* /**"]\n[profiles.reader]\ntools = ["fs.*", "credentials.forge.read"]')
    curl = f"curl -so /dev/null -w '%{{http_code}} ' {forge.url}/x"
    for flag in ("--profile=reader", "--gate=normal_change=deny"):
        assert project.sh(f"{curl}; {curl} -X PUT", "--credential=forge", flag).stdout == "200 403 "
