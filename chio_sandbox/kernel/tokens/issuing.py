"""Making tokens: a root, or a child that has no more than its parent."""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct, to_builtins

from chio_sandbox.errors import DelegationError, FormatError, ShareError
from chio_sandbox.kernel import budget_shares, fleet, money
from chio_sandbox.kernel.interfaces import Balances, Registry
from chio_sandbox.kernel.receipts.canonical import Json, canonical
from chio_sandbox.kernel.receipts.signing import Signer
from chio_sandbox.kernel.tokens import grant_rules, rights, token_format
from chio_sandbox.kernel.tokens.lineage import Lineage, Verified
from chio_sandbox.kernel.tokens.rights import Right, Rights


class Terms(Struct, frozen=True):
    """What a new token is to say. What a child leaves out is its parent's."""

    id: str
    subject: str
    rights: Rights
    lifetime: float | None = None
    max_calls: int | None = None
    budget_cents: int | None = None
    share_bps: int | None = None
    needs_proof: bool = False
    rules: tuple[grant_rules.Rule, ...] = ()  # a child has its parent's as well
    openings: tuple[grant_rules.Opening, ...] = ()  # ignored for a child


def issue_root(issuer: Signer, terms: Terms, place: Mapping[str, str], now: int) -> Json:
    """`place` is what a launch under the token, or under any child, must say: the computer, a fork, resources."""
    assert terms.lifetime is not None
    wanted = list(rights.each(terms.rights))
    launch = _tool_grant(_launching(wanted), terms.needs_proof, cents=terms.budget_cents)
    _constrain(launch, ({"type": "custom", "value": [name, text]} for name, text in place.items()))
    _constrain(launch, grant_rules.constraints(terms.rules, terms.openings))
    grants = [launch, *(_tool_grant(right, terms.needs_proof, cents=terms.budget_cents) for right in wanted)]
    body = _body(issuer, terms, grants, now, now + math.ceil(terms.lifetime))
    if terms.max_calls is not None:
        from chio_sandbox.kernel.tokens import families

        alone = {"scope": "capability", "max_invocations": terms.max_calls}
        shared = "delegate" in launch["operations"]
        body["aggregate_invocation_budget"] = families.budget_for(body, terms.max_calls, issuer) if shared else alone
    return token_format.sign(body, issuer)


def issue_child(
    issuer: Signer, delegator: Signer, lineage: Lineage, terms: Terms, registry: Registry, ledger: Balances, now: int
) -> Json:
    """Raises DelegationError. Call it within the store's `register_child`, or siblings could race for a share."""
    from chio_sandbox.kernel.tokens import attenuation

    parent = lineage[-1]
    if delegator.public_key != parent.token.subject and not fleet.is_shared(parent.token.id):
        raise DelegationError("only the agent that holds a grant can delegate it")
    if registry.revoked([each.token.id for each in lineage]):
        raise DelegationError("the grant has been revoked, so it can't be delegated", "issue a new one")
    if now < parent.token.issued_at:
        raise DelegationError(
            "the grant is not valid yet, so it can't be delegated", "set the clock if it is behind, or issue a new one"
        )
    if now >= parent.token.expires_at:
        raise DelegationError("the grant has expired, so it can't be delegated", "issue a new one")
    if not any(permit.is_delegable for permit in parent.scope.permits):
        raise DelegationError("the grant does not allow delegation", "issue it as delegable (--delegable)")
    wanted = list(rights.each(terms.rights))
    grants = [_narrowed(right, parent, terms) for right in (_launching(wanted), *wanted)]
    _constrain(grants[0], grant_rules.constraints([rule for rule in terms.rules if rule not in parent.scope.rules], ()))
    _require_caps_within(parent, terms)
    share = terms.share_bps or 0  # a token with no share would count as the whole, and leave no room for a sibling
    free = parent.token.share_bps - sum(each["budget_share_bps"] for each in ledger.sharers(parent.token.id, now))
    if share > free:
        raise ShareError(
            f"a share of {share:,} bps does not fit: of the parent's {parent.token.share_bps:,}, its children "
            f"leave {free:,}",
            "ask for less, or revoke one of them",
        )
    end = min(parent.token.expires_at, now + math.ceil(terms.lifetime) if terms.lifetime else parent.token.expires_at)
    body = _body(issuer, terms, grants, now, end)
    body |= {"budget_share_bps": share, "attenuation_proof": attenuation.proof(parent.wire, body["scope"])}
    reserved = budget_shares.worth([*(each.wire for each in lineage), body])
    if reserved and reserved > (left := budget_shares.BudgetTree(ledger, now).balance(lineage).left):
        raise ShareError(
            f"a share of {share:,} bps would reserve USD {money.as_text(reserved)}, and only {money.as_text(left)} "
            "of the parent's budget is not spent, held or reserved",
            "ask for a smaller share or --budget",
        )
    if "aggregate_invocation_budget" in parent.wire:
        body["aggregate_invocation_budget"] = parent.wire["aggregate_invocation_budget"]
    link = attenuation.link_body(parent.wire, body, delegator.public_key)
    link["signature"] = delegator.sign("link", canonical(link))
    child = token_format.sign({**body, "delegation_chain": [*parent.token.delegation_chain, link]}, issuer)
    try:
        token_format.decode(child)
    except FormatError:
        raise DelegationError(
            f"a chain is at most {token_format.MAX_DELEGATION_DEPTH} links long "
            f"and {token_format.MAX_TOKEN_BYTES >> 20} MiB large",
            "name fewer resources and rules, or delegate from a grant further up",
        ) from None
    return child


