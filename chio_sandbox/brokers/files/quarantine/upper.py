"""Writing in the layer itself. Nothing here changes the host's directory."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from chio_sandbox.brokers.files import host
from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.quarantine.layer import MIRROR, Layer, dir_of, name_of
from chio_sandbox.linux import files

_WHITEOUT = stat.S_IFIFO | stat.S_ISUID


def prepare(path: str) -> None:
    """Create a layer's root as a mirror directory, with zero timestamps so that the host's show through."""
    with suppress(FileExistsError):
        os.makedirs(path, 0o700)
        os.chmod(path, MIRROR)
        os.utime(path, (0, 0))


def pin_mirror(layer: Layer, path: str) -> Pinned:
    """The layer's directory at `path`, made with those above it if need be."""
    missing = []
    while True:
        try:
            directory: Pinned = layer.pin_in_layer(path)
            break
        except FileNotFoundError:
            missing.append(name_of(path))
            path = dir_of(path)
    for name in reversed(missing):
        with directory:
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=directory.fd)
                with Pinned(files.pin_beneath(directory.fd, name)) as made:
                    os.chmod(made.path, MIRROR)
            directory = Pinned(files.pin_beneath(directory.fd, name))
    if not stat.S_ISDIR(directory.status.st_mode):
        os.close(directory.fd)
        raise host.error(errno.ESTALE)
    return directory


@contextmanager
def writing_in(layer: Layer, directory: str) -> Iterator[Pinned]:
    """Open a layer's directory for writing, whatever its mode. The worker's call was already checked against that."""
    with pin_mirror(layer, directory) as pinned, host.temporary_chmod(pinned, stat.S_IRWXU):
        yield pinned


def copy_in(layer: Layer, path: str, original: Pinned, require_live: Callable[[], None]) -> None:
    with writing_in(layer, dir_of(path)) as directory:
        host.replace_with_copy(original, directory, name_of(path), require_live)


def hide(layer: Layer, path: str) -> None:
    with writing_in(layer, dir_of(path)) as directory:
        try:
            os.mknod(name_of(path), _WHITEOUT, dir_fd=directory.fd)
        except FileExistsError:
            remove_tree(directory.fd, f"/{name_of(path)}")
            os.mknod(name_of(path), _WHITEOUT, dir_fd=directory.fd)


def write_mark(layer: Layer, path: str, content: bytes) -> None:
    write_file(layer, path, content, stat.S_ISUID | 0o600)


def write_file(layer: Layer, path: str, content: bytes, mode: int) -> None:
    draft = f".chio-{os.urandom(8).hex()}"
    with writing_in(layer, dir_of(path)) as directory:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory.fd), "wb") as file:
            file.write(content)
            file.flush()
            os.fchmod(file.fileno(), mode)
        os.rename(draft, name_of(path), src_dir_fd=directory.fd, dst_dir_fd=directory.fd)


def drop(layer: Layer, path: str) -> None:
    """Take out whatever the layer has at and beneath `path`, so that the host's shows again."""
    if (status := layer.in_layer(path)) is None:
        return
    if stat.S_ISDIR(status.st_mode):
        remove_tree(layer.upper, path)
    else:
        with writing_in(layer, dir_of(path)) as directory, suppress(FileNotFoundError):
            os.unlink(name_of(path), dir_fd=directory.fd)


def remove_dir(path: str) -> None:
    """Recursively remove one of our own directories in the state directory."""
    with suppress(FileNotFoundError), Pinned(os.open(os.path.dirname(path), os.O_PATH)) as above:
        remove_tree(above.fd, f"/{os.path.basename(path)}")


def remove_tree(top: int, path: str, before_each: Callable[[str, Pinned], None] | None = None) -> None:
    """Remove a tree regardless of its permissions, and without following symlinks."""
    pending = [(path, False)]
    while pending:
        path, is_empty = pending.pop()
        with (
            suppress(FileNotFoundError),
            Pinned(files.pin_beneath(top, f".{dir_of(path)}/.")) as directory,
            Pinned(files.pin_beneath(directory.fd, name_of(path))) as doomed,
        ):
            mode = doomed.status.st_mode
            if stat.S_ISDIR(mode) and not is_empty:
                if mode & stat.S_IRWXU != stat.S_IRWXU:
                    os.chmod(doomed.path, stat.S_IMODE(mode) | stat.S_IRWXU)
                pending.append((path, True))
                for name, _, kind in host.list_dir(doomed):
                    if before_each or kind == stat.S_IFDIR:
                        pending.append((f"{path}/{name}", False))
                    else:
                        with suppress(FileNotFoundError):
                            os.unlink(name, dir_fd=doomed.fd)
                continue
            if before_each:
                before_each(path, doomed)
            with host.temporary_chmod(directory, stat.S_IRWXU):
                (os.rmdir if is_empty else os.unlink)(name_of(path), dir_fd=directory.fd)
