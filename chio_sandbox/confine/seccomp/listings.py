"""Reading directories. Linux would show hidden names, so every getdents is ours.

A listing starts at position 0, and is read a page at a time. We can't seek the worker's descriptor, so after each
page we replace it with one whose position names the next. A position confers nothing on another directory.
"""

import errno
import os
import stat
import struct
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from msgspec import Struct

from chio_sandbox.brokers.files.host import Inode, Pinned, error, inode_of
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.caller import field_of, read_text
from chio_sandbox.confine.seccomp.file_calls import share_of_descriptors
from chio_sandbox.confine.seccomp.interfaces import Caller, Handler, Paths, Place
from chio_sandbox.kernel.paths import split
from chio_sandbox.linux import files

_RECORD = struct.Struct("=QqHB")  # then the name, and zeros up to a multiple of 8 bytes
_PAGE_BYTES = 1 << 15  # a position is a page's number, and an offset into that page in eighths
_OFFSET_BITS = 12
_END = (1 << 31) - 2  # every file system takes a position up to this
_MOST_UNREAD, _MOST_READ = 256, 128

_Entry = tuple[str, int, int]


class _Unread(Struct):
    directory: Inode
    entries: Iterator[_Entry]
    first: _Entry


class Listings:
    def __init__(self, service: FileService, paths: Paths) -> None:
        self._paths, self._kernel = paths, service.kernel
        self._looking = LookupOperations(service, paths)
        self._unread: dict[int, _Unread] = {}
        self._read: dict[int, tuple[Inode, bytes]] = {}  # the latest pages, for seekdir
        self._of_locked: dict[tuple[str, int, str], int] = {}
        self._most_unread = share_of_descriptors(24, _MOST_UNREAD)  # each has up to three
        self._last_number = 0
        self.handlers: dict[str, Handler] = {"list": self._list}

    def _list(self, caller: Caller, fd: int, result: int, room: int) -> int:
        try:
            state = read_text(f"fdinfo/{fd}", caller.proc)
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        # To replace a descriptor would drop its flock, so we keep its position until it reaches the end.
        holder = (caller.status("Tgid"), fd, state) if " FLOCK " in state else None
        if (position := (holder and self._of_locked.pop(holder, 0)) or int(field_of(state, "pos"))) == _END:
            return 0
        directory = self._paths.find(caller, fd, "")
        if not stat.S_ISDIR(directory.mode) or directory.kind == "nameless":
            raise error(errno.ENOENT if stat.S_ISDIR(directory.mode) else errno.ENOTDIR)
        if position and directory.kind == "served":
            is_admitted = directory.resource is not None and self._kernel.ways_through(directory.path) is None
            self._looking.require_listable(directory, is_admitted)
        # Opened first, so that no page is used up by a call that fails.
        with Pinned(files.reopen(directory.pinned.fd, os.O_RDONLY)) as ours:
            records = self._page(caller, directory, position or self._start(caller, directory))
            length = after = 0
            while (
                length < len(records) and length + (record := _RECORD.unpack_from(records, length))[2] <= room % 2**32
            ):
                length, after = length + record[2], record[1]
            if not length:
                raise error(errno.EINVAL)
            caller.write(result, records[:length])
            if holder:
                self._of_locked[holder] = after
                if len(self._of_locked) > _MOST_UNREAD:
                    del self._of_locked[next(iter(self._of_locked))]
            else:
                os.lseek(ours.fd, after, os.SEEK_SET)
                caller.replace(fd, ours.fd, bool(int(field_of(state, "flags"), 8) & os.O_CLOEXEC))
        return length

    def _start(self, caller: Caller, directory: Place) -> int:
        above, status = self._paths.find(caller, files.AT_FDCWD, split(directory.shown)[0]), directory.pinned.status
        entries = chain([("..", above.pinned.status.st_ino, stat.S_IFDIR)], self._paths.entries(caller, directory))
        return self._leave(_Unread(inode_of(status), entries, (".", status.st_ino, stat.S_IFDIR)))

    def _page(self, caller: Caller, directory: Place, position: int) -> bytes:
        """Its records from that position on."""
        number, inode = position >> _OFFSET_BITS, inode_of(directory.pinned.status)
        if (unread := self._unread.get(number)) and unread.directory == inode:
            self._read[number] = inode, self._fill(self._unread.pop(number), number)
            if len(self._read) > _MOST_READ:
                del self._read[next(iter(self._read))]
        owner, records = self._read.get(number, (None, b""))
        start, wanted = 0, position % (1 << _OFFSET_BITS) * 8
        while start < min(wanted, len(records)):
            start += _RECORD.unpack_from(records, start)[2]
        if owner != inode or start != wanted or start >= len(records):
            raise error(errno.ESTALE)
        return records[start:]

    def _fill(self, unread: _Unread, number: int) -> bytes:
        page, last, after = bytearray(), 0, _END
        for entry in chain([unread.first], unread.entries):
            name = os.fsencode(entry[0])
            size = _RECORD.size + len(name) + 8 & ~7
            if len(page) + size > _PAGE_BYTES:
                after = self._leave(_Unread(unread.directory, unread.entries, entry))
                break
            last = len(page)
            position = number << _OFFSET_BITS | (last + size) // 8
            page += (_RECORD.pack(entry[1], position, size, entry[2] >> 12) + name).ljust(size, b"\0")
        struct.pack_into("=q", page, last + 8, after)
        return bytes(page)

    def _leave(self, unread: _Unread) -> int:
        """Returns the position at which it goes on."""
        if len(self._unread) >= self._most_unread:
            # We don't hear of a close. Draining a queue abandons listing after listing of one directory, so those go.
            crowded = Counter(each.directory for each in self._unread.values()).most_common(1)[0][0]
            del self._unread[next(number for number, each in self._unread.items() if each.directory == crowded)]
        while True:
            number = self._last_number = self._last_number % ((_END >> _OFFSET_BITS) - 1) + 1
            if number not in self._unread and number not in self._read:
                self._unread[number] = unread
                return number << _OFFSET_BITS
