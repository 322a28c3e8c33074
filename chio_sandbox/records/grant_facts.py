"""A grant and what has become of it, as data and as lines for people."""

import math
import os
import time
from collections.abc import Iterator

from chio_sandbox.ids import shortened
from chio_sandbox.kernel import budget, budget_shares, fleet, money, paths
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens import grant_rules, issuing, rights
from chio_sandbox.kernel.tokens.lineage import Lineage
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.store.store import Store
from chio_sandbox.text import plural, shown

_BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
_ORDER = ("read", "write", "invoke", "connect", rights.DELEGATE)


def of(store: Store, lineage: Lineage) -> Json:
    grant, token, ledger = lineage[-1], lineage[-1].token, store.ledger()
    calls = issuing.max_calls_of(grant)
    is_own_cap = any(permit.max_calls is not None for permit in grant.scope.permits)
    counter = budget.calls_counter(token.id, calls or 0) if is_own_cap else budget.family_counter(lineage[0].token.id)
    is_revoked = bool(store.registry.revoked([each.token.id for each in lineage]))
    shared = stored_grants.membership(store, token.id)
    issuers = [shared.machines.machine(each.token.issuer) for each in lineage] if shared else []
    is_revoked = is_revoked or any(each and each.removed_at is not None for each in issuers)
    facts, status = (
        stated(lineage),
        "revoked" if is_revoked else "live" if time.time() < token.expires_at else "expired",
    )
    if facts["added_to"] and status == "live":
        status = "used" if calls and ledger.used(counter) else status if store.is_live(facts["added_to"]) else "ended"
    return facts | {
        "agent": stored_grants.holder(store, token.id, token.subject),
        "issued_on": issuers[-1].name if issuers and issuers[-1] else None,
        "spent": money.as_text(ledger.used(budget_shares.counter(token.id))),
        "reserved": money.as_text(budget_shares.BudgetTree(ledger, int(time.time())).reserved_below(lineage)),
        "calls_used": None if calls is None else ledger.used(counter),
        "status": status,
    }


def stated(lineage: Lineage) -> Json:
    """What the tokens alone say."""
    grant, token = lineage[-1], lineage[-1].token
    place = {name: paths.from_wire(text) for name, text in issuing.place_of(grant).items()}
    cents, rules = issuing.budget_cents_of(grant), grant.scope.rules
    return {
        "id": token.id,
        "subject": token.subject,
        "parent": lineage[-2].token.id if lineage[1:] else None,
        "depth": len(lineage) - 1,
        "computer": place.get("computer"),
        "fork": place.get("fork"),
        "fleet": fleet.holds_anywhere(grant.wire),
        "added_to": place.get("run"),
        "resources": {name: sorted(ops, key=_ORDER.index) for name, ops in rights.of_scope(grant.scope).items()},
        "rules": [rule.record() for rule in rules],
        "opens": {each.path: sorted(each.operations) for each in grant.scope.openings if grant.scope.covers(each.path)},
        "budget": None if cents is None else money.as_text(cents * money.PER_CENT),
        "max_calls": issuing.max_calls_of(grant),
        "share_bps": token.budget_share_bps,
        "requires_proof": any(permit.needs_proof for permit in grant.scope.permits),
        "issued_at": token.issued_at,
        "expires_at": token.expires_at,
    }


def rows(facts: Json) -> Iterator[tuple[str, list[str]]]:
    width = max((18, *map(len, facts["resources"])))
    computer = os.path.basename(place_in_words(facts))
    signer = shown(facts.get("issued_on") or "your kernel")
    yield "grant", [f"{shortened(facts['id'])}, signed by {signer}" if facts["id"] else "a new one for each run"]
    yield "from", [shortened(facts["parent"])] if facts["parent"] else []
    yield "to", [f"{facts['agent'] or 'an agent with no key here'}, {short_identity(facts['subject'])}"]
    yield "on", [computer + (f", fork {facts['fork']}" if facts["fork"] else "")]
    yield "added to", [f"run {facts['added_to']}"] if facts["added_to"] else []
    yield "allows", [f"{name:{width}} {', '.join(ops)}" for name, ops in facts["resources"].items()] or ["nothing"]
    yield "opens", [f"{shown(name):{width}} {', '.join(ops)}" for name, ops in facts["opens"].items()]
    yield (
        "rules",
        [shown(grant_rules.describe(rule)) for rule in facts["rules"]],
    )
    if facts["budget"] is not None:
        spent = f"; USD {facts['spent']} spent" if money.from_text(facts["spent"]) else ""
        reserved = f"; USD {facts['reserved']} reserved by shares" if money.from_text(facts["reserved"]) else ""
        yield "budget", [f"USD {facts['budget']}{spent}{reserved}"]
    if facts["max_calls"] is not None:
        yield "calls", [f"at most {facts['max_calls']:,}; {facts['calls_used']:,} used"]
    yield "share", [f"{facts['share_bps']:,} bps"] if facts["share_bps"] else []
    yield "proof", ["each call is signed by the agent's key"] if facts["requires_proof"] else []
    left = facts["expires_at"] - time.time()
    yield "expires", [f"in {in_words(left)}" if left > 0 else f"{in_words(-left)} ago"]
    yield "status", [] if facts["status"] in ("live", "expired") else [facts["status"]]


def as_row(facts: Json) -> tuple[str, ...]:
    left = facts["expires_at"] - time.time()
    return (
        "  " * facts["depth"] + shortened(facts["id"]),
        facts["agent"] or "?",
        f"{in_words(left)} left" if facts["status"] == "live" else facts["status"],
        place_in_words(facts) + (f", fork {facts['fork']}" if facts["fork"] else ""),
        " ".join(f"{name}:{','.join(operations)}" for name, operations in facts["resources"].items())
        + "".join(f"; rule {rule['name']}" for rule in facts["rules"])
        + (f"; added to run {facts['added_to']}" if facts["added_to"] else ""),
    )


def place_in_words(facts: Json) -> str:
    if facts["fleet"]:
        return f"any project on {'any joined' if fleet.is_shared(facts['id']) else 'this'} machine"
    return facts["computer"] or "any computer"


def in_words(seconds: float) -> str:
    """Rounded, so that a grant for 20 minutes still says so a moment later."""
    for unit, length, least in (("day", 86400, 2 * 86400 - 1800), ("hour", 3600, 7170), ("minute", 60, 90)):
        if seconds >= least:
            return plural(round(seconds / length), unit)
    return plural(math.ceil(seconds), "second")


def short_identity(public_key: str) -> str:
    """In the key's multibase spelling, as a DID document has it."""
    number, digits = int(f"ed01{public_key}", 16), ""
    while number:
        number, digit = divmod(number, 58)
        digits = _BASE58[digit] + digits
    return f"did:chio:z{digits[:6]}…{digits[-3:]}"
