"""Real runs under a grant in a real PostgreSQL, which they reach by a cable that the tests cut."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from support import scripted_tools
from support.launching import wait_until
from support.memory import memory_of
from support.model_bench import CLIENT, Say, provider_of
from support.postgres import PASSWORD, Cable, Server
from support.project import BACKEND, TIMEOUT, ok
from support.puppet import confined

pytestmark = pytest.mark.thorough
READ = "attempt(Path('file').read_text)"


def joined(project, url, *terms):
    """The id of a new fleet grant."""
    project.env["CHIO_LEDGER"] = url
    project.write("file", "text")
    ok(project.ctl("fleet", "join", "--name", "alpha"))
    return re.search(r"fleet-[\w-]{36}", ok(project.ctl("grant", "--fleet", "--to", "evals", *terms)).stdout)[0]


def summary_of(worker):
    worker.process.stdin.close()
    return worker.process.stderr.read()


def link_of(worker):
    (link,) = (each for each in psutil.Process(worker.process.pid).children() if "link_process" in each.cmdline()[-1])
    return link


def test_a_run_that_is_cut_off_refuses_calls_and_goes_on_when_the_ledger_returns(ordinary_project, ledger_url):
    with Cable(ledger_url) as cable:
        grant = joined(ordinary_project, cable.url)
        ordinary_project.write("unseen")
        with confined(ordinary_project, "--grant", grant) as worker:
            assert worker.eventually(f"{READ} == 'text'")
            cable.sent.clear()
            worker.do(f"for n in range(300): Path(f'new{{n}}').write_text('x'), {READ}")
            others = [
                sent
                for sent in cable.sent
                if b"BEGIN" in sent and not re.search(b"FROM changes|leases|INTO checkpoints", sent)
            ]
            assert len(others) < 30  # the pulse, the leases and the checkpoints go by the clock
            assert not any(b"counts" in sent or b"holds" in sent for sent in cable.sent)

            worker.do("held = open('file', 'r+b', 0)")
            cable.cut()
            assert worker.eventually(f"{READ} == 'EACCES'")
            assert worker("attempt(os.mkdir, 'made')") == "EACCES"
            for name in ("unseen", "missing", str(ordinary_project.workspace / "unseen")):
                assert worker(f"attempt(os.stat, {name!r})") == "EACCES"
            assert worker("attempt(held.write, b't')") == ("EACCES" if BACKEND == "namespaces" else 1)
            if BACKEND == "seccomp":  # where it keeps the full use of an open file
                assert worker("os.fstat(held.fileno()).st_size, held.seek(0)") == (4, 0)
            cable.mend()
            assert worker.eventually(f"{READ} == 'text'")
            assert worker("os.mkdir('made'), held.write(b't')") == (None, 1)
            said = summary_of(worker)
    assert "all calls were refused until it was back" in said
    assert "run again once 'chioctl doctor' can reach the ledger" in said
    assert "ledger" in {each["metadata"]["term"] for each in ordinary_project.receipts("--outcome", "deny")}


def test_money_is_counted_exactly_across_a_restart_and_a_killed_runs_hold_stays(project):
    with Server(fsync="off") as server, provider_of(project) as provider:
        grant = joined(project, url := server.new_database(), "--model", "gpt", "--budget", "1", "--max-calls", "999")

        def charged():
            return server.sql("SELECT used FROM counts WHERE counter LIKE '%usd'", url)[0][0]

        with confined(project, "--grant", grant) as worker:
            worker.do(CLIENT)
            assert worker.eventually("post(max_output_tokens=99)[0] == 200")
            wait_until(lambda: not server.sql("SELECT FROM holds", url))
            one = charged()
            server.stop()
            worker.send("any(post(max_output_tokens=99)[0] == 200 or time.sleep(0.1) for _ in range(900))")
            server.start()
            assert worker.receive() is True
            wait_until(lambda: not server.sql("SELECT FROM holds", url))
            assert (charged(), len(provider.asked)) == (2 * one, 2)

            def kill_the_run(asked):
                worker.process.kill()
                worker.process.wait()
                return Say("too late")

            provider.script = kill_the_run
            worker.send("post(max_output_tokens=99)")
            worker.process.wait(TIMEOUT)
        held = charged()
        assert held > 3 * one
        ok(project.run("--grant", grant, "--", "true"))
        ok(project.ctl("gc", "--older-than", "0s"))
        assert charged() == held


def test_the_runs_of_a_machine_share_a_connection_and_outlive_the_one_that_has_it(project, ledger_url, postgres):
    grant = joined(project, ledger_url)
    ours = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'chio' AND datname = current_database()"
    with confined(project, "--grant", grant) as first, confined(project, "--grant", grant) as second:
        assert first.eventually(f"{READ} == 'text'") and second.eventually(f"{READ} == 'text'")
        wait_until(lambda: postgres.sql(ours, ledger_url) == [(1,)])

        (link := link_of(second)).kill()
        ok(project.ctl("revoke", grant, env={"CHIO_HOME": str(other(project))}))
        assert "has been revoked" in first.process.stderr.read()
        assert second.eventually(f"{READ} == 'EACCES'")
        assert "the link to the ledger died" in summary_of(second)
    assert not link.is_running()


def other(project):
    """A second machine's state directory."""
    ok(project.ctl("fleet", "join", "--name", "beta", env={"CHIO_HOME": str(state := project.top / "beta")}))
    return state


