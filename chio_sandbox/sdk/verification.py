"""Verifying logs: a file from anywhere, or the runs in the state folder."""

import os
from collections.abc import Callable, Iterator
from typing import BinaryIO, Literal, NamedTuple

from chio_sandbox.kernel.audit import Audit
from chio_sandbox.kernel.errors import InputError, StateError
from chio_sandbox.kernel.signing import is_public_key
from chio_sandbox.sdk.auditing import audit_file
from chio_sandbox.sdk.history import no_runs, open_history, select_run, stored_runs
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
    key = _key_to_use(key)
    try:
        with open(path, "rb") as file:
            result = audit_file(file, key)
    except OSError as error:
        raise InputError(f"{path}: can't read the log ({error.strerror}); check the path, or use --run") from None
    status: Status = "ok" if result.problem is None else "unfinished" if result.unfinished else "tampered"
    return Verdict(path, result.run, status, result.receipts, result.problem)


def verify_stored(
    run: str | None, key: str | None, watched: Callable[[BinaryIO], BinaryIO] = lambda file: file
) -> Iterator[Verdict]:
    """`watched` may wrap each log, to follow the progress."""
    with open_history() as store:
        runs = stored_runs(store)
        if not runs:
            raise no_runs(store.folder)
        chosen = runs if run is None else [select_run(runs, run)]
        key = _key_to_use(key)
        for record in chosen:
            path = store.folder.log(record.id)
            try:
                with open(path, "rb") as file:
                    yield _judge(path, watched(file), record, key)
            except FileNotFoundError:
                status: Status = "tampered" if record.head else "unfinished"
                yield Verdict(path, record.id, status, 0, "the log is missing")
            except OSError as error:
                raise StateError(f"{path}: can't read the log ({error.strerror}); check its permissions") from None


def _judge(path: str, file: BinaryIO, record: RunRecord, key: str) -> Verdict:
    """The database knows which runs sealed their logs, and so tells a cut tail from an interruption."""
    is_live = logs.is_being_written(file)
    result = audit_file(file, key)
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


def _key_to_use(asked: str | None) -> str:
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
