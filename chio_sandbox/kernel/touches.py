"""Scope and guards, for each path that a file call touches, and for each that follows from those."""

from collections.abc import Iterator, Sequence

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Files, Guard, Refusal, Touch
from chio_sandbox.kernel.scope import Scope

_SEE, _READ = Action.SEE, Action.READ


class TouchJudge:
    def __init__(self, scope: Scope, guards: Sequence[Guard], files: Files, seen: Scope | None = None) -> None:
        """`seen` is the scope whose names are visible, if that is wider."""
        self._scope, self.seen = scope, seen or scope
        self._guards = guards
        self._hiding_guards = [guard for guard in guards if guard.hides]
        self._reading_guards = [guard for guard in guards if guard.judges_reads]
        self._withholding = [guard for guard in guards if type(guard).withheld is not Guard.withheld]
        self._files = files

    def in_scope(self, touch: Touch) -> bool:
        if touch.action is _SEE:
            return self._is_visible(touch.path)
        return self._scope.covers(touch.path, touch.access) and paths.is_normal(touch.path)

    def shows(self, path: str) -> bool:
        return self._is_visible(path) and not (self._hiding_guards and self.guard_refusal(Touch(_SEE, path)))

    def shows_all_in(self, directory: str) -> bool:
        """Whether `shows` holds for every plain name in the directory."""
        return not self._hiding_guards and self.seen.covers(directory) and paths.is_normal(directory)

    def guard_refusal(self, touch: Touch) -> Refusal | None:
        for guard in self._guards_of(touch):
            try:
                reason = guard.objection(touch, self._files)
            except Exception as error:
                reason = f"the guard could not decide ({describe(error)})"
            if reason:
                return Refusal(guard.name, reason, touch, "guards")
        return None

    def withheld(self, path: str) -> Sequence[tuple[int, int]]:
        parts: Sequence[tuple[int, int]] = ()
        for guard in self._withholding:
            if more := guard.withheld(path):
                parts = sorted((*parts, *more))
        return parts

    def implied_by(self, touch: Touch) -> Iterator[Touch]:
        """A new name must give no more access than the old one, to the thing moved and to all beneath it."""
        assert touch.source
        yield from self._exposed(touch.source, touch.path)
        if touch.kind == "folder":
            for old, kind in self._files.walk(touch.source):
                new = paths.rebase(old, touch.source, touch.path)
                yield Touch(Action.REMOVE, old, moved=True)
                yield Touch(Action.PLACE, new, kind, source=old)
                yield from self._exposed(old, new)

    def _is_visible(self, path: str) -> bool:
        return paths.is_normal(path) and (self.seen.covers(path) or bool(self.seen.ways_from(path)))

    def _guards_of(self, touch: Touch) -> Sequence[Guard]:
        action = touch.action
        return self._reading_guards if action is _READ else self._hiding_guards if action is _SEE else self._guards

    def _exposed(self, old: str, new: str) -> Iterator[Touch]:
        for action in (Action.READ, Action.SEE):
            if not self._surely_refuses(Touch(action, new)):
                yield Touch(action, old)

    def _surely_refuses(self, touch: Touch) -> bool:
        """Ask only the scope and path-based guards. Other guards would judge the file that is about to be replaced."""
        return not self.in_scope(touch) or any(
            guard.by_path and guard.objection(touch, self._files) for guard in self._guards_of(touch)
        )


def describe(error: Exception) -> str:
    # The message of an arbitrary exception might quote a file's contents, which receipts never hold.
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
