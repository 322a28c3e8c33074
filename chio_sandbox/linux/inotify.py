"""Watching directories with inotify."""

import os
import select
import struct
import sys

from msgspec import Struct

from chio_sandbox.linux import files
from chio_sandbox.linux.libc import checked, libc

MODIFY, ATTRIB, CLOSE_WRITE = 0x2, 0x4, 0x8
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IGNORED, IS_DIR = 0x4000, 0x8000, 0x4000_0000
NAMES = MOVED_FROM | MOVED_TO | CREATE | DELETE
CHANGES = MODIFY | ATTRIB | CLOSE_WRITE | NAMES

_ONLY_DIR, _NOT_UNLINKED = 0x100_0000, 0x400_0000
_WANTED = CHANGES | _ONLY_DIR | _NOT_UNLINKED
_HEADER = struct.Struct("=iIII")
LARGEST_EVENT = _HEADER.size + 256
_NAME_ENCODING = sys.getfilesystemencoding()
_LIMITS = ("/proc/sys/fs/inotify/max_user_watches", "/proc/sys/user/max_inotify_watches")


class Event(Struct, frozen=True):
    watch: int
    mask: int
    cookie: int  # the same for both halves of a rename
    name: str  # empty for the directory itself


def new_queue() -> int:
    return checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))


def add_watch(queue: int, directory: int, mask: int = _WANTED) -> int:
    """Return the watch descriptor. A directory that is already watched keeps the one it has."""
    return checked(libc.inotify_add_watch(queue, files.by_descriptor(directory).encode(), mask))


def remove_watch(queue: int, watch: int) -> None:
    """Does nothing if the watch has gone with its directory."""
    libc.inotify_rm_watch(queue, watch)


class Queue:
    """For watching single files. It is made at the first watch, since closing one takes Linux milliseconds."""

    def __init__(self) -> None:
        self._fd = -1
        self._poller = select.poll()

    def watch_closes(self, file: int) -> int:
        if self._fd < 0:
            self._fd = new_queue()
            self._poller.register(self._fd, select.POLLIN)
        return checked(libc.inotify_add_watch(self._fd, files.by_descriptor(file).encode(), CLOSE_WRITE))

    def forget(self, watch: int) -> None:
        remove_watch(self._fd, watch)

    def take(self) -> list[Event]:
        events = []
        while self._poller.poll(0):
            events += decode(os.read(self._fd, 1 << 14))
        return events

    def close(self) -> None:
        if self._fd >= 0:
            self._poller.unregister(self._fd)
            os.close(self._fd)
            self._fd = -1


def most_watches() -> int:
    """The limit on inotify watches, which all of this user's programs share."""
    limits = []
    for path in _LIMITS:
        with open(path) as file:
            limits.append(int(file.read()))
    return min(limits)


def encode(event: Event) -> bytes:
    name = os.fsencode(event.name)
    length = (len(name) // _HEADER.size + 1) * _HEADER.size if name else 0
    return _HEADER.pack(event.watch, event.mask, event.cookie, length) + name.ljust(length, b"\0")


def decode(records: bytes) -> list[Event]:
    events, at = [], 0
    while at < len(records):
        watch, mask, cookie, length = _HEADER.unpack_from(records, at)
        at += _HEADER.size + length
        name = records[at - length : at].rstrip(b"\0").decode(_NAME_ENCODING, "surrogateescape")
        events.append(Event(watch, mask, cookie, name))
    return events
