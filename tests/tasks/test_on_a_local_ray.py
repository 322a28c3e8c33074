"""The one batch that CI can afford. `make test-fleet` has more."""

import ipaddress
import os
import re
from contextlib import suppress
from decimal import Decimal

import psutil
import pytest

from support.batches import ASK, batch_in, caller_of, left_of
from support.project import TIMEOUT


@pytest.fixture
def batch(project):
    with batch_in(project) as made:
        yield made


MARKUP = "<script>alert(1)</script>"


@pytest.mark.thorough
def test_a_batch_outlives_a_worker_and_leaves_nothing_behind(project, batch):
    command = batch.start(
        {"command": ["sh", "-c", f"env; echo once >> trail; {ASK}"], "labels": {"kind": "lost"}},
        {"command": ["sh", "-c", f"echo '{MARKUP}'; exit 3"]},
        {"command": "true", "project": "absent"},
    )
    held, family = batch.next_call(), batch.family()
    (worker,) = {caller_of(parent) for each in family for parent in _parents_if_asking(each)} - {None}
    rays = [each for each in worker.parents() if each in family]
    listeners = [
        link.laddr.ip
        for each in (worker, *rays, *rays[-1].children())
        for link in each.net_connections()
        if link.status == "LISTEN"
    ]
    assert {str(ipaddress.ip_address(ip.removeprefix("::ffff:"))) for ip in listeners} == {"127.0.0.1"}
    assert rays[0].environ()["RAY_AUTH_MODE"] == "token"
    assert not any(word.endswith("/dashboard.py") for each in rays[-1].children() for word in each.cmdline())
    directory = rays[-1].cwd()

    worker.kill()
    again = batch.next_call()
    family += batch.family()
    held.set()
    again.set()
    out, err = command.communicate(timeout=TIMEOUT)

    assert (command.returncode, out) == (1, f"{project.top}/results\n"), err
    rerun, failed, absent = batch.results()
    assert (rerun["status"], Decimal(rerun["spent"]), rerun["is_verified"]) == ("ok", Decimal("0.006"), True)
    assert [Decimal(each["spent"]) for each in rerun["lost"]] == [Decimal("0.01")]
    assert project.read("../results/1/changes.patch").endswith("@@ -1 +1,2 @@\n start\n+once\n")
    assert (failed["status"], failed["returncode"], project.read("../results/2/stdout")) == ("failed", 3, f"{MARKUP}\n")
    assert not re.search("^(RAY_|PYTHONPATH|CHIO_RAY)", project.read("../results/1/stdout"), re.MULTILINE)
    assert absent["status"] == "error"
    assert f"no directory {project.top}/absent" in absent["reason"]
    assert "task 1 kind=lost: ok" in err
    page = project.read("../results/summary.html")
    assert "&lt;script&gt;alert" in page
    assert "<script" not in page
    assert project.read("trail") == "start\n"
    assert not left_of(family)
    assert not os.path.exists(directory)


def _parents_if_asking(process):
    with suppress(psutil.NoSuchProcess):
        return process.parents() if process.name() == "curl" else []
    return []
