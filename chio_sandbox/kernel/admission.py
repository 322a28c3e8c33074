"""Admission. Every broker brings its calls here, and the first check that fails ends the call.

1. The terms of `checks.py`: token, time, revocation, subject, host scope, scope, model, profile, tier, guards, consent.
2. Calls and money are left.
3. A person approves, where the gate asks for that.
4. The subject's key proves possession, where the grant asks for that.
5. The call is counted and its cost is held.
6. The receipt is stored. Only then does `admit` return, and only then may the broker act.
"""

import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from msgspec.structs import replace

from chio_sandbox.errors import BusyError, StateError
from chio_sandbox.kernel import further, money, paths
from chio_sandbox.kernel.approvals import Approvals
from chio_sandbox.kernel.budget import Exhausted
from chio_sandbox.kernel.calls import Access, Action, Call, Hold, Refusal, Refused, Touch, Undecided, resource_of
from chio_sandbox.kernel.checks import KERNEL, AdmissionPolicy, Judge
from chio_sandbox.kernel.interfaces import Annotator, ApprovalQueue, Ledger
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.receipts.chain import Recorder

_ALLOW: Json = {"verdict": "allow"}


class Kernel:
    """Admission for one worker. Any thread may call it."""

    def __init__(
        self,
        judge: Judge,
        *,
        ledger: Ledger,
        approvals: ApprovalQueue,
        annotator: Annotator,
        recorder: Recorder,
        clock: Callable[[], float],
        prove: Callable[[Call], Json | None] = lambda call: None,
        on_decision: Callable[[Call, Refusal | None, bool], None] = lambda call, refusal, routine: None,
        on_settled: Callable[[Json], None] = lambda parameters: None,
    ) -> None:
        self.judge = judge
        self.lock = threading.RLock()
        self.spent = 0  # nano-dollars, settled in this run
        self.receipts = 0
        self.annotator = annotator
        # For a call outside the scope. It can't admit: it raises Undecided, or returns notes for the refusal.
        self.on_outside: Callable[[Call, Refusal], Json] = lambda call, refusal: {}
        self._ledger = ledger
        self._recorder = recorder
        self._clock = clock
        self._prove = prove
        self._on_decision = on_decision
        self._on_settled = on_settled
        self._approvals = Approvals(approvals, clock, judge.policy.approval_seconds)
        self._asks = "ask" in judge.policy.gate.values()
        self._needs_proof = any(permit.needs_proof for permit in judge.scope.permits)
        self._is_plain = not (self._asks or self._needs_proof or judge.budget.counts_calls or judge.policy.private)
        self._holds_made = 0
        self._has_exit = False
        self._notes: Json = {}
        if judge.lineage:
            self._notes["attribution"] = {
                "subject_key": judge.token.subject,
                "issuer_key": judge.token.issuer,
                "delegation_depth": len(judge.token.delegation_chain),
            }

    def admit(self, call: Call) -> Hold | None:
        """Decide a call, count it and record it. Raises Refused, Undecided, or what kept it from the log."""
        with self.lock:
            judge, notes = self.judge, self._notes
            if judge.is_stale():
                judge.refresh()
            refusal, hold = judge.refusal(call), None
            if refusal is None and not (self._is_plain and call.cost is None) and not call.is_exec:
                notes = dict(notes)
                try:
                    refusal, hold = self._take(call, notes)
                except BusyError:  # it can't be counted now, so it waits, and calls that need no count go on
                    raise Undecided(call, lambda: True) from None
            self._conclude(call, refusal, notes, hold)
            return hold

    def extend(self, wire: Json, policy: AdmissionPolicy, parameters: Json) -> None:
        """Add a further grant, once its receipt is stored. `policy` has the guards for what it adds."""
        with self.lock:
            grant = self.judge.verified_further(wire)
            self._record(Call("process", "allow", {**parameters, "grant": wire}), _ALLOW, self._notes, grant.token.id)
            self._is_plain &= not further.is_for_one_call(grant)
            self.judge.further.append(grant)
            self.judge.rescope(policy)
            self.judge.refresh()

    def check(self, call: Call) -> None:
        """Like `admit`, for what is not a call of its own: it isn't counted, and only a refusal is recorded."""
        with self.lock:
            self._catch_up()
            # A file look-up needs no calls left. Other checks precede a call, as a DNS look-up precedes a connect.
            if refusal := self.judge.refusal(call) or (None if call.touches else self.judge.calls_refusal(call)):
                self._conclude(call, refusal, self._notes)

    def abandon(self, call: Call) -> None:
        """Record that an undecided call was given up."""
        with self.lock, suppress(Refused):
            self._conclude(call, Refusal(KERNEL, "it was given up while it waited", None, "approval"), self._notes)

    def settle(self, hold: Hold, cost: int, details: Json) -> None:
        """Charge what a call really cost. This reports a fact, so an ended grant can't refuse it."""
        with self.lock:
            if hold not in self.judge.budget.open_holds:
                return
            amounts = {"held": money.as_text(hold.amount), "cost": money.as_text(cost)}
            parameters = {**details, "op": "settle", "hold": hold.id, **amounts}
            # The receipt comes first: if it can't be written, the whole hold stays charged.
            settling = Call(hold.call.server, hold.call.tool, parameters)
            self._record(settling, _ALLOW, self._notes, self.judge.budget.further_payer(hold))
            self.judge.budget.settle(hold, cost)
            self.spent += cost
            self._on_settled(parameters)

    def report(self, fact: Call) -> None:
        """Record how an admitted call ended. Like a settlement, it can't be refused."""
        with self.lock:
            self._record(fact, _ALLOW, self._notes)

    def sees(self, path: str) -> bool:
        """Whether a name is present in the worker's view. Records nothing."""
        judge = self.judge
        return not self.why_ended() and judge.touches.shows(path) and (not judge.profile_names or judge.shows_files())

    def seen_among(self, directory: str, names: Iterable[str]) -> set[str]:
        """`sees` for a whole listing."""
        if self.why_ended() or not self.judge.shows_files():
            return set()
        if self.judge.touches.shows_all_in(directory):
            return set(names)
        start = paths.join(directory, "")
        return {name for name in names if self.judge.touches.shows(start + name)}

    def may_read(self, path: str) -> bool:
        """Whether a read would be allowed without approval. Records nothing."""
        with self.lock:
            self._catch_up()
            return self.judge.may_read(path)

    def offers(self, server: str, tool: str) -> bool:
        """Whether a tool is worth listing. Records nothing, and a call to it is judged all the same."""
        self._catch_up()
        return self.judge.offers(Call(server, tool, {}))

    def ways_through(self, directory: str) -> Collection[str] | None:
        """For a directory that is only on the way to granted paths, the names that lead to them."""
        judge = self.judge
        return None if judge.scope.covers(directory, "read") else judge.touches.seen.ways_from(directory) or None

    def why_ended(self) -> str | None:
        """Why the grant admits nothing just now."""
        judge = self.judge
        with self.lock:  # as `_catch_up` does; nearly every request comes here
            if judge.is_stale():
                judge.refresh()
        refusal = judge.ending()
        return refusal.reason if refusal else None

    def keeps_open(self, path: str, access: Access = "read") -> bool:
        """Whether an open handle on `path` may still be used. Brokers ask before each use."""
        judge = self.judge
        if self.why_ended() or (judge.has_lost_a_grant and not judge.touches.seen.covers(path, access)):
            return False
        if path in judge.shut:
            with self.lock:
                if judge.touches.guard_refusal(Touch(Action.READ if access == "read" else Action.EDIT, path)):
                    return False
        return not (judge.policy.private and judge.consents.objection(path, self._clock()))

    def is_private(self, path: str) -> bool:
        """Whether `path` needs consent. Consent can be withdrawn, so access to such a path must not be cached."""
        return bool(self.judge.policy.private) and self.judge.consents.is_private(path)

    def refresh(self) -> None:
        with self.lock:
            self.judge.refresh()
            self.judge.budget.correct_holds()

    def end(self, reason: str) -> None:
        self.judge.ended = self.judge.ended or Refusal(KERNEL, reason, None, "run")

    def close(self, outcome: Json) -> None:
        """Record how the run ended and seal the log."""
        with self.lock:
            self.end("the run has ended")
            for call in self._approvals.waiting:
                self.abandon(call)
            for hold in self.judge.budget.open_holds:
                details = {"basis": "hold", "problem": "the run ended before any usage arrived"}
                self.settle(hold, hold.amount, {**details, "assumed": money.as_text(hold.amount)})
            self.judge.budget.correct_holds()
            self._record(Call("process", "exit", outcome), _ALLOW, self._notes | self.annotator.exit_notes())
            self._has_exit = True
            self._recorder.seal(int(self._clock()))

    def _catch_up(self) -> None:
        # `is_stale` clears its flag, so hold the lock until the refresh ends, or another thread would skip it.
        with self.lock:
            if self.judge.is_stale():
                self.judge.refresh()

    def _take(self, call: Call, notes: Json) -> tuple[Refusal | None, Hold | None]:
        judge = self.judge
        while True:
            if refusal := judge.calls_refusal(call) or judge.money_refusal(call):  # (2)
                return refusal, None
            tier = judge.tier_gated(call, "ask") if self._asks else None
            if tier and (reason := self._approvals.objection(call, tier, notes)):  # (3)
                return Refusal(KERNEL, reason, call.touches[0] if call.touches else None, "approval"), None
            if judge.budget.should_wait(call):
                raise Undecided(call, lambda: bool(self.why_ended()) or not judge.budget.should_wait(call))
            if self._needs_proof and (reason := self._proof_objection(call, notes)):  # (4)
                return Refusal(KERNEL, reason, None, "proof"), None
            self._holds_made += 1
            with suppress(Exhausted):
                used_up = further.for_one_call(judge.relied_on(call)) if judge.further else []
                hold = judge.budget.charge(call, str(self._holds_made), used_up)  # (5)
                break
        if hold:
            notes["hold"] = {"id": hold.id, "amount": money.as_text(hold.amount)}
        if judge.policy.private:
            resources = [touch.path for touch in call.touches] or [resource_of(call)]
            if consents := judge.consents.relied_on(resources, self._clock()):
                notes["consents"] = consents
        return None, hold

    def _record_under_further(self, call: Call, notes: Json, hold: Hold | None) -> None:
        judge = self.judge
        grants = judge.relied_on(call)
        payer = judge.budget.further_payer(hold) if hold and not grants else None
        self._record(call, _ALLOW, notes, grants[0].token.id if grants else payer)
        if used_up := further.for_one_call(grants):
            judge.used_up.update(used_up)
            judge.rescope()

    def _proof_objection(self, call: Call, notes: Json) -> str | None:
        """If any of a token's grants asks for proofs, all its calls need one."""
        proof = self._prove(call)
        token = replace(self.judge.token, subject=self.judge.caller)  # in a fleet, the caller acts for the subject
        from chio_sandbox.kernel.tokens import proofs

        reason = proofs.objection(proof, token, call, int(self._clock()), self._ledger)
        if reason is None:
            notes["proof"] = proof
        return reason

    def _conclude(self, call: Call, refusal: Refusal | None, notes: Json, hold: Hold | None = None) -> None:  # (6)
        if refusal and refusal.term == "scope":
            notes = notes | self.on_outside(call, refusal)
        if self._asks:
            self._approvals.forget(call)
        if refusal is None:
            if self.judge.further:
                self._record_under_further(call, notes, hold)
            else:
                self._record(call, _ALLOW, notes)
            self.annotator.admitted(call)
            self._on_decision(call, None, False)
            return
        notes = {**notes, "term": refusal.term}
        touch = refusal.touch
        if routine := touch is not None and self.annotator.is_routine(touch):
            notes["routine"] = True
        if touch and touch.path != call.touches[0].path:
            notes["refused_path"] = paths.to_wire(touch.path)
        decision = {"verdict": "deny", "guard": refusal.guard, "reason": paths.to_wire(refusal.reason)}
        self._record(call, decision, notes)
        self._on_decision(call, refusal, routine)
        raise Refused(refusal)

    def _record(self, call: Call, decision: Json, notes: Json, further_id: str | None = None) -> None:
        if self._has_exit:  # a later line would make an honest log look tampered with
            raise StateError("the run has ended, and its log takes no more receipts")
        grant_id = further_id or self.judge.token.id
        self._recorder.record(call, decision, capability_id=grant_id, now=int(self._clock()), notes=notes)
        self.receipts += 1
