"""Opening a bundle or a log from anywhere, with no state directory.

Each line is copied to a nameless file as it is verified, and only that copy is read afterwards. So the file can't
change in between, and nothing past its first fault is kept.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import msgspec

from chio_sandbox import ids
from chio_sandbox.errors import AuthorityError, FormatError, InputError
from chio_sandbox.kernel.receipts.canonical import Json, parse, sha256_hex
from chio_sandbox.kernel.receipts.verifier import without_end
from chio_sandbox.records import bundles, log_reader, verified_runs
from chio_sandbox.records.listing import Entry
from chio_sandbox.records.progress import Progress, Reading
from chio_sandbox.records.query import Query
from chio_sandbox.records.verified_runs import PastRun
from chio_sandbox.records.verify import verification, witness
from chio_sandbox.records.verify.verdict import LogVerdict
from chio_sandbox.store import logs
from chio_sandbox.store.commands import Commands


class Bundle(NamedTuple):
    name: str
    key: str
    runs: list[PastRun]  # oldest first
    tokens: dict[str, Json]
    revoked_at: dict[str, int | None]

    def select(self, asked: str) -> PastRun:
        """The last is the latest that is not a sub-worker."""
        known = [run.id for run in self.runs]
        tops = [run.id for run in self.runs if run.parent not in known] if ids.is_last(asked) else None
        found = ids.matching(tops or known, asked)
        if len(found) != 1:
            raise InputError(
                f"{self.name} has {'several runs that match' if found else 'no run'} {asked[:80]!r}",
                "'chioctl runs FILE' lists them",
            )
        return next(run for run in self.runs if run.id == found[0])

    def family(self, asked: str) -> list[PastRun]:
        """A run and its sub-workers."""
        top = self.select(asked)
        members = {top.id: top}
        for run in self.runs:
            if run.parent in members:
                members[run.id] = run
        return list(members.values())

    def entries(self, asked: str | None, query: Query) -> Iterator[Entry]:
        for run in self.runs if asked is None else [self.select(asked)]:
            if query.covers_run(run.facts, None, lambda: None):
                matches = query.matcher()
                yield from (Entry(line, receipt, run.facts) for line, receipt in run.lines() if matches(receipt))


def names_a_file(asked: str | None) -> bool:
    """What could be a run's id is one, since a worker can make a file of any name."""
    if asked is None or re.fullmatch(r"last|[0-9a-f-]*((…|\.\.\.)[0-9a-f-]*)?", asked):
        return False
    return "/" in asked or "." in asked or os.path.lexists(asked)


@contextmanager
def opened(path: str, key: str | None, progress: Progress | None, with_commands: bool = True) -> Iterator[Bundle]:
    """Raises AuthorityError if it does not verify."""
    with tempfile.TemporaryFile() as copy:
        verdicts = []
        for verdict in verification.check_file(path, key, progress, copy.write):
            if verdict.status == "tampered":
                raise AuthorityError(
                    f"{path} does not verify: {verdict.problem}", "check the file and --key, or ask for a new copy"
                )
            verdicts.append(verdict)
        copy.seek(0)
        key = witness.claims(next(logs.read_lines(copy), b""))[0] or verification.key_to_use(key)
        copy.seek(0)
        try:
            yield _indexed(Bundle(path, key, [], {}, {}), copy, verdicts, with_commands)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, FormatError):
            # A signature shows who wrote a line, and not that they wrote sense.
            raise InputError(
                f"{path} is signed by that key, but is not as chio-sandbox writes it", "upgrade, or distrust the key"
            ) from None


class _Words(msgspec.Struct):
    command: tuple[str, ...]


class _BundledCommands(Commands):
    def __init__(self) -> None:
        self._lines: dict[str, bytes] = {}

    def add(self, line: bytes) -> None:
        msgspec.convert(parse(line), _Words)
        self._lines[sha256_hex(line)] = line

    def line(self, signed_hash: str) -> bytes | None:
        return self._lines.get(signed_hash)


def _indexed(bundle: Bundle, copy: BinaryIO, verdicts: Sequence[LogVerdict], with_commands: bool) -> Bundle:
    starts, offset, commands = [], 0, _BundledCommands()
    for line in logs.read_lines(copy):
        offset += len(line)
        if line.startswith(bundles.START):
            bundle.revoked_at.update((each["id"], each["revoked_at"]) for each in parse(line)["bundle"]["grants"])
        elif line.startswith(b'{"grant":'):
            token = parse(line)["grant"]
            bundle.tokens[token["id"]] = token
        elif line.startswith(bundles.LOG_START):
            starts.append(offset)
        elif line.startswith(bundles.COMMAND_START):
            commands.add(without_end(line))
        elif line.endswith(b"\n"):
            log_reader.parse_line(line)
    source, reading = f"/proc/self/fd/{copy.fileno()}", Reading(None, ())
    for verdict, start in zip(verdicts, starts or [0] * len(verdicts), strict=True):
        words = commands if with_commands else None
        bundle.runs.append(verified_runs.past_run(verdict, source, start, reading, words))
    if not any(run.verdict.receipts for run in bundle.runs):
        raise InputError(f"{bundle.name} holds no receipt", "check the path")
    return bundle
