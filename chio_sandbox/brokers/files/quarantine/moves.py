"""Renames that involve the layer. A file moving between layer and host is copied, so no open fd follows it."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import upper
from chio_sandbox.brokers.files.quarantine.changes import Changes
from chio_sandbox.brokers.files.quarantine.layer import Held, dir_of, is_dir, is_mark, name_of
from chio_sandbox.guards.quarantine import names
from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule

Rename = Callable[[str, str], None]  # on the host, by the layer's paths


def is_plain(source: Changes, old: str, target: Changes, new: str, moved: Pinned) -> bool:
    """Whether the host can make the rename as it is. What lies in the layer beneath `old` must then `follow`."""
    kind = host.kind_of(moved.status.st_mode)
    zones = source.zone(old, kind), target.zone(new, kind)
    if (
        isinstance(moved, Held)
        or not all(zone.passes for zone in zones)
        or not is_dir(target.layer.on_host(dir_of(new)))
    ):
        return False
    if target.layer.in_layer(new) or ((present := source.layer.in_layer(old)) and not is_mark(present)):
        return False
    if kind != "folder":
        return True
    if any(zone.git is not None for zone in zones) or (source is not target and present):
        return False
    after = target.zones.seen_through(source.layer, new, old)
    pending = [old]
    while pending:
        with source.pin(directory := pending.pop()) as pinned:
            entries = source.layer.entries(directory, pinned)
        for name, _, mode in entries:
            source.run.broker.host.require_live()
            path, kind = f"{directory}/{name}", host.kind_of(mode)
            was, will_be = source.zone(path, kind), after.of(new + path[len(old) :], kind)
            if was.rule is not will_be.rule or was.root[len(old) :] != will_be.root[len(new) :]:
                return False
            if kind == "link" and target.zone(new + path[len(old) :], kind).rule is not was.rule:
                return False
            if (
                was.rule is ZoneRule.ENVIRONMENT
                and source.layer.on_host(path)
                and not source.zones.is_held_by_name(path, kind)
            ):
                return False  # its old path, which the user's shell may know, would be free for anything
            arrival = target.top + new + path[len(old) :]
            is_copy = (was.rule in (ZoneRule.HELD, ZoneRule.POINTER) or was.git == path) and source.is_workers_own(
                path, arrival
            )
            if name.lower() == names.SETTINGS and source.layer.on_host(path) and not is_copy:
                return False  # a later run that starts there would go without its rules
            pending += [path] if kind == "folder" and was.rule in (ZoneRule.PASSES, ZoneRule.HELD) else []
    return True


def follow(changes: Changes, old: str, new: str) -> None:
    """Update the layer after a directory was renamed on the host."""
    changes.zones.forget()
    if old in changes.made_dirs:
        changes.made_dirs.sweep(changes.layer.on_host)
        changes.made_dirs.add(new)
    if changes.layer.in_layer(old):
        _rename_in_layer(changes, old, new)
        for path, status in changes.layer.walk_layer(new, skipped=names.BYTECODE):
            if not (is_dir(status) and is_mark(status)):
                changes.bases.note(path, changes.zone(path, "folder" if is_dir(status) else "file"))
            if not is_dir(status) and is_dir(changes.layer.on_host(path)):
                changes.bases.note_tree(path, changes.zone(path, "folder"))


def move(changes: Changes, old: str, new: str, rename: Rename) -> None:
    """Carry out a rename that isn't plain. A directory moves entry by entry, as with `mv` between file systems."""
    with suppress(FileNotFoundError), changes.pin(new) as replaced:
        if is_dir(replaced.status):
            if changes.layer.entries(new, replaced):
                raise host.error(errno.ENOTEMPTY)
            changes.take_away(new, changes.zone(new, "folder"))
    pending: list[tuple[str, int | None]] = [("", None)]
    while pending:
        changes.run.broker.host.require_live()
        below, mode = pending.pop()
        source, target = old + below, new + below
        with changes.pin(source) as moved:
            if mode is not None:
                with changes.pin(target) as made:
                    changes.run.broker.host.on_dir_replaced(moved, made)
                changes.take_away(source, changes.zone(source, "folder"))
                _set_mode(changes, target, mode)
            elif below and is_plain(changes, source, changes, target, moved):
                rename(source, target)
                if is_dir(moved.status):
                    follow(changes, source, target)
            elif not is_dir(moved.status):
                _move_file(changes, source, target, moved)
            elif not _move_within_layer(changes, source, target, moved):
                _make_dir(changes, target)
                inside = sorted((name for name, _, _ in changes.layer.entries(source, moved)), key=_urgency)
                pending += [(below, moved.status.st_mode), *((f"{below}/{name}", None) for name in inside)]


def _move_file(changes: Changes, old: str, new: str, moved: Pinned) -> None:
    layer, kind = changes.layer, host.kind_of(moved.status.st_mode)
    was, zone = changes.zone(old, kind), changes.zone(new, kind)
    if zone.passes and is_dir(layer.on_host(dir_of(new))) and not is_dir(layer.on_host(new)):
        with host.temporary_chmod(moved, stat.S_IRUSR if isinstance(moved, Held) and kind == "file" else 0):
            changes.host_writer.copy(new, moved)
        upper.drop(layer, new)
    else:
        changes.claim(new, zone)
        if is_dir(layer.in_layer(new)):
            upper.drop(layer, new)
        if isinstance(moved, Held):
            _rename_in_layer(changes, old, new)
        else:
            upper.copy_in(layer, new, moved, changes.run.broker.host.require_live)
    with changes.pin(new) as now:
        if host.inode_of(now.status) != host.inode_of(moved.status):
            changes.follow_copy(old, moved.status, now)
    changes.rezone_if_marker(new)
    changes.settle(new)  # before removing `old`, which may be git's lock file
    changes.take_away(old, was)


def _move_within_layer(changes: Changes, old: str, new: str, moved: Pinned) -> bool:
    """Move a directory with one rename, if the host has neither name and all its contents will stay held."""
    zone: Zone = changes.zones.seen_through(changes.layer, new, old).of(new, "folder")
    if not isinstance(moved, Held) or zone.passes or changes.layer.on_host(old) or changes.layer.on_host(new):
        return False
    changes.claim(new, zone)
    upper.drop(changes.layer, new)
    _rename_in_layer(changes, old, new)
    changes.zones.forget()
    return True


def _rename_in_layer(changes: Changes, old: str, new: str) -> None:
    layer = changes.layer
    with upper.writing_in(layer, dir_of(old)) as source, upper.writing_in(layer, dir_of(new)) as target:
        os.rename(name_of(old), name_of(new), src_dir_fd=source.fd, dst_dir_fd=target.fd)


def _make_dir(changes: Changes, path: str) -> None:
    with changes.pin(dir_of(path)) as above:
        changes.make(path, "folder", above, lambda fd: os.mkdir(name_of(path), 0o700, dir_fd=fd))


def _set_mode(changes: Changes, path: str, mode: int) -> None:
    with changes.pin(path) as shown:
        is_held = changes.lift(path, shown) or isinstance(shown, Held)
        with changes.layer.pin_in_layer(path) if is_held else changes.layer.pin_on_host(path) as directory:
            os.chmod(directory.path, stat.S_IMODE(mode) & ~stat.S_ISUID)


def _urgency(name: str) -> int:
    """Sort key; the highest moves first. A marker decides its siblings' zone, and vetting a ref needs its objects."""
    return 2 if name in names.MARKS else 1 if name in ("objects", "config") else -name.endswith((".idx", ".list"))
