"""Run a command as chio-run would, and say where the file broker's processor time went.

    python benchmarks/requests_profile.py grep -r -c import Lib > /dev/null

Reading the clock adds about 3 µs to each request.
"""

import os
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable

from chio_sandbox.brokers.files.fuse.server import FileBroker
from chio_sandbox.cli import start
from chio_sandbox.config.options import RunOptions
from chio_sandbox.linux.fuse import Op, Request


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    counts, seconds, bursts = Counter[int](), dict[int, float](), {"user": 0.0, "system": 0.0}
    answer, serve = FileBroker._answer, FileBroker.serve

    def timed_answer(broker: FileBroker, request: Request) -> None:
        began = time.thread_time()
        answer(broker, request)
        seconds[request.op] = seconds.get(request.op, 0) + time.thread_time() - began
        counts[request.op] += 1

    def timed_serve(broker: FileBroker, after_receipt: Callable[[], None]) -> None:
        before = resource.getrusage(resource.RUSAGE_THREAD)
        try:
            serve(broker, after_receipt)
        finally:
            after = resource.getrusage(resource.RUSAGE_THREAD)
            bursts["user"] += after.ru_utime - before.ru_utime
            bursts["system"] += after.ru_stime - before.ru_stime

    FileBroker._answer, FileBroker.serve = timed_answer, timed_serve  # type: ignore[method-assign, assignment]
    began = time.perf_counter()
    status = start.run(RunOptions(command=tuple(sys.argv[1:])))
    whole, names = time.perf_counter() - began, {op: name.lower() for name, op in vars(Op).items() if name.isupper()}

    lines = [f"{'request':14}{'count':>7}{'µs each':>9}{'ms':>7}"]
    for op in sorted(seconds, key=seconds.__getitem__, reverse=True):
        lines.append(
            f"{names.get(op, op):<14}{counts[op]:7}{seconds[op] / counts[op] * 1e6:9.0f}{seconds[op] * 1e3:7.0f}"
        )
    between = sum(bursts.values()) - sum(seconds.values())
    lines.append(f"{'between them':30}{between * 1e3:7.0f}")
    lines.append(
        f"of {whole:.2f} s, the broker spent {bursts['user']:.2f} in Python and {bursts['system']:.2f} in Linux"
    )
    print("\n".join(lines), file=sys.stderr, flush=True)
    return status


if __name__ == "__main__":
    os._exit(main())
