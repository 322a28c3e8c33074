"""Deciding and issuing a further grant for a live run. A path passes the same checks as -r and -w at launch."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from chio_sandbox.brokers.credentials.credential import Unlocked
from chio_sandbox.brokers.files.view import View
from chio_sandbox.config.settings import Settings
from chio_sandbox.errors import AuthorityError, InputError
from chio_sandbox.kernel import fleet, paths
from chio_sandbox.kernel.further import joined
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens import issuing, rights
from chio_sandbox.kernel.tokens.grant_rules import Opening
from chio_sandbox.kernel.tokens.issuing import Terms
from chio_sandbox.kernel.tokens.lineage import Verified
from chio_sandbox.kernel.tokens.token_format import Token
from chio_sandbox.planning import broker_ports
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy import merging, services
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.policy.resources import Resources
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.store import Store

RUN = "run"  # in a further grant's place. No launch says it, so no run can start under such a grant


class Addition(Struct, frozen=True):
    spec: RunSpec  # the run's, with the new resources, and the rules and consents under their new names
    rights: rights.Rights
    openings: tuple[Opening, ...]
    cents: int | None


def decide(store: Store, spec: RunSpec, typed: Settings, credentials: Mapping[str, Unlocked]) -> Addition:
    """`credentials` are those that are new to the run."""
    foreign = broker_ports.foreign_addresses(broker_ports.reachable(spec))
    spec = replace(spec, credentials={**spec.credentials, **credentials})
    past = store.host.past()
    resources = Resources(spec.workspace, typed.home, store.directory, past)
    resources.view = view = View(list(spec.resources))
    resources.declare([typed])
    granted = dict(merging.grant([replace(typed, limits_workspace=True)], resources))
    resources.refuse_symlinks_writable_by(granted)
    services.check_forwards(replace(spec, grant=union(spec.grant, granted)))
    reached = broker_ports.reachable(replace(spec, grant=granted))
    for address in set(broker_ports.foreign_addresses(reached)) - set(foreign):
        raise InputError(f"{address} is the sandbox's own by now", "name localhost, or start a run with that --net")
    if any(name.startswith("/net/unix:/") for name in granted.keys() - spec.grant.keys()):
        raise InputError("a Unix socket can't be added to a live run", "start a run with that --net")
    if (cents := typed.values.get("budget")) is not None:
        if not cents:
            raise InputError("a budget of 0 adds nothing", "give the amount to add")
        if not spec.routes:
            raise InputError("the run has no model route to spend a budget on", "start one with --model")
        granted |= {f"/models/{name}": frozenset({"invoke"}) for name in spec.routes}
    private = (
        alias
        for each in spec.private
        for alias in merging.private_in(
            Settings("/", "/", typed.home, private={each.resource: each.person}), {each.person: each.key}, resources
        )
    )
    widened = replace(
        spec,
        resources=tuple(view.resources),
        others_as_typed=tuple(dict.fromkeys((*spec.others_as_typed, *(path.path for path, _ in typed.host_paths)))),
        rules=tuple(map(resources.named_rule, spec.rules)),
        private=tuple(dict.fromkeys(private)),
        writable_earlier=past.writable,
        written=past.written,
    )
    return Addition(widened, granted, merging.openings([typed], resources), cents)


def issue(store: Store, addition: Addition, own: Token, run: str, now: int, once: bool) -> Json:
    """Signed, and not yet registered. It expires with the run's own grant, and can't be delegated."""
    bounds = own.expires_at - now, 1 if once else None, addition.cents
    # It is counted together with the run's own grant, so it is kept in the same place.
    grant_id, agent = stored_grants.new_id(fleet.is_shared(own.id)), store.agent_signer(addition.spec.agent)
    terms = Terms(grant_id, agent.public_key, addition.rights, *bounds, openings=addition.openings)
    place = stored_grants.place(replace(addition.spec, grant=addition.rights))
    return issuing.issue_root(store.kernel_signer(), terms, place | {RUN: paths.to_wire(run)}, now)


def run_of(store: Store, token: Json) -> RunStatus | None:
    """The run that it was added to, if it is a further grant."""
    with suppress(AuthorityError):
        if run := issuing.place_of(stored_grants.verified(store, token)[-1]).get(RUN):
            return store.runs.status_of(run)
    return None


def with_grants(spec: RunSpec, further: Iterable[Verified]) -> RunSpec:
    """The spec of a run that had been launched with these too."""
    scope = joined(further)
    return replace(
        spec, grant=union(spec.grant, rights.of_scope(scope)), openings=_merged(spec.openings + scope.openings)
    )


def union(one: rights.Rights, other: rights.Rights) -> rights.Rights:
    return {name: one.get(name, frozenset()) | other.get(name, frozenset()) for name in (*one, *other)}


def _merged(openings: Iterable[Opening]) -> tuple[Opening, ...]:
    merged: rights.Rights = {}
    for each in openings:
        merged = union(merged, {each.path: each.operations})
    return tuple(Opening(*item) for item in merged.items())
