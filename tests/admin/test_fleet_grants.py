"""Fleet grants on one machine, with no shared ledger, and what they mean in a project that their issuer never saw."""

import json
import os
import subprocess
import sys

import pytest

from chio_sandbox import USD, Computer, Fleet, InputError
from support.attempts import Denied, Fails, attempt
from support.model_bench import CLIENT, Say, provider_of
from support.project import ok
from support.settings import USER_FILE, resolved

NARROWING = """
[grant.resources]
"/workspace/src" = ["read", "write"]
"/workspace/docs" = ["read"]
"/net/wider.invalid" = ["connect"]
"""
RULE = '[[rules]]\nname = "private"\ndeny = ["read"]\npaths = ["/workspace/src/private"]\n'


def opened(project, name):
    project.write(f"../{name}/file", name)
    return Computer.open(project.top / name)


def test_two_projects_and_a_fork_share_one_cap(project, computer):
    grant = computer.grant(to="evals", fleet=True, max_calls=2)
    first, second = opened(project, "first"), opened(project, "second")

    results = [each.run(["cat", "file"], grant=grant, capture_output=True) for each in (first, second.fork(), first)]

    assert [each.stdout for each in results] == [b"first", b"second", b""]
    assert "calls are used up" in results[2].denied[0].reason
    assert (grant.calls_used, grant.is_fleet, grant.is_shared, second.grants()) == (2, True, False, [grant])
    assert "any project on this machine" in grant.describe()


@pytest.mark.thorough
def test_two_projects_share_one_budget(project):
    """A call's worst case needs five cents, and it costs three."""
    asking = f"{CLIENT}\n    print(post(input='word ' * 2000, max_output_tokens=4000)[0])"
    with provider_of(project) as provider:
        provider.script = lambda asked: Say("x", input_tokens=5000, output_tokens=1000)
        ok(project.ctl("grant", "--fleet", "--to", "evals", "--model", "gpt", "--budget", "0.06", cwd=project.home))
        other = project.write("../other/file").parent
        command = "--grant", "last", "--", sys.executable, "-c", asking
        statuses = [project.run(*command, cwd=where).stdout for where in (project.workspace, other)]

    assert statuses[0] == "200\n" != statuses[1]
    assert USD(json.loads(ok(project.ctl("grants", "last", "--json")).stdout)["spent"]) == USD("0.03")


def test_a_project_only_narrows_a_fleet_grant_also_for_sub_workers(project):
    for name in ("src/a", "src/hidden/key", "docs/a", "top", "../data/a"):
        project.write(name, "text")
    (project.workspace / "src/private").symlink_to("hidden")
    project.write("chio.toml", NARROWING)
    rules, data = project.write("../rules.toml", RULE), project.top / "data"
    ok(project.ctl("grant", "--fleet", "--to", "evals", "--delegable", "-r", data, "--config", rules, cwd="/"))

    commands = [
        f"cat src/a docs/a {data}/a; touch src/b",
        Denied("touch docs/b"),
        Fails("cat top"),
        Denied("cat src/hidden/key"),
        Fails("chio-run --allow /workspace:read -- cat top"),
        "chio-run -- sh -c 'cat docs/a && ! cat top && ! touch docs/b'",
    ]
    said = attempt(project, commands, "--grant", "last").stderr

    assert "the fleet grant has it; add it to [grant.resources] in chio.toml" in said
    assert project.ctl("why", "--grant", "last", "/net/wider.invalid").returncode == 1
    assert "a fleet grant" in ok(project.ctl("report")).stdout


def test_a_projects_cap_on_calls_binds_each_run_with_its_sub_workers(project, computer):
    grant = computer.grant(to="evals", fleet=True, delegable=True, max_calls=100)
    project.write("chio.toml", "grant.max_calls = 2")
    project.write("file", "x")

    first = project.sh("cat file; chio-run -- cat file file; cat file", "--grant", grant.id)
    second = project.sh("cat file file file", "--grant", grant.id)

    assert (first.stdout, second.stdout, grant.calls_used) == ("xx", "xx", 4)
    assert "chio.toml limits a run's max_calls to 2" in second.stderr
    assert "a fleet grant" in ok(project.ctl("report")).stdout
    assert "calls are used up" in project.ctl("why", project.receipts("--outcome", "deny")[0]["id"]).stdout


@pytest.mark.thorough
def test_a_projects_budget_and_lifetime_bind_each_run(project):
    """A call's worst case needs five cents, and it costs three."""
    asking = f"{CLIENT}\n    print(post(input='word ' * 2000, max_output_tokens=4000)[0])"
    twice = '"$0" -c "$1"; chio-run --model gpt -- "$0" -c "$1"'
    with provider_of(project) as provider:
        provider.script = lambda asked: Say("x", input_tokens=5000, output_tokens=1000)
        ok(project.ctl("grant", "--fleet", "--to", "evals", "--model", "gpt", "--budget", "9", "--delegable"))
        project.write("chio.toml", "grant.budget = 0.06")
        runs = [project.run("--grant", "last", "--", "sh", "-c", twice, sys.executable, asking) for _ in range(2)]
        assert ([each.stdout.split()[0] for each in runs], len(provider.asked)) == (["200", "200"], 2)
        assert "chio.toml limits a run's budget to USD 0.06" in runs[1].stderr

        project.write("chio.toml", 'grant.expires = "1s"')
        late = project.run("--grant", "last", "--", "sleep", "1000")
    assert (late.returncode, "limits a run's expires to 1s" in late.stderr) == (124, True)
    facts = json.loads(ok(project.ctl("grants", "last", "--json")).stdout)
    assert (USD(facts["spent"]), facts["status"]) == (USD("0.06"), "live")


