"""A file that shares its inode with a cache is copied on its first change."""

import os

import pytest

from support.puppet import confined, on_host


def link_from_cache(project, name):
    cached = project.write(f"../cache/{name}", "cached", mode=0o640)
    os.setxattr(cached, "user.origin", b"cache")
    os.link(cached, project.workspace / name)
    return cached


def facts(path):
    status = path.stat()
    return path.read_text(), status.st_mode, status.st_mtime_ns, os.listxattr(path)


def test_no_kind_of_change_reaches_the_cache(each_user):
    changes = {
        "write": "Path('write').write_text('changed')",
        "append": "open('append', 'a').write('!')",
        "map": "file = open('map', 'r+b'); mmap.mmap(file.fileno(), 0)[:1] = b'C'",
        "truncate": "os.truncate('truncate', 1)",
        "chmod": "os.fchmod(os.open('chmod', os.O_RDONLY), 0o700)",
        "utime": "os.utime('utime', (1, 1))",
        "xattr": "os.removexattr('xattr', 'user.origin')",
        "link": "os.link('link', 'twin'); Path('twin').write_text('changed')",
        "rename": "os.rename('rename', 'moved'); Path('moved').write_text('changed'); os.rename('moved', 'rename')",
    }
    cached = {name: link_from_cache(each_user, name) for name in changes}
    before = {name: facts(path) for name, path in cached.items()}
    with confined(each_user) as worker:
        for change in changes.values():
            worker.do(change)

    assert {name: facts(path) for name, path in cached.items()} == before
    assert [name for name in changes if facts(each_user.workspace / name) == before[name]] == []
    assert sorted(os.listdir(each_user.workspace)) == sorted([*changes, "twin"])
    text, mode, _, attributes = facts(each_user.workspace / "append")
    assert (text, mode & 0o777, attributes) == ("cached!", 0o640, ["user.origin"])


def test_a_reader_follows_the_copy_that_only_a_change_makes(project):
    cached = link_from_cache(project, "file")
    with confined(project) as worker:
        assert worker("fd = os.open('file', os.O_RDONLY); os.pread(fd, 9, 0)") == b"cached"
        assert cached.stat().st_nlink == 2
        assert worker("Path('file').write_text('changed'); os.pread(fd, 9, 0)") == b"changed"


def test_the_cache_cannot_be_changed_through_a_name_that_has_gone(project):
    cached = link_from_cache(project, "file")
    before = facts(cached)
    with confined(project) as worker:
        worker.do("fd = os.open('file', os.O_PATH); os.unlink('file'); path = f'/proc/self/fd/{fd}'")
        for change in ("open(path, 'w')", "os.chmod(path, 0o777)", "os.truncate(path, 0)", "os.utime(path)"):
            assert worker(change) == "EACCES"
        assert worker("os.link(path, 'again', src_dir_fd=0, follow_symlinks=True)") == "ENOENT"
    assert facts(cached) == before


@pytest.mark.only_on("namespaces", "a descriptor that was handed over and locked keeps its file")
def test_locks_follow_the_copy(project):
    link_from_cache(project, "file")
    with confined(project) as worker, on_host(project) as host:
        worker.do("file = open('file'); fcntl.flock(file, fcntl.LOCK_EX); fcntl.lockf(file, fcntl.LOCK_SH)")
        worker.do("os.utime('file')")
        host.do("copy, cached = open('file', 'r+'), open('../cache/file', 'r+'); now = fcntl.LOCK_EX | fcntl.LOCK_NB")
        for lock in ("fcntl.flock", "fcntl.lockf"):
            assert host(f"attempt({lock}, copy, now), attempt({lock}, cached, now)") == ("EAGAIN", None)


def test_the_copy_of_a_sparse_file_keeps_its_holes(project):
    cached = link_from_cache(project, "file")
    with cached.open("r+b") as file:
        os.pwrite(file.fileno(), b"middle", 1 << 29)
        file.truncate(1 << 30)
    with confined(project) as worker:
        worker.do("fd = os.open('file', os.O_RDWR)")
        assert worker("os.pread(fd, 6, 0), os.pread(fd, 6, 1 << 29)") == (b"cached", b"middle")
    copy = (project.workspace / "file").stat()
    assert (copy.st_nlink, copy.st_size) == (1, 1 << 30)
    assert copy.st_blocks < 1000


def test_a_linked_read_only_file_is_copied_only_when_changed(each_user):
    cached = link_from_cache(each_user, "object")
    cached.chmod(0o444)
    with confined(each_user) as worker:
        assert worker("before = os.stat('object').st_ino; os.link('object', 'twin'); os.stat('twin').st_ino == before")
        worker.do("os.chmod('twin', 0o644); Path('twin').write_text('changed')")

    assert (cached.read_text(), cached.stat().st_mode & 0o777) == ("cached", 0o444)
