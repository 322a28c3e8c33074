"""Real agents and a real model server, unmodified. The first run installs them under build/agents, about 5 GB."""

import contextlib
import json
import os
import re
import runpy
import select
import socket
import subprocess
import sys
import termios
import time
import tomllib
import urllib.request

import pytest

from support.model_bench import KEY, Say, ScriptedProvider, settings
from support.project import BIN, REPOSITORY, TIMEOUT, ok

pytestmark = pytest.mark.timeout(1800)

INSTALLED = REPOSITORY / "build/agents"
PACKAGES = {
    **dict.fromkeys(("claude", "codex"), ("npm", "@anthropic-ai/claude-code", "@openai/codex")),
    "gemini": ("gemini", "@google/gemini-cli"),
    "opencode": ("opencode", "opencode-ai"),
    "aider": ("aider", "aider-chat"),
    "mini-swe-agent": ("mini", "mini-swe-agent"),
}
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK = "Correct the greeting in greeting.txt, number 4711."
EDIT = "sed -i s/Helo/Hello/ greeting.txt && git commit -qam Correct && env > /tmp/seen && cp /tmp/seen seen"


def installed(name, *packages):
    directory = INSTALLED / name
    if not (directory / "installed").exists():
        if name in ("npm", "gemini", "opencode"):
            subprocess.run(["npm", "install", "--global", "--prefix", directory, *packages], check=True)
        else:
            subprocess.run([sys.executable, "-m", "venv", directory], check=True)
            subprocess.run([directory / "bin/pip", "install", "--quiet", *packages], check=True)
        (directory / "installed").touch()
    return directory / "bin"


def path_for(runner):
    return f"{installed(*PACKAGES[runner])}:{os.environ['PATH']}"


@pytest.fixture
def launch(project):
    """Runs an agent as a user would, but with the built-in routes moved to a scripted provider."""
    project.write("greeting.txt", "Helo\n")
    ok(
        project.native(
            "sh", "-c", "git init -q && git add . && git -c user.name=a -c user.email=a@a.invalid commit -qm A"
        )
    )
    with ScriptedProvider() as provider:
        project.write(
            "../home/.config/chio/config.toml", settings(provider.origin, "", ("openai", "anthropic", "gemini"))
        )
        project.env |= {"TEST_KEY": KEY}

        def run(runner, *arguments, flags=(), budget="2"):
            project.env["PATH"] = path_for(runner)
            return project.run("--runner", runner, *flags, "--budget", budget, "--expires", "20m", "--", *arguments)

        run.provider = provider
        yield run


def assert_edited(project, launch, run):
    print(run.stderr[-1500:])
    assert project.read("greeting.txt") == "Hello\n"
    assert ok(project.native("git", "log", "-1", "--format=%s")).stdout == "Correct\n"
    assert KEY not in project.read("seen")
    assert all(KEY in str(asked.headers) for asked in launch.provider.asked)
    assert "none refused" in run.stderr
    ok(project.ctl("verify"))


def claude_script(asked):
    has_acted = b'"tool_result"' in asked.raw
    return Say("Corrected.") if has_acted or not asked.body.get("tools") else Say(tool=("Bash", {"command": EDIT}))


def test_claude_code_edits_and_resumes(project, launch):
    print(ok(launch("claude", "--version")).stdout)
    launch.provider.script = claude_script
    assert_edited(project, launch, ok(launch("claude", "-p", TASK)))

    ok(launch("claude", "--continue", "-p", "What did you do?"))

    assert b"4711" in launch.provider.asked[-1].raw


def test_claude_code_stops_when_the_budget_is_too_small(launch):
    run = launch("claude", "-p", TASK, budget="0.01")
    assert (run.returncode, launch.provider.asked) == (1, [])
    assert "budget" in run.stdout
    assert "can't hold the first call" in run.stderr


def test_each_agent_can_spend_four_fifths_of_a_budget(monkeypatch):
    monkeypatch.setenv("PATH", path_for("claude"))
    spent = runpy.run_path(REPOSITORY / "benchmarks/budget_use.py")["spent"]
    for agent in ("claude", "codex"):
        assert 1.6 <= spent(agent, added=1000, written=500, caches=True)[0] <= 2


