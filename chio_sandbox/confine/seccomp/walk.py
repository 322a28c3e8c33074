"""Resolving a worker's paths and descriptors. The door has the user's authority, so this is what keeps it in the view.

Linux follows no symlink and no ".." for us. The walk builds a normal path in the view, one checked name at a time,
and each file is pinned from the top of its mount. A descriptor counts only as the path that leads to its file.
"""

import errno
import os
import stat
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import chain

from msgspec.structs import replace

from chio_sandbox.brokers.files.host import Inode, Pinned, error, inode_of, scan_dir, temporary_chmod
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp.fifos import Fifos
from chio_sandbox.confine.seccomp.heirs import Heirs
from chio_sandbox.confine.seccomp.interfaces import Caller, Give, Place, Processes, Wait
from chio_sandbox.confine.seccomp.mounts import Mounts
from chio_sandbox.confine.seccomp.procfs import Procfs
from chio_sandbox.confine.seccomp.served import Entry, ServedFiles
from chio_sandbox.confine.seccomp.terminals import Terminals
from chio_sandbox.kernel import paths
from chio_sandbox.linux import descriptors, files

_MOST_SYMLINKS = 40
_LONGEST_PATH = 1 << 15
_MOST_BYTES_PINNED = 1 << 23  # in one walk, whose cost grows with the square of its depth
_MOST_REMEMBERED = 1024
_FRESH_SECONDS = 1
_DELETED = " (deleted)"
_UNREACHABLE = "(unreachable)"
_ONLY_LOOKING = ("stat", "lstat", "newfstatat", "statx")
_CHANGING_THE_WAY = ("chmod", "fchmod", "rename", "rmdir", "unlink")  # how such calls' names start
_ACCESS = {os.O_RDONLY: os.R_OK, os.O_WRONLY: os.W_OK, os.O_RDWR: os.R_OK | os.W_OK}

_Found = tuple[str, str, Place | None]  # a directory's path, a name, and what has that name


