"""Verifying logs: a file from anywhere, or the runs in the state directory."""

import codecs
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import BinaryIO, cast

from chio_sandbox.errors import AuthorityError, FormatError, InputError, StateError
from chio_sandbox.kernel.receipts.chain import MAX_LINE_BYTES
from chio_sandbox.kernel.receipts.signing import is_public_key
from chio_sandbox.kernel.receipts.verifier import Audit, Auditor, ChainPosition
from chio_sandbox.records import bundles, history, log_reader
from chio_sandbox.records.progress import Progress, Reading
from chio_sandbox.records.recovery import journal_entries
from chio_sandbox.records.verify.parallel import audit_file
from chio_sandbox.records.verify.verdict import LogVerdict, Status
from chio_sandbox.records.verify.witness import Witness, claims, heads
from chio_sandbox.store import lengths, logs
from chio_sandbox.store.interfaces import RunRecord
from chio_sandbox.store.lengths import Length
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.text import plural

_MAX_VALUES = 1_500_000  # more than the longest manifest or command line has


def public_key(state: StateDir | None = None) -> str:
    with Store(state or StateDir.from_environment(os.environ)) as store:
        return store.kernel_signer().public_key


def check_file(
    path: str,
    key: str | None,
    progress: Progress | None = None,
    copy: Callable[[bytes], object] = len,
    state: StateDir | None = None,
    complete: bool = False,
) -> Iterator[LogVerdict]:
    """A log or a bundle from anywhere. With a key, this needs no state directory or ledger, and makes none.

    `copy` is given each line as it is read. `complete` requires every run that the ledger has of its machine.
    """
    path, own = os.path.expanduser(path), key_to_use(key, state)

    def take(line: bytes) -> None:
        if _has_too_many_values(line):
            raise AuthorityError(
                f"{path} does not verify: a line has more values than any of ours", "ask for a new copy"
            )
        copy(line)

    try:
        with open(path, "rb") as file, ExitStack() as stack:
            if file.peek().startswith(codecs.BOM_UTF8):  # an editor may have added it to a copy
                file.read(len(codecs.BOM_UTF8))
            lines = _Ahead(Reading(progress, [path]).watched(file, take))
            ledger = None if key else stack.enter_context(Store(state or StateDir.from_environment(os.environ))).fleet
            if complete and ledger is None:
                raise InputError("--complete compares with the shared ledger", "set CHIO_LEDGER, and leave --key out")
            signer, run = claims(lines.first) if ledger else (None, None)
            witness, source = Witness(ledger, own, signer), cast(BinaryIO, lines)
            awaited = witness.runs() if complete else set()
            is_bundle = lines.first.startswith(bundles.START)
            for verdict in (
                bundles.verify(path, source, witness) if is_bundle else [_of_log(path, source, witness, run)]
            ):
                awaited.discard(verdict.run or "")
                yield verdict._replace(machine=witness.name if signer == witness.key else None)
            yield from witness.missing(awaited, path, "unfinished")  # `chioctl gc` may have removed them
    except OSError as error:
        raise InputError(f"{path}: can't read the log ({error.strerror})", "check the path, or use --run") from None


