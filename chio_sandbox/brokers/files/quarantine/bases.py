"""Records the host's version of each quarantined path, so that a later change on the host is detected.

Every run appends to the one file. For each path, the last entry counts.
"""

import errno
import os
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from hashlib import sha256

import msgspec

from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, Layer, dir_of, is_dir
from chio_sandbox.guards.quarantine import names
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.guards.swept_paths import SweptPaths
from chio_sandbox.kernel import paths

Stamp = tuple[int, ...]  # empty if nothing is there
_NO_DIRECTORY = (0,)  # nor is the directory that would hold it
# Tools write these caches in an environment during normal use, so they don't indicate an install.
_CACHES = (names.BYTECODE, ".cache", ".vite", ".vite-temp", ".tmp", ".lock")
_MOST_UNSWEPT = 10_000


class Base(msgspec.Struct, frozen=True, array_like=True):
    """One record. Its paths are encoded as in receipts (`paths.to_wire`)."""

    root: str
    quiet: bool
    at: float
    path: str | None = None  # None records only that a run changed the root
    stamp: Stamp = ()
    is_listing: bool = False
    why: str = ""
    is_tree: bool = False


class Bases:
    def __init__(self, layer: Layer, path: str) -> None:
        self._layer = layer
        self._path = path
        self._roots = SweptPaths()
        self._listed: set[str] = set()
        self._lists: dict[str, Base] = {}  # the base that this run last noted for each tables.list

    def note(self, path: str, zone: Zone) -> None:
        """Record the host's state of `path`. Call this before the layer first gets an entry there."""
        if zone.rule is ZoneRule.CACHE and names.BYTECODE in path:
            return  # Python checks each file against its source
        root, directory = zone.root or path, dir_of(path)
        if (stamp := stamp_of(self._layer, path)) == _NO_DIRECTORY or (
            "/refs/" in path and not is_dir(self._layer.on_host(directory))
        ):
            self.note_root(path, zone)
            return
        entries = [Base(paths.to_wire(root), zone.quiet, time.time(), paths.to_wire(path), stamp)]
        if zone.rule is ZoneRule.ENVIRONMENT and path != root and directory not in self._listed:
            self._listed.add(directory)  # the host may install something beside what a worker did
            entries.append(
                self.restamped(msgspec.structs.replace(entries[0], path=paths.to_wire(directory), is_listing=True))
            )
        if zone.rule is ZoneRule.TABLES:
            self._lists[path] = entries[0]
        self.append(entries)

    def note_tree(self, path: str, zone: Zone) -> None:
        """Record the host's tree under a directory that now has a whiteout, since the host may still change it."""
        if zone.rule is not ZoneRule.ENVIRONMENT and not zone.quiet and (zone.passes or zone.root == path):
            spelt = paths.to_wire(path)
            self.append([self.restamped(Base(spelt, False, time.time(), spelt, is_tree=True))])

    def note_root(self, path: str, zone: Zone, why: str = "") -> None:
        root = zone.root or path
        if why or (root not in self._roots and zone.rule not in (ZoneRule.CACHE, ZoneRule.LOCK)):
            self._roots.sweep(self._layer.has_say)
            self._roots.add(root)
            self.append([Base(paths.to_wire(root), zone.quiet, time.time(), why=paths.to_wire(why))])

    def note_entries(self, path: str, zone: Zone, held: Collection[bytes]) -> None:
        """Record that git's config or index has held entries. Each such entry stores its own base."""
        if held:
            self.note_root(path, zone, os.fsdecode(min(held)) + (" and more" if len(held) > 1 else ""))

    def is_overtaken(self, path: str) -> bool:
        """Whether the host has changed its list of reftables since the layer got one."""
        spelt = paths.to_wire(path)
        base = self._lists.get(path) or next((each for each in self.read() if each.path == spelt), None)
        return base is not None and self.restamped(base) != base

    def renew(self, top: str) -> None:
        """Stamp the bases under `top` again, after the run itself has changed the host's files there."""
        start = paths.to_wire(top)
        beneath = [base for base in self.read() if base.path and paths.is_under(base.path, start)]
        self.append(map(self.restamped, beneath))

    def restamped(self, base: Base) -> Base:
        """Return `base` with a stamp of the host's current state."""
        path = paths.from_wire(base.path or "")
        if base.is_tree:
            is_made_again = is_dir(self._layer.in_layer(path)) and is_dir(self._layer.on_host(path))
            return base if is_made_again else msgspec.structs.replace(base, stamp=_tree_stamp(self._layer, path))
        if not base.is_listing:
            return msgspec.structs.replace(base, stamp=stamp_of(self._layer, path))
        listed = sorted(name for name in self._layer.names_on_host(path) if name not in _CACHES)
        return msgspec.structs.replace(base, stamp=_digest(os.fsencode("/".join(listed))))

    def append(self, entries: Iterable[Base]) -> None:
        data = _encoded(entries)
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            if os.write(fd, data) != len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            os.close(fd)

    def read(self) -> list[Base]:
        found: dict[tuple[str, str | None, bool], Base] = {}
        most = _MOST_UNSWEPT
        with suppress(FileNotFoundError), open(self._path, "rb") as lines:
            decoder = msgspec.json.Decoder(Base)
            for line in lines:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    base = decoder.decode(line)
                    found[base.root if base.path is None else "", base.path, base.is_listing] = base
                if len(found) > most:  # a run may have made and removed millions
                    found = {key: base for key, base in found.items() if not self._has_come_and_gone(base)}
                    most = 2 * len(found) + _MOST_UNSWEPT
        # If a root was created again where the host had nothing, ignore the older records beneath it.
        began = {base.root: base.at for base in found.values() if base.path == base.root and not base.stamp}
        return [base for base in found.values() if base.path is None or base.at >= began.get(base.root, 0)]

    def rewrite(self, entries: list[Base]) -> None:
        """Replace all records. Call this only while no run uses the layer."""
        if not entries:
            with suppress(FileNotFoundError):
                os.unlink(self._path)
            return
        with open(f"{self._path}.new", "wb") as file:
            file.write(_encoded(entries))
        os.rename(file.name, self._path)

    def _has_come_and_gone(self, base: Base) -> bool:
        path = paths.from_wire(base.path or base.root)
        return not (base.stamp or self._layer.has_say(path) or self._layer.has_say(path + SIDECAR))


