"""The state folder: where it is, and what lies where in it."""

import os
import re
import stat
from collections.abc import Mapping
from hashlib import sha256

from chio_sandbox.kernel.errors import InputError, StateError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")


class StateFolder:
    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)
        self.database = f"{self.path}/state.db"
        self.kernel_key = f"{self.path}/keys/kernel.json"
        self.changes = f"{self.path}/changes"
        self.logs = f"{self.path}/runs"

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> "StateFolder":
        return cls(environ.get("CHIO_HOME") or usual_folder(environ))

    def agent_key(self, agent: str) -> str:
        """A sub-worker's name is its coordinator's, "+" and its own. No option takes such a name."""
        return f"{self.path}/keys/agents/{'+'.join(map(checked_name, agent.split('+')))}.json"

    def log(self, run: str) -> str:
        return f"{self.logs}/{run}.jsonl"

    def report(self, run: str) -> str:
        return f"{self.path}/reports/{run}.html"

    def export(self, name: str) -> str:
        """It outlives its runs, since it may be their archive."""
        return f"{self.path}/exports/{name}"

    def kept_home(self, workspace: str, name: str) -> str:
        return f"{self.path}/homes/{sha256(os.fsencode(workspace)).hexdigest()[:24]}/{name}"

    def has_logs(self) -> bool:
        try:
            with os.scandir(self.logs) as entries:
                return any(entry.name.endswith(".jsonl") for entry in entries)
        except OSError as error:
            raise StateError(f"{self.logs}: can't list the logs ({error.strerror}); check its permissions") from None

    def create(self) -> None:
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            status = os.stat(self.path)
            if status.st_uid != os.geteuid():
                raise StateError(f"{self.path} belongs to another user; set CHIO_HOME to a folder of your own")
            if status.st_mode & 0o077:
                self._make_private(status.st_mode)
            for folder in (self.logs, f"{self.path}/keys", f"{self.path}/keys/agents"):
                os.makedirs(folder, mode=0o700, exist_ok=True)
        except OSError as error:
            raise StateError(
                f"{self.path}: can't use it as the state folder ({error.strerror}); "
                "set CHIO_HOME to a folder that you can write"
            ) from None

    def _make_private(self, mode: int) -> None:
        """Closing a folder that has other uses, such as /tmp or a home, would lock its users out."""
        names = set(os.listdir(self.path)) - {"lost+found"}
        if mode & stat.S_ISVTX or not (names <= {"keys", "runs"} or "state.db" in names):
            raise StateError(
                f"{self.path} is shared or holds other files, and the state folder must be private; "
                "set CHIO_HOME to a new folder"
            )
        os.chmod(self.path, 0o700)


def usual_folder(environ: Mapping[str, str]) -> str:
    return f"{xdg_folder(environ, 'STATE', '.local/state')}/chio"


def xdg_folder(environ: Mapping[str, str], kind: str, default: str) -> str:
    """The XDG specification has relative values ignored."""
    value = environ.get(f"XDG_{kind}_HOME", "")
    return value if os.path.isabs(value) else os.path.join(home_folder(environ), default)


def home_folder(environ: Mapping[str, str]) -> str:
    home = environ.get("HOME", "")
    if os.path.isabs(home):
        return os.path.normpath(home)
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_dir
    except KeyError:
        raise InputError("HOME is not set and this user has no home folder; set HOME") from None


def checked_name(name: str) -> str:
    """Names of agents and kept homes become file names."""
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} is not a usable name; use up to 64 letters, digits, dots, dashes or underscores")
    return name
