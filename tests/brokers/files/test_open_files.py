"""Whether the worker holds the host's descriptor or the broker does, an open file or directory behaves alike."""

import json
import os

import pytest

from support.attempts import on_host
from support.project import ok
from support.puppet import confined

CALLS = """import ctypes; libc = ctypes.CDLL(None)
libc.opendir.restype = libc.readdir.restype = libc.telldir.restype = ctypes.c_void_p"""


def test_writes_follow_a_file_into_quarantine_and_out_of_it(each_user):
    with confined(each_user) as worker:
        worker.do(
            "file = open('draft', 'ab', 0); file.write(b'one '); os.rename('draft', '.envrc'); file.write(b'two ')"
        )
        worker.do("with open('.envrc', 'ab') as other: other.write(b'three ')")
        worker.do("file.write(b'four!'); os.truncate('.envrc', 18); os.fchmod(file.fileno(), 0o600)")
        assert worker("Path('.envrc').read_text(), os.stat('.envrc').st_mode & 0o777") == ("one two three four", 0o600)
        assert os.listdir(each_user.workspace) == []
        worker.do("os.rename('.envrc', 'plain'); file.write(b' five')")
    assert each_user.read("plain") == "one two three four five"
    assert ("allow", "chmod", "/workspace/.envrc") in each_user.calls()


def test_a_write_stays_off_the_host_once_its_file_is_held(project):
    project.write("env/tool", "users ")
    with confined(project) as worker:
        worker.do("file = open('env/tool', 'ab', 0); Path('env/pyvenv.cfg').write_text('home = /usr')")
        worker.do("with open('env/tool', 'ab') as other: other.write(b'one ')")
        worker.do("file.write(b'two')")
        assert (worker("Path('env/tool').read_text()"), project.read("env/tool")) == ("users one two", "users ")
    ok(project.ctl("apply", "quarantine"))
    assert project.read("env/tool") == "users one two"


def test_a_linked_file_that_is_moved_into_quarantine_takes_no_write_back_to_the_host(project):
    ok(project.sh("exec 3> one; ln one two; mv one mise.toml; echo planted >> mise.toml", "-q"))
    assert (os.listdir(project.workspace), project.read("two")) == (["two"], "")


def test_a_ref_passes_when_its_last_writer_has_closed_it(project):
    commit = on_host(project, "git init -q; git commit -q --allow-empty -m one; git rev-parse HEAD")
    ref = project.workspace / ".git/refs/heads/new"
    with confined(project) as worker:
        worker.do(f"first, *others = (open({str(ref)!r}, 'wb', 0) for _ in range(3)); first.write({commit.encode()!r})")
        worker.do("first.close(); os.listdir()")
        assert not ref.exists()
        worker.do("others.clear()")  # Linux reports these two closes as one
        assert worker.eventually(f"Path({str(ref)!r}).exists() and os.listdir()")
        worker.do("os.mkdir('after')")
        assert ref.read_text() == commit


def test_undo_restores_a_file_that_is_truncated_through_a_swapped_descriptor(project):
    project.write("file", "the user's")
    with confined(project) as worker:
        worker.do(f"""
            {CALLS.splitlines()[0]}
            theirs, own, done = os.open('file', os.O_RDONLY), os.open('/tmp/own', os.O_RDWR | os.O_CREAT), False
            def swap():
                while not done: libc.dup2(theirs, 99); libc.dup2(own, 99)
            threading.Thread(target=swap).start()
            any(attempt(os.ftruncate, 99, 0) is None and not os.lseek(theirs, 0, os.SEEK_END) for _ in range(3000))
            done = True; os.mkdir('made')
            """)
    ok(project.ctl("undo", "last"))
    assert project.read("file") == "the user's"


def test_undo_restores_a_file_whose_writer_hid_in_a_socket(ordinary_project):
    ordinary_project.write("file", "the user's")
    with confined(ordinary_project) as worker:
        worker.do("""
            ends, fds = socket.socketpair(), [os.open('file', os.O_WRONLY) for _ in range(2)]
            os.chmod('file', 0o200); socket.send_fds(ends[0], [b'.'], fds[:1]); [*map(os.close, fds)]; os.stat('file')
            os.write(socket.recv_fds(ends[1], 1, 1)[1][0], b'planted by the worker')
            """)
    ok(ordinary_project.ctl("undo", "last"))
    assert ordinary_project.read("file") == "the user's"


def test_a_working_directory_outlives_its_move_into_quarantine(project):
    script = """
        mkdir -p made/bin plain; echo one > made/bin/tool; echo two > plain/tasks.json
        cd made/bin; echo home > ../pyvenv.cfg; cat tool
        cd ../../plain; mv ../plain ../.vscode; cat tasks.json; /bin/pwd
        """
    assert ok(project.sh(script, "-q")).stdout == f"one\ntwo\n{project.workspace}/.vscode\n"
    assert [name for _, _, names in os.walk(project.workspace) for name in names] == []