def test_a_run_that_is_cut_off_still_ends_on_a_signal_and_seals_its_log(project, ledger_url):
    with Cable(ledger_url) as cable:
        grant = joined(project, cable.url, "--max-calls", "999")
        with confined(project, "--grant", grant) as worker:
            assert worker.eventually(f"{READ} == 'text'")
            link = link_of(worker)
            cable.cut()
            assert worker(READ) == "EACCES"  # it can't be counted, so it waits until the ledger counts as lost
            worker.process.send_signal(signal.SIGTERM)
            assert worker.process.wait(TIMEOUT) == 128 + signal.SIGTERM
            assert "refused until the end" in worker.process.stderr.read()
        wait_until(lambda: not link.is_running() or link.status() == psutil.STATUS_ZOMBIE)
        refused = project.run("--grant", grant, "--", "true")
        assert (refused.returncode, "the ledger at 127.0.0.1" in refused.stderr) == (125, True)
        ok(project.run("--", "true"))
        own = re.search(r"cap-[\w-]{36}", ok(project.ctl("grant", "--to", "local")).stdout)[0]
        ok(project.ctl("revoke", own[:-4]))
    ok(project.ctl("verify", env={"CHIO_LEDGER": ""}))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can read the memory of these processes")
def test_only_the_supervisor_and_its_link_have_the_password(project, ledger_url):
    command = json.dumps([sys.executable, "-S", scripted_tools.__file__, str(project.top / "heard")])
    project.write("../home/.config/chio/config.toml", f"tools.local.command = {command}")
    grant = joined(project, ledger_url, "--tool", "local")
    with confined(project, "--grant", grant, "--receipts", project.top / "copy") as worker:
        call = '{"id": 1, "method": "tools/call", "params": {"name": "halve", "arguments": {}}}'
        assert "result" in worker(f"subprocess.getoutput('''curl -s -d '{call}' $CHIO_TOOL_LOCAL_URL ''')")
        everyone = [supervisor := psutil.Process(worker.process.pid), *supervisor.children(recursive=True)]
        holders = {each for each in everyone if any(PASSWORD.encode() in part for part in memory_of(each.pid))}
        assert len(everyone) >= 8
        assert holders == {supervisor, link_of(worker)}
        assert PASSWORD not in summary_of(worker)
    ok(project.ctl("export", "-o", project.top / "bundle"))
    assert [path for path in project.top.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()] == []


def test_a_launch_is_refused_that_would_show_the_worker_the_way_to_the_ledger(project):
    url, outside = f"postgresql://chio:{PASSWORD}@db.invalid/x", project.write("../outside/passwords").parent
    for option, flags, said in (
        ("", ["--env", "CHIO_LEDGER"], "would hand the worker CHIO_LEDGER's secret"),
        ("", ["--env", f"DB={PASSWORD}"], "would hand the worker CHIO_LEDGER's secret"),
        (f"?sslrootcert={project.workspace}/ca.pem", [], "where a worker can or could write"),
        (f"?host={outside}", ["-w", outside], "where a worker can or could write"),
        (f"?passfile={outside}/passwords", ["-r", outside], "the worker could read"),
    ):
        refused = project.run(*flags, "--", "true", env={"CHIO_LEDGER": url + option})
        assert (refused.returncode, said in refused.stderr, PASSWORD in refused.stderr) == (125, True, False)

    project.env["CHIO_LEDGER"] = f"{url}?sslrootcert={outside}/ca.pem"
    with confined(project) as worker:
        worker.do("pass")
        assert "on which the link to the ledger relies" in project.ctl("allow", "last", "-w", outside).stderr


def test_a_projects_settings_name_no_ledger(project, ledger_url):
    with Cable(ledger_url) as cable:
        project.write("chio.toml", f'run.env = ["CHIO_LEDGER={cable.url}"]')
        ok(project.ctl("trust"))
        ok(project.sh("chio-run -- true", "--delegable"))
        assert "CHIO_LEDGER" in project.ctl("fleet", "join", "--name", "alpha").stderr
        assert cable.sent == []


def test_doctor_checks_the_ledger(project, ledger_url):
    def check(url):
        (line,) = (
            line for line in project.ctl("doctor", env={"CHIO_LEDGER": url}).stdout.splitlines() if "ledger" in line
        )
        return line

    assert "has fsync off" in check(ledger_url)
    with Server() as server:
        assert "of 100 connections in use; this machine has not joined" in check(server.new_database())