class Walker(ServedFiles):
    """Each private method leaves it to its caller to close the Place that it returns."""

    def __init__(self, mounts: Mounts, service: FileService, processes: Processes) -> None:
        super().__init__(service, f"{mounts.run_dir.path}/frame")
        self._mounts = mounts
        self._procfs = Procfs(mounts, processes)
        self._terminals = Terminals()
        self._fifos = Fifos(mounts.run_dir.standins)
        self.adopt_terminal = self._terminals.adopt
        # Directories that the walk has checked lately, and may pass unchecked. Some have their host paths.
        self._entered: dict[str, str] = {}
        self._by_host_path: dict[str, str] = {}
        self._fresh_until = 0.0
        self._last_names: dict[Inode, str] = {}  # for files whose host paths don't tell
        self._stood_for: dict[Inode, str] = {}
        self._heirs = Heirs()
        self._host.on_dir_replaced = self._note_replaced

    def find(self, caller: Caller, at: int, path: str, follows: bool = True) -> Place:
        found = self._resolve(caller, at, path, follows or path.endswith("/"))[2] if path else self._at(caller, at)
        if found is None:
            raise error(errno.ENOENT)
        return self._hand_out(caller, found)

    def find_name(self, caller: Caller, at: int, path: str, follows: bool = False) -> tuple[Place, str, Place | None]:
        if not path:
            raise error(errno.ENOENT)
        follows |= path.endswith("/") and caller.call.startswith("open")
        above, name, found = self._resolve(caller, at, path, follows)
        if found and name == ".":
            return self._hand_out(caller, found), name, found
        found = found and self._hand_out(caller, found)
        directory = self._place(above)
        caller.held.enter_context(directory.pinned)
        if not stat.S_ISDIR(directory.mode):
            self._entered.clear()
            raise error(errno.ESTALE)
        return directory, name, found

    def name_again(self, held: ExitStack, fd: int) -> Place:
        place = self._named(Pinned(os.dup(fd)))
        held.enter_context(place.pinned)
        return place

    def require_access(self, place: Place, access: int) -> None:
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

    def link_text(self, caller: Caller, link: Place) -> bytes:
        if link.kind != "proc":
            return os.readlink(b"", dir_fd=link.pinned.fd)
        if text := self._procfs.plain_text(caller, link.shown):
            return text.encode()
        behind = self._behind_link(caller, link)
        with behind.pinned:
            return os.fsencode(behind.shown)

    def entries(self, caller: Caller, directory: Place) -> Iterable[Entry]:
        if not stat.S_ISDIR(directory.mode):
            raise error(errno.ENOTDIR)
        if directory.kind == "served":
            return self._served_entries(directory)
        if directory.kind == "nameless":
            raise error(errno.ENOENT)
        self.require_access(directory, os.R_OK)
        if directory.kind in ("proc", "device"):
            return self._procfs.entries(directory) if directory.kind == "proc" else self._terminals.entries()
        table, listed = self._mounts.table, chain.from_iterable(scan_dir(directory.pinned))
        named = ((f"{directory.shown}/{each[0]}", each) for each in listed)
        return (each for path, each in named if not table[directory.mount].hides(path) or path in table)

    def open_special(self, caller: Caller, place: Place, flags: int) -> Give | Wait:
        def give(fd: int) -> Give:
            os.set_blocking(fd, not flags & os.O_NONBLOCK)
            return Give(fd, bool(flags & os.O_CLOEXEC))

        mode, is_pipe = place.mode, place.shown.startswith("pipe:")
        if stat.S_ISLNK(mode) or stat.S_ISSOCK(mode) or not stat.S_IFMT(mode):
            raise error(errno.ELOOP if stat.S_ISLNK(mode) else errno.ENXIO)
        truncates = flags & os.O_TRUNC if stat.S_ISREG(mode) else 0
        self.require_access(place, _ACCESS.get(flags & os.O_ACCMODE, os.R_OK | os.W_OK) | (truncates and os.W_OK))
        opening = flags & (os.O_ACCMODE | os.O_APPEND) | truncates | os.O_NONBLOCK | os.O_NOCTTY
        if stat.S_ISFIFO(mode) and place.kind != "nameless":
            self._fifos.stand_in(place.pinned)
            return self._fifos.open(place.pinned, flags, give)
        if stat.S_ISCHR(mode) and place.kind == "device":
            return give(self._terminals.open(caller, place, opening))
        if place.kind == "proc":
            self._procfs.require_inspectable(caller, place.shown)
        if place.kind == "proc" and (text := self._procfs.made_up(place)) is not None:
            with descriptors.holding("proc", text) as made_up:
                return give(files.reopen(made_up, os.O_RDONLY))
        # Writing to a file that has a name somewhere needs that name's admission.
        is_harmless = is_pipe or not place.pinned.status.st_nlink or not opening & (os.O_ACCMODE | os.O_TRUNC)
        if place.kind == "proc" or (place.kind == "nameless" and is_harmless and not _is_device(mode)):
            return give(files.reopen(place.pinned.fd, opening))
        raise error(errno.EACCES)

    def stand_in(self, status: os.stat_result, place: Place) -> None:
        _remember(self._stood_for, status, place)

    def note_link(self, existing: Place, made: Place) -> None:
        is_same = inode_of(existing.pinned.status) == inode_of(made.pinned.status)  # or it was copied first
        self._heirs.note(existing.pinned if is_same else made.pinned, made.pinned)

    def as_orphan(self, place: Place) -> Place:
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
            self._heirs.note(old, new)

    def _hand_out(self, caller: Caller, place: Place) -> Place:
        caller.held.enter_context(place.pinned)
        if stat.S_ISDIR(place.mode) and caller.call.startswith(_CHANGING_THE_WAY):
            self._entered.clear()
        if place.kind != "nameless" and caller.call not in _ONLY_LOOKING:
            _remember(self._last_names, place.pinned.status, place)
        if place.kind == "writable" and caller.call not in _ONLY_LOOKING and not self._mounts.copies.fill(place.pinned):
            above, name = paths.split(place.shown)
            with self._mounts.table[place.mount].pin(above) as directory, temporary_chmod(directory, stat.S_IWUSR):
                os.unlink(name, dir_fd=directory.fd)
            raise error(errno.ESTALE)
        return place

    def _resolve(self, caller: Caller, at: int, path: str, follows: bool) -> _Found:
        if (now := time.monotonic()) > self._fresh_until or len(self._entered) > _MOST_REMEMBERED:
            self._entered.clear()
            self._by_host_path.clear()
            self._fresh_until = now + _FRESH_SECONDS
        here = "/" if path.startswith("/") else self._entered_at(caller, at)
        if not here:
            start = self._at(caller, at)
            is_removed = start.kind == "nameless" and stat.S_ISDIR(start.mode) and start.shown.startswith("/")
            if is_removed and path in (".", "./"):
                return here, ".", start
            if is_removed and path.partition("/")[0] == "..":
                os.close(start.pinned.fd)
                path = paths.split(start.shown)[0] + (path[2:] or "/")
            else:
                on_host = _host_path(start.pinned.path)
                here = self._enter(start)
                self._entered[here], self._by_host_path[on_host] = on_host, here
        try:
            return self._walk(caller, here, path, follows)
        except OSError as failure:
            if failure.errno == errno.ESTALE:
                self._entered.clear()
            raise

    def _entered_at(self, caller: Caller, at: int) -> str:
        """The path of that directory, if it is still where one was lately entered. That saves naming it again."""
        on_host = _host_path("cwd" if at == files.AT_FDCWD else f"fd/{at}", caller.proc)
        shown = self._by_host_path.get(on_host, "")
        return shown if on_host and self._entered.get(shown) == on_host else ""

    def _walk(self, caller: Caller | None, here: str, path: str, follows: bool) -> _Found:
        """`here` is a directory that has been entered. With no caller, no symlink is followed."""
        pending, wants_dir, links, spent = _names_in(path), path.endswith("/"), 0, 0
        while pending:
            if (name := pending.pop()) in (".", ".."):
                here = here if name == "." else paths.split(here)[0]
                continue
            if (shown := paths.join(here, name)) in self._entered and pending:
                here = shown
                continue
            if (spent := spent + len(shown)) > _MOST_BYTES_PINNED:
                raise error(errno.ENAMETOOLONG)
            try:
                place = self._place(shown)
            except FileNotFoundError:
                if pending:
                    raise
                return here, name, None
            if stat.S_ISLNK(place.mode) and (pending or follows):
                with place.pinned:
                    if caller is None or (links := links + 1) > _MOST_SYMLINKS:
                        raise error(errno.ELOOP)
                    if place.kind != "proc" or self._procfs.plain_text(caller, shown):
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
        self._entered.setdefault(place.shown, "")
        return place.shown

    def _place(self, shown: str) -> Place:
        """Every directory above `shown` has been entered."""
        if len(shown) > _LONGEST_PATH:
            raise error(errno.ENAMETOOLONG)
        mount, target, is_late = self._mounts.locate(shown)
        if mount.kind == "served":
            pinned = self._pin_served(shown, target, is_late)
        else:
            target.path, target.resource, target.entry = shown, None, None
            try:
                if mount.kind in ("proc", "device"):
                    pinned = (self._procfs if mount.kind == "proc" else self._terminals).pin(shown)
                else:
                    pinned = self._mounts.pin(mount, shown)
            except (FileNotFoundError, ProcessLookupError):
                if paths.split(shown)[0] in mount.watched:
                    self._service.late_entries.look_up(shown)
                raise error(errno.ENOENT) from None
        return Place(
            target.path,
            target.resource,
            target.entry,
            pinned.status.st_mode,
            shown=shown,
            kind=mount.kind,
            mount=mount.path,
            pinned=pinned,
            is_fixed=self._mounts.is_fixed(shown),
        )

    def _at(self, caller: Caller, at: int) -> Place:
        try:
            return self._behind(caller.proc, "cwd" if at == files.AT_FDCWD else f"fd/{at}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def _behind_link(self, caller: Caller, link: Place) -> Place:
        process, name = paths.split(link.shown)
        if process.endswith("/fd"):
            process, name = paths.split(process)[0], f"fd/{name}"
        with self._procfs.pin(process) as directory:
            self._procfs.require_inspectable(caller, link.shown)
            return self._behind(directory.fd, name)

    def _behind(self, process: int, link: str) -> Place:
        """The file that one of a process's links in /proc stands for."""
        place = self._named(Pinned(os.open(link, os.O_PATH, dir_fd=process)))
        if place.kind == "nameless" and link.startswith("fd/"):
            try:
                theirs, ours = _facts(f"fdinfo/{link[3:]}", process), _facts(f"/proc/self/fdinfo/{place.pinned.fd}")
                if any(theirs[key] != ours[key] for key in ("mnt_id", "ino")):  # another thread has swapped it
                    raise error(errno.ESTALE)
            except OSError:
                os.close(place.pinned.fd)
                raise
            flags = int(theirs["flags"], 8)
            place.most_access = 0 if flags & os.O_PATH else _ACCESS.get(flags & os.O_ACCMODE, 0)
        return place

    def _named(self, pinned: Pinned, has_heirs: bool = True) -> Place:
        """Takes `pinned` over. Its host path is only a hint: what counts is that a walk arrives at the same file."""
        with ExitStack() as unless_nameless:
            unless_nameless.enter_context(pinned)
            text, inode, kind = "/", inode_of(pinned.status), stat.S_IFMT(pinned.status.st_mode)
            with suppress(OSError):  # it may be too long
                text = os.readlink(pinned.path)
            is_stand_in = text.startswith(f"{self._mounts.run_dir.standins}/")
            hints, is_removed = list(self._mounts.shown_paths(text)), not pinned.status.st_nlink
            originals = self._fifos.original_of(text) if is_stand_in else []
            known = self._stood_for if is_stand_in else self._last_names
            last = [known[inode]] if inode in known and not originals else []
            for shown in last if is_stand_in else () if is_removed else dict.fromkeys((*hints, *last)):
                with suppress(OSError):
                    if place := self._walk(None, "/", shown, follows=False)[2]:
                        status = place.pinned.status
                        if inode_of(status) == inode or (is_stand_in and stat.S_IFMT(status.st_mode) == kind):
                            _remember(known, pinned.status, place)
                            return place
                        os.close(place.pinned.fd)
            for fd in (originals or self._heirs.of(inode)) if has_heirs else ():
                heir = self._named(Pinned(os.dup(fd)), has_heirs=False)
                if (heir := self.as_orphan(heir) if originals else heir).kind != "nameless":
                    return heir
                os.close(heir.pinned.fd)
            unless_nameless.pop_all()
        is_anonymous = not text.startswith("/") or text.startswith("/memfd:")
        shown = text if is_anonymous else hints[0] if hints and text.endswith(_DELETED) else _UNREACHABLE
        return Place(
            shown,
            None,
            None,
            pinned.status.st_mode,
            shown=shown,
            kind="nameless",
            mount="",
            pinned=pinned,
            most_access=os.R_OK,
        )


def _remember(names: dict[Inode, str], status: os.stat_result, place: Place) -> None:
    names.pop(inode := inode_of(status), None)
    names[inode] = place.shown
    if len(names) > _MOST_REMEMBERED:
        del names[next(iter(names))]


def _host_path(link: str, directory: int | None = None) -> str:
    """Empty unless that link in /proc spells one for certain."""
    try:
        text = os.readlink(link, dir_fd=directory)
    except OSError:
        return ""
    return "" if text.endswith(_DELETED) else text


def _names_in(path: str) -> list[str]:
    """The first comes last."""
    return [name for name in reversed(path.split("/")) if name]


def _is_device(mode: int) -> bool:
    return stat.S_ISCHR(mode) or stat.S_ISBLK(mode)


def _facts(fdinfo: str, directory: int | None = None) -> dict[str, str]:
    """The first four lines, which every kind of descriptor has."""
    with open(os.open(fdinfo, os.O_RDONLY, dir_fd=directory), "rb", buffering=0) as file:
        return dict(line.split(":\t") for line in file.read(256).decode("latin-1").split("\n")[:4])
