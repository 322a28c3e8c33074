"""A signed grant."""

import os
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar, Unpack

from chio_sandbox.admin import manage_grants
from chio_sandbox.api.arguments import Bounds, Path, with_bounds
from chio_sandbox.api.people import Agent, name_of
from chio_sandbox.api.typecheck import checked
from chio_sandbox.api.usd import USD
from chio_sandbox.config.options import RunOptions
from chio_sandbox.diagnostics.describe import table
from chio_sandbox.kernel import fleet
from chio_sandbox.records import grant_facts
from chio_sandbox.store.state_dir import StateDir

_Value = TypeVar("_Value")


@checked
class Grant:
    """From `Computer.grant`, `Fork.grant`, `Grant.delegate` or `Computer.load_grant`. What can change is read anew."""

    def __init__(self, state: StateDir, grant_id: str) -> None:
        self._state = state
        self.id = grant_id

    def delegate(self, *, to: Agent | str, share_bps: int | None = None, **bounds: Unpack[Bounds]) -> "Grant":
        """A child that has at most what this one has. What is left out is this one's. Raises DelegationError."""
        options = with_bounds(RunOptions(from_api=True, agent=name_of(to), share=share_bps), bounds)
        inherits = "/" if bounds.get("resources") is None else None
        child = manage_grants.delegate(self._state, self.id, options, inherits)
        return Grant(self._state, child["id"])

    def revoke(self, *, by: Agent | str | None = None) -> None:
        """End this grant, all that were delegated from it, and their runs."""
        manage_grants.revoke(self._state, self.id, name_of(by))

    def export(self, path: Path) -> None:
        """Write the token to a file that `chio-run --grant` takes."""
        manage_grants.export(self.token, os.fspath(path), self._state)

    def describe(self) -> str:
        return "\n".join(table(grant_facts.rows(self._facts)))

    @property
    def token(self) -> dict[str, Any]:
        """In Chio's wire format."""
        return manage_grants.token_of(self._state, self.id)

    @property
    def agent(self) -> str | None:
        return self._fact("agent", str)

    @property
    def is_fleet(self) -> bool:
        """Whether it holds in any project."""
        return fleet.holds_anywhere(self.token)

    @property
    def is_shared(self) -> bool:
        """Whether it is kept in the shared ledger, and not in one state directory."""
        return fleet.is_shared(self.id)

    @property
    def parent(self) -> "Grant | None":
        return self._fact("parent", lambda parent: Grant(self._state, parent))

    @property
    def resources(self) -> dict[str, list[str]]:
        return dict(self._facts["resources"])

    @property
    def rules(self) -> list[dict[str, Any]]:
        """Each has the "name", "deny" and "paths" of a rule that holds in every run under this grant."""
        return list(self._facts["rules"])

    @property
    def status(self) -> str:
        """One of "live", "expired" and "revoked". One that was added to a run may be "used" or "ended"."""
        return str(self._facts["status"])

    @property
    def expires_at(self) -> datetime:
        return datetime.fromtimestamp(self._facts["expires_at"], UTC)

    @property
    def budget(self) -> USD | None:
        return self._fact("budget", USD)

    @property
    def spent(self) -> USD:
        """With what its descendants have spent, and what is held just now."""
        return USD(self._facts["spent"])

    @property
    def max_calls(self) -> int | None:
        return self._fact("max_calls", int)

    @property
    def calls_used(self) -> int | None:
        """Of `max_calls`. Without that cap, calls are not counted."""
        return self._fact("calls_used", int)

    @property
    def share_bps(self) -> int | None:
        return self._fact("share_bps", int)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grant) and self.id == other.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Grant {self.id}>"

    @property
    def _facts(self) -> dict[str, Any]:
        return manage_grants.facts(self._state, self.id)

    def _fact(self, name: str, kind: Callable[[Any], _Value]) -> _Value | None:
        value = self._facts[name]
        return None if value is None else kind(value)
