"""The files that a worker has open for writing. The quarantine vets a file, and undo stamps it, at its last close.

Closes aren't trapped, so inotify says when to look. To take a file for closed too early lets nothing through,
since only a copy of it is ever vetted. But undo would take the later writes for the user's.
"""

import fcntl
import os
import signal
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, islice
from time import monotonic

from msgspec import Struct, field

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Inode, Pinned, inode_of
from chio_sandbox.brokers.files.operations.opening import HANDED_ON, Opened, OpenOperations
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.brokers.files.quarantine.layer import dir_of, name_of
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.file_calls import share_of_descriptors
from chio_sandbox.confine.seccomp.interfaces import Caller, Place, Processes
from chio_sandbox.confine.seccomp.readers import Readers
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.errors import SandboxError
from chio_sandbox.kernel.paths import ancestors
from chio_sandbox.linux import files, holders, inotify
from chio_sandbox.text import shown

_BALLAST_BYTES, _AMPLE_BYTES = 1 << 20, 4 << 30
_MOST_OPEN = 8192
_POLLED_BEFORE_A_CALL = _REMEMBERED_OPENERS = 16
_COPYING_SHARE = 0.1  # of the time, for a copy whose writer goes on
_QUICK_COPY_BYTES = 1 << 20  # a smaller copy is never behind at a call, however busy the host is


class _Written(Struct, eq=False):
    pinned: Pinned  # with O_PATH: a second writer would keep its locks alive, and give ETXTBSY
    watch: int = -1
    unclosed: int = 1  # opens less closes; it may be too high, since Linux merges like events
    openers: deque[int] = field(default_factory=lambda: deque(maxlen=_REMEMBERED_OPENERS))
    may_be_mapped: bool = False
    holder: str = ""  # where in /proc it was last seen open
    # A descriptor can't be switched to the copy that has taken its file's place. So we keep that copy in step.
    copy: Pinned | None = None  # its status is as we last left it
    copied: tuple[int, int] = (0, 0)  # the size and mtime that the copy has caught up with
    next_copy: float = 0
    has_leases: bool = False  # NFS refuses them as if the file were open
    rescue: str = ""  # where it is to be saved, since someone else has changed the copy


