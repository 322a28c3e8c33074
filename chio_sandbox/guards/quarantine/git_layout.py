"""The zones in a git directory. This is an allowlist, since each release of git obeys more files."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from chio_sandbox.guards.quarantine.zone import Zone, ZoneRule
from chio_sandbox.kernel.calls import Kind

_ENTRY = re.compile(
    r"""(?P<note> (ORIG|FETCH|REBASE)_HEAD | logs/HEAD | logs/refs/.+ )
      | (?P<head> HEAD )
      | (?P<ref> packed-refs | (MERGE|CHERRY_PICK|REVERT|BISECT)_HEAD | refs/(?!replace/).+ )
      | (?P<tables> reftable/tables\.list )
      | (?P<table> reftable/[^/]+\.(ref|log|temp\.\w+) )
      | (?P<object> objects/[0-9a-f]{2}/([0-9a-f]{38}|[0-9a-f]{62}) )
      | (?P<pack> objects/pack/(pack|loose)-[0-9a-f]+\.(pack|idx) )
      | (?P<index> index )
      | (?P<config> config(\.worktree)? )
      | (?P<pointer> commondir | gitdir )
      | (?P<exclude> info/exclude )
      | (?P<data> (COMMIT|TAG|NOTES)_EDITMSG | (MERGE|SQUASH)_MSG | MERGE_MODE | description | locked | gc\.(pid|log)
          | info/refs | objects/info/packs | objects/pack/pack-[0-9a-f]+\.keep | hooks/[^/]+\.sample
          | lfs/objects/[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{64} )
      | (?P<cache> AUTO_MERGE | MERGE_RR | sharedindex\.[0-9a-f]+ | rr-cache | lfs/(?!objects)[^/]+ | objects/tmp_[^/]+
          | objects/[^/]+/\.?tmp[^/]+ | objects/pack/(multi-pack-index[^/]*|[^/]+\.(rev|bitmap|mtimes))
          | objects/info/commit-graphs? | objects/[^/]+\.lock | objects/info/[^/]+\.lock | opencode )
      | (?P<state> rebase-(merge|apply) | sequencer | BISECT_[A-Z_]+ | MERGE_AUTOSTASH )""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTORIES = re.compile(
    r"(?s)objects(/([0-9a-f]{2}|pack|info))?|(refs|logs/refs)(/(?!replace(/|\Z)).+)?|logs|info|hooks|branches|worktrees"
    r"|modules|reftable|lfs(/objects(/[0-9a-f]{2}){0,2})?"
)
_RULES = {
    "note": ZoneRule.REF,
    "head": ZoneRule.REF,
    "ref": ZoneRule.REF,
    "tables": ZoneRule.TABLES,
    "table": ZoneRule.TABLE,
    "object": ZoneRule.OBJECT,
    "pack": ZoneRule.PACK,
    "index": ZoneRule.INDEX,
    "config": ZoneRule.CONFIG,
    "pointer": ZoneRule.POINTER,
    "exclude": ZoneRule.EXCLUDE,
    "data": ZoneRule.DATA,
    "cache": ZoneRule.CACHE,
    "state": ZoneRule.HELD,
}
# Removing one of these would change what the rest means, so they are removed only with their git directory.
_KEPT = ("head", "tables", "config", "pointer", "exclude")
_QUIET = ("note", "table", "cache")
# Subdirectories of a git directory. A submodule's git directory with such a name would be vetted as the wrong thing.
_PARTS = frozenset(
    """objects refs logs info hooks branches remotes worktrees lfs rr-cache reftable rebase-merge rebase-apply
    sequencer""".split()  # noqa: SIM905
)


def is_inner_git_dir(entry: str) -> bool:
    """Whether what lies at `entry` in a git directory is vetted as the directory of a submodule or a work tree."""
    names = re.sub(r"(\A|/)worktrees/[^/]+(?=\Z|/modules/)", "", entry).strip("/").split("/")
    return names == [""] or (names[0] == "modules" and len(names) > 1 and _PARTS.isdisjoint(names))


def zone_of_top(path: str, kind: Kind) -> Zone:
    """The zone of a git directory itself, or of a gitfile that points to one."""
    if kind == "folder":
        return Zone(ZoneRule.DATA, path, removable=path != "/.git", git=path)
    return Zone(ZoneRule.POINTER if kind == "file" else ZoneRule.HELD, path)


def zone_in(git: str, path: str, kind: Kind, exists: Callable[[str], bool]) -> Zone:
    entry = path[len(git) + 1 :]
    directory, _, name = path.rpartition("/")
    held = Zone(ZoneRule.HELD, path, git=git)
    if kind not in ("file", "folder"):
        return held
    if name == "commondir" and entry.startswith(("refs/", "logs/")):  # git could read a ref's text as a path
        return held
    if entry.startswith("worktrees/") and entry.count("/") == 1:
        return zone_of_top(path, kind) if kind == "folder" else held
    if entry.startswith("modules/"):  # a submodule's name may have slashes, and its HEAD is not the first thing made
        if kind == "file" or name in _PARTS:
            return zone_in(directory, path, kind, exists) if entry.count("/") > 1 else held
        return zone_of_top(path, kind) if exists(f"{path}/HEAD") else Zone(ZoneRule.DATA, path, removable=True, git=git)
    is_lock = kind == "file" and entry.endswith(".lock")
    match = _ENTRY.fullmatch(entry.removesuffix(".lock")) if is_lock else None
    if match and match.lastgroup not in ("object", "pack"):
        return Zone(ZoneRule.LOCK, path, removable=True, quiet=True, git=git)
    if kind == "folder" and _DIRECTORIES.fullmatch(entry):
        return Zone(ZoneRule.DATA, path, removable=True, git=git)
    sort = match.lastgroup if (match := _ENTRY.fullmatch(entry)) else None
    if sort is None or (kind == "folder" and sort not in ("cache", "state")):
        return replace(held, removable=is_lock)
    return Zone(_RULES[sort], path, removable=sort not in _KEPT, quiet=sort in _QUIET, git=git)
