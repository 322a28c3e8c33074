"""Accounts, profiles, the gate, consent, why and whoami, on real runs."""

import json
import os
import shlex
import sys
from subprocess import PIPE

import pytest

from chio_sandbox import AuthorityError, Computer, ConsentError, InputError, Person, RoleError
from chio_sandbox.admin import manage_consent, manage_grants, manual_gc
from chio_sandbox.config.options import RunOptions
from chio_sandbox.diagnostics import whoami
from chio_sandbox.policy.resolve import resolve
from chio_sandbox.records import exporting
from chio_sandbox.records.report import writing
from support.launching import wait_until
from support.project import BACKEND, ok
from support.settings import one_line
from support.talking import OBEDIENT, stored, tell

CAPTURED = {"capture_output": True, "text": True}
TALKING = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "text": True}
PROFILES = {"profiles": {"reader": {"tools": ["fs.read"]}, "all": {"tools": ["fs.*"]}, "none": {"tools": []}}}
WORKER = [sys.executable, "-c", OBEDIENT]


@pytest.mark.thorough
def test_a_user_runs_only_in_its_host_scope_and_an_operator_anywhere(computer, project):
    computer.agent("kid", hosts=[project.home])
    one_line(
        project.sh("echo ran", "--agent", "kid"), 125, "outside the host scope of kid", "chioctl account kid --add-host"
    )
    assert project.denials() == [(None, "kernel", "this computer is outside the host scope of kid")]
    ok(project.ctl("account", "kid", "--role", "operator"))
    with computer.start("sleep 100", agent="kid") as worker:
        computer.agent("kid", role="user")
        assert worker.wait(60) == 124
    added = ok(project.ctl("account", "kid", "--add-host", ".", "--profile", "raeder"))
    assert f"{project.home}, {project.workspace}" in added.stdout
    assert "no settings file in reach defines the profile raeder" in added.stderr
    state = manage_grants.own_state()
    assert "did you mean kid?" in resolve(RunOptions(agent="kidd"), project.env, state, "issue").notices[0]
    assert not any(resolve(RunOptions(agent=name), project.env, state, "issue").notices for name in ("kid", "other"))
    assert "(did:chio:z6Mk" in next(iter(whoami.lines(computer.whoami(agent="kid"))))
    assert computer.agent("kid", profile=None, hosts=[computer]).hosts == (str(project.workspace),)
    computer.run("true", agent="kid", check=True)


def test_only_a_superuser_governs_accounts(computer, project):
    olive, boss = computer.agent("olive", role="operator"), computer.agent("boss", role="superuser")
    before = stored(project)
    with pytest.raises(RoleError, match="takes the role superuser"):
        computer.agent("olive", role="superuser", by=olive)
    one_line(project.ctl("account", "new", "--role", "user", "--as", "olive"), 1, "superuser")
    one_line(project.ctl("account", "new", "--role", "operater"), 2, "did you mean operator")
    one_line(project.ctl("account", "new", "--host", "nowhere"), 2, "no such directory")
    assert stored(project) == before
    assert (computer.agent("olive", profile="reader", by=boss).profile, olive.role) == ("reader", "operator")


def test_a_profile_narrows_a_live_run_and_a_runs_own_cannot_lift_it(computer, project):
    computer = Computer.open(computer.path, config=PROFILES)
    with computer.start(WORKER, agent="kid", profile="all", **TALKING) as worker:
        assert tell(worker, "open('a', 'w').close()") == "None"
        computer.agent("kid", profile="reader")
        assert tell(worker, "open('b', 'w').close()") == "Permission denied"
        assert tell(worker, "open('src/audit/file').read()") == "audit"
        worker.communicate()
    assert [each.reason for each in worker.denied] == ["fs.write is not in the profile reader"]
    assert computer.run("ls src", profile="none", **CAPTURED).stdout == ""
    with pytest.raises(AuthorityError, match="the profile raeder is unknown"):
        computer.run("true", profile="raeder")


def test_an_untrusted_file_can_only_tighten_the_gate(project):
    """Its profiles are ignored too."""
    project.write("chio.toml", '[gate]\nread_only = "allow"\nstandard_change = "deny"\n[profiles.p]\ntools = ["fs.*"]')
    project.write("../home/.config/chio/config.toml", '[gate]\nread_only = "deny"')
    result = project.sh("cat chio.toml; echo > new")
    assert result.stdout == "" and "ignored: gate.read_only, [profiles]" in result.stderr
    assert [reason for _, _, reason in project.denials()] == [
        f"the gate denies the tier {tier}" for tier in ("read_only", "standard_change")
    ]
    assert "profile p is unknown" in project.sh("true", "--profile", "p").stderr


