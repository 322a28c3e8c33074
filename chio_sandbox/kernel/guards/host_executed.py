"""The `host-executed` guard: a worker can't plant what the host would later run unasked."""

import re
from collections.abc import Callable

from chio_sandbox.kernel.calls import Action, Files, Guard, Touch
from chio_sandbox.kernel.expressions import compile_late
from chio_sandbox.kernel.guards import git_folders
from chio_sandbox.kernel.guards.copies import Copies, Made
from chio_sandbox.kernel.guards.packages import is_in_package

NAME = "host-executed"
REASON = "the host would later run or obey it unasked"

# At any depth. A folder here is guarded with all that it holds.
GUARDED = (
    "chio.toml",
    ".envrc",
    ".direnv",
    "mise.toml",
    ".mise.toml",
    "mise.local.toml",
    ".mise.local.toml",
    ".mise/config.toml",
    ".hg/hgrc",
    ".husky",
    ".pre-commit-config.yaml",
    ".lefthook",
    *(
        f"{dot}lefthook{local}.{syntax}"
        for dot in ("", ".")
        for local in ("", "-local")
        for syntax in ("yml", "yaml", "toml", "json")
    ),
    ".vscode/tasks.json",
    ".vscode/settings.json",
    ".vscode/launch.json",
    ".vscode/mcp.json",
    ".idea/workspace.xml",
    ".idea/watcherTasks.xml",
    ".idea/startup.xml",
    ".idea/runConfigurations",
    ".zed/tasks.json",
    ".zed/settings.json",
    ".devcontainer/devcontainer.json",
    ".devcontainer.json",
    ".exrc",
    ".nvimrc",
    ".nvim.lua",
    ".lazy.lua",
    ".dir-locals.el",
    ".mcp.json",
    ".claude/settings.json",
    ".claude/settings.local.json",
    ".claude/hooks",
    ".codex/config.toml",
    ".codex/hooks.json",
    ".cursor/hooks.json",
    ".cursor/mcp.json",
    ".gemini/settings.json",
    ".github/hooks",
    "opencode.json",
    "opencode.jsonc",
    ".opencode",
    ".aider.conf.yml",
)
_GUARDED = compile_late(
    rf"/({'|'.join(map(re.escape, GUARDED))}|\.devcontainer/[^/]+/devcontainer\.json)(/|\Z)|\.code-workspace\Z",
    re.IGNORECASE,
)
_HOLDERS = tuple({"/" + name.split("/")[0] for name in GUARDED if "/" in name})


class HostExecutedGuard(Guard):
    name = NAME
    judges_reads = False

    def __init__(self, workspace_on_host: str, git_on_host: str | None, made: Made) -> None:
        self._git = git_folders.GitFolders(workspace_on_host, git_on_host)
        self._copies = Copies(made, _is_guarded)

    def objection(self, touch: Touch, files: Files) -> str | None:
        if touch.action is Action.READ:
            return None
        # Removal is refused too. Git replaces a file by removing it first, and would otherwise lose it.
        if _GUARDED.search(touch.path) and not (_is_package_upkeep(touch) or self._copies.admits(touch, files)):
            return REASON
        if touch.path.lower().endswith(_HOLDERS) and (touch.kind or files.kind(touch.path)) == "link":
            return REASON
        return self._git.objection(touch, files)

    def judges_content(self, path: str, files: Files) -> bool:
        return _is_guarded(path) or self._git.is_judged(path, files.kind)

    def heed(self, may_read: Callable[[str], bool]) -> None:
        self._copies.may_read = self._git.may_read = may_read


def _is_guarded(path: str) -> bool:
    return _GUARDED.search(path) is not None


def _is_package_upkeep(touch: Touch) -> bool:
    """Package managers set whole packages aside and delete them. Neither plants anything new."""
    if not is_in_package(touch.path):
        return False
    if touch.moved and touch.source:
        return is_in_package(touch.source) and _GUARDED.search(touch.source) is not None
    return touch.action is Action.REMOVE
