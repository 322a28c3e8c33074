"""Descriptors of the host's files: holding one with its status, listing it, and copying it."""

import errno
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain
from types import TracebackType

from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.kernel.calls import Kind
from chio_sandbox.linux import files

Inode = tuple[int, int]  # device and number
Batches = Iterator[list[tuple[str, int, int]]]  # of a directory's entries

SET_ID_BITS = stat.S_ISUID | stat.S_ISGID
_COPY_PIECE_BYTES = 16 << 20
_KINDS: dict[int, Kind] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
    stat.S_IFIFO: "special",
    stat.S_IFSOCK: "special",
}


class Pinned:
    """A descriptor and its status, so that what was checked is what gets used. Closed on leaving `with`."""

    __slots__ = ("fd", "status")

    def __init__(self, fd: int) -> None:
        self.fd = fd
        try:
            self.status = os.fstat(fd)
        except OSError:
            os.close(fd)
            raise

    def __enter__(self) -> "Pinned":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        os.close(self.fd)

    @property
    def path(self) -> str:
        return files.by_descriptor(self.fd)


End = tuple[str, Pinned, str]  # of a rename: the path as grants spell it, its directory, and its name there


def list_dir(directory: Pinned) -> list[tuple[str, int, int]]:
    """The name, inode number and type bits of each entry."""
    return list(chain.from_iterable(scan_dir(directory)))


def scan_dir(directory: Pinned) -> Batches:
    """As `list_dir`, reading only as far as it is asked to. It may outlive `directory`."""
    return started(_scan(directory))


def started(batches: Batches) -> Batches:
    """Runs a generator up to its first batch, by which it has opened descriptors of its own."""
    return chain([next(batches, [])], batches)


def _scan(directory: Pinned) -> Batches:
    fd = files.reopen(directory.fd, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for entries in files.read_dir(fd):
            typed = [entry for entry in entries if entry[2]]
            for name, number, _ in (entry for entry in entries if not entry[2]):  # some file systems don't say
                with suppress(FileNotFoundError):
                    typed.append((name, number, stat.S_IFMT(os.stat(name, dir_fd=fd, follow_symlinks=False).st_mode)))
            yield typed
    finally:
        os.close(fd)


def replace_with_copy(original: Pinned, directory: Pinned, name: str, require_live: Callable[[], None]) -> None:
    """Give `name` an inode of its own, with the same bytes, mode, times and attributes."""
    status = original.status
    DISK_RESERVE.require(directory.fd, status.st_blocks * 512)
    draft = f".chio-{os.urandom(8).hex()}"
    try:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink("", dir_fd=original.fd), draft, dir_fd=directory.fd)
        elif stat.S_ISREG(status.st_mode):
            _copy_file(original, directory, draft, require_live)
        else:
            os.mknod(draft, status.st_mode & ~SET_ID_BITS, dir_fd=directory.fd)
        with suppress(OSError):  # only root can keep another user's ownership
            os.chown(draft, status.st_uid, status.st_gid, dir_fd=directory.fd, follow_symlinks=False)
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=directory.fd, follow_symlinks=False)
        os.rename(draft, name, src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
    except OSError:
        with suppress(OSError):
            os.unlink(draft, dir_fd=directory.fd)
        raise


def temporary_chmod(pinned: Pinned, bits: int) -> AbstractContextManager[None]:
    """Add these owner mode bits for the length of the block, and then restore the mode."""
    return nullcontext() if pinned.status.st_mode & bits == bits or os.geteuid() == 0 else _with_bits(pinned, bits)


@contextmanager
def _with_bits(pinned: Pinned, bits: int) -> Iterator[None]:
    mode = pinned.status.st_mode
    os.chmod(pinned.path, stat.S_IMODE(mode) | bits)
    try:
        yield
    finally:
        os.chmod(pinned.path, stat.S_IMODE(mode))


def made_writable(pinned: Pinned) -> AbstractContextManager[None]:
    """For a file that the worker has open for writing, whatever its mode is by now."""
    return temporary_chmod(pinned, 0 if os.access(pinned.path, os.W_OK) else stat.S_IWUSR)


def copy_data(source: int, copy: int, require_live: Callable[[], None] = lambda: None, end: int = sys.maxsize) -> None:
    """`end` bounds the copy of a file that may be growing."""
    for offset, size in _pieces_of_data(source):
        if (size := min(size, end - offset)) <= 0:
            break
        require_live()  # a large file must not hold up the end of the run
        os.lseek(copy, offset, os.SEEK_SET)
        while size and (sent := os.sendfile(copy, source, offset, size)):
            offset, size = offset + sent, size - sent
    os.ftruncate(copy, min(os.fstat(source).st_size, end))


def copy_attributes(source: int | str, copy: int | str) -> None:
    with suppress(OSError):  # not every file system has extended attributes
        for name in os.listxattr(source):
            if is_plain_attribute(name) or name.startswith("system.posix_acl_"):
                os.setxattr(copy, name, os.getxattr(source, name))


def is_plain_attribute(name: str) -> bool:
    """Whether an xattr is safe. Other namespaces grant privileges on the host, and overlayfs obeys `user.overlay`."""
    return name.startswith("user.") and not name.startswith("user.overlay.")


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def kind_of(mode: int) -> Kind:
    return _KINDS.get(stat.S_IFMT(mode), "device")


def error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _pieces_of_data(fd: int) -> Iterator[tuple[int, int]]:
    """The offset and size of each piece to copy, leaving holes out."""
    offset = 0
    while True:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA)
            size = min(os.lseek(fd, offset, os.SEEK_HOLE) - offset, _COPY_PIECE_BYTES)
        except OSError as failure:
            if failure.errno == errno.ENXIO:  # no data is left
                return
            raise
        yield offset, size
        offset += size


def _copy_file(original: Pinned, directory: Pinned, name: str, require_live: Callable[[], None]) -> None:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags, 0o600, dir_fd=directory.fd)

    with open(original.path, "rb") as source, open(name, "xb", opener=opener) as copy:
        copy_data(source.fileno(), copy.fileno(), require_live)
        copy_attributes(source.fileno(), copy.fileno())
        os.fchmod(copy.fileno(), stat.S_IMODE(original.status.st_mode) & ~SET_ID_BITS)
