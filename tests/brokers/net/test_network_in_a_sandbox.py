"""Real clients in real sandboxes, against loopback servers that stand for the internet."""

import base64
import hashlib
import io
import json
import os
import socket
import sys
import tarfile
import threading
import zipfile

import pytest

from support import loopback
from support.launching import CHIO_RUN, on_altered_host
from support.loopback import REMOTE
from support.project import TIMEOUT, ok

NODE = """
const get = (url) =>
  new Promise((ok, no) => require(url.split(":")[0]).get(url, (r) => r.on("data", ok)).on("error", no));
for (const url of process.argv.slice(2))
  for (const way of [async () => (await fetch(url)).text(), () => get(url)])
    way().then(String, (error) => (error.cause ?? error).message).then(console.log);
"""


NAME = "packages.example.test"


def run_with_names(project, hosts, port, *arguments):
    """On a host whose /etc/hosts leads NAME to REMOTE, so that the confined proxy's own resolver is used."""
    names = project.write("../hosts", f"{REMOTE} {NAME}\n")
    flags = (f"--net={host}:{port}" for host in hosts)
    return on_altered_host(project, f"bind({str(names)!r}, '/etc/hosts')", CHIO_RUN, *flags, *arguments)


def connections(project):
    return [
        (receipt["decision"]["verdict"], parameters["host"], parameters["port"])
        for receipt in project.receipts()
        if receipt["tool_server"] == "net"
        and receipt["tool_name"] != "close"
        and (parameters := receipt["action"]["parameters"])
    ]


def publish(project, site, origin):
    """A page, a wheel, an npm package and a git repository."""
    (site / "page").write_text("hello")
    with zipfile.ZipFile(site / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    manifest = {"name": "tiny", "version": "1.0.0"}
    with tarfile.open(site / "tiny.tgz", "w:gz") as archive:
        entry = tarfile.TarInfo("package/package.json")
        entry.size = len(json.dumps(manifest))
        archive.addfile(entry, io.BytesIO(json.dumps(manifest).encode()))
    digest = base64.b64encode(hashlib.sha512((site / "tiny.tgz").read_bytes()).digest()).decode()
    versions = {"1.0.0": {**manifest, "dist": {"tarball": f"{origin}/tiny.tgz", "integrity": f"sha512-{digest}"}}}
    (site / "tiny").write_text(json.dumps({"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}))
    git = "git init -q && git add page && git -c user.name=a -c user.email=a@b commit -qm a && git update-server-info"
    ok(project.native("sh", "-c", git, cwd=site))


@pytest.mark.thorough
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_pip_npm_curl_git_and_node_need_no_set_up(project, scheme):
    site = project.top / "site"
    site.mkdir()
    certificate = loopback.certificate(project.top / "server.pem", NAME)
    authority = project.write("authority.crt", "-----BEGIN CERT" + certificate.read_text().split("-----BEGIN CERT")[1])
    project.write("get.js", NODE)
    trust = ("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS", "PIP_CERT")
    with (
        loopback.files(site, certificate=certificate if scheme == "https" else None) as server,
        loopback.files(site) as ungranted,
    ):
        origin, refused = (f"{scheme}://{NAME}:{each.port}" for each in (server, ungranted))
        publish(project, site, origin)
        script = f"""
            set -e; cd /tmp
            curl -sS {origin}/page; echo
            git clone -q {origin}/.git clone && cat clone/page; echo
            {sys.executable} -m pip download -q --disable-pip-version-check --no-index -f {origin}/ tiny
            npm install --no-audit --no-update-notifier --fetch-retries 0 --registry {origin} tiny >&2
            ls -d *.whl node_modules/*
            node /workspace/get.js {origin}/page
            node /workspace/get.js {refused}/page
        """
        flags = (
            [f"--env={name}={authority}" for name in trust] if scheme == "https" else [f"--env=PIP_TRUSTED_HOST={NAME}"]
        )
        run = ok(run_with_names(project, [NAME, REMOTE], server.port, *flags, "--", "sh", "-c", script))

    target = f"{NAME}:{ungranted.port}"
    refusal = f"connect ECONNREFUSED 240.1.0.1:{ungranted.port}"
    fetched = ["hello", "hello", "node_modules/tiny", "tiny-1.0-py3-none-any.whl", "hello", "hello"]
    assert run.stdout.splitlines() == [*fetched, refusal, refusal]
    assert f"--net {target}" in run.stderr
    made = [("allow", NAME, server.port)] * server.connections
    assert (connections(project), ungranted.connections) == ([*made, *[("deny", NAME, ungranted.port)] * 2], 0)


def test_a_forwarded_port_works_beside_the_workers_own_servers(each_user):
    source = """
        import http.server, socket, sys, threading, urllib.request
        with socket.create_connection(("localhost", {port})) as database:
            database.sendall(b"select 1")
            database.shutdown(socket.SHUT_WR)
            print(database.makefile().read())
        own = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=own.handle_request).start()
        print(urllib.request.urlopen(f"http://localhost:{{own.server_port}}/").status)
    """
    with loopback.tcp(loopback.echo, address="127.0.0.1") as database:
        run = ok(each_user.python(source.format(port=database.port), "--net", f"localhost:{database.port}"))

    assert run.stdout == "select 1\n200\n"
    assert connections(each_user) == [("allow", "localhost", database.port)]


def test_a_granted_name_that_leads_to_loopback_needs_its_address_granted(project):
    project.write("../site/page", "hello")
    with loopback.files(project.top / "site") as server:

        def fetch(*hosts):
            url = f"http://{NAME}:{server.port}/page"
            return ok(run_with_names(project, hosts, server.port, "--", "curl", "-s", url)).stdout

        assert f"must be granted too; permit with --net {REMOTE}:{server.port}," in fetch("*.example.test", "*")
        assert f"permit with --net {REMOTE}:{server.port}" in project.ctl("why", "last").stdout
        assert server.connections == 0
        assert fetch("*.example.test", REMOTE) == "hello"


def test_revocation_cuts_a_tunnel_in_flight(project):
    flowing, cut = threading.Event(), threading.Event()

    def talk(connection):
        try:
            while connection.recv(1 << 16):
                flowing.set()
        except ConnectionResetError:
            cut.set()

    with loopback.tcp(talk) as server:
        source = f"""
            import http.client, os, time
            proxy = http.client.HTTPConnection(os.environ["https_proxy"].removeprefix("http://"))
            proxy.set_tunnel("{REMOTE}", {server.port})
            while True:
                proxy.send(b"data")
                time.sleep(0.01)
        """
        with project.start_python(source, "--net", f"{REMOTE}:{server.port}") as run:
            try:
                assert flowing.wait(TIMEOUT)
                ok(project.ctl("revoke", project.receipts()[-1]["capability_id"]))
                assert run.wait(TIMEOUT) == 124
            finally:
                run.kill()
        assert cut.wait(TIMEOUT)


@pytest.mark.skipif(not os.path.exists("/proc/net/if_inet6"), reason="this host has no IPv6")
def test_a_forward_finds_a_server_that_listens_only_on_ipv6(project):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        port = deaf.getsockname()[1]
        with loopback.files(project.top, address="::1", port=port):
            ok(project.run("--net", f"localhost:{port}", "--", "curl", "-f", f"http://127.0.0.1:{port}/"))
