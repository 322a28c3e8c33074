"""Locks hold among workers and against the host, and a request that waits never holds up another."""

import os
import signal

import pytest

from support.launching import descendants
from support.project import TIMEOUT
from support.puppet import confined, on_host

HELPERS = """
def ofd(file, how):
    kind = {fcntl.LOCK_SH: fcntl.F_RDLCK, fcntl.LOCK_EX: fcntl.F_WRLCK}.get(how & ~fcntl.LOCK_NB, fcntl.F_UNLCK)
    command = fcntl.F_OFD_SETLK if how & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW
    fcntl.fcntl(file, command, struct.pack('hhqqi4x', kind, 0, 0, 0, 0))

def fork(function):
    pid = os.fork()
    if pid == 0:
        os._exit(attempt(function) is not None)
    return pid

def is_free(how, *span, name='file'):
    return os.waitpid(fork(lambda: lock(open(name, 'r+'), how | fcntl.LOCK_NB, *span)), 0)[1] == 0

def is_waiting(pid):
    # A request that was sent before this one has been read by the time this one is answered.
    os.listdir()
    return Path(f'/proc/{pid}/stat').read_text().split()[2] == 'S'

posix, flock = fcntl.lockf, fcntl.flock
SH, EX, UN, NB = fcntl.LOCK_SH, fcntl.LOCK_EX, fcntl.LOCK_UN, fcntl.LOCK_NB
"""
each_kind = pytest.mark.parametrize("kind", ["posix", "ofd", "flock"])


@pytest.fixture
def sides(project):
    project.write("file", "text")
    with confined(project) as worker, on_host(project) as host:
        for side in (worker, host):
            side.do(HELPERS + "lock = posix; file = open('file', 'r+')")
        yield worker, host


@pytest.mark.thorough
@each_kind
def test_a_lock_on_either_side_holds_on_both(sides, kind):
    for side in sides:
        side.do(f"lock = {kind}")
    for holder in sides:
        for how, free in (("SH", (True, False)), ("EX", (False, False)), ("UN", (True, True))):
            holder.do(f"lock(file, {how})")
            for side in sides:
                assert side.eventually(f"(is_free(SH), is_free(EX)) == {free}")
    worker, host = sides
    worker.do("lock(file, EX); file.close()")
    assert host.eventually("is_free(EX)")


@each_kind
def test_a_killed_or_interrupted_waiter_leaves_the_lock_to_the_rest(sides, kind):
    worker, host = sides
    host.do(f"{kind}(file, EX)")
    worker.do(f"killed, patient = (fork(lambda: {kind}(open('file', 'r+'), EX)) for _ in range(2))")
    assert worker.eventually("is_waiting(killed) and is_waiting(patient)")
    assert worker("os.kill(killed, signal.SIGKILL); os.waitpid(killed, 0)[1]") == 9
    worker.do("signal.signal(signal.SIGALRM, lambda *_: os.close(-1)); signal.setitimer(signal.ITIMER_REAL, 0.1, 0)")
    assert worker(f"{kind}(file, EX)") == "EBADF"
    assert worker("os.waitpid(patient, os.WNOHANG)") == (0, 0)
    host.do(f"{kind}(file, UN)")
    assert worker("os.waitpid(patient, 0)[1]") == 0


def test_posix_locks_hold_a_range_for_their_process(sides):
    worker, host = sides
    worker.do("lock(file, EX, 10, 10)")
    for side in sides:
        assert side("is_free(EX, 10, 0), is_free(EX, 1, 19), is_free(EX, 0, 20)") == (True, False, True)
    worker.do(
        """
        def holder():
            asked = struct.pack('hhqqi4x', fcntl.F_WRLCK, 0, 0, 0, 0)
            return struct.unpack('hhqqi4x', fcntl.fcntl(file, fcntl.F_GETLK, asked))
        expected = (fcntl.F_WRLCK, 0, 10, 10, os.getpid())
        """
    )
    assert worker("holder()[0] == fcntl.F_UNLCK")
    assert worker("os.waitpid(fork(lambda: None if holder() == expected else 'wrong'), 0)[1]") == 0
    worker.do("again = open('file', 'r+'); lock(again, EX | NB); again.close()")
    assert host("is_free(EX)") is True


def test_a_shared_lock_can_be_raised_through_another_descriptor(sides):
    worker, host = sides
    worker.do("reader = open('file'); lock(reader, SH, 10, 0); lock(file, EX, 10, 10)")
    assert host("is_free(SH, 10, 0), is_free(EX, 10, 0), is_free(SH, 10, 10)") == (True, False, False)


def test_a_lock_brings_what_its_last_holder_wrote(sides):
    worker, host = sides
    assert worker("os.pread(file.fileno(), 9, 0)") == b"text"
    host.do("was = os.stat('file'); Path('file').write_text('TEXT'); os.utime('file', ns=(0, was.st_mtime_ns))")
    assert worker("lock(file, SH); os.pread(file.fileno(), 9, 0)") == b"TEXT"


