"""The files in /etc and /sys that say nothing private, and so are shown to every worker.

Each is judged when a worker first asks for it, and the worker gets the very bytes that were judged.
"""

import os
import stat
from contextlib import suppress
from functools import cached_property
from hashlib import md5

from chio_sandbox.brokers.files.view import ViewEntry
from chio_sandbox.guards import secret_text, secrets
from chio_sandbox.hostfs import dpkg
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import globs, paths
from chio_sandbox.linux import files
from chio_sandbox.planning import private_text
from chio_sandbox.planning.plan import Plan

# The processors and their memory. The rest of /sys has serial numbers, addresses and controls.
_HARDWARE = (
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/kernel/address_bits",
    "/sys/kernel/cpu_byteorder",
    "/sys/kernel/mm/hugepages",
    "/sys/kernel/mm/transparent_hugepage",
)
_NEVER = (
    "/etc/profile",  # it would reset a login shell's PATH
    "/sys/devices/system/cpu/vulnerabilities",
)
# Debian's sections for interpreters and their libraries, which can't run without their settings.
_LANGUAGES = ("gnu-r", "haskell", "interpreters", "lisp", "ocaml", "perl", "php", "python", "ruby")
_MAX_BYTES = 1 << 20
_OPEN_DIR = stat.S_IROTH | stat.S_IXOTH


class PublicFiles:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._found: dict[str, ViewEntry | None] = {"/etc": ViewEntry(), "/sys": ViewEntry()}

    def entry(self, path: str) -> ViewEntry | None:
        """Only what exists is remembered, so a worker can't make this grow."""
        if path not in self._found and paths.is_under_any(path, ("/etc", "/sys")) and os.path.lexists(path):
            self._found[path] = None  # meanwhile, for a symlink that leads back here
            with suppress(OSError):
                self._found[path] = self._judge(path)
        return self._found.get(path)

    def _judge(self, path: str) -> ViewEntry | None:
        if path in _NEVER or self.entry(paths.split(path)[0]) is None or self._is_hidden(path):
            return None
        is_hardware = any(paths.overlap(path, part) for part in _HARDWARE)
        if path.startswith("/sys/") and not is_hardware:
            return None
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            return ViewEntry("link", os.fsencode(os.readlink(path))) if self._is_shown(trace(path).real) else None
        if stat.S_ISDIR(mode):
            is_wanted = is_hardware or path in self._packaged_dirs or self._is_in_language_dir(path)
            return ViewEntry(on_demand=True) if is_wanted and mode & _OPEN_DIR == _OPEN_DIR else None
        if not (is_hardware or path in self._owners or self._is_in_language_dir(path)):
            return None
        content = _read_as_anyone(path)
        if content is None or not (is_hardware or self._is_public(path, content)):
            return None
        return ViewEntry("file", content, is_program=bool(mode & stat.S_IXOTH))

    def _is_public(self, path: str, content: bytes) -> bool:
        owner = self._owners.get(path)
        if secrets.has_secret_name(path):
            return False
        if owner and owner.md5 == md5(content, usedforsecurity=False).hexdigest():
            return not secret_text.holds_credential(content, surely=True)  # a company's own package may ship one
        if owner and owner.section not in _LANGUAGES:
            return False
        return not (private_text.may_hold_login(content) or private_text.names_this_host(content))

    def _is_shown(self, real: str) -> bool:
        return (self._plan.runtime.covers(real) and os.path.exists(real)) or self.entry(real) is not None

    def _is_in_language_dir(self, path: str) -> bool:
        return paths.is_under_any(path, self._language_dirs)

    def _is_hidden(self, path: str) -> bool:
        """No guard is asked about these files, so what a rule or a grant has a say in must not be among them."""
        return any(globs.matches_start(pattern, globs.segments(path)) for pattern in self._ruled) or paths.is_under_any(
            path, self._set_apart
        )

    @cached_property
    def _set_apart(self) -> set[str]:
        plan = self._plan
        hidden = (path for path in plan.hidden if path != "/sys")
        return {*hidden, *plan.spec.settings_files, *(resource.host for resource in plan.view.resources)}

    @cached_property
    def _ruled(self) -> list[globs.Pattern]:
        view, patterns = self._plan.view, []
        for path in self._plan.spec.read_denied:
            fixed = globs.fixed_dir(path) if globs.is_pattern(path) else path
            real = trace(view.host_path_of(fixed)).real
            patterns += [view.host_path_of(path), paths.rebase(path, fixed.rstrip("/"), real)]
        return [globs.compiled(pattern) for pattern in patterns]

    @cached_property
    def _owners(self) -> dict[str, dpkg.OwningPackage]:
        return dpkg.owners()

    @cached_property
    def _packaged_dirs(self) -> set[str]:
        return paths.with_ancestors(paths.split(path)[0] for path in self._owners)

    @cached_property
    def _language_dirs(self) -> set[str]:
        """Such as /etc/php, and not /etc/cron.d, in which PHP has a file too."""
        tops = ((path.split("/")[2], owner) for path, owner in self._owners.items() if owner.section in _LANGUAGES)
        return {f"/etc/{name}" for name, owner in tops if owner.package.startswith(name.lower())}


def _read_as_anyone(path: str) -> bytes | None:
    """By the mode, since root's supervisor can read everything."""
    with files.closing(files.pin_exact(path)) as pinned:
        mode = os.fstat(pinned).st_mode
        if not (stat.S_ISREG(mode) and mode & stat.S_IROTH):
            return None
        with open(files.reopen(pinned, os.O_RDONLY), "rb") as file:
            content = file.read(_MAX_BYTES + 1)
        return content if len(content) <= _MAX_BYTES else None
