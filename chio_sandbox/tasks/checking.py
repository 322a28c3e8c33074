"""What the caller believes of an attempt: only what its signed log, or the ledger, says."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from chio_sandbox.api.grant import Grant
from chio_sandbox.errors import AuthorityError, ChioError
from chio_sandbox.kernel import money
from chio_sandbox.records import bundles, log_reader
from chio_sandbox.records.listed_receipt import ListedReceipt
from chio_sandbox.records.recovery import recover
from chio_sandbox.records.verify.verification import check_file
from chio_sandbox.store import logs
from chio_sandbox.store.store import Store
from chio_sandbox.tasks.outages import LedgerPatience
from chio_sandbox.tasks.task import OWN_LABEL

_LEDGER_SECONDS = 60
_Line = tuple[bytes, ListedReceipt]


class Signed(NamedTuple):
    run: str
    machine: str
    returncode: int
    ended_by: str
    spent: int
    cut_short: list[str]  # the sub-workers whose logs hold, but have no end


class Checker:
    def __init__(self, grant: Grant) -> None:
        self._grant, self._state = grant, grant._state
        self._root = next((link["capability_id"] for link in grant.token.get("delegation_chain", ())), grant.id)
        self._ledger = LedgerPatience(_LEDGER_SECONDS)

    def signed(self, bundle: str, key: str) -> Signed:
        """Raises a ChioError unless the bundle is untouched, from the fleet, and of this attempt under this grant.

        Only the task's own log must be whole, since a sub-worker's supervisor can be killed while the task goes on.
        """
        verdicts = self._ledger.retrying(lambda: list(check_file(bundle, None, state=self._state)))
        for verdict in verdicts:
            if verdict.status == "tampered" or (verdict is verdicts[0] and verdict.status != "ok"):
                raise AuthorityError(f"it is {verdict.status}: {verdict.problem}")
        cut_short = [str(verdict.run) for verdict in verdicts if verdict.status != "ok"]
        launch = next((receipt for _, receipt in _receipts_in(bundle)), None)
        if not launch or (launch.capability_id, launch.run_facts.labels.get(OWN_LABEL)) != (self._grant.id, key):
            raise AuthorityError("it is the log of another task, or another grant")
        run, machine = launch.metadata.run, verdicts[0].machine or launch.run_facts.machine
        for _, receipt in _receipts_in(bundle):
            if (receipt.metadata.run, receipt.tool_server, receipt.tool_name) == (run, "process", "exit"):
                ending, spent = receipt.action.parameters, _charged(_receipts_in(bundle))
                return Signed(run, machine, ending.status or 0, ending.ended_by, spent, cut_short)
        raise AuthorityError("it holds no exit")

    def spent_in(self, fork: str | None) -> int | None:
        """By an attempt with no whole log, and its sub-workers. None if that can't be told."""
        with suppress(ChioError, OSError):
            return self._ledger.retrying(lambda: self._spent_in(fork))
        return None

    def _spent_in(self, fork: str | None) -> int:
        with Store(self._state) as store:
            if self._grant.is_shared and store.fleet:
                return sum(charge.amount for charge in store.fleet.charges(self._root) if charge.fork == fork)
            tops = [run for run in store.runs.under_grant(self._grant.id) if run.fork == fork and not run.parent]
            runs = [each.id for top in tops for each in (top, *store.runs.descendants_of(top.id))]
            for run in runs:
                recover(store, run)
            return sum(_charged(log_reader.receipts(self._state.log(run))) for run in runs)


def _receipts_in(bundle: str) -> Iterator[_Line]:
    with open(bundle, "rb") as file:
        for line in logs.read_lines(file):
            is_heading = line.startswith((bundles.START, bundles.LOG_START, bundles.COMMAND_START, b'{"grant":'))
            if not is_heading and (receipt := log_reader.parse_line(line)):
                yield line, receipt


def _charged(lines: Iterable[_Line]) -> int:
    """As the ledger counts: a hold that was never settled stays charged."""
    amounts: dict[str | None, str] = {}
    for line, receipt in lines:
        if hold := receipt.metadata.hold:
            amounts[hold.id] = json.loads(line)["metadata"]["hold"]["amount"]
        elif receipt.action.parameters.op == "settle" and receipt.decision.verdict == "allow":
            amounts[receipt.action.parameters.hold] = receipt.action.parameters.cost or "0"
    return sum(map(money.from_text, amounts.values()))
