"""The hook folders, included files and programs that the host's git settings already name."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from chio_sandbox.brokers.files import repository
from chio_sandbox.supervisor import git_settings
from chio_sandbox.supervisor.links import entries

_COMMAND = re.compile(
    r"""core\.(fsmonitor|sshcommand|pager|editor|askpass) | filter\..+\.(clean|smudge|process) | merge\..+\.driver
      | diff\.(external|.+\.(command|textconv)) | credential\.(.+\.)?helper | gpg\.(.+\.)?program""",
    re.VERBOSE,
)
_HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg
    post-commit pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
    reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate post-index-change
    p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit
""".split()  # noqa: SIM905


class Named(NamedTuple):
    host_paths: list[str]
    relative: set[str]  # git starts these from the top of whichever work tree it is in, and a worker can add one


def find(workspace: str, home: str, environ: Mapping[str, str]) -> Named:
    """Every include counts, since a worker can bring its condition about."""
    found = repository.around(workspace) or repository.at(workspace)
    users = list(dict.fromkeys((*git_settings.user_files(environ, home), *git_settings.user_files({}, home))))
    files = [*git_settings.repository_files(found), *users]
    own = (f"{found.common}/hooks", *entries(f"{found.common}/hooks"), *git_settings.repository_files(found))
    named = Named([*users, *filter(os.path.islink, own)], set())
    for key, value in git_settings.read(files, home, repository.start_of, lambda condition, file: True):
        if key == "include.path":
            named.host_paths.append(value)
        elif value and key == "core.hookspath":
            hooks = git_settings.located(value, found.top, home)
            named.host_paths.extend((hooks, *filter(os.path.islink, entries(hooks))))
            named.relative.update(_endings(*(f"{value}/{hook}" for hook in _HOOKS)))
        elif value and key == "init.templatedir":  # its hooks and settings go into each new repository
            named.host_paths.append(git_settings.located(value, found.top, home))
        elif _COMMAND.fullmatch(key):
            for word in re.findall(r"""[^\s"'!;|&]+""", value):
                path = git_settings.located(word, found.top, home)
                if word.startswith(("./", "~/")) or os.path.isfile(path):
                    named.host_paths.append(path)
                    named.relative.update(_endings(word))
    return named


def _endings(*given: str) -> Iterator[str]:
    return (re.sub(r"\A(\.\./)+", "", os.path.normpath(path)) for path in given if not path.startswith(("/", "~")))
