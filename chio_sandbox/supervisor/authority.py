"""A run's grant, its log and the kernel that joins them."""

import math
import os
import time
from typing import Any

from msgspec.structs import asdict

from chio_sandbox.kernel import paths, tokens
from chio_sandbox.kernel.admission import Kernel, Policy
from chio_sandbox.kernel.calls import Call, Files
from chio_sandbox.kernel.canonical import Json, canonical, sha256_hex
from chio_sandbox.kernel.chain import Recorder
from chio_sandbox.store.logs import LogWriter
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import policy
from chio_sandbox.supervisor.plan import Plan
from chio_sandbox.supervisor.tally import Tally


class Authority:
    def __init__(self, plan: Plan, store: Store, run: str, files: Files, tally: Tally) -> None:
        spec = plan.spec
        self._plan = plan
        self._store = store
        self._run = run
        signer = store.kernel_signer()
        agent_key = store.agent_signer(spec.agent).public_key
        guards = policy.build_guards(plan)
        now = int(time.time())
        self._token = tokens.issue_root(
            signer,
            token_id=f"cap-{_uuid7()}",
            subject=agent_key,
            files=spec.grant,
            issued_at=now,
            expires_at=now + math.ceil(spec.expires),
            max_calls=spec.max_calls,
        )
        self._policy = _wire(
            {
                "guards": list(spec.guards),
                "rules": [{"name": r.name, "deny": sorted(r.deny), "paths": list(r.paths)} for r in spec.rules],
                "resources": [{"name": resource.name, "host": resource.host} for resource in spec.resources],
            }
        )
        writable = [plan.view.host_path_of(path) for path, ops in spec.grant.items() if "write" in ops]
        store.database.note_places(spec.workspace, writable)
        store.database.begin_run(run, spec.agent, self._token["id"], canonical(self._token).decode(), now)
        self.log = LogWriter(store.folder.log(run))
        self._recorder = Recorder(
            signer,
            self.log.append,
            run=run,
            agent=spec.agent,
            policy_hash=sha256_hex(canonical(self._policy)),
        )
        self.kernel = Kernel(
            self._token,
            agent_key,
            Policy([signer.public_key], guards, policy.workspace_parents(plan)),
            files=files,
            ledger=store.database,
            recorder=self._recorder,
            clock=time.time,
            on_decision=tally.note,
        )

    def admit_launch(self, memory_limiter: str) -> None:
        """The launch receipt holds the grant and the policy, so that a log can be understood on its own."""
        plan, spec = self._plan, self._plan.spec
        limits = {**asdict(spec.limits), "budget_cents": spec.budget_cents}
        if timeout := limits.pop("timeout"):
            limits["timeout_ms"] = math.ceil(timeout * 1000)
        if spec.limits.memory:
            limits["memory_limiter"] = memory_limiter
        parameters = {
            "command": list(spec.command),
            "cwd": spec.cwd,
            "runtime": sorted((*plan.runtime.folders, *plan.runtime.files)),
            "variables": sorted(plan.variables),
            "limits": {name: value for name, value in limits.items() if value is not None},
            **({"home": spec.home} if spec.home else {}),
        }
        self.kernel.admit(
            Call("process", "launch", {**_wire(parameters), "grant": self._token, "policy": self._policy})
        )

    def close(self, status: int, ended_by: str) -> None:
        try:
            self.kernel.close({"status": status, "ended_by": ended_by})
            self.log.sync()
            self._store.database.finish_run(self._run, self._recorder.chain.receipts, self._recorder.chain.head)
        finally:
            self.log.close()


def _wire(value: Json) -> Json:
    def convert(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: convert(member) for name, member in item.items()}
        if isinstance(item, list):
            return [convert(member) for member in item]
        return paths.to_wire(item) if isinstance(item, str) else item

    return {name: convert(member) for name, member in value.items()}


def _uuid7() -> str:
    random = os.urandom(10).hex()
    millis = f"{time.time_ns() // 10**6:012x}"
    return f"{millis[:8]}-{millis[8:]}-7{random[:3]}-{'89ab'[int(random[3], 16) % 4]}{random[4:7]}-{random[7:19]}"
