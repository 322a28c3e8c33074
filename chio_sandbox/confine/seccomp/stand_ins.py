"""Files that a worker gets in place of one that it may name, but must not hold as it is."""

import errno
import os
import stat
from contextlib import suppress

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Pinned, error
from chio_sandbox.brokers.files.operations.opening import Opened
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.file_calls import Latest
from chio_sandbox.confine.seccomp.interfaces import Place
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.linux import files

_MOST_KEPT = 64
_PIECE_BYTES = 1 << 20


class StandIns:
    """Each loses its name at once, so it lasts only as long as its descriptors."""

    def __init__(self, service: FileService, paths: Walker, directory: str) -> None:
        self._service, self._paths = service, paths
        self._draft = f"{directory}/draft"
        # By path: what each was made from, and the copy.
        self._redacted = Latest[str, tuple[object, Pinned]](_MOST_KEPT, lambda kept: os.close(kept[1].fd))

    def empty(self, place: Place) -> int:
        """For O_PATH. What the worker does through it is done to the place."""
        kind, status = stat.S_IFMT(place.mode), place.pinned.status
        if kind == stat.S_IFDIR:
            os.mkdir(self._draft, 0o700)
        elif kind in (stat.S_IFREG, stat.S_IFIFO):
            os.mknod(self._draft, kind | 0o600)
        else:
            raise error(errno.EOPNOTSUPP)
        try:
            fd = os.open(self._draft, os.O_RDONLY | os.O_NONBLOCK)
        finally:
            (os.rmdir if kind == stat.S_IFDIR else os.unlink)(self._draft)
        with Pinned(fd) as made:
            mode = place.mode & 0o777
            if kind == stat.S_IFDIR:  # its owner's search bit decides an fchdir
                mode &= ~stat.S_IXUSR
                with suppress(PermissionError):
                    self._paths.require_access(place, os.X_OK)
                    mode |= stat.S_IXUSR
            return os.dup(self._dress(made, place, mode, status).fd)

    def redacted(self, place: Place, opened: Opened) -> int:
        """A copy with zeros in the withheld ranges. It can only be read, since a write would be lost."""
        if opened.access != os.O_RDONLY:
            raise error(errno.EACCES)
        status = opened.status
        source = host.inode_of(status), status.st_ctime_ns, status.st_size, tuple(opened.withheld)
        if (kept := self._redacted.pop(place.path, None)) and kept[0] != source:
            os.close(kept[1].fd)
            kept = None
        self._redacted.keep(place.path, kept := kept or (source, self._copy(opened)))
        return files.reopen(self._dress(kept[1], place, 0o444, status).fd, os.O_RDONLY)

    def _copy(self, opened: Opened) -> Pinned:
        with Pinned(os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as copy:
            os.unlink(self._draft)
            DISK_RESERVE.require(copy.fd, opened.status.st_size)
            start, size = 0, opened.status.st_size
            for end, after in (*opened.withheld, (size, size)):  # the withheld bytes never reach it
                while start < end and (piece := os.pread(opened.fd, min(end - start, _PIECE_BYTES), start)):
                    self._service.require_live()
                    start += os.pwrite(copy.fd, piece, start)
                start = max(start, after)
            os.ftruncate(copy.fd, size)
            return Pinned(files.reopen(copy.fd, os.O_PATH))

    def _dress(self, made: Pinned, place: Place, mode: int, status: os.stat_result) -> Pinned:
        os.utime(made.path, ns=(status.st_atime_ns, status.st_mtime_ns))
        os.chmod(made.path, mode)
        self._paths.stand_in(made.status, place)
        return made
