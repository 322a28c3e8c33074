"""Opening files. The worker gets the very descriptor that the operation opened, and uses it without us."""

import errno
import os
import stat
from contextlib import suppress
from functools import partial

from chio_sandbox.brokers.files.host import Pinned, error
from chio_sandbox.brokers.files.operations.opening import HANDED_ON, Opened, OpenOperations, meaning_of, opens_to_change
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.file_calls import harmless, less_umask, path_at
from chio_sandbox.confine.seccomp.interfaces import Caller, Give, Handler, Place, Wait
from chio_sandbox.confine.seccomp.revocable import RevocableFiles
from chio_sandbox.confine.seccomp.scratch import Scratch
from chio_sandbox.confine.seccomp.stand_ins import StandIns
from chio_sandbox.confine.seccomp.walk import ACCESS, Walker
from chio_sandbox.confine.seccomp.writers import Writers
from chio_sandbox.kernel.paths import join
from chio_sandbox.linux import descriptors, files

_WITH_O_PATH = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC  # Linux ignores the rest
_UNNAMED = os.O_TMPFILE & ~os.O_DIRECTORY


class OpeningCalls:
    def __init__(self, service: FileService, paths: Walker, writers: Writers, scratch: Scratch, standins: str) -> None:
        self._paths, self._writers, self._scratch = paths, writers, scratch
        self._kernel, self._owner = service.kernel, service.host.owner
        self._operations = OpenOperations(service, paths)
        self._stand_ins = StandIns(service, paths, standins)
        self._revocable = RevocableFiles(service.kernel)
        self.has_revocable = self._revocable.has_any
        self.handlers: dict[str, Handler] = {"open": self._open}

    def tick(self) -> None:
        self._writers.tick()
        self._revocable.tick()

    def _open(self, caller: Caller, at: int, address: int, flags: int, mode: int) -> Give | Wait:
        flags = flags & _WITH_O_PATH if flags & os.O_PATH else flags
        path, follows = path_at(caller, at, address, 0), not flags & os.O_NOFOLLOW
        if not flags & os.O_CREAT:
            place = self._paths.find(caller, at, path, follows)
        elif flags & os.O_DIRECTORY:
            raise error(errno.EINVAL)
        else:
            trimmed = path.rstrip("/") or path
            directory, name, found = self._paths.find_name(caller, at, trimmed, follows and not flags & os.O_EXCL)
            if trimmed != path:
                raise error(errno.EISDIR)
            if found is None:
                return _give(self._create(caller, directory, name, flags, less_umask(caller, mode & 0o7777)), flags)
            if flags & os.O_EXCL:
                raise error(errno.EEXIST)
            place = found
        if flags & os.O_DIRECTORY and not stat.S_ISDIR(place.mode):
            raise error(errno.ENOTDIR)
        if flags & _UNNAMED:
            return _give(self._create_unnamed(place, flags, less_umask(caller, mode & 0o7777)), flags)
        if stat.S_ISDIR(place.mode) and (opens_to_change(flags) or flags & os.O_CREAT):
            raise error(errno.EISDIR)
        if place.kind == "nameless" and stat.S_ISREG(place.mode) and not flags & os.O_PATH:
            place = self._paths.as_orphan(self._writers.successor(caller, place))
            if flags & os.O_ACCMODE != os.O_WRONLY and not place.most_access & os.R_OK:
                raise error(errno.EACCES)
        if place.kind not in ("proc", "nameless"):
            if stat.S_ISDIR(place.mode):
                return _give(self._open_dir(place, flags), flags)
            if flags & os.O_PATH and not self._is_readable(place):
                return _give(self._stand_ins.empty(place), flags)
            if stat.S_ISREG(place.mode):
                return _give(self._open_file(caller, place, flags), flags)
        return self._open_special(caller, place, flags)

    def _open_file(self, caller: Caller, place: Place, flags: int) -> int:
        if place.kind == "served" and (place.resource or opens_to_change(flags)):
            is_at_limit = bool(flags & os.O_ACCMODE) and self._writers.is_at_limit
            opened = self._operations.open(place, flags, is_at_limit=is_at_limit, pinned=place.pinned)
            if opened.withheld and opened.access != os.O_WRONLY and not flags & os.O_TRUNC:
                try:
                    copy = self._stand_ins.redacted(place, opened)
                finally:
                    os.close(opened.fd)
                with Pinned(copy) as pinned:
                    self._revocable.note(place.path, Opened(copy, os.O_RDONLY, pinned.status, ()))
                    return os.dup(copy)
            return self._hand_over(caller, place.path, opened, flags)
        needs, access, _, _ = meaning_of(flags, False)
        self._paths.require_access(place, needs)
        if needs & os.W_OK:
            self._scratch.watch(place)
        return files.reopen(place.pinned.fd, access | flags & (HANDED_ON | os.O_TRUNC) | os.O_NONBLOCK)

    def _open_dir(self, place: Place, flags: int) -> int:
        """The descriptor confers nothing: what is listed or named through it is judged by its path."""
        if not flags & os.O_PATH:
            if place.kind == "served":
                self._paths.admit_listing(place)
            self._paths.require_access(place, os.R_OK)
            return self._paths.open_dir(place)
        # Linux checks an fchdir itself, by the worker's own rights. Root's has none to other users' directories.
        status = place.pinned.status
        if self._owner[0] != 0 or status.st_uid == 0 or status.st_mode & stat.S_IXOTH:
            with suppress(PermissionError):
                self._paths.require_access(place, os.X_OK)
                return self._paths.open_dir(place)
        return self._stand_ins.empty(place)

    def _open_special(self, caller: Caller, place: Place, flags: int) -> Give | Wait:
        """For a FIFO, a device, or anything in /proc or nameless."""
        give = partial(_give, flags=flags)
        mode, is_pipe = place.mode, place.shown.startswith("pipe:")
        if stat.S_ISLNK(mode) or stat.S_ISSOCK(mode) or not stat.S_IFMT(mode):
            raise error(errno.ELOOP if stat.S_ISLNK(mode) else errno.ENXIO)
        truncates = flags & os.O_TRUNC if stat.S_ISREG(mode) else 0
        self._paths.require_access(place, ACCESS.get(flags & os.O_ACCMODE, os.R_OK | os.W_OK) | (truncates and os.W_OK))
        opening = flags & (os.O_ACCMODE | os.O_APPEND) | truncates | os.O_NONBLOCK | os.O_NOCTTY
        if stat.S_ISFIFO(mode) and place.kind != "nameless":
            self._paths.fifos.stand_in(place.pinned)
            return self._paths.fifos.open(place.pinned, flags, give)
        if stat.S_ISCHR(mode) and place.kind == "device":
            return give(self._paths.terminals.open(caller, place, opening))
        if place.kind == "proc":
            self._paths.procfs.require_inspectable(caller, place.shown)
        if place.kind == "proc" and (text := self._paths.procfs.made_up(place)) is not None:
            with descriptors.holding("proc", text) as made_up:
                return give(files.reopen(made_up, os.O_RDONLY))
        # Writing to a file that has a name somewhere needs that name's admission.
        is_harmless = is_pipe or not place.pinned.status.st_nlink or not opening & (os.O_ACCMODE | os.O_TRUNC)
        if place.kind == "proc" or (
            place.kind == "nameless" and is_harmless and stat.S_IFMT(mode) not in (stat.S_IFCHR, stat.S_IFBLK)
        ):
            return give(files.reopen(place.pinned.fd, opening))
        raise error(errno.EACCES)

    def _create(self, caller: Caller, directory: Place, name: str, flags: int, mode: int) -> int:
        if directory.kind == "served":
            opened = self._operations.create(directory, name, flags, mode, self._writers.is_at_limit)
            return self._hand_over(caller, join(directory.path, name), opened, flags)
        self._paths.require_room_in(directory)
        opening = meaning_of(flags, False)[1] | flags & HANDED_ON | os.O_CREAT | os.O_EXCL
        try:
            return self._open_new(directory, name, opening, mode)
        except FileExistsError:  # another run shares the kept home
            raise error(errno.EEXIST if flags & os.O_EXCL else errno.ESTALE) from None

    def _create_unnamed(self, directory: Place, flags: int, mode: int) -> int:
        if not flags & os.O_DIRECTORY or not flags & os.O_ACCMODE:
            raise error(errno.EINVAL)
        if directory.kind == "served":
            raise error(errno.EOPNOTSUPP)
        self._paths.require_room_in(directory)
        opening = meaning_of(flags, False)[1] | flags & (HANDED_ON | os.O_EXCL) | os.O_TMPFILE
        return self._open_new(directory, ".", opening, mode)

    def _open_new(self, directory: Place, name: str, flags: int, mode: int) -> int:
        self._scratch.watch(directory)
        fd = os.open(name, flags, harmless(mode), dir_fd=directory.pinned.fd)
        try:
            self._scratch.add(directory, fd)
        except OSError:
            os.close(fd)
            raise
        return fd

    def _hand_over(self, caller: Caller, path: str, opened: Opened, flags: int) -> int:
        caller.held.append(opened.fd)  # until it is sure to be given
        self._writers.note_opened(caller, opened, flags)
        self._revocable.note(path, opened)
        caller.held.remove(opened.fd)
        return opened.fd

    def _is_readable(self, place: Place) -> bool:
        """Linux hands over no O_PATH descriptor, so the worker gets one to read with, if it may have that."""
        try:
            self._paths.require_access(place, os.R_OK)
        except PermissionError:
            return False
        return stat.S_ISREG(place.mode) and (place.resource is None or self._kernel.may_read(place.path))


def _give(fd: int, flags: int) -> Give:
    os.set_blocking(fd, not flags & os.O_NONBLOCK)
    return Give(fd, bool(flags & os.O_CLOEXEC))
