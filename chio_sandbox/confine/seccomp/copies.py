"""A private copy of a cache, made as the worker comes to each part of it, since there is no overlayfs.

A directory or file starts as an empty placeholder, known by its inode, so that it can be moved like any other.
"""

import os
import stat
from contextlib import ExitStack, suppress

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Inode, Pinned, inode_of
from chio_sandbox.confine.seccomp.mount import Mount

_MOST_DEPTH = 8


class Copies:
    def __init__(self, stand_ins: dict[str, str]) -> None:
        """`stand_ins` has the text that takes the place of some masked files, by their paths in the view."""
        self._stand_ins = stand_ins
        self._owed: dict[Inode, tuple[Mount, str]] = {}
        self._listed: dict[str, list[str]] = {}  # what each directory began with, by its path in the view

    def owe(self, placeholder: os.stat_result, original: Mount, shown: str) -> None:
        self._owed[inode_of(placeholder)] = original, shown

    def fill(self, placeholder: Pinned) -> bool:
        """Must precede anything but a stat of it. False for a file whose original has gone, which must go too."""
        if not (owed := self._owed.pop(inode_of(placeholder.status), None)):
            return True
        status, (mount, shown) = placeholder.status, owed
        with ExitStack() as held:
            held.callback(os.utime, placeholder.path, ns=(status.st_atime_ns, status.st_mtime_ns))
            held.callback(os.chmod, placeholder.path, stat.S_IMODE(status.st_mode))
            os.chmod(placeholder.path, stat.S_IRWXU)
            try:
                original = held.enter_context(mount.pin(shown))
                if stat.S_IFMT(original.status.st_mode) != stat.S_IFMT(status.st_mode) or not _is_open(mount, original):
                    raise PermissionError
                if stat.S_ISDIR(status.st_mode):
                    self._fill_dir(placeholder, mount, shown, original)
                else:
                    with open(original.path, "rb") as source, open(placeholder.path, "wb") as copy:
                        host.copy_data(source.fileno(), copy.fileno())
            except OSError:  # a cache may lack anything, but must hold nothing in part
                return stat.S_ISDIR(status.st_mode)
        placeholder.status = os.fstat(placeholder.fd)
        return True

    def save(self, copy: Mount, changes: str) -> None:
        """Once the worker has gone, link what it has used of a cache into `changes`. A FIFO marks each removal."""
        with suppress(OSError):  # a cache only saves time
            for directory, directories, names in os.walk(copy.source):
                below = directory[len(copy.source) :]
                for name in set(self._listed.get(copy.path + below, ())).difference(directories, names):
                    os.mkfifo(f"{changes}{below}/{name}")
                inner = []
                for name in (*directories, *names):
                    status = os.lstat(path := f"{directory}/{name}")
                    if inode_of(status) in self._owed:
                        continue
                    if stat.S_ISDIR(status.st_mode) and below.count("/") < _MOST_DEPTH:
                        os.mkdir(f"{changes}{below}/{name}", 0o700)
                        inner.append(name)
                    elif not stat.S_ISDIR(status.st_mode):
                        os.link(path, f"{changes}{below}/{name}", follow_symlinks=False)
                directories[:] = inner

    def _fill_dir(self, directory: Pinned, mount: Mount, shown: str, original: Pinned) -> None:
        self._listed[shown] = [name for name, _, _ in host.list_dir(original)]
        for name in self._listed[shown]:
            path, copy = f"{shown}/{name}", f"{directory.path}/{name}"
            if path in self._stand_ins:
                write_file(copy, os.fsencode(self._stand_ins[path]), 0o644)
                continue
            with suppress(FileNotFoundError, PermissionError), mount.pin(path) as found:
                status = found.status
                if stat.S_ISLNK(status.st_mode):
                    os.symlink(os.readlink("", dir_fd=found.fd), copy)
                elif stat.S_ISDIR(status.st_mode) and _is_open(mount, found):
                    os.mkdir(copy, 0o700)
                elif stat.S_ISREG(status.st_mode) and _is_open(mount, found):
                    os.mknod(copy, 0o600)
                else:
                    continue
                if not stat.S_ISLNK(status.st_mode):
                    self.owe(os.lstat(copy), mount, path)
                    if stat.S_ISREG(status.st_mode):
                        os.truncate(copy, status.st_size)
                    os.chmod(copy, status.st_mode & 0o777)
                os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)


def write_file(path: str, content: bytes, mode: int) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        os.fchmod(file.fileno(), mode)


def _is_open(mount: Mount, found: Pinned) -> bool:
    access = os.R_OK | os.X_OK if stat.S_ISDIR(found.status.st_mode) else os.R_OK
    return mount.permits(found.status, access) and os.access(found.path, access)
