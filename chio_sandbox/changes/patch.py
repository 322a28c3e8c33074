"""A fork's changes as a patch in git's format."""

import base64
import hashlib
import os
import re
import string
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from chio_sandbox.changes.git import git_files
from chio_sandbox.changes.hunks import hunks
from chio_sandbox.changes.versions import Difference, Version, have_same_content
from chio_sandbox.hostfs import git_repository, host_files
from chio_sandbox.kernel import paths

MAX_TEXT_BYTES = 8 << 20  # anything larger is streamed as binary
_LINE_BYTES = 52
_LENGTHS = (" " + string.ascii_uppercase + string.ascii_lowercase).encode()
_NEEDS_ESCAPE = re.compile(rb'[^ -~]|["\\]')
_SHORT_ESCAPES = {b'"': b'\\"', b"\\": b"\\\\", b"\t": b"\\t", b"\n": b"\\n"}


class FileStat(NamedTuple):
    path: str
    moved_from: str | None
    added: int | None  # lines; None for a binary file
    removed: int | None


class _Section(NamedTuple):
    old_path: str
    new_path: str
    old: Version | None
    new: Version | None


class Patch:
    def __init__(self, workspace: str, found: list[Difference]) -> None:
        self._prefix, self._digest = _repository_of(workspace)
        self._sections = self._with_renames(list(_sections(found)))

    def pieces(self) -> Iterator[bytes]:
        """Each ends with a line."""
        for section in self._sections:
            yield from self._section(section)

    def stats(self) -> Iterator[FileStat]:
        for old_path, new_path, old, new in self._sections:
            if old and new and have_same_content(old, new):
                yield FileStat(new_path, old_path if old_path != new_path else None, 0, 0)
            elif texts := _texts(old, new):
                marks = bytes(line[0] for line in hunks(*texts))
                yield FileStat(new_path, None, marks.count(b"+"), marks.count(b"-"))
            else:
                yield FileStat(new_path, None, None, None)

    def _section(self, section: _Section) -> Iterator[bytes]:
        old_path, new_path, old, new = section
        old_name, new_name = self._name("a/", old_path), self._name("b/", new_path)
        yield b"diff --git %b %b\n" % (old_name, new_name)
        old_mode, new_mode = _git_mode(old), _git_mode(new)
        if not old or not new:
            yield b"%b file mode %b\n" % ((b"deleted", old_mode) if old else (b"new", new_mode))
        elif old_mode != new_mode:
            yield b"old mode %b\nnew mode %b\n" % (old_mode, new_mode)
        if old_path != new_path:
            names = self._name("", old_path), self._name("", new_path)
            yield b"similarity index 100%%\nrename from %b\nrename to %b\n" % names
            return
        if old and new and have_same_content(old, new):
            return
        yield b"index %b..%b%b\n" % (self._id(old), self._id(new), b" " + old_mode if old_mode == new_mode else b"")
        texts = _texts(old, new)
        if texts is None:
            yield from _literal(new)
        elif any(texts):
            yield b"--- %b\n+++ %b\n" % (old_name if old else b"/dev/null", new_name if new else b"/dev/null")
            yield from hunks(*texts)

    def _with_renames(self, sections: list[_Section]) -> list[_Section]:
        """A file that went, and came with the same bytes under another name, needn't be spelled out twice."""
        counts = Counter(section.new_path for section in sections)
        files = [
            (section, version)
            for section in sections
            if counts[section.new_path] == 1 and not (section.old and section.new)
            if (version := section.old or section.new) and version.kind == "file" and version.size and version.read
        ]
        sizes = {old.size for each, old in files if each.old} & {new.size for each, new in files if each.new}
        alike: dict[bytes, tuple[list[_Section], list[_Section]]] = defaultdict(lambda: ([], []))
        for section, version in files:
            if version.size in sizes:
                alike[self._id(version)][section.new is not None].append(section)
        sources = {new.new_path: old for gone, come in alike.values() for old, new in zip(gone, come, strict=False)}
        moved = {source.old_path for source in sources.values()}
        return [
            section._replace(old_path=source.old_path, old=source.old)
            if (source := sources.get(section.new_path))
            else section
            for section in sections
            if section.old_path not in moved
        ]

    def _id(self, version: Version | None) -> bytes:
        """Content that is no longer known gets an id that nothing has, so git refuses to overwrite it."""
        digest = hashlib.new(self._digest)
        if version is None or version.read is None:
            return (b"f" if version else b"0") * 2 * digest.digest_size
        digest.update(b"blob %d\0" % version.size)
        for piece in version.read():
            digest.update(piece)
        return digest.hexdigest().encode()

    def _name(self, side: str, path: str) -> bytes:
        name = os.fsencode(side + self._prefix + path)
        escaped = _NEEDS_ESCAPE.sub(lambda match: _SHORT_ESCAPES.get(match[0]) or b"\\%03o" % ord(match[0]), name)
        return name if escaped == name and b" " not in name else b'"%b"' % escaped


