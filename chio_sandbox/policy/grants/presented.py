"""A grant that was issued earlier, as --grant names it: in a file, or by its id."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from chio_sandbox.config.options import RunOptions
from chio_sandbox.config.settings import HostPath, Settings, error_context
from chio_sandbox.errors import AuthorityError, FormatError, InputError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.ids import is_last, select
from chio_sandbox.kernel import fleet, paths
from chio_sandbox.kernel.receipts.canonical import Json, parse
from chio_sandbox.kernel.tokens import issuing, rights, token_format
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store

_SIGNED_RIGHTS = ("allow", "read", "write", "model", "tool", "credential", "net")
_SIGNED_BOUNDS = ("budget", "expires", "max_calls", "delegable", "require_proof")


class Presented(NamedTuple):
    rights: rights.Rights
    signed: dict[str, Any]  # members of a RunSpec
    defaults: dict[str, Any]
    is_for_fleet: bool = False

    def overriding(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**values, **self.signed, **{name: value for name, value in self.defaults.items() if value}}


def present(asked: str, options: RunOptions, typed: Settings, state: StateDir) -> Presented:
    """Puts the grant's resources and rules in `typed`. One that fails verification gives only a deny receipt."""
    origin = options.label("grant")
    for name in filter((*_SIGNED_RIGHTS, *_SIGNED_BOUNDS).__contains__, options.given()):
        raise InputError(
            f"{origin}: {options.label(name)} can't change a grant that is signed already",
            f"narrow it with 'chioctl delegate', or leave {origin} out",
        )
    if options.ignores_granting_files:
        raise InputError("resources can't change a grant that is signed already", "narrow it with Grant.delegate")
    with Store(state) as store:
        with error_context(origin):
            token = load(store, asked, typed.base, remembers=True)
        holder = stored_grants.holder(store, token["id"], token["subject"])
        with suppress(AuthorityError):
            grant = stored_grants.verified(store, token)[-1]
            place = {paths.from_wire(name): paths.from_wire(text) for name, text in issuing.place_of(grant).items()}
            _declare(place, typed, origin)
            typed.rules += grant.scope.rules
            signed = {
                "openings": grant.scope.openings,
                "token": token,
                "expires": max(grant.token.expires_at - time.time(), 0),
                "max_calls": issuing.max_calls_of(grant),
                "budget_cents": issuing.budget_cents_of(grant),
                "needs_proof": any(permit.needs_proof for permit in grant.scope.permits),
            }
            is_elsewhere = options.in_fork or options.fork or options.from_api
            defaults = {"agent": typed.values.get("agent", holder), "fork": None if is_elsewhere else place.get("fork")}
            return Presented(rights.of_scope(grant.scope), signed, defaults, fleet.holds_anywhere(token))
    return Presented({}, {"token": token}, {})


def load(store: Store, asked: str, directory: str = ".", remembers: bool = False) -> Json:
    """Well-formed, and otherwise unverified. An id comes first, since a worker can make a file of any name."""
    path = os.path.abspath(os.path.join(directory, os.path.expanduser(asked)))
    if "/" not in asked and "." not in asked.replace("...", ""):
        try:
            stored_grants.require_ledger_for(store, asked)
            return store.registry.token(asked) or store.registry.token(select(_ids(store, asked), asked, "grant")) or {}
        except InputError:
            if not os.path.exists(path):
                raise
    token = _read(path, asked)
    stored_grants.require_ledger_for(store, token["id"])
    earlier, writable = store.host.grant_in(path), WorkerWritable(store.host.past().writable)
    if earlier not in (None, token["id"]) and writable.controls(trace(path)):
        raise InputError(
            f"{asked} held the grant {earlier} and now holds another, where a worker could have swapped them",
            "give the id of the one that you mean",
        )
    if remembers:
        store.host.note_grant_file(path, token["id"])
    return token


def _ids(store: Store, asked: str) -> list[str]:
    """ "last" is never a grant that another machine has just issued."""
    known = store.registry.grant_ids(by_people=is_last(asked), only_local=asked.startswith("cap-"))
    while is_last(asked) and known and fleet.is_shared(known[-1]):
        if (store.registry.token(known[-1]) or {}).get("issuer") == store.kernel_signer().public_key:
            break
        known.pop()
    return known


def _read(path: str, asked: str) -> Json:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # a FIFO would never end
            content = file.read(4 * token_format.MAX_TOKEN_BYTES) or b""
        token: Json = parse(content.decode("utf-8-sig"))
        token_format.decode(token)
    except OSError as error:
        raise InputError(f"{asked}: can't read the grant ({error.strerror})", "check the path") from None
    except UnicodeDecodeError:
        raise InputError(f"{asked}: not a grant: it is not UTF-8 text", "check the path, or save it as UTF-8") from None
    except FormatError as error:
        raise InputError(f"{asked}: not a grant: {error}", "write one with 'chioctl grant --out FILE'") from None
    return token


def _declare(place: Mapping[str, str], typed: Settings, origin: str) -> None:
    for name, directory in place.items():
        if "fleet" in place and name.startswith("/") and (real := os.path.realpath(directory)) != directory:
            raise InputError(
                f"{origin}: the grant names {directory}, which here is a symlink to {real}",
                "put the directory itself there, or issue a grant without it",
            )
        if name in (directory, f"/host{directory}"):
            typed.host_paths.append((HostPath(directory, origin), frozenset()))
        elif name.startswith("/"):
            typed.resources[name] = HostPath(directory, origin)
