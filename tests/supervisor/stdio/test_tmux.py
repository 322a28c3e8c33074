"""A real terminal emulator, judged by what its screen shows. The shell is dash, which mends no terminal itself."""

import os
import re
import signal
import subprocess
import tempfile
import termios

import pytest

from support.launching import HELPERS, descendants, hear_all, is_stopped, wait_until
from support.project import TIMEOUT, ok

FULL_SCREEN = r"stty raw -echo; printf '\033[?1049h\033[?25l\033[?1000;1006h\033[31mdrawn'; exec sleep 600"
SCREEN_STATE = "#{alternate_on} #{cursor_flag} #{mouse_any_flag}"


class Tmux:
    def __init__(self, project, socket):
        self._command = ("tmux", "-S", socket, "-f", "/dev/null")
        self._options = {"env": {**project.env, "PS1": "prompt> "}, "cwd": project.workspace, "preexec_fn": hear_all}
        self("new-session", "-d", "-x", "100", "-y", "30", "dash", "-i")
        self.shell = int(self.ask("#{pane_pid}"))
        self.expect("prompt>")
        self.first_modes = self.modes()

    def __call__(self, *words):
        command = [*self._command, *words]
        return ok(subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **self._options)).stdout

    def ask(self, form):
        return self("display-message", "-p", form).strip()

    def modes(self):
        with open(os.open(self.ask("#{pane_tty}"), os.O_RDONLY | os.O_NOCTTY)) as device:
            return termios.tcgetattr(device)

    def enter(self, line):
        self("send-keys", "-l", line + "\r")

    def expect(self, pattern, *flags):
        return wait_until(lambda: re.search(pattern, self("capture-pane", "-p", *flags), re.MULTILINE))


@pytest.fixture
def tmux(project):
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        made = Tmux(project, f"{directory}/socket")
        try:
            yield made
        finally:
            made("kill-server")


def test_colour_raw_keys_and_resizes_pass_through(project, tmux):
    job = """
        echo "$(tput setaf 2)green$(tput sgr0) $(stty size)"
        stty raw -echo; printf 'raw\\r\\n'; keys=$(head -c 3 | od -An -tx1); stty sane; echo "keys$keys"
        trap 'echo "now $(stty size)"; exit' WINCH; echo waiting; while :; do sleep 0.05; done
    """
    project.write("job", job)
    tmux.enter("chio-run --fail-on-deny -- sh job; echo status $?")
    tmux.expect(r"^\x1b\[32mgreen\x1b\[39m 30 100$", "-e")
    tmux.expect("^raw$")
    tmux("send-keys", "C-c", "C-z", "Enter")
    tmux.expect("^keys 03 1a 0d\nwaiting$")
    tmux("resize-window", "-x", "120", "-y", "40")
    tmux.expect("^now 40 120\nchio-run: .* none refused .*\nstatus 0$")
    assert tmux.modes() == tmux.first_modes
    assert not descendants(tmux.shell)


def test_job_control_works_in_tmux(project, tmux):
    project.write("job", "echo started; while read line; do echo got $line; done")
    tmux.enter("chio-run -q -- sh job")
    tmux.expect("^started$")
    worker = descendants(tmux.shell)[1 + len(HELPERS)]
    tmux("send-keys", "C-z")
    tmux.expect("Stopped.*\nprompt>")
    wait_until(lambda: is_stopped(worker))
    assert tmux.modes() == tmux.first_modes
    tmux.enter("fg; echo status $?")
    wait_until(lambda: tmux.modes() != tmux.first_modes)
    tmux.enter("again")
    tmux.expect("^got again$")
    tmux("send-keys", "C-c")
    tmux.expect("status 130$")
    assert tmux.modes() == tmux.first_modes


def test_the_terminal_is_restored_after_a_sigkill_on_the_worker(project, tmux):
    project.write("job", FULL_SCREEN)
    tmux.enter("chio-run -q -- sh job")
    tmux.expect("drawn")
    assert tmux.ask(SCREEN_STATE) == "1 0 1"
    assert tmux.modes() != tmux.first_modes
    os.kill(descendants(tmux.shell)[1 + len(HELPERS)], signal.SIGKILL)
    wait_until(lambda: tmux.modes() == tmux.first_modes and tmux.ask(SCREEN_STATE) == "0 1 0")
    tmux.enter("echo; echo plain")
    tmux.expect("^plain$", "-e")


def test_our_own_lines_go_back_to_the_margin_in_raw_mode(project, tmux):
    project.write("job", "touch one; echo next")
    tmux.enter("chio-run --gate standard_change=ask --approval-timeout 1s -- sh job")
    tmux.expect(r"^chio-run: waiting for approval.*\n\S", "-J")
    assert not re.search("^ ", tmux.expect(r"(?s).*calls? allowed", "-J")[0], re.MULTILINE)


def test_a_pipeline_at_a_terminal_behaves_as_a_native_one(project, tmux):
    data = project.write("data", bytes(range(256)) * 64 + b"\x1b[?1049h\r\n")
    tmux.enter("chio-run -q -- cat data | cat > ../copy; chio-run -q -- yes | head -n 1; echo status $?")
    tmux.expect("^y\nstatus 0$")
    assert (project.top / "copy").read_bytes() == data.read_bytes()
    assert tmux.modes() == tmux.first_modes
