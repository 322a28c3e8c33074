"""Admitting each program that the worker starts, and choosing the files that a profile leaves it to start."""

import errno
import os
from typing import TYPE_CHECKING

from chio_sandbox.confine.events import Starting
from chio_sandbox.kernel import paths, profiles
from chio_sandbox.kernel.calls import Call, Refused
from chio_sandbox.linux import descriptors
from chio_sandbox.supervisor.session import Authority
from chio_sandbox.text import shown

if TYPE_CHECKING:
    from chio_sandbox.confine.backend import Confinement

UNRECORDED = "the programs that it started have no receipts, since this host has taken Linux's one seccomp listener"
_CHANGED = "the account's profile has changed, and Linux fixes a run's programs at its launch; start a new run"


class Programs:
    def __init__(self, sandbox: "Confinement", authority: Authority, notes: list[str]) -> None:
        """The worker can't start before this is made."""
        self._sandbox = sandbox
        self._authority = authority
        self._lists = lists = authority.kernel.judge.program_lists
        self._files = None
        self._permitted: set[str] = set()
        if not lists:
            sandbox.limit_programs(None, ())
            return
        from chio_sandbox.policy.program_files import ProgramFiles

        entries = {entry for listed in lists.values() for entry in listed}
        self._files = files = ProgramFiles(authority.plan, entries)
        self._permitted = {file for file, known in files.entries_for.items() if not profiles.excluding(known, lists)}
        sandbox.limit_programs(self._permitted, files.loaders_of(self._permitted))
        if unfound := entries.difference(*files.entries_for.values()):
            notes.append(
                f"a profile's programs name {', '.join(sorted(unfound))}, which the read-only runtime lacks; "
                "correct the name, or install it outside the project and show it with --runtime"
            )

    def decide(self, start: Starting) -> None:
        """The program starts only if this stores a receipt that allows it."""
        error = errno.EACCES
        try:
            words = descriptors.unpacked(start.fds[0])
            if self._sandbox.is_waiting(start):
                self._admit(start, words)
                error = 0
        except Refused:
            pass
        finally:
            self._sandbox.answer(start, error)

    def _admit(self, start: Starting, words: list[str]) -> None:
        kernel, file = self._authority.kernel, os.fsdecode(start.file)
        named = {"program": start.name, "file": start.file, "cwd": start.cwd}
        with kernel.lock:  # a sub-worker's command is kept from another thread
            parameters = {
                **{name: paths.to_wire(os.fsdecode(text)) for name, text in named.items()},
                "argument_count": len(words[1:]),
                "command_hash": self._authority.commands.keep(words),
                **({"listed_as": sorted(self._files.entries_for.get(file, ()))} if self._files else {}),
            }
            kernel.why_ended()  # which learns of a change to an account
            kernel.admit(Call("process", "exec", parameters, defect=self._defect(file)))

    def _defect(self, file: str) -> str | None:
        """Why Linux would not do as the receipt says."""
        lists = self._authority.kernel.judge.program_lists
        if lists.keys() - self._lists.keys():
            return _CHANGED
        if self._files and file not in self._permitted:
            return None if profiles.excluding(self._files.entries_for.get(file, ()), lists) else _CHANGED
        if self._files and (interpreter := self._files.lacking(file, self._permitted)):
            return f"its interpreter {shown(interpreter)} is not listed; {self._files.cure(interpreter)}"
        return None
