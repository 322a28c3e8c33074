"""Choosing paths, and what a diff sums up or only names."""

import os
import re

import pytest

from chio_sandbox import ChioError, Computer
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.review import reviewing
from support.forking import GIT, forked, inside, native, state_of
from support.project import ok

RULES = r"""
*.log
!keep.log
/top
build/
!build/back
doc/**/*.tmp
**/deep/x
all/**
\#hash
spaced\ 
trailing  
[a-c]?.o
[!a]z
n[[:digit:]]
*a*b*c
broken[
# comment
"""  # noqa: W291
NAMES = """a.log keep.log s/keep.log s/b.log top s/top build/back s/build/x t/build doc/a.tmp doc/a/b/c.tmp a.tmp deep/x
s/deep/x deep/y all/x/y #hash trailing a1.o d1.o aé.o az bz n1 nn xaybzc acb broken[ s/mine mine spaced excluded users
s/nested.log""".split()  # noqa: SIM905
NAMES += ["spaced ", "# comment"]


def files_in(patch):
    return re.findall(r"(?m)^diff --git \S+ b/(\S+)$", patch)


def test_ignored_files_are_summed_up_by_the_projects_own_rules(project):
    for name, text in {".gitignore": "build/\n*.log\n", "a.py": "1\n", "build/old": "", "tracked.log": ""}.items():
        project.write(name, text)
    native(project, f"{GIT} init -q; git add .; git add -f tracked.log; {GIT} commit -qm first")
    script = """
        echo 2 | tee a.py tracked.log run.log forced.log; git add -f forced.log; (cd build; touch $(seq 15); rm old)
        echo hidden >> .gitignore; mkdir s; echo '*' | tee s/.gitignore s/x hidden
    """
    fork = forked(project, script)

    patch = ok(project.ctl("diff")).stdout

    assert files_in(patch) == [".gitignore", "a.py", "forced.log", "hidden", "s/x", "tracked.log"]
    summary = "# ignored by git: build/ (15 added, 1 deleted), run.log (added)"
    assert f"{summary}; apply takes them too, and 'chioctl diff {fork} --ignored' shows them\n" in patch
    assert summary in ok(project.ctl("diff", "--stat")).stdout
    assert len(files_in(ok(project.ctl("diff", "--ignored")).stdout)) == 23
    assert files_in(ok(project.ctl("diff", "build/7")).stdout) == ["build/7"]
    assert "A build/7" not in ok(project.ctl("apply")).stdout and (project.workspace / "build/7").exists()


@pytest.mark.parametrize("top", [".", ".."])
def test_what_is_ignored_is_what_git_ignores(project, monkeypatch, top):
    native(project, f"{GIT} init -q {top}; echo excluded > {top}/.git/info/exclude")
    (project.workspace / top / ".gitignore").write_text(RULES)
    project.write("s/.gitignore", "mine\n!nested.log\n")
    project.write("../home/.config/git/ignore", "users\n")
    making = f"import os\nfor n in {NAMES!r}: os.makedirs(os.path.dirname(n) or '.', exist_ok=True); open(n, 'w')"
    ok(project.python(making, "--fork", "--workspace", "."))
    monkeypatch.setattr(os, "environ", project.env)
    source = fork_commands.source_of(state_of(project), "last")

    with reviewing(source) as review:
        listed = {change.path for change in review.listed()}

    fork_commands.apply(state_of(project), "last")
    by_git = set(native(project, "git ls-files -z --others --exclude-standard").split("\0"))
    assert listed == by_git.intersection(NAMES) and 5 < len(listed) < len(NAMES) - 5


def test_what_a_patch_cannot_hold_is_named(project):
    project.write("private", "", 0o600)
    native(project, f"{GIT} init -q; mkdir was-empty")
    script = "chmod 644 private; mkdir empty; rmdir was-empty; echo 'a name' > .git/description"
    forked(project, script, "--no-guard", "host-executed")

    said = ok(project.ctl("diff")).stdout.splitlines()

    assert {"# private: mode 600 becomes 644", "# empty: directory added", "# was-empty: directory deleted"} < set(said)
    assert {"# .git/description: modified", "#   +a name"} < set(said)


@pytest.mark.thorough
def test_a_fork_is_applied_part_by_part(ordinary_project):
    project = ordinary_project
    for name in ("src/a", "src/b", "old/x", "old/y", "to-dir"):
        project.write(name, f"{name}\n")
    script = "rm -r old to-dir; mkdir -p new/deep to-dir; echo 1 | tee src/a src/b new/deep/c new/d to-dir/e"
    fork = forked(project, script)

    assert files_in(ok(project.ctl("diff", "./a", "../old/x", cwd=project.workspace / "src")).stdout) == [
        "old/x",
        "src/a",
    ]
    applied = ok(project.ctl("apply", fork, "src/a", "new/deep/", "old/x", project.workspace / "to-dir/e"))

    assert "the rest is kept" in applied.stderr
    assert native(project, "find . -type f | sort | xargs cat") == "1\nold/y\n1\nsrc/b\n1\n"
    project.write("new/deep/c", "mine\n")
    assert files_in(ok(project.ctl("diff")).stdout) == ["new/d", "old/y", "src/b"]
    inside(project, "echo 2 > src/a")
    assert "-1\n+2\n" in ok(project.ctl("diff", "src/a")).stdout
    assert ok(project.ctl("apply", "src", "old", "new")).stderr == ""
    assert native(project, "find . -type f | sort | xargs cat") == "1\nmine\n2\n1\n1\n"
    assert not (project.state / "forks" / fork).exists()


def test_a_path_is_told_from_an_id(project):
    fork = forked(project, "touch other last")
    inside(project, f"touch {fork[:2]}")

    assert "is a path, and the start of fork" in project.ctl("apply", fork[:2]).stderr
    assert files_in(ok(project.ctl("diff", "--", fork[:2], "last")).stdout) == [fork[:2], "last"]
    assert files_in(ok(project.ctl("diff", fork[:3], "--", "last")).stdout) == ["last"]
    for words, said in ((["typo"], "has no change at typo"), (["../x"], "is outside"), ([""], "is no path")):
        refused = project.ctl("apply", *words)
        assert refused.returncode == 2 and said in refused.stderr
    assert os.listdir(project.workspace) == []


def test_the_api_takes_paths(project):
    forked(project, "touch a b")
    (fork,) = Computer.open(project.workspace, state=project.state).forks()

    assert files_in(fork.diff("b")) == ["b"] and [change.path for change in fork.changes("b")] == ["b"]
    assert [change.path for change in fork.apply(project.workspace / "a")] == ["a"]
    assert [change.path for change in fork.changes()] == ["b"]
    with pytest.raises(ChioError, match="no change at a"):
        fork.apply("a")
