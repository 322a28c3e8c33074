"""Taking a route's key out of what its provider sends back."""

import os
import re
from typing import Any

_SHORTEST_SECRET = 8  # local servers take keys such as "x" or "none", which any text may hold
_IN_ITS_PLACE = "[key removed]"
_LABELS = ("id", "role", "type")  # repeated in each delta, and no part of the text


class Scrubber:
    def __init__(self, key: str) -> None:
        self._key = key if len(key) >= _SHORTEST_SECRET else ""
        self._pattern = re.compile("".join(map(_spellings, self._key)).encode())

    def whole(self, data: bytes) -> bytes:
        """`data` is a reply, an event or a header, so the key can't lie across its border."""
        return self._pattern.sub(_IN_ITS_PLACE.encode(), data) if self._key else data

    def for_stream(self) -> "DeltaScrubber":
        return DeltaScrubber(self._key)


class DeltaScrubber:
    """For a key that is spread over the deltas of a stream: once its first half has passed, the rest doesn't.

    Acting on less would let a worker guess the key letter by letter, by having the model repeat its guesses.
    """

    def __init__(self, key: str) -> None:
        half = max(len(key) // 2, _SHORTEST_SECRET)
        self._first, self._second = key[:half], key[half:]
        self._recent = ""
        self._expected = ""

    def clean(self, holder: dict[str, Any], is_delta: bool = False) -> bool:
        """Changes the event in place, and returns whether it had to."""
        changed = False
        for name, value in holder.items() if self._first else ():
            inside = is_delta or name == "delta"
            if inside and isinstance(value, str) and name not in _LABELS:
                holder[name] = self._cleaned(value)
                changed |= holder[name] != value
            elif inside or name == "choices":
                for part in value if isinstance(value, list) else [value]:
                    changed |= isinstance(part, dict) and self.clean(part, inside)
        return changed

    def _cleaned(self, piece: str) -> str:
        kept = ""
        while True:
            expected = len(os.path.commonprefix([piece, self._expected]))  # noqa: RUF071
            if expected == len(piece):
                self._expected = self._expected[expected:]
                return kept
            piece, self._expected = piece[expected:], ""
            text = self._recent + piece
            if (start := text.find(self._first)) < 0:
                self._recent = text[1 - len(self._first) :]
                return kept + piece
            kept += text[len(self._recent) : start] + _IN_ITS_PLACE
            piece, self._recent, self._expected = text[start + len(self._first) :], "", self._second


def _spellings(character: str) -> str:
    """As it is, and as JSON and URLs may escape it."""
    if character.isalnum():
        return character
    return rf"(?:\\?{re.escape(character)}|(?i:\\u00{ord(character):02x}|%{ord(character):02x}))"
