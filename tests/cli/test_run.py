import json
import os
import sys

import pytest

from support.project import ok
from support.settings import one_line

LEAVES_A_MARK = ("--", "touch", "ran")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--budget", "2,50"], ["--budget", "comma"]),
        (["--expires", "soon"], ["--expires", "20m"]),
        (["--memroy", "2G"], ["--memroy", "--memory"]),
        (["--config", "a.toml", "--config", "b.toml"], ["--config", "more than once"]),
        (["--config", "missing.toml"], ["missing.toml", "No such file"]),
        (["-r", os.fsdecode(b"\x1b[2J\n\xff\xe2\x80\xae")], [r"-r \x1b[2J\n\xff\u202e", "does not exist"]),
        (["--receipts", "missing/log"], ["--receipts missing/log", "No such file"]),
        (["--receipts", "."], ["--receipts", "directory"]),
        (["--receipts", "x" * 300], ["--receipts", "too long"]),
        (["--receipts", "/proc/log"], ["--receipts /proc/log"]),
        (["--receipts", "../state/state.db"], ["--receipts", "its state"]),
        (["--receipts", "chio.toml"], ["--receipts", "its settings"]),
        (["--plan", "--receipts", "missing/log"], ["--receipts missing/log"]),
    ],
)
def test_bad_input_is_refused_in_one_line_before_anything_changes(project, flags, words):
    one_line(project.run(*flags, *LEAVES_A_MARK), 125, *words)
    assert os.listdir(project.workspace) == []
    assert not project.state.exists()


def test_no_command(project):
    one_line(project.run(), 125, "no command given")


def test_a_command_that_cannot_start_has_a_shells_status(project):
    project.write("windows.sh", b"#!/bin/sh\r\ntrue\r\n", mode=0o755)
    project.write("notes.txt")
    one_line(project.run("--", "no-such-command"), 127, "no-such-command: command not found")
    one_line(project.run("--", "./windows.sh"), 127, "./windows.sh", "#! line")
    one_line(project.run("--", "./notes.txt"), 126, "./notes.txt", "executable")


@pytest.mark.parametrize("name", ["keys/kernel.json", "keys/agents/default.json", "state.db"])
def test_damaged_state_is_named_without_being_changed(project, name):
    ok(project.sh("true"))
    damaged = project.state / name
    damaged.write_bytes(b"damaged" * 100)
    one_line(project.run(*LEAVES_A_MARK), 125, damaged, "damaged")
    assert damaged.read_bytes() == b"damaged" * 100
    assert os.listdir(project.workspace) == []


def test_places_that_cannot_be_written(ordinary_project):
    project = ordinary_project
    kept = project.write("../locked/kept", "kept", mode=0o444)
    kept.parent.chmod(0o555)
    one_line(project.run(*LEAVES_A_MARK, env={"CHIO_HOME": f"{kept.parent}/state"}), 125, kept.parent, "CHIO_HOME")
    for path in ("../locked/log", "../locked/kept"):
        one_line(project.run("--receipts", path, *LEAVES_A_MARK), 125, path, "Permission denied")
    assert os.listdir(project.workspace) == []


def test_plan_prints_the_run_without_making_anything(project):
    data = project.write("../mes données/file").parent
    before = sorted(project.top.rglob("*"))
    flags = ["-r", "../mes données/", "--expires", "20 min", "--timeout", "1h30m", "--budget", "$2", "--home", "kept"]
    flags += ["--model", "openai"]
    project.env["OPENAI_API_KEY"] = "made-up-key"
    result = ok(project.run("--plan", *flags, "--env", "TOKEN=hunter2", "--receipts", "log", *LEAVES_A_MARK))
    for expected in ("touch ran", f"{data}  read\n", "in 20m", "timeout: 1h30m", "USD 2.00", "TOKEN"):
        assert expected in result.stdout
    assert "hunter2" not in result.stdout
    assert sorted(project.top.rglob("*")) == before


