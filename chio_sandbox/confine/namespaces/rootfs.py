"""Building the worker's file system, in init's own mount namespace."""

import os
import socket
from contextlib import ExitStack, suppress

from chio_sandbox.confine import diagnosis
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.events import ControlSocket, RelayedSocket, WritingFixed
from chio_sandbox.confine.launch import (
    CONTROL_DIR,
    HOME,
    BindDevice,
    BindFile,
    BindHome,
    BindServed,
    BindSocket,
    CopySymlink,
    Launch,
    MakeDir,
    MakeFile,
    MakeSymlink,
    MountControl,
    MountOverlay,
    MountPrivate,
    MountScratch,
)
from chio_sandbox.confine.messages import BareView, Mounted
from chio_sandbox.confine.namespaces import runtime_mounts
from chio_sandbox.confine.namespaces.runtime_mounts import bind
from chio_sandbox.kernel import paths
from chio_sandbox.linux import files, landlock, mounts, network, process
from chio_sandbox.linux.mounts import NO_EXEC, NO_SUID, READ_ONLY, UNPRIVILEGED
from chio_sandbox.linux.splicing import MAX_PART_BYTES

# The new root is assembled over a directory that surely exists, once we hold all that we need from it. What we
# mount there meanwhile piles up, and goes with the old root, since each unmount would wait for the other cores.
_STAGE = "/dev"
_READ_ONLY_IN_PROC = ("sys", "sysrq-trigger", "irq", "bus", "fs")
_MASKED_IN_PROC = ("kcore", "keys", "key-users", "kallsyms", "kmsg", "timer_list", "sched_debug", "cmdline")
_BYTES_PER_INODE = 4096


def mount_broker(launch: Launch, channel: Channel) -> int:
    """Return a detached FUSE mount for the new root, and send its /dev/fuse descriptor to the supervisor."""
    who = launch.who
    with step(diagnosis.OPEN_FUSE):
        device = os.open("/dev/fuse", os.O_RDWR)
    with step(diagnosis.MOUNT_FUSE):
        mounts.stop_propagation()
        root = mounts.new(
            "fuse",
            UNPRIVILEGED,
            source="chio",
            fd=device,
            rootmode="40000",
            user_id=who.uid,
            group_id=who.gid,
            allow_other=None,
            max_read=MAX_PART_BYTES,
        )
    # Keep no copy of the fd: while one is open, workers would block for ever if the supervisor died.
    channel.hand_over(Mounted(fds=(device,)))
    return root


def gather(launch: Launch, channel: Channel, idmapped: dict[str, int]) -> dict[str, int]:
    """The mounts for `assemble`. Leaves this process with the worker's ids, but still with its capabilities."""
    who = launch.who
    # Sources are taken first, with the caller's ids: as root's worker we could not enter a 0700 home.
    taken = _take_from_host(launch, idmapped)
    if runtime_mounts.plain_binds:
        channel.send(WritingFixed())

    with step("become the worker's user"):
        os.setresgid(who.gid, who.gid, who.gid)
        os.setresuid(who.uid, who.uid, who.uid)
        process.die_with_parent()
    with step("make the scratch space"):
        taken |= _make_private(launch, channel)
        return taken | _make_scratch(launch, channel, taken)


def assemble(launch: Launch, root: int, taken: dict[str, int], anchor: Channel) -> None:
    """Leaves this process in the finished view. It is the first step that waits for the file broker."""
    with step("assemble the worker's view"):
        mounts.attach(root, _STAGE)
        os.fchdir(root)
        anchor.send(BareView(fds=(bare := mounts.clone(root), taken["/proc"])))
        os.close(bare)
        os.close(root)
        _carry_out(launch, taken)
        _lock_down_proc()
        mounts.make_root_here()


def landlock_rights(launch: Launch) -> dict[str, int]:
    """The broker judges changes to its tree, where any path may be granted later. The host's mounts are read-only.

    That doesn't stop a write to a FIFO, so where no overlay does, Landlock keeps writing to the launch's places.
    """
    changing = landlock.USE & ~landlock.RESOLVE_UNIX
    amendable = [each.path for each in launch.operations if isinstance(each, MountOverlay) and each.kind == "amendable"]
    return {
        "/": landlock.READ | landlock.MAKE if runtime_mounts.plain_binds else changing,
        "/proc": landlock.WRITE,
        CONTROL_DIR: landlock.RESOLVE_UNIX | landlock.READ,
        **{
            each.path: landlock.RESOLVE_UNIX | landlock.READ
            for each in launch.operations
            if isinstance(each, BindSocket)
        },
        "/dev": landlock.WRITE | landlock.IOCTL_DEV,
        **dict.fromkeys(amendable, changing),
        **dict.fromkeys(launch.writable, landlock.USE),
    }


def _take_from_host(launch: Launch, idmapped: dict[str, int]) -> dict[str, int]:
    """A detached mount for each path in the view that shows something of the host's."""
    taken = {}
    for operation in launch.operations:
        match operation:
            case BindDevice(path):
                taken[path] = bind(path, READ_ONLY | NO_SUID | NO_EXEC)
            case BindFile(path, source):
                taken[path] = idmapped[path] if path in idmapped else bind(source, READ_ONLY | UNPRIVILEGED)
            case BindHome(path, source):
                taken[path] = bind(source, UNPRIVILEGED)
    return taken | runtime_mounts.take_dirs(launch, idmapped, _STAGE)


