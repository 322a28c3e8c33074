import json
import re

import pytest

from chio_sandbox.cli.entry import exit_status
from support.project import ok
from support.settings import one_line


def test_key_is_the_one_that_signs_receipts(project):
    key = ok(project.ctl("key")).stdout
    assert re.fullmatch("[0-9a-f]{64}\n", key)
    ok(project.sh("true"))
    assert {receipt["kernel_key"] for receipt in project.receipts()} == {key.strip()}


def test_a_passing_doctor_leaves_no_run_in_the_history(each_user):
    checks = list(map(json.loads, ok(each_user.ctl("doctor", "--json")).stdout.splitlines()))
    assert {check["name"]: check["ok"] for check in checks} == dict.fromkeys(
        ("linux", "seccomp", "back end", "sandbox", "memory", "state", "forks"), True
    )
    assert list((each_user.state / "runs").iterdir()) == []


def test_doctor_still_tries_the_sandbox_after_naming_damaged_state(project):
    database = project.write("../state/state.db", "damaged" * 100)
    result = project.ctl("doctor")
    assert result.returncode == 1
    assert re.search(rf"^ok +sandbox.*^FAILED state +{re.escape(str(database))}: ", result.stdout, re.M | re.S)


def test_trust_shows_what_it_allows_until_revoked(project):
    project.write("../data/file", "content")
    file = project.write("chio.toml", '[run]\nread = ["../data"]\nenv = ["TOKEN"]')
    read = ("-q", "--", "cat", "../data/file")
    refused = project.run(*read)
    assert refused.returncode == 1 and "ignored: run.env, run.read." in refused.stderr

    said = ok(project.ctl("trust", cwd=project.write("sub/file").parent)).stdout
    assert said.startswith(f"trusted: {file}\n") and f"{project.top}/data: read" in said and "TOKEN, from you" in said
    assert ok(project.run(*read)).stdout == "content"

    assert ok(project.ctl("trust", "--revoke")).stdout == f"no longer trusted: {file}\n"
    assert project.run(*read).returncode == 1
    assert ok(project.ctl("trust", "--revoke")).stdout == f"was not trusted: {file}\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trust"], ["chio.toml", "No such file"]),
        (["trust", "nowhere"], ["nowhere", "no such file or directory"]),
        (["trust", "other.toml"], ["other.toml", "--config"]),
        (["recipts"], ["recipts"]),
    ],
)
def test_bad_input(project, arguments, words):
    project.write("other.toml")
    one_line(project.ctl(*arguments), 2, *words)


def test_a_fault_of_ours_cannot_pass_for_the_workers_status(capsys):
    def faulty():
        raise KeyError("oops")

    assert exit_status(faulty, "chio-run", failure=125) == 125
    assert "KeyError: 'oops'" in capsys.readouterr().err
