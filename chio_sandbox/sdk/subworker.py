"""The supervisor of a sub-worker. Its coordinator's supervisor starts it, and hands it a finished plan."""

import os
import pickle
import sys
from contextlib import suppress

from chio_sandbox.kernel.errors import ChioError
from chio_sandbox.linux import process
from chio_sandbox.sdk.running import supervised
from chio_sandbox.sdk.text import shown
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED
from chio_sandbox.supervisor.streams import plan_streams


def main() -> None:
    """It prints no summary: the coordinator reads our stderr, and a refusal would tell it that a hidden name exists."""
    process.die_with_parent()
    with open(int(sys.argv[1]), "rb") as orders:
        plan, state, parent = pickle.load(orders)
    status = SANDBOX_FAILED
    try:
        if os.getppid() == parent:
            status = supervised(plan, state, plan_streams(), _say, lambda outcome: None).status
    except ChioError as error:
        _say(str(error))
    os._exit(status)


def _say(message: str) -> None:
    with suppress(OSError):
        os.write(2, os.fsencode(f"chio-run: {shown(message)}\n"))
