"""What a worker finds in a fork, and what it can't do from one."""

import errno
import json
import os
import sqlite3
import sys
from pathlib import Path

import pytest

from chio_sandbox import ForkConflict
from chio_sandbox.changes.forks import fork_commands
from support import workload
from support.forking import GIT, forked, inside, native, picture, settled_picture, state_of
from support.project import BACKEND, BIN, ORDINARY_UID, needs_namespaces, ok
from support.traces import assert_same_steps

SEEDS = [str(seed) for seed in range(*map(int, os.environ.get("CHIO_TEST_SEEDS", "0:8").split(":")))]
# Each seed's directory is there already, so that the steps meet the project's files as well as the fork's.
WORKLOAD = Path(workload.__file__).read_text().replace('os.mkdir(f"{top}/{seed}")', "pass")
# Overlayfs, like Btrfs, doesn't count a directory's links.
WORKLOAD = WORKLOAD.replace("status.st_nlink,", "size is None or status.st_nlink,")
WAITER = """
    import sys
    for line in sys.stdin:
        try:
            print(repr(eval(line, {"os": __import__("os")})))
        except OSError as error:
            print(type(error).__name__)
"""
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def ask(worker, expression):
    worker.stdin.write(expression + "\n")
    return worker.stdout.readline().strip()


@pytest.mark.thorough
def test_random_operations_in_a_fork_apply_to_the_tree_that_the_host_gets(each_user, ordinary_project):
    host = ordinary_project.top / "native"
    for top in (host, each_user.workspace):
        for seed in SEEDS:
            (top / seed / "d/d").mkdir(parents=True)
            (top / seed / "e").mkdir()
            for name in ("a", "c", "d/a", "d/b", "d/d/a", "e/c"):
                (top / seed / name).write_text(name * 2000)
            (top / seed / "d/c").symlink_to("a")
    command = (sys.executable, "-c", WORKLOAD, "300", *SEEDS)
    expected = ok(ordinary_project.native(*command, cwd=host)).stdout.splitlines()
    before = settled_picture(each_user)

    actual = ok(each_user.run("--fork", "--", *command)).stdout.splitlines()

    assert_same_steps(SEEDS, expected, actual)
    assert picture(each_user.workspace, exact=True) == before
    ok(each_user.ctl("apply"))
    wanted = {name: facts for name, facts in picture(host).items() if facts[0][0] != "p"}
    assert picture(each_user.workspace) == wanted


@pytest.mark.thorough
def test_commits_made_in_a_fork_are_applied(each_user):
    each_user.write("src/a.py", "one\n")
    each_user.write(".env", "TRACKED=1\n")
    native(each_user, f"{GIT} init -q; git add .; {GIT} commit -qm first")

    forked(
        each_user,
        f"""
        test -z "$(git status --porcelain)"
        git clone -q . copy; rm -rf copy
        echo two >> src/a.py; echo MORE=1 >> .env; {GIT} stash -q; test "$(cat src/a.py)" = one; {GIT} stash pop -q
        git mv src lib; {GIT} commit -qam second; git gc -q; git fsck --no-dangling
        """,
    )
    # The project's index lacks this content, and the fork's has it.
    assert inside(each_user, "cat .env; git status --porcelain") == "TRACKED=1\nMORE=1\n"
    native(each_user, "touch src/a.py; git status")
    shown = ok(each_user.ctl("diff"))
    assert "a/.git/" not in shown.stdout and shown.stdout.startswith("# branch main: moved from ")

    ok(each_user.ctl("apply"))
    assert native(each_user, "git fsck --no-dangling; git status --porcelain; git log --format=%s") == "second\nfirst\n"


def test_repositories_made_in_a_fork_arrive_whole(project):
    project.write("file")

    fork = forked(
        project, f"{GIT} init -q; git add .; {GIT} commit -qm a; git worktree add -q tree; git init -q --bare b"
    )
    fork_commands.apply(state_of(project), fork)

    ok(project.ctl("apply", "quarantine", "b"))
    assert native(project, "git -C tree log --format=%s; git -C b rev-parse --is-bare-repository") == "a\ntrue\n"


def test_a_directory_of_the_project_moves_whole(each_user):
    each_user.write("old/kept/file", "kept")
    each_user.write("old/shared", "shared")
    each_user.write("other/file", "other")
    os.link(each_user.workspace / "old/shared", each_user.top / "cache")
    os.setxattr(each_user.workspace / "old/kept", "user.note", b"note")
    os.utime(each_user.workspace / "old/kept", (1000, 1000))
    (each_user.workspace / "old/kept").chmod(0o555)

    printed = each_user.python(
        """
        import ctypes, os
        reader, writer = open("old/kept/file"), open("old/made", "w", buffering=1)
        os.chdir("old")
        os.rename("../old", "../new")
        writer.write("late\\n")
        kept = os.stat("kept")
        print(reader.read(), open("made").read().strip(), open("shared").read(), os.path.basename(os.getcwd()))
        print(oct(kept.st_mode), kept.st_mtime, os.getxattr("kept", "user.note"))
        assert ctypes.CDLL(None).renameat2(-100, b"../new", -100, b"../other", 2) == 0
        print(sorted(os.listdir("..")), os.listdir("../new"))
        """,
        "--fork",
    )

    assert ok(printed).stdout == "kept late shared new\n0o40555 1000.0 b'note'\n['new', 'other'] ['file']\n"
    assert [call for call in each_user.calls() if call[1] == "rename"] == [
        ("allow", "rename", "/workspace/old"),
        ("allow", "rename", "/workspace/new"),
    ]


