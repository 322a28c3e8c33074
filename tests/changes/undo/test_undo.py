"""`chioctl undo` puts back what a plain run found, and loses nothing itself."""

import os
import re
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support.forking import GIT, native, picture
from support.project import BACKEND, ok
from support.undoing import kept_files, paused, ran, refused, undone

LARGE = 300_000  # more than a run copies of its results
TREE = """
    mkdir -p src/deep/er empty closed; echo notes > notes.txt; echo a > src/a
    echo b > src/deep/b; echo c > src/deep/er/c
    ln -s notes.txt link; echo ro > ro; chmod 444 ro; echo x > closed/x; chmod 555 closed
    echo odd > "$(printf 'a \\351%%FF\\n')"
    echo twin > twin; ln twin src/twin; echo hidden > unreadable; chmod 200 unreadable; echo run > tool; chmod 755 tool
"""
SCRIPTS = {
    "moved to /tmp": "mv notes.txt src /tmp",
    "everything deleted": "chmod u+w closed; rm -rf ./*",
    "written": "echo 1 > notes.txt; echo 2 >> src/a; truncate -s 1 tool; echo 3 > unreadable; echo 4 > twin",
    "modes": "chmod 600 tool; chmod 700 src; chmod 644 ro; echo 1 > ro; chmod 644 unreadable",
    "renamed over": "mv src/a notes.txt; echo new > new; mv new tool; ln -sfn src link; mv -T src/deep empty",
    "a moved dir changed": "mv src lib; echo 1 > lib/a; rm lib/deep/b; mv lib/deep/er er; mkdir src; echo 2 > src/a",
    "kinds changed": "rm -r src notes.txt; mkdir notes.txt; echo 1 > notes.txt/in; ln -s /etc src; mkfifo pipe",
    "written through a new name": "ln ro other; chmod 644 other; echo 1 > other; ln notes.txt n; echo 2 > n",
    "failures": "set +e; rmdir src; mv -T empty src; rm -f closed/x; mv src lib; rmdir lib; mkdir -p a/b; rmdir a; :",
}


@pytest.mark.thorough
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_an_undo_can_itself_be_undone(ordinary_project, script):
    project = ordinary_project
    native(project, TREE)
    before = picture(project.workspace)
    ran(project, script)
    after = picture(project.workspace)
    assert after != before

    undo = undone(project)
    assert picture(project.workspace) == before
    undone(project, undo)
    assert picture(project.workspace) == {name: each for name, each in after.items() if name != "pipe"}


SHUFFLE = """
import ctypes, os, random, shutil, sys
for top in range(40):
    os.makedirs(f"t{top}", exist_ok=True)
    rng = random.Random(f"{sys.argv[1]} {top}")
    def path():
        known = [os.path.join(above, name) for above, dirs, files in os.walk(f"t{top}") for name in dirs + files]
        directories = [f"t{top}", *(each for each in known if os.path.isdir(each))]
        new = f"{rng.choice(sorted(directories))}/{rng.choice('abc')}"
        return rng.choice(sorted(known)) if known and rng.random() < 0.6 else new
    def write(mode):
        with open(path(), mode) as file:
            file.write(f"{rng.random()}\\n")
    adding = [lambda: write("w"), lambda: write("a"), lambda: os.mkdir(path()), lambda: os.symlink("/none/x", path())]
    others = [
        lambda: os.unlink(path()), lambda: os.rmdir(path()), lambda: shutil.rmtree(path()),
        lambda: os.link(path(), path()),
        lambda: os.chmod(path(), rng.choice((0o700, 0o755))), lambda: os.truncate(path(), 3),
        lambda: ctypes.CDLL(None).renameat2(-100, path().encode(), -100, path().encode(), 2),
        *[lambda: os.rename(path(), path())] * 5,
    ]
    for _ in range(25):
        try:
            rng.choice(adding if sys.argv[1] == "start" else adding + others)()
        except OSError:
            pass
"""


@pytest.mark.thorough
def test_random_runs_are_undone_one_after_another(each_user):
    project, pictures = each_user, []
    ok(project.native(sys.executable, "-c", SHUFFLE, "start"))
    for seed in ("one", "two"):
        pictures.append(picture(project.workspace))
        ok(project.run("--", sys.executable, "-c", SHUFFLE, seed))
    for expected in reversed(pictures):
        assert picture(project.workspace) != expected
        undone(project)
        assert picture(project.workspace) == expected


def test_large_files_are_known_again_after_a_later_run_is_undone(project):
    project.write("data", b"0" * LARGE)
    ran(project, "echo 1 >> data")
    ran(project, "echo 2 >> data")
    undone(project)
    undone(project)
    assert project.read("data") == "0" * LARGE
    assert "has a change to undo" in refused(project, status=2)


