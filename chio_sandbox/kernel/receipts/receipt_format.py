"""One receipt: how it is signed, and how it is checked."""

from collections.abc import Callable, Collection
from typing import Any

from msgspec import Struct

from chio_sandbox.kernel.receipts.canonical import Json, canonical, sha256_hex
from chio_sandbox.kernel.receipts.signing import Signer, signature_holds

# Members that are the same in all our receipts. A receipt precedes its effect, so there is no output to hash.
CONSTANT_MEMBERS: Json = {
    "receipt_kind": "mediated_decision",
    "boundary_class": "prevent",
    "trust_level": "mediated",
    "tool_origin": "caller_executed",
    "redaction_mode": "none",
    "content_hash": sha256_hex(b"null"),
}

_OBSERVATIONS = (
    ("trace_observation", "detect_only", "verified"),
    ("advisory_evaluation", "advisory_only", "advisory"),
)
_RESULTS = {"allow": "Authorized", "deny": "Denied", "cancelled": "Cancelled", "incomplete": "Incomplete"}


class ReceiptReport(Struct, frozen=True):
    receipt_id_valid: bool
    parameter_hash_valid: bool
    signature_valid: bool
    signer_trusted: bool
    signer_key_hex: object
    decision: str
    result: str

    @property
    def ok(self) -> bool:
        return self.receipt_id_valid and self.parameter_hash_valid and self.signature_valid and self.signer_trusted


def sign(body: Json, signer: Signer, encode: Callable[[Json], bytes] = canonical) -> bytes:
    """The whole receipt in canonical form. `encode` may be a faster equal of `canonical`."""
    encoded = encode(body)
    receipt_id = sha256_hex(encoded)
    signature = signer.sign("receipt", _signed_bytes(receipt_id, encoded))
    return encode({**body, "id": receipt_id, "signature": signature})


def inspect(receipt: Json, trusted_keys: Collection[str], encode: Callable[[Any], bytes] = canonical) -> ReceiptReport:
    body = encode({k: v for k, v in receipt.items() if k not in ("id", "signature", "algorithm")})
    receipt_id = sha256_hex(body)
    id_valid = receipt.get("id") == receipt_id
    key = receipt.get("kernel_key")
    action, decision = receipt.get("action"), receipt.get("decision")
    verdict = str(decision.get("verdict")) if isinstance(decision, dict) else "none"
    return ReceiptReport(
        receipt_id_valid=id_valid,
        parameter_hash_valid=isinstance(action, dict)
        and action.get("parameter_hash") == sha256_hex(encode(action.get("parameters"))),
        signature_valid=id_valid
        and _is_coherent(receipt, verdict)
        and signature_holds("receipt", _signed_bytes(receipt_id, body), key, receipt.get("signature")),
        signer_trusted=isinstance(key, str) and key in trusted_keys,
        signer_key_hex=key,
        decision=verdict,
        result=_result(receipt.get("receipt_kind"), verdict),
    )


def _signed_bytes(receipt_id: str, body: bytes) -> bytes:
    return b'{"body":%b,"id":"%b"}' % (body, receipt_id.encode())


def _is_coherent(receipt: Json, verdict: str) -> bool:
    """Only a mediated receipt decides, and only the other kinds observe."""
    row = (receipt.get("receipt_kind"), receipt.get("boundary_class"), receipt.get("trust_level"))
    if row == ("mediated_decision", "prevent", "mediated"):
        return verdict in _RESULTS and "observation_outcome" not in receipt
    return (
        row in _OBSERVATIONS
        and "decision" not in receipt
        and receipt.get("observation_outcome") in ("observed", "evaluated", "dropped")
    )


def _result(kind: object, verdict: str) -> str:
    if kind == "trace_observation":
        return "Observed"
    return "Advisory" if kind == "advisory_evaluation" else _RESULTS.get(verdict, "Invalid")
