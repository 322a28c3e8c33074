"""Installed environments and byte code: they work inside and in the next run, and the host's stay as they are."""

import os
import sys

import pytest

from support.attempts import attempt, on_host
from support.project import ok
from support.quarantining import files_in, held_back

PYTHON = os.path.realpath(sys.executable)
SITE = "lib/python{}.{}/site-packages".format(*sys.version_info)


@pytest.fixture
def with_virtualenv(each_user):
    on_host(each_user, f"{PYTHON} -m venv --without-pip env; echo 'X = 1' > env/{SITE}/old.py")
    return each_user


def test_an_existing_virtualenv_takes_changes_that_only_runs_see(with_virtualenv):
    project, before = with_virtualenv, files_in(with_virtualenv.workspace)
    commands = [
        f"echo 'Y = 2' > env/{SITE}/new.py; echo 'import new' > env/{SITE}/a.pth; touch env/bin/ls",
        f"env/bin/python -c 'import old'; rm env/{SITE}/old.py; chmod 700 env/bin; echo >> env/bin/activate",
    ]
    run = attempt(project, commands, "--fail-on-deny")

    assert files_in(project.workspace) == before
    assert held_back(run) == ["env"]
    assert "chioctl diff quarantine && chioctl apply quarantine" in run.stderr
    later = attempt(project, ["env/bin/python -c 'import new'; ! env/bin/python -c 'import old'; ls env/bin/ls"])
    assert held_back(later) == []


@pytest.mark.thorough
@pytest.mark.parametrize("name", [".venv", "tools/py3"])
def test_a_new_virtualenv_is_not_on_the_host_at_all(each_user, name):
    run = attempt(each_user, [f"{PYTHON} -m venv --without-pip {name}; {name}/bin/python -c pass"], "--fail-on-deny")

    assert list(files_in(each_user.workspace)) == ([] if name == ".venv" else ["tools"])
    assert held_back(run) == [name]
    attempt(each_user, [f"{name}/bin/python -c pass; mv {name} moved; test -L moved/bin/python; rm -r moved"])
    assert held_back(attempt(each_user, [f"test ! -e {name}; test ! -e moved"])) == []


def test_files_written_before_a_directory_becomes_an_environment_are_held(project):
    commands = ["mkdir -p c/bin; exec 3> c/bin/ls; echo one >&3; mkdir c/conda-meta; echo two >&3; grep two c/bin/ls"]

    assert held_back(attempt(project, commands)) == ["c"]
    assert files_in(project.workspace) == {}


def test_taking_the_mark_away_does_not_open_the_users_environment(with_virtualenv):
    before = files_in(with_virtualenv.workspace)

    attempt(with_virtualenv, ["rm env/pyvenv.cfg; touch env/bin/ls env/other; mv env/bin env/nib; rm -r env"])

    assert files_in(with_virtualenv.workspace) == before
    attempt(with_virtualenv, ['test ! -e env; mkdir env; test -z "$(ls env)"'])


def test_a_virtualenv_at_the_projects_top_leaves_the_sources_alone(project):
    on_host(project, f"{PYTHON} -m venv --without-pip .")

    assert held_back(attempt(project, ["touch bin/ls app.py; mkdir src; touch src/a.py"])) == ["bin"]
    on_host(project, "test ! -e bin/ls; ls app.py src/a.py")


def test_byte_code_is_kept_silently_for_later_runs(each_user):
    each_user.write("pkg/mod.py", "X = 1")

    run = attempt(each_user, [f"{PYTHON} -c 'import pkg.mod'"], "--fail-on-deny")

    assert sorted(files_in(each_user.workspace)) == ["pkg", "pkg/mod.py"]
    assert held_back(run) == []
    attempt(each_user, ["ls pkg/__pycache__/mod.*.pyc"])
    on_host(each_user, "rm -r pkg")
    attempt(each_user, ['test ! -e pkg; test -z "$(ls)"; mkdir pkg; test -z "$(ls pkg)"'])


def test_writing_what_was_there_leaves_nothing_in_quarantine(project):
    project.write("node_modules/a/index.js", "one\n")
    on_host(project, "mkdir node_modules/.bin; ln -s ../a/index.js node_modules/.bin/a")
    again = (
        "mkdir -p node_modules/{a,.bin}; echo one > node_modules/a/index.js; ln -s ../a/index.js node_modules/.bin/a"
    )

    assert held_back(attempt(project, [f"rm -r node_modules; {again}"])) == []

    project.write("node_modules/a/index.js", "two\n")
    assert "you have changed" not in attempt(project, ["grep two node_modules/.bin/a"]).stderr


def test_a_removed_environment_comes_back_once_the_user_edits_a_file_deep_in_it(project):
    project.write("node_modules/a/lib/index.js", "one\n")
    attempt(project, ["rm -r node_modules"])
    attempt(project, ["! test -e node_modules"])

    project.write("node_modules/a/lib/index.js", "longer\n")

    assert "you have changed node_modules" in attempt(project, ["grep longer node_modules/a/lib/index.js"]).stderr


@pytest.mark.thorough
@pytest.mark.parametrize(
    "by_the_user",
    [
        f"echo 'X = 3' > env/{SITE}/old.py",
        f"echo 'Y = 3' > env/{SITE}/new.py",
        f"mkdir env/{SITE}/another",
        f"rm env/{SITE}/old.py",
        "rm -r env",
    ],
)
def test_a_change_of_the_hosts_is_never_mixed_in(project, by_the_user):
    on_host(project, f"{PYTHON} -m venv --without-pip env; echo 'X = 1' > env/{SITE}/old.py")
    attempt(project, [f"echo WORKERS | tee env/{SITE}/old.py env/{SITE}/new.py env/bin/tool mise.toml"])
    on_host(project, by_the_user)

    run = attempt(project, ["! grep -rs WORKERS env; grep WORKERS mise.toml"])

    notice = next(line for line in run.stderr.splitlines() if "you have changed env since a run did" in line)
    assert on_host(project, f"cat {notice.split()[-1]}/bin/tool") == "WORKERS\n"
    assert "you have changed" not in attempt(project, ["true"]).stderr


def test_using_an_environment_outside_is_no_change(project):
    on_host(project, f"{PYTHON} -m venv --without-pip env; echo 'X = 1' > env/{SITE}/old.py")
    attempt(project, [f"touch env/{SITE}/new.py; env/bin/python -c 'import old, new'"])
    on_host(project, "env/bin/python -c 'import old'")

    assert "you have changed" not in attempt(project, ["env/bin/python -c 'import old, new'"]).stderr


def test_runs_that_share_a_quarantine_are_told_of_a_mix(project):
    project.write("node_modules/a", "users")
    source = """
        import os, sys
        open("node_modules/a", "w").close()
        print("ready")
        sys.stdin.readline()
        print(sorted(os.listdir("node_modules")))
    """
    with project.start_python(source) as worker:
        assert worker.stdout.readline() == "ready\n"
        project.write("node_modules/a", "users, changed")
        second = ok(project.sh("test ! -s node_modules/a && touch node_modules/b"))
        worker.stdin.close()
        assert worker.stdout.readline() == "['a', 'b']\n"
        assert worker.wait() == 0
    assert "you have changed node_modules since a run did, and this run sees a mix" in second.stderr
