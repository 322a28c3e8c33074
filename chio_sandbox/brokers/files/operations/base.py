"""The steps that operations share: admit a call, then pin the very file that the guards judged."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, NoReturn, TypeVar

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.target import Resolver, Target
from chio_sandbox.brokers.files.quarantine.layer import Held, dir_of, name_of
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Call, Kind, Refused

T = TypeVar("T", bound=Target)
_Made = TypeVar("_Made")

CHANGE_DIR = os.W_OK | os.X_OK
TOO_MANY_OPEN = "the run has too many files or directories open; close some first"


class Operations(Generic[T]):
    """An operation raises Refused or Undecided as the kernel does, and OSError as Linux would.

    ESTALE says that the host changed something meanwhile, so the path must be resolved again.
    """

    def __init__(self, service: FileService, resolver: Resolver[T]) -> None:
        self._host = service.host
        self._kernel = service.kernel
        self._provenance = service.provenance
        self._late_entries = service.late_entries
        self._resolver = resolver

    def _admit(self, call: Call) -> None:
        self._host.judged.clear()
        self._kernel.admit(call)

    def _check(self, call: Call) -> None:
        self._host.judged.clear()
        self._kernel.check(call)

    def _refuse(self, call: Call, reason: str, code: int) -> NoReturn:
        """Record a deny receipt for a call that we can't carry out, and fail it with the error that programs expect."""
        call.defect = reason
        with suppress(Refused):
            self._check(call)
        raise host.error(code)

    def _name_of(self, target: T, child: str | None = None) -> str:
        """What grants and receipts call a target, or a name in it."""
        path = target.path if child is None else paths.join(target.path, child)
        return path if target.resource else self._host.view.outside_name(path)

    def _pin_dir(self, directory: T, access: int) -> Pinned:
        pinned = self._resolver.pin(directory)
        try:
            self._host.require_mode(pinned.status, access)
        except OSError:
            os.close(pinned.fd)
            raise
        return pinned

    def _make_in(self, directory: T, path: str, kind: Kind, make: Callable[[int], _Made]) -> _Made:
        with self._pin_dir(directory, CHANGE_DIR) as pinned:
            DISK_RESERVE.require(pinned.fd, 0, pinned.status.st_dev)
            return self._host.make(pinned, path, directory.resource, kind, make)

    def _pin_as_judged(self, target: T) -> Pinned:
        pinned = self._resolver.pin_held(target)
        try:
            if not target.is_orphan:
                self._host.require_as_judged(target.path, pinned.status)
        except OSError:
            os.close(pinned.fd)
            raise
        return pinned

    def _pin_for_change(self, target: T, access: int = 0, is_minor: bool = False, empties: bool = False) -> Pinned:
        """The target's file, made safe to change: a change must not show under a name that wasn't admitted.

        `is_minor` says that the change leaves the content alone and makes nothing executable.
        """
        with self._pin_as_judged(target) as pinned:
            status, must_copy = pinned.status, False
            self._host.require_mode(status, access)
            if not target.is_orphan:
                if self._host.fork and not empties:
                    self._host.fork.require_space_to_copy(target.path, pinned)
                if copy := self._copy_in_quarantine(target, pinned, is_minor):
                    return copy
                if not isinstance(pinned, Held):
                    must_copy = self._host.changing(target.path, pinned, bool(access & os.W_OK))
            if not stat.S_ISDIR(status.st_mode) and not self._resolver.has_writer(target):
                if target.is_orphan:
                    if status.st_nlink:
                        raise host.error(errno.EACCES)
                elif must_copy or (status.st_nlink > 1 and not self._provenance.is_linked_here(status)):
                    self._host.require_access(pinned, access)
                    return self._break_hard_link(target, pinned)
            return type(pinned)(os.dup(pinned.fd))

    def _settle(self, target: Target) -> None:
        """After a change to a file, which the quarantine may now let through."""
        place = None if target.is_orphan else self._host.place(target.path, target.resource)
        if place and place[0].may_settle(place[1]) and not self._kernel.why_ended():
            place[0].settle(place[1])

    def _copy_in_quarantine(self, target: T, original: Pinned, is_minor: bool) -> Pinned | None:
        """The quarantine's copy, if that is the one to change."""
        place = self._host.place(target.path, target.resource)
        if place is None or not place[0].lift(place[1], original, is_minor):
            return None
        with place[0].layer.pin_in_layer(place[1]) as copy:
            self._host.on_copied(target.path, host.inode_of(original.status), copy)
            self._resolver.note_changed(target)
            return Held(os.dup(copy.fd))

    def _break_hard_link(self, target: T, original: Pinned) -> Pinned:
        """Package managers hard-link files into caches that other projects share, so the first change copies."""
        if target.entry:
            raise host.error(errno.EMLINK)  # a file granted alone: its directory isn't ours to write in
        place = self._host.place(target.path, target.resource) if isinstance(original, Held) else None
        with place[0].layer.pin_in_layer(dir_of(place[1])) if place else self._resolver.pin_parent(target) as directory:
            host.replace_with_copy(original, directory, name_of(target.path), self._host.require_live)
        with self._host.pin(target.path, target.resource) as copy:
            self._resolver.follow_new_inode(target, copy)
            self._resolver.note_changed(target)
            return type(copy)(os.dup(copy.fd))


def clear_set_id_bits(pinned: Pinned) -> None:
    """Clear set-uid and set-gid. Linux does so on an ordinary user's write, but not for root or through mmap."""
    mode = pinned.status.st_mode
    if mode & host.SET_ID_BITS and stat.S_ISREG(mode):
        os.chmod(pinned.path, stat.S_IMODE(mode) & ~host.SET_ID_BITS)
