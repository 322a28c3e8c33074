"""What the seccomp back end does about descriptors and calls that it can't serve as the other one does."""

import json
import os
import signal
import sys
import time

import pytest

from chio_sandbox.brokers.files.host import copy_data
from chio_sandbox.confine.seccomp import heartbeat
from chio_sandbox.errors import SandboxError
from chio_sandbox.store import sandboxes
from chio_sandbox.supervisor import live_socket
from support import loopback
from support.forking import GIT, native, state_of
from support.launching import on_altered_host, wait_until
from support.project import TIMEOUT, ok
from support.puppet import confined, patched

SECCOMP = ("--backend", "seccomp")


def lend(project, worker, file):
    worker.do("pass")
    grant = json.loads(ok(project.ctl("allow", "last", "--json", "-r", "../late")).stdout)["id"]
    worker.do(f"kept = open({str(file)!r}, 'rb')")
    return grant


def test_a_supervisor_that_does_not_answer_is_named(project, monkeypatch):
    monkeypatch.setattr(live_socket, "_SECONDS_TO_CATCH_UP", 0)
    state = state_of(project)
    for run in ("deaf", "gone"):
        os.close(sandboxes.create(state, run)[1])
    with live_socket.listening(state, "deaf"), pytest.raises(SandboxError, match="of run deaf answers"):
        live_socket.await_runs(state)


@pytest.mark.thorough
def test_a_suspended_run_delays_no_revocation_and_does_not_go_on(project):
    file, shell = project.write("../late/file", "text"), project.workspace.parent / "shell"
    os.mkfifo(shell)
    as_if_stopped = f"import signal; signal.raise_signal = lambda number: open({str(shell)!r}).read()"
    with patched(project, as_if_stopped, *SECCOMP) as worker:
        grant = lend(project, worker, file)
        worker.process.send_signal(signal.SIGTSTP)
        state, deadline = state_of(project), time.monotonic() + TIMEOUT
        while not any(sandboxes.is_suspended(state, run) for run in sandboxes.names(state)):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        with open(shell, "w"):
            ok(project.ctl("revoke", grant))
        assert worker.process.wait(TIMEOUT) == 124


@pytest.mark.thorough
def test_a_stopped_supervisors_workers_are_held_and_read_nothing_after_a_revocation(project):
    file = project.write("../late/file", "before")
    with confined(project, *SECCOMP) as worker:
        grant, state = lend(project, worker, file), state_of(project)
        worker.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: any(sandboxes.is_suspended(state, run) for run in sandboxes.names(state)))
        worker.process.send_signal(signal.SIGCONT)
        worker.do("log = open('log', 'wb', buffering=0)")
        worker.do(
            "threading.Thread(target=lambda: [*iter(lambda: time.sleep(0.01) or log.write(kept.read()), -1)]).start()"
        )
        wait_until((project.workspace / "log").read_text)
        worker.process.send_signal(signal.SIGSTOP)
        ok(project.ctl("revoke", grant))
        file.write_text("before, and after")
        worker.process.send_signal(signal.SIGCONT)
        assert worker.process.wait(TIMEOUT) == 124
    assert (project.workspace / "log").read_text() == "before"


@pytest.mark.thorough
def test_a_redacted_copy_ends_the_run_with_its_grant(project):
    late = project.write("../late/hidden", "secret").parent
    project.write("chio.toml", f'[[rules]]\nname = "no"\ndeny = ["read"]\npaths = ["{late.resolve()}/hidden"]')
    native(project, f"{GIT} init -q; git add .; {GIT} commit -qm first; git repack -adq", cwd=late)
    (pack,) = late.glob(".git/objects/pack/*.pack")
    with confined(project, *SECCOMP) as worker:
        grant = lend(project, worker, pack)
        assert worker("kept.read().hex()") != pack.read_bytes().hex()
        ok(project.ctl("revoke", grant))
        assert worker.process.wait(TIMEOUT) == 124


