"""Where the host allows, the seccomp back end has namespaces too. The host looks at them from outside."""

import errno
import os
import select
import signal
import sys
import textwrap
from pathlib import Path

import pytest

from chio_sandbox.linux import descriptors
from support import puppet
from support.launching import CHIO_RUN, descendants, limits, on_altered_host, status_of
from support.project import HAS_NAMESPACES, TIMEOUT, ok

SECCOMP = ("--backend", "seccomp")
pytestmark = pytest.mark.skipif(not HAS_NAMESPACES, reason="needs namespaces, which are what it tests")

HOLD_DIRECTORIES = """
    os.makedirs(".git/hooks"); os.mkdir("/tmp/closed", 0o100)
    places = ".", "..", "/", "/etc", "/usr/lib", "/tmp", os.environ["HOME"], "/dev/pts", "/proc/self", "/run/chio"
    held = [os.open(place, os.O_RDONLY) for place in (*places, ".git/hooks")]
    held += [os.open(place, os.O_PATH) for place in (".", "/tmp/closed")]
    held.append(listed := os.open(".", os.O_RDONLY)); os.listdir(listed)
    for _ in range(20):  # past the longest path that Linux spells
        os.mkdir("d" * 250); os.chdir("d" * 250)
"""


def top_above(path):
    """Where ".." leads in the end."""
    fd = os.open(path, os.O_PATH)
    for _ in range(60):
        fd, last = os.open("..", os.O_PATH, dir_fd=fd), fd
        os.close(last)
    status = os.fstat(fd)
    os.close(fd)
    return status.st_dev, status.st_ino


def tops_of(worker):
    worker.do(HOLD_DIRECTORIES)
    process = f"/proc/{descendants(worker.process.pid)[-1]}"
    return process, {top_above(f"{process}/{link}") for link in ("cwd", "root", *(f"fd/{n}" for n in worker("held")))}


def test_no_directory_that_a_worker_holds_leads_to_the_rest_of_the_host(each_user):
    outside, granted = each_user.write("../outside/file"), each_user.write("file")
    with puppet.confined(each_user, *SECCOMP) as worker:
        process, tops = tops_of(worker)
        assert tops == {top_above(f"{process}/root")} != {top_above("/")}
        assert [os.path.exists(f"{process}/root{path}") for path in (granted, outside.parent)] == [True, False]
        assert set(filter(str.isdigit, os.listdir(f"{process}/root/.chio/proc"))) == {"1", "2"}


@pytest.mark.thorough
def test_without_namespaces_each_leads_to_the_hosts_root(project):
    project.forbid_namespaces()
    with puppet.confined(project, *SECCOMP) as worker:
        assert tops_of(worker)[1] == {top_above("/")}
    assert project.receipts()[0]["action"]["parameters"]["namespaces"] == []


def test_init_is_process_1_and_beyond_a_workers_reach(each_user):
    with puppet.confined(each_user, *SECCOMP) as worker:
        assert worker("os.getppid(), os.getpid(), os.readlink('/proc/thread-self')") == (1, 2, "2/task/2")
        assert worker("[os.kill(1, number) for number in range(signal.NSIG)]") == [None] * 65
        for change in (
            "os.setpriority(os.PRIO_PROCESS, 1, 19)",
            "os.setpriority(os.PRIO_USER, 0, 19)",
            "os.sched_setaffinity(1, [0])",
            "os.sched_setscheduler(1, os.SCHED_IDLE, os.sched_param(0))",
            "resource.prlimit(1, resource.RLIMIT_NOFILE, (3, 3))",
            "os.setpgid(0, 1)",
        ):
            assert worker(change) == "EPERM", change
        assert worker("subprocess.check_output(['sh', '-c', 'echo $PPID'])") == b"2\n"
    assert {"mnt", "pid"} < set(each_user.receipts()[0]["action"]["parameters"]["namespaces"])


def test_tmp_and_the_home_share_a_limit_past_which_a_write_fails(each_user):
    with puppet.confined(each_user, *SECCOMP, *limits(each_user, scratch="4M")) as worker:
        worker.do("""
            with open("/tmp/first", "w") as first: os.posix_fallocate(first.fileno(), 0, 3 << 20)
            os.mkdir("/tmp/other"); os.rename("/tmp/first", "/tmp/other/first")
        """)
        assert worker("(Path.home() / 'second').write_bytes(bytes(2 << 20))") == "ENOSPC"
        assert (
            worker("os.unlink('/tmp/other/first') or (Path.home() / 'second').write_bytes(bytes(2 << 20))") == 2 << 20
        )
        assert not list(each_user.state.glob("sandboxes/*/scratch/*/second"))


