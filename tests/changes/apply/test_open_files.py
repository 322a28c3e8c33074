"""An apply never replaces a file that a program on the host is working with."""

import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from chio_sandbox import ForkConflict
from chio_sandbox.changes.forks import fork_commands
from support.forking import forked, picture, state_of
from support.project import ok

CONNECT = "import os, sqlite3; db = sqlite3.connect('app.db', isolation_level=None)"


def with_a_forked_database(project, mode, ending="db.close()"):
    making = f"db.execute('PRAGMA journal_mode={mode}'); db.execute('CREATE TABLE t(x)'); db.close()"
    ok(project.native(sys.executable, "-c", f"{CONNECT}; {making}"))
    ok(project.python(f"{CONNECT}; open('other', 'w'); db.execute('INSERT INTO t VALUES (1)'); {ending}", "--fork"))


@contextmanager
def holding(project, source):
    with project.start(sys.executable, "-uc", f"{source}; print(); input()", stdin=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == "\n", holder.stderr.read()
        yield holder
        holder.communicate("\n")


def rows(project):
    with closing(sqlite3.connect(project.workspace / "app.db")) as database:
        return database.execute("SELECT x FROM t").fetchall()


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["delete", "persist", "wal", "off"])
def test_an_idle_connection_holds_up_only_its_database(ordinary_project, mode):
    project = ordinary_project
    with_a_forked_database(project, mode)

    with holding(project, f"{CONNECT}; db.execute('SELECT * FROM t').fetchall()") as holder:
        refused = project.ctl("apply", "--force")
        assert refused.returncode == 1 and "app.db (open in python" in refused.stderr
        assert f"pid {holder.pid}" in refused.stderr and not (project.workspace / "other").exists()
        ok(project.ctl("apply", "other"))

    ok(project.ctl("apply"))
    assert rows(project) == [(1,)]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("data", "f = open('store/data', 'a')"),
        ("data", "f = open('store/data'); fcntl.flock(f, fcntl.LOCK_SH)"),
        ("data", "f = open('store/data'); fcntl.lockf(f, fcntl.LOCK_SH)"),
        ("gone", "f = open('store/gone', 'r+b'); m = mmap.mmap(f.fileno(), 0); f.close()"),
        ("LOCK", "f = open('store/LOCK', 'a'); fcntl.lockf(f, fcntl.LOCK_EX)"),
    ],
)
def test_only_writers_and_locks_hold_up_an_apply(project, name, how):
    for each in ("data", "gone", "LOCK"):
        project.write(f"store/{each}", "old\n")
    fork = forked(project, "echo new > store/data; rm store/gone; touch store/LOCK")
    before = picture(project.workspace)

    with holding(project, f"import fcntl, mmap; {how}"), pytest.raises(ForkConflict) as refused:
        fork_commands.apply(state_of(project), fork, force=True)

    assert refused.value.paths == [f"store/{name}"] and picture(project.workspace) == before
    with holding(project, "f = open('store/data')"):
        fork_commands.apply(state_of(project), fork)


def test_a_file_that_is_opened_during_the_apply_stays(project):
    file = project.write("file", "old\n")
    fork, opened = forked(project, "echo new > file"), []

    with pytest.raises(ForkConflict):
        fork_commands.apply(state_of(project), fork, lambda *_: opened.append(file.open("a")))

    for each in opened:
        each.close()
    assert file.read_text() == "old\n"


def test_the_callers_own_transaction_keeps_its_lock(project):
    with_a_forked_database(project, "delete")

    with closing(sqlite3.connect(project.workspace / "app.db", isolation_level=None)) as mine:
        mine.execute("BEGIN EXCLUSIVE")
        with pytest.raises(ForkConflict, match=r"app\.db"):
            fork_commands.apply(state_of(project), "last")
        other = project.native(sys.executable, "-c", f"{CONNECT[:-1]}, timeout=0); db.execute('BEGIN EXCLUSIVE')")

    assert "database is locked" in other.stderr


@pytest.mark.parametrize(("in_fork", "on_host"), [("db.close()", "os._exit(0)"), ("os._exit(0)", "db.close()")])
def test_a_log_is_never_put_with_the_other_sides_database(project, in_fork, on_host):
    with_a_forked_database(project, "wal", in_fork)
    ok(project.native(sys.executable, "-c", f"{CONNECT}; db.execute('INSERT INTO t VALUES (2)'); {on_host}"))

    with pytest.raises(ForkConflict, match="wrong database"):
        fork_commands.apply(state_of(project), "last", force=True)

    assert rows(project) == [(2,)]
