"""The dispatcher's calls about processes and the machine, and which processes it shows. Init judges the rest."""

import errno
import os
import struct
from collections.abc import Callable

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.events import NestingRefused
from chio_sandbox.confine.seccomp.caller import field_of, read_text
from chio_sandbox.confine.seccomp.interfaces import Answer, Caller, Give
from chio_sandbox.confine.seccomp.wall import CLONE_UNTRACED
from chio_sandbox.kernel.network import HOSTNAME
from chio_sandbox.linux import descriptors

_MAX_NESTING = 16  # programs to tell of; the events that end a run wait behind these
_CAPABILITY_BYTES = {0x19980330: 12, 0x20071026: 24, 0x20080522: 24}  # by version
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
        self.init, self._notes, self._tell = init, notes, tell
        self._nesting: set[bytes] = set()
        self._withheld: set[str] = set()
        self.handlers: dict[str, Callable[..., Answer]] = {
            "open_process": self._open_process,
            "capabilities": self._capabilities,
            "nest": self._nest,
            "lack": self._lack,
            "withhold": self._withhold,
            "uname": _uname,
        }

    def is_ours(self, pid: int) -> bool:
        """Whether that process or thread is a worker's."""
        try:
            status = read_text(f"/proc/{pid}/status")
            if int(field_of(status, "TracerPid")) == self.init:
                return True
            parent = int(field_of(status, "PPid"))  # init lets go of a zombie, for its parent to reap
            return field_of(status, "State").startswith("Z") and (parent == self.init or self.is_ours(parent))
        except OSError:
            return False

    def pids(self) -> list[int]:
        return list(filter(self.is_ours, (int(name) for name in os.listdir("/proc") if name.isdigit())))

    def _open_process(self, caller: Caller, pid: int, flags: int) -> Give:
        if pid > 0 and not self.is_ours(pid):
            raise error(errno.EPERM if pid == self.init else errno.ESRCH)
        caller.held.append(process := descriptors.of_process(pid, flags))
        if not self.is_ours(pid):
            raise error(errno.ESRCH)
        descriptors.send_signal(process, 0)  # it still exists, so the number was its own at that look
        return Give(os.dup(process), closes_on_exec=True)

    def _capabilities(self, caller: Caller, header: int, result: int) -> int:
        """The pid is in memory, so we answer for Linux. No process in the sandbox has any."""
        version, pid = struct.unpack("Ii", caller.read(header, 8))
        if version not in _CAPABILITY_BYTES:
            caller.write(header, struct.pack("I", max(_CAPABILITY_BYTES)))
        if result:
            if version not in _CAPABILITY_BYTES or pid < 0:
                raise error(errno.EINVAL)
            if pid not in (0, self.init) and not self.is_ours(pid):
                raise error(errno.ESRCH)
            caller.write(result, bytes(_CAPABILITY_BYTES[version]))
        return 0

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


def _uname(caller: Caller, address: int) -> int:
    system, _, *rest = os.uname()
    caller.write(address, struct.pack("65s" * 6, *map(os.fsencode, (system, HOSTNAME, *rest, "(none)"))))
    return 0
