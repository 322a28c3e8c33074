"""Which changes would make the host's git run a program.

Git obeys any folder that has the right entries, whatever it is called. So a folder counts as git's if it is
named `.git` or has those entries, and the change that completes them is judged with all that is already there.
"""

import re
from collections.abc import Callable

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.calls import Action, Files, Kind, Touch, has_second_name
from chio_sandbox.kernel.expressions import compile_late
from chio_sandbox.kernel.guards import gitconfig
from chio_sandbox.kernel.guards.submodule_trees import SubmoduleTrees

# A lock file counts too: the host's git would rename one that a worker had swapped for its own into place.
_CONFIGS = ("config", "config.worktree", "config.lock", "config.worktree.lock")
_JUDGED = (*_CONFIGS, "commondir")
_MARKERS = ("objects", "refs", "head", "commondir", "worktrees")
_RELEVANT = frozenset((".git", *_JUDGED, *_MARKERS))
_LINK_PROBE = b"testing"  # git init makes a link with this text, to learn whether links work

_POINTER = compile_late(r"gitdir: ((?:\.\./)*|/(?:[^/\n]+/)*?)\.git/(?:modules|worktrees)((?:/[^/\r\n\0]+)+)\n?")
_MAX_POINTER_LENGTH = 4096  # git can follow no longer one, and the pattern takes quadratic time
_HOOK = "the host's git would run it as a hook"
_MISDIRECTS = "it would point the host's git at a folder that is not guarded"
_LINKED_TREE = "the host's git would write a submodule's files through a link"

_KindOf = Callable[[str], Kind | None]


class GitFolders:
    """`git_on_host` is the workspace's git folder, if that lies outside it and the run has it."""

    def __init__(self, workspace_on_host: str, git_on_host: str | None) -> None:
        self._workspace_on_host = workspace_on_host
        self._git_on_host = git_on_host
        self._submodules = SubmoduleTrees(workspace_on_host, git_on_host)
        self.may_read: Callable[[str], bool] = lambda path: True

    def is_judged(self, path: str, kind_of: _KindOf) -> bool:
        folder, name = paths.split(path)
        return name.lower() == ".git" or (name.lower() in _JUDGED and _is_git_folder(folder, kind_of))

    def objection(self, touch: Touch, files: Files) -> str | None:
        folder, name = paths.split(touch.path)
        if not (name.lower() in _RELEVANT or touch.kind == "link" or "/hooks" in touch.path.lower()):
            return None
        kind_after = _kinds_after(touch, files)
        if reason := self._entry_objection(touch, files, kind_after, trust_present=True):
            return reason
        if (
            touch.action is Action.PLACE
            and not touch.moved  # all that moves with it is judged anyway
            and name.lower() in _MARKERS
            and _is_git_folder(folder, kind_after)
            and not _is_git_folder(folder, files.kind)
        ):
            return self._contents_objection(folder, files, kind_after)
        return None

    def _contents_objection(self, folder: str, files: Files, kind_after: _KindOf) -> str | None:
        """Judge what a folder holds as though it were being put there now."""
        for path, kind in files.walk(folder):
            planted = Touch(Action.PLACE, path, kind, source=path)
            if reason := self._entry_objection(planted, files, kind_after, trust_present=False):
                return f"it would make a git folder around {path}, and {reason}"
        return None

    def _entry_objection(self, touch: Touch, files: Files, kind_after: _KindOf, trust_present: bool) -> str | None:
        path = touch.path
        folder, name = paths.split(path)
        if _is_hook(touch, files, kind_after):
            return _HOOK
        judged = self.is_judged(path, kind_after)
        if touch.action is Action.PLACE and touch.kind == "link":
            if judged:
                return _MISDIRECTS
            is_inside = any(_is_git_folder(above, kind_after) for above in paths.ancestors(path))
            if is_inside and _content_after(touch, files) != _LINK_PROBE:
                return "the host's git would write through a link in its folder"
            if self._submodules.is_on_the_way(path, files):
                return _LINKED_TREE
        if not judged or touch.action in (Action.REMOVE, Action.ALTER) or touch.kind == "folder":
            return None
        if has_second_name(touch, files) or (touch.source and files.is_being_written(touch.source)):
            return "git's settings could then be changed unseen, by another name or an open handle"
        content = _content_after(touch, files)
        if name.lower() in _CONFIGS:
            config = path.removesuffix(".lock")
            is_known = trust_present and files.kind(config) == "file" and self.may_read(config)
            present = files.content(config) if is_known else b""
            if touch.action is Action.EDIT and config != path:
                content = _without_line_in_progress(content, present)
            return self._config_objection(touch, content, present, kind_after)
        text = content.decode(errors="surrogateescape")
        if name.lower() == "commondir":
            is_worktree = paths.split(folder)[0].endswith("/worktrees")
            return None if is_worktree and text in ("", "../..", "../..\n") else _MISDIRECTS
        if not text or self._points_at_own_repository(folder, text) or self._points_at_outside_git(folder, text):
            return None
        return "a git pointer may lead only into the .git of the workspace, or of a folder above the pointer"

    def _config_objection(self, touch: Touch, content: bytes, present: bytes, kind_after: _KindOf) -> str | None:
        settings = gitconfig.parse(content)
        if settings is None:
            return "it is not plain git configuration"
        kept = set(gitconfig.parse(present) or ())
        for setting in settings:
            tree = setting[0] == "core.worktree" and self._submodules.tree(paths.split(touch.path)[0], setting[1])
            if tree:
                # In an exchange, what lies at the old name is about to be replaced too.
                is_replaced = touch.moved and paths.is_under(tree, touch.moved[0])
                if is_replaced or any(kind_after(step) == "link" for step in (tree, *paths.ancestors(tree))):
                    return _LINKED_TREE
                self._submodules.note(touch.path.removesuffix(".lock"), tree)
            elif not (setting in kept or gitconfig.is_inert(setting)):
                # The subsection is left out: it can be a URL with a password in it.
                section, key = setting[0].split(".")[0], setting[0].rsplit(".")[-1]
                return f"the git setting {section}.{key} could make the host run a program"
        return None

    def _points_at_own_repository(self, folder: str, text: str) -> bool:
        """Only the `.git` of the workspace or of a folder above the pointer: no link can be slipped into those."""
        match = len(text) <= _MAX_POINTER_LENGTH and _POINTER.fullmatch(text)
        if not match or ".." in match[2].split("/"):
            return False
        if not match[1].startswith("/"):
            return True
        owner = match[1].rstrip("/")
        if not paths.is_under(owner, self._workspace_on_host):
            return False
        owner = paths.rebase(owner, self._workspace_on_host, paths.WORKSPACE)
        return owner == paths.WORKSPACE or paths.is_under(folder, owner)

    def _points_at_outside_git(self, folder: str, text: str) -> bool:
        if self._git_on_host is None or not paths.is_under(folder, paths.WORKSPACE):
            return False
        if not (match := re.fullmatch(r"gitdir: ((?:\.\./)++|/)([^\r\n\0]+)\n?", text)) or ".." in match[2].split("/"):
            return False
        start = "" if match[1] == "/" else paths.rebase(folder, paths.WORKSPACE, self._workspace_on_host)
        target = paths.normalise(f"{start}/{match[1]}{match[2]}") or "/"
        return target.startswith((f"{self._git_on_host}/modules/", f"{self._git_on_host}/worktrees/"))


