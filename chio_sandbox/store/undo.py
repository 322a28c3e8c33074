"""What plain runs have kept, in the state directory: what lies where, and who is using it."""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from chio_sandbox.errors import StateError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files
from chio_sandbox.store.state_dir import StateDir

_VERSION = 1


class UndoRecord(Struct, frozen=True):
    id: str  # a run's, which covers its sub-workers, or an undo's own
    roots: list[str]  # the real paths of the directories that it could change. The workspace comes first
    started_ns: int  # just before its first change
    undoes: str | None  # for an undo, which run it undid
    order: int  # greater than that of every earlier record, even if the clock has stepped back

    @property
    def workspace(self) -> str:
        return self.roots[0]


class Totals(Struct, frozen=True):
    bytes: int  # of all that is kept
    deleted: int  # of the files that were there before the run, and are in no git directory


class UndoDir:
    def __init__(self, state: StateDir, record_id: str) -> None:
        self.id = record_id
        self.path = f"{top(state)}/{record_id}"
        self.log = f"{self.path}/log.jsonl"
        self.kept = f"{self.path}/kept"
        self._record = f"{self.path}/record.json"
        self._totals = f"{self.path}/totals.json"
        self._undone = f"{self.path}/undone.json"
        self._latest = f"{state.path}/undo-order.json"

    def create(self, roots: Sequence[str], undoes: str | None = None) -> None:
        """Create the directories and the record, or add the roots that a record lacks."""
        for directory in (os.path.dirname(self.path), self.path, self.kept):
            os.makedirs(directory, mode=0o700, exist_ok=True)
        named = list(map(paths.to_wire, roots))
        if stored := _read(self._record):
            if more := [root for root in named if root not in stored["roots"]]:
                _write(self._record, stored | {"roots": stored["roots"] + more})
        else:
            order = now = time.time_ns()
            with suppress(OSError, ValueError, KeyError, TypeError):
                order = max(now, _read(self._latest)["order"] + 1)
            _write(self._latest, {"order": order})
            stored = {"version": _VERSION, "roots": named, "started_ns": now, "undoes": undoes, "order": order}
            _write(self._record, stored)

    def record(self) -> UndoRecord | None:
        try:
            if (stored := _read(self._record)) is None:
                return None
            if stored["version"] > _VERSION:
                raise StateError(f"{self.path} was made by a later chio-sandbox", "upgrade this one")
            roots = list(map(paths.from_wire, stored["roots"]))
            started = int(stored["started_ns"])
            return UndoRecord(self.id, roots, started, stored["undoes"], int(stored.get("order", started)))
        except (OSError, ValueError, KeyError, TypeError):
            raise StateError(
                f"{self._record} is damaged", f"the run's earlier files are still in {self.kept}"
            ) from None

    def totals(self) -> Totals:
        """The stored totals. A killed run stored none, so its files are counted now."""
        with suppress(OSError, ValueError, TypeError):
            return Totals(**_read(self._totals))
        return Totals(sum(self.sizes().values()), 0)

    def count(self, deleted: int) -> None:
        _write(self._totals, asdict(Totals(sum(self.sizes().values()), deleted)))

    def drop(self, slots: Iterable[str]) -> None:
        deleted = self.totals().deleted
        with suppress(FileNotFoundError):  # first, so that the total is never too high, even on a full disk
            os.unlink(self._totals)
        for slot in slots:
            os.unlink(f"{self.kept}/{slot}")
        with suppress(OSError):
            self.count(deleted)

    def sizes(self) -> dict[str, int]:
        """The disk space of each kept file."""
        found = {}
        with suppress(FileNotFoundError), os.scandir(self.kept) as entries:
            for entry in entries:
                found[entry.name] = entry.stat(follow_symlinks=False).st_blocks * 512
        return found

    def ended_at(self) -> float:
        for path in (self.log, self.path):
            with suppress(OSError):
                return os.stat(path).st_mtime
        return 0

    def undone_by(self) -> str | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(_read(self._undone)["by"])
        return None

    def mark_undone(self, by: str) -> None:
        _write(self._undone, {"by": by})

    def journal_dir(self, root: str) -> str:
        """For undoing the changes under one root."""
        return f"{self.path}/undoing-{sha256(os.fsencode(root)).hexdigest()[:16]}"

    def journal_dirs(self) -> list[str]:
        with suppress(FileNotFoundError):
            return [f"{self.path}/{name}" for name in os.listdir(self.path) if name.startswith("undoing-")]
        return []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Raises BlockingIOError while a run writes to it, or while it is being undone or pruned."""
        fd = os.open(self.log, os.O_RDWR | os.O_CREAT, 0o600)  # NFS gives only a writer an exclusive lock
        with files.flocked(fd, fcntl.LOCK_EX | fcntl.LOCK_NB):
            yield

    def remove(self) -> None:
        """Remove the record first, so that what a crash leaves is never taken for a complete set."""
        import shutil

        with suppress(FileNotFoundError):
            os.unlink(self._record)
        shutil.rmtree(self.path, ignore_errors=True)


def top(state: StateDir) -> str:
    return f"{state.path}/undo"


def directories(state: StateDir) -> list[UndoDir]:
    try:
        return [UndoDir(state, name) for name in os.listdir(top(state))]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise StateError(f"{top(state)}: can't list it ({error.strerror})", "check its permissions") from None


def listing(state: StateDir) -> list[UndoRecord]:
    """Oldest first. One that can't be read is left out, and its `record` says why."""
    records = []
    for directory in directories(state):
        with suppress(StateError):
            if record := directory.record():
                records.append(record)
    return sorted(records, key=lambda record: record.order)


def _read(path: str) -> Any:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return msgspec.json.decode(file.read())
    return None


def _write(path: str, value: Mapping[str, object]) -> None:
    files.write_whole(path, msgspec.json.encode(value))
