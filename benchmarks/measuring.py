"""Timing whole commands, and the results that the rows hand to the report."""

import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

NATIVE, BASELINE, OURS, OURS_SECCOMP = "native", "5cb3f78", "chio", "chio-seccomp"
BIN = Path(sys.executable).parent
_TIMEOUT_SECONDS = 900
_SAMPLE_SECONDS = 0.2

Command = Sequence[str | Path]


class Failed(Exception):
    """A command failed, or did not do the same work as the others."""


class Check(Struct):
    target: str
    figure: str
    met: bool


class Row(Struct):
    title: str
    seconds: dict[str, list[float]] = {}  # for each tool, one time for each round
    checks: list[Check] = []
    failures: dict[str, str] = {}

    def ratios(self, tool: str, base: str = NATIVE) -> list[float]:
        """Within each round, since a machine's speed drifts."""
        return [one / other for one, other in zip(self.seconds[tool], self.seconds[base], strict=True)]

    def at_most(self, limit: float, base: str = NATIVE, tool: str = OURS) -> None:
        if tool in self.seconds and base in self.seconds:
            ratios = self.ratios(tool, base)
            target = f"no slower than {base}" if limit == 1 else f"at most {limit:.3g} times {base}"
            target = f"{tool} {target}" if tool == OURS_SECCOMP else target
            self.checks.append(Check(target, spread(ratios), statistics.median(ratios) <= limit))


class Results(Struct):
    machine: str
    versions: dict[str, str]
    unavailable: dict[str, str]
    rows: dict[str, Row] = {}


class Timing(NamedTuple):
    seconds: float
    output: str
    errors: str
    cpu_seconds: float
    largest_mb: float  # the peak resident size of the largest process
    total_mb: float  # the peak of all its processes together, if sampled


def spread(ratios: list[float]) -> str:
    median = statistics.median(ratios)
    digits = 2 if median < 10 else 0
    extent = f" ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})" if len(ratios) > 1 else ""
    return f"{median:.{digits}f}{extent}"


def timed(command: Command, directory: Path, variables: Mapping[str, str], sample_memory: bool = False) -> Timing:
    totals, done = [0.0], threading.Event()

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            totals.append(share_mb(process.pid))

    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
        limit = threading.Timer(_TIMEOUT_SECONDS, os.killpg, [process.pid, signal.SIGKILL])
        limit.start()
        if sample_memory:
            threading.Thread(target=sample).start()
        try:
            assert process.stdout
            with process.stdout:
                output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        except KeyboardInterrupt:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            limit.cancel()
            done.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        said = errors.read().strip()
    if process.returncode:
        raise Failed(f"status {process.returncode}: {' '.join((said or output).split())[-300:]}")
    return Timing(seconds, output, said, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6, max(totals))


def interleave(row: Row, runs: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Each round starts with another tool. One that fails is noted, and left out from then on."""
    names = list(runs)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if name not in row.failures:
                try:
                    seconds = runs[name]()
                    row.seconds.setdefault(name, []).append(seconds)
                except Failed as failure:
                    row.failures[name] = str(failure)
                    row.seconds.pop(name, None)


def made(directory: Path, make: Callable[[Path], object]) -> Path:
    """Inputs are kept between runs. One whose making was interrupted is made again."""
    mark = directory.with_name(directory.name + ".made")
    if not (mark.exists() and directory.exists()):
        print(f"making {directory}", file=sys.stderr)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        make(directory)
        mark.touch()
    return directory


def untimed(*command: str | Path, directory: Path | None = None) -> str:
    try:
        result = subprocess.run(command, cwd=directory, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        raise Failed(f"{command[0]}: {error.strerror}") from None
    if result.returncode:
        raise Failed(f"{command[0]}: {' '.join(result.stderr.split())[-300:]}")
    return result.stdout.strip()


def share_mb(pid: int) -> float:
    """The proportional set size of a process and its children, so that shared pages count once."""
    with suppress(OSError, IndexError):  # it has just ended
        own = int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) * 1024 / 1e6
        children = [
            child for each in Path(f"/proc/{pid}/task").glob("*/children") for child in each.read_text().split()
        ]
        return own + sum(share_mb(int(child)) for child in children)
    return 0


def reported_time(client: "subprocess.Popen[str]", case: str) -> float:
    """From a client that times each case that it is sent, a line each."""
    assert client.stdin and client.stdout
    print(case, file=client.stdin, flush=True)
    return float(client.stdout.readline())
