"""Programs that know of no proxy. Every address is that of a network or a loopback server that the test has made."""

import asyncio
import json
import os
import socket
import struct
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chio_sandbox.brokers.http.dialling import Dialler, connect_call
from chio_sandbox.brokers.net.names import NameServer
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens.token_format import TokenScope
from support import loopback, own_network
from support.cures import printed_flags
from support.launching import CHIO_RUN, descendants, on_altered_host, running, stands_by
from support.lone_broker import RecordingKernel
from support.loopback import REMOTE
from support.own_network import HAS_IPV6, V4, V6
from support.project import BACKEND, TIMEOUT, ok

TXT, SRV = 16, 33

CLIENT = """
import errno, json, socket, ssl

def reach(host, port, says=b"hello"):
    try:
        with socket.create_connection((host, port), 100) as connection, connection.makefile("rb") as lines:
            greeting = lines.readline()
            connection.sendall(says)
            connection.shutdown(socket.SHUT_WR)
            assert lines.read() == says
            return greeting.decode().strip()
    except socket.gaierror:
        return "unknown"
    except OSError as error:
        return "reset" if error.errno in (errno.ECONNRESET, errno.ENOTCONN) else errno.errorcode[error.errno]

def hello(name):
    outgoing = ssl.MemoryBIO()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
    except ssl.SSLWantReadError:
        return outgoing.read()
"""


def run_on_own_host(project, source, *flags):
    names = project.write("../hosts", f"{V4} db.test a.wild.test b.wild.test\n")
    command = (CHIO_RUN, *flags, "--", sys.executable, "-c", CLIENT + textwrap.dedent(source))
    setup = f"""
        import runpy
        bind({str(names)!r}, "/etc/hosts")
        runpy.run_path({own_network.__file__!r})["run"](sys.argv[2:])
    """
    return on_altered_host(project, setup, *command)


def net_receipts(project, tool="connect"):
    return [
        (receipt["decision"]["verdict"], receipt["action"]["parameters"])
        for receipt in project.receipts()
        if (receipt["tool_server"], receipt["tool_name"]) == ("net", tool)
    ]


def test_names_wildcards_and_addresses_are_reached_beside_the_workers_own_server(each_user):
    source = f"""
        found = [reach("db.test", 5432)]
        kept = socket.create_connection(("db.test", 5432))
        own = socket.create_server(("0.0.0.0", 5432))
        found += [reach("DB.test.", 5432), reach("a.wild.test", 443, hello("b.wild.test")), reach({V4!r}, 5432)]
        found += [reach("db.test", 22), reach({V4!r}, 22), reach("other.invalid", 443)]
        found += [reach("a.wild.test", 443, hello("fronted.invalid"))]
        found += [reach({V6!r}, 5432), reach({V6!r}, 22)] if {HAS_IPV6} else []
        assert socket.gethostbyname("a.wild.test") != socket.gethostbyname("b.wild.test")
        socket.create_connection(("localhost", 5432)).sendall(b"mine")
        assert own.accept()[0].recv(4) == b"mine"
        print(json.dumps(found))
    """
    hosts = ("db.test:5432", "*.wild.test", V4, f"{V4}:5432", f"[{V6}]:5432")
    run = ok(run_on_own_host(each_user, source, *(f"--net={host}" for host in hosts)))

    reached = [f"{V4} 5432", f"{V4} 5432", f"{V4} 443", f"{V4} 5432"]
    refused = ["ECONNREFUSED", "ECONNREFUSED", "unknown", "reset"]
    assert json.loads(run.stdout) == [*reached, *refused, *([f"{V6} 5432", "ECONNREFUSED"] * HAS_IPV6)]
    cures = ["db.test:22", f"{V4}:22", "other.invalid", "fronted.invalid:443", *[f"[{V6}]:22"] * HAS_IPV6]
    assert printed_flags(run.stderr)[1::2] == cures
    assert [verdict for verdict, _ in net_receipts(each_user)].count("deny") == len(cures)
    first = {"host": "db.test", "port": 5432, "address": V4}
    assert net_receipts(each_user)[0] == ("allow", first)
    assert ("allow", first | {"sent": 5, "received": len(f"{V4} 5432\nhello")}) in net_receipts(each_user, "close")


