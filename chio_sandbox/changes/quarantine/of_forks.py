"""A fork's apply keeps the same things from the host as a run does: they go to the project's quarantine."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import msgspec

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.quarantine import sidecars, upkeep, upper
from chio_sandbox.brokers.files.quarantine.bases import Base, Bases
from chio_sandbox.brokers.files.quarantine.changes import Changes, Run
from chio_sandbox.brokers.files.quarantine.layer import SIDECAR, Layer, dir_of, is_dir, name_of
from chio_sandbox.brokers.files.quarantine.routing import Routing
from chio_sandbox.changes.forks import recheck
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import Difference, Version, dirs_above, is_folder
from chio_sandbox.guards.quarantine.zone import VETTED, Zone, ZoneRule
from chio_sandbox.guards.quarantine.zones import QuarantinePolicy, Zones
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.policy.guards import quarantine_policy
from chio_sandbox.policy.guards.selection import MadeHere
from chio_sandbox.store.forks import ForkRecord
from chio_sandbox.store.quarantines import QuarantineDir
from chio_sandbox.store.state_dir import StateDir


class ForkQuarantine:
    def __init__(self, state: StateDir, fork: ForkRecord) -> None:
        self._state, self._fork = state, fork
        self._directory = QuarantineDir.of(state.path, fork.workspace, fork.id)

    def roots(self) -> list[str]:
        """What the fork's runs have left in it."""
        if not os.path.exists(self._directory.bases):
            return []
        with self._layer(self._directory) as layer:
            roots = paths.outermost(base.root for base in self._recent(layer) if not base.quiet)
            return [root[1:] for root in map(paths.from_wire, roots) if upkeep.has_changes(layer, root)]

    def divert(self, source: Source, edits: list[Difference]) -> list[Difference]:
        """Returns the edits that may reach the project, and puts the others in the fork's quarantine.

        The fork's runs have held those back already, unless they ran with the quarantine off, or the user has since
        named a file in their settings, or made a repository or an environment around it.
        """
        earlier = [
            QuarantinePolicy(holds, True, [*map(paths.from_wire, named)], [*map(paths.from_wire, endings)])
            for holds, named, endings in self._directory.policies()
        ] or [QuarantinePolicy(holds=False)]
        policy = quarantine_policy.choose(recheck.plan_of(self._state, source.workspace))
        with self._layer(self._directory) as layer:
            zones = Zones(paths.WORKSPACE, policy, _MarksAfter(layer, edits))
            marks_then = _MarksAfter(layer, edits, until=self._fork.created_at)
            lax = [Zones(paths.WORKSPACE, each, marks_then) for each in earlier]
            gone = {f"/{edit.path}" for edit in edits if edit.after is None}
            held = {edit.path: zone for edit in edits if (zone := _held_in(zones, edit, gone))}
            if all(_held_in(each, edit, gone) for edit in edits if edit.path in held for each in lax):
                return edits
            vetted = {path for path, zone in held.items() if zone.rule in VETTED}
            diverted = vetted | {
                edit.path for edit in edits if edit.path in held and not all(_held_in(each, edit, gone) for each in lax)
            }
            # A directory can't go, or become a file, while the project keeps something in it.
            holders = {directory for path in diverted for directory in dirs_above(path)}
            diverted |= {path for path, before, after in edits if path in holders and before and not is_folder(after)}
            bases = Bases(layer, self._directory.bases)
            for path, before, after in (edit for edit in edits if edit.path in diverted):
                bases.note(f"/{path}", held.get(path) or Zone(ZoneRule.HELD, f"/{path}"))
                if after or before:
                    _put(layer, f"/{path}", after)
        return [edit for edit in edits if edit.path not in diverted]

    def hand_on(self, taken: list[str]) -> None:
        """Once the project has the fork's other changes. It can be done again after a crash."""
        if not os.path.exists(self._directory.bases):
            return
        project = QuarantineDir.of(self._state.path, self._fork.workspace)
        with project.opened() as use, self._layer(self._directory) as source, ExitStack() as stack:
            with use.in_turn():
                target = stack.enter_context(self._layer(project))
            bases, changed = Bases(target, project.bases), {f"/{path}" for path in taken}
            theirs = {base.root for base in bases.read() if base.at >= self._fork.created_at and not base.quiet}
            roots = {base.root for base in self._recent(source)}
            for spelt in paths.outermost(roots):
                root = paths.from_wire(spelt)
                if spelt in theirs and target.in_layer(root):  # another run has changed it since the fork was made
                    upkeep.set_aside(target, root, project.aside)
                gained = sidecars.held_entries(target, root) if spelt in theirs else {}
                own = sidecars.held_entries(source, root)
                if any(gained[key] != own[key] for key in gained.keys() & own.keys()):
                    upkeep.set_aside(target, root + SIDECAR, project.aside)
                upper.drop(target, root)
                upkeep.copy_layer(source, target, root)
                sidecars.hold_entries(target, root, gained | own)
            entries = [base for base in Bases(source, self._directory.bases).read() if base.root in roots]
            bases.append(bases.restamped(base) if base.path and _is_beside(base, changed) else base for base in entries)
            self._vet(target, project, list(map(paths.from_wire, roots)))

    def _vet(self, layer: Layer, project: QuarantineDir, roots: list[str]) -> None:
        """Vet the files that were diverted to the quarantine only because nothing had vetted them."""
        zones = Zones(paths.WORKSPACE, QuarantinePolicy(), layer)
        waiting = [path for path in roots if zones.of(path, "file").rule in VETTED and layer.in_layer(path)]
        if not waiting:
            return
        plan = recheck.plan_of(self._state, self._fork.workspace)
        policy = msgspec.structs.replace(quarantine_policy.choose(plan), hides_credentials=False)
        files_on_host, drafts = Host(plan.view), f"{project.drafts}/{self._fork.id}"
        try:
            broker = Routing(files_on_host, Provenance(), MadeHere(plan, None))
            run = Run(broker, drafts, cache(lambda: quarantine_policy.trusted_program(plan, "git")))
            changes = Changes(layer, project.bases, paths.WORKSPACE, self._fork.workspace, policy, run)
            run.layers.append(changes)
            run.writable.append(changes.on_host)
            changes.settle_all(waiting)
        finally:
            files_on_host.close()
            upper.remove_dir(drafts)

    def _recent(self, layer: Layer) -> list[Base]:
        return [base for base in Bases(layer, self._directory.bases).read() if base.at >= self._fork.created_at]

    @contextmanager
    def _layer(self, directory: QuarantineDir) -> Iterator[Layer]:
        if directory.top() is None:
            upper.prepare(directory.upper)
            directory.create(self._fork.workspace)
        with Pinned(files.pin_exact(self._fork.workspace)) as base, Pinned(files.pin_exact(directory.upper)) as held:
            yield Layer(base.fd, held.fd)


