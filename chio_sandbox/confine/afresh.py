"""Turning a forked child into a new Python, which has none of the supervisor's memory or variables, and so no key."""

import gc
import os
import pickle
import sys
from typing import NoReturn

from chio_sandbox.confine.channel import Channel
from chio_sandbox.linux import descriptors, own_python, seccomp


def become(work: str, channel: Channel, *arguments: object) -> NoReturn:
    """The new Python calls `run(channel, *arguments)` in the module named `work`."""
    variables = {name: os.environ[name] for name in ("LANG", "LC_ALL", "LC_CTYPE") if name in os.environ}
    variables["LD_LIBRARY_PATH"] = ":".join(filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    with descriptors.holding("launch", pickle.dumps((work, arguments))) as given:
        for fd in (fds := (channel.fileno(), given)):
            os.set_inheritable(fd, True)
        command = own_python.command(__name__, without=("typing_extensions",))  # as in `scripts/chio-start`
        os.execve(sys.executable, [*command, *map(str, fds)], variables)


def main() -> None:
    gc.disable()
    channel = Channel.of(int(sys.argv[1]))
    with channel.ending_process():
        os.set_inheritable(channel.fileno(), False)  # or the command would have it
        work, arguments = pickle.loads(descriptors.take(int(sys.argv[2])))
        seccomp.library()  # while the host's files are still in view
        __import__(work, fromlist=["run"]).run(channel, *arguments)
