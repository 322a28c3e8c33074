"""Resolving a worker's paths and descriptors. We have the user's authority, so this is what keeps us in the view.

Linux follows no symlink and no ".." for us. The walk builds a normal path in the view, one checked name at a time,
and each file is pinned from the top of its mount. A descriptor counts only as the path that leads to its file.
"""

import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from time import monotonic

from msgspec.structs import replace

from chio_sandbox.brokers.files.host import Inode, Pinned, error, inode_of, scan_dir, temporary_chmod
from chio_sandbox.brokers.files.quarantine.layer import as_handed_over
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.caller import field_of, read_text
from chio_sandbox.confine.seccomp.fifos import Fifos
from chio_sandbox.confine.seccomp.file_calls import Latest
from chio_sandbox.confine.seccomp.heirs import Heirs
from chio_sandbox.confine.seccomp.interfaces import Caller, Place, Processes
from chio_sandbox.confine.seccomp.mount import Mount
from chio_sandbox.confine.seccomp.mounts import Mounts
from chio_sandbox.confine.seccomp.procfs import Procfs
from chio_sandbox.confine.seccomp.served import Entry, ServedFiles
from chio_sandbox.confine.seccomp.terminals import Terminals
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Refused
from chio_sandbox.linux import files

_MOST_SYMLINKS = 40
_LONGEST_PATH = 1 << 15
_MOST_BYTES_PINNED = 1 << 23  # in one walk, whose cost grows with the square of its depth
_MOST_REMEMBERED, _MOST_ENTERED = 1024, 4096
_FRESH_SECONDS = 1
_CWD = files.AT_FDCWD
_DELETED = " (deleted)"
_UNREACHABLE = "(unreachable)"
_ONLY_LOOKING = {"stat", "lstat", "newfstatat", "statx", "readlink", "readlinkat"}
ACCESS = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK, os.O_RDWR: os.R_OK | os.W_OK}

_Spelling = tuple[str, str]  # the host path where a path starts, and all of it up to its last name
_Found = tuple[str, str, Place | None]  # a directory's path, a name, and what has that name


