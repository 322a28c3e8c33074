"""The terms of admission. Each can only refuse, and judging changes nothing, so `chioctl why` can ask them all."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence

from msgspec import Struct

from chio_sandbox.errors import AuthorityError, StateError
from chio_sandbox.kernel import credentials, fleet, further, models, network, profiles
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.budget import Budget
from chio_sandbox.kernel.calls import (
    Action,
    Call,
    Files,
    Guard,
    Refusal,
    Touch,
    file_call,
    has_second_name,
    resource_of,
)
from chio_sandbox.kernel.consent import Consents, Privacy
from chio_sandbox.kernel.credentials import Rules
from chio_sandbox.kernel.interfaces import Ledger, Registry
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.system_limits import SystemLimits
from chio_sandbox.kernel.tokens import lineage, token_format
from chio_sandbox.kernel.tokens.grant_rules import Rule
from chio_sandbox.kernel.tokens.rights import Rights
from chio_sandbox.kernel.touches import TouchJudge, describe

KERNEL = "kernel"
STILL_OPEN = "access has ended to a file that may still be open:"
OUTSIDE_THE_GRANT = "outside the grant"
ANOTHER_PLACE = "the grant is for another computer or fork"
ANOTHER_AGENT = "the grant was issued to another agent"
NOT_YET_VALID = "the grant is not valid yet"
EXPIRED = "the grant has expired"
REVOKED = "the grant has been revoked"
PARENT_REVOKED = "a grant that this one was delegated from has been revoked"

Term = Callable[[Call], Refusal | None]


class AdmissionPolicy(Struct, frozen=True):
    trusted_issuers: Container[str]
    guards: Sequence[Guard] = ()
    computer: str = "/"
    profile_names: Sequence[str] = ()  # the run's own; each account in the chain may add one
    profiles: Mapping[str, Collection[str]] = {}
    programs: Mapping[str, Collection[str]] = {}  # of each profile that lists them
    gate: Mapping[str, str] = {}
    tiers: Mapping[str, str] = {}
    private: Sequence[Privacy] = ()
    approval_seconds: float = 300
    system: SystemLimits | None = None
    rules: Sequence[Rule] = ()  # those that `guards` enforce
    models: Mapping[str, Collection[str]] = {}  # for each route, the patterns of the models that it allows
    credentials: Mapping[str, Rules] = {}
    published: Mapping[int, int] = {}  # the worker's port for each of the host's
    machine: str | None = None  # its name in a fleet
    agent: str = ""  # the caller's name
    membership: fleet.Membership | None = None  # only under a grant in the shared ledger
    within: Rights | None = None  # what this project leaves of a fleet grant
    caps: Mapping[str, fleet.Cap] = {}  # the same, by the setting's name


class Judge:
    """Judges one worker's calls. `caller` is the key that the supervisor bound to the worker's channels."""

    def __init__(
        self,
        token: Json,
        caller: str,
        policy: AdmissionPolicy,
        *,
        files: Files,
        ledger: Ledger,
        registry: Registry,
        clock: Callable[[], float],
        lead: Callable[[], float] = lambda: 0,
    ) -> None:
        """`lead` says how far `clock` is ahead of the host's, which dates new consents."""
        self.policy = policy
        self.caller = caller
        self._files = files
        self._registry = registry
        self.is_stale = registry.has_changed
        self._clock, self._lead = clock, lead
        self._defect: str | None = None
        self.lineage: lineage.Lineage = ()
        try:
            self.lineage = lineage.verify(token, policy.trusted_issuers, registry.token)
        except AuthorityError as error:
            self._defect = str(error)
        if self.lineage and policy.within is not None:
            narrowed = fleet.narrowed(self.lineage[-1].token, policy.within, policy.caps.get("expires"), int(clock()))
            self.lineage = (*self.lineage[:-1], lineage.Verified(token, narrowed, Scope(narrowed.scope)))
        # A child's scope and lifetime were shown to lie within its ancestors', so its own are the ones to check.
        self.token = self.lineage[-1].token if self.lineage else _placeholder(token)
        self.scope = self.lineage[-1].scope if self.lineage else Scope(self.token.scope)
        for rule in self.scope.rules if self.lineage else ():
            if not any(enforced.covers(rule) for enforced in policy.rules):
                self._defect = f"the grant carries the rule {rule.name}, which this run does not enforce"
        self.touches = TouchJudge(self.scope, policy.guards, files)
        self.further: list[lineage.Verified] = []  # what a person has added, and not revoked
        self.used_up: set[str] = set()  # those that were for one call
        self.has_lost_a_grant = self._has_stale_guards = False
        self.shut: set[str] = set()  # the files that a revoked one had opened, past a guard
        self.policy_without: Callable[[list[lineage.Verified]], AdmissionPolicy] = lambda left: self.policy
        self.budget = Budget(self.lineage, ledger, clock, self.further, policy.caps)
        self.consents = Consents(policy.private, caller, policy.computer)
        self.profile_names: list[str] = []
        self._revocation: str | None = None
        self._outside_hosts: str | None = None
        self._is_subject = self.token.subject == caller
        self._outage: Refusal | None = None
        self.ended: Refusal | None = None
        for guard in policy.guards:
            guard.set_read_check(self.may_read)
        self.refresh()

    def refresh(self) -> None:
        """Read again what others can change during a run. What an ancestor's agent may not do, no child may."""
        registry = self._registry
        registry.has_changed()  # first, so that a change made while we read is seen next time
        if revoked := registry.revoked([each.token.id for each in self.lineage]):
            self._revocation = REVOKED if revoked == self.token.id else PARENT_REVOKED
        while self.further and (revoked := registry.revoked([each.token.id for each in self.further])):
            self._drop(next(each for each in self.further if each.token.id == revoked))
        if self._has_stale_guards:  # a failure recurs until it reaches the supervisor's loop, which ends the run
            self.rescope(self.policy_without(self.further))
            self._has_stale_guards = False
        acting = (link["delegator"] for link in self.token.delegation_chain)
        keys = dict.fromkeys((*(each.token.subject for each in self.lineage), *acting, self.caller))
        accounts = list(filter(None, map(self.account_of, keys)))
        if membership := self.policy.membership:
            self._ask_the_fleet(membership)
        where = self.policy.computer, self.policy.machine
        self._outside_hosts = next(filter(None, (each.objection_to(*where) for each in accounts)), None)
        named = (account.profile for account in accounts if account.profile is not None)
        self.profile_names = list(dict.fromkeys((*self.policy.profile_names, *named)))
        if self.policy.private:
            self.consents.replace(registry.consents_to(self.caller), self._lead())
        # An ending is permanent: a clock that is set back must not revive a grant.
        standing = (refusal for _, refusal in self._standing() if refusal and refusal.reason != NOT_YET_VALID)
        self.ended = self.ended or next(standing, None)
        self._terms = [term for _, term, applies in self._call_terms() if applies]

    def account_of(self, key: str) -> Account | None:
        """The shared ledger's is only a copy, so it serves for the agents of other machines."""
        membership = self.policy.membership
        return self._registry.account(key) or (membership.machines.shared_account(key) if membership else None)

    def _ask_the_fleet(self, membership: fleet.Membership) -> None:
        self._is_subject = self._is_subject or membership.agent_of(self.token.subject) == self.policy.agent
        try:
            objection, self._outage = membership.objection(each.token.issuer for each in self.lineage), None
        except StateError as error:  # nothing is admitted until the ledger is back
            objection, self._outage = None, _refusal("ledger", error.cause)
        if objection == fleet.NOT_JOINED:
            self._defect = objection
        else:
            self._revocation = self._revocation or objection

    def _drop(self, revoked: lineage.Verified) -> None:
        """With the used-up grants for the same things, which would keep its files and connections open."""
        self.further[:] = [
            each
            for each in self.further
            if each is not revoked and not (each.token.id in self.used_up and further.overlap(each, revoked))
        ]
        self.shut.update(each.path for each in revoked.scope.openings)
        self.has_lost_a_grant = self._has_stale_guards = True
        self.rescope()

    def verified_further(self, wire: Json) -> lineage.Verified:
        """Raises AuthorityError. Only the run's own grant is checked for time, so this one must last as long."""
        grant, *below = lineage.verify(wire, self.policy.trusted_issuers, self._registry.token)
        if below or grant.token.subject != self.caller or grant.token.expires_at < self.token.expires_at:
            raise AuthorityError("a further grant must be a root grant to the run's agent, which lasts as long")
        return grant

    def rescope(self, policy: AdmissionPolicy | None = None) -> None:
        """Follow a change to `further` or `used_up`. What a used-up grant showed or opened stays so."""
        if policy and policy is not self.policy:
            if policy.private != self.policy.private:
                self.consents = Consents(policy.private, self.caller, policy.computer)
            self.policy = policy
            for guard in policy.guards:
                guard.set_read_check(self.may_read)
        grants = [self.lineage[-1], *self.further]
        self.scope = further.joined(each for each in grants if each.token.id not in self.used_up)
        self.touches = TouchJudge(self.scope, self.policy.guards, self._files, further.joined(grants))

    def relied_on(self, call: Call) -> list[lineage.Verified]:
        usable = (each for each in self.further if each.token.id not in self.used_up)
        return further.relied_on(call, self.lineage[-1].scope, usable)

    def ending(self) -> Refusal | None:
        """Why the grant admits nothing just now."""
        if self.ended is None and not self.token.issued_at <= self._clock() < self.token.expires_at:
            if (refusal := self._time()) and refusal.reason == NOT_YET_VALID:
                return refusal
            self.ended = refusal
        return self.ended or self._outage

    def refusal(self, call: Call) -> Refusal | None:
        if refusal := self.ending():
            return refusal
        for term in self._terms:
            if refusal := term(call):
                return refusal
        return None

    def verdicts(self, call: Call) -> Iterator[tuple[str, Refusal | None]]:
        """Yield every term's verdict in order, even after a refusal."""
        yield from self._standing()
        if self.policy.membership:
            yield "ledger", self._outage
        for name, term, _ in self._call_terms():
            if name not in ("model", "credential") or call.server.startswith(name):
                yield name, term(call)
        yield "calls", self.calls_refusal(call)
        yield "budget", self.money_refusal(call)

    def scope_refusal(self, call: Call) -> Refusal | None:
        return self._scope(call)

    def calls_refusal(self, call: Call) -> Refusal | None:
        return _refusal("calls", self.budget.calls_objection(call))

    def money_refusal(self, call: Call) -> Refusal | None:
        return _refusal("budget", self.budget.money_objection(call))

    def tier_gated(self, call: Call, verdict: str) -> str | None:
        """The first of the call's tiers for which the gate says `verdict`."""
        for tool in profiles.tools_of(call):
            if profiles.verdict_on(tier := profiles.tier_of(tool, self.policy.tiers), self.policy.gate) == verdict:
                return tier
        return None

    @property
    def program_lists(self) -> dict[str, Collection[str]]:
        return {name: self.policy.programs[name] for name in self.profile_names if name in self.policy.programs}

    def shows_files(self) -> bool:
        """Whether file names are visible. A profile with no file tool hides them too."""
        names, known = self.profile_names, self.policy.profiles
        return not names or not all(profiles.objection(tool, names, known) for tool in ("fs.read", "fs.write"))

    def offers(self, call: Call) -> bool:
        return not (
            self.ending()
            or self._system(call)
            or self._scope(call)
            or self._profile(call)
            or self._tier(call)
            or self._guards(call)
        )

    def may_read(self, path: str) -> bool:
        """Whether a read would be allowed without approval, and without using up a grant for one call."""
        call = file_call("open", Touch(Action.READ, path))
        is_once = self.further and any(map(further.is_for_one_call, self.relied_on(call)))
        return not (is_once or self.refusal(call) or self.tier_gated(call, "ask"))

    def _standing(self) -> Iterator[tuple[str, Refusal | None]]:
        yield "token", _refusal("token", self._defect)
        if self.lineage:
            yield "time", self._time()
            yield "revocation", _refusal("revocation", self._revocation)
            yield "subject", _refusal("subject", None if self._is_subject else ANOTHER_AGENT)
        yield "host scope", _refusal("host scope", self._outside_hosts)

    def _call_terms(self) -> list[tuple[str, Term, bool]]:
        """Each per-call term, with its name and whether it could refuse anything in this run."""
        return [
            *([("system", self._system, True)] if self.policy.system else []),
            ("scope", self._scope, True),
            ("model", self._model, bool(self.policy.models)),
            ("credential", self._credential, True),
            ("profile", self._profile, bool(self.profile_names)),
            ("tier", self._tier, bool(self.policy.gate)),
            ("guards", self._guards, True),
            ("consent", self._consent, bool(self.policy.private)),
        ]

    def _time(self) -> Refusal | None:
        reasons = {"expired": EXPIRED, "not_yet_valid": NOT_YET_VALID}
        return _refusal("time", reasons.get(token_format.time_status(self.token, self._clock())))

    def _system(self, call: Call) -> Refusal | None:
        system = self.policy.system
        return _refusal("system", system.objection(call, self.policy.tiers), call) if system else None

    def _scope(self, call: Call) -> Refusal | None:
        for touch in call.touches:
            if not self.touches.in_scope(touch):
                return Refusal(KERNEL, OUTSIDE_THE_GRANT, touch, "scope")
        if call.touches or call.is_exec:
            return None
        if call.server == "process" and call.tool == "delegate":  # what may be delegated is judged as it is issued
            return None
        if call.server == "net" and call.tool == "accept":  # the user opened it for this run, and no token hands it on
            ports = call.parameters.get("host_port"), call.parameters.get("port")
            return _refusal("scope", None if ports in self.policy.published.items() else "the port is not published")
        if call.server == "fs" or not self.scope.matches(call.server, call.tool, parameters=call.parameters):
            is_bound = call.server == "process" and any(permit.server == "process" for permit in self.scope.permits)
            is_unreadable = call.tool == "-" or (call.server == "net" and not call.parameters.get("port"))
            return _refusal(
                "scope", ANOTHER_PLACE if is_bound else (is_unreadable and call.defect) or OUTSIDE_THE_GRANT
            )
        return self._unnamed_address(call.parameters) if call.server == "net" else None

    def _unnamed_address(self, parameters: Json) -> Refusal | None:
        """A non-public address needs its own grant, so that DNS rebinding can't reach this machine or its network."""
        address = parameters.get("address")
        if address is None or not network.needs_naming(parameters["host"], address):
            return None
        if self.scope.matches("net", "connect", parameters={**parameters, "host": address}):  # no wildcard covers it
            return None
        reason = f"it leads to {address}, which is not a public address and must be granted too"
        return Refusal(KERNEL, reason, None, "scope", f"/net/{network.show_target(address, parameters['port'])}")

    def _model(self, call: Call) -> Refusal | None:
        allowed = self.policy.models.get(call.tool) if call.server == "models" else None
        return None if allowed is None else _refusal("model", models.objection(call.parameters, allowed))

    def _credential(self, call: Call) -> Refusal | None:
        if not call.server.startswith("credentials.") or call.defect:
            return None
        name = call.server.partition(".")[2]
        rules = self.policy.credentials.get(name, Rules())
        return _refusal("credential", credentials.objection(name, call.tool, call.parameters, rules))

    def _profile(self, call: Call) -> Refusal | None:
        names, known = self.profile_names, self.policy.profiles
        if unknown := next((name for name in names if name not in known), None):
            return _refusal("profile", f"the profile {unknown} is unknown, so it allows nothing", call)
        if call.is_exec and not call.defect:
            name = profiles.excluding(call.parameters.get("listed_as", ()), self.program_lists)
            return _refusal("profile", name and f"it is not among the programs of the profile {name}")
        tools = profiles.tools_of(call) or (["fs.read"] if call.touches and not self.shows_files() else [])
        return _refusal("profile", next(filter(None, (profiles.objection(t, names, known) for t in tools)), None), call)

    def _tier(self, call: Call) -> Refusal | None:
        tier = self.tier_gated(call, "deny")
        return _refusal("tier", tier and f"the gate denies the tier {tier}", call, tier or "")

    def _guards(self, call: Call) -> Refusal | None:
        if call.server.startswith("tools."):
            from chio_sandbox.kernel import tool_rules

            if refusal := tool_rules.refusal(self.policy.rules, call):
                return refusal
        return self._first_among(call, self.touches.guard_refusal) or (
            Refusal(KERNEL, call.defect, None, "request") if call.defect else None
        )

    def _consent(self, call: Call) -> Refusal | None:
        now = self._clock()

        def refusal(touch: Touch) -> Refusal | None:
            if touch.action is Action.SEE or not self.consents.is_private(touch.path):
                return None
            reason = self.consents.objection(touch.path, now)
            if reason is None and has_second_name(touch, self._files):
                return Refusal(KERNEL, "a hard link to what is private would outlive the consent", touch, "request")
            return Refusal(KERNEL, reason, touch, "consent") if reason else None

        if call.touches:
            return self._first_among(call, refusal)
        return _refusal("consent", self.consents.objection(resource_of(call), now))

    def _first_among(self, call: Call, refusal_of: Callable[[Touch], Refusal | None]) -> Refusal | None:
        """The first refusal among the call's touches and the touches that they imply."""
        try:
            for touch in call.touches:
                if refusal := refusal_of(touch):
                    return refusal
                for implied in self.touches.implied_by(touch) if touch.source else ():
                    if not self.touches.in_scope(implied):
                        return Refusal(KERNEL, OUTSIDE_THE_GRANT, implied, "scope")
                    if refusal := self.ending() or refusal_of(implied):  # a large directory takes long
                        return refusal
        except Exception as error:
            return _refusal("guards", f"what the call would move could not be checked ({describe(error)})")
        return None


def _refusal(term: str, reason: str | None, call: Call | None = None, needs: str = "") -> Refusal | None:
    return Refusal(KERNEL, reason, call.touches[0] if call and call.touches else None, term, needs) if reason else None


def stated_id(wire: Json) -> str:
    """What receipts call a token, even one that fails verification."""
    named = wire.get("id") if isinstance(wire, dict) else None
    is_fit = isinstance(named, str) and named.isprintable() and 0 < len(named.encode()) <= token_format.MAX_ID_BYTES
    return str(named) if is_fit else "invalid"


def _placeholder(wire: Json) -> token_format.Token:
    """Stands for a token that failed verification, and allows nothing."""
    return token_format.Token(stated_id(wire), "", "", token_format.TokenScope(), 0, 0, "")
