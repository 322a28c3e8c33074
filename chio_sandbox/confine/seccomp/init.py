"""The sandbox's first process: a new Python that confines each command, and traces all that they start."""

import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache

from msgspec import Struct

from chio_sandbox.confine import diagnosis, events
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.first_process import FirstProcess
from chio_sandbox.confine.launch import Launch
from chio_sandbox.confine.messages import AnyMessage, Filtered, Resume, Runnable
from chio_sandbox.confine.seccomp import builder, inside
from chio_sandbox.confine.seccomp.heartbeat import HeartbeatMonitor
from chio_sandbox.confine.seccomp.inside import END
from chio_sandbox.confine.seccomp.tracer import Tracer
from chio_sandbox.confine.seccomp.wall import Wall
from chio_sandbox.linux import cgroup, descriptors, landlock, memory, orphans, process


class Inherited(Struct, frozen=True):
    """How things stood before the supervisor made its changes."""

    open_files: tuple[int, int]
    cgroups: cgroup.Hierarchy


def run(
    channel: Channel, launch: Launch, supervisor: int, has_cgroup: bool, inherited: Inherited, spaces: list[str]
) -> None:
    process.die_with_parent()
    if os.getppid() == supervisor:
        Init(launch, channel, inherited.open_files).run(has_cgroup, inherited.cgroups, spaces)


class Init(FirstProcess):
    def __init__(self, launch: Launch, channel: Channel, open_files: tuple[int, int]) -> None:
        super().__init__(launch, channel)
        self._open_files = open_files

    def run(self, has_cgroup: bool, cgroups: cgroup.Hierarchy, spaces: list[str]) -> None:
        # We lead the terminal's session, so a worker could have the user's keys, or a hang-up, signal us.
        self._mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD, END})
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.chdir("/")
        orphans.adopt_orphans()
        process.replace_command_line(b"chio-init")
        resource.setrlimit(resource.RLIMIT_NOFILE, (self._open_files[1],) * 2)
        with step("measure the host's memory"):
            pools = memory.pools(cgroups)
            process.be_killed_first()
        with step("enter the namespaces"):
            root = inside.enter(self._channel, "pid" in spaces)
        self._prepare(pools, has_cgroup, scratch=builder.OWN if root else None, kept_home=self._launch.kept_home)
        self._joined.hears_of_starts = True
        if not isinstance(runnable := self._channel.receive(), Runnable):
            return
        if root:
            with step("enter the worker's root"):
                inside.enter_root(*root)
        self._tracer = Tracer(
            inside.PidOneChannel.of(os.dup(self._channel.fileno())) if root else self._channel,
            HeartbeatMonitor(*runnable.fds[1:]),
            self._pids + (not self._launch.command),  # and a keeper
            on_full=cache(lambda: self._channel.send(events.LimitMet("pids", self._pids))),
            before_start=self._joined.announcement,
        )
        self._on_end = signal.signal(END, signal.SIG_DFL if root else self._end)  # or workers could send it
        self._wall = Wall(descriptors.unpacked(runnable.fds[0]), runnable.filters)
        with step("confine the sandbox's first process"):
            process.drop_last_capability()
            process.forbid_new_privileges()
            landlock.restrict_writing(["/proc"])  # for the memory of a thread that starts a program
            landlock.scope_signals()
            landlock.restrict_connecting([])
            self._wall.enter_partly()
        sys.meta_path.clear()  # in a command's process, an import could load the worker's code
        gc.freeze()
        gc.enable()
        try:
            self._reap_until_exit(self._start_command(), {})
        finally:
            self._tracer.end_all()

    def _end(self, *_: object) -> None:
        self._tracer.end_all()
        os._exit(0)

    def _fork(self, work: Callable[[socket.socket], None]) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        signal.pthread_sigmask(signal.SIG_BLOCK, [END])  # until the child has dropped our handler, and we know of it
        with theirs, ExitStack() as then:
            then.callback(signal.pthread_sigmask, signal.SIG_UNBLOCK, [END])
            if not (pid := os.fork()):
                with self._channel.ending_process():
                    ours.close()
                    self._enter(theirs)
                    try:
                        work(theirs)
                    finally:
                        os._exit(125)  # a keeper has closed the channel
            with step(diagnosis.TRACE), ExitStack() as unless_traced:
                unless_traced.callback(ours.close)  # which ends the child
                self._tracer.seize(pid)
                unless_traced.pop_all()
        ours.send(b".")
        return pid, ours

    def _enter(self, line: socket.socket) -> None:
        """In a new child: wait to be traced, then be confined."""
        gc.disable()  # a collected socket would close a descriptor number that has since been reused
        signal.set_wakeup_fd(-1)
        signal.signal(END, self._on_end)
        for number in (signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if not line.recv(1):
            os._exit(125)
        self._channel.hand_over(Filtered(fds=(self._wall.enter(),)))
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _workers(self) -> list[int]:
        return self._tracer.pids()

    def _changes(self) -> Iterator[tuple[int, int]]:
        return self._tracer.changes()

    def _signal_all(self, number: int) -> None:
        self._tracer.signal_all(number)

    def _take(self, message: AnyMessage) -> None:
        assert isinstance(message, Resume)
        self._tracer.take(message)
