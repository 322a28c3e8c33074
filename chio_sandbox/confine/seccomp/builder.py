"""The builder: a child of the supervisor that makes the sandbox's namespaces, and ends before any worker starts.

Init can't, since it starts inside the supervisor's Landlock domain, which forbids mounting. The root is a tmpfs, which
has the scratch space, /proc, and at the host's own paths what the worker may start programs from.

    builder -> supervisor   Unshared, with the lesser namespaces; Mounted, with the mount namespace and its root
    supervisor -> builder   Runnable, with what to bind and the symlinks to make
    init -> builder         Mounted, with /proc, which Done answers; init has the supervisor's end by then

The builder sends Failed at the first step that the host forbids.
"""

import errno
import gc
import os
import signal
from contextlib import suppress

from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.messages import Done, Mounted, Runnable, Unshared
from chio_sandbox.linux import descriptors, mounts, process

OWN = "/.chio"  # in the root; all that the supervisor may write there
PROC = f"{OWN}/proc"
_HOST = "/.host"
_BYTES_PER_NAME, _SPARE_NAMES = 4096, 1024
_LESSER = process.NEW_NET | process.NEW_IPC | process.NEW_UTS


def start(scratch_bytes: int) -> tuple[int, Channel]:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no child could be waited for
    ours, theirs = Channel.pair()
    if not (pid := os.fork()):
        with theirs.ending_process():
            gc.disable()  # a collected file object would close a descriptor number that has since been reused
            os.setsid()
            process.keep_only(theirs.fileno())
            _build(theirs, scratch_bytes)
    theirs.close()
    return pid, ours


def _build(channel: Channel, scratch_bytes: int) -> None:
    with step("make namespaces"):
        kinds = ["net", "ipc", "uts"]
        try:
            process.unshare(_LESSER)
        except PermissionError:
            ids = os.geteuid(), os.getegid()
            process.unshare(process.NEW_USER | _LESSER)
            process.map_own_ids(*ids)
            kinds.insert(0, "user")
        lesser = tuple(map(_namespace, kinds))
        process.enter(lesser[-1])  # as init will
        channel.hand_over(Unshared(fds=lesser))
    with step("mount /proc"):
        process.unshare(process.NEW_MOUNT | process.NEW_PID)
        _try_proc()
    with step("make a root"):
        namespace = _namespace("mnt")
        root = _make_root(scratch_bytes)
        process.enter(namespace)  # as init will
        if not os.path.samestat(os.stat("/"), os.fstat(root)):
            raise OSError(errno.EPERM, "this is a chroot")
        channel.hand_over(Mounted(fds=(namespace, root)))
    with step("assemble the worker's root"):
        if isinstance(contents := channel.receive(), Runnable):
            _fill(*map(descriptors.unpacked, contents.fds))
        if isinstance(proc := channel.receive(), Mounted):
            mounts.attach(proc.fds[0], PROC)
            mounts.detach(_HOST)
            channel.send(Done())


def _namespace(kind: str) -> int:
    return os.open(f"/proc/self/ns/{kind}", os.O_RDONLY)


def _try_proc() -> None:
    """Only a process inside a pid namespace can make its /proc, and only if the host's is not masked."""
    if not (trial := os.fork()):
        try:
            mounts.new("proc", 0)
        except OSError as error:
            os._exit(error.errno or 1)
        os._exit(0)
    if code := os.waitstatus_to_exitcode(os.waitpid(trial, 0)[1]):
        raise OSError(code, os.strerror(code))


def _make_root(scratch_bytes: int) -> int:
    names = scratch_bytes // _BYTES_PER_NAME + _SPARE_NAMES
    root = mounts.new("tmpfs", mounts.UNPRIVILEGED, mode="0755", size=scratch_bytes, nr_inodes=names)
    mounts.only_follow_host()
    mounts.attach(root, "/dev")  # any directory will do
    os.fchdir(root)
    os.umask(0o022)
    for directory in (_HOST, PROC):
        os.makedirs(f".{directory}")
    os.symlink(PROC, "proc")
    mounts.move_root_to(f".{_HOST}")
    return root


def _fill(trees: list[str], symlinks: list[str]) -> None:
    """Every name is made before anything is bound, so that none is made on the host."""
    for path in trees:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        (os.mkdir if os.path.isdir(_HOST + path) else os.mknod)(path)
    for path, text in zip(symlinks[::2], symlinks[1::2], strict=True):
        with suppress(OSError):  # the host may have something else under that name
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(text, path)
    for path in trees:
        mounts.bind_tree(_HOST + path, path)
