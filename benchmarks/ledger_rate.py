"""Reservations a second on one fleet grant, from 1, 8 and 64 clients, and how soon a revocation reaches them.

Each client is a machine of its own, with a link and a connection. It holds money and settles it, as a model call does,
so a reservation here is two durable commits. It uses the database in CHIO_LEDGER, or else starts a server.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from chio_sandbox.errors import BusyError
from chio_sandbox.kernel.interfaces import Balances, Reservation
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store

_HELD, _COST = 30, 7
_TICK_SECONDS = 0.05  # a supervisor's


def persistently(attempt: Callable[..., object], *arguments: object) -> None:
    while True:
        with suppress(BusyError):
            attempt(*arguments)
            return
        time.sleep(0.005)


def client(state: str, root: str, seconds: float, barrier: Any, turns: Any, results: Any) -> None:
    asked, latencies = Reservation([f"{root}#all"], [f"{root}#usd"], _HELD), []

    def fit(balances: Balances) -> Reservation:
        """It reads what the kernel does for a grant with a cap and a budget."""
        balances.used(f"{root}#all"), balances.used(f"{root}#usd"), balances.sharers(root, 0)
        return asked

    with Store(StateDir(state)) as store:
        ledger, ids = store.ledger(f"{root}-{os.getpid()}"), map(str, range(sys.maxsize))
        with turns:  # so that the links don't all load at once
            store.registry.token(root)
        barrier.wait()
        end, hold = time.monotonic() + seconds, ""

        def reserve() -> None:
            nonlocal hold
            ledger.reserve(root, hold := next(ids), fit)

        while (started := time.monotonic()) < end:
            persistently(reserve)
            latencies.append(time.monotonic() - started)
            persistently(ledger.settle, root, hold, asked, _COST)
        finished_at, heard_at = time.monotonic(), 0.0
        if store.fleet:
            with store.fleet.following({"id": root}, print):
                store.registry.revoked([root])
                barrier.wait()
                while not (store.registry.has_changed() and store.registry.revoked([root])):
                    time.sleep(_TICK_SECONDS)
                heard_at = time.monotonic()
        results.put((latencies, finished_at, heard_at))


def measure(clients: int, seconds: float, is_shared: bool) -> str:
    context, root = multiprocessing.get_context("fork"), f"{'fleet' if is_shared else 'cap'}-bench{time.time_ns()}"
    barrier, turns, results = context.Barrier(clients + 1, timeout=600), context.Semaphore(2), context.Queue()
    with tempfile.TemporaryDirectory() as top:
        states = [f"{top}/{number * is_shared}" for number in range(clients)]
        processes = [
            context.Process(target=client, args=(each, root, seconds, barrier, turns, results)) for each in states
        ]
        for process in processes:
            process.daemon = True
            process.start()
        with Store(StateDir(f"{top}/{'issuer' if is_shared else 0}")) as store:
            store.registry.register({"id": root, "expires_at": 0})
            barrier.wait()
            started = time.monotonic()
            if is_shared:
                barrier.wait()
                time.sleep(1)
                revoked_at = time.monotonic()
                store.registry.revoke(root, "benchmark", 0)
            reports = [results.get(timeout=600) for _ in processes]
            waits = sorted(wait for latencies, _, _ in reports for wait in latencies)
            assert (store.ledger().used(f"{root}#all"), store.ledger().used(f"{root}#usd")) == (
                len(waits),
                len(waits) * _COST,
            )
        for process in processes:
            process.join()
    rate = len(waits) / (max(finished_at for _, finished_at, _ in reports) - started)
    heard = f"{(max(heard_at for *_, heard_at in reports) - revoked_at) * 1000:.0f}" if is_shared else ""
    return f"{rate:,.0f} | {statistics.median(waits) * 1000:.1f} | {waits[len(waits) * 99 // 100] * 1000:.1f} | {heard}"


@contextmanager
def ledger_url() -> Iterator[str]:
    if url := os.environ.pop("CHIO_LEDGER", ""):
        yield url
    else:
        sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
        with import_module("support.postgres").Server() as server:
            yield server.new_database()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--seconds", type=float, default=5)
    asked = parser.parse_args()
    print("| ledger | clients | reservations a second | median, ms | 99th percentile, ms | revocation, ms |")
    print("|---|---|---|---|---|---|")
    with ledger_url() as url:
        for name, value in (("SQLite", ""), ("PostgreSQL", url)):
            os.environ["CHIO_LEDGER"] = value
            for clients in asked.clients:
                print(f"| {name} | {clients} | {measure(clients, asked.seconds, bool(value))} |", flush=True)


if __name__ == "__main__":
    main()
