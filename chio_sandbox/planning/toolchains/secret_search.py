"""Searching a toolchain, at every depth, for what its user added and a worker must not read.

Findings are cached in the state directory under each entry's change time. So a later start asks only for the
status of the directories and of the few files that were read.
"""

import marshal
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from hashlib import sha256
from typing import Any, TypeVar

from chio_sandbox.guards import secrets
from chio_sandbox.hostfs.host_files import paths_in, start_of
from chio_sandbox.kernel import paths
from chio_sandbox.planning.toolchains import activation

# Only installers write in these, and the packages there ship test keys.
_INSTALLED = """
    node_modules gems __pycache__ include man doc locale terminfo zoneinfo cmake rustlib
""".split()  # noqa: SIM905
_HISTORIES = (".git", ".hg", ".svn", ".jj")
_SITES = ("site-packages", "dist-packages")
_PYTHONS = ("python2.", "python3.", "pypy3")
_RUN_BY_PYTHON = (".pth", "sitecustomize.py", "usercustomize.py")
_SHELL_SCRIPTS = (".sh", ".bash", ".zsh", ".fish", ".csh")
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".xml")
_MAX_SETTINGS_BYTES = 1 << 16
# A second change within one tick of the file system's clock would leave the change time as it is.
_SETTLED_NS = 2 * 10**9

_Finding = TypeVar("_Finding")
# The names that are left out, those whose content decides, and the directories to search next.
_Listing = tuple[list[str], list[str], list[str]]


class SecretScanner:
    def __init__(self, state_directory: str, skipped: Collection[str]) -> None:
        """The worker doesn't get the directories in `skipped` as part of a toolchain."""
        self.absent: set[str] = set()
        self.stand_ins: dict[str, str] = {}  # harmless text for those of `absent` that a tool can't do without
        self._state_directory = state_directory
        self._skipped = skipped
        guard = [path for path in paths_in(os.path.dirname(secrets.__file__)) if "/guards/secret" in path]
        judges = (__file__, activation.__file__, *guard)
        self._rules = [
            os.stat(file).st_ctime_ns for file in judges
        ]  # cached findings hold only until one of these changes

    def scan(self, top: str, is_source: bool = False) -> None:
        """`top` is the real path of a directory or a program. `is_source` is for part of somebody's project."""
        cached = _ScanCache(self._state_directory, f"{top}\0{is_source}", self._rules)
        pending = [top] if os.path.isdir(top) else []
        if not pending and cached.finding(top, _holds_secret):
            self.absent.add(top)
        while pending:
            directory = pending.pop()
            listing = cached.finding(directory, lambda path: _listing(path, path == top, is_source))
            if listing is None:  # its files may still open by name
                self.absent.add(directory)
                continue
            absent, suspects, directories = listing
            for name in absent:
                self._leave_out(f"{directory}/{name}")
            for name in suspects:
                if cached.finding(path := f"{directory}/{name}", _holds_secret) is not False:
                    self._leave_out(path)
            pending += [path for name in directories if (path := f"{directory}/{name}") not in self._skipped]
        cached.save()

    def _leave_out(self, path: str) -> None:
        self.absent.add(path)
        if (text := activation.stand_in(path)) is not None:
            self.stand_ins[path] = text


class _ScanCache:
    def __init__(self, state_directory: str, subject: str, rules: list[int]) -> None:
        self._state_directory, self._rules = state_directory, rules
        self._file = f"{state_directory}/sifted/{sha256(os.fsencode(subject)).hexdigest()[:24]}"
        self._settled = time.time_ns() - _SETTLED_NS
        self._earlier: dict[str, tuple[int, Any]] = {}
        self._present: dict[str, tuple[int, Any]] = {}
        with suppress(OSError, EOFError, ValueError, TypeError), open(self._file, "rb") as file:
            checksum, content = file.read(32), file.read()
            if sha256(content).digest() == checksum:
                judged_by, findings = marshal.loads(content)
                self._earlier = findings if judged_by == rules else {}

    def finding(self, path: str, look: Callable[[str], _Finding]) -> _Finding | None:
        """None if it can't be looked at."""
        try:
            changed = os.lstat(path).st_ctime_ns
            if (note := self._earlier.get(path)) is None or note[0] != changed:
                note = changed, look(path)
        except OSError:
            return None
        if changed < self._settled:
            self._present[path] = note
        finding: _Finding = note[1]
        return finding

    def save(self) -> None:
        """It only saves time, so it may fail. A state directory is not made for it."""
        if self._present != self._earlier and os.path.exists(f"{self._state_directory}/state.db"):
            content, draft = marshal.dumps((self._rules, self._present)), f"{self._file}.{os.getpid()}"
            with suppress(OSError):
                os.makedirs(os.path.dirname(draft), mode=0o700, exist_ok=True)
                with open(draft, "wb") as file:
                    file.write(sha256(content).digest() + content)
                os.rename(draft, self._file)
            with suppress(OSError):
                os.unlink(draft)


def _listing(directory: str, is_top: bool, is_source: bool) -> _Listing:
    with os.scandir(directory) as listed:
        entries = {entry.name: entry for entry in listed}
    above, own_name = paths.split(directory)
    if own_name.startswith(_PYTHONS) and paths.split(above)[1].startswith("lib"):
        return [], [name for name in entries if name.endswith(_RUN_BY_PYTHON)], [n for n in entries if n in _SITES]
    has_programs = not is_source and (own_name in ("bin", "sbin") or is_top) and not _is_conda(above)
    absent, suspects, directories = activation.left_out(directory, entries), [], []
    for name, entry in entries.items():
        if name in absent or (is_source and name.endswith(".py")):
            continue
        if name in _HISTORIES or (secrets.has_secret_name(entry.path) and not _is_package(entry)):
            absent.append(name)
        elif entry.is_dir(follow_symlinks=False):
            is_installed = name == "__pycache__" if is_source else name in _INSTALLED or own_name in _SITES
            directories += [] if is_installed or _is_gos_own(directory, name) else [name]
        elif entry.is_file(follow_symlinks=False) and (
            name.endswith((*_RUN_BY_PYTHON, *_SHELL_SCRIPTS))
            or secrets.may_hold_secret(entry.path)
            or activation.is_suspect(entry.path)
            or ((has_programs or name.endswith(_SETTINGS)) and entry.stat().st_size <= _MAX_SETTINGS_BYTES)
        ):
            suspects.append(name)
    return absent, suspects, directories


def _holds_secret(path: str) -> bool:
    from chio_sandbox.guards import secret_text  # most starts find every answer cached

    if (verdict := activation.verdict(path)) is not None:
        return verdict
    content = os.fsencode(start_of(path))
    if secrets.may_hold_secret(path):
        return secret_text.holds_credential(content)
    if content.startswith(b"\x7fELF"):
        return False
    # Code is full of `token = next_word()`. What a script exports is a setting, so there a plain word counts.
    exported = [line for line in content.splitlines() if line.startswith(b"export ") and b"$" not in line]
    return secret_text.holds_credential(content, surely=True) or secret_text.holds_credential(b"\n".join(exported))


def _is_conda(prefix: str) -> bool:
    """Its hundreds of programs all come from packages."""
    return os.path.isdir(f"{prefix}/conda-meta")


def _is_package(entry: os.DirEntry[str]) -> bool:
    """Code about credentials, or an environment that is called .env."""
    return any(os.path.exists(f"{entry.path}/{sign}") for sign in ("__init__.py", "bin"))


def _is_gos_own(directory: str, name: str) -> bool:
    return name in ("src", "test", "pkg") and os.path.isdir(f"{directory}/pkg/tool")
