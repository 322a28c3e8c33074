"""The host goes on changing files while a worker runs."""

import os
import shutil
import time

import pytest

from support.puppet import confined, patched


def test_an_open_sees_the_hosts_current_bytes(project):
    file = project.write("file", "short")
    send = "fd = os.open('file', os.O_RDONLY); r, w = os.pipe(); os.read(r, os.sendfile(w, fd, 0, 99)).decode()"
    with confined(project) as worker:
        for read in ("Path('file').read_text()", send):
            for text in ("short", "grown a good deal", "GROWN A GOOD DEAL", "cut"):
                file.write_text(text)
                assert worker(read) == text
            project.write("draft", "replaced by a rename").rename(file)
            assert worker(read) == "replaced by a rename"


def test_an_open_just_after_a_save_sees_all_of_it(project):
    file = project.write("file")
    with confined(project) as worker:
        worker.do("r, w = os.pipe()")
        for size in range(1, 80):
            with file.open("w") as saving:
                time.sleep(size % 40 / 40_000)  # so that the write meets each step of the truncation's echo
                saving.write("x" * size)
            assert worker("len(os.read(r, os.sendfile(w, os.open('file', os.O_RDONLY), 0, 99)))") == size


def test_an_open_sees_all_of_a_file_that_grew_while_it_was_looked_up(project):
    file = project.write("data-journal", "short")  # Linux looks such a name up each time
    patch = f"""
from chio_sandbox.brokers.files.fuse.server import FileBroker, Op
def answer(broker, request, answer=FileBroker._answer):
    if request.op == Op.LOOKUP and request.pid and request.arguments[0] == {file.name!r}:
        with open({str(file)!r}, 'a') as file: file.write('+')
    answer(broker, request)
FileBroker._answer = answer
"""
    with patched(project, patch) as worker:
        worker.do("r, w = os.pipe()")
        for _ in range(10):
            assert worker(f"os.sendfile(w, os.open({file.name!r}, os.O_RDONLY), 0, 99)") == file.stat().st_size


def test_a_handle_keeps_the_file_that_the_host_replaced(project):
    file = project.write("file", "the old one")
    with confined(project) as worker:
        worker.do("old = os.open('file', os.O_RDONLY)")
        project.write("draft", "new").rename(file)
        assert worker("Path('file').read_text(), os.read(old, 99)") == ("new", b"the old one")


def test_the_hosts_appends_are_not_overwritten(project):
    log = project.write("log")
    with confined(project) as worker, log.open("a", 1) as host:
        worker.do("log = open('log', 'a', 1)")
        for turn in range(3):
            worker.do(f"print('worker {turn}', file=log)")
            print(f"host {turn}", file=host)
    assert log.read_text() == "".join(f"worker {turn}\nhost {turn}\n" for turn in range(3))


def test_an_open_never_fails_because_the_host_keeps_writing(project):
    log = project.write("log")
    with confined(project) as worker, log.open("ab", 0) as host:
        worker.do(
            """
            failures = []
            def keep_opening():
                failures.extend(filter(None, (attempt(lambda: open('log').close()) for _ in range(150))))
            threads = [threading.Thread(target=keep_opening) for _ in range(4)]
            """
        )
        worker.send("[t.start() for t in threads]; [t.join() for t in threads]; os.mkdir('done'); failures")
        while not (project.workspace / "done").exists() and worker.process.poll() is None:
            host.write(b".")
        assert worker.receive() == []


def test_names_and_attributes_catch_up(project):
    doomed, growing = project.write("doomed"), project.write("growing")
    with confined(project) as worker:
        assert worker("os.path.exists('new'), os.path.exists('doomed')") == (False, True)
        worker.do("fd = os.open('growing', os.O_RDONLY); os.read(fd, 9)")
        project.write("new")
        doomed.unlink()
        growing.write_text("more")
        assert worker("sorted(os.listdir())") == ["growing", "new"]
        assert worker("os.path.exists('new') and not os.path.exists('doomed')") is True
        assert worker.eventually("os.read(fd, 9) == b'more'")


def test_creating_goes_by_what_the_host_has_now(project):
    doomed = project.write("doomed")
    with confined(project) as worker:
        worker.do("os.stat('doomed'); os.path.exists('taken'); os.path.exists('shared')")
        doomed.unlink()
        project.write("taken")
        project.write("shared", "host ")
        assert worker("open('taken', 'x')") == "EEXIST"
        worker.do("open('shared', 'a').write('worker'); Path('doomed').write_text('again')")
    assert (project.read("shared"), project.read("doomed")) == ("host worker", "again")


