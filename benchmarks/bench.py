"""Run each workload natively, under the peers and under chio-run, interleaved in one run.

Exits 1 if a target is missed, and 2 if the native run or ours fails or their outputs differ.
"""

import argparse
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import report
import scaling
import workloads
from measuring import NATIVE, OURS, OURS_SECCOMP, Failed, Results, Row, made, timed
from sandboxes import TOOLS
from workloads import Bench

ROWS = {**workloads.ROWS, **scaling.ROWS}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS), help="native and chio always run")
    parser.add_argument("--rounds", type=int, help="for every row; by default each has its own number")
    default_dir = Path(__file__).resolve().parents[1] / "build/bench"
    parser.add_argument("--directory", type=Path, default=default_dir, help="for peers, inputs and results")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    directory = options.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)

    results = Results(_machine(), {}, {})
    with tempfile.TemporaryDirectory(dir=directory, prefix="state-") as state:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        bench = Bench(directory / "inputs", {}, {**variables, "CHIO_HOME": f"{state}/state"}, options.rounds)
        _gather_tools(bench, (name for name in TOOLS if name in (NATIVE, OURS, *options.tools)), results)
        for name in options.rows if OURS in bench.tools else ():
            print(f"running {name}", file=sys.stderr)
            try:
                results.rows[name] = ROWS[name](bench)
            except Failed as failure:
                results.rows[name] = Row(name, failures={"the row": str(failure)})
            report.write(results, directory)

    print(report.markdown(results))
    failed = {*results.unavailable, *(name for row in results.rows.values() for name in row.failures)}
    if failed - (TOOLS.keys() - {NATIVE, OURS, OURS_SECCOMP}):
        return 2
    return 0 if all(check.met for row in results.rows.values() for check in row.checks) else 1


def _gather_tools(bench: Bench, names: Iterable[str], results: Results) -> None:
    """A first run of each shows that it works here, and warms it up."""
    empty = made(bench.directory / "empty", lambda directory: None)
    for name in names:
        try:
            tool = TOOLS[name](bench.directory.with_name("peers"))
            timed(tool.wrap(["true"], empty), empty, bench.variables_for(name))
            bench.tools[name], results.versions[name] = tool, tool.version
        except Failed as failure:
            results.unavailable[name] = str(failure)


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    return f"{cores}, Linux {platform.release().partition('-')[0]}, as {'a user' if os.geteuid() else 'root'}"


if __name__ == "__main__":
    sys.exit(main())
