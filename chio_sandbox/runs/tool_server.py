"""The main of a confined tool server's supervisor. Its standard streams are the server's, from the launcher."""

import os
import pickle
import select
import sys
import threading
import time
from contextlib import suppress

from msgspec.structs import replace

from chio_sandbox.confine.streams import plan_streams
from chio_sandbox.diagnostics.summary import summary
from chio_sandbox.errors import ChioError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.linux import descriptors
from chio_sandbox.planning.plan import Plan
from chio_sandbox.planning.planner import make_plan
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.workspace import read_past
from chio_sandbox.runs.running import say_to_parent, supervised
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED, Outcome

_SECONDS_TO_LEAVE = 1


def main() -> None:
    spec = pickle.loads(descriptors.take(int(sys.argv[1])))
    state, status = StateDir.from_environment(os.environ), SANDBOX_FAILED

    def end_with_the_broker(begun: Outcome) -> None:
        """A revocation ends a server that ignores the end of its input, and still seals its log."""
        _has_broker_gone(None)
        time.sleep(_SECONDS_TO_LEAVE)
        with suppress(ChioError), Store(state) as store:
            store.registry.revoke(begun.grant_id, spec.agent, int(time.time()))

    def on_launch(begun: Outcome) -> None:
        threading.Thread(target=end_with_the_broker, args=[begun], daemon=True).start()

    try:
        plan = _plan(_with_log_left(spec, state), state)
        if not _has_broker_gone(0):
            outcome = supervised(plan, state, plan_streams(), say_to_parent, on_launch)
            status = outcome.status
            if ending := summary.ending(spec, outcome):
                say_to_parent(ending)
    except ChioError as error:
        say_to_parent(str(error))
    os._exit(status)


def _with_log_left(spec: RunSpec, state: StateDir) -> RunSpec:
    """All starts of a server in one run share `limits.log`, since a worker may be able to make it restart."""
    with Store(state) as store:
        earlier = [run.id for run in store.runs.subworkers_of(spec.parent_run or "") if run.agent == spec.agent]
    if (left := spec.limits.log - sum(map(state.stored_bytes, earlier))) <= 0:
        raise ChioError("this server's receipt logs have reached their limit", "raise limits.log, and start a new run")
    return replace(spec, limits=replace(spec.limits, log=left))


def _plan(spec: RunSpec, state: StateDir) -> Plan:
    """Without those of the user's variables, such as PYTHONPATH, that would lead the server to a worker's code."""
    past = read_past(state)  # by now it has the places where this run's worker can write
    spec = replace(spec, writable_earlier=past.writable, written=past.written)
    plan = make_plan(spec, state, {**os.environ, "PATH": dict(spec.variables)["PATH"]})

    def is_exposed(value: str) -> bool:
        places = (os.path.join(spec.start_in or "/", entry) for entry in value.split(":"))
        return any(map(spec.worker_writable.controls, map(trace, places)))

    kept = {name: value for name, value in plan.variables.items() if name in ("HOME", "PATH") or not is_exposed(value)}
    return replace(plan, variables=kept)


def _has_broker_gone(milliseconds: int | None) -> bool:
    poller = select.poll()
    poller.register(0, select.POLLHUP)
    return bool(poller.poll(milliseconds))
