"""chioctl's commands for this host. Each has its own imports, since a new shell waits for `completion`."""

import json

import click

from chio_sandbox.cli import options
from chio_sandbox.cli.common import FAILED
from chio_sandbox.cli.completion import script
from chio_sandbox.cli.run_help import chio_run
from chio_sandbox.confine.launch import AUTO, BACKENDS
from chio_sandbox.text import shown

_backend = click.option(
    "--backend",
    type=click.Choice(BACKENDS),
    default=AUTO,
    envvar="CHIO_BACKEND",
    help="The back end to try. Default: auto, as the host allows.",
)


@click.command()
@_backend
@options.as_json
def doctor(backend: str, as_json: bool) -> int:
    """Build a real sandbox, and say how to fix what is missing.

    \b
    Example:
      chioctl doctor
    """
    from chio_sandbox.diagnostics.doctor import checks

    status = 0
    for check in checks(backend):
        status |= not check.ok
        line = shown(f"{'ok' if check.ok else 'FAILED':7}{check.name:9}{check.detail}")
        click.echo(json.dumps(check._asdict()) if as_json else line)
    return status


@click.command()
@click.argument("words", nargs=-1)
@_backend
@options.as_json
def selftest(words: tuple[str, ...], backend: str, as_json: bool) -> int:
    """Try to break out of real sandboxes, aiming only at canaries made for the purpose.

    With WORDS, runs only the probes whose names hold one of them. Exits 1 unless every probe holds.

    \b
    Examples:
      chioctl selftest
      chioctl selftest symlink rename
    """
    from chio_sandbox.diagnostics import selftest

    results = []
    for result in selftest.run(words, backend=backend):
        results.append(result)
        click.echo(json.dumps(result._asdict()) if as_json else result.row())
    if not as_json:
        click.echo("\n".join(selftest.conclusion(results)))
    return 0 if all(result.ok for result in results) else FAILED


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes chio-run and chioctl in a shell.

    \b
    Examples:
      source <(chioctl completion bash)    # in ~/.bashrc
      source <(chioctl completion zsh)     # in ~/.zshrc, after compinit
      chioctl completion fish > ~/.config/fish/conf.d/chio.fish
    """
    click.echo(script(shell, {"chioctl": click.get_current_context().find_root().command, "chio-run": chio_run}))
