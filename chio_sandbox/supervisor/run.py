"""One run, from plan to sealed log. It takes the process over: it forks, and sets signals, limits and the umask."""

import gc
import os
import signal
import time
from contextlib import ExitStack

from chio_sandbox.brokers.files.facts import HostFacts
from chio_sandbox.brokers.files.host import Host
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.server import FileBroker
from chio_sandbox.brokers.files.tree import Tree
from chio_sandbox.kernel.admission import EXPIRED
from chio_sandbox.kernel.calls import Refused
from chio_sandbox.kernel.errors import ChioError, InputError
from chio_sandbox.linux import fuse
from chio_sandbox.store.state import StateFolder
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor.authority import Authority
from chio_sandbox.supervisor.launcher import Sandbox
from chio_sandbox.supervisor.outcome import STATUS_OF, Outcome
from chio_sandbox.supervisor.plan import Plan
from chio_sandbox.supervisor.streams import StreamPlan
from chio_sandbox.supervisor.watch import Watch, signals_as_bytes


def supervise(plan: Plan, state: StateFolder, streams: StreamPlan) -> Outcome:
    """Raises ChioError if nothing was launched. After that, failures are in the outcome."""
    run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
    outcome = Outcome(run, state.log(run))
    state.create()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no child could be waited for
    with ExitStack() as until_sealed, ExitStack() as until_gone:
        sandbox = Sandbox(plan, streams, run)
        until_gone.callback(sandbox.close)
        device = sandbox.expect("mounted").fds[0]
        until_gone.callback(os.close, device)

        store = until_sealed.enter_context(Store(state))
        host, provenance = _open_resources(plan), Provenance()
        signals = until_sealed.enter_context(signals_as_bytes())  # so that none can leave the log unsealed
        facts = HostFacts(plan.view, host, provenance)
        authority = Authority(plan, store, run, facts, outcome.tally)
        until_sealed.callback(_seal, authority, outcome)
        outcome.memory_limiter = "cgroup" if sandbox.cgroup else "watchdog"
        try:
            authority.admit_launch(outcome.memory_limiter)
        except Refused as refused:
            if refused.refusal.reason == EXPIRED:
                outcome.ended_by, outcome.status = "expiry", STATUS_OF["expiry"]
            else:
                outcome.fail(f"the launch was refused: {refused}; check the clock, then run 'chioctl doctor'")
            return outcome

        # The command can't start before this: every path in its view leads through the broker.
        tree = Tree(plan.view, host, provenance, authority.kernel, fuse.Connection(device))
        facts.require_live = tree.require_live
        broker = FileBroker(tree)
        until_gone.callback(os.umask, os.umask(0))  # Linux has applied the worker's own already
        watch = Watch(sandbox, authority, plan.spec.limits, streams, outcome, signals)
        until_sealed.callback(watch.drain)
        gc.freeze()  # what start-up made is here to stay, and need never be searched for garbage
        gc.enable()
        watch.until_gone(broker, device)
    return outcome


def _open_resources(plan: Plan) -> Host:
    try:
        return Host(plan.view)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}; check that path and its permissions") from None


def _seal(authority: Authority, outcome: Outcome) -> None:
    try:
        authority.close(outcome.status, outcome.ended_by or "failure")
    except ChioError as error:
        outcome.fail(str(error))