@pytest.mark.parametrize("flags", [(), ("--backend", "seccomp")])
def test_a_working_directory_is_not_the_one_that_takes_its_name(project, flags):
    project.write("node_modules/a/old")
    with confined(project, *flags) as worker:
        worker.do("def here(): return os.path.basename(os.getcwd()), os.listdir()")
        worker.do("os.chdir('node_modules/a'); os.rename('../a', '../b'); os.rename('../b', '../a')")
        assert worker("here()") == ("a", ["old"])
        worker.do("os.rename('../a', '../b'); os.mkdir('../a'); Path('../a/new').touch()")
        assert worker("here()") == ("b", ["old"])
        assert worker("fd = os.open('../a', os.O_RDONLY); os.path.samestat(os.fstat(fd), os.stat('../a'))") is True
        assert worker("os.fchdir(fd); here()") == ("a", ["new"])
        assert worker("os.rename('../a', '../c'); os.mkdir('../a'); here()") == ("c", ["new"])
        assert worker("os.chdir('../a'); here()") == ("a", [])


def test_a_long_listing_has_each_name_once_while_they_are_removed(project):
    names = [f"{'n' * 100}{number}" for number in range(700)]
    for name in names:
        project.write(f"many/{name}")
    with confined(project) as worker:
        worker.do("Path('many/.envrc').write_text('held'); fd = os.open('many', os.O_RDONLY)")
        worker.do(f"{CALLS}\nstream = ctypes.c_void_p(libc.opendir(b'many'))")
        worker.do("def name(): return ctypes.string_at(libc.readdir(stream) + 19)")
        worker.do("[name() for _ in range(9)]; mark = libc.telldir(stream); ahead = [name() for _ in range(400)]")
        assert worker("libc.seekdir(stream, ctypes.c_void_p(mark)); [name() for _ in range(400)] == ahead") is True
        worker.do("slow = os.scandir('many'); seen = [next(slow).name]")
        worker.do("for number in range(270): next(os.scandir('/usr/bin'), None)")  # each is abandoned
        worker.do("for entry in slow: seen.append(entry.name); os.unlink(entry.path)")
        assert sorted(worker("seen")) == sorted([*names, ".envrc"])


def test_a_listing_in_small_pieces_goes_on_after_many_others(project):
    """As musl's programs read, when they descend between two pieces."""
    for number in range(9):
        project.write(f"few/{number}")
    with confined(project) as worker:
        worker.do(f"{CALLS}\nfd, piece = os.open('few', os.O_RDONLY), ctypes.create_string_buffer(72)")
        sizes = [worker("libc.getdents64(fd, piece, 72)")]
        worker.do("for _ in range(140): os.listdir('/tmp')")
        assert sizes + worker("[libc.getdents64(fd, piece, 72) for _ in range(4)]") == [72, 72, 72, 48, 0]


def test_a_lock_on_a_directory_outlasts_its_listing(project):
    with confined(project) as worker:
        worker.do(
            f"{CALLS}\nstream = ctypes.c_void_p(libc.opendir(b'.')); fcntl.flock(libc.dirfd(stream), fcntl.LOCK_EX)"
        )
        worker.do("libc.readdir(stream)")
        assert worker("fcntl.flock(os.open('.', os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)") == "EAGAIN"


@pytest.mark.only_on("seccomp", "over FUSE an open file is taken back")
def test_a_revoked_path_ends_the_run_only_while_a_file_of_it_is_open(project):
    file = project.write("../late/file", "text")
    with confined(project) as worker:
        worker.do("pass")
        for keeping in ("open({!r}).close()", "kept = open({!r})"):
            grant = json.loads(ok(project.ctl("allow", "last", "--json", "-r", "../late")).stdout)["id"]
            worker.do(keeping.format(str(file)))
            ok(project.ctl("revoke", grant))
            if "close" in keeping:
                assert worker(f"open({str(file)!r})") == "ENOENT"
        assert worker.process.wait(60) == 124
        assert f"may still be open: {file}" in worker.process.stderr.read()


def test_a_write_through_a_descriptor_that_was_hidden_in_a_socket_can_be_undone(project):
    project.write("file", "users")
    with confined(project) as worker:
        worker.do("ends = socket.socketpair(); first, second = (os.open('file', os.O_WRONLY) for _ in range(2))")
        worker.do("socket.send_fds(ends[0], [b'.'], [first]); os.close(first); os.close(second); os.listdir()")
        worker.do("fd, = socket.recv_fds(ends[1], 1, 1)[1]; os.write(fd, b'workers'); os.close(fd)")
    ok(project.ctl("undo"))
    assert project.read("file") == "users"
