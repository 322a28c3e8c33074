"""The spellings of a secret that are found."""

import base64
import json
from urllib.parse import quote, quote_plus

import pytest

from chio_sandbox.brokers.http.redaction import Mask, Redactor, SplitSecret

SECRETS = ["made-up/key+4f9a1c77e2", 'pass "word"\\\n?>~~~', "pässwörd-😀-\udcff"]
each_secret = pytest.mark.parametrize("secret", SECRETS, ids=["key", "quotes", "unicode"])


@each_secret
def test_a_secret_is_found_under_the_escapes_of_json_and_urls(secret):
    raw, in_json = secret.encode(errors="surrogateescape"), json.dumps(secret)[1:-1]
    spellings = [secret, in_json, in_json.replace("/", "\\/").replace("+", "\\u002B"), quote(raw), quote_plus(raw)]
    spellings += [quote(raw, safe="").lower(), json.dumps(secret, ensure_ascii=False)[1:-1]]

    for spelling in spellings:
        assert Redactor([secret]).text(f"<{spelling}>") == "<[redacted]>"


@each_secret
@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("before", [b"", b"a", b"me"])
def test_a_secret_is_found_in_base64_which_stays_valid(secret, encode, before):
    raw = secret.encode(errors="surrogateescape")
    for encoded in (plain := encode(before + raw + b" and more"), plain.replace(b"/", b"\\/")):
        left = base64.urlsafe_b64decode(Redactor([secret]).data(encoded).replace(b"\\/", b"/"))

        assert len(left) == len(before + raw) + 9 and left.endswith(b"and more")
        assert raw[1:5] not in left and raw[-5:-1] not in left


@pytest.mark.parametrize("public", ["", "ghp_", "sk-ant-api03-", "eyJhbGciOiJIUzI1NiJ9.eyJhIjoxfQ."])
def test_an_echo_that_is_cut_short_is_found_and_a_guess_learns_nothing(public):
    own = "q7Lm-2XvB9rT_w4Kd8ZpN3hYc6Fj0GsA5eUu1iOb"
    key, mask, redactor = public + own, Mask(public + own), Redactor([public + own])

    def streamed(data):
        passed = held = b""
        for byte in data:
            piece, held = mask.part(held + bytes([byte]))
            passed += piece
        return passed + mask.whole(held)

    for hide in (mask.whole, redactor.data, streamed):
        for length in (12, 25, 39):
            assert hide(f"bad: {public}{own[:length]}".encode()) == f"bad: {public}{'X' * length}".encode()
        assert hide(f"{public}{own[:13]} ".encode()) == hide(f"{public}{own[:12]}0 ".encode())
        assert hide(unrelated := f"{public}{own[:11]}0 {public}".encode()) == unrelated
    for hide in (mask.whole, redactor.data):
        assert hide(f"ends in {own[-20:]}".encode()) == b"ends in " + b"X" * 20
        assert (encoded := base64.b64encode(f"me:{key}".encode())[:-8])[-16:] not in hide(encoded)


@pytest.mark.parametrize("own", ["q7Lm2XvB9rTw4Kd8ZpN3hYc6Fj0GsA5eUu1g", "q7Lm2XvB9rTw4Kd8ZpN3hYc6Fj0GsghAUu1i"])
def test_holding_back_does_not_split_an_echo_of_the_end_of_a_key(own):
    mask = Mask(f"ghp_{own}")
    passed, held = mask.part(f"ends in {own[-20:]}".encode())
    assert passed + mask.whole(held) == b"ends in " + b"X" * 20


def test_bytes_that_are_not_text_pass_unchanged():
    assert Redactor(SECRETS).data(b"\xff\xc3" + SECRETS[0].encode() + b"\x80") == b"\xff\xc3[redacted]\x80"


def test_a_split_secret_is_cut_short_at_any_size_of_piece_and_a_guess_passes():
    key = SECRETS[0]
    text = f"{key[:9]}? {key}{key} end"
    for size in range(1, len(text) + 1):
        split = SplitSecret(key)
        left = "".join(split.redact(text[at : at + size]) for at in range(0, len(text), size))
        assert (left.startswith(f"{key[:9]}? "), left.endswith("] end"), key[:11] in left) == (True, True, False)
