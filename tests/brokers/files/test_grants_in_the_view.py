"""What a worker finds under narrow grants and with further resources."""

import os
import socket

from support.project import BACKEND, ok
from support.puppet import confined

OUTSIDE = ("kernel", "outside the grant")


def test_a_hidden_name_outside_the_grant_is_recorded_only_if_it_exists(each_user):
    each_user.write("src/main.py")
    each_user.write("src-private/deep/key")
    beside = each_user.write("../beside/deep/file")
    with confined(each_user, "--allow", "/workspace/src:read") as worker:
        for path in ("src-private/deep/key", "missing/deep/key", str(beside), "../missing", "/etc/shadow"):
            assert worker(f"open({path!r})") == "ENOENT"
    assert each_user.denials() == [("/workspace/src-private", *OUTSIDE), (f"{each_user.top}/beside", *OUTSIDE)]


def test_listings_show_only_what_is_granted_and_the_way_there(project):
    for path in ("a/b/granted/file", "a/b/other", "a/other", "other", "single"):
        project.write(path)
    grants = ("/workspace/a/b/granted:read", "/workspace/single:read", "/workspace/not-yet:read,write")
    with confined(project, *(f"--allow={grant}" for grant in grants)) as worker:
        assert worker("[(top, directories, files) for top, directories, files in os.walk('.')]") == [
            (".", ["a"], ["single"]),
            ("./a", ["b"], []),
            ("./a/b", ["granted"], []),
            ("./a/b/granted", [], ["file"]),
        ]
        assert worker("sorted(os.listdir('..'))") == ["home", "workspace"]
        assert worker("os.mkdir('not-yet'), sorted(os.listdir())") == (None, ["a", "not-yet", "single"])
    assert project.denials() == []


def test_making_a_name_outside_the_grant_fails_alike_whether_or_not_it_exists(project):
    project.write("out/file")
    project.write("taken", "text")
    with confined(project, "--allow", "/workspace/out:read,write") as worker:
        for attempt in ("open({!r}, 'x')", "os.mkdir({!r})", "os.rename('out/file', {!r})"):
            assert worker(attempt.format("taken")) == worker(attempt.format("free")) == "EACCES"
    assert project.read("taken") == "text"


def test_a_write_only_grant_gives_no_way_to_read(project):
    project.write("drop/theirs", "private")
    project.write("open/file")
    with confined(project, "--allow", "/workspace/drop:write", "--allow", "/workspace/open:read,write") as worker:
        worker.do("Path('drop/mine').write_text('handed in'); fd = os.open('drop/theirs', os.O_WRONLY | os.O_APPEND)")
        attempts = [
            "open('drop/theirs')",
            "open('drop/theirs', 'r+')",
            "open('drop/new', 'w+')",
            "open(f'/proc/self/fd/{fd}')",
            "os.listdir('drop')",
            "os.getxattr('drop/theirs', 'user.a')",
            "os.rename('drop/theirs', 'open/taken')",
            "os.link('drop/theirs', 'open/taken')",
            "os.rename('drop', 'open/taken')",
            "os.symlink('../drop/theirs', 'open/pointer'); open('open/pointer')",
            "os.unlink('drop/theirs'); open(f'/proc/self/fd/{fd}')",
        ]
        assert {attempt: worker(attempt) for attempt in attempts} == dict.fromkeys(attempts, "EACCES")
    assert project.read("drop/mine") == "handed in"


def test_no_second_name_makes_a_read_only_file_writable(project):
    project.write("kept/file", "text")
    project.write("out/file")
    with confined(project, "--allow", "/workspace:read", "--allow", "/workspace/out:read,write") as worker:
        assert worker("os.link('kept/file', 'out/twin')") == "EACCES"
        assert worker("os.rename('kept/file', 'out/moved')") == "EACCES"
        assert worker("os.rename('out/file', 'kept/file')") == "EACCES"
        assert worker("os.symlink('../kept/file', 'out/pointer'); open('out/pointer', 'w')") == "EACCES"
    assert project.read("kept/file") == "text"


def test_access_reports_what_both_the_grant_and_the_mode_allow(each_user):
    expected = {"ro/file": "r--", "ro/tool": "r-x", "ro": "r-x", "wo/file": "-w-", "wo/tool": "-w-", "wo": "-wx"}
    expected |= {"rw/file": "rw-", "rw/tool": "rwx", "rw/sealed": "r--", "rw": "rwx", "hidden/file": "---", ".": "r-x"}
    for directory in ("ro", "wo", "rw", "hidden"):
        for name, mode in (("file", 0o644), ("tool", 0o755), ("sealed", 0o444)):
            each_user.write(f"{directory}/{name}", mode=mode)
    grants = ("/workspace/ro:read", "/workspace/wo:write", "/workspace/rw:read,write")
    with confined(each_user, *(f"--allow={grant}" for grant in grants)) as worker:
        rights = "''.join(c if os.access({!r}, bit) else '-' for c, bit in zip('rwx', (4, 2, 1)))"
        assert {path: worker(rights.format(path)) for path in expected} == expected


