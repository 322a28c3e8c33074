"""One batch on one budget, through four faults: fleet_trial.py DIRECTORY TASKS. test_fleet_trial.py judges what it saw.

Each fault strikes while the provider holds a call, so it always meets a task in mid-flight.
"""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from scripted_provider import Say, ScriptedProvider

from chio_sandbox import Computer
from support.fleet_hosts import BIN, HEAD, LEDGER, RAY, Host, build_network, until
from support.postgres import Server

TOKENS, NANOS_A_TOKEN = 600, 10_000  # so a call costs 0.6 cents, and holds one
ASK = """ask() { curl -fsS -o /dev/null -H 'content-type: application/json' "$CHIO_MODELS_URL/$1/v1/chat/completions" \
-d '{"model": "'$1'", "max_tokens": 1000, "messages": [{"role": "user", "content": "'$TASK'"}]}'; }; """
WORK = ASK + "echo $TASK >> trail && ask paid && ask paid && echo done $TASK"
ENDLESS = ASK + "while :; do ask free; sleep 0.2; done"
ROUTE = """
[models.{}]
api = "openai"
base_url = "{}/v1"
key_env = "PROVIDER_KEY"
price = {{ input = "0", output = "{}" }}
"""
LEDGER_GRACE = 5


class Trial:
    def __init__(self, top, count):
        self.top, self.count = top, count
        self.paying = count - max(count // 20, 4)  # the rest go on until they are revoked
        self.cents = int(self.paying * 1.2 * 0.85)
        self.calls, self.faults, self.lock = [], {}, threading.Lock()

    def answer(self, asked):
        host, model = asked.headers["authorization"].rpartition("-")[2], asked.body["model"]
        tokens, task = min(TOKENS, asked.cap), int(asked.body["messages"][0]["content"])
        with self.lock:
            is_first = all(call["task"] != task for call in self.calls)
            cost = tokens * NANOS_A_TOKEN * (model == "paid")
            self.calls.append({"at": time.time(), "host": host, "task": task, "nanos": cost})
            part, fault = sum(call["nanos"] for call in self.calls) / (self.cents * 10**7), None
            for name, victim, from_part in (("kill", "b", 0.05), ("cut", "c", 0.15), ("restart", "a", 0.5)):
                if is_first and host == victim and part >= from_part and name not in self.faults:
                    fault, self.faults[name] = name, {"task": task, "at": time.time()}
        if fault == "kill":
            self.hosts["b"].kill()
        elif fault == "cut":
            self.hosts["c"].cut_from_ledger()
            self.faults["cut"]["at"] = time.time()
            time.sleep(LEDGER_GRACE + 2)
        elif fault == "restart":
            self.database.restart()
        return Say("Yes.", input_tokens=1, output_tokens=tokens, is_cut=tokens < TOKENS)

    def run(self, database, provider):
        self.database, url = database, database.new_database()
        names = {"head": 1, "a": 11, "b": 12, "c": 13, "stranger": 14}
        self.hosts = {name: Host(self.top, name, number, url) for name, number in names.items()}
        head = self.hosts["head"]
        head.start_ray(cpus=0)
        head.wait_for_ray()
        for name, host in self.hosts.items():
            if name != "head":
                host.start_ray(cpus=1 if name == "stranger" else 2)
            if name != "stranger":
                host.ctl("fleet", "join", "--name", name)
        self.write_inputs(provider.origin)
        os.environ.update(head.env)
        rights = {"/workspace": ["read", "write"], "/models/paid": ["invoke"], "/models/free": ["invoke"]}
        computer = Computer.open(self.top / "project", config=self.top / "routes.toml")
        grant = computer.grant(to="solver", fleet=True, resources=rights, budget=self.cents / 100, expires_in="3h")
        for host in self.hosts.values():
            host.wait_for_ray()

        words = ["tasks.jsonl", "--grant", grant.id, "--config", "routes.toml", "--out", "results", "--address", RAY]
        self.batch = subprocess.Popen([BIN / "chioctl", "fleet", "run", *words], cwd=self.top, env=head.env)
        self.wait(lambda: self.faults.get("cut", {}).get("task") in self.finished(), "the task that was cut off")
        self.faults["mend"] = {"at": time.time()}
        self.hosts["c"].mend()
        self.wait(lambda: any(call["task"] > self.paying for call in self.calls), "an endless task")
        self.wait(lambda: self.faults["kill"]["task"] in self.finished(), "the task that was killed")
        self.wait(lambda: "budget" in self.finished().values(), "the budget's end")
        grant.revoke()
        self.faults["revoke"] = {"at": time.time()}
        status = self.batch.wait(600)

        logs = sorted(self.top.glob("results/*/log.jsonl"))
        seen = {"status": status, "cents": self.cents, "calls": self.calls, "faults": self.faults}
        seen |= {"ledger": str(grant.spent.amount), "checked": check_from(self.hosts["a"], logs)}
        (self.top / "seen.json").write_text(json.dumps(seen))

    def write_inputs(self, origin):
        (project := self.top / "project").mkdir()
        (project / "trail").write_text("start\n")
        git = "git init -q && git add . && git -c user.name=n -c user.email=n@example.invalid commit -qm start"
        subprocess.run(git, shell=True, cwd=project, check=True)
        (self.top / "routes.toml").write_text(ROUTE.format("paid", origin, 10) + ROUTE.format("free", origin, 0))
        with open(self.top / "tasks.jsonl", "w") as file:
            for number in range(1, self.count + 1):
                task = {"project": project.as_uri() if number % 2 else "project", "env": {"TASK": str(number)}}
                print(
                    json.dumps({**task, "command": ["sh", "-c", ENDLESS if number > self.paying else WORK]}), file=file
                )

    def finished(self):
        path = self.top / "results/results.jsonl"
        results = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
        return {result["number"]: result["status"] for result in results}

    def wait(self, condition, what):
        until(lambda: condition() or self.batch.poll() is not None, what, seconds=600 + 20 * self.count)
        assert condition(), f"the batch ended before {what}"


def check_from(host, logs):
    """How many of the logs verify on a machine that is not the caller."""
    source = "import sys, chio_sandbox; print(sum(len(chio_sandbox.Fleet().verify(log)) for log in sys.argv[1:]))"
    return int(subprocess.check_output([sys.executable, "-c", source, *logs], env=host.env))


if __name__ == "__main__":
    build_network()
    trial = Trial(Path(sys.argv[1]), int(sys.argv[2]))
    with Server(listen=LEDGER) as database, ScriptedProvider(trial.answer, HEAD) as provider:
        trial.run(database, provider)
