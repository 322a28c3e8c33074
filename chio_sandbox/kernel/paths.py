"""Paths as grants and receipts spell them: absolute, normalised, and split on "/" alone."""

import re
from collections.abc import Container, Iterable, Iterator

WORKSPACE = "/workspace"

# A byte that isn't UTF-8 becomes %80..%FF. A real "%" is escaped only where it would read as an escape.
_NEEDS_ESCAPE = "[\udc80-\udcff]|%(?=25|[89A-F][0-9A-F])"
_ESCAPE = "%(25|[89A-F][0-9A-F])"


def is_under(path: str, prefix: str) -> bool:
    """Whether `path` is `prefix` or lies beneath it, by whole segments."""
    return path.startswith(prefix) and (len(path) == len(prefix) or path[len(prefix)] == "/" or prefix == "/")


def join(directory: str, name: str) -> str:
    return f"/{name}" if directory == "/" else f"{directory}/{name}"


def split(path: str) -> tuple[str, str]:
    directory, _, name = path.rpartition("/")
    return directory or "/", name


def ancestors(path: str) -> Iterator[str]:
    """Every directory above `path`, nearest first."""
    while path != "/":
        path = path.rpartition("/")[0] or "/"
        yield path


def with_ancestors(names: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for name in names:
        while name not in found:
            found.add(name)
            name = split(name)[0]
    return found


def outermost(names: Iterable[str]) -> list[str]:
    """Those that lie under no other, in order."""
    known = set(names)
    return sorted(name for name in known if known.isdisjoint(ancestors(name)))


def is_under_any(path: str, prefixes: Container[str]) -> bool:
    while path not in prefixes:
        if path == "/":
            return False
        path = path.rpartition("/")[0] or "/"
    return True


def overlap(one: str, other: str) -> bool:
    return is_under(one, other) or is_under(other, one)


def rebase(path: str, old: str, new: str) -> str:
    """`path`, which is under `old`, as it would be called under `new`."""
    rest = path[len(old) :].removeprefix("/")
    return join(new, rest) if rest else new


def is_normal(path: str) -> bool:
    """Whether `normalise` would leave the path as it is. Only then does a prefix say where it lies."""
    if path[:1] != "/" or "\0" in path:
        return False
    ended = path + "/"
    return path == "/" or not ("//" in ended or "/./" in ended or "/../" in ended)


def normalise(path: str) -> str | None:
    """Drop empty and "." segments and cancel "..". None if the path is relative or climbs above the root."""
    if not path.startswith("/") or "\0" in path:
        return None
    segments: list[str] = []
    for segment in path.split("/"):
        if segment == "..":
            if not segments:
                return None
            segments.pop()
        elif segment not in ("", "."):
            segments.append(segment)
    return "/" + "/".join(segments)


def to_wire(name: str) -> str:
    """Make a name (with surrogate escapes for bytes that aren't UTF-8) fit for JSON, reversibly."""
    if name.isascii() and "%" not in name:
        return name
    return re.sub(_NEEDS_ESCAPE, lambda match: f"%{ord(match[0]) & 0xFF:02X}", name)


def from_wire(text: str) -> str:
    if "%" not in text:
        return text
    return re.sub(_ESCAPE, lambda match: "%" if match[1] == "25" else chr(0xDC00 + int(match[1], 16)), text)
