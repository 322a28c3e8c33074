"""Keeping what a plain run is about to destroy. It is kept and logged before the change, so a crash loses nothing."""

import errno
import fcntl
import os
import signal
import stat
import time
from collections import deque
from collections.abc import Callable, Container
from contextlib import nullcontext, suppress
from itertools import count

from msgspec.structs import replace

from chio_sandbox.brokers.files import host, undo_log
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Inode, Pinned
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.undo_log import Created, Event, Kept, Left, Moved, Removed, Stamp, Stayed, Written
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files

_FICLONE = 0x40049409
_BLOCK_BYTES = 4096
_CLOCK_STEP_NS = 2 * 10**9  # the coarsest that a file system has
# Small results are copied at the end, so that a diff can still show them once the user has edited them.
_MOST_RESULTS, _RESULT_BYTES, _ALL_RESULTS_BYTES = 200, 256 << 10, 4 << 20
_GITS_BYTES = 64 << 20  # more, for refs and the index: git rewrites those, so they are compared by what they say


class UndoRecorder:
    """A `ChangeRecorder`. It touches no disk until it first hears of a change."""

    def __init__(self, log: str, kept: str, prepare: Callable[[], None], most_copied: float) -> None:
        """`prepare` makes the directory of `log`, and the directory `kept`."""
        self.history = undo_log.UndoHistory()
        self._open_for_writing: Container[Inode] = ()
        self._linked: deque[Inode] = deque(maxlen=0)
        self._require_live: Callable[[], None] = lambda: None
        self.add_roots: Callable[[list[str]], None] = lambda roots: None  # for what is granted during the run
        self.on_refusal: Callable[[str, OSError], None] = lambda path, failure: None
        self._log_path, self._kept, self._prepare, self._most_copied = log, kept, prepare, most_copied
        self._log: int | None = None
        self._replayed = 0
        self._awaited: Moved | tuple[str, os.stat_result] | None = None  # a rename or a removal, which may fail
        self._copies: list[tuple[str, str, os.stat_result]] = []  # the path, slot and status of each
        self._slots = map(f"{os.urandom(4).hex()}-{{}}".format, count())

    def follow(self, provenance: Provenance, require_live: Callable[[], None]) -> None:
        """Track the run's writes, to tell them from those that the user makes meanwhile or later."""
        provenance.on_written, self._open_for_writing = self.written, provenance.writers
        provenance.on_deleted = lambda status: self.history.forget(host.inode_of(status))
        self._linked, self._require_live = provenance.kept_by_link, require_live

    def creating(self, path: str, directory: Pinned) -> None:
        if self._awaited:
            self._catch_up(path)
        if (present := files.pin_beneath(directory.fd, path.rpartition("/")[2], may_be_absent=True)) < 0:
            self._note(path, Created(paths.to_wire(path)))
        else:  # the call is about to fail
            os.close(present)

    def changing(self, path: str, pinned: Pinned, may_write: bool) -> None:
        self.keep(path, pinned, needs_content=may_write)

    def removing(self, path: str, pinned: Pinned) -> None:
        self.keep(path, pinned, is_going=True)
        self._note(path, Removed(paths.to_wire(path)))
        self._awaited = path, pinned.status

    def removed(self) -> None:
        if self.history.originals and isinstance(self._awaited, tuple):
            self.history.compact(self._awaited[0])
        self._awaited = None

    def moving(self, old: str, new: str, moved: Pinned, replaced: Pinned | None, exchanges: bool) -> None:
        self.keep(old, moved, needs_content=False)
        if replaced:
            is_going = not exchanges and replaced.status.st_dev == moved.status.st_dev and _may_remove(old)
            self.keep(new, replaced, needs_content=not exchanges, is_going=is_going)
        self._awaited = Moved(paths.to_wire(old), paths.to_wire(new), moved.status.st_ino, exchanges, False)
        self._note(old, self._awaited)

    def written(self, status: os.stat_result) -> None:
        """Log the run's write. If this is lost, the file is merely taken for one that the user changed."""
        if self._log is not None:
            with suppress(OSError):
                if self._awaited:
                    self._settle()
                if undo_log.has_content(stamp := Stamp.of(status)) and stamp not in self.history.written:
                    self.log(Written(status.st_dev, stamp))

    def keep(self, path: str, pinned: Pinned, needs_content: bool = True, is_going: bool = False) -> None:
        """Save the original, unless the run made it or it is saved. `is_going` means it is about to lose this name."""
        self._catch_up(path)
        history, status = self.history, pinned.status
        place, stamp = history.place(path), Stamp.of(status)
        if history.lacks_content(place):
            needs_content = stat.S_ISLNK(stamp.mode) or (needs_content and stat.S_ISREG(stamp.mode))
            if not needs_content and place.origin in history.originals:
                return
        elif undo_log.has_content(stamp) and not self._is_runs(place, status, stamp):
            needs_content = True  # someone saved it during the run, and from now on it will pass for the run's
        else:
            return
        slot, copied = next(self._slots) if needs_content else None, 0
        try:
            if slot and not (is_going and _may_remove(path) and self._link(pinned, slot)):
                copied = self._copy(pinned, slot, self._most_copied - history.copied_bytes)
                if not is_going and status.st_ctime_ns < time.time_ns() - _CLOCK_STEP_NS:
                    self._copies.append((path, slot, status))
            self.log(Kept(paths.to_wire(path), stamp, (status.st_uid, status.st_gid), slot, copied))
        except OSError as failure:
            with suppress(OSError):
                os.unlink(f"{self._kept}/{slot}")
            self._require_live()  # the end of the run is no refusal
            self.on_refusal(path, failure)
            raise

    def log(self, *events: Event) -> None:
        data = b"".join(map(undo_log.encoded, events))
        fd = self._opened()
        if os.write(fd, data) != len(data):
            raise host.error(errno.ENOSPC)
        if os.lseek(fd, 0, os.SEEK_CUR) != self._replayed + len(data):  # another worker has written too
            self._replay()
            return
        self._replayed += len(data)
        for event in events:
            self.history.add(event)

    def close(self, is_last: bool) -> None:
        """`is_last` unless a coordinator goes on. If this fails, the log is only as a crash would have left it."""
        if self._log is None and not (is_last and os.path.exists(self._log_path)):
            return
        self._require_live = lambda: None
        with suppress(OSError):
            self._replay()
            self._settle()
            for path, _ in self.history.touched() if self._open_for_writing else ():
                if (status := status_at(path)) and host.inode_of(status) in self._open_for_writing:
                    self.written(status)
            if is_last:
                self.log(*self._results())
                self._drop_needless_copies()
        if self._log is not None:
            os.close(self._log)
            self._log = None

    def _opened(self) -> int:
        if self._log is None:
            self._prepare()
            self._log = os.open(self._log_path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            fcntl.flock(self._log, fcntl.LOCK_SH)  # it tells undo and pruning to wait, and ends with the process
        return self._log

    def _note(self, path: str, event: Event) -> None:
        try:
            self.log(event)
        except OSError as failure:
            self.on_refusal(path, failure)
            raise

    def _catch_up(self, path: str) -> None:
        try:
            self._replay()
            if self._awaited:
                self._settle()
        except OSError as failure:
            self.on_refusal(path, failure)
            raise

    def _replay(self) -> None:
        fd = self._opened()
        if unread := os.lseek(fd, 0, os.SEEK_END) - self._replayed:
            data = os.pread(fd, unread, self._replayed)
            whole = data.rfind(b"\n") + 1
            self.history.replay(data[:whole])
            self._replayed += whole

    def _settle(self) -> None:
        """Log whether the last rename or removal worked."""
        if isinstance(self._awaited, Moved):
            if has_happened(self._awaited):
                self.log(replace(self._awaited, is_done=True))
        elif self._awaited and _is_still_there(*self._awaited):
            self.log(Stayed(paths.to_wire(self._awaited[0])))
        self._awaited = None

    def _is_runs(self, place: undo_log.TrackedPath, status: os.stat_result, stamp: Stamp) -> bool:
        return self.history.accounts_for(place, stamp) or host.inode_of(status) in self._open_for_writing

    def _link(self, pinned: Pinned, slot: str) -> bool:
        """Keep the file by a hard link, but only if it can't change: it has no other link, and nobody has it open."""
        if pinned.status.st_nlink != 1 or not stat.S_ISREG(pinned.status.st_mode):
            return False
        try:
            with _opened_to_read(pinned) as opened:
                fcntl.fcntl(opened.fd, fcntl.F_SETSIG, signal.SIGURG)  # a lease break then sends an ignored signal
                fcntl.fcntl(opened.fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
            with Pinned(os.open(self._kept, os.O_PATH)) as kept:
                files.link(pinned.fd, kept.fd, slot)
        except OSError:
            return False
        self._linked.append(host.inode_of(pinned.status))
        return True

    def _copy(self, pinned: Pinned, slot: str, room: float) -> int:
        """Copy the file into `slot`, and return the disk space that it takes."""
        status, target = pinned.status, f"{self._kept}/{slot}"
        needed = max(min(status.st_blocks * 512, status.st_size), _BLOCK_BYTES)
        if needed > room:
            raise host.error(errno.EDQUOT)
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink("", dir_fd=pinned.fd), target)
            return needed
        with _opened_to_read(pinned) as source, Pinned(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600)) as copy:
            try:
                fcntl.ioctl(copy.fd, _FICLONE, source.fd)
            except OSError:
                if not DISK_RESERVE.has(copy.fd, needed):
                    raise host.error(errno.ENOSPC) from None
                host.copy_data(source.fd, copy.fd, self._require_live)
            host.copy_attributes(source.fd, copy.fd)
        return needed

    def _drop_needless_copies(self) -> None:
        """Drop the copies of files that were opened for writing but kept their ctime, which no worker can set."""
        for path, slot, then in self._copies:
            if (now := status_at(path)) and (now.st_ino, now.st_ctime_ns) == (then.st_ino, then.st_ctime_ns):
                os.unlink(f"{self._kept}/{slot}")

    def _results(self) -> list[Left]:
        found, copies, room = [], 0, _ALL_RESULTS_BYTES
        for path, place in self.history.touched():
            if place.is_removed or (pinned := pin_at(path)) is None:
                continue
            with pinned:
                status, slot = pinned.status, None
                if undo_log.has_content(stamp := Stamp.of(status)) and not self._is_runs(place, status, stamp):
                    continue
                is_small = copies < _MOST_RESULTS and status.st_size <= min(room, _RESULT_BYTES)
                is_wanted = "/objects/" not in path if "/.git/" in path else is_small
                if is_wanted and undo_log.has_content(stamp):
                    with suppress(OSError):
                        name = next(self._slots)
                        room -= self._copy(pinned, name, room + _GITS_BYTES)
                        slot, copies = name, copies + 1
                found.append(Left(paths.to_wire(path), stamp, (status.st_uid, status.st_gid), slot))
        return found


