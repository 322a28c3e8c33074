"""One run, from plan to sealed log. It takes the process over: it forks, and sets signals, limits and the umask."""

import os
import signal
import time
from contextlib import ExitStack

from msgspec.structs import replace

from chio_sandbox.confine import backends
from chio_sandbox.confine.streams import StreamPlan
from chio_sandbox.planning.operations import launch_of
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.resources import writable_under
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.supervisor.hooks import Hooks
from chio_sandbox.supervisor.outcome import Outcome


def supervise(plan: Plan, state: StateDir, streams: StreamPlan, hooks: Hooks) -> Outcome:
    """Raises ChioError if nothing was launched. After that, failures are in the outcome."""
    run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
    outcome = Outcome(run, state.log(run))
    if plan.spec.server_runs:
        linked = {
            name: replace(each, parent_run=run, fork=plan.spec.fork) for name, each in plan.spec.server_runs.items()
        }
        plan = replace(plan, spec=replace(plan.spec, server_runs=linked))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no child could be waited for
    backend = backends.load(plan.spec.backend, state)
    with ExitStack() as until_sealed, ExitStack() as until_gone:
        progress = hooks.say if os.isatty(2) else lambda news: None
        fork = plan.spec.fork
        layers = until_sealed.enter_context(backend.open_fork(state, fork, progress)) if fork else None
        sandbox = backend.launch(launch_of(plan, streams, run, writable_under(plan.spec)))
        until_gone.callback(sandbox.close)
        # The kernel and the brokers load only now, while the back end prepares on another core.
        from chio_sandbox.supervisor.serving import serve

        serve(plan, state, streams, hooks, sandbox, layers, outcome, until_sealed, until_gone)
    return outcome