def test_with_no_host_granted_each_attempt_has_a_receipt_and_udp_fails_at_once(project):
    source = f"""
        print(reach({V4!r}, 443), reach("upload.invalid", 443))
        try:
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ({V4!r}, 53))
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    run = ok(run_on_own_host(project, source))
    assert run.stdout == "ECONNREFUSED unknown\nENETUNREACH\n"
    assert printed_flags(run.stderr) == ["--net", f"{V4}:443", "--net", "upload.invalid"]


def test_a_program_that_waits_for_no_answer_leaves_its_receipts(project):
    source = f"""
        asked = {query(b"a.invalid")!r}
        if {BACKEND == "seccomp"}:
            socket.create_connection(("127.0.0.1", 53)).sendall(len(asked).to_bytes(2) + asked)
        else:
            socket.socket(type=socket.SOCK_DGRAM).sendto(asked, ("127.0.0.1", 53))
        socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK).connect_ex(({V4!r}, 22))
    """
    assert sorted(printed_flags(ok(run_on_own_host(project, source)).stderr)[1::2]) == [f"{V4}:22", "a.invalid"]


def test_a_broker_that_starts_late_loads_no_library_of_the_workers(project):
    script = "for name in ssl.so.3 seccomp.so.2 m.so.6; do echo bad > lib$name; done; getent hosts a.invalid"
    run = project.sh(script, env={"LD_LIBRARY_PATH": f"{project.workspace}:{os.environ.get('LD_LIBRARY_PATH', '')}"})
    assert (run.returncode, "refused connect /net/a.invalid" in run.stderr) == (2, True), run.stderr


@pytest.mark.thorough
def test_many_connections_at_once_each_reach_their_host(project):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        print(*set(ThreadPoolExecutor(50).map(lambda n: reach("db.test", 5432, b"%d" % n), range(100))))
    """
    assert ok(run_on_own_host(project, source, "--net=db.test:5432", f"--net={V4}:5432")).stdout == f"{V4} 5432\n"
    assert len(net_receipts(project)) == len(net_receipts(project, "close")) == 100


@pytest.mark.thorough
def test_a_flood_of_names_ends_the_run(project):
    config = project.write("../limits.toml", "[limits]\nrefusals = 50")
    run = project.python(f"{CLIENT}\nfor n in range(10**9): reach(f'{{n}}.invalid', 80)", "--config", config)
    assert "ended after 50 refusals" in run.stderr
    assert len(run.stderr.splitlines()) < 20


def query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return struct.pack("!6H", 7, 0x100, 1, 0, 0, 0) + labels + struct.pack("!BHH", 0, kind, 1)


def test_the_name_server_asks_the_kernel_anew_and_records_a_name_once_for_both_families():
    granted = set()
    kernel = RecordingKernel(lambda call: None if call.parameters["host"] in granted else "outside the grant")
    server = NameServer(kernel)

    def ask(name, kind=1):
        answer = server.answer(query(name, kind))
        return answer[3] & 0xF, tuple(answer[-4:]) if answer[7] else None

    assert [ask(b"a.invalid"), ask(b"a.invalid", 28), ask(b"b.invalid", 16), ask(b"a b.invalid")] == [(3, None)] * 4
    assert [ask(b"app.localhost"), ask(b"chio-sandbox", 28)] == [(0, (127, 0, 0, 1)), (0, None)]
    assert ask(b"1.0.1.240.in-addr.arpa", 12) == (3, None)
    granted.add("a.invalid")
    assert [ask(b"A.invalid"), ask(b"a.invalid", 28)] == [(0, (240, 1, 0, 1)), (0, None)]
    assert server.host_at("240.1.0.1") == "a.invalid"
    assert [call.parameters["host"] for _, call in kernel.receipts] == ["a.invalid", "b.invalid", "a b.invalid"]


@given(st.binary(max_size=40), st.integers(0, 30))
def test_a_malformed_query_gets_no_address(tail, kept):
    answer = NameServer(RecordingKernel(lambda call: "outside the grant")).answer(query(b"a.invalid")[:kept] + tail)
    assert answer is None or answer[7] == 0


def test_a_port_is_free_once_its_connection_has_ended(each_user):
    source = """
        import contextlib, socket, time
        with socket.create_connection({server}) as connection:
            assert connection.makefile().read() == "bye"
        deadline = time.monotonic() + 45  # less than TIME_WAIT lasts
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                socket.socket().bind(("", {server}[1]))
                print("bound")
                break
            time.sleep(0.01)
    """
    with loopback.tcp(lambda connection: connection.sendall(b"bye")) as server:
        run = each_user.python(source.format(server=(REMOTE, server.port)), f"--net={REMOTE}:{server.port}")
    assert ok(run).stdout == "bound\n"


def test_a_program_that_asks_only_for_configured_families_finds_its_hosts(project):
    source = """
        for name, family in (("db.test", socket.AF_INET), ("localhost", socket.AF_UNSPEC)):
            print(*sorted({each[4][0] for each in socket.getaddrinfo(name, 1, family, flags=socket.AI_ADDRCONFIG)}))
    """
    found = ok(run_on_own_host(project, source, "--net=db.test:5432")).stdout.splitlines()
    assert found == ["240.1.0.1", "127.0.0.1 ::1" if HAS_IPV6 else "127.0.0.1"]


