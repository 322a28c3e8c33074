"""What chio-run says after a run: why it ended, what was refused, and the flag that would permit each."""

import os
import shutil
from collections.abc import Iterator

from chio_sandbox.kernel import admission, paths
from chio_sandbox.sdk import units, workspace
from chio_sandbox.sdk.resolve import Resolved
from chio_sandbox.sdk.resources import obstacle
from chio_sandbox.sdk.text import plural, quoted, shown
from chio_sandbox.supervisor.links import trace
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.supervisor.plan import SPECIAL_FOLDERS, Plan
from chio_sandbox.supervisor.spec import GUARD_NAMES, RunSpec
from chio_sandbox.supervisor.tally import RefusedPath

_MAX_SHOWN = 10
_NO_FLAG = "no flag permits it"


def ending(spec: RunSpec, outcome: Outcome) -> str | None:
    """None if the command simply ran to its end."""
    limits = spec.limits
    match outcome.ended_by:
        case "no_exec" if outcome.status == 127 and not outcome.tally.refused and shutil.which(spec.command[0]):
            return (
                f"{spec.command[0]}: it, or its interpreter, was not found in the sandbox; "
                "check its #! line (also for Windows line ends), or show the folder with --runtime"
            )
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
    if origins := dict.fromkeys(rule.origin for rule in plan.spec.rules if rule.name == refusal.guard):
        return f"{_NO_FLAG}: change the rule in {shown(' and '.join(origins))}"
    if refusal.reason == admission.NO_CALLS_LEFT:
        return "permit with a higher --max-calls"
    if refusal.reason == admission.EXPIRED:
        return "permit with a longer --expires"
    if refusal.reason == admission.OUTSIDE_THE_GRANT and refusal.path:
        if plan.view.holder_of(refusal.path):
            return _wider_grant(resolved, plan, refusal.path, refusal.writes)
        return _further_path(plan, plan.view.host_path_of(refusal.path), refusal.writes)
    return _NO_FLAG


def _wider_grant(resolved: Resolved, plan: Plan, path: str, writes: bool) -> str:
    holder = plan.view.holder_of(path)
    assert holder
    if _is_barred(plan, plan.view.host_path_of(path)):
        return _NO_FLAG
    path = next(step for step in (path, *paths.ancestors(path)) if "*" not in step)  # --allow takes no "*"
    wanted = [(path, "read,write" if writes else "read")]
    if holder.name == paths.WORKSPACE and resolved.grant_is_from_file:
        kept = [(prefix, ",".join(sorted(operations))) for prefix, operations in plan.spec.grant.items()]
        wanted = [entry for entry in kept if paths.is_under(entry[0], paths.WORKSPACE)] + wanted
    flags = [f"--allow {quoted(f'{prefix}:{operations}')}" for prefix, operations in wanted]
    if holder.name in resolved.untrusted_resources:  # saying it again shows the user which folder that is
        flags.insert(0, f"--resource {quoted(f'{holder.name}={holder.host}')}")
    # A name outside the grant is refused when it is looked up, before the worker can say what it wants with it.
    return f"permit with {' '.join(flags)}" + ("" if writes else " (:read,write to change it too)")


def _further_path(plan: Plan, path: str, writes: bool) -> str:
    first = ""
    if not os.path.lexists(path):
        folder = paths.split(path)[0]
        if workspace.is_too_wide(folder, plan.host_home):
            first = "create it, then "
        else:
            path = folder
    route = trace(path)
    if _is_barred(plan, route.real) or any(map(plan.view.name_of, route.hops)) or (not first and obstacle(route.real)):
        return _NO_FLAG
    return first + (
        f"permit with -w {quoted(path)}" if writes else f"permit with -r {quoted(path)} (-w to change it too)"
    )


def _is_barred(plan: Plan, host_path: str) -> bool:
    is_special = plan.view.name_of(host_path) is None and any(paths.is_under(host_path, top) for top in SPECIAL_FOLDERS)
    return is_special or any(paths.is_under(host_path, folder) for folder in plan.hidden)
