"""Joining and leaving a fleet, and keeping the accounts that its machines share."""

import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from chio_sandbox import text
from chio_sandbox.errors import AuthorityError, InputError, StateError
from chio_sandbox.kernel import fleet
from chio_sandbox.kernel.accounts import Account
from chio_sandbox.kernel.fleet import Machine, Membership
from chio_sandbox.policy.grants.stored_grants import MACHINE_NAME
from chio_sandbox.store.fleet import Checkpoint, FleetStore
from chio_sandbox.store.state_dir import StateDir, checked_name
from chio_sandbox.store.store import Store


def join(state: StateDir, name: str) -> Machine:
    """Joining again changes nothing, but for recording the logs that were sealed meanwhile."""
    checked_name(name)
    with Store(state) as store:
        ledger, key = _ledger(store), store.kernel_signer().public_key
        known = ledger.machine(key)
        if known and known.removed_at is not None:
            raise AuthorityError(fleet.REMOVED, fleet.REMEDIES[fleet.REMOVED])
        if (earlier := known.name if known else store.host.setting(MACHINE_NAME)) not in (None, name):
            raise InputError(f"this machine has joined as {earlier}, and host scopes may name it so", "keep that name")
        ledger.join(key, name)
        if (joined := next((each for each in ledger.machines() if each.key == key), None)) is None:
            raise InputError(
                f"another machine has joined as {name}", f"choose another name, or run 'chioctl fleet remove {name}'"
            )
        store.host.set_once(MACHINE_NAME, name)
        sealed = (run for run in store.runs.records() if run.head)
        ledger.record([Checkpoint(run.id, key, run.receipts or 0, run.head or "", True) for run in sealed])
        return joined


def machines(state: StateDir) -> tuple[list[Machine], str]:
    """Oldest first, with the removed ones; and this machine's key."""
    with Store(state) as store:
        return _ledger(store).machines(), store.kernel_signer().public_key


def remove(store: Store, name: str) -> Machine:
    ledger = joined(store)
    present = _by_name(ledger)
    if name not in present:
        raise InputError(f"no machine is joined as {name[:80]!r}", text.choices(name, list(present)))
    ledger.remove(present[name].key)
    return next(each for each in ledger.machines() if each.key == present[name].key)


def joined(store: Store) -> FleetStore:
    """The shared ledger, unless this machine has no say in it."""
    if objection := Membership(ledger := _ledger(store), store.kernel_signer().public_key).objection():
        raise AuthorityError(objection, fleet.REMEDIES[objection])
    return ledger


def is_joined(store: Store) -> bool:
    return store.fleet is not None and not Membership(store.fleet, store.kernel_signer().public_key).objection()


def share_accounts(store: Store, keys: Iterable[str], until: int) -> None:
    """Before those agents get a shared grant. A note stays here, so that no later change can miss the ledger."""
    ledger, names = joined(store), store.agents()
    for key in filter(names.__contains__, keys):
        if until > _shared_until(store, key):
            os.makedirs(os.path.dirname(note := _note(store, key)), mode=0o700, exist_ok=True)
            with open(note, "a") as file:
                file.write(f"{until}\n")
        if (account := store.registry.account(key) or Account(names[key])) != ledger.shared_account(key):
            ledger.share_account(key, account)


def ledger_with_account(store: Store, key: str, name: str) -> FleetStore | None:
    """Where a change to the account must go too. Raises if it can't."""
    if _shared_until(store, key) <= time.time():
        return None
    if store.fleet is None:
        raise StateError(f"{name} holds a fleet grant, so other machines have its account", "set CHIO_LEDGER first")
    return store.fleet if is_joined(store) else None


def host_scope(store: Store, hosts: Sequence[str]) -> tuple[str, ...]:
    """Each is a directory, a joined machine's name, or NAME:DIRECTORY."""
    return tuple(dict.fromkeys(_host(store, host) for host in hosts))


def _host(store: Store, host: str) -> str:
    is_directory = os.path.isdir(path := os.path.expanduser(host))
    found = re.fullmatch(r"(\w[\w.-]*)(?::(.*))?", host, re.DOTALL)
    present = _by_name(store.fleet) if found and store.fleet else {}
    if found and found[1] in present:
        if found[2] is None and is_directory:
            raise InputError(f"{host} is both a machine and a directory", f"write {host}: or ./{host}")
        if not found[2]:
            return found[1]
        if directory := found[2].startswith("/") and os.path.normpath(found[2]).replace("//", "/"):
            return f"{found[1]}:{directory}"
        raise InputError(f"{host}: that directory is not absolute", f"write it as {found[1]}:/srv/projects")
    if not is_directory:
        known = f", or joined machines ({', '.join(present) or 'set CHIO_LEDGER for those'})" if found else ""
        raise InputError(
            f"{host}: no such directory", f"a host scope names projects, or directories that hold them{known}"
        )
    return os.path.realpath(path)


def _ledger(store: Store) -> FleetStore:
    if store.fleet is None:
        raise InputError(
            "there is no shared ledger",
            "set CHIO_LEDGER to a postgresql:// URL; on one machine alone, 'chioctl grant --fleet' needs none",
        )
    return store.fleet


def _by_name(ledger: FleetStore) -> dict[str, Machine]:
    return {each.name: each for each in ledger.machines() if each.removed_at is None}


def _note(store: Store, key: str) -> str:
    return f"{store.directory.path}/shared-accounts/{key}"


def _shared_until(store: Store, key: str) -> int:
    with suppress(FileNotFoundError), open(_note(store, key), "rb") as file:
        return max(map(int, re.findall(rb"\d+", file.read())), default=0)
    return 0
