"""The mounts and listeners that a further grant needs. The supervisor has given up the right to make them.

`chioctl allow` has the user's authority, and makes each in a short-lived process, since it may have threads.
"""

import errno
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.errors import SandboxError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import descriptors, files, mounts, network, own_python, process

_SECONDS = 60
_STAGE = "/dev"
Variables = dict[str, str]


def writable(directory: str, beneath: str, variables: Variables) -> list[int]:
    """Descriptors of `directory`, mounted at `beneath` in a private namespace, and of that namespace.

    Landlock judges a file by the mount that it is reached through. So whoever may write above `beneath` may write
    through the first descriptor, as long as the second is open.
    """
    return _in_a_process(f"open {directory} for the supervisor", ["writable", directory, beneath], variables)


def show(init: int, places: dict[str, bool], symlinks: dict[str, str], variables: Variables) -> None:
    """Show the file broker's tree at `places`, where other mounts cover it. `init` is the sandbox's pidfd."""
    _in_a_process(
        f"show {', '.join(places or symlinks)} in the sandbox", ["show", _pid_of(init), places, symlinks], variables
    )


def listeners(init: int, ports: list[int], variables: Variables) -> list[int]:
    """On the sandbox's own loopback."""
    return _in_a_process(
        f"forward port {', '.join(map(str, ports))} into the sandbox", ["listen", _pid_of(init), ports], variables
    )


def _pid_of(pidfd: int) -> int:
    with open(f"/proc/self/fdinfo/{pidfd}") as facts:
        return next(int(line.split()[1]) for line in facts if line.startswith("Pid:"))


def _in_a_process(deed: str, job: list[object], variables: Variables) -> list[int]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs, suppress(subprocess.TimeoutExpired):
            command = [*own_python.command(__name__), json.dumps(job)]
            subprocess.run(command, stdin=theirs.fileno(), cwd="/", env=variables, timeout=_SECONDS, check=False)
        said, fds, _, _ = socket.recv_fds(ours, 4096, descriptors.MAX_PASSED)
    if said != b"done":
        raise SandboxError(f"can't {deed} ({said.decode() or 'no answer'})", "give the same flag to a new chio-run")
    return fds


def main() -> None:
    kind, *arguments = json.loads(sys.argv[1])
    caller = socket.socket(fileno=0)
    try:
        jobs: dict[str, Callable[..., list[int]]] = {"writable": _bind, "show": _show, "listen": _listen}
        socket.send_fds(caller, [b"done"], jobs[kind](*arguments))
    except OSError as error:
        caller.send(os.strerror(error.errno or 0).encode())
    os._exit(0)


def _bind(directory: str, beneath: str) -> list[int]:
    os.fchdir(files.pin_exact(directory))  # unlike a descriptor, the working directory moves to the new namespace
    try:
        process.unshare(process.NEW_MOUNT)
    except PermissionError:
        process.unshare(process.NEW_USER | process.NEW_MOUNT)
    mounts.bind_privately(".", beneath)
    return [os.open(beneath, os.O_PATH), os.open("/proc/self/ns/mnt", os.O_RDONLY)]


def _listen(init: int, ports: list[int]) -> list[int]:
    for namespace in _namespaces_below(init, "net"):
        process.enter(namespace)
    made = [network.listening(socket.AF_INET, ("127.0.0.1", port)) for port in ports]
    for port in ports:
        with suppress(OSError):  # this Linux may have no IPv6
            made.append(network.listening(socket.AF_INET6, ("::1", port)))
    return made


def _show(init: int, places: dict[str, bool], symlinks: dict[str, str]) -> list[int]:
    uid, gid = os.geteuid(), os.getegid()
    user, view = _namespaces_below(init, "mnt")
    sys.meta_path.clear()  # the file system is about to be the worker's, and an import could load its code
    process.enter(user)
    process.enter(view)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    # Before Linux 6.15 only an attached mount can be cloned, so the bare tree is attached in a copy of the view.
    process.unshare(process.NEW_MOUNT)
    mounts.attach(bare := mounts.clone(files.pin_exact("/")), _STAGE)
    served = {place: mounts.clone(files.pin_beneath(bare, place[1:])) for place in places}
    process.enter(view)
    for place, is_dir in places.items():
        if not os.path.lexists(name := _go_beside(place)):
            (os.mkdir if is_dir else os.mknod)(name)
        if os.lstat(name).st_dev != os.fstat(bare).st_dev:
            mounts.attach(served[place], name)
    for link, text in symlinks.items():
        with suppress(OSError):  # the worker's own names come first
            os.symlink(text, _go_beside(link))
    return []


def _namespaces_below(init: int, kind: str) -> list[int]:
    """The user namespace and another, from a child of init's. Init forbids inspection, as does its child at first."""
    import psutil

    deadline = time.monotonic() + _SECONDS / 2
    while time.monotonic() < deadline and psutil.pid_exists(init):
        with suppress(psutil.Error):
            for child in psutil.Process(init).children():
                with suppress(OSError):
                    found = [os.open(f"/proc/{child.pid}/ns/{name}", os.O_RDONLY) for name in ("user", kind)]
                    if child.is_running():  # and so the pid was not yet another's
                        return found
        time.sleep(0.02)
    raise OSError(errno.ESRCH, "the worker has gone")


def _go_beside(path: str) -> str:
    """Enter the directory of `path` and return its name. Makes what is missing, and follows no symlink."""
    directory, name = paths.split(path)
    os.chdir("/")
    for step in filter(None, directory.split("/")):
        if not os.path.lexists(step):
            os.mkdir(step)
        os.fchdir(os.open(step, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW))
    return name
