"""What `chioctl export` writes: a bundle, or CSV."""

import csv
import io
import re
import time
from collections.abc import Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgspec

from chio_sandbox.errors import InputError, StateError
from chio_sandbox.kernel.receipts.canonical import Json, canonical, sha256_hex
from chio_sandbox.kernel.receipts.verifier import without_end
from chio_sandbox.records import bundles, history, log_reader, output_file, verified_runs
from chio_sandbox.records.listed_receipt import ListedReceipt
from chio_sandbox.records.progress import Progress
from chio_sandbox.records.query import Query
from chio_sandbox.records.rows import COLUMNS, row
from chio_sandbox.records.verified_runs import PastRun
from chio_sandbox.store.interfaces import RunRecord
from chio_sandbox.store.store import Store
from chio_sandbox.text import shown

# Where a spreadsheet splits on another mark than the comma, it ignores our quotes, and any mark can start a cell.
_RISKY = re.compile(r'(\A|[,;|])([ "]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_ROWS_AT_ONCE = 1000
_ALL = Query()


class Exported(NamedTuple):
    path: str
    runs: int
    receipts: int
    key: str
    not_whole: list[str]


def export(
    asked: Sequence[str] | None,
    out: str | None,
    as_csv: bool,
    force: bool,
    progress: Progress,
    with_commands: bool = False,
    query: Query = _ALL,
) -> Exported:
    """`asked` is None for every run. Without `out`, the file goes in the state directory."""
    with history.open_history() as store:
        records = _covered(store, verified_runs.chosen(store, asked), query)
        name = records[0].id if asked and not asked[1:] else time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        is_ours = out is None
        out = store.directory.export(f"chio-{name}.{'csv' if as_csv else 'bundle.jsonl'}") if out is None else out
        start = ",".join(f'"{column}"' for column in COLUMNS[:3]).encode() if as_csv else bundles.START
        with output_file.writing(out, replaces=start, force=force, is_ours=is_ours) as file:
            if file.isatty() and not as_csv:
                raise InputError(
                    "a bundle holds names as a worker spelt them, which a terminal may obey", "name a file"
                )
            runs = verified_runs.verified(store, records, progress, with_commands=with_commands)
            for run in runs:
                if run.verdict.status == "tampered":
                    raise StateError(f"{run.verdict.log}: {run.verdict.problem}", "restore the log, or leave it out")
            receipts = _write_csv(runs, query, file) if as_csv else _write_bundle(store, runs, file)
        return Exported(out, len(runs), receipts, store.kernel_signer().public_key, not_whole(runs))


def is_covered(store: Store, run: str, query: Query) -> bool:
    """A log whose start can't be read counts, so that damage is reported and can't hide a run from a filter."""
    log = store.directory.log(run)
    if (first := log_reader.first_receipt(log)) is None:
        return True
    return query.covers_run(
        first.run_facts, first.timestamp, lambda: None if store.is_live(run) else log_reader.last_time(log)
    )


def not_whole(runs: Sequence[PastRun]) -> list[str]:
    return [f"run {run.id} is {run.verdict.status}" for run in runs if run.verdict.status != "ok"]


def _covered(store: Store, records: list[RunRecord], query: Query) -> list[RunRecord]:
    """With their sub-workers."""
    found: dict[str | None, RunRecord] = {}
    for record in records:
        if verified_runs.parent_of(store, record.id) in found or is_covered(store, record.id, query):
            found[record.id] = record
    if not found:
        raise InputError("no run matches, so there is nothing to export", "'chioctl runs' takes the same filters")
    return list(found.values())


def inert(text: str) -> str:
    """A cell that no spreadsheet takes for a formula, and that stays on one line."""
    return _RISKY.sub(r"\1'\2", shown(text))


def _write_bundle(store: Store, runs: Sequence[PastRun], file: BinaryIO) -> int:
    signer = store.kernel_signer()
    grants = _grants_of(store, runs)
    manifest = bundles.BundleManifest(bundles.SCHEMA, bundles.VERSION, signer.public_key, int(time.time()), [], [])
    for token, revoked_at in grants:
        manifest.grants.append(bundles.ListedGrant(token["id"], sha256_hex(canonical(token)), revoked_at))
    commands: dict[str, list[bytes]] = {}
    for run in runs:
        assert run.verdict.status != "tampered"
        last, words = None, commands.setdefault(run.id, [])
        for line, receipt in _verified_lines(run):
            if receipt:
                last = line
                words += _command_to_share(run, receipt)
        head = (last and sha256_hex(last)) or None
        manifest.runs.append(
            bundles.ListedRun(run.id, run.parent, run.verdict.status, run.verdict.receipts, head, len(words))
        )
    if any(commands.values()):
        manifest.version = bundles.VERSION_WITH_COMMANDS
    body = msgspec.to_builtins(manifest)
    file.write(canonical({"bundle": body, "signature": signer.sign("bundle", canonical(body))}) + b"\n")
    file.writelines(canonical({"grant": token}) + b"\n" for token, _ in grants)
    for run in runs:
        file.write(bundles.log_heading(run.id) + b"\n")
        for line, _ in _verified_lines(run):
            file.write(line + b"\n")
            run.reading.advance(len(line))
        file.writelines(line + b"\n" for line in commands[run.id])
    return sum(run.verdict.receipts for run in runs)


def _command_to_share(run: PastRun, receipt: ListedReceipt) -> list[bytes]:
    parameters = receipt.action.parameters
    if run.commands:
        line = parameters.command_hash and run.commands.line(parameters.command_hash)
        return [line] if line else []
    if any(parameters.command[1:]):
        raise InputError(
            f"run {run.id} is from a release that signed whole command lines, so its log can't verify without them",
            f"read them with 'chioctl receipts {run.id}', then pass --with-commands, or export it as CSV",
        )
    return []


def _grants_of(store: Store, runs: Sequence[PastRun]) -> list[tuple[Json, int | None]]:
    """A launch receipt holds its own token. The ancestors are what a reader elsewhere would lack."""
    found: dict[str, tuple[Json, int | None]] = {}
    for token in (run.launch["grant"] for run in runs if run.launch):
        if store.registry.token(str(token.get("id"))) == token:  # else it was forged, and refused
            for grant in (*(link["capability_id"] for link in token.get("delegation_chain", ())), token["id"]):
                if record := store.registry.grant(grant):
                    found.setdefault(grant, (record.token, record.revoked_at))
    return list(found.values())


def _verified_lines(run: PastRun) -> Iterator[tuple[bytes, ListedReceipt | None]]:
    """Without their ends. A log that is not whole stops at its last good receipt."""
    for line, receipt in log_reader.lines(run.verdict.log) if run.verdict.receipts else ():
        if text := without_end(line):
            yield text, receipt
        if receipt and receipt.metadata.seq == run.verdict.receipts and run.verdict.status != "ok":
            return


def _write_csv(runs: Sequence[PastRun], query: Query, file: BinaryIO) -> int:
    text, count = io.StringIO(), 0
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)

    def flush() -> None:
        file.write(text.getvalue().encode())
        text.seek(0)
        text.truncate()

    writer.writerow(COLUMNS)
    for run in runs:
        labels = {"labels": run.facts.labels_in_words}
        for receipt in filter(query.matcher(), run.receipts()):
            writer.writerow(map(_cell, (row(receipt, run.facts) | labels).values()))
            if (count := count + 1) % _ROWS_AT_ONCE == 0:
                flush()
    flush()
    return count


def _cell(value: object) -> str:
    return inert("true" if value is True else "" if value is False or value is None else str(value))
