"""Grants as people state them, such as {"/workspace": {"read"}}, and as the tool grants of a token."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from chio_sandbox.kernel import network, paths
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.scope import Permit, Scope

Rights = Mapping[str, frozenset[str]]

DELEGATE = "delegate"


class Right(Struct, frozen=True):
    """One operation on one resource."""

    resource: str
    operation: str
    server: str
    tool: str
    is_delegable: bool
    host: str | None = None
    port: int | None = None

    def constraints(self) -> list[Json]:
        if self.server == "fs":
            return [{"type": "path_prefix", "value": paths.to_wire(self.resource)}]
        if self.host is None:
            return []
        return [
            {"type": "domain_glob" if "*" in self.host else "domain_exact", "value": self.host},
            {"type": "custom", "value": ["port", str(self.port)]},
        ]

    def lies_within(self, permit: Permit) -> bool:
        return (
            permit.server in (self.server, "*")
            and permit.tool in (self.tool, "*")
            and (permit.prefix is None or (self.server == "fs" and paths.is_under(self.resource, permit.prefix)))
            and all(self.host is not None and network.pattern_within(self.host, outer) for outer in permit.hosts)
            and all(member == ("port", str(self.port)) for member in permit.members)
        )


def each(rights: Rights) -> Iterator[Right]:
    for resource, operations in rights.items():
        delegable = DELEGATE in operations
        name, _, tool = resource.removeprefix("/").partition("/")[2].partition("/")
        for operation in sorted(operations - {DELEGATE}):
            if operation == "connect":
                host, port = network.parse_target(resource.removeprefix("/net/"))
                for number in network.ports(port):
                    yield Right(resource, operation, "net", operation, delegable, host, number)
            elif operation != "invoke":
                yield Right(resource, operation, "fs", operation, delegable)
            elif resource.startswith("/models/"):
                yield Right(resource, operation, "models", name, delegable)
            else:
                yield Right(resource, operation, f"{resource.split('/')[1]}.{name}", tool or "*", delegable)


def of_scope(scope: Scope) -> dict[str, frozenset[str]]:
    """The inverse of `each`, for the tokens that this kernel issues."""
    rights: dict[str, frozenset[str]] = {}
    for permit in sorted(scope.permits, key=lambda permit: permit.position):
        if permit.server == "fs":
            resource, operation = permit.prefix or "/", permit.tool
        elif permit.server == "net":
            # A child keeps its parent's patterns, and adds its own last.
            host, port = permit.hosts[-1], int(dict(permit.members)["port"])
            resource, operation = f"/net/{network.show_target(host, port)}", "connect"
        elif permit.server != "process":
            resource, operation = f"/{permit.server.replace('.', '/', 1)}/{permit.tool}".removesuffix("/*"), "invoke"
        else:
            continue
        gained = {operation, DELEGATE} if permit.is_delegable else {operation}
        rights[resource] = rights.get(resource, frozenset()) | gained
    return rights


def names_under(rights: Rights, top: str) -> list[str]:
    """Those that may be invoked, for `top` "/models", "/tools" or "/credentials"."""
    granted = (resource for resource, operations in rights.items() if "invoke" in operations)
    return list(dict.fromkeys(resource.split("/")[2] for resource in granted if paths.is_under(resource, top)))
