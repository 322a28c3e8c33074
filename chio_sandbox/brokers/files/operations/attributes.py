"""A file's size, mode, owner, times and extended attributes."""

import errno
import os
import stat
from contextlib import nullcontext, suppress

from msgspec import Struct

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.base import Operations, T, clear_set_id_bits
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Touch, file_call
from chio_sandbox.linux import files

Time = tuple[int, int]  # as utimensat takes it


class NewAttributes(Struct, frozen=True):
    """None leaves one as it is. At least one is set."""

    size: int | None = None
    mode: int | None = None
    uid: int | None = None
    gid: int | None = None
    times: tuple[Time, Time] | None = None  # accessed and modified

    @property
    def op(self) -> str:
        if self.size is not None:
            return "truncate"
        if self.mode is not None:
            return "chmod"
        return "utimes" if self.uid is None and self.gid is None else "chown"


class AttributeOperations(Operations[T]):
    def change(
        self, target: T, new: NewAttributes, through: int | None = None, is_open: bool = False
    ) -> os.stat_result:
        """`through` is the descriptor of an ftruncate, and `is_open` says that only the worker has that.

        Returns the new status.
        """
        path, mode, resizes = self._name_of(target), new.mode or 0, new.size is not None
        editing = [Touch(Action.EDIT, path)] if resizes else []
        details = {} if new.mode is None else {"mode": f"{mode:04o}"}
        self._admit(file_call(new.op, *editing, Touch(Action.ALTER, path, host.kind_of(target.mode), mode), **details))
        # Everything is shown as the caller's already, and no other owner is mapped.
        if new.uid not in (None, self._host.owner[0]) or new.gid not in (None, self._host.owner[1]):
            raise host.error(errno.EPERM)
        is_minor = not resizes and not mode & ~target.mode & 0o111
        # Otherwise another thread has swapped the descriptor, and no open has had undo keep this file's content.
        is_open = is_open and self._resolver.has_writer(target)
        needs = os.W_OK if resizes and through is None and not is_open else 0
        with self._pin_for_change(target, needs, is_minor) as pinned:
            if stat.S_ISLNK(pinned.status.st_mode) and (resizes or new.mode is not None):
                raise host.error(errno.EINVAL if new.mode is None else errno.EOPNOTSUPP)
            if new.mode is not None:
                os.chmod(pinned.path, mode)
            if new.size is not None:
                clear_set_id_bits(pinned)
                with host.made_writable(pinned) if is_open else nullcontext():
                    os.truncate(pinned.path if through is None else through, new.size)
            elif new.times:
                files.set_times(pinned.fd, *new.times)
            status = self._note_written(pinned)
        if not stat.S_ISDIR(status.st_mode):
            self._settle(target)
        elif not target.is_orphan:  # it may be in the quarantine and on the host at once
            with suppress(OSError), self._resolver.pin(target) as shown:
                status = shown.status
        return status

    def get_xattr(self, target: T, name: str) -> bytes:
        # `ls` and `cp` ask for the other namespaces as a matter of course, and are told that there is nothing.
        if not name.startswith("user.") or target.resource is None:
            raise host.error(errno.ENODATA)
        self._admit_xattr("getxattr", Action.READ, target, name, errno.ENODATA)
        with self._pin_as_judged(target) as pinned:
            self._host.require_mode(pinned.status, os.R_OK)
            return os.getxattr(pinned.path, name)

    def list_xattrs(self, target: T) -> list[str]:
        if target.resource is None or not self._kernel.sees(target.path):
            return []
        with self._resolver.pin_held(target) as pinned:
            return [name for name in os.listxattr(pinned.path) if host.is_plain_attribute(name)]

    def set_xattr(self, target: T, name: str, value: bytes | memoryview, flags: int) -> None:
        with self._pin_for_xattr("setxattr", target, name) as pinned:
            DISK_RESERVE.require(pinned.fd, len(value), pinned.status.st_dev)
            os.setxattr(pinned.path, name, value, flags)
            self._note_written(pinned)

    def remove_xattr(self, target: T, name: str) -> None:
        with self._pin_for_xattr("removexattr", target, name) as pinned:
            os.removexattr(pinned.path, name)
            self._note_written(pinned)

    def _pin_for_xattr(self, op: str, target: T, name: str) -> Pinned:
        if name.startswith("system.posix_acl_"):  # `cp -p` tries an access list first, and then calls chmod
            raise host.error(errno.EOPNOTSUPP)
        self._admit_xattr(op, Action.ALTER, target, name, errno.EOPNOTSUPP)
        return self._pin_for_change(target, os.W_OK, is_minor=True)

    def _admit_xattr(self, op: str, action: Action, target: T, name: str, code: int) -> None:
        """`code` is the error of a file system without such attributes, which programs that copy them allow for."""
        call = file_call(op, Touch(action, self._name_of(target)), name=paths.to_wire(name))
        if not name.startswith("user."):
            self._refuse(call, "attributes outside user.* would grant things on the host, so use another name", code)
        if not host.is_plain_attribute(name):
            self._refuse(call, "overlayfs takes orders from user.overlay.* attributes, so use another name", code)
        self._admit(call)

    def _note_written(self, pinned: Pinned) -> os.stat_result:
        status = os.fstat(pinned.fd)
        self._provenance.note_written(status)
        return status
