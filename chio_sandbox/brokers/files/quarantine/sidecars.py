"""The held entries of git's config, index and reftables, kept in the layer in a sidecar file beside each."""

import errno
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.quarantine import upper
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, Layer, dir_of, is_mark, name_of
from chio_sandbox.guards.git import git_index
from chio_sandbox.guards.quarantine import git_config, names
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.linux.files import ABSENT

Values = tuple[bytes, ...]
HeldEntries = dict[bytes, tuple[Values, Values]]  # for each key, the host's values at the time, and the worker's

MAX_INDEX_BYTES = 256 << 20


def held_entries(layer: Layer, path: str) -> HeldEntries:
    if not is_mark(layer.in_layer(path + SIDECAR)):
        return {}
    with suppress(msgspec.DecodeError, FileNotFoundError), layer.pin_in_layer(path + SIDECAR) as pinned:
        return msgspec.msgpack.decode(facts.read_small_file(pinned, MAX_INDEX_BYTES), type=HeldEntries)
    return {}


def hold_entries(layer: Layer, path: str, held: HeldEntries) -> None:
    if held:
        upper.write_mark(layer, path + SIDECAR, msgspec.msgpack.encode(held))
    else:
        upper.drop(layer, path + SIDECAR)


def with_held(layer: Layer, path: str, content: bytes, held: HeldEntries) -> bytes:
    """Apply the held entries to `content`. Where the host has since changed the same entry, the host wins."""
    if not held:
        return content
    if name_of(path) != "index":
        return git_config.edited(content, standing(held, config_tables(content)))
    digest, status = digest_of(layer, dir_of(path)), layer.on_host(path)
    try:
        index = git_index.parse(content, digest)
    except ValueError:
        return content
    return git_index.edited(index, standing(held, [index.table]), digest, int(status.st_mtime) if status else 0)


def config_tables(content: bytes) -> list[git_config.Table]:
    """Parse a config both ways that a run may see it: with and without credentials."""
    return [git_config.table(each) or {} for each in (content, git_config.without_credentials(content))]


def on_host(layer: Layer, path: str, limit: int = MAX_GUARDED_BYTES) -> bytes:
    """The content of the host's file. Empty unless `path` is a regular file."""
    try:
        with layer.pin_on_host(path) as pinned:
            return facts.read_small_file(pinned, limit) if host.kind_of(pinned.status.st_mode) == "file" else b""
    except OSError as failure:
        if failure.errno not in ABSENT:
            raise
        return b""


def mode_on_host(layer: Layer, path: str) -> int:
    status = layer.on_host(path)
    return (status.st_mode if status else 0o644) & 0o666


def common_of(layer: Layer, git: str) -> str:
    """The git directory that holds a work tree's objects, refs and settings."""
    above, _, name = dir_of(git).rpartition("/")
    return above if name == "worktrees" and names.is_head(layer.start_on_host(f"{above}/HEAD") or b"") else git


def digest_of(layer: Layer, git: str) -> str:
    settings = git_config.table(on_host(layer, f"{common_of(layer, git)}/config")) or {}
    digest = settings.get(b"extensions.objectformat", (b"sha1",))[-1]
    if digest not in (b"sha1", b"sha256"):
        raise host.error(errno.EINVAL)
    return digest.decode()


def standing(held: HeldEntries, tables: list[dict[bytes, Values]]) -> Mapping[bytes, Values]:
    return {key: values for key, (base, values) in held.items() if any(base == table.get(key, ()) for table in tables)}
