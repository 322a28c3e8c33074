"""Where a file may be found once it has lost the name by which it was opened. Each pin follows later renames."""

import os

from chio_sandbox.brokers.files.host import Inode, Pinned, inode_of

_MOST_FILES, _MOST_NAMES = 16, 3


class Heirs:
    """Only the latest are kept. They are hints: what is done to an heir is judged by its own name."""

    def __init__(self) -> None:
        self._pins: dict[Inode, list[int]] = {}

    def note(self, file: Pinned, heir: Pinned) -> None:
        """`heir` is a new hard link, or a directory that has taken its place. The first pin keeps its number in use."""
        inode = inode_of(file.status)
        self._pins[inode] = pins = self._pins.pop(inode, None) or [os.dup(file.fd)]
        pins.append(os.dup(heir.fd))
        if len(pins) > _MOST_NAMES:
            os.close(pins.pop(1))
        if len(self._pins) > _MOST_FILES:
            for fd in self._pins.pop(next(iter(self._pins))):
                os.close(fd)

    def of(self, inode: Inode) -> list[int]:
        return self._pins.get(inode, [])
