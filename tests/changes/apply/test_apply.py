"""Apply makes all of a fork's changes or none, and loses nothing of the user's."""

import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from chio_sandbox import ChioError, ForkConflict
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.git import git_files
from chio_sandbox.store import forks as stored
from support.forking import GIT, forked, inside, native, picture, state_of
from support.project import ok

# In a directory of its own that holds `file` and `dir/inner`: what the fork does, what the user then does, and the
# path and reason of the conflict.
CONFLICTS = [
    ("echo fork > file", "echo user > file", "file", "changed"),
    ("echo fork > file", "cp -p file t; printf 'OLD\\n' > file; touch -r t file; rm t", "file", "changed"),
    ("echo fork > file", "chmod +x file", "file", "changed"),
    ("echo fork > file", "rm file", "file", "deleted"),
    ("echo fork > file", "rm file; ln -s ../../outside/inner file", "file", "replaced"),
    ("chmod +x file", "echo user > file", "file", "changed"),
    ("rm file", "echo user > file", "file", "changed"),
    ("mv file other", "echo user > file", "file", "changed"),
    ("echo fork > new", "echo user > new", "new", "created"),
    ("echo fork > new", "mkdir new", "new", "created"),
    ("mkdir new; echo fork > new/inner", "ln -s ../../outside new", "new", "created"),
    ("echo fork > dir/new", "rm -r dir", "dir", "deleted"),
    ("echo fork > dir/new", "rm -r dir; ln -s ../../outside dir", "dir", "replaced"),
    ("echo fork > dir/inner", "rm -r dir; ln -s ../../outside dir", "dir", "replaced"),
    ("rm -r dir", "rm -r dir; ln -s ../../outside dir", "dir", "replaced"),
    ("rm -r dir", "echo user > dir/new", "dir/new", "created in a directory that is to go"),
    ("mv dir moved", "mkdir dir/new", "dir/new", "created in a directory that is to go"),
    ("mv dir moved", "echo user > dir/inner", "dir/inner", "changed"),
    ("chmod 700 dir", "chmod 750 dir", "dir", "changed"),
]
# Likewise, with a test of the result.
AGREEMENTS = [
    ("echo fork > file", "touch file", "grep -q fork file"),
    ("echo fork > file", "cp file t; mv t file", "grep -q fork file"),
    ("echo same > file", "echo same > file", "grep -q same file"),
    ("touch file", "echo user > file", "grep -q user file"),
    ("echo fork > file; echo old > file", "echo user > file", "grep -q user file"),
    ("rm file", "rm file", "test ! -e file"),
    ("echo fork > file", "echo user > dir/inner", "grep -q fork file; grep -q user dir/inner"),
    ("echo fork > dir/a", "echo user > dir/b; chmod 700 dir", "cat dir/a dir/b; test $(stat -c %a dir) = 700"),
    ("mkdir new; touch new/a", "mkdir new; touch new/b", "cat new/a new/b"),
    ("rm -r dir; mkdir dir", "echo user > dir/new", "test ! -e dir/inner; cat dir/new"),
    ("mv dir moved", "mkdir dir/__pycache__; touch dir/__pycache__/x.pyc", "test ! -e dir; cat moved/inner"),
    ("mkdir __pycache__; touch __pycache__/x.pyc", "true", "test ! -e __pycache__"),
    ("mkdir empty; mkfifo pipe; chmod 600 file", "true", "test -d empty -a ! -e pipe -a $(stat -c %a file) = 600"),
]


def in_each_dir(scripts):
    return "\n".join(f"(cd {number}; {script})" for number, script in enumerate(scripts))


def diverge(project, cases):
    project.write("../outside/inner", "old\n")
    for number in range(len(cases)):
        project.write(f"{number}/file", "old\n")
        project.write(f"{number}/dir/inner", "old\n")
    fork = forked(project, in_each_dir(case[0] for case in cases))
    native(project, in_each_dir(case[1] for case in cases))
    return fork


