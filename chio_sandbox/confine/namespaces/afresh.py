"""Turning the anchor into a new Python, which has none of the supervisor's memory or variables, and so no key."""

import gc
import os
import pickle
import sys
from typing import NoReturn

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.launch import Launch
from chio_sandbox.linux import descriptors, own_python, seccomp


def become(launch: Launch, channel: Channel, supervisor: int) -> NoReturn:
    variables = {name: os.environ[name] for name in ("LANG", "LC_ALL", "LC_CTYPE") if name in os.environ}
    variables["LD_LIBRARY_PATH"] = ":".join(filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    with descriptors.holding("launch", pickle.dumps((launch, supervisor))) as given:
        for fd in (fds := (channel.fileno(), given)):
            os.set_inheritable(fd, True)
        command = own_python.command(__name__, without=("typing_extensions",))  # as in `scripts/chio-start`
        os.execve(sys.executable, [*command, *map(str, fds)], variables)


def main() -> None:
    gc.disable()
    channel = Channel.of(int(sys.argv[1]))
    with channel.ending_process():
        os.set_inheritable(channel.fileno(), False)  # or the command would have it
        launch, supervisor = pickle.loads(descriptors.take(int(sys.argv[2])))
        from chio_sandbox.confine.namespaces import anchor

        seccomp.library()  # while the host's files are still in view
        anchor.run(launch, channel, supervisor)
