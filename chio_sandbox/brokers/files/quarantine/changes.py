"""A worker's admitted changes to one granted directory. Each goes to the host or to the layer by its zone."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import upper
from chio_sandbox.brokers.files.quarantine.bases import Bases
from chio_sandbox.brokers.files.quarantine.host_writer import REPOSITORY, HostWriter
from chio_sandbox.brokers.files.quarantine.layer import (
    SIDECAR,
    TABLES,
    Held,
    Layer,
    Merged,
    dir_of,
    is_dir,
    is_mark,
    name_of,
)
from chio_sandbox.brokers.files.quarantine.routing import Routing
from chio_sandbox.guards.quarantine import names
from chio_sandbox.guards.quarantine.zone import VETTED, Zone, ZoneRule
from chio_sandbox.guards.quarantine.zones import QuarantinePolicy, Zones
from chio_sandbox.guards.swept_paths import SweptPaths
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES
from chio_sandbox.kernel.calls import Kind

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.quarantine.shadows import Shadows
    from chio_sandbox.brokers.files.quarantine.vetting import Vetting

SHADOWED = ("config", "config.worktree", "config.lock", "config.worktree.lock", "index", "tables.list")
_SHADOWED_ENDINGS = tuple(f"/{name}" for name in SHADOWED)
_MARKS_FRESH_SECONDS = 1

_Made = TypeVar("_Made")


class Changes:
    def __init__(self, layer: Layer, bases: str, top: str, on_host: str, policy: QuarantinePolicy, run: "Run") -> None:
        """`top` is what grants call the directory, and `on_host` is where it lies."""
        self.layer = layer
        self.top, self.on_host = top.rstrip("/"), on_host.rstrip("/")
        self.run = run
        self.follow(policy)
        self.bases = Bases(layer, bases)
        self.host_writer = HostWriter(layer, self.top, run.broker)
        self.made_dirs = SweptPaths()  # on the host, by this run
        self.written = SweptPaths()  # in the layer, by this run
        self.waiting = SweptPaths()  # the written paths that may pass once vetted
        self._marks_stale_at = 0.0
        self._shadows: Shadows | None = None
        self._vetting: Vetting | None = None

    def follow(self, policy: QuarantinePolicy) -> None:
        """A path that is granted later can bring more names under the policy."""
        self.zones = Zones(self.top, policy, self.layer)
        self._included = {path[len(self.top) :] for path in policy.included if path.startswith(f"{self.top}/")}

    @property
    def shadows(self) -> "Shadows":
        if self._shadows is None:
            from chio_sandbox.brokers.files.quarantine.shadows import Shadows

            self._shadows = Shadows(self.layer, self.run, self.zones.policy)
        return self._shadows

    @property
    def vetting(self) -> "Vetting":
        if self._vetting is None:
            from chio_sandbox.brokers.files.quarantine.vetting import Vetting

            self._vetting = Vetting(self)
        return self._vetting

    def zone(self, path: str, kind: Kind) -> Zone:
        if (now := monotonic()) > self._marks_stale_at:  # the host may have made an environment
            self._marks_stale_at = now + _MARKS_FRESH_SECONDS
            self.zones.forget()
        zone = self.zones.of(path, kind)
        if kind == "link" and zone.passes and self.zones.policy.holds and self.vetting.is_way_to_submodule(path):
            return Zone(ZoneRule.HELD, path)
        return zone

    def pin(self, path: str) -> Pinned:
        return self.layer.pin_over(path) or self.pin_shadow(path) or self.layer.pin_on_host(path)

    def pin_shadow(self, path: str) -> Pinned | None:
        """For a path that the layer doesn't override. None if the worker sees the host's file as it is."""
        if path.endswith(_SHADOWED_ENDINGS) or path in self._included:
            if path.endswith(("/index", "/tables.list")):
                is_shadowed = self.layer.in_layer(path + SIDECAR) or (self._shadows and path in self._shadows)
                return self.shadows.pin(path) if is_shadowed else None
            # Don't go by the file's zone alone: an environment can hold a clone, and a worker can change a zone.
            git = self.zone(dir_of(path), "folder").git
            is_settings = (
                self.layer.on_host(f"{dir_of(path)}/HEAD") if git is None else "/refs/" not in path[len(git) :]
            )
            if is_settings or path in self._included or self.zone(path, "file").rule is ZoneRule.CONFIG:
                return self.shadows.pin(path)
        return self._shadows.pin(path) if self._shadows and self._shadows.has_passed(path) else None

    def _has_passed(self, path: str) -> bool:
        return self._shadows is not None and self._shadows.has_passed(path)

    def make(self, path: str, kind: Kind, directory: Pinned, make: Callable[[int], _Made]) -> _Made:
        """Create `path`. `directory` is its parent as the worker sees it; `make` gets the fd to create it in."""
        layer, zone = self.layer, self.zone(path, kind)
        present = None if type(directory) is Pinned and zone.passes else layer.in_layer(path)
        if present and is_mark(present) and not layer.on_host(path):
            upper.drop(layer, path)  # the host's entry that it hid or mirrored is gone
            present = None
        if present is None and isinstance(directory, Held):  # the host has nothing here to record or to hide
            _require_writable(directory)
            self._claim_held(path, zone)
            made = make(directory.fd)
            self.rezone_if_marker(path)
            return made
        if present is None and zone.passes:
            self.run.broker.host.creating(self.top + path, directory)
            made = make(directory.fd)
            if kind == "folder":
                self.made_dirs.sweep(layer.on_host)
                self.made_dirs.add(path)
                if path.endswith("/refs"):  # with reftables, git makes it after HEAD
                    self.rezone_if_marker(f"{dir_of(path)}/{names.REPOSITORY_MARK}")
            return made
        is_hidden = present is not None and is_mark(present) and not is_dir(present)
        if not is_hidden and (present or layer.on_host(path)):
            raise host.error(errno.EEXIST)
        _require_writable(directory)
        if zone.rule is ZoneRule.LOCK and not isinstance(directory, Held) and not is_hidden:
            self.host_writer.create_empty(path)
        self.claim(path, zone)
        if present:
            upper.drop(layer, path)
        with upper.writing_in(layer, dir_of(path)) as held:
            made = make(held.fd)
        if kind == "folder" and is_hidden:
            for name in layer.names_on_host(path):
                upper.hide(layer, f"{path}/{name}")
            if self.run.broker.host.hands_over and (hidden := layer.on_host(path)):
                layer.remade.add(host.inode_of(hidden))
        self.rezone_if_marker(path)
        return made

    def remove(self, path: str, doomed: Pinned, directory: Pinned) -> bool:
        """Remove `path` through the layer. Returns False if the caller should just remove the host's entry."""
        layer, kind = self.layer, host.kind_of(doomed.status.st_mode)
        zone = self.zone(path, kind)
        if isinstance(directory, Held) and zone.git is None and zone.rule not in VETTED:
            _require_writable(directory)
            self.bases.note_root(path, zone)
            with suppress(OSError):  # a directory may still hold marks
                (os.rmdir if kind == "folder" else os.unlink)(name_of(path), dir_fd=directory.fd)
                self.rezone_if_marker(path)
                return True
        may_pass = (zone.passes or zone.rule is ZoneRule.OBJECT) and self.is_removable(path, zone)
        if may_pass and (type(directory) is Pinned or not layer.in_layer(path)):
            return False
        if kind == "folder" and layer.entries(path, doomed):
            raise host.error(errno.ENOTEMPTY)
        _require_writable(directory)
        self.take_away(path, zone)
        return True

    def take_away(self, path: str, zone: Zone) -> None:
        """Make `path` absent for the worker. If it is a directory, it must already look empty to the worker."""
        layer = self.layer
        if zone.git is not None and path.startswith(f"{zone.git}/objects/"):
            zone = replace(zone, quiet=True)
        if on_host := layer.on_host(path):
            # Entries under whiteouts stay on the host, so their directory must stay too.
            keeps_some = is_dir(on_host) and zone.passes and layer.names_on_host(path)
            if (keeps_some and not self._goes_whole(path, zone)) or not self.is_removable(path, zone):
                self.claim(path, zone)
                upper.hide(layer, path)
                if is_dir(on_host):
                    self.bases.note_tree(path, zone)
                self.rezone_if_marker(path)
                return
            if zone.rule is ZoneRule.REF:
                self.vetting.remember_refs(path, zone)
            self.host_writer.remove(path)
        else:
            self.bases.note_root(path, zone)
        upper.drop(layer, path)
        if zone.rule in (ZoneRule.CONFIG, ZoneRule.INDEX, ZoneRule.TABLES):
            upper.drop(layer, path + SIDECAR)
        if zone.git == path:
            self.zones.forget()
        self.rezone_if_marker(path)

    def is_removable(self, path: str, zone: Zone) -> bool:
        if zone.rule is ZoneRule.HELD and zone.git is None and path.count("/") > 1:
            return self.is_workers_own(path) or self._is_emptied(path)
        if zone.rule is ZoneRule.POINTER and zone.git is None:
            return self.is_workers_own(path)
        if zone.rule in (ZoneRule.OBJECT, ZoneRule.PACK):
            return not self.vetting.sees_other_refs(zone)
        if zone.rule is ZoneRule.TABLE:
            return not self.vetting.is_listed(path)
        if zone.rule is ZoneRule.REF and (
            self.vetting.are_packed_refs_held(zone) or self.vetting.is_held_branch(path, zone)
        ):
            return False
        return zone.removable

    def is_workers_own(self, path: str, moving_to: str | None = None) -> bool:
        """Whether a worker put this very file or git directory on the host, in a work tree or clone of its own."""
        with suppress(OSError), self.layer.pin_on_host(path) as pinned:
            content = REPOSITORY if is_dir(pinned.status) else facts.read_small_file(pinned, MAX_GUARDED_BYTES)
            if self.run.broker.made.has(self.top + path, content):
                if moving_to:
                    self.run.broker.made.note(moving_to, content)
                return True
        return False

    def _goes_whole(self, path: str, zone: Zone) -> bool:
        """Whether `path` is a worktree's git directory or a worker's own. The user's keeps its config and hooks."""
        return zone.git == path and (not self.layer.on_host(f"{path}/config") or self.is_workers_own(path))

    def _is_emptied(self, path: str) -> bool:
        return is_dir(self.layer.on_host(path)) and not self.layer.names_on_host(path)

    def hand_over(self, path: str, content: bytes, mode: int) -> None:
        """Give the host a copy of a file of the layer's that git may have checked out."""
        self.host_writer.write(path, content, mode)
        if path.endswith(_SHADOWED_ENDINGS) or path in self._included:  # its credentials must stay out of sight
            upper.drop(self.layer, path)
        else:
            self.shadows.adopt_passed(path)

    def may_link(self, path: str, kind: Kind) -> bool:
        """Whether `path` may be hard-linked. Vetted files are copied, so they may not; git then copies or renames."""
        zone = self.zone(path, kind)
        return zone.rule not in VETTED and zone.rule is not ZoneRule.LOCK

    def lift(self, path: str, pinned: Pinned, is_minor: bool = False) -> bool:
        """Copy up before a change, if needed. True if the change must now be made to the layer's copy.

        `is_minor` says that it leaves the content alone and makes nothing executable.
        """
        zone = self.zone(path, host.kind_of(pinned.status.st_mode))
        if is_dir(pinned.status):
            self._marks_stale_at = 0  # a chmod can make marker files visible
        if isinstance(pinned, Held):
            self._claim_held(path, zone)
            return False
        is_hosts_own = (
            zone.rule in VETTED and zone.rule not in (ZoneRule.CONFIG, ZoneRule.INDEX) and not self._has_passed(path)
        )
        if (zone.passes or (is_minor and is_hosts_own)) and not self._is_own_dir(path, pinned):
            if isinstance(pinned, Merged):  # or the times that are about to be set might not show
                with self.layer.pin_in_layer(path) as mirror:
                    os.utime(mirror.path, (0, 0))
            return False
        self.copy_in(path, pinned, zone)
        return True

    def copy_in(self, path: str, pinned: Pinned, zone: Zone) -> None:
        self.claim(path, zone)
        if not stat.S_ISDIR(pinned.status.st_mode):
            upper.copy_in(self.layer, path, pinned, self.run.broker.host.require_live)
            return
        with upper.pin_mirror(self.layer, path) as directory:
            os.chmod(directory.path, stat.S_IMODE(pinned.status.st_mode) & ~stat.S_ISUID)

    def claim(self, path: str, zone: Zone) -> None:
        """Record the host's state before the layer overrides `path`."""
        present = self.layer.in_layer(path)
        if present is None or (is_dir(present) and is_mark(present)):
            self.bases.note(path, zone)
            self._note_written(path, zone)
        else:
            self._claim_held(path, zone)

    def _claim_held(self, path: str, zone: Zone) -> None:
        self.bases.note_root(path, zone)
        self._note_written(path, zone)

    def may_settle(self, path: str) -> bool:
        """Whether `settle` could have anything to do, going by the zone alone."""
        zone = self.zone(path, "file")
        return zone.git is not None or zone.rule in VETTED

    def settle(self, path: str) -> None:
        """Hand a file of the layer's to the host, if its zone or its content passes. If not, it stays held."""
        with suppress(OSError), self.layer.pin_in_layer(path) as held:
            zone = self.zone(path, host.kind_of(held.status.st_mode))
            is_being_written = host.inode_of(held.status) in self.run.broker.provenance.writers
            if zone.rule in VETTED and not is_mark(held.status) and not is_being_written:
                self.vetting.settle(path, zone, held)
            elif (
                zone.rule is ZoneRule.CACHE
                and zone.git is not None
                and "/objects/" in path
                and self.layer.on_host(path)
            ):
                self.host_writer.remove(path)  # it may name objects that have just been pruned
                self.bases.note(path, zone)

    def settle_all(self, waiting: Iterable[str]) -> None:
        """Settle objects first, since vetting a ref needs its objects."""
        for path in sorted(waiting, key=lambda path: "/objects/" not in path):
            self.settle(path)
            if path.endswith(TABLES) and not self.layer.in_layer(path):
                with suppress(OSError):
                    self.vetting.reftables.look_again(path, self.zone(path, "file"))

    def rezone_if_marker(self, path: str) -> None:
        """If `path` marks its directory as an environment, move this run's new directories there into the layer."""
        if name_of(path) not in names.MARKS:
            return
        self.zones.forget()
        directory = dir_of(path)
        if directory and self.zone(directory, "folder").rule is ZoneRule.ENVIRONMENT:
            inside = (
                [directory]
                if directory in self.made_dirs
                else [f"{directory}/{n}" for n in self.layer.names_on_host(directory)]
            )
            for each in self.made_dirs.intersection(inside):
                self._gather(each)

    def _gather(self, top: str) -> None:
        """Take a directory that this run made on the host into the layer."""
        layer, zone, pending = self.layer, self.zone(top, "folder"), [top]
        copies: list[tuple[str, os.stat_result]] = []
        while pending:
            if (held := layer.in_layer(path := pending.pop())) and not is_dir(held):
                continue
            with layer.pin_on_host(path) as pinned:
                self.copy_in(path, pinned, replace(zone, rule=ZoneRule.HELD))
                if is_dir(pinned.status):
                    pending += [f"{path}/{name}" for name in layer.names_on_host(path)]
                    with layer.pin_in_layer(path) as copy:
                        self.run.broker.host.on_dir_replaced(pinned, copy)
                else:
                    copies.append((path, pinned.status))
        for path, status in copies:
            with layer.pin_in_layer(path) as copy:
                self.follow_copy(path, status, copy)
        self.host_writer.remove(top)
        self.made_dirs.discard(top)
        self.bases.renew(top)

    def follow_copy(self, path: str, original: os.stat_result, copy: Pinned) -> None:
        """Switch the worker's descriptors to the copy of a file that is about to be removed."""
        broker, inode = self.run.broker, host.inode_of(original)
        if inode in broker.provenance.writers:  # or undo would take it for something that the user has saved
            broker.provenance.note_written(original)
        broker.host.on_copied(self.top + path, inode, copy)

    def _is_own_dir(self, path: str, pinned: Pinned) -> bool:
        """Whether the worker made this directory over a whiteout, so that its mode and times are the layer's."""
        if not stat.S_ISDIR(pinned.status.st_mode):
            return False
        return (status := self.layer.in_layer(path)) is not None and not is_mark(status)

    def _note_written(self, path: str, zone: Zone) -> None:
        if zone.rule is not ZoneRule.CACHE and zone.rule is not ZoneRule.LOCK:
            self.written.sweep(self.layer.has_say)
            self.written.add(path)
        if zone.rule in VETTED:
            self.waiting.sweep(self.layer.has_say)
            self.waiting.add(path)


class Run:
    """What all of a run's layers share."""

    def __init__(self, broker: Routing, drafts: str, git: Callable[[], str | None]) -> None:
        """`drafts` is the run's private directory, made on demand. `git` finds a git that no worker can change."""
        self.broker = broker
        self.git = git
        self.layers: list[Changes] = []  # the workspace's comes first
        self.writable: list[str] = []  # on the host
        self._drafts = drafts

    def new_draft(self) -> str:
        os.makedirs(self._drafts, mode=0o700, exist_ok=True)
        return f"{self._drafts}/{os.urandom(8).hex()}"

    def place_of(self, host_path: str) -> tuple[Changes, str] | None:
        holders = [each for each in self.layers if f"{host_path}/".startswith(f"{each.on_host}/")]
        holder = max(holders, key=lambda each: len(each.on_host), default=None)
        return (holder, host_path[len(holder.on_host) :]) if holder else None


def _require_writable(directory: Pinned) -> None:
    """Make the permission check that Linux would have made, had the change gone to the host."""
    if not directory.status.st_mode & stat.S_IWUSR:
        raise host.error(errno.EACCES)
