"""chioctl's commands for grants, accounts, approvals and consent."""

import json
import time
from typing import Any

import click
from msgspec.structs import asdict

from chio_sandbox.admin import allowing, manage_approvals, manage_consent, manage_grants
from chio_sandbox.cli import options
from chio_sandbox.cli.common import print_table, tell
from chio_sandbox.config.options import RunOptions
from chio_sandbox.diagnostics import describe, why
from chio_sandbox.diagnostics.whoami import lines as whoami_lines
from chio_sandbox.planning.late_paths import VARIABLES
from chio_sandbox.policy import notices
from chio_sandbox.records import grant_facts
from chio_sandbox.text import plural, shown

_to = click.option("--to", "agent", required=True, metavar="AGENT", help="Who may use it.")
_out = click.option("-o", "--out", metavar="FILE", help="Also write it to a file, for 'chio-run --grant FILE'.")


@click.command()
@_to
@click.option("--fleet", is_flag=True, help="Let it hold in any project, and with CHIO_LEDGER on any joined machine.")
@options.shared("workspace", "in_fork", *options.GRANTED, *options.HOST_PATHS, *options.BOUNDS, "config")
@_out
@options.as_json
def grant(fleet: bool, out: str | None, as_json: bool, **given: Any) -> None:
    """Issue a grant, for later runs to use with --grant.

    \b
    Example:
      chioctl grant --to fixer --model default --budget 2 --expires 20m --out fixer.json
    """
    if out is not None:
        manage_grants.require_exportable(out)
    if fleet and given["workspace"] is not None:
        raise click.UsageError("A --fleet grant holds in every project; leave --workspace out.")
    issue = manage_grants.issue_for_fleet if fleet else manage_grants.issue
    token, notices = issue(manage_grants.own_state(), RunOptions(**given))
    for notice in notices:
        tell(notice)
    _show(token["id"], out, as_json)


@click.command()
@click.argument("parent")
@_to
@options.shared(*options.GRANTED, *options.BOUNDS, "share")
@_out
@options.as_json
def delegate(parent: str, out: str | None, as_json: bool, **given: Any) -> None:
    """Hand on a part of the grant PARENT, which is a file, an id or 'last'.

    \b
    Example:
      chioctl delegate lead.json --to reviewer --allow /workspace/src:read --max-calls 2
    """
    if out is not None:
        manage_grants.require_exportable(out)
    _show(manage_grants.delegate(manage_grants.own_state(), parent, RunOptions(**given))["id"], out, as_json)


@click.command()
@click.argument("run", metavar="RUN")
@options.shared(*allowing.GRANTING)
@options.acting_as
@options.as_json
def allow(run: str, by: str | None, as_json: bool, **given: Any) -> None:
    """Add to a live run, as a further grant. RUN is an id or 'last'. A budget is added to the one that it has.

    \b
    Example:
      chioctl allow last -r ../data --net pypi.org --budget 2
    """
    _show(allowing.allow(manage_grants.own_state(), run, RunOptions(**given), by), None, as_json)
    if given["credential"]:
        tell(f"git and curl can use it now; for gh, npm and the like, have the agent run '. {VARIABLES}' first")


@click.command()
@click.argument("asked", metavar="[GRANT]", required=False)
@click.option("--all", "ended_too", is_flag=True, help="Also list those that have ended.")
@_out
@options.as_json
def grants(asked: str | None, ended_too: bool, out: str | None, as_json: bool) -> None:
    """List the active grants, each child under its parent. Or show GRANT.

    \b
    Example:
      chioctl grants last --out grant.json
    """
    if asked is not None:
        _show(asked, out, as_json, with_place=True)
        return
    if out is not None:
        raise click.UsageError("--out needs a GRANT to write.")
    listed = list(manage_grants.listing(manage_grants.own_state(), ended_too))
    rows = [grant_facts.as_row(facts) for facts in listed]
    print_table(("GRANT", "AGENT", "STATUS", "ON", "ALLOWS"), rows, listed if as_json else None, "no active grants")


