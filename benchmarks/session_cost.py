"""What a session's command costs beside `subprocess.run`, and how much memory idle sessions take.

The two take turns, so load hits both alike. It exits with 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
from measuring import share_mb

from chio_sandbox import Computer, Session
from chio_sandbox.linux import orphans

_MOST_TIMES, _MOST_MB_EACH = 5, (4 << 30) / 100 / 1e6
_IN_A_ROW = 20  # so that work which a command leaves for later slows the next one, and not the native one
_CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    "`true`": (["true"], {}),
    "`true`, captured": (["true"], {"capture_output": True}),
    "`echo hi` in a shell, captured": ("echo hi", {"shell": True, "capture_output": True, "text": True}),
    "`cat file`, captured": (["cat", "file"], {"capture_output": True}),
    "`git --version`, captured": (["git", "--version"], {"capture_output": True}),
}


def _milliseconds(run: Callable[..., object], command: Any, options: dict[str, Any]) -> Iterator[float]:
    for _ in range(_IN_A_ROW):
        began = time.perf_counter()
        run(command, check=True, **options)
        yield (time.perf_counter() - began) * 1000


def _commands(box: Session, rounds: int) -> bool:
    """Waiting for a core hides the difference, so the fastest twentieth of each must meet the target too."""
    print("| command | `subprocess.run`, ms | `box.run`, ms | ratio | of the fastest 5% |\n|---|---|---|---|---|")
    worst = 0.0
    for name, case in _CASES.items():
        times: tuple[list[float], list[float]] = [], []
        for _ in range(rounds):
            times[0].extend(_milliseconds(subprocess.run, *case))
            times[1].extend(_milliseconds(box.run, *case))
        native, ours = (statistics.quantiles(each, n=20) for each in times)
        median, fastest = ours[9] / native[9], ours[0] / native[0]
        worst = max(worst, median, fastest)
        print(f"| {name} | {native[9]:.2f} | {ours[9]:.2f} | {median:.1f} | {fastest:.1f} |", flush=True)
    return worst <= _MOST_TIMES


def _growth(box: Session, count: int) -> None:
    supervisor = box._supervisor
    before = share_mb(supervisor.pid)
    for _ in range(count):
        box.run(["cat", "file"], capture_output=True, check=True)
    print(f"\n{count} more commands took the session from {before:.1f} to {share_mb(supervisor.pid):.1f} MB.")


def _cpu_seconds(processes: Iterable[psutil.Process]) -> dict[psutil.Process, float]:
    used = {}
    for each in processes:
        with suppress(psutil.NoSuchProcess):  # such as the keeper of a command that has just ended
            used[each] = sum(each.cpu_times()[:2])
    return used


def _idle(project: Computer, count: int) -> bool:
    with ExitStack() as opened:
        for _ in range(count):
            opened.enter_context(project.session()).run(["cat", "file"], capture_output=True, check=True)
        processes = psutil.Process().children(recursive=True)
        before = _cpu_seconds(processes)
        time.sleep(5)
        cores = sum(seconds - before[each] for each, seconds in _cpu_seconds(before).items()) / 5
        total = share_mb(os.getpid())
    print(f"\n{count} idle sessions and their owner: {total * 1e6 / 2**30:.2f} GiB by PSS, and {cores:.2f} of a core.")
    return total <= count * _MOST_MB_EACH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help=f"of {_IN_A_ROW} commands of each kind")
    parser.add_argument("--commands", type=int, default=5000, help="to see whether a session grows")
    parser.add_argument("--sessions", type=int, default=100)
    asked = parser.parse_args()
    orphans.adopt_orphans()  # so that the fork server and its sessions count as ours
    with tempfile.TemporaryDirectory() as top:
        Path(top, "workspace").mkdir()
        os.chdir(f"{top}/workspace")
        Path("file").write_text("text\n")
        os.environ.update(PATH="/usr/local/bin:/usr/bin:/bin", HOME=top)
        project, is_met = Computer.open(os.getcwd(), state=f"{top}/state"), True
        if asked.rounds:
            with project.session() as box:
                is_met = _commands(box, asked.rounds)
                _growth(box, asked.commands)
        if asked.sessions:
            is_met &= _idle(project, asked.sessions)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
