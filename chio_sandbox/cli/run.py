"""chio-run."""

import gc
import os
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import click

from chio_sandbox import __version__
from chio_sandbox.cli.common import HELP_OPTIONS, execute, say

_PROGRAM = "chio-run"
_EXAMPLES = """\b
Examples:
  chio-run -- python -m pytest
  chio-run --allow /workspace:read --allow /workspace/out:read,write -- make
  chio-run -r ~/datasets --memory 2G --timeout 10m -- python train.py
"""


def _once(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Letting the last one win would silently drop the other's rules."""
    if len(values) > 1:
        raise click.UsageError(f"{option.opts[0]} is given more than once; keep one.")
    return values[0] if values else None


@click.command(context_settings={**HELP_OPTIONS, "allow_interspersed_args": False}, epilog=_EXAMPLES)
@click.option(
    "--workspace",
    metavar="DIR",
    help="Default: the nearest folder with chio.toml, the git top level, or here.",
)
@click.option(
    "--allow",
    multiple=True,
    metavar="RES:OPS",
    help="Grant read or write. Any /workspace entry replaces the default, /workspace:read,write.",
)
@click.option("-r", "--read", multiple=True, metavar="PATH", help="Grant reading a further host path.")
@click.option("-w", "--write", multiple=True, metavar="PATH", help="Grant reading and writing a further host path.")
@click.option("--resource", multiple=True, metavar="RES=DIR", help="Declare a resource without granting it.")
@click.option(
    "--runtime",
    multiple=True,
    metavar="PATH",
    help="Show a tool's files read-only, at native speed and without receipts.",
)
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="Pass a variable on, or set one.")
@click.option("--expires", metavar="TIME", help="The grant's lifetime. Default: 8h.")
@click.option("--max-calls", metavar="N", help="Refuse every call after the first N.")
@click.option("--budget", metavar="USD", help="Recorded at launch. File calls are free, so nothing is charged.")
@click.option("--no-guard", multiple=True, metavar="NAME", help="Switch off a guard: secrets or host-executed.")
@click.option("--home", metavar="NAME", help="Keep the worker's HOME between runs in this workspace.")
@click.option("--agent", metavar="NAME", help="Whom the grant is issued to. Default: default.")
@click.option(
    "--runner", multiple=True, callback=_once, metavar="NAME", help="Use a ready-made set-up, such as pytest."
)
@click.option("--config", multiple=True, callback=_once, metavar="FILE", help="Read further settings from a TOML file.")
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
    """Run CMD confined, with a signed receipt for every file call."""
    from chio_sandbox.sdk.running import PreparedRun

    prepared = PreparedRun(flags)
    for notice in prepared.notices:
        say(_PROGRAM, notice)
    if flags["plan"]:
        click.echo("\n".join(prepared.plan_lines()))
        return 0
    return prepared.run(partial(say, _PROGRAM))


def main() -> None:
    # Collecting while modules load, and taking them apart at exit, would be a sixth of a short run's time.
    gc.disable()
    status = execute(chio_run, _PROGRAM, failure=125)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):  # AttributeError: it was closed when we started
            stream.flush()
    os._exit(status)
