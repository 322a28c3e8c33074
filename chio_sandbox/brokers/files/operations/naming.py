"""Making, removing and moving names. Each is admitted first, then done relative to a pinned directory."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import End, Pinned
from chio_sandbox.brokers.files.operations.base import CHANGE_DIR, Operations, T
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.brokers.files.quarantine import moves
from chio_sandbox.brokers.files.quarantine.changes import Changes
from chio_sandbox.brokers.files.quarantine.layer import Held, dir_of, name_of
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Kind, Touch, file_call
from chio_sandbox.linux import files


class NameOperations(Operations[T]):
    """A name is a single component. Those that make one return its status."""

    def mkdir(self, directory: T, name: str, mode: int) -> os.stat_result:
        self._admit(file_call("mkdir", Touch(Action.PLACE, self._name_of(directory, name), "folder")))
        return self._make(directory, name, "folder", lambda fd: os.mkdir(name, stat.S_IMODE(mode), dir_fd=fd))

    def mknod(self, directory: T, name: str, mode: int) -> os.stat_result:
        path, kind = self._name_of(directory, name), host.kind_of(mode)
        self._admit(file_call("create", Touch(Action.PLACE, path, kind, stat.S_IMODE(mode))))
        if stat.S_ISSOCK(mode):
            self._late_entries.note_socket(path, is_workers=True)
        return self._make(directory, name, kind, lambda fd: os.mknod(name, mode, dir_fd=fd))

    def symlink(self, directory: T, name: str, text: str) -> os.stat_result:
        placing = Touch(Action.PLACE, self._name_of(directory, name), "link", content=os.fsencode(text))
        self._admit(file_call("symlink", placing, text=paths.to_wire(text)))
        return self._make(directory, name, "link", lambda fd: os.symlink(text, name, dir_fd=fd))

    def link(self, existing: T, directory: T, name: str) -> os.stat_result:
        old, new, kind = self._name_of(existing), self._name_of(directory, name), host.kind_of(existing.mode)
        source, target = self._host.place(old, existing.resource), self._host.place(new, directory.resource)
        if not all(changes.may_link(path, kind) for changes, path in filter(None, (source, target))):
            # As between two mounts, this comes before any permission and refuses nothing: git copies instead.
            raise host.error(errno.EXDEV)
        placing = Touch(Action.PLACE, new, kind, source=old, linked=True)
        self._admit(file_call("link", Touch(Action.ALIAS, old), placing, target=paths.to_wire(new)))
        fork, is_held = self._host.fork, source and not source[0].zone(source[1], kind).passes
        # Some programs link a read-only file and insist on the same inode. A later change still copies.
        may_copy = is_held or self._host.prepare_change(old) or existing.mode & stat.S_IWUSR
        with self._pin_for_change(existing) if may_copy else self._pin_as_judged(existing) as pinned:
            if existing.is_orphan:
                raise host.error(errno.ESTALE)
            if fork:
                fork.require_space_to_copy(old, pinned)
            if not isinstance(pinned, Held) and (kept := self._host.recorder_of(old)):
                kept[0].changing(kept[1], pinned, may_write=True)  # through the new name

            def make(fd: int) -> None:
                files.link(pinned.fd, fd, name)
                status = self._rejoin(existing, pinned, fd, name) if fork and not is_held else pinned.status
                if pinned.status.st_nlink == 1 or self._provenance.is_linked_here(pinned.status):
                    self._provenance.note_names(status, pinned.status.st_nlink + 1)
                self._resolver.note_changed(existing)

            return self._make(directory, name, kind, make)

    def remove(self, directory: T, name: str, is_rmdir: bool) -> None:
        path = self._name_of(directory, name)
        self._admit(file_call("rmdir" if is_rmdir else "unlink", Touch(Action.REMOVE, path)))
        _require_movable(directory, name)
        with (
            self._pin_dir(directory, CHANGE_DIR) as pinned,
            self._host.pin_in(pinned, path, directory.resource) as doomed,
        ):
            self._host.require_as_judged(path, doomed.status)
            was_own = self._provenance.is_own(doomed.status)
            if stat.S_ISDIR(doomed.status.st_mode) != is_rmdir:
                raise host.error(errno.ENOTDIR if is_rmdir else errno.EISDIR)
            place = self._host.place(path, directory.resource)
            if not (place and place[0].remove(place[1], doomed, pinned)):
                self._host.remove(path, pinned, doomed)
            if place and is_rmdir:
                place[0].made_dirs.discard(place[1])
            self._note_removed(directory, name, doomed, was_own)

    def rename(self, directory: T, name: str, new_dir: T, new_name: str, flags: int = 0) -> tuple[os.stat_result, bool]:
        """Returns the status that the file had, and whether it had both names already, so that nothing moved."""
        exchanges = flags == files.RENAME_EXCHANGE
        old, new = self._name_of(directory, name), self._name_of(new_dir, new_name)
        touches = self._moving(old, new) + (self._moving(new, old) if exchanges else [])
        call = file_call("rename", *touches, target=paths.to_wire(new), **({"exchange": True} if exchanges else {}))
        if flags not in (0, files.RENAME_NOREPLACE, files.RENAME_EXCHANGE):
            self._refuse(call, "a rename can't leave a whiteout, which is a device node", errno.EINVAL)
        self._admit(call)
        _require_movable(directory, name)
        _require_movable(new_dir, new_name)
        with (
            self._pin_dir(directory, os.X_OK) as source,
            self._pin_dir(new_dir, os.X_OK) as target,
            self._host.pin_in(source, old, directory.resource) as moved,
            self._pin_if_there(target, new, new_dir) as other,
        ):
            if host.kind_of(moved.status.st_mode) != touches[1].kind:
                raise host.error(errno.ESTALE)
            replaced, exchanged = other.status if other else None, other if exchanges else None
            self._host.require_as_judged(old, moved.status)
            self._host.require_as_judged(new, replaced)
            is_idle = replaced is not None and host.inode_of(replaced) == host.inode_of(moved.status)
            if not is_idle:
                self._host.require_mode(source.status, os.W_OK)
                self._host.require_mode(target.status, os.W_OK)
            for path, each in ((old, moved), (new, exchanged)):
                # A directory that changes parent has its ".." rewritten.
                if each and new_dir.path != directory.path and stat.S_ISDIR(each.status.st_mode):
                    self._host.require_mode(each.status, os.W_OK)
                if each and self._host.fork:
                    self._host.fork.require_space_to_copy(path, each)
            was_own = replaced is not None and self._provenance.is_own(replaced)
            start, end = self._host.place(old, directory.resource), self._host.place(new, new_dir.resource)
            if start and end and not _is_plain(start, end, moved, exchanged):
                if exchanges or start[0] is not end[0]:
                    raise host.error(errno.EINVAL if exchanges else errno.EXDEV)
                is_written = host.inode_of(moved.status) in self._provenance.writers
                if self._host.hands_over and is_written and moved.status.st_nlink > 1:
                    raise host.error(errno.EXDEV)  # later writes would show under its other name; mv copies instead
                if not is_idle:
                    self._move_through_layer(*start, end[1])
                with self._host.pin(new, new_dir.resource) as arrived:
                    self._provenance.note_written(arrived.status)
                if not (left := os.fstat(moved.fd)).st_nlink:  # it was copied
                    self._provenance.note_deleted(left)
                self._resolver.note_changed(directory, name)
            else:
                self._rename_on_host((old, source, name), (new, target, new_name), moved, other, flags)
                if start and end and stat.S_ISDIR(moved.status.st_mode):
                    moves.follow(start[0], start[1], end[1])
                self._provenance.note_written(os.fstat(moved.fd))
            if exchanged:
                self._provenance.note_written(os.fstat(exchanged.fd))
            elif other:
                self._note_removed(new_dir, new_name, other, was_own, is_idle)
        return moved.status, is_idle

    def _rejoin(self, existing: T, old: Pinned, directory: int, name: str) -> os.stat_result:
        """Overlayfs shows a new hard link to a file of the project as another inode, with its own mode and locks.

        So the first name is made anew from the second. Returns the status that both then have.
        """
        with Pinned(files.pin_beneath(directory, name)) as new:
            was, now = host.inode_of(old.status), host.inode_of(new.status)
            if was == now or not _is_same_file(old, new):
                return old.status
            with self._resolver.pin_parent(existing) as parent, host.temporary_chmod(parent, stat.S_IWUSR):
                os.unlink(name_of(existing.path), dir_fd=parent.fd)
                files.link(new.fd, parent.fd, name_of(existing.path))
                if host.inode_of(parent.status) != host.inode_of(os.fstat(directory)):
                    os.utime(parent.path, ns=(parent.status.st_atime_ns, parent.status.st_mtime_ns))
            self._host.shown_inodes[now] = was
            if writers := self._provenance.writers[was]:
                self._provenance.move_writers(was, now, writers)
            with host.temporary_chmod(new, stat.S_IRUSR | stat.S_IWUSR):
                self._resolver.follow_new_inode(existing, new)
            return new.status

    def _moving(self, old: str, new: str) -> list[Touch]:
        status = self._host.status(old) if self._kernel.sees(old) else None
        return [
            Touch(Action.REMOVE, old, moved=True),
            Touch(Action.PLACE, new, status and host.kind_of(status.st_mode), source=old),
        ]

    def _rename_on_host(self, old: End, new: End, moved: Pinned, other: Pinned | None, flags: int) -> None:
        is_idle = other is not None and host.inode_of(other.status) == host.inode_of(moved.status)
        if not is_idle and (kept := self._host.recorder_of(old[0])):
            kept[0].moving(kept[1], self._host.view.host_path_of(new[0]), moved, other, flags == files.RENAME_EXCHANGE)
        if fork := self._host.fork:
            fork.rename(old, new, flags, self._provenance, self._host.require_live)
        else:
            files.rename(old[1].fd, old[2], new[1].fd, new[2], flags)

    def _move_through_layer(self, changes: Changes, old: str, new: str) -> None:
        def rename(old: str, new: str) -> None:
            pin = changes.layer.pin_on_host
            with pin(dir_of(old)) as source, pin(dir_of(new)) as target, pin(old) as moved:
                ends = (changes.top + old, source, name_of(old)), (changes.top + new, target, name_of(new))
                self._rename_on_host(*ends, moved, None, files.RENAME_NOREPLACE)

        moves.move(changes, old, new, rename)

    def _pin_if_there(self, pinned: Pinned, path: str, directory: T) -> AbstractContextManager[Pinned | None]:
        try:
            return self._host.pin_in(pinned, path, directory.resource)
        except FileNotFoundError:
            return nullcontext()

    def _make(self, directory: T, name: str, kind: Kind, make: Callable[[int], None]) -> os.stat_result:
        def make_and_look(fd: int) -> os.stat_result:
            make(fd)
            return os.stat(name, dir_fd=fd, follow_symlinks=False)

        path = paths.join(directory.path, name)
        status = self._make_in(directory, path, kind, make_and_look)
        if kind == "folder":  # it may stand in for one of the host's
            status = self._host.status(path, directory.resource) or status
        if stat.S_ISREG(status.st_mode):
            self._provenance.note_written(status)
        elif kind == "link":  # undo must tell it from one that the user makes
            self._provenance.on_written(status)
        return status

    def _note_removed(self, directory: T, name: str, removed: Pinned, was_own: bool, is_idle: bool = False) -> None:
        before, after = removed.status, os.fstat(removed.fd)
        if not after.st_nlink:
            self._provenance.note_deleted(after)
        elif was_own:
            self._provenance.note_written(after)  # losing a name changed its ctime
        if self._provenance.is_named_here(before) and not is_idle:
            self._provenance.note_names(before, before.st_nlink - 1)
        self._resolver.note_removed(directory, name, removed, after)


def _is_same_file(one: Pinned, other: Pinned) -> bool:
    """Whether both are one file, ignoring inode numbers. Another run may have replaced one of the names."""
    return len({(s.st_mode, s.st_size, s.st_ctime_ns, s.st_nlink) for s in map(os.fstat, (one.fd, other.fd))}) == 1


def _require_movable(directory: Target, name: str) -> None:
    if directory.entry and name in directory.entry.children:
        raise host.error(errno.EBUSY)


def _is_plain(start: tuple[Changes, str], end: tuple[Changes, str], moved: Pinned, exchanged: Pinned | None) -> bool:
    return moves.is_plain(*start, *end, moved) and (exchanged is None or moves.is_plain(*end, *start, exchanged))
