"""chioctl's commands that check the logs, hand them on, and end their keeping."""

import json
import os
import sys
from typing import Any

import click

from chio_sandbox.admin import auto_gc, manage_grants, manual_gc
from chio_sandbox.cli import filters, options, sources
from chio_sandbox.cli.common import FAILED, tell
from chio_sandbox.cli.progress import ProgressBar
from chio_sandbox.records import exporting, history, sending
from chio_sandbox.records.query import Query
from chio_sandbox.records.verify import verification
from chio_sandbox.text import plural, quoted, shown

_NOT_WHOLE = 3

_out = click.option("-o", "--out", metavar="FILE", help="Default: standard output; at a terminal, the state directory.")


@click.command()
@click.argument("named", metavar="[RUN|FILE]", required=False)
@sources.run_option
@sources.key_option
@_out
@options.force
@sources.with_commands_option
def report(
    named: str | None, run: str | None, key: str | None, out: str | None, force: bool, with_commands: bool
) -> int:
    """Write one self-contained HTML page about RUN and its sub-workers. Default: the last run.

    The run may be in a bundle FILE. Exits 1 if a log was tampered with; the page of a stored one then says where.

    \b
    Examples:
      chioctl report 8d1f6017 -o report.html && xdg-open report.html
      chioctl report audit.jsonl --key HEX --run 8d1f6017 -o report.html
    """
    from chio_sandbox.records.report import writing  # Jinja2 is slow to load

    file, run = sources.file_and_run(named, run, key)
    asked = "last" if run is None else run
    if file is None:
        with ProgressBar("verifying") as progress:
            path, faults = writing.write(asked, _destination(out), force, progress, with_commands)
    else:
        with sources.bundle(file, key, with_commands) as bundle:
            if run is None and (others := len(bundle.runs) - len(bundle.family(asked))):
                tell(f"the page is about the last run, and not the {plural(others, 'other')}; choose with --run")
            path, faults = writing.write_bundled(bundle, asked, _destination(out), force)
    for verdict in faults:
        tell(f"{verdict.status}: {verdict.log}: {verdict.problem}")
    if path != "-":
        click.echo(shown(f"wrote {path}"))
    return FAILED if any(verdict.status == "tampered" for verdict in faults) else 0


@click.command()
@click.argument("file", required=False)
@sources.run_option
@sources.key_option
@click.option("--complete", is_flag=True, help="Require that FILE has every run that the ledger has of its machine.")
@options.as_json
def verify(file: str | None, run: str | None, key: str | None, complete: bool, as_json: bool) -> int:
    """Check that FILE, or every stored log, is whole and untouched.

    FILE is a log, a bundle, or 'last'. Exits 0 if so, 1 if a log was tampered with, and 3 if one only stops early.

    \b
    Examples:
      chioctl verify last
      chioctl verify audit.jsonl --key HEX
    """
    if file is not None and run is not None:
        raise click.UsageError("Give a FILE or --run, not both.")
    if file == "last" and not os.path.isfile(file):
        file, run = None, file
    if complete and file is None:
        raise click.UsageError("--complete is for a FILE.")
    verdicts = []
    with ProgressBar("verifying") as bar:
        for verdict in (
            verification.check_stored(run, key, bar)
            if file is None
            else verification.check_file(file, key, bar, complete=complete)
        ):
            bar.clear()
            verdicts.append(verdict)
            whose = f" on {verdict.machine}" if verdict.machine else ""
            whole = f"ok: run {verdict.run}{whose}: {plural(verdict.receipts, 'receipt')} verified, whole and untouched"
            line = whole if verdict.problem is None else f"{verdict.status}: {verdict.log}: {verdict.problem}"
            click.echo(json.dumps(verdict._asdict()) if as_json else shown(line))
    removed = verification.removed_runs() if file is None and run is None else None
    if removed:
        click.echo(shown(f"not checked: {removed}"), err=as_json)
    if not verdicts:
        tell("there is nothing to verify: every run has been removed")
    elif (removed or verdicts[1:]) and (conclusion := verification.conclusion(verdicts, file)):
        click.echo(shown(conclusion), err=as_json)
    statuses = {verdict.status for verdict in verdicts}
    return FAILED if "tampered" in statuses else 0 if statuses <= {"ok"} else _NOT_WHOLE