class _MarksAfter:
    """The marker files that the project had before `until`, and those that the edits add."""

    def __init__(self, layer: Layer, edits: list[Difference], until: float = math.inf) -> None:
        self._layer = layer
        self._added = {f"/{edit.path}" for edit in edits if edit.after}
        self._until = until

    def exists(self, path: str) -> bool:
        return path in self._added or self._is_on_host(path)

    def start_on_host(self, path: str) -> bytes | None:
        return self._layer.start_on_host(path) if self._is_on_host(path) else b""

    def _is_on_host(self, path: str) -> bool:
        return (status := self._layer.on_host(path)) is not None and status.st_ctime < self._until


def _held_in(zones: Zones, edit: Difference, gone: set[str]) -> Zone | None:
    path, before, after = f"/{edit.path}", edit.before, edit.after
    if after and not (zone := zones.of(path, after.kind)).passes:
        return zone
    if before is None or (after and after.kind == before.kind):
        return None
    zone = zones.of(path, before.kind)
    goes_with_repository = zone.git in gone and zones.of(zone.git or "", "folder").removable
    return None if zone.removable or goes_with_repository or zone.rule is ZoneRule.CACHE else zone


def _put(layer: Layer, path: str, version: Version | None) -> None:
    if any(
        (above := layer.in_layer(directory)) and not is_dir(above)
        for directory in paths.ancestors(path)
        if directory != "/"
    ):
        return  # it is hidden already
    if version is None:
        upper.hide(layer, path)
        return
    if not (version.kind == "folder" and is_dir(layer.in_layer(path))):
        upper.drop(layer, path)
    if version.kind == "folder":
        with upper.pin_mirror(layer, path) as made:
            os.chmod(made.path, version.mode)
        return
    with upper.writing_in(layer, dir_of(path)) as directory:
        if version.kind == "link":
            os.symlink(version.content(), name_of(path), dir_fd=directory.fd)
            return
        with open(os.open(name_of(path), os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=directory.fd), "wb") as file:
            file.writelines(version.read() if version.read else ())
            os.fchmod(file.fileno(), version.mode & ~host.SET_ID_BITS)


def _is_beside(base: Base, changed: set[str]) -> bool:
    """Whether the apply itself has changed what the host has there."""
    path = paths.from_wire(base.path or "")
    return path in changed or (base.is_listing and any(dir_of(each) == path for each in changed))