def test_ask_parks_one_call_until_it_is_answered_and_the_rest_go_on(computer, project):
    script = "(echo > a/yes; echo $?; echo > a/no; echo $?) & read go; cat src/audit/file; echo; wait"
    (project.workspace / "a").mkdir()
    with computer.start(script, shell=True, agent="kid", gate={"standard_change": "ask"}, **TALKING) as worker:
        (call,) = wait_until(computer.waiting)
        assert (call.agent, call.call, call.tier) == (
            "kid",
            "write /workspace/a/yes (create, access write)",
            "standard_change",
        )
        assert tell(worker, "go") == "audit" and not (project.workspace / "a/yes").exists()
        assert call.id in ok(project.ctl("approve")).stdout
        wait_until(lambda: any(f"chioctl approve {call.id}" in message for message in worker.messages))
        with pytest.raises(RoleError):
            computer.approve(call, by="kid")
        computer.agent("olive", role="operator")
        ok(project.ctl("approve", call.id[:8], "--as", "olive"))
        computer.deny(*wait_until(computer.waiting))
        assert worker.communicate()[0].split() == ["0", "2"]
    allowed, denied = worker.history.receipts(path="a")
    assert (allowed.wire["metadata"]["approval"]["by"], denied.reason) == ("olive", "the owner did not approve it")
    assert [path.name for path in (project.workspace / "a").iterdir()] == ["yes"]
    with pytest.raises(InputError, match="no waiting call"):
        computer.approve(call)


def test_an_unanswered_call_is_refused_on_timeout_or_when_its_caller_dies(computer, project):
    gate = {"standard_change": "ask"}
    result = computer.run("touch new", gate=gate, approval_timeout=0.1, **CAPTURED)
    assert result.denied[0].reason == "nobody approved it in time"
    with computer.start(
        "mkdir new & read go; kill -9 $!; wait; echo; read go", shell=True, gate=gate, **TALKING
    ) as worker:
        wait_until(computer.waiting)
        assert (tell(worker, "go"), wait_until(lambda: not computer.waiting())) == ("", True)
        worker.communicate("\n")
    assert "given up" in worker.denied[0].reason and not (project.workspace / "new").exists()


def private_to(person, project):
    project.write("home/photos/a", "smile")
    project.write("chio.toml", f'[people]\nalice = "{person}"\n[private]\n"/workspace/home/photos" = "alice"')


def test_consent_is_the_persons_alone_and_withdrawing_it_reaches_open_files(computer, project):
    alice = Person(project.top / "alice.key")
    private_to(alice.public_key, project)
    boss, stranger = computer.agent("boss", role="superuser"), Person(project.top / "stranger.key")
    photo = "os.open('home/photos/a', os.O_RDWR)"
    with computer.start(WORKER, agent=boss, **TALKING) as worker:
        for attempt in (photo, "os.listdir('home/photos')", "os.rename('home', 'x')", "os.link('home/photos/a', 'x')"):
            assert tell(worker, attempt) == "Permission denied"
        for signer in (boss, computer.agent("olive", role="operator"), stranger):
            with pytest.raises(ConsentError, match="only alice can consent"):
                computer.consent("/workspace/home/photos", by=signer, to=boss)
        assert computer.consents() == []
        given = computer.consent("/workspace/home/photos", by=alice, to=boss, expires_in="5m")
        fd = tell(worker, photo)
        assert tell(worker, f"os.pread({fd}, 9, 0)") == "b'smile'"
        assert tell(worker, "os.link('home/photos/a', 'home/photos/b')") == "Permission denied"
        assert tell(worker, "os.symlink('.', 'home/photos/shared')") == "None"
        with pytest.raises(ConsentError, match="through a link"):
            computer.consent("/workspace/home/photos/shared", by=alice, to=boss)
        directory = tell(worker, "os.open('home/photos', os.O_RDONLY)")
        assert tell(worker, f"sorted(os.listdir({directory}))") == "['a', 'shared']"
        computer.withdraw(given)
        if BACKEND == "seccomp":  # which can't take an open file back
            worker.communicate(f"os.write({fd}, b'x')\n")
            assert (worker.returncode, project.read("home/photos/a")) == (124, "smile")
            return
        for attempt in (photo, f"os.pread({fd}, 9, 0)", f"os.write({fd}, b'x')", f"os.listdir({directory})"):
            assert tell(worker, attempt) == "Permission denied"
        worker.communicate()
    assert {each.reason for each in worker.denied} == {
        "it needs the consent of alice",
        "a hard link to what is private would outlive the consent",
    }


@pytest.mark.thorough
def test_consent_from_the_command_line_serves_one_agent_and_grants_nothing(project):
    key = project.top / "alice.key"
    private_to(ok(project.ctl("consent", "key", key)).stdout.strip(), project)
    ok(project.ctl("account", "boss", "--role", "superuser"))
    giving = ("consent", "give", "/workspace/home/photos", "--to", "helper")
    before = stored(project)
    one_line(project.ctl(*giving, "--as", "boss"), 1, "only alice")
    one_line(project.ctl(*giving, "--key", "missing.key"), 2, "can't read the key")
    one_line(project.ctl("consent", "give", "/workspace/src", "--to", "helper", "--key", key), 1, "not private")
    assert stored(project) == before
    ok(project.ctl(*giving, "--key", key))
    reading = "cat home/photos/a"
    assert project.sh(reading, "--agent", "helper").stdout == "smile"
    assert "chioctl consent give /workspace/home/photos --to boss" in project.sh(reading, "--agent", "boss").stderr
    assert project.sh(reading, "--agent", "helper", "--allow", "/workspace/src:write").stdout == ""
    assert "withdrawn" in ok(project.ctl("consent", "withdraw", "last")).stdout


