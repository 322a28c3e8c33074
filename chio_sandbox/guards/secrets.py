"""The `secrets` guard: credentials that lie in the workspace can't be read or changed."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Protocol

from chio_sandbox.guards.git.pointers import Made
from chio_sandbox.guards.packages import is_in_package
from chio_sandbox.guards.secret_names import CODE, HOLDERS, Suspicion, suspicion_of
from chio_sandbox.guards.swept_paths import SweptPaths
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Files, Guard, Touch, has_second_name
from chio_sandbox.kernel.tokens.rights import Rights

NAME = "secrets"
REASON = "it looks like a credential, and git does not track this content"
SMALL = 64 << 10  # a larger file with a common name is data, and not settings

# CA bundles hold no private key, and uv hard-links them from its cache, which may be in the workspace.
_BUNDLES = ("/cacert.pem", "/cacerts.pem", "/ca-bundle.pem", "/roots.pem")
_PUBLIC_CONTENT = rb"\s*-----BEGIN (CERTIFICATE|(RSA |PGP )?PUBLIC KEY)"
# Comments and then an assignment, as in a .env, or else one word, as in a key file.
_LIKE_A_SECRET = rb"(\xef\xbb\xbf)?(\s|#.*+)*+((export +)?[\w.]++ ?=|\S{16,}+\s*\Z)"
_MARK = b"secrets\0"  # sets these notes apart from others about the same path
_MADE_A_LINK = b"a link with a telling name"
_MAX_REMEMBERED = 1000  # in one run
_ENTRIES_A_LOOK, _BYTES_AN_ENTRY = 5, 25  # how much of the search takes about as long as looking into a file


class SecondNames(Protocol):
    """The files that are reachable under a suspect name, through a hard link or a symlink."""

    is_complete: bool

    def advance(self, entries: int) -> None: ...

    def complete(self) -> str | None:
        """Search the rest of the workspace. Returns a directory that could not be searched, if there is one."""

    def suspicion_of(self, path: str) -> Suspicion: ...

    def reached_by(self, link: str) -> Collection[str]: ...


class SecretsGuard(Guard):
    """`opened` holds the files that the user has granted one by one."""

    name = NAME

    def __init__(self, second_names: SecondNames, memory: Made, opened: Rights) -> None:
        self._second_names = second_names
        self._memory = memory
        self._opened = opened
        self._written = SweptPaths()
        # An earlier worker's link may lead to a file that wouldn't trigger the search, so always search.
        self._always_searches = not second_names.is_complete and memory.has(paths.WORKSPACE, _MADE_A_LINK)

    def objection(self, touch: Touch, files: Files) -> str | None:
        path, second_names = touch.path, self._second_names
        is_listing = touch.kind == "folder" and touch.action is Action.READ
        if is_listing or not paths.is_under(path, paths.WORKSPACE):
            return None
        shut = None if second_names.is_complete else self._search_for(touch, files)
        if (
            second_names.reached_by(path)
            and touch.action in (Action.REMOVE, Action.PLACE)
            and self._protects(path, files)
        ):
            return "what this symlink leads to is protected only as long as it does"
        if not (suspicion := self._suspicion_of(path)) and not shut and touch.kind != "link":
            return None
        is_opened = touch.access in self._opened.get(path, ())
        is_holder = touch.kind == "link" and path.lower().endswith(HOLDERS) and not is_in_package(path)
        is_single = is_holder or (suspicion >= Suspicion.KEYS and not path.endswith(_BUNDLES))
        if is_single and _leaves_a_way_in(touch, files, suspicion or Suspicion.KEYS):
            return "a credential that is put there later could be read by another name"
        if suspicion and not is_opened and self._is_secret(path, suspicion, files):
            # Builds leave keys in their output, as Next.js does, and must be able to clean it.
            is_cleaning = touch.action is Action.REMOVE and not touch.moved and suspicion is Suspicion.SETTINGS
            if not is_cleaning or files.is_in_history(path):  # git's copy is hidden only while the file is there
                return REASON
        if shut and not is_opened and self._is_secret(path, Suspicion.SECRET, files):
            return f"a secret's name in {shut} may lead to it; let that directory be searched, with chmod u+rx"
        if suspicion and touch.access == "write":
            if not (touch.source or touch.moved):  # a rename's new names don't exist yet
                self._written.sweep(files.kind)
            self._written.add(path)
            is_linking = (touch.action is Action.PLACE and touch.kind == "link") or has_second_name(touch, files)
            if is_linking and Suspicion.SETTINGS < suspicion < Suspicion.KEYS:
                self._memory.note(paths.WORKSPACE, _MADE_A_LINK)
        return None

    def refused_among(self, suspects: Iterable[str], files: Files) -> Iterator[str]:
        for path in suspects:
            with suppress(OSError):  # too large, or unreadable
                is_ours = paths.is_under(path, paths.WORKSPACE) and "read" not in self._opened.get(path, ())
                if is_ours and self._is_secret(path, self._suspicion_of(path), files):
                    yield path

    def conclude(self, files: Files) -> Iterable[str]:
        """Remember what the worker wrote, unless it was given a secret that it may have copied there."""
        room = 0 if any(map(self._suspicion_of, self._opened)) else _MAX_REMEMBERED
        for path in sorted(self._written, key=self._suspicion_of, reverse=True):
            with suppress(OSError):  # then the next run refuses the file, which is safe
                is_own = room and files.kind(path) == "file" and files.is_own(path)
                content = _secret_in(path, self._suspicion_of(path), files) if is_own else None
                if content is not None and files.is_own(path):  # asked again, as the host may edit it just now
                    self._memory.note(paths.WORKSPACE, _MARK + content)
                    room -= 1
        return ()

    def _search_for(self, touch: Touch, files: Files) -> str | None:
        """Complete the search if the touch justifies that, and return any directory that could not be searched."""
        search = self._second_names
        if self._always_searches:
            search.complete()
        return search.complete() if _may_be_linked(touch, files, search) else None

    def _suspicion_of(self, path: str) -> Suspicion:
        return max(_by_own_name(path), self._second_names.suspicion_of(path))

    def _protects(self, link: str, files: Files) -> bool:
        """Whether, without this symlink, the next run could read a file that this one can't."""
        return any(
            self._is_secret(target, self._suspicion_of(target), files)
            and not self._is_secret(target, _by_own_name(target), files)
            for target in self._second_names.reached_by(link)
        )

    def _is_secret(self, path: str, suspicion: Suspicion, files: Files) -> bool:
        if not suspicion or files.kind(path) != "file" or files.is_own(path):
            return False
        if (content := _secret_in(path, suspicion, files)) is None:
            return False
        if self._memory.has(paths.WORKSPACE, _MARK + content) or files.is_tracked(path):
            return False
        # An edit to a tracked file gives nothing away unless it adds a credential.
        return suspicion is Suspicion.SECRET or bool(
            _credentials(content, suspicion) - _credentials(files.tracked_content(path), suspicion)
        )


