"""Batches on a local Ray that are stopped, or that a program runs."""

import os
import signal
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
