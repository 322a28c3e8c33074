"""Forks in the state directory: what lies where, and who is using one."""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

from chio_sandbox import ids
from chio_sandbox.errors import InputError, StateError
from chio_sandbox.linux import files
from chio_sandbox.store.journals import JournalDir
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store

_VERSION = 1
_ID = re.compile(r"[0-9a-f]{7}")
_CLOCK_OF_FILES = 5  # CLOCK_REALTIME_COARSE


class ForkRecord(NamedTuple):
    id: str
    workspace: str  # its real path
    created_at: float  # a file whose ctime is later was changed after the fork was made


class ForkDir(JournalDir):
    def __init__(self, state: StateDir, fork_id: str) -> None:
        self.id = fork_id
        super().__init__(f"{top(state)}/{fork_id}")
        self.record = f"{self.path}/fork.json"
        self.upper = f"{self.path}/upper"  # all that the fork has changed, as overlayfs keeps it
        self.work = f"{self.path}/work"  # overlayfs's own
        self.originals = f"{self.path}/originals.jsonl"  # what each changed path held before
        self.contents = f"{self.path}/originals.bin"
        self.copy = f"{self.path}/copy"  # without overlayfs: the whole tree, while it has runs
        self.manifest = f"{self.path}/copy.jsonl"  # while this exists, `copy` counts and `upper` doesn't
        self.next_upper = f"{self.path}/upper.new"
        self.needs_copy = f"{self.path}/needs-copy"  # `upper` has whiteouts that overlayfs doesn't know
        self._users = f"{self.path}/users"

    @contextmanager
    def locked(self, wait: bool = True) -> Iterator[None]:
        """Held to join a fork, and throughout an apply or a discard. Without `wait`, raises BlockingIOError."""
        gone = InputError(f"fork {self.id} has been applied or discarded", "'chioctl forks' lists the others")
        try:
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            raise gone from None
        with files.flocked(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB)):
            if not os.path.exists(self.record):
                raise gone
            yield

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Mark the fork as in use; call this under `locked`. The mark is an flock, so it ends with the process."""
        live = self.users()
        for stale in set(os.listdir(self._users)).difference(live):
            with suppress(FileNotFoundError):
                os.unlink(f"{self._users}/{stale}")
        with open(f"{self._users}/{name}", "wb") as mark:
            fcntl.flock(mark, fcntl.LOCK_EX)
            try:
                yield
            finally:
                with suppress(OSError):
                    os.unlink(mark.name)

    def reading(self) -> AbstractContextManager[None]:
        """Keeps the fork's trees where they are."""
        return self._holding_trees(fcntl.LOCK_SH)

    def rearranging(self) -> AbstractContextManager[None]:
        """Raises BlockingIOError while anyone is `reading`, who may be waiting for a pager."""
        return self._holding_trees(fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextmanager
    def _holding_trees(self, how: int) -> Iterator[None]:
        fd = os.open(self._users, os.O_RDONLY)
        try:
            fcntl.flock(fd, how)
            yield
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def users(self) -> list[str]:
        live = []
        with suppress(FileNotFoundError):
            for name in os.listdir(self._users):
                with suppress(FileNotFoundError), open(f"{self._users}/{name}", "rb") as mark:
                    try:
                        fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        live.append(name)
        return live


def top(state: StateDir) -> str:
    return f"{state.path}/forks"


def create(state: StateDir, workspace: str) -> ForkRecord:
    workspace = os.path.realpath(workspace)
    if not os.path.isdir(workspace):
        raise InputError(f"{workspace}: no such directory", "check the path")
    if os.path.commonpath((workspace, state.path)) in (workspace, state.path):
        raise InputError(
            f"can't fork {workspace}, since the state directory {state.path} overlaps it",
            "set CHIO_HOME to a directory outside the project",
        )
    state.create()
    try:
        directory = _new_dir(state)
        for part in ("upper", "work", "users"):
            os.mkdir(f"{directory.path}/{part}", 0o700)
        status = os.stat(workspace)
        if os.geteuid() == 0:
            os.chown(directory.upper, status.st_uid, status.st_gid)
        os.chmod(directory.upper, status.st_mode & 0o7777)
        record = ForkRecord(directory.id, workspace, time.time())
        with open(f"{directory.record}.new", "w") as file:
            json.dump({"version": _VERSION, "workspace": workspace, "created_at": record.created_at}, file)
            file.flush()
            os.fsync(file.fileno())
        os.rename(file.name, directory.record)
    except OSError as error:
        raise StateError(f"{top(state)}: can't make a fork ({error.strerror})", "check its space and mode") from None
    # Files are stamped by a clock that lags. Once it has caught up, every later change has a later ctime.
    while 0 <= record.created_at - time.clock_gettime(_CLOCK_OF_FILES) < 1:
        time.sleep(0.001)
    return record


def find(state: StateDir, asked: str) -> ForkRecord:
    known = [fork.id for fork in listing(state)] if asked == "last" else _ids(state)
    if asked == "last" and not known:
        raise InputError("there are no forks", "make one with 'chio-run --fork -- COMMAND'")
    if (record := _read(ForkDir(state, ids.select(known, asked, "fork")))) is None:
        raise InputError(f"there is no fork {asked!r}", "'chioctl forks' lists them")
    return record


def exists(state: StateDir, fork_id: str) -> bool:
    return os.path.exists(ForkDir(state, fork_id).record)


def last_was_unkept(state: StateDir, workspace: str, newest: ForkRecord | None) -> bool:
    """Whether "last" means a fork that went for having no changes. It must not come to mean `newest`, an older one."""
    if not os.path.exists(state.database):
        return False
    with Store(state) as store:
        runs = [run for run in store.runs.on_computer(workspace) if not run.parent]
    for run in [run for run in runs if run.fork][-1:]:
        with suppress(FileNotFoundError):
            made_at = os.stat(state.resumable(run.id, "unkept")).st_mtime
            return made_at > newest.created_at if newest else True
    return False


def is_id(word: str) -> bool:
    return _ID.fullmatch(word) is not None


def starting_with(state: StateDir, start: str) -> list[str]:
    return [fork_id for fork_id in _ids(state) if start and fork_id.startswith(start.lower())]


def listing(state: StateDir) -> list[ForkRecord]:
    """Oldest first. One that can't be read is left out, and `find` says why."""
    forks = []
    for fork_id in _ids(state):
        with suppress(StateError):
            if record := _read(ForkDir(state, fork_id)):
                forks.append(record)
    return sorted(forks, key=lambda fork: fork.created_at)


def _new_dir(state: StateDir) -> ForkDir:
    os.makedirs(top(state), mode=0o700, exist_ok=True)
    while True:
        directory = ForkDir(state, os.urandom(4).hex()[:7])
        with suppress(FileExistsError):
            os.mkdir(directory.path, 0o700)
            return directory


def _ids(state: StateDir) -> list[str]:
    try:
        return sorted(filter(_ID.fullmatch, os.listdir(top(state))))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StateError(f"{top(state)}: can't list the forks ({error.strerror})", "check its permissions") from None


def _read(directory: ForkDir) -> ForkRecord | None:
    try:
        with open(directory.record) as file:
            stored = json.load(file)
        if stored["version"] > _VERSION:
            raise StateError(f"fork {directory.id} was made by a later chio-sandbox", "upgrade this one")
        return ForkRecord(directory.id, os.fspath(stored["workspace"]), float(stored["created_at"]))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        raise StateError(
            f"{directory.record} is damaged", f"copy what you need from {directory.upper}, then remove {directory.path}"
        ) from None
