"""Bundles: runs with their grants in one JSON Lines file, which verifies with nothing but the kernel's public key.

{"bundle": MANIFEST, "signature": ...}    names every grant and run that follows, so none can be left out
{"grant": TOKEN}                          each after its ancestors
{"log": RUN}                              then that run's log, line for line
{"command": WORDS, "salt": ...}           on request, after a log: what its receipts have only the hashes of
"""

import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO, Literal, cast

import msgspec

from chio_sandbox.errors import AuthorityError, FormatError, InputError
from chio_sandbox.kernel import fleet
from chio_sandbox.kernel.receipts.canonical import Json, canonical, parse, sha256_hex
from chio_sandbox.kernel.receipts.chain import MAX_LINE_BYTES
from chio_sandbox.kernel.receipts.signing import is_public_key, signature_holds
from chio_sandbox.kernel.receipts.verifier import Auditor, without_end
from chio_sandbox.kernel.tokens import lineage
from chio_sandbox.records.verify.parallel import audit_file
from chio_sandbox.records.verify.verdict import LogVerdict
from chio_sandbox.records.verify.witness import Witness, heads
from chio_sandbox.store import logs

START = b'{"bundle":'
VERSION, VERSION_WITH_COMMANDS = 1, 2  # a verifier that knows only the first would call a command's line tampering

SCHEMA = "chio-sandbox.bundle"
LOG_START = b'{"log":'
COMMAND_START = b'{"command":'
_COMMAND_HASH = re.compile(rb'"command_hash":"([0-9a-f]{64})"')


class ListedGrant(msgspec.Struct):
    id: str
    sha256: str
    revoked_at: int | None


class ListedRun(msgspec.Struct, omit_defaults=True):
    id: str
    parent: str | None
    status: Literal["ok", "interrupted", "unfinished", "running"]
    receipts: int
    head: str | None
    commands: int = 0


class BundleManifest(msgspec.Struct):
    schema: str
    version: int
    kernel_key: str
    exported_at: int
    grants: list[ListedGrant]
    runs: list[ListedRun]


def verify(name: str, file: BinaryIO, witness: Witness) -> Iterator[LogVerdict]:
    """One verdict for each run, and one for each fault that belongs to no run."""
    lines, key = _Lines(file), witness.key
    try:
        manifest = _read_manifest(name, lines.take(), key)
    except FormatError as error:
        yield LogVerdict(name, None, "tampered", 0, f"line 1: {error}")
        return
    if problem := _grants_problem(manifest, lines, key):
        yield LogVerdict(name, None, "tampered", 0, problem)
    if not lines.is_at_heading():
        if not problem:
            yield LogVerdict(name, None, "tampered", 0, f"line {lines.number + 1}: expected the heading of a run's log")
        lines.skip_section()
    awaited = {log_heading(run.id): run for run in manifest.runs}
    while heading := lines.take():
        if run := awaited.pop(without_end(heading), None):
            yield _verify_run(name, run, lines, witness)
        else:
            yield LogVerdict(
                name, None, "tampered", 0, f"line {lines.number}: a log that is repeated, or is not listed"
            )
        lines.skip_section()
    for run in awaited.values():
        whose = f", a sub-worker of {run.parent}," if run.parent else ""
        yield LogVerdict(
            name, run.id, "tampered", 0, f"run {run.id}{whose} is listed on line 1, but its log is missing"
        )


def _read_manifest(name: str, line: bytes, key: str) -> BundleManifest:
    record = parse(without_end(line))
    body = record.get("bundle") if isinstance(record, dict) else None
    if not isinstance(body, dict) or record.keys() != {"bundle", "signature"} or canonical(record) != without_end(line):
        raise FormatError("the manifest was edited")
    if not signature_holds("bundle", canonical(body), key, record["signature"]):
        if is_public_key(signer := body.get("kernel_key")) and signer != key:
            raise FormatError(f"the bundle is signed by key {signer}, not by {key}")
        raise FormatError("the manifest was edited: its signature does not hold")
    if body.get("schema") != SCHEMA:
        raise FormatError("this is not a bundle's manifest")
    if body.get("version") not in (VERSION, VERSION_WITH_COMMANDS):
        raise InputError(f"{name}: a bundle of the unknown version {body.get('version')}", "upgrade chio-sandbox")
    try:
        return msgspec.convert(body, BundleManifest)
    except msgspec.ValidationError as error:
        raise FormatError(f"the manifest is malformed: {error}") from None


