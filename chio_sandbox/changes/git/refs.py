"""Reading and writing git's refs and reflogs. Git itself is never run: a worker can shape its settings."""

import os
import re
import time
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import Version

STASH = "refs/stash"
MAX_BYTES = 256 << 20  # of a list of refs, or of a reflog
_MAX_VALUE_BYTES = 1024
_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
# These names become paths, so none may lead out of refs/.
_PACKED = re.compile(rb"(?m)^(%b) (refs(?:/[^/.\0- ][^/\0- ]{0,254})+)(?<!\.lock)$\n?(?:\^.*\n?)?" % _ID)
_ENTRY = re.compile(rb"(?m)^(%b) (%b) [^\t\n]*\t?(.*)$" % (_ID, _ID))
_Held = TypeVar("_Held")


class ReflogEntry(NamedTuple):
    old: str
    new: str
    message: str
    line: bytes


class Sides(NamedTuple, Generic[_Held]):
    before: _Held
    after: _Held
    now: _Held


class RefFiles:
    """Refs as loose files and a packed list, with a file for each reflog. `changed` are names in the git directory."""

    def __init__(self, source: Source, top: str, touched: set[str], changed: Iterable[str]) -> None:
        self._source, self._top, self._touched, self._changed = source, top, touched, changed
        self._packed = Sides(*map(packed, self._versions("packed-refs")))

    def names(self) -> set[str]:
        names = {name.removeprefix("logs/") for name in self._changed if re.match(r"(logs/)?(HEAD\Z|refs/)", name)}
        return names.union(name for name, _ in self._packed.before.items() ^ self._packed.after.items())

    def values(self, name: str, added: list[ReflogEntry]) -> Sides[str | None]:
        """`added` is what the source has entered in this ref's log."""
        before, after, now = (each.get(name) for each in self._packed)
        loose_before, loose_after, loose_now = map(loose, self._versions(name))
        now = now if loose_now is None else loose_now
        if f"{self._top}/{name}" not in self._touched:  # a loose ref is then one that the user has made since
            return Sides(before, after, now)
        if f"{self._top}/packed-refs" not in self._touched and before and added:
            before = added[0].old  # the project may have been packed since
        return Sides(
            before if loose_before is None else loose_before, after if loose_after is None else loose_after, now
        )

    def logs(self, name: str) -> Sides[list[ReflogEntry]]:
        return Sides(*(entries_in(text_of(each)) for each in self._versions(f"logs/{name}")))

    def files(self, values: dict[str, str | None], logs: dict[str, list[ReflogEntry]]) -> dict[str, bytes | None]:
        """What to write in the git directory, or with None to delete."""
        files = {name: None if value is None else os.fsencode(value + "\n") for name, value in values.items()}
        files |= {f"logs/{name}": b"".join(each.line for each in log) or None for name, log in logs.items()}
        if deleted := {name for name, value in values.items() if value is None and name in self._packed.now}:
            text = text_of(self._versions("packed-refs").now)
            files["packed-refs"] = _PACKED.sub(lambda ref: b"" if os.fsdecode(ref[2]) in deleted else ref[0], text)
        return files

    def _versions(self, name: str) -> Sides[Version | None]:
        source, path = self._source, f"{self._top}/{name}"
        now = source.now(path)
        if path not in self._touched or ((after := source.after(path)) and after.size > MAX_BYTES):
            return Sides(now, now, now)
        return Sides(source.before(path), after, now)


def is_id(value: str | None) -> bool:
    return bool(value and value.strip("0") and re.fullmatch(_ID, os.fsencode(value)))


def loose(version: Version | None) -> str | None:
    """An object's id, or "ref: NAME"."""
    if version is None or version.kind not in ("file", "link"):
        return None
    return os.fsdecode(version.content()).strip() if version.size <= _MAX_VALUE_BYTES else "?"


def packed(version: Version | None) -> dict[str, str]:
    return {os.fsdecode(name): value.decode() for value, name in _PACKED.findall(text_of(version))}


def entries_in(log: bytes) -> list[ReflogEntry]:
    """Oldest first."""
    found = _ENTRY.finditer(log)
    return [ReflogEntry(each[1].decode(), each[2].decode(), os.fsdecode(each[3]), each[0] + b"\n") for each in found]


def entry(old: str | None, new: str, message: str) -> ReflogEntry:
    old, message = old or "0" * len(new), "chioctl: " + " ".join(message.split())
    line = f"{old} {new} chioctl <chioctl@localhost> {int(time.time())} +0000\t{message}\n"
    return ReflogEntry(old, new, message, os.fsencode(line))


def ids_in(log: Iterable[ReflogEntry]) -> list[str]:
    return list(dict.fromkeys(value for each in log for value in (each.old, each.new) if value.strip("0")))


def text_of(version: Version | None) -> bytes:
    return version.content() if version and version.kind == "file" and version.size <= MAX_BYTES else b""
