"""Where a file may be found once it has lost the name by which it was opened. Each pin follows later renames."""

import os

from chio_sandbox.brokers.files.host import Inode, Pinned, inode_of
from chio_sandbox.confine.seccomp.file_calls import Latest

_MOST_FILES, _MOST_NAMES = 16, 3


class Heirs:
    """Only the latest are kept. They are hints: what is done to an heir is judged by its own name."""

    def __init__(self) -> None:
        self._pins = Latest[Inode, list[int]](_MOST_FILES, lambda pins: list(map(os.close, pins)))

    def note(self, file: Pinned, heir: Pinned) -> None:
        """`heir` is a new hard link, or a directory that has taken its place. The first pin keeps its number in use."""
        self._pins.keep(inode := inode_of(file.status), pins := self._pins.get(inode) or [os.dup(file.fd)])
        pins.append(os.dup(heir.fd))
        if len(pins) > _MOST_NAMES:
            os.close(pins.pop(1))

    def pass_on(self, directory: Pinned, heir: Pinned) -> None:
        """As `note`, and also for the directories whose place this one had taken."""
        for pins in self._pins.values():
            if os.path.samestat(os.fstat(pins[-1]), directory.status):
                os.dup2(heir.fd, pins[-1], inheritable=False)
        self.note(directory, heir)

    def of(self, inode: Inode) -> list[int]:
        return self._pins.get(inode, [])
