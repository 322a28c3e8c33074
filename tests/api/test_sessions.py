import asyncio
import errno
import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE, STDOUT
from unittest import mock

import pytest

from chio_sandbox import Computer, InputError, OutputLimitExceeded, SessionEnded
from chio_sandbox.linux import descriptors, pipes
from support.project import BACKEND, TIMEOUT, Project, needs_own_processes, ok

SLEEPERS = "cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' '\\n' | grep -x '9[0-9][0-9][0-9]' | sort"
ONE_PROCESSOR = f"taskset -cp {min(os.sched_getaffinity(0))}"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("session"))
    project.write(".env", "TOKEN=CANARY")
    project.write("src/file", "source")
    with mock.patch.dict(os.environ, project.env, clear=True):
        opened = Computer.open(project.workspace).session(env={"FOR_ALL": "all"})
    with opened:
        yield project, opened
    assert opened.ended_by == "exit"
    opened.history.verify()


@pytest.fixture
def box(shared):
    return shared[1]


def sh(box, script, **options):
    return box.run(script, shell=True, capture_output=True, text=True, **options)


def test_a_command_has_its_own_directory_variables_input_and_status(box):
    script = 'pwd; echo "$FOR_ALL $OWN"; cat; echo said >/dev/stderr; exit 124'
    result = sh(box, script, cwd="src", env={"OWN": "own"}, input="é")

    assert (result.stdout, result.stderr, result.returncode) == (f"{box.cwd}/src\nall own\né", "said\n", 124)
    assert sh(box, 'pwd; echo "$OWN."; cat', cwd="/tmp").stdout == "/tmp\n.\n"
    assert sh(box, "kill -TERM $$").returncode == -signal.SIGTERM
    assert sh(box, "echo a; echo b >&2; echo c", stderr=STDOUT).stdout == "a\nb\nc\n"
    assert box.run(["cat"], input=(large := os.urandom(3 << 20)), stdout=PIPE).stdout == large
    assert box.run(["true", *["x" * 1000] * 500], input=large).returncode == 0


def test_what_can_not_start_says_why(box):
    missing, plain = box.run(["no-such-program"], stderr=PIPE), box.run(["/etc/passwd"], stderr=PIPE)

    assert (missing.returncode, missing.stderr) == (127, b"no-such-program: No such file or directory\n")
    assert (type(missing.start_error), type(plain.start_error)) == (FileNotFoundError, PermissionError)
    assert sh(box, "exit 126").start_error is None
    with pytest.raises(FileNotFoundError, match="nowhere"):
        box.run(["true"], cwd="nowhere")
    for command, options in ([], {}), (["a\0"], {}), (["true"], {"env": {"A=B": ""}}), (["true"], {"max_output": -1}):
        with pytest.raises(InputError):
            box.run(command, **options)


def test_a_time_out_ends_the_whole_tree_and_nothing_else(box):
    assert sh(box, "sleep 9000 & echo left").stdout == "left\n"
    beside = box.start(["sleep", "9001"])
    script = "(setsid sleep 9002 &); (ulimit -w 5; sleep 9003 &) 2>/dev/null; echo begun; sleep 9004"

    with box.start(script, shell=True, stdout=PIPE) as killed:
        killed.stdout.readline()
        killed.kill()
    with pytest.raises(subprocess.TimeoutExpired):
        sh(box, script, timeout=0.3)

    while len(left := sh(box, SLEEPERS).stdout.split()) < 2:
        pass
    assert (left, killed.returncode, beside.poll()) == (["9000", "9001"], -signal.SIGKILL, None)
    needs_own_processes()
    sh(box, "kill -KILL -1")
    assert beside.wait() == -signal.SIGKILL


@pytest.mark.parametrize("blow", ["kill -STOP $PPID; kill -KILL $PPID", "kill -KILL -1", "kill -STOP -1", "kill 1 2 3"])
def test_no_signal_loses_a_status_or_harms_the_next_command(box, blow):
    if "$PPID" not in blow:
        needs_own_processes()
    statuses = [(sh(box, f"{blow}; exit 7").returncode, sh(box, "true").returncode) for _ in range(5)]

    assert statuses == [(7, 0)] * 5


def test_a_receipt_names_the_file_that_was_started(box):
    box.write_file("/tmp/bin/script", "echo no first line")
    sh(box, "chmod +x /tmp/bin/script")

    result = box.run(["script", "word"], cwd="/tmp", env={"PATH": "nowhere:bin"}, stdout=PIPE)

    asked = [each.wire["action"]["parameters"] for each in result.receipts]
    first = BACKEND == "seccomp"  # which knows beforehand that Linux can't start the script
    assert [(each["file"], each["cwd"]) for each in asked] == [("/tmp/bin/script", "/tmp"), (mock.ANY, "/tmp")][first:]
    assert [each.command for each in result.receipts] == [["script", "word"], ["sh", "bin/script", "word"]][first:]
    assert result.stdout == b"no first line\n"


