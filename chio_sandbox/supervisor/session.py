"""A run's grant, its log and the kernel that joins them."""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import json
from msgspec.structs import asdict

from chio_sandbox.errors import DelegationError, StateError
from chio_sandbox.kernel import paths
from chio_sandbox.kernel.admission import Kernel
from chio_sandbox.kernel.calls import Call, Files, Guard
from chio_sandbox.kernel.checks import stated_id
from chio_sandbox.kernel.receipts.canonical import Json, canonical, sha256_hex
from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.kernel.tokens.issuing import Terms
from chio_sandbox.planning.plan import Plan
from chio_sandbox.planning.spec import RunSpec
from chio_sandbox.policy.grants import stored_grants
from chio_sandbox.policy.grants.clock import RunClock
from chio_sandbox.policy.guards import selection
from chio_sandbox.store import lengths
from chio_sandbox.store.commands import Commands, public_program
from chio_sandbox.store.interfaces import Question, RunStatus
from chio_sandbox.store.logs import LogWriter
from chio_sandbox.store.store import Store
from chio_sandbox.store.worker_made import WorkerMade
from chio_sandbox.supervisor.annotator import RunAnnotator
from chio_sandbox.supervisor.log_sync import Syncing
from chio_sandbox.supervisor.signing import DeferredSigning
from chio_sandbox.supervisor.tally import Tally

_MAX_LISTED_COMMAND = 200


class Authority:
    def __init__(
        self,
        plan: Plan,
        store: Store,
        run: str,
        files: Files,
        guards: list[Guard],
        marks: WorkerMade,
        tally: Tally,
        on_asking: Callable[[Question], None],
    ) -> None:
        spec = plan.spec
        self.plan = plan
        self.store = store
        self.run = run
        self.tally = tally
        self.on_asking = on_asking
        self.clock = clock = RunClock()
        self._bytes_of_children = 0
        self._policy = _policy_record(spec)
        self.marks = marks
        self.commands = Commands(store.directory, run)
        self._token = stored_grants.root_for(store, spec) if spec.token is None else spec.token
        signer, agent = store.kernel_signer(), store.agent_signer(spec.agent)
        command = paths.to_wire(" ".join(spec.command)[:_MAX_LISTED_COMMAND])
        where = spec.workspace, spec.fork, spec.parent_run, os.getpid(), command, spec.token is None
        # The run is stored before its grant is checked, so that `chioctl gc` can't remove the grant in between.
        status = RunStatus(run, spec.agent, stated_id(self._token), int(time.time()), *where)
        store.runs.begin(status, own_grant=self._token if spec.token is None else None)
        ledger = store.ledger(run)
        judge = stored_grants.judge(store, spec, self._token, ledger, files, guards, clock)
        self._tell_ledger: Callable[..., None] | None = None
        if judge.policy.membership and store.fleet:
            from chio_sandbox.supervisor.checkpoints import Checkpoints

            self._tell_ledger = Checkpoints(store.fleet, run, signer.public_key).tell
        writable = [plan.view.host_path_of(path) for path, ops in spec.grant.items() if "write" in ops]
        store.host.note_places(spec.workspace, writable)
        self._length = lengths.LengthWriter(store.directory, run)
        self.log = LogWriter(store.directory.log(run))
        self.recorder = Recorder(
            signer,
            self.log.append,
            journal=self.log.journal,
            run=run,
            agent=spec.agent,
            policy_hash=sha256_hex(canonical(self._policy)),
            on_recorded=self._length.note_recorded,
        )

        def prove(call: Call) -> Json:
            from chio_sandbox.kernel.tokens import proofs

            return proofs.make(agent, judge.token.id, call, os.urandom(16).hex(), int(clock.now()))

        self.kernel = Kernel(
            judge,
            ledger=ledger,
            approvals=store.approvals(run, on_asking),
            annotator=RunAnnotator(selection.workspace_parents(plan)),
            recorder=self.recorder,
            clock=clock.now,
            prove=prove,
            on_decision=tally.note,
            on_settled=tally.spending.note_settled,
        )
        self.signing = DeferredSigning(self.recorder, self.log)
        self._syncing = Syncing(self.recorder, self.log, self._length, self._tell_ledger)

    def admit_launch(self, memory_limiter: str, namespaces: Sequence[str]) -> None:
        """The launch receipt holds the grant and the policy, so that a log can be understood on its own."""
        plan, spec = self.plan, self.plan.spec
        limits = {**asdict(spec.limits), "budget_cents": spec.budget_cents}
        if timeout := limits.pop("timeout"):
            limits["timeout_ms"] = math.ceil(timeout * 1000)
        if spec.limits.memory:
            limits["memory_limiter"] = memory_limiter
        parameters = {
            **self._concealed(spec.command),
            **spec.started_by,
            **({"labels": dict(spec.labels)} if spec.labels else {}),
            "cwd": spec.cwd,
            "backend": spec.backend,
            "namespaces": sorted(namespaces),
            "runtime": sorted((*plan.runtime.directories, *plan.runtime.files)),
            "variables": sorted(plan.all_variables),
            "limits": {name: value for name, value in limits.items() if value is not None},
            "asked": {
                "paths": list(spec.host_paths),
                "runtime": list(spec.runtime),
                "variables": [name for name, _ in spec.variables],
                "settings": list(spec.settings_files),
            },
            **({"presented": True} if spec.token else {}),
            **({"home": spec.home} if spec.home else {}),
            **({"resumes": spec.resumes} if spec.resumes else {}),
            **({"serves": spec.serves} if spec.serves else {}),
            **({"parent_run": spec.parent_run} if spec.parent_run else {}),
        }
        stated = {"place": stored_grants.launch_place(spec), "grant": self._token, "policy": self._policy}
        self.kernel.admit(Call("process", "launch", {**_wire(parameters), **stated}))

    def of_further_grant(self, spec: RunSpec, by: str, typed: list[str]) -> Json:
        """What the receipt of a further grant holds beside it. `spec` has the run's resources from then on."""
        return {**_wire({"by": by, "asked": {"paths": typed}}), "policy": _policy_record(spec)}

    def delegate(self, asked: Json, terms: Callable[[], Terms]) -> Json:
        """A child of this run's grant. Raises Refused, with a receipt, if it or `terms` asks for too much."""
        kernel = self.kernel

        def issue() -> Json:
            stated = {name: asked[name] for name in asked if name != "command"} | self._concealed(asked["command"])
            try:
                child = stored_grants.child_of(self.store, kernel.judge.lineage, terms(), self.clock)
            except DelegationError as error:
                kernel.admit(Call("process", "delegate", _wire(stated), defect=str(error)))
                raise
            kernel.admit(Call("process", "delegate", {**_wire(stated), "child": child["id"]}))
            return child

        self.store.wait_until_unlocked()  # before we take the kernel's lock, which holds up the worker's calls
        with kernel.lock:
            return self.store.registry.register_child(kernel.judge.lineage[0].token.id, issue, self.run)

    @property
    def stored_bytes(self) -> int:
        """What this run, and those of its sub-workers that have ended, added to the state directory."""
        return self.log.size + self.commands.size + self._bytes_of_children

    def charge_for_child(self, token: Json) -> None:
        with self.kernel.lock:
            self._bytes_of_children += len(canonical(token))
            for run in self.store.runs.under_grant(token["id"]):
                for each in (run, *self.store.runs.descendants_of(run.id)):
                    self._bytes_of_children += self.store.directory.stored_bytes(each.id)

    def keep_up(self) -> None:
        """Learn of revocations even if whoever made one died before announcing it, and say how far the run is."""
        if self._syncing.failure:
            raise self._syncing.failure
        self.kernel.refresh()
        self.signing.stop_if_idle()
        with suppress(StateError):  # only `chioctl ps` depends on it
            self.store.runs.note_progress(self.run, self._counts())

    def close(self, status: int, ended_by: str) -> None:
        try:
            self.signing.stop()
            self._syncing.stop()
            self.kernel.close({"status": status, "ended_by": ended_by})
            self.log.sync()
            chain = self.recorder.chain
            self.store.runs.finish(self.run, chain.receipts, chain.head, self._counts())
            if self._tell_ledger:
                self._tell_ledger(*self.recorder.position(), is_last=True)
            elif self.store.fleet and self.kernel.judge.policy.machine:
                self.store.fleet.offer(self.run, self.store.kernel_signer().public_key, *self.recorder.position())
            lengths.remove(self.store.directory, self.run)
            if self._syncing.failure:  # Linux reports a failed flush only once
                raise self._syncing.failure
            if not self.plan.spec.fork:  # a fork's files are not in the project yet
                with suppress(StateError), self.store.host.delaying_launches():  # on failure the marks stay
                    self.marks.forget_removed(self._is_alone)
        finally:
            self.log.close()
            self._length.close()

    def _concealed(self, command: Sequence[str]) -> Json:
        """What a receipt says of a command. Logs are handed on, and arguments hold prompts and tokens."""
        return {
            "program": public_program(command[0]),
            "argument_count": len(command) - 1,
            "command_hash": self.commands.keep(command),
        }

    def _is_alone(self) -> bool:
        return not any(self.store.is_live(run.id) for run in self.store.runs.unsealed())

    def _counts(self) -> tuple[int, int, int]:
        return self.tally.allowed, self.tally.refused, self.kernel.spent


