"""A busy run journals its changes and signs them later. However it ends, every call gets its receipt."""

import contextlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from chio_sandbox.kernel.receipts.chain import MAX_UNSIGNED
from chio_sandbox.linux import descriptors
from chio_sandbox.supervisor.signing import RECEIPTS_PER_DISK_CHECK
from support.launching import descendants, running, wait_until
from support.project import BIN, TIMEOUT, ok

WORKER = """
import os, sys
made = 0
for line in sys.stdin:
    for made in range(made + 1, made + 1 + int(line)):
        os.mkdir(str(made))
    print(made, flush=True)
"""


class BusyRun:
    def __init__(self, project, process):
        self.project, self.process, self.made = project, process, 0
        self.make(RECEIPTS_PER_DISK_CHECK + 40)
        (self.log,) = project.state.glob("runs/*.jsonl")

    def make(self, count):
        print(count, file=self.process.stdin, flush=True)
        self.made = int(self.process.stdout.readline())

    def signed(self):
        return self.log.read_bytes().count(b'"op":"mkdir"')

    def signers(self):
        found = []
        for pid in descendants(self.process.pid):
            with contextlib.suppress(OSError):
                found += [pid] * (b"signer_process import" in Path(f"/proc/{pid}/cmdline").read_bytes())
        return found

    def check_receipts(self):
        made = [("allow", "mkdir", f"/workspace/{number}") for number in range(1, self.made + 1)]
        assert [call for call in self.project.calls() if call[1] == "mkdir"] == made

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(TIMEOUT) == 0, self.process.stderr.read()
        self.check_receipts()
        ok(self.project.ctl("verify"))
        assert list(self.log.parent.iterdir()) == [self.log]


@contextlib.contextmanager
def busy_run(project, patch="", *flags):
    source = f"{patch}\nfrom chio_sandbox.cli.start import main\nmain()"
    command = (sys.executable, "-P", "-c", source, *flags, "--", sys.executable, "-c", WORKER)
    with running(project.start(*command, stdin=subprocess.PIPE)) as process:
        yield BusyRun(project, process)


UNPACED = "from chio_sandbox.supervisor import signing; signing.DeferredSigning.sign_next = lambda self: False\n"
NEVER_PAUSES = (
    UNPACED + "from chio_sandbox.kernel.receipts.chain import Recorder; Recorder.sign_all = lambda self: None\n"
)


@pytest.mark.thorough
def test_journaled_changes_are_signed_across_a_checkpoint(each_user):
    with busy_run(each_user) as run:
        run.make(1200)
        assert wait_until(lambda: run.signed() == run.made)
        run.finish()


WITH_SIGNER = """
import os
from chio_sandbox.supervisor import signing
os.sched_getaffinity = lambda pid: {0, 1}
signing._BUSY_SECONDS = signing._IDLE_SECONDS = 1e9
"""


def test_a_busy_run_has_its_receipts_signed_by_another_process_which_ends_with_it(each_user):
    only_there = "from chio_sandbox.kernel.receipts import chain; chain.MAX_UNSIGNED = 1e9\n"
    in_pieces = "signing._PIPE_BYTES = 4096"
    with busy_run(each_user, NEVER_PAUSES + WITH_SIGNER + only_there + in_pieces) as run:
        (signer,) = wait_until(run.signers)
        before = run.made
        assert wait_until(lambda: run.make(8) or run.signed() > before)
        run.finish()
    assert not os.path.exists(f"/proc/{signer}")


@pytest.mark.parametrize("fate", [signal.SIGSTOP, pytest.param(signal.SIGKILL, marks=pytest.mark.thorough)])
def test_the_unsigned_calls_stay_bounded_when_the_worker_never_pauses_and_the_signer_fails(project, fate):
    with busy_run(project, NEVER_PAUSES + WITH_SIGNER) as run:
        os.kill(*wait_until(run.signers), fate)
        run.make(MAX_UNSIGNED + 200)
        assert 0 < run.made - run.signed() <= MAX_UNSIGNED
        run.finish()


