"""The database on a file system that other machines may share, and the cure for a lock on it."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys

import pytest

from chio_sandbox.errors import BusyError, StateError
from chio_sandbox.store.sqlite import sharing
from chio_sandbox.store.sqlite.database import Database
from chio_sandbox.store.sqlite.host_state import HostState
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from support.launching import running, status_of, wait_until
from support.project import REPOSITORY, ok

HOLDER = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.argv[2:]:
    database.execute(statement).fetchall()
print(flush=True)
input()
"""


def mode_of(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA journal_mode").fetchone()[0]


def as_if_shared(state):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "may_be_shared", lambda directory: True)
        with Store(StateDir(str(state))) as store:
            return store._database.is_in_wal_mode


@contextlib.contextmanager
def holder(path, *statements):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running(subprocess.Popen([sys.executable, "-S", "-c", HOLDER, path, *statements], **pipes)) as process:
        assert process.stdout.readline()
        yield process


@pytest.mark.only_on("namespaces", "it uses their FUSE")
def test_a_database_leaves_wal_for_good_on_a_possibly_shared_file_system(project):
    """A worker's workspace is such a one: FUSE, as sshfs is."""
    old, new = (str(project.workspace / name / "state.db") for name in ("old", "new"))
    for path in (old, new):
        os.mkdir(os.path.dirname(path))
    with contextlib.closing(Database(old)) as database:
        HostState(database).set_once("name", "kept")
    assert mode_of(old) == "wal"
    source = f"""
        import sys; sys.path.insert(0, {str(REPOSITORY)!r})
        from chio_sandbox.store.sqlite.database import Database
        from chio_sandbox.store.sqlite.host_state import HostState
        print([(each.is_in_wal_mode, HostState(each).setting("name")) for each in map(Database, {[old, new]})])
    """
    inside = ok(project.python(source, "--runtime", REPOSITORY / "chio_sandbox"))

    assert inside.stdout == "[(False, 'kept'), (False, None)]\n"
    Database(old).close()
    assert (mode_of(old), mode_of(new)) == ("delete", "delete")


def test_an_open_database_leaves_wal_mode_only_after_it_is_closed(tmp_path):
    with Store(StateDir(str(tmp_path))), holder(tmp_path / "state.db", "SELECT * FROM runs"):
        assert as_if_shared(tmp_path)
    assert not as_if_shared(tmp_path)


def test_a_run_is_governed_as_usual_without_wal(project):
    as_if_shared(project.state)
    ok(project.ctl("grant", "--to", "someone", "--max-calls", "1000"))
    with running(project.start_python("open('made', 'w'); print(); input()", "--grant", "last")) as run:
        run.stdout.readline()
        ok(project.ctl("revoke", "last"))
        assert run.wait(90) == 124
    ok(project.ctl("verify"))
    assert mode_of(project.state / "state.db") == "delete"


@pytest.mark.parametrize(
    ("is_shared", "statements"),
    [(False, ["BEGIN IMMEDIATE"]), (True, ["BEGIN IMMEDIATE"]), (True, ["BEGIN", "SELECT * FROM runs"])],
)
def test_the_remedy_for_a_lock_names_only_its_holder(tmp_path, is_shared, statements):
    if is_shared:
        as_if_shared(tmp_path)
    path = tmp_path / "state.db"
    with (
        Store(StateDir(str(tmp_path))) as store,
        holder(path, "SELECT * FROM runs"),
        holder(path, *statements) as culprit,
    ):
        store.limit_waits(0.05)
        with pytest.raises(BusyError, match=f"locked; it is process {culprit.pid} .*let it finish"):
            store.host.trust("/a", "hash")
        culprit.send_signal(signal.SIGSTOP)
        wait_until(lambda: status_of(culprit.pid)["State"][0] == "T")
        with pytest.raises(BusyError, match=f"kill -CONT {culprit.pid}"), store._database.transaction():
            pytest.fail("it got the lock")
        culprit.kill()
        culprit.wait()
        store.host.trust("/a", "hash")


def test_a_file_system_without_locks_is_named_as_the_cause(tmp_path):
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorcode, error.sqlite_errorname = sqlite3.SQLITE_IOERR_RDLOCK, "SQLITE_IOERR_RDLOCK"

    def fail():
        raise error

    with Store(StateDir(str(tmp_path))) as store, pytest.raises(StateError, match=r"gives no locks.*CHIO_HOME"):
        store._database._patiently(fail)