def test_resources_and_links_that_lead_into_the_project_are_forked_too(project):
    project.write("data/set", "old\n")
    project.write("one", "old\n")
    os.link(project.write("linked", "old\n"), project.workspace / "twin")

    flags = (
        "--resource",
        "/data=data",
        "--allow",
        "/data:read,write",
        "-w",
        "one",
        "-w",
        str(project.workspace / "twin"),
    )
    script = f"echo new | tee /data/set {project.workspace}/one /workspace/linked; test $(cat twin) = old"
    fork = forked(project, script, *flags)

    assert [change.path for change in fork_commands.changes(state_of(project), fork)] == ["data/set", "linked", "one"]


def test_guards_judge_the_forks_files(project):
    project.write(".env", "KEY=real\n")
    project.write("app/.env", "KEY=real\n")
    project.write("pkg/code", "code")
    native(project, f"{GIT} init -q")

    forked(
        project,
        """
        for attempt in 'cat .env' 'mv .env plain' 'ln .env plain' 'mv app moved'; do
            if $attempt; then exit 1; fi
        done
        echo KEY=mine > pkg/.env; mv pkg renamed; cat renamed/.env
        """,
    )

    assert {guard for _, guard, _ in project.denials()} == {"secrets"}


def test_overlayfs_takes_no_orders_from_a_worker(project):
    project.write("open/directory/file", "open")
    project.write("closed/file", "closed")

    printed = project.python(
        """
        import ctypes, os, stat
        os.chdir("open")
        os.rename("directory", "moved")
        os.mkdir("directory")  # overlayfs marks this one as opaque
        def code(call, *arguments):
            try:
                call(*arguments)
            except OSError as error:
                return error.errno
        libc = ctypes.CDLL(None, use_errno=True)
        print([
            code(os.setxattr, "moved", "user.overlay.redirect", b"/closed"),
            code(os.removexattr, "directory", "user.overlay.opaque"),
            code(os.getxattr, "directory", "user.overlay.opaque"),
            code(os.mknod, "whiteout", stat.S_IFCHR, 0),
            libc.renameat2(-100, b"moved/file", -100, b"file", 4) and ctypes.get_errno() > 0,
            os.listxattr("directory"), os.listdir("moved"), os.listdir("directory"),
        ])
        """,
        *("--fork", "--allow", "/workspace/open:read,write"),
    )

    refusals = [
        errno.EOPNOTSUPP,
        errno.EOPNOTSUPP,
        errno.ENODATA,
        errno.EACCES if BACKEND == "namespaces" else errno.EPERM,
        True,
    ]
    assert ok(printed).stdout == f"{[*refusals, [], ['file'], []]}\n"


@pytest.mark.thorough
def test_a_fork_is_shared_by_its_live_runs(each_user):
    each_user.write("file", "project")
    with each_user.start_python(WAITER, "--fork") as first:
        assert ask(first, "open('file').read()") == "'project'"
        with each_user.start_python(WAITER, "--in-fork", "last") as second:
            assert ask(second, "open('file').read()") == "'project'"
            ask(first, "open('file', 'w').write('from the first')")
            assert ask(second, "open('file').read()") == "'from the first'"
            ask(second, "__import__('fcntl').flock(os.open('file', os.O_RDONLY), 2)")
            assert ask(first, "__import__('fcntl').flock(os.open('file', os.O_RDONLY), 2 | 4)") == "BlockingIOError"
            first.kill()
            first.wait()

            inside(each_user, "echo third > file")
            assert ask(second, "open('file').read()") == "'third\\n'"
            assert json.loads(ok(each_user.ctl("forks", "--json")).stdout)["in_use"]
            for command in ("apply", "discard"):
                refused = each_user.ctl(command, "last")
                assert refused.returncode and "is in use by a run (pid" in refused.stderr

    ok(each_user.ctl("apply"))
    assert each_user.read("file") == "third\n"


