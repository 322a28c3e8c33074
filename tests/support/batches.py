"""`chioctl fleet run` on the private Ray that it starts, with a scripted provider."""

import importlib.util
import json
import queue
import threading
from contextlib import contextmanager, suppress

import psutil

from support.model_bench import Say, ScriptedProvider
from support.project import BIN, TIMEOUT, missing, ok

ASK = """curl -fsS -o /dev/null -H 'content-type: application/json' "$CHIO_MODELS_URL/paid/v1/chat/completions" \
-d '{"model": "m", "max_tokens": 1000, "messages": [{"role": "user", "content": "Hello."}]}'"""
ROUTE = '[models.paid]\napi = "openai"\nbase_url = "{}/v1"\nprice = {{ input = "0", output = "10" }}\n'


class Batch:
    """The provider holds each call until the test lets it go."""

    def __init__(self, project):
        self.project, self.calls, self.process = project, queue.SimpleQueue(), None

    def answer(self, asked):
        self.calls.put(may_answer := threading.Event())
        may_answer.wait(TIMEOUT)
        return Say("Yes.", input_tokens=1, output_tokens=600)

    def start(self, *tasks):
        project = self.project
        project.write("trail", "start\n")
        project.write("../routes.toml", ROUTE.format(self.provider.origin))
        project.write("../tasks.jsonl", "\n".join(json.dumps({"project": "workspace", **task}) for task in tasks))
        rights = ("--allow", "/workspace:read,write", "--model", "paid", "--budget", "1")
        ok(project.ctl("grant", "--fleet", "--to", "solver", "--config", "../routes.toml", *rights))
        words = ("tasks.jsonl", "--grant", "last", "--config", "routes.toml", "--out", "results")
        self.process = project.start(BIN / "chioctl", "fleet", "run", *words, cwd=project.top, start_new_session=True)
        return self.process

    def next_call(self):
        for _ in range(TIMEOUT):
            with suppress(queue.Empty):
                return self.calls.get(timeout=1)
            assert self.process.poll() is None, self.process.communicate()[1]
        raise TimeoutError

    def family(self):
        return started_by(self.process.pid)

    def results(self):
        return sorted(
            map(json.loads, self.project.read("../results/results.jsonl").splitlines()), key=lambda r: r["number"]
        )


def started_by(pid):
    """A process's descendants, with their fork servers and its own, which are no children of theirs."""
    members = (process := psutil.Process(pid)).children(recursive=True)
    servers = [each for each in psutil.process_iter() if caller_of(each) in (process, *members)]
    return list({*members, *servers, *(child for each in servers for child in _descendants(each))})


def caller_of(process):
    """For a fork server, or a process that one forked."""
    with suppress(psutil.Error, IndexError):
        if "runs.fork_server import main" in (words := process.cmdline())[-2]:
            return psutil.Process(int(words[-1]))
    return None


def _descendants(process):
    with suppress(psutil.NoSuchProcess):
        return process.children(recursive=True)
    return []


@contextmanager
def batch_in(project):
    if not importlib.util.find_spec("ray"):
        missing("needs the extra ray")
    made = Batch(project)
    with ScriptedProvider(made.answer) as made.provider:
        try:
            yield made
        finally:
            if made.process:
                made.process.kill()
                made.process.wait()


def left_of(processes):
    psutil.wait_procs(processes, timeout=30)
    left = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            left += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return left
