"""A running count of decisions, for the summary."""

from msgspec import Struct, field

from chio_sandbox.kernel.calls import Call, Refusal

_MAX_DISTINCT = 1000


class RefusedPath(Struct):
    path: str | None
    guard: str
    reason: str
    writes: bool = False
    count: int = 0


class Tally(Struct):
    allowed: int = 0
    refused: int = 0  # routine refusals are counted apart
    routine: int = 0
    refusals: dict[tuple[str | None, str, str], RefusedPath] = field(default_factory=dict)
    is_closed: bool = False  # the last gasps of a killed worker aren't news

    def note(self, call: Call, refusal: Refusal | None, routine: bool) -> None:
        if call.server == "process" or self.is_closed:
            return
        if refusal is None:
            self.allowed += 1
        elif routine:
            self.routine += 1
        else:
            self.refused += 1
            key = (refusal.touch.path if refusal.touch else None, refusal.guard, refusal.reason)
            if key in self.refusals or len(self.refusals) < _MAX_DISTINCT:
                entry = self.refusals.setdefault(key, RefusedPath(*key))
                entry.count += 1
                entry.writes |= refusal.touch is not None and refusal.touch.access == "write"