@pytest.mark.thorough
def test_a_directory_that_is_allowed_later_can_be_entered_and_listed(project):
    notes = project.write("../home/notes/inner/file").parents[1]
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do("pass")
        ok(project.ctl("allow", "last", "-r", notes))
        assert worker(f"os.chdir('{notes}/inner') or os.listdir()") == ["file"]


@pytest.mark.thorough
@pytest.mark.parametrize("victim", [0, 1], ids=["anchor", "init"])
def test_no_process_outlives_a_sigkill(project, victim):
    with puppet.confined(project, *SECCOMP) as worker:
        worker.do("subprocess.Popen(['sleep', '1000'], start_new_session=True)")
        tree = list(map(descriptors.of_process, descendants(worker.process.pid)))
        descriptors.send_signal(tree[victim], 9)
        assert [bool(select.select([fd], [], [], TIMEOUT)[0]) for fd in tree] == [True] * 4
        assert worker.process.wait(TIMEOUT) == 125
    for fd in tree:
        os.close(fd)


@pytest.mark.thorough
def test_no_process_has_a_capability_or_outlives_the_supervisor_even_if_stopped(each_user):
    with puppet.confined(each_user, *SECCOMP) as worker:
        worker.do("subprocess.Popen(['sleep', '1000'], start_new_session=True)")
        pids = descendants(worker.process.pid)
        sets = {status_of(pid)[name][0] for pid in pids for name in ("CapPrm", "CapEff", "CapInh", "CapAmb")}
        assert (sets, {status_of(pid)["NoNewPrivs"][0] for pid in pids}) == ({"0" * 16}, {"1"})
        tree = list(map(descriptors.of_process, pids))
        for fd in tree:
            descriptors.send_signal(fd, signal.SIGSTOP)
        worker.process.kill()
        assert [bool(select.select([fd], [], [], TIMEOUT)[0]) for fd in tree] == [True] * 4
    for fd in tree:
        os.close(fd)


@pytest.mark.thorough
def test_a_program_that_is_granted_alone_and_then_replaced_does_not_start_as_it_was(project):
    program = project.write("../tools/program", Path("/bin/true").read_bytes(), 0o755)
    with puppet.confined(project, *SECCOMP, "-r", program) as worker:
        assert worker(f"subprocess.call('{program}')") == 0
        project.write("../tools/new", Path("/bin/false").read_bytes(), 0o755).rename(program)
        assert worker(f"subprocess.call('{program}')") == "EACCES"
        assert "replaced or mounted after the launch" in worker.process.communicate(timeout=TIMEOUT)[1]


@pytest.mark.thorough
def test_a_file_system_that_the_host_mounts_later_can_be_entered_and_listed(project):
    (project.workspace / "disk").mkdir()
    host = """
        import subprocess, sys
        with subprocess.Popen(sys.argv[1:], stdin=-1, stdout=-1) as run:
            run.stdout.readline()
            subprocess.run("mount -t tmpfs none disk && mkdir -p disk/inner/last", shell=True, check=True)
            print(run.communicate(b"\\n")[0].decode(), end="")
    """
    command = CHIO_RUN, *SECCOMP, "--", "sh", "-c", "echo; read line; cd disk/inner && ls"
    result = project.native("unshare", "-Urm", sys.executable, "-c", textwrap.dedent(host), *command)
    assert ok(result).stdout == "last\n"


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("setup", "kinds"),
    [
        ("bind('/dev/null', '/proc/uptime')", {"ipc", "net", "user", "uts"}),
        (f"fail_call('pivot_root', {errno.EPERM})", {"ipc", "net", "user", "uts"}),
        (f"fail_call('setns', {errno.EPERM})", set()),
    ],
)
def test_a_host_that_forbids_a_step_gives_what_came_before_it(ordinary_project, setup, kinds):
    ok(on_altered_host(ordinary_project, setup, CHIO_RUN, *SECCOMP, "--", "sh", "-c", "cd /tmp && ls"))
    assert set(ordinary_project.receipts()[0]["action"]["parameters"]["namespaces"]) == kinds
