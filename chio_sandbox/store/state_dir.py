"""The state directory: where it is, and what lies where in it."""

import os
import re
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256

from msgspec import Struct

from chio_sandbox.errors import InputError, StateError

_TIDY_SECONDS = 86400


class Past(Struct, frozen=True):
    """Host paths of earlier runs."""

    workspaces: frozenset[str]
    writable: frozenset[str]  # a symlink under one may be a worker's, whichever workspace a later run has
    written: dict[str, tuple[int, int]] = {}  # for each of those, when its first and last run began, in nanoseconds


class StateDir:
    def __init__(self, path: str) -> None:
        if path.startswith("$"):
            raise InputError(f"the state directory {path}: its variable was not expanded", "give the full path")
        self.path = os.path.realpath(expanded(path, os.environ))
        self.database = f"{self.path}/state.db"
        self.kernel_key = f"{self.path}/keys/kernel.json"
        self.changes = f"{self.path}/changes"
        self.live = f"{self.path}/live"  # a socket for each live run
        self.logs = f"{self.path}/runs"

    @classmethod
    def from_environment(cls, environ: Mapping[str, str]) -> "StateDir":
        return cls(chosen_dir(environ))

    def agent_key(self, agent: str) -> str:
        """A sub-worker's name is its coordinator's, "+" and its own. No option takes such a name."""
        return f"{self.path}/keys/agents/{'+'.join(map(checked_name, agent.split('+')))}.json"

    def log(self, run: str) -> str:
        return f"{self.logs}/{run}.jsonl"

    def length(self, run: str) -> str:
        return f"{self.path}/lengths/{run}"

    def commands(self, run: str) -> str:
        return f"{self.path}/commands/{run}.jsonl"

    def stored_bytes(self, run: str) -> int:
        """What counts towards `limits.log`."""
        total = 0
        for path in (self.log(run), self.commands(run)):
            with suppress(OSError):
                total += os.stat(path).st_size
        return total

    def resumable(self, run: str, part: str = "json") -> str:
        """Its options ("json"), its successor's ("next"), or the note that its fork had no changes ("unkept")."""
        return f"{self.path}/resume/{run}.{part}"

    def report(self, run: str) -> str:
        return f"{self.path}/reports/{run}.html"

    def export(self, name: str) -> str:
        """The path of an export. It outlives its runs, since it may be their archive."""
        return f"{self.path}/exports/{name}"

    def kept_home(self, workspace: str, name: str) -> str:
        return f"{self.path}/homes/{sha256(os.fsencode(workspace)).hexdigest()[:24]}/{name}"

    def has_logs(self) -> bool:
        try:
            with os.scandir(self.logs) as entries:
                return any(entry.name.endswith(".jsonl") for entry in entries)
        except OSError as error:
            raise StateError(f"{self.logs}: can't list the logs ({error.strerror})", "check its permissions") from None

    def create(self) -> None:
        try:
            os.makedirs(self.path, mode=0o700, exist_ok=True)
            status = os.stat(self.path)
            if status.st_uid != os.geteuid():
                raise StateError(f"{self.path} belongs to another user", "set CHIO_HOME to a directory of your own")
            if os.path.lexists(f"{self.path}/.git") and not os.path.lexists(self.database):
                raise StateError(
                    f"{self.path} is a git work tree, and can't hold keys", "set CHIO_HOME to a new directory"
                )
            if status.st_mode & 0o077:
                self._make_private(status.st_mode)
            for directory in (self.logs, f"{self.path}/keys", f"{self.path}/keys/agents"):
                os.makedirs(directory, mode=0o700, exist_ok=True)
        except OSError as error:
            raise StateError(
                f"{self.path}: can't use it as the state directory ({error.strerror})",
                "set CHIO_HOME to a directory that you can write",
            ) from None
        for directory in (self.path, f"{self.path}/keys"):  # the first may have a .gitignore of the user's
            _keep_from_git(directory)

    def _make_private(self, mode: int) -> None:
        """Set mode 0700, unless the directory has other uses, such as /tmp or a home, whose users need access."""
        names = set(os.listdir(self.path)) - {"lost+found"}
        if mode & stat.S_ISVTX or not (names <= {"keys", "runs", ".gitignore"} or "state.db" in names):
            raise StateError(
                f"{self.path} is shared or holds other files, and the state directory must be private",
                "set CHIO_HOME to a new directory",
            )
        os.chmod(self.path, 0o700)


def _keep_from_git(directory: str) -> None:
    """Write a .gitignore, as the directory may be in a work tree. Ignore errors: a full disk must not stop `gc`."""
    with suppress(OSError):
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(f"{directory}/.gitignore", flags, 0o600), "wb") as file:
            if not os.fstat(file.fileno()).st_size and not os.path.lexists(f"{directory}/.git"):
                file.write(b"*\n")


def chosen_dir(environ: Mapping[str, str]) -> str:
    """The state directory, with symlinks unresolved. A relative path is refused, as it would scatter keys."""
    if not (asked := environ.get("CHIO_HOME")):
        return usual_dir(environ)
    path = expanded(asked, environ)
    if not os.path.isabs(path) and (variable := re.match(r"\$\{?\w+\}?|%\w+%", path)):
        raise InputError(
            f"CHIO_HOME={asked}: {variable[0]} was not expanded", "give the full path, or start it with ~/"
        )
    if not os.path.isabs(path):
        cure = "start it with / or ~/" if path.startswith("~") else f'give the full path, as in CHIO_HOME="$PWD/{path}"'
        raise InputError(f"CHIO_HOME={asked}: a relative path names another directory wherever you go", cure)
    return path


def expanded(path: str, environ: Mapping[str, str]) -> str:
    """A shell leaves a ~ alone in quotes and after "--option=", as do .env files and CI settings."""
    return home_dir(environ) + path[1:] if path.partition("/")[0] == "~" else os.path.expanduser(path)


def usual_dir(environ: Mapping[str, str]) -> str:
    return f"{xdg_dir(environ, 'STATE', '.local/state')}/chio"


def xdg_dir(environ: Mapping[str, str], kind: str, default: str) -> str:
    """The XDG specification has relative values ignored."""
    value = environ.get(f"XDG_{kind}_HOME", "")
    return value if os.path.isabs(value) else os.path.join(home_dir(environ), default)


def home_dir(environ: Mapping[str, str]) -> str:
    home = environ.get("HOME", "")
    if os.path.isabs(home):
        return os.path.normpath(home)
    import pwd

    try:
        return pwd.getpwuid(os.geteuid()).pw_dir
    except KeyError:
        raise InputError("HOME is not set and this user has no home directory", "set HOME") from None


def checked_name(name: str) -> str:
    """Names of agents and kept homes become file names."""
    if not (len(name) <= 64 and name.isascii() and name[:1].isalnum() and all(c.isalnum() or c in "._-" for c in name)):
        raise InputError(f"{name!r} is not a usable name", "use up to 64 letters, digits, dots, dashes or underscores")
    return name


def take_turn_to_tidy(state: StateDir) -> bool:
    """Whether it is this run's turn, which comes about once a day. Other runs pay one stat."""
    stamp = f"{state.path}/tidied"
    with suppress(OSError):
        try:
            if abs(time.time() - os.stat(stamp).st_mtime) >= _TIDY_SECONDS:
                os.utime(stamp)
                return True
        except FileNotFoundError:
            os.close(os.open(stamp, os.O_WRONLY | os.O_CREAT, 0o600))
    return False


def user_settings_file(environ: Mapping[str, str]) -> str:
    return f"{xdg_dir(environ, 'CONFIG', '.config')}/chio/config.toml"
