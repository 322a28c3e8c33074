"""When a copy takes a file's place, the process that caused it reads on in the copy. Others keep the old file."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Inode, Pinned, inode_of
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.caller import field_of, read_text
from chio_sandbox.confine.seccomp.interfaces import Answer, Caller, Handler
from chio_sandbox.linux import files

_MOST_DUE = 4


class Readers:
    def __init__(self, service: FileService) -> None:
        self._host, self._kernel = service.host, service.kernel
        self._caller: Caller | None = None
        self._held: dict[Inode, list[int]] | None = None  # the caller's descriptors, once they are needed
        self._due: list[tuple[Pinned, Pinned]] = []

    def follow(self, handlers: dict[str, Handler]) -> None:
        """These are the calls that may copy a file."""
        handlers.update({name: partial(self._handle, handler) for name, handler in handlers.items()})

    def note_copied(self, path: str, old: Inode, copy: Pinned) -> None:
        """A descriptor that was opened by another hard link has no right to this name."""
        if resource := self._host.view.holder_of(path):
            below = path[len(resource.name) :] if resource.is_dir else f"/{os.path.basename(resource.host)}"
            names = [files.path_of(self._host.anchor_of(resource)).rstrip("/") + below]
            if place := self._host.place(path):
                names.append(files.path_of(place[0].layer.upper) + place[1])
            self._switch(old, copy, lambda text: text.removesuffix(" (deleted)") in names)

    def note_left_behind(self, old: Pinned, copy: Pinned) -> None:
        """The last writer of a file that has no name left has gone. Its readers move on at the next call."""
        self._due.append((Pinned(os.dup(old.fd)), Pinned(files.reopen(copy.fd, os.O_PATH))))
        if len(self._due) > _MOST_DUE:
            for pinned in self._due.pop(0):
                os.close(pinned.fd)

    def _handle(self, handler: Handler, caller: Caller, *arguments: int) -> Answer:
        self._caller, self._held = caller, None
        try:
            while self._due:
                old, copy = self._due.pop(0)
                with old, copy:
                    self._switch(inode_of(old.status), copy, lambda text: True)
            return handler(caller, *arguments)
        finally:
            self._caller = None

    def _switch(self, old: Inode, copy: Pinned, is_its_name: Callable[[str], bool]) -> None:
        judge, caller = self._kernel.judge, self._caller
        if caller is None or judge.further or judge.policy.private:  # each such descriptor must be in RevocableFiles
            return
        if self._held is None:
            self._held = {}
            for name in os.listdir(f"{files.by_descriptor(caller.proc)}/fd"):
                with suppress(OSError):
                    self._held.setdefault(inode_of(os.stat(f"fd/{name}", dir_fd=caller.proc)), []).append(int(name))
        for fd in self._held.pop(old, ()):
            with suppress(OSError):
                state = read_text(f"fdinfo/{fd}", caller.proc)
                flags, is_same = int(field_of(state, "flags"), 8), int(field_of(state, "ino")) == old[1]
                if flags & os.O_ACCMODE or not is_same or "\nlock:" in state:
                    continue
                if is_its_name(os.readlink(f"fd/{fd}", dir_fd=caller.proc)):
                    with host.temporary_chmod(copy, stat.S_IRUSR):
                        ours = Pinned(files.reopen(copy.fd, flags & (os.O_NONBLOCK | os.O_APPEND)))
                    with ours:
                        os.lseek(ours.fd, int(field_of(state, "pos")), os.SEEK_SET)
                        caller.replace(fd, ours.fd, bool(flags & os.O_CLOEXEC))
                    self._held.setdefault(inode_of(copy.status), []).append(fd)