@pytest.mark.thorough
def test_the_default_is_the_latest_run_that_changed_something(project):
    for name in ("one", "two", "sub/three"):
        project.write(name, name)
    native(project, f"{GIT} init -q")
    ran(project, "rm one")
    ran(project, "rm two sub/three")
    ran(project, "echo scratch > scratch; rm scratch; : >> two; rm two; touch sub")

    ok(project.ctl("undo", "../one", cwd=project.workspace / "sub"))
    ok(project.ctl("undo", "three", cwd=project.workspace / "sub"))
    assert (project.read("one"), project.read("sub/three")) == ("one", "sub/three")
    assert not (project.workspace / "two").exists()
    undone(project)
    assert project.read("two") == "two"


def test_the_summary_names_undo_only_for_deleted_files_of_the_users(project):
    project.write("a"), project.write("b"), project.write("c")
    assert "undo" not in ok(project.sh("echo > own; rm own; mv a moved; echo > new; mv new b")).stderr
    assert "deleted 2 files of yours; to go back: chioctl undo " in ok(project.sh("rm b c")).stderr
    assert ok(project.sh("rm moved", "-q")).stderr == ""


@pytest.mark.thorough
@pytest.mark.parametrize("size", [10, LARGE])
def test_forcing_an_undo_past_later_work_keeps_that_work(project, size):
    project.write("edited", b"0" * size), project.write("deleted", "old")
    before = picture(project.workspace)
    ran(project, "echo run >> edited; rm deleted; echo run > made")
    native(project, "echo mine >> edited; echo mine > deleted; echo mine > made")
    mine = picture(project.workspace)

    said = refused(project)
    assert all(each in said for each in ("edited (changed)", "deleted (created)", "made (changed)", "--force"))
    assert "nothing was undone" in said
    undo = undone(project, "--force")
    assert picture(project.workspace) == before
    undone(project, undo)
    assert picture(project.workspace) == mine


def test_what_the_user_saves_during_the_run_is_not_lost(project):
    project.write("both", "first\n")
    with paused(project, "echo run > both; echo run > last; pause; echo again > both") as run:
        assert "is still going" in refused(project, status=2)
        native(project, "echo mine > both; echo mine > last")
        run.communicate("\n")

    said = refused(project)
    assert "both (changed)" in said and "last (changed)" in said
    with open(said.split("that one is in ")[1].splitlines()[0]) as saved:
        assert saved.read() == "mine\n"


def test_what_the_user_saves_in_place_of_a_deleted_file_is_not_taken_for_the_original(project):
    project.write("out/again", "first\n"), project.write("out/rebuilt"), project.write("out/gone")
    with paused(project, "rm out/again; pause; mv out/again moved; rm -r out; mkdir out; echo > out/rebuilt") as run:
        native(project, "echo mine > out/again")
        assert "deleted 2 files of yours" in run.communicate("\n")[1]
    assert {file.read_text() for file in kept_files(project)} >= {"first\n", "mine\n"}
    undone(project, "--force")
    assert project.read("out/again") == "first\n"


def test_a_file_that_is_open_elsewhere_is_copied_not_linked(project):
    with project.write("log", "early\n").open("a") as log:
        ran(project, "rm log")
        log.write("late\n")
    undone(project)
    assert project.read("log") == "early\n"


def test_a_worker_can_not_change_an_original_through_a_descriptor(project):
    project.write("file", "original")
    source = "import os; fd = os.open('file', os.O_PATH); os.unlink('file'); open(f'/proc/self/fd/{fd}', 'w')"
    # On the seccomp back end that descriptor is an open file, so undo keeps a copy, and the write is to a deleted one.
    assert ("PermissionError" in project.python(source).stderr) == (BACKEND == "namespaces")
    undone(project)
    assert project.read("file") == "original"


def test_a_killed_supervisor_loses_nothing(project):
    native(project, TREE)
    before = picture(project.workspace)
    script = "rm notes.txt; echo new > tool; echo new > new; mv src lib; rm lib/a; exec 3> still-open; pause"
    with paused(project, script) as run:
        run.kill()
    undone(project)
    assert picture(project.workspace) == before


def test_undo_copies_no_more_than_it_must(project):
    inodes = {project.write(f"big/{name}", b"0" * LARGE).stat().st_ino for name in "abc"}
    run = ran(project, "mv big moved; cp -r moved own; rm -r own; chmod 600 moved/a; touch -h moved/b")
    assert kept_files(project, run) == []
    run = ran(project, "rm -r moved")
    assert {file.stat().st_ino for file in kept_files(project, run)} == inodes


