"""A database is shared safely, or refused. It is never corrupted."""

import pytest

from support.project import ok
from support.puppet import confined, on_host

CONNECT = "db = sqlite3.connect('db', isolation_level=None, timeout={}); db.execute('pragma synchronous = off')"
CREATE = "db.execute('pragma journal_mode = {}'); db.execute('create table t (who)')"
ROWS = "[who for who, in db.execute('select who from t')]"
CHECK = "db.execute('pragma integrity_check').fetchone()"


def insert(who):
    return f"db.execute('insert into t values (?)', [{who!r}]).rowcount"


@pytest.mark.thorough
@pytest.mark.parametrize("journal", ["wal", "delete"])
def test_several_workers_share_a_database(project, journal):
    source = f"""
        import os, sqlite3
        {CONNECT.format(60)}; {CREATE.format(journal)}; db.close()
        for _ in range(3):
            if os.fork() == 0:
                for _ in range(4):
                    {CONNECT.format(60)}
                    for _ in range(10):
                        {insert("worker")}
                    db.close()
                os._exit(0)
        print([os.wait()[1] for _ in range(3)])
    """
    result = ok(project.python(source))
    assert result.stdout == "[0, 0, 0]\n", result.stderr
    with on_host(project) as host:
        host.do(CONNECT.format(0))
        assert host(f"len({ROWS}), {CHECK}") == (120, ("ok",))


@pytest.mark.only_on("namespaces", "the other shares a mapping with the host, so it needs no claim")
def test_a_wal_database_is_refused_while_the_host_has_it_open(each_user):
    with confined(each_user) as worker, on_host(each_user) as host:
        host.do(f"{CONNECT.format(0)}; {CREATE.format('wal')}; {insert('host')}")
        assert worker(f"{CONNECT.format(0)}; {insert('refused')}") == "SQLITE_CANTOPEN"
        worker.do("db.close()")
        host.do(f"{insert('host again')}; db.close()")
        worker.do(f"{CONNECT.format(5)}; {insert('worker')}")
        assert worker(ROWS) == ["host", "host again", "worker"]
    assert {denial[:2] for denial in each_user.denials()} == {("/workspace/db-shm", "integrity")}


@pytest.mark.only_on("namespaces", "the other shares a mapping with the host, so it needs no claim")
def test_the_host_is_kept_out_of_a_wal_database_while_a_worker_has_it_open(project):
    with confined(project) as worker, on_host(project) as host:
        worker.do(f"{CONNECT.format(0)}; {CREATE.format('wal')}; {insert('worker')}")
        # SQLite retries for ten seconds before it gives up, so ask for the lock that it would need.
        assert host("fcntl.lockf(open('db-shm'), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 128)") == "EAGAIN"
        host.send(f"{CONNECT.format(60)}; {insert('host')}")
        worker.do(f"{insert('worker again')}; db.close()")
        assert host.receive() == 1
        assert host(f"{ROWS}, {CHECK}") == (["worker", "worker again", "host"], ("ok",))


def test_a_rollback_database_is_shared_with_the_host(project):
    with confined(project) as worker, on_host(project) as host:
        host.do(f"{CONNECT.format(0)}; {CREATE.format('delete')}")
        worker.do(CONNECT.format(0))
        for _ in range(60):
            assert (worker(insert("w" * 900)), host(insert("h" * 900))) == (1, 1)
        assert worker(ROWS) == host(ROWS) == ["w" * 900, "h" * 900] * 60
        for holder, other in ((worker, host), (host, worker)):
            holder.do("db.execute('begin exclusive')")
            assert other(ROWS) == "SQLITE_BUSY"
            holder.do("db.execute('commit')")
        assert host(CHECK) == ("ok",)


def test_a_worker_rolls_back_what_a_crashed_host_process_left_half_done(project):
    with confined(project) as worker:
        with on_host(project) as host:
            host.do(f"{CONNECT.format(0)}; {CREATE.format('delete')}; [{insert('a' * 900)} for _ in range(200)]")
            worker.do(f"{CONNECT.format(0)}; {ROWS}")
            host.do("db.executescript('pragma cache_size = 1; begin'); db.execute('update t set who = upper(who)')")
            assert worker(ROWS) == "SQLITE_BUSY"
            host.process.kill()
        assert worker(f"db.close(); {CONNECT.format(0)}; set({ROWS})") == {"a" * 900}


@pytest.mark.only_on("namespaces", "the other shares a mapping with the host, so it needs no claim")
def test_a_worker_that_only_reads_a_wal_database_keeps_the_hosts_writers_out(project):
    with on_host(project) as host:
        host.do(f"{CONNECT.format(0)}; {CREATE.format('wal')}; {insert('host')}")
        host.process.kill()  # so that the log and its index stay
    write_lock = "fcntl.lockf(open('db-shm', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 120)"
    with confined(project, "--allow", "/workspace:read") as worker, on_host(project) as host:
        assert worker(f"{CONNECT.format(0)}; {ROWS}") == ["host"]
        assert host(write_lock) == "EAGAIN"
        worker.do("db.close()")
        assert host.eventually(f"attempt(lambda: {write_lock}) is None")


@pytest.mark.only_on("namespaces", "the other shares a mapping with the host, so it needs no claim")
def test_a_wal_index_cannot_be_reopened_to_write_while_the_host_locks_it(project):
    project.write("db-shm")
    with confined(project) as worker, on_host(project) as host:
        worker.do("reader = open('db-shm')")
        host.do("file = open('db-shm'); fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 128)")
        assert worker("open('db-shm', 'r+')") == "EBUSY"
        host.do("file.close()")
        worker.do("writer = open('db-shm', 'r+')")
        assert host("fcntl.lockf(open('db-shm'), fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 128)") == "EAGAIN"


@pytest.mark.only_on("seccomp", "over FUSE each side has its own pages")
def test_a_wal_database_is_shared_with_the_host(project):
    with confined(project) as worker, on_host(project) as host:
        host.do(f"{CONNECT.format(0)}; {CREATE.format('wal')}")
        worker.do(CONNECT.format(0))
        for _ in range(20):
            assert (worker(insert("worker")), host(insert("host"))) == (1, 1)
        assert worker(ROWS) == host(ROWS) == ["worker", "host"] * 20
