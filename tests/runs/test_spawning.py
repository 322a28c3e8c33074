"""What a supervisor in a process of its own is sent."""

import os

from chio_sandbox.config.options import RunOptions
from chio_sandbox.planning.planner import make_plan
from chio_sandbox.runs import spawning
from chio_sandbox.store.state_dir import StateDir
from support.settings import resolved

NOT_UTF8 = os.fsdecode(b"caf\xe9")
SETTINGS = """
[[rules]]
name = "kept"
deny = ["write"]
paths = ["/workspace/kept"]
[models.local]
api = "openai"
base_url = "http://model.invalid/v1"
price = { input = "1", output = "2" }
[tools.tracker]
url = "http://tracker.invalid/mcp"
[profiles.reader]
tools = ["fs.read"]
"""


def test_a_plan_arrives_unchanged(project):
    data, config = project.write(f"../{NOT_UTF8}/file").parent, project.write("../settings.toml", SETTINGS)
    words = ("-r", data, "--config", config, "--model", "local", "--tool", "tracker", "--budget", "1")
    plan = make_plan(resolved(project, *words).spec, StateDir.from_environment(project.env), project.env)
    sent = plan
    assert spawning.decode(spawning.encode(sent), type(sent)) == sent


def test_options_arrive_unchanged():
    job = spawning.RunJob(RunOptions(command=("cat", NOT_UTF8), pids=5, document=({"gate": {NOT_UTF8: 1.5}}, "/")))
    assert spawning.decode(spawning.encode(job), spawning.Job) == job
