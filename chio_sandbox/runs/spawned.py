"""A supervisor that was given a job by `spawning.py`. What it has to say goes back in reports."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from chio_sandbox.confine.launch import SESSION
from chio_sandbox.confine.streams import plan_streams
from chio_sandbox.diagnostics.summary import summary
from chio_sandbox.errors import ChioError
from chio_sandbox.linux import descriptors, process
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.subworkers import narrowed_plan
from chio_sandbox.runs import spawning
from chio_sandbox.runs.running import PreparedRun, say_to_parent, supervised
from chio_sandbox.runs.spawning import RunEnded, RunFailed, RunJob, RunLaunched, RunNotice, RunReport, SubworkerJob
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED, Outcome

_Send = Callable[[RunReport], None]


def carry_out(job: spawning.Job, reports: int, wakeups: int, caller_gone: int = -1) -> int:
    os.set_blocking(wakeups, False)

    def send(report: RunReport) -> None:
        os.write(reports, spawning.encode(report))
        with suppress(OSError):
            os.write(wakeups, b"\n")

    try:
        return _run(job, send, caller_gone) if isinstance(job, RunJob) else _run_subworker(job, send)
    except ChioError as error:
        send(RunFailed(type(error).__name__, error.cause, error.remedy))
        if isinstance(job, SubworkerJob):
            say_to_parent(str(error))
        return SANDBOX_FAILED


def _run(job: RunJob, send: _Send, caller_gone: int) -> int:
    prepared = PreparedRun(job.options)
    for notice in prepared.notices:
        send(RunNotice(notice))

    def launched(begun: Outcome) -> None:
        if job.is_owned:  # a session has no command that could ignore SIGTERM, so its log can be sealed
            _follow(caller_gone, signal.SIGTERM if job.options.command == SESSION else signal.SIGKILL)
        send(RunLaunched(begun.run, begun.grant_id))

    status = prepared.run(lambda text: send(RunNotice(text)), launched)
    assert prepared.outcome
    send(_ended(prepared.outcome, prepared.ending))
    return status


def _follow(caller_gone: int, ending: signal.Signals) -> None:
    def wait() -> None:
        spawning.readable([caller_gone])
        os.kill(os.getpid(), ending)

    signal.signal(signal.SIGTERM, lambda *_: None)  # even if the caller ignores or blocks it
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=wait, daemon=True).start()


def _run_subworker(job: SubworkerJob, send: _Send) -> int:
    """It has no summary, since a refusal would show the coordinator that a hidden name exists."""
    process.die_with_parent()
    if os.getppid() != job.parent_pid:
        return SANDBOX_FAILED
    state = StateDir.from_environment(os.environ)
    plan = narrowed_plan(spawning.decode(descriptors.take(int(sys.argv[2])), Plan), job.chosen)
    outcome = supervised(plan, state, plan_streams(), lambda text: send(RunNotice(text)), lambda begun: None)
    send(_ended(outcome, ending := summary.ending(plan.spec, outcome)))
    if ending:
        say_to_parent(ending)
    return outcome.status


def _ended(outcome: Outcome, ending: str | None) -> RunEnded:
    spending = outcome.tally.spending
    return RunEnded(outcome.run, outcome.grant_id, outcome.ended_by, ending, outcome.spent, spending, outcome.status)
