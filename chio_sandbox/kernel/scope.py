"""A token's scope, compiled once for matching."""

from msgspec import Struct

from chio_sandbox.kernel import money, network, paths
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens import grant_rules
from chio_sandbox.kernel.tokens.token_format import TokenScope, ToolGrant


class Permit(Struct, frozen=True):
    """One tool grant that this kernel can enforce in full."""

    position: int
    server: str
    tool: str
    prefix: str | None
    hosts: tuple[str, ...]  # patterns that must all match
    members: tuple[tuple[str, str], ...]  # what the call's parameters, or the place that they name, must say
    max_calls: int | None
    budget: int | None  # nano-dollars
    needs_proof: bool
    is_delegable: bool
    carries: tuple[grant_rules.Rule | grant_rules.Opening, ...] = ()

    def holds_for(self, parameters: Json | None) -> bool:
        if parameters is None:
            return False
        stated = {**parameters.get("place", {}), **parameters}
        # A look-up of a name has no port, and passes if any is granted.
        members = (each for each in self.members if not (each[0] == "port" and stated.get("lookup")))
        return all(name in stated and str(stated[name]) == text for name, text in members) and all(
            network.host_matches(pattern, stated.get("host", "")) for pattern in self.hosts
        )


class Scope:
    def __init__(self, scope: TokenScope) -> None:
        ranked = sorted(
            enumerate(scope.grants),
            key=lambda item: (item[1].server_id == "*", item[1].tool_name == "*", -len(item[1].constraints)),
        )
        self.permits = [permit for item in ranked if (permit := _compile(*item))]
        carries = [each for permit in self.permits for each in permit.carries]
        self.rules = tuple(each for each in carries if isinstance(each, grant_rules.Rule))
        self.openings = tuple(each for each in carries if isinstance(each, grant_rules.Opening))
        self._covered: dict[str, tuple[str, ...]] = {
            access: tuple(
                paths.join(permit.prefix or "/", "")
                for permit in self.permits
                if permit.server in ("fs", "*") and permit.tool in (access, "*") and not permit.hosts + permit.members
            )
            for access in ("read", "write")
        }
        self._covered["any"] = self._covered["read"] + self._covered["write"]
        self._ways: dict[str, set[str]] = {}
        for prefix in (prefix.rstrip("/") or "/" for prefix in self._covered["any"]):
            for step in (prefix, *paths.ancestors(prefix)):
                if step != "/":
                    directory, name = paths.split(step)
                    self._ways.setdefault(directory, set()).add(name)

    def matches(self, server: str, tool: str, path: str | None = None, parameters: Json | None = None) -> list[Permit]:
        """The permits that cover a call, best first."""
        return [
            permit
            for permit in self.permits
            if permit.tool in (tool, "*")
            and permit.server in (server, "*")
            and (permit.prefix is None or (path is not None and paths.is_under(path, permit.prefix)))
            and (not (permit.hosts or permit.members) or permit.holds_for(parameters))
        ]

    def covers(self, path: str, access: str = "any") -> bool:
        """Whether `path` is granted for "read", for "write", or for either."""
        return f"{path}/".startswith(self._covered[access])

    def ways_from(self, directory: str) -> set[str]:
        """The names in `directory` that lead to a granted prefix."""
        return self._ways.get(directory, set())


def _compile(position: int, grant: ToolGrant) -> Permit | None:
    """Return None, which matches no call, for a grant that is unusable or has a condition that we don't enforce."""
    total = grant.max_total_cost
    if "invoke" not in grant.operations or grant.max_cost_per_invocation or (total and total.currency != "USD"):
        return None
    prefixes, hosts, members, carries = [], [], [], []
    for constraint in grant.constraints:
        match constraint.type, constraint.value:
            case "path_prefix", str(text) if prefix := paths.normalise(paths.from_wire(text)):
                prefixes.append(prefix)
            case "domain_exact", str(host) if "*" not in host:
                hosts.append(host)
            case "domain_glob", str(pattern):
                hosts.append(pattern)
            case "custom", [grant_rules.RULE | grant_rules.OPENS as name, str(text)] if each := grant_rules.parse(
                name, text
            ):
                carries.append(each)
            case "custom", [str(name), str(text)]:
                members.append((name, text))
            case _:
                return None
    narrowest = max(prefixes, key=len, default=None)
    if narrowest and not all(paths.is_under(narrowest, prefix) for prefix in prefixes):
        return None
    return Permit(
        position,
        grant.server_id,
        grant.tool_name,
        narrowest,
        tuple(hosts),
        tuple(members),
        grant.max_invocations,
        total.units * money.PER_CENT if total else None,
        grant.dpop_required,
        "delegate" in grant.operations,
        tuple(carries),
    )
