"""chioctl's commands for forks."""

import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from chio_sandbox.cli import options
from chio_sandbox.cli.common import print_table, say
from chio_sandbox.cli.progress import ProgressBar
from chio_sandbox.sdk.text import plural, shown

if TYPE_CHECKING:
    from chio_sandbox.sdk.forks import FileStat

_PROGRAM = "chioctl"
_REFUSED = 1
_LETTERS = {"added": "A", "modified": "M", "deleted": "D"}
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
_WIDEST_BAR = 40

_fork_argument = click.argument("fork", required=False)


@click.command()
@options.as_json
def forks(as_json: bool) -> None:
    """List the forks of all your projects, oldest first.

    \b
    Example:
      chio-run --fork -- make fix && chioctl forks
    """
    from chio_sandbox.sdk import forks as sdk

    _recover()
    listed = list(sdk.overviews(sdk.state_of(os.environ)))
    rows = []
    for fork in listed:
        made = time.strftime("%Y-%m-%d %H:%M", time.localtime(fork.created_at))
        count = "?" if fork.changes is None else f"{fork.changes:,}" + (" and .git" if fork.git_changes else "")
        rows.append((fork.id, made, count, "in use" if fork.in_use else "idle", fork.workspace))
    records = [fork._asdict() for fork in listed] if as_json else None
    heads = ("FORK", "MADE", "CHANGES", "STATE", "PROJECT")
    print_table(heads, rows, records, "there are no forks; make one with 'chio-run --fork -- COMMAND'")


@click.command()
@_fork_argument
@click.option("--stat", "as_stat", is_flag=True, help="Count the changed lines of each file instead.")
def diff(fork: str | None, as_stat: bool) -> None:
    """Print what FORK has changed, as a patch. Default: this project's latest fork.

    \b
    Examples:
      chioctl diff --stat
      chioctl diff 51c07ae > fix.patch && git apply fix.patch
    """
    from chio_sandbox.sdk import forks as sdk

    _recover()
    state, chosen = sdk.choose(fork, os.environ)
    if as_stat:
        _print_stats(sdk.stats(state, chosen))
    elif sys.stdout.isatty():
        _print_for_reading(sdk.stream_diff(state, chosen))
    else:
        sys.stdout.buffer.writelines(sdk.stream_diff(state, chosen))
    sys.stdout.flush()
    if in_git := sum(change.in_git for change in sdk.changes(state, chosen, git=True)):
        say(
            _PROGRAM, f"a patch can't hold the fork's {plural(in_git, 'change')} under .git; 'chioctl apply' makes them"
        )


@click.command()
@_fork_argument
@click.option("--no-git", is_flag=True, help="Leave .git alone. A fork that has changed it is kept.")
@click.option("--force", is_flag=True, help="Overwrite files that you have changed since the fork was made.")
@click.option("--no-guard", type=click.Choice(["host-executed"]), help="Also apply hooks, editor tasks and the like.")
def apply(fork: str | None, no_git: bool, force: bool, no_guard: str | None) -> int:
    """Make FORK's changes in the project, and remove the fork. Default: this project's latest fork.

    Exits 1, having changed nothing, if you have changed the same files meanwhile or a guard objects.

    \b
    Examples:
      chioctl diff && chioctl apply
      chioctl apply 51c07ae --no-git
    """
    from chio_sandbox.sdk import forks as sdk

    state, chosen = sdk.choose(fork, os.environ)
    if chosen.id in _recover():
        return 0
    try:
        with ProgressBar("applying") as progress:
            made = sdk.apply(state, chosen, progress, git=not no_git, force=force, guarded=not no_guard)
    except (sdk.ForkConflict, sdk.ForkRefused) as refusal:
        say(_PROGRAM, str(refusal))
        return _REFUSED
    files = [change for change in made if not change.in_git]
    for change in files:
        click.echo(f"{_LETTERS[change.status]} {shown(change.path)}{'/' if change.kind == 'folder' else ''}")
    counts = plural(len(files), "change") + (f", and {len(made) - len(files):,} under .git" if made != files else "")
    click.echo(shown(f"applied fork {chosen.id} to {chosen.workspace}: {counts}"))
    if sdk.exists(state, chosen):
        say(_PROGRAM, f"the fork is kept for its changes under .git; 'chioctl discard {chosen.id}' removes it")
    return 0


@click.command()
@click.argument("fork", nargs=-1, required=True)
def discard(fork: tuple[str, ...]) -> None:
    """Remove each FORK, with all its changes.

    \b
    Examples:
      chioctl discard 51c07ae 9be
      chioctl discard last
    """
    from chio_sandbox.sdk import forks as sdk

    chosen = {record: state for state, record in [sdk.choose(asked, os.environ) for asked in fork]}
    for record, state in chosen.items():
        sdk.discard(state, record)
        click.echo(f"discarded fork {record.id}")


COMMANDS = (forks, diff, apply, discard)


def _recover() -> list[str]:
    """The forks whose interrupted apply has now been finished."""
    from chio_sandbox.sdk import forks as sdk

    settled = sdk.recover(sdk.state_of(os.environ))
    for fork_id, is_applied in settled:
        say(_PROGRAM, f"applying fork {fork_id} was interrupted, and is now {'finished' if is_applied else 'undone'}")
    return [fork_id for fork_id, is_applied in settled if is_applied]


def _print_for_reading(pieces: Iterable[bytes]) -> None:
    """A worker wrote these bytes, so none may drive the terminal."""
    for piece in pieces:
        for line in piece.decode(errors="surrogateescape").split("\n")[:-1]:
            safe = "\t".join(map(shown, line.split("\t")))
            is_styled = not os.environ.get("NO_COLOR")
            click.secho(safe, fg=_COLOURS.get(line[:1]), bold=line.startswith("diff ") or None, color=is_styled)


def _print_stats(stats: "list[FileStat]") -> None:
    names = [shown(f"{each.moved_from} => {each.path}" if each.moved_from else each.path) for each in stats]
    counts = [(each.added or 0, each.removed or 0) for each in stats]
    most, width = max(map(sum, counts), default=0), min(60, max(map(len, names), default=0))
    for name, each, (added, removed) in zip(names, stats, counts, strict=True):
        plus, minus = (-(-count * _WIDEST_BAR // max(most, _WIDEST_BAR)) for count in (added, removed))
        size = "binary" if each.added is None else f"{added + removed:>{len(str(most))}} {'+' * plus}{'-' * minus}"
        click.echo(f" {name:<{width}} | {size}".rstrip())
    added, removed = sum(count[0] for count in counts), sum(count[1] for count in counts)
    click.echo(f" {plural(len(stats), 'file')} changed, {plural(added, 'line')} added, {removed:,} removed")
