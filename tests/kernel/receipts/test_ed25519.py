"""Signatures, against another implementation and a known forgery."""

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from chio_sandbox.kernel.receipts.signing import Signer, signature_holds

SEED = bytes(range(32))


@pytest.mark.parametrize("payload", [b"", b"{}", bytes(range(256)) * 300], ids=len)
def test_keys_and_signatures_are_those_that_openssl_makes(payload):
    ours, theirs = Signer(SEED), Ed25519PrivateKey.from_private_bytes(SEED)
    signature = theirs.sign(payload).hex()

    assert (ours.public_key, ours.sign("receipt", payload)) == (theirs.public_key().public_bytes_raw().hex(), signature)
    assert signature_holds("receipt", payload, ours.public_key, signature)
    assert not signature_holds("receipt", payload + b" ", ours.public_key, signature)


def test_the_key_for_which_anyone_can_sign_is_refused():
    neutral_point = "01" + "00" * 31
    assert not signature_holds("token", b"{}", neutral_point, neutral_point + "00" * 32)
