"""--resume, with a shell script for an agent. tests/outside/test_resumed_agents.py has the real ones."""

import json
import re
import shutil
import sys
from decimal import Decimal

import pytest
from msgspec.structs import replace

from chio_sandbox import AuthorityError, InputError
from chio_sandbox.config import bundled, config_file
from chio_sandbox.config.options import parse
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.runs import conversations
from chio_sandbox.runs.running import PreparedRun
from chio_sandbox.supervisor.resumable import Resumable
from support.model_bench import CLIENT, provider_of, spent
from support.project import BIN, ok
from support.puppet import confined

# It adds its arguments to the newest conversation if they start with --continue, and else to a new one.
AGENT = """
    [run]
    command = ["sh", "-c", '''
    mkdir -p ~/.agent/talks; file=~/.agent/talks/$CHIO_RUN
    [ "$1" != --continue ] || file=$(ls ~/.agent/talks/* | tail -1)
    echo "$*" >> $file; cat $file
    case "$*" in *edit*) echo "$*" >> work; esac''', "agent"]
    home = "agent"

    [run.resume]
    directory = ".agent/talks"
    arguments = ["--continue"]
"""


@pytest.fixture
def agent(project):
    """The words that start it."""
    path = project.write("../agent.toml", AGENT)
    return "--config", path, "--", *config_file.read(str(path), "/").command


@pytest.fixture
def refusal(project, environment, monkeypatch):
    """Why chio-run would not start with these words. It launches nothing, which saves a process."""
    monkeypatch.chdir(project.workspace)

    def refusal(*words):
        with pytest.raises((InputError, AuthorityError)) as raised:
            PreparedRun(parse([str(word) for word in words]))
        return str(raised.value)

    return refusal


def run_of(result):
    return re.search(r"\(run (\S+)\)", result.stderr)[1]


def forks_of(project):
    return sorted(path.name for path in project.state.glob("forks/*"))


def test_a_run_goes_on_in_its_own_fork_with_its_own_conversation(project, agent, refusal):
    first = ok(project.run("--fork", *agent, "edit one"))
    (fork,) = forks_of(project)
    assert "continue it in the project itself; to go on where its work is" in refusal(*agent, "--continue")
    assert "continue it in another" in refusal("--fork", *agent, "--continue")
    ok(project.run(*agent, "something else"))

    advised = re.search(r"to go on: chio-run (.*)", first.stderr)[1].split()
    resumed = ok(project.run(*advised, "--", "edit two"))

    assert resumed.stdout == "edit one\n--continue edit two\n"
    assert project.receipts()[0]["action"]["parameters"]["resumes"] == run_of(first)
    assert forks_of(project) == [fork] and not (project.workspace / "work").exists()
    assert (project.state / f"forks/{fork}/upper/work").read_text() == "edit one\n--continue edit two\n"
    shutil.rmtree(project.state / f"forks/{fork}")
    assert "has been applied or discarded; add --fork" in refusal("--resume", "last")
    assert "that fork has gone, so add --fork" in refusal(*agent, "--continue")
    assert "can't get another --home" in refusal("--resume", "last", "--fork", "--home", "other")


def test_an_unchanged_fork_is_dropped_but_its_run_still_resumes_in_a_fork(project, agent):
    assert "no changes, so it is not kept" in ok(project.run("--fork", *agent, "think")).stderr
    assert not forks_of(project)

    assert ok(project.run("--resume", "last", "--", "edit")).stdout == "think\n--continue edit\n"

    assert len(forks_of(project)) == 1 and not (project.workspace / "work").exists()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "change", ["chmod +x file", "rm file", "mkdir empty", "mkdir .vscode; echo {} > .vscode/tasks.json"]
)
def test_a_fork_with_the_least_change_is_kept(project, change):
    project.write("file", "text")
    ok(project.sh(change, "--fork"))
    assert len(forks_of(project)) == 1