def _grants_problem(manifest: BundleManifest, lines: "_Lines", key: str) -> str | None:
    tokens: dict[str, Json] = {}
    for listed in manifest.grants:
        if lines.is_at_heading():
            return f"line {lines.number + 1}: grant {listed.id} is missing"
        spelled = re.fullmatch(rb'\{"grant":(.*)\}', without_end(lines.take()))
        if not spelled or sha256_hex(spelled[1]) != listed.sha256:
            return f"line {lines.number}: grant {listed.id} was edited, removed or moved"
        tokens[listed.id] = parse(spelled[1])
        try:
            lineage.verify(tokens[listed.id], issuers(key, tokens.values(), listed.id), tokens.get)
        except AuthorityError as error:
            return f"line {lines.number}: grant {listed.id}: {error}"
    return None


def issuers(key: str, tokens: Iterable[Json], grant_id: str) -> list[str]:
    """Other machines issue shared grants too. The bundle's key vouches for those, by listing their hashes."""
    others = (each.get("issuer") for each in tokens if isinstance(each, dict)) if fleet.is_shared(grant_id) else ()
    return [key, *map(str, others)]


def _verify_run(name: str, run: ListedRun, lines: "_Lines", witness: Witness) -> LogVerdict:
    heading = lines.number
    lines.command_hashes.clear()
    recorded = witness.checkpoints(run.id)
    result = audit_file(cast(BinaryIO, lines), witness.key, Auditor(witness.key, heading, heads(recorded)))
    problem = result.problem or ""
    if result.problem is None or result.unfinished:
        if result.run not in (None, run.id):
            problem = f"line {heading + 1}: this is the log of run {result.run}"
        elif (result.receipts, result.head) != (run.receipts, run.head) or (problem and run.status == "ok"):
            problem = f"{problem or f'line {heading}: the last receipt differs'}, yet {run.receipts} were exported"
        elif fault := _commands_problem(run, lines) or witness.objection(result, recorded, run.status == "running"):
            problem = fault
        elif problem and (end := next((each for each in recorded if each.is_last), None)):
            # It may have been exported while it ran, or cut later. Only its signer says which.
            problem += f", yet it has ended, after {end.receipts} receipts; export it again"
            return LogVerdict(name, run.id, "unfinished", result.receipts, f"run {run.id}: {problem}")
        else:
            status = run.status if problem else "ok"
            return LogVerdict(name, run.id, status, result.receipts, f"run {run.id}: {problem}" if problem else None)
    return LogVerdict(name, run.id, "tampered", result.receipts, f"run {run.id}: {problem}")


def _commands_problem(run: ListedRun, lines: "_Lines") -> str | None:
    for _ in range(run.commands):
        if lines.is_at_heading():
            return f"line {lines.number + 1}: a command line is missing"
        if (found := sha256_hex(without_end(lines.take())).encode()) not in lines.command_hashes:
            return f"line {lines.number}: no receipt of this run has that command line's hash"
        lines.command_hashes.remove(found)
    return None if lines.is_at_heading() else f"line {lines.number + 1}: a line that the manifest does not list"


class _Lines:
    """A bundle, a line at a time. Through `readline`, the present run's log reads as a file of its own."""

    def __init__(self, file: BinaryIO) -> None:
        self.number = 0  # of the line last taken
        self.command_hashes: set[bytes] = set()  # in what `readline` gave
        self._lines = logs.read_lines(file)
        self._next = next(self._lines, b"")

    def take(self) -> bytes:
        line, self._next = self._next, next(self._lines, b"")
        self.number += bool(line)
        return line

    def is_at_heading(self) -> bool:
        """The end of the file counts as one."""
        return not self._next or self._next.startswith(LOG_START)

    def readline(self, limit: int = MAX_LINE_BYTES) -> bytes:
        line = b"" if self.is_at_heading() or self._next.startswith(COMMAND_START) else self.take()
        self.command_hashes.update(_COMMAND_HASH.findall(line))
        return line

    def skip_section(self) -> None:
        while not self.is_at_heading():
            self.take()


def log_heading(run: str) -> bytes:
    return canonical({"log": run})
