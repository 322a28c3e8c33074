"""The main of the process that is Ray's driver, and that starts a local Ray if there is none.

Ray reads its settings from the environment as it is imported, and changes signal handlers and limits. So it gets a
process of its own, in a session of its own, where Ctrl-C doesn't reach it.
"""

import os
import re
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection

from chio_sandbox.errors import ChioError
from chio_sandbox.tasks import local_ray
from chio_sandbox.tasks.local_ray import LOCAL

_CLOSING_SECONDS = 30


def main() -> None:
    caller, address = Connection(int(sys.argv[1])), sys.argv[2]
    os.set_inheritable(caller.fileno(), False)
    directory = tempfile.mkdtemp(prefix="chio-ray-", dir="/tmp")  # Ray's sockets need a short path
    os.chdir(directory)  # Ray's workers import from the driver's directory
    if address == LOCAL:
        local_ray.make_private()
        local_ray.pass_on_isolation()
    threading.Thread(target=_end_after, args=(os.dup(caller.fileno()), directory), daemon=True).start()
    import ray

    from chio_sandbox.tasks import dispatching

    try:
        try:
            if address == LOCAL:
                local_ray.start(directory)
            else:
                if found := re.fullmatch(r"([\w.-]+):(\d+)", address):  # Ray would go on trying for minutes
                    socket.create_connection((found[1], int(found[2])), _CLOSING_SECONDS).close()
                ray.init(address, log_to_driver=False, logging_level="error")
        except Exception as error:
            doing = "start a local Ray" if address == LOCAL else f"reach Ray at {address}"
            remedy = "check that Ray runs on this machine, with the cluster's versions and RAY_AUTH_ variables"
            caller.send(ChioError(f"can't {doing}: {str(error)[:500]}", None if address == LOCAL else remedy))
        else:
            dispatching.serve(caller)
    finally:
        ray.shutdown(wait_for_processes=True)
        shutil.rmtree(directory, ignore_errors=True)


def _end_after(caller: int, directory: str) -> None:
    """However Ray is stuck, it must not outlast the caller for long. Its workers end with its node."""
    (poller := select.poll()).register(caller, select.POLLRDHUP)
    poller.poll()
    time.sleep(_CLOSING_SECONDS)
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
