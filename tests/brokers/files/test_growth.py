"""The broker's work and memory follow what the worker uses, not what it has used or could."""

import os

import pytest

from support.puppet import confined, patched

COUNTING_ENTRIES = """
from chio_sandbox.linux import files
def read_dir(fd, read_dir=files.read_dir, notes=open({notes!r}, "ab", 0)):
    for batch in read_dir(fd):
        notes.write(bytes(len(batch)))
        yield batch
files.read_dir = read_dir
"""
# At each statfs, notes how many of the FUSE code's allocations are alive.
COUNTING_BLOCKS = """
import tracemalloc
from chio_sandbox.brokers.files.fuse import lookups, tree
def statfs(*arguments, statfs=lookups.Lookups.statfs, notes=open({notes!r}, "a")):
    tracemalloc.start()
    ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/files/fuse/*")])
    print(len(ours.traces), file=notes, flush=True)
    return statfs(*arguments)
lookups.Lookups.statfs = statfs
"""
CHURN = """
def churn(names):
    for name in map(str, names):
        os.mkdir(name), open(f'{name}/a', 'w').close(), os.link(f'{name}/a', f'{name}/b'), os.listdir(name)
        os.rename(f'{name}/a', f'{name}/b'), os.stat(f'{name}/a')  # to Linux, a new name
        os.unlink(f'{name}/a'), os.rename(f'{name}/b', f'{name}.b'), os.unlink(f'{name}.b'), os.rmdir(name)
    os.statvfs('.')
"""


def crowded(project, count):
    first = project.write("queue/0")
    for name in range(1, count):
        os.link(first, f"{first.parent}/{name}")
    return sorted(map(str, range(count)))


def test_the_first_entry_costs_a_small_part_of_a_large_directory(project, tmp_path):
    crowded(project, 10_000)
    notes = tmp_path / "entries"
    with patched(project, COUNTING_ENTRIES.format(notes=str(notes))) as worker:
        worker.do("pass")
        before = notes.stat().st_size
        worker.do("next(os.scandir('queue'))")
        assert 0 < notes.stat().st_size - before < 4000


def test_a_large_directory_that_changes_as_it_is_read_gives_each_lasting_name_once(project):
    names = crowded(project, 2500)
    with confined(project) as worker:
        seen = worker("entries = os.scandir('queue'); [next(entries).name for _ in range(50)]")
        for name in seen:
            (project.workspace / "queue" / name).unlink()
        assert sorted(seen + worker("[entry.name for entry in entries]")) == names


@pytest.mark.only_on("namespaces", "the other's positions are of its own making")
def test_a_position_far_past_the_end_lists_nothing(project):
    with confined(project) as worker:
        worker.do("import ctypes; fd = os.open('.', os.O_RDONLY); os.lseek(fd, 1 << 62, os.SEEK_SET)")
        assert worker("ctypes.CDLL(None).getdents64(fd, ctypes.create_string_buffer(4096), 4096)") == 0


@pytest.mark.only_on("namespaces", "these are the tables of FUSE")
def test_nothing_is_kept_for_a_removed_name(project, tmp_path):
    notes = tmp_path / "blocks"
    with patched(project, COUNTING_BLOCKS.format(notes=str(notes))) as worker:
        worker.do(CHURN + "churn([]); churn(range(20)); churn(range(20, 140))")
    *_, before, after = map(int, notes.read_text().split())
    assert before > 0
    assert after - before < 60
