"""File calls wait in a journal for their signatures. What a crash leaves there is signed later, and nothing else is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.calls import Call
from chio_sandbox.kernel.receipts import chain
from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.records.recovery import recover
from chio_sandbox.store import logs
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from support.kernel_bench import NOW, STRANGER, audit, launch, read, write

ALLOW, DENY = {"verdict": "allow"}, {"verdict": "deny", "guard": "kernel", "reason": "no"}


@pytest.fixture
def store(tmp_path):
    with Store(StateDir(str(tmp_path / "state"))) as opened:
        opened.kernel_signer()
        yield opened


class Run:
    def __init__(self, store, name="run-1", signer=None, waits=True, file=None):
        self.file = Path(store.directory.log(file or name))
        self.journal = Path(f"{self.file}{logs.JOURNAL_SUFFIX}")
        self.log = logs.LogWriter(str(self.file))
        journal = self.log.journal if waits else None
        signer = signer or store.kernel_signer()
        self.recorder = Recorder(signer, self.log.append, run=name, agent="a", policy_hash="p", journal=journal)
        self.record(launch())

    def record(self, call, decision=ALLOW):
        self.recorder.record(call, decision, capability_id="cap", now=NOW, notes={"note": 1})

    def read(self, *names):
        for name in names:
            self.record(read(f"/workspace/{name}"))
        return self

    def crash(self):
        self.log.close()
        return self

    def names(self):
        records = map(json.loads, self.file.read_bytes().splitlines()[1:])
        return "".join(record["action"]["parameters"]["path"][11:] for record in records if "action" in record)


@pytest.mark.parametrize(
    ("call", "decision"),
    [(write("/workspace/c"), ALLOW), (read("/workspace/c"), DENY), (read("/workspace/c" + "é" * 2000), ALLOW)],
    ids=["a change", "a refusal", "a long path"],
)
def test_only_a_plain_allowed_read_waits(store, call, decision):
    run = Run(store).read(*"ab")
    assert (run.names(), len(run.recorder.waiting)) == ("", 2)
    assert b"/workspace/a" in run.journal.read_bytes()
    run.record(call, decision)
    assert (run.names()[:3], len(run.recorder.waiting)) == ("abc", 0)
    assert not run.crash().journal.exists()


def test_signing_may_be_deferred_for_a_change_but_not_for_a_refusal(store):
    run = Run(store)
    run.recorder.changes_may_wait = True
    run.record(write("/workspace/a"))
    assert (run.names(), b"/workspace/a" in run.journal.read_bytes()) == ("", True)
    run.record(write("/workspace/b"), DENY)
    assert run.names() == "ab"
    run.record(write("/workspace/c"))
    run.crash()
    recover(store, "run-1")
    assert run.names() == "abc"


def test_a_programs_start_waits_as_a_change_does_and_is_recovered(store):
    run, start = Run(store), Call("process", "exec", {"path": "/workspace/a"})
    run.record(start)
    run.recorder.changes_may_wait = True
    run.record(start)
    assert run.crash().names() == "a"
    recover(store, "run-1")
    assert run.names() == "aa"


@pytest.mark.parametrize("torn", [0, 1, 500], ids=["whole", "no line end", "half a line"])
def test_recovery_writes_the_log_that_the_run_would_have(store, monkeypatch, torn):
    monkeypatch.setattr(chain, "RECEIPTS_PER_CHECKPOINT", 3)
    run = Run(store).read(*"abcd")
    for name in "efg":  # so slots are used again, out of order and by shorter lines
        run.recorder.sign_next()
        run.read(name)
    run.recorder.sign_next()
    os.truncate(run.crash().file, run.log.size - torn)
    recover(store, "run-1")
    assert run.file.read_bytes() == Run(store, waits=False, file="twin").read(*"abcdefg").crash().file.read_bytes()
    result = audit(run.file.read_bytes().splitlines(keepends=True), store.kernel_signer().public_key)
    assert (result.receipts, result.unfinished, run.journal.exists()) == (8, True, False)


@pytest.mark.parametrize("signed_here", range(7))
def test_a_job_done_elsewhere_gives_the_same_log_however_much_was_signed_meanwhile(store, monkeypatch, signed_here):
    monkeypatch.setattr(chain, "RECEIPTS_PER_CHECKPOINT", 3)
    run = Run(store).read(*"abcdéfg")
    done = chain.do_job(run.recorder.job(5))
    for _ in range(signed_here):
        run.recorder.sign_next()
    run.recorder.accept(done)
    assert run.names() == "abcdéfg"[: max(signed_here, 5)]
    twin = Run(store, waits=False, file="twin").read(*"abcdéfg")
    for each in (run, twin):
        each.recorder.seal(NOW)
    assert (run.crash().file.read_bytes(), run.journal.exists()) == (twin.crash().file.read_bytes(), False)


def test_the_journal_stays_small(store):
    run = Run(store).read(*"abc")
    for _ in range(100):
        run.read("x").recorder.sign_next()
    assert run.crash().journal.stat().st_size < 4 * 2048


def test_an_edited_entry_is_not_signed_nor_any_after_it(store):
    run = Run(store).read(*"abc").crash()
    run.journal.write_bytes(run.journal.read_bytes().replace(b"/workspace/b", b"/workspace/x"))
    recover(store, "run-1")
    assert (run.names(), run.journal.exists()) == ("a", True)


@pytest.mark.parametrize("forger", [{"signer": STRANGER, "file": "x"}, {"name": "run-2"}], ids=["key", "run"])
def test_a_journal_from_elsewhere_is_not_signed(store, forger):
    run = Run(store).crash()
    Run(store, **forger).read("x").crash().journal.rename(run.journal)
    recover(store, "run-1")
    assert run.names() == ""


def test_a_live_log_and_an_edited_one_are_left_alone(store):
    run = Run(store).read("a")
    recover(store, "run-1")
    assert run.names() == ""
    edited = run.crash().file.read_bytes().replace(b"true", b"evil")
    run.file.write_bytes(edited)
    recover(store, "run-1")
    assert (run.file.read_bytes(), run.journal.exists()) == (edited, True)


def test_a_read_that_cannot_be_journalled_fails_and_leaves_no_gap(store):
    run = Run(store)
    run.journal.mkdir()
    with pytest.raises(StateError, match="can't write the receipt log"):
        run.read("a")
    run.journal.rmdir()
    run.read("b").recorder.sign_next()
    assert json.loads(run.crash().file.read_bytes().splitlines()[1])["metadata"]["seq"] == 2
    assert run.names() == "b"


def test_a_read_keeps_its_receipt_when_the_supervisor_is_killed_before_signing(project):
    project.write("file", "read\n")
    never_signs = """
from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.supervisor.signing import DeferredSigning
DeferredSigning.sign_next = Recorder.sign_all = lambda self: False
from chio_sandbox.cli.start import main
main()
"""
    command = (sys.executable, "-P", "-c", never_signs, "--", "cat", "file", "-")
    with project.start(*command, stdin=subprocess.PIPE) as supervisor:
        try:
            assert supervisor.stdout.readline() == "read\n"
        finally:
            supervisor.kill()
    (log,) = project.state.glob("runs/*.jsonl")
    assert b"/workspace/file" not in log.read_bytes()
    assert project.calls() == [("allow", "open", "/workspace/file")]
    assert (project.ctl("verify").returncode, list(log.parent.iterdir())) == (3, [log])
