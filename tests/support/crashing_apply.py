"""Kill an apply before each of its changes to the disk in turn: crashing_apply.py STAGING

Run in a project that has one fork. Each kill is followed by a recovery that is killed too, and then by a whole one.
The project must then be as it was, until a kill comes after the commit. Prints the number of kills before that.
STAGING is "state" or "project".
"""

import json
import os
import signal
import sys
import traceback
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from chio_sandbox.linux import files
from chio_sandbox.sdk import forks
from chio_sandbox.sdk.forks import journal
from support.forking import picture

CHANGES = [(os, name) for name in ("rename", "mkdir", "rmdir", "unlink", "chmod", "symlink", "fchmod")]
CHANGES.append((files, "rename"))


def is_killed(action, before_change):
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    made = count()

    def counted(change):
        def call(*arguments, **options):
            if next(made) == before_change:
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments, **options)

        return call

    for module, name in CHANGES:
        setattr(module, name, counted(getattr(module, name)))
    try:
        action()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    os.fsync = lambda fd: None  # a killed process loses nothing that Linux has been given
    state, fork = forks.choose(None, os.environ)
    if sys.argv[1] == "project":
        journal._staging_path = lambda *_: f"{fork.workspace}/.chio-apply-test"
    before = picture(".")
    for step in count():
        assert is_killed(lambda: forks.apply(state, fork), step)
        is_killed(lambda: forks.recover(state), step * 7 % 23)
        settled = forks.recover(state)
        if not forks.exists(state, fork):
            break
        assert picture(".") == before, f"killed before change {step}: {settled}"
    print(json.dumps(step))


main()
