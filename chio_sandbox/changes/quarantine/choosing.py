"""Which quarantines a command means, and which paths in each."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress

from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.changes.quarantine.source import QuarantineSource
from chio_sandbox.errors import InputError
from chio_sandbox.kernel import paths
from chio_sandbox.policy import workspace
from chio_sandbox.store.quarantines import QuarantineDir
from chio_sandbox.store.state_dir import StateDir, home_dir

Chosen = list[tuple[QuarantineSource, list[str]]]


def here(asked: Iterable[str], environ: Mapping[str, str]) -> Chosen:
    """Of the project that the current directory lies in, even if that was named with --workspace."""
    state, cwd = StateDir.from_environment(environ), workspace.current_dir()
    top, around = cwd, [cwd, *paths.ancestors(cwd)]
    with suppress(InputError):
        top, around = workspace.enclosing(cwd, home_dir(environ), state)
    used = (directory for directory in around if QuarantineDir.of(state.path, directory).has_content())
    return of_project(state, next(used, top), asked, cwd)


def of_project(state: StateDir, top: str, asked: Iterable[str | os.PathLike[str]], start: str) -> Chosen:
    """Its own, and those of the further directories that its runs could write. With paths, only those that hold one."""
    others = QuarantineDir.of(state.path, top).others()
    there = [other for other in others if QuarantineDir.of(state.path, other).has_content() and os.path.isdir(other)]
    sources = {directory: QuarantineSource(state, directory) for directory in (top, *there)}
    chosen: dict[str, list[str]] = {}
    for path in [os.fspath(each) for each in asked]:
        holders = (
            directory for directory in sources if paths.is_under(os.path.normpath(os.path.join(start, path)), directory)
        )
        holder = next(holders, top)
        chosen.setdefault(holder, []).extend(
            fork_commands.paths_in(sources[holder], [path and os.path.join(start, path)])
        )
    return [
        (source, chosen.get(directory, []))
        for directory, source in sources.items()
        if directory in chosen or not chosen
    ]
