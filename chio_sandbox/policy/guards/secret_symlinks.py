"""Searching the workspace for symlinks with a secret's name, since nothing about their targets gives them away."""

import os
import stat
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from chio_sandbox.brokers.files.view import View
from chio_sandbox.guards.packages import PACKAGE_DIRS
from chio_sandbox.guards.secret_names import HOLDERS, Suspicion, suspicion_of
from chio_sandbox.hostfs import strict_reading, symlinks
from chio_sandbox.kernel import paths

_ENTRIES_AT_START = 1000


class SymlinkSearch:
    """Shallow directories first. A start pays for `tops` and a little more; the guard asks for the rest if it must."""

    def __init__(self, view: View, tops: list[str]) -> None:
        self._view = view
        self._targets: dict[str, Suspicion] = {}
        self._inodes: dict[tuple[int, int], Suspicion] = {}
        self._reached: dict[str, set[str]] = defaultdict(set)
        self._unreadable: str | None = None
        self.is_complete = False
        self.suspects: set[str] = set()  # the files met so far that have a suspect name, or are reached by one
        near = [entry for top in tops for entry in strict_reading.paths_in(top)]
        near += [inner for entry in near if entry.lower().endswith(HOLDERS) for inner in strict_reading.paths_in(entry)]
        for path in filter(suspicion_of, near):
            self._follow(path)
        self._rest = self._search(view.resources[0].host)
        self.advance(_ENTRIES_AT_START)

    def advance(self, entries: int) -> None:
        deque(islice(self._rest, entries), 0)

    def complete(self) -> str | None:
        deque(self._rest, 0)
        return self._unreadable

    def suspicion_of(self, path: str) -> Suspicion:
        found = self._targets.get(path, Suspicion.NONE)
        if self._inodes:
            with suppress(OSError):
                status = os.lstat(self._view.host_path_of(path))
                return max(found, self._inodes.get((status.st_dev, status.st_ino), found))
        return found

    def reached_by(self, link: str) -> Collection[str]:
        return self._reached.get(link, ())

    def _search(self, top: str) -> Iterator[None]:
        pending = deque([top])
        while pending:
            directory = pending.popleft()
            try:
                with os.scandir(directory) as entries:
                    for entry in entries:
                        if not entry.is_dir(follow_symlinks=False):
                            self._look_at(entry)
                        elif entry.name not in (".git", *PACKAGE_DIRS):
                            pending.append(entry.path)
                        yield
                os.stat(f"{directory}/.")  # a dir that can be listed but not entered hides where its symlinks lead
            except PermissionError:
                self._note_shut(directory)
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError:
                self._unreadable = directory
        self.is_complete = self._unreadable is None

    def _look_at(self, entry: os.DirEntry[str]) -> None:
        if entry.is_symlink() and entry.path.lower().endswith(HOLDERS):
            with self._reaching(entry.path):
                for inner in os.listdir(entry.path):
                    self._follow(f"{entry.path}/{inner}")
        elif (suspicion := suspicion_of(entry.path)) > (Suspicion.NONE if entry.is_symlink() else Suspicion.SETTINGS):
            self._follow(entry.path)
        elif suspicion and (name := self._view.name_of(entry.path)):
            self.suspects.add(name)

    def _follow(self, path: str) -> None:
        suspicion, route = suspicion_of(path), symlinks.trace(path)
        target = self._view.name_of(route.real)
        if target and suspicion:
            self.suspects.add(target)
        if route.hops and target and paths.is_under(target, paths.WORKSPACE):
            self._targets[target] = max(suspicion, self._targets.get(target, suspicion))
            for link in filter(None, map(self._view.name_of, route.hops)):
                self._reached[link].add(target)
        with self._reaching(path):
            status = os.stat(path)
            if suspicion > Suspicion.SETTINGS and stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
                inode = status.st_dev, status.st_ino
                self._inodes[inode] = max(suspicion, self._inodes.get(inode, suspicion))

    @contextmanager
    def _reaching(self, path: str) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            self._note_shut(path)
        except OSError:
            pass

    def _note_shut(self, path: str) -> None:
        """The directory that blocks the way may be one that the search has passed, and a worker has shut since."""
        real = symlinks.trace(path).real
        shut = max(filter(os.path.lexists, (real, *paths.ancestors(real))), key=len)
        with suppress(OSError):  # as in `strict_reading`, a worker can chmod only the user's own
            self._unreadable = shut if os.lstat(shut).st_uid == os.geteuid() else self._unreadable
