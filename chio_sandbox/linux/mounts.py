"""Mounts. Most are made detached, as descriptors, and attached later."""

import os
import re
import struct

from msgspec import Struct

from chio_sandbox.linux.files import AT_EMPTY_PATH, AT_FDCWD, by_descriptor, closing
from chio_sandbox.linux.libc import checked, libc, syscall

READ_ONLY, NO_SUID, NO_DEVICES, NO_EXEC = 1, 2, 4, 8
UNPRIVILEGED = NO_SUID | NO_DEVICES

_OPEN_TREE, _MOVE_MOUNT, _FSOPEN, _FSCONFIG, _FSMOUNT, _MOUNT_SETATTR = 428, 429, 430, 431, 432, 442
_SET_FLAG, _SET_STRING, _CREATE = 0, 1, 6
_CLOEXEC = 1
_OPEN_TREE_CLONE = 1
_FROM_EMPTY_PATH = 4
_MS_BIND, _MS_REC, _MS_PRIVATE, _MS_SLAVE = 0x1000, 0x4000, 0x40000, 0x80000
_MNT_DETACH = 2
_ID_MAPPED = 0x100000


class MountInfo(Struct, frozen=True):
    path: str
    kind: str
    root: str
    options: tuple[str, ...]


def new(kind: str, attributes: int, **options: str | int | None) -> int:
    """A new file system. An option whose value is None is a flag."""
    with closing(syscall(_FSOPEN, kind.encode(), _CLOEXEC, subject=kind)) as context:
        for name, value in options.items():
            command, text = (_SET_FLAG, None) if value is None else (_SET_STRING, os.fsencode(str(value)))
            syscall(_FSCONFIG, context, command, name.encode(), text, 0, subject=kind)
        syscall(_FSCONFIG, context, _CREATE, None, None, 0, subject=kind)
        return syscall(_FSMOUNT, context, _CLOEXEC, attributes, subject=kind)


def clone(source: int, attributes: int = 0, owners_as_in: int | None = None) -> int:
    """A bind mount of what `source` holds, without the mounts beneath it.

    With `owners_as_in`, a user namespace, the ids on disk are read as ids of that namespace.
    """
    mount = syscall(_OPEN_TREE, source, b"", _OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH)
    if owners_as_in is not None:
        attributes |= _ID_MAPPED
    # MS_PRIVATE keeps the host's later mounts under the source from propagating into the clone.
    change = struct.pack("QQQQ", attributes, 0, _MS_PRIVATE, owners_as_in or 0)
    try:
        syscall(_MOUNT_SETATTR, mount, b"", AT_EMPTY_PATH, change, len(change))
    except OSError:
        os.close(mount)
        raise
    return mount


def overlay(source: int, empty_dir: int) -> int:
    """A read-only copy of a directory with inodes of its own, so the host's sockets and FIFOs in it lead nowhere."""
    layers = f"{by_descriptor(empty_dir)}:{by_descriptor(source)}"
    return new("overlay", READ_ONLY | UNPRIVILEGED, lowerdir=layers, userxattr=None)


def writable_overlay(lower: int, upper: int, work: int) -> int:
    """Changes go to `upper`, as whole files under their own names: `userxattr` rules out redirects.

    With xino, a file keeps its inode number when it is copied up, even to another file system.
    """
    layers = {"lowerdir": by_descriptor(lower), "upperdir": by_descriptor(upper), "workdir": by_descriptor(work)}
    return new("overlay", UNPRIVILEGED, **layers, userxattr=None, index="off", xino="on")


def sync_file_system(fd: int) -> None:
    checked(libc.syncfs(fd))


def attach(mount: int, target: str) -> None:
    syscall(_MOVE_MOUNT, mount, b"", AT_FDCWD, os.fsencode(target), _FROM_EMPTY_PATH, subject=target)


def detach(target: str) -> None:
    checked(libc.umount2(os.fsencode(target), _MNT_DETACH), target)


def stop_propagation() -> None:
    checked(libc.mount(None, b"/", None, _MS_REC | _MS_PRIVATE, None))


def bind_privately(source: str, target: str) -> None:
    """In a new mount namespace, with the mounts beneath it. The host's unmounts still reach us."""
    only_follow_host()
    bind_tree(source, target)


def only_follow_host() -> None:
    checked(libc.mount(None, b"/", None, _MS_REC | _MS_SLAVE, None))


def bind_tree(source: str, target: str) -> None:
    checked(libc.mount(os.fsencode(source), os.fsencode(target), None, _MS_REC | _MS_BIND, None), target)


def move_root_to(place: str) -> None:
    """Make the working directory the root, with the old one at that place in it."""
    checked(libc.pivot_root(b".", os.fsencode(place)))


def make_root_here() -> None:
    """Make the working directory the root, and drop the old root altogether."""
    move_root_to(".")
    detach(".")
    os.chdir("/")


def host_mounts() -> list[MountInfo]:
    def unescape(field: bytes) -> str:
        if b"\\" in field:
            field = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), field)
        return os.fsdecode(field)

    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.rstrip(b"\n").split(b" ") for line in table]
    return [
        MountInfo(unescape(row[4]), unescape(row[-3]), unescape(row[3]), tuple(unescape(row[-1]).split(",")))
        for row in rows
    ]
