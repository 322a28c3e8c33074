"""Look-ups, stat, readlink, access and listings. A listing is a call; of the others, only refusals have receipts."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.base import TOO_MANY_OPEN, Operations, T
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Refused, Touch, file_call


class LookupOperations(Operations[T]):
    def look_up(self, directory: T, name: str) -> os.stat_result | None:
        """None if nothing is there. Raises ENOENT for a name that the worker may not see, there or not."""
        path = self._path_if_seen(directory, name)
        if status := self._resolver.status_in(directory, name, path):
            self._note_found(path, status)
        return status

    def pin_name(self, directory: T, name: str) -> Pinned:
        """As `look_up`, for a back end that wants the file itself."""
        pinned = self._host.pin(path := self._path_if_seen(directory, name), directory.resource)
        self._note_found(path, pinned.status)
        return pinned

    def sees(self, path: str) -> bool:
        """Raises Refused while the ledger is lost, or a command that goes on would take its files for deleted."""
        is_seen = self._kernel.sees(path)
        if not is_seen and self._kernel.why_ended() and not self._kernel.judge.ended:
            self._check(file_call("lookup", Touch(Action.SEE, path)))
        return is_seen

    def _path_if_seen(self, directory: T, name: str) -> str:
        path = paths.join(directory.path, name)
        if directory.resource is None or not self.sees(path):
            with suppress(OSError, Refused):  # the user is told only of names that exist
                if self._host.status(path, directory.resource) if directory.resource else os.path.lexists(path):
                    self._check(file_call("lookup", Touch(Action.SEE, self._name_of(directory, name))))
            raise host.error(errno.ENOENT)
        return path

    def _note_found(self, path: str, status: os.stat_result) -> None:
        self._kernel.annotator.found(path)
        if stat.S_ISSOCK(status.st_mode):
            self._late_entries.note_socket(path, is_workers=False)

    def status(self, target: T) -> os.stat_result:
        self._require_seen("stat", target)
        with self._resolver.pin_held(target) as pinned:
            return pinned.status

    def readlink(self, target: T) -> bytes:
        self._require_seen("readlink", target)
        with self._resolver.pin(target) as pinned:
            return os.readlink(b"", dir_fd=pinned.fd)

    def access(self, target: T, mask: int) -> None:
        """Answer access(2), failing where an open would."""
        kernel, path, is_dir = self._kernel, self._name_of(target), stat.S_ISDIR(target.mode)
        is_made_up = target.resource is None or (target.entry is not None and not kernel.sees(path))
        touches = []
        if mask & (os.R_OK if is_dir else os.R_OK | os.X_OK) and target.resource:
            on_the_way = is_dir and kernel.ways_through(path) is not None
            touches += [] if on_the_way else [Touch(Action.READ, path)]
        if mask & os.W_OK:
            touches.append(Touch(Action.ALTER if is_dir else Action.EDIT, path))
        self._require_seen("access", target)
        if touches:
            self._check(file_call("access", *touches))
            kernel.annotator.tested(path, writes=bool(mask & os.W_OK))
        if not is_made_up:
            with self._resolver.pin_held(target) as pinned:
                self._host.require_access(pinned, mask)
        elif mask & os.W_OK or (mask & os.X_OK and not (is_dir or target.mode & stat.S_IXUSR)):
            raise host.error(errno.EACCES)

    def open_dir(self, directory: T, is_at_limit: bool = False) -> tuple[bool, os.stat_result | None]:
        """Whether the listing was admitted as a call, and if so the status of the directory, unless it has gone.

        Any other shows only the frame and the way to granted paths, which the worker knows already.
        """
        ways = self._kernel.ways_through(directory.path) if directory.resource else ()
        if ways is not None:
            if is_at_limit:
                raise host.error(errno.ENFILE)
            for name in ways:
                self._kernel.annotator.found(paths.join(directory.path, name))
            return False, None
        call = file_call("list", Touch(Action.READ, directory.path, "folder"))
        if is_at_limit:
            self._refuse(call, TOO_MANY_OPEN, errno.ENFILE)
        self._admit(call)
        if directory.is_orphan:
            return True, None
        with self._resolver.pin(directory) as pinned:
            self._host.require_access(pinned, os.R_OK)
            return True, pinned.status

    def require_listable(self, directory: T, is_admitted: bool) -> None:
        """Comes before each read of an open directory, since the grant or a consent may have ended."""
        if not self._kernel.keeps_open(directory.path) if is_admitted else self._kernel.why_ended():
            raise host.error(errno.EACCES)

    def entries(self, directory: T, pinned: Pinned) -> list[tuple[str, int, int]]:
        """For an admitted listing: as `host.list_dir`, without the names that the worker may not see."""
        return list(self.scan(directory, pinned))

    def scan(self, directory: T, pinned: Pinned) -> Iterator[tuple[str, int, int]]:
        """As `entries`, reading only as far as it is asked to. It may outlive `pinned`."""

        def seen_in(found: list[tuple[str, int, int]]) -> list[tuple[str, int, int]]:
            seen = self._kernel.seen_among(directory.path, [entry[0] for entry in found])
            return found if len(seen) == len(found) else [entry for entry in found if entry[0] in seen]

        return chain.from_iterable(map(seen_in, self._host.scan(pinned, directory.path, directory.resource)))

    def entries_on_the_way(self, directory: T) -> dict[str, os.stat_result]:
        """For any other listing: the names that lead to granted paths."""
        found = {}
        for name in self._kernel.ways_through(directory.path) or () if directory.resource else ():
            path = paths.join(directory.path, name)
            if self._kernel.sees(path) and (status := self._host.status(path, directory.resource)):
                found[name] = status
        return found

    def _require_seen(self, op: str, target: T) -> None:
        if target.entry is None and not self._kernel.sees(target.path):
            self._check(file_call(op, Touch(Action.SEE, target.path)))
