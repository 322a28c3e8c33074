"""mini-swe-agent's real agent, on its scripted model."""

import gc
import json
import sys
import time

import pytest

from chio_sandbox import Computer, SandboxError
from support.project import BIN, REPOSITORY, ok

CLASS = "chio_sandbox.adapters.mini_swe_agent.ChioEnvironment"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


def environment(**settings):
    from minisweagent.environments import get_environment  # late, since it makes a directory in the home

    return get_environment({"environment_class": CLASS, **settings})


def test_the_command_line_agent_works_in_a_fork_that_is_kept(project):
    project.write("greeting", "helo\n")
    project.write(".env", "PASSWORD=the-projects-secret\n")
    commands = ["cat .env; env; cat '[/bold]'", "sed -i s/helo/hello/ greeting", f"{SUBMIT}; cat greeting"]
    outputs = [{"role": "assistant", "content": "", "extra": {"actions": [{"command": each}]}} for each in commands]
    script = project.write("../script.yaml", json.dumps({"model": {"outputs": outputs}}))
    said = ok(
        project.native(
            *(BIN / "mini", "-y", "--exit-immediately", "-t", "Fix the typo.", "-o", "../trajectory.json"),
            *("--model-class", "deterministic", "-m", "scripted", "-c", "mini.yaml", "-c", script),
            *("--environment-class", CLASS, "-c", "environment.project=."),
        )
    ).stdout

    trajectory = project.read("../trajectory.json")
    info = json.loads(trajectory)["info"]
    assert (info["exit_status"], info["submission"]) == ("Submitted", "hello\n")
    assert "PAGER=cat" in trajectory
    assert "the-harness-key" not in trajectory and "the-projects-secret" not in trajectory
    computer = Computer.open(project.workspace)
    assert [each.path for each in computer.history.receipts(run=info["chio"]["run"], outcome="deny")] == [
        "/workspace/.env"
    ]
    assert project.read("greeting") == "helo\n"
    assert info["chio"]["fork"] in said
    ok(project.ctl("apply", info["chio"]["fork"]))
    assert project.read("greeting") == "hello\n"


def test_a_bad_command_is_told_to_the_model_and_the_session_goes_on(empty):
    box = environment(timeout=60)

    def execute(command, **options):
        return box.execute({"command": command}, **options)

    assert execute("ls -A; touch file /tmp/mark; echo warned >&2")["output"] == "warned\n"
    assert "timed out" in execute("sleep 600", timeout=0.2)["exception_info"]
    assert "null byte" in execute("echo \0")["exception_info"]
    assert "/missing" in execute("true", cwd="/missing")["exception_info"]
    assert execute(f"{SUBMIT}; kill $$")["returncode"] == 143
    flood = execute("head -c 11M /dev/zero; echo end")
    assert (len(flood["output"]), flood["output"][-4:], "10 MiB" in flood["exception_info"]) == (
        10 << 20,
        "end\n",
        True,
    )
    assert execute("ls mark", cwd="/tmp")["returncode"] == 0
    assert "the-harness-key" not in str(box.get_template_vars())
    box.cleanup()
    assert (empty.forks(), empty.ps()) == ([], [])


@pytest.mark.parametrize("is_asked", [False, True])
def test_the_harnesss_packages_show_only_when_asked_for(monkeypatch, is_asked):
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    monkeypatch.setenv("PYTHONPATH", "/evals")
    box = environment(harness_packages=is_asked)
    checks = (
        f"ls {sys.prefix}/lib/*/site-packages/minisweagent",
        "printenv PYTHONPATH",
        f"ls {REPOSITORY}/chio_sandbox",
    )
    assert [box.execute({"command": each})["returncode"] == 0 for each in checks] == [is_asked] * 3
    box.cleanup()


def test_a_revocation_stops_the_agent_and_a_dropped_environment_is_cleaned_up(empty):
    box = environment()
    empty.load_grant(box.session.grant_id).revoke()
    while not box.session.ended_by:
        time.sleep(0.05)
    with pytest.raises(SandboxError, match="revo"):
        box.execute({"command": "true"})
    del box
    gc.collect()
    while empty.forks():  # bounded by the test's time-out
        time.sleep(0.05)