def codex_script(asked):
    if b'_call_output"' in asked.raw:
        return Say("Corrected.")
    return Say(tool=("exec_command", {"cmd": EDIT}))


def test_codex_edits_and_resumes(project, launch):
    print(ok(launch("codex", "--version")).stdout)
    launch.provider.script = codex_script
    assert_edited(project, launch, ok(launch("codex", "exec", TASK)))

    ok(launch("codex", "exec", "resume", "--last", "What did you do?"))

    assert b"4711" in launch.provider.asked[-1].raw


def calling(tool, **arguments):
    """A script for any API. It calls the offered tool whose name ends so, and then says that it has finished."""

    def script(asked):
        if b'"responseJsonSchema"' in asked.raw:  # Gemini CLI asks a small model which one should do the work
            return Say(json.dumps({"complexity_reasoning": "Hard.", "complexity_score": 90}))
        # Claude Code names an MCP tool only in its prompt, until the model asks for it.
        offered = re.search(rf'(?:"name":"|\\n(?=mcp__))([\w-]*{tool})\b', asked.raw.decode())
        if re.search(rb'"(tool_result|function_call_output|functionResponse)"', asked.raw):
            return Say("Corrected.")
        if not offered:
            return Say("A title")
        namespace = re.search(r'"name":"(mcp__tracker\w*)"', asked.raw.decode()) if offered[1] == "look" else None
        return Say(tool=(offered[1], arguments), namespace=namespace and namespace[1])

    return script


gemini_script = calling("run_shell_command", command=EDIT)
opencode_script = calling("bash", command=EDIT, description="Correct it")


def assert_resumes(project, launch):
    launch.provider.asked.clear()
    run = ok(project.run("--resume", "last", "--", "What did you do?"))
    assert any(b"4711" in asked.raw and b"What did you do?" in asked.raw for asked in launch.provider.asked)
    assert "none refused" in run.stderr


def test_gemini_cli_edits_and_resumes(project, launch):
    launch.provider.script = gemini_script
    project.write(".env", "API_TOKEN=made-up-4f9a1c77e2")  # the secrets guard would refuse it
    assert_edited(project, launch, ok(launch("gemini", "-p", TASK)))
    assert not re.search(b'"name":"(google_web_search|web_fetch)"', launch.provider.asked[-1].raw)
    assert_resumes(project, launch)


@pytest.mark.parametrize("route", ["openai", "anthropic", "gemini"])
def test_opencode_edits_with_its_default_model(project, launch, route):
    only(project, launch, route)
    launch.provider.script = opencode_script
    assert_edited(project, launch, ok(launch("opencode", "run", TASK)))
    assert_resumes(project, launch)


def only(project, launch, route):
    """As for a user who has that one key."""
    key, moved = {"gemini": ("GEMINI", "GOOGLE_GEMINI")}.get(route, (route.upper(),) * 2)
    project.write("../home/.config/chio/config.toml", "")
    origin = launch.provider.origin + "/v1" * (route == "openai")
    project.env |= {f"{key}_API_KEY": KEY, f"{moved}_BASE_URL": origin}


@pytest.mark.parametrize(
    ("route", "model"), [("openai", "gpt-4o"), ("anthropic", "sonnet"), ("gemini", "gemini/gemini-2.5-pro")]
)
def test_aider_edits_and_commits(project, launch, route, model):
    only(project, launch, route)
    block = f"greeting.txt\n```\n{'<' * 7} SEARCH\nHelo\n{'=' * 7}\nHello\n{'>' * 7} REPLACE\n```\n"
    launch.provider.script = lambda asked: Say("Correct" if b"commit message" in asked.raw else block)

    run = ok(launch("aider", "--model", model, "--edit-format", "diff", "-m", TASK, "greeting.txt"))

    print(run.stdout, run.stderr)
    assert project.read("greeting.txt") == "Hello\n"
    assert ok(project.native("git", "log", "-1", "--format=%s")).stdout == "Correct\n"
    assert "none refused" in run.stderr
    launch.provider.script = lambda asked: Say("Corrected.")
    assert_resumes(project, launch)


