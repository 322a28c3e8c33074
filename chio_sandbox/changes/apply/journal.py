"""Changing the project all or not at all.

New files are first written to a staging directory, and the list of steps to the journal. Renaming the journal
commits. After a crash, a journal under its first name is undone, and one under its second is tidied up.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.changes.apply import steps
from chio_sandbox.changes.apply.conflicts import changed_since
from chio_sandbox.changes.apply.steps import Step
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import Difference, Stamp, Version, stamp_of
from chio_sandbox.errors import StateError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files, mounts
from chio_sandbox.linux.files import ABSENT
from chio_sandbox.store import forks, journals
from chio_sandbox.store.journals import JournalDir
from chio_sandbox.store.state_dir import StateDir

Progress = Callable[[int, int], None]  # how much is done, of how much

_MOST_SYNCED_SINGLY = 200  # beyond this, syncing the whole file system is quicker
_ENTER_AND_CHANGE = stat.S_IWUSR | stat.S_IXUSR


class ApplyJournal(msgspec.Struct, frozen=True):
    staging: str
    keeps_fork: bool  # some of the source's changes are left out
    steps: list[Step] = []
    taken: list[str] = []  # the paths that are not, in the spelling of receipts
    workspace: str = ""
    id: str = ""
    name: str = ""
    version: int = 1


def carry_out(source: Source, edits: list[Difference], taken: list[str], is_whole: bool, progress: Progress) -> None:
    """Apply the edits and commit. If this raises, the caller must undo what the journal lists."""
    directory = JournalDir(source.directory)
    journal = ApplyJournal(
        _staging_path(source), not is_whole, workspace=source.workspace, id=source.id, name=source.name
    )
    sync_path(journals.announce(source.state, directory))
    write(directory, journal)
    os.mkdir(journal.staging, 0o700)
    with Pinned(files.pin_exact(journal.staging)) as staging:
        syncs_singly = len(edits) <= _MOST_SYNCED_SINGLY
        staged: dict[str, tuple[str, Stamp]] = {}
        for number, (path, _, after) in enumerate(edits):
            progress(number, 2 * len(edits))
            if after and after.kind != "folder":
                staged[path] = f"new-{number}", _stage(after, staging.fd, f"new-{number}", syncs_singly)
        _sync(staging.fd, ["."] if syncs_singly else None)
        planned = _steps(source, edits, staged, _can_exchange(staging.fd))
        write(directory, replace(journal, steps=planned, taken=list(map(paths.to_wire, taken))))
        for number, step in enumerate(planned):
            progress(len(edits) + number * len(edits) // len(planned), 2 * len(edits))
            try:
                steps.make(step, source.project, staging.fd)
            except steps.ChangedSinceCheck:
                raise changed_since(source, {paths.from_wire(step.path): "changed just now"}) from None
        sync_dirs(source.project, planned)
    os.rename(directory.journal, directory.applied)


def clear_staging(journal: ApplyJournal) -> None:
    with suppress(FileNotFoundError), Pinned(files.pin_exact(journal.staging)) as staging:
        for name, _, _ in list(host.list_dir(staging)):
            os.unlink(name, dir_fd=staging.fd)
        os.rmdir(journal.staging)


def _steps(source: Source, edits: list[Difference], staged: dict[str, tuple[str, Stamp]], swaps: bool) -> list[Step]:
    """Open up read-only dirs, remove from the leaves up, add from the top down, then set the dirs' modes."""
    opening, removing, adding = [], [], []
    modes: dict[str, tuple[int, int]] = {}  # of each directory that stays: while we work in it, and afterwards
    for path in sorted({os.path.dirname(edit.path) or "." for edit in edits}):
        now = source.now(path)
        if now and now.kind == "folder" and now.mode & _ENTER_AND_CHANGE != _ENTER_AND_CHANGE:
            modes[path] = now.mode | _ENTER_AND_CHANGE, now.mode
            opening.append(Step("chmod", paths.to_wire(path), old_mode=now.mode, new_mode=modes[path][0]))
    for number, (path, now, after) in enumerate(edits):
        name = paths.to_wire(path)
        slot, new = staged.get(path, ("", None))
        if now and now.kind == "folder":
            working_mode = modes.pop(path, (now.mode,))[0]
            if after and after.kind == "folder":
                modes[path] = working_mode, after.mode
                continue
            removing.append(Step("rmdir", name, old_mode=working_mode, owner=now.owner))
        elif now and new and swaps:
            adding.append(Step("swap", name, slot, now.stamp, new))
            continue
        elif now:
            removing.append(Step("take", name, f"old-{number}", now.stamp))
        if new:
            adding.append(Step("put", name, slot, new=new))
        elif after:
            modes[path] = after.mode | stat.S_IRWXU, after.mode
            adding.append(Step("mkdir", name, new_mode=modes[path][0], owner=after.owner))
    closing = [
        Step("chmod", paths.to_wire(path), old_mode=old, new_mode=new)
        for path, (old, new) in sorted(modes.items(), key=lambda item: -len(item[0]) * (item[0] != "."))
        if old != new
    ]
    return [*opening, *reversed(removing), *adding, *closing]


