"""--ask on real runs."""

import json
import os
import pty
import select
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from chio_sandbox.runs import notifying
from chio_sandbox.supervisor.launcher_process import LauncherProcess
from support.launching import wait_until
from support.project import BACKEND, BIN, TIMEOUT, ok
from support.puppet import confined


def questions(project):
    with closing(sqlite3.connect(project.state / "state.db")) as database:
        return database.execute("SELECT id, summary FROM questions WHERE allows IS NULL").fetchall()


def answer(project, summary, *flags):
    wait_until(lambda: questions(project))
    ((asked, said),) = questions(project)
    assert said == summary
    ok(project.ctl("approve", asked, *flags))


def test_a_path_is_granted_once_for_the_run_or_not(project):
    once, always, never = (project.write(f"../{name}/file", name) for name in ("once", "always", "never"))
    project.write("own", "own")
    with confined(project, "--ask") as worker:
        worker.do(f"got = []; waiting = threading.Thread(target=lambda: got.append(open('{once}').read()))")
        worker.do("waiting.start()")
        wait_until(lambda: questions(project))
        assert worker("open('own').read()") == "own", "the other calls go on"
        answer(project, f"read {once.parent}")
        assert worker("waiting.join(); got") == ["once"]
        worker.send(f"open('{once}').read()")
        answer(project, f"read {once}", "--deny")
        assert worker.receive() == "EACCES"

        worker.send(f"open('{always}').read()")
        answer(project, f"read {always.parent}", "--for-run")
        assert (worker.receive(), worker(f"open('{always}').read()")) == ("always", "always")
        worker.send(f"Path('{always.parent}/new').write_text('new')")
        if BACKEND == "seccomp":  # which asks for nothing that it can't give
            assert worker.receive() == "EACCES"
        else:
            answer(project, f"read and write {always.parent}", "--for-run")
            assert (worker.receive(), project.read("../always/new")) == (3, "new")

        worker.send(f"open('{never}')")
        answer(project, f"read {never.parent}", "--deny")
        assert (worker.receive(), worker(f"open('{never}')")) == ("ENOENT", "ENOENT")
    assert project.receipts("--outcome", "deny")[-1]["metadata"]["approval"]["by"] == "the owner"


def test_nothing_is_asked_about_routine_misses_secrets_or_what_a_rule_refuses(project):
    for path in ("../pyproject.toml", "../ruled/file", "../home/.ssh/id_ed25519", "src/file", "other"):
        project.write(path)
    project.write(".env", "TOKEN=abcdefghijklmnopqrstuvwxyz")
    project.write("chio.toml", f'[[rules]]\nname = "kept"\ndeny = ["read"]\npaths = ["{project.top}/ruled"]')
    unasked = [
        "../pyproject.toml",
        "../absent",
        "../ruled/file",
        "../home/.ssh/id_ed25519",
        "../state/state.db",
        ".env",
    ]
    with confined(project, "--ask", "--allow", "/workspace/src:read") as worker:
        assert worker(f"{{attempt(open, path) for path in {unasked}}}") == {"ENOENT"}
        assert worker("os.access('src/file', os.W_OK), attempt(open, '/etc/passwd', 'w')") == (False, "EACCES")
    assert not any("approval" in receipt["metadata"] for receipt in project.receipts())


def test_no_answer_is_a_no(project):
    project.write("../data/file")
    result = project.sh("cat ../data/file; cat ../data/file", "--ask", "--approval-timeout", "100ms")
    assert (result.returncode, result.stderr.count("waiting for approval")) == (1, 1)
    assert "(with all that is in it)" in result.stderr
    assert "ask-" not in result.stderr, "the worker could rewrite the rest of that line"


def test_an_untrusted_file_does_not_turn_asking_on(project):
    project.write("chio.toml", "[run]\nask = true")
    plan = ok(project.run("--plan", "--", "true"))
    assert "ignored: ask" in plan.stderr and "for paths and hosts" not in plan.stdout
    assert "for paths and hosts" in ok(project.run("--plan", "--config", "chio.toml", "--", "true")).stdout


def test_a_host_is_asked_about_when_it_is_connected_to(project):
    connect = "attempt(socket.create_connection, ('asked.invalid', {}))"
    with confined(project, "--ask") as worker:
        worker.do("started = True")
        worker.send(connect.format(5432))
        answer(project, "connect to asked.invalid:5432", "--deny")
        assert (worker.receive(), worker(connect.format(5432))) == ("ECONNREFUSED", "ECONNREFUSED")


