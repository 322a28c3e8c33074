"""The main of a sub-worker's supervisor, which is a new Python. The API's are forked by `fork_server.py`."""

import gc
import os
import sys


def main() -> None:
    gc.disable()
    from chio_sandbox.confine import afresh, backends
    from chio_sandbox.linux import descriptors

    backends.start_early(sys.argv[1])  # so that it loads while we do
    from chio_sandbox.runs import spawned, spawning

    job_file, reports, wakeups = map(int, sys.argv[-3:])
    status = spawned.carry_out(spawning.decode(descriptors.take(job_file), spawning.SubworkerJob), reports, wakeups)
    afresh.discard_early()
    os._exit(status)
