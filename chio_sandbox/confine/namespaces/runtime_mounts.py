"""Mounting the runtime's directories, in init's own mount namespace.

Each is an overlay, whose inodes are its own, so that a host's socket or FIFO in it is dead.
"""

import errno
import os
import stat
from contextlib import ExitStack, suppress

from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.events import CacheChanges
from chio_sandbox.confine.launch import BindBeneathMask, Launch, MountOverlay, MountReadOnly
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files, mounts
from chio_sandbox.linux.mounts import READ_ONLY, UNPRIVILEGED

plain_binds: list[str] = []  # the host's directories that no overlay covers, in which a FIFO may yet appear


def take_dirs(launch: Launch, idmapped: dict[str, int], stage: str) -> dict[str, int]:
    """Make a detached mount of each runtime directory, with the caller's ids. `add_layers` adds the masks."""
    directories = [each for each in launch.operations if isinstance(each, MountReadOnly | MountOverlay)]
    taken, sources = {}, dict(idmapped)
    for directory in directories:  # open the sources first, as one may lie under `stage`
        with step(f"mount {directory.path}"):
            if directory.path not in idmapped:
                sources[directory.path] = files.pin_exact(directory.source)
    # A layer that is named by a path must be attached, so each is piled on `stage`.
    with ExitStack() as undo, step("mount the runtime"):
        empty = mounts.new("tmpfs", READ_ONLY | UNPRIVILEGED, mode="0755", uid=launch.who.uid, gid=launch.who.gid)
        undo.callback(os.close, empty)
        mounts.attach(empty, stage)
        for directory in directories:
            path, source = directory.path, sources[directory.path]
            with step(f"mount {path}"):
                if isinstance(directory, MountReadOnly):
                    if path in idmapped:
                        mounts.attach(source, stage)
                    taken[path] = _read_only(source, empty, path)
                else:
                    taken[path] = os.dup(source) if path in idmapped else mounts.clone(source, READ_ONLY | UNPRIVILEGED)
                os.close(source)
    return taken


def add_layers(launch: Launch, taken: dict[str, int], stage: str, channel: Channel) -> dict[str, int]:
    """The mounts that take the place of the bare ones. Call it as the worker's user, with scratch at `stage`."""
    made, sources = {}, {}
    for number, operation in enumerate(launch.operations):
        path = operation.path
        with step(f"mount {path}"):
            if isinstance(operation, MountOverlay):
                sources[path] = f"{stage}/{number}/source"
                made[path] = _overlay(operation, taken[path], f"{stage}/{number}", channel)
            elif isinstance(operation, BindBeneathMask):
                with suppress(FileNotFoundError):  # the host has just cleaned its cache
                    made[path] = _part_of(paths.rebase(path, operation.overlay, sources[operation.overlay]))
    return made


def bind(path: str, attributes: int) -> int:
    with step(f"mount {path}"):
        return _part_of(path, attributes)


def _overlay(overlay: MountOverlay, bare: int, top: str, channel: Channel) -> int:
    source, mask, upper, work = (f"{top}/{part}" for part in ("source", "mask", "upper", "work"))
    for directory in (top, source, mask, upper, work):
        os.mkdir(directory)
        os.chmod(directory, 0o755)
    mounts.attach(bare, source)
    os.close(bare)
    for masked, stand_in in overlay.masks.items():
        _cover(paths.rebase(masked, overlay.path, mask), stand_in)
    lower = f"{mask}:{source}"
    if overlay.kind == "amendable":
        return _amendable(source, upper, work, overlay.path)
    if overlay.kind == "cache":
        made = _copy_on_write(lower, upper, work, overlay.needs_xattrs)
        if overlay.reports_changes:
            channel.hand_over(CacheChanges(os.fsencode(overlay.path), fds=(os.open(upper, os.O_RDONLY),)))
        return made
    try:
        return mounts.new("overlay", READ_ONLY | UNPRIVILEGED, lowerdir=lower, userxattr=None)
    except OSError:
        if not overlay.path.endswith("/bin"):  # a virtualenv's bin always has masks, and is small enough to copy
            reason = f"it holds the credential file {next(iter(overlay.masks))}, and overlayfs can't cover it"
            raise OSError(errno.ENOTSUP, reason) from None
        _fill_in(mask, source)
        return _part_of(mask, READ_ONLY | UNPRIVILEGED)


def _fill_in(mask: str, source: str) -> None:
    """Make `mask` a copy of what an overlay of it on `source` would show."""
    covered = set(os.listdir(mask))
    for name in covered.union(os.listdir(source)):
        copy, original = f"{mask}/{name}", f"{source}/{name}"
        with suppress(FileNotFoundError, PermissionError):  # out of the worker's reach too
            mode = os.lstat(copy if name in covered else original).st_mode
            if stat.S_ISDIR(mode):
                os.makedirs(copy, exist_ok=True)
                _fill_in(copy, original)
            elif name in covered:
                if stat.S_ISCHR(mode):
                    os.unlink(copy)
            elif stat.S_ISLNK(mode):
                os.symlink(os.readlink(original), copy)
            elif stat.S_ISREG(mode):
                with open(original, "rb") as reading, open(copy, "xb") as writing:
                    os.fchmod(writing.fileno(), mode & 0o777 | stat.S_IRUSR)
                    while piece := reading.read(1 << 20):
                        writing.write(piece)


def _part_of(directory: str, attributes: int = 0) -> int:
    with files.closing(files.pin_exact(directory)) as source:
        return mounts.clone(source, attributes)


def _read_only(source: int, empty: int, path: str) -> int:
    with suppress(OSError):
        return mounts.overlay(source, empty)
    _require_no_channels(source, path)
    plain_binds.append(path)
    return mounts.clone(source, READ_ONLY | UNPRIVILEGED)


def _cover(path: str, stand_in: str | None) -> None:
    umask = os.umask(0o022)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if stand_in is None:
        os.mknod(path, stat.S_IFCHR, 0)
    else:
        with open(path, "xb") as file:
            file.write(os.fsencode(stand_in))
    os.umask(umask)


def _copy_on_write(lower: str, upper: str, work: str, needs_xattrs: bool) -> int:
    """Mount a writable overlay of the cache. If that fails, return an empty directory instead."""
    with suppress(OSError):
        if needs_xattrs:  # to move a directory into the cache, as uv does; tmpfs has them from Linux 6.6
            os.setxattr(work, "user.chio", b"")
        return _with_upper(lower, upper, work)
    return _part_of(upper)


def _amendable(source: str, upper: str, work: str, path: str) -> int:
    with suppress(OSError):
        return _with_upper(source, upper, work)
    bare = _part_of(source, READ_ONLY | UNPRIVILEGED)
    _require_no_channels(bare, path)
    return bare


def _with_upper(lower: str, upper: str, work: str) -> int:
    return mounts.new(
        "overlay", UNPRIVILEGED, lowerdir=lower, upperdir=upper, workdir=work, userxattr=None, index="off"
    )


def _require_no_channels(source: int, path: str) -> None:
    """Refuse a tree with a socket or FIFO: without overlayfs, a bind mount would connect the worker to the host."""
    top = files.by_descriptor(source)
    for directory, _, names in os.walk(top):
        for name in names:
            with suppress(FileNotFoundError, PermissionError):  # out of the worker's reach too
                if stat.S_IFMT(os.lstat(f"{directory}/{name}").st_mode) in (stat.S_IFSOCK, stat.S_IFIFO):
                    found = paths.rebase(f"{directory}/{name}", top, path)
                    raise OSError(errno.ENOTSUP, f"it holds the socket or FIFO {found}, and overlayfs can't cover it")