def read_until(terminal, wanted):
    seen = b""
    while wanted not in seen:
        assert select.select([terminal], [], [], TIMEOUT)[0], seen
        seen += os.read(terminal, 4096)
    return seen


@pytest.mark.thorough
def test_a_question_rings_the_agents_terminal_and_is_shown_as_text_in_another(project):
    name = "x\x1b[2J\nAllow it? \u202e"
    project.write(f"../{name}/file", "granted text")
    notice = project.write("../desktop/notify-send", '#!/bin/sh\necho "$@" >> "$0.said"', mode=0o755)
    project.env |= {"DISPLAY": "none.invalid:0", "PATH": f"{notice.parent}:{project.env['PATH']}"}
    (agents, agent_end), (users, user_end) = pty.openpty(), pty.openpty()
    command = ["setsid", "--ctty", "--wait", BIN / "chio-run", "--ask", "--", "cat", f"../{name}/file"]
    with (
        project.start(*command, stdin=agent_end, stdout=agent_end, stderr=agent_end) as run,
        project.start(BIN / "chioctl", "approve", "--watch", stdin=user_end, stdout=user_end) as watch,
    ):
        try:
            screen = read_until(agents, b"\a")
            wait_until(notice.with_suffix(".said").exists)
            question = read_until(users, b"or no: ")
            assert b"\x1b" not in question and b"x\\x1b[2J\\nAllow it? \\xe2\\x80\\xae" in question
            os.write(users, b"o\n")  # as if typed to the agent
            read_until(users, b"or no: ")
            os.write(users, b"once\n")
            screen += read_until(agents, b"granted text")
            assert b"Allow it" not in screen and b"ask-" not in screen
            assert run.wait(TIMEOUT) == 0
        finally:
            run.kill(), watch.kill()
            for fd in (agents, agent_end, users, user_end):
                os.close(fd)
    (added,) = (each for each in project.receipts() if each["tool_name"] == "allow")
    assert json.dumps(added["action"]["parameters"]["grant"]).count('"max_invocations": 1') == 1


def test_an_answered_question_goes_and_a_refused_move_is_not_asked_about_for_ever(project):
    for path in ("a/file", "b/kept", "blind/file", "../data/file"):
        project.write(path)
    (project.top / "link").symlink_to("data")
    rights = ("/workspace/a:read", "/workspace/b:read", "/workspace/blind:write")
    with confined(project, "--ask", *(word for each in rights for word in ("--allow", each))) as worker:
        worker.do("started = True")
        worker.send("os.rename('a/file', 'b/file')")
        answer(project, f"read and write {project.workspace}/a", "--for-run")
        answer(project, f"read and write {project.workspace}/b", "--for-run")
        assert worker.receive() is None
        worker.send("os.listdir('../link')")
        answer(project, f"read {project.top}/link", "--for-run")
        assert (worker.receive(), questions(project)) == (["file"], [])
        assert worker("os.rename('blind/file', 'b/seen')") == "EACCES"


def test_the_notifier_starts_no_program_that_has_become_writable(project, monkeypatch):
    ran = project.top / "ran"
    program = project.write("../tools/tmux", f"#!/bin/sh\necho >> {ran}", mode=0o755)
    monkeypatch.setenv("TMUX", "set")
    monkeypatch.setattr(notifying, "trusted_program", lambda plan, name: str(program))
    launchers = []
    notifier = notifying.Notifier(SimpleNamespace(state_directory=str(project.state)), launchers, print)
    launchers.append(LauncherProcess({"supervisor": notifier.programs({})}, {}))
    notifier._show()
    ok(project.run("-w", program.parent, "--", "true"))
    notifier._show()
    launchers[0].close()
    assert ran.read_text() == "\n"


@pytest.mark.thorough
def test_starts_that_wait_for_an_answer_hold_up_no_other(project):
    tools = [project.write(f"../{name}/tool", "#!/bin/sh\nexit 7", mode=0o755) for name in "abcd"]
    with confined(project, "--ask") as worker:
        worker.do(f"waiting = [subprocess.Popen(['env', tool]) for tool in {list(map(str, tools))}]")
        wait_until(lambda: len(questions(project)) == len(tools))
        assert worker("subprocess.call(['true'])") == 0
        asked = {summary: question for question, summary in questions(project)}
        ok(project.ctl("approve", asked[f"read {tools[0].parent}"], "--for-run"))
        ok(project.ctl("approve", asked[f"read {tools[1].parent}"], "--deny"))
        assert worker("[each.wait() for each in waiting[:2]]") == [7, 127]
    assert [start["file"] for start in project.starts() if start["program"] == "tool"] == [str(tools[0])]
