"""What the host has changed is what the worker sees next, with no wait."""

import errno
import os
import shutil

import pytest

from chio_sandbox.linux import fuse
from support.project import BACKEND
from support.puppet import confined, patched

# Nothing expires by age, so only an event can make a test pass.
FOR_GOOD = "from chio_sandbox.brokers.files.fuse import tree; tree.CACHE_SECONDS = 3600\n"
FEW_WATCHES = "from chio_sandbox.linux import inotify; inotify.most_watches = lambda: 4\n"
NO_QUEUE = "from chio_sandbox.linux import inotify; inotify.new_queue = lambda: open('/absent.invalid')\n"
LOOK = """
def look(name):
    status = attempt(os.lstat, name)
    return status if isinstance(status, str) else (status.st_mode, status.st_size, status.st_mtime_ns)
"""


def look(path):
    try:
        status = path.lstat()
    except OSError as error:
        return errno.errorcode[error.errno]
    return status.st_mode, status.st_size, status.st_mtime_ns


def changes(top):
    directory, file = top / "a/b", top / "a/b/file"
    yield lambda: file.write_text("made")
    yield lambda: file.write_text("written again")
    yield lambda: file.chmod(0o600)
    yield lambda: os.utime(file, (1, 1))
    yield lambda: ((top / "draft").write_text("replaced"), (top / "draft").rename(file))
    yield lambda: directory.rename(top / "a/c")
    yield lambda: (top / "a/c").rename(directory)
    yield lambda: file.write_text("in a directory that came back")
    yield lambda: (shutil.rmtree(directory), directory.mkdir())
    yield lambda: file.write_text("in a directory made anew")
    yield lambda: (file.unlink(), file.symlink_to("nowhere"))
    yield lambda: file.unlink()
    yield lambda: (directory.rmdir(), directory.write_text("a file"))
    yield lambda: (directory.unlink(), directory.mkdir())


@pytest.mark.thorough
@pytest.mark.parametrize("shortage", ["", FEW_WATCHES, NO_QUEUE], ids=["watched", "few-watches", "no-queue"])
def test_names_and_attributes_are_the_hosts_at_once(each_user, shortage):
    each_user.write("a/b/other")
    names = ["a", "a/b", "a/b/file", "a/c/file", "a/b/other"]
    with patched(each_user, FOR_GOOD + shortage) as worker:
        worker.do(LOOK)
        for _ in range(3):
            for number, change in enumerate(changes(each_user.workspace)):
                worker(f"[look(name) for name in {names} * 2]")
                change()
                seen = worker(f"[look(name) for name in {names}]")
                assert seen == [look(each_user.workspace / name) for name in names], number
        worker.process.stdin.close()
        is_short = bool(shortage) and BACKEND == "namespaces"  # the other caches nothing, so it watches nothing
        assert ("inotify watches ran short" in worker.process.stderr.read()) == is_short


@pytest.mark.parametrize(
    "flags",
    [(), pytest.param(("--fork",), marks=pytest.mark.only_on("namespaces", "a copy shows no edit during a run"))],
    ids=["plain", "fork"],
)
def test_an_open_file_reads_the_hosts_new_bytes_under_the_old_times(project, flags):
    file = project.write("file", "0000")
    with patched(project, FOR_GOOD, *flags) as worker:
        worker.do("fd = os.open('file', os.O_RDONLY)")
        for digit in "123":
            file.write_text(digit * 4)
            os.utime(file, (1, 1))
            assert worker.eventually(f"os.pread(fd, 9, 0) == {digit.encode() * 4}")


def test_a_file_granted_alone_is_fresh(project):
    file = project.top / "alone"
    file.write_text("1")
    with patched(project, FOR_GOOD, "-r", file) as worker:
        for size in range(2, 5):
            worker.do(f"os.stat('{file}'); os.stat('{file}')")
            file.write_text("x" * size)
            assert worker(f"os.stat('{file}').st_size") == size


def test_another_runs_change_to_the_quarantine_is_seen(project):
    project.write("node_modules/old/index.js")
    with patched(project, FOR_GOOD) as worker, confined(project) as other:
        other.do("os.mkdir('node_modules/new')")
        for size in range(1, 4):
            for name in ("node_modules/old/index.js", "node_modules/new/index.js"):
                worker(f"os.path.exists('{name}') and os.stat('{name}').st_size")
                other.do(f"Path('{name}').write_text('x' * {size})")
                assert worker(f"os.stat('{name}').st_size") == size


def test_watches_go_with_their_directories(project):
    with patched(project, FOR_GOOD + FEW_WATCHES.replace("4", "40")) as worker:
        worker.do("for number in range(50): os.mkdir(str(number)); os.rmdir(str(number))")
        worker.process.stdin.close()
        assert "ran short" not in worker.process.stderr.read()


@pytest.mark.parametrize(("code", "sent"), [(errno.ENOSPC, errno.ENOSPC), (524, errno.EIO), (errno.ENOSYS, errno.EIO)])
def test_only_errors_that_linux_takes_are_sent(code, sent):
    assert fuse.errno_of(OSError(code, "")) == sent


def test_an_error_of_nfs_fails_only_its_call(project):
    patch = "import os\ndef fail(*_): raise OSError(524, 'ENOTSUPP')\nos.listxattr = fail"
    project.write("file")
    with patched(project, patch) as worker:
        assert worker("attempt(os.listxattr, 'file'), os.listdir()") == ("EIO", ["file"])
