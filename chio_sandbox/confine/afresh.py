"""Starting the sandbox's outermost process as a new Python, which has none of the supervisor's memory or variables.

So it has no key. It takes as long to load as the supervisor takes to plan, and may be started early, on another core.
"""

import gc
import os
import pickle
import signal
import sys
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import Arguments
from chio_sandbox.linux import descriptors, own_python, process, seccomp

if TYPE_CHECKING:
    from chio_sandbox.confine.launch import Launch

_early: dict[str, tuple[int, Channel]] = {}  # by its work


def start(work: str, launch: "Launch", *arguments: object) -> tuple[int, Channel]:
    """Returns the pid of a child that calls `run(channel, launch, *arguments)` in the module named `work`."""
    pid, channel = _early.pop(work) if work in _early else _spawn(work, launch.library_path)
    discard_early()
    # If the child has died, the channel will tell why.
    with descriptors.holding("launch", pickle.dumps((launch, *arguments))) as given, suppress(ConnectionError):
        channel.send(Arguments(fds=(given,)))
    return pid, channel


def start_early(work: str) -> None:
    """The child inherits our limits, umask and cgroup as they are now. The standard streams must be open."""
    if not os.environ.get("LD_LIBRARY_PATH"):  # only the plan tells which of its entries are safe
        _early[work] = _spawn(work, "")


def fork_early(work: str) -> None:
    """The same, for a process with one thread that has never had a key or a caller's variables."""
    ours, theirs = _pair()
    if (pid := os.fork()) == 0:
        _await_launch(work, theirs)
    theirs.close()
    _early[work] = pid, ours


def discard_early() -> None:
    while _early:
        pid, channel = _early.popitem()[1]
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        channel.close()


def _pair() -> tuple[Channel, Channel]:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no child could be waited for
    return Channel.pair()


def _spawn(work: str, library_path: str) -> tuple[int, Channel]:
    """After a fork, each page that we wrote to would fault once more. subprocess is slow to load."""
    variables = {name: os.environ[name] for name in ("LANG", "LC_ALL", "LC_CTYPE") if name in os.environ}
    variables |= {"LD_LIBRARY_PATH": library_path, **own_python.kept_locale()}
    command = own_python.command(__name__, without=("typing_extensions",))  # as in `scripts/chio-start`
    ours, theirs = _pair()
    with closing(theirs):
        os.set_inheritable(fd := theirs.fileno(), True)
        command += work, str(fd), *map(str, process.spoilt_by_spawning())
        spawn = partial(os.posix_spawn, sys.executable, command, variables)  # noqa: TID251
        try:
            return spawn(setsid=True), ours
        except NotImplementedError:  # conda's builds lack it, so the terminal's signals reach the child while it loads
            return spawn(), ours


def _await_launch(work: str, channel: Channel) -> None:
    with channel.ending_process():
        gc.disable()  # a collected file object would close a descriptor number that has since been reused
        if os.getsid(0) != os.getpid():
            os.setsid()
        os.set_inheritable(channel.fileno(), False)  # or the command would have it
        seccomp.library()  # while the host's files are still in view
        module = __import__(work, fromlist=["run"])
        process.keep_only(channel.fileno())
        if given := channel.receive():
            module.run(channel, *pickle.loads(descriptors.take(given.fds[0])))


def main() -> None:
    for number in sys.argv[3:]:  # the worker inherits what we ignore
        process.restore_default_action(int(number))
    _await_launch(sys.argv[1], Channel.of(int(sys.argv[2])))
