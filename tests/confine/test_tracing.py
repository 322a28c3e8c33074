"""The seccomp back end's init traces every process. Programs must not notice, and none may get away."""

import json
import os
import select
import shutil
import signal
import sys

import psutil
import pytest

from chio_sandbox.linux import descriptors
from support import puppet
from support.launching import hear_all, is_stopped, running, status_of, wait_until
from support.project import REPOSITORY, TIMEOUT, needs_own_processes, ok

SECCOMP = ("--backend", "seccomp")


def test_a_traced_program_sees_what_an_untraced_one_does(each_user):
    shutil.copy(REPOSITORY / "tests/support/traced_worker.py", each_user.workspace)
    command = (sys.executable, "traced_worker.py")
    confined = json.loads(ok(each_user.run(*SECCOMP, "--", *command)).stdout)
    assert confined == json.loads(ok(each_user.native(*command)).stdout)


@pytest.mark.thorough
def test_a_program_runs_only_with_the_words_of_its_receipt(project):
    source = """
        import ctypes
        from probes.swapping import statuses
        from probes.kit import libc

        def start(letter):
            words = (ctypes.c_void_p * 5)(*(ctypes.cast(word, ctypes.c_void_p) for word in fixed), letter, None)
            return libc.execv(b"/bin/sh", words)

        fixed = [ctypes.c_char_p(word) for word in (b"sh", b"-c", b"exit $0")]
        print(*statuses(start, b"1", b"2", races=60))
    """
    fixtures = REPOSITORY / "fixtures"
    result = ok(project.python(source, *SECCOMP, "--runtime", fixtures, "--env", f"PYTHONPATH={fixtures}"))
    (kept,) = project.state.glob("commands/*")
    recorded = [json.loads(line)["command"][-1] for line in kept.read_text().splitlines()[2:]]
    pairs = set(zip(result.stdout.split(), recorded, strict=True))
    assert {("2", "2")} <= {pair for pair in pairs if pair[0] != "-9"} <= {("1", "1"), ("2", "2")}
    assert ("a process was killed as it started" in result.stderr) == ("-9" in result.stdout)


def test_the_process_limit_is_exact_and_counts_threads_and_zombies(project):
    source = """
        import ctypes, os, threading

        def zombies():
            made = []
            try:
                while len(made) < 50:
                    made.append(os.fork() or os._exit(0))
                    os.waitid(os.P_PID, made[-1], os.WEXITED | os.WNOWAIT)
            except BlockingIOError:
                return [os.waitpid(pid, 0) for pid in made]

        print(len(zombies()))
        for _ in range(3):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(len(zombies()))
        clone, untraced = 56 if os.uname().machine == "x86_64" else 220, 0x800000
        print(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (clone, untraced | 17, 0, 0, 0, 0))))
    """
    assert ok(project.python(source, *SECCOMP, "--pids", "10")).stdout.split() == ["9", "6", "-1"]


# Init's verdict on each SIGURG is followed by the death of its target, and only five rounds later by the call.
DAWDLING = """
import os, signal
from chio_sandbox.confine.seccomp.tracer import Tracer, tracing

resume, changes, late = tracing.resume, Tracer.changes, []

def resume_late(thread, *how):
    stop = tracing.stop_of(thread)
    if stop.kind != tracing.FILTERED or stop.value not in (62, 129) or stop.arguments[1] != signal.SIGURG:
        return resume(thread, *how)
    os.kill(stop.arguments[2], signal.SIGKILL)
    os.waitid(os.P_PID, stop.arguments[2], os.WEXITED | os.WNOWAIT | tracing.ALL_THREADS)
    late.extend([(thread, *how), *[None] * 5])

def changes_and_resume(self):
    if late and (due := late.pop()):
        resume(*due)
    return changes(self)

tracing.resume, Tracer.changes = resume_late, changes_and_resume
"""


@pytest.mark.thorough
def test_a_pid_stays_in_use_from_its_check_to_the_end_of_the_call(project):
    needs_own_processes("seccomp")
    project.forbid_namespaces()
    with puppet.patched(project, puppet.for_init(DAWDLING), *SECCOMP) as worker:
        worker.do("""
            import ctypes
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so a pid is free as soon as init lets go of it
            def cat(group): return subprocess.Popen(["cat"], stdin=subprocess.PIPE, process_group=group)
            def urge(pid, dying):
                number = 62 if os.uname().machine == "x86_64" else 129
                return ctypes.CDLL(None).syscall(number, pid, signal.SIGURG, dying)
            def is_gone(pid): return attempt(os.kill, pid, 0) == "ESRCH"
            alone, leader = cat(0), cat(0)
            member = cat(leader.pid)
            leader.stdin.close()
        """)
        assert worker.eventually("is_gone(leader.pid)")
        assert worker("urge(alone.pid, alone.pid), urge(-leader.pid, member.pid)") == (0, 0)
        assert worker.eventually("is_gone(alone.pid) and is_gone(-leader.pid)")


