"""Why a call is or would be refused. The verdicts are the kernel's own, from the code that admits calls."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.facts import HostFacts
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.models import routes
from chio_sandbox.config import allowances
from chio_sandbox.config.options import RunOptions
from chio_sandbox.diagnostics import past_calls, whoami, wishes
from chio_sandbox.diagnostics.summary.remedies import Flags, Remedies
from chio_sandbox.errors import InputError
from chio_sandbox.ids import shortened
from chio_sandbox.kernel import credentials, network, paths, profiles
from chio_sandbox.kernel.calls import Action, Call, Cost, Refusal, Touch, file_call, resource_of
from chio_sandbox.kernel.checks import Judge
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens import rights, token_format
from chio_sandbox.kernel.tokens.lineage import Verified
from chio_sandbox.planning.plan import Plan
from chio_sandbox.planning.planner import make_plan
from chio_sandbox.policy.grants import further, stored_grants
from chio_sandbox.policy.guards import selection
from chio_sandbox.policy.resolve import Resolved, resolve
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor.tally import RefusedPath
from chio_sandbox.text import quoted, shown

# What these said of a past call can't be asked again, so only its receipt speaks for them.
_OF_THE_MOMENT = ("time", "revocation", "calls", "budget")


class Verdict(NamedTuple):
    term: str
    refusal: str | None
    cure: str | None = None
    note: str | None = None


class Explanation(NamedTuple):
    agent: str
    operation: str
    resource: str
    verdicts: tuple[Verdict, ...]
    receipt: str | None = None
    run: str | None = None

    @property
    def allowed(self) -> bool:
        return not any(verdict.refusal for verdict in self.verdicts)

    @property
    def cures(self) -> list[str]:
        """Together, the smallest change that would allow the call."""
        return list(dict.fromkeys(verdict.cure for verdict in self.verdicts if verdict.cure))

    def describe(self) -> str:
        outcome = "allowed" if self.allowed else "refused"
        source = f" ({self.receipt}, run {self.run})" if self.receipt else ""
        lines = [f"{self.agent} {self.operation} {self.resource}: {outcome}{source}"]
        for term, refusal, _, note in self.verdicts:
            lines.append(f"  {term:12}" + (f"NO   {refusal}" if refusal else f"ok   {note or ''}".rstrip()))
        return "\n".join(map(shown, (*lines, *(f"  {'change':12}{cure}" for cure in self.cures))))

    def as_json(self) -> Json:
        verdicts = [verdict._asdict() for verdict in self.verdicts]
        return {**self._asdict(), "verdicts": verdicts, "allowed": self.allowed, "cures": self.cures}


def explain(state: StateDir, options: RunOptions, target: str, operation: str | None) -> list[Explanation]:
    """A file is judged for reading and for writing, unless `operation` says which."""
    cwd = options.cwd or os.getcwd()
    if past_calls.may_name_one(target) and not os.path.lexists(os.path.join(cwd, target)):
        return [_of_receipt(state, target, os.path.realpath(os.path.join(cwd, options.workspace or ".")))]
    resolved = resolve(options, os.environ, state, "judge")
    with _judging(state, resolved) as (_, plan, judge):
        calls = _calls(plan, _resource(plan, cwd, target), operation)
        return [_explained(resolved, plan, judge, call, _verdicts(plan, judge, call)) for call in calls]


def bindings(state: StateDir, options: RunOptions) -> Json:
    """What `chioctl whoami` would say inside a run with these flags."""
    resolved = resolve(options, os.environ, state, "judge")
    with _judging(state, resolved) as (store, plan, judge):
        bound = whoami.of(store, plan.spec, judge)
    return bound if resolved.spec.token else {**bound, "grant": {**bound["grant"], "id": None}}


@contextmanager
def _judging(state: StateDir, resolved: Resolved, token: Json | None = None) -> Iterator[tuple[Store, Plan, Judge]]:
    """With no grant at hand, under the one that chio-run would issue. That one is never stored."""
    spec = resolved.spec
    plan = make_plan(spec, state, os.environ)
    with Store(state) as store, closing(Host(plan.view)) as host:
        if (token := token or spec.token) is None:
            store.registry.suppose(token := stored_grants.root_for(store, spec))
        files, guards = HostFacts(plan.view, host, Provenance()), selection.build_guards(plan)
        yield store, plan, stored_grants.judge(store, spec, token, store.ledger(), files, guards)


def _resource(plan: Plan, cwd: str, target: str) -> str:
    view = plan.view
    if target.startswith("/") and allowances.is_brokered(target):
        return allowances.any_resource(target)
    path = paths.normalise(os.path.join(cwd, os.path.expanduser(target)))
    if not target or path is None:
        raise InputError(
            f"{target!r} is not a path, a resource or a receipt", "write it like src/app.py or /net/pypi.org"
        )
    real = os.path.realpath(view.host_path_of(path) if view.holder_of(path) else path)  # a link's target is judged
    if view.name_of(real) is None and (masked := _mask_over(plan, real)):
        layers = () if masked in plan.runtime.secrets else plan.runtime.layered
        cache = next((layer for layer in layers if paths.is_under(masked, layer)), None)
        cause = "its cache, as it may be private" if cache else "its toolchain, as it may hold a credential"
        raise InputError(f"{shown(real)} is left out of {cause}", f"show it with --runtime {quoted(cache or masked)}")
    if view.name_of(real) is None and (plan.runtime.covers(real) or paths.is_under_any(real, plan.scratch)):
        kind = "read-only runtime" if plan.runtime.covers(real) else "scratch space, which is the worker's own"
        if paths.is_under_any(real, plan.runtime.layered):
            kind = "worker's private copy of a cache, which it can read and change"
        raise InputError(
            f"{shown(real)} lies in the {kind}", "no grant is asked about it, and 'chio-run --plan' lists it"
        )
    return view.name_of(real) or view.outside_name(real)


def _mask_over(plan: Plan, path: str) -> str | None:
    runtime = plan.runtime
    if any(paths.is_under_any(path, inner) for inner in plan.caches.unmasked.values()):
        return None
    return next((mask for masks in runtime.masks.values() for mask in masks if paths.is_under(path, mask)), None)


def _calls(plan: Plan, resource: str, operation: str | None) -> Iterator[Call]:
    is_brokered = allowances.is_brokered(resource)
    known = (allowances.BROKERED["/" + resource.split("/")[1]],) if is_brokered else allowances.FILE_OPERATIONS
    operations = frozenset(known) if operation is None else allowances.checked_operations([operation], known)
    for right in rights.each({resource: operations}):
        if right.server == "fs":
            yield _file_call(plan, resource, right.tool)
        elif right.host:
            address = {"address": right.host} if network.is_address(right.host) else {}
            yield Call("net", "connect", {"host": right.host, "port": right.port, **address})
        elif resource.startswith("/credentials/"):
            yield from (Call(right.server, tool, {}) for tool in credentials.TOOLS if right.tool in (tool, "*"))
        else:
            route = plan.spec.routes.get(right.tool)
            is_priced = right.server == "models" and (route is None or routes.is_priced(route))
            yield Call(right.server, right.tool, {}, cost=Cost(1, 1, 1) if is_priced else None)


def _file_call(plan: Plan, path: str, access: str) -> Call:
    host_path = plan.view.host_path_of(path)
    if access == "read":
        return file_call("open", Touch(Action.READ, path))
    if not os.path.lexists(host_path):
        return file_call("create", Touch(Action.PLACE, path, "file", 0o644))
    return file_call("open", Touch(Action.ALTER if os.path.isdir(host_path) else Action.EDIT, path))


def _verdicts(plan: Plan, judge: Judge, call: Call) -> dict[str, Refusal | None]:
    verdicts = dict(judge.verdicts(call))
    if verdicts["scope"]:  # then no part of the grant has a count or a budget for the call
        verdicts |= {"calls": None} if plan.spec.budget_cents is None else {"calls": None, "budget": None}
    launch = Call("process", "launch", {"place": stored_grants.launch_place(plan.spec)})
    return verdicts | {"scope": (dict(judge.verdicts(launch))["scope"] if judge.lineage else None) or verdicts["scope"]}


def _of_receipt(state: StateDir, asked: str, directory: str) -> Explanation:
    past = past_calls.find(state, asked, directory)
    added = [Verified(wire, token := token_format.decode(wire), Scope(token.scope)) for wire in past.further]
    resolved = replace(past.resolved, spec=further.with_grants(past.resolved.spec, added))
    with _judging(state, resolved, past.token) as (_, plan, judge):
        if added and judge.lineage:
            judge.further += added
            judge.rescope()
        call = _file_call(plan, past.resource, past.access) if past.call.server == "fs" else past.call
        verdicts = {term: None if term in _OF_THE_MOMENT else refusal for term, refusal in judge.verdicts(call)}
        if past.refusal:
            again, touch = verdicts.get(past.refusal.term), call.touches[0] if call.touches else None
            needs = again.needs if again else ""
            if past.refusal.term == "tier":  # only one of a file call's accesses is judged again
                needs = needs or next((tier for tier in profiles.TIERS if plan.spec.gate.get(tier) == "deny"), "")
            verdicts[past.refusal.term] = replace(past.refusal, touch=touch, needs=needs)
        elif any(verdicts.values()):
            verdicts = dict.fromkeys(verdicts)  # it was allowed then, whatever has changed since
        return _explained(resolved, plan, judge, call, verdicts, past)._replace(receipt=past.label, run=past.run)


def _explained(
    resolved: Resolved,
    plan: Plan,
    judge: Judge,
    call: Call,
    refusals: Mapping[str, Refusal | None],
    past: past_calls.PastCall | None = None,
) -> Explanation:
    resource = resource_of(call)
    operation = call.tool if call.server in ("fs", "net", "process") else "invoke"
    tiers = [profiles.tier_of(tool, judge.policy.tiers) for tool in profiles.tools_of(call)]
    notes = {
        "time": f"{max(round(judge.token.expires_at - time.time()), 0) // 60} min left" if plan.spec.token else None,
        "model": ", ".join(judge.policy.models.get(call.tool, ())) or None,
        "credential": " ".join(call.parameters.get(name, "") for name in ("method", "host", "path")).strip() or None,
        "profile": ", ".join(judge.profile_names) or "none",
        "guards": f"with the rules {rules}" if (rules := ", ".join(rule.name for rule in plan.spec.rules)) else None,
        "tier": ", ".join(tiers) + (", and the gate asks first" if judge.tier_gated(call, "ask") else ""),
    }
    further_id = past.grant_id if past and past.grant_id != past.token["id"] else None
    notes["scope"] = further_id and f"by the further grant {shortened(further_id)}"
    verdicts = []
    with closing(Remedies(resolved, plan)) as remedies:
        for term, refusal in refusals.items():
            if refusal is None:
                verdicts.append(Verdict(term, None, note=notes.get(term)))
                continue
            by = "" if refusal.guard == "kernel" or refusal.guard in refusal.reason else f"{refusal.guard}: "
            # The cure for a path outside the grant covers the guards too.
            is_covered = term == "guards" and refusals.get("scope") and not plan.spec.token
            is_covered = is_covered or bool(term != "system" and refusals.get("system"))  # then no flag would help
            refused = RefusedPath(
                resource, refusal.guard, refusal.reason, refusal.term or term, operation, refusal.needs
            )
            cure = "" if is_covered else remedies.of(refused)
            if past and past.is_open_to_more and isinstance(cure, Flags):
                flag = wishes.flag_for(plan.view, refused)
                cure += f"; or now, with: chioctl allow {past.run} {flag}" if flag else ""
            verdicts.append(Verdict(term, by + refusal.reason, str(cure) or None))
    return Explanation(plan.spec.agent, operation, resource, tuple(verdicts))