def test_a_lock_file_made_read_only_still_serves_as_a_lock(each_user):
    with confined(each_user) as worker, on_host(each_user) as host:
        host.do(HELPERS)
        worker.do("fd = os.open('file', os.O_CREAT | os.O_RDWR, 0o444); fcntl.lockf(fd, fcntl.LOCK_EX)")
        assert host("posix(open('file'), SH | NB)") == "EAGAIN"
        worker.do("os.close(os.dup(fd))")
        assert host("posix(open('file'), SH | NB)") is None


def test_a_run_that_ends_while_waiting_for_a_lock_ends(project):
    project.write("file")
    with on_host(project) as host:
        host.do("file = open('file', 'r+'); fcntl.flock(file, fcntl.LOCK_EX)")
        result = project.sh("flock file echo never & flock -w 0.2 file echo never; echo $?")
    assert (result.returncode, result.stdout) == (0, "1\n")


@pytest.mark.thorough
@each_kind
def test_a_lock_is_free_as_soon_as_its_file_is_closed(sides, kind):
    sides[0].do(f"def turn():\n  with open('file', 'r+') as held: {kind}(held, EX | NB)")
    assert sides[0]("{attempt(turn) for _ in range(50)}") == {None}


def anchor_of(worker):
    return descendants(worker.process.pid)[0]


@pytest.mark.only_on("namespaces", "it has an anchor")
def test_a_run_that_holds_a_lock_ends_if_its_anchor_is_killed(sides):
    worker, host = sides
    worker.do("lock(file, EX)")
    os.kill(anchor_of(worker), signal.SIGKILL)
    assert worker.process.wait(TIMEOUT) == 125
    assert host("is_free(EX)") is True


@pytest.mark.only_on("namespaces", "it has an anchor")
def test_a_wait_that_is_interrupted_while_mappings_are_saved_ends(sides):
    worker, host = sides
    host.do("lock(file, EX, 1, 10)")
    worker.do("""
        lock(file, EX, 1, 0)
        signal.signal(signal.SIGALRM, lambda *_: os.close(-1))
        def interrupt():
            for act in (lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM), os.listdir):
                time.sleep(0.1); act()
            print(None, flush=True)
        """)
    os.kill(anchor := anchor_of(worker), signal.SIGSTOP)
    try:
        worker("threading.Thread(target=interrupt).start(); lock(file, SH, 1, 10)")
    finally:
        os.kill(anchor, signal.SIGCONT)
    assert worker.receive() == "EBADF"


MAPPING = "data = open('data', 'r+b'); mapped = mmap.mmap(data.fileno(), 0)"


@pytest.mark.thorough
@pytest.mark.parametrize(
    "turn",
    [
        "posix(data, EX); mapped[0] += 1; posix(data, UN)",
        "flock(data, EX); mapped[0] += 1; flock(data, UN)",
        "ofd(data, EX); mapped[0] += 1; ofd(data, SH); ofd(data, UN)",
        "posix(file, EX); mapped[0] += 1; posix(file, UN)",
        "with open('file', 'r+') as held: posix(held, EX); mapped[0] += 1",
        "with open('file') as held: flock(held, EX); mapped[0] += 1",
    ],
    ids=["posix", "flock", "lowered", "lock-file", "closed", "released"],
)
def test_a_mapping_that_both_sides_write_under_a_lock_loses_nothing(project, sides, turn):
    data = project.write("data", "\0" * 100)
    for side in sides:
        side.do(MAPPING)
    for _ in range(20):
        for side in sides:
            side.do(turn)
    assert data.read_bytes()[0] == 40


def test_each_side_keeps_what_it_wrote_to_its_own_locked_part_of_a_page(project, sides):
    data, (worker, host) = project.write("data", "." * 8), sides
    for side, start, text in ((worker, 0, b"work"), (host, 4, b"host")):
        side.do(f"{MAPPING}; posix(data, EX, 4, {start}); mapped[{start}:{start + 4}] = {text}")
    for side in (host, worker):
        side.do("posix(data, UN)")
    assert data.read_text() == "workhost"


@pytest.mark.parametrize(
    "change",
    [
        "os.pwrite(data.fileno(), b'xx', 0)",
        "data.truncate(0); data.truncate(2)",
        "open('data', 'w').close(); data.truncate(2)",
    ],
)
def test_a_mapping_can_put_back_the_bytes_that_a_file_had_when_it_was_locked(project, sides, change):
    data = project.write("data", "ab")
    sides[0].do(f"{MAPPING}; posix(file, EX); mapped[0]; {change}; mapped[:] = b'ab'; posix(file, UN)")
    assert data.read_text() == "ab"


def test_a_lock_brings_what_was_written_to_a_file_that_has_lost_its_name(project, sides):
    worker, host = sides
    worker.do("os.pread(file.fileno(), 9, 0)")
    host.do("os.unlink('file'); mapped = mmap.mmap(file.fileno(), 0)")
    for text in (b"1111", b"2222"):
        assert worker.eventually("not os.path.exists('file')")
        host.do(f"lock(file, EX); mapped[:] = {text}; lock(file, UN)")
        assert worker("lock(file, SH), os.pread(file.fileno(), 9, 0), lock(file, UN)") == (None, text, None)
