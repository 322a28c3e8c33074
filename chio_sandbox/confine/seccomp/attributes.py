"""Calls about a file's size, mode, owner, times and extended attributes.

One that comes through a descriptor is judged by the name that the file has now, whatever the descriptor was opened for.
"""

import errno
import os
import resource
import stat
import struct

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned, error
from chio_sandbox.brokers.files.operations.attributes import AttributeOperations, NewAttributes
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp import file_calls
from chio_sandbox.confine.seccomp.interfaces import Caller, Continue, Handler, Place
from chio_sandbox.confine.seccomp.scratch import Scratch
from chio_sandbox.confine.seccomp.spaces import Spaces
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.confine.seccomp.writers import Writers
from chio_sandbox.linux import files

_PUNCH_HOLE = 2
_TIMES = struct.Struct("=4q")
_LONGEST_NAME, _LONGEST_VALUE = 255, 1 << 16


class AttributeCalls:
    def __init__(self, service: FileService, paths: Walker, writers: Writers, scratch: Scratch, spaces: Spaces) -> None:
        self._paths, self._writers, self._scratch, self._spaces = paths, writers, scratch, spaces
        self._owner = service.host.owner
        self._operations = AttributeOperations(service, paths)
        self.handlers: dict[str, Handler] = {
            "truncate": self._truncate,
            "ftruncate": self._ftruncate,
            "allocate": self._allocate,
            "chmod": self._chmod,
            "chown": self._chown,
            "set_times": self._set_times,
            "get_xattr": self._get_xattr,
            "list_xattrs": self._list_xattrs,
            "set_xattr": self._set_xattr,
            "remove_xattr": self._remove_xattr,
        }

    def _truncate(self, caller: Caller, address: int, size: int) -> int:
        _require_size(caller, size)
        place = self._find(caller, files.AT_FDCWD, address, 0)
        if not stat.S_ISREG(place.mode):
            raise error(errno.EISDIR if stat.S_ISDIR(place.mode) else errno.EINVAL)
        if place.kind == "served":
            self._change(place, NewAttributes(size))
        else:
            self._require_own(place, os.W_OK)
            os.truncate(place.pinned.path, size)
        return 0

    def _ftruncate(self, caller: Caller, fd: int, size: int) -> int:
        _require_size(caller, size)
        access, place = caller.descriptor_state(fd)[1] & os.O_ACCMODE, self._find(caller, fd, 0, files.AT_EMPTY_PATH)
        # Another thread may have swapped the descriptor between those two looks, so only the place confers a right.
        if access == os.O_RDONLY or not stat.S_ISREG(place.mode) or not place.most_access & os.W_OK:
            raise error(errno.EINVAL)
        if place.kind == "served":
            self._change(place, NewAttributes(size), is_open=True)
            return 0
        if place.kind != "nameless":
            self._require_own(place)
        with host.made_writable(place.pinned):  # the mode counted when it was opened
            os.truncate(place.pinned.path, size)
        return 0

    def _allocate(self, caller: Caller, fd: int, how: int, offset: int, length: int) -> int | Continue:
        """It could fill a disk at once. Like a write, it belongs to the receipt of the open."""
        if how & _PUNCH_HOLE:
            return Continue()
        access, place = caller.descriptor_state(fd)[1] & os.O_ACCMODE, self._paths.find(caller, fd, "")
        if not length or max(offset, length) > files.END_OF_FILE:
            raise error(errno.EINVAL)
        if access == os.O_RDONLY or not stat.S_ISREG(place.mode):
            raise error(
                errno.EBADF if access == os.O_RDONLY else errno.ESPIPE if stat.S_ISFIFO(place.mode) else errno.ENODEV
            )
        if self._paths.as_orphan(place).kind != "writable" and not self._writers.expect_close(place.pinned):
            raise error(errno.EOPNOTSUPP)  # as for a memfd, whose pages would count as ours; libc then writes them
        self._scratch.watch(place)  # another thread may have swapped in a descriptor that only reads
        status = place.pinned.status
        with host.made_writable(place.pinned):
            caller.held.append(opened := files.reopen(place.pinned.fd, os.O_WRONLY | os.O_NONBLOCK))
        _require_size(caller, offset + length)
        self._spaces.require_to_allocate(opened, status, offset, length)
        files.allocate(opened, how, offset, length)
        return 0

    def _chmod(self, caller: Caller, at: int, address: int, flags: int, mode: int) -> int:
        place = self._find(caller, at, address, flags)
        if place.kind == "served":
            self._change(place, NewAttributes(mode=mode & 0o7777))
        elif not _is_stream(place):
            self._require_own(place)
            os.chmod(place.pinned.path, file_calls.harmless(mode & 0o7777))
        return 0

    def _chown(self, caller: Caller, at: int, address: int, flags: int, uid: int, gid: int) -> int:
        place = self._find(caller, at, address, flags)
        new = NewAttributes(uid=None if uid == -1 else uid, gid=None if gid == -1 else gid)
        if place.kind == "served":
            if new != NewAttributes():
                self._change(place, new)
        elif uid not in (-1, self._owner[0]) or gid not in (-1, self._owner[1]):
            raise error(errno.EPERM)
        elif not _is_stream(place):
            self._require_own(place)
        return 0

    def _set_times(self, caller: Caller, at: int, address: int, flags: int, given: int) -> int:
        times = _TIMES.unpack(caller.read(given, _TIMES.size)) if given else (0, files.UTIME_NOW) * 2
        if times[1::2] == (files.UTIME_OMIT,) * 2:
            return 0
        if not address and at != files.AT_FDCWD:
            if flags:
                raise error(errno.EINVAL)
            flags = files.AT_EMPTY_PATH
        place, accessed, modified = self._find(caller, at, address, flags), (times[0], times[1]), (times[2], times[3])
        if not all(0 <= part < 10**9 or part in (files.UTIME_NOW, files.UTIME_OMIT) for part in times[1::2]):
            raise error(errno.EINVAL)
        if place.kind == "served":
            self._change(place, NewAttributes(times=(accessed, modified)))
        elif not _is_stream(place):
            self._require_own(place)
            files.set_times(place.pinned.fd, accessed, modified)
        return 0

    def _get_xattr(self, caller: Caller, at: int, address: int, flags: int, key: int, result: int, room: int) -> int:
        place, name = self._find(caller, at, address, flags), _name_at(caller, key)
        if place.kind == "served":
            return _put(caller, self._operations.get_xattr(place, name), result, room)
        if not host.is_plain_attribute(name) or not _shows_attributes(place):
            raise error(errno.ENODATA)
        self._paths.require_access(place, os.R_OK)
        return _put(caller, os.getxattr(place.pinned.path, name), result, room)

    def _list_xattrs(self, caller: Caller, at: int, address: int, flags: int, result: int, room: int) -> int:
        place, names = self._find(caller, at, address, flags), []
        if place.kind == "served":
            names = self._operations.list_xattrs(place)
        elif _shows_attributes(place):
            names = list(filter(host.is_plain_attribute, os.listxattr(place.pinned.path)))
        return _put(caller, b"".join(os.fsencode(name) + b"\0" for name in names), result, room)

    def _set_xattr(
        self, caller: Caller, at: int, address: int, flags: int, key: int, given: int, size: int, how: int
    ) -> int:
        if size > _LONGEST_VALUE or how & ~(os.XATTR_CREATE | os.XATTR_REPLACE):
            raise error(errno.E2BIG if size > _LONGEST_VALUE else errno.EINVAL)
        place, name, value = self._find(caller, at, address, flags), _name_at(caller, key), caller.read(given, size)
        if place.kind == "served":
            self._operations.set_xattr(place, name, value, how)
        else:
            os.setxattr(self._own_for_xattr(place, name).path, name, value, how)
        return 0

    def _remove_xattr(self, caller: Caller, at: int, address: int, flags: int, key: int) -> int:
        place, name = self._find(caller, at, address, flags), _name_at(caller, key)
        if place.kind == "served":
            self._operations.remove_xattr(place, name)
        else:
            os.removexattr(self._own_for_xattr(place, name).path, name)
        return 0

    def _find(self, caller: Caller, at: int, address: int, flags: int) -> Place:
        path = file_calls.path_at(caller, at, address, flags)
        place = self._paths.find(caller, at, path, not flags & file_calls.AT_SYMLINK_NOFOLLOW)
        return self._paths.as_orphan(self._writers.successor(caller, place))

    def _change(self, place: Place, new: NewAttributes, is_open: bool = False) -> None:
        self._writers.follow_change(self._operations.change(place, new, is_open=is_open), new.size is not None)

    def _own_for_xattr(self, place: Place, name: str) -> Pinned:
        if not host.is_plain_attribute(name):
            raise error(errno.EOPNOTSUPP)
        self._require_own(place, os.W_OK)
        return place.pinned

    def _require_own(self, place: Place, access: int = 0) -> None:
        """With no admission, a worker changes only its scratch space, and deleted files that it may write to."""
        is_deleted = place.kind == "nameless" and not place.pinned.status.st_nlink and place.most_access & os.W_OK
        if place.kind != "writable" and not is_deleted:
            raise error(errno.EROFS if place.kind == "read-only" else errno.EPERM)
        if access:
            self._paths.require_access(place, access)
        self._scratch.watch(place)


def _is_stream(place: Place) -> bool:
    """Programs set a device's or a pipe's attributes in passing. They are told that it worked."""
    if place.kind == "nameless":
        return place.shown.startswith(("pipe:", "socket:"))
    return place.kind == "device" and stat.S_ISCHR(place.mode)


def _shows_attributes(place: Place) -> bool:
    return place.kind != "nameless" or not place.pinned.status.st_nlink


def _require_size(caller: Caller, size: int) -> None:
    if size > files.END_OF_FILE:  # it is negative
        raise error(errno.EINVAL)
    if 0 <= resource.prlimit(caller.thread, resource.RLIMIT_FSIZE)[0] < size:
        raise error(errno.EFBIG)


def _name_at(caller: Caller, address: int) -> str:
    if not 0 < len(os.fsencode(name := caller.string(address))) <= _LONGEST_NAME:
        raise error(errno.ERANGE)
    return name


def _put(caller: Caller, value: bytes, result: int, room: int) -> int:
    """With no room, the caller only asks for the size."""
    if 0 < room < len(value):
        raise error(errno.ERANGE)
    if room and value:
        caller.write(result, value)
    return len(value)