def test_a_server_in_the_background_may_go_on_printing(box):
    sh(box, "mkfifo /tmp/go /tmp/done; (cat /tmp/go; head -c 1000000 /dev/zero; echo $? > /tmp/done) &")

    assert sh(box, "echo > /tmp/go; cat /tmp/done", timeout=TIMEOUT).stdout == "0\n"


def test_a_worker_that_reads_its_own_output_back_can_not_hang_the_owner(box):
    needs_own_processes()
    with mock.patch.object(pipes, "unread_bytes", return_value=1):  # as if it took them just after they were counted
        (owner := threading.Thread(target=sh, args=[box, "sleep 9005 &"], daemon=True)).start()
        owner.join(TIMEOUT)
    is_stuck = owner.is_alive()
    sh(box, "kill -KILL -1")

    assert not is_stuck


def test_a_keeper_has_no_signal_handler_of_inits(box):
    caught = int(sh(box, "grep SigCgt /proc/$PPID/status").stdout.split()[1], 16)

    assert caught & 0x7FFFFFFF == 0  # the C library has some of the higher numbers


@pytest.mark.parametrize("change", ["prlimit --fsize=0 --pid", "renice -n 19 -p", "chrt --idle -p 0", ONE_PROCESSOR])
def test_what_a_command_does_to_its_keeper_reaches_no_later_one(box, change):
    report = "ulimit -f; nice; cut -d' ' -f41 /proc/self/stat; grep Cpus_allowed: /proc/self/status"
    before = sh(box, report).stdout

    sh(box, f"{change} $PPID", check=True)

    assert [sh(box, report).stdout for _ in range(3)] == [before] * 3


def test_commands_overlap_and_keep_their_own_results(box):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda number: sh(box, f"echo {number}; exit {number}"), range(40)))

    assert [(each.stdout, each.returncode) for each in results] == [(f"{number}\n", number) for number in range(40)]


def test_a_started_command_is_like_a_popen(box, tmp_path):
    with box.start(["cat"], stdin=PIPE, stdout=PIPE, text=True) as cat:
        cat.stdin.write("one\n")
        assert cat.stdout.readline() == "one\n"
        with pytest.raises(subprocess.TimeoutExpired):
            cat.wait(0.01)
        assert (cat.communicate("two\n"), cat.returncode) == (("two\n", None), 0)
    (tmp_path / "in").write_text("from a file")
    with open(tmp_path / "in") as source, open(tmp_path / "out", "w") as target:
        assert box.start("cat; test -p /dev/stdout", shell=True, stdin=source, stdout=target).wait() == 0
    assert (tmp_path / "out").read_text() == "from a file"


def test_output_is_bounded(box):
    with pytest.raises(OutputLimitExceeded) as raised:
        box.run(["yes"], capture_output=True, max_output=6)
    tail = sh(box, "seq 100000", max_output=7, truncate=True)

    assert (raised.value.stdout, tail.stdout, tail.truncated) == (b"y\ny\ny\n", "100000\n", True)
    assert not sh(box, "printf 1234567", max_output=7).truncated


def test_files_are_those_that_commands_see(shared):
    project, box = shared
    for path in ("new/deep/file", "/tmp/new/file", "~/new/file"):
        box.write_file(path, path.encode() * 100_000)
        assert box.read_file(path) == box.run(f"cat {path}", shell=True, stdout=PIPE).stdout == path.encode() * 100_000
    project.write("src/file", "edited on the host")

    assert box.read_file("src/file") == b"edited on the host"
    assert project.read("new/deep/file").startswith("new/")
    assert "write" in [each.operation for each in box.history.receipts(path="/workspace/new/deep/file")]


def test_a_transfer_fails_as_a_commands_call_would(shared):
    project, box = shared
    (outside := project.top / "outside").write_text("CANARY")
    sh(box, f"ln -s {outside} out; ln -s /proc/self/maps own; mkfifo /tmp/fifo")
    failures = {".env": errno.EACCES, "own": errno.EACCES, "src": errno.EISDIR, "src/file/x": errno.ENOTDIR}

    for path, code in {**failures, "out": errno.ENOENT, "/tmp/fifo": errno.EINVAL, "/dev/zero": errno.EINVAL}.items():
        with pytest.raises(OSError, match=path) as raised:
            box.read_file(path)
        assert raised.value.errno == code
    for path, code in failures.items():
        with pytest.raises(OSError, match=path) as raised:
            box.write_file(path, b"x" * 200_000)
        assert raised.value.errno == code
    with pytest.raises(OutputLimitExceeded):
        box.read_file("src/file", limit=2)


