"""One row of the mount table: what lies at a path in the view, and the only way to the files beneath it."""

import errno
import os
from typing import Literal

from msgspec import Struct

from chio_sandbox.brokers.files.host import Pinned, error
from chio_sandbox.linux import files

_IS_ROOT = os.geteuid() == 0


class Mount(Struct, eq=False):
    path: str  # in the view
    kind: Literal["served", "writable", "read-only", "device", "proc"]
    source: str = ""  # on the host, with no symlink in it
    idmapped: bool = True  # whether root's worker gets root's access to root's files
    masked: frozenset[str] = frozenset()  # paths in the view, with their case folded, as some file systems do
    watched: tuple[str, ...] = ()  # the directories in which a missing name may explain a failure
    is_in_memory: bool = False  # then `source` is only in the sandbox's root, whose size is limited
    anchor: int = -1

    def pin(self, shown: str) -> Pinned:
        """No symlink is followed. `shown` is normal, and the walk has passed each directory above it."""
        if self.hides(shown):
            raise error(errno.ENOENT)
        if self.anchor < 0:
            self.anchor = files.pin_exact(self.source)
        below = shown[len(self.path) + 1 :]
        try:
            return Pinned(files.pin_beneath(self.anchor, below) if below else os.dup(self.anchor))
        except OSError as failure:
            raise error(errno.ESTALE) if failure.errno in (errno.ELOOP, errno.ENOTDIR) else failure from None

    def hides(self, shown: str) -> bool:
        return bool(self.masked) and shown.casefold() in self.masked

    def permits(self, status: os.stat_result, access: int) -> bool:
        """By the mode bits, which Linux would let root's dispatcher bypass. It checks any other user by itself."""
        is_owner = self.kind == "writable" or (self.idmapped and status.st_uid == 0)
        return not _IS_ROOT or (status.st_mode >> (6 if is_owner else 0)) & access == access
