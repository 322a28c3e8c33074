"""Counting calls and holding money, against a token and every one of its ancestors."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from chio_sandbox.errors import StateError
from chio_sandbox.kernel import budget_shares, money
from chio_sandbox.kernel.calls import Call, Cost, Hold
from chio_sandbox.kernel.fleet import Cap
from chio_sandbox.kernel.interfaces import Balances, Ledger, Reservation
from chio_sandbox.kernel.scope import Permit
from chio_sandbox.kernel.tokens.lineage import Lineage, Verified

NO_CALLS_LEFT = "the grant's calls are used up"
NO_BUDGET = "the call is priced, and the grant has no budget"
NO_MONEY_LEFT = "the budget has too little left"


class Exhausted(Exception):
    """Another run took what was left, since the call was judged."""


class Budget:
    def __init__(
        self,
        lineage: Lineage,
        ledger: Ledger,
        clock: Callable[[], float],
        further: Sequence[Verified] = (),
        caps: Mapping[str, Cap] = {},
    ) -> None:
        """`further` may change. Only this run spends those grants' money, and only once the chain's has run out."""
        self._further = further
        self._lineage = lineage
        self._ledger = ledger
        self._root_id = lineage[0].token.id if lineage else ""
        self._clock = clock
        self._totals: dict[str, int] = {}  # the counters that every call draws on, with their caps
        if lineage and (family := lineage[0].token.aggregate_invocation_budget):
            self._totals[family_counter(self._root_id)] = family.max_invocations
        if calls := caps.get("max_calls"):
            self._totals[calls.counter(self._root_id)] = calls.most
        self._money_cap = caps.get("budget")
        self._capped = [each for each in lineage if any(p.max_calls is not None for p in each.scope.permits)]
        self._holds: dict[str, tuple[Hold, Reservation]] = {}
        self._corrections: list[tuple[str, Reservation, int]] = []  # each hold's id, reservation and real cost
        self.counts_calls = bool(self._totals or self._capped)

    @property
    def open_holds(self) -> list[Hold]:
        return [hold for hold, _ in self._holds.values()]

    def further_payer(self, hold: Hold) -> str | None:
        """The id of a further grant without which the call could not have held as much."""
        return next((counter.partition("#")[0] for counter in self._holds[hold.id][1].further), None)

    def calls_objection(self, call: Call) -> str | None:
        return NO_CALLS_LEFT if self._call_counters(call, self._ledger) is None else None

    def money_objection(self, call: Call) -> str | None:
        if call.cost is None or not call.cost.most:
            return None
        if (balance := self._balance(call, self._ledger)) is None:
            return NO_BUDGET
        if balance.left >= call.cost.least or _may_be_refunded(balance, call.cost, self._ledger):
            return None
        reserved = sum(balance.reserved.values())
        beside = f" beside the {money.as_text(reserved)} that shares reserve" if reserved else ""
        return (
            f"{NO_MONEY_LEFT}: USD {money.as_text(balance.left)} is free{beside}, "
            f"and this call's worst case needs {money.as_text(call.cost.least)}"
        )

    def should_wait(self, call: Call) -> bool:
        if call.cost is None or (balance := self._balance(call, self._ledger)) is None:
            return False
        return _may_be_refunded(balance, call.cost, self._ledger)

    def charge(self, call: Call, hold_id: str, used_up: Collection[str] = ()) -> Hold | None:
        """Count the call, also on the grants that it has `used_up`, and hold its cost. Or else raises Exhausted."""
        if call.cost is None and not (self.counts_calls or used_up):
            return None
        self.correct_holds()
        reservation = self._ledger.reserve(self._root_id, hold_id, lambda balances: self._fit(call, used_up, balances))
        if reservation is None:
            raise Exhausted
        if call.cost is None:
            return None
        hold = Hold(hold_id, sum(amount for _, amount in reservation.parts), call)
        self._holds[hold_id] = hold, reservation
        return hold

    def settle(self, hold: Hold, cost: int) -> None:
        self._corrections.append((hold.id, self._holds.pop(hold.id)[1], cost))
        self.correct_holds()

    def correct_holds(self) -> None:
        """While the ledger can't be written, a settled hold stays charged in full."""
        with suppress(StateError):
            while self._corrections:
                self._ledger.settle(self._root_id, *self._corrections[0])
                del self._corrections[0]

    def _fit(self, call: Call, used_up: Collection[str], balances: Balances) -> Reservation | None:
        """None if the call would pass a cap, or should wait for other holds to settle."""
        if (calls := self._call_counters(call, balances)) is None:
            return None
        calls.update(map(family_counter, used_up))
        if call.cost is None:
            return Reservation(calls)
        least, enough, most = call.cost
        if (balance := self._balance(call, balances)) is None:
            return None if most else Reservation(calls)
        if (most and balance.left < least) or _may_be_refunded(balance, call.cost, balances):
            return None
        amount = min(most, max(enough, (least + balance.left) // 2), balance.left)
        spare, further = self._spare(balances), dict[str, int]()
        own = min(amount, balance.left - sum(spare.values()))
        for counter, left in spare.items():
            if part := min(left, amount - own - sum(further.values())):
                further[counter] = part
        return Reservation(calls, list(balance.free), own, further)

    def _spare(self, balances: Balances) -> dict[str, int]:
        """What each further grant with a budget has left, by its counter."""
        worths = {budget_shares.counter(each.token.id): budget_shares.worth([each.wire]) for each in self._further}
        return {counter: max(worth - balances.used(counter), 0) for counter, worth in worths.items() if worth}

    def _call_counters(self, call: Call, balances: Balances) -> set[str] | None:
        """The counters that a call draws on. None if one that it needs has reached its cap."""
        counters: set[str] = set()
        # A launch is ours, and a connection to a published port the host's. Neither is one of the worker's calls.
        if call.server == "process" or (call.server, call.tool) == ("net", "accept"):
            return counters
        for grant in self._capped:
            for permits in _permits_for(grant, call):
                # What a further grant admits draws on the same cap.
                for permit in permits or [each for each in grant.scope.permits if each.max_calls is not None]:
                    if permit.max_calls is None:
                        break
                    counter = calls_counter(grant.token.id, permit.max_calls)
                    if balances.used(counter) < permit.max_calls:
                        counters.add(counter)
                        break
                else:
                    return None
        if any(balances.used(counter) >= most for counter, most in self._totals.items()):
            return None
        return counters.union(self._totals)

    def _balance(self, call: Call, balances: Balances) -> budget_shares.Balance | None:
        """None if a grant in the chain has no budget for the call."""
        budgets, spare = [], self._spare(balances)
        for grant in self._lineage:
            stated = [p.budget for permits in _permits_for(grant, call) for p in permits if p.budget is not None]
            if not (stated or spare):
                return None
            budgets.append(max(stated, default=0))
        balance = budget_shares.BudgetTree(balances, int(self._clock())).balance(self._lineage, budgets)
        if cap := self._money_cap:
            counter = cap.counter(self._root_id)
            balance.free[counter] = cap.most * money.PER_CENT - balances.used(counter)
        if spare:
            balance.free = {counter: max(left, 0) + sum(spare.values()) for counter, left in balance.free.items()}
        return balance


def _may_be_refunded(balance: budget_shares.Balance, cost: Cost, balances: Balances) -> bool:
    """Whether the tightest budget is short, and has open holds that could refund it when they settle.

    What comes back from a hold within another's share goes to that share.
    """
    least = min(balance.free.values(), default=cost.enough)
    tightest = (name for name, left in balance.free.items() if left == least)
    return least < cost.enough and all(balances.is_held(name, balance.reserved) for name in tightest)


def calls_counter(grant_id: str, cap: int) -> str:
    """The tool grants of a token that state one cap share it, so that it bounds calls of every kind."""
    return f"{grant_id}#calls:{cap}"


def family_counter(root_id: str) -> str:
    return f"{root_id}#all"


def _permits_for(grant: Verified, call: Call) -> Iterator[list[Permit]]:
    """For each thing that the call does, the permits that cover it."""
    if not call.touches:
        yield grant.scope.matches(call.server, call.tool, parameters=call.parameters)
    for touch in call.touches:
        yield grant.scope.matches("fs", touch.access, touch.path)
