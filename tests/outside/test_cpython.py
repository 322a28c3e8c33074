"""CPython's own file tests, with their temporary files in the workspace: what passes natively passes confined."""

import json
import sys

import pytest

from support.project import BACKEND, ok

# For each module, the tests that pass natively but not confined, and why.
EXCEPTIONS = {
    "test_os": {
        "ChownFileTests.test_chown_without_permission": "no other uid is mapped, so chown fails with EINVAL, not EPERM",
    },
    "test_shutil": {
        "TestMisc.test_disk_usage": "it measures Python's own dir, a runtime mount, which reports no blocks in use",
    },
    "test_pathlib": {},
    "test_tempfile": {},
    "test_posix": {},
    "test_mmap": {},
}
if BACKEND == "seccomp":
    EXCEPTIONS |= {"test_os": {}, "test_shutil": {}}  # it has no unmapped uid, and no mounts
    for name in ("splice", "splice_offset_in", "splice_offset_out"):
        EXCEPTIONS["test_os"][f"FileTests.test_{name}"] = "splice could hang the supervisor, so it fails with EINVAL"

RUNNER = """
import json, os, sys, unittest

class Result(unittest.TestResult):
    def addSuccess(self, test):
        outcomes[test.id()] = "passed"

module, report = sys.argv[1:]
outcomes, result = {}, Result()
unittest.defaultTestLoader.loadTestsFromName(f"test.{module}").run(result)
for test, why in result.skipped + result.failures + result.errors:
    outcomes[getattr(test, "test_case", test).id()] = why
with open(report, "w") as file:
    json.dump({name.removeprefix(f"test.{module}."): outcome for name, outcome in outcomes.items()}, file)
"""


def outcomes(project, module, confined):
    directory = project.workspace / ("confined" if confined else "native")
    directory.mkdir()
    report = directory.with_suffix(".json")
    command = ("env", f"TMPDIR={directory}", sys.executable, "-c", RUNNER, module, report)
    if confined:
        ok(project.run("--workspace", project.workspace, "--", *command, cwd=directory, timeout=400))
    else:
        ok(project.native(*command, cwd=directory, timeout=400))
    return json.loads(report.read_text())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("module", EXCEPTIONS)
def test_what_passes_natively_passes_confined(ordinary_project, module):
    native = outcomes(ordinary_project, module, confined=False)
    confined = outcomes(ordinary_project, module, confined=True)

    passing = {name for name, outcome in native.items() if outcome == "passed"}
    lost = {name: confined.get(name, "not run") for name in passing if confined.get(name) != "passed"}
    print(f"{module}: {len(native)} tests, {len(passing)} pass natively, {len(passing) - len(lost)} of them confined")
    assert len(passing) > len(native) / 2, "this Python lacks its test package, or the package is broken"
    unlisted = [f"{name}: {why}" for name, why in sorted(lost.items()) if name not in EXCEPTIONS[module]]
    assert not unlisted, "\n".join(unlisted)
    # One that this Python lacks, or that doesn't pass natively on this host, says nothing either way.
    assert not (EXCEPTIONS[module].keys() & passing) - lost.keys(), "these exceptions are stale"
