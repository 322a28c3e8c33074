"""Real attempts, made here with no Ray, and what the caller believes of them."""

import pytest
from msgspec.structs import replace

from chio_sandbox import Computer, InputError, Task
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
