"""Which changed files git ignores, by the rules that the project had. Rules that a worker wrote hide nothing."""

import os
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.source import Source
from chio_sandbox.changes.versions import Version, dirs_above
from chio_sandbox.hostfs import git_repository, git_settings, host_files
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.globs import matches_whole
from chio_sandbox.store.state_dir import home_dir

_TOKEN = re.compile(r"\\(.)|(\*+)|(\?)|\[([!^]?)(\]?(?:\[:\w+:\]|\\.|[^]\\])*)\]|([^[\\])", re.DOTALL)
_MEMBER = re.compile(r"\[:(\w+):\]|(\\?.)(?:-(\\?.))?", re.DOTALL)
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


class _Rule(NamedTuple):
    directory: str  # the host path that it starts from
    parts: list[re.Pattern[str] | None]  # None stands for any number of names
    ignores: bool
    dirs_only: bool


class Ignoring:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._touched = set(source.touched())
        self._rules_in = cache(self._read_rules)
        self._tracked_in = cache(self._read_tracked)
        self._is_ignored = cache(self._matches)
        self._top_of = cache(self._find_top)

    def entry_of(self, path: str, is_dir: bool) -> str | None:
        """The outermost ignored path at or above this one, unless git tracks this one. A dir's ends in a slash."""
        workspace = self._source.workspace
        for each in reversed([path, *dirs_above(path)]):
            holds = is_dir or each != path
            if self._is_ignored(f"{workspace}/{each}", holds):
                top = self._top_of(os.path.dirname(f"{workspace}/{each}")) or ""
                tracked = self._tracked_in(top)
                if tracked is None or os.path.relpath(f"{workspace}/{path}", top) in tracked:
                    return None
                return each + "/" * holds
        return None

    def _matches(self, path: str, is_dir: bool) -> bool:
        for directory, parts, ignores, dirs_only in reversed(self._rules_in(os.path.dirname(path))):
            names = _as_bytes(path[len(directory) :].lstrip("/")).split("/")
            if (is_dir or not dirs_only) and matches_whole(parts, names):
                return ignores
        return False

    def _find_top(self, directory: str) -> str | None:
        path = paths.join(directory, ".git")
        if self._version(path) if self._is_inside(path) else os.path.lexists(path):
            return directory
        return None if directory == "/" else self._top_of(os.path.dirname(directory))

    def _read_rules(self, directory: str) -> list[_Rule]:
        """The ignore rules that apply in `directory`. Later rules win."""
        if (top := self._top_of(directory)) is None:
            return []
        own = list(_rules(directory, self._content(paths.join(directory, ".gitignore"))))
        if directory != top:
            return self._rules_in(os.path.dirname(directory)) + own
        found, home = git_repository.at(top), home_dir(os.environ)
        files = [*git_settings.user_files(os.environ, home), *git_settings.repository_files(found)]
        settings = dict(git_settings.read(files, home, self._content, git_settings.conditions_in(found, top, [], home)))
        users = settings.get("core.excludesfile", f"{git_settings.user_dir(os.environ, home)}/ignore")
        lists = git_settings.located(users, top, home), f"{found.common}/info/exclude"
        return [rule for path in lists for rule in _rules(top, self._content(path))] + own

    def _read_tracked(self, top: str) -> set[str] | None:
        """The paths in the old or the new index, since a file that the worker staged needs review. None if unknown."""
        index = os.path.normpath(f"{git_repository.at(top).own}/index")
        versions = [self._content(index)]
        if self._is_inside(index) and (relative := self._relative(index)) in self._touched:
            versions.append(_text(self._source.after(relative)))
        names: set[str] = set()
        for content in filter(None, versions):
            if (listed := git_files.tracked(content)) is None:
                return None
            names |= listed
        return names

    def _content(self, path: str) -> bytes:
        path = os.path.normpath(path)
        if self._is_inside(path):
            return _text(self._version(path))
        return host_files.read_bytes(path, git_files.MAX_INDEX_BYTES)

    def _version(self, path: str) -> Version | None:
        relative = self._relative(path)
        return self._source.before(relative) if relative in self._touched else self._source.now(relative)

    def _is_inside(self, path: str) -> bool:
        return path.startswith(f"{self._source.workspace}/")

    def _relative(self, path: str) -> str:
        return path[len(self._source.workspace) + 1 :]


def _text(version: Version | None) -> bytes:
    if version is None or version.kind != "file":
        return b""
    # One that can't be read is no valid index, and as a list of rules it is a comment.
    return version.content() if version.read and version.size <= git_files.MAX_INDEX_BYTES else b"#"


def _rules(directory: str, text: bytes) -> Iterator[_Rule]:
    for line in text.removeprefix(b"\xef\xbb\xbf").decode("latin-1").split("\n"):
        pattern = re.sub(r"(\\.)| +\Z", r"\1", line.removesuffix("\r"))
        ignores, pattern = not pattern.startswith("!"), pattern.removeprefix("!")
        dirs_only, pattern = pattern.endswith("/"), pattern.removesuffix("/")
        if not pattern or line.startswith("#"):
            continue
        names = pattern.removeprefix("/").split("/") if "/" in pattern else ["**", pattern]
        names[-1:] = ["*", "**"] if names[-1] == "**" else names[-1:]  # at the end, it stands for at least one name
        try:
            yield _Rule(directory, [None if name == "**" else _compiled(name) for name in names], ignores, dirs_only)
        except (re.error, KeyError):  # git matches nothing by a malformed pattern
            continue


def _compiled(name: str) -> re.Pattern[str]:
    pieces, at = [""], 0
    while at < len(name):
        if not (token := _TOKEN.match(name, at)):
            raise re.error("malformed")
        escaped, stars, any_one, negation, members, plain = token.groups()
        if stars:
            pieces.append("")
        elif members is not None:
            pieces[-1] += f"[{'^' if negation else ''}{_MEMBER.sub(_member, members)}]"
        else:
            pieces[-1] += "." if any_one else re.escape(escaped or plain)
        at = token.end()
    # Taking the first place where each middle piece fits keeps a name from making the match slow.
    middle = "".join(f"(?>.*?{piece})" for piece in pieces[1:-1])
    return re.compile(pieces[0] + middle + (f".*{pieces[-1]}" if pieces[1:] else "") + r"\Z", re.DOTALL)


def _member(match: re.Match[str]) -> str:
    named, *ends = match.groups()
    return _CLASSES[named] if named else "-".join(re.escape(end[-1]) for end in ends if end)


def _as_bytes(path: str) -> str:
    """Git matches byte by byte."""
    return os.fsencode(path).decode("latin-1")
