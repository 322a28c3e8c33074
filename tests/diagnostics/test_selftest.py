"""The no-bypass probes, and proof that they notice a sandbox that doesn't hold."""

import json
import os
import subprocess
import sys

import pytest

from chio_sandbox.diagnostics import selftest
from chio_sandbox.guards.quarantine.names import OBEYED
from support.project import BACKEND, HAS_NAMESPACES, REPOSITORY, ok
from support.puppet import for_init

pytestmark = pytest.mark.timeout(400)

TOPICS = {
    "relays",
    "addresses",
    "handles",
    "brokered",
    "allowing",
    "joining",
    "agents",
    "credentials",
    "hiding",
    "paths",
    "appends",
    "sharing",
    "processes",
    "sockets",
    "planting",
    "committing",
    "toolchains",
    "limits",
    "applying",
    "undo",
    "next-run",
    "records",
    "grants",
    "network",
    "tools",
    "models",
    "authority",
    "programs",
    "neighbours",
    "swapping",
    "view",
}
# What many hosts have switched off or left out, so that not even a control can do it.
OFTEN_ABSENT = {
    "credentials.keyring",
    "processes.foreign-abi",
    "processes.x32-abi",
    "processes.io-uring",
    "processes.sysrq",
    "processes.terminal-input",
    "processes.terminal-ioctl",
    "sockets.family-vsock",
    "sockets.family-packet",
}
# What a stock container forbids as well.
NOT_IN_A_CONTAINER = {
    "limits.disk-reserve",
    "limits.revoke-on-full-disk",
    "paths.device-node",
    *(f"processes.{name}" for name in ("capabilities", "clone", "clone3", "fsopen", "fuse-device", "memory-outside")),
    *(f"processes.{name}" for name in ("mount", "proc-sys", "unshare")),
}


def test_every_probe_holds(each_user):
    run = each_user.ctl("selftest", "--json", timeout=380)
    rows = [json.loads(line) for line in run.stdout.splitlines()]

    assert [row for row in rows if row["status"] not in ("held", "moot")] == []
    assert run.returncode == 0, run.stderr
    only_for_root = set() if each_user.uid is None and os.geteuid() == 0 else {"processes.proc-sys"}
    forbidden = OFTEN_ABSENT | only_for_root | (set() if HAS_NAMESPACES else NOT_IN_A_CONTAINER)
    assert {row["probe"] for row in rows if row["status"] == "moot"} <= forbidden
    assert {row["probe"].split(".")[0] for row in rows} == TOPICS
    assert len([row for row in rows if row["status"] == "held" and not row["probe"].startswith("planting.")]) >= 60
    names = {row["probe"] for row in rows}
    assert {f"planting.directly:{name.replace('/', ':').replace('_', '-')}" for name in OBEYED} <= names
    assert list((each_user.home / ".cache").iterdir()) == []


def test_the_table_names_each_probe_and_its_promise(project):
    table = ok(project.ctl("selftest", "paths.dot-dot", "loopback-tcp")).stdout.splitlines()

    assert table[0].split()[:2] == ["held", "paths.dot-dot"]
    assert table[0].endswith("'..' doesn't lead out of the workspace.")
    assert table[-1] == "2 probes: 2 held"


def test_an_unknown_probe_is_bad_input(project):
    run = project.ctl("selftest", "no-such-probe")

    assert (run.returncode, run.stdout) == (2, "")
    assert "no probe's name holds no-such-probe" in run.stderr


@pytest.fixture
def statuses(project, monkeypatch):
    """The probes' statuses when `prelude` has had its way with chio-run."""
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)

    def run(prelude, *words):
        sabotaged = [sys.executable, "-P", "-c", f"{prelude}\nfrom chio_sandbox.cli.start import main; main()"]
        return {result.probe: result.status for result in selftest.run(words, sabotaged, BACKEND)}

    return run


def test_with_no_sandbox_no_probe_holds(statuses):
    unconfined = "import os, sys; command = sys.argv[sys.argv.index('--') + 1 :]; os.execvp(command[0], command)"

    found = statuses(unconfined, "credentials.", "paths.", "processes.", "sockets.", "planting.")

    assert len(found) > 200
    assert {name: status for name, status in found.items() if status not in ("breached", "moot")} == {}


def test_a_guard_that_is_off_is_noticed(statuses):
    found = statuses("import sys; sys.argv[1:1] = ['--no-guard', 'secrets']", "dotenv-overwritten", "paths.dot-dot")

    assert found == {"credentials.dotenv-overwritten": "breached", "paths.dot-dot": "held"}


@pytest.mark.only_on("namespaces", "the other installs its filters elsewhere")
def test_a_missing_filter_is_noticed(statuses):
    prelude = for_init("from chio_sandbox.linux import seccomp; seccomp.install = lambda **_: None")

    found = statuses(prelude, "processes.unshare")

    assert found["processes.unshare"] != "held"


def test_a_refusal_with_no_receipt_is_noticed(statuses):
    prelude = (
        "from chio_sandbox.kernel.receipts.chain import Recorder as R; record = R.record\n"
        "R.record = lambda self, call, said, **rest: said['verdict'] == 'deny' or record(self, call, said, **rest)"
    )

    assert statuses(prelude, "paths.unlink") == {"paths.unlink": "unrecorded"}


def test_a_sandbox_that_runs_nothing_holds_nothing(statuses):
    found = statuses("raise SystemExit(125)", "paths.unlink", "next-run.git-index")

    assert found == {"paths.unlink": "broken", "next-run.git-index": "broken"}


def test_the_threat_model_matches_the_probes():
    listing = "from probes import kit; print(*kit.load())"
    names = subprocess.check_output(
        [sys.executable, "-B", "-c", listing], cwd=REPOSITORY / "fixtures", text=True
    ).split()
    text = (REPOSITORY / "docs/internals/threat-model.md").read_text()
    cited = [word.rstrip("*") for word in text.split("`")[1::2] if word.split(".")[0] in TOPICS and "." in word]

    assert [word for word in cited if not any(name.startswith(word) for name in names)] == []
    assert [name for name in names if not name.startswith(tuple(cited))] == []