@pytest.mark.thorough
def test_the_signer_ends_when_a_run_is_idle_and_comes_back_when_it_is_busy(project):
    idling = "import signal; signal.signal(signal.SIGURG, lambda *_: setattr(signing, '_IDLE_SECONDS', next(turns)))"
    with busy_run(project, f"{WITH_SIGNER}turns = iter([0, 1e9]); {idling}") as run:
        assert wait_until(run.signers)
        run.process.send_signal(signal.SIGURG)
        assert wait_until(lambda: not run.signers())
        run.process.send_signal(signal.SIGURG)
        assert wait_until(lambda: run.make(RECEIPTS_PER_DISK_CHECK) or run.signers())
        run.finish()


def test_the_signer_can_use_nothing_but_its_pipes(project):
    source = f"""
import os, socket
from chio_sandbox.supervisor import signer_process

def succeeds(attempt):
    try:
        attempt()
    except OSError:
        return False
    return True

file = {str(project.write("file"))!r}
attempts = (lambda: open(file), lambda: os.stat(file), lambda: os.kill(os.getpid(), 0), socket.socket)
signer_process._serve = lambda: print(sum(map(succeeds, attempts)), flush=True)
signer_process._serve()
signer_process.main()
os._exit(0)
"""
    assert ok(project.native(sys.executable, "-c", source)).stdout == "4\n0\n"


@pytest.mark.thorough
def test_changes_that_waited_keep_their_receipts_when_the_supervisor_is_killed(project):
    with busy_run(project, NEVER_PAUSES + WITH_SIGNER) as run:
        run.make(50)
        signer = descriptors.of_process(*wait_until(run.signers))
        follow = project.start(BIN / "chioctl", "receipts", "--run", "last", "--follow")
        follow.stdout.readline()
        signed = run.signed()
        run.process.kill()
    with running(follow):
        assert sum(" write  mkdir " in line for line in follow.stdout) == run.made
    assert signed < run.made
    assert select.select([signer], [], [], TIMEOUT)[0]
    os.close(signer)
    run.check_receipts()
    assert json.loads(project.ctl("verify", "--json").stdout)["receipts"] > run.made
    assert project.ctl("verify").returncode == 3


@pytest.mark.parametrize(
    "shortage",
    [
        "from chio_sandbox.store import logs; logs._AMPLE_BYTES = 1 << 70",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30,) * 2)",
    ],
    ids=["a nearly full disk", "a limit on sizes"],
)
def test_where_the_log_may_soon_fail_changes_are_signed_first(project, shortage):
    with busy_run(project, NEVER_PAUSES + shortage) as run:
        assert run.signed() == run.made


def test_an_unexpected_log_failure_loses_no_receipt(project):
    """The user is told that the log's copy lacks the last calls."""
    with busy_run(project, NEVER_PAUSES, "--receipts", "../copy.jsonl") as run:
        run.make(2 * RECEIPTS_PER_DISK_CHECK)
        resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (run.log.stat().st_size,) * 2)
        _, said = run.process.communicate(timeout=TIMEOUT)
    assert (run.process.returncode, "it lacks the last calls" in said) == (125, True), said
    run.check_receipts()


def test_an_idle_run_signs_all_that_waits(project):
    with busy_run(project, UNPACED) as run:
        assert wait_until(lambda: run.signed() == run.made)


def test_a_log_that_fails_just_under_its_limit_still_gets_its_copy(project):
    project.write("chio.toml", '[limits]\nlog = "1024K"')
    project.write("file")
    source = """
import resource
from chio_sandbox.cli.start import main
from chio_sandbox.supervisor import loop
resource.setrlimit(resource.RLIMIT_FSIZE, (1_048_000,) * 2)
loop._TICK_SECONDS = 0
main()
"""
    reading = ("sh", "-c", "while true < file; do :; done")
    result = project.native(sys.executable, "-c", source, "--receipts", "../copy.jsonl", "--", *reading)
    assert (result.returncode, "it lacks the last calls" in result.stderr) == (125, True), result.stderr
    assert (project.top / "copy.jsonl").stat().st_size > 1_000_000
