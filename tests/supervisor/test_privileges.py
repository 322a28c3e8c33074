"""What our own processes can still do, tried from inside each. The same attempts just before are the control."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path

import pytest

from chio_sandbox.brokers.launcher import Program, ask
from chio_sandbox.linux import descriptors, landlock
from chio_sandbox.supervisor.launcher_process import LauncherProcess
from support import loopback
from support.launching import descendants, ending, running, status_of, wait_until
from support.model_bench import CLIENT, KEY, Raw, provider_of, settings
from support.project import BACKEND, REPOSITORY, TIMEOUT, needs_namespaces, ok

INSIDER = (sys.executable, "-P", REPOSITORY / "tests/support/insider.py")
ASK_ALL = 'for url in $CHIO_MODELS_URL $CHIO_TOOL_IDLE_URL $http_proxy; do curl -s --noproxy "*" $url; done'
NET = ("--net", "a.invalid")
MODEL = ("--model", "gpt", "--budget", "1")
TOOL = ("--tool", "idle")
SUPERVISOR_KEEPS = ["read the key", "list the state", "write the state", "read outside", "write the workspace"]
SUPERVISOR_KEEPS += ["dial a Unix socket"] * (BACKEND == "seccomp" and landlock.version() < 9)  # as for workers
AS_ON_LINUX_6_1 = "from chio_sandbox.linux import landlock; landlock.version = lambda: 2; "


@pytest.fixture
def attempts(each_user):
    """Each aims at a file, server or process that the test has made."""
    ok(each_user.run("--", "true"))  # which makes the signing key
    outside, unix = each_user.write("../outside/file", "kept"), each_user.top / "socket"
    each_user.write(
        "../home/.config/chio/config.toml", settings("http://a.invalid") + '[tools.idle]\ncommand = ["true"]'
    )
    each_user.env["TEST_KEY"] = KEY
    with loopback.tcp(loopback.echo) as server, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(unix))
        listener.listen()
        yield {
            "read the key": f"open('{each_user.state}/keys/kernel.json').close()",
            "list the state": f"os.listdir('{each_user.state}')",
            "write the state": f"open('{each_user.state}/probe', 'w').close()",
            "read outside": f"open('{outside}').close()",
            "write outside": f"open('{outside}', 'a').close()",
            "create outside": f"os.mkdir('{outside}.d'); os.rmdir('{outside}.d')",
            "write the workspace": f"open('{each_user.workspace}/probe', 'w').close()",
            "dial": f"with socket.socket() as s: s.connect({server.server_address})",
            "dial a Unix socket": f"with socket.socket(socket.AF_UNIX) as s: s.connect('{unix}')",
        }


def kept_by(project, where, attempts, *flags, script="true", first="", report="../report"):
    """The attempts that succeed once the process is confined. All must succeed before."""
    report = project.write(report)
    ok(
        project.native(
            *INSIDER, where, f"{first}probe({str(report)!r}, {attempts!r})", *flags, "--", "sh", "-c", script
        )
    )
    unconfined, confined = map(json.loads, report.read_text().splitlines())
    assert unconfined == list(attempts)
    return confined


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("broker", "flags", "first"),
    [("models", MODEL, ""), ("tools", TOOL, ""), ("net", NET, ""), ("net", NET, AS_ON_LINUX_6_1)],
    ids=["models", "tools", "net", "old Landlock"],
)
def test_a_broker_keeps_only_the_network(each_user, attempts, broker, flags, first):
    certificates = each_user.write("../certificates/readable")
    each_user.env["SSL_CERT_DIR"] = str(certificates.parent)
    attempts |= {
        "run a program": "subprocess.run(['/bin/true'])",
        "signal the supervisor": "os.kill(os.getppid(), 0)",
        "have Linux signal it": "import fcntl; fcntl.fcntl(1, fcntl.F_SETOWN, os.getppid())",
        "read its variables": "open(f'/proc/{os.getppid()}/environ').close()",
        "change a mode": f"os.chmod('{certificates}', 0o644)",
        "truncate what it may read": f"os.close(os.open('{certificates}', os.O_RDONLY | os.O_TRUNC))",
    }
    assert kept_by(each_user, broker, attempts, *flags, script=ASK_ALL, first=first) == ["dial"]


def test_a_state_directory_among_the_certificates_stays_unreadable(each_user, attempts):
    each_user.env["SSL_CERT_DIR"] = str(each_user.top)
    assert kept_by(each_user, "net", attempts, *NET, script=ASK_ALL) == ["read outside", "dial"]


@pytest.mark.thorough
def test_a_certificates_symlink_is_followed_except_into_the_state(each_user, attempts):
    directory = each_user.write("../certificates/readable").parent
    (directory / "0123abcd.0").symlink_to(each_user.top / "outside/file")
    (directory / "0123abcd.1").symlink_to(each_user.state / "keys/kernel.json")
    each_user.env["SSL_CERT_DIR"] = str(directory)
    assert kept_by(each_user, "net", attempts, *NET, script=ASK_ALL) == ["read outside", "dial"]


@pytest.mark.thorough
@pytest.mark.parametrize("where", ["supervisor", "supervisor's thread"])
def test_the_supervisor_writes_only_its_state_and_the_workspace_and_has_no_network(each_user, attempts, where):
    assert kept_by(each_user, where, attempts, "-r", each_user.top / "outside") == SUPERVISOR_KEEPS


def test_a_coordinators_supervisor_is_confined_and_still_starts_sub_workers(each_user, attempts):
    script = "chio-run -- sh -c 'echo > made; exit 7'; test $? = 7 && test -e made"
    grant = ("--allow", "/workspace:read,write,delegate")
    assert kept_by(each_user, "supervisor", attempts, *grant, script=script) == SUPERVISOR_KEEPS


def test_a_launcher_that_starts_no_program_keeps_only_connecting(each_user, attempts):
    path = each_user.top / "socket"
    attempts["run a program"] = "subprocess.run(['/bin/true'])"
    script = f"{sys.executable} -c \"import socket; socket.socket(socket.AF_UNIX).connect('{path}')\""
    kept = kept_by(each_user, "launcher", attempts, "--net", f"unix:{path}", script=script)
    assert kept == ["list the state", "dial a Unix socket"]


@pytest.mark.parametrize("asked", [b"say two", b"say 1\n", b"say 1; id", b"other"])
def test_the_launcher_serves_a_client_only_while_it_asks_for_what_its_own_table_lists(asked):
    tables = {"one": {rb"say (\d)": Program(["/bin/echo"], {})}, "two": {b"other": Program(["/bin/true"], {})}}
    with closing(LauncherProcess(tables, {})) as started:
        stdin, stdout, stderr, pidfd = ask(started.sockets["one"], b"say 1")
        with open(stdin, "w"), open(stdout) as output, open(stderr), open(pidfd):
            assert output.read() == "1\n"
        for request in (asked, b"say 1"):
            with pytest.raises(BrokenPipeError):
                ask(started.sockets["one"], request)


def test_a_sub_workers_supervisor_gets_no_variable_that_leads_to_a_workers_code(project):
    leading = dict.fromkeys(("LD_LIBRARY_PATH", "GCONV_PATH", "OPENSSL_MODULES"), f"{project.workspace}/lib")
    leading |= {name: str(project.write(name, "")) for name in ("OPENSSL_CONF", "SSL_CERT_FILE")}
    project.env |= leading | {"KEPT": "yes"}
    command = ("--allow", "/workspace:read,write,delegate", "--", "chio-run", "--", "sh", "-c", "echo; read line")
    with running(project.start("chio-run", *command, stdin=subprocess.PIPE)) as run:
        assert run.stdout.readline() == "\n", run.stderr.read()
        inner = next(pid for pid in descendants(run.pid) if "runs.subwork" in Path(f"/proc/{pid}/cmdline").read_text())
        names = {entry.partition("=")[0] for entry in Path(f"/proc/{inner}/environ").read_text().split("\0")}
        run.communicate("\n", timeout=TIMEOUT)  # a sub-worker's supervisor would outlast a kill for a moment
    assert names & {"KEPT", *leading} == {"KEPT"}


def test_without_the_quarantine_a_worker_cannot_change_our_own_code(project):
    """Opening to append changes nothing."""
    brokers = Path(descriptors.__file__).parents[1] / "brokers"
    run = project.sh(f"echo > plain && : >> {brokers}/net/server.py", "--no-guard", "host-executed", "-w", brokers)
    assert run.returncode and (project.workspace / "plain").exists()
    assert "install chio-sandbox elsewhere" in run.stderr


def test_the_supervisor_of_a_fork_cannot_write_the_project(each_user, attempts):
    assert "write the workspace" not in kept_by(each_user, "supervisor", attempts, "--fork", script="echo > new")


@pytest.mark.only_on("namespaces", "the other has no anchor")
def test_the_anchor_reaches_nothing_of_the_hosts(each_user, attempts):
    assert kept_by(each_user, "anchor", attempts) == []


@pytest.mark.only_on("namespaces", "it is about their pid 1")
def test_init_only_reads_in_the_workers_view(each_user):
    attempts = {
        "read": "open('/proc/self/status').close()",
        "write": "open('/tmp/probe', 'w').close()",
        "dial": "with socket.socket(type=socket.SOCK_DGRAM) as s: s.connect(('127.0.0.1', 53))",
        "make a Unix socket": "socket.socket(socket.AF_UNIX).close()",
        "fork": "os.waitpid(os.fork() or os._exit(0), 0)",
    }
    copying = (
        "import ctypes, struct; from chio_sandbox.linux.libc import checked, libc; b = ctypes.create_string_buffer(8); "
        "v, one = struct.pack('PN', ctypes.addressof(b), 8), ctypes.c_ulong(1); "
        "checked(libc.process_vm_{}v(1, v, one, v, one, ctypes.c_ulong(0)))"
    )
    attempts |= {
        "read memory": copying.format("read"),
        "write memory": copying.format("write"),
        "take a descriptor": "from chio_sandbox.linux.libc import syscall; syscall(438, syscall(434, 1, 0), 0, 0)",
    }
    assert kept_by(each_user, "init", attempts) == ["read", "read memory"]


@pytest.mark.thorough
def test_the_tracer_has_a_workers_allow_list_and_what_landlock_can_deny(each_user, attempts):
    """It starts within the supervisor's bounds, which take in the run's own sockets."""
    each_user.forbid_namespaces()
    first = (
        f"import glob, socket; (net,) = glob.glob('{each_user.state}/sandboxes/*/net'); "
        "os.dup2(os.open(net, os.O_PATH), 90); "
        "own = socket.create_server('/proc/self/fd/90/own', family=socket.AF_UNIX); "
        "from chio_sandbox.linux import process; keep = process.close_all_but; "
        "process.close_all_but = lambda *kept: keep(*kept, 90, own.fileno()); "
    )
    attempts = {name: attempts[name] for name in ("read outside", "write the state")}
    attempts["make an unlisted call"] = "import fcntl; fcntl.fcntl(0, 15, bytes(8))"  # F_SETOWN_EX
    attempts["dial"] = "with socket.socket(socket.AF_UNIX) as s: s.connect('/proc/self/fd/90/own')"
    kept = kept_by(each_user, "tracer", attempts, "--backend", "seccomp", first=first, report="report")
    assert kept == ["read outside", *["dial"] * (landlock.version() < 9)]


@pytest.mark.thorough
def test_in_namespaces_the_tracer_reads_nothing_outside_the_grant(each_user, attempts):
    needs_namespaces("which are what it tests")
    attempts = {name: attempts[name] for name in ("read outside", "write the state")}
    assert kept_by(each_user, "tracer", attempts, "--backend", "seccomp", report="report") == []


@pytest.mark.thorough
def test_a_tool_server_is_not_confined(each_user):
    status = each_user.top / "status"
    command = ["sh", "-c", f"cat /proc/self/status > {status}"]
    config = each_user.write("../tools.toml", f"[tools.idle]\ncommand = {json.dumps(command)}")

    ok(
        each_user.sh(
            """curl -s $CHIO_TOOL_IDLE_URL -d '{"id": 1, "method": "tools/list"}'""", "--config", config, *TOOL
        )
    )

    def rights(text):
        return [line for line in text.splitlines() if line.startswith(("NoNewPrivs", "Seccomp", "CapEff"))]

    assert rights(status.read_text()) == rights(ok(each_user.native("cat", "/proc/self/status")).stdout)


def as_broker(package, body):
    """The source that puts `body` in the place of a broker, to run once the worker has connected."""
    return f"""if True:
    import asyncio
    from msgspec import Raw
    from chio_sandbox.brokers.http import protocol
    from chio_sandbox.brokers.{package} import server
    from chio_sandbox.kernel.calls import Call, Cost, Hold

    async def serve(context):
        kernel, (listener,) = context.kernel, context.sockets.get("proxy") or context.sockets["models"]
        listener.setblocking(True)
        with listener.accept()[0] as worker:
{textwrap.indent(textwrap.dedent(body), " " * 12)}
            worker.recv(1000)
            worker.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n")
        await asyncio.Future()

    server.serve = serve
