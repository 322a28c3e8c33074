"""Quarantines in the state directory: what lies where, and who is using one."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any

import msgspec

from chio_sandbox.errors import StateError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files

_VERSION = 1


class QuarantineDir:
    """What is held back from one directory of the host's."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.record = f"{path}/quarantine.json"
        self.upper = f"{path}/upper"  # what workers have written, laid out like the directory itself
        self.bases = f"{path}/bases.jsonl"  # what the host had beneath each change
        self.drafts = f"{path}/drafts"  # each live run's own files
        self.aside = f"{path}/aside"  # changes that the host's own have overtaken
        self._others = f"{path}/others.jsonl"
        self._policies = f"{path}/policies.jsonl"

    @classmethod
    def of(cls, state: str, top: str, fork: str | None = None) -> "QuarantineDir":
        name = sha256(os.fsencode(top)).hexdigest()[:24]
        return cls(f"{state}/forks/{fork}/quarantine" if fork else f"{state}/quarantine/{name}")

    def top(self) -> str | None:
        """The directory that it belongs to. None if it was never made."""
        try:
            with open(self.record, "rb") as file:
                stored = msgspec.json.decode(file.read())
            if stored["version"] > _VERSION:
                raise StateError(f"{self.path} was made by a later chio-sandbox", "upgrade this one")
            return paths.from_wire(stored["top"])
        except FileNotFoundError:
            return None
        except (msgspec.DecodeError, KeyError, TypeError):
            raise StateError(f"{self.record} is damaged", "remove that file, and the next run writes it anew") from None

    def create(self, top: str) -> None:
        os.makedirs(self.drafts, mode=0o700, exist_ok=True)
        files.write_whole(self.record, msgspec.json.encode({"version": _VERSION, "top": paths.to_wire(top)}))

    def has_content(self) -> bool:
        return os.path.exists(self.bases) or os.path.exists(self._others)

    def others(self) -> list[str]:
        """The further directories that this project's runs could write. Each has a quarantine of its own."""
        return list(map(paths.from_wire, _values_in(self._others)))

    def add_other(self, top: str) -> None:
        _add_value(self._others, paths.to_wire(top))

    def policies(self) -> list[Any]:
        """For a fork, the quarantine policy of each of its runs."""
        return _values_in(self._policies)

    def add_policy(self, policy: list[Any]) -> None:
        os.makedirs(self.path, mode=0o700, exist_ok=True)
        _add_value(self._policies, policy)

    @contextmanager
    def opened(self) -> "Iterator[Use]":
        """Hold a shared flock on the directory. It is released however the process ends."""
        while True:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            try:
                fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            except FileNotFoundError:
                continue
            with files.flocked(fd, fcntl.LOCK_SH):
                if os.fstat(fd).st_nlink:  # or else it was pruned while we waited
                    yield Use(fd, self.path)
                    return


class Use:
    def __init__(self, fd: int, path: str) -> None:
        self._fd = fd
        self._path = path

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """One user at a time."""
        with files.flocked(os.open(f"{self._path}/turn.lock", os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX):
            yield

    @contextmanager
    def alone(self) -> Iterator[bool]:
        """Yield whether we got the exclusive lock. If so, nothing else can use the quarantine until the block ends."""
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_alone = True
        except BlockingIOError:
            is_alone = False
            fcntl.flock(self._fd, fcntl.LOCK_SH)  # a failed upgrade drops the shared lock
        try:
            yield is_alone
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_SH)


def _values_in(path: str) -> list[Any]:
    values = []
    with suppress(FileNotFoundError), open(path, "rb") as lines:
        for line in lines:
            with suppress(msgspec.DecodeError):
                values.append(msgspec.json.decode(line))
    return values


def _add_value(path: str, value: object) -> None:
    if value not in _values_in(path):
        with open(path, "ab") as lines:
            lines.write(b"\n" + msgspec.json.encode(value))  # a line that was cut short spoils no other
