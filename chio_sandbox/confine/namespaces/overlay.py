"""A fork's merged tree: overlayfs over the project, mounted in a namespace that lasts a moment.

The mount is attached nowhere. It lives on through descriptors, and goes with the last of them.
"""

import errno
import os
from contextlib import suppress

from chio_sandbox.confine import diagnosis
from chio_sandbox.confine.channel import Channel, StepFailed, step
from chio_sandbox.confine.messages import AnyMessage, Failed, Mounted, Proceed, Unshared
from chio_sandbox.errors import InputError, SandboxError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files, mounts, process
from chio_sandbox.store.forks import ForkDir

_MOUNT = "mount the fork"


def mount(directory: ForkDir, workspace: str) -> int:
    """This calls fork(2), so call it before loading any key or starting any thread."""
    _require_own(workspace)
    ours, theirs = Channel.pair()
    pid = os.fork()
    if pid == 0:
        with theirs.ending_process():
            ours.close()
            _be_mounter(theirs, directory, workspace)
    theirs.close()
    try:
        _expect(ours, directory, workspace)
        _map_ids(pid)
        with suppress(ConnectionError):  # it has died, which `_expect` reports
            ours.send(Proceed())
        merged = _expect(ours, directory, workspace).fds[0]
    finally:
        ours.close()
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    if os.statvfs(merged).f_flag & os.ST_RDONLY:  # overlayfs mounts read-only if it can't use its workdir
        os.close(merged)
        raise _unfit(directory, workspace, os.strerror(errno.EROFS))
    return merged


def _be_mounter(channel: Channel, directory: ForkDir, workspace: str) -> None:
    with step(diagnosis.MAKE_USER_NAMESPACE):
        process.unshare(process.NEW_USER | process.NEW_MOUNT)
    channel.send(Unshared())
    if channel.receive():
        with step(_MOUNT):
            lower, upper, work = map(files.pin_exact, (workspace, directory.upper, directory.work))
            channel.send(Mounted(fds=(files.reopen(mounts.writable_overlay(lower, upper, work), os.O_PATH),)))


def _expect(channel: Channel, directory: ForkDir, workspace: str) -> AnyMessage:
    message = channel.receive()
    if message is None:
        raise SandboxError("the process that mounts the fork died", "'chioctl doctor' checks this host")
    if not isinstance(message, Failed):
        return message
    if os.fsdecode(message.step) != _MOUNT:
        raise diagnosis.explain_failure(message)
    if message.code == errno.ENODEV:
        raise SandboxError("forks need overlayfs", "load it with 'sudo modprobe overlay'")
    raise _unfit(directory, workspace, os.fsdecode(message.detail))


def _map_ids(pid: int) -> None:
    """Overlayfs copies only files whose owner and group are mapped. Only root can map more than its own."""
    try:
        with step(diagnosis.MAP_IDS):
            process.map_ids(pid, _id_map("uid_map", os.geteuid()), _id_map("gid_map", os.getegid()))
    except StepFailed as failure:
        raise diagnosis.explain_failure(failure.message) from None


def _id_map(name: str, own: int) -> str:
    ranges = process.mapped_ids(name) if os.geteuid() == 0 else [range(own, own + 1)]
    return "".join(f"{ids.start} {ids.start} {len(ids)}\n" for ids in ranges)


def _require_own(workspace: str) -> None:
    status = os.stat(workspace)
    if os.geteuid() not in (0, status.st_uid):
        raise InputError(f"can't fork {workspace}, since it belongs to another user", "fork a copy of your own")
    if os.geteuid() != 0 and status.st_gid != os.getegid():
        raise InputError(
            f"can't fork {workspace}, since its group ({status.st_gid}) is not your current one",
            "switch to that group with 'newgrp', or change the project's with 'chgrp -R'",
        )


def _unfit(directory: ForkDir, workspace: str, detail: str) -> SandboxError:
    table = mounts.host_mounts()

    def kind_at(path: str) -> str:
        holders = [mount for mount in reversed(table) if paths.is_under(path, mount.path)]
        return max(holders, key=lambda mount: len(mount.path)).kind if holders else "unknown"

    return SandboxError(
        f"overlayfs can't keep a fork of {workspace} ({kind_at(workspace)}) in {directory.path} "
        f"({kind_at(directory.path)}): {detail}",
        "set CHIO_HOME to a directory on ext4, XFS or Btrfs",
    )
