"""Keeps a layer consistent with the host's directory between runs."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.quarantine import upper
from chio_sandbox.brokers.files.quarantine.bases import Base, Bases
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, TABLES, Layer, dir_of, is_dir, is_mark, name_of
from chio_sandbox.guards.quarantine import names
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files

_PIECE_BYTES = 1 << 20


def has_changes(layer: Layer, root: str) -> bool:
    if layer.in_layer(root + SIDECAR) and (not root.endswith(TABLES) or _named_refs(layer, root)):
        return True
    return any(is_change(layer, *entry) for entry in layer.walk_layer(root, skipped=names.BYTECODE))


def is_change(layer: Layer, path: str, status: os.stat_result) -> bool:
    """Whether this entry of the layer's shows the worker anything but what the host has."""
    if is_mark(status):
        return not is_dir(status) and (path.endswith(SIDECAR) or layer.on_host(path) is not None)
    return not is_dir(status) or (present := layer.on_host(path)) is None or present.st_mode != status.st_mode


def standing(layer: Layer, entries: list[Base]) -> list[Base]:
    """The entries for which the layer still has a change."""
    roots = {root for root in {base.root for base in entries} if has_changes(layer, paths.from_wire(root))}
    hidden = {root for root in roots if (status := layer.in_layer(paths.from_wire(root))) and not is_dir(status)}
    return [
        base
        for base in entries
        if base.root in roots
        and (base.root in hidden or base.path is None or base.is_listing or layer.has_say(paths.from_wire(base.path)))
    ]


def overtaken(bases: Bases, entries: list[Base]) -> dict[str, Base]:
    """For each root beneath which the host has changed something, one such change."""
    found: dict[str, Base] = {}
    for base in entries:
        with suppress(PermissionError):
            if base.path is not None and base.root not in found and bases.restamped(base) != base:
                found[base.root] = base
    return {paths.from_wire(root): base for root, base in found.items()}


def overtaken_settings(layer: Layer, entries: list[Base]) -> list[tuple[str, str]]:
    """Drop each held git setting that the host has since changed too. Returns their files and keys."""
    found = []
    for path in {paths.from_wire(base.root) for base in entries if name_of(base.root).startswith("config")}:
        if layer.in_layer(path + SIDECAR):
            from chio_sandbox.brokers.files.quarantine import sidecars

            held = sidecars.held_entries(layer, path)
            standing = sidecars.standing(held, sidecars.config_tables(sidecars.on_host(layer, path)))
            if lost := held.keys() - standing.keys():
                sidecars.hold_entries(layer, path, {key: held[key] for key in standing})
                found += [(path, os.fsdecode(key)) for key in sorted(lost)]
    return found


def overtaken_refs(layer: Layer, entries: list[Base], aside: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield each held reftable ref that the host has since changed too. With `aside`, move it to that directory."""
    for path in {paths.from_wire(base.root) for base in entries if base.root.endswith(TABLES)}:
        from chio_sandbox.brokers.files.quarantine import sidecars, stacks

        git = stacks.git_of(path)
        held = stacks.held_over(layer, git)
        for key in stacks.overtaken(layer, git, held):
            if kept_in := aside and _place_aside(f"{git}/ref", aside):
                with open(kept_in, "wb") as file:
                    file.writelines(value + b"\n" for value in held.pop(key)[1][:1])
                sidecars.hold_entries(layer, path, held)
            yield f"{git}/{os.fsdecode(key)}", kept_in


def set_aside(layer: Layer, root: str, aside: str) -> str:
    """Move `root` from the layer into `aside`, and return its new path. A tables.list takes its tables along."""
    root = dir_of(root) if root.endswith(TABLES) else root
    target = _place_aside(root, aside)
    with upper.writing_in(layer, dir_of(root)) as directory, suppress(FileNotFoundError):
        os.rename(name_of(root), target, src_dir_fd=directory.fd)
    return target


def drop_unchanged(layer: Layer, written: set[str]) -> None:
    """Drop written files that equal the host's, as many do. Call this only while no other run uses the layer."""
    parents, on_both_sides = set(map(dir_of, written)), set()
    for path in parents:
        with suppress(OSError):
            if is_dir(layer.in_layer(path)) and is_dir(layer.on_host(path)):
                on_both_sides.add(path)
    comparable = [path for path in written if dir_of(path) in on_both_sides]
    for path in comparable:
        with suppress(OSError):
            if layer.on_host(path) and _is_as_on_host(layer, path):
                upper.drop(layer, path)
    for path in sorted(paths.with_ancestors((*parents, *comparable)) - {"", "/"}, key=len, reverse=True):
        with suppress(OSError):
            if is_dir(status := layer.in_layer(path)) and status and not is_change(layer, path, status):
                with layer.pin_in_layer(dir_of(path)) as above:
                    os.rmdir(name_of(path), dir_fd=above.fd)


def copy_layer(source: Layer, target: Layer, top: str = "") -> None:
    """Copy a layer with hard links. The broker breaks a hard link before it changes the file."""
    directories = []
    for path, status in source.walk_layer(top):
        if is_dir(status):
            os.close(upper.pin_mirror(target, path).fd)
            directories.append((path, status))
            continue
        with source.pin_in_layer(path) as held, upper.pin_mirror(target, dir_of(path)) as directory:
            if stat.S_ISREG(status.st_mode) and not is_mark(status) and _has_writer(held):
                host.replace_with_copy(held, directory, name_of(path), lambda: None)
            else:
                files.link(held.fd, directory.fd, name_of(path))
    for path, status in reversed(directories):
        with target.pin_in_layer(path) as directory:
            os.utime(directory.path, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.chmod(directory.path, stat.S_IMODE(status.st_mode))


def _place_aside(root: str, aside: str) -> str:
    target = f"{aside}/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}{root}"
    os.makedirs(os.path.dirname(target), mode=0o700)
    return target


def _named_refs(layer: Layer, listing: str) -> list[bytes]:
    from chio_sandbox.brokers.files.quarantine import sidecars, stacks

    return [key for key in sidecars.held_entries(layer, listing) if not stacks.zone_of(key).quiet]


def _has_writer(held: host.Pinned) -> bool:
    with suppress(PermissionError), facts.open_file(held) as opened:
        return files.has_writer(opened.fd)
    return False


def _is_as_on_host(layer: Layer, path: str) -> bool:
    with layer.pin_in_layer(path) as held, layer.pin_on_host(path) as present:
        ours, theirs = held.status, present.status
        if (ours.st_mode, ours.st_size) != (theirs.st_mode, theirs.st_size):
            return False
        if stat.S_ISLNK(ours.st_mode):
            return os.readlink(b"", dir_fd=held.fd) == os.readlink(b"", dir_fd=present.fd)
        with facts.open_file(held) as one, facts.open_file(present) as other:
            size = min(ours.st_size + 1, _PIECE_BYTES)  # a large buffer costs more than a small file's bytes
            return all(
                os.pread(one.fd, size, at) == os.pread(other.fd, size, at) for at in range(0, ours.st_size, size)
            )
