"""The way back from a run, under one of its roots, as a source to apply."""

import math
import os
import stat
import time
from collections.abc import Iterable
from contextlib import ExitStack

from chio_sandbox.brokers.files.undo import UndoRecorder, pin_at, status_at
from chio_sandbox.brokers.files.undo_log import Created, Removed, Restored, Stamp
from chio_sandbox.changes.forks import recheck
from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.undo.effects import UNKNOWN, Effects
from chio_sandbox.changes.undo.showing import name_of
from chio_sandbox.changes.versions import BLANK_DIR, Difference, Version
from chio_sandbox.kernel import paths as names
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.undo import UndoDir, UndoRecord


class Redo:
    """An undo is logged as a run is, so it can be shown and undone too."""

    def __init__(self, state: StateDir, undone: UndoRecord) -> None:
        self.id = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
        self.directory = directory = UndoDir(state, self.id)
        self._recorder = UndoRecorder(
            directory.log, directory.kept, lambda: directory.create(undone.roots, undone.id), math.inf
        )
        self.has_changed = False

    def keep(self, root: str, edits: Iterable[Difference]) -> None:
        for edit in edits:
            if edit.before and (pinned := pin_at(path := _on_host(root, edit.path))):
                with pinned:
                    self._recorder.keep(path, pinned, is_going=True)

    def note_made(self, root: str, edits: list[Difference]) -> None:
        """Parents come first."""
        for relative, before, after in edits:
            self.has_changed = True
            path = _on_host(root, relative)
            if not after:
                self._recorder.log(Removed(names.to_wire(path)))
            elif not (before and before.kind == after.kind == "folder"):
                self._recorder.log(Created(names.to_wire(path)))
            if after and after.kind in ("file", "link") and (status := status_at(path)):
                self._recorder.written(status)
                earlier = Stamp(stat.S_IFMT(status.st_mode) | after.mode, *after.stamp)
                self._recorder.log(Restored(Stamp.of(status), earlier))

    def close(self) -> None:
        self._recorder.close(is_last=True)


class Reversal(Source):
    command, done = "undo", "undone"

    def __init__(self, state: StateDir, record: UndoRecord, root: str, effects: Effects | None = None) -> None:
        """Without `effects`, it can only be settled."""
        super().__init__(state, root, UndoDir(state, record.id).journal_dir(root), record.id, name_of(record))
        self.since = self.name
        self.paths: list[str] = []  # on the host: those that are to be undone
        self.redo: Redo | None = None
        self.edits: list[Difference] = []
        self._effects = effects

    def load(self, stack: ExitStack) -> None:
        assert self._effects
        self._found, self._left, self._read_from = self._effects.found, self._effects.left, self._effects.read_from
        self._overtaken = self._effects.overtaken

    def touched(self) -> list[str]:
        return [path[len(self.workspace) :].lstrip("/") or "." for path in self.paths]

    def before(self, path: str) -> Version | None:
        on_host = _on_host(self.workspace, path)
        left = UNKNOWN if on_host in self._overtaken else self._left.get(on_host)
        if left and left.kind == "folder" and (now := self.now(path)) and now.kind == "folder":
            return now  # the user may have had to open it, and a directory's mode is no work to lose
        return left

    def after(self, path: str) -> Version | None:
        on_host = _on_host(self.workspace, path)
        return self._found.get(on_host) or (None if on_host in self._left else BLANK_DIR)  # the user has deleted it

    def require_harmless(self, edits: list[Difference], guarded: bool) -> None:
        """An earlier worker may have written a file while it was harmless, and the user's settings may name it now.

        What has lain in a git directory all along was guarded all along. Without it, no repository could come back.
        """
        judged = [
            edit
            for edit in edits
            if not git_files.is_in_git(on_host := _on_host(self.workspace, edit.path))
            or not git_files.is_in_git(self._read_from.get(on_host, on_host))
        ]
        if judged:
            recheck.require_harmless(self.state, self, judged, guarded)
        assert self.redo
        self.redo.keep(self.workspace, edits)
        self.edits = edits

    def applied(self, paths: list[str], is_whole: bool) -> None:
        """A path that is as the run found it needs no undoing, so nothing is dropped from the log."""
        edits, self.edits = self.edits, []
        if self.redo:
            self.redo.note_made(self.workspace, edits)


def _on_host(root: str, path: str) -> str:
    return root if path == "." else names.join(root, path)
