"""Calls that make, remove and move names. The operations count on Linux's own checks, so we make those first."""

import errno
import os
import stat
from contextlib import suppress

from chio_sandbox.brokers.files.host import error
from chio_sandbox.brokers.files.operations.naming import NameOperations
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.file_calls import harmless, less_umask, path_at
from chio_sandbox.confine.seccomp.interfaces import Caller, Handler, Place
from chio_sandbox.confine.seccomp.scratch import Scratch
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.kernel.paths import is_under, join
from chio_sandbox.linux import files

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x200, 0x400


class NamingCalls:
    def __init__(self, service: FileService, paths: Walker, scratch: Scratch) -> None:
        self._paths, self._scratch = paths, scratch
        self._operations = NameOperations(service, paths)
        self.handlers: dict[str, Handler] = {
            "mkdir": self._mkdir,
            "mknod": self._mknod,
            "symlink": self._symlink,
            "link": self._link,
            "remove": self._remove,
            "rename": self._rename,
        }

    def make_node(self, caller: Caller, at: int, path: str, mode: int) -> Place:
        kind = stat.S_IFMT(mode) or stat.S_IFREG
        if kind not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise error(errno.EPERM if kind in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFDIR) else errno.EINVAL)
        directory, name = self._new_name(caller, at, path)
        mode = kind | less_umask(caller, mode)
        if directory.kind == "served":
            self._operations.mknod(directory, name, mode)
        else:
            os.mknod(name, harmless(mode), dir_fd=directory.pinned.fd)
            self._scratch.add(directory, name)
        return self._made(caller, directory, name)

    def _mknod(self, caller: Caller, at: int, address: int, mode: int) -> int:
        self.make_node(caller, at, caller.string(address), mode & 0xFFFF)
        return 0

    def _mkdir(self, caller: Caller, at: int, address: int, mode: int) -> int:
        directory, name = self._new_name(caller, at, caller.string(address), is_dir=True)
        mode = harmless(less_umask(caller, mode))
        if directory.kind == "served":
            self._operations.mkdir(directory, name, mode)
        else:
            os.mkdir(name, mode, dir_fd=directory.pinned.fd)
            self._scratch.add(directory, name)
        return 0

    def _symlink(self, caller: Caller, at: int, address: int, text_address: int) -> int:
        text = path_at(caller, at, text_address, 0)
        directory, name = self._new_name(caller, at, caller.string(address))
        if directory.kind == "served":
            self._operations.symlink(directory, name, text)
        else:
            os.symlink(text, name, dir_fd=directory.pinned.fd)
            self._scratch.add(directory, name)
        return 0

    def _link(self, caller: Caller, old_at: int, old_address: int, at: int, address: int, flags: int) -> int:
        if flags & ~(_AT_SYMLINK_FOLLOW | files.AT_EMPTY_PATH):
            raise error(errno.EINVAL)
        old_path = path_at(caller, old_at, old_address, flags, _AT_SYMLINK_FOLLOW)
        existing = self._paths.find(caller, old_at, old_path, bool(flags & _AT_SYMLINK_FOLLOW))
        directory, name = self._new_name(caller, at, caller.string(address))
        # Of files with no name, Linux links only those of O_TMPFILE, which are all in scratch space.
        is_unnamed = existing.kind == "nameless" and not existing.pinned.status.st_nlink
        if existing.mount != directory.mount and not (is_unnamed and directory.kind == "writable"):
            raise error(errno.ENOENT if existing.kind == "nameless" and existing.shown.startswith("/") else errno.EXDEV)
        if stat.S_ISDIR(existing.mode):
            raise error(errno.EPERM)
        if directory.kind == "served":
            self._operations.link(existing, directory, name)
        else:
            files.link(existing.pinned.fd, directory.pinned.fd, name)
            self._scratch.add(directory, name)
        with suppress(OSError):  # the link has been made, whatever the host has done since
            self._paths.note_link(existing, self._made(caller, directory, name))
        return 0

    def _remove(self, caller: Caller, at: int, address: int, flags: int) -> int:
        if flags & ~_AT_REMOVEDIR:
            raise error(errno.EINVAL)
        directory, name, doomed = self._name(caller, at, path := caller.string(address))
        if name == ".":
            last = path.rstrip("/").rpartition("/")[2]
            raise error({".": errno.EINVAL, "..": errno.ENOTEMPTY}.get(last, errno.EBUSY) if flags else errno.EISDIR)
        if doomed is None:
            raise error(errno.ENOENT)
        is_dir = stat.S_ISDIR(doomed.mode)
        if path.endswith("/") and not is_dir:
            raise error(errno.ENOTDIR)
        self._paths.require_room_in(directory)
        if is_dir != bool(flags):
            raise error(errno.EISDIR if is_dir else errno.ENOTDIR)
        _require_movable(directory, doomed)
        if directory.kind == "served":
            self._operations.remove(directory, name, is_rmdir=is_dir)
        else:
            self._scratch.watch(doomed)
            (os.rmdir if is_dir else os.unlink)(name, dir_fd=directory.pinned.fd)
        return 0

    def _rename(self, caller: Caller, old_at: int, old_address: int, at: int, address: int, flags: int) -> int:
        old_path, path, exchanges = caller.string(old_address), caller.string(address), flags == files.RENAME_EXCHANGE
        if flags & ~7 or (flags & files.RENAME_EXCHANGE and not exchanges):
            raise error(errno.EINVAL)
        source, old_name, moved = self._name(caller, old_at, old_path)
        target, name, other = self._name(caller, at, path)
        if source.mount != target.mount:
            raise error(errno.EXDEV)
        if "." in (old_name, name):
            raise error(errno.EEXIST if old_name != "." and flags & files.RENAME_NOREPLACE else errno.EBUSY)
        if moved is None or (exchanges and other is None):
            raise error(errno.ENOENT)
        if other and flags & files.RENAME_NOREPLACE:
            raise error(errno.EEXIST)
        for typed, place in ((old_path, moved), (path, other if other and exchanges else moved)):
            if typed.endswith("/") and not stat.S_ISDIR(place.mode):
                raise error(errno.ENOTDIR)
        if is_under(target.shown, moved.shown):
            raise error(errno.EINVAL)
        if other and is_under(source.shown, other.shown):
            raise error(errno.EINVAL if exchanges else errno.ENOTEMPTY)
        if other and other.shown == moved.shown:
            return 0
        for directory in (source, target):
            self._paths.require_room_in(directory)
        if other and not exchanges and stat.S_ISDIR(other.mode) != stat.S_ISDIR(moved.mode):
            raise error(errno.EISDIR if stat.S_ISDIR(other.mode) else errno.ENOTDIR)
        _require_movable(source, moved)
        _require_movable(target, other)
        if any(each and stat.S_ISDIR(each.mode) for each in (moved, other)):
            self._paths.forget()
        if source.kind == "served":
            self._operations.rename(source, old_name, target, name, flags)
            return 0
        if flags not in (0, files.RENAME_NOREPLACE, files.RENAME_EXCHANGE):  # a whiteout is a device node
            raise error(errno.EINVAL)
        for each in (moved, other if exchanges else None):
            if each and stat.S_ISDIR(each.mode) and source.shown != target.shown:  # its ".." is rewritten
                self._paths.require_access(each, os.W_OK)
        for each in (target, other or target):
            self._scratch.watch(each)
        files.rename(source.pinned.fd, old_name, target.pinned.fd, name, flags)
        return 0

    def _name(self, caller: Caller, at: int, path: str) -> tuple[Place, str, Place | None]:
        """These calls follow no last symlink, even before a slash."""
        return self._paths.find_name(caller, at, path.rstrip("/") or path)

    def _new_name(self, caller: Caller, at: int, path: str, is_dir: bool = False) -> tuple[Place, str]:
        directory, name, found = self._name(caller, at, path)
        if found:
            raise error(errno.EEXIST)
        if path.endswith("/") and not is_dir:
            raise error(errno.ENOENT)
        self._paths.require_room_in(directory)
        self._scratch.watch(directory)
        return directory, name

    def _made(self, caller: Caller, directory: Place, name: str) -> Place:
        return self._paths.find(caller, files.AT_FDCWD, join(directory.shown, name), follows=False)


def _require_movable(directory: Place, place: Place | None) -> None:
    """The operations refuse the frame's own names, with a receipt."""
    if place and place.is_fixed and (place.mount != directory.mount or not place.entry):
        raise error(errno.EBUSY)
