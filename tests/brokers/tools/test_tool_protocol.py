"""The tool broker's protocol, against servers that misbehave. One broker serves all, since its start costs a second."""

import contextlib
import http.client
import json
import select
import socket
import sys
from types import SimpleNamespace

import pytest

from chio_sandbox.brokers.http.context import BrokerContext
from chio_sandbox.brokers.tools import methods, server
from chio_sandbox.brokers.tools.servers import ToolServer
from chio_sandbox.linux import descriptors
from chio_sandbox.planning import launcher_tables
from chio_sandbox.supervisor.launcher_process import LauncherProcess
from support import loopback, scripted_tools
from support.lone_broker import SECONDS, RecordingKernel, listener, serving, until
from support.remote_tools import Remote

TOKEN = 'to/ken+"5f1c9e'


def start_launcher(servers, environ):
    started = LauncherProcess({"tools": launcher_tables.tool_servers(SimpleNamespace(servers=servers), environ)}, {})
    return started.process, started.sockets["tools"]


class Broker:
    def __init__(self, directory):
        self.directory, self.listener, self.kernel, self.said = directory, listener(), RecordingKernel(), []

    def scripted(self, name, manner="", **fields):
        command = (sys.executable, "-S", scripted_tools.__file__, str(self.directory / name), manner)
        return ToolServer(name, command=command, **{"env": ("TRACKER_TOKEN", "MODE=quiet"), **fields})

    @contextlib.contextmanager
    def serving(self, *servers):
        environ = {"TRACKER_TOKEN": TOKEN, "OTHER_KEY": "not for it", "HOME": "/home/someone", "TERM": "xterm"}
        by_name = {each.name: each for each in servers}
        launcher, to_launcher = start_launcher(by_name, environ)
        self.kernel.notify = self.said.append
        context = BrokerContext(
            {"tools": [self.listener], "tool_servers": [to_launcher]}, by_name, environ, self.kernel
        )
        with launcher, to_launcher, serving(server.serve(context)):
            yield

    def post(self, name, body, **headers):
        connection = http.client.HTTPConnection(*self.listener.getsockname(), timeout=SECONDS)
        body = body if isinstance(body, bytes) else json.dumps({"jsonrpc": "2.0", **body}).encode()
        connection.request("POST", f"/{name}", body, {key.replace("_", "-"): value for key, value in headers.items()})
        return connection

    def request(self, name, method, /, **params):
        return json.load(self.post(name, {"id": 1, "method": method, "params": params}).getresponse())

    def start_call(self, name, tool, arguments=None, meta=None, **headers):
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        return self.post(name, {"id": 1, "method": "tools/call", "params": params}, **headers)

    def call(self, name, tool, **arguments):
        result = json.load(self.start_call(name, tool, arguments).getresponse())["result"]
        return ("error: " if result.get("isError") else "") + result["content"][0]["text"]

    def heard(self, name, method):
        with contextlib.suppress(FileNotFoundError):
            messages = map(json.loads, (self.directory / name).read_text().split("\n")[:-1])
            return [message["params"] for message in messages if message.get("method") == method]
        return []


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    made = Broker(tmp_path_factory.mktemp("tools"))
    with (
        made.listener,
        loopback.running(Remote) as remote,
        loopback.tcp(loopback.echo) as made.elsewhere,
        socket.socket() as deaf,
    ):
        remote.session, remote.elsewhere = 1, made.elsewhere
        deaf.bind((loopback.REMOTE, 0))
        with made.serving(
            made.scripted("tracker"),
            made.scripted("frail"),
            made.scripted("sloppy", "sloppy"),
            *(made.scripted(manner, manner) for manner in scripted_tools.EMPTY_CURSOR),
            made.scripted("slow", timeout=1),
            made.scripted("stateless", "stateless"),
            made.scripted("dies", "dies"),
            made.scripted("mute", "mute", start_timeout=0.2),
            made.scripted("keyless", env=("UNSET",)),
            ToolServer("missing", command=(str(made.directory / "absent"),)),
            ToolServer("deaf", url=f"http://{loopback.REMOTE}:{deaf.getsockname()[1]}/"),
            *(
                ToolServer(name, url=f"http://{loopback.REMOTE}:{remote.port}/{name}", token_env="TRACKER_TOKEN")
                for name in ("forgetful", "denies", "redirects", "garbles", "streams")
            ),
        ):
            yield made


