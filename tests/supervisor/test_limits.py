"""Each limit ends the run, says why, and leaves a whole log."""

import pytest

from chio_sandbox.linux import cgroup
from support.launching import ending, limits
from support.project import HAS_NAMESPACES, ok

BACKSTOP = ("--timeout", "100s")
IN_MEMORY = pytest.mark.skipif(not HAS_NAMESPACES, reason="needs namespaces, or scratch space is on the disk")
# Bounded, in case the limit fails.
HOG = "import time; held = [b'x' * (10 << 20) for _ in range(40)]; time.sleep(1000)"


def assert_ended(project, result, status, ended_by, said):
    assert result.returncode == status, result.stderr
    assert said in result.stderr
    assert "Traceback" not in result.stderr
    assert ending(project) == {"status": status, "ended_by": ended_by}
    ok(project.ctl("verify"))


@pytest.mark.thorough
def test_timeout_ends_a_worker_that_ignores_signals(each_user):
    result = each_user.sh("trap '' TERM INT HUP; while :; do ls; done", "--timeout", "0.5s")
    assert_ended(each_user, result, 124, "timeout", "raise --timeout")


@pytest.mark.thorough
def test_expiry_ends_a_worker_that_makes_no_call(project):
    assert_ended(project, project.sh("sleep 1000", "--expires", "2s"), 124, "expiry", "raise --expires")


def test_max_calls_admits_exactly_that_many(project):
    result = project.sh("for name in 1 2 3 4 5; do mkdir $name; done", "--max-calls", "3")
    assert sorted(path.name for path in project.workspace.iterdir()) == ["1", "2", "3"]
    assert [verdict for verdict, _, _ in project.calls()] == ["allow"] * 3 + ["deny"] * 2
    assert "--max-calls" in result.stderr


def test_a_memory_hog_is_ended(each_user):
    limiter = "cgroup" if each_user.uid is None and cgroup.is_delegated() else "watchdog"
    result = each_user.python(HOG, "--memory", "100M", *BACKSTOP)
    assert_ended(each_user, result, 137, "memory", f"(by the {limiter}); raise --memory")


@pytest.mark.thorough
@pytest.mark.parametrize(
    "script",
    [
        pytest.param("head -c 200M /dev/zero > /tmp/file; sleep 1000", marks=IN_MEMORY),
        "for i in 1 2 3 4; do python -c \"import time; held = b'x' * (40 << 20); time.sleep(1000)\" & done; wait",
    ],
    ids=["scratch", "children"],
)
def test_memory_counts_the_whole_sandbox(each_user, script):
    result = each_user.sh(script, "--memory", "100M", *BACKSTOP)
    assert result.returncode == 137
    assert "raise --memory" in result.stderr


@pytest.mark.thorough
@pytest.mark.parametrize(("limit", "status"), [("200M", 0), ("120M", 137)])
@pytest.mark.only_on("namespaces", "the other hides its init")
def test_shared_memory_is_counted_once(each_user, limit, status):
    """Three processes share 130 MB, until init has slept, and so measured, twenty more times."""
    source = """
        import mmap, os, re, signal, time
        def naps():
            return int(re.search(r"\\nvoluntary_ctxt_switches:\\s*(\\d+)", open("/proc/1/status").read())[1])
        with open("/dev/shm/file", "w+b") as file:
            file.truncate(100 << 20)
            shared = mmap.mmap(file.fileno(), 0)
        private = b"x" * (30 << 20)
        touched, touch = os.pipe()
        is_parent = os.fork() and os.fork()
        shared[::4096] = bytes(len(shared) // 4096)
        if not is_parent:
            os.write(touch, b".")
            signal.pause()
        os.read(touched, 1), os.read(touched, 1)
        enough = naps() + 20
        while naps() < enough:
            time.sleep(0.01)
    """
    result = each_user.python(source, "--memory", limit, *BACKSTOP)
    assert result.returncode == status, result.stderr


def test_pids_counts_the_workers_own_processes(each_user):
    source = """
        import os, signal
        count = 1
        try:
            while count < 50:
                os.fork() or signal.pause()
                count += 1
        finally:
            print(count)
    """
    result = each_user.python(source, "--pids", "5", *BACKSTOP)
    assert result.stdout == "5\n"
    assert "raise --pids" in result.stderr


@pytest.mark.thorough
def test_a_fork_bomb_is_ended(each_user):
    source = """
        import os, time
        for _ in range(7):  # 128 processes at most, in case the limit fails
            while True:
                try:
                    os.fork()
                    break
                except BlockingIOError:
                    time.sleep(0.05)
        time.sleep(1000)
    """
    result = each_user.python(source, "--pids", "40", *BACKSTOP)
    assert_ended(each_user, result, 137, "pids", "raise --pids")


def test_a_flood_of_refusals_is_ended(project):
    flags = ("--allow", "/workspace:read", *limits(project, refusals=200), *BACKSTOP)
    result = project.sh("exec 2> /dev/null; i=0; while :; do true > file$((i += 1)); done", *flags)
    assert_ended(project, result, 137, "refusals", "raise limits.refusals")
    assert len(result.stderr.splitlines()) < 20


def test_a_growing_log_is_ended_at_its_bound(project):
    result = project.sh("while :; do : > file; done", *limits(project, log="1M"), *BACKSTOP)
    assert_ended(project, result, 137, "log", "raise limits.log")
    [log] = (project.state / "runs").iterdir()
    assert 0 <= log.stat().st_size - (1 << 20) < 20_000
