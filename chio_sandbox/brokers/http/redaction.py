"""Removing credentials from what a server sends back. This stops an echo, not a server that wants to leak."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from chio_sandbox.linux.libc import contains

REDACTED = "[redacted]"
SHORTEST_SECRET = 8  # local servers take keys such as "x" or "none", which any text may hold
_PIECE = 12  # characters of a key that are too many to guess, or to occur by chance
_OF_A_KEY = "[A-Za-z0-9_+/=.%-]"
_KEY_BYTES = b"".join(re.findall(_OF_A_KEY.encode(), bytes(range(128))))
_PUBLIC_START = r"eyJ[\w-]+\.[\w-]+\.|(?:[a-z]{2,8}[0-9]{0,2}[_-]){0,3}"  # a JWT up to its signature, or as in sk-proj-


class Redactor:
    """It finds a secret as it is and in base64, each also with the escapes of JSON and URLs in any mixture."""

    def __init__(self, secrets: Iterable[str]) -> None:
        replacements: dict[str, str] = {}
        self._cut_short: list[tuple[str, re.Pattern[str]]] = []
        for secret in filter(None, secrets):
            self._cut_short += [(anchor, re.compile(pattern)) for anchor, pattern in _cut_short(secret)]
            # As long as what it replaces, so that base64 stays valid.
            replacements |= {form: "X" * len(form) for form in _within_base64(secret) if len(form) >= SHORTEST_SECRET}
            replacements[secret] = REDACTED
        longest_first = sorted(replacements, key=len, reverse=True)
        self._patterns = [(re.compile("".join(map(_spellings, form))), replacements[form]) for form in longest_first]

    def text(self, text: str) -> str:
        for pattern, replacement in self._patterns:
            text = pattern.sub(replacement, text)
        for anchor, pattern in self._cut_short:
            if anchor in text:
                text = pattern.sub(lambda found: "X" * len(found[0]), text)
        return text

    def data(self, data: bytes) -> bytes:
        """`data` is a whole reply or event, so no secret lies across its end."""
        return self.text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.value(item) for item in value]
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        return value


class Mask:
    """Overwrites a secret in a stream of bytes, in every form that `Redactor` finds, and keeps the stream's length.

    What it holds back depends only on the first characters of each form. Holding back just what could become the
    secret would let a worker guess it letter by letter, by watching where a stream pauses.
    """

    def __init__(self, secret: str, *others: str, fields: Iterable[str] = ()) -> None:
        """The secrets are ASCII. The values of JSON's members called `fields` are overwritten too."""
        secrets = (secret, *others)
        encoded = (form for each in secrets for form in _within_base64(each) if len(form) >= SHORTEST_SECRET)
        forms = dict.fromkeys((*secrets, *encoded))
        # Searching for a form's longest run that no encoder escapes is far faster than matching it.
        self._by_anchor: dict[bytes, list[re.Pattern[bytes]]] = {}
        for form in forms:
            anchor = max(re.split("[^A-Za-z0-9]", form), key=len).encode()
            self._by_anchor.setdefault(anchor, []).append(re.compile(f"({''.join(map(_spellings, form))})".encode()))
        self._cut_short: dict[bytes, list[re.Pattern[bytes]]] = {}
        for anchor, pattern in (found for each in secrets for found in _cut_short(each)):
            self._cut_short.setdefault(anchor.encode(), []).append(re.compile(f"({pattern})".encode()))
        starts = [form[0] + f"(?:{form[1]}|$)" if form[:2].isalnum() else "" for form in forms]
        letters = re.escape("".join(set("".join(secrets))))
        unfinished = [rf"(?:{'|'.join(starts)})[\w+/%\\{letters}-]*"]
        self.longest = max(sum(1 if each.isalnum() else len("\\u0000") for each in form) for form in forms)
        for field in fields:
            self._by_anchor[f'"{field}"'.encode()] = [re.compile(rf'"{field}": ?"([^"]{{1,200}})"'.encode())]
            unfinished.append(rf'"\w*|"{field}"(?:: ?(?:"[^"]*)?)?')
            self.longest = max(self.longest, len(field) + 210)
        self._unfinished = re.compile(rf"(?:{'|'.join(unfinished)})\Z".encode())
        anchors = {*self._by_anchor, *self._cut_short}
        # Each anchor holds one of these, so most of a download is searched for no others.
        self._signs = [each for each in anchors if not any(other in each for other in anchors - {each})]

    def whole(self, data: bytes) -> bytes:
        return _overwritten(_overwritten(data, self._by_anchor), self._cut_short)

    def part(self, data: bytes) -> tuple[bytes, bytes]:
        """What may pass now, and the rest, which belongs before the next part, or else goes through `whole`."""
        is_suspect = any(contains(data, sign) for sign in self._signs)
        data = _overwritten(data, self._by_anchor) if is_suspect else data
        cut, earliest = len(data), max(len(data) - self.longest, 0)
        if rest := self._unfinished.search(data, earliest):  # held with its whole word, which may be a cut-short echo
            cut = earliest + len(data[earliest : rest.start()].rstrip(_KEY_BYTES))
        return _overwritten(data[:cut], self._cut_short) if is_suspect else data[:cut], data[cut:]


