"""The seccomp back end's sockets. Every address is one that the test, or its worker, has bound."""

import json
import socket
import struct
import sys
from pathlib import Path

import pytest

from support import loopback, socket_manners
from support.launching import running
from support.loopback import REMOTE
from support.own_network import HAS_IPV6
from support.project import TIMEOUT, ok

SECCOMP = "--backend=seccomp"


def test_programs_see_their_sockets_as_they_would_natively(project):
    source = Path(socket_manners.__file__).read_text()
    variable = f"HAS_IPV6={'1' * HAS_IPV6}"
    native = ok(project.native("env", variable, sys.executable, "-c", source))
    confined = ok(project.python(source, SECCOMP, f"--env={variable}"))
    assert json.loads(confined.stdout) == json.loads(native.stdout)
    assert "datagram" not in confined.stderr


@pytest.mark.thorough
def test_two_sandboxes_and_the_host_can_have_one_port(project):
    source = """
        import socket
        with socket.create_server({address}) as server:
            print("ready", flush=True)
            socket.create_connection({address}).sendall(input().encode())
            print(server.accept()[0].recv(9).decode())
    """
    with loopback.tcp(loopback.echo, address="127.0.0.1") as host:
        source = source.format(address=host.server_address)
        with running(project.start_python(source, SECCOMP)) as a, running(project.start_python(source, SECCOMP)) as b:
            assert [run.stdout.readline() for run in (a, b)] == ["ready\n"] * 2
            said = [run.communicate(f"{word}\n", timeout=TIMEOUT)[0] for run, word in ((a, "a"), (b, "b"))]
    assert (said, host.connections) == (["a\n", "b\n"], 0)


def test_a_connection_to_a_host_is_made_refused_and_cut_as_tcps_is(project):
    def talk(connection):
        asked = connection.recv(1)
        connection.sendall(b"part" if asked == b"c" else b"%d" % len(loopback.read_all(connection)))
        if asked == b"c":
            connection.recv(1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.close()

    source = """
        import errno, select, socket
        for address in {granted}, {refused}:
            hasty = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            print(errno.errorcode[hasty.connect_ex(address)])
            select.select([], [hasty], [])
            print(errno.errorcode.get(hasty.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)))
        with socket.socket() as client:
            print(errno.errorcode[client.connect_ex({refused})], client.connect_ex({granted}))
            client.sendall(b"c")
            print(client.getpeername() == {granted}, client.recv(4))
            client.sendall(b".")
            try:
                client.recv(1)
            except ConnectionResetError:
                print("reset")
        with socket.create_connection({granted}, 100) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
            client.sendall(b"u")
            for size in (1, 20_000, 30_000, 3_000_000, 1):
                client.sendall(bytes(size))
            client.shutdown(socket.SHUT_WR)
            print(client.makefile().read())
    """
    with loopback.tcp(talk) as granted, loopback.tcp(talk) as refused:
        source = source.format(granted=granted.server_address, refused=refused.server_address)
        run = ok(project.python(source, SECCOMP, f"--net={REMOTE}:{granted.port}"))
    verdicts = ["EINPROGRESS", "None", "EINPROGRESS", "ECONNREFUSED", "ECONNREFUSED 0"]
    assert (run.stdout.splitlines(), refused.connections) == ([*verdicts, "True b'part'", "reset", "3050002"], 0)


@pytest.mark.thorough
def test_a_port_that_the_workers_server_has_is_not_forwarded_later(project):
    with loopback.tcp(loopback.echo, address="127.0.0.1") as host:
        source = f"import socket; own = socket.create_server({host.server_address}); input('ready\\n')"
        with running(project.start_python(source, SECCOMP)) as run:
            assert run.stdout.readline() == "ready\n"
            added = project.ctl("allow", "last", "--net", f"localhost:{host.port}")
            run.communicate("\n", timeout=TIMEOUT)
    assert added.returncode and "stop that server" in added.stderr


def test_the_summary_explains_a_datagram_and_only_the_loopback_device_shows(project):
    source = """
        import errno, socket
        own = socket.socket(type=socket.SOCK_DGRAM)
        own.bind(("127.0.0.1", 0))
        try:
            own.sendto(b"x", own.getsockname())
        except OSError as error:
            print(errno.errorcode[error.errno], socket.if_nameindex())
    """
    run = ok(project.python(source, SECCOMP))
    assert (run.stdout, "carries no datagrams" in run.stderr) == ("ENETUNREACH [(1, 'lo')]\n", True)
