"""The anchor's work while the sandbox lives: system calls on the broker's tree that the supervisor can't make.

They raise the host's file events inside, and bring shared mappings up to date. Each can wait for the broker, and the
broker's own process would then hang for good if it were killed. The broker gives none of them any effect on the host.
"""

import os
import select
import stat
from contextlib import AbstractContextManager, suppress

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import Done, Echo, Sync
from chio_sandbox.linux import descriptors, files

_NOW, _UNCHANGED = (0, files.UTIME_NOW), (0, files.UTIME_OMIT)


def serve(supervisor: Channel, init: int, tree: int, processes: int) -> None:
    """Serve until init exits. `tree` is the FUSE mount without submounts; `processes` is the sandbox's /proc."""
    poller, ended = select.poll(), descriptors.of_process(init)
    for fd in (supervisor.fileno(), ended):
        poller.register(fd, select.POLLIN)
    while ended not in dict(poller.poll()) and (message := supervisor.receive()):
        with suppress(OSError):  # the files have changed again, which brings its own event
            match message:
                case Sync(pid, locked):
                    _sync(tree, processes, pid, os.fsdecode(locked))
                case Echo(action, path, target, kind_bits):
                    _echo(tree, action, os.fsdecode(path), os.fsdecode(target), kind_bits)
        with suppress(OSError):
            supervisor.send(Done())


def _echo(tree: int, action: str, path: str, target: str, kind_bits: int) -> None:
    if action in ("modify", "attrib", "close", "drop"):
        with _pinned(tree, path) as file:
            if action in ("close", "drop"):
                _open_and_close(file, os.O_WRONLY if action == "close" else os.O_RDONLY)
            else:  # setting the mtime alone counts as a change of content
                files.set_times(file, _NOW if action == "attrib" else _UNCHANGED, _NOW)
        return
    (above, name), (new_above, new_name) = os.path.split(path), os.path.split(target)
    with _pinned(tree, above) as directory, _pinned(tree, new_above) as new_dir:
        if action == "make" and kind_bits == stat.S_IFDIR:
            os.mkdir(name, dir_fd=directory)
        elif action == "make" and kind_bits == stat.S_IFLNK:
            os.symlink(".", name, dir_fd=directory)
        elif action == "make":
            os.mknod(name, kind_bits, dir_fd=directory)
        elif action == "remove":
            (os.rmdir if kind_bits == stat.S_IFDIR else os.unlink)(name, dir_fd=directory)
        else:
            with suppress(FileExistsError):  # forces a fresh look-up, which drops the cached dentry
                os.mkdir(name, dir_fd=directory)
            files.rename(directory, name, new_dir, new_name, files.RENAME_NOREPLACE)


def _sync(tree: int, processes: int, pid: int, locked: str) -> None:
    for path in {locked, *_mapped_shared(tree, processes, pid)}:
        with suppress(OSError), _pinned(tree, path) as file:
            _open_and_close(file, os.O_RDONLY)


def _mapped_shared(tree: int, processes: int, pid: int) -> list[str]:
    device = os.fstat(tree).st_dev
    wanted = f"{os.major(device):02x}:{os.minor(device):02x}".encode()
    try:
        with open(os.open(f"{pid}/maps", os.O_RDONLY, dir_fd=processes), "rb") as maps:
            rows = [line.split(maxsplit=5) for line in maps.read().split(b"\n") if wanted in line]
    except OSError:  # the process has exited, which flushed its mappings
        return []
    paths = [row[5] for row in rows if row[1].endswith(b"s") and row[3] == wanted]
    return [os.fsdecode(path.removesuffix(b" (deleted)").replace(b"\\012", b"\n")) for path in paths]


def _open_and_close(file: int, access: int) -> None:
    if stat.S_ISREG(os.fstat(file).st_mode):  # Linux would open a FIFO without asking the broker
        os.close(os.open(f"/{file}", access))  # the anchor's root is its /proc/self/fd


def _pinned(tree: int, path: str) -> AbstractContextManager[int]:
    return files.closing(files.pin_beneath(tree, f".{path}"))
