"""What `chioctl verify` checks: a log or a bundle from anywhere, or the stored runs."""

import codecs
from collections.abc import Iterator

from chio_sandbox.kernel.errors import InputError
from chio_sandbox.sdk import bundles, history, past_runs, verification
from chio_sandbox.sdk.auditing import audit_file
from chio_sandbox.sdk.progress import Progress, Reading
from chio_sandbox.sdk.verification import Status, Verdict
from chio_sandbox.store import pruning


def check_file(path: str, key: str | None, progress: Progress | None = None) -> Iterator[Verdict]:
    """With a key, this needs no state folder and makes none."""
    key = verification._key_to_use(key)
    try:
        with open(path, "rb") as file:
            watched = Reading(progress, [path]).watched(file)
            if file.peek(64).removeprefix(codecs.BOM_UTF8).startswith(bundles.START):
                yield from bundles.verify(path, watched, key)
                return
            result = audit_file(watched, key)
    except OSError as error:
        raise InputError(f"{path}: can't read the log ({error.strerror}); check the path, or use --run") from None
    status: Status = "ok" if result.problem is None else "unfinished" if result.unfinished else "tampered"
    yield Verdict(path, result.run, status, result.receipts, result.problem)


def check_stored(run: str | None, key: str | None, progress: Progress | None = None) -> Iterator[Verdict]:
    """Nothing, if every run has been pruned."""
    with history.open_history() as store:
        runs = history.stored_runs(store)
        if not runs and (run is not None or not pruning.has_pruned(store.database)):
            raise history.no_runs(store.folder)
        chosen = runs if run is None else [history.select_run(runs, run)]
        key = verification._key_to_use(key)
        reading = Reading(progress, [store.folder.log(record.id) for record in chosen])
        for record in chosen:
            verdict = past_runs.verdict_on(store, record, key, reading)
            if verdict.receipts or record.id in (each.id for each in history.stored_runs(store)):  # else just pruned
                yield verdict