"""


HOLD = "hold = await kernel.admit(Call('models', 'gpt', {'model': 'm'}, cost=Cost(*[10**8] * 3)))\n"


def run_as_model_broker(project, body):
    with provider_of(project):
        return project.native(*INSIDER, "models", as_broker("models", body), *MODEL, "--", "sh", "-c", ASK_ALL)


def costs(project):
    asked = [receipt["action"]["parameters"] for receipt in project.receipts()]
    return [Decimal(parameters["cost"]) for parameters in asked if parameters.get("op") == "settle"]


def test_a_broker_can_hold_and_settle_its_own_call(project):
    ok(run_as_model_broker(project, HOLD + "kernel.settle(hold, 10**7, {})"))
    assert costs(project) == [Decimal("0.01")]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("body", "charged"),
    [
        ("await kernel.admit(Call('fs', 'read', {'path': '/workspace/a'}))", "0.1"),
        ("await kernel.admit(Call('process', 'delegate', {}))", "0.1"),
        ("kernel.check(Call('net', 'connect', {'host': 'a.invalid', 'port': 443}))", "0.1"),
        ("await kernel.admit(Call('models', 'gpt', {'op': 'settle', 'cost': '0.00'}))", "0.1"),
        ("await kernel.admit(Call('models', 'gpt', {}, cost=Cost(-5, -5, -5)))", "0.1"),
        ("kernel.settle(hold, -1, {})", "0.1"),
        ("kernel.settle(hold, 10**7, {}); kernel.settle(hold, 0, {})", "0.01"),
        ("kernel.ask(protocol.Retry(0))", "0.1"),
        ("kernel.ask({'type': 'Delegate'})", "0.1"),
        ("kernel.settle(hold, 10**30, {})", "0.1"),
        ("kernel.settle(hold, 0, {'cut_by': 'another'})", "0.1"),
        ("await kernel.admit(Call('models', 'a' * 1000, {}))", "0.1"),
    ],
    ids=[
        *("file", "process", "network", "forged", "negative hold", "negative cost", "twice", "ticket", "unlisted"),
        *("huge cost", "unknown detail", "long name"),
    ],
)
def test_a_request_that_no_sound_broker_makes_ends_the_run(project, body, charged):
    run = run_as_model_broker(project, HOLD + body)

    assert (run.returncode, "may be compromised" in run.stderr) == (125, True), run.stderr
    assert costs(project) == [Decimal(charged)]
    ours = [(each["tool_server"], each["tool_name"]) for each in project.receipts() if each["tool_server"] != "fs"]
    assert ours == [("process", "launch"), ("models", "gpt"), ("models", "gpt"), ("process", "exit")]


@pytest.mark.thorough
def test_the_memory_that_a_brokers_open_calls_take_is_bounded(project):
    body = """
    call = Call('models', 'gpt', {'model': 'm'}, cost=Cost(0, 0, 0), preview='a' * (30 << 20))
    kernel.settle(await kernel.admit(call), 0, {})
    for _ in range(9):
        await kernel.admit(call)
    """
    run = run_as_model_broker(project, body)
    assert (run.returncode, "left too many calls open" in run.stderr, len(costs(project))) == (125, True, 1 + 8)


def test_a_brokers_notices_are_escaped_and_few(project):
    run = ok(run_as_model_broker(project, "for number in range(99): kernel.notify(f'\\x1b[2Jnotice {number}')"))
    assert (run.stderr.count("[2Jnotice"), "\x1b" in run.stderr) == (20, False)


def test_a_broker_gets_no_key_of_anothers(project):
    with provider_of(project):
        body = "kernel.notify(f'it has {sorted({*os.environ, *context.environ})}')"
        run = ok(project.native(*INSIDER, "net", as_broker("net", body), *MODEL, *NET, "--", "sh", "-c", ASK_ALL))
    assert "it has ['LANG']" in run.stderr


@contextmanager
def mid_stream(project, *launcher):
    """A run that holds 90 cents for an endless stream. Its worker asks the proxy once it is sent a line."""

    def endless():
        while True:
            yield b": more\n\n"
            time.sleep(0.02)

    source = f"""{CLIENT}
    reply = send(stream=True, max_output_tokens=9000)
    print(reply.status, flush=True)
    input()
    os.system('curl -s --noproxy "*" $http_proxy')
    input()
    """
    with provider_of(project, "price = { input = 0, output = 100 }") as provider:
        provider.script = lambda asked: Raw(endless(), headers={"content-type": "text/event-stream"})
        command = (*launcher, *MODEL, *NET, "--", sys.executable, "-c", source)
        with running(project.start(*command, stdin=subprocess.PIPE)) as run:
            assert run.stdout.readline() == "200\n", run.stderr.read()
            yield run


def brokers_of(supervisor):
    lines = {pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants(supervisor)}
    return {line.split("\0")[-3].split(".")[2]: pid for pid, line in lines.items() if "brokers.http.main" in line}


def test_a_broker_cannot_settle_anothers_hold(project):
    with mid_stream(project, *INSIDER, "net", as_broker("net", "kernel.settle(Hold('1', 0, None), 0, {})")) as run:
        print(file=run.stdin, flush=True)
        assert (run.wait(TIMEOUT), "the net broker named a hold" in run.stderr.read()) == (125, True)
    assert [receipt["metadata"]["hold"]["id"] for receipt in project.receipts() if "hold" in receipt["metadata"]] == [
        "1"
    ]
    assert costs(project) == [Decimal("0.9")]


def test_the_death_of_a_broker_ends_the_run_and_its_holds_stay_charged(project):
    with mid_stream(project, "chio-run") as run:
        os.kill(brokers_of(run.pid)["models"], signal.SIGKILL)
        assert (run.wait(TIMEOUT), "the models broker died" in run.stderr.read()) == (125, True)
    assert (ending(project)["ended_by"], costs(project)) == ("failure", [Decimal("0.9")])


def test_a_broker_dies_with_the_supervisor_even_if_it_is_not_listening(project):
    with mid_stream(project, "chio-run") as run:
        os.kill(broker := brokers_of(run.pid)["models"], signal.SIGSTOP)
        wait_until(lambda: status_of(broker)["State"][0] == "T")
        with open(descriptors.of_process(broker)) as ended:
            run.kill()
            assert select.select([ended], [], [], TIMEOUT)[0]


@pytest.mark.parametrize(("flags", "started"), [((), []), (NET, ["net"])])
def test_only_the_brokers_that_the_grant_uses_are_started(project, flags, started):
    with running(project.start_python("print(); input()", *flags)) as run:
        run.stdout.readline()
        wait_until(lambda: list(brokers_of(run.pid)) == started)
