"""chio-run's entry point. Only help and completion load click, which would add a tenth to a short run."""

import gc
import os
import sys
from contextlib import suppress
from functools import partial

from chio_sandbox import __version__
from chio_sandbox.cli.entry import exit_status, is_completing, say
from chio_sandbox.config.options import RunOptions, parse

_PROGRAM = "chio-run"
_FAILED = 125


def run(options: RunOptions) -> int:
    from chio_sandbox.confine import afresh, backends  # these load only on Linux, and help has no need of them

    try:
        if not options.plan:
            backends.start_early(options.backend or os.environ.get("CHIO_BACKEND") or "auto")
        return _prepare_and_run(options)
    finally:
        afresh.discard_early()


def _prepare_and_run(options: RunOptions) -> int:
    from chio_sandbox.runs.running import PreparedRun

    prepared = PreparedRun(options)
    for notice in prepared.notices:
        say(_PROGRAM, notice)
    if options.plan:
        print("\n".join(prepared.plan_lines()), flush=True)
        return 0
    return prepared.run(partial(say, _PROGRAM))


def _dispatch() -> int:
    options = parse(sys.argv[1:])
    if options.help or is_completing(_PROGRAM):
        from chio_sandbox.cli.common import invoke
        from chio_sandbox.cli.run_help import chio_run

        return invoke(chio_run, _PROGRAM, ["--help"])
    if options.version:
        print(f"{_PROGRAM}, version {__version__}", flush=True)
        return 0
    return run(options)


def status() -> int:
    return exit_status(_dispatch, _PROGRAM, _FAILED)


def main() -> None:
    # Collecting while modules load, and taking them apart at exit, would be a sixth of a short run's time.
    gc.disable()
    result = status()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):  # AttributeError: it was closed when we started
            stream.flush()
    os._exit(result)