def pin_at(path: str) -> Pinned | None:
    """Open a path of any length with O_PATH, following no symlink. None if nothing can be found there."""
    top = os.open("/", os.O_PATH)
    try:
        return Pinned(files.pin_beneath(top, path[1:] or "."))
    except OSError as failure:
        if failure.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG):
            return None
        raise
    finally:
        os.close(top)


def status_at(path: str) -> os.stat_result | None:
    if (pinned := pin_at(path)) is None:
        return None
    with pinned:
        return pinned.status


def has_happened(rename: Moved) -> bool:
    status = status_at(paths.from_wire(rename.new))
    return status is not None and status.st_ino == rename.inode


def _is_still_there(path: str, then: os.stat_result) -> bool:
    now = status_at(path)
    return (
        now is not None and now.st_ino == then.st_ino and (stat.S_ISDIR(now.st_mode) or Stamp.of(now) == Stamp.of(then))
    )


def _may_remove(path: str) -> bool:
    """Whether the removal can succeed. If it failed, our hard link would remain a link to the user's file."""
    return os.access(paths.split(path)[0], os.W_OK)


def _opened_to_read(pinned: Pinned) -> Pinned:
    """The owner may delete or overwrite a file that has no read bit, so that must not stop us from keeping it."""
    with host.temporary_chmod(pinned, stat.S_IRUSR) if pinned.status.st_uid == os.geteuid() else nullcontext():
        return Pinned(files.reopen(pinned.fd, os.O_RDONLY | os.O_NONBLOCK))
