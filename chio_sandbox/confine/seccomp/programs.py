"""The dispatcher's half of execve: find in the view what is to start, and tell init what it must then find started.

Linux reads the call's path and words again, so nothing here binds the worker. Init's check afterwards does.
"""

import errno
import os
import stat
from collections.abc import Callable, Collection
from contextlib import suppress

from msgspec import Struct

from chio_sandbox.brokers.files.host import Pinned, error
from chio_sandbox.brokers.files.operations.opening import OpenOperations
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.events import Starting
from chio_sandbox.confine.messages import Paused, Resume
from chio_sandbox.confine.seccomp import calls
from chio_sandbox.confine.seccomp.caller import Thread
from chio_sandbox.confine.seccomp.dispatcher import Dispatcher
from chio_sandbox.confine.seccomp.file_calls import AT_SYMLINK_NOFOLLOW
from chio_sandbox.confine.seccomp.interfaces import Caller, Place
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.kernel.calls import Undecided
from chio_sandbox.kernel.paths import ancestors, is_under_any
from chio_sandbox.linux import descriptors, executables, files, seccomp
from chio_sandbox.linux.files import AT_EMPTY_PATH, AT_FDCWD
from chio_sandbox.text import shown

_MAX_SCRIPTS = 5  # each the interpreter of the one before
_FOREIGN = "it refuses any 32-bit program, or one for another processor; use a 64-bit build for this one"
_MAX_NOTES, _MAX_ALIASES = 5, 4096


class _Start(Struct, frozen=True):
    program: str  # these three are as in Resume
    words: list[bytes]
    mapped: list[str]
    is_listed: bool


