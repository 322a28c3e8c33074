"""Real attempts, made here with no Ray, and what the caller believes of them."""

import os
import signal

import pytest
from msgspec.structs import replace

from chio_sandbox import Computer, InputError, Task
from chio_sandbox.store.store import Store
from chio_sandbox.tasks.attempting import carry_out
from chio_sandbox.tasks.keeping import ResultsDir
from chio_sandbox.tasks.messages import LOG, Assignment, Batch, Finished


def batch_of(grant):
    return Batch("batch", grant.id, False, None, 1, 3)


def test_only_the_whole_log_of_that_attempt_and_grant_is_believed(project, computer):
    grant, other = (computer.grant(to="solver", fleet=True) for _ in range(2))
    task = Task(project.workspace, ["sh", "-c", "echo new > file; exit 3"])
    attempt = carry_out(Assignment(batch_of(grant), task, "batch/1/1"), lambda attempt: True)
    log, places = attempt.files[LOG], (project.top / f"results{number}" for number in range(10))

    def result_of(attempt, grant=grant):
        return ResultsDir(next(places), batch_of(grant), grant, [task]).keep(Finished(0, [attempt], False), None, None)

    honest = result_of(replace(attempt, machine="elsewhere", run="another"))
    assert (honest.status, honest.returncode, honest.is_verified, honest.run) == ("failed", 3, True, attempt.run)
    assert honest.diff.endswith("+new\n")
    assert not computer.forks()
    strangers = Computer.open(project.workspace, state=project.top / "other-state").grant(to="solver", fleet=True)
    for doubted in (
        result_of(replace(attempt, files={LOG: log.replace(b'"status":3', b'"status":0')})),
        result_of(replace(attempt, files={LOG: b"".join(log.splitlines(True)[:-2])})),
        result_of(replace(attempt, files={})),
        result_of(replace(attempt, key="batch/2/2")),
        result_of(attempt, other),
        result_of(attempt, strangers),
    ):
        assert (doubted.status, doubted.returncode, doubted.is_verified) == ("unverified", None, False)


@pytest.mark.parametrize(("out", "said"), [("workspace/results", "tasks could read"), ("workspace", "exists already")])
def test_results_go_neither_into_a_project_nor_over_anything(project, computer, out, said):
    grant = computer.grant(to="solver", fleet=True)
    with pytest.raises(InputError, match=said):
        ResultsDir(project.top / out, batch_of(grant), grant, [Task(project.workspace, "true")])


def test_a_runners_home_does_not_last_from_one_attempt_to_the_next(project, computer):
    project.write("Makefile", "all: ; @ls ~; touch ~/left\n")
    task, kept_home = Task(project.workspace, runner="make"), ({"run": {"home": "agent"}}, "/")
    batch = replace(batch_of(computer.grant(to="solver", fleet=True)), settings=kept_home)
    for key in ("batch/1/1", "batch/1/2"):
        attempt = carry_out(Assignment(batch, task, key), lambda attempt: True)
        assert (attempt.outcome, attempt.files["stdout"], attempt.files["stderr"]) == ("ran", b"", b"")
    assert not computer.homes()


def test_a_node_that_lacks_the_grant_passes_the_task_on(project, computer):
    grant = Computer.open(project.workspace, state=project.top / "other-state").grant(to="solver", fleet=True)
    attempt = carry_out(Assignment(batch_of(grant), Task(project.workspace, "true"), "batch/1/1"), lambda attempt: True)
    assert (attempt.outcome, attempt.fork) == ("unfit", None)
    assert "lacks the grant" in attempt.reason


@pytest.mark.thorough
def test_a_task_that_outlives_a_killed_sub_worker_keeps_its_result(project, computer):
    grant, killed = computer.grant(to="solver", fleet=True, delegable=True), []
    task = Task(project.workspace, ["sh", "-c", r"chio-run -- sh -c 'ls; exec sleep 600'; printf '\377'"])

    def kill_the_sub_worker(attempt):
        with Store(computer._state) as store:
            for run in store.runs.subworkers_of(attempt.run) if attempt.run and not killed else ():
                if run.allowed:
                    killed.append(run.id)
                    os.kill(run.pid, signal.SIGKILL)
        return True

    attempt = carry_out(Assignment(batch_of(grant), task, "batch/1/1"), kill_the_sub_worker)
    kept = ResultsDir(project.top / "results", batch_of(grant), grant, [task, task])
    result = kept.keep(Finished(0, [attempt], False), None, None)
    assert (result.status, result.is_verified) == ("ok", True), result.reason
    kept.summarise([result])
    assert f"sub-worker {killed[0]} has no end" in project.read("../results/summary.html")
    cut = replace(attempt, files={LOG: b"".join(attempt.files[LOG].splitlines(True)[:-1])})
    assert kept.keep(Finished(1, [cut], False), None, None).status == "unverified"


def test_a_log_that_is_too_large_stays_on_its_node_and_the_work_comes_back(project, computer, monkeypatch):
    monkeypatch.setattr("chio_sandbox.tasks.attempting.MAX_LOG", 100)
    grant, task = computer.grant(to="solver", fleet=True), Task(project.workspace, "touch new")
    attempt = carry_out(Assignment(batch_of(grant), task, "batch/1/1"), lambda attempt: True)
    result = ResultsDir(None, batch_of(grant), grant, [task]).keep(Finished(0, [attempt], False), None, None)
    assert (result.status, result.reason, result.log) == ("unverified", "its log did not come back", None)
    assert f"chioctl verify --run {attempt.run}" in result.messages[-1]
    assert "b/new" in result.diff
