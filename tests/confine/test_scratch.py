"""With no mount namespace, the seccomp back end counts scratch space at the dispatcher."""

import mmap
import os

import psutil
import pytest

from chio_sandbox.linux import holders
from support.project import TIMEOUT
from support.puppet import confined, patched

pytestmark = pytest.mark.thorough

# Each takes 1 MiB, and the limit is passed only if all of them count.
WAYS = """
import ctypes
libc, MIB, kept = ctypes.CDLL(None), 1 << 20, []
libc.mmap.restype = ctypes.c_void_p

def new(name, size=MIB):
    os.write(fd := os.open(name, os.O_RDWR | os.O_CREAT), os.urandom(size))
    return fd

def mapped(fd):
    place = libc.mmap(None, ctypes.c_size_t(MIB), 3, mmap.MAP_SHARED, fd, ctypes.c_long(0))
    os.close(fd)
    return place

os.chdir("/tmp")
os.close(new(os.path.expanduser("~/plain")))
os.mkdir("a"); os.close(new("a/moved")); os.rename("a", "b"); os.chmod("b", 0)
os.close(new("first")); os.link("first", "second"); os.unlink("first")
written = new("written", 0); os.unlink("written")
unnamed = os.open(".", os.O_TMPFILE | os.O_RDWR)
os.close(new("read")); read = open("read"); os.unlink("read")
os.close(new("replaced")); replaced = open("replaced"); os.close(new("empty", 0)); os.rename("empty", "replaced")
mapped(new("mapped")); os.unlink("mapped")
os.ftruncate(fd := new("sparse", 0), MIB); sparse = mapped(fd)
ends = socket.socketpair(); socket.send_fds(ends[0], [b"."], [fd := new("sent")]); os.fchmod(fd, 0); os.close(fd)
os.unlink("sent")
os.close(new("reopened", 0))
"""
LATER = """
os.write(written, os.urandom(MIB)); os.write(unnamed, os.urandom(MIB)); ctypes.memmove(sparse, os.urandom(MIB), MIB)
"""


def limited(project, size):
    project.forbid_namespaces()
    return confined(
        project, "--backend", "seccomp", "--config", project.write("../l.toml", f'[limits]\nscratch = "{size}"')
    )


def test_every_way_to_hold_scratch_space_counts_until_the_limit_ends_the_run(each_user):
    with limited(each_user, "11000K") as worker:
        worker.do(WAYS)
        worker.do("time.sleep(1.5)")  # in which a search could wrongly let go of them
        worker.do(LATER + "time.sleep(0.2)")
        worker.send("Path('reopened').write_bytes(os.urandom(MIB))")
        assert worker.process.wait(TIMEOUT) == 137
        assert "in /tmp and HOME; raise limits.scratch" in worker.process.stderr.read()


def test_what_is_freed_counts_no_more_and_empty_files_are_bounded(project):
    with limited(project, "2M") as worker:
        worker.do("""
            os.chdir("/tmp")
            frees = os.unlink, lambda name: os.truncate(name, 0), lambda name: os.rename(Path("e").touch() or "e", name)
            for number, free in enumerate(frees * 2):
                Path(str(number)).write_bytes(os.urandom(1500_000)); time.sleep(0.1); free(str(number))
            for _ in range(1600):
                os.mkdir("d"); os.rmdir("d")
            time.sleep(0.2)
        """)
        worker.send("for number in range(1600): os.symlink('a', f'link{number}')")
        assert worker.process.wait(TIMEOUT) == 137


def test_a_held_file_is_not_taken_for_a_deleted_one_with_its_number_elsewhere(tmp_path):
    with open(tmp_path / "held", "w+b", 0) as file, open(tmp_path / "mapped", "w+b", 0) as other:
        other.write(b"text")
        with mmap.mmap(other.fileno(), 0):
            held = [os.fstat(each.fileno()) for each in (file, other)]
            twins = [os.stat_result((each.st_mode, each.st_ino, each.st_dev + 1, 0, *each[4:])) for each in held]
            assert holders.held_by([os.getpid()], held + twins) == {(each.st_dev, each.st_ino) for each in held}


def test_a_new_file_that_cannot_be_counted_leaves_no_descriptor(project):
    patch = """if True:
        import os
        from chio_sandbox.confine.seccomp.scratch import Scratch
        Scratch.add = lambda self, directory, made: directory.shown == "/tmp" and os.dup(-1)"""
    with patched(project, patch, "--backend", "seccomp") as worker:
        assert worker("open('/tmp/uncounted', 'x')") == "EBADF"
        assert not [each for each in psutil.Process(worker.process.pid).open_files() if "uncounted" in each.path]
