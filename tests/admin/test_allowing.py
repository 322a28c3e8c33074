"""`chioctl allow` on real runs."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from chio_sandbox import USD, Computer
from support import forge, loopback
from support.model_bench import CLIENT, Say, provider_of
from support.project import BACKEND, ok
from support.puppet import confined, for_init, patched

ADDS_A_PLACE_TO_WRITE = pytest.mark.only_on("namespaces", "a new place to write takes a mount")


def allow(project, *flags):
    return json.loads(ok(project.ctl("allow", "last", "--json", *flags)).stdout)["id"]


def refused(project, *flags):
    result = project.ctl("allow", "last", *flags)
    assert result.returncode, result.stdout
    return result.stderr


def grants_of(project, path):
    return [
        receipt["capability_id"]
        for receipt in project.receipts()
        if receipt["action"]["parameters"].get("path") == str(path) and receipt["decision"]["verdict"] == "allow"
    ]


@ADDS_A_PLACE_TO_WRITE
def test_a_late_path_is_granted_quarantined_revoked_and_undone(each_user):
    project = each_user
    file = project.write("../data/file", "first")
    other = project.write("../data/other", "kept")
    with confined(project) as worker:
        assert worker(f"open('{file}').read()") == "ENOENT"
        reading = allow(project, "-r", "../data")
        assert worker(f"open('{file}').read()") == "first"
        assert worker(f"open('{file}', 'w')") == "EACCES"

        writing = allow(project, "-w", "../data")
        worker.do(f"""
            held = open('{file}', 'wb', buffering=0); held.write(b'second')
            os.unlink('{other}'); os.makedirs('{file.parent}/.vscode')
            Path('{file.parent}/.vscode/tasks.json').write_text('planted')
        """)
        assert (file.read_text(), other.exists()) == ("second", False)
        assert not (file.parent / ".vscode/tasks.json").exists()
        assert worker(f"open('{file.parent}/.vscode/tasks.json').read()") == "planted"

        assert "which goes on" in ok(project.ctl("revoke", writing)).stderr
        assert worker("held.write(b'third')") == "EACCES"
        assert worker(f"open('{file}').read()") == "second"
    assert worker.process.returncode == 0
    assert grants_of(project, file) == [reading, writing, reading]
    added = [receipt for receipt in project.receipts() if receipt["tool_name"] == "allow"]
    assert [receipt["action"]["parameters"]["grant"]["id"] for receipt in added] == [reading, writing]
    ok(project.ctl("undo"))
    assert (file.read_text(), other.read_text()) == ("first", "kept")


@pytest.mark.thorough
@ADDS_A_PLACE_TO_WRITE
def test_a_late_path_appears_where_scratch_space_or_the_frame_was(each_user):
    project = each_user
    in_home, beside = project.write("../home/notes/file", "notes"), project.write("../beside", "beside")
    with tempfile.TemporaryDirectory(dir="/tmp") as top, confined(project) as worker:
        os.chmod(top, 0o777)
        os.mkdir(f"{top}/out", 0o777), os.chmod(f"{top}/out", 0o777)
        Path(top, "lone").write_text("lone")
        assert worker(f"os.path.exists('{top}'), os.path.exists('{project.home}')") == (False, True)
        allow(project, "-w", f"{top}/out", "-r", f"{top}/lone", "-r", "~/notes")
        worker.do(f"Path('{top}/out/made').write_text('made')")
        assert Path(top, "out/made").read_text() == "made"
        assert worker(f"open('{top}/lone').read(), open(os.path.expanduser('~/notes/file')).read()") == (
            "lone",
            "notes",
        )
        assert worker(f"open('{in_home}', 'a')") == "EACCES"

        allow(project, "-w", "..")  # which holds the workspace, the home and the state directory
        assert worker("open('../beside').read()") == "beside"
        worker.do("Path('../beside').write_text('changed'); Path('own').write_text('own')")
        worker.do(f"Path('{project.home}/.bashrc').write_text('planted')")
        assert worker("os.listdir('../state')") == "ENOENT"
    assert (beside.read_text(), project.read("own")) == ("changed", "own")
    assert not (project.home / ".bashrc").exists()


def test_a_late_path_passes_the_checks_of_a_launch(project):
    ruled = project.write("../data/ruled/file", "ruled")
    project.write("../data/free", "free")
    project.write(".env", "TOKEN=abcdefghijklmnopqrstuvwxyz")
    project.write("chio.toml", f'[[rules]]\nname = "kept"\ndeny = ["read"]\npaths = ["{project.top}/data/r*/**"]')
    with confined(project) as worker:
        worker.do(f"os.symlink('{project.home}', 'planted')")
        assert "a worker could have made that link" in refused(project, "-r", "planted")
        assert "state directory" in refused(project, "-r", project.state / "keys")
        assert "no model route" in refused(project, "--budget", "1")
        allow(project, "-r", "../data")
        assert worker(f"attempt(open, '{ruled}'), open('../data/free').read()") == ("EACCES", "free")

        assert worker("open('.env')") == "EACCES"
        opening = allow(project, "-w", ".env")
        assert worker("held = open('.env', 'r+b', buffering=0); held.read(5)") == b"TOKEN"
        if BACKEND == "seccomp":  # which would end the run over an open file
            assert "start one with -w" in refused(project, "-w", "../data")
            worker.do("held.close()")
        ok(project.ctl("revoke", opening))
        assert worker("open('.env')") == "EACCES"
        assert BACKEND == "seccomp" or worker("held.write(b'late')") == "EACCES"
    assert "no run is live" in refused(project, "-r", "../data")


def test_a_late_host_is_reached_and_its_connections_end_with_its_grant(each_user):
    project = each_user
    with loopback.tcp(loopback.echo, address="127.0.0.1") as server, confined(project) as worker:
        port = server.server_address[1]
        connect = f"link = socket.create_connection(('localhost', {port})); link.sendall(b'hello'); link.recv(5)"
        assert worker(connect) == "ECONNREFUSED"
        added = allow(project, "--net", f"localhost:{port}")
        assert worker(connect) == b"hello"
        ok(project.ctl("revoke", added))
        assert worker("link.recv(1)") == "ECONNRESET"
        assert worker(connect) in ("ECONNRESET", "EPIPE", "ECONNREFUSED")
    connects = [receipt for receipt in project.receipts() if receipt["tool_name"] == "connect"]
    first, *later = (receipt["capability_id"] == added for receipt in connects)  # localhost has two addresses
    assert (first, set(later)) == (True, {False})


@pytest.mark.thorough
def test_the_records_understand_a_further_grant(project):
    file = project.write("../data/file", "first")
    with confined(project) as worker:
        assert worker(f"open('{file}')") == "ENOENT"
        run = worker("os.environ['CHIO_RUN']")
        assert f"chioctl allow {run} -r {file.parent}" in project.ctl("why", "last").stdout
        inside = "subprocess.run(['chioctl', 'why', *{}], capture_output=True, text=True).stdout"
        assert "data" not in worker(inside.format([])), "a worker must not learn that a hidden name exists"
        assert f"chioctl allow {run} -r {file.parent}" in worker(inside.format(["../data"]))
        added = allow(project, "-r", "../data")
        assert worker(f"open('{file}').read()") == "first"
        assert f"added to run {run}" in ok(project.ctl("grants")).stdout
        assert "another computer" in project.run("--grant", added, "--", "true").stderr
    assert "added to" not in ok(project.ctl("grants")).stdout
    ok(project.ctl("verify", project.state / f"runs/{run}.jsonl"))
    assert f"{file.parent}:read, added by the owner" in ok(project.ctl("receipts", "--run", run)).stdout
    used = next(
        each for each in project.receipts("--run", run) if each["action"]["parameters"].get("path") == str(file)
    )
    assert "by the further grant" in ok(project.ctl("why", f"{run}:{used['metadata']['seq']}")).stdout
    assert tomllib.loads(ok(project.ctl("learn", run)).stdout)["run"]["read"] == [str(file)]
    ok(project.ctl("report", run, "-o", "../report.html"))
    assert added in project.read("../report.html")


def test_late_money_joins_what_is_left_and_is_spent_last(project, monkeypatch):
    """A call's worst case needs five cents, and it costs three."""
    asking = f"{CLIENT}\n    for _ in sys.stdin: print(*post(input='word ' * 2000, max_output_tokens=4000), flush=True)"
    with provider_of(project) as provider:
        provider.script = lambda asked: Say("x", input_tokens=5000, output_tokens=1000)
        for name, value in project.env.items():
            monkeypatch.setenv(name, value)
        computer = Computer.open(project.workspace)
        own = computer.grant(to="spender", resources={"/workspace": "read", "/models/gpt": "invoke"}, budget="0.02")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with computer.start([sys.executable, "-c", asking], grant=own, **pipes) as process:

            def ask():
                print(file=process.stdin, flush=True)
                return process.stdout.readline()

            assert "chioctl allow last --budget" in ask()
            added = process.allow(budget="0.04")
            assert ask().startswith("200")
    assert (own.spent, added.spent, process.spent) == (USD("0.02"), USD("0.01"), USD("0.03"))
    assert "spent of $0.06" in ok(project.ctl("report")).stdout
    assert process.returncode == 0, "the work went on, so the budget did not stop it"
    assert [each.grant_id for each in process.receipts if each.resource == "/models/gpt"] == [
        own.id,
        added.id,
        added.id,
    ]


