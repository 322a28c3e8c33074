"""A sub-worker's plan is its coordinator's, narrowed. Nothing is looked up on the host anew, so nothing is added."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from chio_sandbox.config.settings import Settings
from chio_sandbox.confine.launch import Limits
from chio_sandbox.errors import DelegationError
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.tokens import issuing, rights
from chio_sandbox.kernel.tokens.lineage import Verified
from chio_sandbox.planning.plan import Plan


class CoordinatorState(Struct, frozen=True):
    plan: Plan
    run: str
    log_bytes: int  # used so far
    now: float


def agent_name(coordinator: str, asked: Settings) -> str:
    """Under the coordinator's own name, so that it can't pose as another agent, or use that one's consents."""
    return f"{coordinator}+{asked.values['agent']}" if "agent" in asked.values else coordinator


class Narrowing(Struct, frozen=True):
    """All that a coordinator's supervisor chooses. It has no host path, and no program to start outside."""

    command: tuple[str, ...]
    start_in: str
    grant: dict[str, frozenset[str]]
    token: dict[str, Any]
    agent: str
    parent_run: str
    expires: float
    max_calls: int | None
    budget_cents: int | None
    limits: Limits
    profile_names: tuple[str, ...]
    variables: tuple[tuple[str, str], ...]
    path: str


def narrowing(
    coordinator: CoordinatorState, asked: Settings, environ: Mapping[str, str], token: Json, grant: Verified
) -> Narrowing:
    """`asked` and `environ` come from the coordinator's worker. `grant` is the delegated `token`, verified."""
    plan, spec = coordinator.plan, coordinator.plan.spec
    return Narrowing(
        command=asked.command,
        start_in=asked.base,
        grant=dict(rights.of_scope(grant.scope)),
        token=token,
        agent=agent_name(spec.agent, asked),
        parent_run=coordinator.run,
        expires=max(token["expires_at"] - coordinator.now, 0),
        max_calls=issuing.max_calls_of(grant),
        budget_cents=issuing.budget_cents_of(grant),
        limits=_limits(spec.limits, asked, coordinator.log_bytes),
        profile_names=(*spec.profile_names, *asked.profile_names),
        variables=tuple(
            (name, environ[name] if value is None else value)
            for name, value in asked.variables.items()
            if value is not None or name in environ
        ),
        path=environ.get("PATH", plan.variables["PATH"]),
    )


def narrowed_plan(plan: Plan, chosen: Narrowing) -> Plan:
    """The sub-worker's own supervisor calls this, on the plan that the launcher has kept since the launch."""
    spec, granted, fields = plan.spec, chosen.grant, asdict(chosen)
    # The coordinator's supervisor can sign any token. This keeps it from gaining a place to write by a sub-worker's.
    writable = {name for name, operations in spec.grant.items() if "write" in operations}
    asked = (name for name, operations in granted.items() if "write" in operations)
    if not all(name == paths.normalise(name) and paths.is_under_any(name, writable) for name in asked):
        raise DelegationError("a sub-worker can write only where its coordinator could at launch", "ask for less")
    variables = {**plan.variables, "PWD": chosen.start_in, "PATH": fields.pop("path")}
    credentials = rights.names_under(granted, "/credentials")
    narrowed = replace(
        spec,
        **fields,
        home=None,
        resumes=None,
        ask=False,
        published={},
        sockets=tuple(each for each in spec.sockets if f"/net/{each.host}" in granted),
        routes={name: route for name, route in spec.routes.items() if name in rights.names_under(granted, "/models")},
        servers={name: each for name, each in spec.servers.items() if name in rights.names_under(granted, "/tools")},
        credentials={name: each for name, each in spec.credentials.items() if name in credentials},
        authority=spec.authority if credentials else None,
    )
    return replace(plan, spec=narrowed, kept_home=None, variables=variables)


def _limits(limits: Limits, asked: Settings, log_bytes: int) -> Limits:
    lower: dict[str, Any] = {
        name: min(filter(None, (asked.values[name], getattr(limits, name))))
        for name in ("memory", "pids", "timeout")
        if name in asked.values
    }
    # Each gets a part of what is left of the coordinator's, so that the whole tree is bounded.
    log = max(limits.log - log_bytes, 0) // limits.subworkers
    return replace(limits, **lower, subworkers=limits.subworkers // 4, log=log)
