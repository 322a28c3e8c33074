"""Requests about a file's size, mode, times and extended attributes."""

import errno
import os
import stat

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.fuse.nodes import Handle, Node
from chio_sandbox.brokers.files.fuse.tree import Tree
from chio_sandbox.brokers.files.operations.attributes import AttributeOperations, NewAttributes, Time
from chio_sandbox.brokers.files.operations.looking import LookupOperations
from chio_sandbox.linux import files, fuse
from chio_sandbox.linux.fuse import Request


class Attributes:
    def __init__(self, tree: Tree, handles: dict[int, Handle]) -> None:
        self._tree = tree
        self._handles = handles
        self._operations = AttributeOperations(tree.service, tree)
        self._lookups = LookupOperations(tree.service, tree)

    def setattr(self, request: Request, node: Node, valid: int, handle_id: int, size: int, *rest: int) -> bytes:
        tree = self._tree
        atime, mtime, atime_ns, mtime_ns, mode, uid, gid = rest
        accessed = _time(valid & fuse.SET_ATIME, valid & fuse.SET_ATIME_NOW, atime, atime_ns)
        modified = _time(valid & fuse.SET_MTIME, valid & fuse.SET_MTIME_NOW, mtime, mtime_ns)
        new = NewAttributes(
            size if valid & fuse.SET_SIZE else None,
            stat.S_IMODE(mode) if valid & fuse.SET_MODE else None,
            uid if valid & fuse.SET_UID else None,
            gid if valid & fuse.SET_GID else None,
            (accessed, modified) if valid & (fuse.SET_ATIME | fuse.SET_MTIME) else None,
        )
        if new == NewAttributes():
            return tree.changed_reply(node, self._lookups.status(node))
        named, handle = tree.name_to_change(node), self._handles.get(handle_id) if valid & fuse.SET_HANDLE else None
        status = self._operations.change(named, new, handle.fd if handle else None)
        if new.size is not None:
            tree.mapped_pages.forget(node)
            node.size_in_linux, node.outgrown = new.size, ()
        if new.mode is not None and stat.S_ISDIR(status.st_mode) and not new.mode & stat.S_IXUSR:
            node.just_closed = True
            for below in node.descendants():  # otherwise Linux would answer stat from its cache
                tree.note_changed(below)
        if named is not node:
            tree.note_changed(named)
        return tree.changed_reply(node, status)

    def getxattr(self, request: Request, node: Node, room: int, name: str) -> bytes:
        return _sized(self._operations.get_xattr(node, name), room)

    def listxattr(self, request: Request, node: Node, room: int) -> bytes:
        return _sized(b"".join(os.fsencode(name) + b"\0" for name in self._operations.list_xattrs(node)), room)

    def setxattr(self, request: Request, node: Node, flags: int, name: str) -> bytes:
        self._operations.set_xattr(self._tree.name_to_change(node), name, request.data, flags)
        return b""

    def removexattr(self, request: Request, node: Node, name: str) -> bytes:
        self._operations.remove_xattr(self._tree.name_to_change(node), name)
        return b""


def _time(is_set: int, is_now: int, seconds: int, nanoseconds: int) -> Time:
    if not is_set:
        return 0, files.UTIME_OMIT
    return (0, files.UTIME_NOW) if is_now else (seconds, nanoseconds)


def _sized(value: bytes, room: int) -> bytes:
    if room == 0:
        return fuse.size_reply(len(value))
    if len(value) > room:
        raise host.error(errno.ERANGE)
    return value
