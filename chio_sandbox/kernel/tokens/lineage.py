"""A token with all its ancestors, verified once, since none of them ever changes."""

from collections.abc import Callable, Container
from itertools import pairwise

from msgspec import Struct

from chio_sandbox.errors import AuthorityError, FormatError
from chio_sandbox.kernel import fleet
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens import token_format
from chio_sandbox.kernel.tokens.token_format import Token


class Verified(Struct, frozen=True):
    wire: Json
    token: Token
    scope: Scope


Lineage = tuple[Verified, ...]  # the root comes first, and the presented token last


def verify(wire: Json, trusted_issuers: Container[str], registered: Callable[[str], Json | None]) -> Lineage:
    """Raises AuthorityError. Only a registered token has its counts and its share on record."""
    presented = _verified(wire, trusted_issuers)
    ancestors = []
    for link in presented.token.delegation_chain:
        parent = registered(str(link.get("capability_id")))
        if parent is None:
            raise AuthorityError("the grant's chain names a parent that this kernel has no record of")
        ancestors.append(_verified(parent, trusted_issuers))
    lineage = (*ancestors, presented)
    if defect := _root_defect(lineage[0]) or _chain_defect(lineage):
        raise AuthorityError(defect)
    if (registered(presented.token.id) or {}).get("signature") != presented.token.signature:
        raise AuthorityError("this kernel has no record of the grant")
    return lineage


def _verified(wire: Json, trusted_issuers: Container[str]) -> Verified:
    try:
        token = token_format.decode(wire)
    except FormatError as error:
        raise AuthorityError(f"the grant is malformed: {error}") from None
    if token.issuer not in trusted_issuers:
        raise AuthorityError("the grant's issuer is not trusted")
    if not token_format.signature_valid(wire):
        raise AuthorityError("the grant's signature does not hold")
    if token.caveats or token.scope_attenuations:
        raise AuthorityError("the grant has caveats or attenuation steps, which this kernel does not enforce")
    return Verified(wire, token, Scope(token.scope))


def _root_defect(root: Verified) -> str | None:
    token, budget = root.token, root.token.aggregate_invocation_budget
    if token.delegation_chain or token.attenuation_proof is not None or token.budget_share_bps is not None:
        return "the grant's chain does not start at a root grant"
    if budget is None:
        return None
    from chio_sandbox.kernel.tokens import families

    if budget.scope == families.FAMILY:
        return None if families.is_bound_to(root.wire) else "the grant's call budget is not bound to its root"
    if budget.root_binding is not None or any("delegate" in grant.operations for grant in token.scope.grants):
        return "the grant's call budget would not hold for its children"
    return None


def _chain_defect(lineage: Lineage) -> str | None:
    token = lineage[-1].token
    if not token_format.chain_shape_valid(token, must_join=not fleet.is_shared(token.id)):
        return "a link in the grant's chain is unsigned, or out of order"
    if len({each.token.id for each in lineage}) < len(lineage):
        return "the grant's chain repeats an id"
    return next(filter(None, (_step_defect(parent, child) for parent, child in pairwise(lineage))), None)


def _step_defect(parent: Verified, child: Verified) -> str | None:
    from chio_sandbox.kernel.tokens import attenuation

    wider, narrower = parent.token, child.token
    links = narrower.delegation_chain
    # In a shared ledger any joined machine may issue a child, and vouches for the key that acted for the subject.
    is_shared = fleet.is_shared(wider.id)
    is_kin = is_shared == fleet.is_shared(narrower.id) and (is_shared or narrower.issuer == wider.issuer)
    if not links or links[:-1] != wider.delegation_chain or not is_kin:
        return "the grant does not descend from the parent that it names"
    if not wider.issued_at <= narrower.issued_at < narrower.expires_at <= wider.expires_at:
        return "the grant's lifetime is not within its parent's"
    if narrower.share_bps > wider.share_bps:
        return "the grant's share is larger than its parent's"
    if narrower.aggregate_invocation_budget != wider.aggregate_invocation_budget:
        return "the grant does not share its parent's call budget"
    if not set(child.scope.openings) <= set(parent.scope.openings):
        return "the grant opens a credential file that its parent does not"
    if not set(child.scope.rules) >= set(parent.scope.rules):
        return "the grant drops a rule of its parent's"
    proof = attenuation.proof(parent.wire, child.wire["scope"])
    if proof is None or proof != narrower.attenuation_proof:
        return "the grant is not within what its parent may delegate"
    acting = links[-1]["delegator"] if is_shared else None
    if {**attenuation.link_body(parent.wire, child.wire, acting), "signature": links[-1]["signature"]} != links[-1]:
        return "the parent's subject did not sign for this grant"
    return None
