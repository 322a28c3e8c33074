"""Talking to a supervisor in a process of its own, for the Python API or for a sub-worker. It runs `spawned.py`.

It reads its job from one memory file, and appends its reports to another, a line each. After each report it writes a
byte to a pipe, which the parent may wait on or close. So a parent that isn't listening never holds it up.
"""

import json
import os
import select
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from chio_sandbox.config.options import RunOptions
from chio_sandbox.linux import descriptors
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.subworkers import Narrowing
from chio_sandbox.supervisor.tally import Spending

# What the fork server is asked for. A quick spare saves a tenth of a short run, and shares no writable page.
QUICK, SMALL = b"q", b"s"


class RunJob(Struct, tag=True):
    options: RunOptions
    variables: dict[str, str]
    is_owned: bool  # it ends with the caller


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


def readable(fds: Iterable[int], seconds: float | None = None) -> list[int]:
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(None if seconds is None else min(max(seconds, 0) * 1000, 2**31 - 1))]


class SupervisorChannel:
    """The parent's end."""

    def __init__(self) -> None:
        self._reports = descriptors.memory_file("reports")
        self.close = weakref.finalize(self, os.close, self._reports)
        self.close.atexit = False  # a session is closed then, and its reports are read

    @contextmanager
    def passing(self, job: Job) -> Iterator[list[int]]:
        """Yields the descriptors of the job, the reports and the pipe. Afterwards the caller must close `wakeups`."""
        reader, writer = os.pipe()
        self.wakeups = open(reader, "rb", buffering=0)  # noqa: SIM115
        try:
            with open(writer, "wb"), descriptors.holding("job", encode(job)) as file:
                yield [file, self._reports, writer]
        except BaseException:
            self.wakeups.close()
            raise

    def read(self, start: int = 0) -> tuple[list[RunReport], int]:
        """The whole reports from that offset on, and the offset after them."""
        fd = self._reports
        lines = os.pread(fd, os.fstat(fd).st_size - start, start).split(b"\n")[:-1]
        return [decode(line, RunReport) for line in lines], start + sum(len(line) + 1 for line in lines)

    def first(self, kind: type[_Report]) -> _Report | None:
        return next((report for report in self.read()[0] if isinstance(report, kind)), None)
