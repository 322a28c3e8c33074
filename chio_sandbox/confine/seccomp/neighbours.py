"""Calls that name a process. There may be no pid namespace, so the door says which processes exist for a worker.

The pid is in a register, which no other thread can change. So Linux can make the call once we have looked.
"""

import errno
import os
import signal
import struct
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.events import NestingRefused
from chio_sandbox.confine.seccomp.caller import field_of, read_text
from chio_sandbox.confine.seccomp.interfaces import Answer, Caller, Proceed
from chio_sandbox.confine.seccomp.wall import CLONE_UNTRACED
from chio_sandbox.kernel.network import HOSTNAME
from chio_sandbox.linux import descriptors

_MAX_NESTING = 16  # programs to tell of; the events that end a run wait behind these
_OTHER_BACK_END = "use --backend namespaces"
_TRACING = (
    "a program tried to trace another, as a debugger or LeakSanitizer does, and the seccomp back end traces them all "
    f"itself; {_OTHER_BACK_END}, or for LeakSanitizer --env ASAN_OPTIONS=detect_leaks=0"
)
_SHARING = (
    "a program asked for System V IPC or a POSIX message queue, which it would share with this host's other "
    f"programs; {_OTHER_BACK_END}"
)


class Neighbours:
    def __init__(self, init: int, notes: list[str], tell: Callable[[NestingRefused], None]) -> None:
        self._init, self._notes, self._tell = init, notes, tell
        self._nesting: set[bytes] = set()
        self._withheld: set[str] = set()
        self.handlers: dict[str, Callable[..., Answer]] = {
            "kill": self._kill,
            "aim": self._aim,
            "aim_priority": self._aim_priority,
            "aim_clock": self._aim_clock,
            "aim_owner": self._aim_owner,
            "nest": self._nest,
            "lack": self._lack,
            "withhold": self._withhold,
            "uname": _uname,
        }

    def is_ours(self, pid: int, proc: int | None = None) -> bool:
        """Whether that process or thread is a worker's. With `proc`, it is the one whose directory that is."""
        try:
            status = read_text(f"/proc/{pid}/status" if proc is None else "status", proc)
            if int(field_of(status, "TracerPid")) == self._init:
                return True
            parent = int(field_of(status, "PPid"))  # init lets go of a zombie, for its parent to reap
            return field_of(status, "State").startswith("Z") and (parent == self._init or self.is_ours(parent))
        except OSError:
            return False

    def pids(self, group: int | None = None) -> list[int]:
        every = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [pid for pid in every if (group is None or _group_of(pid) == group) and self.is_ours(pid)]

    def _kill(self, caller: Caller, pid: int, number: int) -> Answer:
        if not 0 <= number <= signal.SIGRTMAX:
            raise error(errno.EINVAL)
        if pid == self._init:  # as with process 1 of a namespace; programs ask whether their parent lives
            return 0
        if pid > 0:
            return self._aim(caller, pid)
        if pid == -1:
            return self._signal_each(set(self.pids()) - {int(caller.status("Tgid"))}, number)
        group = -pid or _group_of(caller.thread)
        if group == self._init:
            return self._signal_each(set(self.pids(group)), number)
        self._require_group(group)
        return Proceed()

    def _signal_each(self, pids: set[int], number: int) -> int:
        if not pids:
            raise error(errno.ESRCH)
        for pid in pids:
            with suppress(OSError):
                proc = os.open(f"/proc/{pid}", os.O_RDONLY)
                try:
                    if self.is_ours(pid, proc):
                        descriptors.send_signal(proc, number)
                finally:
                    os.close(proc)
        return 0

    def _require_group(self, group: int) -> None:
        """A group lies within one session, and a worker's session has no stranger in it but init."""
        if group == self._init or not ((_group_of(group) == group and self.is_ours(group)) or self.pids(group)):
            raise error(errno.ESRCH)

    def _aim(self, caller: Caller, pid: int) -> Proceed:
        if pid < 0 and caller.call.startswith(("pidfd_open", "tkill", "tgkill", "rt_tgsigqueueinfo", "sched_")):
            raise error(errno.ESRCH if caller.call.endswith("affinity") else errno.EINVAL)  # as Linux does
        if pid == self._init:
            if "get" not in caller.call:
                raise error(errno.EPERM)
        elif pid not in (0, caller.thread) and not self.is_ours(pid):
            raise error(errno.ESRCH)
        return Proceed()

    def _aim_priority(self, caller: Caller, kind: int, pid: int, a_process: int) -> Proceed:
        """The other kinds are a process group, and all of a user's processes."""
        if kind == a_process:
            return self._aim(caller, pid)
        if kind != a_process + 1:
            raise error(errno.EPERM if kind == a_process + 2 else errno.EINVAL)
        self._require_group(pid or _group_of(caller.thread))
        return Proceed()

    def _aim_clock(self, caller: Caller, clock: int) -> Proceed:
        """Such a clock counts the processor time of the process that its number holds."""
        if (pid := ~(clock >> 3)) and not self.is_ours(pid):
            raise error(errno.EINVAL)
        return Proceed()

    def _aim_owner(self, caller: Caller, owner: int) -> Proceed:
        """A descriptor's owner gets its signals."""
        if owner >= 0:
            return self._aim(caller, owner)
        self._require_group(-owner)
        return Proceed()

    def _nest(self, caller: Caller, flags: int) -> int:
        if caller.call == "clone" and flags & CLONE_UNTRACED:
            self._note(_TRACING)
        else:
            name = read_text("comm", caller.proc)[1:-1].encode("latin-1")
            if name not in self._nesting and len(self._nesting) < _MAX_NESTING:
                self._nesting.add(name)
                self._tell(NestingRefused(name.decode(errors="backslashreplace")))
        raise error(errno.EPERM)

    def _lack(self, caller: Caller) -> int:
        self._note(_TRACING if caller.call == "ptrace" else _SHARING)
        raise error(errno.EPERM if caller.call == "ptrace" else errno.ENOSYS)

    def _withhold(self, caller: Caller) -> int:
        """As an older Linux would, or a file system that can't splice. Most programs then find another way."""
        self._withheld.add(caller.call)
        raise error(errno.ENOSYS if caller.call == "openat2" else errno.EINVAL)

    def note_failure(self) -> None:
        if self._withheld:
            self._note(
                f"the seccomp back end refused {' and '.join(sorted(self._withheld))}, which most programs do without; "
                f'if one failed with "Invalid argument" or "Function not implemented", {_OTHER_BACK_END}'
            )

    def _note(self, note: str) -> None:
        if note not in self._notes:
            self._notes.append(note)


def _group_of(pid: int) -> int:
    try:
        return os.getpgid(pid)
    except (OSError, OverflowError):
        return -1


def _uname(caller: Caller, address: int) -> int:
    system, _, *rest = os.uname()
    caller.write(address, struct.pack("65s" * 6, *map(os.fsencode, (system, HOSTNAME, *rest, "(none)"))))
    return 0
