"""Appends land at the end and overwrite nothing, on each kind of file system, and beside mappings."""

import os

import pytest

from support.forking import forked
from support.launching import on_altered_host
from support.project import BIN, ok
from support.puppet import confined, patched

APPENDS = """
echo shell >> old; echo first >> new; echo second >> new
python -S - <<'END'
import fcntl, os
fd = os.open('old', os.O_RDWR)
fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
os.write(fd, b'switched on\\n')
fcntl.fcntl(fd, fcntl.F_SETFL, 0)
os.pwrite(fd, b'S', 0)
open('old', 'a+b', 0).write(b'and to read\\n')
END
"""
APPENDED = "Start\nshell\nswitched on\nand to read\nfirst\nsecond\n"


def test_appends_reach_the_project(project):
    project.write("old", "start\n")
    ok(project.sh(APPENDS))
    assert project.read("old") + project.read("new") == APPENDED


@pytest.mark.thorough
def test_appends_in_a_fork_reach_the_project_on_apply(project):
    project.write("old", "start\n")
    forked(project, APPENDS)
    ok(project.ctl("apply"))
    assert project.read("old") + project.read("new") == APPENDED


def test_appends_reach_a_project_on_overlayfs(project):
    project.write("../lower/old", "start\n")
    lower, upper, work = (project.top / name for name in ("lower", "upper", "work"))
    upper.mkdir()
    work.mkdir()
    layers = f"lowerdir={lower},upperdir={upper},workdir={work},userxattr"
    setup = f"mount('overlay', os.getcwd(), 'overlay', options='{layers}'); os.chdir(os.getcwd())"
    ok(on_altered_host(project, setup, BIN / "chio-run", "--", "sh", "-ec", APPENDS))
    assert (upper / "old").read_text() + (upper / "new").read_text() == APPENDED


@pytest.fixture(params=["as_it_is", "as_before_6.6"])
def worker(request, project):
    """Before 6.6, Linux can't be asked to keep mappings and uncached writes in step."""
    older = "from chio_sandbox.linux import fuse; fuse._FEATURES &= ~fuse._DIRECT_IO_ALLOW_MMAP"
    with confined(project) if request.param == "as_it_is" else patched(project, older) as puppet:
        yield puppet


def append_on_host(file, data):
    with file.open("ab") as end:
        end.write(data)


def test_a_mapped_file_takes_turns_with_the_host(project, worker):
    log = project.write("log", "start.")
    worker.do("log = open('log', 'a+b', 0); mapped = mmap.mmap(log.fileno(), 0); mapped[0]")
    expected = b"start."
    for turn in range(3):
        append_on_host(log, b"host.")
        worker.do(f"log.write(b'worker.'); mapped[{turn}] -= 32; mapped.flush()")
        expected = expected[: turn + 1].upper() + expected[turn + 1 :] + b"host.worker."
        assert log.read_bytes() == expected
    assert worker("os.pread(log.fileno(), 99, 0), mmap.mmap(log.fileno(), 0)[:]") == (expected, expected)


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "the other shares its pages with the host")
def test_a_page_whose_tail_linux_zeroed_late_keeps_the_hosts_append(project, worker):
    log = project.write("log", "start.")
    worker.do("log = open('log', 'r+b', 0)")
    append_on_host(log, b"host.")
    assert worker.eventually("os.fstat(log.fileno()).st_size == 11")

    # Linux's race can't be staged, so the worker makes the same page.
    worker.do("mapped = mmap.mmap(log.fileno(), 0); mapped[:] = b'START.' + bytes(5); mapped.flush()")
    assert log.read_bytes() == b"START.host."
    worker.do("mapped[6:] = bytes(5); mapped.flush()")
    assert log.read_bytes() == b"START." + bytes(5)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["r+b", "a+b"])
def test_a_changed_page_is_not_written_over_what_the_host_appended_meanwhile(project, worker, mode):
    log = project.write("log", "start.")
    worker.do(f"log = open('log', '{mode}', 0); mapped = mmap.mmap(log.fileno(), 0); mapped[0] -= 32")
    append_on_host(log, b"host.")
    worker.do("os.pread(log.fileno(), 99, 0); mapped[1] -= 32")
    assert worker.eventually("os.fstat(log.fileno()).st_size == 11")
    worker.do("mapped.flush()")
    assert log.read_bytes() == b"STart.host."

    worker.do("mapped = mmap.mmap(log.fileno(), 0); mapped[6] -= 32; mapped.flush()")
    assert log.read_bytes() == b"STart.Host."


@pytest.mark.thorough
@pytest.mark.parametrize(
    "grow",
    ["log.write(b'xxxx')", "log.truncate(10)", "os.posix_fallocate(log.fileno(), 0, 10)"],
    ids=["append", "truncate", "fallocate"],
)
def test_a_mapping_writes_to_what_the_worker_added_itself(project, worker, grow):
    log = project.write("log", "start.")
    worker.do("log = open('log', 'a+b', 0); mapped = mmap.mmap(log.fileno(), 0); mapped[0] -= 32")
    worker.do(f"{grow}; longer = mmap.mmap(log.fileno(), 10)")
    for text in (b"more", b"MORE", bytes(4)):
        worker.do(f"longer[6:] = {text}; longer.flush()")
        assert log.read_bytes() == b"Start." + text


@pytest.mark.thorough
def test_a_reader_sees_each_append_at_once(project, worker):
    log = project.write("log", ".")
    times = log.stat().st_atime_ns, log.stat().st_mtime_ns
    worker.do("writer, reader = open('log', 'ab', 0), open('log', 'rb', 0); reader.read()")
    for record in (b"one", b"two", b"three"):
        worker.do(f"writer.write({record})")
        os.utime(log, ns=times)  # as when both writes fall in one tick of the clock
        assert worker("reader.read()") == record


def test_a_page_that_was_read_at_a_stale_size_does_not_zero_an_append(project):
    log = project.write("log", "start.")
    no_events = "from chio_sandbox.linux import inotify; inotify.new_queue = lambda: open('/absent.invalid')"
    with patched(project, no_events) as worker:
        worker.do("log = open('log', 'a+b', 0); mapped = mmap.mmap(log.fileno(), 0); mapped[0]")
        append_on_host(log, b"host.")
        worker.do("log.write(b'worker.'); mapped[0] -= 32; os.utime(log.fileno()); mapped.flush()")
    assert log.read_bytes() == b"Start.host.worker."
