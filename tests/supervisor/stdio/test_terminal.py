"""A worker whose caller is at a terminal."""

import os
import re
import select
import termios

import pytest

from support.launching import CHIO_RUN, HELPERS, descendants, hear_all, is_stopped, running, wait_until
from support.project import TIMEOUT, needs_namespaces


class Terminal:
    def __init__(self):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.keyboard, (31, 97))
        self.first_modes = self.modes()
        self._unread = ""

    def start(self, project, *command):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        options = {"env": {"PS1": "prompt> "}, "preexec_fn": hear_all, **streams}
        return running(project.start("setsid", "--ctty", *command, **options))

    def start_shell(self, project):
        return self.start(project, "bash", "--norc", "--noediting", "+o", "history", "-i")

    def modes(self):
        return termios.tcgetattr(self.device)

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def expect(self, pattern):
        """All that was shown up to the end of the next match."""
        while not (match := re.search(pattern, self._unread)):
            assert select.select([self.keyboard], [], [], TIMEOUT)[0], f"no {pattern!r} in {self._unread!r}"
            self._unread += os.read(self.keyboard, 1 << 16).decode()
        shown, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return shown


@pytest.fixture
def terminal():
    made = Terminal()
    yield made
    os.close(made.device)
    os.close(made.keyboard)


def confined(script):
    return CHIO_RUN, "-q", "--", "sh", "-c", script


def test_the_worker_has_a_terminal_of_its_own_with_the_callers_size(each_user, terminal):
    if each_user.uid:
        needs_namespaces("or rather a root outside any container, to see another user's descriptors")
    script = "test -t 0 -a -t 1 -a -t 2 && stty size > /dev/tty; read x; echo got $x; read x"
    with terminal.start(each_user, *confined(script)) as run:
        assert terminal.expect("\n") == "31 97\r\n"
        assert terminal.modes() != terminal.first_modes
        worker = descendants(run.pid)[len(HELPERS)]
        assert not os.path.samestat(os.stat(f"/proc/{worker}/fd/0"), os.fstat(terminal.device))
        terminal.type("hi\r")
        assert terminal.expect("got hi\r\n") == "hi\r\ngot hi\r\n"
        terminal.type("\x04")
        assert run.wait(TIMEOUT) == 1
    assert terminal.modes() == terminal.first_modes


def test_a_resize_reaches_the_worker(project, terminal):
    script = "trap 'stty size; exit' WINCH; echo ready; while :; do sleep 0.02; done"
    with terminal.start(project, *confined(script)):
        terminal.expect("ready\r\n")
        termios.tcsetwinsize(terminal.keyboard, (40, 120))
        assert terminal.expect("\n") == "40 120\r\n"


def test_ctrl_c_interrupts_the_worker(each_user, terminal):
    with terminal.start(each_user, *confined("echo ready; exec cat")) as run:
        terminal.expect("ready")
        terminal.type("\x03")
        assert run.wait(TIMEOUT) == 130
    assert terminal.modes() == terminal.first_modes


def test_modes_are_restored_when_a_worker_in_raw_mode_is_ended(project, terminal):
    with terminal.start(project, *confined("stty raw -echo; echo ready; exec cat")) as run:
        terminal.expect("ready")
        run.terminate()
        assert run.wait(TIMEOUT) == 143
    assert terminal.modes() == terminal.first_modes


@pytest.mark.parametrize("line", ["{}", 'sh -c "{}; exit"'], ids=["alone", "in a script"])
def test_fg_resumes_a_job_that_ctrl_z_stopped(project, terminal, line):
    project.write("job", "echo started; read x; echo got $x; exit 7")
    with terminal.start_shell(project) as bash:
        terminal.type(line.format("chio-run -q -- sh job") + "\r")
        terminal.expect("started\r\n")
        worker = descendants(bash.pid)[-1]
        terminal.type("\x1a")
        terminal.expect("Stopped.*\r\nprompt> ")
        assert is_stopped(worker)
        assert terminal.modes() == terminal.first_modes
        terminal.type("fg; echo status $?\r")
        wait_until(lambda: terminal.modes() != terminal.first_modes)
        terminal.type("on\r")
        assert "got on" in terminal.expect("status 7")


def test_a_running_background_job_leaves_the_keys_to_the_shell(project, terminal):
    project.write("job", "echo started; while test ! -e go; do sleep 0.02; done; exit 7")
    with terminal.start_shell(project):
        terminal.type("chio-run -q -- sh job &\r")
        terminal.expect("started")
        assert terminal.modes() == terminal.first_modes
        terminal.type("touch go; wait $!; echo status $?\r")
        assert terminal.expect(r"status \d+\r").endswith("status 7\r")


def test_a_background_job_takes_the_terminal_when_brought_forward(project, terminal):
    project.write("job", "echo started; read x; echo got $x")
    with terminal.start_shell(project):
        terminal.type("stty -echo; chio-run -q -- sh job &\r")  # as a line editor would leave it
        terminal.expect("started")
        terminal.type("stty echo; fg\r")
        wait_until(lambda: not terminal.modes()[3] & termios.ICANON)
        terminal.type("on\r")
        assert terminal.expect("got on").endswith("\non\r\ngot on")
        terminal.expect("prompt> ")  # or the job would still be writing while its state directory is removed


def test_in_a_pipeline_lines_arrive_with_the_terminals_modes_unchanged(project, terminal):
    project.write("job", "test -t 0 -a ! -t 1 && echo started; cat")
    with terminal.start(project, "sh", "-c", "chio-run -q -- sh job | tee ../out") as run:
        terminal.expect("started")
        assert terminal.modes() == terminal.first_modes
        terminal.type("line\r\x04")
        assert run.wait(TIMEOUT) == 0
    assert project.read("../out") == "started\nline\n"


def test_dev_tty_works_after_the_streams_are_closed(project, terminal):
    with terminal.start(project, *confined("exec <&- >&- 2>&-; sleep 0.2; echo late > /dev/tty")):
        assert terminal.expect("\n") == "late\r\n"


def test_the_last_output_is_not_lost(project, terminal):
    with terminal.start(project, *confined("seq 5000")):
        assert terminal.expect("5000\r\n").split() == [str(number) for number in range(1, 5001)]
