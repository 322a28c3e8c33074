"""Checking a log against the shared ledger, since a machine holds its own key and could sign its history anew."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from chio_sandbox.errors import FormatError
from chio_sandbox.kernel.fleet import Membership
from chio_sandbox.kernel.receipts.canonical import parse
from chio_sandbox.kernel.receipts.signing import is_public_key
from chio_sandbox.kernel.receipts.verifier import Audit, without_end
from chio_sandbox.records.verify.verdict import LogVerdict, Status
from chio_sandbox.store.fleet import Checkpoint, FleetStore


def claims(first_line: bytes) -> tuple[str | None, str | None]:
    """The key that a log or a bundle says that it is signed with, and a log's run. Neither is verified."""
    with suppress(FormatError):
        match parse(without_end(first_line)):
            case {"bundle": {"kernel_key": key}} if is_public_key(key):
                return key, None
            case {"kernel_key": key, "metadata": {"run": str(run)}} if is_public_key(key):
                return key, run
    return None, None


class Witness:
    """What the ledger has of one machine's logs. With no ledger it has nothing, and objects to nothing."""

    def __init__(self, ledger: FleetStore | None, own_key: str, claimed_key: str | None = None) -> None:
        """`key` becomes the claimed one only if that machine is or was joined, and this one is."""
        self._ledger = ledger
        self._is_joined = ledger is not None and not Membership(ledger, own_key).objection()
        is_trusted = ledger and claimed_key and self._is_joined and ledger.machine(claimed_key)
        self.key = claimed_key if claimed_key and is_trusted else own_key
        self._is_own = self.key == own_key
        self._machine = ledger.machine(self.key) if ledger else None
        self.name = self._machine.name if self._machine else None

    def checkpoints(self, run: str | None) -> list[Checkpoint]:
        """Ask before reading the log, which may be growing."""
        found = self._ledger.checkpoints_of(run) if self._ledger and self._machine and run and run.isprintable() else []
        return [each for each in found if each.machine == self.key]

    def objection(self, result: Audit, recorded: list[Checkpoint], may_be_partial: bool = False) -> str | None:
        """To a log whose lines all verify. If the ledger lacks the end of a whole one, it gets it now."""
        if self._ledger is None or self._machine is None:
            return None
        most = max((each.receipts for each in recorded), default=0)
        if result.receipts < most and not (may_be_partial and result.unfinished):
            return f"the log has {result.receipts} receipts, yet the ledger has a checkpoint after {most}"
        if any(each.is_last and each.receipts < result.receipts for each in recorded):
            return "the log goes on past the end that the ledger has"
        is_sealed = any(each.is_last for each in recorded)
        if self._machine.removed_at is not None:
            if not (self._is_own or is_sealed):
                return f"{self.name} was removed from the fleet before the ledger had this log's end"
        elif not is_sealed and result.problem is None and result.run and result.head:
            self._ledger.record([Checkpoint(result.run, self.key, result.receipts, result.head, True)])
        return None

    def runs(self) -> set[str]:
        """All that the ledger has heard of."""
        return {each.run for each in self._ledger.checkpoints_by(self.key)} if self._ledger else set()

    def missing(self, runs: Collection[str], place: str, status: Status) -> Iterator[LogVerdict]:
        for run in sorted(runs):
            problem = f"the ledger has run {run} of {self.name}, but its log is missing"
            yield LogVerdict(place, run, status, 0, problem, self.name)


def heads(recorded: list[Checkpoint]) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {}
    for each in recorded:
        found.setdefault(each.receipts, set()).add(each.head)
    return found
