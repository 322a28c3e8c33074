"""Run a command as an ordinary user, from root: as_user.py UID PATH_TO_REACH... -- COMMAND...

In a private mount namespace, /dev/fuse gets the mode that distributions ship, and each PATH_TO_REACH is made
reachable even if it lies under root's own home. The machine itself is left as it was.
"""

import ctypes
import os
import stat
import sys

libc = ctypes.CDLL(None, use_errno=True)
NEW_MOUNT, BIND, RECURSIVE, PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def call(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mount(source, target, kind=None, flags=0, options=None):
    call(libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), options))


def first_closed_dir(path):
    parts = path.split("/")
    above = ("/".join(parts[:depth]) for depth in range(2, len(parts)))
    return next((directory for directory in above if not os.stat(directory).st_mode & stat.S_IXOTH), None)


def open_up(wanted):
    mount("none", "/", flags=RECURSIVE | PRIVATE)

    device = os.stat("/dev/fuse").st_rdev
    mount("tmpfs", "/dev/shm", b"tmpfs")
    os.mknod("/dev/shm/fuse", stat.S_IFCHR, device)
    os.chmod("/dev/shm/fuse", 0o666)
    mount("/dev/shm/fuse", "/dev/fuse", flags=BIND)
    call(libc.umount2(b"/dev/shm", 2))

    closed = {path: (directory, os.open(path, os.O_PATH)) for path in wanted if (directory := first_closed_dir(path))}
    for directory in {directory for directory, _ in closed.values()}:
        mount("tmpfs", directory, b"tmpfs", options=b"mode=755")
    for path, (_, fd) in closed.items():
        if not os.path.exists(path):
            os.makedirs(path)
            mount(f"/proc/self/fd/{fd}", path, flags=BIND | RECURSIVE)


def main():
    split = sys.argv.index("--")
    uid, wanted, command = int(sys.argv[1]), sorted(set(sys.argv[2:split])), sys.argv[split + 1 :]
    cwd, umask = os.getcwd(), os.umask(0o022)
    if libc.unshare(NEW_MOUNT) == 0:  # which a container forbids
        open_up(wanted)
    os.chdir(cwd)
    os.umask(umask)
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    os.execvp(command[0], command)


main()