def test_why_gives_every_terms_verdict_and_stores_no_grant(computer, project):
    private_to(Person(project.top / "alice.key").public_key, project)
    project.write("home/photos/.env")
    computer = Computer.open(computer.path, config=PROFILES)
    computer.agent("kid", profile="reader", hosts=[project.home])
    found = computer.why("home/photos/.env", "write", agent="kid", gate={"standard_change": "deny"}, resources={})
    refusing = [verdict.term for verdict in found.verdicts if verdict.refusal]
    assert refusing == ["host scope", "scope", "profile", "tier", "guards", "consent"]
    assert len(found.cures) == 5 and "permit with -w " in found.cures[1]
    assert computer.why("src/audit/file").allowed and computer.grants() == []
    assert [v.term for v in computer.why("/models/default").verdicts if v.refusal] == ["scope", "budget"]


@pytest.mark.thorough
def test_the_change_that_why_names_lets_the_call_through(project):
    project.write(".env", "secret")
    project.sh("cat .env")
    receipt = project.receipts("--outcome", "deny")[0]
    names = (".env", "last", receipt["id"][:10], f"last:{receipt['metadata']['seq']}")
    answers = [project.ctl("why", name, "--op", "read", "--json") for name in names]
    assert {answer.returncode for answer in answers} == {1}
    (cure,) = {cure for answer in answers for cure in json.loads(answer.stdout)["cures"]}
    flags = shlex.split(cure.removeprefix("permit with"))
    assert "allowed" in ok(project.ctl("why", ".env", "--op", "read", *flags)).stdout
    assert project.sh("cat .env", *flags).stdout == "secret"
    one_line(project.ctl("why", "abcdef12"), 2, "there is no receipt")


def test_whoami_says_the_same_inside_and_outside(computer, project):
    computer = Computer.open(computer.path, config=PROFILES)
    grant = computer.grant(to=computer.agent("kid", profile="reader", hosts=[computer]), max_calls=5)
    inside = json.loads(computer.run("chioctl whoami --json", grant=grant, **CAPTURED).stdout)
    assert inside == computer.whoami(grant=grant)
    assert (inside["role"], inside["hosts"], inside["profiles"]) == (
        "user",
        [str(computer.path)],
        {"reader": ["fs.read"]},
    )
    assert "reader: unknown, so it allows nothing" in ok(project.ctl("whoami", "--agent", "kid")).stdout


def test_withdrawing_a_consent_withdraws_its_duplicates(computer, project):
    """Consents that only overlap it stay live and are returned."""
    alice = Person(project.home / "alice.key")
    settings = {"people": {"alice": alice.public_key}, "private": {"/workspace/src": "alice"}}
    computer = Computer.open(computer.path, config=settings)
    given = [("src", "other"), ("src/audit", "kid"), ("src", "kid"), ("src", "kid")]
    consents = [computer.consent(f"/workspace/{path}", by=alice, to=agent) for path, agent in given]
    assert manage_consent.withdraw(manage_grants.own_state(), "last")[1] == [consents[1]]
    assert [each.status for each in computer.consents()] == ["live", "live", "withdrawn", "withdrawn"]


@pytest.mark.thorough
def test_why_last_looks_only_at_runs_of_its_own_workspace(computer, project):
    """Other commands take the last run of any workspace. gc removes reports but keeps exports."""
    other = Computer.open(project.write("../other/file").parent)
    computer.run("true")
    refused = other.run("touch ../outside", **CAPTURED)
    assert f"run {refused.run})" in other.why("last").describe().splitlines()[0]
    with pytest.raises(InputError, match=f"no refusal in the runs of {project.workspace}"):
        computer.why("last")
    assert refused.run in ok(project.ctl("verify", "last")).stdout
    assert "outside" in ok(project.ctl("receipts", "last", "--outcome", "deny")).stdout

    page, _ = writing.write("last", None, force=False)
    bundle = exporting.export(["last"], None, False, False, lambda *_: None).path
    assert all(path.startswith(f"{project.state}/") and os.path.exists(path) for path in (page, bundle))
    list(manual_gc.prune("0", unapplied=False, dry_run=False))
    assert (os.path.exists(page), os.path.exists(bundle)) == (False, True)


def test_why_names_the_denied_tier_of_a_call_that_had_two(project):
    project.write("file")
    project.sh("exec 3<>file", "--gate", "read_only=deny")
    assert "permit with --gate read_only=ask" in project.ctl("why", "last").stdout