def _make_scratch(launch: Launch, channel: Channel, taken: dict[str, int]) -> dict[str, int]:
    """One tmpfs serves every scratch directory, so that one limit bounds them all."""
    _stage_tmpfs(size=launch.limits.scratch, nr_inodes=launch.limits.scratch // _BYTES_PER_INODE + 1024)
    made = {}
    for number, operation in enumerate(launch.operations):
        if isinstance(operation, MountScratch):
            os.mkdir(directory := f"{_STAGE}/{number}")
            os.chmod(directory, operation.mode)
            made[operation.path] = bind(directory, 0)
        elif isinstance(operation, CopySymlink):
            os.symlink(operation.target, link := f"{_STAGE}/{number}")
            made[operation.path] = mounts.clone(pinned := os.open(link, os.O_PATH | os.O_NOFOLLOW), READ_ONLY)
            os.close(pinned)
    return made | runtime_mounts.add_layers(launch, taken, _STAGE, channel)


def _make_private(launch: Launch, channel: Channel) -> dict[str, int]:
    made = {}
    for operation in launch.operations:
        match operation:
            case MountPrivate(path, "proc"):
                with step(diagnosis.MOUNT_PROC):
                    made[path] = mounts.new("proc", UNPRIVILEGED | NO_EXEC)
            case MountPrivate(path, "devpts"):
                made[path] = mounts.new("devpts", NO_SUID | NO_EXEC, ptmxmode="0666", mode="0620", max=1024)
            case MountPrivate(path, "mqueue"):
                made[path] = mounts.new("mqueue", UNPRIVILEGED | NO_EXEC)
            case BindSocket(path):
                _stage_tmpfs()
                channel.hand_over(RelayedSocket(fds=(network.listening(socket.AF_UNIX, f"{_STAGE}/socket"),)))
                made[path] = bind(f"{_STAGE}/socket", READ_ONLY)
            case MountControl(path):
                # Not in scratch: the supervisor's socket would keep all of that in memory after the worker has gone.
                _stage_tmpfs()
                made[path] = _make_control(f"{_STAGE}/control", operation, channel)
    return made


def _stage_tmpfs(**bounds: int) -> None:
    space = mounts.new("tmpfs", UNPRIVILEGED, mode="0700", **bounds)
    mounts.attach(space, _STAGE)
    os.close(space)


def _make_control(directory: str, control: MountControl, channel: Channel) -> int:
    """The chio-run and chioctl that a worker has, and the socket over which they ask the supervisor."""
    os.makedirs(f"{directory}/bin")
    for path, target in control.symlinks.items():
        os.symlink(target, paths.rebase(path, control.path, directory))
    for name, text in control.files.items():
        with open(os.open(f"{directory}/{name}", os.O_WRONLY | os.O_CREAT), "wb") as file:
            os.fchmod(file.fileno(), 0o755)
            file.write(text)
    channel.hand_over(ControlSocket(fds=(network.listening(socket.AF_UNIX, f"{directory}/socket"),)))
    return bind(directory, READ_ONLY)


def _carry_out(launch: Launch, taken: dict[str, int]) -> None:
    """Carry the operations out in the new root, which is the working directory."""
    # Clone the broker's subtrees first, since scratch mounts are about to cover them.
    taken |= {each.path: bind(f".{each.path}", 0) for each in launch.operations if isinstance(each, BindServed)}
    for operation in launch.operations:
        path, place = operation.path, f".{operation.path}"
        match operation:
            case MakeDir() | MakeFile() | MakeSymlink() if os.path.lexists(place):
                pass  # a cache has it already
            case MakeDir():
                os.mkdir(place)
            case MakeFile():
                os.mknod(place)
            case MakeSymlink(_, target):
                os.symlink(target, place)
            case CopySymlink():
                with suppress(OSError):  # it is only for speed
                    mounts.attach(taken[path], place)
                os.close(taken[path])
            case _ if path in taken:  # the host may just have cleaned a directory out of its cache
                mount = taken[path]
                if isinstance(operation, MountScratch) and operation.watched is not None:
                    mount = _watched_home(mount, operation.watched)
                mounts.attach(mount, place)
                os.close(mount)


def _watched_home(scratch: int, directories: tuple[str, ...]) -> int:
    """Overlay scratch on an empty FUSE directory, so that the broker sees look-ups of missing names.

    Before Linux 6.6 tmpfs lacks the attributes that overlayfs needs to move a directory, and scratch stays as it is.
    """
    top = files.by_descriptor(scratch)
    try:
        os.setxattr(top, "user.chio", b"")
        os.removexattr(top, "user.chio")
    except OSError:
        return scratch
    with ExitStack() as held:

        def pin(path: str) -> int:
            held.callback(os.close, fd := os.open(path, os.O_PATH))
            return fd

        held.callback(os.close, scratch)
        lower = pin(place := f".{HOME}")
        mounts.attach(scratch, place)
        for directory in ("work", "upper", *(paths.rebase(path, HOME, "upper") for path in directories)):
            os.mkdir(f"{top}/{directory}", 0o700)
        upper = pin(f"{top}/upper")
        try:
            return mounts.writable_overlay(lower, upper, pin(f"{top}/work"))
        except OSError:  # only the summary depends on it
            return mounts.clone(upper)


def _lock_down_proc() -> None:
    with open("./proc/sys/user/max_user_namespaces", "w") as limit:
        limit.write("0")  # seccomp also refuses new user namespaces
    for name in (*_READ_ONLY_IN_PROC, *_MASKED_IN_PROC):
        if os.path.exists(target := f"./proc/{name}"):
            cover = bind(target if name in _READ_ONLY_IN_PROC else "./dev/null", READ_ONLY | NO_SUID | NO_EXEC)
            mounts.attach(cover, target)
            os.close(cover)
