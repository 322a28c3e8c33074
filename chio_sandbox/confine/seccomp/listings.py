"""Reading directories. Linux would show hidden names, so every getdents is ours.

A listing starts at position 0, and is read a page at a time. We can't seek the worker's descriptor, so after each
page we replace it with one whose position names the next. A position confers nothing on another directory.
"""

import errno
import os
import stat
import struct
import sys
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain

from chio_sandbox.brokers.files.host import Inode, error, inode_of
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.caller import field_of, read_text
from chio_sandbox.confine.seccomp.file_calls import Latest, share_of_descriptors
from chio_sandbox.confine.seccomp.interfaces import Caller, Handler, Place
from chio_sandbox.confine.seccomp.served import Entry
from chio_sandbox.confine.seccomp.walk import Walker

_RECORD = struct.Struct("=QqHB")  # then the name, and zeros up to a multiple of 8 bytes
_INDEX_BITS = 11  # a position is a page's number, and an index into that page
_PAGE_BYTES, _FIRST_PAGE_BYTES = 1 << 15, 1 << 12  # many a program wants only the first entry
_ENCODING = sys.getfilesystemencoding()
_END = (1 << 31) - 2  # every file system takes a position up to this
_MOST_UNREAD, _MOST_READ = 256, 128


class ListingCalls:
    def __init__(self, service: FileService, paths: Walker) -> None:
        self._paths, self._kernel = paths, service.kernel
        self._looking = LookupOperations(service, paths)
        self._unread: dict[int, tuple[Inode, Entry, Iterator[Entry]]] = {}
        self._read = Latest[int, tuple[Inode, list[bytes]]](_MOST_READ)  # pages of records, for seekdir
        self._of_locked = Latest[tuple[str, int, str], int](_MOST_UNREAD)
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
        caller.held.append(ours := self._paths.open_dir(directory))
        room = min(room % 2**32, _PAGE_BYTES if position else _FIRST_PAGE_BYTES)
        records = self._records(directory, position or self._start(caller, directory), room)
        if not (fitting := bisect(list(accumulate(map(len, records))), room)):
            raise error(errno.EINVAL)
        caller.write(result, data := b"".join(records[:fitting]))
        after = _RECORD.unpack_from(records[fitting - 1])[1]
        if holder:
            self._of_locked.keep(holder, after)
        else:
            os.lseek(ours, after, os.SEEK_SET)
            caller.replace(fd, ours, bool(int(field_of(state, "flags"), 8) & os.O_CLOEXEC))
        return len(data)

    def _start(self, caller: Caller, directory: Place) -> int:
        above, status = self._paths.number_above(caller, directory), directory.pinned.status
        entries = chain([("..", above, stat.S_IFDIR)], self._paths.entries(directory))
        return self._leave(inode_of(status), (".", status.st_ino, stat.S_IFDIR), entries)

    def _records(self, directory: Place, position: int, room: int) -> list[bytes]:
        """From that position to the end of its page."""
        (number, index), inode = divmod(position, 1 << _INDEX_BITS), inode_of(directory.pinned.status)
        if number in self._unread and self._unread[number][0] == inode:
            self._read.keep(number, (inode, self._fill(number, room, *self._unread.pop(number))))
        owner, records = self._read.get(number, (None, []))
        if owner != inode or index >= len(records):
            raise error(errno.ESTALE)
        return records[index:]

    def _fill(self, number: int, room: int, directory: Inode, first: Entry, rest: Iterator[Entry]) -> list[bytes]:
        """A page is no more than its reader takes at once, since only what is unread is sure to be kept."""
        page: list[bytes] = []
        after, pack = _END, _RECORD.pack
        for position, entry in enumerate(chain([first], rest), (number << _INDEX_BITS) + 1):
            name = entry[0].encode(_ENCODING, "surrogateescape")
            size = len(name) + _RECORD.size + 8 & ~7
            if (room := room - size) < 0 and page:
                after = self._leave(directory, entry, rest)
                break
            page.append((pack(entry[1], position, size, entry[2] >> 12) + name).ljust(size, b"\0"))
        page[-1] = page[-1][:8] + struct.pack("=q", after) + page[-1][16:]
        return page

    def _leave(self, directory: Inode, first: Entry, rest: Iterator[Entry]) -> int:
        """Returns the position at which they go on."""
        if len(self._unread) >= self._most_unread:
            # We don't hear of a close. Draining a queue abandons listing after listing of one directory, so those go.
            crowded = Counter(each[0] for each in self._unread.values()).most_common(1)[0][0]
            del self._unread[next(number for number, each in self._unread.items() if each[0] == crowded)]
        while True:
            number = self._last_number = self._last_number % ((_END >> _INDEX_BITS) - 1) + 1
            if number not in self._unread and number not in self._read:
                self._unread[number] = directory, first, rest
                return number << _INDEX_BITS