def _overwritten(data: bytes, by_anchor: dict[bytes, list[re.Pattern[bytes]]]) -> bytes:
    for anchor, patterns in by_anchor.items():
        for pattern in patterns if contains(data, anchor) else ():
            data = pattern.sub(_crossed_out, data)
    return data


def _crossed_out(found: re.Match[bytes]) -> bytes:
    return (
        found.string[found.start() : found.start(1)] + b"X" * len(found[1]) + found.string[found.end(1) : found.end()]
    )


class SplitSecret:
    """A secret that is spread over the pieces of a stream: once its first half has passed, the rest doesn't.

    Acting on less would let a worker guess it letter by letter, by having a model repeat its guesses.
    """

    def __init__(self, secret: str) -> None:
        half = max(len(secret) // 2, SHORTEST_SECRET)
        self._first, self._second = secret[:half], secret[half:]
        self._recent = ""
        self._expected = ""

    def redact(self, piece: str) -> str:
        if not self._first:
            return piece
        text, at = self._recent + piece, len(self._recent)  # nothing is recent while something is expected
        kept: list[str] = []
        searched = 0
        while True:
            if self._expected:
                met = len(os.path.commonprefix([text[at : at + len(self._expected)], self._expected]))  # noqa: RUF071
                searched = at = at + met
                self._expected = self._expected[met:] if at == len(text) else ""
            if (start := text.find(self._first, searched)) < 0:
                self._recent = text[max(searched, len(text) + 1 - len(self._first)) :]
                return "".join([*kept, text[at:]])
            kept += [text[at:start], REDACTED]
            searched = at = start + len(self._first)
            self._expected = self._second


def _cut_short(secret: str) -> Iterator[tuple[str, str]]:
    """For an echo of only a key's start or end: a text to look for first, and a pattern.

    It is known by one fixed piece. What adjoins that goes too, right or wrong, so a worker learns nothing by guessing.
    """
    public = re.match(_PUBLIC_START, secret)
    own = secret[public.end() if public else 0 :]
    if len(own) > _PIECE and re.fullmatch(f"(?!/){_OF_A_KEY}+", secret) and re.search("[0-9A-Z]", own):
        more = f"{_OF_A_KEY}{{0,{(len(own) - _PIECE) * 4 // 3 + 1}}}"  # enough for base64
        starts = dict.fromkeys((own[:_PIECE], *_within_base64(own[:_PIECE])))
        for before, piece, after in (*(("", start, more) for start in starts), (more, own[-_PIECE:], "")):
            yield max(re.split("[^A-Za-z0-9]", piece), key=len), before + "".join(map(_spellings, piece)) + after


def _spellings(character: str) -> str:
    """A pattern for one character. No encoder escapes an ASCII letter or digit."""
    if character.isascii() and character.isalnum():
        return character
    in_json = json.dumps(character)[1:-1] if ord(character) > 0xFFFF else f"\\u{ord(character):04x}"
    in_url = "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogateescape"))
    short = "+" if character == " " else json.dumps(character)[1:-1]
    plain = "|".join(map(re.escape, dict.fromkeys((short, f"\\{character}", character))))
    return f"(?:(?i:{re.escape(in_json)}|{in_url})|{plain})"


def _within_base64(secret: str) -> Iterator[str]:
    """The characters that depend on the secret alone, for each of the three places where it can start."""
    raw = secret.encode(errors="surrogateescape")
    for lead, skipped in enumerate((0, 2, 3)):
        encoded = base64.b64encode(bytes(lead) + raw).decode()[skipped : (lead + len(raw)) * 4 // 3]
        yield from (encoded, encoded.replace("+", "-").replace("/", "_"))