def test_sub_workers_go_with_their_coordinator(project):
    native(project, "mkdir src; echo a > src/a; echo b > src/b; echo c > c")
    before = picture(project.workspace)
    script = """
        mv src lib; echo lead > made
        chio-run --delegable -- sh -c 'echo 1 >> lib/a; echo 1 >> made; chio-run -- rm lib/b c'
        echo 2 >> lib/a; echo 2 >> made
    """
    result = ok(project.sh(script, "--delegable"))
    assert "deleted 2 files" in result.stderr
    worker = result.stderr.split("sub-worker ")[1].split("(run ")[1].split(")")[0]
    assert "coordinator" in refused(project, worker, status=2)
    undone(project)
    assert picture(project.workspace) == before


@pytest.mark.thorough
@pytest.mark.parametrize("flags", [(), ("--fork",)])
def test_paths_outside_the_workspace_are_undone_with_it(project, flags):
    inside, data, single = (project.write(name, "old") for name in ("file", "../data/file", "../alone/file"))
    ran(project, f"rm file {data}; echo new > {single}", "-w", data.parent, "-w", single, *flags)
    data.write_text("mine")
    assert "file (created)" in refused(project)
    assert single.read_text() == "new\n"
    data.unlink()
    assert "restored ../data/file" in ok(project.ctl("undo")).stdout
    assert [file.read_text() for file in (inside, data, single)] == ["old"] * 3


def test_a_failure_under_one_root_takes_the_others_back(ordinary_project):
    project = ordinary_project
    first, last = project.write("../a/file", "old"), project.write("file", "old")
    ran(
        project,
        f"echo new > {first}; echo new > file; mkdir hooks; echo '#!/bin/sh' > hooks/pre-commit",
        "-w",
        first.parent,
    )
    ran(project, f"echo newer > {first}; rm hooks/pre-commit", "-w", first.parent)
    native(project, f"{GIT} init -q; git config core.hooksPath hooks")

    assert "hooks/pre-commit" in refused(project)
    assert (first.read_text(), last.read_text()) == ("newer\n", "new\n")
    undone(project, "--no-guard", "host-executed")
    assert first.read_text() == "new\n" and (project.workspace / "hooks/pre-commit").exists()


def test_undo_goes_through_no_link(project):
    project.write("directory/file", "old"), (outside := project.top / "outside").mkdir()
    ran(project, "rm directory/file")
    native(project, f"rmdir directory; ln -s {outside} directory")
    assert "directory (replaced)" in refused(project, "--force")
    assert os.listdir(outside) == []


def test_undoing_commits_leaves_their_objects(project):
    project.write("file", "old\n")
    native(
        project, f"{GIT} init -q; git add .; {GIT} commit -qm first; git branch unpushed; echo s > file; {GIT} stash -q"
    )
    state = "git for-each-ref; git status --porcelain; git stash list"
    before = native(project, state)
    ran(project, f"echo new > file; {GIT} commit -qam second; git branch -qD unpushed; git stash drop -q")
    second = native(project, "git status -s; touch file; git status -s; git rev-parse HEAD").strip()

    undone(project)
    assert native(project, state) == before
    assert native(project, f"git fsck --no-dangling 2>&1; git show {second}:file") == "new\n"


def test_undo_never_loses_a_repository(project):
    commit = f"{GIT} init -q; echo a > a; git add a; {GIT} commit -qm ${{PWD##*/}}"  # so that no two are the same
    native(project, f"for name in deleted moved; do mkdir $name; (cd $name; {commit}); done")
    before = picture(project.workspace)
    ran(project, f"rm -rf deleted; mv moved elsewhere; mkdir new; cd new; {commit}", "--no-guard", "host-executed")

    assert "never deletes commits: new/.git" in ok(project.ctl("undo")).stderr
    assert native(project, "cd new; ls -A; git show HEAD:a; cd ..; rm -rf new") == ".git\na\n"
    assert picture(project.workspace) == before


def test_no_failed_removal_or_closed_directory_hides_a_file(ordinary_project):
    project = ordinary_project
    run = ran(project, "mkdir d; echo hidden > d/f; chmod 555 d; rm -f d/f || :; chmod 0 d")
    assert "chmod u+rx" in project.ctl("diff", run).stderr
    native(project, "chmod u+rx d")
    assert "+hidden" in ok(project.ctl("diff", run)).stdout
    undone(project)
    assert os.listdir(project.workspace) == []


@pytest.mark.thorough
def test_a_copy_is_dropped_only_if_nothing_was_written(project):
    for name in ("opened", "disguised"):
        project.write(name, b"0" * LARGE)
    time.sleep(2.1)  # a younger file could change with no new ctime
    disguise = "touch -r disguised /tmp/t; printf 1 | dd of=disguised conv=notrunc; touch -r /tmp/t disguised"
    run = ran(project, f": >> opened; {disguise}")
    assert len(kept_files(project, run)) == 1
    undone(project)
    assert project.read("opened") == project.read("disguised") == "0" * LARGE


