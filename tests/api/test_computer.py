"""The Python API."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from subprocess import PIPE

import pytest

import chio_sandbox
from chio_sandbox import USD, AuthorityError, Computer, ForkConflict, InputError, StateError
from support.project import REPOSITORY, ok

CAPTURED = {"capture_output": True, "text": True}


@pytest.fixture
def quickstart(environment):
    project = Computer.open("quickstart")
    yield project
    shutil.rmtree(project.path.parent)


def test_the_quickstart_grant_and_its_refusal_describe_themselves(quickstart):
    fixer, fork = quickstart.agent("fixer"), quickstart.fork()
    resources = {"/workspace": ["read", "write"], "/models/default": ["invoke"]}
    authority = fork.grant(to=fixer, resources=resources, budget=USD(2), expires_in="20m")
    short = f"{authority.id[:8]}…{authority.id[-4:]}"
    assert re.sub(r"z6Mk\w{3}…\w{3}", "KEY", authority.describe()).splitlines() == [
        f"grant      {short}, signed by your kernel",
        "to         fixer, did:chio:KEY",
        f"on         quickstart, fork {fork.id}",
        "allows     /workspace         read, write",
        "           /models/default    invoke",
        "rules      tests-are-evidence: no write in /workspace/tests",
        "budget     USD 2.00",
        "expires    in 20 minutes",
    ]
    script = f"cat /secrets/.env; echo > tests/test_billing.py; {sys.executable} -B -m pytest -q -p no:cacheprovider"
    result = fork.run(script, shell=True, grant=authority, **CAPTURED)
    assert result.returncode == 1 and "1 failed" in result.stdout, result.stdout  # the bug is real
    refusal = quickstart.history.receipts(outcome="deny")[0]
    wire = refusal.wire
    assert refusal.describe().splitlines() == [
        f"receipt    rcpt-{wire['id'][:4]}…{wire['id'][-4:]}",
        "request    fixer read /secrets/.env",
        "verdict    deny: outside the grant",
        f"grant      {short}",
        f"policy     sha256 {wire['policy_hash'][:4]}…{wire['policy_hash'][-4:]}",
        f"signed     your kernel {wire['kernel_key'][:4]}…{wire['kernel_key'][-4:]}, signature verifies",
    ]
    assert (refusal.guard, wire["capability_id"], "scope" in str(wire["action"])) == ("kernel", authority.id, False)
    assert ("tests-are-evidence", "/workspace/tests/test_billing.py") in [
        (each.guard, each.path) for each in result.denied
    ]
    other = Computer.open("quickstart")
    assert other.path != quickstart.path and not other.history.receipts()
    shutil.rmtree(other.path.parent)


def test_an_edited_receipt_says_so(computer, project):
    result = computer.run(["cat", "src/audit/file"], **CAPTURED)
    computer.history.verify()
    log = project.state / f"runs/{result.run}.jsonl"
    log.write_text(log.read_text().replace("src/audit", "src/other"))
    assert "DOES NOT VERIFY" in result.history.receipts(path="src/other")[0].describe()
    with pytest.raises(StateError, match="was edited"):
        computer.history.verify()


@pytest.mark.thorough
def test_run_is_shaped_like_subprocess_run(computer):
    script = "cat; echo $GREETING $PWD; echo oops >&2; cat ../../../home/.x 2> /dev/null; exit 3"
    result = computer.run(["sh", "-c", script], input="in\n", cwd="src", env={"GREETING": "a=b"}, **CAPTURED)
    assert isinstance(result, subprocess.CompletedProcess)
    assert (result.returncode, result.stdout, result.stderr) == (3, f"in\na=b {computer.path}/src\n", "oops\n")
    assert (result.args, result.ended_by, result.spent) == (["sh", "-c", script], "exit", USD(0))
    with pytest.raises(subprocess.CalledProcessError):
        computer.run("false", check=True)
    with pytest.raises(subprocess.TimeoutExpired):
        computer.run("sleep 100", timeout=timedelta(milliseconds=200))
    assert computer.run(["no-such-program"]).returncode == 127
    with computer.start("cat", stdin=PIPE, stdout=PIPE) as process:
        assert isinstance(process, subprocess.Popen) and [run.run for run in computer.ps()] == [process.run]
        process.terminate()
        assert process.wait() == 128 + 15
    computer.history.verify()


@pytest.mark.thorough
def test_a_run_outlives_whichever_thread_started_it(computer):
    computer.run("true")  # which starts the fork server
    before = set(os.listdir("/proc/self/fd"))

    def start(number):
        grant = computer.grant(to=f"agent{number % 2}", resources={"/workspace": ["write"]})
        assert computer.why("src", "write", grant=grant).allowed
        return computer.start(f"read word; echo $word > {number}", shell=True, grant=grant, stdin=PIPE, text=True)

    with ThreadPoolExecutor(4) as pool:
        processes = list(pool.map(start, range(4)))
    for number, process in enumerate(processes):
        process.communicate(f"word{number}\n")
        assert (process.returncode, (computer.path / str(number)).read_text()) == (0, f"word{number}\n")
    del processes, process
    assert set(os.listdir("/proc/self/fd")) <= before


def test_a_fork_is_seen_applied_or_discarded(computer, project):
    first, second = computer.fork(), computer.fork()
    for fork in (first, second):
        fork.run(f"echo {fork.id} > src/audit/file", shell=True, check=True)
    assert project.read("src/audit/file") == "audit" and f"+{first.id}" in first.diff()
    assert (len(first.history.runs()), len(computer.history.runs())) == (1, 2)
    assert [change.path for change in first.apply()] == ["src/audit/file"]
    with pytest.raises(ForkConflict):
        second.apply()
    second.discard()
    assert (project.read("src/audit/file"), computer.forks()) == (f"{first.id}\n", [])


@pytest.mark.thorough
def test_a_grant_holds_only_where_and_for_whom_it_was_issued(computer, project):
    fork = computer.fork()
    on_fork, plain = fork.grant(to="fixer"), computer.grant(to="fixer")
    (other := project.top / "other").mkdir()
    for place, grant in ((computer, on_fork), (computer.fork(), on_fork), (Computer.open(other), plain)):
        with pytest.raises(AuthorityError, match="another computer or fork"):
            place.run("touch made", grant=grant)
    plain.export(file := project.top / "copied.json")
    with pytest.raises(AuthorityError, match="issued to another agent"):
        computer.run("touch made", grant=file, agent="thief")
    assert [each.agent for each in computer.history.receipts(outcome="deny")] == ["fixer", "fixer", "thief"]
    on_fork.export(file)
    ok(project.sh("touch made", "--grant", file))
    assert not list(project.top.glob("[wo]*/made")) and "made" in fork.diff()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"resources": {"/workspace": ["reed"]}}, "unknown operation"),
        ({"resources": {"/nowhere": ["read"]}}, "is in no resource"),
        ({"resources": ["/workspace"]}, "expected a dict"),
        ({"budget": "2,50"}, "comma"),
        ({"budget": USD("0.001")}, "whole cents"),
        ({"budget": -1}, "not an exact, positive amount"),
        ({"budget": float("nan")}, "not an exact, positive amount"),
        ({"expires_in": "soon"}, "not a duration"),
        ({"max_calls": -1}, "whole number"),
        ({"to": "../x"}, "not a usable name"),
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_before_any_grant_is_stored(computer, arguments, cause):
    with pytest.raises(InputError, match=cause):
        computer.grant(**{"to": "fixer", **arguments})
    assert computer.grants() == []


def test_mistakes_are_raised_before_anything_runs(computer, project):
    with pytest.raises(TypeError, match="expires"):
        computer.grant(to="fixer", expires="20m")
    with pytest.raises(InputError, match="no such directory"):
        Computer.open(project.top / "missing")
    with pytest.raises(InputError, match="did you mean gate"):
        Computer.open(project.workspace, config={"gates": {}})
    with pytest.raises(InputError, match="not a size"):
        computer.run("true", memory="lots")
    assert computer.history.runs() == []


def test_amounts_are_exact():
    assert USD(0.1) + USD("$0.2") == USD("USD 0.30") < USD(2)
    assert (str(USD(2)), repr(USD(0.5))) == ("USD 2.00", "USD('0.50')")


def test_every_public_name_loads_lazily(project):
    assert all(hasattr(chio_sandbox, name) for name in chio_sandbox.__all__)
    assert (REPOSITORY / "chio_sandbox/py.typed").exists()
    loaded = ok(project.native(sys.executable, "-c", "import chio_sandbox, sys; print(*sys.modules)")).stdout
    assert "chio_sandbox.api" not in loaded


@pytest.mark.thorough
def test_the_documented_coordinator_prints_what_the_manual_says(project):
    page = (REPOSITORY / "docs/how-to/delegate.md").read_text()
    source, printed = re.search(
        r"## A coordinator\n.*?```python\n(.*?)```.*?```text\n(.*?)```", page, re.DOTALL
    ).groups()
    assert ok(project.native(sys.executable, "-c", source, env={"TMPDIR": str(project.top)})).stdout == printed


def test_opening_a_subdirectory_keeps_the_projects_rules_or_warns(computer, project, monkeypatch):
    project.write("chio.toml", '[[rules]]\nname = "frozen"\ndeny = ["write"]\npaths = ["/workspace/src"]\n')
    monkeypatch.chdir(project.workspace / "src")
    assert Computer.open().path == Computer.open(".").path == project.workspace
    assert not Computer.open().why("src/audit/file", "write").allowed
    with pytest.warns(UserWarning, match="chio.toml don't apply"):
        assert Computer.open("audit").path == project.workspace / "src/audit"


def test_errors_name_arguments_instead_of_flags(computer):
    for name, value in {"resources": {"/workspace": ["raed"]}, "expires_in": "soon", "max_calls": -1}.items():
        with pytest.raises(InputError, match=f"^{name}[ :]"):
            computer.grant(to="kid", **{name: value})