def _is_git_folder(folder: str, kind_of: _KindOf) -> bool:
    def has(*names: str) -> bool:
        return all(kind_of(paths.join(folder, name)) for name in names)

    # A folder that work trees share needs no HEAD. Their `commondir` may lead only two folders up, past "worktrees".
    return (
        folder.lower().endswith("/.git")
        or has("commondir", "HEAD")
        or (has("objects", "refs") and (has("HEAD") or has("worktrees")))
    )


def _is_hook(touch: Touch, files: Files, kind_after: _KindOf) -> bool:
    folder, name = paths.split(touch.path)
    if name.lower() == "hooks" and _is_git_folder(folder, kind_after):
        return (touch.kind or files.kind(touch.path)) == "link"
    return not name.endswith(".sample") and any(
        above.lower().endswith("/hooks") and _is_git_folder(paths.split(above)[0], kind_after)
        for above in paths.ancestors(touch.path)
    )


def _without_line_in_progress(content: bytes, present: bytes) -> bytes:
    """Git copies its settings to the lock file line by line, so a value that spans lines arrives in parts."""
    lines, known = content.splitlines(keepends=True), set(present.splitlines(keepends=True))
    while lines and lines[-1] in known and lines[-1].endswith((b"\\\n", b"\\\r\n")):
        lines.pop()
    return b"".join(lines)


def _content_after(touch: Touch, files: Files) -> bytes:
    if touch.content is not None:
        return touch.content
    # Opening a file for writing changes nothing yet: each write is judged as it comes.
    return files.content(touch.source) if touch.source else b""


def _kinds_after(touch: Touch, files: Files) -> _KindOf:
    """What is where once the touch is done. What arrives by a rename brings its old neighbours along."""
    if touch.action is not Action.PLACE:
        return files.kind

    def kind_of(path: str) -> Kind | None:
        if path.lower() == touch.path.lower():
            return touch.kind
        if touch.moved and paths.is_under(path, touch.moved[1]):
            return files.kind(paths.rebase(path, touch.moved[1], touch.moved[0]))
        return files.kind(path)

    return kind_of
