"""Capability tokens: their shape, and the checks that need no state."""

from itertools import pairwise
from typing import Annotated, Any, Literal

import msgspec

from chio_sandbox.errors import FormatError
from chio_sandbox.kernel.receipts.canonical import Json, canonical
from chio_sandbox.kernel.receipts.signing import Signer, signature_holds

SCHEMA = "chio.capability.v1"
MAX_TOKEN_BYTES = 1 << 20
MAX_DELEGATION_DEPTH = 16
MAX_ID_BYTES = 256
WHOLE_SHARE = 10_000

_Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
_Time = Annotated[int, msgspec.Meta(ge=0)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
_Operation = Literal["invoke", "read_result", "read", "subscribe", "get", "delegate"]


class _Closed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An unknown member might be a restriction, so it is never ignored."""


class Constraint(_Closed, frozen=True):
    type: str
    value: Any = None


class Money(_Closed, frozen=True):
    units: Annotated[int, msgspec.Meta(ge=0)]
    currency: str


class ToolGrant(_Closed, frozen=True):
    server_id: str
    tool_name: str
    operations: tuple[_Operation, ...]
    constraints: tuple[Constraint, ...] = ()
    max_invocations: _Count | None = None
    max_cost_per_invocation: Money | None = None
    max_total_cost: Money | None = None
    dpop_required: bool = False


class TokenScope(_Closed, frozen=True):
    grants: tuple[ToolGrant, ...] = ()
    resource_grants: tuple[Json, ...] = ()
    prompt_grants: tuple[Json, ...] = ()


class CallBudget(_Closed, frozen=True):
    scope: Literal["capability", "delegation_family"]
    max_invocations: _Count
    root_binding: Json | None = None


class Token(_Closed, frozen=True):
    id: Annotated[str, msgspec.Meta(min_length=1)]
    issuer: _Key
    subject: _Key
    scope: TokenScope
    issued_at: _Time
    expires_at: _Time
    signature: str
    schema: Literal["chio.capability.v1"] = "chio.capability.v1"
    delegation_chain: Annotated[tuple[Json, ...], msgspec.Meta(max_length=MAX_DELEGATION_DEPTH)] = ()
    attenuation_proof: Json | None = None
    scope_attenuations: tuple[Json, ...] = ()
    budget_share_bps: Annotated[int, msgspec.Meta(ge=0, le=WHOLE_SHARE)] | None = None
    aggregate_invocation_budget: CallBudget | None = None
    caveats: tuple[Any, ...] = ()
    algorithm: str | None = None

    @property
    def share_bps(self) -> int:
        return WHOLE_SHARE if self.budget_share_bps is None else self.budget_share_bps


def decode(wire: Json) -> Token:
    """Check the shape only. The result is unverified."""
    if len(canonical(wire)) > MAX_TOKEN_BYTES:
        raise FormatError(f"the token is larger than {MAX_TOKEN_BYTES >> 20} MiB")
    try:
        token = msgspec.convert(wire, Token)
    except msgspec.ValidationError as error:
        # The message quotes the token, and goes into every deny receipt.
        raise FormatError(ascii(str(error)[:200])[1:-1]) from None
    if len(token.id.encode()) > MAX_ID_BYTES:
        raise FormatError(f"the token's id is longer than {MAX_ID_BYTES} bytes")
    return token


def sign(body: Json, issuer: Signer) -> Json:
    return {**body, "signature": issuer.sign("token", _signed_bytes(body))}


def signature_valid(wire: Json) -> bool:
    return signature_holds("token", _signed_bytes(wire), wire.get("issuer"), wire.get("signature"))


def time_status(token: Token, now: float) -> Literal["valid", "not_yet_valid", "expired"]:
    if now < token.issued_at:
        return "not_yet_valid"
    return "valid" if now < token.expires_at else "expired"


def chain_shape_valid(token: Token, max_depth: int = MAX_DELEGATION_DEPTH, must_join: bool = True) -> bool:
    """Whether the links are signed, joined and in time order. It says nothing of what they delegate."""
    links = token.delegation_chain
    return (
        len(links) <= max_depth
        and all(_link_signed(link) for link in links)
        and all(
            (earlier.get("delegatee") == later["delegator"] or not must_join)
            and earlier["timestamp"] <= later["timestamp"]
            for earlier, later in pairwise(links)
        )
    )


def _link_signed(link: Json) -> bool:
    body = {name: value for name, value in link.items() if name != "signature"}
    return isinstance(link.get("timestamp"), int) and signature_holds(
        "link", canonical(body), link.get("delegator"), link.get("signature")
    )


def _signed_bytes(wire: Json) -> bytes:
    body = {name: value for name, value in wire.items() if name not in ("signature", "algorithm")}
    return canonical({"schema": SCHEMA, **body})
