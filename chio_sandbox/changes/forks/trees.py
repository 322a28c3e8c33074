"""A fork as a source of changes: its upper directory or its copy, and the originals that the file broker kept.

Nothing here mounts anything or follows a symlink.
"""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import msgspec

from chio_sandbox.brokers.files import fork_trees, host, originals
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.changes.apply import applying, journal
from chio_sandbox.changes.forks import removal
from chio_sandbox.changes.quarantine.of_forks import ForkQuarantine
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import PIECE_BYTES, Difference, Version, are_alike, carried_mode, dirs_above
from chio_sandbox.errors import InputError, StateError
from chio_sandbox.kernel.paths import is_under, is_under_any, to_wire
from chio_sandbox.linux import files, mounts
from chio_sandbox.store import spare
from chio_sandbox.store.forks import ForkDir, ForkRecord
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.text import shown


class ForkSource(Source):
    def __init__(self, state: StateDir, fork: ForkRecord) -> None:
        self.fork = fork
        self.made_at = fork.created_at
        self._directory = ForkDir(state, fork.id)
        self._quarantine = ForkQuarantine(state, fork)
        super().__init__(state, fork.workspace, self._directory.path, fork.id, f"fork {fork.id}")

    def load(self, stack: ExitStack) -> None:
        self._contents = stack.enter_context(Pinned(os.open(self._directory.contents, os.O_CREAT, 0o600))).fd
        stack.enter_context(self._directory.reading())
        try:
            listed = stack.enter_context(Pinned(os.open(self._directory.manifest, os.O_RDONLY)))
        except FileNotFoundError:
            self._top = stack.enter_context(Pinned(files.pin_exact(self._directory.upper))).fd
            self._entries, self._opaque = fork_trees.walk(self._top)
        else:
            self._top = stack.enter_context(Pinned(files.pin_exact(self._directory.copy))).fd
            self._entries, self._opaque = fork_trees.changes_in(self._top, fork_trees.Manifest(listed.fd)), set()
        # Read last: a run that is still going writes an original before it makes the change.
        self._originals = originals.read(self._directory.originals)

    @contextmanager
    def held(self, wait: bool = True) -> Iterator[None]:
        with self._directory.locked(wait):
            if users := self._directory.users():
                pids = ", ".join(sorted({user.split("-")[0] for user in users}))
                raise InputError(f"{self.name} is in use by a run (pid {pids})", "wait for that to end, or end it")
            yield

    def reaching_project(self, edits: list[Difference], guarded: bool) -> list[Difference]:
        return self._quarantine.divert(self, edits) if guarded else edits

    def require_harmless(self, edits: list[Difference], guarded: bool) -> None:
        """An apply renames files into place, which works within one mount."""
        inner = {mount.path for mount in mounts.host_mounts() if is_under(mount.path, self.workspace)} - {
            self.workspace
        }
        for path in (edit.path for edit in edits if is_under_any(f"{self.workspace}/{edit.path}", inner)):
            raise InputError(
                f"nothing was applied: {shown(path)} is on another mount than the project",
                f"name the other paths to apply, or pipe 'chioctl diff {self.id}' to 'patch -p1'",
            )

    def notes(self) -> Iterator[str]:
        if roots := self._quarantine.roots():
            yield f"to quarantine, where 'chioctl diff quarantine' will show it: {', '.join(roots)}"

    def applied(self, paths: list[str], is_whole: bool) -> None:
        if is_whole:
            self._quarantine.hand_on(paths)
            removal.remove(self._directory)
        elif paths:
            with self.opened():
                self._start_afresh(paths)

    def discard(self) -> None:
        with self.explained(), spare.released(self.state), self.held():
            if os.path.isdir(self.workspace) or os.path.exists(self._directory.journal):
                applying.settle(self)
            if os.path.exists(self._directory.record):
                removal.remove(self._directory)

    def touched(self) -> list[str]:
        paths = {*self._entries, *filter(self._is_covered, self._originals)}
        return [path for path in paths if not self._is_still_special(path)]

    def before(self, path: str) -> Version | None:
        if (kept := self._originals.get(path)) is None:
            return None
        stamp = kept.inode, kept.size, kept.mtime_ns
        read: Callable[[], Iterator[bytes]] | None = None
        if kept.offset is not None:
            read = partial(self._read_kept, kept.offset, kept.size)
        elif stat.S_ISREG(kept.mode) and (now := self.now(path)) and now.stamp == stamp:
            read = now.read
        return Version(host.kind_of(kept.mode), carried_mode(kept.mode), kept.size, stamp, kept.ctime_ns / 1e9, read)

    def after(self, path: str) -> Version | None:
        """The fork's version. FIFOs and sockets are not carried over, and a device node is an overlayfs whiteout."""
        status = self._entries.get(path)
        if status is None or host.kind_of(status.st_mode) in ("special", "device"):
            return None
        return Version.on_disk(status, partial(fork_trees.pin, self._top, path))

    def _start_afresh(self, taken: list[str]) -> None:
        """What the fork has at these paths becomes their original, so that only later changes to them show."""
        kept = dict(self._originals)
        with open(self._directory.contents, "ab") as contents:
            for path in taken:
                kept.pop(path, None)
                if (after := self.after(path)) is None:
                    continue
                offset, stamp = None, after.stamp
                if after.read and after.size <= originals.MAX_KEPT_BYTES:
                    offset = contents.tell()
                    contents.writelines(after.read())
                elif (now := self.now(path)) and are_alike(now, after):
                    stamp = now.stamp
                mode = self._entries[path].st_mode
                kept[path] = originals.Original(to_wire(path), mode, after.size, stamp[0], stamp[2], 0, offset)
            contents.flush()
            os.fsync(contents.fileno())
        lines = (b"\n" + msgspec.json.encode(original) for original in kept.values())
        journal.replace_file(self._directory.originals, b"".join(lines))

    def _is_still_special(self, path: str) -> bool:
        kept, status = self._originals.get(path), self._entries.get(path)
        return bool(kept and status and host.kind_of(kept.mode) == host.kind_of(status.st_mode) == "special")

    def _is_covered(self, path: str) -> bool:
        """Whether a directory above it was deleted or replaced, so that the project's file no longer shows."""
        return any(
            directory in self._opaque
            or (directory in self._entries and not stat.S_ISDIR(self._entries[directory].st_mode))
            for directory in dirs_above(path)
        )

    def _read_kept(self, offset: int, size: int) -> Iterator[bytes]:
        for start in range(0, size, PIECE_BYTES):
            length = min(PIECE_BYTES, size - start)
            if len(piece := os.pread(self._contents, length, offset + start)) < length:
                raise StateError(
                    f"{self._directory.contents} is cut short", f"copy what you need from {self._directory.upper}"
                )
            yield piece
