"""The fork server behind the Python API: a run that it forks is as one that was started afresh."""

import os
import select
import signal
import sys
from subprocess import PIPE, TimeoutExpired

import psutil
import pytest

from chio_sandbox import InputError, SandboxError
from chio_sandbox.linux import descriptors
from support.project import ORDINARY_UID, TIMEOUT, ok

CALLER = """if True:
    import os, psutil, resource, signal, sys
    from chio_sandbox import ChioError, Computer
    project = Computer.open()
    used = set()
    def said(script):
        with project.start(script, shell=True, stdout=-1, text=True) as process:
            used.add(process.pid)
            words = process.stdout.read().split()
        assert process.returncode == 0
        return words
    def server():
        return sys.modules["chio_sandbox.api.forking"]._server.pid
    def spare():
        while not (unused := [each for each in psutil.Process(server()).children() if each.pid not in used]):
            pass
        return unused[0]
"""


def caller(project, source, **options):
    return ok(project.native(sys.executable, "-W", "error", "-c", CALLER + source, **options))


def waiting(computer):
    return computer.start("read status; exit $status", shell=True, stdin=PIPE)


def server_of(process):
    return psutil.Process(process.pid).parent()


def has_gone(pidfd):
    try:
        return bool(select.select([pidfd], [], [], TIMEOUT)[0])
    finally:
        os.close(pidfd)


def test_runs_share_a_server_and_no_variable(computer, monkeypatch):
    seen, servers = [], set()
    for name in ("TERM", "COLORTERM"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "set")
            with computer.start("echo $TERM,$COLORTERM; cat", shell=True, stdin=PIPE, stdout=PIPE) as process:
                servers.add(server_of(process))
                seen.append(process.communicate()[0])
    assert seen == [b"set,\n", b",set\n"]
    (server,) = servers
    assert (server.num_threads(), server.cwd()) == (1, "/")


def test_the_server_never_holds_a_secret_variable_or_a_key(project):
    secret = os.urandom(16).hex()
    source = """
    import json
    from chio_sandbox.linux import orphans
    orphans.adopt_orphans()  # Yama may let us read only our descendants
    with project.start("cat", stdin=-1) as process:
        said("true")
        with open(os.environ["CHIO_HOME"] + "/keys/kernel.json") as file:
            seed = json.load(file)["seed"]
        def holds(pid, *pieces):
            with open(f"/proc/{pid}/maps") as maps, open(f"/proc/{pid}/mem", "rb", 0) as memory:
                spans = [[int(end, 16) for end in row.split()[0].split("-")] for row in maps if " rw" in row]
                data = b"".join(os.pread(memory.fileno(), end - start, start) for start, end in spans)
            return [piece in data for piece in pieces]
        pieces = os.environ["SOME_TOKEN"].encode(), bytes.fromhex(seed)
        assert (holds(process.pid, *pieces), holds(server(), *pieces)) == ([True, True], [False, False])
    """
    caller(project, source, env={"SOME_TOKEN": secret})


@pytest.mark.thorough
def test_a_run_inherits_what_its_caller_has_now(each_user):
    source = """
    import threading
    from chio_sandbox.linux import inheritance
    def inherited():
        with project.start("cat", stdin=-1) as process:
            run = psutil.Process(process.pid)
            return run.nice(), run.cpu_affinity(), run.ionice(), os.getpgid(run.pid), os.getsid(run.pid)
    def own():
        run = psutil.Process(threading.get_native_id())
        return run.nice(), run.cpu_affinity(), run.ionice(), os.getpgid(0), os.getsid(0)
    said("true")
    os.umask(0o057)
    assert said("umask") == ["0057"]
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, 888))
    assert said("ulimit -Sn") == ["777"]
    os.setsid()
    assert inherited() == own()
    seen = []
    thread = threading.Thread(target=lambda: (os.nice(3), seen.extend([inherited(), own()])))
    thread.start(), thread.join()
    assert seen[0] == seen[1] != own()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    assert project.run("exit 7", shell=True).returncode == 7
    for change in (
        lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN),
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]),
        lambda: psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE),
        lambda: os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0)),
        lambda: open("/proc/self/oom_score_adj", "wb", 0).__enter__().write(b"999"),
    ):
        before = inheritance.of_this_thread()
        assert before == inheritance.of_this_thread()
        change()
        assert before != inheritance.of_this_thread()
    """
    ok(each_user.native(sys.executable, "-c", CALLER + source))


