"""Exit statuses and signals."""

import os
import signal
import struct
import time

import psutil
import pytest

from chio_sandbox.store import sandboxes
from support.forking import state_of
from support.launching import CHIO_RUN, HELPERS, descendants, ending, hear_all, is_stopped, running, shell, wait_until
from support.project import BACKEND, TIMEOUT, ok

WAIT = "print('ready'); input()"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "status", "ended_by"),
    [
        ("exit 255", 255, "exit"),
        ("exit 125", 125, "exit"),
        ("kill -9 $$", 137, "signal"),
        ("kill -SEGV $$", 139, "signal"),
    ],
)
def test_the_commands_status_passes_through(project, script, status, ended_by):
    result = project.sh(script, "-q")
    assert (result.returncode, result.stderr) == (status, "")
    assert ending(project) == {"status": status, "ended_by": ended_by}


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the program is x86 code")
def test_the_user_is_told_why_a_32_bit_program_was_killed(project):
    start, exits = 0x8048000, b"\xb8\1\0\0\0\x31\xdb\xcd\x80"  # mov eax, 1; xor ebx, ebx; int 0x80
    header = b"\x7fELF\1\1\1" + bytes(9) + struct.pack("<2H5I6H", 2, 3, 1, start + 84, 52, 0, 0, 52, 32, 1, 0, 0, 0)
    program = project.write("old", header + struct.pack("<8I", 1, 0, start, start, 93, 93, 5, 4096) + exits, 0o755)
    try:
        ok(project.native(program))
    except OSError:
        pytest.skip("this Linux runs no 32-bit programs")
    result = project.run("--", "./old")
    assert result.returncode == (128 + signal.SIGSYS if BACKEND == "namespaces" else 126)
    assert "any 32-bit program" in result.stderr


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [
        ("no-such-command", 127, "command not found"),
        ("./missing", 127, "command not found"),
        ("./plain", 126, "Permission denied"),
        ("./directory", 126, "Permission denied"),
    ],
)
def test_a_command_that_cannot_start_gets_a_shells_status(project, command, status, said):
    project.write("plain", "true")
    project.write("directory/file")
    result = project.run("--", command)
    assert result.returncode == status
    [line] = result.stderr.splitlines()
    assert command in line
    assert said in line


def test_a_script_without_an_interpreter_line_runs_in_the_shell(project):
    project.write("script", 'echo "$1"', mode=0o755)
    assert ok(project.run("--", "./script", "a \udcff")).stdout == "a \udcff\n"


def test_a_start_outside_the_grant_is_the_sandboxs_failure(project):
    project.write("chio.toml")
    directory = project.write("private/file").parent
    result = project.sh("true", "--allow", "/workspace/src:read", cwd=directory)
    assert result.returncode == 125
    assert f"can't start in {directory}" in result.stderr


def test_signals_are_passed_on(each_user):
    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    source = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        print("ready")
        while True:
            print(int(signal.sigwait(signal.valid_signals())))
    """
    with running(each_user.start_python(source, preexec_fn=hear_all)) as run:
        assert run.stdout.readline() == "ready\n"
        for number in numbers:
            run.send_signal(number)
            assert int(run.stdout.readline()) == number


def test_a_worker_ended_by_a_signal_leaves_a_whole_log(project):
    with running(project.start_python(WAIT)) as run:
        run.stdout.readline()
        run.terminate()
        assert run.wait(TIMEOUT) == 143
    ok(project.ctl("verify"))


def test_stopping_chio_run_stops_every_worker(project):
    source = """
        import os, signal
        if os.fork() == 0:
            os.setsid()
            print("ready")
            signal.pause()
        input()
    """
    with running(project.start_python(source, process_group=0, preexec_fn=hear_all)) as run:
        run.stdout.readline()
        everyone = [run.pid, *descendants(run.pid)[len(HELPERS) :]]
        assert len(everyone) == 3
        run.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(map(is_stopped, everyone)))
        run.send_signal(signal.SIGCONT)
        run.communicate("on\n", timeout=TIMEOUT)
        assert run.returncode == 0


@pytest.mark.thorough
def test_a_command_that_keeps_stopping_cannot_block_init_while_chio_run_is_stopped(project):
    source = """
        import ctypes, os, signal, struct
        libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGCONT])
        print("ready")
        signal.sigwait([signal.SIGUSR1])
        libc.timer_create(1, struct.pack("8xi52x", signal.SIGTSTP), ctypes.byref(timer))  # kill may need chio-run
        for _ in range(500):  # more reports than init's socket holds
            libc.timer_settime(timer, 0, struct.pack("4q", 0, 0, 0, 1), None)
            signal.sigwait([signal.SIGCONT])
        os._exit(0)
    """
    with running(project.start_python(source, preexec_fn=hear_all)) as run:
        run.stdout.readline()
        command = psutil.Process(descendants(run.pid)[-1])
        run.send_signal(signal.SIGSTOP)
        command.send_signal(signal.SIGUSR1)
        state, deadline = state_of(project), time.monotonic() + TIMEOUT
        with pytest.raises(psutil.NoSuchProcess):  # init has reaped it
            while time.monotonic() < deadline:
                command.resume()
                time.sleep(0.001)
                # On seccomp, init holds the command after a second, which it couldn't if it were blocked.
                if any(sandboxes.is_suspended(state, each) for each in sandboxes.names(state)) and is_stopped(run.pid):
                    run.send_signal(signal.SIGCONT)
        run.send_signal(signal.SIGCONT)
        assert run.wait(TIMEOUT) == 0


def test_processes_left_behind_end_with_the_command(each_user):
    script = "(trap '' TERM HUP; exec setsid sleep 1000) & echo ready; read x"
    with running(each_user.start(CHIO_RUN, "--", "sh", "-c", script, stdin=-1)) as run:
        run.stdout.readline()
        tree = descendants(run.pid)
        assert len(tree) == len(HELPERS) + 2
        run.communicate("end\n", timeout=TIMEOUT)
    assert run.returncode == 0
    assert not [pid for pid in tree if os.path.exists(f"/proc/{pid}")]


@pytest.mark.parametrize("victim", range(len(HELPERS)), ids=HELPERS)
def test_the_death_of_a_helper_is_the_sandboxs_failure(project, victim):
    with running(project.start_python(WAIT)) as run:
        run.stdout.readline()
        os.kill(descendants(run.pid)[victim], signal.SIGKILL)
        assert run.wait(TIMEOUT) == 125
        assert "killed from outside" in run.stderr.read()
    ok(project.ctl("verify"))


def test_a_caller_that_ignores_sigchld_still_gets_the_status(project):
    assert shell(project, "trap '' CHLD; exec chio-run -- sh -c 'exit 7'").returncode == 7
