"""What the broker lets Linux keep or skip must save requests, and must not show."""

import contextlib
import hashlib
import itertools
import json
import os
import random
import re
import time

import pytest

from chio_sandbox.brokers.files.fuse import caching, tree
from chio_sandbox.linux.fuse import Op
from support.project import ok
from support.puppet import confined, on_host, patched

pytestmark = pytest.mark.only_on("namespaces", "these are shortcuts of FUSE")

LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
# These versions would keep a listing too long, so they are given none to keep.
KEEPS_LISTINGS = not (6, 9) <= LINUX <= (6, 13)
# Before 6.6, Linux can't map an uncached file shared, so the shortcuts that go past its cache are not taken.
CAN_SKIP_THE_CACHE = LINUX >= (6, 6)

# Each request is noted in a file on the host. Nothing expires, and any directory's ctime is trusted.
NOTING = """
from chio_sandbox.brokers.files.fuse import listings
from chio_sandbox.brokers.files.fuse import server
listings.is_settled, listings.FRESH_SECONDS, listings.KEPT_SECONDS = lambda status: True, 1e9, 1e9
answer, notes = server.FileBroker._answer, open({notes!r}, "ab", 0)
server.FileBroker._answer = lambda self, request: (notes.write(bytes([request.op])), answer(self, request))
"""


@contextlib.contextmanager
def noting(project, tmp_path, patch="", *flags):
    """A worker, and a function that runs a step in it and counts the requests of some kinds."""
    notes = tmp_path / "requests"
    with patched(project, NOTING.format(notes=str(notes)) + patch, *flags) as worker:
        worker.do("pass")

        def requests(source, *ops):
            start = notes.stat().st_size
            worker.do(source)
            return sum(op in ops for op in notes.read_bytes()[start:])

        yield worker, requests


@pytest.fixture
def noted(project, tmp_path):
    with noting(project, tmp_path) as both:
        yield both


def test_a_directory_is_read_once_but_each_listing_has_its_receipt(project, tmp_path):
    project.write("directory/a")  # before the run, or the echo of this would make Linux read it again
    with noting(project, tmp_path) as (worker, requests):
        listing = "assert os.listdir('directory') == ['a']"
        were_read = [bool(requests(listing, Op.READDIR, Op.READDIRPLUS)) for _ in range(3)]
        assert were_read == [True, not KEEPS_LISTINGS, not KEEPS_LISTINGS]
        worker.process.stdin.close()
        worker.process.wait()
    assert project.calls().count(("allow", "list", "/workspace/directory")) == 3


def test_a_kept_listing_gives_way_to_any_change(project, noted):
    worker, _ = noted
    directory = project.write("directory/0").parent
    names = ["0"]
    for name in "123":
        assert worker("os.listdir('directory') and sorted(os.listdir('directory'))") == names
        before = directory.stat()
        time.sleep(0.02)  # past the clock's tick
        project.write(f"directory/{name}")
        os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns))
        names.append(name)
    assert (
        worker("os.listdir('directory') and os.unlink('directory/0') or sorted(os.listdir('directory'))") == names[1:]
    )


def test_emptying_a_directory_whose_listing_was_kept_misses_no_name(project, noted):
    worker, _ = noted
    for number in range(400):
        project.write(f"directory/{number:0200}")
    worker.do(
        """
        os.listdir('directory')
        for number, entry in enumerate(os.scandir('directory')):
            os.unlink(entry.path)
            if number % 50 == 0:
                os.listdir('directory')  # makes Linux drop what it kept
        """
    )
    assert not os.listdir(project.workspace / "directory")


def test_a_held_directory_shows_changes_that_leave_its_mtime(project, noted):
    worker, _ = noted
    directory = project.write("directory/0").parent
    before = directory.stat()
    assert worker("fd = os.open('directory', os.O_RDONLY); os.listdir(fd)") == ["0"]
    for old, new in ("01", "12"):
        time.sleep(0.02)
        (directory / old).rename(directory / new)
        os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert worker.eventually(f"os.listdir(fd) == ['{new}']")
    worker.do("os.stat(fd); os.close(fd); os.mkdir('after the release')")
    assert worker("os.stat('directory').st_mtime_ns") == before.st_mtime_ns