class _Ahead:
    """A file whose first line has been looked at. It may be a pipe, so it is read only once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.first = self._unread = file.readline(MAX_LINE_BYTES)

    def readline(self, limit: int = -1) -> bytes:
        line, self._unread = self._unread, b""
        return line or self._file.readline(limit)


def _of_log(path: str, file: BinaryIO, witness: Witness, run: str | None) -> LogVerdict:
    recorded = witness.checkpoints(run)
    result = audit_file(file, witness.key, Auditor(witness.key, heads=heads(recorded)))
    status: Status = "ok" if result.problem is None else "unfinished" if result.unfinished else "tampered"
    if status != "tampered" and (objection := witness.objection(result, recorded)):
        return LogVerdict(path, result.run, "tampered", result.receipts, objection)
    return LogVerdict(path, result.run, status, result.receipts, result.problem)


def check_stored(run: str | None, key: str | None, progress: Progress | None = None) -> Iterator[LogVerdict]:
    """Nothing, if every run has been pruned."""
    with history.open_history() as store:
        witness = Witness(store.fleet, key_to_use(key)) if store.fleet else None
        # In this order, since a run is stored here before the ledger hears of it, and leaves a note when it is removed.
        dropped = witness.runs() if witness and run is None else set()
        runs = history.stored_runs(store)
        dropped -= {each.id for each in runs} | {each.run for each in store.runs.removals()}
        if not (runs or dropped) and run is None and not removed_runs():
            raise history.no_runs(store)
        chosen = runs if run is None else [history.select_stored(store, runs, run)]
        key = key_to_use(key)
        reading = Reading(progress, [store.directory.log(record.id) for record in chosen])
        for record in chosen:
            verdict = verdict_on_stored(store, record, key, reading, witness=witness)
            if verdict.receipts or record.id in (each.id for each in history.stored_runs(store)):  # else just pruned
                yield verdict._replace(machine=witness.name if witness else None)
        yield from witness.missing(dropped, store.directory.logs, "tampered") if witness else ()


def removed_runs() -> str | None:
    """What a check of all the stored runs no longer covers."""
    with history.open_history() as store:
        told = [history.removed(removals)] if (removals := store.runs.removals()) else []
        if store.host.has_unlisted_removals():
            told.append("version 0.1.0 removed some runs, and kept no list of them")
    return "; ".join(told) or None


def conclusion(verdicts: Sequence[LogVerdict], file: str | None) -> str | None:
    """The worst of them, for the last line. A good log that happens to come last must not speak for all."""
    counts = Counter(verdict.status for verdict in verdicts)
    if tampered := counts["tampered"]:
        subject = file or "the state directory"
        return f"tampered: {subject} does not verify; it has {plural(tampered, 'fault')}, named above"
    short = len(verdicts) - counts["ok"]
    return f"not whole: the end is missing from {short:,} of {plural(len(verdicts), 'log')}" if short else None


def verdict_on_stored(
    store: Store, record: RunRecord, key: str, reading: Reading, quickly: bool = False, witness: Witness | None = None
) -> LogVerdict:
    """The state directory knows how far each run came, and so tells a cut tail from an interruption.

    `quickly` takes the checkpoints' word for a log that they show to be whole.
    """
    recorded = witness.checkpoints(record.id) if witness else []
    path, auditor = store.directory.log(record.id), Auditor(key, heads=heads(recorded))
    problem: str | None
    try:
        # In this order, since a receipt is counted after it is stored, and moves from the journal to the log.
        length = _length_of(store, record)
        unsigned = {} if record.head else journal_entries(store, record.id)
        with open(path, "rb") as file:
            is_live = logs.is_being_written(file)
            result = audit_if_whole(reading.watched(file), key) if quickly and record.head else None
            if result is None:
                reading.advance(-file.tell())
                file.seek(0)
                result = audit_file(reading.watched(file), key, auditor)
            may_have_lost_power = record.agent and not (record.head or length.is_of_this_boot)
            if may_have_lost_power and _has_hole(file, auditor.good_bytes):
                problem = f"the log breaks off in zeros after receipt {result.receipts}, and nothing further is checked"
                result = result._replace(problem=problem, unfinished=True)
    except FileNotFoundError:
        is_cut = record.head or _least(length) or any(each.receipts for each in recorded)
        return LogVerdict(path, record.id, "tampered" if is_cut else "unfinished", 0, "the log is missing")
    except OSError as error:
        raise StateError(f"{path}: can't read the log ({error.strerror})", "check its permissions") from None
    problem = result.problem if result.problem and not result.unfinished else _mismatch(result, record)
    if problem := problem or (witness.objection(result, recorded) if witness else None):
        return LogVerdict(path, record.id, "tampered", result.receipts, problem)
    if result.problem is None:
        return LogVerdict(path, record.id, "ok", result.receipts, None)
    kept = result.receipts
    while kept + 1 in unsigned:
        kept += 1
    if not is_live and kept < length.recorded:
        problem = f"{result.problem}, yet the run recorded at least {length.recorded} receipts"
        if kept < _least(length):
            return LogVerdict(path, record.id, "tampered", result.receipts, problem)
        problem += "; its machine may have lost power before the last ones were flushed"
        return LogVerdict(path, record.id, "unfinished", result.receipts, problem)
    status: Status = "running" if is_live else "interrupted" if record.agent else "unfinished"
    return LogVerdict(path, record.id, status, result.receipts, result.problem)


def audit_if_whole(file: BinaryIO, key: str) -> Audit | None:
    """Checks only the checkpoints' signatures, which cover the hash of every line before them.

    None unless the log is whole: only each receipt's own signature can tell how much of another log holds.
    """
    result = Auditor(key).check((line, _claimed_position(line)) for line in logs.read_lines(file))
    return None if result.problem else result


def _has_too_many_values(line: bytes) -> bool:
    """A line is parsed before its signature is checked, and a value can take thirty times its length in memory."""
    if len(line) <= _MAX_VALUES:
        return False
    marks = (found for found in re.finditer(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|([,\[{])', line) if found[1])
    return any(islice(marks, _MAX_VALUES, None))


def _claimed_position(line: bytes) -> ChainPosition | None:
    """None for a line that the auditor must check in full."""
    try:
        receipt = log_reader.parse_line(line)
    except FormatError:
        return None
    if receipt is None:
        return None
    said, is_exit = receipt.metadata, (receipt.tool_server, receipt.tool_name) == ("process", "exit")
    return ChainPosition(said.log_version, said.run, said.seq, said.prev, is_exit)


def _length_of(store: Store, record: RunRecord) -> Length:
    """Version 0.1.0 kept no length. The calls that the database has counted follow a launch receipt."""
    if length := lengths.read(store.directory, record.id):
        return length
    if (run := store.runs.status_of(record.id)) is None:
        return Length(0, 0, False)
    calls, booted_at = run.allowed + run.refused, time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return Length(calls and calls + 1, 0, run.started_at > booted_at)


def _least(length: Length) -> int:
    """How many receipts only a change to the log can have removed."""
    return length.recorded if length.is_of_this_boot else length.synced


def _has_hole(file: BinaryIO, offset: int) -> bool:
    """Whether the first line that fails has zeros, as blocks that a power cut kept from the disk do."""
    file.seek(offset)
    if offset:
        file.readline(MAX_LINE_BYTES)
    return b"\0" in file.readline(MAX_LINE_BYTES)


def _mismatch(result: Audit, record: RunRecord) -> str | None:
    if result.run not in (None, record.id):
        return f"line 1: this is the log of run {result.run}"
    if record.head and (result.problem or result.head != record.head):
        return f"{result.problem or 'the last receipt differs'}, yet the run sealed {record.receipts} receipts"
    return None


def key_to_use(asked: str | None, state: StateDir | None = None) -> str:
    if asked is None:
        state = state or StateDir.from_environment(os.environ)
        # Making a new key here would have every log look forged.
        if not os.path.lexists(path := state.kernel_key):
            raise InputError(
                f"no key is stored at {path}", "pass --key with what 'chioctl key' printed where the run was"
            )
        return public_key(state)
    key = asked.strip().lower().removeprefix("did:chio:")
    if not is_public_key(key):
        raise InputError(
            f"--key: {asked[:80]!r} is not a public key", "give the 64 hex digits that 'chioctl key' prints"
        )
    return key