def test_a_name_may_change_its_kind(project):
    project.write("was-directory/file")
    was_file = project.write("was-file")
    with confined(project) as worker:
        worker.do("os.stat('was-directory/file'); os.stat('was-file')")
        shutil.rmtree(project.workspace / "was-directory")
        os.unlink(was_file)
        project.write("was-directory", "a file")
        project.write("was-file/file", "in a directory")
        assert worker("Path('was-directory').read_text()") == "a file"
        assert worker.eventually("attempt(Path('was-file/file').read_text) == 'in a directory'")


@pytest.mark.thorough
def test_an_open_never_fails_because_the_host_keeps_replacing_the_file(project):
    file = project.write("file", "whole")
    with confined(project) as worker:
        worker.do(
            """
            seen = set()
            def keep_reading():
                seen.update(attempt(lambda: os.stat('file') and Path('file').read_text()) for _ in range(150))
            threads = [threading.Thread(target=keep_reading) for _ in range(4)]
            """
        )
        worker.send("[t.start() for t in threads]; [t.join() for t in threads]; os.mkdir('done'); seen")
        while not (project.workspace / "done").exists() and worker.process.poll() is None:
            project.write("draft", "whole").rename(file)
        assert worker.receive() == {"whole"}


def test_an_open_finds_the_new_file_after_the_old_one_was_used(project):
    log = project.write("log", "old")
    with confined(project) as worker:
        worker.do("old = os.open('log', os.O_RDWR)")
        log.rename(project.workspace / "log.1")
        project.write("log", "new")
        assert worker("os.read(old, 9), os.listxattr(old), Path('log').read_text()") == (b"old", [], "new")


def test_a_directory_that_the_host_opens_up_again_can_be_used(each_user):
    each_user.write("outer/inner/file", "text")
    with confined(each_user) as worker:
        worker.do("os.chdir('outer/inner'); os.chmod('..', 0)")
        (each_user.workspace / "outer").chmod(0o755)
        assert worker("Path('file').read_text()") == "text"


def test_a_working_directory_that_the_host_shuts_is_shut(each_user):
    directory = each_user.write("directory/file").parent
    with confined(each_user) as worker:
        worker.do("os.chdir('directory')")
        directory.chmod(0)
        assert worker.eventually("attempt(os.stat, f'new{time.time()}') == 'EACCES'")


def test_an_open_sees_new_bytes_under_the_old_size_and_times(project):
    file = project.write("file", "0" * 5000)
    with confined(project) as worker:
        for digit in "123":
            file.write_text(digit * 5000)
            os.utime(file, (1, 1))
            assert worker("Path('file').read_text()") == digit * 5000


def test_an_uncached_write_reaches_a_later_reader_and_its_mapping(project):
    project.write("file", "aaaa")
    with confined(project) as worker:
        worker.do(
            """
            import mmap
            writer, reader = os.open('file', os.O_WRONLY), os.open('file', os.O_RDONLY)
            mapped = mmap.mmap(reader, 0, prot=mmap.PROT_READ)
            """
        )
        for text in (b"bbbb", b"cccc"):
            assert worker(f"mapped[0] and os.pwrite(writer, {text}, 0), mapped[:], os.pread(reader, 9, 0)") == (
                4,
                text,
                text,
            )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "first", ["directory", pytest.param("link", marks=pytest.mark.only_on("namespaces", "it pins a symlink"))]
)
@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("Path('name/inner/file').read_text()", "new"),
        ("os.listdir('name/inner')", ["file"]),
        ("Path('name/inner/made').write_text('new')", 3),
        ("os.link('name/inner/file', 'linked')", None),
    ],
    ids=["read", "list", "make", "link"],
)
def test_a_name_that_the_host_gave_to_another_kind_of_file_never_looks_absent(project, first, question, answer):
    project.write("directory/inner/file", "old" if first == "directory" else "new")
    project.write("other/inner/file", "old" if first == "link" else "new")
    (project.workspace / "link").symlink_to("other")
    (project.workspace / first).rename(name := project.workspace / "name")
    with confined(project) as worker:
        worker.do("Path('name/inner/file').read_text(); held = os.open('name', os.O_PATH | os.O_NOFOLLOW)")
        name.rename(project.workspace / "aside")
        (project.workspace / ("link" if first == "directory" else "directory")).rename(name)
        # The broker learns of it through a descriptor, where Linux has no path to look up again.
        use = "os.open('.', os.O_RDONLY, dir_fd=held)" if first == "directory" else "os.readlink('', dir_fd=held)"
        worker(use)
        assert worker(question) == answer


@pytest.mark.thorough
def test_edits_on_the_host_while_a_run_ends_do_not_fail_it(project):
    file = project.write("file")
    for _ in range(8):
        with project.start("chio-run", "-q", "--", "cat", "file") as run:
            while run.poll() is None:
                file.touch()
            assert run.returncode == 0, run.stderr.read()
