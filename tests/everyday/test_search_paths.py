"""A relative entry in the caller's search paths must not make a supervisor load code from the workspace."""

import sys

from support.project import ok

CALLER = """
from chio_sandbox import Computer
print(Computer.open("workspace").run(["sh", "-c", "echo $PYTHONPATH"], capture_output=True, text=True).stdout, end="")
"""


def test_the_python_api_keeps_relative_entries_for_the_worker_alone(project):
    for folder in (".", "src"):
        project.write(f"{folder}/sitecustomize.py", f"open('{project.top}/loaded', 'w')")
    project.write("libseccomp.so.2", "not a library")
    caller = {"PYTHONPATH": ":src", "LD_LIBRARY_PATH": ":/nowhere"}
    assert ok(project.native(sys.executable, "-c", CALLER, cwd=project.top, env=caller)).stdout == ":src\n"
    assert not (project.top / "loaded").exists()
