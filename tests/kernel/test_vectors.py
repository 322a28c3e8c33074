"""Chio's published test vectors, run through our own code."""

import json

import pytest
from msgspec.structs import asdict

from chio_sandbox.kernel.receipts import receipt_format
from chio_sandbox.kernel.receipts.canonical import canonical, parse, sha256_hex
from chio_sandbox.kernel.receipts.signing import Signer, signature_holds
from chio_sandbox.kernel.tokens import token_format
from support.kernel_bench import is_authorized
from support.project import REPOSITORY, missing

DIRECTORY = REPOSITORY.parent / "shared" / "chio-vectors"
if not DIRECTORY.is_dir():
    missing(f"Chio's test vectors are not part of this repository, nor in {DIRECTORY}")

FILES = {path.parent.name: json.loads(path.read_bytes()) for path in DIRECTORY.glob("*/v1.json")}
COVERED = []


def each_case(kind, group="cases"):
    COVERED.extend(FILES[kind][group])
    return pytest.mark.parametrize("case", FILES[kind][group], ids=lambda case: case["id"])


def without(record, *names):
    return {name: value for name, value in record.items() if name not in names}


def check_signature(case, message):
    key, signature = case["public_key_hex"], case["signature_hex"]
    assert signature_holds("token", message, key, signature) == case["expected_verify"]
    if case["expected_verify"]:
        signer = Signer(bytes.fromhex(case.get("signing_key_seed_hex", FILES["signing"]["signing_key_seed_hex"])))
        assert (signer.public_key, signer.sign("token", message)) == (key, signature)


def test_all_99_cases_are_run():
    published = sum(len(value) for file in FILES.values() for value in file.values() if isinstance(value, list))
    assert len(COVERED) == published == 99


@each_case("canonical")
def test_canonical(case):
    assert canonical(parse(case["input_json"])) == case["canonical_json"].encode()


@each_case("hashing")
def test_hashing(case):
    assert sha256_hex(case["input_utf8"].encode()) == case["sha256_hex"]


@each_case("signing", "utf8_cases")
def test_signing_text(case):
    check_signature(case, case["input_utf8"].encode())


@each_case("signing", "json_cases")
def test_signing_json(case):
    message = canonical(parse(case["input_json"]))
    assert message == case["canonical_json"].encode()
    check_signature(case, message)


@each_case("capability")
def test_capability(case):
    wire = case["capability"]
    token = token_format.decode(wire)
    status = token_format.time_status(token, case["verify_at"])
    report = {
        "signature_valid": token_format.signature_valid(wire),
        "delegation_chain_shape_valid": token_format.chain_shape_valid(token),
        "time_status": status,
        "time_valid": status == "valid",
    }
    assert report == case["expected"]
    assert canonical(without(wire, "signature")) == case["capability_body_canonical_json"].encode()
    if "max_delegation_depth" in case:
        report["delegation_chain_shape_valid"] = token_format.chain_shape_valid(token, case["max_delegation_depth"])
        assert report == case.get("expected_with_max_delegation_depth", case["expected"])


@each_case("receipt")
def test_receipt(case):
    receipt = case["receipt"]
    report = receipt_format.inspect(receipt, [])
    echoed = {name: receipt[name] for name in ("receipt_kind", "boundary_class", "trust_level")}
    assert {**asdict(report), **echoed, "ok": report.ok, "authorized": is_authorized(report)} == case["expected"]
    assert canonical(without(receipt, "signature")) == case["receipt_body_canonical_json"].encode()
    if report.signature_valid:
        signer = Signer(bytes.fromhex(FILES["receipt"]["signing_key_seed_hex"]))
        assert receipt_format.sign(without(receipt, "id", "signature"), signer) == canonical(receipt)
        assert receipt_format.inspect(receipt, [signer.public_key]).ok == report.parameter_hash_valid
