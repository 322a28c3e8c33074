"""The patterns of rules. Matching is linear: a cloned repository's rules must not be able to hang the broker."""

import re
from collections.abc import Iterator

from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths

Pattern = list[re.Pattern[str] | None]  # one for each segment, and None for `**`

MAX_ALTERNATIVES = 256
CLASS = r"\[[!^]?+[^/][^\]/]*+\]"

_TOKEN = rf"(?s){CLASS}|."
_SPECIAL = r"[*?\[{]"


def is_pattern(path: str) -> bool:
    return "*" in path or "?" in path or "[" in path or "{" in path


def fixed_dir(pattern: str) -> str:
    """The literal directory prefix of the pattern, which holds all its matches."""
    return paths.split(re.split(_SPECIAL, pattern, maxsplit=1)[0])[0]


def alternatives(pattern: str) -> list[str]:
    """Expand each `{a,b}` in the pattern. Braces without a comma are literal."""
    done, pending = [], [pattern]
    while pending:
        text = pending.pop(0)
        if choices := _first_choices(text):
            pending += choices
        else:
            done.append(text)
        if len(done) + len(pending) > MAX_ALTERNATIVES:
            raise InputError(f"its braces stand for more than {MAX_ALTERNATIVES} paths", "use * for some of them")
    return done


def compiled(pattern: str) -> Pattern:
    return [None if segment == "**" else _segment(segment) for segment in segments(pattern)]


def segments(path: str) -> list[str]:
    return path.split("/")[1:]


def matches_start(pattern: Pattern, names: list[str]) -> bool:
    """Whether it matches the path or a directory above it."""
    return bool(_ends_of_matches(pattern, names))


def matches_whole(pattern: Pattern, names: list[str]) -> bool:
    return len(names) in _ends_of_matches(pattern, names)


def remainders(pattern: str, directory: str) -> Iterator[str]:
    """Yield the rest of the pattern that a path under `directory` must match. "" means that every path matches."""
    written, parts, names = segments(pattern), compiled(pattern), segments(directory)
    if matches_start(parts, names):
        yield ""
        return
    for at in range(1, len(parts)):
        if matches_whole(parts[:at], names):
            yield "/" + "/".join(written[at - 1 if parts[at - 1] is None else at :])


def _first_choices(text: str) -> list[str]:
    opened: list[list[int]] = []  # for each open brace, where it and its commas are
    for token in re.finditer(_TOKEN, text) if "{" in text else ():
        if token[0] == "{":
            opened.append([token.start()])
        elif token[0] == "," and opened:
            opened[-1].append(token.start())
        elif token[0] == "}" and opened and len(marks := opened.pop()) > 1:
            choices = (text[start + 1 : end] for start, end in zip(marks, [*marks[1:], token.start()], strict=True))
            return [text[: marks[0]] + choice + text[token.end() :] for choice in choices]
    return []


def _segment(segment: str) -> re.Pattern[str]:
    pieces = [""]
    for token in re.findall(_TOKEN, segment):
        if token == "*":
            pieces.append("")
        elif len(token) > 1:  # directories such as [id] are common, so brackets also stand for themselves
            pieces[-1] += f"(?>{re.escape(token)}|{_class(token[1:-1])})"
        else:
            pieces[-1] += "." if token == "?" else re.escape(token)
    first, *later = pieces
    middle = "".join(f"(?>.*?{piece})" for piece in later[:-1])
    return re.compile(first + middle + (f".*{later[-1]}" if later else ""), re.DOTALL)


def _class(inside: str) -> str:
    is_negated = inside[0] in "!^"
    ranges = ((low, high or low) for low, high in re.findall(r"(?s)(.)(?:-(.))?", inside[is_negated:]))
    members = "".join(f"{re.escape(min(ends))}-{re.escape(max(ends))}" for ends in ranges)
    return f"[{'^' * is_negated}{members}]"


def _ends_of_matches(pattern: Pattern, names: list[str]) -> set[int]:
    reached = {0}
    for part in pattern:
        if part is None:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and part.fullmatch(names[at])}
        if not reached:
            break
    return reached
