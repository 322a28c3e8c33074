"""Trying, in a process that is then thrown away, the steps of this back end that a host may forbid."""

import errno
import os
from contextlib import suppress

from chio_sandbox.confine import diagnosis
from chio_sandbox.confine.channel import Channel, StepFailed, step
from chio_sandbox.confine.messages import Failed
from chio_sandbox.errors import SandboxError
from chio_sandbox.linux import mounts, process

# Any other error is a passing trouble, which the real launch then reports.
_FORBIDDEN = (errno.EPERM, errno.EACCES, errno.EROFS, errno.ENOENT, errno.ENODEV, errno.ENOSYS, errno.ENOSPC)


def refusal() -> SandboxError | None:
    try:
        with step(diagnosis.OPEN_FUSE):  # where most containers fail, which saves the forks
            os.close(os.open("/dev/fuse", os.O_RDWR))
        failure = _in_a_child()
    except StepFailed as early:
        failure = early.message
    return diagnosis.explain_failure(failure) if failure and failure.code in _FORBIDDEN else None


def _in_a_child() -> Failed | None:
    ours, theirs = Channel.pair()
    if not (pid := os.fork()):
        with theirs.ending_process():
            _take_the_steps()
    theirs.close()
    message = ours.receive()
    ours.close()
    with suppress(ChildProcessError):  # our caller ignores SIGCHLD
        os.waitpid(pid, 0)
    return message if isinstance(message, Failed) else None


def _take_the_steps() -> None:
    uid, gid = os.geteuid(), os.getegid()
    with step(diagnosis.MAKE_USER_NAMESPACE):
        process.unshare(process.NEW_USER | process.NEW_PID)
    with step(diagnosis.MAP_IDS):
        process.map_own_ids(uid, gid)
    if os.fork():  # only a process inside a pid namespace can mount its /proc
        os.wait()
        return
    with step(diagnosis.MAKE_NAMESPACES):
        process.unshare(process.NEW_MOUNT | process.NEW_NET | process.NEW_IPC | process.NEW_UTS | process.NEW_CGROUP)
    with step(diagnosis.MOUNT_FUSE):
        mounts.stop_propagation()
        mounts.new("fuse", 0, fd=os.open("/dev/fuse", os.O_RDWR), rootmode="40000", user_id=uid, group_id=gid)
    with step(diagnosis.MOUNT_PROC):
        mounts.new("proc", 0)