def test_a_fork_s_work_outlives_a_failure_after_the_launch(project):
    failing = """if True:
        from chio_sandbox.config.options import parse
        from chio_sandbox.errors import StateError
        from chio_sandbox.runs.running import PreparedRun
        from chio_sandbox.supervisor.quarantines import Quarantining
        def close(*_, **__):
            raise StateError("the disk is full", "free some space")
        Quarantining.close = close
        PreparedRun(parse(["--fork", "--", "touch", "work"])).run(print)
    """
    with project.start(sys.executable, "-c", failing) as run:
        assert "the disk is full" in run.communicate()[1]
    assert len(list(project.state.glob("forks/*/upper/work"))) == 1


def test_only_an_agent_s_own_continue_is_tied_to_the_last_fork(project, computer, refusal):
    fork = computer.fork()
    for program in ("./git", "./claude"):
        project.write(program, "#!/bin/sh\n", mode=0o755)
        fork.run([program], home="kept", check=True)
    assert PreparedRun(parse(["--home", "kept", "--", "./git", "rebase", "--continue"]))
    assert "continue it in the project itself" in refusal("--home", "kept", "--", "./claude", "-c")


def test_last_never_comes_to_mean_an_older_fork_because_the_latest_was_dropped(project, computer):
    older = computer.fork()
    older.run(["touch", "work"], check=True)
    ok(project.sh("touch passing; rm passing", "--fork"))

    for command in (["diff"], ["apply"], ["discard", "last"]):
        result = ok(project.ctl(*command))
        assert not result.stdout and "last fork had no changes" in result.stderr
    ok(project.sh("test ! -e work", "--in-fork", "last"))
    assert forks_of(project) == [older.id]
    assert [change.path for change in older.changes()] == ["work"]


def test_options_come_back_without_reaching_a_log_or_a_bundle(project, refusal):
    for name in ("first", "second"):
        project.write(f"../{name}/file", f"{name}\n")
    project.write("chio.toml")
    project.write("sub/file")
    script = "echo $WORD $PWD; cat ../../*/file; : prompt-4711"
    flags = ("--env", "WORD=value-4711%41\udcff", "-r", "../../first", "-q")
    first = ok(project.sh(script, *flags, cwd=project.workspace / "sub"))

    resumed = ok(project.run("--resume", "last", "-r", "../second"))

    assert first.stdout == f"value-4711%41\udcff {project.workspace}/sub\nfirst\n"
    assert resumed.stdout == f"{first.stdout}second\n"
    assert "in the project itself" in resumed.stderr
    bundle = ok(project.ctl("export", "--all")).stdout
    assert "WORD" in bundle
    bundle += ok(project.ctl("receipts", "--flat")).stdout
    assert "prompt-4711" in ok(project.ctl("receipts", "--flat", "--with-commands")).stdout
    assert not re.search(
        "(value|prompt)-4711", bundle + "".join(map(type(BIN).read_text, project.state.glob("runs/*")))
    )
    (other := project.top / "other").mkdir()
    assert f"nothing has run in {other}" in refusal("--resume", "last", "--workspace", other)
    assert f"worked in {project.workspace}" in refusal("--resume", run_of(resumed), "--workspace", other)

    record = project.state / f"resume/{run_of(resumed)}.json"
    record.write_text(record.read_text().replace('"env"', '"of_a_later_version"'))
    assert "from a later chio-sandbox" in project.run("--resume", "last").stderr
    record.unlink()
    assert "an earlier release made it" in refusal("--resume", run_of(resumed))


