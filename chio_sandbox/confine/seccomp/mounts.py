"""The worker's mount table, kept in user space: the launch's operations, laid over what the file broker serves."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count

from msgspec.structs import replace

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.brokers.files.quarantine.layer import as_handed_over
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.brokers.files.view import ViewEntry
from chio_sandbox.confine import launch as steps
from chio_sandbox.confine.events import CacheChanges
from chio_sandbox.confine.seccomp import builder
from chio_sandbox.confine.seccomp.copies import Copies, write_file
from chio_sandbox.confine.seccomp.interfaces import Place
from chio_sandbox.confine.seccomp.mount import Mount
from chio_sandbox.confine.seccomp.run_dir import RunDir
from chio_sandbox.confine.seccomp.spaces import Spaces
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files


class Mounts:
    def __init__(self, launch: steps.Launch, service: FileService, run_dir: RunDir, spaces: Spaces) -> None:
        self.run_dir, self.spaces = run_dir, spaces
        self.notes: list[str] = []
        self.first_events: list[CacheChanges] = []
        self._host = service.host
        self._numbers = count()
        self.table = {"/": Mount("/", "served")}
        self._ways = {"/"}  # the mount points, and every directory above one
        self._originals: dict[str, Mount] = {}  # of what is copied
        self._stand_ins: dict[str, str] = {}
        self._known = {path: entry.resource for path, entry in self._host.view.entries()}
        self._tops: dict[str, list[str]] = {}  # where each of the host's trees appears
        self.copies = Copies(self._stand_ins)
        for operation in launch.operations:
            self._carry_out(operation)
        self._find_tops()

    def locate(self, shown: str) -> tuple[Mount, Target, bool]:
        """By names alone: the mount, what the file broker calls the path, and whether late entries answer for it."""
        entry: ViewEntry | None = self._host.view.root
        mount, resource, at, top, is_late = self.table["/"], None, "", "", False
        for name in shown.split("/")[1:] if shown != "/" else ():
            at += f"/{name}"
            is_late, entry = (entry.on_demand, entry.children.get(name)) if entry else (is_late, None)
            if entry is None and at not in self._ways:
                break
            mount = self.table.get(at, mount)
            if entry and entry.resource:
                resource, top = entry.resource, at
        return mount, Target(resource.name + shown[len(top) :] if resource else shown, resource, entry), is_late

    def is_fixed(self, shown: str) -> bool:
        return shown in self._ways

    def pin(self, mount: Mount, shown: str) -> Pinned:
        pinned = mount.pin(shown)
        if stat.S_ISDIR(pinned.status.st_mode):
            self.copies.fill(pinned)
        return pinned

    def shown_paths(self, host_path: str) -> Iterator[str]:
        """Where a host path may appear. Only a walk can tell whether it does."""
        for top in (host_path, *paths.ancestors(host_path)) if host_path.startswith("/") else ():
            yield from (paths.rebase(host_path, top, shown) for shown in self._tops.get(top, ()))

    def open_dir(self, directory: Place) -> int:
        """Every directory that a worker holds comes from here, or is in /proc, or is a stand-in."""
        pairs = ((top, shown) for top, each in self._first_tops.items() for shown in each) if self.spaces.root else ()
        guesses = (paths.rebase(directory.shown, at, top) for top, at in pairs if paths.is_under(directory.shown, at))
        with as_handed_over(directory.pinned) as pinned:
            return self.spaces.open_dir(pinned, guesses) if self.spaces.root else files.reopen(pinned.fd, os.O_RDONLY)

    def fill_root(self) -> list[str]:
        """Returns the host paths beneath which Linux may start a worker's programs."""
        private = {mount.source for mount in self.table.values() if mount.kind in ("device", "proc")}
        drafts = {os.path.dirname(changes.run.new_draft()) for changes, _ in self._host.layers.values()}
        uppers = {files.path_of(changes.layer.upper) for changes, _ in self._host.layers.values()}
        tops = paths.outermost(map(os.path.realpath, filter(os.path.exists, {*self._tops, *drafts, *uppers} - private)))
        self._first_tops = self._tops
        symlinks = {path: entry.content for path, entry in self._host.view.entries() if entry.kind == "link"}
        self.spaces.fill([*tops, self.run_dir.standins, *filter(os.path.exists, ["/dev/pts"])], symlinks)
        return tops + [mount.source for mount in self.table.values() if mount.is_in_memory]

    def keep_as_they_are(self, programs: Iterable[str]) -> None:
        """In a directory that takes changes, a worker could write another program into a listed one."""
        for path in programs:
            original = self._originals.get(self.locate(path)[0].path)
            if original and not any(map(original.hides, (path, *paths.ancestors(path)))):
                source = paths.rebase(path, original.path, original.source)
                self._add(Mount(path, "read-only", source, original.idmapped), is_dir=False)
                self._tops[source] = [path]

    def follow_view(self) -> None:
        """Show what the view has gained, also where scratch space or the runtime covers it."""
        self.spaces.has_grown = True
        for path, entry in self._host.view.entries():
            is_new = path not in self._known
            if is_new and entry.kind == "link":
                self._make(path, partial(os.symlink, entry.content))
            is_served = entry.resource != self._known.get(path) or (entry.kind == "file" and entry.content)
            if is_served and self.locate(path)[0].kind != "served":
                self._add(Mount(path, "served"), is_dir=entry.kind == "folder")
            self._known[path] = entry.resource
        self._find_tops()

    def _carry_out(self, operation: steps.Operation) -> None:
        match operation:
            case steps.MakeDir(path):
                self._make(path, _make_dir)
            case steps.MakeFile(path):
                self._make(path, os.mknod)
            case steps.MakeSymlink(path, target):
                self._make(path, partial(os.symlink, target))
            case steps.BindServed(path):
                self._add(Mount(path, "served"))
            case steps.BindDevice(path) | steps.MountPrivate(path, "devpts"):
                self._add(Mount(path, "device", path))
            case steps.MountPrivate(path, "proc"):
                self._add(Mount(path, "proc", builder.PROC if self.spaces.root else path))
            case steps.BindHome(path, source):
                self._add(Mount(path, "writable", source))
            case steps.BindSocket(path):
                os.mknod(node := self._new("control"), stat.S_IFSOCK | 0o600)
                self._add(Mount(path, "read-only", node), is_dir=False)
            case steps.MountControl(path, contents, symlinks):
                self._add(Mount(path, "read-only", top := self._new_dir("control", 0o755)))
                os.mkdir(f"{top}/bin", 0o755)
                os.mknod(f"{top}/socket", stat.S_IFSOCK | 0o600)
                for link, text in symlinks.items():
                    os.symlink(text, paths.rebase(link, path, top))
                for name, content in contents.items():
                    write_file(f"{top}/{name}", content, 0o755)
            case steps.MountScratch(path, mode, watched):
                initial = () if watched is None else (path, *watched)
                self._add(self._scratch(Mount(path, "writable", watched=initial), mode))
                for directory in initial[1:]:
                    self._make(directory, partial(os.mkdir, mode=0o700))
            case steps.MountOverlay():
                self._overlay(operation)
            case steps.HostMount(path, source, idmapped):
                self._add(Mount(path, "read-only", source, idmapped), is_dir=isinstance(operation, steps.MountReadOnly))
            case steps.BindBeneathMask(path, overlay):
                original = self._originals[overlay]
                self._add(Mount(path, "read-only", paths.rebase(path, overlay, original.source), original.idmapped))

    def _overlay(self, overlay: steps.MountOverlay) -> None:
        masked = frozenset(path.casefold() for path in overlay.masks)
        # A build cache is the worker's own.
        original = Mount(
            overlay.path,
            "writable" if overlay.reports_changes else "read-only",
            overlay.source,
            overlay.idmapped,
            masked,
        )
        stand_ins = {path: text for path, text in overlay.masks.items() if text is not None}
        if overlay.kind == "read-only":
            self._add(original)
            for path, text in stand_ins.items():
                write_file(source := self._new("control"), os.fsencode(text), 0o644)
                self._add(Mount(path, "read-only", source), is_dir=False)
        else:
            self._add(copy := Mount(overlay.path, "writable", self._new_dir("scratch", 0o755)))
            self._originals[overlay.path] = original
            self._stand_ins |= stand_ins
            self.copies.owe(os.stat(copy.source), original, overlay.path)
            if overlay.reports_changes:
                changes, fd = self.run_dir.beside(str(next(self._numbers)))
                self.first_events.append(CacheChanges(os.fsencode(overlay.path), fds=(fd,)))
                self.run_dir.before_removal.callback(self.copies.save, copy, changes)

    def _add(self, mount: Mount, is_dir: bool = True) -> None:
        self._make(mount.path, _make_dir if is_dir else os.mknod)
        self.table[mount.path] = mount
        self._ways.update((mount.path, *paths.ancestors(mount.path)))

    def _make(self, shown: str, make: Callable[..., None]) -> None:
        """Make a name and the way to it, if it lies in writable space. What is there already stays."""
        mount = self.locate(shown)[0]
        if mount.kind != "writable":
            return
        above, names = mount.path, shown[len(mount.path) :].split("/")[1:]
        for left, name in enumerate(names, 1 - len(names)):
            with suppress(OSError), self.pin(mount, above) as directory:
                (_make_dir if left else make)(name, dir_fd=directory.fd)
            above += f"/{name}"

    def _scratch(self, mount: Mount, mode: int) -> Mount:
        if not self.spaces.root:
            return replace(mount, source=self._new_dir("scratch", mode))
        source = f"{builder.OWN}/{next(self._numbers)}"
        os.mkdir(path := self.spaces.root + source)
        os.chmod(path, mode)
        return replace(mount, source=source, anchor=os.open(path, os.O_PATH), is_in_memory=True)

    def _new(self, part: str) -> str:
        return f"{self.run_dir.path}/{part}/{next(self._numbers)}"

    def _new_dir(self, part: str, mode: int) -> str:
        os.mkdir(path := self._new(part))
        os.chmod(path, mode)
        return path

    def _find_tops(self) -> None:
        pairs = [(mount.source, mount.path) for mount in self.table.values() if mount.source]
        pairs.append((f"{self.run_dir.path}/frame", "/"))
        for shown, resource in self._known.items():
            if resource:
                top = files.path_of(self._host.anchor_of(resource))
                pairs.append((top if resource.is_dir else paths.join(top, paths.split(resource.host)[1]), shown))
                if layer := self._host.layers.get(resource.name):
                    pairs.append((files.path_of(layer[0].layer.upper) + layer[1], shown))
        self._tops = {}
        for top, shown in sorted(pairs, key=lambda pair: pair[0] != pair[1]):
            self._tops.setdefault(top, []).append(shown)


_make_dir = partial(os.mkdir, mode=0o755)
