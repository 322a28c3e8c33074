"""chioctl exec."""

import sys

import click

from chio_sandbox.admin import joining, manage_grants
from chio_sandbox.cli.common import tell
from chio_sandbox.errors import ChioError
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED


@click.command("exec")
@click.argument("run", metavar="RUN")
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
def exec(run: str, command: tuple[str, ...]) -> None:
    """Run a command inside a live run, confined as its worker is. RUN is an id or 'last'.

    The status is the command's, or 125 if it could not join, or the run ended first.

    \b
    Example:
      chioctl exec last -- bash
    """
    try:
        sys.exit(joining.execute(manage_grants.own_state(), run, command))
    except (ChioError, OSError) as error:
        tell(str(error))
        sys.exit(SANDBOX_FAILED)