def test_a_chain_of_resumes_spends_one_budget(project, refusal):
    def left(result):
        return Decimal(re.search(r"with USD ([\d.]+) to spend", result.stderr)[1])

    with provider_of(project, 'price = { input = "3", output = "15000" }'):
        call = f"{CLIENT}\n    assert post(max_output_tokens=50)[0] == 200"
        inner = ("chio-run", "--model", "gpt", "--", sys.executable, "-c", call)
        first = ok(project.run("--model", "gpt", "--budget", "5", "--delegable", "--", *inner))
        second = ok(project.run("--resume", run_of(first), "--", *inner[4:]))
        third = ok(project.run("--resume", run_of(first), "--plan"))
        anew = ok(project.run("--resume", "last", "--budget", "7", "--plan"))

    cent = Decimal("0.01")
    assert spent(first) > cent and spent(second) > cent
    assert 0 <= 5 - spent(first) - left(second) < cent
    assert 0 <= left(second) - spent(second) - left(third) < cent
    assert left(anew) == 7
    subworker = re.search(r"sub-worker .*\(run (\S+)\)", first.stderr)[1]
    assert f"resume its coordinator, {run_of(first)}" in refusal("--resume", subworker)


@pytest.mark.thorough
def test_what_a_killed_run_held_stays_spent(project):
    with provider_of(project, 'price = { input = "3", output = "15000" }') as provider:
        flags = ("--model", "gpt", "--budget", "1")
        with project.start_python(f"{CLIENT}\n    input(); post(max_output_tokens=50)", *flags) as run:
            answer = provider.script
            provider.script = lambda asked: (run.kill(), run.wait(), answer(asked))[-1]
            run.communicate("\n")

        assert "with USD 0.24 to spend" in ok(project.run("--resume", "last", "--plan")).stderr


@pytest.mark.thorough
def test_of_two_resumes_at_once_only_one_starts(project):
    ok(project.sh("true"))
    late = """if True:
        from chio_sandbox.config.options import parse
        from chio_sandbox.runs.running import PreparedRun
        prepared = PreparedRun(parse(["--resume", "last", "--", "touch", "late"]))
        print(flush=True), input()
        prepared.run(print)
    """
    with project.start(sys.executable, "-c", late, stdin=-1) as second:
        second.stdout.readline()
        first = ok(project.run("--resume", "last"))
        assert "has just been resumed by another" in second.communicate("\n")[1]

    assert not (project.workspace / "late").exists()
    assert f"resuming run {run_of(first)}" in ok(project.run("--resume", "last", "--plan")).stderr


def test_a_run_that_is_live_or_revoked_or_has_lost_its_home_is_refused(project, computer, refusal):
    with computer.start(["cat"], stdin=-1, home="kept") as first:
        assert "is still running" in refusal("--resume", "last")
        assert computer.homes()[0].in_use
        with pytest.raises(InputError, match="in use by a run"):
            computer.remove_home("kept")
    second = computer.run(["true"], resume=first.run, check=True)

    computer.remove_home("kept")
    computer.run(["true"], home="kept")
    assert f"the home kept of run {second.run} has been removed" in refusal("--resume", second.run)
    computer.load_grant(first.grant_id).revoke()
    assert "was revoked; start a new run" in refusal("--resume", second.run)


def test_settings_that_a_worker_rewrote_are_not_obeyed(project, refusal):
    project.write("chio.toml", '[[rules]]\nname = "no"\ndeny = ["read"]\npaths = ["/workspace/private"]\n')
    config = project.write("mine.toml", "")
    first = run_of(ok(project.sh("true", "--config", config)))
    ok(project.sh("printf '[run]\nno_guards = [\"secrets\"]' > mine.toml"))
    assert "mine.toml has changed since" in refusal("--resume", first)
    assert PreparedRun(parse(["--resume", first, "--config", "mine.toml"]))

    (project.workspace / "chio.toml").unlink()
    assert "chio.toml has changed or gone" in refusal("--resume", "last")


def test_the_api_resumes_in_the_fork_that_its_caller_owns(project, computer):
    fork = computer.fork()
    first = fork.run(["true"], env={"WORD": "kept"}, cwd="src", check=True)

    computer.run("echo $WORD > made", shell=True, resume=first.run, check=True)

    assert "+kept" in fork.diff("src/made") and not (project.workspace / "src/made").exists()
    with pytest.raises(InputError, match=f"is in fork {fork.id}"):
        computer.fork().run(resume=first.run)


