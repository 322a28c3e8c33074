"""Writing a run's log where --receipts asks."""

import os
import shutil
import stat
from contextlib import suppress

from chio_sandbox.brokers.files.view import View
from chio_sandbox.kernel.errors import InputError
from chio_sandbox.supervisor.links import trace


class LogCopy:
    """Checked before the run and written after it. The folder is held open in between, and the name is
    replaced rather than opened, so that no link a worker leaves there can lead the copy elsewhere."""

    def __init__(self, asked: str, view: View) -> None:
        self._asked = asked
        self._stream: int | None = None
        path = os.path.join(os.getcwd(), asked)
        route = trace(path)
        if any(map(view.name_of, route.hops)):
            raise InputError(f"--receipts {asked}: a worker could have made a link on that path; give the real path")
        if os.path.isdir(path) or asked.endswith("/"):
            raise InputError(f"--receipts {asked}: that is a folder; name a file")
        folder, self._name = os.path.split(route.real)
        try:
            is_stream = any(hop.startswith("/proc/") for hop in route.hops) or (
                os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)
            )
            if is_stream and not view.name_of(path):  # such as /dev/stdout
                self._stream = os.open(path, os.O_WRONLY | os.O_APPEND)
                return
            self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            raise self._failure(error.strerror) from None
        if not os.access(folder, os.W_OK):
            raise self._failure("the folder is not writable")

    def write(self, log: str) -> None:
        try:
            if self._stream is not None:
                _copy(log, self._stream)
            else:
                self._replace(log)
        except OSError as error:
            raise self._failure(f"{error.strerror}; the log itself is {log}") from None

    def _replace(self, log: str) -> None:
        draft = f".chio-{os.urandom(8).hex()}"
        try:
            _copy(log, os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=self._folder))
            os.rename(draft, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        finally:
            with suppress(OSError):
                os.unlink(draft, dir_fd=self._folder)

    def _failure(self, why: str | None) -> InputError:
        return InputError(f"--receipts {self._asked}: can't write there ({why}); choose another path")


def _copy(log: str, fd: int) -> None:
    with open(fd, "wb") as target, open(log, "rb") as source:
        shutil.copyfileobj(source, target)
