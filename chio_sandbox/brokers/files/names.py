"""Making, removing and moving names. Each is admitted first, then done relative to a pinned folder."""

import errno
import os
import stat
from collections.abc import Callable

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.nodes import Node
from chio_sandbox.brokers.files.tree import Tree
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Touch, file_call
from chio_sandbox.linux import files
from chio_sandbox.linux.fuse import Request

_CHANGE_FOLDER = os.W_OK | os.X_OK


class Names:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def mkdir(self, request: Request, folder: Node, mode: int, name: str) -> bytes:
        mode = stat.S_IMODE(mode)
        self._tree.kernel.admit(file_call("mkdir", Touch(Action.PLACE, self._tree.name_of(folder, name), "folder")))
        return self._make(folder, name, lambda fd: os.mkdir(name, mode, dir_fd=fd))

    def mknod(self, request: Request, folder: Node, mode: int, name: str) -> bytes:
        placing = Touch(Action.PLACE, self._tree.name_of(folder, name), host.kind_of(mode), stat.S_IMODE(mode))
        self._tree.kernel.admit(file_call("create", placing))
        return self._make(folder, name, lambda fd: os.mknod(name, mode, dir_fd=fd))

    def symlink(self, request: Request, folder: Node, name: str, text: str) -> bytes:
        placing = Touch(Action.PLACE, self._tree.name_of(folder, name), "link", content=os.fsencode(text))
        self._tree.kernel.admit(file_call("symlink", placing, text=paths.to_wire(text)))
        return self._make(folder, name, lambda fd: os.symlink(text, name, dir_fd=fd))

    def link(self, request: Request, folder: Node, existing: int, name: str) -> bytes:
        tree = self._tree
        node = tree.nodes[existing]
        old, new = tree.name_of(node), tree.name_of(folder, name)
        if node.is_orphan:
            raise host.error(errno.ENOENT)
        placing = Touch(Action.PLACE, new, host.kind_of(node.mode), source=old, linked=True)
        tree.kernel.admit(file_call("link", Touch(Action.ALIAS, old), placing, target=paths.to_wire(new)))
        with tree.pin_for_change(node) as pinned:
            if node.is_orphan:
                raise host.error(errno.ENOENT)

            def make(fd: int) -> None:
                files.link(pinned.fd, fd, name)
                if pinned.status.st_nlink == 1 or tree.provenance.is_linked_here(pinned.status):
                    tree.provenance.note_names(pinned.status, pinned.status.st_nlink + 1)
                tree.connection.expire_attributes(node.id)

            return self._make(folder, name, make)

    def unlink(self, request: Request, folder: Node, name: str) -> bytes:
        return self._remove("unlink", os.unlink, folder, name)

    def rmdir(self, request: Request, folder: Node, name: str) -> bytes:
        return self._remove("rmdir", os.rmdir, folder, name)

    def rename(self, request: Request, folder: Node, new_folder: int, name: str, new_name: str) -> bytes:
        return self.rename2(request, folder, new_folder, 0, name, new_name)

    def rename2(
        self, request: Request, folder: Node, new_folder_id: int, flags: int, name: str, new_name: str
    ) -> bytes:
        tree = self._tree
        new_folder = tree.nodes[new_folder_id]
        if flags not in (0, files.RENAME_NOREPLACE, files.RENAME_EXCHANGE):
            raise host.error(errno.EINVAL)
        exchanges = flags == files.RENAME_EXCHANGE
        old, new = tree.name_of(folder, name), tree.name_of(new_folder, new_name)
        touches = self._moving(old, new) + (self._moving(new, old) if exchanges else [])
        details = {"exchange": True} if exchanges else {}
        tree.kernel.admit(file_call("rename", *touches, target=paths.to_wire(new), **details))
        _require_movable(folder, name)
        _require_movable(new_folder, new_name)
        with (
            tree.pin_folder(folder, _CHANGE_FOLDER) as source,
            tree.pin_folder(new_folder, _CHANGE_FOLDER) as target,
            Pinned(files.pin_beneath(source.fd, name)) as moved,
        ):
            if host.kind_of(moved.status.st_mode) != touches[1].kind:
                raise host.error(errno.ESTALE)
            replaced = _status_in(target, new_name)
            # Between two names of one file the host does nothing. Linux moves the node all the same.
            is_idle = replaced is not None and host.inode_of(replaced) == host.inode_of(moved.status)
            if new_folder is not folder:  # a folder that changes parent has its ".." rewritten
                for status in (moved.status, replaced if exchanges else None):
                    if status and stat.S_ISDIR(status.st_mode):
                        tree.require_mode(status, os.W_OK)
            files.rename(source.fd, name, target.fd, new_name, flags)
            for status in (os.fstat(moved.fd), _status_in(source, name) if exchanges else None):
                if status:
                    tree.provenance.note_written(status)
        ends = [(folder.child(name), new_folder, new_name)]
        if exchanges:
            ends.append((new_folder.child(new_name), folder, name))
        elif replaced and not is_idle:
            self._note_removed(new_folder, new_name, replaced)
        tree.nodes.move([(node, parent, label) for node, parent, label in ends if node])
        return b""

    def _moving(self, old: str, new: str) -> list[Touch]:
        status = self._tree.host.status(old) if self._tree.kernel.sees(old) else None
        return [
            Touch(Action.REMOVE, old),
            Touch(Action.PLACE, new, status and host.kind_of(status.st_mode), source=old),
        ]

    def _make(self, folder: Node, name: str, make: Callable[[int], None]) -> bytes:
        with self._tree.pin_folder(folder, _CHANGE_FOLDER) as pinned:
            make(pinned.fd)
            status = os.stat(name, dir_fd=pinned.fd, follow_symlinks=False)
        if stat.S_ISREG(status.st_mode):
            self._tree.provenance.note_written(status)
        if earlier := folder.child(name):
            self._tree.nodes.orphan(earlier)
        return self._tree.entry_reply(folder, name, status)[1]

    def _remove(self, op: str, remove: Callable[..., None], folder: Node, name: str) -> bytes:
        tree = self._tree
        tree.kernel.admit(file_call(op, Touch(Action.REMOVE, tree.name_of(folder, name))))
        _require_movable(folder, name)
        with (
            tree.pin_folder(folder, _CHANGE_FOLDER) as pinned,
            Pinned(files.pin_beneath(pinned.fd, name)) as doomed,
        ):
            was_own = tree.provenance.is_own(doomed.status)
            remove(name, dir_fd=pinned.fd)
            after = os.fstat(doomed.fd)
        if was_own and after.st_nlink:
            tree.provenance.note_written(after)  # losing a name changed its ctime
        if node := folder.child(name):
            node.last_status = after
        self._note_removed(folder, name, doomed.status)
        return b""

    def _note_removed(self, folder: Node, name: str, before: os.stat_result) -> None:
        if self._tree.provenance.is_linked_here(before):
            self._tree.provenance.note_names(before, before.st_nlink - 1)
        if node := folder.child(name):
            self._tree.nodes.orphan(node)


def _require_movable(folder: Node, name: str) -> None:
    if folder.entry and name in folder.entry.children:
        raise host.error(errno.EBUSY)


def _status_in(folder: Pinned, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder.fd, follow_symlinks=False)
    except FileNotFoundError:
        return None