def test_the_user_can_edit_the_project_during_a_run(project):
    for name in ("edited", "replaced", "theirs"):
        project.write(name, "old\n")
    with project.start_python(WAITER, "--fork") as worker:
        ask(worker, "[open(name).read() for name in ('edited', 'replaced')]")
        project.write("edited", "the user's\n")
        project.write("draft", "the user's\n").rename(project.workspace / "replaced")
        assert ask(worker, "open('edited').read()") == repr("the user's\n" if BACKEND == "namespaces" else "old\n")
        ask(worker, "[open(name, 'w').write('from memory') for name in ('edited', 'replaced', 'theirs')]")

    with pytest.raises(ForkConflict) as raised:
        fork_commands.apply(state_of(project), "last")
    assert raised.value.paths == ["edited", "replaced"]


def test_a_database_in_use_in_the_project_is_refused(project):
    database = sqlite3.connect(project.workspace / "app.db")
    database.executescript("pragma journal_mode=wal; create table t(x)")
    try:
        assert project.sh("cat app.db-shm", "--fork").returncode
    finally:
        database.close()
    assert "in use outside" in project.denials()[0][2]


@needs_root
def test_files_of_another_owner_or_group_can_be_changed(each_user):
    names = ("written", "renamed", "directory/inside")
    for name in names:
        os.chown(each_user.write(name, "old\n", 0o666), 4321, 4321)

    forked(each_user, "echo new >> written; mv renamed other; mv directory moved")
    ok(each_user.ctl("apply"))

    assert [each_user.read(name) for name in ("written", "other", "moved/inside")] == ["old\nnew\n", "old\n", "old\n"]
    assert (each_user.workspace / "written").stat().st_uid == (each_user.uid or 4321)


@needs_root
@pytest.mark.only_on("namespaces", "a copy can be made of any project")
def test_a_project_of_another_group_is_refused_with_the_cure(ordinary_project):
    os.chown(ordinary_project.workspace, ORDINARY_UID, 4321)
    refused = ordinary_project.sh("true", "--fork")
    assert refused.returncode == 125 and "newgrp" in refused.stderr


def in_own_mounts(project, script):
    needs_namespaces("to mount")
    as_root = () if os.geteuid() == 0 else ("--map-root-user",)
    return project.native("unshare", "--mount", *as_root, "sh", "-ec", script)


@pytest.mark.parametrize(
    ("setting_up", "said"),
    [
        ("mkdir inner; mount --bind /dev/pts inner", "inner is a mount of its own; unmount it"),
        ("export CHIO_HOME=$PWD/state", "set CHIO_HOME to a directory outside the project"),
        pytest.param(
            "(cd ..; mkdir l u w state; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr x state)",
            "(overlay): Invalid argument; set CHIO_HOME to a directory on ext4",
            marks=pytest.mark.only_on("namespaces", "a copy can be kept anywhere"),
        ),
    ],
)
def test_what_cannot_be_forked_is_one_line_with_the_cure(project, setting_up, said):
    refused = in_own_mounts(project, f"{setting_up}; {BIN}/chio-run --fork -- touch made")
    assert refused.returncode == 125 and said in refused.stderr and refused.stderr.count("\n") == 1
    assert not (project.workspace / "made").exists() and not list(project.state.glob("forks/*/fork.json"))


def test_the_project_may_be_on_another_file_system_than_the_state(project):
    script = """
        mount -t tmpfs tmpfs "$PWD"; cd "$PWD"; mkdir directory; echo old | tee file directory/inside > /dev/null
        chio-run -q --fork -- sh -ec 'i=$(ls -i file); echo new > file; mv directory moved; test "$(ls -i file)" = "$i"'
        cat file; chioctl apply > /dev/null; cat file moved/inside; ls -A
    """
    assert ok(in_own_mounts(project, script)).stdout.split() == ["old", "new", "old", "file", "moved"]


@pytest.mark.thorough
def test_a_copy_bears_a_containers_mounts_and_a_full_disk(project):
    script = """
        export CHIO_BACKEND=seccomp
        mkdir ../lower ../upper ../work ../lower/volume ../lower/old "$CHIO_HOME"; echo old > ../lower/old/file
        (cd ..; mount -t overlay -o "lowerdir=lower,upperdir=upper,workdir=work,userxattr" image "$OLDPWD"); cd "$PWD"
        mount -t tmpfs tmpfs volume; echo old > volume/file
        mount -t tmpfs -o size=8m,mode=700 tmpfs "$CHIO_HOME"
        chio-run -q --fork -- sh -ec 'mv old new; cat volume/file; echo new > volume/file'
        head -c 9000000 /dev/zero > large
        chio-run -q --in-fork last -- true 2>&1 || rm large
        chioctl apply 2>&1 || chioctl apply old new > /dev/null
        cat new/file volume/file; ls -A
    """
    first, full, across, *rest = ok(in_own_mounts(project, script)).stdout.splitlines()
    assert "can't copy the project there" in full and "free some space" in full
    assert "volume/file is on another mount" in across
    assert [first, *rest] == ["old", "old", "old", "new", "volume"]