@pytest.mark.parametrize("killed", ["supervisor", "init"])
def test_no_process_outlives_a_sigkill(project, killed):
    project.forbid_namespaces()
    source = """
        import os, signal
        if not os.fork():
            os.setsid()
            os.fork() or print("ready") or os.kill(os.getpid(), signal.SIGSTOP)
        signal.pause()
    """
    with project.start_python(source, *SECCOMP) as run:
        try:
            assert run.stdout.readline() == "ready\n"
            (init,) = [child for child in psutil.Process(run.pid).children() if child.cmdline()[:1] == ["chio-init"]]
            inside = [descriptors.of_process(each.pid) for each in (init, *init.children(recursive=True))]
            (run if killed == "supervisor" else init).kill()
            assert [bool(select.select([fd], [], [], TIMEOUT)[0]) for fd in inside] == [True] * 4
            assert run.wait(TIMEOUT) == (-signal.SIGKILL if killed == "supervisor" else 125)
        finally:
            run.kill()
    for fd in inside:
        os.close(fd)


@pytest.mark.thorough
def test_a_terminal_cannot_be_made_to_stop_init(project):
    source = """
        import fcntl, os, signal
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        os.tcsetpgrp(0, os.getppid())
        try:
            fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGSTOP)
        except OSError:
            fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGTSTP)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
        os.tcsetpgrp(0, os.getpgrp())
        input("ready\\n")
        os.execv("/bin/echo", ["echo", "still traced"])
    """
    master, terminal = os.openpty()
    try:
        with running(project.start_python(source, *SECCOMP, "--timeout", "60s", stdin=terminal)) as run:
            assert run.stdout.readline() == "ready\n"
            os.write(master, b"\n")
            assert run.stdout.read() == "still traced\n"
    finally:
        os.close(master)
        os.close(terminal)


def test_no_thread_runs_while_chio_run_is_suspended(project):
    """A worker can have a timer send it SIGCONT, and would then use its open files after a revocation."""
    project.forbid_namespaces()  # so that its pids are the host's
    source = """
        import os, signal, threading
        os.mkfifo("/tmp/fifo")
        threading.Thread(target=lambda: print(os.getpid(), threading.get_native_id()) or signal.pause()).start()
        os.open("/tmp/fifo", os.O_RDONLY)  # Linux holds a signal for the process until this call ends
    """
    with running(project.start_python(source, *SECCOMP, process_group=0, preexec_fn=hear_all)) as run:
        worker, thread = map(int, run.stdout.readline().split())
        init = int(status_of(worker)["TracerPid"][0])
        wait_until(lambda: status_of(worker)["State"][0] in "SD" and psutil.Process(run.pid).num_threads() > 1)
        run.send_signal(signal.SIGTSTP)
        wait_until(lambda: is_stopped(run.pid) and is_stopped(thread))
        os.kill(worker, signal.SIGCONT)
        later = psutil.Process(init).num_ctx_switches().voluntary + 5
        wait_until(lambda: psutil.Process(init).num_ctx_switches().voluntary > later)
        assert is_stopped(thread)
        run.send_signal(signal.SIGCONT)
        wait_until(lambda: not is_stopped(thread))


# A new program whose name is "doomed" dies before init can ask which thread started it.
KILLING = """
import os
from chio_sandbox.confine.seccomp.tracer import Tracer

check = Tracer._check_start

def kill_and_check(self, pid):
    with open(f"/proc/{pid}/cmdline") as words:
        if words.read() == "doomed\\0":
            os.kill(pid, 9)
    check(self, pid)

Tracer._check_start = kill_and_check
"""


@pytest.mark.thorough
def test_a_thread_that_is_killed_as_it_starts_a_program_is_forgotten(project):
    """Else it would count for ever, and a later process with its id would be unknown to the limits."""
    with puppet.patched(project, puppet.for_init(KILLING), *SECCOMP, "--pids", "6") as worker:
        worker.do("""
            def start():
                if not (child := os.fork()):
                    threading.Thread(target=os.execv, args=["/bin/true", ["doomed"]]).start()
                    signal.pause()
                return os.waitpid(child, 0)[1]
        """)
        assert worker("[start() for _ in range(6)]") == [9] * 6


def test_a_filter_of_its_own_cannot_pass_a_slow_call_off_as_one_that_names_a_process(project):
    """Init serves nobody else during such a call."""
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do("""
            import ctypes
            libc, call = ctypes.CDLL(None), 72 if os.uname().machine == "x86_64" else 25
            steps = ((0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x7FF00000), (6, 0, 0, 0x7FFF0000))
            code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
            assert libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
        """)
        assert worker("fcntl.fcntl(0, fcntl.F_SETLKW, os.getpid())") == "EPERM"