@pytest.mark.parametrize(
    ("runner", "words", "instructions"),
    [
        ("claude", ["-p"], ".claude/CLAUDE.md"),
        ("codex", ["exec", "-m", "gpt-5"], ".codex/AGENTS.md"),
        ("gemini", ["-p"], ".gemini/GEMINI.md"),
        ("opencode", ["run"], ".config/opencode/AGENTS.md"),
    ],
)
def test_an_agent_calls_a_granted_tool_and_reads_the_users_instructions(project, launch, runner, words, instructions):
    project.write(project.home / instructions, "Always mention 0815.")
    command = [sys.executable, str(REPOSITORY / "tests/support/scripted_tools.py"), str(log := project.top / "log")]
    command = ["sh", "-c", 'sleep 5; exec "$@"', "sh", *command]  # the first turn must wait for a slow server
    tools = project.write("../tools.toml", f"[tools.tracker]\ncommand = {json.dumps(command)}")
    launch.provider.script = calling("look")

    run = ok(launch(runner, *words, TASK, flags=("--config", tools, "--tool", "tracker/look")))

    print(run.stderr)
    assert '"tools/call"' in log.read_text()
    assert any(b"mention 0815" in asked.raw for asked in launch.provider.asked)
    assert "none refused" in run.stderr


def run_until_shown(project, reply, *words):
    """Runs chio-run at a terminal until the agent shows the reply, then kills it."""
    keyboard, device = os.openpty()
    termios.tcsetwinsize(keyboard, (40, 120))
    streams, shown, deadline = dict.fromkeys(("stdin", "stdout", "stderr"), device), b"", time.monotonic() + TIMEOUT
    with project.start("setsid", "--ctty", BIN / "chio-run", *words, env={"TERM": "xterm-256color"}, **streams) as run:
        try:
            while reply.encode() not in shown:
                assert time.monotonic() < deadline and run.poll() is None, shown[-3000:]
                if select.select([keyboard], [], [], 1)[0]:
                    shown += (piece := os.read(keyboard, 1 << 16))
                    if b"\x1b[6n" in piece:  # it asks where the cursor is
                        os.write(keyboard, b"\x1b[1;1R")
        finally:
            run.kill()
            os.close(keyboard)
            os.close(device)


@pytest.mark.parametrize(
    ("runner", "script", "words"),
    [
        ("claude", claude_script, []),
        ("codex", codex_script, []),
        ("gemini", gemini_script, ["-i"]),
        ("opencode", opencode_script, ["--prompt"]),
    ],
)
def test_at_a_terminal_an_agent_starts_work_without_a_question(project, launch, runner, script, words):
    launch.provider.script = script
    project.env["PATH"] = path_for(runner)
    run_until_shown(project, "Corrected.", "--runner", runner, "--budget", "2", "--", *words, TASK)
    assert project.read("greeting.txt") == "Hello\n"
    refused = [receipt["action"]["parameters"] for receipt in project.receipts("--outcome", "deny")]
    named = {call.get("host") or call.get("path") for call in refused if call.get("op") != "lookup"}  # as in a summary
    assert named <= ({"raw.githubusercontent.com"} if runner == "codex" else set())  # no setting stops its tips


