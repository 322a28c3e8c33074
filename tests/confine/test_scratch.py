"""With no mount namespace, the seccomp back end counts scratch space at the dispatcher."""

import pytest

from support.project import TIMEOUT
from support.puppet import confined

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
