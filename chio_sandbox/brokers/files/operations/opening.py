"""Opening and creating files. Reads and writes belong to the receipt of the open that made their descriptor."""

import errno
import os
import stat
from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.base import TOO_MANY_OPEN, Operations, T, clear_set_id_bits
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.kernel.calls import Action, Touch, file_call
from chio_sandbox.linux import files

HANDED_ON = os.O_APPEND | os.O_SYNC  # the flags that matter only to a descriptor which the worker gets
_ACCESS_NAMES = {os.R_OK: "read", os.W_OK: "write", os.R_OK | os.W_OK: "read,write"}


class Opened(Struct, gc=False):
    fd: int
    access: int  # O_RDONLY, O_WRONLY or O_RDWR
    status: os.stat_result
    withheld: Sequence[tuple[int, int]]  # the byte ranges that must read as zeros, in order


class OpenOperations(Operations[T]):
    """`is_at_limit` says that the back end can hold no more open files."""

    def open(
        self, target: T, flags: int, executes: bool = False, is_at_limit: bool = False, pinned: Pinned | None = None
    ) -> Opened:
        """A back end that has just pinned the target may pass that as `pinned`."""
        needs, access, actions, details = meaning_of(flags, executes)
        path = self._name_of(target)
        call = file_call("open", *[Touch(action, path) for action in actions], **details)
        if is_at_limit:
            self._refuse(call, TOO_MANY_OPEN, errno.ENFILE)
        self._admit(call)
        withheld, opening = self._kernel.judge.touches.withheld(path), access | self._handed_on(flags)
        if needs & os.W_OK:
            with self._pin_for_change(target, needs, empties=bool(flags & os.O_TRUNC)) as changed:
                self._require_openable(changed, needs, executes)
                self._host.require_access(changed, needs)
                clear_set_id_bits(changed)
                return Opened(_reopen(changed, opening | flags & os.O_TRUNC), access, changed.status, withheld)
        found = pinned or self._pin_to_read(target)
        try:
            if not target.is_orphan:
                self._host.require_as_judged(target.path, found.status)
            self._require_openable(found, needs, executes)
            return Opened(_reopen(found, opening), access, found.status, withheld)
        finally:
            if found is not pinned:
                os.close(found.fd)

    def create(self, directory: T, name: str, flags: int, mode: int, is_at_limit: bool = False) -> Opened:
        """For a name that was absent when it was looked up."""
        needs, access, _, _ = meaning_of(flags, False)
        path, mode = self._name_of(directory, name), stat.S_IMODE(mode)
        reading = [Touch(Action.READ, path)] if needs & os.R_OK else []
        placing = Touch(Action.PLACE, path, "file", mode)
        call = file_call("create", placing, *reading, access=_ACCESS_NAMES[needs | os.W_OK])
        if is_at_limit:
            self._refuse(call, TOO_MANY_OPEN, errno.ENFILE)
        self._admit(call)
        opening = access | self._handed_on(flags) | os.O_NONBLOCK | os.O_CREAT | os.O_EXCL
        try:
            fd = self._make_in(directory, path, "file", lambda at: os.open(name, opening, mode, dir_fd=at))
        except FileExistsError:  # the host has made it since, and opening that file is another call
            raise host.error(errno.EEXIST if flags & os.O_EXCL else errno.ESTALE) from None
        self._provenance.note_written(status := os.fstat(fd))  # the supervisor may not live to see it closed
        return Opened(fd, access, status, self._kernel.judge.touches.withheld(path))

    def require_usable(self, target: T, writes: bool) -> None:
        """Comes before each read or write, since the grant or a consent may have ended since the open."""
        if not self._kernel.keeps_open(target.path, "write" if writes else "read"):
            raise host.error(errno.EACCES)

    def note_writer_closed(self, target: Target, fd: int) -> None:
        self._provenance.note_writer_closed(os.fstat(fd))
        self._settle(target)

    def _handed_on(self, flags: int) -> int:
        """Over FUSE, Linux says which writes append, and sends an fsync for O_SYNC."""
        return flags & HANDED_ON if self._host.hands_over else 0

    def _pin_to_read(self, target: T) -> Pinned:
        try:
            return self._resolver.pin(target)
        except OSError:
            if not target.is_orphan:
                raise
            return self._resolver.pin(target)  # the host replaced it during this very open, which may have either file

    def _require_openable(self, pinned: Pinned, needs: int, executes: bool) -> None:
        if not stat.S_ISREG(pinned.status.st_mode):
            raise host.error(errno.ESTALE)
        if executes:
            self._host.require_access(pinned, os.X_OK)
        else:
            self._host.require_mode(pinned.status, needs)


def opens_to_change(flags: int) -> bool:
    return bool(flags & (os.O_ACCMODE | os.O_TRUNC))


def redacted(withheld: Sequence[tuple[int, int]], data: bytes, offset: int) -> bytes:
    """What was read at `offset`, with zeros in the withheld ranges."""
    from bisect import bisect_left

    shown = bytearray(data)
    for at in range(max(bisect_left(withheld, (offset,)) - 1, 0), bisect_left(withheld, (offset + len(data),))):
        start, end = max(withheld[at][0] - offset, 0), min(withheld[at][1] - offset, len(data))
        if start < end:
            shown[start:end] = bytes(end - start)
    return bytes(shown)


def _reopen(pinned: Pinned, flags: int) -> int:
    # O_NONBLOCK: a lease on the file must not stall the broker.
    return files.reopen(pinned.fd, flags | os.O_NONBLOCK)


@lru_cache(maxsize=64)
def meaning_of(flags: int, executes: bool) -> tuple[int, int, list[Action], dict[str, object]]:
    """The permission that an open needs, its access mode, what it does to the file, and what its receipt says."""
    access = min(flags & os.O_ACCMODE, os.O_RDWR)
    needs = (os.R_OK if access != os.O_WRONLY else 0) | (os.W_OK if opens_to_change(flags) else 0)
    actions = [action for bit, action in ((os.W_OK, Action.EDIT), (os.R_OK, Action.READ)) if needs & bit]
    details = {name: True for name, is_set in (("truncate", flags & os.O_TRUNC), ("exec", executes)) if is_set}
    return needs, access, actions, {"access": _ACCESS_NAMES[needs], **details}