@pytest.mark.thorough
def test_a_file_moved_while_open_is_not_copied_into_the_reserve(project):
    work = "exec 3> draft; mv draft .envrc; head -c 18M /dev/zero >&3; exec 3>&-; ls"
    script = f"cd {project.workspace}; chio-run --backend seccomp -- sh -c '{work}'"
    project.state.mkdir(exist_ok=True)
    result = on_altered_host(project, f"tmpfs('{project.state}', 'mode=700,size=24m')", "sh", "-c", script)
    assert result.returncode and "moved while open could not be written" in result.stderr


@pytest.mark.parametrize("writes_on", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_an_edit_to_a_file_that_was_moved_while_open_stays_and_the_workers_version_is_saved(project, writes_on):
    with confined(project, *SECCOMP) as worker:
        worker.do("old = open('.envrc', 'wb', buffering=0); os.rename('.envrc', 'plain'); old.write(b'lost')")
        worker.do("os.truncate('plain', 1); os.utime('plain', (5, 5)); open('plain', 'w').close(); old.seek(0)")
        assert worker("old.write(b'one'), open('plain').read()") == (3, "one")
        (project.workspace / "plain").write_text("the host's")
        assert worker(f"old.write(b' two' * {writes_on}), open('plain').read()")[1] == "the host's"
        worker.process.stdin.close()
        assert worker.process.wait(TIMEOUT) == 0
        (saved,) = project.state.glob("rescued/*")
        assert f"the command's is in {saved}" in worker.process.stderr.read()
    assert ((project.workspace / "plain").read_text(), saved.read_text()) == ("the host's", "one" + " two" * writes_on)


@pytest.mark.thorough
def test_a_moved_file_is_copied_past_a_reader_but_never_over_a_writer(each_user):
    plain = each_user.workspace / "plain"
    with confined(each_user, *SECCOMP) as worker:
        worker.do("old = open('.envrc', 'wb', buffering=0); os.rename('.envrc', 'plain'); os.chmod('plain', 0o644)")
        with open(plain) as reader:
            worker.do("old.write(b'one'); os.stat('plain')")
            assert reader.read() == "one"
        with open(plain, "a"):
            worker.do("old.write(b' two'); os.stat('plain')")
            assert plain.read_text() == "one"
    assert [saved.read_text() for saved in each_user.state.glob("rescued/*")] == ["one two"]


@pytest.mark.thorough
def test_a_write_during_a_chmod_of_a_moved_file_is_kept(project):
    meanwhile = (
        "from chio_sandbox.confine.seccomp.writers import Writers; real = Writers.follow_change\n"
        "def follow(self, *given, **named):\n"
        "    [open(each.pinned.path, 'ab', 0).write(b' two') for each in self._replaced.values()]\n"
        "    real(self, *given, **named)\n"
        "Writers.follow_change = follow"
    )
    with patched(project, meanwhile, *SECCOMP) as worker:
        worker.do("old = open('.envrc', 'ab', 0); old.write(b'one'); os.rename('.envrc', 'plain')")
        worker.do("os.chmod('plain', 0o600)")
    assert project.read("plain") == "one two"


@pytest.mark.thorough
def test_a_port_whose_grant_fails_stays_the_workers(project):
    failing = "from chio_sandbox.policy.grants import further; further.issue = lambda *_: open('/')"
    with loopback.tcp(loopback.echo, address="127.0.0.1") as server, patched(project, failing, *SECCOMP) as worker:
        worker.do("pass")
        assert "Is a directory" in project.ctl("allow", "last", "--net", f"localhost:{server.port}").stderr
        worker.do(
            f"own = socket.create_server(at := ('127.0.0.1', {server.port})); link = socket.create_connection(at)"
        )
        assert worker("link.send(b'x'), own.accept()[0].recv(1)") == (1, b"x")


@pytest.mark.parametrize("status", [0, 1])
def test_a_failed_command_is_told_of_the_calls_that_were_withheld(project, status):
    with confined(project, *SECCOMP) as worker:
        worker.do("import ctypes; libc = ctypes.CDLL(None, use_errno=True); a, b = os.pipe()")
        assert worker("os.splice(a, b, 1)") == worker("os.sendfile(b, a, None, 1)") == "EINVAL"
        assert worker("libc.syscall(437, -1, 0, 0, 0), errno.errorcode[ctypes.get_errno()]") == (-1, "ENOSYS")
        worker.do(f"import atexit; atexit.register(os._exit, {status})")
        worker.process.stdin.close()
        assert worker.process.wait(TIMEOUT) == status
        assert ("refused openat2 and sendfile and splice" in worker.process.stderr.read()) == bool(status)


# It stands for a copy of any size, which goes on until the test has seen enough.
LONG_COPY = """
import os, time
from chio_sandbox.brokers.files.operations.opening import OpenOperations as Operations
create = Operations.create

def slowly(self, directory, name, *more):
    while name == "slow" and not os.path.exists({enough!r}):
        open({begun!r}, "w").close()
        self._host.require_live()
        time.sleep(0.05)
    return create(self, directory, name, *more)

Operations.create = slowly
"""


@pytest.mark.thorough
def test_a_long_request_disturbs_no_worker_unless_a_revocation_waits(project):
    """To hold a thread cuts its write short, and makes some waits fail with EINTR."""
    begun, enough, state = project.workspace / "begun", project.workspace / "enough", state_of(project)
    with patched(project, LONG_COPY.format(begun=str(begun), enough=str(enough)), *SECCOMP) as worker:
        grant = json.loads(ok(project.ctl("grant", "--to", "another", "--json")).stdout)["id"]
        worker.do("import ctypes; queue = ctypes.CDLL(None).epoll_create1(0); wait = ctypes.CDLL(None).epoll_wait")
        worker.do("threading.Thread(target=open, args=['slow', 'w']).start()")
        wait_until(begun.exists)
        assert worker("wait(queue, bytes(16), 1, 4000)") == 0
        ok(project.ctl("revoke", grant))
        assert any(sandboxes.is_suspended(state, run) for run in sandboxes.names(state))
        enough.touch()
        assert worker("os.path.exists('slow')") is True


@pytest.mark.parametrize("seconds", [0.6, 1.5, 4])
def test_workers_go_on_after_a_hold_even_if_every_round_of_the_supervisor_is_slow(tmp_path, monkeypatch, seconds):
    now = 0
    monkeypatch.setattr(heartbeat, "monotonic", lambda: now)
    with open(tmp_path / "note", "w+") as note, open(tmp_path / "mark", "w") as mark, open(os.devnull) as changes:
        beat, held = (
            heartbeat.Heartbeat(note.fileno(), changes.fileno()),
            heartbeat.HeartbeatMonitor(note.fileno(), mark.fileno()),
        )
        now, verdicts = 60, []
        for _ in range(4):
            verdicts.append(held.lets_go())
            now += 0.01
            beat.renew(None)
            verdicts.append(held.lets_go())
            now += seconds
    assert not any(verdicts[:5]) and any(verdicts)  # one whole round must follow the removal of the mark


@pytest.mark.thorough
def test_the_workers_version_is_saved_however_long_the_path(project):
    descend = "for _ in range(17): os.makedirs('d' * 250, exist_ok=True); os.chdir('d' * 250)"
    with confined(project, *SECCOMP) as worker:
        worker.do(descend)
        worker.do("old = open('.envrc', 'wb', buffering=0); os.rename('.envrc', 'plain'); old.write(b'one')")
        worker.do("os.stat('plain')")
        ok(project.native(sys.executable, "-c", f"import os\n{descend}\nopen('plain', 'w').write('theirs')"))
        assert worker("old.write(b' two'), open('plain').read()") == (4, "theirs")
    assert [saved.read_text() for saved in project.state.glob("rescued/*")] == ["one two"]


def test_a_copy_of_a_growing_file_stops_at_the_size_that_had_room(tmp_path):
    (tmp_path / "source").write_bytes(b"checked" + b"x" * 10_000)
    with open(tmp_path / "source", "rb") as source, open(tmp_path / "copy", "wb") as copy:
        copy_data(source.fileno(), copy.fileno(), end=7)
    assert (tmp_path / "copy").read_bytes() == b"checked"