@pytest.fixture
def broker(shared):
    shared.kernel.__init__()
    return shared


def test_only_tools_are_advertised_and_only_offered_ones_listed(broker):
    broker.kernel.hidden = {"tools.tracker.hidden"}

    greeting = broker.request("tracker", "initialize", protocolVersion="2025-03-26")["result"]
    listed = broker.request("tracker", "tools/list")["result"]["tools"]

    assert greeting["capabilities"] == {"tools": {}}
    assert (greeting["protocolVersion"], greeting["instructions"]) == ("2025-03-26", "Be kind.")
    assert [tool["name"] for tool in listed] == [name for name in scripted_tools.TOOLS if name != "hidden"]
    assert broker.kernel.receipts == []


def test_an_empty_cursor_is_followed_and_does_no_harm_where_it_meant_the_end(broker):
    listed = [broker.request(name, "tools/list")["result"]["tools"] for name in scripted_tools.EMPTY_CURSOR]

    assert [[tool["name"] for tool in tools] for tools in listed] == [["look", "change"], ["look"], ["look"]]


@pytest.mark.parametrize("name", ["sloppy", "stateless"])
def test_an_invalid_tool_costs_only_itself_and_the_user_is_told_once(broker, name):
    for _ in range(2):
        assert [tool["name"] for tool in broker.request(name, "tools/list")["result"]["tools"]] == ["look", "change"]

    (notice,) = (said for said in broker.said if f"{name} defines tools" in said)
    assert "bare-" in notice and "(no name), hidden, none;" in notice and TOKEN not in notice


def test_a_tools_execution_is_passed_on_in_the_versions_that_have_it(broker):
    stateless = {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}

    assert broker.request("continues", "tools/list")["result"]["tools"][0]["execution"] == {"taskSupport": "optional"}
    assert "execution" not in broker.request("continues", "tools/list", _meta=stateless)["result"]["tools"][0]


def test_half_of_a_surrogate_pair_costs_one_character_on_every_transport(broker):
    for name in ("tracker", "forgetful", "streams"):
        assert broker.call(name, "halve") == "😀 \ufffd \\ud83d \ufffd"
    assert broker.request("continues", "tools/list")["result"]["tools"][0]["description"] == "\ufffd"
    for text in ("\ud83d", "\ude00 cut", "\ud83d cut here"):
        refusal = broker.request("tracker", "tools/call", name="look", arguments={"a": text})
        assert "half of a surrogate pair" in refusal["error"]["message"]


def test_the_server_gets_exactly_the_arguments_whose_hash_is_recorded(broker):
    params = b'{"name": "look", "arguments": {"b": 1, "a": [1.5, null], "b": 2}, "_meta": {"x": 1}, "task": {}}'

    broker.post("tracker", b'{"id": 1, "method": "tools/call", "params": %b}' % params).getresponse().read()

    [(verdict, call)] = broker.kernel.receipts
    assert (verdict, call.server, call.tool) == ("allow", "tools.tracker", "look")
    assert call.parameters == {"arguments_hash": broker.kernel.salted_hash(b'{"a":[1.5,null],"b":2}')}
    sent = broker.heard("tracker", "tools/call")[-1]
    assert list(sent.pop("_meta")) == ["progressToken"]
    assert sent == {"name": "look", "arguments": {"a": [1.5, None], "b": 2}}


def test_a_refusal_is_a_result_that_the_model_can_read(broker):
    broker.kernel.objection = lambda call: "outside the grant"

    assert broker.call("tracker", "hidden") == "error: chio-run: refused /tools/tracker/hidden: outside the grant"
    assert "hidden" not in [params["name"] for params in broker.heard("tracker", "tools/call")]


