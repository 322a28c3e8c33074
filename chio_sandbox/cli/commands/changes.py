"""chioctl's commands for what runs have changed: in forks, in the quarantine, and in place."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import click

from chio_sandbox.changes.apply import applying
from chio_sandbox.changes.apply.conflicts import ForkConflict
from chio_sandbox.changes.comparison import Change
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.forks.fork_commands import NothingKept
from chio_sandbox.changes.forks.recheck import ForkRefused
from chio_sandbox.changes.patch import FileStat
from chio_sandbox.changes.quarantine import choosing as quarantines
from chio_sandbox.changes.review import Review, reviewing
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.undo import choosing, undoing
from chio_sandbox.cli import options
from chio_sandbox.cli.common import FAILED, print_table, tell
from chio_sandbox.cli.progress import ProgressBar
from chio_sandbox.policy.workspace import current_dir
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.text import plural, shown

_QUARANTINE = "quarantine"
_LETTERS = {"added": "A", "modified": "M", "deleted": "D"}
_COLOURS = {"+": "green", "-": "red", "@": "cyan", "#": "yellow"}
_UNDONE = {"added": "restored", "modified": "restored", "deleted": "removed "}
_WIDEST_BAR = 40
_AFTER_DASHES = "paths after --"


class _TakingPaths(click.Command):
    """Remembers how many words came after `--`, which click drops."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_AFTER_DASHES] = len(args) - args.index("--") - 1 if "--" in args else None
        return super().parse_args(ctx, args)


_paths_argument = click.argument("paths", metavar="[PATH]...", nargs=-1, type=click.Path(readable=False))


def _optional_guard(context: click.Context, option: click.Parameter, guard: str | None) -> str | None:
    if guard:
        from chio_sandbox.policy import resolve, system_settings

        system_settings.require_optional(resolve.SYSTEM_FILE, home_dir(os.environ), guard)
    return guard


_no_guard = partial(click.option, "--no-guard", type=click.Choice(["host-executed"]), callback=_optional_guard)


@click.command()
@options.as_json
def forks(as_json: bool) -> None:
    """List the forks of all your projects, oldest first.

    \b
    Example:
      chio-run --fork -- make fix && chioctl forks
    """
    _recover()
    listed = list(fork_commands.overviews(StateDir.from_environment(os.environ)))
    rows = []
    for fork in listed:
        made = time.strftime("%Y-%m-%d %H:%M", time.localtime(fork.created_at))
        count = "?" if fork.changes is None else f"{fork.changes:,}" + (" and .git" if fork.git_changes else "")
        rows.append((fork.id, made, count, "in use" if fork.in_use else "idle", fork.workspace))
    records = [fork._asdict() for fork in listed] if as_json else None
    heads = ("FORK", "MADE", "CHANGES", "STATE", "PROJECT")
    print_table(heads, rows, records, "there are no forks; make one with 'chio-run --fork -- COMMAND'")


@click.command(cls=_TakingPaths)
@click.argument("fork", metavar="[FORK|RUN]", required=False)
@_paths_argument
@click.option("--stat", "as_stat", is_flag=True, help="Count the changed lines of each file instead.")
@click.option("--ignored", is_flag=True, help="Spell out the files that git ignores too.")
def diff(fork: str | None, paths: tuple[str, ...], as_stat: bool, ignored: bool) -> None:
    """Print what a fork or a plain run has changed, as a patch. Default: this project's latest fork, or else run.

    Lines at the top name what the patch leaves out: branches, tags, stashes and files that git ignores.
    With PATHs, only what is at or under them. Put -- before a path that could be taken for an id.

    \b
    Examples:
      chioctl diff --stat
      chioctl diff src tests
      chioctl diff quarantine
      chioctl diff 51c07ae > fix.patch && git apply fix.patch
    """
    _recover()
    for number, (source, chosen) in enumerate(_targets(fork, paths, or_latest_run=True)):
        with reviewing(source, chosen, ignored=ignored) as review:
            if number and review.found:
                click.echo(f"# in {shown(source.workspace)}:")
            if as_stat and (review.found or not number):
                for note in review.notes():
                    click.echo(f"# {note}")
                _print_stats(review.stats())
            elif sys.stdout.isatty():
                _print_for_reading(review.pieces())
            else:
                sys.stdout.buffer.writelines(review.pieces())
        sys.stdout.flush()
        for caveat in source.caveats:
            tell(caveat)


