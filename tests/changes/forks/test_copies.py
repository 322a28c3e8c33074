"""A fork that is kept as a copy while it has runs, as on the seccomp back end."""

import errno
import os
import stat
from contextlib import suppress
from itertools import count

import pytest

from chio_sandbox import ForkConflict
from chio_sandbox.brokers.files.fork import ForkCopy
from chio_sandbox.brokers.files.view import Resource, View
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.confine import fork_copy, open_forks
from chio_sandbox.errors import StateError
from chio_sandbox.linux import files, mounts
from chio_sandbox.store import forks
from support.forking import GIT, native, picture, state_of
from support.project import needs_namespaces, ok

SECCOMP = ("--backend", "seccomp")
WAITER = "import os, sys\nfor line in sys.stdin: print(os.system(line))"


class Killed(BaseException):
    pass


def new_fork(project):
    return forks.ForkDir(state_of(project), forks.create(state_of(project), project.workspace).id)


def opened(project, fork):
    return open_forks.opened(state_of(project), fork.id, None)


def change(project, layers, *names):
    broker = ForkCopy(View([Resource("/workspace", str(project.workspace))]), layers)
    for name in names:
        broker.prepare_change(f"/workspace/{name}")


def tell(worker, command):
    worker.stdin.write(command + "\n")
    assert worker.stdout.readline() == "0\n"


@pytest.mark.parametrize("fault", ["full", "killed"])
def test_no_failed_step_loses_anything(project, monkeypatch, fault):
    for name in ("edited", "kept", "directory/deleted"):
        project.write(name, "old")
    fork = new_fork(project)
    with opened(project, fork) as layers:
        change(project, layers, "edited", "directory/deleted")
        with open(f"{fork.copy}/edited", "w") as file:
            file.write("new")
        os.unlink(f"{fork.copy}/directory/deleted")
        os.link(f"{fork.copy}/edited", f"{fork.copy}/twin")
        os.chmod(f"{fork.copy}/edited", 0o400)
        tree, patch = picture(fork.copy), fork_commands.diff(state_of(project), "last")
    assert patch.count(b"diff --git") == 3
    steps = [
        (files, "rename"),
        (files, "link"),
        *((os, name) for name in ("rename", "mkdir", "mknod", "unlink", "write")),
    ]
    monkeypatch.setattr(os, "fsync", lambda fd: None)

    for failing in count():
        made = count()

        def counted(step, failing=failing, made=made):
            def call(*arguments, **options):
                if next(made) >= failing:  # nothing after it is done either
                    raise OSError(errno.ENOSPC, "full") if fault == "full" else Killed
                return step(*arguments, **options)

            return call

        with monkeypatch.context() as patched, suppress(StateError, Killed):
            for module, name in steps:
                patched.setattr(module, name, counted(getattr(module, name)))
            with opened(project, fork):
                pass
        assert fork_commands.diff(state_of(project), "last") == patch, f"step {failing} failed"
        with opened(project, fork):
            assert picture(fork.copy) == tree and os.stat(f"{fork.copy}/twin").st_nlink == 2
        assert not any(map(os.path.exists, (fork.copy, fork.manifest, fork.next_upper)))
        if next(made) <= failing:
            break
    assert failing > 20 and sorted(os.listdir(fork.upper)) == ["directory", "edited", "twin"]


@pytest.mark.parametrize("most_singly", [0, 9])
def test_work_is_on_the_disk_before_its_old_tree_stops_counting(project, monkeypatch, most_singly):
    project.write("directory/file", "old")
    fork, synced = new_fork(project), set()

    def note(what):
        synced.add((what, os.path.exists(fork.manifest)))

    def has_synced(tree, with_manifest):
        needed = [os.stat(f"{tree}/{name}").st_ino for name in (".", "directory", "directory/file")]
        return all((each, with_manifest) in synced for each in (needed if most_singly else ["all"]))

    monkeypatch.setattr(fork_copy, "_MOST_SYNCED_SINGLY", most_singly)
    monkeypatch.setattr(os, "fsync", lambda fd: note(os.fstat(fd).st_ino))
    monkeypatch.setattr(mounts, "sync_file_system", lambda fd: note("all"))
    with opened(project, fork) as layers:
        change(project, layers, "directory/file")
        synced.clear()
    assert has_synced(fork.upper, with_manifest=True) and (os.stat(fork.originals).st_ino, True) in synced
    synced.clear()
    with opened(project, fork):
        assert has_synced(fork.copy, with_manifest=False)


def test_a_long_copy_tells_how_far_it_is(project, monkeypatch):
    project.write("directory/file")
    monkeypatch.setattr(fork_copy, "_SECONDS_BETWEEN_NEWS", 0)
    said = []
    with open_forks.opened(state_of(project), new_fork(project).id, None, said.append):
        assert said[-1] == "copying the project for the fork: 1 of 2 files"


