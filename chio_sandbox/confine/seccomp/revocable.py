"""Descriptors that rest on a consent or a further grant. None can be taken back, so the run ends in its stead."""

import fcntl
import os

from chio_sandbox.brokers.files.operations.opening import Opened
from chio_sandbox.confine.seccomp.file_calls import share_of_descriptors
from chio_sandbox.kernel.admission import Kernel
from chio_sandbox.kernel.calls import Access, Refusal
from chio_sandbox.kernel.checks import KERNEL, STILL_OPEN
from chio_sandbox.linux import files

_MOST_PINS = 1024

_Key = tuple[str, Access, int]  # with the inode's number


class RevocableFiles:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._pins: dict[_Key, int] = {}
        self._untold: set[tuple[str, Access]] = set()  # for these, Linux can't tell us whether they are closed
        self._most_pins = share_of_descriptors(8, _MOST_PINS)
        self._sweep_at = 0

    def note(self, path: str, opened: Opened) -> None:
        judge = self._kernel.judge
        if not (judge.further or judge.policy.private):
            return
        if len(self._pins) >= self._sweep_at:
            self._sweep()
        is_opened_up = any(each.path == path for grant in judge.further for each in grant.scope.openings)
        accesses: dict[Access, int] = {"read": os.O_WRONLY, "write": os.O_RDONLY}
        for access in (access for access, without in accesses.items() if opened.access != without):
            if is_opened_up or self._kernel.is_private(path) or not judge.lineage[-1].scope.covers(path, access):
                if len(self._pins) >= self._most_pins:
                    self._untold.add((path, access))
                elif (key := (path, access, opened.status.st_ino)) not in self._pins:
                    self._pins[key] = files.reopen(opened.fd, os.O_PATH)

    def has_any(self) -> bool:
        return bool(self._pins or self._untold)

    def tick(self) -> None:
        kernel, judge = self._kernel, self._kernel.judge
        if not self.has_any() or kernel.why_ended():
            return
        self._sweep()
        if judge.has_lost_a_grant or judge.policy.private:
            for path, access in (*self._untold, *(key[:2] for key in self._pins)):
                if not kernel.keeps_open(path, access) and not kernel.why_ended():
                    judge.ended = Refusal(KERNEL, f"{STILL_OPEN} {path}", None, "revocation")

    def _sweep(self) -> None:
        """Forget what nobody has open. A lease shows that even for a descriptor that is hidden in a socket."""
        for key, pin in list(self._pins.items()):
            is_open = files.is_open(pin, fcntl.F_RDLCK if key[1] == "write" else fcntl.F_WRLCK)
            if is_open is None:
                self._untold.add(key[:2])
            if not is_open:
                os.close(self._pins.pop(key))
        self._sweep_at = len(self._pins) + self._most_pins // 16 + 1