@pytest.mark.thorough
def test_each_conflict_is_named_before_anything_changes(project):
    fork = diverge(project, CONFLICTS)
    before = [picture(project.top / name, exact=True) for name in ("workspace", "outside")]

    with pytest.raises(ForkConflict) as raised:
        fork_commands.apply(state_of(project), fork)
    refused, forced = project.ctl("apply"), project.ctl("apply", "--force")

    assert raised.value.reasons == {f"{number}/{path}": why for number, (*_, path, why) in enumerate(CONFLICTS)}
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "0/file (changed)" in refused.stderr
    assert forced.returncode == 1, "no flag removes a directory of the user's, or goes through a link"
    assert [picture(project.top / name, exact=True) for name in ("workspace", "outside")] == before
    assert fork_commands.changes(state_of(project), fork)


def test_what_does_not_clash_is_no_conflict(ordinary_project):
    diverge(ordinary_project, AGREEMENTS)

    ok(ordinary_project.ctl("apply"))

    native(ordinary_project, in_each_dir(case[2] for case in AGREEMENTS))
    assert os.listdir(ordinary_project.state / "forks") == ["apply.lock"]


def test_force_overwrites_files_without_following_a_symlink(project):
    cases = [CONFLICTS[number] for number in (0, 3, 4, 8, 10, 11)]
    diverge(project, cases)

    ok(project.ctl("apply", "--force"))

    written = ["0/file", "1/file", "2/file", "3/new", "4/new/inner", "5/dir/new"]
    assert {project.read(name) for name in written} == {"fork\n"}
    assert project.read("../outside/inner") == "old\n"


def test_force_is_not_advised_where_it_cannot_help(project):
    directory = project.write("directory/file", "old\n").parent
    fork = forked(project, "echo fork > directory/new")
    directory.rename(project.top / "moved")
    directory.symlink_to(project.top / "moved")

    for force in (False, True):
        with pytest.raises(ForkConflict, match="move aside") as caught:
            fork_commands.apply(state_of(project), fork, force=force)
        assert "--force" not in str(caught.value)


def test_an_edit_made_the_instant_after_forking_is_a_conflict(project):
    file = project.write("file", "old\n")
    fork = stored.create(state_of(project), str(project.workspace))
    file.write_text("user\n")
    inside(project, "echo fork > file")

    with pytest.raises(ForkConflict, match="changed before the fork wrote to it"):
        fork_commands.apply(state_of(project), fork)


def test_an_edit_made_during_the_apply_is_not_lost(project):
    for name in "abc":
        project.write(name, "old\n")
    fork = forked(project, "echo fork | tee a b c")

    def interfere(done, total):
        if done == total - 1:
            project.write("c", "the user's\n")

    with pytest.raises(ForkConflict, match="just now"):
        fork_commands.apply(state_of(project), fork, interfere)
    assert [project.read(name) for name in "abc"] == ["old\n", "old\n", "the user's\n"]


def test_of_forks_applied_at_once_from_threads_only_one_gets_the_file(project):
    project.write("file", "old\n")
    made = [forked(project, f"echo {number} > file; touch {number}") for number in range(3)]

    with ThreadPoolExecutor() as pool:
        attempts = [pool.submit(fork_commands.apply, state_of(project), fork) for fork in made]

    (winner,) = [number for number, attempt in enumerate(attempts) if not attempt.exception()]
    assert sum(isinstance(attempt.exception(), ForkConflict) for attempt in attempts) == 2
    assert sorted(os.listdir(project.workspace)) == [str(winner), "file"] and project.read("file") == f"{winner}\n"


def test_apply_drops_set_id_bits(project):
    """It also leaves a changed file's other hard links alone."""
    project.write("tool", "#!/bin/sh\n", 0o6755)
    os.link(project.write("linked", "old\n"), project.top / "cache")

    fork_commands.apply(state_of(project), forked(project, "mv tool moved; chmod +x linked; echo new > linked"))

    assert stat.S_IMODE((project.workspace / "moved").stat().st_mode) == 0o755
    assert project.read("../cache") == "old\n" and not os.access(project.top / "cache", os.X_OK)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("in_fork", "meanwhile", "named"),
    [
        ("mkdir tools; echo x > tools/pre-commit", "git config core.hooksPath tools", "tools"),
        ("echo x > setup.sh", "ln -s setup.sh .envrc", "setup.sh"),
        (
            "mkdir -p d/hooks; echo x > d/hooks/post-update",
            "git init -q --bare d",
            "d/hooks/post-update",
        ),
        ("mkdir -p tool/bin; echo x > tool/bin/ls", "mkdir tool; touch tool/pyvenv.cfg", "tool/bin/ls"),
    ],
)
def test_what_the_host_would_now_run_is_not_planted(project, in_fork, meanwhile, named):
    native(project, f"{GIT} init -q")
    fork = forked(project, in_fork)
    native(project, meanwhile)

    fork_commands.apply(state_of(project), fork)

    assert not (project.workspace / named).exists()
    ok(project.sh(f"test -e {named}"))