class Starts:
    def __init__(
        self,
        dispatcher: Dispatcher,
        service: FileService,
        paths: Walker,
        send: Callable[[Resume], None],
        executable: Collection[str],
        standins: str,
    ) -> None:
        """`executable` is what the worker's Landlock domain was made from."""
        self.listed: tuple[Collection[str], Collection[str]] | None = None  # the only programs, and their loaders
        self._standins = standins
        self._aliases: dict[tuple[str, str], str] = {}
        self._dispatcher, self._paths, self._send = dispatcher, paths, send
        self._kernel = service.kernel
        self._opening = OpenOperations(service, paths)
        self._executable = set(map(os.path.realpath, executable))
        self._names = {seccomp.number(call): call for call in ("execve", "execveat")}
        self._found: dict[int, _Start] = {}  # by thread, until its receipt
        self._undecided: list[tuple[Paused, Undecided]] = []
        self._noted: set[str] = set()

    def take(self, paused: Paused) -> Starting | None:
        """A call that can't start anything, as most of a PATH search can't, fails here and has no receipt."""
        call = self._names[paused.call]
        arguments = calls.arguments_for(calls.TRACED[call], paused.arguments)
        try:
            with Thread(paused.thread, call) as caller:
                self._dispatcher.forget_memory(caller.thread, int(caller.status("Tgid")))
                return self._dispatcher.attempt(self._find, caller, arguments)
        except Undecided as waiting:
            self._undecided.append((paused, waiting))
        except OSError as failure:
            self._resume(Resume(paused.thread, failure.errno or errno.EIO))
        return None

    def retry(self) -> list[Starting]:
        """Those that have waited for the user's answer about a file."""
        earlier, self._undecided, found = self._undecided, [], []
        for paused, waiting in earlier:
            if _is_interrupted(paused.thread):
                self._kernel.abandon(waiting.call)
                self._resume(Resume(paused.thread, errno.EINTR))
            elif not waiting.is_ready():
                self._undecided.append((paused, waiting))
            elif start := self.take(paused):
                found.append(start)
        return found

    def answer(self, start: Starting, code: int) -> None:
        if (found := self._found.pop(start.call, None)) is None or code or not found.is_listed:
            self._resume(Resume(start.call, code or errno.EACCES))
            return
        with descriptors.packed(found.words) as words:
            mapped = tuple(map(os.fsencode, found.mapped))
            self._resume(Resume(start.call, 0, os.fsencode(found.program), mapped, fds=(words,)))

    def _resume(self, message: Resume) -> None:
        with suppress(ConnectionError):  # init has gone, and every worker with it
            self._send(message)

    def _find(self, caller: Caller, at: int, path_at: int, flags: int, words_at: int) -> Starting:
        path = caller.string(path_at)
        if flags & ~(AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW):
            raise error(errno.EINVAL)
        if not (path or flags & AT_EMPTY_PATH):
            raise error(errno.ENOENT)
        file = self._paths.find(caller, at, path, follows=not flags & AT_SYMLINK_NOFOLLOW)
        words = caller.strings(words_at)
        found = self._follow(caller, at, path, file, words or [b""])
        cwd = ""
        with suppress(OSError):
            cwd = self._paths.find(caller, AT_FDCWD, "").shown
        real = _on_host(file) if file.kind == "nameless" else file.shown
        self._found[caller.thread] = found
        with descriptors.packed(words) as packed:
            named = map(os.fsencode, (os.path.basename(path or real), real, cwd))
            return Starting(caller.thread, *named, fds=(os.dup(packed),))

    def _follow(self, caller: Caller, at: int, path: str, file: Place, words: list[bytes]) -> _Start:
        """We follow each #! line ourselves, since Linux would look for its interpreter on the host."""
        name, is_listed = os.path.basename(path or file.shown), True
        for depth in range(_MAX_SCRIPTS + 1):
            fd, head = self._open(caller, file)
            is_listed &= self.listed is None or _is_among(file, self.listed[0])
            if not (line := executables.interpreter_words(head)):
                if not executables.is_native(head):  # on ENOEXEC, a shell would read it as a script
                    raise self._refusal(file, _FOREIGN) if head.startswith(b"\x7fELF") else error(errno.ENOEXEC)
                mapped = [self._mappable(caller, file)]
                if (loader_path := executables.loader_of(fd, head)) is not None:
                    mapped.append(self._mappable(caller, loader := self._loader(caller, file, loader_path)))
                    is_listed &= self.listed is None or _is_among(loader, self.listed[1])
                if file.kind == "nameless" or (not depth and _leads_to(mapped[0], caller, at, path)):
                    return _Start(path if depth else "", words, mapped, is_listed)
                return _Start(self._alias(mapped[0], name), words, mapped, is_listed)
            if at != AT_FDCWD and not path.startswith("/"):
                if caller.descriptor_state(at)[1] & os.O_CLOEXEC:  # the interpreter would not find the script
                    raise error(errno.ENOENT)
                path = f"/dev/fd/{at}/{path}".removesuffix("/")
            words = [*map(os.fsencode, (*line, path)), *words[1:]]
            if not (path := line[0]):
                raise error(errno.EACCES)
            file = self._paths.find(caller, at := AT_FDCWD, path)
        raise error(errno.ELOOP)

    def _alias(self, program: str, name: str) -> str:
        """A path to the program that ends in that name. Linux calls the process by it, and `pgrep` looks for that."""
        is_new = name != os.path.basename(program) and (program, name) not in self._aliases
        if is_new and len(self._aliases) < _MAX_ALIASES:
            with suppress(OSError):
                os.makedirs(directory := f"{self._standins}/alias-{len(self._aliases)}", 0o700, exist_ok=True)
                os.symlink(program, f"{directory}/{name}")
                self._aliases[program, name] = f"{directory}/{name}"
        return self._aliases.get((program, name), program)

    def _open(self, caller: Caller, file: Place) -> tuple[int, bytes]:
        """A descriptor and the first bytes, if the worker may execute it."""
        mode = file.pinned.status.st_mode
        if not (stat.S_ISREG(mode) and mode & 0o111):
            raise error(errno.ELOOP if stat.S_ISLNK(mode) else errno.EACCES)
        if not os.access(file.pinned.path, os.R_OK):  # Linux would hide its memory from the dispatcher
            raise self._refusal(file, "this user may not read it; use --backend namespaces")
        if file.resource:
            opened = self._opening.open(file, os.O_RDONLY, executes=True, pinned=file.pinned)
            caller.held.append(fd := opened.fd)
            if opened.withheld:  # Linux would map all of it
                raise error(errno.EACCES)
        else:
            self._paths.require_access(file, os.R_OK | os.X_OK)
            caller.held.append(fd := files.reopen(file.pinned.fd, os.O_RDONLY | os.O_NONBLOCK))
        return fd, os.pread(fd, executables.HEAD_BYTES, 0)

    def _loader(self, caller: Caller, program: Place, path: str) -> Place:
        if not path:
            raise error(errno.ENOEXEC)
        loader = self._paths.find(caller, AT_FDCWD, path)
        if not executables.is_native(self._open(caller, loader)[1]):
            raise error(errno.ELIBBAD)
        if not _leads_to(_on_host(loader), caller, AT_FDCWD, path):
            cause = f"its loader {shown(path)} is elsewhere on the host; start that loader, or use --backend namespaces"
            raise self._refusal(program, cause, errno.ENOENT)
        return loader

    def _mappable(self, caller: Caller, file: Place) -> str:
        """Its path on the host, where the worker itself must be able to open it."""
        on_host = _on_host(file)
        if file.kind != "nameless" and not is_under_any(on_host, self._executable):
            raise self._refusal(file, "it was allowed after the launch; give it with -r at the launch")
        if file.kind != "nameless" and not _is_in_root(caller, file, on_host):
            raise self._refusal(file, "it was replaced or mounted after the launch; start the run again")
        if not os.geteuid() and file.kind != "nameless":  # we may have capabilities, which the worker lacks
            for step, access in ((on_host, os.R_OK | os.X_OK), *((each, os.X_OK) for each in ancestors(on_host))):
                if not _mode_permits(os.stat(f"root{step}", dir_fd=caller.proc), access):
                    raise self._refusal(file, f"only another user may use {shown(step)}; run as that user, or chmod it")
        return on_host

    def _refusal(self, file: Place, cause: str, code: int = errno.EACCES) -> OSError:
        if file.shown not in self._noted and len(self._noted) < _MAX_NOTES:
            self._noted.add(file.shown)
            self._dispatcher.notes.append(f"the seccomp back end could not start {shown(file.shown)}, since {cause}")
        return error(code)


