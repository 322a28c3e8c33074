"""chioctl. Its overview is a table, so that help loads none of the commands."""

import signal
import sys
from functools import partial
from importlib import import_module

import click

from chio_sandbox import __version__
from chio_sandbox.cli import completion
from chio_sandbox.cli.common import FAILED, HELP_OPTIONS, PROGRAM, invoke
from chio_sandbox.cli.entry import exit_status

_BAD_INPUT = 2
# Each topic's title and its module in `commands`, with a summary of each command there.
_TOPICS = {
    ("Runs and their receipts", "records"): {
        "runs": "List the stored runs.",
        "ps": "List the live runs.",
        "receipts": "List receipts.",
        "why": "Explain a call's verdict, and what would allow it.",
    },
    ("Evidence", "evidence"): {
        "report": "Write an HTML page about a run.",
        "verify": "Check that logs are whole and untouched.",
        "export": "Write runs as a bundle that verifies offline, as CSV or as OTLP.",
        "key": "Print the public key that verifies this machine's receipts.",
        "gc": "Remove old runs, forks and grants.",
    },
    ("Inside a live run", "joining"): {"exec": "Run a command in a live run's sandbox."},
    ("Settings", "settings"): {
        "init": "Write a commented chio.toml.",
        "learn": "Print the narrowest settings that cover what a run used.",
        "trust": "Let a workspace's chio.toml widen runs.",
    },
    ("Changes", "changes"): {
        "diff": "Print what a fork or a run has changed, as a patch.",
        "undo": "Put files back as a run found them.",
        "forks": "List the forks.",
        "apply": "Make a fork's changes in the project.",
        "discard": "Remove forks, with their changes.",
    },
    ("Agents", "homes"): {"homes": "List or remove the kept homes."},
    ("Authority", "authority"): {
        "grant": "Issue a grant for later runs.",
        "allow": "Add a path, host, credential or money to a live run.",
        "delegate": "Hand on a part of a grant.",
        "grants": "List the active grants, or show one.",
        "revoke": "End a grant, its children and their runs.",
        "account": "List or change the agents' accounts.",
        "whoami": "Show an agent's role, hosts, profile, gate and grant.",
        "approve": "List the calls that wait for approval, or answer one.",
        "consent": "Let an agent touch what is private to you.",
    },
    ("Several machines", "fleet"): {"fleet": "Join, list or remove the machines that share a ledger."},
    ("This machine", "machine"): {
        "doctor": "Build a real sandbox, and say how to fix what is missing.",
        "selftest": "Check that real sandboxes hold.",
        "completion": "Print a shell's completion script.",
    },
}


def load(name: str) -> click.Command:
    module = next(module for (_, module), summaries in _TOPICS.items() if name in summaries)
    command: click.Command = getattr(import_module(f"chio_sandbox.cli.commands.{module}"), name)
    return command


class _Chioctl(click.Group):
    """It holds a placeholder for each command, and loads the one that is called."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        command = load(name) if name else None
        if command and ctx.resilient_parsing:  # a shell is completing
            completion.attach(command)
        return name, command, rest

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for (title, _), summaries in _TOPICS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{name:10}", summary) for name, summary in summaries.items()])


_PLACEHOLDERS = [click.Command(name, help=summary) for each in _TOPICS.values() for name, summary in each.items()]


@click.group(cls=_Chioctl, commands=_PLACEHOLDERS, context_settings=HELP_OPTIONS)
@click.version_option(__version__, prog_name=PROGRAM)
def chioctl() -> None:
    """Govern what chio-run may do, and inspect and verify what it has done.

    \b
    Examples:
      chioctl report                  # a page about the last run
      chioctl why last                # why the last refusal happened
      chioctl learn -o ../tight.toml  # settings that grant only what it used
    """


def main() -> None:
    if sys.platform == "linux":  # under `| head`, end as other tools do, not with a verdict's status
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    sys.exit(exit_status(partial(invoke, chioctl, PROGRAM), PROGRAM, failure=_BAD_INPUT, refusal=FAILED))
