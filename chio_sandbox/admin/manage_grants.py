"""Issuing, delegating and revoking grants, and keeping accounts. `by` is the agent who acts, or None for the owner."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from chio_sandbox import text
from chio_sandbox.admin import manage_fleet
from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import from_options
from chio_sandbox.errors import AuthorityError, InputError, RoleError
from chio_sandbox.kernel import fleet, paths
from chio_sandbox.kernel.accounts import ROLES, Account
from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.planning.spec import NEW_FORK
from chio_sandbox.policy.grants import children, fleet_grants, further, presented, stored_grants
from chio_sandbox.policy.resolve import resolve
from chio_sandbox.records import grant_facts, output_file
from chio_sandbox.store import forks
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir, checked_name, home_dir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import live_socket

OWNER = "the owner"


def own_state() -> StateDir:
    return StateDir.from_environment(os.environ)


def issue(state: StateDir, options: RunOptions) -> tuple[Json, tuple[str, ...]]:
    """The token, and what its settings gave cause to say."""
    resolved = resolve(options, os.environ, state, "issue")
    with Store(state) as store:
        if (spec := resolved.spec).fork == NEW_FORK:
            spec = replace(spec, fork=forks.create(state, spec.workspace).id)
        token = stored_grants.root_for(store, spec)
        store.registry.register(token)
    return token, resolved.notices


def issue_for_fleet(state: StateDir, options: RunOptions) -> tuple[Json, tuple[str, ...]]:
    """As `issue`, for any project: on every joined machine, or with no shared ledger on this one."""
    with fleet_grants.in_no_project(options) as given:
        resolved = resolve(given, os.environ, state, "issue")
    fleet_grants.require_real_paths(resolved.spec, options)
    with Store(state) as store:
        token = stored_grants.root_for(store, fleet_grants.with_outside_git(resolved.spec), anywhere=True)
        if fleet.is_shared(token["id"]):
            manage_fleet.share_accounts(store, [token["subject"]], token["expires_at"])
        store.registry.register(token)
    unsigned = () if options.config else fleet_grants.notices_of_issue(options.cwd or os.getcwd(), home_dir(os.environ))
    return token, (*resolved.notices, *unsigned)


def delegate(state: StateDir, parent: str, options: RunOptions, inherits: str | None = paths.WORKSPACE) -> Json:
    typed = from_options(options, "/", home_dir(os.environ))
    with Store(state) as store:
        lineage = stored_grants.verified(store, presented.load(store, parent))
        terms = children.terms(lineage[-1], typed, options, inherits)
        if "agent" in typed.values:
            stored_grants.child_of(store, lineage, terms)  # so that a refusal makes no key
            terms = replace(terms, subject=store.agent_signer(typed.values["agent"]).public_key)
        if fleet.is_shared(terms.id):
            token = lineage[-1].token
            agent = stored_grants.holder(store, token.id, token.subject)
            keys = [terms.subject, *([store.agent_signer(agent).public_key] if agent else [])]
            manage_fleet.share_accounts(store, keys, token.expires_at)
        return store.registry.register_child(lineage[0].token.id, lambda: stored_grants.child_of(store, lineage, terms))


def revoke(state: StateDir, asked: str, by: str | None = None) -> list[str]:
    """The ids of the grant, and of all that were delegated from it."""
    with Store(state) as store:
        actor = acting(store, by, "operator", "revoke a grant")
        grant_id = presented.load(store, asked)["id"]
        if store.registry.token(grant_id) is None:
            raise InputError(
                f"this state directory did not issue {text.shown(grant_id)}", "revoke it where it was issued"
            )
        if fleet.is_shared(grant_id):
            manage_fleet.joined(store)
            actor += f" on {store.host.setting(stored_grants.MACHINE_NAME)}"
        store.registry.revoke(grant_id, actor, int(time.time()))
        live_socket.await_runs(state)
        return list(_subtree(store, grant_id))


def remove_machine(state: StateDir, name: str, by: str | None = None) -> fleet.Machine:
    with Store(state) as store:
        acting(store, by, "superuser", "remove a machine")
        return manage_fleet.remove(store, name)


def run_added_to(state: StateDir, grant_id: str) -> RunStatus | None:
    """The live run, if this is a further grant of one."""
    with Store(state) as store:
        run = further.run_of(store, store.registry.token(grant_id) or {})
        return run if run and store.is_live(run.id) else None


def facts(state: StateDir, asked: str) -> Json:
    with Store(state) as store:
        return grant_facts.of(store, stored_grants.verified(store, presented.load(store, asked)))


def token_of(state: StateDir, asked: str) -> Json:
    with Store(state) as store:
        return stored_grants.verified(store, presented.load(store, asked))[-1].wire


def listing(state: StateDir, ended_too: bool = False) -> Iterator[Json]:
    """Oldest first, with each child after its parent. A run's own grant counts as ended once that run has."""
    with Store(state) as store:
        now, records = time.time(), store.registry.grants()
        if store.fleet and not manage_fleet.is_joined(store):
            records = [record for record in records if not fleet.is_shared(record.token["id"])]
        below: dict[str | None, list[Json]] = {}
        for record in records:
            if ended_too or (record.revoked_at is None and record.token["expires_at"] > now):
                parent = record.token.get("delegation_chain", [{}])[-1].get("capability_id")
                below.setdefault(parent, []).append(record.token)
        over = set() if ended_too else store.runs.finished_own_grants()
        pending = [token for token in reversed(below.get(None, [])) if token["id"] in below or token["id"] not in over]
        while pending:
            token = pending.pop()
            with suppress(AuthorityError):
                facts = grant_facts.of(store, stored_grants.verified(store, token))
                if ended_too or facts["status"] not in ("ended", "used", "revoked"):
                    yield facts
            pending += reversed(below.get(token["id"], []))