@click.command()
@click.argument("asked", metavar="GRANT")
@options.acting_as
def revoke(asked: str, by: str | None) -> None:
    """End a grant, all that were delegated from it, and their runs.

    GRANT is an id, such as a receipt's capability_id, its start or end, a file, or 'last'.

    \b
    Example:
      chioctl revoke last
    """
    top, *below = manage_grants.revoke(manage_grants.own_state(), asked, by)
    if goes_on := manage_grants.run_added_to(manage_grants.own_state(), top):
        tell(f"that was added to run {goes_on.id}, which goes on; to end it: chioctl revoke {goes_on.grant_id}")
    click.echo(f"revoked {top}" + (f", and {plural(len(below), 'grant')} delegated from it" if below else ""))


@click.command()
@click.argument("name", required=False)
@click.option("--role", metavar="ROLE", help="user, operator or superuser.")
@click.option("--host", "hosts", multiple=True, metavar="DIR", help="Set the host scope: DIR, MACHINE or MACHINE:DIR.")
@click.option("--add-host", "more_hosts", multiple=True, metavar="DIR", help="Add to the host scope.")
@click.option("--any-host", is_flag=True, help="Lift the host scope.")
@click.option("--profile", metavar="NAME", help="Bind every run of the agent to this profile.")
@click.option("--no-profile", is_flag=True, help="Lift the profile.")
@options.acting_as
@options.as_json
def account(name: str | None, by: str | None, as_json: bool, **flags: Any) -> None:
    """List the agents' accounts, or show or change NAME's. Live runs feel a change at their next call.

    \b
    Example:
      chioctl account reviewer --host ~/src/app --profile read-only
    """
    has_hosts = flags["hosts"] or flags["more_hosts"]
    if (has_hosts and flags["any_host"]) or (flags["profile"] is not None and flags["no_profile"]):
        raise click.UsageError("An option and its opposite are both given; keep one.")
    members = ("role", "hosts", "more_hosts", "profile")
    changes = {member: flags[member] for member in members if flags[member] not in (None, ())}
    changes |= {member: None for member, flag in (("hosts", "any_host"), ("profile", "no_profile")) if flags[flag]}
    if changes and name is None:
        raise click.UsageError("Give the NAME of the agent to change.")
    state = manage_grants.own_state()
    listed = (
        dict([manage_grants.account(state, name, changes, by)])
        if name and changes
        else manage_grants.accounts(state, name)
    )
    rows = [
        (each.name, each.role, each.profile or "none", "any" if each.hosts is None else ", ".join(each.hosts))
        for each in listed.values()
    ]
    records = [{**asdict(each), "public_key": key} for key, each in listed.items()]
    print_table(("AGENT", "ROLE", "PROFILE", "HOSTS"), rows, records if as_json else None, "there are no agents yet")
    if flags["profile"] is not None and (notice := notices.about_profile(state, flags["profile"])):
        tell(notice)


@click.command()
@options.shared("workspace", "in_fork", "grant", *options.POLICY)
@options.as_json
def whoami(as_json: bool, **given: Any) -> None:
    """Show what an agent is bound to: role, hosts, profile, gate and grant. It works inside a sandbox too.

    \b
    Example:
      chioctl whoami --agent reviewer
    """
    bound = why.bindings(manage_grants.own_state(), RunOptions(**given))
    click.echo(json.dumps(bound) if as_json else "\n".join(whoami_lines(bound)))


@click.command()
@click.argument("asked", metavar="[ID]", required=False)
@click.option("--deny", is_flag=True, help="Refuse the call.")
@click.option("--for-run", is_flag=True, help="Grant the path or host for the rest of the run, and not just once.")
@click.option("--watch", is_flag=True, help="Wait for questions, and prompt for each.")
@click.option("--until-none", is_flag=True, help="With --watch, exit once no question waits.")
@options.acting_as
@options.as_json
def approve(
    asked: str | None, deny: bool, for_run: bool, watch: bool, until_none: bool, by: str | None, as_json: bool
) -> None:
    """List the calls that wait for approval, or answer one.

    \b
    Example:
      chio-run --gate standard_change=ask -- make    # and in another terminal:
      chioctl approve
      chioctl approve ask-3f2a
      chioctl approve --watch
    """
    if (deny and for_run) or (watch and (asked or deny or for_run or as_json)) or (until_none and not watch):
        raise click.UsageError("Give an ID with at most one of --deny and --for-run, or else --watch.")
    if watch:
        from chio_sandbox.cli import prompting

        prompting.watch(manage_grants.own_state(), by, until_none)
        return
    if asked is not None:
        call = manage_approvals.answer(manage_grants.own_state(), asked, not deny, by, for_run)
        click.echo(shown(f"{'denied' if deny else 'approved'}: {call.agent} {call.call}"))
        return
    if deny or for_run:
        raise click.UsageError(f"Give the ID of the call to {'deny' if deny else 'approve'}.")
    calls = manage_approvals.waiting(manage_grants.own_state())
    rows = [
        (call.id, call.agent, call.tier, f"{max(call.deadline - time.time(), 0):.0f}s", f"{call.call} {call.details}")
        for call in calls
    ]
    records = [call._asdict() for call in calls]
    print_table(("ID", "AGENT", "TIER", "LEFT", "CALL"), rows, records if as_json else None, "no call is waiting")


