"""What a shared ledger keeps beside grants and counters: the machines that have joined it, and how far each log came.

Any method may raise StateError. Times are by the ledger's clock, since the machines' clocks differ.
"""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.fleet import Machine, Machines


class Checkpoint(NamedTuple):
    """A machine's word that a run's log began so. The first of a run has no receipts, and an empty head."""

    run: str
    machine: str  # its public key
    receipts: int
    head: str  # the hash of receipt number `receipts`
    is_last: bool = False


class FleetStore(Machines, Protocol):
    def now(self) -> float: ...

    def machines(self) -> list[Machine]:
        """Oldest first, with those that were removed."""

    def join(self, key: str, name: str) -> None:
        """Does nothing if the key was ever there, or if a machine that is not removed has the name."""

    def remove(self, key: str) -> None:
        """For good. Live runs learn of it as they do of a revocation."""

    def share_account(self, key: str, account: Account) -> None:
        """Add or replace it. Live runs learn of this too."""

    def record(self, checkpoints: Collection[Checkpoint]) -> None:
        """Only ever adds. It skips one whose machine is not joined just now, or whose run has its last one already.

        It also skips one that repeats a machine, run, count of receipts and `is_last`.
        """

    def checkpoints_of(self, run: str) -> list[Checkpoint]:
        """In the order of their receipts, with a last one after its equal."""

    def checkpoints_by(self, machine: str) -> list[Checkpoint]:
        """By run, and then in that order."""