def test_a_withheld_error_page_keeps_its_status_on_a_direct_connection(project):
    def refuse(connection):
        connection.sendall(b"HTTP/1.0 404 No\r\n\r\n" + loopback.read_head(connection))

    source = """
        import http.client
        client = http.client.HTTPConnection("db.test")
        client.request("GET", "/")
        print((answer := client.getresponse()).status, b"Basic" in answer.read())
    """
    with loopback.tcp(refuse, address="127.0.0.1") as company:
        project.env |= {"http_proxy": f"http://me:word@127.0.0.1:{company.port}", "no_proxy": "none.invalid"}
        names = project.write("../hosts", f"{REMOTE} db.test\n")
        command = CHIO_RUN, "--net=db.test", f"--net={REMOTE}", "--", sys.executable, "-c", textwrap.dedent(source)
        assert ok(on_altered_host(project, f"bind({str(names)!r}, '/etc/hosts')", *command)).stdout == "404 False\n"


def name_server(**options):
    kernel = RecordingKernel(lambda call: None if call.parameters["host"] == "a.invalid" else "outside the grant")
    kernel.notify = (said := []).append
    return NameServer(kernel, **options), kernel.receipts, said


def test_only_a_sound_name_gets_an_address_even_under_a_credentials_wildcard():
    server, receipts, _ = name_server(has_credential=lambda name: name.endswith(".invalid"))
    assert [server.answer(query(name))[7] for name in (b"x\r\ny.invalid", b"x/y.invalid", b"y.invalid")] == [0, 0, 1]
    assert len(receipts) == 2


def test_a_name_is_dialled_in_the_form_that_was_judged():
    server, _, _ = name_server()
    answer = server.answer(query(b"a.invalid-").replace(b"-", b"."))
    assert server.host_at(socket.inet_ntoa(answer[-4:])) == "a.invalid"


def test_a_question_about_a_service_is_one_about_its_host():
    server, receipts, said = name_server()
    asked = [(b"_grpc_config.a.invalid", TXT), (b"_db._tcp.a.invalid", SRV), (b"_db._tcp.b.invalid", SRV)]
    assert [server.answer(query(*each))[3] & 0xF for each in asked] == [0, 0, 3]
    assert [call.parameters["host"] for _, call in receipts] == ["b.invalid"]
    assert ["no SRV records for a.invalid" in text for text in said] == [True]


def test_a_mistyped_address_is_no_refusal():
    server, receipts, _ = name_server()
    assert (server.answer(query(b"999.1.1.1"))[3] & 0xF, receipts) == (3, [])


def test_a_revocation_cuts_a_connection_that_is_still_being_made():
    async def play():
        dialler = Dialler(RecordingKernel(), None, {})
        await dialler.admit(connect_call("a.invalid", 443), None)
        dialler.cut_outside(Scope(TokenScope()))
        await asyncio.sleep(0)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(play())


def test_a_worker_can_never_write_what_the_waiting_broker_will_load(project):
    libraries = project.write("../libraries/empty", "").parent
    project.env |= {"OPENSSL_CONF": str(project.write("openssl.cnf", "")), "LD_LIBRARY_PATH": str(libraries)}
    with running(project.start_python("print('ready'); input()")) as run:
        assert run.stdout.readline() == "ready\n", run.stderr.read()
        (shell,) = filter(stands_by, Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split())
        variables = Path(f"/proc/{shell}/environ").read_text()
        widened = project.ctl("allow", "last", "-w", libraries)
        run.communicate("\n", timeout=TIMEOUT)
    assert (f"LD_LIBRARY_PATH={libraries}\0" in variables, "OPENSSL_CONF" in variables) == (True, False)
    assert widened.returncode and "a broker's LD_LIBRARY_PATH relies" in widened.stderr


def test_a_worker_can_never_write_what_a_brokers_helper_will_load(project):
    outside = project.write("../libraries/empty", "").parent
    settings = project.write("../tools.toml", '[tools.idle]\ncommand = ["true"]')
    project.env |= {
        "OPENSSL_CONF": str(project.write("openssl.cnf", "")),
        "LD_LIBRARY_PATH": f"{project.workspace}/lib:{outside}",
    }
    with running(project.start_python("print('ready'); input()", "--config", settings, "--tool", "idle")) as run:
        assert run.stdout.readline() == "ready\n", run.stderr.read()
        children = [Path(f"/proc/{pid}") for pid in descendants(run.pid)]
        (launcher,) = (child for child in children if b"brokers.launcher" in (child / "cmdline").read_bytes())
        variables = (launcher / "environ").read_text()
        run.communicate("\n", timeout=TIMEOUT)
    assert (f"LD_LIBRARY_PATH={outside}\0" in variables, "OPENSSL_CONF" in variables) == (True, False)
