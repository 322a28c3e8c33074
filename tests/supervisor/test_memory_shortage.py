"""With no flags, the worker goes before chio-run does, and only when it has to."""

import re
import sys

import pytest

from support.cgroups import small_cgroup
from support.launching import descendants, ending, limits, running
from support.project import HAS_NAMESPACES, TIMEOUT, ok

LEAK = "held = [b'x' * (1 << 20) for _ in range(600)]"
RUNAWAYS = {
    "leak": f'{sys.executable} -c "{LEAK}"',
    "tmp": "head -c 600M /dev/zero > /tmp/file",
    "hidden": f"{sys.executable} -c \"import os; os.posix_fallocate(os.memfd_create(''), 0, 600 << 20)\"",
    "lowered score": "echo 0 > /proc/self/oom_score_adj; while :; do fallocate --posix -l 600M /dev/shm/file; done",
}


@pytest.fixture
def box():
    with small_cgroup(256 << 20) as made:
        yield made


@pytest.mark.thorough
@pytest.mark.parametrize("kind", RUNAWAYS if HAS_NAMESPACES else ["leak", "hidden"])  # /tmp is on the disk
def test_a_runaway_is_ended_with_a_sealed_log(each_user, box, kind):
    result = each_user.sh(RUNAWAYS[kind], preexec_fn=box.enter)
    assert result.returncode == 137, result.stderr
    assert "ran out of memory; use less" in result.stderr
    assert ending(each_user) == {"status": 137, "ended_by": "memory"}
    ok(each_user.ctl("verify"))


@pytest.mark.thorough
def test_a_slow_leak_is_ended_before_linux_has_to_kill(project, box):
    source = "import time; held = [time.sleep(0.02) or b'x' * (1 << 20) for _ in range(600)]"
    assert project.python(source, preexec_fn=box.enter).returncode == 137
    assert box.kills() == 0


@pytest.mark.thorough
def test_what_fits_is_left_alone_whatever_is_cached(project, box):
    source = """
        import time
        held = b"x" * (150 << 20)
        with open("cached", "wb") as file:
            for _ in range(150):
                file.write(bytes(1 << 20))
        time.sleep(1.5)
    """
    assert "memory" not in ok(project.python(source, preexec_fn=box.enter)).stderr


def test_a_small_run_outlives_a_leak_beside_it(project, box):
    with running(project.start_python("print('ready'); input()", preexec_fn=box.enter)) as small:
        assert small.stdout.readline() == "ready\n"
        assert project.python(LEAK, preexec_fn=box.enter).returncode == 137
        small.communicate("\n", timeout=TIMEOUT)
        assert small.returncode == 0


def test_a_shortage_is_not_blamed_on_the_memory_option(project, box):
    result = project.sh(RUNAWAYS["hidden"], "--memory", "2G", preexec_fn=box.enter)
    assert (result.returncode, "raise --memory" in result.stderr) == (137, False), result.stderr
    assert "ran out of memory" in result.stderr


def test_the_memory_option_gets_a_temporary_cgroup_beneath_ours(project, box):
    """In version 2 that takes moving chio-run out of the way, and back."""
    with running(project.start_python(f"print(); input(); {LEAK}", "--memory", "60M", preexec_fn=box.enter)) as run:
        assert run.stdout.readline(), run.stderr.read()
        [group] = [name for name in box.children() if not name.endswith("supervisor")]
        assert set(map(int, (box.path / group / "cgroup.procs").read_text().split())) == set(descendants(run.pid))
        assert "(by the cgroup); raise --memory" in run.communicate("\n", timeout=TIMEOUT)[1]
    assert not box.children()
    ok(project.native("true", preexec_fn=box.enter))


def test_the_worker_never_leaves_a_limited_cgroup_that_others_share(project, box):
    script = f"chio-run --memory 1G -- {RUNAWAYS['leak']}; echo $?"
    assert project.native("sh", "-c", script, preexec_fn=box.enter).stdout == "137\n"
    assert not box.children()


@pytest.mark.thorough
def test_a_fork_bomb_leaves_the_enclosing_cgroup_some_processes(project):
    source = """
        import os, time
        for _ in range(7):
            try:
                os.fork()
            except BlockingIOError:
                pass
        time.sleep(1000)
    """
    with small_cgroup(70, "pids") as box:
        result = project.python(source, preexec_fn=box.enter)
        assert (box.path / "pids.events").read_text().split()[:2] == ["max", "0"]
    assert (result.returncode, "raise pids.max of the cgroup" in result.stderr) == (137, True), result.stderr


def test_a_full_tmp_is_named(project):
    result = project.sh("head -c 20M /dev/zero > /tmp/file && sleep 100", *limits(project, scratch="8M"))
    assert result.returncode == (1 if HAS_NAMESPACES else 137)  # a disk can only be measured, and the run ended
    assert re.search("8M (that|in) /tmp and HOME.*; raise limits.scratch", result.stderr)


def test_asking_for_no_core_dumps_succeeds_without_effect(each_user):
    source = """
        import os, resource
        before = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            resource.prlimit(os.getpid(), resource.RLIMIT_CORE, (0, 0))
        except PermissionError:
            resource.prlimit(os.getpid(), resource.RLIMIT_NOFILE, (99, 99))
        print(resource.getrlimit(resource.RLIMIT_CORE) == before, resource.getrlimit(resource.RLIMIT_NOFILE))
    """
    assert ok(each_user.python(source)).stdout == "True (99, 99)\n"
