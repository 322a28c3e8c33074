"""A log that was never sealed: what a kill, a power cut and a pair of scissors each leave of it."""

import errno
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.records.verify import verification
from chio_sandbox.store import lengths, logs
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import log_sync
from support.kernel_bench import NOW, launch, read, write
from support.launching import running, wait_until
from support.project import ok
from support.settings import one_line


class Run:
    """It records as a supervisor does. Reads wait in the journal."""

    def __init__(self, store):
        self.directory, self.file = store.directory, Path(store.directory.log("run-1"))
        signer = store.kernel_signer()
        store.runs.begin(RunStatus("run-1", "a", "cap", int(time.time())))
        self.length, self.log = lengths.LengthWriter(store.directory, "run-1"), logs.LogWriter(str(self.file))
        names = {"run": "run-1", "agent": "a", "policy_hash": "p"}
        counted = {"journal": self.log.journal, "on_recorded": self.length.note_recorded}
        self.recorder = Recorder(signer, self.log.append, **names, **counted)
        self.record(launch())

    def record(self, *calls):
        for call in calls:
            self.recorder.record(call, {"verdict": "allow"}, capability_id="cap", now=NOW, notes={})

    def kill(self):
        self.log.close()
        self.length.close()
        return self.file.read_bytes().splitlines(keepends=True)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("CHIO_HOME", str(tmp_path / "state"))
    with Store(StateDir(str(tmp_path / "state"))) as store:
        yield (made := Run(store))
        made.log.close()
        made.length.close()


def statuses():
    return [verdict.status for verdict in verification.check_stored(None, None)]


def test_a_killed_run_has_an_exact_length_and_leaves_no_earlier_log_in_its_copy(project):
    ok(project.sh("true", "--receipts", "../copy"))
    (sealed,) = project.state.glob("runs/*")
    source = "import os; [os.mkdir(name) for name in 'abc']; print(); input()"
    with running(project.start_python(source, "--receipts", "../copy")) as worker:
        worker.stdout.readline()
    (log,) = set(project.state.glob("runs/*.jsonl")) - {sealed}
    assert not (project.top / "copy").exists()
    assert os.listdir(project.state / "lengths") == [log.stem]
    whole = project.ctl("verify")
    assert (whole.returncode, whole.stdout.splitlines()[-1]) == (3, "not whole: the end is missing from 1 of 2 logs")

    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines[:-1]))
    cut = project.ctl("verify", "last")
    assert cut.returncode == 1 and f"yet the run recorded at least {len(lines)} receipts" in cut.stdout
    one_line(project.ctl("export", "-o", "../bundle"), 2, "yet the run recorded")

    ok(project.ctl("gc", "--older-than", "0"))
    assert not os.listdir(project.state / "lengths")


def test_every_cut_is_tampering(run):
    run.record(write("/a"), write("/b"))
    assert statuses() == ["running"]
    lines = run.kill()
    assert statuses() == ["interrupted"]
    for kept in (b"", lines[0], b"".join(lines[:2]), b"".join(lines)[:-9], b"".join(lines[:2]) + bytes(99)):
        run.file.write_bytes(kept)
        assert statuses() == ["tampered"]
    run.file.unlink()
    assert statuses() == ["tampered"]


def test_calls_in_the_journal_count_even_if_they_can_not_be_signed_now(run):
    run.record(read("/a"), read("/b"))
    run.kill()
    with mock.patch.object(os, "pwrite", side_effect=OSError(errno.ENOSPC, "full")):
        assert statuses() == ["interrupted"]
    os.unlink(f"{run.file}{logs.JOURNAL_SUFFIX}")
    assert statuses() == ["tampered"]


def test_after_a_restart_only_what_was_synced_must_be_there(run, monkeypatch):
    run.record(write("/a"), write("/b"), write("/c"))
    run.length.note_synced(2)
    first, a, b, c = run.kill()
    monkeypatch.setattr(lengths, "_boot", lambda: b"another")

    for kept, status in [
        (first + a + b + c, "interrupted"),
        (first + a, "unfinished"),
        (first + a + b[:40] + bytes(500) + b[540:] + c, "unfinished"),
        (first + a + b.replace(b'"/b"', b'"/x"') + c, "tampered"),
        (first + bytes(len(a) - 1) + b"\n" + b + c, "tampered"),
        (first, "tampered"),
    ]:
        run.file.write_bytes(kept)
        assert statuses() == [status]


def test_what_counts_as_synced_was_signed_and_flushed_first(run, monkeypatch):
    flushed = []
    monkeypatch.setattr(log_sync, "SYNC_SECONDS", 0.01)
    monkeypatch.setattr(os, "fdatasync", lambda fd: flushed.append(run.file.read_bytes().count(b"\n")))
    run.record(read("/a"), read("/b"))
    flusher = log_sync.Syncing(run.recorder, run.log, run.length)
    wait_until(lambda: lengths.read(run.directory, "run-1").synced == 3)
    time.sleep(0.05)
    assert flushed == [3]

    monkeypatch.setattr(os, "fdatasync", mock.Mock(side_effect=OSError(errno.EIO, "Input/output error")))
    run.record(write("/c"))
    assert "Input/output error" in str(wait_until(lambda: flusher.failure))
    flusher.stop()
    assert lengths.read(run.directory, "run-1") == lengths.Length(4, 3, True)


@pytest.mark.thorough
def test_a_live_run_syncs_unasked_and_ends_when_it_can_not(project):
    source = """
import os
from chio_sandbox.cli.start import main
def sync(fd):
    if os.path.exists("fail"):
        raise OSError(5, "Input/output error")
os.fdatasync = sync
main()
"""
    command = ("sh", "-c", "mkdir a; echo $CHIO_RUN; read go; mkdir fail; sleep 100")
    with running(project.start(sys.executable, "-P", "-c", source, "--", *command, stdin=subprocess.PIPE)) as worker:
        name = worker.stdout.readline().strip()
        wait_until(lambda: lengths.read(StateDir(str(project.state)), name).synced >= 2)
        said = worker.communicate("\n", timeout=90)[1]
    assert worker.returncode == 125 and "can't write the receipt log (Input/output error)" in said


def test_what_version_0_1_0_stored_verifies_and_a_cut_shows_there_too(project, monkeypatch):
    """That release made these: a run that gc removed, a sealed one, and one that was killed with a journal."""
    with tarfile.open(Path(__file__).with_name("state-0.1.0.tar.gz")) as archive:
        archive.extractall(project.top, filter="data")
    (journal,) = project.state.glob("runs/*.unsigned")
    log = journal.with_suffix("")
    signed = log.read_bytes().count(b"\n")

    result = project.ctl("verify", "--json")
    found = [(each["status"], each["receipts"]) for each in map(json.loads, result.stdout.splitlines())]
    assert found == [("ok", 3), ("interrupted", signed + 2)] and not journal.exists()
    assert "version 0.1.0 removed some runs" in result.stderr
    monkeypatch.setenv("CHIO_HOME", str(project.state))
    assert [each.status for each in verification.check_file(f"{project.top}/bundle.jsonl", None)] == [
        "ok",
        "interrupted",
    ]

    log.write_bytes(b"".join(log.read_bytes().splitlines(keepends=True)[:2]))
    for started_at, status in ((0, "unfinished"), (time.time() + 1, "tampered")):  # before and since the boot
        with closing(sqlite3.connect(project.state / "state.db")) as database, database:
            database.execute("UPDATE runs SET started_at = ?", [int(started_at)])
        assert statuses() == ["ok", status]
