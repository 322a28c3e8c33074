"""Fail each file call of an apply in turn, and then each of its recovery: crashing_apply.py FAULT STAGING

Run in a project that has one fork, with the wanted result in ../wanted. FAULT is "kill", "term" or "error", and
STAGING is "state" or "project". Prints how many calls were failed in the apply, in its undoing and in its tidying up.
CHIO_TEST_ALL adds the calls that only read.
"""

import errno
import json
import os
import signal
import sys
import traceback
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from chio_sandbox import ChioError
from chio_sandbox.changes.apply import journal
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.forks.trees import ForkSource
from chio_sandbox.linux import files
from chio_sandbox.store import forks
from support.forking import picture

NAMES = ("rename", "mkdir", "rmdir", "unlink", "chmod", "symlink", "fchmod", "fsync", "sendfile")
CALLS = [(files, "rename"), *((os, name) for name in NAMES)]
if os.environ.get("CHIO_TEST_ALL"):
    CALLS += [(os, "open"), (files, "pin_beneath"), (files, "pin_exact"), (files, "reopen")]
RETURNED, REFUSED, NOT_REACHED, ABSORBED = 0, 3, 4, 5
ENDINGS = {"kill": signal.SIGKILL, "term": signal.SIGTERM}


def without_staging(found):
    return {name: held for name, held in found.items() if ".chio-apply" not in name}


def failing(action, fault, at):
    """How the action ends, in a process of its own, if the fault comes before call number `at`."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        expected = (-ENDINGS[fault],) if fault in ENDINGS else (RETURNED, REFUSED, ABSORBED)
        assert status in (*expected, NOT_REACHED), f"status {status} at call {at}"
        return status
    made, come = count(), []

    def counted(change):
        def call(*arguments, **options):
            if fault == "error" and come and str(arguments[-1]).endswith("applied.json"):
                # It has found another way. Stopping short of the commit leaves the fork for the next fault.
                os._exit(ABSORBED if without_staging(picture(".")) == picture("../wanted") else 1)
            if next(made) == at:
                come.append(fault)
                if fault == "error":
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                os.kill(os.getpid(), ENDINGS[fault])
            return change(*arguments, **options)

        return call

    for module, name in CALLS:
        setattr(module, name, counted(getattr(module, name)))
    try:
        action()
    except ChioError:
        os._exit(REFUSED)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(RETURNED if come else NOT_REACHED)


def main(fault, staging):
    os.fsync = lambda fd: None  # a killed process loses nothing that Linux has been given
    ForkSource.reaching_project = lambda self, edits, guarded: edits  # it changes nothing, and is most of the time
    state, fork = fork_commands.choose(None, os.environ)
    if staging == "project":
        journal._staging_path = lambda *_: f"{fork.workspace}/.chio-apply-test"
    before, wanted = picture("."), picture("../wanted")

    def apply():
        fork_commands.apply(state, fork)

    def recover():
        fork_commands.recover(state)

    def apply_until_the_commit():
        def rename(old, new, real=os.rename, **options):
            if new.endswith("applied.json"):
                os.kill(os.getpid(), signal.SIGKILL)
            real(old, new, **options)

        os.rename = rename
        apply()

    for undoing in count():
        assert failing(apply_until_the_commit, "kill", -1) == -signal.SIGKILL and picture(".") != before
        status = failing(recover, fault, undoing)
        recover()
        assert picture(".") == before, f"undoing, at call {undoing}"
        if status == NOT_REACHED:
            break

    for applying in count():
        status = failing(apply, fault, applying)
        if os.path.exists(f"{state.path}/forks/{fork.id}/applied.json") or not forks.exists(state, fork.id):
            assert status != REFUSED, "it said that it had failed"
            break
        assert status not in (RETURNED, NOT_REACHED), "it said that it had succeeded"
        if fault == "kill" or status == ABSORBED:
            recover()
        assert picture(".") == before, f"applying, at call {applying}"

    for tidying in count():
        status = failing(recover, fault, tidying)
        if status == NOT_REACHED:
            break
        assert without_staging(picture(".")) == wanted
    assert picture(".") == wanted and not forks.exists(state, fork.id)
    print(json.dumps([applying, undoing, tidying]))


main(*sys.argv[1:])
