"""Real evals, on Inspect's mock model."""

import os
import signal
import subprocess
import sys

import anyio
import psutil
import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import bash, bash_session, python, text_editor
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from chio_sandbox import Computer, InputError
from chio_sandbox.adapters.inspect_ai import ChioSandboxEnvironment, ChioSettings
from support.batches import started_by
from support.project import BIN, TIMEOUT, ok


def scripted(*calls):
    """Makes each (tool, arguments) in turn, and then answers with the last result."""

    def answer(messages, *_):
        results = [message for message in messages if message.role == "tool"]
        if len(results) < len(calls):
            output = ModelOutput.for_tool_call("mockllm", *calls[len(results)])
        else:
            output = ModelOutput.from_content("mockllm", results[-1].text)
        output.usage = ModelUsage()  # to count tokens, Inspect would download a vocabulary
        return output

    return get_model("mockllm/model", custom_outputs=answer)


def shell(command):
    return "bash", {"command": command}


def evaluate(calls, samples=None, sandbox="chio", tools=(), setup=None, **options):
    task = Task(
        dataset=samples or [Sample("Go.", target="")],
        setup=setup,
        solver=[use_tools(bash(timeout=60), *tools), generate()],
        scorer=includes(),
        sandbox=sandbox,
        name="small",
    )
    (log,) = eval(task, model=scripted(*calls), log_dir="../logs", **options)
    return read_eval_log(log.location, resolve_attachments=True)


def results(sample):
    return [
        message.error.type if message.error else message.text for message in sample.messages if message.role == "tool"
    ]


def test_each_sample_starts_with_only_its_own_files_and_leaves_only_receipts(project, empty):
    project.write("host.txt", "the host's")
    samples = [
        Sample("Add.", id=name, target=str(number + 1), files={f"{name}.txt": str(number)}, setup="echo 1 > one")
        for name, number in (("a", 10), ("b\n", 20))
    ]
    calls = [
        shell("ls -A; touch /tmp/mark"),
        shell(f"ls /tmp/mark; env | grep -c the-harness-key; cat {project.workspace}/host.txt 2>/dev/null"),
        shell("echo \0"),
        ("python", {"code": "import glob; print(sum(int(open(name).read()) for name in glob.glob('*')))"}),
    ]
    log = evaluate(calls, samples, tools=[python()])

    assert (log.status, log.results.scores[0].metrics["accuracy"].value) == ("success", 1)
    assert results(log.samples[0]) == ["a.txt\none\n", "/tmp/mark\n0\n", "parsing", "11\n"]
    run = log.samples[0].store["chio"]["run"]
    assert "/workspace/a.txt" in {receipt.path for receipt in empty.history.receipts(run=run)}
    assert run in ok(project.ctl("runs", "--label", "task=small", "--label", "sample=a")).stdout
    empty.history.verify()
    assert (empty.forks(), empty.ps(), list(empty.path.iterdir())) == ([], [], [])


def test_inspects_injected_tools_work():
    calls = [
        ("text_editor", {"command": "create", "path": "/workspace/note", "file_text": "edited"}),
        ("bash_session", {"action": "type_submit", "input": "cp note copy"}),
        shell("until [ -s copy ]; do sleep 0.1; done; cat copy"),
    ]
    log = evaluate(calls, tools=[text_editor(), bash_session(wait_for_output=1)])
    assert (log.error, results(log.samples[0])[-1]) == (None, "edited")


def test_a_project_is_forked_under_the_given_grant_and_refusals_are_in_the_log(project):
    project.write("src/code", "old\n")
    project.write("tests/check", "kept\n")
    computer = Computer.open(project.workspace)
    grant = computer.grant(to="solver", resources={"/workspace": ["read"], "/workspace/src": ["read", "write"]})
    settings = ChioSettings(project=project.workspace, grant=grant, labels={"team": "evals"})
    calls = [shell("echo new > src/code; echo new > tests/check; cat src/code tests/check")]
    log = evaluate(calls, sandbox=SandboxEnvironmentSpec("chio", settings), sandbox_cleanup=True)

    assert results(log.samples[0])[0].endswith("new\nkept\n")
    assert (project.read("src/code"), computer.forks()) == ("old\n", [])
    assert log.eval.sandbox.config.model_dump(mode="json") == settings.model_dump(mode="json")
    (said,) = [event.data for event in log.samples[0].events if event.event == "info" and event.source == "chio"]
    assert "tests/check" in str(said) and "chioctl diff" not in str(said)
    (refusal,) = computer.history.receipts(outcome="deny", labels={"team": "evals", "harness": "inspect"})
    assert (refusal.path, refusal.grant_id) == ("/workspace/tests/check", grant.id)


