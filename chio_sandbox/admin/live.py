"""The runs that are under way."""

import json
import time
from contextlib import suppress
from typing import NamedTuple

from chio_sandbox.errors import AuthorityError
from chio_sandbox.kernel import fleet, money, paths
from chio_sandbox.kernel.scope import Scope
from chio_sandbox.kernel.tokens import token_format
from chio_sandbox.kernel.tokens.lineage import Lineage, Verified
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.records import grant_facts, log_reader
from chio_sandbox.store.interfaces import RunStatus
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store


class LiveRun(NamedTuple):
    run: str
    agent: str
    grant: str
    computer: str | None
    fork: str | None
    parent_run: str | None
    pid: int | None  # the supervisor's
    command: str
    seconds_left: int
    calls: int
    refused: int
    max_calls: int | None
    spent: str  # US dollars, by this run
    budget: str | None
    memory: int | None  # bytes resident in the worker's processes


def runs(state: StateDir) -> list[LiveRun]:
    with Store(state) as store:
        found = []
        for run in store.runs.unsealed():
            with suppress(AuthorityError, StopIteration):  # its launch is being refused just now, or is yet to come
                if store.is_live(run.id):
                    found.append(_described(store, run))
        return found


def _grant_of(store: Store, run: RunStatus) -> Lineage:
    """A shared grant is read from the launch receipt, so that its run is listed with no ledger too."""
    if not fleet.is_shared(run.grant_id):
        return stored_grants.verified(store, store.registry.token(run.grant_id) or {})
    wire = json.loads(next(log_reader.receipts(store.directory.log(run.id)))[0])["action"]["parameters"]["grant"]
    return (Verified(wire, token := token_format.decode(wire), Scope(token.scope)),)


def _described(store: Store, run: RunStatus) -> LiveRun:
    grant = grant_facts.stated(_grant_of(store, run))
    return LiveRun(
        run.id,
        run.agent,
        run.grant_id,
        run.computer,
        run.fork,
        run.parent,
        run.pid,
        paths.from_wire(run.command or ""),
        max(round(grant["expires_at"] - time.time()), 0),
        run.allowed,
        run.refused,
        grant["max_calls"],
        money.as_text(run.spent),
        grant["budget"],
        _memory(run.pid),
    )


def _memory(supervisor: int | None) -> int | None:
    """Init is the supervisor's child, or the anchor's. A sub-worker's lies deeper, below the launcher."""
    import psutil

    def is_init(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.cmdline()[:1] == ["chio-init"]
        return False

    total = 0
    try:
        children = psutil.Process(supervisor).children()
        init = next(filter(is_init, [*children, *(each for child in children for each in child.children())]), None)
        workers = init.children(recursive=True) if init else []
    except psutil.Error:
        return None
    for worker in workers:
        with suppress(psutil.Error):
            total += worker.memory_info().rss
    return total
