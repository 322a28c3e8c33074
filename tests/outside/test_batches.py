"""Batches on a local Ray that are stopped, or that a program runs."""

import os
import signal
import socket
import sys
from decimal import Decimal

import pytest

from support.batches import ASK, batch_in, left_of
from support.project import TIMEOUT, ok


@pytest.fixture
def batch(project):
    with batch_in(project) as made:
        yield made


@pytest.mark.parametrize("status", ["cancelled", "revoked"])
def test_every_task_of_a_stopped_batch_has_a_status(project, batch, status):
    command = batch.start(*[{"command": ["sh", "-c", f"echo begun | tee file; {ASK}"]}] * 200)
    batch.next_call()
    family = batch.family()

    os.killpg(command.pid, signal.SIGINT) if status == "cancelled" else ok(project.ctl("revoke", "last"))
    _, err = command.communicate(timeout=TIMEOUT)

    assert command.returncode == (130 if status == "cancelled" else 1), err
    results = batch.results()
    assert [result["status"] for result in results] == [status] * 200
    paid = next(result for result in results if Decimal(result["spent"]))
    assert paid["is_verified"]
    assert "+begun" in project.read(f"../results/{paid['directory']}/changes.patch")
    assert not left_of(family)


def test_killing_the_caller_ends_its_ray_and_its_runs(batch):
    command = batch.start({"command": ["sh", "-c", ASK]})
    batch.next_call()
    family = batch.family()
    command.kill()
    assert not left_of(family)


def test_a_program_uses_the_ray_that_it_is_connected_to(project):
    source = """
import os, tempfile
from chio_sandbox import Computer, Task, run_tasks
from chio_sandbox.tasks import local_ray
local_ray.make_private()
import ray
with tempfile.TemporaryDirectory(dir="/tmp") as directory:
    local_ray.start(directory)
    grant = Computer.open().grant(to="solver", fleet=True)
    flood, slow = run_tasks(
        [Task(".", "sh -c 'yes | head -c 5000000; echo end'"), Task(".", "sleep 600", timeout=1)], grant=grant
    )
    print(flood.status, len(flood.stdout), flood.stdout[-4:-1], flood.messages[0], slow.status, ray.is_initialized())
    ray.shutdown(wait_for_processes=True)
"""
    printed = ok(project.native(sys.executable, "-c", source)).stdout
    assert printed == "ok 4194304 end the first 805,700 bytes of stdout are left out timeout True\n"


def test_the_local_ray_answers_only_to_its_token(project, batch):
    batch.start({"command": ["sh", "-c", ASK]})
    batch.next_call()
    raylet = next(each for each in batch.family() if each.name() == "raylet")
    address = next(word for word in raylet.cmdline() if word.startswith("--gcs-address=")).partition("=")[2]
    source = f"from ray._raylet import GcsClient; GcsClient({address!r}).internal_kv_keys(b'', timeout=30)"
    own = {name: value for name, value in raylet.environ().items() if name.startswith("RAY_")}
    quick = {**own, "RAY_py_gcs_connect_timeout_s": "5"}

    ok(project.native(sys.executable, "-c", source, env=own))
    for stranger in ({"RAY_AUTH_TOKEN": "another"}, {"RAY_AUTH_MODE": "disabled"}):
        refused = project.native(sys.executable, "-c", source, env=quick | stranger)
        assert refused.returncode
        assert "uthenticat" in refused.stderr


def test_an_address_where_no_ray_is_gets_a_remedy(project):
    ok(project.ctl("grant", "--fleet", "--to", "solver"))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        task = '{"project": ".", "command": "true"}'
        run = project.ctl("fleet", "run", "-", "--grant", "last", "--address", address, input=task)
    assert run.returncode == 2
    assert f"can't reach Ray at {address}" in run.stderr
