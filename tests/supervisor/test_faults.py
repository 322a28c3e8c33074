"""Whatever goes wrong: no effect without a receipt, nothing left behind, and the next run works."""

import collections
import contextlib
import json
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from chio_sandbox.linux import descriptors
from support.launching import CHIO_RUN, HELPERS, descendants, on_altered_host, running
from support.project import IS_THOROUGH, REPOSITORY, TIMEOUT, ok

# Every effect leaves a name of its own behind, so the final tree tells which of them happened.
WORKLOAD = """
    cd $0 && for i in 1 2 3 4; do
        echo data > made$i && echo more >> appended$i && mv before$i after$i && rm removed$i && mkdir directory$i
    done
"""
KILLS = {"launch": 5, "assembly": 4, "work": 11, "ending": 5}  # for each of 8 seeds: 200 in all


def prepare(project, name):
    for i in range(1, 5):
        for stem in ("appended", "before", "removed"):
            project.write(f"{name}/{stem}{i}")
    return "--", "sh", "-c", WORKLOAD, name


def effects(project, name):
    """(op, path) for each change that the workload has made."""
    directory, found = project.workspace / name, set()
    for i in range(1, 5):
        happened = {
            ("create", f"made{i}"): (directory / f"made{i}").exists(),
            ("open", f"appended{i}"): (directory / f"appended{i}").stat().st_size,
            ("rename", f"before{i}"): (directory / f"after{i}").exists(),
            ("unlink", f"removed{i}"): not (directory / f"removed{i}").exists(),
            ("mkdir", f"directory{i}"): (directory / f"directory{i}").exists(),
        }
        found |= {(op, f"/workspace/{name}/{file}") for (op, file), did in happened.items() if did}
    return found


def admitted(logs):
    records = [json.loads(line) for log in logs for line in log.read_bytes().splitlines()]
    return {
        (record["action"]["parameters"]["op"], record["action"]["parameters"]["path"])
        for record in records
        if record.get("tool_server") == "fs" and record["decision"]["verdict"] == "allow"
    }


def logs_of(project):
    return set(project.state.glob("runs/*.jsonl"))