@pytest.mark.thorough
def test_a_late_credential_is_used_unseen_until_it_is_revoked(project):
    with forge.running(project.top) as server, confined(project) as worker:
        shell = "subprocess.run({!r}, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout"
        fetch = shell.format(f"curl -sS {server.url}/echo")
        worker.do("roots = Path('/etc/ssl/certs/ca-certificates.crt').read_text()")
        forge.define(project, server)
        added = allow(project, "--credential", "forge")
        assert "the credential forge relies" in refused(project, "-w", project.top / "forge.pem")
        assert '"path": "/echo"' in (echo := worker(fetch)) and forge.TOKEN not in echo
        placeholder = worker(shell.format(". /etc/chio/credentials.sh; echo $FORGE_TOKEN")).strip()
        assert placeholder.startswith("ghp_") and placeholder != forge.TOKEN
        ok(project.ctl("revoke", added))
        assert "/echo" not in worker(fetch) and len(server.seen) == 1
    assert not any(forge.TOKEN.encode() in path.read_bytes() for path in project.state.rglob("*") if path.is_file())


@pytest.mark.thorough
def test_the_system_wide_settings_bind_a_further_grant(project):
    system = project.write("../etc/system.toml", 'permit.hosts = ["a.invalid"]\nforbid.options = ["-w"]')
    patch = f"""if True:
        from chio_sandbox.config import system_file; system_file._require_only_root_can_change = lambda path: None
        from chio_sandbox.policy import resolve; resolve.SYSTEM_FILE = {str(system)!r}
    """
    with patched(project, patch.rstrip()) as worker:
        worker.do("started = True")
        assert "is not permitted" in refused(project, "--net", "b.invalid")
        assert "-w is forbidden" in refused(project, "-w", project.home)
        allow(project, "--net", "a.invalid")


