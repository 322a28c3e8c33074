"""Verifying logs: a file from anywhere, or the runs in the state folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import BinaryIO, Literal, NamedTuple

from chio_sandbox.kernel.audit import Audit
from chio_sandbox.kernel.errors import InputError, StateError
from chio_sandbox.kernel.signing import is_public_key
from chio_sandbox.sdk.auditing import audit_file
from chio_sandbox.sdk.progress import Reading
from chio_sandbox.sdk.sealed_logs import audit_if_whole
from chio_sandbox.store import logs
from chio_sandbox.store.database import RunRecord
from chio_sandbox.store.state import StateFolder
from chio_sandbox.store.store import Store

# "unfinished" is for a log that stops early or is missing, where nothing shows whether it was interrupted or cut.
Status = Literal["ok", "tampered", "interrupted", "unfinished", "running"]


class Verdict(NamedTuple):
    log: str
    run: str | None
    status: Status
    receipts: int
    problem: str | None


def public_key() -> str:
    with Store(StateFolder.from_environment(os.environ)) as store:
        return store.kernel_signer().public_key


def verify_file(path: str, key: str | None) -> Verdict:
    """With a key, this needs no state folder and makes none."""
    key = key_to_use(key)
    with opened(path) as file:
        return verdict_on_file(path, file, key)


@contextmanager
def opened(path: str) -> Iterator[BufferedReader]:
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: can't read the log ({error.strerror}); check the path, or use --run") from None


def verdict_on_file(path: str, file: BinaryIO, key: str) -> Verdict:
    result = audit_file(file, key)
    status: Status = "ok" if result.problem is None else "unfinished" if result.unfinished else "tampered"
    return Verdict(path, result.run, status, result.receipts, result.problem)


def verdict_on_stored(store: Store, record: RunRecord, key: str, reading: Reading, quickly: bool = False) -> Verdict:
    """The database knows which runs sealed their logs, and so tells a cut tail from an interruption.

    `quickly` takes the checkpoints' word for a log that they show to be whole.
    """
    path = store.folder.log(record.id)
    try:
        with open(path, "rb") as file:
            is_live = logs.is_being_written(file)
            result = audit_if_whole(reading.watched(file), key) if quickly and record.head else None
            if result is None:
                reading.advance(-file.tell())
                file.seek(0)
                result = audit_file(reading.watched(file), key)
    except FileNotFoundError:
        return Verdict(path, record.id, "tampered" if record.head else "unfinished", 0, "the log is missing")
    except OSError as error:
        raise StateError(f"{path}: can't read the log ({error.strerror}); check its permissions") from None
    problem = result.problem if result.problem and not result.unfinished else _mismatch(result, record)
    if problem:
        return Verdict(path, record.id, "tampered", result.receipts, problem)
    if result.problem is None:
        return Verdict(path, record.id, "ok", result.receipts, None)
    status: Status = "running" if is_live else "interrupted" if record.agent else "unfinished"
    return Verdict(path, record.id, status, result.receipts, result.problem)


def _mismatch(result: Audit, record: RunRecord) -> str | None:
    if result.run not in (None, record.id):
        return f"line 1: this is the log of run {result.run}"
    if record.head and (result.problem or result.head != record.head):
        return f"{result.problem or 'the last receipt differs'}, yet the run sealed {record.receipts} receipts"
    return None


def key_to_use(asked: str | None) -> str:
    if asked is None:
        # Making a new key here would have every log look forged.
        if not os.path.lexists(path := StateFolder.from_environment(os.environ).kernel_key):
            raise InputError(
                f"no key is stored at {path}; pass --key with what 'chioctl key' printed where the run was"
            )
        return public_key()
    key = asked.strip().lower().removeprefix("did:chio:")
    if not is_public_key(key):
        raise InputError(f"--key: {asked[:80]!r} is not a public key; give the 64 hex digits that 'chioctl key' prints")
    return key
