"""Giving and withdrawing consent. A person's key is a file of their own, outside the state directory."""

import math
import os
import time
from typing import NamedTuple

from chio_sandbox import ids
from chio_sandbox.admin import manage_grants
from chio_sandbox.brokers.files.view import View
from chio_sandbox.config import allowances, units
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import error_context
from chio_sandbox.errors import ConsentError, InputError, StateError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.kernel import consent, paths
from chio_sandbox.kernel.receipts.signing import Signer
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.resolve import resolve
from chio_sandbox.store import keys
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import live_socket

DEFAULT_LIFETIME = "1h"


class GivenConsent(NamedTuple):
    id: str
    person: str  # a public key
    agent: str
    computer: str
    resource: str
    expires_at: int
    status: str  # live, expired or withdrawn


def person_key(path: str, create: bool = False) -> Signer:
    try:
        return (keys.load_or_create if create else keys.load)(os.path.abspath(os.path.expanduser(path)))
    except StateError as error:
        raise InputError(error.cause, "check the path, or make a new key with 'chioctl consent key FILE'") from None


def agent_key(state: StateDir, agent: str) -> Signer:
    with Store(state) as store:
        manage_grants.known_key(store, agent)
        return store.agent_signer(agent)


def give(
    state: StateDir, options: RunOptions, resource: str, agent: str, signer: Signer, lifetime: object
) -> GivenConsent:
    """The kernel checks whose signature it is at every call. Checking here too tells the signer at once."""
    with error_context(options.label("expires")):
        seconds = units.duration(lifetime)
    resource = allowances.any_resource(resource)
    spec = resolve(options, os.environ, state, "judge").spec
    at_stake = [each for each in spec.private if paths.overlap(each.resource, resource)]
    if not at_stake:
        raise ConsentError(f"{resource} is not private to anyone", "name its person under [private] in the settings")
    if all(each.key != signer.public_key for each in at_stake):
        people = " or ".join(sorted({each.person for each in at_stake}))
        raise ConsentError(
            f"only {people} can consent to {resource}, whatever role anyone else has", "use their own key"
        )
    if (real := _real_name(resource, spec)) != resource:  # a worker may have made that link
        raise ConsentError(f"{resource} leads through a link to {real}", "name that, if it is what you agree to")
    now = int(time.time())
    with Store(state) as store:
        whom = store.agent_signer(agent).public_key, spec.workspace, resource
        signed = consent.sign(signer, f"consent-{os.urandom(5).hex()}", *whom, now, now + math.ceil(seconds))
        store.registry.add_consent(signed)
    return next(each for each in listing(state) if each.id == signed["body"]["id"])


def withdraw(state: StateDir, asked: str) -> tuple[list[GivenConsent], list[GivenConsent]]:
    """Those that it ended, and the live ones that still overlap. It takes no key, since it only narrows."""
    known = {each.id: each for each in listing(state)}
    chosen = known.pop(ids.select(list(known), asked, "consent"))
    ended, overlapping = [chosen], []
    for each in known.values():
        if each.status == "live" and (each.agent, each.computer) == (chosen.agent, chosen.computer):
            if (each.person, each.resource) == (chosen.person, chosen.resource):
                ended.append(each)
            elif paths.overlap(each.resource, chosen.resource):
                overlapping.append(each)
    with Store(state) as store:
        for each in ended:
            store.registry.withdraw_consent(each.id, int(time.time()))
    live_socket.await_runs(state)
    return [each._replace(status="withdrawn") for each in ended], overlapping


def listing(state: StateDir) -> list[GivenConsent]:
    with Store(state) as store:
        names, now = store.agents(), time.time()
        return [
            GivenConsent(
                given.id,
                given.person,
                names.get(given.agent, given.agent),
                paths.from_wire(given.computer),
                paths.from_wire(given.resource),
                given.expires_at,
                "withdrawn" if withdrawn_at else "live" if now < given.expires_at else "expired",
            )
            for signed, withdrawn_at in store.registry.consents()
            if (given := consent.verified(signed))
        ]


def _real_name(resource: str, spec: RunSpec) -> str:
    """What calls name it, once symlinks are followed."""
    if allowances.is_brokered(resource):
        return resource
    view = View(list(spec.resources))
    return view.name_of(trace(view.host_path_of(resource)).real) or resource
