"""The official MCP client in a real sandbox, and servers written with the official SDK outside it.

Each import of the SDK costs a second, so each run checks a good deal.
"""

import contextlib
import json
import os
import socket
import sys
import threading

import pytest

from support import loopback, scripted_tools
from support.lone_broker import until
from support.project import REPOSITORY, TIMEOUT, ok
from support.remote_tools import Remote

TOKEN = "token-5f1c9e77"
SDK_SERVER = [sys.executable, str(REPOSITORY / "tests/support/sdk_tools.py")]
# Carries out one order for each line: the server, the protocol's mode, and a tool with its arguments, or none to list.
CLIENT = """
    import asyncio, json, os, sys
    from mcp import Client

    async def carry_out(server, mode, tool=None, arguments=None):
        async def progress(*_):
            print('"progress"')

        url = json.loads(os.environ["CHIO_MCP_CONFIG"])["mcpServers"][server]["url"]
        assert url == os.environ[f"CHIO_TOOL_{server.upper()}_URL"]
        async with Client(url, mode=mode) as client:
            if tool is None:
                return [client.protocol_version, *(each.name for each in (await client.list_tools()).tools)]
            result = await client.call_tool(tool, arguments, progress_callback=progress)
            return "error: " * result.is_error + result.content[0].text

    for line in sys.stdin:
        print(json.dumps(asyncio.run(carry_out(*json.loads(line)))))
"""


class Worker:
    def __init__(self, process):
        self.process = process

    def order(self, *order):
        print(json.dumps(order), file=self.process.stdin, flush=True)

    def answer(self):
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def ask(self, *order):
        self.order(*order)
        return self.answer()


@contextlib.contextmanager
def worker(project, *flags):
    with project.start_python(CLIENT, *flags, env={"TRACKER_TOKEN": TOKEN}) as process:
        try:
            yield Worker(process)
        finally:
            process.kill()


@contextlib.contextmanager
def http_server():
    import uvicorn

    from support.sdk_tools import app

    server = uvicorn.Server(uvicorn.Config(app.streamable_http_app(), log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        finally:
            server.should_exit = True
            thread.join(TIMEOUT)


def tool_calls(project):
    return [
        (receipt["decision"]["verdict"], receipt["tool_server"], receipt["tool_name"])
        for receipt in project.receipts()
        if receipt["tool_server"].startswith("tools.")
    ]


@pytest.mark.thorough
def test_the_grant_and_the_profile_decide_what_is_listed_and_what_is_called(project):
    with http_server() as url:
        settings = f"""
            [tools.tracker]
            command = {json.dumps(SDK_SERVER)}
            env = ["TRACKER_TOKEN"]
            [tools.wiki]
            url = "{url}"
            token_env = "TRACKER_TOKEN"
            [profiles.reviewer]
            tools = ["fs.read", "tools.tracker.add", "tools.tracker.whoami", "tools.wiki.*"]
        """
        flags = ["--config", project.write("../tools.toml", settings), "--profile", "reviewer"]
        with worker(project, *flags, "--tool", "tracker", "--tool", "wiki/whoami") as client:
            assert client.ask("tracker", "auto") == ["2026-07-28", "add", "whoami"]
            assert client.ask("wiki", "legacy") == ["2025-11-25", "whoami"]
            assert client.ask("tracker", "auto", "add", {"a": 1, "b": 2}) == "3"
            assert client.ask("tracker", "legacy", "whoami") == "[redacted]"
            assert client.ask("wiki", "auto", "whoami") == "Bearer [redacted]"
            assert "profile reviewer" in client.ask("tracker", "auto", "purge")
            assert client.ask("wiki", "legacy", "purge").startswith(
                "error: chio-run: refused /tools/wiki/purge: outside"
            )
            _, summary = client.process.communicate(timeout=TIMEOUT)

    assert client.process.returncode == 0
    assert "--tool wiki/purge" in summary
    assert tool_calls(project) == [
        ("allow", "tools.tracker", "add"),
        ("allow", "tools.tracker", "whoami"),
        ("allow", "tools.wiki", "whoami"),
        ("deny", "tools.tracker", "purge"),
        ("deny", "tools.wiki", "purge"),
    ]
    assert not [path for path in project.state.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]
    ok(project.ctl("verify"))


@pytest.mark.thorough
def test_the_gate_consent_and_revocation_apply_while_the_worker_runs(project):
    key, notes, waiter = (project.top / name for name in ("ann.key", "notes", "waiter"))
    settings = f"""
        [tools.tracker]
        command = {json.dumps(SDK_SERVER)}
        tiers = {{ read_mail = "read_only", wait = "read_only", note = "standard_change" }}
        [gate]
        standard_change = "ask"
        normal_change = "deny"
        [people]
        ann = "{ok(project.ctl("consent", "key", key)).stdout.split()[-1]}"
        [private]
        "/tools/tracker/read_mail" = "ann"
    """
    config = ["--config", project.write("../tools.toml", settings)]

    def question():
        return json.loads(until(lambda: ok(project.ctl("approve", "--json")).stdout))

    with worker(project, *config, "--tool", "tracker") as client:
        assert client.ask("tracker", "auto")[1:] == ["note", "read_mail", "wait"]
        assert "the gate denies" in client.ask("tracker", "auto", "purge")

        for answer, told in ((["--deny"], "did not approve it"), ([], "noted")):
            client.order("tracker", "legacy", "note", {"path": str(notes)})
            asked = question()
            assert str(notes) in asked["details"] and not notes.exists()
            ok(project.ctl("approve", asked["id"], *answer))
            assert client.answer().endswith(told)
        assert notes.read_text() == "noted\n"

        assert "consent" in client.ask("tracker", "auto", "read_mail")
        ok(project.ctl("consent", "give", "/tools/tracker/read_mail", "--to", "default", "--key", key, *config))
        assert client.ask("tracker", "auto", "read_mail") == "mail"

        assert client.ask("tracker", "auto", "wait", {"path": str(waiter)}) == "progress"
        ok(project.ctl("revoke", "last"))
        assert client.process.wait(TIMEOUT) == 124

    until(lambda: not os.path.exists(f"/proc/{waiter.read_text()}"))
    assert [verdict for verdict, _, _ in tool_calls(project)] == ["deny", "deny", "allow", "deny", "allow", "allow"]


def test_no_process_of_a_tool_server_outlives_a_killed_supervisor(ordinary_project):
    """The server also starts in /, with the caller's umask and only HOME and PATH."""
    project = ordinary_project
    command = [sys.executable, "-S", scripted_tools.__file__, str(project.top / "heard")]
    config = project.write("../tools.toml", f"[tools.tracker]\ncommand = {json.dumps(command)}")
    source = """
        import json, os, sys, urllib.request
        for name in ("surroundings", "spawn"):
            call = json.dumps({"id": 1, "method": "tools/call", "params": {"name": name}}).encode()
            result = json.load(urllib.request.urlopen(os.environ["CHIO_TOOL_TRACKER_URL"], call))["result"]
            print(result["content"][0]["text"])
        sys.stdin.read()
    """
    with project.start_python(source, "--config", config, "--tool", "tracker", umask=0o027) as run:
        try:
            found, processes = (json.loads(run.stdout.readline()) for _ in range(2))
            assert all(os.path.exists(f"/proc/{pid}") for pid in processes)
        finally:
            run.kill()
        assert run.stderr.read() == ""

    assert (found["umask"], found["cwd"], sorted(found["variables"])) == (0o027, "/", ["HOME", "PATH"])
    until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in processes))


