"""A running count of decisions, for the summary."""

from msgspec import Struct, field

from chio_sandbox.kernel.calls import Call, Refusal, resource_of

_MAX_DISTINCT = 1000


class RefusedPath(Struct):
    path: str | None
    guard: str
    reason: str
    term: str
    operation: str = "read"
    count: int = 0

    @property
    def writes(self) -> bool:
        return self.operation == "write"


class Tally(Struct):
    allowed: int = 0
    refused: int = 0  # routine refusals are counted apart
    routine: int = 0
    refusals: dict[tuple[str | None, str, str], RefusedPath] = field(default_factory=dict)
    is_closed: bool = False  # the last gasps of a killed worker aren't news

    def note(self, call: Call, refusal: Refusal | None, routine: bool) -> None:
        if self.is_closed or (call.server == "process" and (refusal is None or call.tool == "launch")):
            return
        if refusal is None:
            self.allowed += 1
        elif routine:
            self.routine += 1
        else:
            self.refused += 1
            self._list(call, refusal)

    def _list(self, call: Call, refusal: Refusal) -> None:
        if call.server == "fs":
            path, operation = (refusal.touch.path, refusal.touch.access) if refusal.touch else (None, "read")
        elif call.server == "process":
            path, operation = None, call.tool
        else:
            path, operation = resource_of(call), "connect" if call.server == "net" else "invoke"
        # Amounts differ from one refusal for money to the next, and the last says enough.
        key = (path, refusal.guard, "" if refusal.term == "budget" else refusal.reason)
        if key in self.refusals or len(self.refusals) < _MAX_DISTINCT:
            entry = self.refusals.setdefault(key, RefusedPath(path, refusal.guard, "", refusal.term, operation))
            entry.count += 1
            entry.reason = refusal.reason
            if operation == "write":
                entry.operation = operation