def _by_own_name(path: str) -> Suspicion:
    suspicion = suspicion_of(path)
    return Suspicion.NONE if suspicion and is_in_package(path) else suspicion


def _secret_in(path: str, suspicion: Suspicion, files: Files) -> bytes | None:
    """The file's content if that would be a secret, whoever wrote it."""
    content = files.piece(path, 0, SMALL + 1) if suspicion is Suspicion.SETTINGS else files.content(path)
    if suspicion is Suspicion.SETTINGS and len(content) > SMALL:
        return None
    if suspicion is Suspicion.SECRET and not re.match(_PUBLIC_CONTENT, content):
        return content
    return content if _credentials(content, suspicion) else None


def _credentials(content: bytes, suspicion: Suspicion) -> set[bytes]:
    from chio_sandbox.guards.secret_text import credentials_in, random_values_in

    found = set(credentials_in(content, surely=suspicion is Suspicion.SETTINGS))
    return found.union(random_values_in(content)) if suspicion is Suspicion.VAULT else found


def _may_be_linked(touch: Touch, files: Files, search: SecondNames) -> bool:
    """Whether the touch justifies searching a large workspace for hard links and symlinks."""
    path = touch.path
    is_code, may_take_the_name = path.rpartition(".")[2] in CODE, touch.action is Action.REMOVE or touch.source
    if (is_code and not may_take_the_name) or "/.git/" in path or is_in_package(path):
        return False
    search.advance(_ENTRIES_A_LOOK)  # these looks end with the search, so in all they cost about what it does
    if is_code:  # a symlink may have any name, and the search can't find one that has gone
        return files.kind(path) == "link"
    if touch.kind is None:
        with suppress(OSError):  # most are regular files, so don't ask first what it is
            return _looks_like_a_secret(path, files, search)
    kind = files.kind(path)
    if "link" in (kind, touch.kind):
        return touch.access == "write"
    try:
        return kind == "file" and _looks_like_a_secret(path, files, search)
    except PermissionError:
        return True  # the worker may be about to change its mode


def _looks_like_a_secret(path: str, files: Files, search: SecondNames) -> bool:
    from chio_sandbox.guards.secret_text import holds_credential

    content = files.piece(path, 0, SMALL + 1)
    is_text = len(content) <= SMALL and b"\0" not in content
    search.advance(len(content) // _BYTES_AN_ENTRY if is_text else 0)
    if search.is_complete or not is_text:
        return False
    return bool(re.match(_LIKE_A_SECRET, content) or holds_credential(content)) and not files.is_own(path)


def _leaves_a_way_in(touch: Touch, files: Files, suspicion: Suspicion) -> bool:
    """Whether a link would alias a secret's name. A symlink to such a name here or in an ancestor is fine."""
    if touch.action is Action.PLACE and touch.kind == "link":
        text = (touch.content or files.content(touch.source or touch.path)).decode(errors="replace")
        target = "/" + re.sub(r"\A(\.\.?/)+", "", text)
        return target.count("/") > 1 or suspicion_of(target) < suspicion
    return touch.kind in (None, "file") and has_second_name(touch, files)


def has_secret_name(path: str) -> bool:
    return suspicion_of(path) is Suspicion.SECRET


def may_hold_secret(path: str) -> bool:
    """Whether people keep credentials under this name, so that its content decides."""
    return Suspicion.SETTINGS < suspicion_of(path) < Suspicion.SECRET
