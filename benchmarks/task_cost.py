"""What each task of a batch costs, at 30 and at 300 tasks. It should be the same, within 1.3 times.

Each task writes a file and calls a scripted model, on a private Ray with a new state directory and a new ledger.
The time runs from the first result to the last, since Ray's start would flatter the larger batch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

sys.path += [str(Path(__file__).resolve().parents[1] / name) for name in ("fixtures", "tests")]
from scripted_provider import ScriptedProvider

_LIMIT = 1.3
_CHIOCTL = str(Path(sys.executable).with_name("chioctl"))
_WORK = """echo done > file; curl -fsS -H 'content-type: application/json' "$OPENAI_BASE_URL/chat/completions" \
-d '{"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello."}]}'"""
_ROUTE = '[models.paid]\napi = "openai"\nbase_url = "{}/v1"\nprice = {{ input = "1", output = "1" }}\n'


def seconds_each(count: int, ledger: str, origin: str) -> float:
    with tempfile.TemporaryDirectory() as name:
        top, variables = Path(name), {"PATH": os.environ["PATH"], "HOME": name, "CHIO_LEDGER": ledger}
        (top / "project").mkdir()
        (top / "routes.toml").write_text(_ROUTE.format(origin))
        (top / "tasks.json").write_text(json.dumps([{"project": "project", "command": ["sh", "-c", _WORK]}] * count))
        for words in (
            "fleet join --name bench",
            "grant --fleet --to solver --config ../routes.toml --model paid --budget 5 --expires 3h",
            "fleet run ../tasks.json --grant last --config ../routes.toml --out ../results --quiet",
        ):
            command = [_CHIOCTL, *words.split()]
            subprocess.run(command, cwd=top / "project", env=variables, stdout=subprocess.DEVNULL, check=True)
        times = sorted(log.stat().st_mtime for log in top.glob("results/*/log.jsonl"))
    first = min(len(os.sched_getaffinity(0)), count // 2)  # these began together, and end together
    return (times[-1] - times[first - 1]) / (count - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, nargs=2, default=(30, 300), metavar=("FEW", "MANY"))
    few, many = parser.parse_args().tasks
    with import_module("support.postgres").Server(fsync="on") as database, ScriptedProvider() as provider:
        before, large, after = (seconds_each(n, database.new_database(), provider.origin) for n in (few, many, few))
    ratio = large / ((before + after) / 2)  # the small batch runs twice, since a machine's speed drifts
    print(f"{few} tasks: {before:.3f} s and {after:.3f} s each; {many} tasks: {large:.3f} s each")
    print(f"ratio {ratio:.2f}, against a limit of {_LIMIT}")
    sys.exit(ratio > _LIMIT)


if __name__ == "__main__":
    main()