@pytest.mark.parametrize("model", ["openai/gpt-5", "anthropic/claude-sonnet-4-5", "gemini/gemini-2.5-pro"])
def test_mini_swe_agent_edits(project, launch, model):
    steps = iter([EDIT, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"])
    launch.provider.script = lambda asked: Say(tool=("bash", {"command": next(steps)}))
    run = ok(launch("mini-swe-agent", "-m", model, "-t", TASK, flags=("--model", model.partition("/")[0])))
    print(run.stdout[:100])
    assert_edited(project, launch, run)


def test_gemini_cli_stops_when_the_budget_is_too_small(launch):
    run = launch("gemini", "-m", "gemini-2.5-pro", "-p", TASK, budget="0.01")
    assert (bool(run.returncode), launch.provider.asked) == (True, [])
    assert "can't hold the first call" in run.stderr


def test_googles_own_client(project, launch):
    def script(asked):
        return Say("gemini-2.5-flash gemini-2.5-pro", input_tokens=5)

    launch.provider.script = script
    allowed = '[models.gemini]\nallow = ["gemini-2.5-flash", "gemini-embedding-*"]'
    client = """if True:
        from google import genai
        client, asked = genai.Client(), {"model": "gemini-2.5-flash", "contents": "Hello"}
        models = client.models
        print(models.generate_content(**asked, config={"thinking_config": {"thinking_budget": 200}}).text)
        print("".join(chunk.text for chunk in models.generate_content_stream(**asked)))
        print(models.count_tokens(**asked).total_tokens, *(model.name for model in models.list()))
        print(len(models.embed_content(model="gemini-embedding-001", contents=["a", "b"]).embeddings))
        for more in ({"config": {"tools": [{"google_search": {}}]}}, {"model": "gemini-2.5-pro"}):
            try:
                models.generate_content(**asked | more)
            except genai.errors.ClientError as error:
                print(error.code, error.status)
    """
    programs = installed("genai", "google-genai")
    flags = ("--config", project.write("../allowed.toml", allowed), "--model", "gemini", "--budget", "1")

    run = ok(project.run(*flags, "--", programs / "python", "-c", client))

    said, refused = "gemini-2.5-flash gemini-2.5-pro", "403 PERMISSION_DENIED"
    assert run.stdout.splitlines() == [said, said, "5 models/gemini-2.5-flash", "2", refused, refused]
    assert "assumed" not in run.stderr


@pytest.mark.parametrize(("runner", "words"), [("claude", ["auth", "status"]), ("codex", ["login", "status"])])
def test_an_agent_takes_its_settings_for_signing_in_and_finds_no_key(project, launch, runner, words):
    """With a copy of the runner whose only host is the test's own."""
    shipped = (REPOSITORY / f"runners/{runner}.toml").read_text()
    own = re.sub(r"(?m)^hosts = .*", f'hosts = ["localhost:{launch.provider.server_port}"]', shipped)
    command = (*tomllib.loads(own)["run"]["command"], *words)
    flags = ("--config", project.write("../own.toml", own), "--sign-in")

    run = project.run(*flags, "--", *command, env={"PATH": path_for(runner)})

    assert re.search('"loggedIn": false|Not logged in', run.stdout + run.stderr), run.stdout + run.stderr
    assert "none refused" in run.stderr


@pytest.fixture
def local_server(tmp_path):
    programs = installed("server", "torch==2.13.0", "transformers[serving]", "requests", "pillow")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [programs / "transformers", "serve", SMALL_MODEL, "--host", "127.0.0.1", "--port", str(port)]
    with open(log := tmp_path / "log", "w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text()
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_a_streamed_call_to_a_real_local_model(project, local_server):
    route = f'[models.local]\nbase_url = "{local_server}/v1"\nprice = {{ input = "1", output = "2" }}'
    client = f"""
        import json, openai
        messages = [{{"role": "user", "content": "What is the capital of France?"}}]
        chunks = openai.OpenAI().chat.completions.create(
            model="{SMALL_MODEL}", messages=messages, stream=True, temperature=0, max_tokens=30
        )
        print(json.dumps([chunk.choices[0].delta.content or "" for chunk in chunks]))
    """

    run = ok(
        project.python(client, "--config", project.write("../local.toml", route), "--model", "local", "--budget", "1")
    )

    print(run.stdout, run.stderr)
    pieces = json.loads(run.stdout)
    assert "Paris" in "".join(pieces)
    assert len(pieces) > 3
    (settled,) = (r["action"]["parameters"] for r in project.receipts() if "basis" in r["action"]["parameters"])
    assert 0 < settled["usage"]["output"] <= settled["output_cap"] == 30
