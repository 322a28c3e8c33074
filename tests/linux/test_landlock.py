"""Landlock on its own, in a process that is otherwise unconfined."""

import subprocess
import sys

TRIALS = """
import os
from chio_sandbox.linux import landlock, process

def allowed(action, *arguments):
    try:
        action(*arguments)
    except PermissionError:
        return False
    return True

process.prctl(38, 1)  # no_new_privs
landlock.restrict({"used": landlock.USE, "read": landlock.READ, "single": landlock.USE})
for path in ("used/file", "read/file", "single", "other/file"):
    print(path, allowed(os.open, path, os.O_RDONLY), allowed(os.open, path, os.O_WRONLY))
print("rename", allowed(os.rename, "used/file", "used/inner/file"))
"""


def test_only_the_given_rights_remain(tmp_path):
    for path in ("used/file", "used/inner/other", "read/file", "single", "other/file"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).touch()
    result = subprocess.run([sys.executable, "-c", TRIALS], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.splitlines() == [
        "used/file True True",
        "read/file True False",
        "single True True",
        "other/file False False",
        "rename True",
    ]
