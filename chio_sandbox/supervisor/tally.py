"""A running count of decisions, for the summary."""

from msgspec import Struct, field

from chio_sandbox.kernel import money
from chio_sandbox.kernel.calls import Call, Cost, Refusal, resource_of
from chio_sandbox.kernel.receipts.canonical import Json

_MAX_DISTINCT = 1000


class RefusedPath(Struct):
    path: str | None
    guard: str
    reason: str
    term: str
    operation: str = "read"
    needs: str = ""
    count: int = 0

    @property
    def writes(self) -> bool:
        return self.operation == "write"


class Spending(Struct):
    """Where the budget got in a run's way, and how much of its spending no provider reported."""

    settled: int = 0
    assumed: int = 0  # nano-dollars
    assumed_calls: int = 0
    refused: int = 0
    first_need: Cost | None = None  # the cost of a call that was refused before any was paid for
    cuts: dict[str, int] = field(default_factory=dict)  # by what set the cap: "budget" or "default"
    stopped_subworkers: int = 0
    added_cents: int = 0  # by further grants
    was_just_raised: bool = False

    @property
    def stopped_work(self) -> bool:
        return bool(self.refused or self.cuts or self.stopped_subworkers)

    def note_refused(self, cost: Cost | None) -> None:
        if not (self.settled or self.refused):
            self.first_need = cost
        self.refused += 1

    def note_settled(self, parameters: Json) -> None:
        self.settled += 1
        if self.was_just_raised:  # the work has gone on, so the earlier budget is not what stopped it
            self.was_just_raised, self.refused, self.first_need = False, 0, None
            self.cuts.pop("budget", None)
        if assumed := parameters.get("assumed"):
            self.assumed += money.from_text(assumed)
            self.assumed_calls += 1
        if cause := parameters.get("cut_by"):
            self.cuts[cause] = self.cuts.get(cause, 0) + 1

    def note_subworker(self, theirs: "Spending") -> None:
        self.assumed += theirs.assumed
        self.assumed_calls += theirs.assumed_calls
        self.stopped_subworkers += theirs.stopped_work


class Tally(Struct):
    allowed: int = 0
    refused: int = 0  # routine refusals are counted apart
    routine: int = 0
    refusals: dict[tuple[str | None, str, str], RefusedPath] = field(default_factory=dict)
    spending: Spending = field(default_factory=Spending)
    added: list[str] = field(default_factory=list)  # the lasting further grants, as flags
    has_more_access: bool = False  # than it was launched with, even if only for one call
    is_closed: bool = False  # denials after the run is killed are not counted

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
            if refusal.term == "budget":
                self.spending.note_refused(call.cost)

    def note_added(self, flags: list[str], cents: int | None, once: bool) -> None:
        self.has_more_access |= bool(flags)
        self.added += [] if once else flags
        self.spending.added_cents += cents or 0
        self.spending.was_just_raised |= bool(cents)

    def _list(self, call: Call, refusal: Refusal) -> None:
        if call.server == "fs":
            path, operation = (refusal.touch.path, refusal.touch.access) if refusal.touch else (None, "read")
        elif call.server == "process":
            path, operation = resource_of(call) if call.is_exec else None, call.tool
        else:
            path, operation = resource_of(call), call.tool if call.server == "net" else "invoke"
        # Amounts differ from one refusal for money to the next, and the last says enough.
        key = (path, refusal.guard, "" if refusal.term == "budget" else refusal.reason)
        if key in self.refusals or len(self.refusals) < _MAX_DISTINCT:
            entry = self.refusals.setdefault(key, RefusedPath(path, refusal.guard, "", refusal.term, operation))
            entry.count += 1
            entry.reason, entry.needs = refusal.reason, refusal.needs
            if operation == "write":
                entry.operation = operation
