"""Jinja's test suite, natively and under chio-run, interleaved in one run.

Exits 1 if the counts differ, a call is refused, or a median ratio is above the target.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

JINJA = "jinja2==3.1.6"
TARGET = 1.25
CHIO_RUN = Path(sys.executable).with_name("chio-run")


def pip(python: Path | str, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", *arguments], check=True)


def prepare(archive: Path, folder: Path, venv_inside: bool) -> tuple[Path, dict[str, str]]:
    """The unpacked project, and the variables of a shell in which its virtualenv is active."""
    with tarfile.open(archive) as sources:
        sources.extractall(folder, filter="data")
    (project,) = folder.iterdir()
    venv = project / ".venv" if venv_inside else folder / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip(venv / "bin/python", "install", project, "pytest", "trio")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    path = f"{venv}/bin:{os.environ['PATH']}"
    return project, {**variables, "PATH": path, "VIRTUAL_ENV": str(venv), "CHIO_HOME": str(folder / "state")}


def timed(command: list[str], project: Path, variables: dict[str, str]) -> tuple[float, str, str]:
    """Seconds, pytest's counts, and what was said on stderr."""
    start = time.perf_counter()
    result = subprocess.run(
        command, cwd=project, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    seconds = time.perf_counter() - start
    counts = re.search(r"=+ (\d+ .*) in [\d.]+s", result.stdout.splitlines()[-1] if result.stdout else "")
    if result.returncode or not counts:
        sys.exit(f"{' '.join(command)} failed:\n{result.stdout[-2000:]}\n{result.stderr}")
    return seconds, counts[1], result.stderr.strip()


def compare(label: str, project: Path, variables: dict[str, str], pairs: int) -> bool:
    commands = {"native": ["python", "-m", "pytest"], "confined": [str(CHIO_RUN), "--", "python", "-m", "pytest"]}
    times: dict[str, list[float]] = {name: [] for name in commands}
    counts, summary = set(), ""
    for pair in range(pairs + 1):
        for name in sorted(commands, reverse=pair % 2 == 0):
            seconds, counted, said = timed(commands[name], project, variables)
            counts.add(counted)
            if name == "confined":
                summary = said
                if "none refused" not in said:
                    sys.exit(f"{label}: {said}")
            if pair:  # the first pair only warms the caches
                times[name].append(seconds)
    if len(counts) != 1:
        sys.exit(f"{label}: the counts differ: {sorted(counts)}")
    ratios = [confined / native for native, confined in zip(times["native"], times["confined"], strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"{label}: {counts.pop()}; native {statistics.median(times['native']):.2f} s, "
        f"confined {statistics.median(times['confined']):.2f} s, "
        f"ratio {ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
        f"best against best {min(times['confined']) / min(times['native']):.2f}\n  {summary}",
        flush=True,
    )
    return ratio <= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=25, help="how many times to run each side")
    pairs = parser.parse_args().pairs
    with tempfile.TemporaryDirectory(prefix="chio-bench-") as scratch:
        top = Path(scratch)
        pip(sys.executable, "download", "--no-deps", "--no-binary", "jinja2", "--dest", top, JINJA)
        (archive,) = top.glob("*.tar.gz")
        met = [
            compare(f"virtualenv {where}", *prepare(archive, top / where, where == "inside"), pairs)
            for where in ("inside", "outside")
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
