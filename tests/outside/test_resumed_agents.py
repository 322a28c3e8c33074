"""--resume with the real agents that test_agents.py installs."""

import re

import pytest
from outside.test_agents import TASK, claude_script, codex_script, launch, path_for, run_until_shown

from support.model_bench import Say
from support.project import ok

__all__ = ["launch"]

pytestmark = pytest.mark.timeout(1800)


@pytest.mark.parametrize(
    ("runner", "script", "headless", "old_way"),
    [
        ("claude", claude_script, "-p", ("--continue", "-p", "More.")),
        ("codex", codex_script, "exec", ("exec", "resume", "--last", "More.")),
    ],
)
def test_an_agent_goes_on_with_that_runs_conversation_in_its_fork(project, launch, runner, script, headless, old_way):
    def numbers_sent():
        return set(re.findall(rb"number (\d{4})", launch.provider.asked[-1].raw))

    launch.provider.script = script
    first = ok(launch(runner, headless, TASK, flags=["--fork"]))
    assert "would continue it in the project itself" in launch(runner, *old_way).stderr
    launch.provider.script = lambda asked: Say("Done.")
    ok(launch(runner, headless, "Another task, number 1234."))

    resume = re.search(r"to go on: chio-run (.*)", first.stderr)[1].split()
    print(ok(project.run(*resume, "--", "Now number 5678.")).stderr)
    assert numbers_sent() == {b"4711", b"5678"}
    ok(project.run("--resume", "last"))
    assert numbers_sent() == {b"4711", b"5678"}
    assert runner != "claude" or b"/.claude/memory" in launch.provider.asked[-1].raw

    assert project.read("greeting.txt") == "Helo\n"
    assert "+Hello" in ok(project.ctl("diff")).stdout


def at_a_terminal(project, provider, reply, *words):
    """Runs chio-run until the agent shows the reply, then kills it. Returns the numbers in the requests it sent."""
    provider.script, known = lambda asked: Say(reply), len(provider.asked)
    run_until_shown(project, reply, *words)
    return {number for asked in provider.asked[known:] for number in re.findall(rb"number (\d{4})", asked.raw)}


@pytest.mark.parametrize("runner", ["claude", "codex"])
def test_at_a_terminal_a_killed_agent_goes_on_with_that_runs_conversation(project, launch, runner):
    project.env["PATH"] = path_for(runner)
    start = ("--runner", runner, "--budget", "9", "--")
    at_a_terminal(project, launch.provider, "Alpha.", *start, TASK)
    (first,) = {log.name.partition(".")[0] for log in project.state.glob("runs/*")}
    at_a_terminal(project, launch.provider, "Bravo.", *start, "Another task, number 1234.")

    sent = at_a_terminal(project, launch.provider, "Charlie.", "--resume", first, "--", "Now number 5678.")

    assert sent == {b"4711", b"5678"}
