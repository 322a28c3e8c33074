"""Measuring the sandbox's processes, by /proc."""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from chio_sandbox.confine.launch import Limits
from chio_sandbox.linux.disks import Reserve
from chio_sandbox.linux.memory import Pool

# How long a worker may sit at its process limit. A build touches it and backs off; a fork bomb stays.
_SECONDS_AT_LIMIT = 3
_READINGS = 3
_RESIDENT = "RssAnon|RssShmem|VmSwap"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.05
_FASTEST_LEAK = 4 << 30  # bytes a second
_LEAST_SHARE_TO_BLAME = 1 / 16


class Watchdog:
    def __init__(
        self,
        limits: Limits,
        pools: list[Pool],
        workers: Callable[[], list[int]],
        *,
        has_cgroup: bool,
        scratch: str | None,
        kept_home: str | None,
        on_meeting: Callable[[str], None],
    ) -> None:
        self.pause = _SHORTEST_PAUSE if kept_home else _LONGEST_PAUSE  # until the next look
        self._on_meeting = on_meeting
        self._pids = limits.pids
        self._memory = None if has_cgroup else limits.memory
        self._pools = pools
        self._workers = workers
        self._scratch = scratch
        self._has_met_scratch = False
        self._home = (kept_home, Reserve(os.statvfs(kept_home), limits.reserve)) if kept_home else None
        self._at_limit_since: float | None = None
        self._short_since: float | None = None

    def exceeded(self) -> Literal["disk", "shortage", "pids", "memory"] | None:
        """The name of a limit that must end the run."""
        self._note_full_scratch()
        spare, pool = min(((pool.spare(), pool) for pool in self._pools), key=lambda pair: pair[0])
        # The broker never sees what is written to a kept home.
        seconds_of_disk = self._home[1].seconds_to_end(os.statvfs(self._home[0])) if self._home else _LONGEST_PAUSE
        self.pause = max(min(spare / _FASTEST_LEAK, seconds_of_disk, _LONGEST_PAUSE), _SHORTEST_PAUSE)
        if seconds_of_disk < 0:
            return "disk"
        if self._is_to_blame(pool if spare < 0 else None):
            return "shortage"
        if self._is_stuck_at_limit(sum(map(_threads, self._workers()))):
            return "pids"
        return "memory" if self._memory and self._surely_uses_more_than(self._memory) else None

    def note_exit(self) -> None:
        self._note_full_scratch()
        self._is_stuck_at_limit(sum(map(_threads, self._workers())) + 1)

    def _note_full_scratch(self) -> None:
        if self._scratch and not self._has_met_scratch:
            space = os.statvfs(self._scratch)
            # Nearly full will do, since a program that fails for lack of space often tidies up at once.
            if space.f_bfree < space.f_blocks / 32 or space.f_ffree < space.f_files / 32:
                self._has_met_scratch = True
                self._on_meeting("scratch")

    def _is_to_blame(self, short: Pool | None) -> bool:
        """Whether to end this run for a shortage. Smaller runs wait longer, up to a second, so the largest ends."""
        if short is None:
            self._short_since = None
            return False
        self._short_since = self._short_since or time.monotonic()
        share = max((1 - (time.monotonic() - self._short_since)) / 2, _LEAST_SHARE_TO_BLAME)
        return self._uses_more_than(int(short.size * share), self._workers())

    def _is_stuck_at_limit(self, tasks: int) -> bool:
        if tasks >= self._pids and self._at_limit_since is None:
            self._at_limit_since = time.monotonic()
            self._on_meeting("pids")
        elif tasks < self._pids // 2:
            self._at_limit_since = None
        # A handful of processes at a limit set to fit them is no bomb.
        is_many = tasks >= max(self._pids * 0.9, 32)
        return is_many and time.monotonic() - (self._at_limit_since or time.monotonic()) > _SECONDS_AT_LIMIT

    def _surely_uses_more_than(self, limit: int) -> bool:
        """Take several readings: PSS shifts as processes map pages or exit, so one can count a page twice."""
        return all(self._uses_more_than(limit, self._workers()) for _ in range(_READINGS))

    def _uses_more_than(self, limit: int, pids: list[int]) -> bool:
        if self._scratch:
            space = os.statvfs(self._scratch)
            limit -= (space.f_blocks - space.f_bfree) * space.f_frsize
        if sum(_sum(f"/proc/{pid}/status", _RESIDENT) or 0 for pid in pids) <= limit:
            return False
        # RSS counts a shared page once per process. PSS is exact, but slow to read, and a worker can hide it.
        device = os.stat(self._scratch).st_dev if self._scratch else None
        return sum(_share_of(pid, device) for pid in pids) > limit


def _threads(pid: int) -> int:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}/task").st_nlink - 2
    return 0


def _mapped_from(device: int, pid: int) -> int:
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


def _share_of(pid: int, scratch_device: int | None) -> int:
    """The process's PSS, without mapped scratch files, which are counted as scratch."""
    share = _sum(f"/proc/{pid}/smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss")
    if share is None:  # the process is non-dumpable, or has exited and so has no RSS
        return _sum(f"/proc/{pid}/status", _RESIDENT) or 0
    return share - (0 if scratch_device is None else _mapped_from(scratch_device, pid))
