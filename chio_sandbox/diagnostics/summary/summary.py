"""What chio-run says after a run: why it ended, what was refused, and the flag that would permit each."""

import os
import signal
import time
from collections.abc import Iterator

from chio_sandbox.config import units
from chio_sandbox.confine.launch import TRAITS
from chio_sandbox.diagnostics.summary import spending
from chio_sandbox.kernel import fleet
from chio_sandbox.kernel.checks import ANOTHER_PLACE, PARENT_REVOKED, REVOKED, STILL_OPEN
from chio_sandbox.planning.plan import Plan
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.resolve import Resolved
from chio_sandbox.supervisor.outcome import Outcome
from chio_sandbox.text import plural, shown

_MAX_SHOWN = 10
_MEMORY_REMEDY = "use less (files in /tmp and HOME count), or make more available"


def ending(spec: RunSpec, outcome: Outcome) -> str | None:
    """None if the command simply ran to its end."""
    limits = spec.limits
    pids = outcome.pids or limits.pids
    pids_setting = "--pids" if pids == limits.pids else "pids.max of the cgroup that it runs in"
    match outcome.ended_by:
        case "no_exec" if outcome.status == 127 and not outcome.tally.refused and _is_on_host(spec):
            return (
                f"{spec.command[0]}: it, or its interpreter, was not found in the sandbox; "
                "check its #! line (also for Windows line ends), or show the directory with --runtime"
            )
        case "no_exec" if outcome.status == 127:
            return f"{spec.command[0]}: command not found; check its name, or show its directory with --runtime"
        case "no_exec" if any(each.operation == "exec" for each in outcome.tally.refusals.values()):
            return f"{spec.command[0]}: a profile's programs don't let it start"
        case "no_exec":
            return f"{spec.command[0]}: can't be run ({outcome.detail}); check that it is an executable file"
        case "no_start":
            directory = spec.start_in or spec.cwd
            return f"can't start in {directory} ({outcome.detail}); grant it, or run from the workspace's top"
        case "timeout":
            also = f", or {pids_setting}: it had met its limit of {pids}" if "pids" in outcome.met else ""
            return f"timed out after {units.show_duration(limits.timeout or 0)}; raise --timeout{also}"
        case "expiry" if remedy := spending.cap_remedy(spec, "expires"):
            return f"the run's time is up; {remedy}"
        case "expiry" if spec.token:
            return f"{outcome.detail}; a signed lifetime can't be extended, so issue a new grant"
        case "revocation" if outcome.detail in (REVOKED, PARENT_REVOKED):
            return f"{outcome.detail}; issue a new grant to go on"
        case "revocation" | "refused" if outcome.detail in fleet.REMEDIES:
            return f"{outcome.detail}; {fleet.REMEDIES[outcome.detail]}"
        case "revocation" if outcome.detail.startswith(STILL_OPEN):
            return f"{outcome.detail}; only --backend namespaces can take an open file back, so start the run again"
        case "revocation":
            return f"{outcome.detail}; see 'chioctl account {spec.agent}'"
        case "refused":
            return f"the launch was refused: {outcome.detail}; {_launch_remedy(spec, outcome)}"
        case "expiry":
            return f"the grant expired after {units.show_duration(spec.expires)}; raise --expires"
        case "memory" if "shortage" in outcome.met:
            return f"ended because the host, or the cgroup that it runs in, ran out of memory; {_MEMORY_REMEDY}"
        case "disk" if "scratch" in outcome.met and TRAITS[spec.backend].ends_on_full_scratch and not outcome.full_disk:
            return (
                f"ended for keeping more than {units.show_size(limits.scratch)} in /tmp and HOME; raise limits.scratch"
            )
        case "disk":
            return f"ended {_for_the_reserve(outcome.full_disk or os.path.dirname(outcome.log))}"
        case "memory":
            size = units.show_size(limits.memory or 0)
            return f"ended for using more than {size} of memory (by the {outcome.memory_limiter}); raise --memory"
        case "pids":
            return f"ended for staying at its limit of {pids} processes and threads; raise {pids_setting}"
        case "refusals":
            return f"ended after {plural(limits.refusals, 'refusal')}; widen the grant, or raise limits.refusals"
        case "log":
            return f"ended as its receipt log reached {units.show_size(limits.log)}; raise limits.log"
        case "budget":
            return spending.ending(spec, outcome)
        case "failure":
            return outcome.detail
    if outcome.status == 128 + signal.SIGSYS:
        return "a bad system call killed the command, as it does any 32-bit program in the sandbox; use a 64-bit build"
    if outcome.full_disk:
        return f"writes were refused {_for_the_reserve(outcome.full_disk)}"
    if "shortage" in outcome.met:
        return f"Linux killed a process for lack of memory during the run; {_MEMORY_REMEDY}"
    if "scratch" in outcome.met and outcome.status:
        return (
            f"the command filled the {units.show_size(limits.scratch)} that /tmp and HOME share; raise limits.scratch"
        )
    if "pids" in outcome.met and outcome.status:
        return f"the command met its limit of {pids} processes and threads; raise {pids_setting}"
    return None


