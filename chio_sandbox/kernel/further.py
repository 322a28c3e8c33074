"""Further grants: those that a person adds to a live run. Each is a root of its own, and ends with the run's grant."""

from collections.abc import Iterable, Iterator

from chio_sandbox.kernel import network
from chio_sandbox.kernel.calls import Action, Call
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens import rights
from chio_sandbox.kernel.tokens.lineage import Verified
from chio_sandbox.kernel.tokens.token_format import TokenScope


def is_for_one_call(grant: Verified) -> bool:
    return grant.token.aggregate_invocation_budget is not None


def for_one_call(grants: Iterable[Verified]) -> list[str]:
    """The ids of those that a call uses up by relying on them."""
    return [grant.token.id for grant in grants if is_for_one_call(grant)]


def joined(grants: Iterable[Verified]) -> Scope:
    """One scope for all, so that admission takes no longer than it does under one grant."""
    return Scope(TokenScope(tuple(each for grant in grants for each in grant.token.scope.grants)))


def overlap(one: Verified, other: Verified) -> bool:
    return any(
        right.lies_within(permit)
        for inner, outer in ((one, other), (other, one))
        for right in rights.each(rights.of_scope(inner.scope))
        for permit in outer.scope.permits
    )


def relied_on(call: Call, own: Scope, further: Iterable[Verified]) -> list[Verified]:
    """The further grants that admit what `own` doesn't. One for a single call is used only if no other will do."""
    if call.touches and all(own.covers(touch.path, touch.access) for touch in call.touches):
        return []  # as for nearly every call
    ranked, found = sorted(further, key=is_for_one_call), []
    for need in _needs(call):
        if not own.matches(*need):
            found += [grant for grant in ranked if grant.scope.matches(*need)][:1]
    return found


def covers(scope: Scope, call: Call) -> bool:
    return all(scope.matches(*need) for need in _needs(call))


def _needs(call: Call) -> Iterator[tuple[str, str, str | None, Json | None]]:
    yield from (("fs", touch.access, touch.path, None) for touch in call.touches if touch.action is not Action.SEE)
    if not call.touches:
        yield call.server, call.tool, None, call.parameters
    address = call.parameters.get("address") if call.server == "net" else None
    if address and network.needs_naming(call.parameters["host"], address):
        yield call.server, call.tool, None, {**call.parameters, "host": address}
