"""chioctl's commands that list runs and receipts, and explain a verdict."""

import json
import os
import time
from typing import Any

import click

from chio_sandbox import ids
from chio_sandbox.admin import live, manage_grants
from chio_sandbox.cli import filters, options, sources
from chio_sandbox.cli.common import FAILED, print_table, tell
from chio_sandbox.cli.receipt_printer import ReceiptPrinter
from chio_sandbox.config import units
from chio_sandbox.config.options import RunOptions
from chio_sandbox.diagnostics.why import explain
from chio_sandbox.records import cursor as cursors
from chio_sandbox.records import history, listing, overviews
from chio_sandbox.records.listed_receipt import ACTIVITIES, RunFacts
from chio_sandbox.records.query import Query
from chio_sandbox.store.store import Store

_agent = click.option("--agent", metavar="NAME", help="Only this agent's.")


@click.command()
@click.argument("file", required=False)
@click.option("-n", "--latest", type=click.IntRange(1), metavar="N", help="Only the latest N.")
@_agent
@filters.of_runs
@sources.key_option
@options.as_json
def runs(file: str | None, latest: int | None, key: str | None, as_json: bool, **given: Any) -> None:
    """List the stored runs, or those in a bundle FILE, oldest first.

    \b
    Examples:
      chioctl runs -n 10
      chioctl runs --on tuesday --project . --label ticket=ENG-42
    """
    query = filters.query(given)
    if file is None:
        sources.require_no_key(key)
        with history.open_history() as store:
            listed = overviews.stored(store, query, latest)
            sources.tell_of_removals(store, query)
    else:
        with sources.bundle(file, key) as bundle:
            listed = list(overviews.bundled(bundle.runs, query))[-(latest or 0) :]
    rows = [
        (
            run.id,
            run.agent + (" (sub-worker)" if run.parent else ""),
            "?" if run.started_at is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(run.started_at)),
            units.show_duration(max(run.ended_at - run.started_at, 0)) if run.started_at and run.ended_at else "",
            run.state,
            (facts := RunFacts(run.user, run.login, run.machine, run.computer or "", run.labels)).who,
            os.path.basename(facts.project),
            f"{run.allowed:,}",
            f"{run.refused:,}",
            f"${run.spent}",
            facts.labels_in_words[:60],
            run.command[:60],
        )
        for run in listed
    ]
    heads = "RUN AGENT STARTED TOOK STATE USER PROJECT CALLS REFUSED SPENT LABELS COMMAND".split()  # noqa: SIM905
    if_empty = "no run is stored" if query == Query() else "no run matches"
    print_table(heads, rows, [run._asdict() for run in listed] if as_json else None, if_empty)


@click.command()
@options.as_json
def ps(as_json: bool) -> None:
    """List the live runs, with their grant, time left, calls, spending and memory.

    \b
    Example:
      chioctl ps --json
    """
    runs = live.runs(manage_grants.own_state())
    rows = [
        (
            run.run,
            run.agent,
            ids.shortened(run.grant),
            units.show_duration(run.seconds_left),
            f"{run.calls}" + ("" if run.max_calls is None else f" of {run.max_calls}"),
            f"{run.refused}",
            f"${run.spent}" + (f" of ${run.budget}" if run.budget else ""),
            "?" if run.memory is None else units.show_size(run.memory),
            run.command[:60],
        )
        for run in runs
    ]
    heads = ("RUN", "AGENT", "GRANT", "LEFT", "CALLS", "REFUSED", "SPENT", "MEMORY", "COMMAND")
    print_table(heads, rows, [run._asdict() for run in runs] if as_json else None, "nothing is running")


@click.command()
@click.argument("named", metavar="[RUN|FILE]", required=False)
@sources.run_option
@_agent
@filters.of_runs
@click.option("--did", type=click.Choice(ACTIVITIES, case_sensitive=False), multiple=True, help="Only such calls.")
@click.option("--outcome", type=click.Choice(["allow", "deny"], case_sensitive=False), help="Only this verdict.")
@click.option("--path", metavar="PATH", help="Only calls at or under it. src starts at /workspace, and ../data here.")
@click.option("-f", "--follow", is_flag=True, help="Wait for more. With --run, until that run ends.")
@filters.cursor
@sources.key_option
@options.as_json
@click.option("--flat", is_flag=True, help="Print flat JSON Lines, each with its user, project, labels and cursor.")
@sources.with_commands_option
def receipts(
    named: str | None,
    run: str | None,
    follow: bool,
    cursor: str | None,
    after: str | None,
    key: str | None,
    as_json: bool,
    flat: bool,
    with_commands: bool,
    **given: Any,
) -> None:
    """List the stored receipts, or those in a bundle FILE, run by run, oldest first.

    \b
    Examples:
      chioctl receipts last --outcome deny
      chioctl receipts --on tuesday --project . --did write --did send
      chioctl receipts --follow --cursor archive --flat >> calls.jsonl
      chioctl receipts audit.jsonl --key HEX
    """
    file, run = sources.file_and_run(named, run, key)
    query = filters.query(given)
    printer = ReceiptPrinter("flat" if flat else "json" if as_json else "text", has_headings=run is None)
    with_commands = with_commands or not flat  # flat lines are made to be kept elsewhere, as an export is
    if file is not None:
        if follow or cursor or after:
            raise click.UsageError("A FILE doesn't grow, so it takes no --follow, --cursor or --after.")
        with sources.bundle(file, key, with_commands) as bundle:
            count = printer.print_all(bundle.entries(run, query), None, at_once=False)
    else:
        store = Store(manage_grants.own_state()) if follow and run is None else history.open_history()
        with store, cursors.opened(store, cursor, after) as position:
            sources.tell_of_removals(store, query)
            entries = listing.entries(store, run, query, position, follow, tell, with_commands)
            count = printer.print_all(entries, position, at_once=follow or cursor is not None)
    if not count and printer.form == "text" and not (cursor or after):
        tell("no receipt matches")


@click.command()
@click.argument("target", metavar="PATH|RESOURCE|RECEIPT")
@click.option("--op", metavar="OPERATION", help="read or write. Default: both.")
@options.shared(
    "workspace", "in_fork", "grant", *options.GRANTED, *options.HOST_PATHS, *options.BOUNDS, *options.POLICY
)
@options.as_json
def why(target: str, op: str | None, as_json: bool, **given: Any) -> int:
    """Show every term's verdict on a call, and the smallest change that would allow it.

    The call is judged as chio-run would with the same options. A RECEIPT is an id, RUN:NUMBER, or 'last' for the
    latest refusal in this workspace. Exits 1 if a call is refused.

    \b
    Examples:
      chioctl why last
      chioctl why tests/test_app.py --op write
      chioctl why /net/pypi.org --agent reviewer
    """
    found = explain(manage_grants.own_state(), RunOptions(**given), target, op)
    click.echo("\n".join(json.dumps(each.as_json()) if as_json else each.describe() for each in found))
    return 0 if all(each.allowed for each in found) else FAILED