def test_a_settings_file_gives_the_profile_and_the_network(project, empty):
    settings = project.write(
        "../eval.toml",
        """
        [grant.resources]
        "/net/granted.invalid" = ["connect"]
        [run]
        profile = "evals"
        [profiles.evals]
        tools = ["fs.read", "net.connect"]
        """,
    )
    calls = [shell("touch file"), shell("chioctl why /net/granted.invalid >/dev/null; echo $?")]
    log = evaluate(calls, sandbox=("chio", str(settings)))
    touched, asked = results(log.samples[0])
    assert ("Permission denied" in touched, asked) == (True, "0\n")


def test_without_cleanup_the_forks_stay_and_the_sandboxes_end(empty, capsys):
    log = evaluate([shell("touch left")], sandbox_cleanup=False)
    (fork,) = empty.forks()
    assert (fork.id, len(fork.changes()), empty.ps()) == (log.samples[0].store["chio"]["fork"], 1, [])
    assert f"chioctl diff {fork.id}" in capsys.readouterr().out

    fork.apply()
    with pytest.raises(InputError, match="is not empty"):
        ChioSettings().computer()


def test_a_failed_setup_leaves_nothing(empty):
    log = evaluate([], [Sample("Go.", setup="touch half; echo broken >&2; exit 1")])
    assert "broken" in log.error.message
    assert (empty.forks(), empty.ps()) == ([], [])


def test_a_bad_setting_is_named_and_leaves_nothing(empty):
    log = evaluate([], sandbox=SandboxEnvironmentSpec("chio", ChioSettings(profle="reader")))
    assert "profle" in log.error.message
    assert empty.forks() == []


def test_a_revoked_sandbox_is_reported_as_unavailable(empty):
    @solver
    def revoking():
        async def solve(state, generate):
            box = sandbox().as_type(ChioSandboxEnvironment)
            empty.load_grant(box.session.grant_id).revoke()
            while empty.ps():
                await anyio.sleep(0.05)
            return state

        return solve

    log = evaluate([shell("true")], setup=revoking())
    assert (results(log.samples[0]), empty.forks()) == (["sandbox_unavailable"], [])


def test_an_interrupt_ends_the_sandbox_and_discards_its_fork(project, empty):
    project.write(
        "waiting.py",
        """
        from inspect_ai import Task, task
        from inspect_ai.solver import solver
        from inspect_ai.util import sandbox

        @solver
        def wait():
            async def solve(state, generate):
                await sandbox().exec(["sh", "-c", "touch file; sleep 600 &"])
                print("started", flush=True)
                await sandbox().exec(["sleep", "600"])
            return solve

        @task
        def waiting():
            return Task(solver=wait())
        """,
    )
    command = (BIN / "inspect", "eval", "waiting.py", "--sandbox", "chio", "--model", "mockllm/model")
    with project.start(*command, stderr=subprocess.STDOUT, start_new_session=True) as inspect:
        try:
            assert "started\n" in inspect.stdout
            started = started_by(inspect.pid)
            os.killpg(inspect.pid, signal.SIGINT)
            inspect.communicate(timeout=TIMEOUT)
        finally:
            inspect.kill()
    assert len(started) > 3
    assert (psutil.wait_procs(started, TIMEOUT)[1], empty.forks()) == ([], [])
    empty.history.verify()


def test_importing_the_package_loads_no_harness(project):
    source = "from chio_sandbox import *; import sys; print(*sys.modules)"
    loaded = ok(project.native(sys.executable, "-c", source)).stdout.split()
    assert {"chio_sandbox.adapters", "inspect_ai", "agents", "minisweagent"}.isdisjoint(loaded)