def test_a_result_has_the_refusals_of_its_own_time(box):
    before, refused, after = sh(box, "cat src/file"), sh(box, "cat .env"), sh(box, "true")

    assert [[each.path for each in result.denied] for result in (before, refused, after)] == [
        [],
        ["/workspace/.env"],
        [],
    ]
    assert [each.command for each in after.receipts] == [["/bin/sh", "-c", "true"]]
    assert "/workspace/src/file" in [each.path for each in before.receipts]


def test_commands_leave_no_descriptor_open(box):
    def count():
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in ("self", box._supervisor.pid)]

    before = count()
    for _ in range(30):
        box.run(["true"], capture_output=True, input=b"x")
        with pytest.raises(FileNotFoundError):
            box.read_file("absent")

    assert all(now < then + 10 for now, then in zip(count(), before, strict=True))


def test_cancelling_ends_the_tree_in_a_forks_session(computer, project):
    fork = computer.fork()

    async def main():
        async with fork.async_session() as box:
            await box.write_file("made", "in the fork")
            await box.run(["mkfifo", "/tmp/begun"])
            task = asyncio.create_task(box.run("(setsid sleep 9005 &); echo > /tmp/begun; sleep 9006", shell=True))
            await box.run(["cat", "/tmp/begun"])
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (await box.run(SLEEPERS, shell=True, stdout=PIPE)).stdout == b""
        with pytest.raises(SessionEnded, match="closed"):
            await box.read_file("made")

    asyncio.run(main())

    assert ("+in the fork" in fork.diff(), (project.workspace / "made").exists()) == (True, False)


@pytest.mark.thorough
def test_cancelling_the_opening_leaves_no_session(computer):
    async def main():
        task = asyncio.create_task(computer.async_session().open())
        await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())

    assert (computer.ps(), len(computer.history.runs())) == ([], 1)


@pytest.mark.thorough
def test_a_start_that_failed_lends_its_words_to_no_later_receipt(computer):
    with computer.session(pids=6) as box:
        sleepers = []
        with suppress(BlockingIOError):  # a cgroup may refuse the keeper itself
            while not (sleeper := box.start(["sleep", "9006"], stderr=subprocess.DEVNULL)).start_error:
                sleepers.append(sleeper)
            sleeper.wait()
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()

        result = box.run(["true", "x" * 40_000])  # too long to announce

        assert [each.command[0] for each in result.receipts] == ["true"]


def test_a_session_outlives_its_thread_and_ends_with_its_grant(computer):
    grant, opened = computer.grant(to="agent"), []

    def open_two():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        opened.extend(computer.session(grant=grant) for _ in range(2))

    (thread := threading.Thread(target=open_two)).start()
    thread.join()
    opened.pop().close()
    with opened[0] as box:
        waiting = box.start(["sleep", "9007"])
        grant.revoke()
        for use in (waiting.wait, lambda: box.run(["true"])):
            with pytest.raises(SessionEnded, match="revoked"):
                use()
    assert box.ended_by == "revocation"


@pytest.mark.thorough
def test_a_program_list_binds_each_command_and_no_transfer(project, environment):
    computer = Computer.open(project.workspace, config={"profiles": {"few": {"tools": ["fs.*"], "programs": ["cat"]}}})
    with computer.session(profile="few") as box:
        box.write_file("file", "text")
        listed, unlisted = box.run(["cat", "file"], stdout=PIPE), box.run(["ls"], stderr=PIPE)

    assert (listed.stdout, unlisted.returncode, unlisted.denied[0].operation) == (b"text", 126, "exec")


@pytest.mark.parametrize("how", ["session", pytest.param("run", marks=pytest.mark.thorough)])
def test_it_dies_with_an_owner_that_is_killed(each_user, how):
    owner = f"""if True:
        import chio_sandbox
        project = chio_sandbox.Computer.open()
        if {how == "session"}:
            (box := project.session()).run("sleep 9008 &", shell=True, check=True)
        else:
            project.start(["sleep", "9008"], owned=True)
        print(project.ps()[0].pid, flush=True)
        input()
    """
    with each_user.start(sys.executable, "-c", owner, stdin=PIPE) as process:
        supervisor = descriptors.of_process(int(process.stdout.readline()))
        process.kill()
        assert select.select([supervisor], [], [], TIMEOUT)[0]
        os.close(supervisor)
    if how == "session":
        ok(each_user.ctl("verify"))


def test_environ_stands_in_for_the_callers_variables(computer):
    with computer.session(environ={**os.environ, "TZ": "Asia/Tokyo"}) as box:
        assert box.run(["printenv", "TZ"], capture_output=True).stdout == b"Asia/Tokyo\n"
