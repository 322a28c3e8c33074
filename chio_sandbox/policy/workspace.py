"""Finding the workspace."""

import os
from collections.abc import Iterator, Mapping

from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import Settings
from chio_sandbox.errors import BusyError, InputError, StateError
from chio_sandbox.hostfs import host_files
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.planning.environment import for_the_host, loading_paths, with_ledger
from chio_sandbox.planning.plan import SPECIAL_DIRS
from chio_sandbox.store.state_dir import Past, StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.store.worker_made import WorkerMade
from chio_sandbox.text import shown

FILE_NAME = "chio.toml"


def current_dir() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise InputError("the current directory no longer exists", "change to one that does") from None


def read_past(state: StateDir) -> Past:
    if not os.path.exists(state.database):
        return Past(frozenset(), frozenset())
    try:
        store = Store(state, may_use_spare=False)  # learning whether the disk is full costs a write
    except BusyError:
        raise
    except StateError:
        store = Store(state)
    with store:
        return store.host.past()


def host_variables(state: StateDir, environ: Mapping[str, str] | None = None) -> dict[str, str]:
    """For a process that we start outside any run. Workers may have written since this one loaded its libraries."""
    environ = os.environ if environ is None else environ
    writable = read_past(state).writable if loading_paths(environ, WorkerWritable(())) else ()
    return for_the_host(environ, WorkerWritable(writable))


def supervisor_variables(state: StateDir, environ: Mapping[str, str] | None = None) -> dict[str, str]:
    """As `host_variables`, for a process that must use our state directory and ledger."""
    return with_ledger(host_variables(state, environ)) | {"CHIO_HOME": state.path}


def choose(
    options: RunOptions, typed: Settings, environ: Mapping[str, str], writable: WorkerWritable, state: StateDir
) -> tuple[str, str]:
    """The workspace's real path, and the spelling that the user knows it by."""
    cwd, asked = typed.base, options.workspace
    if asked is None or not os.path.isabs(asked):
        refuse_redirected_cwd(cwd, environ, writable)
    if asked is None:
        return find(cwd, typed.home, state), _as_spelt(cwd, environ)
    origin = f"{options.label('workspace')} {asked}"
    path = typed.host_path(asked, options.label("workspace")).path
    root = writable.resolve(path, origin)
    if not os.path.isdir(root):
        raise InputError(f"{origin}: no such directory", "check the path")
    if is_too_wide(root, typed.home):
        raise InputError(f"{origin}: {_too_wide(root)}", "name a project's directory")
    return root, path


def refuse_redirected_cwd(cwd: str, environ: Mapping[str, str], writable: WorkerWritable) -> None:
    """A worker's symlink is harmless only if it leads to where that worker could write anyway."""
    for link in filter(writable.covers, trace(_as_spelt(cwd, environ)).hops):
        if not paths.is_under_any(cwd, writable.tops.intersection(paths.ancestors(link))):
            raise InputError(
                f"the symlink {link} led your shell to {cwd}, and a worker could have made that link",
                "run 'cd -P .' first if you mean to be there",
            )


def _as_spelt(cwd: str, environ: Mapping[str, str]) -> str:
    logical = environ.get("PWD", "")
    return logical if os.path.isabs(logical) and os.path.realpath(logical) == cwd else cwd


def find(cwd: str, home: str, state: StateDir | None = None) -> str:
    """The nearest directory with a chio.toml, else the top of the git work tree, else `cwd`.

    A worker's copy of a chio.toml doesn't count: it would take the place of the original, and of its rules.
    """
    candidates = []
    for directory in (cwd, *paths.ancestors(cwd)):
        if is_too_wide(directory, home) or (directory != cwd and _is_shared(directory)):
            break
        candidates.append(directory)
    for marker in (FILE_NAME, ".git"):
        for directory in candidates:
            if os.path.lexists(path := f"{directory}/{marker}") and not (marker == FILE_NAME and _is_copy(path, state)):
                return directory
    if not candidates:
        raise InputError(_too_wide(cwd), "change to a project's directory, or pass --workspace")
    return cwd


def enclosing(cwd: str, home: str, state: StateDir) -> tuple[str, list[str]]:
    """The workspace, and the directories that an earlier run here may have had as its own, nearest first.

    That run may have been given one by a flag, or have deleted what marked it. One further up is another project's,
    unless nothing marks this one as a project.
    """
    root = find(cwd, home, state)
    is_marked = any(os.path.lexists(f"{root}/{marker}") for marker in (FILE_NAME, ".git"))
    return root, [top for top in (cwd, *paths.ancestors(cwd)) if not is_marked or paths.is_under(top, root)]


def skipped(cwd: str, root: str, home: str, state: StateDir) -> Iterator[str]:
    """A notice for each chio.toml that `find` passed over on its way to `root`."""
    for directory in (cwd, *paths.ancestors(cwd)):
        if not os.path.lexists(path := paths.join(directory, FILE_NAME)):
            continue
        if directory == root:
            return
        if _is_copy(path, state):
            why = f"it is as a worker made it, so the workspace is {shown(root)}; if it is yours, edit it"
        else:
            place = (
                "too wide to be a workspace" if is_too_wide(directory, home) else "in or above one that all can write"
            )
            why = f"its directory is {place}; if it is yours, pass it with --config"
        yield f"{shown(path)} is skipped: {why}"


def _is_shared(directory: str) -> bool:
    """In one that all can write, such as /tmp, anyone could have left a marker."""
    return os.stat(directory).st_mode & 0o1002 == 0o1002


def _is_copy(path: str, state: StateDir | None) -> bool:
    made = WorkerMade((state or StateDir.from_environment(os.environ)).path)
    return not made.is_empty() and made.has(path, host_files.read_bytes(path))


def is_too_wide(directory: str, home: str) -> bool:
    return directory in SPECIAL_DIRS or paths.is_under(os.path.realpath(home), directory)


def _too_wide(directory: str) -> str:
    why = "it belongs to Linux" if directory in SPECIAL_DIRS else "a worker would have your whole home directory"
    return f"{directory} is too wide to be a workspace ({why})"