class Writers:
    def __init__(
        self, service: FileService, paths: Walker, processes: Processes, rescued: str, notes: list[str]
    ) -> None:
        """`rescued` is how the path of each saved file starts."""
        self._rescues, self._notes = (f"{rescued}-{number}" for number in count(1)), notes
        self._host, self._provenance, self._kernel = service.host, service.provenance, service.kernel
        self._paths, self._processes = paths, processes
        self._operations = OpenOperations(service, paths)
        self._host.hands_over, self._host.on_copied = True, self._follow_copy
        self._open: dict[Inode, _Written] = {}  # by the file that has the name, which may be the copy
        self._replaced: dict[Inode, _Written] = {}  # those with a copy, by the file that is written to
        self._watched: dict[int, _Written] = {}
        self._polled: dict[_Written, None] = {}  # those whose end may raise no event
        self._disks: set[int] = set()
        self._ballast: list[int] = []
        self.readers = Readers(service)
        self._queue = inotify.Queue()
        self._most_open = share_of_descriptors(4, _MOST_OPEN)

    @property
    def is_at_limit(self) -> bool:
        return len(self._open) >= self._most_open

    def note_opened(self, caller: Caller, opened: Opened, flags: int) -> None:
        """If others write to the file that this one is a copy of, the descriptor is switched to that."""
        if written := self._open.get(inode := inode_of(opened.status)):
            if written.copy:
                _require_nameless(written)
                with host.temporary_chmod(written.pinned, stat.S_IRUSR | stat.S_IWUSR):
                    shared = files.reopen(written.pinned.fd, opened.access | flags & (HANDED_ON | os.O_TRUNC))
                os.dup2(shared, opened.fd, inheritable=False)
                os.close(shared)
                written.copy.status = os.fstat(written.copy.fd) if flags & os.O_TRUNC else written.copy.status
            written.unclosed += opened.access != os.O_RDONLY
        elif opened.access != os.O_RDONLY:
            self._open[inode] = written = _Written(Pinned(files.reopen(opened.fd, os.O_PATH)))
            self._provenance.writers[inode] += 1
            if inode[0] not in self._disks:
                self._watch_disk(written.pinned)
            try:
                written.watch = self._queue.watch_closes(opened.fd)
                self._watched[written.watch] = written
            except OSError:
                self._polled[written] = None
        if written and opened.access != os.O_RDONLY:
            written.openers.appendleft(caller.thread)
            written.may_be_mapped |= opened.access == os.O_RDWR

    def expect_close(self, file: Pinned) -> bool:
        """False unless the worker is writing to it. If it is, we are about to open and close it too."""
        inode = inode_of(file.status)
        if (written := self._replaced.get(inode) or self._open.get(inode)) and inode == inode_of(written.pinned.status):
            written.unclosed += 1
            return True
        return False

    def may_soon_fill_a_disk(self) -> bool:
        return DISK_RESERVE.is_near and bool(self._open)

    def has_filled_a_disk(self) -> bool:
        """No write can be refused here. A run is to blame only while one of its files grows."""
        if not self._open or not DISK_RESERVE.is_spent():
            return False
        files_open = (written.pinned for written in self._open.values())
        return any(os.fstat(each.fd).st_blocks > each.status.st_blocks for each in files_open)

    def successor(self, caller: Caller, place: Place) -> Place:
        """Where a call about this file's attributes belongs. Its copy is brought up to date first."""
        inode = inode_of(place.pinned.status)
        if (written := self._replaced.get(inode) or self._open.get(inode)) and written.copy:
            self._catch_up(written)
        if written and written.copy:
            named = self._paths.name_again(caller.held, written.copy.fd)
            named.most_access = place.most_access if named.kind == "nameless" else named.most_access
            return named
        return place

    def follow_change(self, status: os.stat_result, is_resized: bool) -> None:
        """The attributes of a file have been set. If it is a copy, they are set on what is written to as well."""
        if (written := self._open.get(inode_of(status))) and written.copy:
            _require_nameless(written)
            source = written.pinned
            if is_resized:  # otherwise the sizes differ only by what has just been written
                with host.made_writable(source):
                    os.truncate(source.path, status.st_size)
            with suppress(PermissionError):  # it may be another user's
                os.chmod(source.path, status.st_mode & 0o777)
                os.utime(source.path, ns=(status.st_atime_ns, status.st_mtime_ns))
            source.status, written.copy.status = os.fstat(source.fd), status

    def drain(self) -> None:
        """Comes before each call, so that a call sees the effects of every close before it."""
        if not self._open:
            return
        due = dict.fromkeys(islice(reversed(self._polled), _POLLED_BEFORE_A_CALL))
        for event in self._queue.take():
            if event.mask & inotify.OVERFLOW:
                due |= dict.fromkeys(self._open.values())
            elif written := self._watched.get(event.watch):
                due[written] = None
                written.unclosed -= bool(event.mask & inotify.CLOSE_WRITE)
                if event.mask & inotify.IGNORED:
                    self._polled[self._watched.pop(event.watch)] = None
        for written in list(self._replaced.values()):
            _require_nameless(written)
            if monotonic() > written.next_copy or _is_copy_edited(written):
                self._catch_up(written)
        for written in due:
            self._close_if_done(written)

    def tick(self) -> None:
        self.drain()
        for written in list(self._polled):
            self._close_if_done(written)

    def close(self) -> None:
        """Call it once every process of the worker's has gone."""
        try:
            while self._open:
                self._close(next(iter(self._open.values())))
        finally:
            self._queue.close()
            for fd in self._ballast:
                os.close(fd)

    def _watch_disk(self, file: Pinned) -> None:
        """By a directory that is likely to last: a resource, or else the top of the disk."""
        with suppress(OSError):
            for place in (
                *(each.directory for each in self._host.view.resources),
                *reversed(list(ancestors(os.readlink(file.path)))),
            ):
                if os.path.exists(place) and os.stat(place).st_dev == file.status.st_dev:
                    DISK_RESERVE.watch(place)
                    self._disks.add(file.status.st_dev)
                    self._take_ballast(os.path.dirname(os.readlink(file.path)))
                    return

    def _take_ballast(self, directory: str) -> None:
        """A fast writer can cross a small reserve between two looks. This much comes back when the run has ended."""
        space = os.statvfs(directory)
        if (free := space.f_bavail * space.f_frsize) < _AMPLE_BYTES:
            self._ballast.append(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o600))
            os.posix_fallocate(self._ballast[-1], 0, min(_BALLAST_BYTES, free // 8))

    def _close_if_done(self, written: _Written) -> None:
        if not self._is_still_open(written):
            self._close(written)
        elif written.watch in self._watched and "/fd/" in written.holder:
            self._polled.pop(written, None)
        else:  # no event may tell of its end
            self._polled[written] = None

    def _is_still_open(self, written: _Written) -> bool:
        """The cheapest evidence comes first. An early end would lose what is still to be copied."""
        status, openers = written.pinned.status, filter(self._processes.is_ours, written.openers)
        if holders.still_writes(written.holder, status):
            return True
        if written.unclosed <= 0 and not (
            written.copy or written.rescue
        ):  # but overlayfs reports a close while a mapping goes on
            written.holder = holders.mapper_among(openers, status) if written.may_be_mapped else ""
            return bool(written.holder)
        written.holder = holders.writer_among(openers, status)
        if written.holder or (is_open := _has_writer(written.pinned)) is False:
            return bool(written.holder)
        written.holder = holders.writer_among(self._processes.pids(), status)
        return bool(written.holder or is_open)  # a lease also shows a descriptor that is on its way through a socket

    def _close(self, written: _Written) -> None:
        try:
            self._catch_up(written, is_last=True)
            if written.copy:
                self.readers.note_left_behind(written.pinned, written.copy)
            elif written.rescue:
                self._save(written)
        finally:
            del self._open[inode_of((written.copy or written.pinned).status)]
            self._replaced.pop(inode_of(written.pinned.status), None)
            self._polled.pop(written, None)
            if self._watched.pop(written.watch, None):
                self._queue.forget(written.watch)
            self._let_go(written.copy or written.pinned)
            if written.copy:
                os.close(written.pinned.fd)

    def _let_go(self, named: Pinned) -> None:
        with named, suppress(OSError):
            self._operations.note_writer_closed(self._name_in_quarantine(named), named.fd)

    def _part(self, written: _Written, copy: Pinned) -> None:
        """As if the other side had replaced the file: its version keeps the name, and the worker's has none."""
        self._open[inode := inode_of(written.pinned.status)] = self._open.pop(inode_of(copy.status))
        del self._replaced[inode]
        self._provenance.writers[inode] += 1
        written.copy, written.rescue = None, next(self._rescues)
        name = "a file with a very long path"
        with suppress(OSError):
            name = shown(os.readlink(copy.path))
        self._notes.append(
            f"{name} was opened for writing from outside while the command was writing to "
            f"it; that version stays, and the command's is in {shown(written.rescue)}"
        )
        self._let_go(copy)

    def _save(self, written: _Written) -> None:
        with _explained():
            os.makedirs(os.path.dirname(written.rescue), 0o700, exist_ok=True)
            with Pinned(os.open(written.rescue, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as saved:
                self._copy(written.pinned, saved, is_last=True)

    def _name_in_quarantine(self, file: Pinned) -> Target:
        """It may have been renamed. Outside the quarantine its name doesn't matter."""
        with suppress(OSError):
            on_disk = os.readlink(file.path)
            for changes, _ in self._host.layers.values():
                upper = files.path_of(changes.layer.upper)
                if on_disk.startswith(f"{upper}/") and os.fstat(file.fd).st_nlink:
                    return Target(changes.top + on_disk[len(upper) :], None)
        return Target("", None, is_orphan=True)

    def _follow_copy(self, path: str, inode: Inode, copy: Pinned) -> None:
        if not (written := self._open.get(inode)) or not (place := self._host.place(path)):
            self.readers.note_copied(path, inode, copy)
            return
        old = written.copy or written.pinned
        if (status := os.fstat(old.fd)).st_nlink > 1 and not os.readlink(old.path).endswith(place[1]):
            return  # it was opened by another of its names
        # Held open for writing, as it would be by the worker, so that `apply` and forks take it for unfinished.
        with host.temporary_chmod(copy, stat.S_IWUSR):
            new = Pinned(files.reopen(copy.fd, os.O_WRONLY))
        if written.copy:
            os.close(written.copy.fd)
        written.copy = new
        self._open[inode_of(new.status)] = self._replaced[inode_of(written.pinned.status)] = self._open.pop(inode)
        self._provenance.move_writers(inode, inode_of(new.status), 1)
        layer = place[0].layer
        if old is written.pinned and (on_host := layer.on_host(place[1])) and os.path.samestat(on_host, status):
            # The host's name may outlast this call, and no further write may show there.
            old.status = status
            with layer.pin_on_host(dir_of(place[1])) as directory, host.temporary_chmod(old, stat.S_IRUSR):
                host.replace_with_copy(old, directory, name_of(place[1]), self._host.require_live)
            if left := layer.on_host(place[1]):
                self._provenance.note_written(left)
            place[0].bases.renew(place[1])

    def _catch_up(self, written: _Written, is_last: bool = False) -> None:
        """An mtime is coarse and misses writes through a mapping, so the last copy is made whatever it says."""
        if (copy := written.copy) is None or (not is_last and self._kernel.why_ended()):
            return
        status, started = os.fstat(written.pinned.fd), monotonic()
        is_changed = written.copied != (status.st_size, status.st_mtime_ns)
        if not (is_changed or is_last or _is_copy_edited(written)):
            return
        with _explained(), _keeping_others_out(copy) as is_alone:
            written.has_leases |= is_alone
            is_contested = written.has_leases and not is_alone and _has_other_writer(copy)
            if not (is_edited := is_contested or _is_copy_edited(written)):
                times = status if is_changed else copy.status
                try:
                    self._copy(written.pinned, copy, is_last)
                    os.utime(copy.fd, ns=(times.st_atime_ns, times.st_mtime_ns))
                except OSError:
                    if is_last or not self._kernel.why_ended():  # else the last copy is still to come
                        raise
                    return
                finally:
                    copy.status = os.fstat(copy.fd)
        if is_edited:
            self._part(written, copy)
        written.copied, took = (status.st_size, status.st_mtime_ns), monotonic() - started
        written.next_copy = started + took / _COPYING_SHARE if status.st_size > _QUICK_COPY_BYTES else 0

    def _copy(self, file: Pinned, copy: Pinned, is_last: bool) -> None:
        with Pinned(os.dup(file.fd)) as now, host.temporary_chmod(now, stat.S_IRUSR):
            quietly = os.O_NOATIME if now.status.st_uid == self._host.owner[0] else os.O_RDONLY
            source = Pinned(files.reopen(file.fd, quietly))
        with source:
            if (growth := source.status.st_blocks - copy.status.st_blocks) > 0:
                DISK_RESERVE.require(copy.fd, growth * 512)
            os.ftruncate(copy.fd, 0)
            between_pieces = self._host.on_long_work if is_last else self._host.require_live
            host.copy_data(source.fd, copy.fd, between_pieces, source.status.st_size)  # the rest has no room yet


def _is_copy_edited(written: _Written) -> bool:
    """By the host, or by another run."""
    if not written.copy:
        return False
    now, left = os.fstat(written.copy.fd), written.copy.status
    return (now.st_size, now.st_mtime_ns) != (left.st_size, left.st_mtime_ns)


@contextmanager
def _keeping_others_out(copy: Pinned) -> Iterator[bool]:
    """Whoever opens it meanwhile waits. Linux grants that only while nobody else has it open."""
    fcntl.fcntl(copy.fd, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, as SIGIO is not
    is_granted = False
    with suppress(OSError):
        is_granted = not fcntl.fcntl(copy.fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    try:
        yield is_granted
    finally:
        with suppress(OSError):
            fcntl.fcntl(copy.fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise SandboxError(
            f"a file that was moved while open could not be written ({failure.strerror})",
            "free some disk space, and run the command again",
        ) from None


def _has_writer(file: Pinned) -> bool | None:
    """None if Linux won't say. A worker can't bring that about by the file's mode."""
    with suppress(OSError), Pinned(os.dup(file.fd)) as now, host.temporary_chmod(now, stat.S_IRUSR):
        return files.is_open(now.fd, fcntl.F_RDLCK)
    return None


def _has_other_writer(copy: Pinned) -> bool:
    """Linux tells only whether there is any, so we stop being one for a moment."""
    with Pinned(files.reopen(copy.fd, os.O_PATH)) as pin:
        os.dup2(pin.fd, copy.fd, inheritable=False)
        has_writer = _has_writer(pin)
        with host.temporary_chmod(pin, stat.S_IWUSR), Pinned(files.reopen(pin.fd, os.O_WRONLY)) as again:
            os.dup2(again.fd, copy.fd, inheritable=False)
    return bool(has_writer)


def _require_nameless(written: _Written) -> None:
    if os.fstat(written.pinned.fd).st_nlink:
        raise SandboxError(
            "a file with several hard links went into or out of quarantine while it was open for writing",
            "have the command close it first, or use --backend namespaces",
        )