def test_the_supervisor_loads_no_parser_of_http_or_mcp(project):
    config = project.write("../tools.toml", '[tools.tracker]\ncommand = ["true"]')
    flags = ["--config", config, "--tool", "tracker", "--net", "a.test"]

    python = (sys.executable, "-X", "importtime", "-c", "from chio_sandbox.cli.start import main; main()")
    run = project.native(*python, *flags, "--", "sh", "-c", 'curl -s "$CHIO_TOOL_TRACKER_URL"')

    loaded = {line.rpartition("|")[2].strip() for line in ok(run).stderr.splitlines()}
    assert "chio_sandbox.supervisor.monitor" in loaded
    assert not loaded & {"mcp", "pydantic", "h11", "httpx2", "asyncio"}


def test_a_server_on_https_is_called_only_if_its_certificate_is_trusted(project):
    trusted, unknown = (loopback.certificate(project.top / name, "localhost") for name in ("a.pem", "b.pem"))
    call = json.dumps({"id": 1, "method": "tools/call", "params": {"name": "echo", "arguments": {}}})
    script = 'for url in $CHIO_TOOL_GOOD_URL $CHIO_TOOL_BAD_URL; do curl -s -d "$0" $url | tr -d "\\n"; echo; done'
    with (
        loopback.running(Remote, "127.0.0.1", certificate=trusted) as good,
        loopback.running(Remote, "127.0.0.1", certificate=unknown) as bad,
    ):
        settings = ""
        for name, server in (("good", good), ("bad", bad)):
            server.session, server.elsewhere = 1, server
            settings += f'tools.{name} = {{ url = "https://localhost:{server.port}/", token_env = "TRACKER_TOKEN" }}\n'
        flags = "--config", project.write("../tools.toml", settings), "--tool=good", "--tool=bad"
        env = {"TRACKER_TOKEN": TOKEN, "SSL_CERT_FILE": str(trusted)}
        run = project.run(*flags, "--", "sh", "-c", script, call, env=env)

    answered, refused = ok(run).stdout.splitlines()
    assert "Bearer [redacted]" in answered
    assert "certificate" in refused + run.stderr and bad.session == 1
