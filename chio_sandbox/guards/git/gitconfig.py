"""Git's configuration syntax, and which settings are known to name no program."""

import re
from typing import Literal

from msgspec import Struct

Setting = tuple[str, str]  # "section.subsection.key", with section and key in lower case, and its value

# Narrower than git's own grammar: what the two might read differently is not read at all.
_HEADER = re.compile(r'[ \t]*\[([A-Za-z0-9.-]+)(?:[ \t]+"((?:[^"\\\n]|\\[^\n])*)")?\]')
_BLANK = re.compile(r"[ \t]*(?:[#;][^\n]*)?(?:\n|\Z)")
_SETTING = re.compile(
    r"""[ \t]*([A-Za-z][A-Za-z0-9-]*)[ \t]*
        (?: = ((?: [^"\\\n\#;] | \\[ntb"\\\n] | "(?:[^"\\\n]|\\[ntb"\\\n])*+" )*+) (?:[\#;][^\n]*)? )?
        (?:\n|\Z)""",
    re.VERBOSE,
)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}

# An allow-list, since git has dozens of settings that run a program and adds more with each release.
# "*" stands for any subsection, or for any key.
_INERT = {
    "core": """repositoryformatversion filemode bare logallrefupdates ignorecase symlinks eol precomposeunicode autocrlf
        safecrlf quotepath abbrev compression whitespace longpaths sparsecheckout sparsecheckoutcone untrackedcache
        splitindex preloadindex commitgraph commentchar trustctime checkstat sharedrepository multipackindex""",
    "extensions": "objectformat refstorage worktreeconfig relativeworktrees preciousobjects partialclone",
    **dict.fromkeys(("user", "author", "committer"), "name email useconfigonly"),
    "remote.*": """fetch push tagopt mirror prune prunetags promisor partialclonefilter gh-resolved followremotehead
        skipdefaultupdate skipfetchall""",
    "branch.*": "merge rebase description vscode-merge-base gh-merge-base",
    "branch": "autosetupmerge autosetuprebase sort",
    "submodule": "active recurse",
    "submodule.*": "active branch ignore shallow",
    **dict.fromkeys(("commit", "tag"), "gpgsign verbose sort cleanup"),
    "init": "defaultbranch defaultrefformat",
    "pull": "rebase ff",
    "push": "default autosetupremote followtags",
    "fetch": "prune prunetags",
    "merge": "ff conflictstyle renames renamelimit log autostash",
    "rebase": "autosquash autostash updaterefs",
    "diff": "renames renamelimit algorithm colormoved mnemonicprefix noprefix context submodule ignoresubmodules",
    "gc": "auto autodetach autopacklimit pruneexpire reflogexpire",
    "maintenance": "auto autodetach",
    "receive": "denycurrentbranch denynonfastforwards",
    "lfs": "repositoryformatversion",
    "apply": "whitespace",
    "log": "date decorate follow",
    "worktree": "guessremote userelativepaths",
    **dict.fromkeys(
        ("advice", "color", "color.*", "column", "rerere", "status", "index", "pack", "feature", "grep"), "*"
    ),
}
_LOCATION = re.compile(r"(remote|submodule)\..+\.(push)?url|branch\..+\.(push)?remote|remote\.pushdefault")
_HELPER = re.compile(r"-|[A-Za-z0-9+.-]*::|(?!(https?|ssh|git|git\+ssh|file)://)[^/]*://")
_FALSE = ("false", "no", "off", "0")


class Piece(Struct, frozen=True):
    kind: Literal["header", "setting", "blank", "odd"]
    text: str
    section: str | None = None
    key: str = ""
    value: str = ""


def parse(content: bytes, skip_odd_lines: bool = False) -> list[Setting] | None:
    """None if it isn't plain git configuration, unless the caller wants whatever can be read."""
    pieces = scan(content)
    if not skip_odd_lines and any(each.kind == "odd" or "\0" in each.text or "\r" in each.text for each in pieces):
        return None
    return [(piece.key, piece.value) for piece in pieces if piece.kind == "setting"]


def scan(content: bytes) -> list[Piece]:
    text = content.decode(errors="surrogateescape").removeprefix("\ufeff").replace("\r\n", "\n")
    pieces, section, at = [], None, 0
    while at < len(text):
        if match := _HEADER.match(text, at):
            section = match[1].lower() + ("" if match[2] is None else "." + re.sub(r"\\(.)", r"\1", match[2]))
            piece = Piece("header", match[0], section)
        elif match := _BLANK.match(text, at):
            piece = Piece("blank", match[0], section)
        elif section and (match := _SETTING.match(text, at)):
            value = "true" if match[2] is None else _unquote(match[2])
            piece = Piece("setting", match[0], section, f"{section}.{match[1].lower()}", value)
        else:
            piece = Piece("odd", text[at : text.find("\n", at) + 1 or len(text)], section)
        pieces.append(piece)
        at += len(piece.text)
    return pieces


def is_inert(setting: Setting) -> bool:
    key, value = setting
    if _LOCATION.fullmatch(key):
        return not _HELPER.match(value.strip())
    if key.startswith("submodule.") and key.endswith(".update"):
        return value in ("checkout", "rebase", "merge", "none")
    if key == "core.fsmonitor":
        return value.lower() in _FALSE
    section, *subsection, name = key.split(".")
    if section == "alias" and not subsection:
        from chio_sandbox.guards.git import git_aliases

        return git_aliases.is_harmless(value)
    known = _INERT.get(f"{section}.*" if subsection else section, "")
    return known == "*" or name in known.split()


def is_true(value: str) -> bool:
    return value.lower() not in ("", *_FALSE)


def render(settings: list[Setting]) -> str:
    return "".join(f"{header(key.rpartition('.')[0])}\n{line(key, value)}" for key, value in settings)


def header(section: str) -> str:
    name, has_subsection, subsection = section.partition(".")
    return f"[{name} {_quote(subsection)}]" if has_subsection else f"[{name}]"


def line(key: str, value: str) -> str:
    is_plain = value.isprintable() and value == value.strip() and not any(mark in value for mark in '"\\#;')
    return f"\t{key.rpartition('.')[2]} = {value if is_plain else _quote(value)}\n"


def _quote(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _unquote(raw: str) -> str:
    return re.sub(r'\\(.)|"', lambda match: _ESCAPES.get(match[1], match[1] or ""), raw.strip(" \t"), flags=re.DOTALL)
