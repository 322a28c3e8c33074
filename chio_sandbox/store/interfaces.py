"""What several machines could share: grants, runs, approvals and the ledger. A store back end implements these.

They extend `kernel/interfaces.py` with what only supervisors and chioctl need. Each method is atomic by itself, so no
caller holds a transaction. Any of them may raise StateError. tests/store/test_contract.py is their contract.
"""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from msgspec import Struct

from chio_sandbox.kernel.interfaces import ApprovalQueue, Ledger, Registry
from chio_sandbox.kernel.receipts.canonical import Json

_MAX_PREVIEW = 4000


class GrantRecord(Struct, frozen=True):
    token: Json
    revoked_at: int | None
    revoked_by: str | None


class GrantStore(Registry, Protocol):
    """Lists are oldest first. A revocation, and a change to an account or a consent, outlive a power cut."""

    def register(self, token: Json) -> None: ...

    def register_child(self, root_id: str, issue: Callable[[], Json], run: str | None = None) -> Json:
        """Register what `issue` returns, under the lock of `Ledger.reserve`, so that the share it found free stays so.

        `run` is the coordinator's, for a sub-worker's grant. The share then lapses when that run ends.
        """

    def suppose(self, token: Json) -> None:
        """Let `token()` answer as if it were registered, to ask what a grant would allow without storing one."""

    def revoke(self, grant_id: str, by: str, now: int) -> None: ...

    def grant(self, grant_id: str) -> GrantRecord | None: ...

    def grants(self) -> list[GrantRecord]: ...

    def grant_ids(self, by_people: bool = False, only_local: bool = False) -> list[str]:
        """Oldest first. `by_people` leaves out those that a run issued, to a sub-worker or a tool server.

        `only_local` leaves out those in a shared ledger, which may be out of reach.
        """

    def children(self, parent_id: str) -> list[GrantRecord]: ...

    def change_account(
        self, public_key: str, name: str, changes: Mapping[str, Any], more_hosts: Collection[str] = ()
    ) -> None: ...

    def add_consent(self, consent: Json) -> None:
        """Adding it again does not undo its withdrawal."""

    def withdraw_consent(self, consent_id: str, now: int) -> None: ...

    def consents(self) -> list[tuple[Json, int | None]]:
        """Every consent, with the time that it was withdrawn, if it was."""


class RunRecord(Struct, frozen=True):
    id: str
    agent: str
    receipts: int | None  # these two are None until the run has sealed its log
    head: str | None


class RunStatus(Struct, frozen=True):
    """What a run started as, and how far it has come."""

    id: str
    agent: str
    grant_id: str
    started_at: int
    computer: str | None = None
    fork: str | None = None
    parent: str | None = None  # the coordinator's run, for a sub-worker
    pid: int | None = None
    command: str | None = None
    issued: bool = False  # whether it issued its own grant
    allowed: int = 0
    refused: int = 0
    spent: int = 0  # nano-dollars


class Removal(Struct, frozen=True):
    run: str
    receipts: int | None  # None if it never sealed its log
    removed_at: int
    was_asked: bool  # by `chioctl gc`, and not by the bounds on old runs


class RunStore(Protocol):
    """Lists are oldest first. `counts` are of the calls allowed, the calls refused and the money spent."""

    def begin(self, run: RunStatus, own_grant: Json | None = None) -> None:
        """Registers `own_grant` too. From now on, `remove` keeps the run's grant."""

    def note_progress(self, run: str, counts: tuple[int, int, int]) -> None:
        """Never waits, and may skip an update."""

    def finish(self, run: str, receipts: int, head: str | None, counts: tuple[int, int, int] = (0, 0, 0)) -> None: ...

    def records(self) -> list[RunRecord]: ...

    def status_of(self, run: str) -> RunStatus | None: ...

    def unsealed(self) -> list[RunStatus]:
        """Those that are live, and those that were interrupted."""

    def on_computer(self, computer: str) -> list[RunStatus]: ...

    def under_grant(self, grant_id: str) -> list[RunStatus]: ...

    def subworkers_of(self, run: str) -> list[RunStatus]: ...

    def descendants_of(self, run: str) -> list[RunStatus]:
        return [each for child in self.subworkers_of(run) for each in (child, *self.descendants_of(child.id))]

    def finished_own_grants(self) -> set[str]:
        """The grants that runs issued for themselves, where those runs have sealed their logs."""

    def dead_grants(self, without_runs: Collection[str], now: float, before: float) -> list[str]:
        """What `retention.dead_grants` says of the stored grants and runs."""

    def remove(self, runs: Collection[str], now: float, before: float, was_asked: bool) -> list[str]:
        """Remove runs, and return the dead grants that went with them. The runs' open holds stay charged."""

    def removals(self) -> list[Removal]:
        """In the order of the runs' ids."""

    def numbered(self, first: int, others: Collection[int]) -> dict[int, RunRecord | Removal]:
        """The runs from number `first` on, and `others`, in order. Each that begins gets a higher number than any."""


class Question(Struct, frozen=True):
    id: str
    run: str
    summary: str
    tier: str
    preview: str
    deadline: float

    @classmethod
    def new(cls, run: str, summary: str, tier: str, preview: str, deadline: float) -> "Question":
        if len(preview) > _MAX_PREVIEW:  # whoever approves must know that there is more
            preview = f"{preview[:_MAX_PREVIEW]} [and {len(preview) - _MAX_PREVIEW:,} more characters]"
        summary, preview = (text.encode(errors="backslashreplace").decode() for text in (summary, preview))
        return cls(f"ask-{os.urandom(5).hex()}", run, summary, tier, preview, deadline)


class ApprovalStore(ApprovalQueue, Protocol):
    def waiting(self, now: float) -> list[Question]:
        """The open questions of all live runs, oldest first."""

    def answer(self, question: str, allows: bool, by: str, now: float) -> bool:
        """False if it is too late, or another answer came first."""


class Liveness(Protocol):
    def is_live(self, run: str) -> bool:
        """False only if its supervisor has gone or has yet to open its log, since the run's shares then lapse."""


class SharedState(Protocol):
    """One back end."""

    registry: GrantStore
    runs: RunStore
    liveness: Liveness

    def ledger(self, run: str = "") -> Ledger:
        """The holds that it opens are `run`'s."""

    def approvals(self, run: str = "", on_asking: Callable[[Question], None] = ...) -> ApprovalStore:
        """The questions that it asks are `run`'s."""

    def close(self) -> None: ...
