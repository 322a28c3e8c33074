"""Finding, through /proc, a process that can write to a file. A descriptor on its way through a socket is missed."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress


def writer_among(pids: Iterable[int], file: os.stat_result) -> str:
    """The entry in /proc that shows one, for `still_writes`. Empty if there is none."""
    for pid in pids:
        with suppress(OSError):
            for entry in (*(f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")), f"/proc/{pid}/maps"):
                if still_writes(entry, file):
                    return entry
    return ""


def mapper_among(pids: Iterable[int], file: os.stat_result) -> str:
    return next((entry for pid in pids if still_writes(entry := f"/proc/{pid}/maps", file)), "")


def held_by(pids: Iterable[int], files: Iterable[os.stat_result]) -> set[tuple[int, int]]:
    """The device and number of each of the files that they have open or may have mapped.

    A mapping's device can't be relied on. But only a mapping of a deleted file can be one of a file with no name.
    """
    opened, mapped, deleted = set[tuple[int, int]](), set[int](), set[int]()
    for pid in pids:
        with suppress(OSError):
            threads = os.listdir(f"/proc/{pid}/task")  # the first shows nothing once it has ended
            for top in {f"/proc/{pid}", f"/proc/{pid}/task/{threads[-1]}"} if threads[1:] else [f"/proc/{pid}"]:
                with open(f"{top}/maps", "rb") as maps:
                    for row in maps:
                        mapped.add(number := int(row.split(None, 5)[4]))
                        if row.endswith(b" (deleted)\n"):
                            deleted.add(number)
                for fd in os.listdir(f"{top}/fd"):
                    with suppress(OSError):
                        status = os.stat(f"{top}/fd/{fd}")
                        opened.add((status.st_dev, status.st_ino))
    asked = (((file.st_dev, file.st_ino), mapped if file.st_nlink else deleted) for file in files)
    return {inode for inode, numbers in asked if inode in opened or inode[1] in numbers}


def still_writes(entry: str, file: os.stat_result) -> bool:
    try:
        if not entry.endswith("/maps"):
            return bool(os.lstat(entry).st_mode & stat.S_IWUSR) and os.path.samestat(os.stat(entry), file)
        with open(entry, "rb") as maps:  # overlayfs and btrfs give other device numbers here
            return any(row.split()[4] == b"%d" % file.st_ino for row in maps if b" rw-s " in row)
    except OSError:
        return False
