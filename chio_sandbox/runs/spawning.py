"""Starting a supervisor in a process of its own, for the Python API or for a sub-worker. `spawned.py` is its main.

It reads its job from one memory file, and appends its reports to another, a line each. After each report it writes a
byte to a pipe, which the parent may wait on or close. So a parent that isn't listening never holds it up.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from chio_sandbox.config.options import RunOptions
from chio_sandbox.linux import descriptors, own_python
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.subworkers import Narrowing
from chio_sandbox.policy.workspace import host_variables
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.supervisor.tally import Spending


class RunJob(Struct, tag=True):
    options: RunOptions
    owner: int | None = None  # the parent's pid, if the run is to end with it


class SubworkerJob(Struct, tag=True):
    chosen: Narrowing
    parent_pid: int


class RunNotice(Struct, tag=True):
    text: str


class RunLaunched(Struct, tag=True):
    run: str
    grant_id: str


class RunEnded(Struct, tag=True):
    run: str
    grant_id: str
    ended_by: str | None
    explanation: str | None
    spent: int
    spending: Spending
    status: int


class RunFailed(Struct, tag=True):
    kind: str  # the name of a ChioError's class
    cause: str
    remedy: str | None


Job = RunJob | SubworkerJob
RunReport = RunNotice | RunLaunched | RunEnded | RunFailed
_Report = TypeVar("_Report", bound=RunReport)


def encode(message: Job | RunReport | Plan) -> bytes:
    """msgspec's own JSON refuses the surrogates that stand for a file name's undecodable bytes."""
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, kind: Any) -> Any:
    return msgspec.convert(json.loads(line), kind, str_keys=True)


class SupervisorChannel:
    """The parent's end."""

    def __init__(self) -> None:
        self._reports = open(descriptors.memory_file("reports"), "rb", buffering=0)  # noqa: SIM115

    @contextmanager
    def passing(self, job: Job) -> Iterator[list[int]]:
        """Yields the descriptors to pass as the last arguments. Afterwards the caller must close `wakeups`."""
        reader, writer = os.pipe()
        self.wakeups = open(reader, "rb", buffering=0)  # noqa: SIM115
        try:
            with open(writer, "wb"), descriptors.holding("job", encode(job)) as file:
                yield [file, self._reports.fileno(), writer]
        except BaseException:
            self.wakeups.close()
            raise

    @contextmanager
    def spawning(self, job: Job, state: StateDir, environ: Mapping[str, str] | None) -> Iterator[dict[str, Any]]:
        """Yields the arguments for a `subprocess.Popen`."""
        with self.passing(job) as fds:
            yield {
                "args": [*own_python.command("chio_sandbox.runs.spawned"), *map(str, fds)],
                "env": {
                    **host_variables(state, environ),
                    "CHIO_HOME": state.path,
                    "CHIO_LEDGER": os.environ.get("CHIO_LEDGER", ""),
                },
                "pass_fds": fds,
            }

    def read(self, start: int = 0) -> tuple[list[RunReport], int]:
        """The whole reports from that offset on, and the offset after them."""
        fd = self._reports.fileno()
        lines = os.pread(fd, os.fstat(fd).st_size - start, start).split(b"\n")[:-1]
        return [decode(line, RunReport) for line in lines], start + sum(len(line) + 1 for line in lines)

    def first(self, kind: type[_Report]) -> _Report | None:
        return next((report for report in self.read()[0] if isinstance(report, kind)), None)

    def close(self) -> None:
        self._reports.close()
