"""Where a command reads runs from: the store, or a bundle FILE."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from chio_sandbox.cli.common import tell
from chio_sandbox.cli.progress import ProgressBar
from chio_sandbox.records import bundled_runs, exporting, history
from chio_sandbox.records.query import Query
from chio_sandbox.store.store import Store

run_option = click.option("--run", metavar="ID", help="One run: 'last', or the start or end of its id.")
key_option = click.option(
    "--key", metavar="HEX", help="The public key that a FILE is signed with. Default: this or a joined machine's."
)
with_commands_option = click.option(
    "--with-commands", is_flag=True, help="Include whole command lines, with any prompts and tokens."
)


def file_and_run(named: str | None, run: str | None, key: str | None) -> tuple[str | None, str | None]:
    if bundled_runs.names_a_file(named):
        return named, run
    if named is not None and run is not None:
        raise click.UsageError("Give a RUN or --run, not both.")
    require_no_key(key)
    return None, run if named is None else named


def require_no_key(key: str | None) -> None:
    if key is not None:
        raise click.UsageError("--key is for a FILE. Write its name as ./NAME if it looks like a run's id.")


@contextmanager
def bundle(file: str, key: str | None, with_commands: bool = True) -> Iterator[bundled_runs.Bundle]:
    with ProgressBar("verifying") as bar, bundled_runs.opened(file, key, bar, with_commands) as opened:
        bar.clear()
        for note in exporting.not_whole(opened.runs):
            tell(f"{note}, so its log stops early")
        yield opened


def tell_of_removals(store: Store, query: Query) -> None:
    is_timed = (query.since, query.until) != (Query().since, Query().until)
    if is_timed and (removed := history.removed_within(store, query.since, query.until)):
        tell(f"that time is not covered in full: {removed}")
