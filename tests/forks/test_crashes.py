"""An apply that is killed, or fails, leaves the project as it was or as the fork has it."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest

from chio_sandbox import ChioError
from chio_sandbox.sdk import forks
from chio_sandbox.sdk.forks import journal, steps
from support.forking import forked, native, picture, state_of
from support.project import ok

CRASHER = Path(__file__).parents[1] / "support/crashing_apply.py"
MAKING = """
    mkdir -p moved/deep to-file locked mode; chmod 750 moved
    for name in edited deleted to-folder moved/deep/file to-file/file locked/file; do echo $name > $name; done
    ln -s edited link; chmod 555 locked moved/deep
"""
CHANGING = """
    echo new >> edited; rm -r deleted to-folder to-file; mkdir to-folder; touch to-folder/file to-file
    mv moved there; ln -sf nowhere link; echo new > locked/file; chmod 700 mode
"""


def prepare(project):
    native(project, MAKING)
    shutil.copytree(project.workspace, project.top / "wanted", symlinks=True)
    native(project, CHANGING, cwd=project.top / "wanted")
    return forked(project, CHANGING), picture(project.top / "wanted")


def kill_apply(project, when):
    source = f"""
        import os
        from chio_sandbox.sdk import forks
        from chio_sandbox.sdk.forks import journal, steps
        {when} = lambda *arguments, real={when}: (real(*arguments), os.kill(os.getpid(), 9))
        forks.apply(*forks.choose(None, os.environ))
    """
    assert project.native(sys.executable, "-c", "if True:" + source).returncode == -9


@pytest.mark.parametrize("staging", ["state", "project"])
def test_killed_at_every_step(ordinary_project, staging):
    _, wanted = prepare(ordinary_project)

    kills = int(ok(ordinary_project.native(sys.executable, CRASHER, staging)).stdout)

    assert kills > 30
    assert picture(ordinary_project.workspace) == wanted


def test_the_next_command_settles_an_interrupted_apply_and_keeps_the_users_edit(project):
    project.write("a", "old\n")
    project.write("b", "old\n")
    fork = forked(project, "echo fork | tee a b")

    kill_apply(project, "steps.make")
    assert (project.read("a"), project.read("b")) == ("fork\n", "old\n")
    assert f"run 'chioctl apply {fork}' again" in project.sh("true", "--in-fork", fork).stderr
    assert "is now undone" in ok(project.ctl("forks")).stderr and project.read("a") == "old\n"

    kill_apply(project, "steps.make")
    project.write("a", "the user's\n")
    ok(project.ctl("discard", fork))
    assert {name: project.read(name) for name in os.listdir(project.workspace)} == {
        "a": "the user's\n",
        "a.before-apply": "old\n",
        "b": "old\n",
    }


def test_applying_again_after_the_commit_applies_no_other_fork(project):
    earlier = forked(project, "touch earlier")
    forked(project, "touch later")

    kill_apply(project, "journal.carry_out")

    assert "is now finished" in ok(project.ctl("apply")).stderr
    assert os.listdir(project.workspace) == ["later"]
    assert [fork.id for fork in forks.overviews(state_of(project))] == [earlier]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_failure_is_undone_at_once(project, monkeypatch, can_exchange):
    fork, wanted = prepare(project)
    before, make = picture(project.workspace), steps.make

    def fail_late(step, *folders):
        if step.path == "to-folder/file":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), step.path)
        make(step, *folders)

    monkeypatch.setattr(journal, "_can_exchange", lambda staging: can_exchange)
    with monkeypatch.context() as patched, pytest.raises(ChioError, match="to-folder/file: No space left"):
        patched.setattr(steps, "make", fail_late)
        forks.apply(state_of(project), fork)

    assert picture(project.workspace) == before
    forks.apply(state_of(project), fork)
    assert picture(project.workspace) == wanted
