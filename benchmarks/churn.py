"""Create and delete a million files in one run, and fail if the supervisor's memory grows with their number."""

import argparse
import os
import subprocess
import sys
import tempfile

import psutil
from measuring import BIN

_STEPS = 10
_MOST_BYTES_A_FILE = 10
_FILES_IN_A_DIR = 100

# Names never repeat, and directories come and go too. It reports after each step, and waits to be measured.
_WORKER = f"""
import os, sys
for step in range({_STEPS}):
    for batch in range(int(sys.argv[1]) // {_STEPS * _FILES_IN_A_DIR}):
        os.mkdir(directory := f"{{step}}-{{batch}}")
        for number in range({_FILES_IN_A_DIR}):
            os.close(os.open(path := f"{{directory}}/{{number}}", os.O_CREAT | os.O_WRONLY))
            os.unlink(path)
        os.rmdir(directory)
    print(flush=True)
    input()
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1_000_000)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as state:
        command = [f"{BIN}/chio-run", "--backend", options.backend, "--", "python3", "-c", _WORKER, str(options.files)]
        variables, pipe, sizes = {**os.environ, "CHIO_HOME": state}, subprocess.PIPE, []
        with subprocess.Popen(command, cwd=workspace, env=variables, stdin=pipe, stdout=pipe, bufsize=0) as run:
            assert run.stdin and run.stdout
            supervisor = psutil.Process(run.pid)
            while run.stdout.readline():
                sizes.append(sum(each.memory_info().rss for each in (supervisor, *supervisor.children())))
                run.stdin.write(b"\n")
    if run.returncode:
        return 2
    # The first step fills the bounded caches.
    growth = (sizes[-1] - sizes[0]) / (options.files * (_STEPS - 1) / _STEPS)
    print("MB after each tenth:", *(f"{size / 1e6:.1f}" for size in sizes), f"\nbytes for each file: {growth:.1f}")
    return int(growth > _MOST_BYTES_A_FILE)


if __name__ == "__main__":
    sys.exit(main())
