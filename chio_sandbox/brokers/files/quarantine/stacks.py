"""The host's reftables, and the refs and reflogs of a worker's that are held over them.

Those lie in a mark beside `tables.list`. The worker sees them as one more table on top of the host's.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256

from msgspec.structs import replace

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.quarantine import sidecars, upper
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, Layer
from chio_sandbox.guards.git import git_reftable
from chio_sandbox.guards.git.git_objects import Damaged
from chio_sandbox.guards.git.git_reftable import DIRECTORY, LIST, LOG, MAX_BYTES, Stack, Table
from chio_sandbox.guards.quarantine import git_config, git_layout
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule

_HELD = "-held.ref"  # the name suffix of the table of held entries
_NAME = re.compile(rb"[A-Z_]+|refs(/(?!\.)((?!\.\.|@\{)[^\0- ~^:?*[\\\x7f/])+(?<!\.lock))+(?<!\.)")
_MAX_NAME_BYTES = 1024
_MOST_REMEMBERED = 16
_TRIES = 3  # the host's git may remove a table just after we have read the list

_read: dict[tuple[int, str], tuple[object, Stack | None]] = {}  # each with what it was read from


def is_used(layer: Layer, git: str) -> bool:
    settings = git_config.table(sidecars.on_host(layer, f"{sidecars.common_of(layer, git)}/config")) or {}
    return settings.get(b"extensions.refstorage", ())[-1:] == (b"reftable",)


def git_of(listing: str) -> str:
    return listing.removesuffix(f"/{LIST}")


def id_size_of(layer: Layer, git: str) -> int:
    return 20 if sidecars.digest_of(layer, git) == "sha1" else 32


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except Damaged:
        raise host.error(errno.EBADMSG) from None


def on_host(layer: Layer, git: str) -> Stack | None:
    """The host's reftable stack. None if the host's git doesn't use reftables in `git`."""
    if (listed := layer.on_host(f"{git}/{LIST}")) is None:
        return None
    stamps = _stamp(listed), _stamp(layer.on_host(f"{git}/config"))
    read_from, stack = _read.get((layer.base, git), (None, None))
    if read_from != stamps:
        stack = _read_again(layer, git, stack.tables if stack else {}) if is_used(layer, git) else None
        if len(_read) >= _MOST_REMEMBERED:
            _read.clear()
        _read[layer.base, git] = stamps, stack
    return stack


def ids_on_host(layer: Layer, git: str, with_logs: bool) -> Iterator[bytes]:
    """The object ids in the host's refs, and in its reflogs if `with_logs`."""
    if (stack := on_host(layer, git)) is None:
        return
    id_size = id_size_of(layer, git)
    for key, values in stack.entries.items():
        if (with_logs or not key.endswith(LOG)) and zone_of(key).rule is ZoneRule.REF:
            yield from ids_in(key, values, id_size)


def ids_in(key: bytes, values: git_reftable.Values, id_size: int) -> set[bytes]:
    if key.endswith(LOG):
        values = tuple(each[at : at + id_size].hex().encode() for each in values for at in (0, id_size))
    return {each for each in values if each.strip(b"0") and not each.startswith(b"ref: ")}


def entry_of(key: bytes) -> str:
    """The path that this ref or reflog would have in git's "files" ref format."""
    return os.fsdecode(b"logs/" + key.removesuffix(LOG) if key.endswith(LOG) else key)


def zone_of(key: bytes) -> Zone:
    if len(key) > _MAX_NAME_BYTES or not _NAME.fullmatch(key.removesuffix(LOG)):
        return Zone(ZoneRule.HELD, quiet=key.endswith(LOG))
    zone = git_layout.zone_in("", f"/{entry_of(key)}", "file", lambda path: False)
    return replace(zone, quiet=zone.quiet or key.endswith(LOG))


def held_over(layer: Layer, git: str) -> sidecars.HeldEntries:
    """The held entries, except quiet ones that the host has since changed: there the host's change wins."""
    held = sidecars.held_entries(layer, f"{git}/{LIST}")
    lost = set(overtaken(layer, git, held))
    return {key: each for key, each in held.items() if key not in lost or not zone_of(key).quiet}


def holds_refs(layer: Layer, listing: str) -> bool:
    return any(zone_of(key).rule is not ZoneRule.CACHE for key in held_over(layer, git_of(listing)))


def overtaken(layer: Layer, git: str, held: sidecars.HeldEntries) -> list[bytes]:
    stack = on_host(layer, git) if held else None
    return sorted(held.keys() - sidecars.standing(held, [stack.entries if stack else {}]).keys())


def files_with_held(layer: Layer, git: str, with_caches: bool = True) -> dict[str, bytes]:
    """The table of held entries and then tables.list, by path. Empty if nothing is held."""
    held = held_over(layer, git)
    changes = {
        key: values for key, (_, values) in held.items() if with_caches or zone_of(key).rule is not ZoneRule.CACHE
    }
    if not changes or (stack := on_host(layer, git)) is None:
        return {}
    with reading():
        start, table = stack.table_with(changes, id_size_of(layer, git))
    # Runs that share the layer agree on the name. It is new after each change, since git removes the old one.
    stamps = _stamp(layer.on_host(f"{git}/{LIST}")), _stamp(layer.in_layer(f"{git}/{LIST}{SIDECAR}"))
    name = f"{start}-{sha256(repr(stamps).encode() + table).hexdigest()[:8]}{_HELD}"
    return {f"{git}/{DIRECTORY}/{name}": table, f"{git}/{LIST}": git_reftable.listing_of([*stack.tables, name])}


def shown_list(layer: Layer, git: str) -> bytes | None:
    """Write the table of held entries to the layer, and return the worker's tables.list. None if nothing is held."""
    made = files_with_held(layer, git)
    listing = made.pop(f"{git}/{LIST}", None)
    for path, _ in list(layer.walk_layer(f"{git}/{DIRECTORY}")):
        if path.endswith(_HELD) and path not in made:
            upper.drop(layer, path)
    for path, table in made.items():
        if not layer.in_layer(path):
            upper.write_file(layer, path, table, 0o644)
    return listing


def _read_again(layer: Layer, git: str, known: dict[str, Table]) -> Stack:
    def table_of(name: str) -> Table:
        return known.get(name) or git_reftable.parse(sidecars.on_host(layer, f"{git}/{DIRECTORY}/{name}", MAX_BYTES))

    for _ in range(_TRIES):
        with suppress(Damaged):
            return Stack(sidecars.on_host(layer, f"{git}/{LIST}"), table_of)
    raise host.error(errno.EBADMSG)


def _stamp(status: os.stat_result | None) -> object:
    return status and (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
