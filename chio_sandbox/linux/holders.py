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


def inode_numbers_held_by(pids: Iterable[int]) -> set[int]:
    """Of all that they have open or mapped, on any file system."""
    found: set[int] = set()
    for pid in pids:
        with suppress(OSError):
            threads = os.listdir(f"/proc/{pid}/task")  # the first shows nothing once it has ended
            for top in {f"/proc/{pid}", f"/proc/{pid}/task/{threads[-1]}"} if threads[1:] else [f"/proc/{pid}"]:
                with open(f"{top}/maps", "rb") as maps:
                    found.update(int(row.split(None, 5)[4]) for row in maps)
                for fd in os.listdir(f"{top}/fd"):
                    with suppress(OSError):
                        found.add(os.stat(f"{top}/fd/{fd}").st_ino)
    return found


def still_writes(entry: str, file: os.stat_result) -> bool:
    try:
        if not entry.endswith("/maps"):
            return bool(os.lstat(entry).st_mode & stat.S_IWUSR) and os.path.samestat(os.stat(entry), file)
        with open(entry, "rb") as maps:  # overlayfs and btrfs give other device numbers here
            return any(row.split()[4] == b"%d" % file.st_ino for row in maps if b" rw-s " in row)
    except OSError:
        return False
