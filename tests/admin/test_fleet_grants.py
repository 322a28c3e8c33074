"""Fleet grants on one machine, with no shared ledger, and what they mean in a project that their issuer never saw."""

import json
import os
import sys

import pytest

from chio_sandbox import USD, Computer, Fleet, InputError
from support.attempts import Denied, Fails, attempt
from support.model_bench import CLIENT, Say, provider_of
from support.project import ok

NARROWING = """
[grant]
max_calls = 3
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
    assert "own caps hold in place of its max_calls" in said
    assert project.ctl("why", "--grant", "last", "/net/wider.invalid").returncode == 1
    assert "a fleet grant" in ok(project.ctl("report")).stdout


def test_nothing_of_the_issuing_project_is_signed(project, computer):
    project.write("chio.toml", NARROWING + RULE)
    project.write(".env", "TOKEN=secret")
    ok(project.ctl("trust"))

    issued = ok(project.ctl("grant", "--fleet", "--to", "evals", "--json"))

    facts = json.loads(issued.stdout)
    assert (facts["resources"], facts["rules"], facts["opens"]) == ({"/workspace": ["read", "write"]}, [], {})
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