@click.command()
@click.argument("run", nargs=-1)
@click.option("--all", "every_run", is_flag=True, help="Every stored run.")
@click.option(
    "--format",
    "kind",
    type=click.Choice(["bundle", "csv", "otlp"], case_sensitive=False),
    help="Default: bundle, or csv for a FILE that ends in .csv. otlp goes to OTEL_EXPORTER_OTLP_ENDPOINT.",
)
@filters.of_runs
@filters.cursor
@_out
@options.force
@sources.with_commands_option
def export(
    run: tuple[str, ...],
    every_run: bool,
    kind: str | None,
    cursor: str | None,
    after: str | None,
    out: str | None,
    force: bool,
    with_commands: bool,
    **given: Any,
) -> None:
    """Write each RUN, with its sub-workers, as a bundle that verifies offline or as CSV, or send it as OTLP.

    Default: the last run, or with a filter or a cursor, all that match.

    \b
    Examples:
      chioctl export -o audit.jsonl        # elsewhere: chioctl verify audit.jsonl --key HEX
      chioctl export --since 7d --project . -o calls.csv
      chioctl export --format otlp --cursor siem
    """
    if run and every_run:
        raise click.UsageError("Give a RUN or --all, not both.")
    query, resumes = filters.query(given), cursor is not None or after is not None
    if (out is not None and kind == "otlp") or (resumes and (kind != "otlp" or run)):
        raise click.UsageError("--out is for a bundle or CSV. --cursor and --after are for --format otlp, with no RUN.")
    as_csv = kind == "csv" if kind else (out or "").lower().endswith(".csv")
    asked = run or (None if every_run or resumes or query != Query() else ["last"])
    with history.open_history() as store:
        sources.tell_of_removals(store, query)
    if kind == "otlp":
        done = sending.send(asked, query, cursor, after, with_commands)
    else:
        with ProgressBar("exporting") as progress:
            done = exporting.export(asked, _destination(out), as_csv, force, progress, with_commands, query)
    for note in done.not_whole:
        tell(f"{note}, so its log stops early")
    if kind == "otlp":
        click.echo(f"sent {plural(done.receipts, 'receipt')} of {plural(done.runs, 'run')}")
    elif done.path != "-":
        click.echo(shown(f"wrote {done.path}: {plural(done.runs, 'run')}, {plural(done.receipts, 'receipt')}"))
        if not as_csv:
            click.echo(f"verify it anywhere with: chioctl verify {quoted(done.path)} --key {done.key}")


@click.command()
def key() -> None:
    """Print the public key that verifies this machine's receipts.

    \b
    Example:
      chioctl verify audit.jsonl --key "$(chioctl key)"
    """
    click.echo(verification.public_key())


@click.command()
@click.option("--older-than", default="30d", metavar="TIME", help="Since it was last used. Default: 30d. 0 is any age.")
@click.option("--unapplied", is_flag=True, help="Also remove old forks that have changes, which are then lost.")
@click.option("--keep-for", metavar="TIME", help="Set how long runs stay without gc, or 'unlimited'. At first: 90d.")
@click.option("--keep-size", metavar="SIZE", help="Set how much of them stays, or 'unlimited'. At first: 4G.")
@click.option("-n", "--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
@options.as_json
def gc(
    older_than: str, unapplied: bool, keep_for: str | None, keep_size: str | None, dry_run: bool, as_json: bool
) -> None:
    """Remove old runs with their receipts, old forks, and grants that have ended.

    Nothing that is in use goes, and no count, spending or revocation of a grant that still holds.
    With --keep-for or --keep-size it removes nothing, and sets the bounds of the automatic pruning.

    \b
    Examples:
      chioctl gc --dry-run
      chioctl export --all --with-commands -o ~/archive.jsonl && chioctl gc --older-than 7d
    """
    if keep_for is not None or keep_size is not None:
        bounds = auto_gc.set_bounds(manage_grants.own_state(), keep_for, keep_size, dry_run)
        stated = {"keep_for": bounds.seconds, "keep_size": bounds.size, "dry_run": dry_run}
        click.echo(json.dumps(stated) if as_json else auto_gc.described(bounds))
        return
    verb, gone = "would remove" if dry_run else "removed", []
    for item in manual_gc.prune(older_than, unapplied, dry_run):
        gone += [item] * item.removed
        if as_json:
            click.echo(json.dumps({**item._asdict(), "dry_run": dry_run}))
        elif not item.removed:
            click.echo(shown(f"kept {item.kind} {item.id}: {item.detail}"))
        elif item.kind != "grant":
            click.echo(shown(f"{verb} {item.kind} {item.id} ({_size(item.bytes)}) {item.detail[:100]}".rstrip()))
    if not as_json:
        counts = [plural(sum(item.kind == kind for item in gone), kind) for kind in ("run", "fork", "grant")]
        total = f"{verb} {counts[0]}, {counts[1]} and {counts[2]}: {_size(sum(item.bytes for item in gone))}"
        click.echo(total if gone else shown(f"nothing to remove that is older than {older_than}"))


def _destination(out: str | None) -> str | None:
    """None has the file go in the state directory: a terminal is no place for it."""
    return "-" if out is None and not sys.stdout.isatty() else out


def _size(count: int) -> str:
    return f"{count / (1 << 20):,.1f} MiB" if count >= 1 << 20 else f"{-(-count // 1024):,} KiB"
