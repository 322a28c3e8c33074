"""A kernel with everything around it held in memory."""

import json
from collections import Counter

from chio_sandbox.kernel import paths, tokens
from chio_sandbox.kernel.admission import Kernel, Policy
from chio_sandbox.kernel.calls import Action, Call, Guard, Refused, Touch, file_call
from chio_sandbox.kernel.chain import Recorder
from chio_sandbox.kernel.signing import Signer

ISSUER, AGENT, STRANGER = (Signer(bytes([byte]) * 32) for byte in (1, 2, 3))
ISSUED_AT, NOW, EXPIRES_AT = 1000, 1500, 2000
LAUNCH = {"server_id": "process", "tool_name": "launch", "operations": ["invoke"]}


def grant(access, *prefixes, **members):
    constraints = [{"type": "path_prefix", "value": prefix} for prefix in prefixes]
    made = {"server_id": "fs", "tool_name": access, "operations": ["invoke"]}
    return {**made, **({"constraints": constraints} if constraints else {}), **members}


def token(*grants, signer=ISSUER, **members):
    """By default, one to launch, and to read and write /workspace."""
    body = {
        "schema": tokens.SCHEMA,
        "id": "cap-1",
        "issuer": signer.public_key,
        "subject": AGENT.public_key,
        "scope": {"grants": list(grants) or [LAUNCH, grant("read", "/workspace"), grant("write", "/workspace")]},
        "issued_at": ISSUED_AT,
        "expires_at": EXPIRES_AT,
    }
    return tokens.sign({**body, **members}, signer)


def read(path="/workspace/a"):
    return file_call("open", Touch(Action.READ, path))


def write(path="/workspace/a"):
    return file_call("open", Touch(Action.EDIT, path))


def launch():
    return Call("process", "launch", {"command": ["true"]})


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


class Forbid(Guard):
    """Objects to `actions` at and beneath `prefix`."""

    name = "forbid"
    by_path = True

    def __init__(self, prefix, *actions):
        self.prefix, self.actions = prefix, actions or tuple(Action)
        self.hides = Action.SEE in self.actions

    def objection(self, touch, files):
        return "forbidden" if touch.action in self.actions and paths.is_under(touch.path, self.prefix) else None


class MemoryLedger:
    def __init__(self):
        self.counts = Counter()

    def used(self, counter):
        return self.counts[counter]

    def take(self, caps):
        if any(self.counts[counter] >= cap for counter, cap in caps.items()):
            return False
        self.counts.update(caps.keys())
        return True


class MemoryFiles:
    def __init__(self, kinds=None):
        self.kinds = kinds or {}

    def walk(self, folder):
        return ((path, kind) for path, kind in self.kinds.items() if path.startswith(folder + "/"))


class Bench:
    """Set `now` to move the clock, and `log_failure` to an exception to make the log fail."""

    def __init__(self, wire=None, *, guards=(), files=None, ledger=None, run="run-1", signer=ISSUER, parents=()):
        self.now, self.log_failure = NOW, None
        self.lines, self.decisions = [], []
        self.ledger = ledger or MemoryLedger()
        self.kernel = Kernel(
            token() if wire is None else wire,
            AGENT.public_key,
            Policy([ISSUER.public_key], guards, parents),
            files=files or MemoryFiles(),
            ledger=self.ledger,
            recorder=Recorder(signer, self._append, run=run, agent="tester", policy_hash="policy"),
            clock=lambda: self.now,
            on_decision=lambda *decision: self.decisions.append(decision),
        )

    def _append(self, line):
        if self.log_failure:
            raise self.log_failure
        self.lines.append(line + b"\n")

    @property
    def last(self):
        return json.loads(self.lines[-1])

    def refusal(self, call):
        """Why the call was refused, or None if it was admitted. Either way, its receipt must say the same."""
        before = len(self.lines)
        try:
            self.kernel.admit(call)
            reason = None
        except Refused as refused:
            reason = refused.refusal.reason
        assert len(self.lines) > before
        assert self.last["decision"]["verdict"] == ("deny" if reason else "allow")
        assert self.last["decision"].get("reason") == (reason and paths.to_wire(reason))
        return reason

    def finish(self):
        self.kernel.close({"status": 0})
        return self.lines


def whole_log(calls, **options):
    """The lines of a run that launches, makes `calls` file calls (every other one refused) and exits."""
    bench = Bench(**options)
    bench.refusal(launch())
    for number in range(calls):
        bench.refusal(read(f"/workspace/{number}" if number % 2 else f"/secrets/é{number}"))
    return bench.finish()