@pytest.mark.parametrize("has_overlays", [pytest.param(True, marks=pytest.mark.thorough), False])
def test_a_fifo_that_the_host_makes_in_the_runtime_takes_no_writes(project, has_overlays):
    runtime = project.write("../tool/file").parent
    patch = "" if has_overlays else "from chio_sandbox.linux import mounts; mounts.overlay = lambda *_: open('/absent')"
    with patched(project, patch + "\n" + for_init(patch), "--runtime", runtime) as worker:
        worker.do("started = True")
        os.mkfifo(runtime / "fifo"), os.chmod(runtime / "fifo", 0o666)
        with open(os.open(runtime / "fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
            worker(f"os.write(os.open('{runtime}/fifo', os.O_RDWR), b'through')")
            assert not reader.read()
        assert worker(f"open('{runtime}/file', 'w')") == "EROFS"
        if not has_overlays:
            assert "can't be given a new path to write" in refused(project, "-w", project.home)


@pytest.mark.thorough
def test_a_program_that_a_profile_lists_cannot_become_writable(project):
    tool = project.write("../tool/bin/tool", "#!/bin/sh", mode=0o755)
    listed = json.dumps([os.path.realpath(sys.executable), str(tool)])
    project.write("../home/.config/chio/config.toml", f'[profiles.few]\ntools = ["fs.*"]\nprograms = {listed}')
    with confined(project, "--profile", "few", "--runtime", tool.parent) as worker:
        worker.do("started = True")
        assert f"could then change {tool}" in refused(project, "-w", "../tool")
        allow(project, "-r", "../tool")


@pytest.mark.thorough
def test_a_late_credential_comes_from_the_runs_settings_as_no_worker_has_changed_them(project):
    chosen = project.write("mine.toml", "")
    with forge.running(project.top) as server:
        forge.define(project, server)  # with a ca_file, which the run guards as it does settings
        with confined(project, "--config", chosen) as worker:
            worker.do("started = True")
            allow(project, "--credential", "forge")
            ok(project.sh("""echo '[credentials.forge]\nkey_command = ["false"]' > mine.toml"""))
            assert "mine.toml has changed" in refused(project, "--credential", "forge")


@pytest.mark.thorough
def test_the_search_path_of_a_tool_server_cannot_become_writable(project):
    directory = project.write("../tools/bin/helper").parent
    project.env["PATH"] += f":{directory}"
    with confined(
        project, "--tool", "own", "--config", project.write("../own.toml", '[tools.own]\ncommand = ["cat"]')
    ) as worker:
        worker.do("started = True")
        assert f"{directory}, on which the tool server own relies" in refused(project, "-w", "../tools")


def test_the_certificates_that_a_broker_trusts_stay_as_they_are(project):
    bundle, linked, outside = (project.write(name, "root") for name in ("corp.crt", "linked.crt", "../late/a.crt"))
    hashed = project.write("hashed/README").parent
    (hashed / "0123abcd.0").symlink_to(linked)
    project.env |= {"SSL_CERT_FILE": "corp.crt", "SSL_CERT_DIR": str(hashed), "REQUESTS_CA_BUNDLE": str(outside)}
    with confined(project) as worker:
        for path in (bundle, linked, hashed / "4567abcd.0"):
            assert worker(f"open('{path}', 'a')") == "EACCES"
        assert worker("Path('other.crt').write_text(open('corp.crt').read())") == 4
        assert f"could then change {outside}" in refused(project, "-w", outside.parent)


def test_why_inside_keeps_a_named_resources_host_path_to_itself(project):
    place = project.write("../whereabouts/file").parent
    script = f"echo > /named/file; chioctl why; chioctl why /named/file; echo ---; chioctl why {place}"
    said, guessed = project.sh(script, f"--resource=/named={place}", "--allow=/named:read").stdout.split("---")
    assert said.count("write /named/file") == 2 and "whereabouts" not in said
    assert f"read {place}: outside the grant" in guessed


@pytest.mark.thorough
def test_the_network_broker_takes_news_of_any_size(project):
    with forge.running(project.top) as server, confined(project) as worker:
        worker.do("started = True")
        roots = project.top / "forge.pem"
        roots.write_text(roots.read_text() * (110_000 // roots.stat().st_size))
        for name in ("a", "b"):
            project.write("../home/.config/chio/config.toml")
            forge.define(project, server, name=name)
            added = allow(project, "--credential", name)
        ok(project.ctl("revoke", added))
        assert '"path": "/echo"' in worker(f"subprocess.getoutput('curl -sS {server.url}/echo')")
