"""The one door. Every broker brings its calls here, and the first check that fails ends the call.

1. Issuer, signature and shape of the token, and its subject: once, since a token never changes.
2. Time.
3. Scope, for every path that the call touches.
4. Call counts.
5. Guards.
6. The receipt is stored. Only then does `admit` return, and only then may the broker act.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from chio_sandbox.kernel import paths, tokens
from chio_sandbox.kernel.calls import Action, Call, Files, Guard, Refusal, Refused, Touch
from chio_sandbox.kernel.canonical import Json
from chio_sandbox.kernel.chain import Recorder
from chio_sandbox.kernel.errors import FormatError, StateError
from chio_sandbox.kernel.routine import is_routine
from chio_sandbox.kernel.scope import Scope

KERNEL = "kernel"
OUTSIDE_THE_GRANT = "outside the grant"
EXPIRED = "the grant has expired"
NO_CALLS_LEFT = "the grant's calls are used up"


class Ledger(Protocol):
    def used(self, counter: str) -> int: ...

    def take(self, caps: Mapping[str, int]) -> bool:
        """Add one to every counter, or to none if any has reached its cap."""


class Policy(Struct, frozen=True):
    trusted_issuers: Collection[str]
    guards: Sequence[Guard] = ()
    workspace_parents: Collection[str] = ()


class Kernel:
    """Admission for one worker. `caller` is the key that the supervisor bound to the worker's channels."""

    def __init__(
        self,
        token: Json,
        caller: str,
        policy: Policy,
        *,
        files: Files,
        ledger: Ledger,
        recorder: Recorder,
        clock: Callable[[], float],
        on_decision: Callable[[Call, Refusal | None, bool], None] = lambda call, refusal, routine: None,
    ) -> None:
        self._policy = policy
        self._files = files
        self._ledger = ledger
        self._recorder = recorder
        self._clock = clock
        self._on_decision = on_decision
        self._hiding_guards = [guard for guard in policy.guards if guard.hides]
        self._notes: Json = {}
        self._ended: str | None = None
        self._has_exit = False
        try:
            self._token = tokens.decode(token)
            self._ended = _token_defect(token, self._token, caller, policy)
        except FormatError as error:
            self._token = tokens.Token("invalid", "", "", tokens.TokenScope(), 0, 0, "")
            self._ended = f"the grant is malformed: {error}"
        self._scope = Scope(tokens.TokenScope() if self._ended else self._token.scope)
        if not self._ended:
            self._notes["attribution"] = {
                "subject_key": self._token.subject,
                "issuer_key": self._token.issuer,
                "delegation_depth": len(self._token.delegation_chain),
            }

    def admit(self, call: Call) -> None:
        """Decide a call, count it and record it. Raises Refused, or whatever kept its receipt from the log."""
        caps: dict[str, int] = {}
        refusal = self._decide(call, caps)
        if refusal is None and caps and not self._ledger.take(caps):
            refusal = Refusal(KERNEL, NO_CALLS_LEFT)
        self._conclude(call, refusal)

    def check(self, call: Call) -> None:
        """Like `admit`, for what is not a call of its own: it isn't counted, and only a refusal is recorded."""
        refusal = self._decide(call, None)
        if refusal:
            self._conclude(call, refusal)

    def sees(self, path: str) -> bool:
        """Whether a name is present in the worker's view. Records nothing."""
        if self.why_ended() or not self._is_visible(path):
            return False
        return not self._hiding_guards or self._guard_refusal(Touch(Action.SEE, path)) is None

    def ways_through(self, folder: str) -> Collection[str] | None:
        """For a folder that is only on the way to granted paths, the names that lead to them."""
        if self._scope.matches("fs", "read", folder):
            return None
        return self._scope.ways_from(folder) or None

    def judges_content(self, path: str) -> bool:
        try:
            return any(guard.judges_content(path, self._files) for guard in self._policy.guards)
        except Exception:
            return True  # so no write gets past a guard that can't tell

    def why_ended(self) -> str | None:
        """Why the grant admits nothing just now. Brokers ask before each use of an admitted handle."""
        if self._ended is None:
            status = tokens.time_status(self._token, self._clock())
            if status == "not_yet_valid":
                return "the grant is not valid yet"
            if status == "expired":
                self._ended = EXPIRED  # a clock that is set back must not revive it
        return self._ended

    def keeps_open(self, path: str) -> bool:
        """Whether a handle that was admitted on this path may still be used."""
        return self.why_ended() is None

    def abandon(self, call: Call) -> None:
        """Record that an undecided call was given up."""
        with suppress(Refused):
            self._conclude(call, Refusal(KERNEL, "the caller stopped waiting"))

    def end(self, reason: str) -> None:
        self._ended = self._ended or reason

    def close(self, outcome: Json) -> None:
        """Record how the run ended and seal the log. This reports a fact, so an ended grant can't refuse it."""
        self.end("the run has ended")
        self._record(Call("process", "exit", outcome), {"verdict": "allow"}, self._notes)
        self._has_exit = True
        self._recorder.seal(int(self._clock()))

    def _decide(self, call: Call, caps: dict[str, int] | None) -> Refusal | None:
        if reason := self.why_ended():  # (1), (2)
            return Refusal(KERNEL, reason)
        if not call.touches and (call.server == "fs" or not self._scope.matches(call.server, call.tool)):
            return Refusal(KERNEL, OUTSIDE_THE_GRANT)
        for touch in call.touches:  # (3)
            if not self._in_scope(touch):
                return Refusal(KERNEL, OUTSIDE_THE_GRANT, touch)
        if caps is not None and not self._choose_counters(call, caps):  # (4)
            return Refusal(KERNEL, NO_CALLS_LEFT)
        try:
            for touch in call.touches:  # (5)
                if refusal := self._guard_refusal(touch):
                    return refusal
                for implied in self._implied_by(touch):
                    if reason := self.why_ended():  # a large folder takes long
                        return Refusal(KERNEL, reason)
                    if refusal := self._touch_refusal(implied):
                        return refusal
        except Exception as error:
            return Refusal(KERNEL, f"what the call would move could not be checked ({_describe(error)})")
        return None

    def _in_scope(self, touch: Touch) -> bool:
        if touch.action is Action.SEE:
            return self._is_visible(touch.path)
        return paths.is_normal(touch.path) and bool(self._scope.matches("fs", touch.access, touch.path))

    def _is_visible(self, path: str) -> bool:
        return paths.is_normal(path) and (self._scope.covers(path) or bool(self._scope.ways_from(path)))

    def _touch_refusal(self, touch: Touch) -> Refusal | None:
        return self._guard_refusal(touch) if self._in_scope(touch) else Refusal(KERNEL, OUTSIDE_THE_GRANT, touch)

    def _guards_of(self, touch: Touch) -> Sequence[Guard]:
        return self._hiding_guards if touch.action is Action.SEE else self._policy.guards

    def _guard_refusal(self, touch: Touch) -> Refusal | None:
        for guard in self._guards_of(touch):
            try:
                reason = guard.objection(touch, self._files)
            except Exception as error:
                reason = f"the guard could not decide ({_describe(error)})"
            if reason:
                return Refusal(guard.name, reason, touch)
        return None

    def _implied_by(self, touch: Touch) -> Iterator[Touch]:
        """A new name must give no more access than the old one, to the thing moved and to all beneath it."""
        if touch.source is None:
            return
        yield from self._exposed(touch.source, touch.path)
        if touch.kind == "folder":
            for old, kind in self._files.walk(touch.source):
                new = paths.rebase(old, touch.source, touch.path)
                yield Touch(Action.REMOVE, old)
                yield Touch(Action.PLACE, new, kind, source=old, moved=(touch.source, touch.path))
                yield from self._exposed(old, new)

    def _exposed(self, old: str, new: str) -> Iterator[Touch]:
        for action in (Action.READ, Action.SEE):
            if not self._surely_refuses(Touch(action, new)):
                yield Touch(action, old)

    def _surely_refuses(self, touch: Touch) -> bool:
        """A guard that looks at the file would judge the one about to be replaced, so its word doesn't count."""
        return not self._in_scope(touch) or any(
            guard.by_path and guard.objection(touch, self._files) for guard in self._guards_of(touch)
        )

    def _choose_counters(self, call: Call, caps: dict[str, int]) -> bool:
        """Fill `caps` with the counters that this call draws on. False if one that it needs is spent."""
        uses: list[tuple[str, str | None]] = [(touch.access, touch.path) for touch in call.touches]
        for tool, path in uses or [(call.tool, None)]:
            for permit in self._scope.matches(call.server, tool, path):
                if permit.max_calls is None:
                    break
                counter = f"{self._token.id}#{permit.position}"
                if self._ledger.used(counter) < permit.max_calls:
                    caps[counter] = permit.max_calls
                    break
            else:
                return False
        budget = self._token.aggregate_invocation_budget
        if budget is None or call.server == "process":  # the launch is ours, not one of the worker's calls
            return True
        counter = f"{self._token.id}#all"
        caps[counter] = budget.max_invocations
        return self._ledger.used(counter) < budget.max_invocations

    def _conclude(self, call: Call, refusal: Refusal | None) -> None:  # (6)
        if refusal is None:
            self._record(call, {"verdict": "allow"}, self._notes)
            self._on_decision(call, None, False)
            return
        notes = dict(self._notes)
        touch = refusal.touch
        if routine := touch is not None and is_routine(touch, self._policy.workspace_parents):
            notes["routine"] = True
        if touch and touch.path != call.touches[0].path:
            notes["refused_path"] = paths.to_wire(touch.path)
        decision = {"verdict": "deny", "guard": refusal.guard, "reason": paths.to_wire(refusal.reason)}
        self._record(call, decision, notes)
        self._on_decision(call, refusal, routine)
        raise Refused(refusal)

    def _record(self, call: Call, decision: Json, notes: Json) -> None:
        if self._has_exit:  # a later line would make an honest log look tampered with
            raise StateError("the run has ended, and its log takes no more receipts")
        self._recorder.record(call, decision, capability_id=self._token.id, now=int(self._clock()), notes=notes)


def _token_defect(wire: Json, token: tokens.Token, caller: str, policy: Policy) -> str | None:
    if token.issuer not in policy.trusted_issuers:
        return "the grant's issuer is not trusted"
    if not tokens.signature_valid(wire):
        return "the grant's signature does not hold"
    if token.caveats:
        return "the grant has caveats, which this kernel does not enforce"
    budget = token.aggregate_invocation_budget
    if (
        token.delegation_chain
        or token.attenuation_proof is not None
        or token.scope_attenuations
        or token.budget_share_bps is not None
        or (budget and (budget.scope != "capability" or budget.root_binding is not None))
    ):
        return "the grant is delegated, and this kernel admits only root grants"
    if token.subject != caller:
        return "the grant was issued to another agent"
    return None


def _describe(error: Exception) -> str:
    # The message of an arbitrary exception might quote a file's contents, which receipts never hold.
    return error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
