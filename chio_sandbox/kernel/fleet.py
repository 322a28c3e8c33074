"""Fleet grants, which hold in any project, and the machines that trust each other to run under them."""

from typing import Protocol

from msgspec import Struct

from chio_sandbox.kernel.accounts import Account

# A grant is kept, counted and revoked in one place, which its signed id names. So no budget can be spent twice.
SHARED_PREFIX = "fleet-"


class Machine(Struct, frozen=True):
    key: str
    name: str
    joined_at: int
    removed_at: int | None = None


class Machines(Protocol):
    """Live runs ask as often as they ask about revocations. Either method may raise StateError."""

    def machine(self, key: str) -> Machine | None: ...

    def shared_account(self, key: str) -> Account | None:
        """Of an agent that holds a grant in the shared ledger."""


def is_shared(name: str) -> bool:
    """Whether a grant's id, or the name of one of its counters, belongs to the shared ledger."""
    return name.startswith(SHARED_PREFIX)