def test_a_caller_that_confines_itself_gets_no_run_from_outside_its_rules(project):
    source = """
    from chio_sandbox.linux import landlock, process
    process.forbid_new_privileges()
    said("echo > before")
    landlock.restrict_writing([os.environ["CHIO_HOME"], "/dev", "/proc"])
    try:
        project.run("echo > after", shell=True)
    except ChioError:
        pass
    """
    caller(project, source)
    assert [path.name for path in project.workspace.iterdir()] == ["before"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
def test_a_spare_takes_no_job_from_a_caller_that_gave_up_root(project):
    source = f"""
    from chio_sandbox.linux import inheritance
    said("echo > before")
    earlier, inheritance.is_within_reach = inheritance.of_this_thread(), lambda pid: True
    inheritance.of_this_thread = lambda: earlier  # as if the caller had not noticed
    os.setresgid({ORDINARY_UID}, 0, 0)
    try:
        project.run("echo > after", shell=True)
    except ChioError as error:
        print(error.code)
    """
    assert caller(project, source).stdout == "sandbox\n"
    assert [path.name for path in project.workspace.iterdir()] == ["before"]


def test_a_forked_caller_gets_its_own_server_and_closed_streams_stay_closed(project):
    source = """
    said("true")
    first = server()
    if not (child := os.fork()):
        os.close(0)
        with open(__import__("chio_sandbox").__file__) as took_its_number:
            assert (took_its_number.fileno(), said("cat")) == (0, [])
        sys.exit(server() == first)
    assert (os.waitpid(child, 0)[1], said("echo again"), server()) == (0, ["again"], first)
    """
    caller(project, source)


def test_the_server_ends_with_a_killed_caller_and_a_run_that_is_not_owned_goes_on(project):
    source = """
    process = project.start("read word; echo $word", shell=True)
    used.add(process.pid)
    print(server(), spare().pid, flush=True)
    signal.pause()
    """
    with project.start(sys.executable, "-c", CALLER + source, stdin=PIPE) as process:
        ending = [descriptors.of_process(int(pid)) for pid in process.stdout.readline().split()]
        process.kill()
        assert list(map(has_gone, ending)) == [True, True]
        assert process.communicate("still\n", TIMEOUT)[0] == "still\n"


def test_statuses_are_right_with_the_server_and_once_it_has_died(computer):
    with waiting(computer) as crashed, waiting(computer) as ends, waiting(computer) as killed:
        with pytest.raises(TimeoutExpired):
            crashed.wait(0.01)
        crashed.send_signal(signal.SIGVTALRM)
        assert (crashed.wait(), ends.poll()) == (-signal.SIGVTALRM, None)
        server_of(ends).kill()
        killed.kill()
        ends.communicate(b"3\n")
    assert (ends.returncode, killed.returncode) == (3, -signal.SIGKILL)
    assert [computer.run("exit 4", shell=True).returncode for _ in range(2)] == [4, 4]


def test_ctrl_c_between_runs_costs_no_server(project):
    source = """
    os.setsid()
    signal.signal(signal.SIGINT, lambda *_: None)
    said("true")
    first, spares = server(), [spare()]
    while True:  # a spare that is only starting may miss it
        os.killpg(0, signal.SIGINT)
        if not psutil.wait_procs(spares, 0.1)[1]:
            break
    assert (said("echo on"), server()) == (["on"], first)
    """
    assert not caller(project, source).stderr


@pytest.mark.thorough
def test_a_later_run_has_the_callers_terminal_and_hears_its_ctrl_c(project):
    source = """
    import pty
    said("true")
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, lambda *_: None)
        said("true")
        script = "test -t 0 && trap 'exit 9' INT && echo ready > /dev/tty && while :; do sleep 0.1; done"
        os._exit(project.run(script, shell=True).returncode)
    shown = b""
    while b"ready" not in shown:
        shown += os.read(terminal, 100)
    os.write(terminal, b"\\x03")
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 9
    """
    caller(project, source)


@pytest.mark.thorough
def test_a_spare_that_was_stopped_takes_its_job(project):
    source = """
    said("true")
    spare().suspend()
    assert said("echo on") == ["on"]
    """
    caller(project, source)


def test_a_server_that_cannot_start_says_why(computer, monkeypatch):
    monkeypatch.setattr("chio_sandbox.linux.own_python._package_dirs", list)
    with pytest.raises(SandboxError, match="No module named"):
        computer.run("true")
    with pytest.raises(InputError, match="'A=B'"):
        computer.run("true", environ={"A=B": ""})


def test_loading_the_server_looks_at_no_variable_or_file(project):
    source = """if True:
        import os, sys
        def is_ours():
            frame = sys._getframe(2)
            while frame.f_globals["__name__"] in ("os", "posixpath", "genericpath", "collections.abc"):
                frame = frame.f_back
            return frame.f_globals["__name__"].startswith("chio_sandbox")
        looks, lookup = [], type(os.environ).__getitem__
        type(os.environ).__getitem__ = lambda self, name: (is_ours() and looks.append(name), lookup(self, name))[1]
        sys.addaudithook(lambda event, what: event in ("open", "os.listdir", "os.scandir") and is_ours()
                         and isinstance(what[0], str) and looks.append(what[0]))
        from chio_sandbox.runs import fork_server
        fork_server._load()
        print(looks)
    """
    assert ok(project.native(sys.executable, "-c", source)).stdout == "[]\n"


def test_a_caller_may_choose_the_c_locale_for_its_commands(project):
    source = """
    os.environ.update(LC_ALL="C", PS1="\\xe9")
    assert said("echo \\xe9") == ["\\xe9"]
    """
    caller(project, source)


@pytest.mark.thorough
@pytest.mark.skipif(not os.path.exists("/usr/share/i18n/locales/C"), reason="needs the sources of locales")
def test_a_caller_that_is_not_in_utf_8_may_change_its_locale(project, tmp_path):
    ok(project.native("localedef", "-i", "C", "-f", "ISO-8859-1", tmp_path / (first := "C.ISO-8859-1")))
    source = """
    assert sys.getfilesystemencoding() != "utf-8"
    for later in ("C.UTF-8", "POSIX"):
        os.environ["LC_ALL"] = later
        done = project.run(["sh", "-c", 'echo "$0" $LC_ALL', os.fsdecode(b"\\xe9")], stdout=-1)
        assert done.stdout == b"\\xe9 %b\\n" % later.encode(), done.stdout
    """
    caller(project, source, env={"LC_ALL": first, "LOCPATH": str(tmp_path), "PYTHONUTF8": "0"})


def test_a_caller_has_no_child_to_wait_for_and_statuses_outlast_a_change_of_server(project):
    source = """
    from chio_sandbox.linux import descriptors
    from chio_sandbox.runs import spawning
    with project.start("cat", stdin=-1) as process:
        first = server()
        os.umask(0o057)
        assert (said("echo on"), server() != first) == (["on"], True)
        replaced = descriptors.of_process(first)
        process.send_signal(signal.SIGVTALRM)
        assert process.wait() == -signal.SIGVTALRM
    spawning.readable([replaced])
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        print("none")
    """
    assert caller(project, source).stdout == "none\n"


@pytest.mark.thorough
def test_a_caller_that_adopts_orphans_is_left_no_zombie_of_a_server(project):
    source = """
    from chio_sandbox.linux import orphans
    orphans.adopt_orphans()
    said("true")
    first = server()
    os.umask(0o057)
    said("true")
    while psutil.pid_exists(first):
        said("true")
    """
    caller(project, source)


def test_a_blocked_signal_from_before_a_session_does_not_end_it(project):
    source = """
    os.setsid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    said("true")
    spare()
    os.killpg(0, signal.SIGTERM)
    with project.session() as box:
        box.run(["true"], check=True)
    """
    caller(project, source)
