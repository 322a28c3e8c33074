"""What this run has done to each inode: which it has open, wrote last, or linked."""

import os
from collections import Counter, deque
from collections.abc import Callable

from chio_sandbox.brokers.files.host import Inode, inode_of


class Provenance:
    def __init__(self) -> None:
        self.writers: Counter[Inode] = Counter()
        self.lost_names: dict[Inode, str] = {}  # the paths of the deleted files among those
        self.locked: set[Inode] = set()  # the files that the broker holds a lock on, for the worker
        # The latest deleted files whose only name is now among undo's originals. None was open but with O_PATH.
        self.kept_by_link: deque[Inode] = deque(maxlen=1024)
        self.on_written: Callable[[os.stat_result], None] = lambda status: None
        self.on_deleted: Callable[[os.stat_result], None] = lambda status: None
        self._written: dict[Inode, tuple[int, int]] = {}
        self._names: dict[Inode, int] = {}

    def note_written(self, status: os.stat_result) -> None:
        if status.st_nlink:
            self._written[inode_of(status)] = (status.st_size, status.st_ctime_ns)
            self.on_written(status)

    def note_deleted(self, status: os.stat_result) -> None:
        self._written.pop(inode_of(status), None)
        self.on_deleted(status)

    def note_writer_closed(self, status: os.stat_result) -> None:
        inode = inode_of(status)
        self.writers[inode] -= 1
        if self.writers[inode] <= 0:
            del self.writers[inode]
            self.lost_names.pop(inode, None)
        self.note_written(status)

    def move_writers(self, old: Inode, new: Inode, count: int) -> None:
        self.writers[new] += count
        self.writers[old] -= count
        if self.writers[old] <= 0:
            del self.writers[old]
            self.lost_names.pop(old, None)

    def is_own(self, status: os.stat_result) -> bool:
        """Whether the worker wrote the file last. An edit on the host, such as pasting in a real key, ends that."""
        inode = inode_of(status)
        return inode in self.writers or self._written.get(inode) == (status.st_size, status.st_ctime_ns)

    def note_names(self, status: os.stat_result, count: int) -> None:
        """The worker made every one of this inode's `count` names."""
        if count:
            self._names[inode_of(status)] = count
        else:
            self._names.pop(inode_of(status), None)

    def is_named_here(self, status: os.stat_result) -> bool:
        return self._names.get(inode_of(status)) == status.st_nlink

    def is_linked_here(self, status: os.stat_result) -> bool:
        return status.st_nlink > 1 and self.is_named_here(status)