def require_exportable(path: str) -> None:
    """Call this before issuing, so that a bad path leaves no unwanted grant behind."""
    output_file.named(path, own_state())


def export(token: Json, path: str, state: StateDir | None = None) -> None:
    """A token is no secret: it serves only whoever holds its subject's key."""
    state = state or own_state()
    output = output_file.named(path, state)
    with output.explained(), output.opened() as file:
        file.write(json.dumps(token, indent=2).encode() + b"\n")
    with Store(state) as store:
        store.host.note_grant_file(os.path.abspath(os.path.expanduser(path)), token["id"])


def account(state: StateDir, name: str, changes: Mapping[str, Any], by: str | None = None) -> tuple[str, Account]:
    """An agent's key and its account, after any changes to its "role", "hosts", "more_hosts" and "profile"."""
    changes = dict(changes)
    if changes.get("role", ROLES[0]) not in ROLES:
        raise InputError(f"unknown role {changes['role']!r}", text.choices(str(changes["role"]), list(ROLES)))
    if changes.get("profile") is not None:
        checked_name(changes["profile"])
    with Store(state) as store:
        if changes.get("hosts") is not None:
            changes["hosts"] = manage_fleet.host_scope(store, changes["hosts"])
        more_hosts = manage_fleet.host_scope(store, changes.pop("more_hosts", ()))
        if changes or more_hosts:
            acting(store, by, "superuser", "change an account")
        if more_hosts and "hosts" not in changes:
            present = store.registry.account(known_key(store, name))
            if present is None or present.hosts is None:
                raise InputError(f"--add-host: {name} may use any computer already", "give it a scope with --host")
        key = store.agent_signer(name).public_key
        if changes or more_hosts:
            ledger = manage_fleet.ledger_with_account(store, key, name)
            store.registry.change_account(key, name, changes, more_hosts)
            if ledger:
                ledger.share_account(key, store.registry.account(key) or Account(name))
            live_socket.await_runs(state)
        return key, store.registry.account(key) or Account(name)


def accounts(state: StateDir, only: str | None = None) -> dict[str, Account]:
    """By public key."""
    with Store(state) as store:
        names = store.agents() if only is None else {known_key(store, only): only}
        return {key: store.registry.account(key) or Account(name) for key, name in names.items()}


def known_key(store: Store, agent: str) -> str:
    keys = {name: key for key, name in store.agents().items()}
    if agent not in keys:
        cure = text.choices(agent, list(keys)) if keys else f"make it with 'chioctl account {agent} --role user'"
        raise InputError(f"there is no agent {agent[:80]!r}", cure)
    return keys[agent]


def acting(store: Store, by: str | None, role: str, deed: str) -> str:
    """The name to record. Whoever owns the state directory holds every key in it, so no role could bind them."""
    if by is None:
        return OWNER
    try:
        (store.registry.account(known_key(store, by)) or Account(by)).require(role, deed)
    except RoleError as error:
        raise RoleError(
            str(error), f"act as another, or have a superuser run: chioctl account {by} --role {role}"
        ) from None
    return by


def _subtree(store: Store, grant_id: str) -> Iterator[str]:
    yield grant_id
    for child in store.registry.children(grant_id):
        yield from _subtree(store, child.token["id"])
