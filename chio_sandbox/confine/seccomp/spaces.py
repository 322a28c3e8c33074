"""The supervisor's side of the namespaces, a second wall behind the dispatcher. A host may allow all, some or none."""

import errno
import os
import signal
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Pinned, error, inode_of
from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import Failed, Mounted, Paused, Resume, Runnable, Unshared
from chio_sandbox.confine.seccomp import builder, inside
from chio_sandbox.kernel import paths
from chio_sandbox.linux import cgroup, descriptors, files, memory


class Spaces:
    def __init__(self, scratch_bytes: int) -> None:
        self.builder, self._line = builder.start(scratch_bytes)
        self.obstacle = ""  # what kept the others from this host
        self.root = ""  # a path to the sandbox's root, if it has its own
        self.has_grown = False  # the view has what the root lacks
        self.has_cgroup = False
        self._root = -1
        self._for_init: list[int] = []
        self._above: set[str] = set()  # the trees in the root, and each directory on the way to one
        self._inner_ids: dict[int, int] = {}  # of the threads that init holds, by their ids on the host

    def await_built(self) -> list[str]:
        """Returns the namespaces that the host has allowed."""
        kinds = []
        if isinstance(message := self._line.receive(), Unshared):
            self._for_init, kinds = list(message.fds), ["user", "net", "ipc", "uts"][-len(message.fds) :]
            if isinstance(message := self._line.receive(), Mounted):
                namespace, self._root = message.fds
                self._for_init[:0] = os.dup(self._line.fileno()), namespace
                self.root = files.by_descriptor(self._root)
                return [*kinds, "mnt", "pid"]
        if isinstance(message, Failed):
            self.obstacle = f"can't {os.fsdecode(message.step)} ({os.fsdecode(message.detail)})"
        self.dismiss_builder()
        return kinds

    def hand_over(self, init: Channel) -> None:
        with suppress(ConnectionError):  # init has gone, which its events tell
            init.hand_over(Unshared(fds=tuple(self._for_init)))
            self._for_init.clear()

    def fill(self, trees: Iterable[str], symlinks: Mapping[str, bytes]) -> None:
        """It must precede init's Runnable, after which init speaks to the builder."""
        if self.root:
            trees = paths.outermost(trees)
            self._above = paths.with_ancestors(trees)
            with (
                suppress(ConnectionError),  # init says that the builder has gone
                descriptors.packed(map(os.fsencode, trees)) as bound,
                descriptors.packed(
                    each for path, text in symlinks.items() for each in (os.fsencode(path), text)
                ) as linked,
            ):
                self._line.send(Runnable(fds=(bound, linked)))

    def open_dir(self, directory: Pinned, guesses: Iterable[str]) -> int:
        """Open it through the sandbox's root, since Linux follows ".." from a working directory to its mount's root.

        `guesses` are for one whose host path is too long to read, or has changed.
        """
        on_host = ""
        with suppress(OSError):
            on_host = os.readlink(directory.path)
        for path in chain([on_host], guesses):
            try:
                same = Pinned(files.pin_beneath(self._root, path[1:]))
            except OSError:
                continue
            with same:
                if inode_of(same.status) == inode_of(directory.status):
                    return files.reopen(same.fd, os.O_RDONLY)
        # No worker can bring these about. The root may have missed a mount or an unmount of the host's.
        within = paths.with_ancestors([on_host or "/"]) - self._above
        if self.has_grown or any(os.path.ismount(top + each) for each in within for top in ("", self.root)):
            return files.reopen(directory.fd, os.O_RDONLY)
        raise error(errno.ESTALE)

    def require_to_allocate(self, fd: int, status: os.stat_result, offset: int, length: int) -> None:
        """The root has a limit in place of a reserve."""
        if not self.root or status.st_dev != os.fstat(self._root).st_dev:
            DISK_RESERVE.require_to_allocate(fd, status, offset, length)
        # A cgroup would not count pages that we allocate, and in a shortage Linux would kill us for them.
        elif self.has_cgroup or any(length > pool.spare() for pool in self._pools):
            raise error(errno.EOPNOTSUPP)  # libc then writes them

    @cached_property
    def _pools(self) -> list[memory.Pool]:
        return memory.pools(cgroup.own_hierarchy())

    def from_init(self, paused: Paused) -> Paused:
        if not self.root:
            return paused
        self._inner_ids[thread := inside.owner_of(paused.fds[0])] = paused.thread
        return replace(paused, thread=thread, fds=())

    def for_init(self, answer: Resume) -> Resume:
        return replace(answer, thread=self._inner_ids.pop(answer.thread, 0)) if self.root else answer

    def dismiss_builder(self) -> None:
        if self.builder:
            os.kill(self.builder, signal.SIGKILL)
            os.waitpid(self.builder, 0)
            self._line.close()
        self.builder = 0

    def close(self) -> None:
        self.dismiss_builder()
        for fd in {self._root, *self._for_init} - {-1}:
            os.close(fd)
