"""A token's scope, compiled once for matching."""

from typing import NamedTuple

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.tokens import TokenScope, ToolGrant


class Permit(NamedTuple):
    """One tool grant that this kernel can enforce in full."""

    position: int
    server: str
    tool: str
    prefix: str | None
    max_calls: int | None


class Scope:
    def __init__(self, scope: TokenScope) -> None:
        ranked = sorted(
            enumerate(scope.grants),
            key=lambda item: (item[1].server_id == "*", item[1].tool_name == "*", -len(item[1].constraints)),
        )
        self._permits = [permit for item in ranked if (permit := _compile(*item))]
        self._file_prefixes = {
            permit.prefix or "/"
            for permit in self._permits
            if permit.server in ("fs", "*") and permit.tool in ("read", "write", "*")
        }
        self._covered = tuple(paths.join(prefix, "") for prefix in self._file_prefixes)
        self._ways: dict[str, set[str]] = {}
        for prefix in self._file_prefixes:
            for step in (prefix, *paths.ancestors(prefix)):
                if step != "/":
                    folder, name = paths.split(step)
                    self._ways.setdefault(folder, set()).add(name)

    def matches(self, server: str, tool: str, path: str | None = None) -> list[Permit]:
        """The permits that cover a call, best first."""
        return [
            permit
            for permit in self._permits
            if permit.tool in (tool, "*")
            and permit.server in (server, "*")
            and (permit.prefix is None or (path is not None and paths.is_under(path, permit.prefix)))
        ]

    def covers(self, path: str) -> bool:
        """Whether `path` is granted for reading or for writing."""
        return f"{path}/".startswith(self._covered)

    def ways_from(self, folder: str) -> set[str]:
        """The names in `folder` that lead to a granted prefix."""
        return self._ways.get(folder, set())


def _compile(position: int, grant: ToolGrant) -> Permit | None:
    """None for a grant that matches no call, as one with a condition that we don't enforce must."""
    if "invoke" not in grant.operations or grant.dpop_required:
        return None
    if grant.max_cost_per_invocation is not None or grant.max_total_cost is not None:
        return None
    prefixes = []
    for constraint in grant.constraints:
        if constraint.type != "path_prefix" or not isinstance(constraint.value, str):
            return None
        prefix = paths.normalise(paths.from_wire(constraint.value))
        if prefix is None:
            return None
        prefixes.append(prefix)
    narrowest = max(prefixes, key=len, default=None)
    if narrowest and not all(paths.is_under(narrowest, prefix) for prefix in prefixes):
        return None
    return Permit(position, grant.server_id, grant.tool_name, narrowest, grant.max_invocations)
