"""The middle of a run: admit its launch, join the brokers to its kernel, and serve until the worker has gone."""

import gc
import os
import sys
from contextlib import ExitStack
from functools import cache
from typing import TYPE_CHECKING

from chio_sandbox.brokers.files.access import ChangeRecorder, Host
from chio_sandbox.brokers.files.facts import HostFacts
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.quarantine.routing import Routing
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.streams import StreamPlan
from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.kernel.calls import Refused
from chio_sandbox.kernel.checks import NOT_YET_VALID
from chio_sandbox.planning.caches.filling import fill_caches
from chio_sandbox.planning.caches.lock_notes import LockNotes
from chio_sandbox.planning.late_entries import HostEntries
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.grants.stored_grants import MACHINE_NAME
from chio_sandbox.policy.guards import quarantine_policy, selection
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.store.store import Store
from chio_sandbox.store.worker_made import WorkerMade
from chio_sandbox.supervisor import live_socket
from chio_sandbox.supervisor.confinement import confine_supervisor
from chio_sandbox.supervisor.control import ControlServer
from chio_sandbox.supervisor.gateways import Gateways
from chio_sandbox.supervisor.hooks import Hooks
from chio_sandbox.supervisor.loop import Watch, signals_as_bytes
from chio_sandbox.supervisor.outcome import ENDING_OF, STATUS_OF, Outcome
from chio_sandbox.supervisor.quarantines import Quarantining
from chio_sandbox.supervisor.session import Authority

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.layers import Layers
    from chio_sandbox.confine.backend import Confinement
    from chio_sandbox.supervisor.widening import Widening


def serve(
    plan: Plan,
    state: StateDir,
    streams: StreamPlan,
    hooks: Hooks,
    sandbox: "Confinement",
    layers: "Layers | None",
    outcome: Outcome,
    until_sealed: ExitStack,
    until_gone: ExitStack,
) -> None:
    """Serve the run. Clean-ups go on the two stacks, and `until_gone` unwinds before `until_sealed`."""
    store = until_sealed.enter_context(Store(state, may_use_spare=False))
    marks = WorkerMade(state.path)
    guards = [*selection.build_guards(plan, marks), LockNotes(plan)]
    held = quarantine_policy.choose(plan)
    fill_caches(plan, until_sealed)
    sandbox.start()
    gateways = Gateways(hooks)
    until_sealed.callback(gateways.close)  # for a run that is never launched
    gateways.start(plan)
    store.kernel_signer()  # slow to load, so it is done while init mounts
    if store.fleet and store.host.setting(MACHINE_NAME):
        store.fleet.stand_by()
    if store.fleet and plan.spec.token:
        until_sealed.enter_context(store.fleet.following(plan.spec.token, outcome.notes.append))
    sandbox.await_ready()
    signals = until_sealed.enter_context(signals_as_bytes())  # so that no signal can leave the log unsealed
    keeper = until_sealed.enter_context(hooks.keeping(plan.spec, outcome.run, store))
    host, provenance = _open_resources(plan, layers, keeper), Provenance()
    routing = Routing(host, provenance, selection.MadeHere(plan, marks))
    listener = until_sealed.enter_context(live_socket.listening(state, outcome.run))
    confine_supervisor(plan, layers, sandbox, hooks.output_dirs)
    quarantining = Quarantining(plan, held, state, routing, outcome, until_sealed)
    quarantining.say = hooks.on_overtaken
    quarantining.open(host)
    facts = HostFacts(plan.view, host, provenance)
    authority = Authority(plan, store, outcome.run, facts, guards, marks, outcome.tally, hooks.on_asking)
    until_sealed.callback(_seal, authority, outcome)
    outcome.grant_id = authority.kernel.judge.token.id
    outcome.memory_limiter = "cgroup" if sandbox.has_cgroup else "watchdog"
    try:
        authority.admit_launch(outcome.memory_limiter, sandbox.namespaces)
    except Refused as refused:
        outcome.term, outcome.detail = refused.refusal.term, refused.refusal.reason
        has_not_ended = outcome.term == "host scope" or outcome.detail == NOT_YET_VALID
        outcome.ended_by = "refused" if has_not_ended else ENDING_OF.get(outcome.term, "refused")
        outcome.status = STATUS_OF[outcome.ended_by]
        return
    hooks.on_launch(outcome)
    last = list(guards)  # a further grant adds its own
    until_sealed.callback(lambda: outcome.notes.extend({note: 0 for guard in last for note in guard.conclude(facts)}))
    until_sealed.callback(lambda: quarantining.close(may_pass=not authority.kernel.why_ended()))
    # Linux has applied the worker's umask to each mode that the file broker is given, so ours must not apply too.
    sys.dont_write_bytecode = True  # with umask 0, a late import would make a world-writable __pycache__
    until_gone.callback(os.umask, os.umask(0))
    control = ControlServer(lambda connection: hooks.serve_worker(authority, connection), plan.spec.limits.subworkers)
    watch = Watch(sandbox, authority, plan.spec.limits, streams, outcome, signals, gateways, control)
    until_sealed.callback(watch.drain)
    until_sealed.callback(gateways.close)
    until_sealed.callback(control.close)
    until_sealed.callback(gateways.close_brokers)
    if plan.caches.builds:
        from chio_sandbox.planning.caches import build_caches

        def is_worth_keeping() -> bool:  # later runs with the launch's grant must not find what a further one gave
            return outcome.ended_by in ("exit", "signal", "timeout") and not outcome.tally.has_more_access

        until_sealed.callback(lambda: build_caches.keep(plan, watch.cache_changes, is_worth_keeping()))
    late_entries = HostEntries(plan, outcome.clues)
    service = FileService(host, provenance, authority.kernel, late_entries, authority.signing)
    if keeper:
        keeper.follow(provenance, service.require_live)
    files = sandbox.serve_files(service, after_receipt=watch.check_log)
    until_sealed.callback(lambda: outcome.notes.extend(files.notes))

    @cache
    def widening() -> "Widening":
        from chio_sandbox.supervisor.widening import Parts, Widening

        return Widening(
            authority,
            Parts(
                host,
                files,
                gateways,
                quarantining,
                keeper,
                last,
                lambda: watch.is_writing_fixed,
                sandbox.gone,
                sandbox.forward,
            ),
        )

    if listener:
        watch.take_callers(listener, None if plan.spec.parent_run else lambda caller: widening().answer(caller))
        if plan.spec.ask and not plan.spec.parent_run:
            watch.on_tick = hooks.asking(widening()).tick
    gc.freeze()  # what start-up made is here to stay, and need never be searched for garbage
    gc.enable()
    watch.until_gone(files)


def _open_resources(plan: Plan, fork: "Layers | None", keeper: ChangeRecorder | None) -> Host:
    try:
        return Host(plan.view, fork, keeper)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}", "check that path and its permissions") from None


def _seal(authority: Authority, outcome: Outcome) -> None:
    outcome.apply_budget_status()
    try:
        authority.close(outcome.status, outcome.ended_by or "failure")
        if authority.plan.spec.server_runs or any(each.is_delegable for each in authority.kernel.judge.scope.permits):
            outcome.subworkers = authority.store.runs.descendants_of(outcome.run)
    except ChioError as error:
        outcome.fail(str(error))
    outcome.spent = authority.kernel.spent + sum(run.spent for run in outcome.subworkers)
