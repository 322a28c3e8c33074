"""Calls that name a process. There may be no pid namespace, so init says which processes exist for a worker.

The pid is in a register, which no other thread can change. Its number stays in use until init collects its end, and
the tracer collects none between the verdict and the end of the call. So Linux can't find a stranger under it.
"""

import errno
import fcntl
import os
import signal
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from chio_sandbox.confine.seccomp import calls
from chio_sandbox.confine.seccomp.detours import Tracee
from chio_sandbox.linux import tracing

FREELY, ALONE = "freely", "alone"  # how Linux may make the call
Verdict = int | str  # a number is the call's result
_LINKS_WITH_ONE_THREAD, _MOST_PID = 3, (1 << 31) - 1


class Aims:
    def __init__(self, tracees: Mapping[int, Tracee], zombies: Collection[int]) -> None:
        """`zombies` includes each whose end was collected, and which its parent can thus free at any moment."""
        self._tracees, self._zombies, self._init = tracees, zombies, os.getpid()

    def pids(self) -> list[int]:
        return [each.thread for each in self._tracees.values() if each.is_leader]

    def judge(self, thread: int, call: str, registers: list[int]) -> Verdict:
        match calls.AIMED[call].split()[0], *calls.arguments_for(calls.AIMED[call], registers):
            case "kill", int(pid), int(number) if not 0 <= number <= signal.SIGRTMAX:
                return -errno.EINVAL
            case "kill", int(pid), int(number) if pid <= 0:
                return self._signal_many(thread, -pid or os.getpgid(thread), number, is_all=pid == -1)
            case "kill", int(pid), _:  # programs ask whether their parent lives; process 1 would ignore it too
                return 0 if pid == self._init else self._process(thread, call, pid)
            case "priority", int(kind), int(pid), int(a_process) if kind != a_process:
                if kind != a_process + 1:  # the next kind is all of a user's processes
                    return -errno.EPERM if kind == a_process + 2 else -errno.EINVAL
                return self._group(call, pid or os.getpgid(thread))
            case ("process", int(pid)) | ("priority", _, int(pid), _):
                return self._process(thread, call, pid)
            case "owner", fcntl.F_SETOWN, int(owner):  # a worker's own filter can bring us a command that waits
                return self._process(thread, call, owner) if owner >= 0 else self._group(call, -owner)
            case "clock", int(clock):  # it counts the processor time of the process that its number holds
                verdict = self._process(thread, call, ~(clock >> 3))
                if verdict == ALONE and call == "clock_nanosleep":  # all others would wait with it
                    return -errno.EOPNOTSUPP
                return verdict if isinstance(verdict, str) else -errno.EINVAL
            case "regroup", int(pid), int(group) if group != self._init:
                verdict = self._process(thread, call, pid)
                return ALONE if verdict == FREELY else verdict  # or a group could lose its last member in mid-call
        return -errno.EPERM

    def _process(self, thread: int, call: str, pid: int) -> Verdict:
        if pid <= 0 or pid == thread or tracing.is_thread_of(pid, thread):
            return FREELY
        if pid == self._init:
            return FREELY if "get" in call else -errno.EPERM
        if (other := self._tracees.get(pid)) and other.words is not None and not other.is_leader:
            return -errno.ESRCH  # it is starting a program, and gives up this id without us
        if tracing.is_ours(pid):
            return ALONE
        if not (ids := self._ids_of_zombie(pid)):
            return -errno.ESRCH
        if ids[0] == thread and os.stat(f"/proc/{thread}/task").st_nlink == _LINKS_WITH_ONE_THREAD:
            return FREELY  # only the caller could reap it
        return {"getpgid": ids[1], "getsid": ids[2]}.get(call, _as_for_the_dead(call))

    def _group(self, call: str, group: int) -> Verdict:
        """A group lies within one session, and a worker's session has no stranger in it but init."""
        if not 0 < group <= _MOST_PID or group == self._init:
            return -errno.ESRCH
        if tracing.is_ours(group) or any(map(tracing.is_ours, _members(group, self.pids()))):
            return ALONE
        has_zombie = any(map(self._ids_of_zombie, _members(group, self._zombies)))
        return _as_for_the_dead(call) if has_zombie else -errno.ESRCH

    def _signal_many(self, thread: int, group: int, number: int, is_all: bool) -> Verdict:
        if is_all:
            pids = [pid for pid in self.pids() if not tracing.is_thread_of(pid, thread)]
        elif group == self._init:
            pids = _members(group, self.pids())
        else:
            return self._group("kill", group)
        for pid in filter(tracing.is_ours, pids):
            os.kill(pid, number)
        return 0 if pids else -errno.ESRCH

    def _ids_of_zombie(self, pid: int) -> list[int]:
        """Empty unless it is a worker's."""
        ids = ids_of_zombie(pid) if pid in self._zombies else []
        return ids if ids and tracing.is_ours(ids[0]) else []


def ids_of_zombie(pid: int) -> list[int]:
    """Its parent, group and session. Empty if it is no zombie."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", buffering=0) as status:
        state, *ids = status.read().rpartition(b") ")[2].split()[:4]
        return list(map(int, ids)) if state == b"Z" else []
    return []


def _as_for_the_dead(call: str) -> int:
    """To signal or change one has no effect. To fill in what is asked about it would take Linux."""
    return -errno.ESRCH if "get" in call or call == "prlimit64" else 0


def _members(group: int, pids: Iterable[int]) -> list[int]:
    found = []
    for pid in pids:
        with suppress(OSError):
            found += [pid] if os.getpgid(pid) == group else []
    return found