def test_a_quiet_run_reports_a_refusal_only_with_fail_on_deny(project):
    flags = ("-q", "--allow", "/workspace:read")
    quiet = project.sh("echo out; touch file 2> /dev/null; exit 7", *flags)
    assert (quiet.returncode, quiet.stdout, quiet.stderr) == (7, "out\n", "")
    failed = project.sh("touch file; true", *flags, "--fail-on-deny")
    assert failed.returncode == 1 and "refused write /workspace/file" in failed.stderr
    assert project.sh("touch file; exit 7", *flags, "--fail-on-deny").returncode == 7
    assert ok(project.sh("ls", *flags, "--fail-on-deny")).stderr == ""


def test_the_pytest_runner_needs_no_write_access(project):
    project.write("test_it.py", "def test_passes(): pass\ndef test_fails(): assert False\n")
    result = project.run("--runner", "pytest", "--allow", "/workspace:read", "--fail-on-deny", "--", "-k", "passes")
    assert "1 passed, 1 deselected" in ok(result).stdout


def test_receipts_are_copied_even_if_their_directory_is_made_anew(project):
    project.write("build é/log")
    ok(project.sh("rm -r 'build é' && mkdir 'build é'", "--receipts", "build é/log"))
    (stored,) = (project.state / "runs").iterdir()
    assert project.read("build é/log") == stored.read_text()
    assert os.listdir(project.workspace / "build é") == ["log"]


def test_receipts_can_go_to_a_stream(project):
    first, second, *_ = ok(project.sh("echo out", "--receipts", "/dev/stdout")).stdout.splitlines()
    assert (first, json.loads(second)["tool_name"]) == ("out", "launch")


def test_no_link_leads_the_receipts_elsewhere(project):
    precious = project.write("../private/log", "precious")
    project.write("out/file")
    ok(project.sh("ln -s ../private/log log", "--receipts", "log"))
    assert '"launch"' in project.read("log")

    swapped = project.sh("rm -r out && ln -s ../private out", "-q", "--receipts", "out/log")
    one_line(swapped, 125, "--receipts out/log", f"the log itself is {project.state}")
    one_line(project.run("--receipts", "out/log", *LEAVES_A_MARK), 125, "--receipts out/log", "link")
    assert precious.read_text() == "precious"


def test_receipts_replace_an_earlier_log_but_no_other_file(project):
    project.write("source.c", "int main;")
    for _ in range(2):
        ok(project.run("--receipts", "log", "true"))

    run = project.run("--receipts", "source.c", "true")

    assert (run.returncode, project.read("source.c")) == (125, "int main;")
    assert "not a receipt log" in run.stderr


def test_a_plain_run_loads_little(project):
    source = "from chio_sandbox.cli.start import main; main()"
    run = ok(project.native(sys.executable, "-X", "importtime", "-c", source, "-q", "--timeout=60", "true"))
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    heavy = "click asyncio cryptography httpx2 jinja2 psutil pydantic dataclasses json logging ssl subprocess tomllib"
    assert "msgspec" in loaded and not loaded & set(heavy.split())
    # A module costs about a thousandth of a short run. Import a feature's modules where the feature begins.
    assert len([name for name in loaded if name.startswith("chio_sandbox")]) <= 280


@pytest.mark.thorough
def test_a_plain_run_compiles_nothing_twice(project):
    """uv installs no bytecode, and a supervisor can cache none once it is confined."""
    source = "from chio_sandbox.cli.start import main; main()"
    python = sys.executable, "-E", "-v", f"-Xpycache_prefix={project.top / 'bytecode'}", "-c", source
    first, second = (ok(project.native(*python, "-q", "true")).stderr.splitlines() for _ in range(2))

    def compiled(lines):
        return [line for line in lines if line.startswith("# code object from /") and line.endswith(".py")]

    assert compiled(first) and not compiled(second)


@pytest.mark.parametrize(("option", "start"), [("-h", "Usage: chio-run"), ("--version", "chio-run, version ")])
def test_help_and_version_run_nothing(project, option, start):
    assert ok(project.run(option, *LEAVES_A_MARK)).stdout.startswith(start)
    assert os.listdir(project.workspace) == []
