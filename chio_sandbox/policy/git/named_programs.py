"""The hook directories, included files and programs that the host's git settings already name."""

import os
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from chio_sandbox.guards.git import gitconfig
from chio_sandbox.hostfs import git_settings, git_work_trees, strict_reading
from chio_sandbox.hostfs.git_repository import Repository
from chio_sandbox.kernel import paths

_WORDS = re.compile(r"""[^\s"'`!;|&<>(){}=,]+""")
_SCRIPT = re.compile(r"\.(sh|bash|zsh|py|rb|pl|[cm]?[jt]s|php|lua|awk|sed|jar|ps1)\Z")
_HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
    post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
    reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate post-index-change
    p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit
""".split()  # noqa: SIM905


class Named(Struct, frozen=True):
    host_paths: list[str]
    relative: set[str]  # git starts these from the top of whichever work tree it is in, and a worker can add one
    included: list[str]
    pushing: list[tuple[str, str]]


def find(workspace: str, home: str, environ: Mapping[str, str]) -> Named:
    """The repositories above count too: a worker of theirs can remove the workspace's own, and restore it later."""
    tops = [top for top in (workspace, *paths.ancestors(workspace)) if os.path.lexists(paths.join(top, ".git"))]
    found = [git_settings.claimed(top) for top in tops or [workspace]]
    each = [_named_in(repository, home, environ) for repository in (*found, *_submodules(found[0].own))]
    host_paths = dict.fromkeys(path for named in each for path in named.host_paths)
    return Named(
        list(host_paths),
        {ending for named in each for ending in named.relative},
        [path for named in each for path in named.included],
        each[0].pushing,
    )


def _submodules(own: str) -> Iterator[Repository]:
    pending = [f"{own}/modules"]
    while pending:
        if os.path.islink(directory := pending.pop()):
            continue
        if not os.path.lexists(f"{directory}/HEAD"):
            pending += strict_reading.paths_in(directory)
        elif top := git_work_trees.tree_in_settings(directory):
            yield Repository(top, directory, directory)
            pending.append(f"{directory}/modules")


def _named_in(found: Repository, home: str, environ: Mapping[str, str]) -> Named:
    """Every include counts, since a worker can bring its condition about."""
    users = list(dict.fromkeys((*git_settings.user_files(environ, home), *git_settings.user_files({}, home))))
    # Without `commondir`, git takes these from the work tree's own directory.
    local = list(dict.fromkeys((*git_settings.repository_files(found), f"{found.own}/config")))
    hook_dirs = {f"{found.common}/hooks", f"{found.own}/hooks"}
    files = [*local, *users]
    own = (*hook_dirs, *(hook for directory in hook_dirs for hook in strict_reading.paths_in(directory)), *local)
    named = Named([*users, *filter(os.path.islink, own)], set(), [], [])
    for key, value in dict.fromkeys(
        git_settings.read(files, home, strict_reading.content, lambda condition, file: True)
    ):
        value = value.removeprefix(git_settings.OPTIONAL)
        if key == "push.default" or key.startswith("remote.") or key.endswith(".pushremote"):
            named.pushing.append((key, value))
        if key == "include.path":
            named.host_paths.append(value)
            named.included.append(value)
        elif value and key == "core.hookspath":
            hooks = git_settings.located(value, found.top, home)
            named.host_paths.extend((hooks, *filter(os.path.islink, strict_reading.paths_in(hooks))))
            named.relative.update(_endings(*(f"{value}/{hook}" for hook in _HOOKS)))
        elif value and key == "init.templatedir":  # its hooks and settings go into each new repository
            named.host_paths.append(git_settings.located(value, found.top, home))
        elif key == "extensions.refstorage" and (store := value.partition("://")[2]):  # no ref is vetted there
            named.host_paths.extend(os.path.join(git, store) for git in (found.common, found.own))
        elif key != "core.worktree" and not gitconfig.is_inert((key, value)):
            for word in _files_named(value, found.top, home):
                named.host_paths.append(git_settings.located(word, found.top, home))
                named.relative.update(_endings(word))
    return named


def _files_named(value: str, top: str, home: str) -> Iterator[str]:
    """Git adds settings that run a program with each release, so every word of any that isn't inert may be one."""
    if "$" in value or "`" in value:
        value = re.sub(r"\$(HOME\b|\{HOME\})", "~", value)
        # Whatever else a shell would put first is most likely the work tree's top.
        value = re.sub(r"""(\$\([^)]*\)|`[^`]*`|\$\{[^}]*\}|\$\w+)["']?/""", "./", value)
    for word in dict.fromkeys((value.lstrip("!"), *_WORDS.findall(value), *re.findall(r"""["']([^"']+)["']""", value))):
        path = git_settings.located(word, top, home)
        if "://" in word or "*" in word or os.path.isdir(path):
            continue
        is_path_like = word.startswith(("./", "../", "~/", "/")) or _SCRIPT.search(word)
        if (is_path_like and " " not in word) or (strict_reading.status_of(path) and os.path.isfile(path)):
            yield word


def _endings(*given: str) -> Iterator[str]:
    return (re.sub(r"\A(\.\./)+", "", os.path.normpath(path)) for path in given if not path.startswith(("/", "~")))
