"""Fleet grants, which hold in any project, and the machines that trust each other to run under them."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens.rights import Rights
from chio_sandbox.kernel.tokens.token_format import Constraint, Token, ToolGrant

# A grant is kept, counted and revoked in one place, which its signed id names. So no budget can be spent twice.
SHARED_PREFIX = "fleet-"
PLACE = {"fleet": "any project"}  # what a fleet grant says in place of a computer and a fork

NOT_JOINED = "this machine has not joined the fleet"
REMOVED = "this machine has been removed from the fleet"
ISSUER_REMOVED = "the machine that issued the grant has been removed from the fleet"
REMEDIES = {
    NOT_JOINED: "join it with 'chioctl fleet join --name NAME'",
    REMOVED: "its key is refused for good, so it can join again only with a new CHIO_HOME",
    ISSUER_REMOVED: "issue a new grant on a joined machine",
}


class Machine(Struct, frozen=True):
    key: str
    name: str
    joined_at: int
    removed_at: int | None = None


class Cap(Struct, frozen=True):
    """A bound that settings put on one run under a fleet grant, together with its sub-workers."""

    most: int  # seconds, calls or cents
    origin: str
    id: str  # new for each run

    def counter(self, root_id: str) -> str:
        """It is kept with the grant's own, so that one step checks both."""
        return f"{root_id}#run:{self.id}"


class Machines(Protocol):
    """Live runs ask as often as they ask about revocations. Either method may raise StateError."""

    def machine(self, key: str) -> Machine | None: ...

    def shared_account(self, key: str) -> Account | None:
        """Of an agent that holds a grant in the shared ledger."""


class Membership(Struct, frozen=True):
    """A machine's view of its fleet. As a set of issuers it has removed ones too, so that a refusal can say why."""

    machines: Machines
    key: str  # this machine's

    def __contains__(self, issuer: object) -> bool:
        return isinstance(issuer, str) and self.machines.machine(issuer) is not None

    def objection(self, issuers: Iterable[str] = ()) -> str | None:
        """Why this machine may not act in the fleet, or use a grant from these issuers."""
        if (own := self.machines.machine(self.key)) is None:
            return NOT_JOINED
        if own.removed_at is not None:
            return REMOVED
        others = map(self.machines.machine, set(issuers))
        return None if all(each and each.removed_at is None for each in others) else ISSUER_REMOVED

    def agent_of(self, subject: str) -> str | None:
        """No key leaves its machine, so elsewhere the agent of this name acts for `subject`."""
        account = self.machines.shared_account(subject)
        return account.name if account else None


def is_shared(name: str) -> bool:
    """Whether a grant's id, or the name of one of its counters, belongs to the shared ledger."""
    return name.startswith(SHARED_PREFIX)


def holds_anywhere(token: Json) -> bool:
    """Whether a well-formed token is a fleet grant, or descends from one."""
    constraints = (each for grant in token["scope"].get("grants", ()) for each in grant.get("constraints", ()))
    return any(each.get("value") == [*item] for each in constraints for item in PLACE.items())


def narrowed(token: Token, within: Rights, lifetime: Cap | None, now: int) -> Token:
    """As a project's own settings leave it. Each part keeps all its constraints, so that it can only have less."""

    def parts(grant: ToolGrant) -> Iterator[ToolGrant]:
        if grant.server_id != "fs":
            yield grant
            return
        own = {each.value for each in grant.constraints if each.type == "path_prefix" and isinstance(each.value, str)}
        allowed = [paths.to_wire(prefix) for prefix, operations in within.items() if grant.tool_name in operations]
        if own.intersection(allowed):
            yield grant
        else:
            yield from (replace(grant, constraints=(*grant.constraints, Constraint("path_prefix", p))) for p in allowed)

    grants = tuple(part for grant in token.scope.grants for part in parts(grant))
    end = min(token.expires_at, now + lifetime.most) if lifetime else token.expires_at
    return replace(token, scope=replace(token.scope, grants=grants), expires_at=end)