def _policy_record(spec: RunSpec) -> Json:
    always = {
        "guards": list(spec.guards),
        "rules": [{**rule.record(), "origin": rule.origin} for rule in spec.rules],
        "resources": [{"name": resource.name, "host": resource.host} for resource in spec.resources],
    }
    if_any = {
        "profile": list(spec.profile_names),
        "profiles": {name: sorted(tools) for name, tools in spec.profiles.items()},
        "programs": spec.program_lists,
        "gate": dict(spec.gate),
        "system": spec.system and spec.system.record(),
        "tiers": {name: server.tiers for name, server in spec.servers.items() if server.tiers},
        "models": {route: sorted(patterns) for route, patterns in spec.allowed_models.items()},
        "credentials": {name: json.decode(json.encode(rules)) for name, rules in spec.credential_rules.items()},
        "published": [list(ports) for ports in spec.published.items()],
        "caps": {name: cap.most for name, cap in spec.caps.items()},
        "private": [asdict(privacy) for privacy in spec.private],
    }
    return _wire(always | {name: value for name, value in if_any.items() if value})


def _wire(value: Json) -> Json:
    def convert(item: Any) -> Any:
        if isinstance(item, dict):
            return {paths.to_wire(name): convert(member) for name, member in item.items()}
        if isinstance(item, list):
            return [convert(member) for member in item]
        return paths.to_wire(item) if isinstance(item, str) else item

    return {name: convert(member) for name, member in value.items()}