@click.group()
def consent() -> None:
    """Agree, with your own key, that an agent may touch what is private to you.

    \b
    Example:
      chioctl consent key ~/alice.key      # prints the key for [people] in the settings
      chioctl consent give /workspace/photos --to helper --key ~/alice.key --expires 1h
      chioctl consent withdraw last
    """


@consent.command()
@click.argument("file")
def key(file: str) -> None:
    """Make a person's key in FILE, unless it is there, and print its public half.

    \b
    Example:
      chioctl consent key ~/alice.key
    """
    click.echo(manage_consent.person_key(file, create=True).public_key)


@consent.command()
@click.argument("resource")
@click.option("--to", required=True, metavar="AGENT", help="Who may touch it, where its grant allows that too.")
@click.option("--key", "key_file", metavar="FILE", help="The person's own key.")
@click.option(
    "--as", "by", metavar="AGENT", help="Sign with an agent's key, for a person whom [people] gives that key."
)
@click.option("--expires", default="1h", metavar="TIME", help="Default: 1h.")
@options.shared("workspace", "config")
@options.as_json
def give(
    resource: str, to: str, key_file: str | None, by: str | None, expires: str, as_json: bool, **given: Any
) -> None:
    """Consent to RESOURCE, such as /workspace/photos or /tools/screen/capture.

    \b
    Example:
      chioctl consent give /workspace/photos --to helper --key ~/alice.key
    """
    state = manage_grants.own_state()
    if (key_file is None) == (by is None):
        raise click.UsageError("Give the person's own key with --key FILE.")
    signer = manage_consent.person_key(key_file) if key_file is not None else manage_consent.agent_key(state, by or "")
    _print_consents([manage_consent.give(state, RunOptions(**given), resource, to, signer, expires)], as_json)


@consent.command()
@click.argument("asked", metavar="ID")
def withdraw(asked: str) -> None:
    """End a consent, and any that repeats it, at once, for files that are open too.

    \b
    Example:
      chioctl consent withdraw last
    """
    ended, overlapping = manage_consent.withdraw(manage_grants.own_state(), asked)
    _print_consents(ended, as_json=False)
    for each in overlapping:
        remedy = f"end it with: chioctl consent withdraw {each.id}"
        tell(f"{each.agent} still has a consent to {each.resource}; {remedy}")


@consent.command(name="list")
@options.as_json
def list_consents(as_json: bool) -> None:
    """List the consents, oldest first.

    \b
    Example:
      chioctl consent list
    """
    _print_consents(manage_consent.listing(manage_grants.own_state()), as_json)


def _show(asked: str, out: str | None, as_json: bool, with_place: bool = False) -> None:
    state = manage_grants.own_state()
    if out is not None:
        manage_grants.export(manage_grants.token_of(state, asked), out)
    facts = manage_grants.facts(state, asked)
    rows = [*grant_facts.rows(facts), ("id", [facts["id"]]), ("directory", [facts["computer"] or "any"] * with_place)]
    click.echo(json.dumps(facts) if as_json else "\n".join(describe.table(rows)))


def _print_consents(consents: list[manage_consent.GivenConsent], as_json: bool) -> None:
    rows = [
        (
            each.id,
            each.status,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.expires_at)),
            each.agent,
            each.resource,
        )
        for each in consents
    ]
    records = [each._asdict() for each in consents]
    print_table(
        ("ID", "STATUS", "UNTIL", "TO", "RESOURCE"), rows, records if as_json else None, "there are no consents"
    )
