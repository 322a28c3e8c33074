"""Flattening a plan into the launch that a back end carries out."""

import os
from collections.abc import Iterator

from chio_sandbox.brokers.files.view import ViewEntry
from chio_sandbox.confine.launch import (
    CONTROL_DIR,
    CONVERSATION_LINK,
    CONVERSATIONS,
    HOME,
    LAST_TOOL_LISTS,
    SESSION,
    SHARED_CONVERSATION,
    TOOL_LISTS,
    TOOL_LISTS_LINK,
    BindBeneathMask,
    BindDevice,
    BindFile,
    BindHome,
    BindServed,
    BindSocket,
    CopySymlink,
    Launch,
    MakeDir,
    MakeFile,
    MakeSymlink,
    MountControl,
    MountOverlay,
    MountPrivate,
    MountReadOnly,
    MountScratch,
    Operation,
)
from chio_sandbox.confine.streams import StreamPlan
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.planning import broker_ports, environment
from chio_sandbox.planning.plan import DEVICES, SCRATCH, Plan
from chio_sandbox.planning.toolchains.runtime import is_system

_FOLLOWED_AT_EACH_START = ("/bin", "/lib", "/lib64")


def launch_of(plan: Plan, streams: StreamPlan, run: str, writable: WorkerWritable) -> Launch:
    spec = plan.spec
    return Launch(
        command=() if spec.command == SESSION else spec.command,
        cwd=spec.start_in or spec.cwd,
        variables={**plan.all_variables, "CHIO_RUN": run},
        who=plan.who,
        limits=spec.limits,
        expires=spec.expires,
        streams=streams,
        operations=tuple(_operations(plan)),
        writable=(*plan.scratch, "/dev/mqueue", *plan.shown),
        listeners=tuple(plan.ports),
        foreign_addresses=broker_ports.foreign_addresses(broker_ports.reachable(spec)),
        home_files=spec.home_files,
        tool_settings=plan.caches.tool_settings,
        home_symlinks=plan.home_symlinks,
        conversations_at=spec.resume.directory if spec.resume and spec.conversation and plan.kept_home else "",
        library_path=":".join(environment.loading_paths(os.environ, writable).get("LD_LIBRARY_PATH", ())),
    )


def _operations(plan: Plan) -> Iterator[Operation]:
    """Scratch covers part of the broker's tree, so what the view has there is made again in the scratch directory.

    A resource is bound back from underneath. So is its parent directory, or `mv file ..` would lose the file to
    scratch. Directories further up stay scratch, since programs need names such as /tmp/pytest-of-USER.
    """
    mounts = {mount.path: mount for mount in _mounts(plan)}
    parents = {paths.split(place)[0] for place in plan.shown}
    for path, entry in plan.view.entries():
        holder = next((above for above in paths.ancestors(path) if above in mounts or above in plan.shown), None)
        if holder in plan.scratch:
            yield _made_again(path, entry)
            if entry.resource or (path in parents and {path, holder}.isdisjoint(plan.runtime.layered)):
                mounts[path] = BindServed(path)
        if path == HOME and isinstance(mounts.get(path), MountScratch) and not entry.children:
            yield MountScratch(path, 0o700, watched=tuple(plan.home_dirs))
        elif path in mounts:
            yield mounts[path]
        elif entry.kind == "link" and path in _FOLLOWED_AT_EACH_START:
            yield CopySymlink(path, entry.content)
    yield from (BindSocket(each.real) for each in plan.spec.sockets)


def _made_again(path: str, entry: ViewEntry) -> Operation:
    if entry.kind == "link":
        return MakeSymlink(path, entry.content)
    return MakeDir(path) if entry.kind == "folder" else MakeFile(path)


def _mounts(plan: Plan) -> Iterator[Operation]:
    """Of two at one path, the later counts."""
    runtime = plan.runtime
    for path in plan.scratch:
        yield MountScratch(path, 0o1777 if path in SCRATCH and path != HOME else 0o700)
    yield from map(BindDevice, DEVICES)
    yield from (BindFile(path, path, idmapped=not is_system(path)) for path in runtime.files)
    if plan.kept_home:
        yield BindHome(HOME, plan.kept_home)
    yield from (_runtime_dir(plan, path) for path in runtime.directories)
    yield from (BindBeneathMask(path, layer) for layer, inner in plan.caches.unmasked.items() for path in inner)
    yield MountPrivate("/proc", "proc")
    yield MountPrivate("/dev/pts", "devpts")
    yield MountPrivate("/dev/mqueue", "mqueue")
    yield MountControl(CONTROL_DIR, plan.control_files, _links_into_home(plan) if plan.kept_home else {})


def _links_into_home(plan: Plan) -> dict[str, str]:
    """Runs share a kept home, and these lead each to its own part."""
    from hashlib import sha256

    lists = [file for file in plan.spec.home_files if file.lists_tools]
    version = sha256(ascii(lists).encode()).hexdigest()[:16] if lists else LAST_TOOL_LISTS
    return {
        CONVERSATION_LINK: f"{HOME}/{CONVERSATIONS}/{plan.spec.conversation or SHARED_CONVERSATION}",
        TOOL_LISTS_LINK: f"{HOME}/{TOOL_LISTS}/{version}",
    }


def _runtime_dir(plan: Plan, path: str) -> Operation:
    runtime, source = plan.runtime, plan.source_of(path)
    # In the system's directories the worker reads what anyone may, and a build cache is the worker's already.
    idmapped = not is_system(path) and path not in plan.caches.builds
    if path not in runtime.masks:
        return MountReadOnly(path, source, idmapped)
    masks = {masked: runtime.stand_ins.get(masked) for masked in runtime.masks[path]}
    if path in runtime.amendable:
        return MountOverlay(path, source, idmapped, masks, "amendable")
    if path in runtime.layered:
        needs_xattrs = bool(masks) and path in plan.scratch
        return MountOverlay(path, source, idmapped, masks, "cache", needs_xattrs, path in plan.caches.builds)
    return MountOverlay(path, source, idmapped, masks, "read-only")
