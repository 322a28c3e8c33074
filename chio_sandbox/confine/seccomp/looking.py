"""Calls that only look: stat, access, readlink and their kin."""

import errno
import os
import stat

from chio_sandbox.brokers.files.host import SET_ID_BITS, error
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.file_calls import AT_SYMLINK_NOFOLLOW, path_at
from chio_sandbox.confine.seccomp.interfaces import Caller, Handler
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.linux import statuses
from chio_sandbox.linux.files import AT_FDCWD

_AT_EACCESS, _AT_NO_AUTOMOUNT, _AT_STATX_SYNC_TYPE = 0x200, 0x800, 0x6000


class LookingCalls:
    def __init__(self, service: FileService, paths: Walker) -> None:
        self._paths = paths
        self._owner = service.host.owner
        self._operations = LookupOperations(service, paths)
        self.handlers: dict[str, Handler] = {
            "stat": self._stat,
            "statx": self._stat,
            "statfs": self._statfs,
            "access": self._access,
            "readlink": self._readlink,
            "getcwd": self._getcwd,
        }

    def _stat(self, caller: Caller, at: int, address: int, flags: int, result: int) -> int:
        path, is_served = path_at(caller, at, address, flags, _AT_NO_AUTOMOUNT | _AT_STATX_SYNC_TYPE), False
        if path or at == AT_FDCWD or (status := _plain_fstat(caller, at)) is None:
            place = self._paths.find(caller, at, path, not flags & AT_SYMLINK_NOFOLLOW)
            status, is_served = place.pinned.status, place.kind == "served"
        mode = status.st_mode & ~SET_ID_BITS if is_served and not stat.S_ISDIR(status.st_mode) else status.st_mode
        owner = self._owner if is_served else (status.st_uid, status.st_gid)
        caller.write(result, (statuses.as_statx if caller.call == "statx" else statuses.as_stat)(status, mode, *owner))
        return 0

    def _statfs(self, caller: Caller, address: int, result: int) -> int:
        place = self._paths.find(caller, AT_FDCWD, path_at(caller, AT_FDCWD, address, 0))
        caller.write(result, statuses.as_statfs(place.pinned.fd, is_read_only=place.kind == "read-only"))
        return 0

    def _access(self, caller: Caller, at: int, address: int, flags: int, mask: int) -> int:
        if mask & ~(os.R_OK | os.W_OK | os.X_OK):
            raise error(errno.EINVAL)
        place = self._paths.find(
            caller, at, path_at(caller, at, address, flags, _AT_EACCESS), not flags & AT_SYMLINK_NOFOLLOW
        )
        if place.kind == "served":
            self._operations.access(place, mask)
        elif mask:
            self._paths.require_access(place, mask)
        return 0

    def _readlink(self, caller: Caller, at: int, address: int, result: int, room: int) -> int:
        # Most of a compiler's calls are these, as it resolves each directory above each header.
        if room <= 0 or self._paths.is_runtime_dir(path := path_at(caller, at, address, 0)):
            raise error(errno.EINVAL)
        link = self._paths.find(caller, at, path, follows=False)
        if not stat.S_ISLNK(link.mode):
            raise error(errno.EINVAL)
        caller.write(result, text := self._paths.link_text(caller, link)[:room])
        return len(text)

    def _getcwd(self, caller: Caller, result: int, room: int) -> int:
        here = self._paths.find(caller, AT_FDCWD, "")
        if here.kind == "nameless":
            raise error(errno.ENOENT)
        if len(text := os.fsencode(here.shown) + b"\0") > room:
            raise error(errno.ERANGE)
        caller.write(result, text)
        return len(text)


def _plain_fstat(caller: Caller, fd: int) -> os.stat_result | None:
    """The worker could call fstat by itself, so it needs no walk. None for what may be a stand-in or layered."""
    try:
        status = os.stat(f"fd/{fd}", dir_fd=caller.proc)
    except FileNotFoundError:
        raise error(errno.EBADF) from None
    return status if status.st_nlink and stat.S_IFMT(status.st_mode) not in (stat.S_IFIFO, stat.S_IFDIR) else None
