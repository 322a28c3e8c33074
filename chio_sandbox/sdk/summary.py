"""What chio-run says after a run: why it ended, what was refused, and the flag that would permit each."""

from collections.abc import Iterator

from chio_sandbox.sdk import units
from chio_sandbox.sdk.resolve import Resolved
from chio_sandbox.sdk.text import plural, shown
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.supervisor.plan import Plan
from chio_sandbox.supervisor.spec import GUARD_NAMES, RunSpec

_MAX_SHOWN = 10


def ending(spec: RunSpec, outcome: Outcome) -> str | None:
    """None if the command simply ran to its end."""
    limits = spec.limits
    match outcome.ended_by:
        case "no_exec" if outcome.status == 127 and not outcome.tally.refused and _is_on_host(spec.command[0]):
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
            also = f", or --pids: it had met its limit of {limits.pids}" if outcome.met_pids else ""
            return f"timed out after {units.show_duration(limits.timeout or 0)}; raise --timeout{also}"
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
    from chio_sandbox.sdk.cures import Cures  # it loads the broker, which --plan and bad input don't need

    cures, refusals = Cures(resolved, plan), list(tally.refusals.values())
    for refusal in refusals[:_MAX_SHOWN]:
        what = f"{'write' if refusal.writes else 'read'} {shown(refusal.path)}" if refusal.path else "further calls"
        times = f" ({refusal.count:,} times)" if refusal.count > 1 else ""
        by = f"{refusal.guard} guard: " if refusal.guard in GUARD_NAMES else ""
        yield f"refused {what}{times}: {by}{shown(refusal.reason)}; {cures.of(refusal)}"
    if len(refusals) > _MAX_SHOWN:
        yield f"see the rest with: chioctl receipts --run {outcome.run} --outcome deny"


def _is_on_host(command: str) -> bool:
    import shutil

    return shutil.which(command) is not None
