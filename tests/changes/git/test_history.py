"""An apply names every ref that it changes, and loses nothing that the repository held."""

import pytest

from chio_sandbox import ForkConflict
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.git import refs
from chio_sandbox.changes.versions import Version
from support.forking import GIT, forked, inside, native, picture, state_of
from support.gits import use_new_git
from support.project import ok

START = """
    git config user.name n; git config user.email n@example.com
    echo 1 > a; git add a; git commit -qm first; git tag -am one v1; git branch topic/x; git branch plain
    git checkout -qb unpushed; echo precious > w; git add w; git commit -qm precious; git checkout -q main
    git commit -q --allow-empty -m 'only in the reflog'; git reset -q --hard HEAD^
    echo older > a; git stash -q; echo newer > a; git stash -q
"""
SCORCHING = "git reflog expire --expire=now --all; git gc -q --prune=now"
REFS = "git for-each-ref; git stash list; git rev-parse --symbolic-full-name HEAD"
OBJECTS = "git cat-file --batch-check --batch-all-objects"


@pytest.fixture(params=["loose", "packed", "reftable", "reftable-sha256"])
def repository(project, request):
    options = ""
    if request.param.startswith("reftable"):
        use_new_git(project)
        options = "--ref-format=reftable" + " --object-format=sha256" * request.param.endswith("sha256")
    native(project, f"{GIT} init -q {options}\n{START}" + ("git gc -q" if request.param == "packed" else ""))
    return project


def notes(project, *arguments):
    return [line[2:] for line in ok(project.ctl("diff", *arguments)).stdout.splitlines() if line.startswith("# ")]


@pytest.mark.thorough
def test_what_is_deleted_can_be_found_after_the_next_gc(repository):
    objects, lost = (
        native(repository, OBJECTS),
        native(repository, "git rev-parse unpushed stash v1 | cut -c-12").split(),
    )
    forked(repository, f"echo 2 > a; git branch -qD unpushed; git tag -d v1; git stash clear; {SCORCHING}")
    wanted = inside(repository, REFS)

    said = notes(repository)
    assert {f"branch unpushed: deleted, was {lost[0]}", f"tag v1: deleted, was {lost[2]}"} < set(said)
    assert next(line.split(" (")[0] for line in said if "stash" in line) == f"stash@{{0}}: dropped, {lost[1]}"
    assert sum("dropped" in line for line in said) == 2 and not any("main" in line.split(":")[0] for line in said)
    ok(repository.native("git", "apply", "--check", input=ok(repository.ctl("diff")).stdout))
    assert "branch unpushed: deleted" in ok(repository.ctl("apply")).stdout

    assert native(repository, REFS) == wanted
    assert native(repository, "git fsck --full --no-dangling 2>&1; git gc -q --prune=now; " + OBJECTS) == objects
    assert "in refs/heads/unpushed before fork" in native(repository, "git reflog")
    assert native(repository, "git log -1 --format=%s HEAD@{3}") == "only in the reflog\n"


@pytest.mark.thorough
def test_every_kind_of_change_to_a_ref_is_carried_over(repository):
    script = """
        git branch -qD topic/x plain; git branch topic; git branch plain/y; git branch -m unpushed renamed
        git stash pop -q; git commit -qam second; git checkout -qb next; git tag -f v1; git gc -q
        echo again > a; git stash -q; git update-ref refs/notes/odd HEAD
    """
    forked(repository, script)
    wanted = inside(repository, REFS)

    said = "\n".join(notes(repository))
    ok(repository.ctl("apply"))

    for line in (
        "HEAD: moved from refs/heads/main to refs/heads/next",
        "branch topic/x: deleted",
        "branch plain/y: created",
        "branch renamed: created",
        "branch main: moved",
        "(commit: second)",
        "tag v1: moved",
        "refs/notes/odd: created",
        "stash@{0}: added",
    ):
        assert line in said
    assert native(repository, REFS) == wanted
    assert native(repository, "git fsck --full --no-dangling 2>&1; git status --porcelain") == ""


@pytest.mark.thorough
def test_packing_on_either_side_makes_no_difference_to_an_apply(repository):
    tidying = forked(repository, SCORCHING.replace("--all", "main"))
    committing = forked(repository, "git update-ref refs/heads/plain unpushed")
    native(
        repository, "git commit -q --allow-empty -m mine; git branch -f plain main; git branch -qD topic/x; git gc -q"
    )
    wanted = native(repository, REFS)

    with pytest.raises(ForkConflict, match=r"refs/heads/plain \(changed\)"):
        fork_commands.apply(state_of(repository), committing, force=True)
    fork_commands.apply(state_of(repository), tidying)

    assert native(repository, f"git fsck --full --no-dangling 2>&1; {REFS}") == wanted


def test_a_shallow_clone_stays_sound(project):
    native(project, f"{GIT} init -q ../origin; cd ../origin\n{START}")
    native(project, "git clone -q --depth 1 --no-single-branch --no-tags file://$PWD/../origin .")
    forked(project, f"git branch -qrD origin/main origin/plain origin/topic/x origin/unpushed; {SCORCHING}")

    ok(project.ctl("apply"))

    native(project, "git remote set-head origin -d; git fsck --full")


@pytest.mark.thorough
def test_removing_a_repository_needs_force_unlike_moving_it(project):
    native(project, f"{GIT} init -q inner; cd inner\n{START}")
    fork_commands.apply(
        state_of(project), forked(project, "mv inner moved", "--no-guard", "host-executed"), guarded=False
    )
    native(project, "git -C moved fsck --full; test ! -e inner")
    forked(project, "rm -rf moved", "--no-guard", "host-executed")
    before = picture(project.workspace)

    refused = project.ctl("apply", "--no-guard", "host-executed")

    assert "moved/.git: removed, with its refs and reflogs" in notes(project)
    assert refused.returncode == 1 and "removes the git repository moved/.git" in refused.stderr
    assert picture(project.workspace) == before
    ok(project.ctl("apply", "--force", "--no-guard", "host-executed"))
    assert not (project.workspace / "moved").exists()


@pytest.mark.thorough
def test_history_is_taken_whole_at_each_apply(project):
    native(project, f"{GIT} init -q\n{START}")
    fork = forked(project, "echo 2 > a; git commit -qam second; git gc -q; touch rest")

    assert "name all of .git" in project.ctl("apply", ".git/logs").stderr
    ok(project.ctl("apply", ".git", "a"))
    assert notes(project) == []
    inside(project, "git add rest; git commit -qm third")
    ok(project.ctl("apply", fork))

    assert native(project, "git fsck --no-dangling; git status -s; git log --format=%s") == "third\nsecond\nfirst\n"


def test_a_packed_name_that_leads_out_of_refs_is_no_ref():
    names = ["refs/../hooks/x", "refs//x", "hooks/x", "refs/x.lock", "refs/heads/ok"]
    text = "".join(f"{'1' * 40} {name}\n" for name in names).encode()

    assert list(refs.packed(Version("file", 0, 0, (0, 0, 0), 0, None).holding(text))) == ["refs/heads/ok"]