@click.command(cls=_TakingPaths)
@click.argument("fork", required=False)
@_paths_argument
@click.option("--no-git", is_flag=True, help="Leave .git alone. A fork that has changed it is kept.")
@click.option("--force", is_flag=True, help="Overwrite files that you have changed since the fork was made.")
@_no_guard(help="Send none of the fork's files to quarantine.")
def apply(fork: str | None, paths: tuple[str, ...], no_git: bool, force: bool, no_guard: str | None) -> int:
    """Make FORK's changes in the project, and remove the fork. Default: this project's latest fork.

    With PATHs, only those at or under them; a fork with changes left is kept. Exits 1, having changed nothing,
    if you have changed the same files meanwhile, or a program has one open. FORK may be 'quarantine'.

    \b
    Examples:
      chioctl diff && chioctl apply
      chioctl apply 51c07ae --no-git
      chioctl apply -- src/app.py
      chioctl apply quarantine .venv
    """
    targets, finished = _targets(fork, paths), _recover()
    for source, chosen in targets:
        if source.id not in finished and not _apply(source, chosen, no_git, force, no_guard):
            return FAILED
    return 0


def _apply(source: Source, chosen: list[str], no_git: bool, force: bool, no_guard: str | None) -> bool:
    lines: list[str] = []
    is_whole = True

    def note(review: Review) -> None:
        nonlocal is_whole
        is_whole = review.is_whole()
        for change in review.listed():
            lines.append(f"{_LETTERS[change.status]} {shown(change.path)}{'/' if change.kind == 'folder' else ''}")
        lines.extend(review.notes(details=False))

    try:
        with ProgressBar("applying") as bar:
            made = applying.apply(
                source, bar, paths=chosen, git=not no_git, force=force, guarded=not no_guard, say=tell, on_review=note
            )
    except (ForkConflict, ForkRefused) as refusal:
        tell(str(refusal))
        return False
    click.echo("\n".join([*lines, shown(f"applied {source.name} to {source.workspace}: {_counted(made)}")]))
    if not is_whole:
        tell(f"the rest is kept: 'chioctl diff {source.id}' shows it, and 'chioctl discard {source.id}' removes it")
    return True


@click.command()
@click.argument("fork", nargs=-1, required=True)
def discard(fork: tuple[str, ...]) -> None:
    """Remove each FORK, with all its changes.

    \b
    Examples:
      chioctl discard 51c07ae 9be
      chioctl discard last
      chioctl discard quarantine
    """
    named: list[Source] = []
    for word in fork:
        with _unless_unkept():
            named += dict(quarantines.here([], os.environ)) if word == _QUARANTINE else [_source(word)]
    for source in {source.directory: source for source in named}.values():
        fork_commands.give_up(source, tell)
        for line in fork_commands.orphaned_by_discarding(source):
            click.echo(line)
        source.discard()
        click.echo(f"discarded {source.name}" + (f" of {shown(source.workspace)}" if source.id == _QUARANTINE else ""))


