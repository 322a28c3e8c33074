"""Starting the sandbox's processes.

    supervisor -- anchor -- init (pid 1 inside) -- the command

The anchor exists because a new pid namespace holds only the children of the process that makes it. Each of
the three dies with its parent, and init's death takes every other process in the sandbox with it.
"""

import os
import select
import signal
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING

from chio_sandbox.confine import afresh, diagnosis
from chio_sandbox.confine.channel import Channel, StepFailed, step
from chio_sandbox.confine.events import Event, SetupFailed, Starting
from chio_sandbox.confine.init_line import InitLine
from chio_sandbox.confine.launch import Identity, Launch
from chio_sandbox.confine.messages import Failed, Filtered, Mounted, Proceed, Runnable, Started, Unshared
from chio_sandbox.confine.namespaces import idmap
from chio_sandbox.errors import SandboxError
from chio_sandbox.linux import descriptors, notifications, process, syscall_policy
from chio_sandbox.store.state_dir import StateDir

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.layers import Layers
    from chio_sandbox.brokers.files.service import FileService
    from chio_sandbox.confine.backend import FileServer
    from chio_sandbox.confine.namespaces.file_server import FuseServer

# The host uid and gid of root's workers: an id that no account has, or else that of `nobody`.
_UNPRIVILEGED_IDS = (2_147_352_570, 65534)


class NamespacesBackend:
    def open_fork(self, state: StateDir, fork_id: str, say: Callable[[str], None]) -> "AbstractContextManager[Layers]":
        from chio_sandbox.confine import open_forks
        from chio_sandbox.confine.namespaces import overlay

        return open_forks.opened(state, fork_id, overlay.mount, say)

    def launch(self, launch: Launch) -> "NamespacesConfinement":
        return NamespacesConfinement(launch)


class NamespacesConfinement(InitLine):
    namespaces = ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup")
    writable: Sequence[str] = ()
    forbidden = syscall_policy.NOT_FOR_THE_SUPERVISOR

    def __init__(self, launch: Launch) -> None:
        self.gone = -1  # init's pidfd
        self._launch = launch
        self._listener = -1  # the seccomp notification fd
        self._is_init_due = False
        self._anchor_pid, self._channel = afresh.start(f"{__package__}.anchor", launch, os.getpid())
        self._held = ExitStack()
        self._sources = self._held.enter_context(select.epoll())
        self._sources.register(self._channel.fileno(), select.EPOLLIN)

    def start(self) -> None:
        """Do for the anchor what it can't do from inside its namespaces. It then starts init."""
        launch, host_ids = self._launch, _host_ids(self._launch.who)
        self._anchor = Channel.of(self._expect(Unshared))
        self._held.callback(self._anchor.close)
        self._give_ids(host_ids)
        self._limit_memory(launch.limits.memory, self._anchor_pid)
        with suppress(ConnectionError):  # the anchor has died, which the next `_expect` reports
            if host_ids[0] != launch.who.uid:
                idmap.send_mounts(launch, self._anchor_pid, self._channel)
            self._channel.send(Proceed(self.has_cgroup))
        self._is_init_due = True

    def await_ready(self) -> None:
        _file_server()  # once confined, the supervisor could not cache the bytecode that some installers leave unmade
        self._meet_init()
        self._device = self._expect(Mounted)
        self._held.callback(os.close, self._device)

    def begin(self) -> None:
        pass

    def serve_files(self, service: "FileService", after_receipt: Callable[[], None]) -> "FileServer":
        server = _file_server()(service, self._device, self._anchor, after_receipt)
        self._held.callback(server.close)
        return server

    def fileno(self) -> int:
        return self._sources.fileno()

    def next_event(self) -> Event | None:
        for fd, _ in self._sources.poll(0, 1):
            message = self._channel.receive()
            if message is None:
                self._sources.unregister(fd)
            elif isinstance(message, Filtered):
                self._listener = message.fds[0]
                self._held.callback(os.close, self._listener)
            elif isinstance(message, Failed):
                return SetupFailed(str(diagnosis.explain_failure(message)))
            elif isinstance(message, Event):
                return message
        return None

    def limit_programs(self, files: Collection[str] | None, loaders: Collection[str]) -> None:
        if files is None:
            self._send(Runnable())
            return
        with descriptors.packed(map(os.fsencode, files)) as listed:
            self._send(Runnable(tuple(map(os.fsencode, loaders)), fds=(listed,)))

    def forward(self, ports: list[int], is_granted: bool) -> list[int]:
        return ports

    def is_waiting(self, start: Starting) -> bool:
        return notifications.is_waiting(self._listener, start.call)

    def answer(self, start: Starting, error: int) -> None:
        notifications.answer(self._listener, start.call, error)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            if self.gone >= 0:
                descriptors.send_signal(self.gone, signal.SIGKILL)
            elif self._anchor_pid:  # the pid can't be reused until `close` has reaped it
                os.kill(self._anchor_pid, signal.SIGKILL)

    def close(self) -> None:
        self._held.close()  # close /dev/fuse first, or a process blocked on FUSE would never exit
        with suppress(SandboxError):
            self._meet_init()
        self.kill()
        self._channel.close()
        with suppress(ChildProcessError):
            os.waitpid(self._anchor_pid, 0)
        self._anchor_pid = 0
        if self.gone >= 0:
            os.close(self.gone)
        if self._cgroup:
            self._cgroup.remove()

    def _expect(self, kind: type[Unshared | Started | Mounted]) -> int:
        """Receive a message of this kind, and return the descriptor that it carries."""
        message = self._channel.receive()
        if isinstance(message, Failed):
            raise diagnosis.explain_failure(message)
        if not isinstance(message, kind):
            raise SandboxError("the sandbox died while it was being set up", "'chioctl doctor' checks this host")
        return message.fds[0]

    def _meet_init(self) -> None:
        if self._is_init_due:
            self._is_init_due = False
            self.gone = self._expect(Started)

    def _give_ids(self, host_ids: tuple[int, int]) -> None:
        who = self._launch.who
        try:
            with step(diagnosis.MAP_IDS):
                process.map_ids(self._anchor_pid, f"{who.uid} {host_ids[0]} 1", f"{who.gid} {host_ids[1]} 1")
            if home := self._launch.kept_home:
                with step("make the kept home"):
                    from chio_sandbox.confine import kept_home

                    kept_home.prepare(home, *host_ids)
        except StepFailed as failure:
            raise diagnosis.explain_failure(failure.message) from None


def _file_server() -> "type[FuseServer]":
    from chio_sandbox.confine.namespaces.file_server import FuseServer

    return FuseServer


def _host_ids(who: Identity) -> tuple[int, int]:
    """The worker's uid and gid on the host. Never the real root's, which can write /proc/sys unaided."""
    if who.uid != 0:
        return who.uid, who.gid
    uids, gids = process.mapped_ids("uid_map"), process.mapped_ids("gid_map")
    for candidate in _UNPRIVILEGED_IDS:
        if all(any(candidate in ids for ids in table) for table in (uids, gids)):
            return candidate, candidate
    if os.stat("/proc/sys/kernel").st_uid != 0:  # we are root only in a namespace that an ordinary user made
        return who.uid, who.gid
    raise SandboxError("root is the only user here, so a worker can't be made unprivileged", "map more user ids")