def changed_lines(before: Version | None, after: Version | None) -> Iterator[str]:
    """Without the lines around them, which in git's settings may hold a password. None for a binary file."""
    old, new = (version if version and version.kind in ("file", "link") else None for version in (before, after))
    for line in hunks(*_texts(old, new) or (b"", b"")):
        if line[:1] in b"+-":
            yield os.fsdecode(line).partition("\n")[0].expandtabs(4)


def _sections(found: list[Difference]) -> Iterator[_Section]:
    """Git knows only files and symlinks, and of their modes only whether the owner may run them."""
    for path, *versions in found:
        old, new = (version if version and version.kind in ("file", "link") else None for version in versions)
        if git_files.is_in_git(path) or not (old or new):
            continue
        if old and new and old.kind != new.kind:
            yield from (_Section(path, path, old, None), _Section(path, path, None, new))
        elif not (old and new and _git_mode(old) == _git_mode(new) and have_same_content(old, new)):
            yield _Section(path, path, old, new)


def _git_mode(version: Version | None) -> bytes:
    if version is None:
        return b""
    return b"120000" if version.kind == "link" else b"100755" if version.mode & 0o100 else b"100644"


def _texts(old: Version | None, new: Version | None) -> tuple[bytes, bytes] | None:
    if any(version and (version.size > MAX_TEXT_BYTES or version.read is None) for version in (old, new)):
        return None
    texts = old.content() if old else b"", new.content() if new else b""
    return None if any(b"\0" in text for text in texts) else texts


def _literal(version: Version | None) -> Iterator[bytes]:
    yield b"GIT binary patch\nliteral %d\n" % (version.size if version else 0)
    packer, waiting = zlib.compressobj(), b""
    for piece in version.read() if version and version.read else ():
        waiting += packer.compress(piece)
        whole = len(waiting) - len(waiting) % _LINE_BYTES
        if whole:
            yield _encoded(waiting[:whole])
        waiting = waiting[whole:]
    yield _encoded(waiting + packer.flush()) + b"\n"


def _encoded(data: bytes) -> bytes:
    text, width = base64.b85encode(data, pad=True), _LINE_BYTES // 4 * 5
    return b"".join(
        b"%c%b\n" % (_LENGTHS[min(_LINE_BYTES, len(data) - start)], text[number * width : (number + 1) * width])
        for number, start in enumerate(range(0, len(data), _LINE_BYTES))
    )


def _repository_of(workspace: str) -> tuple[str, str]:
    """The workspace's path in its git work tree, and that repository's hash.

    `git apply` reads names from the top of the work tree, and silently skips those outside the current directory.
    """
    for top in (workspace, *paths.ancestors(workspace)):
        if os.path.isfile(f"{top}/.git/HEAD") or os.path.isfile(f"{top}/.git"):
            config = host_files.read_bytes(f"{git_repository.at(top).common}/config")
            digest = "sha256" if re.search(rb"(?im)^\s*objectformat\s*=\s*sha256", config) else "sha1"
            return ("" if top == workspace else os.path.relpath(workspace, top) + "/"), digest
    return "", "sha1"