class Walker(ServedFiles):
    """`at` is a descriptor of the caller's, or AT_FDCWD. A Place from a private method is still to be closed."""

    def __init__(self, mounts: Mounts, service: FileService, processes: Processes) -> None:
        super().__init__(service, f"{mounts.run_dir.path}/frame")
        self._mounts = mounts
        self.procfs = Procfs(mounts, processes)
        self.terminals = Terminals()
        self.fifos = Fifos(mounts.run_dir.standins)
        self._stand_ins = f"{mounts.run_dir.standins}/"
        self.adopt_terminal = self.terminals.adopt
        # Directories that the walk has checked lately, and may pass unchecked. What is in one is still pinned from the
        # top of its mount, and judged by its whole path, so no stale entry can lead anywhere else.
        self._entered: dict[str, Place] = {}
        self._spelled: dict[_Spelling, Place | None] = {}  # the same, by how a path that needs no symlink names them
        self._fresh_until = 0.0
        self._last_names = Latest[Inode, str](_MOST_REMEMBERED)  # for files whose host paths don't tell
        self._stood_for = Latest[Inode, str](_MOST_REMEMBERED)
        self._heirs = Heirs()
        self.open_dir = mounts.open_dir
        self._host.on_dir_replaced = self._note_replaced

    def follow_view(self) -> None:
        self._mounts.follow_view()
        self.forget()

    def forget(self) -> None:
        """After a call's last walk, if it may move a directory or change its mode."""
        self._entered.clear()
        self._spelled.clear()
        self._fresh_until = monotonic() + _FRESH_SECONDS

    def find(self, caller: Caller, at: int, path: str, follows: bool = True) -> Place:
        """An empty path means `at` itself."""
        found = self._resolve(caller, at, path, follows or path[-1] == "/")[2] if path else self._at(caller, at)
        if found is None:
            raise error(errno.ENOENT)
        caller.held.append(found.pinned.fd)
        return found if caller.call in _ONLY_LOOKING else self._ready_for_use(caller, found)

    def find_name(self, caller: Caller, at: int, path: str, follows: bool = False) -> tuple[Place, str, Place | None]:
        """The directory, the last name, and what has that name. The name is "." where the path ends in no name.

        With a slash at the end, what is found is a directory. If nothing is, only a directory may get the name.
        A directory in a resource comes with no pin, since the operations make their own.
        """
        if not path:
            raise error(errno.ENOENT)
        above, name, found = self._resolve(caller, at, path, follows)
        directory = self._entered.get(above)
        if found:
            caller.held.append(found.pinned.fd)
            self._ready_for_use(caller, found)
            if name == ".":
                return found, name, found
        elif name == ".":  # a directory that we remember has gone
            raise error(errno.ENOENT)
        if not (directory and directory.resource):
            if not (directory := self._place(above)):
                raise error(errno.ENOENT)
            caller.held.append(directory.pinned.fd)
        if not stat.S_ISDIR(directory.mode):
            self.forget()
            raise error(errno.ESTALE)
        return directory, name, found

    def name_again(self, held: list[int], fd: int) -> Place:
        """Where the file behind one of the supervisor's own descriptors is now. It may be nameless."""
        held.append((place := self._named(Pinned(os.dup(fd)))).pinned.fd)
        return place

    def require_access(self, place: Place, access: int) -> None:
        """Must precede each use of what isn't served, since the dispatcher may have rights that the worker lacks.

        It checks the mode bits and `most_access`, and gives EROFS for writing to what is read-only.
        """
        kind, is_dir = place.kind, stat.S_ISDIR(place.mode)
        if access & os.W_OK and kind == "read-only" and (is_dir or stat.S_ISREG(place.mode)):
            raise error(errno.EROFS)
        if kind == "served":
            self._host.require_mode(place.pinned.status, access)
        is_locked = (kind == "proc" and not place.shown.endswith("/comm")) or (kind == "device" and is_dir)
        most = os.X_OK | (os.R_OK if is_locked else place.most_access)
        is_permitted = kind in ("served", "nameless") or self._mounts.table[place.mount].permits(
            place.pinned.status, access
        )
        if access & ~most or not is_permitted or not os.access(place.pinned.path, access):
            raise error(errno.EACCES)

    def require_room_in(self, directory: Place) -> None:
        """Before a name is added or removed. What is served is checked after its admission."""
        if directory.kind != "served":
            self.require_access(directory, os.W_OK | os.X_OK)
            if directory.kind != "writable":
                raise error(errno.EACCES)

    def link_text(self, caller: Caller, link: Place) -> bytes:
        if link.kind != "proc":
            return os.readlink(b"", dir_fd=link.pinned.fd)
        if text := self.procfs.plain_text(caller, link.shown):
            return text.encode()
        behind = self._behind_link(caller, link)
        with behind.pinned:
            return os.fsencode(behind.shown)

    def entries(self, directory: Place) -> Iterable[Entry]:
        """As `host.list_dir` but lazy, with mounts and without masks. It admits the listing of what is served."""
        if directory.kind == "served":
            return self._served_entries(directory)
        self.require_access(directory, os.R_OK)
        if directory.kind in ("proc", "device"):
            return self.procfs.entries(directory) if directory.kind == "proc" else self.terminals.entries()
        mount, listed = self._mounts.table[directory.mount], chain.from_iterable(scan_dir(directory.pinned))
        if not mount.masked:
            return listed
        named = ((f"{directory.shown}/{each[0]}", each) for each in listed)
        return (each for path, each in named if not mount.hides(path) or path in self._mounts.table)

    def is_runtime_dir(self, shown: str) -> bool:
        """Whether a walk has just found that path to be a directory, where no worker can change it."""
        known = self._entered.get(shown)
        return known is not None and known.kind == "read-only" and monotonic() < self._fresh_until

    def number_above(self, caller: Caller, directory: Place) -> int:
        """The inode number of its parent."""
        above = paths.split(directory.shown)[0]
        return (self._entered.get(above) or self.find(caller, _CWD, above)).pinned.status.st_ino

    def stand_in(self, status: os.stat_result, place: Place) -> None:
        """The worker is about to get this other file as that place."""
        self._stood_for.keep(inode_of(status), place.shown)

    def note_link(self, existing: Place, made: Place) -> None:
        is_same = inode_of(existing.pinned.status) == inode_of(made.pinned.status)  # or it was copied first
        self._heirs.note(existing.pinned if is_same else made.pinned, made.pinned)

    def as_orphan(self, place: Place) -> Place:
        """A deleted file as what it last was, to be judged by that path. Any other place is returned as it is."""
        if place.kind != "nameless" or not place.shown.endswith(_DELETED) or place.shown.startswith("/memfd:"):
            return place
        mount, target, _ = self._mounts.locate(place.shown.removesuffix(_DELETED))
        if mount.kind == "writable" and not place.pinned.status.st_nlink:
            return replace(place, kind="writable", mount=mount.path, most_access=os.R_OK | os.W_OK)
        if mount.kind != "served" or not target.resource or target.entry:
            return place
        # Its directory may have moved since. So it is read only by a descriptor's right, or by the name that it lost.
        lost = self._service.provenance.lost_names.get(inode_of(place.pinned.status))
        may_change = stat.S_ISDIR(place.mode) or inode_of(place.pinned.status) in self._service.provenance.writers
        if may_change and place.pinned.status.st_nlink and not lost:  # that ending may be part of its name
            return place
        most = os.W_OK | (os.R_OK if lost else place.most_access)
        path = lost or target.path
        return replace(place, path=path, resource=target.resource, is_orphan=True, kind="served", most_access=most)

    def _note_replaced(self, old: Pinned, new: Pinned) -> None:
        if inode_of(old.status) in self._last_names:  # so a worker may be in it
            with as_handed_over(old) as gone, as_handed_over(new) as heir:
                self._heirs.pass_on(gone, heir)

    def _ready_for_use(self, caller: Caller, place: Place) -> Place:
        if stat.S_ISDIR(place.mode):
            if caller.call.startswith(("rmdir", "unlink")):
                self._entered.pop(place.shown, None)
                self._spelled.clear()
            elif caller.call.startswith(("chmod", "fchmod")):
                self.forget()
        if place.kind != "nameless":
            self._last_names.keep(inode_of(place.pinned.status), place.shown)
        if place.kind == "writable" and not self._mounts.copies.fill(place.pinned):
            above, name = paths.split(place.shown)
            with self._mounts.table[place.mount].pin(above) as directory, temporary_chmod(directory, stat.S_IWUSR):
                os.unlink(name, dir_fd=directory.fd)
            raise error(errno.ESTALE)
        return place

    def _resolve(self, caller: Caller | None, at: int, path: str, follows: bool) -> _Found:
        """With no caller, the path is absolute and no symlink is followed."""
        if monotonic() > self._fresh_until:
            self.forget()
        head, name = path[: (cut := path.rfind("/") + 1)], path[cut:]
        start = "/" if not caller or path[0] == "/" else _link_text("cwd" if at == _CWD else f"fd/{at}", caller.proc)
        try:
            if (above := self._spelled.get((start, head))) and name not in ("", ".", ".."):
                place = self._place(paths.join(above.shown, name), above, name)
                if not (follows and place and stat.S_ISLNK(place.mode)):
                    return above.shown, name, place
                os.close(place.pinned.fd)
                return self._walk(caller, above.shown, name, follows, None)
            if len(self._entered) + len(self._spelled) > _MOST_ENTERED:
                self.forget()
            if not caller or path[0] == "/":
                return self._walk(caller, "/", path, follows, (start, head))
            if above := self._spelled.get((start, "")):
                return self._walk(caller, above.shown, path, follows, (start, head))
            place = self._at(caller, at)
            if place.kind == "nameless" and stat.S_ISDIR(place.mode) and place.shown.startswith("/"):  # it was removed
                if path in (".", "./"):
                    return "", ".", place
                if path.partition("/")[0] == "..":
                    os.close(place.pinned.fd)
                    return self._walk(caller, "/", paths.split(place.shown)[0] + (path[2:] or "/"), follows, None)
            is_same = bool(start) and start == _link_text(place.pinned.path)  # a thread may have swapped it
            here = self._enter(place)
            if is_same:
                self._spelled[start, ""] = place
            return self._walk(caller, here, path, follows, (start, head) if is_same else None)
        except OSError as failure:
            if failure.errno == errno.ESTALE:
                self.forget()
            raise

    def _walk(self, caller: Caller | None, here: str, path: str, follows: bool, spelling: _Spelling | None) -> _Found:
        """`here` is a directory that has been entered."""
        pending, wants_dir, links, spent = _names_in(path), path[-1] == "/", 0, 0
        while pending:
            name = pending.pop()
            if spelling and not (pending or wants_dir):
                self._spelled[spelling], spelling = self._entered.get(here), None
            if name in (".", ".."):
                here = here if name == "." else paths.split(here)[0]
                continue
            if (shown := paths.join(here, name)) in self._entered and pending:
                here = shown
                continue
            if (spent := spent + len(shown)) > _MOST_BYTES_PINNED:
                raise error(errno.ENAMETOOLONG)
            if not (place := self._place(shown, self._entered.get(here), name)):
                if pending:
                    raise error(errno.ENOENT)
                return here, name, None
            if stat.S_ISLNK(place.mode) and (pending or follows):
                with place.pinned:
                    if caller is None or (links := links + 1) > _MOST_SYMLINKS:
                        raise error(errno.ELOOP)
                    if place.resource or not (place.entry and pending):  # the frame's own never change
                        spelling = None
                    if place.kind != "proc" or self.procfs.plain_text(caller, shown):
                        text = os.fsdecode(self.link_text(caller, place))
                        here = "/" if text.startswith("/") else here
                        wants_dir |= text.endswith("/") and not pending
                        pending += _names_in(text)
                        continue
                    place, name = self._behind_link(caller, place), "."
            if pending:
                here = self._enter(place)
            elif wants_dir and not stat.S_ISDIR(place.mode):
                os.close(place.pinned.fd)
                raise error(errno.EEXIST if caller and caller.call.startswith("mkdir") else errno.ENOTDIR)
            else:
                return here, name, place
        return here, ".", self._place(here)

    def _enter(self, place: Place) -> str:
        """Closes it."""
        with place.pinned:
            if not stat.S_ISDIR(place.mode):
                raise error(errno.ENOTDIR)
            if place.kind == "nameless":
                raise error(errno.ENOENT)
            if place.shown not in self._entered:
                self.require_access(place, os.X_OK)
        place.pinned.fd = -1
        return self._entered.setdefault(place.shown, place).shown

    def _place(self, shown: str, above: Place | None = None, name: str = "") -> Place | None:
        """Every directory above `shown` has been entered. Most names lie in the mount and resource of the nearest."""
        if len(shown) > _LONGEST_PATH:
            raise error(errno.ENAMETOOLONG)
        try:
            if above and not (above.is_fixed and self._mounts.is_fixed(shown)):
                if above.kind != "served":
                    return self._unserved(self._mounts.table[above.mount], shown, False)
                if above.resource and not (above.entry and name in above.entry.children):
                    pinned, path = self._looking.pin_name(above, name), paths.join(above.path, name)
                    mode, top = pinned.status.st_mode, above.mount
                    return Place(path, above.resource, None, mode, shown=shown, kind="served", mount=top, pinned=pinned)
            mount, target, is_late = self._mounts.locate(shown)
            if mount.kind != "served":
                return self._unserved(mount, shown, self._mounts.is_fixed(shown))
            pinned = self._pin_served(shown, target, is_late)
        except FileNotFoundError:
            return None
        named = target.path, target.resource, target.entry, pinned.status.st_mode
        return Place(
            *named, shown=shown, kind="served", mount=mount.path, pinned=pinned, is_fixed=self._mounts.is_fixed(shown)
        )

    def _unserved(self, mount: Mount, shown: str, is_fixed: bool) -> Place | None:
        try:
            if (kind := mount.kind) in ("proc", "device"):
                pinned = (self.procfs if kind == "proc" else self.terminals).pin(shown)
            else:
                pinned = mount.pin(shown) if kind == "read-only" else self._mounts.pin(mount, shown)
        except (FileNotFoundError, ProcessLookupError):
            if mount.watched and paths.split(shown)[0] in mount.watched:
                self._service.late_entries.look_up(shown)
            return None
        mode = pinned.status.st_mode
        return Place(
            shown, None, None, mode, shown=shown, kind=kind, mount=mount.path, pinned=pinned, is_fixed=is_fixed
        )

    def _at(self, caller: Caller, at: int) -> Place:
        try:
            return self._behind(caller.proc, "cwd" if at == _CWD else f"fd/{at}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def _behind_link(self, caller: Caller, link: Place) -> Place:
        process, name = paths.split(link.shown)
        if process.endswith("/fd"):
            process, name = paths.split(process)[0], f"fd/{name}"
        with self.procfs.pin(process) as directory:
            self.procfs.require_inspectable(caller, link.shown)
            return self._behind(directory.fd, name)

    def _behind(self, process: int, link: str) -> Place:
        """The file that one of a process's links in /proc stands for."""
        place = self._named(Pinned(os.open(link, os.O_PATH, dir_fd=process)))
        if place.kind == "nameless" and link.startswith("fd/"):
            try:
                theirs, ours = (
                    read_text(f"fdinfo/{link[3:]}", process),
                    read_text(f"/proc/self/fdinfo/{place.pinned.fd}"),
                )
                if any(field_of(theirs, key) != field_of(ours, key) for key in ("mnt_id", "ino")):  # it was swapped
                    raise error(errno.ESTALE)
            except OSError:
                os.close(place.pinned.fd)
                raise
            flags = int(field_of(theirs, "flags"), 8)
            place.most_access = 0 if flags & os.O_PATH else ACCESS.get(flags & os.O_ACCMODE, 0)
        return place

    def _named(self, pinned: Pinned, has_heirs: bool = True) -> Place:
        """Takes `pinned` over. Its host path is only a hint: what counts is that a walk arrives at the same file."""
        try:
            text = os.readlink(pinned.path)
        except OSError:  # it may be too long
            text = "/"
        place, is_nameless = None, False
        try:
            is_nameless = not (place := self._by_hints(pinned.status, text, has_heirs))
        finally:
            if not is_nameless:
                os.close(pinned.fd)
        if place:
            return place
        is_anonymous = not text.startswith("/") or text.startswith("/memfd:")
        former = next(self._mounts.shown_paths(text), None) if text.endswith(_DELETED) else None
        shown, mode = text if is_anonymous else former or _UNREACHABLE, pinned.status.st_mode
        return Place(
            shown, None, None, mode, shown=shown, kind="nameless", mount="", pinned=pinned, most_access=os.R_OK
        )

    def _by_hints(self, status: os.stat_result, on_host: str, has_heirs: bool) -> Place | None:
        inode, kind, is_stand_in = inode_of(status), stat.S_IFMT(status.st_mode), on_host.startswith(self._stand_ins)
        originals = self.fifos.original_of(on_host) if is_stand_in else []
        known = self._stood_for if is_stand_in else self._last_names
        last = [known[inode]] if inode in known and not originals else []
        for shown in last if is_stand_in else chain(self._mounts.shown_paths(on_host), last) if status.st_nlink else ():
            with suppress(OSError, OSError if kind == stat.S_IFDIR else Refused):  # an open file keeps its use
                if place := self._resolve(None, _CWD, shown, follows=False)[2]:
                    if inode_of(place.pinned.status) == inode or (is_stand_in and stat.S_IFMT(place.mode) == kind):
                        known.keep(inode, place.shown)
                        return place
                    os.close(place.pinned.fd)
        for fd in (originals or self._heirs.of(inode)) if has_heirs else ():
            heir = self._named(Pinned(os.dup(fd)), has_heirs=False)
            if (heir := self.as_orphan(heir) if originals else heir).kind != "nameless":
                return heir
            os.close(heir.pinned.fd)
        return None


def _link_text(link: str, directory: int | None = None) -> str:
    """Empty unless that link in /proc spells a host path for certain."""
    try:
        text = os.readlink(link, dir_fd=directory)
    except OSError:
        return ""
    return "" if text.endswith(_DELETED) else text


def _names_in(path: str) -> list[str]:
    """The first comes last."""
    return [name for name in reversed(path.split("/")) if name]
