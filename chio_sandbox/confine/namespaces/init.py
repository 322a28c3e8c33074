"""Process 1 of the sandbox: it builds the view, starts the command, and reaps."""

import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from chio_sandbox.confine import diagnosis, events
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.first_process import FirstProcess, lower_limit
from chio_sandbox.confine.launch import HOME, Launch, MountScratch
from chio_sandbox.confine.messages import Filtered, Runnable, Started
from chio_sandbox.confine.namespaces import loopback, program_wall, rootfs
from chio_sandbox.confine.namespaces.starter import Starter
from chio_sandbox.confine.namespaces.starts import StartWatchers
from chio_sandbox.kernel.network import HOSTNAME
from chio_sandbox.linux import descriptors, network, process, seccomp, syscall_policy
from chio_sandbox.linux.memory import Pool

_MOST_REAPED = 1024  # between two looks at the limits, since workers can make children of ours faster than we reap
_HELPERS = 3 + len(syscall_policy.INIT_THREADS)  # our threads and the anchor count towards RLIMIT_NPROC too


class Init(FirstProcess):
    def __init__(self, launch: Launch, channel: Channel) -> None:
        super().__init__(launch, channel)
        self._open_files = resource.getrlimit(resource.RLIMIT_NOFILE)

    def run(self, idmapped: dict[str, int], has_cgroup: bool, pools: list[Pool], anchor: Channel) -> None:
        launch = self._launch
        process.die_with_parent()
        self._channel.hand_over(Started(fds=(descriptors.of_process(os.getpid()),)))  # fails if the supervisor has gone
        # From here on the file system becomes the worker's, and an import could load the worker's code.
        sys.meta_path.clear()
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a worker can send pid 1 only signals that it handles
        os.setsid()
        with step("wipe the host's paths from the command line"):
            process.replace_command_line(b"chio-init")
        with step(diagnosis.MAKE_NAMESPACES):
            process.unshare(
                process.NEW_MOUNT | process.NEW_NET | process.NEW_IPC | process.NEW_UTS | process.NEW_CGROUP
            )
            socket.sethostname(HOSTNAME)
            network.bring_up_loopback()
        root = rootfs.mount_broker(launch, self._channel)
        taken = rootfs.gather(launch, self._channel, idmapped)
        broker = loopback.hand_over(launch, self._channel)
        sys.setswitchinterval(1e-4)  # or a thread that reads a long command line would starve the watchdog
        with step("set the limits"):
            self._starter = Starter(self._set_limits)
        with step("watch for programs that start"):
            watchers = StartWatchers(self._channel, lambda pid: self._joined.announcement(pid))
        listener = self._starter.apply_filter(launch)
        rootfs.assemble(launch, root, taken, anchor)
        anchor.close()
        if not isinstance(runnable := self._channel.receive(), Runnable):
            return
        executable = program_wall.prepare(runnable) if runnable.fds else None
        with step("drop capabilities"):
            process.forbid_inspection()
            process.drop_capabilities(keep=process.WAKE_ALARM, may_trace=True)
        scratch = "/dev/shm" if MountScratch("/dev/shm", 0o1777) in launch.operations else None
        self._prepare(pools, has_cgroup, scratch, HOME if launch.kept_home else None)
        self._starter.apply_landlock(launch, executable)
        _confine_init()
        if listener is None:
            self._channel.send(events.StartsUnseen())
        else:
            self._channel.send(Filtered(fds=(listener,)))
            watchers.watch(listener)
            self._joined.hears_of_starts = True
        self._reap_until_exit(self._start_command(), {broker.fileno(): lambda: loopback.supply(broker)})

    def _set_limits(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        lower_limit(resource.RLIMIT_NPROC, self._pids + _HELPERS + (not self._launch.command))  # and a keeper

    def _fork(self, work: Callable[[socket.socket], None]) -> tuple[int, socket.socket]:
        return self._starter.fork(work)

    def _workers(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]

    def _changes(self) -> Iterator[tuple[int, int]]:
        with suppress(ChildProcessError):
            for _ in range(_MOST_REAPED):
                if not (reaped := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                    return
                yield reaped

    def _signal_all(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(-1, number)  # in our pid namespace, every process but us


def _confine_init() -> None:
    """Landlock would block reading the worker's memory. seccomp leaves only reads and unused sockets."""
    with step("confine the sandbox's first process"):
        seccomp.allow_only(syscall_policy.INIT, all_threads=False)  # the starter has the worker's filter
