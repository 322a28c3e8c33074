"""The only ways in which the quarantine changes the host's directory."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from chio_sandbox.brokers.files import facts, host
from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine import upper
from chio_sandbox.brokers.files.quarantine.layer import Layer, dir_of, name_of
from chio_sandbox.brokers.files.quarantine.routing import Routing
from chio_sandbox.guards.quarantine import names
from chio_sandbox.hostfs.host_files import MAX_GUARDED_BYTES

REPOSITORY = b"repository"  # stands for the content when a git directory is recorded as worker-made


class Draft(Struct, frozen=True):
    fd: int
    commit: Callable[[], None]


class HostWriter:
    def __init__(self, layer: Layer, top: str, broker: Routing) -> None:
        self._layer = layer
        self._top = top
        self._broker = broker

    def create_empty(self, path: str) -> None:
        with self._layer.pin_on_host(dir_of(path)) as directory:
            self._broker.host.creating(self._top + path, directory)
            os.mknod(name_of(path), stat.S_IFREG | 0o644, dir_fd=directory.fd)
            self._broker.provenance.note_written(os.stat(name_of(path), dir_fd=directory.fd, follow_symlinks=False))

    def make_dir(self, path: str, mode: int) -> None:
        with self._layer.pin_on_host(dir_of(path)) as directory:
            self._broker.host.creating(self._top + path, directory)
            os.mkdir(name_of(path), mode & 0o777, dir_fd=directory.fd)

    def remove(self, path: str) -> None:
        """Remove `path` recursively."""
        upper.remove_tree(
            self._layer.base, path, lambda each, pinned: self._broker.host.removing(self._top + each, pinned)
        )

    def copy(self, path: str, original: Pinned) -> None:
        with self._layer.pin_on_host(dir_of(path)) as directory:
            self._announce(path, directory)
            host.replace_with_copy(original, directory, name_of(path), self._broker.host.require_live)
            self._broker.provenance.note_written(os.stat(name_of(path), dir_fd=directory.fd, follow_symlinks=False))

    def write(self, path: str, content: bytes, mode: int, is_synced: bool = False) -> None:
        with self.draft(path, mode) as draft:
            with open(draft.fd, "wb", closefd=False) as file:
                file.write(content)
            if is_synced:
                os.fsync(draft.fd)
            draft.commit()

    @contextmanager
    def draft(self, path: str, mode: int, original: Pinned | None = None) -> Iterator[Draft]:
        """Make a temporary file beside `path`. No worker has it open, so it can't change after it is vetted."""
        name = f"{names.DRAFT}{os.urandom(8).hex()}.lock"  # git never reads a .lock file as a ref
        with self._layer.pin_on_host(dir_of(path)) as directory:
            self._broker.host.prepare_change(self._top + dir_of(path) or "/")
            fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=directory.fd)
            try:
                if original:
                    DISK_RESERVE.require(fd, original.status.st_blocks * 512)
                    with facts.open_file(original) as opened:
                        host.copy_data(opened.fd, fd, self._broker.host.require_live)

                def commit() -> None:
                    if original and original.status.st_size > MAX_GUARDED_BYTES:
                        os.fsync(fd)  # as git does for a pack, before it removes those that this one replaces
                    self._announce(path, directory)
                    os.rename(name, name_of(path), src_dir_fd=directory.fd, dst_dir_fd=directory.fd)
                    self._broker.provenance.note_written(os.fstat(fd))

                yield Draft(fd, commit)
            finally:
                os.close(fd)
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=directory.fd)

    def _announce(self, path: str, directory: Pinned) -> None:
        if not self._layer.on_host(path):
            self._broker.host.creating(self._top + path, directory)
            return
        with self._layer.pin_on_host(path) as present:
            self._broker.host.changing(self._top + path, present, may_write=True)
