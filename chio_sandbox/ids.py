"""Ids as people give them: whole, in part, as they were shown shortened, or as "last"."""

import re
from collections.abc import Sequence

from chio_sandbox.errors import InputError

_LISTED_BY = {"run": "runs", "fork": "forks", "grant": "grants", "consent": "consent list", "waiting call": "approve"}
_KIND = re.compile("[a-z]+-")


def select(known: Sequence[str], asked: str, kind: str) -> str:
    """The one id that `asked` names. `known` is oldest first."""
    matches = matching(known, asked)
    if matches[1:]:
        raise InputError(f"{len(matches)} {kind}s match {asked[:80]!r}", "give more of the id")
    if not matches:
        hint = suggestion(asked, ["last", *known, *map(_distinctive_part, known)]) if known else ""
        raise InputError(f"there is no {kind} {asked[:80]!r}", f"{hint}'chioctl {_LISTED_BY[kind]}' lists them")
    return matches[0]


def is_last(asked: str) -> bool:
    return asked.strip().lower() == "last"


def matching(known: Sequence[str], asked: str) -> list[str]:
    """Ids with dashes begin alike, so their end also names them, as does the start of their distinctive part."""
    asked = asked.strip().lower()
    if asked == "last":
        return list(known[-1:])
    if asked in known:
        return [asked]
    if not asked.strip(".…"):
        return []
    start, *end = re.split(r"…|\.\.\.", asked, maxsplit=1)
    if end:
        return [each for each in known if each.startswith(start) and each.endswith(end[0])]
    return [
        each
        for each in known
        if each.startswith(asked)
        or ("-" in each and (each.endswith(asked) or _distinctive_part(each).startswith(asked)))
    ]


def suggestion(asked: str, known: Sequence[str]) -> str:
    """The start of a remedy, or nothing. Ids have much in common, so only a near miss counts."""
    import difflib

    close = difflib.get_close_matches(asked[:80], known, n=1, cutoff=0.7 if len(asked) <= 8 else 0.9)
    return f"did you mean {close[0]}? " if close else ""


def shortened(whole: str) -> str:
    """Such as cap-01a8…31f2."""
    kind, dash, rest = whole.partition("-") if _KIND.match(whole) else ("", "", whole)
    return whole if len(rest) <= 10 else f"{kind}{dash}{rest[:4]}…{rest[-4:]}"


def _distinctive_part(whole: str) -> str:
    """What follows a kind such as "cap-", or a run's date and time."""
    return whole.partition("-")[2] if _KIND.match(whole) else whole.rpartition("-")[2]