def test_a_deleted_directory_named_by_a_date_is_not_taken_for_a_run(project):
    day = time.strftime("%Y%m%d", time.gmtime())
    project.write(f"{day}/file"), project.write("other")
    ran(project, f"rm -r {day} other")
    undone(project, day)
    assert os.listdir(project.workspace) == [day]


def test_the_project_is_found_from_inside_whatever_marks_it(project):
    project.write("sub/file", "old")
    native(project, f"{GIT} init -q")
    ran(project, "rm sub/file")
    native(project, "rm -rf .git")
    ok(project.ctl("undo", cwd=project.workspace / "sub"))
    assert project.read("sub/file") == "old"


@pytest.mark.parametrize("steps", [1, 3])
def test_an_undo_that_is_killed_is_made_whole_by_the_next(project, steps):
    native(project, TREE)
    before = picture(project.workspace)
    ran(project, "mv src lib; echo new > notes.txt; rm tool")
    source = f"""if True:
        import itertools, os
        from chio_sandbox.cli.ctl import main
        from chio_sandbox.changes.apply import steps
        calls = itertools.count(1)
        steps.make = lambda *given, real=steps.make: (real(*given), next(calls) == {steps} and os.kill(os.getpid(), 9))
        main()
    """
    assert project.native(sys.executable, "-c", source, "undo").returncode == -9
    undone(project)
    assert picture(project.workspace) == before


def test_a_state_directory_on_another_file_system_gets_copies(project):
    native(project, TREE)
    before = picture(project.workspace)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as state:
        assert os.stat(state).st_dev != project.workspace.stat().st_dev
        project.env["CHIO_HOME"] = state
        ran(project, "rm -r src notes.txt link")
        undone(project)
    assert picture(project.workspace) == before


def test_bad_input_is_explained(project):
    assert "has a change to undo" in refused(project, status=2)
    assert "nothing has run yet" in refused(project, "0123abcd", status=2)
    idle, busy = ran(project, "true"), ran(project, "echo > made")
    assert "it changed no file" in refused(project, idle, status=2)
    assert "no change at other" in refused(project, busy, "other", status=2)
    assert "there is no run" in refused(project, "0123abcd", status=2)
    result = project.sh("true", env={"CHIO_UNDO_SIZE": "lots"})
    assert result.returncode == 125 and "CHIO_UNDO_SIZE: 'lots' is not a size" in result.stderr


def test_what_the_user_builds_in_a_directory_that_the_run_had_deleted_comes_back(project):
    project.write("out/old", "old\n")
    with paused(project, "rm -r out; pause; rm -r out") as run:
        native(project, "mkdir -p out/deep out/empty; echo mine > out/deep/new; ln -s deep/new out/link")
        run.communicate("\n")
    undone(project)
    assert (project.read("out/old"), project.read("out/link")) == ("old\n", "mine\n")
    assert (project.workspace / "out/empty").is_dir()


def test_what_the_user_builds_in_place_of_a_deleted_file_is_kept_and_the_file_comes_back(project):
    project.write("out", "old\n")
    own = "mkdir own; ln -s a own/one; ln -s b own/two; mv own/two own/three; touch -h own/one"
    with paused(project, f"rm out; {own}; pause; rm -r out own") as run:
        native(project, "mkdir -p out/deep; echo mine > out/deep/new; ln -s deep/new out/link; ln -s ../out own/link")
        run.communicate("\n")
    notes = re.findall(r"a version of (\S+) .* is in (.*)", ok(project.ctl("undo")).stderr)
    kept = {name: os.readlink(copy) if os.path.islink(copy) else Path(copy).read_text() for name, copy in notes}
    assert kept == {"out/deep/new": "mine\n", "out/link": "deep/new", "own/link": "../out"}
    assert (os.listdir(project.workspace), project.read("out")) == (["out"], "old\n")


def test_a_symlink_that_the_user_points_elsewhere_during_the_run_is_not_taken_for_the_runs(project):
    with paused(project, "ln -s theirs link; pause") as run:
        native(project, "ln -sfn mine link")
        run.communicate("\n")
    assert "link (replaced)" in refused(project)
    assert os.readlink(project.workspace / "link") == "mine"


def test_the_users_symlinks_come_back_however_the_run_handled_them(project):
    native(project, "mkdir d; for name in moved touched twin d/inside; do ln -s nowhere $name; done")
    before = picture(project.workspace)
    ok(project.run("--", "sh", "-c", "mv moved there; touch -h touched; ln -P twin other; mv d e"))
    undone(project)
    assert picture(project.workspace) == before