def test_further_directories_can_be_read_or_written(each_user):
    data, out = each_user.write("../data/set", "numbers").parent, each_user.write("../out/old").parent
    with confined(each_user, "-r", data, "-w", out) as worker:
        assert worker("Path('../data/set').read_text()") == "numbers"
        assert worker("open('../data/set', 'a')") == "EACCES"
        worker.do("Path('result').write_text('done'); os.rename('result', '../out/result'); os.unlink('../out/old')")
    assert (os.listdir(out), each_user.read("../out/result")) == (["result"], "done")
    assert each_user.denials() == [(f"{data}/set", *OUTSIDE)]


def test_a_single_file_is_granted_without_its_neighbours(each_user):
    readable, writable, _ = (each_user.write(f"../data/{name}", name) for name in ("readable", "writable", "other"))
    with confined(each_user, "-r", readable, "-w", writable) as worker:
        worker.do("os.chdir('../data'); Path('writable').write_text(Path('readable').read_text())")
        assert worker("sorted(os.listdir())") == ["readable", "writable"]
        assert worker("open('other')") == "ENOENT"
        assert worker("open('readable', 'w')") == worker("open('new', 'w')") == "EACCES"
        assert worker("os.unlink('writable')") in ("EACCES", "EBUSY")
    assert writable.read_text() == "readable"


def test_a_single_file_follows_its_name_when_the_host_replaces_it(project):
    file = project.write("../data/settings", "first")
    with confined(project, "-r", file) as worker:
        worker.do("path = '../data/settings'; old = os.open(path, os.O_RDONLY)")
        project.write("../data/draft", "the second").rename(file)
        worker.do("new = os.open(path, os.O_RDONLY); os.pread(old, 99, 0)")
        assert worker("os.pread(new, 99, 0)") == b"the second"
        worker.do("os.close(old); os.close(new)")
        file.unlink()
        assert worker("open(path)") == "ENOENT"
        file.symlink_to(project.write("../data/other", "not granted"))
        assert worker("Path(path).read_text()") in ("ENOENT", "ESTALE")
        project.write("../data/draft", "third").rename(file)
        assert worker("Path(path).read_text()") == "third"


def test_a_declared_resource_is_refused_until_it_is_granted(each_user):
    declare = ("--resource", f"/secrets={each_user.write('../vault/.env', 'KEY=1').parent}")

    refused = each_user.sh("cat /secrets/.env", *declare)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert each_user.denials() == [("/secrets/.env", *OUTSIDE)]

    assert ok(each_user.sh("cat /secrets/.env", *declare, "--allow", "/secrets:read")).stdout == "KEY=1"
    assert each_user.calls() == [("allow", "open", "/secrets/.env")]


def test_a_resource_inside_the_workspace_is_not_reached_by_the_workspaces_grant(project):
    inner = project.write("config/private/token", "secret").parent
    with confined(project, "--resource", f"/private={inner}") as worker:
        assert worker("open('config/private/token')") == "ENOENT"
        assert worker("os.listdir('config')") == []
        assert worker("os.rename('config', 'moved')") in ("EBUSY", "EACCES")
        assert worker("os.rename('config/private', 'moved')") in ("EBUSY", "EACCES")
        worker.do("Path('config/beside').write_text('fine')")
    assert ("/private/token", *OUTSIDE) in project.denials()
    assert project.read("config/private/token") == "secret"


def test_a_nested_resource_has_its_own_rights_and_name(project):
    inner = project.write("vendor/library", "code").parent
    with confined(project, "--resource", f"/vendor={inner}", "--allow", "/vendor:read") as worker:
        assert worker("Path('vendor/library').read_text(), Path('/vendor/library').read_text()") == ("code", "code")
        assert worker("open('vendor/library', 'w')") == "EACCES"
    assert project.denials() == [("/vendor/library", *OUTSIDE)]


def test_a_directory_that_the_host_swaps_for_a_link_is_not_followed(project):
    project.write("directory/file", "inside")
    outside = project.write("../outside/file", "outside").parent
    with confined(project) as worker:
        worker.do("directory = os.open('directory', os.O_RDONLY); os.stat('directory/file')")
        (project.workspace / "directory").rename(project.workspace / "away")
        (project.workspace / "directory").symlink_to(outside)
        read = worker("os.read(os.open('file', os.O_RDWR, dir_fd=directory), 9)")
        assert read in ((b"inside",) if BACKEND == "seccomp" else ("ENOENT", "ESTALE"))  # it follows, as Linux does
        worker("os.open('file', os.O_RDWR | os.O_TRUNC, dir_fd=directory)")
        assert worker("open('directory/file')") == "ENOENT"
    assert project.read("../outside/file") == "outside"


def test_the_hosts_sockets_and_fifos_are_dead_ends(project):
    os.mkfifo(project.workspace / "fifo")
    reader = os.open(project.workspace / "fifo", os.O_RDONLY | os.O_NONBLOCK)
    with open(reader), socket.socket(socket.AF_UNIX) as server, confined(project) as worker:
        server.bind(f"{project.workspace}/socket")
        server.listen()
        assert worker.eventually("os.path.exists('socket')")
        assert worker("socket.socket(socket.AF_UNIX).connect('socket')") == "ECONNREFUSED"
        assert worker("os.open('fifo', os.O_WRONLY | os.O_NONBLOCK)") == "ENXIO"
