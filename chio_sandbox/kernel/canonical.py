"""Canonical JSON (RFC 8785, with exact 64-bit integers) and the hash that goes with it."""

import hashlib
import json
import math
from typing import Any

import msgspec

from chio_sandbox.kernel.errors import FormatError

Json = dict[str, Any]

MAX_DEPTH = 64
_INTEGERS = range(-(2**63), 2**64)

# Equal to `canonical` for values with ASCII member names and no floats, and many times faster.
# That holds for all that we sign; what we are asked to verify goes through `canonical`.
canonical_plain = msgspec.json.Encoder(order="sorted").encode


def sha256_hex(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: Any) -> bytes:
    try:
        if _is_plain(value, 0):
            return canonical_plain(value)
        return _render(value).encode()
    except UnicodeEncodeError:
        raise FormatError("a string holds a lone surrogate") from None


def parse(text: bytes | str) -> Any:
    """Read JSON, refusing whatever two parsers could read differently."""
    try:
        return _DECODER.decode(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"not valid JSON ({error})") from None


def _is_plain(value: Any, depth: int) -> bool:
    if depth > MAX_DEPTH:
        raise FormatError(f"nested more than {MAX_DEPTH} levels deep")
    # Lists, not generators: the depth of every branch must be checked.
    if isinstance(value, dict):
        members = [isinstance(item, str) or _is_plain(item, depth + 1) for item in value.values()]
        return all(members) and "".join(value).isascii()
    if isinstance(value, list):
        items = [_is_plain(item, depth + 1) for item in value]
        return all(items)
    return value is None or isinstance(value, str) or (isinstance(value, int) and value in _INTEGERS)


def _render(value: Any) -> str:
    if isinstance(value, dict):
        names = sorted(value, key=lambda name: name.encode("utf-16-be"))
        return "{" + ",".join(f"{_render(name)}:{_render(value[name])}" for name in names) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_render, value)) + "]"
    if isinstance(value, float):
        return _render_float(value)
    if isinstance(value, int) and value not in _INTEGERS:
        raise FormatError("an integer does not fit in 64 bits")
    return json.dumps(value, ensure_ascii=False)


def _render_float(number: float) -> str:
    """ECMAScript's Number::toString, from the shortest digits that Python's repr finds."""
    if not math.isfinite(number):
        raise FormatError("NaN and infinities have no JSON form")
    if number == 0:
        return "0"
    mantissa, _, exponent = repr(abs(number)).partition("e")
    whole, _, fraction = mantissa.partition(".")
    significant = (whole + fraction).lstrip("0")
    point = len(significant) - len(fraction) + int(exponent or 0)
    digits = significant.rstrip("0")
    if len(digits) <= point <= 21:
        text = digits.ljust(point, "0")
    elif 0 < point <= 21:
        text = f"{digits[:point]}.{digits[point:]}"
    elif -6 < point <= 0:
        text = "0." + "0" * -point + digits
    else:
        text = f"{digits[0]}.{digits[1:]}".rstrip(".") + f"e{point - 1:+d}"
    return "-" + text if number < 0 else text


def _unique_members(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) != len(pairs):
        raise ValueError("a member name is repeated")
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_members, parse_constant=_refuse_constant)