def lines(resolved: Resolved, plan: Plan, outcome: Outcome) -> Iterator[str]:
    tally = outcome.tally
    refused = f"{tally.refused:,} refused" if tally.refused else "none refused"
    yield f"{plural(tally.allowed, 'call')} allowed, {refused} (run {outcome.run})"
    for run in outcome.subworkers[:_MAX_SHOWN]:
        counts = f"{plural(run.allowed, 'call')} allowed, {run.refused or 'none'} refused"
        if server := next((name for name, each in plan.spec.server_runs.items() if each.agent == run.agent), None):
            cure = f"; see 'chioctl receipts --run {run.id} --outcome deny', and permit them in tools.{server}.grant"
            yield f"tool server {server}: {counts} (run {run.id}){cure if run.refused else ''}"
        else:
            yield f"sub-worker {shown(run.agent)}: {counts} (run {run.id})"
    if len(outcome.subworkers) > _MAX_SHOWN:
        yield f"and {plural(len(outcome.subworkers) - _MAX_SHOWN, 'more sub-worker')}"
    if plan.spec.routes:
        yield from spending.lines(plan.spec, outcome)
    if tally.added:
        yield f"added during the run: {' '.join(dict.fromkeys(tally.added))}"
    if outcome.kept_clipboard:
        yield "kept the command from your clipboard; to copy, select with the terminal itself, often by holding Shift"
    yield from map(shown, outcome.notes)
    if outcome.status or tally.refusals:
        from chio_sandbox.diagnostics.summary import remedies  # a run that went well needn't load it

        yield from remedies.lines(resolved, plan, outcome)


def _for_the_reserve(path: str) -> str:
    return (
        f"to keep some space and inodes free on the disk that holds {path}; "
        "free some there ('chioctl gc' removes old runs), or lower limits.reserve"
    )


def _launch_remedy(spec: RunSpec, outcome: Outcome) -> str:
    match outcome.term:
        case "scope" if outcome.detail == ANOTHER_PLACE:
            return f"'chioctl grants {outcome.grant_id}' shows where it holds"
        case "time" if spec.token:
            ahead = units.show_duration(round(spec.token["issued_at"] - time.time()))
            return (
                f"it was issued {ahead} ahead of this machine's clock, so set that if it is behind, or issue a new one"
            )
        case "subject":
            return f"{spec.agent} needs a grant of its own, from 'chioctl grant' or 'chioctl delegate'"
        case "host scope":
            from chio_sandbox.diagnostics.summary import remedies

            return remedies.for_host_scope(spec)
        case "profile":
            known = f" (there is {', '.join(spec.profiles)})" if spec.profiles else ""
            return f"define it under [profiles] in trusted settings, or correct its name{known}"
        case "token":
            return "use a grant that this state directory issued, exactly as it was issued"
    return "'chioctl why last' says more"


def _is_on_host(spec: RunSpec) -> bool:
    """A coordinator chooses its sub-worker's command and reads the ending, so it is never told."""
    import shutil

    return not spec.parent_run and shutil.which(spec.command[0]) is not None