def test_a_fork_is_not_rearranged_under_a_reader(project):
    project.write("file", "old")
    fork = new_fork(project)
    source, running = fork_commands.source_of(state_of(project), fork.id), opened(project, fork)
    change(project, running.__enter__(), "file")
    with open(f"{fork.copy}/file", "w") as file:
        file.write("new")
    with source.opened():
        running.__exit__(None, None, None)
        assert source.after("file").content() == b"new"


def test_only_edits_of_the_same_file_conflict(project):
    for name in ("mine", "both", "theirs", "deleted"):
        project.write(name, "old")
    fork = new_fork(project)
    with opened(project, fork) as layers:
        for name in ("mine", "both", "added"):
            project.write(name, "the user's")
        (project.workspace / "deleted").unlink()
        change(project, layers, "both", "theirs")
        for name in ("both", "theirs"):
            with open(f"{fork.copy}/{name}", "a") as file:
                file.write(" and more")
    with pytest.raises(ForkConflict) as raised:
        fork_commands.apply(state_of(project), fork.id)
    assert raised.value.paths == ["both"]
    with opened(project, fork):
        found = {name: content for name, (_, content) in picture(fork.copy).items() if name}
    assert found == {"mine": b"the user's", "added": b"the user's", "both": b"old and more", "theirs": b"old and more"}


def test_git_finds_the_same_files_changed_in_each_copy(project):
    for name in ("clean", "swapped", "other", "directory/clean"):
        os.utime(project.write(name, name[:5]), (1000, 1000))
    native(project, f"{GIT} init -q; git add .; {GIT} commit -qm first; mv other swapped")
    fork = new_fork(project)
    for _ in range(2):
        with opened(project, fork) as layers:
            change(project, layers, ".git/index")
            assert native(project, "git diff-files --name-only; git fsck", cwd=fork.copy) == "other\nswapped\n"


@pytest.mark.thorough
def test_a_killed_run_leaves_its_work(ordinary_project):
    project = ordinary_project
    for name in ("edited", "moved/inside", "emptied/old"):
        project.write(name, "old\n")
    project.write("unreadable", "kept", 0)
    with project.start_python(WAITER, *SECCOMP, "--fork") as worker:
        tell(worker, "echo new > edited && mv moved there && rm -r emptied && echo x > closed && chmod 0 closed")
        tell(worker, "! chmod 600 unreadable && ! mv unreadable other")
        live = ok(project.ctl("diff")).stdout
        worker.kill()
    assert "+new" in live and ok(project.ctl("diff")).stdout == live

    script = "mkdir emptied; chmod 600 closed; cat edited closed there/inside; ls -A . emptied"
    printed = ok(project.sh(script, *SECCOMP, "--in-fork", "last")).stdout
    assert printed.split() == [
        "new",
        "x",
        "old",
        ".:",
        "closed",
        "edited",
        "emptied",
        "there",
        "unreadable",
        "emptied:",
    ]
    ok(project.ctl("apply"))
    assert sorted(picture(project.workspace)) == [
        "",
        "closed",
        "edited",
        "emptied",
        "there",
        "there/inside",
        "unreadable",
    ]
    assert (project.workspace / "unreadable").stat().st_size == 4


@pytest.mark.thorough
def test_the_back_ends_go_on_in_each_others_forks(project, monkeypatch):
    needs_namespaces("for overlayfs")
    for name in ("a", "b", "c", "replaced/old"):
        project.write(name)
    overlay = ("--backend", "namespaces", "--in-fork", "last")
    fork = new_fork(project)
    with project.start_python(WAITER, *overlay) as worker:
        tell(worker, "rm -r a replaced && mkdir replaced && touch replaced/new")
        refused = project.sh("true", *SECCOMP, "--in-fork", "last")
        assert refused.returncode == 125 and "--backend namespaces" in refused.stderr
    with project.start_python(WAITER, *SECCOMP, "--in-fork", "last") as worker:
        tell(worker, "test ! -e a && test ! -e replaced/old")
        ok(project.sh("mv b d", *overlay))
        tell(worker, "test -e d")
    assert ok(project.sh("ls . replaced", *overlay)).stdout.split() == [".:", "c", "d", "replaced", "replaced:", "new"]

    def mknod(name, mode, make=os.mknod, **options):
        if stat.S_ISCHR(mode):
            raise PermissionError  # as on a container's own file system
        make(name, mode, **options)

    monkeypatch.setattr(os, "mknod", mknod)
    with opened(project, fork):
        pass
    assert stat.S_ISFIFO(os.lstat(f"{fork.upper}/a").st_mode)
    assert ok(project.sh("ls", *overlay)).stdout.split() == ["c", "d", "replaced"]
    assert stat.S_ISCHR(os.lstat(f"{fork.upper}/a").st_mode) and not os.path.exists(fork.needs_copy)