def test_a_forks_repository_is_not_merged_into_the_users_new_directory(project):
    fork = forked(project, "git init -q --bare d")
    project.write("d/hooks/update", "x")

    fork_commands.apply(state_of(project), fork)

    assert os.listdir(project.workspace / "d") == ["hooks"]
    assert "you have changed d since a run did" in ok(project.sh("test ! -e d/HEAD")).stderr


def test_files_can_be_taken_alone_when_commits_on_both_sides_conflict(project):
    project.write("file", "old\n")
    native(project, f"{GIT} init -q; git add .; {GIT} commit -qm first")
    fork = forked(project, f"echo fork > file; {GIT} commit -qam theirs; touch .git/index.lock")
    native(project, f"touch other; git add other; {GIT} commit -qm mine")

    refused = project.ctl("apply", "--force")
    assert refused.returncode == 1 and ".git/refs/heads/main" in refused.stderr and "--no-git" in refused.stderr
    assert f"chioctl discard {fork}" in ok(project.ctl("apply", "--no-git")).stderr

    assert native(project, "git status --porcelain; git log --format=%s") == " M file\nmine\nfirst\n"
    assert inside(project, "git log --format=%s") == "theirs\nfirst\n"


@pytest.mark.parametrize("options", ["", "--object-format=sha256"])
@pytest.mark.parametrize("version", [2, 4])
def test_an_index_differs_by_what_is_staged_alone(project, options, version):
    def staged_after(script):
        native(project, script)
        return git_files._staged((project.workspace / ".git/index").read_bytes())

    first = staged_after(
        f"{GIT} init -q {options}; echo > a; echo > ab; git add .; git update-index --index-version {version}"
    )

    assert first and staged_after("touch -d 2001-01-01 a; git status; git write-tree") == first
    assert staged_after("chmod +x ab; git add .") != first


@pytest.mark.thorough
def test_chioctl_manages_several_forks(ordinary_project):
    assert "no fork" in ordinary_project.ctl("diff").stderr
    ordinary_project.write("sub/file")
    native(ordinary_project, "mkdir .git ../other")
    first = forked(ordinary_project, "mkdir -p a/b; touch a/b/c d; chmod 0 a/b/c a/b a")
    second = forked(ordinary_project, "touch second")
    ok(ordinary_project.sh("touch elsewhere", "--fork", cwd=ordinary_project.top / "other"))

    listed = [json.loads(line) for line in ok(ordinary_project.ctl("forks", "--json")).stdout.splitlines()]
    assert [(fork["id"], fork["changes"]) for fork in listed[:2]] == [(first, 2), (second, 1)]
    assert "b/second" in ok(ordinary_project.ctl("diff", cwd=ordinary_project.workspace / "sub")).stdout
    assert "there is no fork 'zzz'" in ordinary_project.ctl("discard", first, "zzz").stderr

    assert ok(ordinary_project.ctl("discard", first[:6], "last")).stdout.count("discarded") == 2
    assert os.listdir(ordinary_project.state / "forks") == [listed[2]["id"]]


def test_damaged_or_orphaned_forks_fail_to_apply_with_a_clear_error(project):
    """An orphaned fork can still be listed and discarded beside damaged ones."""
    state = state_of(project)
    damaged, later, orphan = (stored.create(state, str(project.workspace)) for _ in range(3))
    (project.state / f"forks/{damaged.id}/fork.json").write_text("{")
    (project.state / f"forks/{later.id}/fork.json").write_text('{"version": 2}')
    project.workspace.rmdir()

    assert [(fork.id, fork.changes) for fork in fork_commands.overviews(state)] == [(orphan.id, None)]
    for fork, said in ((damaged, "is damaged"), (later, "upgrade"), (orphan, "put the project back")):
        with pytest.raises(ChioError, match=said):
            fork_commands.apply(state, fork)
    fork_commands.discard(state, orphan)
    assert not stored.listing(state)
