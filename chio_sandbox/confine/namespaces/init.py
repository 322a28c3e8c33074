"""Process 1 of the sandbox: it builds the view, starts the command, and reaps."""

import math
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from msgspec.structs import replace

from chio_sandbox.confine import diagnosis, events, executing, home, streams
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.joined import JoinedCommands, deliver
from chio_sandbox.confine.launch import HOME, Launch, MountScratch
from chio_sandbox.confine.messages import Filtered, Runnable, Signal, StartCommand, Started
from chio_sandbox.confine.namespaces import loopback, program_wall, rootfs
from chio_sandbox.confine.namespaces.starter import Starter
from chio_sandbox.confine.namespaces.starts import StartWatchers
from chio_sandbox.confine.watchdog import Watchdog, workers
from chio_sandbox.kernel.network import HOSTNAME
from chio_sandbox.linux import cgroup, descriptors, network, process, seccomp, syscall_policy
from chio_sandbox.linux.memory import Pool

_GRACE_SECONDS = 1
_IDLE_SECONDS = 2
_HELPERS = 3 + len(syscall_policy.INIT_THREADS)  # our threads and the anchor count towards RLIMIT_NPROC too


class Init:
    def __init__(self, launch: Launch, channel: Channel) -> None:
        self._launch = launch
        self._channel = channel
        self._pids = min(launch.limits.pids, cgroup.tasks_to_spare() or launch.limits.pids)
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
        with step("wipe the caller's options from the command line"):
            process.replace_command_line(b"chio-init")
        with step(diagnosis.MAKE_NAMESPACES):
            process.unshare(
                process.NEW_MOUNT | process.NEW_NET | process.NEW_IPC | process.NEW_UTS | process.NEW_CGROUP
            )
            socket.sethostname(HOSTNAME)
            network.bring_up_loopback()
        root = rootfs.mount_broker(launch, self._channel)
        with step("compile the system call filter"):
            seccomp.compiled()  # now, while the supervisor is still loading
            seccomp.allowing_only(*syscall_policy.INIT)
        rootfs.build(launch, self._channel, root, idmapped, anchor)
        anchor.close()
        if not isinstance(runnable := self._channel.receive(), Runnable):
            return
        executable = program_wall.prepare(runnable) if runnable.fds else None
        broker = loopback.hand_over(launch, self._channel)
        with step("drop capabilities"):
            process.forbid_inspection()  # our memory holds the caller's environment
            process.drop_capabilities(keep=process.WAKE_ALARM, may_trace=True)
        with step("make the worker's streams"):
            theirs, ours = streams.make_ends(launch.streams)
        self._channel.hand_over(events.StreamEnds(tuple(ours), fds=tuple(ours.values())))
        terminals = set(filter(os.isatty, theirs))
        wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        watchdog = Watchdog(
            replace(launch.limits, pids=self._pids),
            pools,
            has_cgroup=has_cgroup,
            scratch="/dev/shm" if MountScratch("/dev/shm", 0o1777) in launch.operations else None,
            kept_home=HOME if launch.kept_home else None,
            on_meeting=lambda limit: self._channel.send(events.LimitMet(limit, self._pids)),
        )
        sys.setswitchinterval(1e-4)  # or a thread that reads a long command line would starve the watchdog
        with step("set the limits"):
            _lower_limit(resource.RLIMIT_CORE, 1)  # at 0, Linux would still dump to a piped core_pattern
            starter = Starter(self._set_limits)
        joined = JoinedCommands(launch, starter.fork, lambda: map(int, workers()), self._channel.send)
        with step("watch for programs that start"):
            watchers = StartWatchers(self._channel, joined.announcement)
        listener = starter.confine(launch, executable)
        _confine_init()
        if listener is None:
            self._channel.send(events.StartsUnseen())
        else:
            self._channel.send(Filtered(fds=(listener,)))
            watchers.watch(listener)
            joined.hears_of_starts = True
        pid = 0
        if launch.command:
            with step("start the command"):
                pid, unused = starter.fork(lambda _: self._become_command(theirs))
            unused.close()
        for fd in set(theirs) - terminals:  # keep the pty open: closing it ends the relay, yet /dev/tty can be reopened
            os.close(fd)
        self._reap_until_exit(pid, joined, wake, watchdog, broker)

    def _set_limits(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, self._open_files)
        _lower_limit(resource.RLIMIT_NPROC, self._pids + _HELPERS + (not self._launch.command))  # and a keeper

    def _become_command(self, stream_fds: list[int]) -> None:
        launch = self._launch
        with self._channel.ending_process():
            os.setpgid(0, 0)
            for number, fd in enumerate(stream_fds):
                os.dup2(fd, number)
            if "terminal" in launch.streams.kinds:
                _take_foreground(launch.streams.kinds.index("terminal"))
            with step("write the runner's files into HOME"):
                home.populate(launch)
            try:
                os.chdir(launch.cwd)
            except OSError as error:
                self._channel.send(events.NoStart(error.errno or 0))
                os._exit(125)
            code = executing.become(list(map(os.fsencode, launch.command)), executing.variables_of(launch))
            self._channel.send(events.NoExec(code))
            os._exit(executing.status_for(code))

    def _reap_until_exit(
        self, command: int, joined: JoinedCommands, wake: int, watchdog: Watchdog, broker: socket.socket
    ) -> None:
        """A session has no `command`."""
        poller = select.poll()
        for fd in (wake, self._channel.fileno(), broker.fileno(), joined.reports):
            poller.register(fd, select.POLLIN)
        next_watch = time.monotonic() + watchdog.pause
        # The supervisor enforces the deadline. This is the fallback for when the supervisor is suspended.
        seconds = min(timeout := self._launch.limits.timeout or math.inf, self._launch.expires)
        last_limit: Literal["timeout", "expiry"] = "timeout" if timeout < self._launch.expires else "expiry"
        deadline = time.monotonic() + seconds + _GRACE_SECONDS
        is_suspended = False
        while True:
            for fd, _ in poller.poll(max(next_watch - time.monotonic(), 0) * 1000):
                if fd == wake:
                    os.read(wake, 4096)
                elif fd == joined.reports:
                    joined.take_reports()
                elif fd == broker.fileno():
                    if not loopback.supply(broker):
                        poller.unregister(fd)
                elif (message := self._channel.receive()) is None:
                    return
                elif isinstance(message, StartCommand):
                    joined.start(message.number, message.fds)
                    next_watch = min(next_watch, time.monotonic() + watchdog.pause)
                elif not isinstance(message, Signal):
                    continue
                elif message.command is not None:
                    joined.send_signal(message.command, message.number)
                elif message.number in (signal.SIGSTOP, signal.SIGCONT):
                    is_suspended = message.number == signal.SIGSTOP
                    with suppress(ProcessLookupError):
                        os.kill(-1, message.number)  # every process but us: none may run on while unwatched
                elif command:
                    deliver(message.number, command)
                else:
                    self._channel.send(events.Exited(0))
                    return
            for pid, status in _reaped():
                if os.WIFSTOPPED(status):
                    if not is_suspended:
                        joined.note_stopped(pid)
                    if pid == command and os.WSTOPSIG(status) == signal.SIGTSTP:
                        self._channel.send(events.Stopped())
                elif pid == command:
                    watchdog.note_exit()
                    self._channel.send(events.Exited(os.waitstatus_to_exitcode(status)))
                    return
                else:
                    joined.note_reaped(pid, os.waitstatus_to_exitcode(status))
            joined.sweep()
            if time.monotonic() >= next_watch:
                if limit := (last_limit if time.monotonic() > deadline else watchdog.exceeded()):
                    self._channel.send(events.LimitExceeded(limit))
                    return
                next_watch = time.monotonic() + (
                    watchdog.pause if command or not joined.is_all_idle() else _IDLE_SECONDS
                )


def _confine_init() -> None:
    """Landlock would block reading the worker's memory. seccomp leaves only reads and unused sockets."""
    with step("confine the sandbox's first process"):
        seccomp.allow_only(syscall_policy.INIT, all_threads=False)  # the starter has the worker's filter


def _reaped() -> Iterator[tuple[int, int]]:
    with suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            yield reaped


def _take_foreground(terminal: int) -> None:
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    os.tcsetpgrp(terminal, os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def _lower_limit(which: int, value: int) -> None:
    _, hard = resource.getrlimit(which)
    value = value if hard == resource.RLIM_INFINITY else min(value, hard)
    resource.setrlimit(which, (value, value))
