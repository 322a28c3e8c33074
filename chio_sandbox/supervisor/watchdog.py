"""Measuring the sandbox from inside, where /proc shows its processes and no others."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress

# How long a worker may sit at its process limit. A build touches it and backs off; a fork bomb stays.
_SECONDS_AT_LIMIT = 3


class Watchdog:
    def __init__(self, pids: int, memory: int | None, scratch: str | None, on_meeting_pids: Callable[[], None]) -> None:
        self._on_meeting_pids = on_meeting_pids
        self._pids = pids
        self._memory = memory
        self._scratch = scratch
        self._at_limit_since: float | None = None

    def exceeded(self) -> str | None:
        """The name of a limit that must end the run."""
        workers = _workers()
        if self._is_stuck_at_limit(sum(map(_threads, workers))):
            return "pids"
        return "memory" if self._memory and self._uses_more_than(self._memory, workers) else None

    def note_exit(self) -> None:
        self._is_stuck_at_limit(sum(map(_threads, _workers())) + 1)

    def _is_stuck_at_limit(self, tasks: int) -> bool:
        if tasks >= self._pids and self._at_limit_since is None:
            self._at_limit_since = time.monotonic()
            self._on_meeting_pids()
        elif tasks < self._pids // 2:
            self._at_limit_since = None
        # A handful of processes at a limit set to fit them is no bomb.
        is_many = tasks >= max(self._pids * 0.9, 32)
        return is_many and time.monotonic() - (self._at_limit_since or time.monotonic()) > _SECONDS_AT_LIMIT

    def _uses_more_than(self, limit: int, workers: list[str]) -> bool:
        if self._scratch:
            space = os.statvfs(self._scratch)
            limit -= (space.f_blocks - space.f_bfree) * space.f_frsize
        resident = {pid: _sum(f"/proc/{pid}/status", "RssAnon|RssShmem|VmSwap") or 0 for pid in workers}
        if sum(resident.values()) <= limit:
            return False
        # That counts shared pages once for each process. The exact figure is slow, and a worker can hide it.
        shares = (_sum(f"/proc/{pid}/smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss") or resident[pid] for pid in workers)
        excess = sum(shares) - limit
        if excess > 0 and self._scratch:  # a scratch file that is mapped has been counted twice
            device = os.stat(self._scratch).st_dev
            excess -= sum(_mapped_from(device, pid) for pid in workers)
        return excess > 0


def _workers() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]


def _threads(pid: str) -> int:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}/task").st_nlink - 2
    return 0


def _mapped_from(device: int, pid: str) -> int:
    """The process's share of the pages that it maps from one file system, less its private copies of them."""
    header = rf"^\S+ \S+ \S+ {os.major(device):02x}:{os.minor(device):02x} "
    pattern = (header + r".*?^Pss:\s+(\d+).*?^Anonymous:\s+(\d+)").encode()
    with suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as file:
        found = re.findall(pattern, file.read(), re.MULTILINE | re.DOTALL)
        return 1024 * sum(max(int(share) - int(copied), 0) for share, copied in found)
    return 0


def _sum(path: str, fields: str) -> int | None:
    with suppress(OSError), open(path, "rb") as file:
        return 1024 * sum(map(int, re.findall(rf"^(?:{fields}):\s+(\d+)".encode(), file.read(), re.MULTILINE)))
    return None