def _stage(version: Version, staging: int, slot: str, syncs: bool) -> Stamp:
    """Copy a version into the staging directory. It gets the current mtime, so that `make` sees the change."""
    if version.read is None:
        raise ValueError("a version whose content is unknown can't be applied")
    if version.kind == "link":
        os.symlink(version.content(), slot, dir_fd=staging)
        with suppress(PermissionError):
            os.chown(slot, *version.owner, dir_fd=staging, follow_symlinks=False)
        return stamp_of(os.stat(slot, dir_fd=staging, follow_symlinks=False))
    with Pinned(os.open(slot, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=staging)) as copy:
        if version.pin:
            with version.pin() as pinned, facts.open_file(pinned) as opened:
                host.copy_data(opened.fd, copy.fd)
                host.copy_attributes(opened.fd, copy.fd)
        else:
            with open(copy.fd, "wb", closefd=False) as file:
                file.writelines(version.read())
        with suppress(PermissionError):
            os.fchown(copy.fd, *version.owner)
        os.fchmod(copy.fd, version.mode)
        if syncs:
            os.fsync(copy.fd)
        return stamp_of(os.fstat(copy.fd))


def _staging_path(source: Source) -> str:
    """Stage in the state directory, out of every worker's reach, if a rename from there into the project works."""
    name = f".chio-apply-{os.urandom(8).hex()}"
    try:
        os.rename(f"{source.directory}/{name}", name, dst_dir_fd=source.project)
    except OSError as failure:  # Linux compares the mounts before it looks for the name
        if failure.errno == errno.ENOENT and os.stat(source.directory).st_dev == os.fstat(source.project).st_dev:
            return f"{source.directory}/{name}"
    return f"{source.workspace}/{name}"


def _can_exchange(staging: int) -> bool:
    for name in ("one", "other"):
        os.close(os.open(name, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=staging))
    try:
        files.rename(staging, "one", staging, "other", files.RENAME_EXCHANGE)
    except OSError:
        return False
    return True


def sync_dirs(project: int, planned: list[Step]) -> None:
    directories = {os.path.dirname(paths.from_wire(step.path)) or "." for step in planned}
    _sync(project, sorted(directories) if len(directories) <= _MOST_SYNCED_SINGLY else None)


def _sync(top: int, directories: list[str] | None) -> None:
    """Fsync these directories, or with None the whole file system."""
    for directory in directories or ["."]:
        with (
            _unless_gone_or_closed(),
            Pinned(files.pin_beneath(top, directory)) as pinned,
            Pinned(files.reopen(pinned.fd, os.O_RDONLY | os.O_DIRECTORY)) as opened,
        ):
            (mounts.sync_file_system if directories is None else os.fsync)(opened.fd)


def sync_path(path: str) -> None:
    with Pinned(os.open(path, os.O_RDONLY)) as opened:
        os.fsync(opened.fd)


@contextmanager
def _unless_gone_or_closed() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        if failure.errno not in (*ABSENT, errno.EACCES, errno.EINVAL):
            raise


def write(directory: JournalDir, journal: ApplyJournal) -> None:
    staging, workspace = paths.to_wire(journal.staging), paths.to_wire(journal.workspace)
    replace_file(directory.journal, msgspec.json.encode(replace(journal, staging=staging, workspace=workspace)))


def replace_file(path: str, content: bytes) -> None:
    """Whole or not at all, and so that it outlasts a power cut."""
    with open(f"{path}.new", "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.rename(file.name, path)
    sync_path(os.path.dirname(path))


def read(state: StateDir, directory: JournalDir, path: str) -> ApplyJournal | None:
    try:
        with open(path, "rb") as file:
            journal = msgspec.json.decode(file.read(), type=ApplyJournal)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError:
        raise StateError(f"{path} is damaged", "check the project by hand, then remove that file") from None
    staging = paths.from_wire(journal.staging)
    if os.path.isdir(moved := f"{directory.path}/{os.path.basename(staging)}"):  # with the state directory
        staging = moved
    if journal.workspace:
        return replace(journal, staging=staging, workspace=paths.from_wire(journal.workspace))
    # The first release wrote journals for forks alone, and left the rest to the fork's record.
    fork = forks.find(state, os.path.basename(directory.path))
    return replace(journal, staging=staging, workspace=fork.workspace, id=fork.id, name=f"fork {fork.id}")
