"""What both commands share: one line for every error, and no traceback."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

import click

from chio_sandbox import ChioError
from chio_sandbox.sdk.text import shown

HELP_OPTIONS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
_INTERRUPTED = 130


def say(program: str, message: str) -> None:
    with suppress(OSError):
        click.echo(f"{program}: {shown(message)}", err=True)


def execute(command: click.Command, program: str, failure: int) -> NoReturn:
    try:
        if sys.platform != "linux":
            raise ChioError("only Linux can confine a worker; use a Linux virtual machine, or WSL2 on Windows")
        status = command.main(prog_name=program, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = failure
    except click.ClickException as error:
        say(program, f"{' '.join(error.format_message().split())} See '{program} --help'.")
        status = failure
    except ChioError as error:
        say(program, str(error))
        status = failure
    except (click.Abort, KeyboardInterrupt):
        status = _INTERRUPTED
    except OSError as error:
        place = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
        say(program, f"{place}{error.strerror or error}")
        status = failure
    sys.exit(status or 0)
