"""No size of tree, and nothing that a worker holds, runs the supervisor out of descriptors."""

import os
import subprocess

import pytest

from chio_sandbox.brokers.files.operations.base import TOO_MANY_OPEN
from support.puppet import confined

DESCRIPTORS = 256
HOARD = """
held = []
def hoard(take):
    while not isinstance(result := attempt(take), str):
        held.append(result)
    return result
"""


@pytest.mark.thorough
def test_tens_of_thousands_of_files(project):
    for directory in range(400):
        first = project.write(f"tree/{directory}/0")
        for name in range(1, 50):
            os.link(first, f"{first.parent}/{name}")
    for name in range(3000):
        os.link(first, f"{first.parent}/a long name, so that the listing takes many replies {name}")
    with confined(project, descriptors=DESCRIPTORS) as worker:
        count = "sum(os.path.isfile(f'{top}/{name}') for top, _, names in os.walk('tree') for name in names)"
        assert worker(count) == 23_000
        assert worker("subprocess.call('rm -r tree/399'.split()), len(os.listdir('tree'))") == (0, 399)


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "/proc doesn't tell where so deep a working directory has moved")
def test_paths_longer_than_linux_takes_in_one_call(project):
    name, depth = "n" * 200, 60
    try:
        with confined(project, descriptors=DESCRIPTORS) as worker:
            worker.do(
                f"os.mkdir('top'); os.chdir('top')\nfor _ in range({depth}): os.mkdir({name!r}); os.chdir({name!r})"
            )
            worker.do("Path('file').write_text('deep'); os.rename('/workspace/top', '/workspace/moved')")
            assert worker("os.listdir(), Path('file').read_text()") == (["file"], "deep")
            assert worker(f"os.mkdir({'n' * 256!r})") == "ENAMETOOLONG"
        assert project.calls()[-1] == ("allow", "open", "/workspace/moved" + f"/{name}" * depth + "/file")
    finally:
        subprocess.run(["rm", "-rf", "top", "moved"], cwd=project.workspace, check=True)


@pytest.mark.thorough
def test_more_levels_than_the_supervisor_has_descriptors(project):
    try:
        with confined(project, descriptors=DESCRIPTORS) as worker:
            worker.do("for _ in range(300): os.mkdir('d'); os.chdir('d')")
            worker.do("Path('file').write_text('deep'); os.chdir('/workspace'); os.rename('d', 'moved')")
            assert worker("Path('moved/' + 'd/' * 299 + 'file').read_text()") == "deep"
    finally:
        subprocess.run(["rm", "-rf", "d", "moved"], cwd=project.workspace, check=True)


def test_the_bound_on_open_files_stops_no_other_call(project):
    project.write("file")
    for number in range(DESCRIPTORS):
        project.write(f"many/{number}")
    with confined(project, descriptors=DESCRIPTORS) as worker:
        assert worker(HOARD + "hoard(lambda: open(f'many/{len(held)}', 'r+'))") == "ENFILE"
        assert worker("open('new', 'w')") == "ENFILE"
        assert worker("os.mkdir('directory'), sorted(os.listdir())") == (None, ["directory", "file", "many"])
        worker.do("held.clear()")
        assert worker.eventually("attempt(Path('file').read_text) == ''")
    assert ("/workspace/new", "kernel", TOO_MANY_OPEN) in project.denials()


@pytest.mark.thorough
@pytest.mark.only_on("namespaces", "the other keeps no lock or reader for a worker")
def test_the_bound_on_locks_stops_no_other_call(project):
    with confined(project, descriptors=DESCRIPTORS) as worker:
        worker.do(
            """
            files = [open(str(name), 'w+') for name in range(20)]
            reader, writer = os.pipe()
            children = []
            for _ in range(20):
                children.append(os.fork())
                if children[-1] == 0:
                    results = [attempt(fcntl.lockf, file, fcntl.LOCK_SH) for file in files]
                    os.write(writer, str(results[-1]).encode())
                    signal.pause()
                last = os.read(reader, 99)
            """
        )
        assert worker("last") == b"ENOLCK"
        assert worker("Path('new').write_text('text'), len(os.listdir())") == (4, 21)
        worker.do("for pid in children: os.kill(pid, signal.SIGKILL); os.waitpid(pid, 0)")
        assert worker("{fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB) for file in files}") == {None}


@pytest.mark.only_on("namespaces", "the other keeps no lock or reader for a worker")
def test_database_indexes_and_removed_files_are_bounded_too(project):
    with confined(project, descriptors=DESCRIPTORS) as worker:
        assert worker(HOARD + "hoard(lambda: open(f'{len(held)}-shm', 'w'))") == "ENOLCK"
        worker.do("for _ in range(170): os.mknod('gone'); held.append(os.open('gone', os.O_PATH)); os.unlink('gone')")
        assert worker("Path('new').write_text('text')") == 4