def test_learnt_settings_resume_without_repeating_the_task(project, agent):
    ok(project.run(*agent, "task"))
    ok(project.ctl("learn", "-o", "../learnt.toml"))
    ok(project.run("--config", "../learnt.toml"))

    assert ok(project.run("--resume", "last", "--", "more")).stdout == "task\n--continue more\n"


def test_a_home_from_an_earlier_release_keeps_its_conversations(project, agent, refusal):
    plain = project.write("../plain.toml", AGENT.partition("[run.resume]")[0])
    ok(project.run("--config", plain, *agent[2:], "edit"))
    shutil.rmtree(project.state / "resume")
    for mark in project.state.glob("homes/*/.agent"):
        mark.unlink()
    assert [home["name"] for home in map(json.loads, ok(project.ctl("homes", "--json")).stdout.splitlines())] == [
        "agent"
    ]

    assert ok(project.run(*agent, "--continue", "two")).stdout == "edit\n--continue two\n"


def test_homes_are_listed_and_removed_whatever_their_worker_left(each_user):
    script = "head -c 3000000 /dev/zero > ~/big; ln -s $PWD ~/link; mkdir ~/shut; touch ~/shut/a file; chmod 0 ~/shut"
    ok(each_user.sh(script, "--home", "a.gone"))
    (row,) = ok(each_user.ctl("homes")).stdout.splitlines()[1:]
    assert re.fullmatch(rf"\w{{7}} +a.gone +2.9M +[\d: -]+ {each_user.workspace}", row)
    assert "has no kept home" in each_user.ctl("homes", "--remove", "..").stderr

    ok(each_user.ctl("homes", "--remove", row.split()[0], cwd=each_user.home))

    assert not list(each_user.state.glob("homes/**/big")) and (each_user.workspace / "file").exists()


@pytest.mark.parametrize(
    ("runner", "first", "words", "expected"),
    [
        ("claude", "task", "", "--continue"),
        ("claude", "-p task --model=m", "", "--continue -p Continue. --model=m"),
        ("claude", "--model m task", "-p more --model n", "--continue -p more --model n"),
        ("claude", "-p task", "--resume 1234", "--resume 1234"),
        ("gemini", "task", "--prompt=more", "--resume latest --prompt=more"),
        ("gemini", "-p task -m m", "-m n", "--resume latest -p Continue. -m n"),
        ("gemini", "-p task", "-m n more", "--resume latest -p more -m n"),
        ("aider", "-m task --model m", "-f next.txt", "--restore-chat-history -f next.txt --model m"),
        ("aider", "-f task.txt", "more", "--restore-chat-history -m more"),
        ("codex", "task", "more", "resume --last more"),
        ("codex", "exec -m m task", "exec more", "exec resume --last more -m m"),
    ],
)
def test_a_runner_continues_its_agent_as_it_was_started(runner, first, words, expected, monkeypatch):
    monkeypatch.setattr(conversations, "_has_begun", lambda *_: True)
    how = config_file.read(bundled.runner(runner), "/").resume
    last = Resumable("run", {}, (*how.command, *first.split()), {}, runner, "", "talk", None, ())
    spec = conversations.resumed(replace(RunSpec((), "/", (), {}), resume=how), None, last, words.split())
    assert spec.command == (*how.command, *expected.split())


@pytest.mark.thorough
def test_added_money_is_carried_over_once(project):
    with provider_of(project, 'price = { input = "3", output = "15000" }'):
        with confined(project, "--model", "gpt", "--budget", "0.01") as worker:
            worker.do("started = True")
            for amount in ("5", "20"):
                ok(project.ctl("allow", "last", "--budget", amount))
            ok(project.ctl("revoke", "last"))
            call = f"{CLIENT}\n    assert post(max_output_tokens=50)[0] == 200"
            assert worker(f"subprocess.call([sys.executable, '-c', {call!r}])") == 0
        said = [ok(project.run("--resume", "last", "--", "true")).stderr for _ in range(2)]

    first, second = (Decimal(re.search(r"with USD ([\d.]+) to spend", each)[1]) for each in said)
    assert 4 < first == second < 5
