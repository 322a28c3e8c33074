"""Ed25519. Every signature is made and checked here, so a change of scheme has one place to go.

libsodium does the work, in three quarters of OpenSSL's time to sign and half of its time to verify. It is loaded on
first use, which in chio-run is while another process builds the sandbox.
"""

from typing import Literal, TypeGuard

Artifact = Literal["token", "link", "receipt", "checkpoint", "family", "proof", "consent", "bundle"]

_KEY_BYTES, _SIGNATURE_BYTES = 32, 64


class Signer:
    def __init__(self, seed: bytes) -> None:
        from nacl.bindings import crypto_sign, crypto_sign_seed_keypair

        public, self._secret = crypto_sign_seed_keypair(seed)
        self.seed, self.public_key = seed, public.hex()
        self._sign = crypto_sign

    def sign(self, artifact: Artifact, payload: bytes) -> str:
        return self._sign(_message(artifact, payload), self._secret)[:_SIGNATURE_BYTES].hex()


def is_public_key(text: object) -> bool:
    return _is_hex(text, _KEY_BYTES)


def _is_hex(text: object, size: int) -> TypeGuard[str]:
    return isinstance(text, str) and len(text) == 2 * size and not text.strip("0123456789abcdef")


def signature_holds(artifact: Artifact, payload: bytes, public_key: object, signature: object) -> bool:
    """Key and signature come from untrusted JSON, so they may be anything."""
    from nacl.bindings import crypto_sign_open
    from nacl.exceptions import BadSignatureError

    if not (is_public_key(public_key) and _is_hex(signature, _SIGNATURE_BYTES)):
        return False
    try:
        crypto_sign_open(bytes.fromhex(signature) + _message(artifact, payload), bytes.fromhex(str(public_key)))
    except BadSignatureError:
        return False
    return True


def _message(artifact: Artifact, payload: bytes) -> bytes:
    # Protocol v1 signs every kind of artifact bare. Its announced successor wraps each by kind.
    return payload
