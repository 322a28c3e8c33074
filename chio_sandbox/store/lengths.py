"""How many receipts a run has recorded, kept apart from its log until that is sealed, so that a cut tail shows."""

import os
import re
from contextlib import suppress

from msgspec import Struct

from chio_sandbox.errors import StateError
from chio_sandbox.store.state_dir import StateDir

_COUNT = b"%019d "
_LINE = rb"([0-9]{19}) ([0-9]{19}) (\S+)\n"


class Length(Struct, frozen=True):
    recorded: int  # in the log or its journal
    synced: int  # of those, how many are in the log on the disk itself
    is_of_this_boot: bool  # if not, a power cut may have taken the rest


class LengthWriter:
    """A count is written after what it counts. So one that fails, or that a power cut undoes, is only too low."""

    def __init__(self, directory: StateDir, run: str) -> None:
        path = directory.length(run)
        self._fd = -1
        try:
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            os.write(self._fd, 2 * (_COUNT % 0) + _boot() + b"\n")
        except OSError as error:
            self.close()
            raise StateError(
                f"{path}: can't be written ({error.strerror})", "free some space, or move CHIO_HOME"
            ) from None

    def note_recorded(self, count: int) -> None:
        try:  # noqa: SIM105  # every call comes here, and `suppress` would double its cost
            os.pwrite(self._fd, _COUNT % count, 0)
        except OSError:
            pass

    def note_synced(self, count: int) -> None:
        with suppress(OSError):
            os.pwrite(self._fd, text := _COUNT % count, len(text))

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def read(directory: StateDir, run: str) -> Length | None:
    with suppress(OSError), open(directory.length(run), "rb") as file:
        if found := re.fullmatch(_LINE, file.read(256)):
            return Length(int(found[1]), int(found[2]), found[3] == _boot())
    return None


def remove(directory: StateDir, run: str) -> None:
    with suppress(OSError):
        os.unlink(directory.length(run))


def _boot() -> bytes:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return file.read().strip()
    return os.urandom(16).hex().encode()  # a random id, so that no reader takes it for the current boot
