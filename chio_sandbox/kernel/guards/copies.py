"""A guarded file may be copied further down the workspace, as `git worktree add`, a clone or a source package does.

The copy says nothing that the user's own file doesn't. Each one is noted, so that a worker can remove only those.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Files, Guard, Touch, has_second_name
from chio_sandbox.kernel.guards import integrity

_USELESS_IN_PART = (".json", ".xml")  # git writes a long file in pieces, and half a script can do harm


class Made(Protocol):
    """What workers have made, in this run or an earlier one."""

    def note(self, path: str, content: bytes = b"") -> None: ...

    def has(self, path: str, content: bytes = b"") -> bool: ...


class Copies:
    def __init__(self, made: Made, is_guarded: Callable[[str], bool]) -> None:
        self._made = made
        self._is_guarded = is_guarded
        self.may_read: Callable[[str], bool] = lambda path: True  # as when the user applies a fork

    def admits(self, touch: Touch, files: Files) -> bool:
        path, present = touch.path, files.kind(touch.path)
        if present and not self._made.has(path, files.content(path) if present == "file" else b""):
            return False
        if present not in (None, "file", "folder") or touch.action is Action.ALIAS:
            return False
        if touch.action is not Action.PLACE and touch.content is None:
            return present is not None and any(self._originals(path))  # each write is judged as it comes
        kind = touch.kind or "file"
        originals = [each for each in self._originals(path) if self.may_read(each) and files.kind(each) == kind]
        if not originals or kind not in ("file", "folder"):
            return False
        content = touch.content or b""
        if kind == "file" and touch.source:
            if has_second_name(touch, files) or files.is_being_written(touch.source):
                return False
            content = files.content(touch.source)
        is_like = bytes.startswith if path.endswith(_USELESS_IN_PART) else bytes.__eq__
        if content and not any(is_like(files.content(original), content) for original in originals):
            return False
        for form in {content, b""}:  # an open can empty it with no write to judge
            self._made.note(path, form)
        return True

    def _originals(self, path: str) -> Iterator[str]:
        for folder in paths.ancestors(path):
            if folder != paths.WORKSPACE and paths.is_under(folder, paths.WORKSPACE):
                original = paths.rebase(path, folder, paths.WORKSPACE)
                if self._is_guarded(original):
                    yield original


class PointerNotes(Guard):
    """Notes each `.git` file that a worker writes, so that no later run gets a git folder on its word."""

    name = integrity.NAME
    judges_reads = False

    def __init__(self, made: Made) -> None:
        self._made = made

    def objection(self, touch: Touch, files: Files) -> str | None:
        if not touch.path.endswith("/.git"):
            return None
        if touch.action is Action.REMOVE:
            self._made.has(touch.path)  # a note that the run has met is dropped at its end, if the file is gone
        is_new = touch.action is Action.PLACE and touch.kind != "folder"
        if is_new or (touch.content is not None and touch.content != files.content(touch.path)):
            self._made.note(touch.path)
        return None

    def judges_content(self, path: str, files: Files) -> bool:
        return path.endswith("/.git")
