"""What ties a child to its parent: the subset rule, and the proof and link that state it.

Each is a function of the two tokens, so the issuer writes it and the verifier computes it again and compares.
"""

from chio_sandbox.kernel.receipts.canonical import Json, canonical, sha256_hex
from chio_sandbox.kernel.tokens import families


def fits(child: Json, parent: Json) -> bool:
    """Whether one tool grant may be delegated from another."""
    return (
        all(parent[name] in (child[name], "*") for name in ("server_id", "tool_name"))
        and {"delegate", *child["operations"]} <= set(parent["operations"])
        and all(constraint in child.get("constraints", ()) for constraint in parent.get("constraints", ()))
        and (child.get("dpop_required", False) or not parent.get("dpop_required"))
        and all(
            _is_no_higher(child.get(cap), parent.get(cap))
            for cap in ("max_invocations", "max_cost_per_invocation", "max_total_cost")
        )
    )


def proof(parent: Json, scope: Json) -> Json | None:
    """None unless `scope` is a subset of what the parent may delegate."""
    relations = []
    offered = parent["scope"].get("grants", ())
    for index, grant in enumerate(scope.get("grants", ())):
        covering = next((position for position, wider in enumerate(offered) if fits(grant, wider)), None)
        if covering is None:
            return None
        relations.append({"grantKind": "tool", "childIndex": index, "parentIndex": covering, "subset": True})
    if not relations or scope.keys() != {"grants"}:
        return None
    wider, narrower = canonical(parent["scope"]), canonical(scope)
    subset = {
        "normalizedParentScope": wider.decode(),
        "normalizedChildScope": narrower.decode(),
        "subsetRelations": relations,
        **({"aggregateBudget": marker} if (marker := families.marker(parent)) else {}),
    }
    return {
        "parentScopeHash": sha256_hex(wider),
        "childScopeHash": sha256_hex(narrower),
        "normalizedSubsetProof": subset,
    }


def link_body(parent: Json, child: Json, acting: str | None = None) -> Json:
    """What the parent's subject signs, or the key that is `acting` for it on another machine."""
    binding = {
        "capabilityId": child["id"],
        "issuedAt": child["issued_at"],
        "expiresAt": child["expires_at"],
        "attenuationProof": child["attenuation_proof"],
        **({"budgetShareBps": child["budget_share_bps"]} if "budget_share_bps" in child else {}),
    }
    return {
        "capability_id": parent["id"],
        "delegator": acting or parent["subject"],
        "delegatee": child["subject"],
        "timestamp": child["issued_at"],
        "scope_hash": sha256_hex(canonical(parent["scope"])),
        "child_binding": binding,
        **({"aggregate_budget": marker} if (marker := families.marker(parent)) else {}),
    }


def _is_no_higher(cap: Json | int | None, limit: Json | int | None) -> bool:
    if isinstance(cap, dict) and isinstance(limit, dict):
        return bool(cap["currency"] == limit["currency"] and cap["units"] <= limit["units"])
    return limit is None or (isinstance(cap, int) and isinstance(limit, int) and cap <= limit)