def test_a_held_directory_that_has_changed_is_read_each_time(project, noted):
    worker, requests = noted
    directory = project.write("directory/0").parent
    time.sleep(0.02)
    worker.do("fd = os.open('directory', os.O_RDONLY); os.listdir(fd)")
    (directory / "0").rename(directory / "1")
    assert worker.eventually("os.listdir(fd) == ['1']")
    before = directory.stat()
    (directory / "1").rename(directory / "2")
    os.utime(directory, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert worker("os.listdir(fd)") == ["2"]
    worker.do("os.close(fd); os.mkdir('after the release')")
    listing = "assert os.listdir('directory') == ['2']"
    assert [bool(requests(listing, Op.READDIR, Op.READDIRPLUS)) for _ in range(4)][-1] is not KEEPS_LISTINGS


# With no fstat, which would tell Linux of the change.
BARE_LISTING = """
import ctypes

def names_in(fd):
    os.lseek(fd, 0, os.SEEK_SET)
    names, buffer = [], ctypes.create_string_buffer(32 << 10)
    while size := ctypes.CDLL(None).getdents64(fd, buffer, len(buffer)):
        assert size > 0
        records = buffer.raw[:size]
        while records:
            names.append(records[19 : records.index(0, 19)].decode())
            records = records[struct.unpack_from('H', records, 16)[0] :]
    return sorted(set(names) - {'.', '..'})
"""


@pytest.mark.parametrize("reopens", [False, True], ids=["rewound", "opened again"])
def test_a_listing_is_not_joined_to_the_start_of_an_earlier_one(project, noted, reopens):
    worker, _ = noted
    for number in range(600):
        project.write(f"directory/{number:0200}")
    time.sleep(0.02)
    first = worker("fd = os.open('directory', os.O_RDONLY); entries = os.scandir(fd); next(entries).name")
    worker.do(BARE_LISTING + "entries.close()")
    if reopens:
        worker.do("os.close(fd); os.mkdir('after the release'); fd = os.open('directory', os.O_RDONLY); os.stat(fd)")
    (project.workspace / "directory" / first).unlink()
    expected = sorted(os.listdir(project.workspace / "directory"))
    assert [worker("names_in(fd)") == expected for _ in range(3)] == [True] * 3


@pytest.mark.parametrize(
    ("patch", "flags"),
    [
        ("listings.is_settled = lambda status: False", ()),
        ("listings.KEPT_SECONDS = 0", ()),
        ("server.fuse.abilities = lambda init: server.fuse.Abilities()", ()),
        ("", ("--fork",)),
    ],
    ids=["just changed", "listed long ago", "a Linux that would keep it too long", "in a fork"],
)
def test_a_directory_is_read_each_time(project, tmp_path, patch, flags):
    project.write("directory/a")
    with noting(project, tmp_path, patch, *flags) as (_, requests):
        assert all(requests("os.listdir('directory')", Op.READDIR, Op.READDIRPLUS) for _ in range(3))


def test_a_kept_listing_gives_way_to_a_further_grant(project, tmp_path):
    project.write("directory/a")
    with noting(project, tmp_path) as (_, requests):
        requests("os.listdir('directory')")
        ok(project.ctl("allow", "last", "-r", project.write("../beside/file").parent))
        assert requests("os.listdir('directory')", Op.READDIR, Op.READDIRPLUS)


# Every file gets a lease, and none ends.
LEASING = """
from chio_sandbox.brokers.files.fuse import tree
from chio_sandbox.brokers.files.fuse.coherence import leases
tree.is_settled, leases._FIRST, leases._RENEWED = lambda status: True, (3600, 99), (3600, 99)
leases._SLOW_SECONDS = 1e9
"""
UNHEARD = "from chio_sandbox.linux import inotify; inotify.decode = lambda records: []"


def test_a_leased_file_is_not_asked_about_until_it_changes_unheard(project, tmp_path):
    file, other = project.write("directory/file"), project.write("directory/other")
    gone, link = project.write("directory/gone"), project.write("directory/link")
    with noting(project, tmp_path, LEASING + UNHEARD) as (worker, requests):
        worker.do("os.chdir('directory'); [os.stat(name) for name in os.listdir()]")
        assert requests(f"time.sleep({tree.CACHE_SECONDS + 0.2}); os.stat('file')", Op.LOOKUP, Op.GETATTR) == 0
        file.write_text("longer")
        other.unlink(), project.write("directory/other/inside"), gone.unlink()
        link.unlink(), link.symlink_to("other")
        assert worker.eventually("os.stat('file').st_size == 6")
        assert worker.eventually("os.path.exists('link/inside') and not os.path.exists('gone')")
        file.parent.chmod(0o600)
        assert worker.eventually("attempt(os.stat, 'other/inside') == 'EACCES'")
        file.parent.chmod(0o700)


def test_no_lease_is_given_while_rechecks_are_slow(project, tmp_path):
    patch = LEASING + "leases._SLOW_SECONDS = -1; tree.CACHE_SECONDS = 0"
    with noting(project, tmp_path, patch) as (_, requests):
        deadline = time.monotonic() + 30
        for number in itertools.count():
            project.write(f"{number}/file")
            if requests(f"[os.stat('{number}/file') for _ in range(50)]", Op.LOOKUP, Op.GETATTR) >= 50:
                break
            assert time.monotonic() < deadline


def test_a_lease_ends_with_its_grant(project):
    file = project.write("../beside/deep/file", "text")
    with patched(project, LEASING) as worker:
        worker.do("pass")
        grant = json.loads(ok(project.ctl("allow", "last", "--json", "-r", file.parent.parent)).stdout)["id"]
        assert worker(f"fd = os.open('{file}', os.O_RDONLY); os.read(fd, 9)") == b"text"
        ok(project.ctl("revoke", grant))
        assert worker.eventually(f"not os.path.exists('{file}') and attempt(os.pread, fd, 9, 0) == 'EACCES'")


def test_only_an_old_ctime_is_trusted(tmp_path):
    assert (tree.is_settled(tmp_path.stat()), tree.is_settled(os.stat(os.__file__))) == (False, True)


def test_flush_requests_are_skipped_until_a_read_only_handle_is_locked(project, noted):
    worker, requests = noted
    project.write("file", "text")
    steps = "open('file').close(); open(f'new{time.time()}', 'x').close()"
    assert requests(steps, Op.FLUSH) == (0 if CAN_SKIP_THE_CACHE else 1)
    with on_host(project) as host:
        is_free = "attempt(lambda: fcntl.lockf(open('file', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)) is None"
        worker.do("file = open('file'); fcntl.lockf(file, fcntl.LOCK_SH)")
        assert host(is_free) is False
        worker.do("file.close()")
        assert host.eventually(is_free)
        worker.do("file = open('file'); fcntl.lockf(file, fcntl.LOCK_SH); os.close(os.dup(file.fileno()))")
        assert host(is_free) is True
    assert requests("file.close(); " + steps, Op.FLUSH) == 3


@pytest.mark.parametrize("name", ["file", "link"])
def test_closing_a_reader_drops_the_lock_that_its_process_holds_already(project, name):
    project.write("file", "text")
    with confined(project) as worker, on_host(project) as host:
        worker.do("os.link('file', 'link'); file = open('file', 'r+'); fcntl.lockf(file, fcntl.LOCK_EX)")
        worker.do(f"reader = open('{name}'); os.close(os.dup(reader.fileno()))")
        assert host("fcntl.lockf(open('file', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)") is None


def test_a_close_that_went_unheard_never_drops_a_later_lock(project):
    project.write("file", "text")
    with confined(project) as worker, on_host(project) as host:
        worker.do(
            """
            reader = open('file')
            fcntl.lockf(reader, fcntl.LOCK_SH)
            child = subprocess.Popen('cat', stdin=subprocess.PIPE, pass_fds=[reader.fileno()])
            reader.close()
            writer = open('file', 'r+')
            fcntl.lockf(writer, fcntl.LOCK_EX)
            child.communicate()
            os.mkdir('after the release')
            """
        )
        assert host("fcntl.lockf(open('file', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"


def large(project, name, start):
    file = project.write(name)
    file.write_bytes(start)
    os.truncate(file, caching.LARGE_FILE)
    return file


def test_a_large_file_is_cached_if_it_is_text_or_a_database_or_was_read_in_bits(project, noted):
    _, requests = noted
    large(project, "text", b"a line\n" * 1000)
    large(project, "database", b"SQLite format 3\0")
    large(project, "binary", b"\0")
    in_bits = "with open({!r}, 'rb', 0) as file: [file.read(16) for _ in range(300)]".format
    assert requests(in_bits("text"), Op.READ) < 10
    assert requests(in_bits("database"), Op.READ) < 10
    assert requests(in_bits("binary"), Op.READ) in ([300] if CAN_SKIP_THE_CACHE else range(10))
    assert requests(in_bits("binary"), Op.READ) < 10


def test_a_large_file_reads_and_maps_as_on_the_host(each_user):
    file = large(each_user, "file", b"\0" + random.Random(0).randbytes(3 << 20))
    with file.open("ab") as end:
        end.write(b"the end")
    source = f"""
        import hashlib, mmap, os
        fd, digest = os.open('file', os.O_RDONLY), hashlib.sha256()
        for offset in (0, 1, 4095, {caching.LARGE_FILE - (1 << 20)}, {caching.LARGE_FILE}):
            for size in (1, 32 << 10, (1 << 20) - 8192, 1 << 20, (2 << 20) + 1):
                digest.update(os.pread(fd, size, offset))
        for sharing in (mmap.MAP_SHARED, mmap.MAP_PRIVATE):
            digest.update(mmap.mmap(fd, 0, sharing, mmap.PROT_READ)[-7:])
        print(digest.hexdigest())
    """
    with on_host(each_user) as host:
        expected = host(source.replace("print(", "("))
    assert ok(each_user.python(source)).stdout.strip() == expected != hashlib.sha256().hexdigest()


def test_a_short_read_of_a_large_file_that_the_host_cuts_spoils_no_later_read(project):
    file = large(project, "file", b"\0" + b"a" * (1 << 20))
    with confined(project) as worker:
        worker.do("fd = os.open('file', os.O_RDONLY)")
        os.truncate(file, 100_001)
        assert worker("len(os.pread(fd, 1 << 19, 0)), os.pread(fd, 1 << 19, 1 << 20)") == (100_001, b"")
        assert worker("os.pread(fd, 1 << 16, 1) == b'a' * (1 << 16)") is True