def test_nothing_but_tools_passes_in_either_direction(broker):
    for method in ("resources/list", "resources/read", "prompts/get", "logging/setLevel", "tasks/get"):
        assert broker.request("tracker", method, uri="file:///x")["error"]["code"] == -32601
        assert broker.heard("tracker", method) == []

    assert [verdict for verdict, _ in broker.kernel.receipts] == ["deny", "deny"]
    assert broker.call("tracker", "pester") == "[true, true, true]"
    assert broker.heard("tracker", "initialize")[0]["capabilities"] == {}


def test_a_server_gets_only_its_own_variables(broker):
    found = json.loads(broker.call("tracker", "surroundings"))

    own = {"TRACKER_TOKEN": "[redacted]", "MODE": "quiet"}
    assert found["variables"] == {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/home/someone", **own}
    assert found["cwd"] == "/"


def test_an_echoed_credential_is_taken_out_of_results_progress_and_errors(broker):
    result = broker.request("tracker", "tools/call", name="leak")["result"]
    waiting = broker.start_call("stateless", "hang", meta={"progressToken": "p"}, accept="text/event-stream")
    with waiting.getresponse() as stream:
        progress = next(json.loads(line[5:]) for line in stream if line.startswith(b"data:"))

    assert result["content"][0]["text"] == "[redacted] bWU6" + "X" * 18 + "U="
    assert result["structuredContent"] == {"[redacted]": ["[redacted]"]}
    assert "5f1c9e" not in repr(result)
    assert progress["params"] == {"progress": 1, "message": "[redacted]", "progressToken": "p"}
    assert broker.call("tracker", "complain").endswith("tracker reported an error: bad token [redacted]")


def test_a_lost_http_session_is_reopened_with_the_servers_token(broker):
    assert [broker.call("forgetful", "look") for _ in range(2)] == ["Bearer [redacted]"] * 2


def test_a_server_of_the_stateless_protocol_serves_a_client_of_the_older_one(broker):
    assert json.loads(broker.call("stateless", "look", a=1)) == {"tool": "look", "arguments": {"a": 1}}


def test_each_failure_to_start_is_explained_to_the_worker_and_the_user(broker):
    causes = {
        "dies": "exited before it answered",
        "mute": "gave no answer in 0.2s",
        "keyless": "needs the variable UNSET",
        "missing": "can't be run (No such file or directory)",
        "deaf": "can't be reached",
        "denies": "refused the credentials (HTTP 401)",
        "redirects": "redirects elsewhere",
        "garbles": "not valid MCP",
    }
    for name, cause in causes.items():
        told = broker.request(name, "initialize")["error"]["message"]
        assert cause in told and "no database" not in told
        assert cause in broker.call(name, "look")
        assert [line for line in broker.said if line.startswith(f"the tool server {name} did not start")]

    assert [line for line in broker.said if line.endswith("no database")]
    assert broker.elsewhere.connections == 0


def test_a_crash_or_garbage_fails_one_call_and_the_next_works(broker):
    for tool, cause in (("crash", "exited before"), ("garble", "not valid MCP"), ("nonsense", "not valid MCP")):
        assert cause in broker.call("frail", tool)
        assert broker.call("frail", "look") == '{"tool": "look", "arguments": {}}'

    assert len(broker.heard("frail", "tools/call")) == 6
    assert [line for line in broker.said if line.endswith("\x1b[2Jdying with [redacted]")]


def test_a_call_that_hangs_is_given_up_and_cancelled(broker):
    assert "raise tools.slow.timeout. The call may have taken effect" in broker.call("slow", "hang")
    until(lambda: broker.heard("slow", "notifications/cancelled"))


def test_a_cancel_or_a_disconnect_abandons_a_parked_call_and_no_other(broker):
    broker.kernel.parks = lambda call: True
    calls = {name: broker.start_call("tracker", "change", {"by": name}, mcp_session_id=name) for name in "abc"}
    until(lambda: len(broker.kernel.parked) == 3)

    broker.post("tracker", {"method": "notifications/cancelled", "params": {"requestId": 1}}, mcp_session_id="a")
    calls["b"].close()
    until(lambda: len(broker.kernel.abandoned) == 2)
    broker.kernel.release()

    assert "cancelled" in json.load(calls["a"].getresponse())["error"]["message"]
    assert "result" in json.load(calls["c"].getresponse())
    assert [p["arguments"] for p in broker.heard("tracker", "tools/call") if p["name"] == "change"] == [{"by": "c"}]


def test_a_disconnect_during_a_long_call_cancels_it_at_the_server(broker, monkeypatch):
    """Until then, the client gets keep-alive comments."""
    monkeypatch.setattr(server, "KEEP_ALIVE_SECONDS", 0.01)
    with broker.start_call("tracker", "hang", accept="text/event-stream").getresponse() as stream:
        assert stream.readline() == b": waiting\n"
        until(lambda: "hang" in [params["name"] for params in broker.heard("tracker", "tools/call")])

    until(lambda: broker.heard("tracker", "notifications/cancelled"))


def test_bad_requests_get_a_reason_and_a_receipt(broker):
    call = b'{"id": 1, "method": "tools/call", "params": {"name": "%b", "arguments": %b}}'
    bodies = [b"", b"\xff", b"[]", b'{"id": {}}', b" " * (server.MAX_BODY + 1), call % (b"look", b"[1]")]
    bodies += [call % (name, b"{}") for name in (b"", b"*", b"a\\nb", b"x" * 200, b"\xff")]
    bodies += [call % (b"look", b'{"a": %b}' % value) for value in (b"[" * 5000 + b"]" * 5000, b"1e999", b'"\\ud800"')]

    for name, body in (*(("tracker", body) for body in bodies), ("other", b"{}")):
        assert json.load(broker.post(name, body).getresponse())["error"]["message"].startswith("chio-run: ")
    assert [verdict for verdict, _ in broker.kernel.receipts] == ["deny"] * (len(bodies) + 1)


def test_arguments_too_deep_for_the_sdk_fail_that_call_alone(broker):
    nested = json.loads("[" * 400 + "]" * 400)

    assert (
        "nested too deeply"
        in broker.request("tracker", "tools/call", name="look", arguments={"a": nested})["error"]["message"]
    )
    assert broker.call("tracker", "look") == '{"tool": "look", "arguments": {}}'


def test_arguments_of_too_many_values_are_refused_but_the_same_as_text_pass(broker):
    value = [0] * 250_001
    assert (
        "250,000 values"
        in broker.request("tracker", "tools/call", name="look", arguments={"a": value})["error"]["message"]
    )
    assert json.loads(broker.call("tracker", "look", a=str(value)))["arguments"] == {"a": str(value)}


def test_a_large_result_passes_and_a_huge_one_is_an_error(broker):
    assert len(broker.call("tracker", "big", size=3 << 20)) == 3 << 20
    assert "more than 32 MiB" in broker.call("tracker", "big", size=33 << 20)


def test_the_calls_under_way_are_bounded_in_number_and_in_memory(broker, monkeypatch):
    monkeypatch.setattr(server, "MAX_HELD", 100_000)
    broker.kernel.parks = lambda call: call.tool == "change"
    with contextlib.closing(broker.start_call("tracker", "change", {"text": "x" * 60_000})):
        until(lambda: broker.kernel.parked)
        assert broker.start_call("tracker", "look", {"text": "x" * 60_000}).getresponse().status == 503
        assert b"dropped" in broker.start_call("tracker", "big", {"size": 60_000}).getresponse().read()
        monkeypatch.setattr(methods, "MAX_CALLS", 1)
        assert "under way already" in broker.call("tracker", "look")

    until(lambda: broker.kernel.abandoned)
    assert len(broker.call("tracker", "big", size=60_000)) == 60_000


def test_a_server_that_is_started_again_has_its_earlier_process_ended():
    servers = {"idle": ToolServer("idle", command=("sh", "-c", "echo $$; exec sleep 600"))}
    launcher, to_launcher = start_launcher(servers, {})

    def start():
        to_launcher.send(b"idle")
        stdin, stdout, stderr = socket.recv_fds(to_launcher, 1, 3)[1]
        with open(stdin, "wb"), open(stdout) as output, open(stderr):
            return descriptors.of_process(int(output.readline()))

    with launcher, to_launcher:
        first, second = start(), start()
        assert select.select([first, second], [], [], SECONDS)[0] == [first]
    assert select.select([second], [], [], SECONDS)[0] == [second]
