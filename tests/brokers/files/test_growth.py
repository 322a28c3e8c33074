"""The supervisor forgets the files that a run has made and removed, and only those."""

import os

from chio_sandbox.brokers.files.quarantine import bases
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, Layer
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from support.project import ok
from support.puppet import patched

# At a mkdir of "count", it notes how many entries the tables of these classes have.
COUNTING = """
import gc
from chio_sandbox.brokers.files.operations.naming import NameOperations
from chio_sandbox.guards import swept_paths
swept_paths._SPARE = swept_paths.SweptPaths._most = 0
notes = open({notes!r}, "a", 1)
KEEPERS = "Provenance UndoRecorder UndoHistory TrackedPath Host Changes Bases SecretsGuard".split()

def counting(self, directory, name, mode, mkdir=NameOperations.mkdir):
    if name == "count":
        gc.unfreeze()
        keepers = [each for each in gc.get_objects() if type(each).__name__ in KEEPERS]
        assert {{type(each).__name__ for each in keepers}} == set(KEEPERS)
        tables = [getattr(each, name) for each in keepers for name in getattr(each, "__slots__", None) or vars(each)]
        print(sum(len(table) for table in tables if isinstance(table, (set, dict, list))), file=notes)
    return mkdir(self, directory, name, mode)

NameOperations.mkdir = counting
"""
CHURN = """
def churn(numbers):
    for number in numbers:
        os.unlink(f'users/{number}')
        for place in ('.', 'node_modules', 'node_modules/new'):
            os.makedirs(top := f'{place}/{number}')
            open(f'{top}/draft.json', 'x').close()
            os.rename(top, top := f'{top}-moved')
            os.rename(f'{top}/draft.json', f'{number}.json')
            os.rename(f'{number}.json', f'{number}.pyc')
            os.unlink(f'{number}.pyc')
            os.rmdir(top)
    os.mkdir('count')
    os.rmdir('count')
"""


def test_no_table_grows_with_the_files_that_come_and_go(project, tmp_path):
    project.write("node_modules/same.js", "same")
    for number in range(65):
        project.write(f"users/{number}")
    with patched(project, COUNTING.format(notes=str(tmp_path / "counts"))) as worker:
        worker.do("open('.env', 'w').write('TOKEN=its own'); open('node_modules/same.js', 'w').write('same')")
        worker.do(CHURN + "churn(range(5)); churn(range(5, 65))")
        worker.process.stdin.close()
        worker.process.wait()
    before, after = map(int, (tmp_path / "counts").read_text().split())
    assert after - before < 60 + 30, "each of 60 rounds may leave only the hash of the user's file"
    # What stayed is still known at the end: the secret as the worker's own, and the file as no change.
    assert ok(project.sh("cat .env")).stdout == "TOKEN=its own"
    assert not list(project.state.rglob("same.js"))


def test_reading_the_bases_keeps_only_those_that_may_count(tmp_path, monkeypatch):
    monkeypatch.setattr(bases, "_MOST_UNSWEPT", 0)
    for path in ("host/replaced", "upper/made", f"upper/config{SIDECAR}"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    descriptors = [os.open(tmp_path / name, os.O_PATH) for name in ("host", "upper")]
    noted = bases.Bases(Layer(*descriptors), str(tmp_path / "bases"))
    for path in ("/replaced", "/made", "/config", *(f"/gone-{number}" for number in range(100))):
        noted.note(path, Zone(ZoneRule.HELD, path))
    read = [base.path for base in noted.read()]
    for fd in descriptors:
        os.close(fd)
    assert read[:3] == ["/replaced", "/made", "/config"]
    assert len(read) < 10