@click.command(cls=_TakingPaths)
@click.argument("words", metavar="[RUN] [PATH]...", nargs=-1)
@click.option("--no-git", is_flag=True, help="Leave .git alone.")
@click.option("--force", is_flag=True, help="Overwrite files that you have changed since. Yours are kept too.")
@_no_guard(help="Also restore hooks, editor tasks and the like.")
def undo(words: tuple[str, ...], no_git: bool, force: bool, no_guard: str | None) -> int:
    """Put files back as RUN found them. Default: this project's latest run that changed something.

    With PATHs, only what lies at or under them. Exits 1, having changed nothing, if you have changed the same
    files since or a guard objects.

    \b
    Examples:
      chioctl undo
      chioctl diff 9be41c07 && chioctl undo 9be41c07 notes.txt
    """
    state, record, paths = choosing.choose(words, click.get_current_context().meta[_AFTER_DASHES] or 0, os.environ)
    try:
        with ProgressBar("undoing") as progress:
            undone = undoing.undo(
                state, record, progress, tell, paths=paths, git=not no_git, force=force, guarded=not no_guard
            )
    except (ForkConflict, ForkRefused) as refusal:
        tell(str(refusal))
        return FAILED
    if undone.id is None:
        click.echo(f"nothing to undo: the files are as {undone.run} found them")
        return 0
    for change in (each for each in undone.changes if not each.in_git):
        click.echo(f"{_UNDONE[change.status]} {shown(change.path)}{'/' if change.kind == 'folder' else ''}")
    click.echo(f"undid {undone.run}: {_counted(undone.changes)}; to take that back: chioctl undo {undone.id}")
    return 0


def _counted(changes: list[Change]) -> str:
    in_git = sum(change.in_git for change in changes)
    return plural(len(changes) - in_git, "change") + (f", and {in_git:,} under .git" if in_git else "")


def _targets(first: str | None, others: tuple[str, ...], or_latest_run: bool = False) -> list[tuple[Source, list[str]]]:
    """Each source with the paths that were asked of it. A quarantine can have several directories."""
    is_path = click.get_current_context().meta[_AFTER_DASHES] == len(others) + 1
    if first == _QUARANTINE and not is_path:
        return [*quarantines.here(others, os.environ)]
    with _unless_unkept():
        return [_source_and_paths(first, others, or_latest_run)]
    return []


@contextmanager
def _unless_unkept() -> Iterator[None]:
    try:
        yield
    except NothingKept as nothing:
        tell(str(nothing))


def _source(word: str | None) -> Source:
    """What a word names, or by default this project's latest fork."""
    return fork_commands.source_of(*fork_commands.choose(word, os.environ))


def _source_and_paths(
    first: str | None, others: tuple[str, ...], or_latest_run: bool = False
) -> tuple[Source, list[str]]:
    words = [] if first is None else [first, *others]
    after_dashes = click.get_current_context().meta[_AFTER_DASHES]
    if run := choosing.to_show(words, after_dashes or 0, os.environ, or_latest_run):
        return run
    state = StateDir.from_environment(os.environ)
    is_named = words and (
        fork_commands.is_named(state, words[0]) if after_dashes is None else len(words) > after_dashes
    )
    source = _source(words.pop(0) if is_named else None)
    return source, fork_commands.paths_in(source, words, current_dir() if words else None)


def _recover() -> list[str]:
    """The forks whose interrupted apply has now been finished."""
    return fork_commands.recover(StateDir.from_environment(os.environ), tell)


def _print_for_reading(pieces: Iterable[bytes]) -> None:
    """A worker wrote these bytes, so none may drive the terminal."""
    for piece in pieces:
        for line in piece.decode(errors="surrogateescape").split("\n")[:-1]:
            safe = "\t".join(map(shown, line.split("\t")))
            is_styled = not os.environ.get("NO_COLOR")
            click.secho(safe, fg=_COLOURS.get(line[:1]), bold=line.startswith("diff ") or None, color=is_styled)


def _print_stats(stats: list[FileStat]) -> None:
    names = [shown(f"{each.moved_from} => {each.path}" if each.moved_from else each.path) for each in stats]
    counts = [(each.added or 0, each.removed or 0) for each in stats]
    most, width = max(map(sum, counts), default=0), min(60, max(map(len, names), default=0))
    for name, each, (added, removed) in zip(names, stats, counts, strict=True):
        plus, minus = (-(-count * _WIDEST_BAR // max(most, _WIDEST_BAR)) for count in (added, removed))
        size = "binary" if each.added is None else f"{added + removed:>{len(str(most))}} {'+' * plus}{'-' * minus}"
        click.echo(f" {name:<{width}} | {size}".rstrip())
    added, removed = sum(count[0] for count in counts), sum(count[1] for count in counts)
    click.echo(f" {plural(len(stats), 'file')} changed, {plural(added, 'line')} added, {removed:,} removed")