def _constrain(grant: Json, further: Iterable[Json]) -> None:
    if constraints := [*grant.get("constraints", ()), *further]:
        grant["constraints"] = constraints


def _launching(wanted: list[Right]) -> Right:
    return Right("the run", "launch", "process", "launch", any(right.is_delegable for right in wanted))


def _tool_grant(right: Right, needs_proof: bool, calls: int | None = None, cents: int | None = None) -> Json:
    members = {
        "server_id": right.server,
        "tool_name": right.tool,
        "operations": ["invoke", "delegate"] if right.is_delegable else ["invoke"],
        "constraints": right.constraints() or None,
        "max_invocations": None if right.server == "process" else calls,
        "max_total_cost": {"units": cents, "currency": "USD"}
        if cents is not None and right.server in ("models", "process")
        else None,
        "dpop_required": needs_proof or None,
    }
    return {name: value for name, value in members.items() if value is not None}


def _narrowed(right: Right, parent: Verified, terms: Terms) -> Json:
    covering = [
        permit
        for permit in parent.scope.permits
        if (permit.server == "process" if right.server == "process" else right.lies_within(permit))
    ]
    what = f"{right.operation} on {right.resource}"
    if not covering:
        raise DelegationError(f"{what} is outside the parent grant", "a child can only narrow it")
    permit = next((permit for permit in covering if permit.is_delegable), None)
    if permit is None:
        raise DelegationError(
            f"the parent grant has {what} but may not delegate it", "add 'delegate' to its operations"
        )
    cents = terms.budget_cents
    if cents is None and permit.budget is not None:
        cents = permit.budget // money.PER_CENT
        if terms.share_bps:
            cents = cents * min(terms.share_bps, parent.token.share_bps) // max(parent.token.share_bps, 1)
    calls = permit.max_calls if terms.max_calls is None else terms.max_calls
    grant = _tool_grant(right, terms.needs_proof or permit.needs_proof, calls, cents)
    inherited = [to_builtins(each) for each in parent.token.scope.grants[permit.position].constraints]
    if constraints := inherited + [each for each in right.constraints() if each not in inherited]:
        grant["constraints"] = constraints
    return grant


def _require_caps_within(parent: Verified, terms: Terms) -> None:
    calls, cents = max_calls_of(parent), budget_cents_of(parent) or 0
    if calls is not None and (terms.max_calls or 0) > calls:
        raise DelegationError(f"{terms.max_calls} calls are more than the parent grant's {calls}", "ask for fewer")
    if (terms.budget_cents or 0) > cents:
        asked, has = (money.as_text(amount * money.PER_CENT) for amount in (terms.budget_cents or 0, cents))
        raise DelegationError(f"USD {asked} is more than the parent grant's USD {has}", "ask for less")
    if terms.budget_cents is not None and not rights.names_under(terms.rights, "/models"):
        raise DelegationError("a budget bounds only model calls, and no route is passed on", "add one, or leave it out")


def max_calls_of(grant: Verified) -> int | None:
    budget = grant.token.aggregate_invocation_budget
    caps = [budget and budget.max_invocations, *(permit.max_calls for permit in grant.scope.permits)]
    return min((cap for cap in caps if isinstance(cap, int)), default=None)


def budget_cents_of(grant: Verified) -> int | None:
    budgets = (permit.budget for permit in grant.scope.permits if permit.budget is not None)
    return min((budget // money.PER_CENT for budget in budgets), default=None)


def place_of(grant: Verified) -> dict[str, str]:
    return {name: text for permit in grant.scope.permits if permit.server == "process" for name, text in permit.members}


def _body(issuer: Signer, terms: Terms, grants: list[Json], issued_at: int, expires_at: int) -> Json:
    return {
        "schema": token_format.SCHEMA,
        "id": terms.id,
        "issuer": issuer.public_key,
        "subject": terms.subject,
        "scope": {"grants": grants},
        "issued_at": issued_at,
        "expires_at": expires_at,
    }
