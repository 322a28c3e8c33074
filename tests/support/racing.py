"""Real processes that all start one piece of work at the same moment."""

import contextlib
import subprocess
import sys
import textwrap


def race(setup, work, *arguments, racers=6):
    """What each process printed. `setup` is over in all of them before `work` begins in any."""
    source = f"import sys\n{textwrap.dedent(setup)}\nprint(flush=True)\nsys.stdin.read()\n{textwrap.dedent(work)}"
    command = [sys.executable, "-c", source, *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(racers):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        assert [process.wait(timeout=120) for process in processes] == [0] * racers
        return [process.stdout.read().strip() for process in processes]
