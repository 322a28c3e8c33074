"""Issuing and delegating stored grants, and setting a judge up for one. Runs, chioctl and the SDK all come here."""

import math
import os
import time
from collections.abc import Container, Sequence

from chio_sandbox.errors import DelegationError, InputError
from chio_sandbox.kernel import fleet, paths
from chio_sandbox.kernel.calls import Files, Guard
from chio_sandbox.kernel.checks import AdmissionPolicy, Judge, stated_id
from chio_sandbox.kernel.interfaces import Ledger
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens import issuing, lineage
from chio_sandbox.kernel.tokens.issuing import Terms
from chio_sandbox.kernel.tokens.lineage import Lineage
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.grants.clock import LEEWAY_SECONDS, RunClock
from chio_sandbox.store.store import Store
from chio_sandbox.text import shown

MACHINE_NAME = "machine_name"  # a setting, once this machine has joined a fleet


def new_id(is_shared: bool = False) -> str:
    """With a UUID of version 7, which starts with the time."""
    kind = fleet.SHARED_PREFIX if is_shared else "cap-"
    random = os.urandom(10).hex()
    millis = f"{time.time_ns() // 10**6:012x}"
    return f"{kind}{millis[:8]}-{millis[8:]}-7{random[:3]}-{'89ab'[int(random[3], 16) % 4]}{random[4:7]}-{random[7:19]}"


def place(spec: RunSpec, anywhere: bool = False) -> dict[str, str]:
    """What a grant's names stand for. "/workspace" must not come to mean another project, nor a fork its original."""
    here = {"computer": spec.workspace, **({"fork": spec.fork} if spec.fork else {})}
    stated = dict(fleet.PLACE) if anywhere else here
    for resource in spec.resources[1:]:
        # Left undeclared, one that lies inside another would fall under the outer one's grant.
        is_set_apart = any(
            other is not resource and paths.is_under(resource.host, other.host) for other in spec.resources
        )
        if is_set_apart or any(paths.overlap(resource.name, granted) for granted in spec.grant):
            stated[resource.name] = resource.host
    return {paths.to_wire(name): paths.to_wire(text) for name, text in stated.items()}


def launch_place(spec: RunSpec) -> dict[str, str]:
    """As `place`, with every resource: a child's token names all that its root did."""
    resources = {paths.to_wire(each.name): paths.to_wire(each.host) for each in spec.resources[1:]}
    return place(spec) | resources | (fleet.PLACE if spec.token and fleet.holds_anywhere(spec.token) else {})


def root_for(store: Store, spec: RunSpec, anywhere: bool = False) -> Json:
    """Signed, and not yet registered. A fleet grant is for the shared ledger, if there is one, and by its clock."""
    ledger = store.fleet if anywhere else None
    issuer = store.kernel_signer()
    subject = store.agent_signer(spec.agent).public_key
    bounds = spec.expires, spec.max_calls, spec.budget_cents, None, spec.needs_proof
    terms = Terms(new_id(ledger is not None), subject, spec.grant, *bounds, spec.rules, spec.openings)
    return issuing.issue_root(issuer, terms, place(spec, anywhere), int(ledger.now() if ledger else time.time()))


def require_ledger_for(store: Store, grant_id: str) -> None:
    if fleet.is_shared(grant_id) and store.fleet is None:
        raise InputError(f"{shown(grant_id[:80])} is kept in a shared ledger", "set CHIO_LEDGER to that ledger's URL")


def membership(store: Store, grant_id: str) -> fleet.Membership | None:
    """None for a grant of this machine's own, which so never needs the shared ledger."""
    ledger = store.fleet if fleet.is_shared(grant_id) else None
    return fleet.Membership(ledger, store.kernel_signer().public_key) if ledger else None


def verified(store: Store, token: Json) -> Lineage:
    return lineage.verify(token, _issuers(store, token), store.registry.token)


def holder(store: Store, grant_id: str, subject: str) -> str | None:
    """The agent who uses a grant on this machine."""
    shared = membership(store, grant_id)
    return store.agents().get(subject) or (shared.agent_of(subject) if shared else None)


def _issuers(store: Store, token: Json) -> Container[str]:
    return membership(store, stated_id(token)) or [store.kernel_signer().public_key]


def _follow_the_ledger(store: Store, grant_id: str, clock: RunClock) -> None:
    """A machine whose clock is behind must not make a shared grant last longer."""
    if fleet.is_shared(grant_id) and store.fleet:
        clock.catch_up(int(store.fleet.now()), math.inf)


def child_of(store: Store, parent: Lineage, terms: Terms, clock: RunClock | None = None) -> Json:
    """Signed, and not yet registered. Call it within `register_child`, or siblings could race for a share."""
    token = parent[-1].token
    if (agent := holder(store, token.id, token.subject)) is None:
        raise DelegationError("the key of the grant's agent is not in this state directory", "delegate where it is")
    if (shared := membership(store, token.id)) and (why := shared.objection(each.token.issuer for each in parent)):
        raise DelegationError(why, fleet.REMEDIES[why])
    signers = store.kernel_signer(), store.agent_signer(agent)
    if clock is None:
        _follow_the_ledger(store, token.id, clock := RunClock())
    clock.catch_up(token.issued_at)
    return issuing.issue_child(*signers, parent, terms, store.registry, store.ledger(), int(clock.now()))


def judge(
    store: Store,
    spec: RunSpec,
    token: Json,
    ledger: Ledger,
    files: Files,
    guards: Sequence[Guard] = (),
    clock: RunClock | None = None,
) -> Judge:
    require_ledger_for(store, stated_id(token))
    policy = AdmissionPolicy(
        _issuers(store, token),
        guards,
        computer=spec.workspace,
        profile_names=spec.profile_names,
        profiles=spec.profiles,
        programs=spec.program_lists,
        gate=spec.gate,
        tiers={
            f"tools.{name}.{tool}": tier for name, server in spec.servers.items() for tool, tier in server.tiers.items()
        },
        private=spec.private,
        approval_seconds=spec.approval_timeout,
        rules=spec.rules,
        system=spec.system,
        models=spec.allowed_models,
        credentials=spec.credential_rules,
        published=spec.published,
        machine=store.host.setting(MACHINE_NAME),
        agent=spec.agent,
        membership=membership(store, stated_id(token)),
        within=spec.grant if spec.token and fleet.holds_anywhere(spec.token) else None,
        caps=spec.caps,
    )
    caller = store.agent_signer(spec.agent).public_key
    clock = clock or RunClock()
    _follow_the_ledger(store, stated_id(token), clock)
    is_just_issued = spec.token is None or spec.parent_run  # by this run, or by its coordinator's clock
    clock.catch_up(token.get("issued_at"), math.inf if is_just_issued else LEEWAY_SECONDS)
    return Judge(
        token, caller, policy, files=files, ledger=ledger, registry=store.registry, clock=clock.now, lead=clock.lead
    )