def _is_interrupted(thread: int) -> bool:
    try:
        with Thread(thread, "execve") as caller:
            return caller.is_signalled()
    except OSError as failure:
        return failure.errno == errno.ESRCH


def _is_among(file: Place, listed: Collection[str]) -> bool:
    return file.kind == "read-only" and file.shown in listed


def _on_host(file: Place) -> str:
    return os.readlink(file.pinned.path)


def _is_in_root(caller: Caller, file: Place, on_host: str) -> bool:
    """A sandbox's own root keeps the file that was bound at the launch."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.stat(f"root{on_host}", dir_fd=caller.proc), file.pinned.status)
    return False


def _mode_permits(status: os.stat_result, access: int) -> bool:
    """To root, if it has no capabilities."""
    is_in_group = status.st_gid in (os.getegid(), *os.getgroups())
    return status.st_mode >> (6 if not status.st_uid else 3 if is_in_group else 0) & access == access


def _leads_to(on_host: str, caller: Caller, at: int, path: str) -> bool:
    """Whether Linux finds that very file by the worker's own path, so that the call can stay as it is."""
    if ".." in path.split("/"):  # the answer would tell which directories the host has
        return False
    with suppress(OSError), Pinned(os.open("root", os.O_PATH, dir_fd=caller.proc)) as root:
        if not path.startswith("/"):
            start = os.readlink("cwd" if at == AT_FDCWD else f"fd/{at}", dir_fd=caller.proc)
            path = f"{start}/{path}" if path else start
        with Pinned(files.pin_in_root(root.fd, path)) as found:
            return files.path_of(found.fd) == on_host
    return False
