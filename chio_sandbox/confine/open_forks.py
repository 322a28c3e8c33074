"""Holding a fork open for a run. Its live runs share one tree: an overlayfs mount, or else a copy."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from chio_sandbox.brokers.files.layers import Layers
from chio_sandbox.errors import InputError, SandboxError, StateError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files, mounts
from chio_sandbox.store import forks
from chio_sandbox.store.forks import ForkDir, ForkRecord
from chio_sandbox.store.state_dir import StateDir

Mount = Callable[[ForkDir, str], int]
Say = Callable[[str], None]


@contextmanager
def opened(state: StateDir, fork_id: str, mount: Mount | None, say: Say = lambda news: None) -> Iterator[Layers]:
    """`mount` is None for a back end that can't use overlayfs. Any back end can use a copy."""
    fork = forks.find(state, fork_id)
    directory = ForkDir(state, fork.id)
    with ExitStack() as stack:

        def kept(fd: int) -> int:
            stack.callback(os.close, fd)
            return fd

        lower = kept(_pin_project(fork.workspace))
        stack.callback(_fold_if_last, directory)
        with directory.locked():
            if directory.has_unfinished_apply():
                raise InputError(f"applying fork {fork.id} was interrupted", f"run 'chioctl apply {fork.id}' again")
            try:
                merged = kept(_merged(directory, fork, lower, mount, say))
                stack.enter_context(directory.using(f"{os.getpid()}-{merged}-{os.fstat(merged).st_dev}"))
                originals, contents = (
                    kept(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
                    for path in (directory.originals, directory.contents)
                )
                upper = kept(files.pin_exact(directory.upper))
                is_copy = os.path.exists(directory.manifest)
                manifest = kept(os.open(directory.manifest, os.O_RDWR | os.O_APPEND)) if is_copy else None
            except OSError as error:
                raise StateError(
                    f"{directory.path}: can't open the fork ({error.strerror})", "check its space and permissions"
                ) from None
        yield Layers(merged, upper, lower, originals, contents, manifest)


def _merged(directory: ForkDir, fork: ForkRecord, project: int, mount: Mount | None, say: Say) -> int:
    is_overlay = not os.path.exists(directory.manifest)
    # Share one mount: two mounts of one upperdir would each cache dentries that the other has changed.
    if mount and is_overlay and (live := _join(directory)) is not None:
        return live
    if not directory.users():
        _fold(directory)  # a run that was killed leaves its copy, which lacks the project's later edits
        if not os.path.exists(directory.manifest):
            if mount and not os.path.exists(directory.needs_copy):
                _refuse_mounts(fork.workspace, lambda path: True)  # overlayfs would show what they cover
                return mount(directory, fork.workspace)
            from chio_sandbox.confine import fork_copy

            _refuse_mounts(fork.workspace, _is_like_proc)
            fork_copy.lay_out(directory, project, fork.created_at, say)
    elif is_overlay:
        raise SandboxError(
            f"fork {directory.id} is in use by a run that can't be reached from here",
            "wait for it to end" if mount else "wait for it to end, or use --backend namespaces, as it does",
        )
    return files.pin_exact(directory.copy)


def _fold_if_last(directory: ForkDir) -> None:
    if os.path.exists(directory.manifest):
        with suppress(InputError), directory.locked():  # it may have been applied or discarded just now
            if not directory.users():
                _fold(directory)


def _fold(directory: ForkDir) -> None:
    if os.path.exists(directory.copy):
        from chio_sandbox.confine import fork_copy

        fork_copy.fold(directory)


def _pin_project(workspace: str) -> int:
    try:
        return files.pin_exact(workspace)
    except OSError as error:
        raise InputError(f"{workspace}: {error.strerror}", "put the project back there, or discard its fork") from None


def _join(directory: ForkDir) -> int | None:
    """Open another run's mount through /proc. Check its device number, as the pid may be another process's here."""
    for user in directory.users():
        pid, fd, device = map(int, user.split("-"))
        with suppress(OSError):
            merged = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH | os.O_DIRECTORY)
            if os.fstat(merged).st_dev == device:
                return merged
            os.close(merged)
    return None


def _is_like_proc(path: str) -> bool:
    return os.access(path, os.R_OK) and not os.statvfs(path).f_blocks


def _refuse_mounts(workspace: str, is_unfit: Callable[[str], bool]) -> None:
    for mount in mounts.host_mounts():
        if mount.path != workspace and paths.is_under(mount.path, workspace) and is_unfit(mount.path):
            raise InputError(
                f"can't fork {workspace}, since {mount.path} is a mount of its own",
                "unmount it, or fork a directory without one by passing --workspace",
            )
