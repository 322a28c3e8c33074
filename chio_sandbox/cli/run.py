"""chio-run's options. `start.py` comes first."""

import os
import sys
from contextlib import suppress
from typing import Any

import click

from chio_sandbox import __version__
from chio_sandbox.cli import options, start
from chio_sandbox.cli.common import HELP_OPTIONS, execute

_PROGRAM = "chio-run"
_EXAMPLES = """\b
Examples:
  chio-run -- python -m pytest
  chio-run --allow /workspace:read --allow /workspace/out:read,write -- make
  chio-run -r ~/datasets --memory 2G --timeout 10m -- python train.py
  chio-run --net pypi.org --net files.pythonhosted.org -- pip install -e .
  chio-run --runner claude --fork --budget 2 --expires 20m
"""


@click.command(context_settings={**HELP_OPTIONS, "allow_interspersed_args": False}, epilog=_EXAMPLES)
@options.workspace
@options.granted
@options.host_paths
@options.bounds
@click.option("--grant", metavar="FILE|ID", help="Use a grant issued earlier, in place of the options above.")
@options.policy
@click.option("--approval-timeout", metavar="TIME", help="How long a call waits for 'chioctl approve'. Default: 5m.")
@click.option("--fork", is_flag=True, help="Work on a copy-on-write fork, for 'chioctl diff' and 'chioctl apply'.")
@options.in_fork
@click.option("--runtime", multiple=True, metavar="PATH", help="Show a tool's files read-only, with no receipts.")
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Pass a variable on, or set one.")
@click.option("--home", metavar="NAME", help="Keep the worker's HOME between runs in this workspace.")
@click.option("--memory", metavar="SIZE", help="End the run if it uses more, such as 2G.")
@click.option("--pids", metavar="N", help="Limit processes and threads. Default: 4096.")
@click.option("--timeout", metavar="TIME", help="End the run after this long, with status 124.")
@click.option("--receipts", metavar="FILE", help="Also write this run's log there, as JSON Lines.")
@click.option("--plan", is_flag=True, help="Print the grant, view and limits, and run nothing.")
@click.option("--fail-on-deny", is_flag=True, help="Exit 1 if the command succeeded but a call was refused.")
@click.option("-q", "--quiet", is_flag=True, help="Print no summary.")
@click.version_option(__version__, prog_name=_PROGRAM)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="-- CMD...")
def chio_run(**flags: Any) -> int:
    """Run CMD confined, with a signed receipt for every call on a file, a model, a tool or the network."""
    return start.run(flags)


def main(failure: BaseException | None = None) -> None:
    """With `failure`, the run has been tried already, and only its error is left to report."""

    def fail(**_: object) -> None:
        assert failure
        raise failure

    if failure:
        chio_run.callback = fail
    status = execute(chio_run, _PROGRAM, failure=125)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):  # AttributeError: it was closed when we started
            stream.flush()
    os._exit(status)
