"""What chio-run says after a run: why it ended, what was refused, and the flag that would permit each."""

import os
from collections.abc import Iterator

from chio_sandbox.kernel import admission, paths
from chio_sandbox.sdk import units
from chio_sandbox.sdk.resolve import Resolved
from chio_sandbox.sdk.text import plural, quoted, shown
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.supervisor.plan import SPECIAL_FOLDERS, Plan
from chio_sandbox.supervisor.spec import GUARD_NAMES, RunSpec
from chio_sandbox.supervisor.tally import RefusedPath

_MAX_SHOWN = 10


def ending(spec: RunSpec, outcome: Outcome) -> str | None:
    """None if the command simply ran to its end."""
    limits = spec.limits
    match outcome.ended_by:
        case "no_exec" if outcome.status == 127:
            return f"{spec.command[0]}: command not found; check its name, or show its folder with --runtime"
        case "no_exec":
            return f"{spec.command[0]}: can't be run ({outcome.detail}); check that it is an executable file"
        case "no_start":
            return f"can't start in {spec.cwd} ({outcome.detail}); grant it, or run from the workspace's top"
        case "timeout":
            return f"timed out after {units.show_duration(limits.timeout or 0)}; raise --timeout"
        case "expiry":
            return f"the grant expired after {units.show_duration(spec.expires)}; raise --expires"
        case "memory":
            size = units.show_size(limits.memory or 0)
            return f"ended for using more than {size} of memory (by the {outcome.memory_limiter}); raise --memory"
        case "pids":
            return f"ended for staying at its limit of {limits.pids} processes and threads; raise --pids"
        case "refusals":
            return f"ended after {plural(limits.refusals, 'refusal')}; widen the grant, or raise limits.refusals"
        case "log":
            return f"ended as its receipt log reached {units.show_size(limits.log)}; raise limits.log"
        case "failure":
            return outcome.detail
    if outcome.met_pids and outcome.status:
        return f"the command met its limit of {limits.pids} processes and threads; raise --pids"
    return None


def lines(resolved: Resolved, plan: Plan, outcome: Outcome) -> Iterator[str]:
    tally = outcome.tally
    refused = f"{tally.refused:,} refused" if tally.refused else "none refused"
    yield f"{plural(tally.allowed, 'call')} allowed, {refused} (run {outcome.run})"
    refusals = list(tally.refusals.values())
    for refusal in refusals[:_MAX_SHOWN]:
        what = f"{'write' if refusal.writes else 'read'} {shown(refusal.path)}" if refusal.path else "further calls"
        times = f" ({refusal.count:,} times)" if refusal.count > 1 else ""
        by = f"{refusal.guard} guard: " if refusal.guard in GUARD_NAMES else ""
        yield f"refused {what}{times}: {by}{shown(refusal.reason)}; {_cure(resolved, plan, refusal)}"
    if len(refusals) > _MAX_SHOWN:
        yield f"see the rest with: chioctl receipts --run {outcome.run} --outcome deny"


def _cure(resolved: Resolved, plan: Plan, refusal: RefusedPath) -> str:
    if refusal.guard in GUARD_NAMES:
        return f"permit with --no-guard {refusal.guard}"
    for rule in plan.spec.rules:
        if rule.name == refusal.guard:
            return f"no flag permits it: change the rule in {shown(rule.origin)}"
    if refusal.reason == admission.NO_CALLS_LEFT:
        return "permit with a higher --max-calls"
    if refusal.reason == admission.EXPIRED:
        return "permit with a longer --expires"
    if refusal.reason == admission.OUTSIDE_THE_GRANT and refusal.path:
        return _wider_grant(resolved, plan, refusal.path, refusal.writes)
    return "no flag permits it"


def _wider_grant(resolved: Resolved, plan: Plan, path: str, writes: bool) -> str:
    holder = plan.view.holder_of(path)
    if holder is None:
        host_path = plan.view.host_path_of(path)
        host_path = host_path if os.path.lexists(host_path) else paths.split(host_path)[0]
        if host_path == "/" or any(paths.is_under(host_path, folder) for folder in (*SPECIAL_FOLDERS, *plan.hidden)):
            return "no flag permits it"
        return f"permit with {'-w' if writes else '-r'} {quoted(host_path)}"
    wanted = [(path, "read,write" if writes else "read")]
    if holder.name == paths.WORKSPACE and resolved.grant_is_from_file:
        kept = [(prefix, ",".join(sorted(operations))) for prefix, operations in plan.spec.grant.items()]
        wanted = [entry for entry in kept if paths.is_under(entry[0], paths.WORKSPACE)] + wanted
    flags = " ".join(f"--allow {quoted(f'{prefix}:{operations}')}" for prefix, operations in wanted)
    return f"permit with {flags}" + (" after 'chioctl trust'" if holder.name in resolved.untrusted_resources else "")
