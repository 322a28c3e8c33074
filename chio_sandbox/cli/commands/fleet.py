"""chioctl's commands for the machines that share a ledger."""

import time

import click
from msgspec.structs import asdict

from chio_sandbox.admin import manage_fleet, manage_grants
from chio_sandbox.cli import options
from chio_sandbox.cli.commands import tasks
from chio_sandbox.cli.common import print_table, tell


@click.group()
def fleet() -> None:
    """Share grants and budgets between machines, through the ledger that CHIO_LEDGER names.

    \b
    Example:
      chioctl fleet join --name alpha     # on each machine
      chioctl grant --fleet --to evals --model default --budget 20
    """


fleet.add_command(tasks.run)


@fleet.command()
@click.option("--name", required=True, metavar="NAME", help="What the others call this machine.")
def join(name: str) -> None:
    """Register this machine's public key. It then trusts the other machines' grants, and they trust its own.

    \b
    Example:
      chioctl fleet join --name alpha
    """
    machine = manage_fleet.join(manage_grants.own_state(), name)
    click.echo(f"joined as {machine.name}, with the key {machine.key}")


@fleet.command()
@options.as_json
def hosts(as_json: bool) -> None:
    """List the machines that have joined, and those that were removed.

    \b
    Example:
      chioctl fleet hosts
    """
    machines, own = manage_fleet.machines(manage_grants.own_state())
    rows = [
        (
            each.name + (" (this one)" if each.key == own else ""),
            "joined" if each.removed_at is None else "removed",
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.removed_at or each.joined_at)),
            each.key,
        )
        for each in machines
    ]
    records = [{**asdict(each), "is_this_one": each.key == own} for each in machines]
    print_table(("MACHINE", "STATUS", "SINCE", "KEY"), rows, records if as_json else None, "no machine has joined")


@fleet.command()
@click.argument("name")
@options.acting_as
def remove(name: str, by: str | None) -> None:
    """Refuse a machine's key for good. Its runs under fleet grants end, as do the grants that it issued.

    \b
    Example:
      chioctl fleet remove alpha
    """
    click.echo(f"removed {manage_grants.remove_machine(manage_grants.own_state(), name, by).name}")
    tell("whoever has the ledger's password can join with a new key, so change any password that it had")
