"""The options that chio-run shares with chioctl's commands."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _together(*options: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _once(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Letting the last one win would silently drop the other's rules."""
    if len(values) > 1:
        raise click.UsageError(f"{option.opts[0]} is given more than once; keep one.")
    return values[0] if values else None


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON Lines.")
acting_as = click.option("--as", "by", metavar="AGENT", help="Act with this agent's role, not as the folder's owner.")
workspace = click.option(
    "--workspace", metavar="DIR", help="Default: the nearest folder with chio.toml, the git top level, or here."
)
in_fork = click.option("--in-fork", metavar="ID", help="Work in an existing fork: its id, or 'last'.")
config = click.option(
    "--config", multiple=True, callback=_once, metavar="FILE", help="Read further settings from a TOML file."
)
granted = _together(
    click.option(
        "--allow",
        multiple=True,
        metavar="RES:OPS",
        help="Grant read or write. Any /workspace entry replaces the default, /workspace:read,write.",
    ),
    click.option("--model", multiple=True, metavar="ROUTE", help="Grant a model route: openai, anthropic or your own."),
    click.option("--tool", multiple=True, metavar="SERVER[/TOOL]", help="Grant an MCP server's tools, or one of them."),
    click.option("--net", multiple=True, metavar="HOST[:PORT]", help="Grant a host. Default ports: 80 and 443."),
)
host_paths = _together(
    click.option("-r", "--read", multiple=True, metavar="PATH", help="Grant reading a further host path."),
    click.option("-w", "--write", multiple=True, metavar="PATH", help="Grant reading and writing a further host path."),
    click.option("--resource", multiple=True, metavar="RES=DIR", help="Declare a resource without granting it."),
)
bounds = _together(
    click.option("--budget", metavar="USD", help="The most that model calls may cost. A priced route needs one."),
    click.option("--expires", metavar="TIME", help="The grant's lifetime. Default: 8h, or its parent's."),
    click.option("--max-calls", metavar="N", help="Refuse every call after the first N."),
    click.option("--delegable", is_flag=True, help="Let the holder hand parts of the grant on."),
    click.option("--require-proof", is_flag=True, help="Have the agent's key sign every call."),
)
policy = _together(
    click.option("--agent", metavar="NAME", help="Who runs. Default: default, or the agent of --grant."),
    click.option("--profile", multiple=True, callback=_once, metavar="NAME", help="Allow only this profile's tools."),
    click.option("--gate", multiple=True, metavar="TIER=ANSWER", help="For a tier of tools: allow, ask or deny."),
    click.option("--no-guard", multiple=True, metavar="NAME", help="Switch off a guard: secrets or host-executed."),
    click.option("--runner", multiple=True, callback=_once, metavar="NAME", help="Use a ready-made set-up."),
    config,
)