def test_the_lowest_cap_holds_and_none_widens(project, computer):
    grant = computer.grant(to="evals", fleet=True, max_calls=50, expires_in="1h")
    project.write(USER_FILE, 'grant = { max_calls = 7, expires = "2h", budget = 1 }')
    project.write("chio.toml", 'grant = { max_calls = 9, expires = "3h", budget = 2 }')
    ok(project.ctl("trust"))

    spec = resolved(project, "--grant", grant.id).spec

    assert (spec.max_calls, spec.expires <= 3600, spec.budget_cents, list(spec.caps)) == (7, True, None, ["max_calls"])
    assert computer.whoami(grant=grant)["run_caps"] == {"max_calls": "7"}
    assert "max_calls at most 7" in ok(project.sh("chioctl whoami", "--grant", grant.id)).stdout
    narrow = Computer.open(project.workspace, config={"grant": {"resources": {"/workspace/docs": ["read"]}}})
    assert [each.why("src", grant=grant).allowed for each in (computer, narrow)] == [True, False]


def linked_work_tree(project):
    project.write("../main/file", "text")
    for words in ("init", "add .", "commit -m first", "worktree add ../linked"):
        named = "-c", "user.name=A", "-c", "user.email=a@a.invalid"
        subprocess.run(["git", *named, *words.split()], cwd=project.top / "main", capture_output=True, check=True)
    return project.top / "linked"


def test_git_works_in_a_linked_work_tree_as_far_as_the_grant_and_the_project_allow(project, computer):
    linked = linked_work_tree(project)
    grant = computer.grant(to="evals", fleet=True, delegable=True)
    script = "git -c user.name=A -c user.email=a@a.invalid commit -qm second --allow-empty && chio-run -- git log"

    assert "second" in ok(project.sh(script, "--grant", grant.id, cwd=linked)).stdout

    def has(where, grant):
        return [where.why("/repository/.git/refs", deed, grant=grant).allowed for deed in ("read", "write")]

    there = Computer.open(linked)
    assert has(there.fork(), grant) == [True, False]
    assert has(there, computer.grant(to="evals", fleet=True, resources={"/workspace": "read"})) == [True, False]
    project.write("../linked/chio.toml", 'grant.resources = { "/workspace/file" = ["read"] }')
    assert has(there, grant) == [False, False]


@pytest.mark.parametrize("is_for_fleet", [False, True])
def test_an_untrusted_file_can_not_name_another_repository_as_the_projects_own(project, computer, is_for_fleet):
    linked_work_tree(project)
    words = ["--grant", computer.grant(to="evals", fleet=True).id] if is_for_fleet else []
    project.write("../unpacked/.git", f"gitdir: {project.top}/main/.git\n")
    project.write("../unpacked/chio.toml", f'resources."/repository" = "{project.top}/main"')

    assert list(resolved(project, "--workspace", str(project.top / "unpacked"), *words).spec.grant) == ["/workspace"]


def test_a_pointer_gains_nothing_from_a_resource_that_is_named_repository(project):
    linked_work_tree(project)
    unpacked = project.write("../unpacked/.git", f"gitdir: {project.top}/main/.git\n").parent
    words = "--resource", f"/repository={project.top}/main", "--allow", "/repository:read"

    assert set(resolved(project, *words, cwd=unpacked).spec.grant) == {"/workspace", "/repository"}


def test_nothing_of_the_issuing_project_is_signed(project, computer):
    project.write("chio.toml", NARROWING + RULE)
    project.write(".env", "TOKEN=secret")
    ok(project.ctl("trust"))

    issued = ok(project.ctl("grant", "--fleet", "--to", "evals", "--json"))

    facts = json.loads(issued.stdout)
    assert (facts["resources"], facts["rules"], facts["opens"]) == (
        {"/workspace": ["read", "write"], "/repository/.git": ["read", "write"]},
        [],
        {},
    )
    assert "give it with --config" in issued.stderr
    other = opened(project, "other")
    project.write("../other/.env", "TOKEN=secret")
    assert [other.why(name, grant=facts["id"]).allowed for name in ("file", ".env")] == [True, False]


def test_a_path_outside_must_be_the_same_real_directory_wherever_the_grant_is_used(project, computer):
    data = project.write("../data/a").parent
    (project.workspace / "link").symlink_to(data)
    refused = project.ctl("grant", "--fleet", "--to", "evals", "-r", "link")
    assert (refused.returncode, "give a fleet grant the real path" in refused.stderr) == (2, True)
    ok(project.ctl("grant", "--fleet", "--to", "evals", "-r", data))

    with pytest.raises(InputError, match="names it under /workspace"):
        Computer.open(data).why("a", grant="last")
    os.rename(data, project.top / "moved")
    with pytest.raises(InputError, match="does not exist"):
        computer.why("src", grant="last")
    data.symlink_to("moved")
    with pytest.raises(InputError, match="which here is a symlink"):
        computer.why("src", grant="last")


def test_what_needs_a_ledger_or_a_single_place_says_so(computer):
    fleet = Fleet()
    assert (fleet.has_ledger, fleet.this_machine) == (False, None)
    with pytest.raises(InputError, match="set CHIO_LEDGER"):
        fleet.join("alpha")
    with pytest.raises(InputError, match="set CHIO_LEDGER"):
        computer.load_grant("fleet-01a2")
    with pytest.raises(InputError, match="leave the fork out"):
        computer.fork().grant(to="evals", fleet=True)