def cgroups_of(pid):
    own = [line.split(":", 2)[2] for line in Path("/proc/self/cgroup").read_text().splitlines()]
    tops = [Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/memory")]
    return {found for top in tops for path in own for found in Path(f"{top}{path}").glob(f"chio-run-{pid}-*")}


@contextlib.contextmanager
def killer(project):
    script = REPOSITORY / "tests/support/killer.py"
    with running(project.start(sys.executable, "-P", script, stdin=subprocess.PIPE, bufsize=1)) as driver:

        def ask(*command, kill=None):
            print(json.dumps({"command": command, "kill": kill}), file=driver.stdin)
            return SimpleNamespace(**json.loads(driver.stdout.readline() or pytest.fail(driver.stderr.read())))

        yield ask


@pytest.mark.parametrize("seed", range(8 if IS_THOROUGH else 2))
def test_sigkill_at_seeded_moments(request, seed):
    project = request.getfixturevalue("ordinary_project" if seed % 2 else "project")
    chooser = random.Random(seed)
    moments = [(phase, (slot + chooser.random()) / count) for phase, count in KILLS.items() for slot in range(count)]
    workloads = [prepare(project, f"run{number}") for number in range(len(moments))]
    rehearsal = prepare(project, "rehearsal")
    verdicts, partly_done = collections.Counter(), 0
    with killer(project) as ask:
        measured = ask("chio-run", "--memory", "1G", *rehearsal, kill=("never", 0))
        assert (measured.status, len(effects(project, "rehearsal"))) == (0, 20), measured.output

        for number, (phase, fraction) in enumerate(moments):
            if phase == "launch":  # a first run has keys and a database to make
                shutil.rmtree(project.state)
            earlier = logs_of(project)
            moment = (phase, int(fraction * measured.steps[phase]))
            killed = ask("chio-run", "--memory", "1G", *workloads[number], kill=moment)
            assert (killed.status, killed.all_gone) == (-signal.SIGKILL, True), (moment, killed.output)
            assert killed.mounts == measured.mounts
            logs, done = logs_of(project) - earlier, effects(project, f"run{number}")
            assert done <= admitted(logs), moment
            partly_done += 0 < len(done) < 20

            following = ask("chio-run", "--", "mkdir", f"next{number}")
            assert following.status == 0, (moment, following.output)
            assert not cgroups_of(killed.pid)
            for log in logs:
                verified = ask("chioctl", "verify", "--run", log.stem)
                assert verified.status == (0 if is_sealed(log) else 3), (moment, verified.output)
                verdicts[verified.status] += 1

        assert partly_done >= 3
        assert verdicts[3] >= KILLS["assembly"] + KILLS["work"]
        assert ask("chioctl", "verify").status == 3
        victim = next(log for log in sorted(logs_of(project)) if not is_sealed(log) and admitted([log]))
        victim.write_bytes(victim.read_bytes().replace(b"made1", b"made9"))
        assert ask("chioctl", "verify").status == 1


def is_sealed(log):
    return any(line.startswith(b'{"body"') for line in log.read_bytes().splitlines()[-1:])


@pytest.mark.thorough
def test_sigkill_takes_workers_that_wait_on_the_broker(each_user):
    source = """
        import fcntl, os, signal
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_IGN)
        fcntl.flock(held := open("lock", "w"), fcntl.LOCK_EX)
        if os.fork() == 0:
            os.setsid()
            fcntl.flock(open("lock"), fcntl.LOCK_EX)
        print("ready")
        while True:
            open("busy", "w").close()
    """
    with running(each_user.start_python(source)) as run:
        assert run.stdout.readline() == "ready\n"
        tree = [descriptors.of_process(pid) for pid in descendants(run.pid)]
        assert len(tree) == 2 + len(HELPERS)
    for process in tree:
        assert select.select([process], [], [], TIMEOUT)[0]
        os.close(process)
    assert each_user.ctl("verify").returncode == 3


@pytest.mark.thorough
def test_a_full_disk_under_the_log(each_user):
    top = each_user.top
    each_user.state.mkdir()
    script = f"""
        work='true > made; true < made; read go; ln -s $(printf %04000d 0) unrecorded; true > later'
        # A read is signed only after the look at the disk's reserve, which would otherwise end the run first.
        {{ until grep -qs '"op":"open"' $CHIO_HOME/runs/*.jsonl; do sleep 0.05; done
            cat /dev/zero > $CHIO_HOME/ballast; echo; }} |
            chio-run -- sh -c "$work" 2> {top}/said; echo $?
        cp -r $CHIO_HOME/runs {top}/runs
        chioctl runs >&2  # which folds the database's journal in, and so frees some space
        cat /dev/zero >> $CHIO_HOME/ballast
        chio-run -- touch unrecorded 2> {top}/said-again; echo $?
        rm $CHIO_HOME/ballast
        chio-run -- touch next; echo $?
        chioctl verify >&2; echo $?
    """
    setup = f"tmpfs('{each_user.state}', 'size=2m,mode=700')"
    result = on_altered_host(each_user, setup, "sh", "-c", script)
    *statuses, verified = result.stdout.split()
    assert statuses == ["125", "125", "0"], result.stderr
    assert verified in ("0", "3")  # the seal may just fit in the log's last block

    assert "No space left on device" in (top / "said").read_text()
    for said in ("said", "said-again"):
        assert "Traceback" not in (top / said).read_text()
        assert str(each_user.state) in (top / said).read_text()
    made = {("create", f"/workspace/{path.name}") for path in each_user.workspace.iterdir() if path.name != "next"}
    assert made == {("create", "/workspace/made")}
    assert made <= admitted((top / "runs").iterdir())


def run_patched(project, patch, *arguments):
    source = f"{textwrap.dedent(patch)}\nfrom chio_sandbox.cli.start import main\nmain()"
    return project.native(sys.executable, "-P", "-c", source, *arguments)


@pytest.mark.thorough
def test_a_guard_that_raises_refuses_the_call(each_user):
    patch = """
        from chio_sandbox.guards.integrity import IntegrityGuard as Guard
        sound = Guard.objection
        Guard.objection = lambda self, touch, *rest: 1 / 0 if "made3" in touch.path else sound(self, touch, *rest)
    """
    result = run_patched(each_user, patch, *prepare(each_user, "run"))
    assert "made3: Permission denied" in result.stderr
    assert "Traceback" not in result.stderr
    assert not (each_user.workspace / "run/made3").exists()
    assert len(effects(each_user, "run")) == 15
    assert effects(each_user, "run") <= admitted(logs_of(each_user))
    [(path, guard, reason)] = each_user.denials()
    assert (path, guard) == ("/workspace/run/made3", "integrity")
    assert "ZeroDivisionError" in reason
    ok(each_user.sh("touch run/made3"))
    ok(each_user.ctl("verify"))


def test_a_crash_in_the_broker_ends_the_run(project):
    patch = "from chio_sandbox.brokers.files.operations.naming import NameOperations as N; N.mkdir = lambda *_: 1 / 0"
    result = run_patched(project, patch, "--", "sh", "-c", "mkdir directory; touch later; sleep 1000")
    assert result.returncode == 125
    assert "the file broker failed" in result.stderr
    assert not list(project.workspace.iterdir())
    ok(project.ctl("verify"))


@pytest.mark.thorough
def test_32_sandboxes_at_once_on_a_new_state_directory(ordinary_project):
    project = ordinary_project
    names = [f"run{number}" for number in range(32)]
    for name in names:
        prepare(project, name)
    # Each waits for all the others, so they are surely alive together.
    script = f"{WORKLOAD} echo ready; read go"
    with contextlib.ExitStack() as stack:
        command = (CHIO_RUN, "--max-calls", "1000", "--", "sh", "-c", script)
        runs = [stack.enter_context(running(project.start(*command, name, stdin=subprocess.PIPE))) for name in names]
        for run in runs:
            assert run.stdout.readline() == "ready\n", run.stderr.read()
        tree = [pid for run in runs for pid in descendants(run.pid)]
        for run in runs:
            print("go", file=run.stdin, flush=True)
        assert [run.wait(TIMEOUT) for run in runs] == [0] * 32
    assert not [pid for pid in tree if os.path.exists(f"/proc/{pid}")]
    done = {effect for name in names for effect in effects(project, name)}
    assert len(done) == 32 * 20
    assert done <= admitted(logs_of(project))
    ok(project.run("--", "true"))
    assert len(ok(project.ctl("verify", "--json")).stdout.splitlines()) == 33
