"""The file by which the runs of a machine share one connection's news of the ledger, and the clock that dates it."""

import os
import time
from contextlib import suppress
from hashlib import sha256

import msgspec

from chio_sandbox.store.state_dir import StateDir


class Pulse(msgspec.Struct, frozen=True):
    asked_at: float  # the ledger had no later change at this time
    changes: list[
        tuple[int, str]
    ]  # the latest, newest first: the number of each, and the grant or key that it is about
    writer: str


def now() -> float:
    """Nobody can set it back, and it runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def site_of(directory: StateDir) -> str:
    """Names the processes that share a state directory and a clock. A copy of the directory is another site."""
    status, clock = os.stat(directory.path), ""
    with suppress(FileNotFoundError):  # Linux can be built without time namespaces
        clock = os.readlink("/proc/self/ns/time")
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return sha256(f"{boot.read()} {clock} {status.st_dev} {status.st_ino}".encode()).hexdigest()[:24]


def read(path: str) -> Pulse | None:
    with suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
        return msgspec.json.decode(file.read(), type=Pulse)
    return None


def write(path: str, pulse: Pulse) -> None:
    with open(draft := f"{path}.{pulse.writer}", "wb") as file:
        file.write(msgspec.json.encode(pulse))
    os.rename(draft, path)
