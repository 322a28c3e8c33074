"""A `Process` has its own code for Popen's members, so each use is tried on both, with the same plain child."""

import os
import signal
import subprocess
from subprocess import DEVNULL, PIPE, STDOUT, TimeoutExpired

import pytest

from chio_sandbox.api.popen import ForkedPopen
from support.project import TIMEOUT

PIPES = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}


class Child:
    def __init__(self, command, fds):
        self._real = subprocess.Popen(command, **dict(zip(PIPES, fds, strict=True)))
        self.pid, self.send_signal = self._real.pid, self._real.send_signal

    def status(self, seconds):
        try:
            return self._real.wait(seconds)
        except TimeoutExpired:
            return None


@pytest.fixture(params=["Popen", "ours"])
def start(request):
    def start(script, **streams):
        command = ["sh", "-c", script]
        if request.param == "Popen":
            return subprocess.Popen(command, **streams)
        return ForkedPopen(command, lambda fds: Child(command, fds), streams)

    before = set(os.listdir("/proc/self/fd"))
    yield start
    assert set(os.listdir("/proc/self/fd")) <= before


def test_much_input_and_output_pass_without_a_deadlock(start):
    data = os.urandom(1 << 20)
    assert start("tee /dev/stderr", **PIPES).communicate(data) == (data, data)


def test_input_that_is_not_read_is_no_error(start):
    process = start("exit 3", stdin=PIPE)
    assert (process.communicate(bytes(1 << 20)), process.returncode, process.poll()) == ((None, None), 3, 3)


def test_text_is_encoded_and_its_newlines_are_translated(start):
    process = start(r"cat; printf '\r\n\377' >&2", encoding="utf-8", errors="replace", **PIPES)
    process.stdin.write("first ")
    assert process.communicate("é") == ("first é", "\n\ufffd")


def test_lines_can_be_exchanged(start):
    with start("cat", text=True, bufsize=1, **PIPES) as process:
        process.stdin.write("one\n")
        assert (process.stdout.readline(), process.poll()) == ("one\n", None)
    assert (process.returncode, process.stdout.closed, process.args[-1]) == (0, True, "cat")


def test_communicate_goes_on_after_a_line_was_read(start):
    process = start(r"printf 'a\nb\n'; echo c >&2", stdin=DEVNULL, stdout=PIPE, stderr=STDOUT, text=True)
    assert (process.stdout.readline(), process.communicate()) == ("a\n", ("b\nc\n", None))


def test_a_time_out_loses_nothing(start):
    process = start("cat; exec sleep 1000", **PIPES)
    given, so_far = b"early", None
    while not so_far:
        with pytest.raises(TimeoutExpired) as caught:
            process.communicate(given, 0.05)
        given, so_far = None, caught.value.output
    with pytest.raises(TimeoutExpired):
        process.wait(0)
    process.terminate()
    assert (so_far, process.communicate(timeout=TIMEOUT)) == (b"early", (b"early", b""))
    assert process.wait() == -signal.SIGTERM
    process.kill()


def test_a_file_or_a_descriptor_can_be_a_stream(start, tmp_path):
    with open(tmp_path / "out", "ab") as file:
        assert start("echo a; echo b >&2", stdout=file, stderr=file.fileno()).wait() == 0
    assert (tmp_path / "out").read_text() == "a\nb\n"


def test_ctrl_c_leaves_a_with_block_while_the_command_runs(start):
    with pytest.raises(KeyboardInterrupt), start("exec sleep 1000") as process:
        raise KeyboardInterrupt
    assert process.poll() is None
    process.kill()
    assert process.wait() == -signal.SIGKILL


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_process_without_a_name_keeps_its_pipes(start):
    process = start("read word; echo unread >&2; echo $word", bufsize=0, **PIPES)
    stdin, stdout, pid = process.stdin, process.stdout, process.pid
    del process
    stdin.write(b"on\n")
    assert stdout.read() == b"on\n"
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    stdin.close()
    stdout.close()
    start("true").wait()
