"""Each call has one receipt, written before its effect. Looking has none."""

import os
import resource

import pytest

from support.project import BACKEND
from support.puppet import confined


def file_calls(project):
    # Python lists the current directory once, to look for modules.
    return [call for call in project.calls() if call[2].startswith("/workspace/")]


def test_each_call_has_one_receipt(project):
    project.write("old", "text")
    steps = [
        ("fd = os.open('old', os.O_RDWR); os.write(fd, b'a'); os.write(fd, b'b'); os.read(fd, 9)", "open", "old"),
        ("os.close(os.open('old', os.O_WRONLY | os.O_TRUNC))", "open", "old"),
        ("Path('new').write_text('text')", "create", "new"),
        ("Path('new').read_text()", "open", "new"),
        ("os.mkdir('directory')", "mkdir", "directory"),
        ("os.listdir('directory')", "list", "directory"),
        ("os.rmdir('directory')", "rmdir", "directory"),
        ("os.rename('new', 'newer')", "rename", "new"),
        ("os.link('old', 'twin')", "link", "old"),
        ("os.symlink('old', 'pointer')", "symlink", "pointer"),
        ("os.truncate('newer', 1)", "truncate", "newer"),
        ("os.ftruncate(fd, 1)", "truncate", "old"),
        ("os.chmod('newer', 0o600)", "chmod", "newer"),
        ("os.utime('newer', (1, 1))", "utimes", "newer"),
        ("os.setxattr('newer', 'user.a', b'1')", "setxattr", "newer"),
        ("os.removexattr('newer', 'user.a')", "removexattr", "newer"),
        ("os.unlink('newer')", "unlink", "newer"),
        ("os.mkfifo(b'caf\\xe9')", "create", "caf%E9"),
    ]
    with confined(project) as worker:
        for source, _, _ in steps:
            worker.do(source)
    assert file_calls(project) == [("allow", op, f"/workspace/{name}") for _, op, name in steps]


def test_looking_has_no_receipt(project):
    project.write("directory/file")
    (project.workspace / "link").symlink_to("directory/file")
    with confined(project) as worker:
        worker.do("os.stat('link'); os.readlink('link'); os.statvfs('directory'); os.listxattr('link')")
        assert worker("os.access('link', os.R_OK | os.W_OK), os.path.exists('missing')") == (True, False)
    assert file_calls(project) == []


def test_a_link_is_admitted_as_its_target(project):
    project.write("real", "text")
    (project.workspace / "link").symlink_to("real")
    with confined(project) as worker:
        assert worker("Path('link').read_text()") == "text"
    assert file_calls(project) == [("allow", "open", "/workspace/real")]


def test_no_change_gets_past_a_read_only_grant(project):
    file = project.write("file", "text")
    project.write("directory/inner")
    (project.workspace / "empty").mkdir()
    changes = [
        "open('file', 'w')",
        "open('file', 'a')",
        "os.open('file', os.O_RDONLY | os.O_TRUNC)",
        "os.open('new', os.O_RDONLY | os.O_CREAT)",
        "open(f'/proc/self/fd/{fd}', 'r+')",
        "os.truncate('file', 0)",
        "os.fchmod(fd, 0o777)",
        "os.chown('file', os.getuid(), -1)",
        "os.utime(fd)",
        "os.setxattr(fd, 'user.a', b'1')",
        "os.removexattr(fd, 'user.a')",
        "os.unlink('file')",
        "os.rename('directory', 'moved')",
        "os.link('file', 'new')",
        "os.symlink('file', 'new')",
        "os.mkdir('new')",
        "os.mkfifo('new')",
        "os.rmdir('empty')",
        "socket.socket(socket.AF_UNIX).bind('new')",
    ]
    before = file.stat().st_ctime_ns, project.workspace.stat().st_ctime_ns
    with confined(project, "--allow", "/workspace:read") as worker:
        worker.do("fd = os.open('file', os.O_RDONLY)")
        assert {change: worker(change) for change in changes} == dict.fromkeys(changes, "EACCES")
    assert (file.stat().st_ctime_ns, project.workspace.stat().st_ctime_ns) == before
    assert [reason for _, _, reason in project.denials()] == ["outside the grant"] * len(changes)


def test_a_call_whose_receipt_cannot_be_written_has_no_effect(project):
    with confined(project) as worker:
        worker.do("os.mkdir('recorded')")
        resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (1, 1))
        worker.send("os.mkdir('unrecorded')")
        assert worker.process.wait(60) == 125
    assert os.listdir(project.workspace) == ["recorded"]


@pytest.mark.thorough
def test_expiry_ends_a_worker_that_holds_handles_mappings_and_locks(project):
    project.write("file", "x" * 4096)
    source = """
        import fcntl, mmap, os, time
        fd = os.open("file", os.O_RDWR)
        mapped = mmap.mmap(fd, 0)
        fcntl.lockf(fd, fcntl.LOCK_EX)
        if os.fork() == 0:
            fcntl.lockf(fd, fcntl.LOCK_EX)
        print("holding", flush=True)
        while True:
            try:
                os.pwrite(fd, b"%20d" % time.time(), 0)
            except OSError:
                pass
            mapped[100]
        """
    for lifetime in ("4s", "16s", "64s"):  # a busy host can spend a short one on starting the run
        if (result := project.python(source, "--expires", lifetime)).stdout:
            break
    assert (result.returncode, result.stdout) == (124, "holding\n")
    expires_at = project.receipts()[0]["action"]["parameters"]["grant"]["expires_at"]
    # On seccomp the file is the worker's own until a tick ends the run or, a second after the last, init holds it.
    assert int(project.read("file")[:20]) < expires_at + (0 if BACKEND == "namespaces" else 2)


def test_a_refused_attribute_has_a_receipt(project):
    project.write("file")
    with confined(project) as worker:
        for call in ("setxattr('file', {!r}, b'y')", "removexattr('file', {!r})", "getxattr('file', {!r})"):
            assert worker("os." + call.format("user.overlay.opaque")) in ("ENOTSUP", "ENODATA")
        assert worker("os.getxattr('file', 'security.selinux')") == "ENODATA"
    reason = "overlayfs takes orders from user.overlay.* attributes, so use another name"
    assert project.denials() == [("/workspace/file", "kernel", reason)] * 3


def test_a_refused_whiteout_has_a_receipt(project):
    project.write("file")
    with confined(project) as worker:
        assert worker("__import__('ctypes').CDLL(None).renameat2(-100, b'file', -100, b'moved', 4)") == -1
    assert file_calls(project) == [("deny", "rename", "/workspace/file")]
