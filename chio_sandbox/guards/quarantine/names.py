"""File names that the host's tools run or obey automatically, in any directory."""

import re

SETTINGS = "chio.toml"
BYTECODE = "__pycache__"
# The prefix of the broker's temporary files, which no other run may replace before they are renamed into place.
DRAFT = ".chio-"

# A directory in this list is held with all its contents.
OBEYED = (
    SETTINGS,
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
# A symlink in place of one of these would let the worker choose what the names beneath it lead to.
HOLDERS = frozenset(("venv", "env", ".env", *(name.split("/")[0] for name in OBEYED if "/" in name)))

# A file with one of these names turns the directory around it into a virtualenv or a repository.
VIRTUALENV_MARK, REPOSITORY_MARK, CONDA_MARK = "pyvenv.cfg", "HEAD", "conda-meta"
MARKS = (VIRTUALENV_MARK, REPOSITORY_MARK, CONDA_MARK)
# The directories of an environment that was created in the project's root, beside the sources.
ENVIRONMENT_PARTS = frozenset(("bin", "lib", "lib64", "include", "share", "etc", "condabin", "pkgs", "envs"))

_ENVIRONMENTS = frozenset(
    (".venv", "node_modules", "site-packages", "dist-packages", "__pypackages__", ".tox", ".nox", ".eggs", CONDA_MARK)
)
# Installers write the first two beside the sources, and Python loads the plug-ins that they name. The rest are
# where the user may yet make a virtualenv, which would keep what it finds there.
_ENVIRONMENT_ENDINGS = (".egg-info", ".dist-info", "/venv/bin", "/env/bin", "/.env/bin")
_OBEYED_ENDINGS = (*(f"/{name.lower()}" for name in OBEYED), ".code-workspace", ".pyc", "/.pnp.cjs", "/.pnp.loader.mjs")
_OF_TOOLS = r"/(\.[^/]*cache[^/]*|pytest-cache-files-[^/]+|\.hypothesis|htmlcov|dist|_?build(dir)?|target)\Z"
_HEAD = rb"ref:\s*refs/|refs/|[0-9a-fA-F]{40}"
_DEVCONTAINER = r"(?i)/\.devcontainer/[^/]+/devcontainer\.json\Z"


def is_environment(path: str, name: str) -> bool:
    """`path` and `name` must be in lower case, here and below, since some file systems ignore case."""
    return name in _ENVIRONMENTS or path.endswith(_ENVIRONMENT_ENDINGS)


def is_obeyed(path: str, name: str) -> bool:
    if path.endswith(_OBEYED_ENDINGS) or name.startswith(DRAFT):
        return True
    return name == "devcontainer.json" and re.search(_DEVCONTAINER, path) is not None


def may_ignore_itself(directory: str) -> bool:
    """Tools give their own directories a .gitignore that hides all in them."""
    return re.search(_OF_TOOLS, directory) is not None


def is_holder(path: str, name: str) -> bool:
    return name in HOLDERS or path.endswith(f"/.devcontainer/{name}")


def is_head(start: bytes) -> bool:
    """Whether a file named HEAD that starts like this makes its directory a repository."""
    return re.match(_HEAD, start) is not None