def stamp_of(layer: Layer, path: str) -> Stamp:
    """Stamp the host's file. Omit the inode number, which forks change, and use a ref's value, as git may pack it."""
    git, is_ref, name = path.partition("/refs/")
    if is_ref and not is_dir(layer.on_host(path)) and layer.on_host(f"{git}/objects") and layer.on_host(f"{git}/HEAD"):
        return _digest(ref_on_host(layer, git, f"refs/{name}"))
    if path.endswith("/packed-refs") and layer.on_host(path):  # each `git gc` writes it anew
        from chio_sandbox.brokers.files.quarantine.sidecars import MAX_INDEX_BYTES, on_host

        return _digest(on_host(layer, path, MAX_INDEX_BYTES))
    if (status := layer.on_host(path)) is None:
        return () if is_dir(layer.on_host(dir_of(path))) else _NO_DIRECTORY
    return (stat.S_IFDIR,) if stat.S_ISDIR(status.st_mode) else (status.st_mode, status.st_size, status.st_mtime_ns)


def ref_on_host(layer: Layer, common: str, name: str) -> bytes:
    """Return the host's value of a ref, whether loose, packed or in a reftable. Empty if there is none."""
    from chio_sandbox.brokers.files.quarantine import stacks
    from chio_sandbox.brokers.files.quarantine.sidecars import MAX_INDEX_BYTES, on_host

    if not paths.is_normal(f"/{name}"):
        return b""
    if stack := stacks.on_host(layer, common):
        return stack.entries.get(os.fsencode(name), (b"",))[0]
    if loose := on_host(layer, f"{common}/{name}"):
        return loose.strip()
    before, is_packed, _ = on_host(layer, f"{common}/packed-refs", MAX_INDEX_BYTES).partition(os.fsencode(f" {name}\n"))
    return before.rpartition(b"\n")[2] if is_packed else b""


def _tree_stamp(layer: Layer, top: str) -> Stamp:
    found, pending = [], [top]
    while pending:
        found.append((path := pending.pop(), stamp_of(layer, path)))
        pending += [f"{path}/{name}" for name in layer.names_on_host(path) if name not in _CACHES]
    return _digest(ascii(sorted(found)).encode())


def _digest(content: bytes) -> Stamp:
    return (int.from_bytes(sha256(content).digest()[:6]),)


def _encoded(entries: Iterable[Base]) -> bytes:
    return b"".join(b"\n" + msgspec.json.encode(entry) for entry in entries)  # a line cut short spoils no other
