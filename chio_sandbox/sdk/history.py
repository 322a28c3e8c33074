"""Finding and reading the receipts of past and live runs."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

from chio_sandbox.kernel import paths
from chio_sandbox.kernel.canonical import Json
from chio_sandbox.kernel.errors import InputError
from chio_sandbox.sdk.text import quoted, shown
from chio_sandbox.store import logs
from chio_sandbox.store.database import RunRecord
from chio_sandbox.store.state import StateFolder
from chio_sandbox.store.store import Store

_FOLLOW_SECONDS = 0.1


class _Action(msgspec.Struct):
    parameters: Json


class _Decision(msgspec.Struct):
    verdict: str
    reason: str = ""
    guard: str = ""


class _Metadata(msgspec.Struct):
    run: str
    seq: int
    agent: str
    routine: bool = False
    refused_path: str | None = None


class Receipt(msgspec.Struct):
    """The members that listings use. Nothing here has been verified."""

    timestamp: int
    tool_server: str
    tool_name: str
    action: _Action
    decision: _Decision
    metadata: _Metadata

    def touched_paths(self) -> list[str]:
        named = (*map(self.action.parameters.get, ("path", "target")), self.metadata.refused_path)
        return [paths.from_wire(path) for path in named if isinstance(path, str)]

    def describe(self) -> str:
        parameters, decision = self.action.parameters, self.decision
        if self.tool_server != "process":
            what = f"{parameters.get('op', ''):8} " + " -> ".join(self.touched_paths()[: 1 + ("target" in parameters)])
        elif self.tool_name == "launch":
            what = " ".join(quoted(paths.from_wire(str(word))) for word in parameters.get("command", ()))
        else:
            what = f"status {parameters.get('status')} ({parameters.get('ended_by')})"
        if decision.verdict != "allow":
            by = "" if decision.guard == "kernel" else f"{decision.guard}: "
            what += f"  [{by}{paths.from_wire(decision.reason)}{', routine' if self.metadata.routine else ''}]"
        return shown(f"{self.metadata.run} {self.metadata.seq:6} {decision.verdict:5} {self.tool_name:6} {what}")


@dataclass(frozen=True)
class Query:
    run: str | None = None
    agent: str | None = None
    outcome: str | None = None
    path: str | None = None


def stored_runs(store: Store) -> list[RunRecord]:
    """Oldest first. A log that the database doesn't know, as after losing the database, is still a run."""
    # The folder is listed first: a run enters the database before its log appears.
    logged = sorted(name.removesuffix(".jsonl") for name in os.listdir(store.folder.logs) if name.endswith(".jsonl"))
    known = store.database.runs()
    ids = {record.id for record in known}
    return [RunRecord(run, "", None, None) for run in logged if run not in ids] + known


def select_run(runs: list[RunRecord], asked: str) -> RunRecord:
    """`asked` is "last", or the start or end of a run's id."""
    matches = runs[-1:] if asked == "last" else [r for r in runs if r.id.startswith(asked) or r.id.endswith(asked)]
    if len(matches) != 1:
        problem = f"{len(matches)} runs match; give more of the id" if matches else "no such run; check the id"
        raise InputError(f"--run {asked}: {problem}" if runs else "no run is stored yet; start one with chio-run")
    return matches[0]


def receipts(query: Query, follow: bool, warn: Callable[[str], None]) -> Iterator[tuple[Receipt, bytes]]:
    """Each matching receipt with its line. `follow` waits for more, until the run that was asked for ends."""
    prefix = None if query.path is None else paths.normalise(os.path.join(paths.WORKSPACE, query.path))
    if query.path is not None and prefix is None:
        raise InputError(f"--path {query.path}: not a path as receipts have them; write it like /workspace/src")
    with Store(StateFolder.from_environment(os.environ)) as store:
        only = None if query.run is None else select_run(stored_runs(store), query.run)
        offsets: dict[str, int] = {}
        finished: set[str] = set()
        while True:
            for record in [only] if only else stored_runs(store):
                if record.id in finished or (query.agent and record.agent not in (query.agent, "")):
                    continue
                try:
                    file = open(store.folder.log(record.id), "rb")  # noqa: SIM115
                except FileNotFoundError:
                    continue  # about to appear, or lost, which `verify` reports
                with file:
                    if not logs.is_being_written(file) and os.fstat(file.fileno()).st_size:
                        finished.add(record.id)
                    file.seek(offsets.get(record.id, 0))
                    for line in logs.read_lines(file):
                        if not line.endswith(b"\n"):
                            break
                        offsets[record.id] = file.tell()
                        if (receipt := _decode(line, file, warn)) and _matches(receipt, query, prefix):
                            yield receipt, line
            if not follow or (only and finished):
                return
            time.sleep(_FOLLOW_SECONDS)


def _decode(line: bytes, file: BinaryIO, warn: Callable[[str], None]) -> Receipt | None:
    if line.startswith(b'{"body"') or not line.strip():
        return None
    try:
        return msgspec.json.decode(line, type=Receipt)
    except (ValueError, msgspec.MsgspecError, RecursionError):
        warn(f"{file.name}: skipped a damaged line; 'chioctl verify' names the place")
        return None


def _matches(receipt: Receipt, query: Query, prefix: str | None) -> bool:
    return (
        query.agent in (None, receipt.metadata.agent)
        and query.outcome in (None, receipt.decision.verdict)
        and (prefix is None or any(paths.is_under(path, prefix) for path in receipt.touched_paths()))
    )
