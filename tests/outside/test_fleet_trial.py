"""300 tasks on one budget, on real Ray and PostgreSQL, while things break. CHIO_TEST_TASKS sets another number."""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.fleet_hosts import ISOLATED
from support.project import REPOSITORY, missing

COUNT = int(os.environ.get("CHIO_TEST_TASKS", "300"))
pytestmark = pytest.mark.timeout(900 + 20 * COUNT)


@pytest.fixture(scope="module")
def seen():
    if os.geteuid() != 0:
        missing("only root can make the test hosts")
    top = REPOSITORY / "build/fleet"
    shutil.rmtree(top, ignore_errors=True)
    top.mkdir(parents=True)
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": f"{REPOSITORY}/tests:{REPOSITORY}/fixtures"}
    trial = [sys.executable, "-B", Path(__file__).with_name("fleet_trial.py"), top, str(COUNT)]
    subprocess.run([*ISOLATED, *trial], env=variables, check=True)
    lines = [json.loads(line) for line in (top / "results/results.jsonl").read_text().splitlines()]
    results = {line["number"]: line for line in lines}
    return SimpleNamespace(top=top, lines=lines, results=results, **json.loads((top / "seen.json").read_text()))


def billed(calls):
    return Decimal(sum(call["nanos"] for call in calls)) / 10**9


def file_of(seen, result, name):
    return (seen.top / "results" / result["directory"] / name).read_text()


def test_the_budget_is_used_up_and_not_passed(seen):
    budget, ledger = Decimal(seen.cents) / 100, Decimal(seen.ledger)
    print(f"\nbudget {budget}, charged by the ledger {ledger}, billed by the provider {billed(seen.calls)}")
    assert budget - Decimal("0.05") < billed(seen.calls) <= ledger <= budget


def test_the_results_account_for_all_that_was_spent(seen):
    total = 0
    for number, result in seen.results.items():
        spent = sum(Decimal(each["spent"]) for each in (result, *result["lost"]))
        assert spent >= billed(call for call in seen.calls if call["task"] == number)
        total += spent
    assert total == Decimal(seen.ledger)


def test_every_task_has_one_result(seen):
    counts = Counter(line["status"] for line in seen.lines)
    print(f"\n{dict(counts)}, with {sum(len(line['lost']) for line in seen.lines)} lost attempts")
    assert sorted(line["number"] for line in seen.lines) == list(range(1, COUNT + 1))
    assert counts.keys() == {"ok", "budget", "revoked"}
    assert seen.status == 1


def test_every_finished_log_verifies(seen):
    ran = [line for line in seen.lines if line["returncode"] is not None]
    assert all(line["status"] == "revoked" for line in seen.lines if line not in ran)
    assert all(line["is_verified"] for line in ran)
    assert seen.checked == len(ran) > COUNT / 2


def test_each_task_that_is_ok_began_in_a_clean_fork(seen):
    for result in (line for line in seen.lines if line["status"] == "ok"):
        assert file_of(seen, result, "changes.patch").endswith(f"@@ -1 +1,2 @@\n start\n+{result['number']}\n")
        assert file_of(seen, result, "stdout") == f"done {result['number']}\n"
    assert (seen.top / "project/trail").read_text() == "start\n"


@pytest.mark.parametrize(("fault", "host"), [("kill", "b"), ("cut", "c")])
def test_a_lost_task_is_run_again_elsewhere_and_reported_with_its_cost(seen, fault, host):
    result = seen.results[seen.faults[fault]["task"]]
    assert result["lost"][0]["machine"] == host != result["machine"]
    assert Decimal(result["lost"][0]["spent"]) >= Decimal("0.006")
    assert result["is_verified"]


def test_a_host_that_is_cut_off_makes_no_call(seen):
    start, end = seen.faults["cut"]["at"] + 5, seen.faults["mend"]["at"]
    assert start < end
    assert not [call for call in seen.calls if call["host"] == "c" and start < call["at"] < end]


def test_work_goes_on_after_the_database_restarts(seen):
    assert billed(call for call in seen.calls if call["at"] > seen.faults["restart"]["at"]) > Decimal(seen.cents) / 400


def test_revoking_ends_running_tasks_within_a_second(seen):
    assert any(line["status"] == "revoked" and line["is_verified"] for line in seen.lines)
    assert max(call["at"] for call in seen.calls) < seen.faults["revoke"]["at"] + 1


def test_a_host_that_never_joined_runs_nothing(seen):
    assert {call["host"] for call in seen.calls} == {"a", "b", "c"}
    assert not list(seen.top.glob("stranger/state/runs/*"))


def test_the_hosts_that_are_left_keep_no_fork_or_checkout(seen):
    assert not [*seen.top.glob("[ac]/state/forks/*"), *seen.top.glob("[ac]/.cache/chio-checkouts/*")]
