"""Checking this host by building a real sandbox on it."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import NamedTuple

from chio_sandbox.kernel.errors import ChioError, SandboxError
from chio_sandbox.linux import cgroup, landlock
from chio_sandbox.sdk.verification import verify_file
from chio_sandbox.store.state import StateFolder
from chio_sandbox.store.store import Store
from chio_sandbox.supervisor import diagnosis

_TRIAL_SECONDS = 60


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def checks() -> Iterator[Check]:
    steps: dict[str, Callable[[], str]] = {
        "linux": _features,
        "sandbox": _trial_run,
        "memory": lambda: "--memory uses a " + ("cgroup" if cgroup.is_delegated() else "polling watchdog"),
        "state": _state,
    }
    for name, step in steps.items():
        try:
            yield Check(name, True, step())
        except ChioError as error:
            yield Check(name, False, str(error))
        except OSError as error:
            yield Check(name, False, f"{error}; check TMPDIR, its permissions and the free disk space")


def command_for(module: str) -> list[str]:
    # -P keeps the working folder, which may be a workspace, off the import path.
    return [sys.executable, "-P", "-c", f"from chio_sandbox.cli.{module} import main; main()"]


def _features() -> str:
    diagnosis.require_features()
    return f"Linux {os.uname().release}, Landlock version {landlock.version()}, libseccomp"


def _state() -> str:
    with Store(StateFolder.from_environment(os.environ)) as store:
        store.database.check_integrity()
        return f"{store.folder.path}, key {store.kernel_signer().public_key}"


def _trial_run() -> str:
    with tempfile.TemporaryDirectory(prefix="chio-doctor-") as top:
        for folder in ("workspace", "private"):
            os.mkdir(f"{top}/{folder}")
        with open(f"{top}/private/canary", "w") as canary:
            canary.write("canary")
        flags = [
            "-q",
            "--resource",
            "/private=../private",
            "--receipts",
            "../log",
            "--timeout",
            str(_TRIAL_SECONDS),
        ]
        script = "echo written > proof && ! cat /private/canary 2> /dev/null"
        trial = subprocess.run(
            [*command_for("run"), "--workspace", ".", *flags, "--", "/bin/sh", "-c", script],
            cwd=f"{top}/workspace",
            env={**os.environ, "CHIO_HOME": f"{top}/state", "XDG_CONFIG_HOME": top},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if trial.returncode or not os.path.exists(f"{top}/workspace/proof"):
            said = trial.stderr.strip().removeprefix("chio-run: ")
            raise SandboxError(said or f"a trial run ended with status {trial.returncode}; please report this")
        with Store(StateFolder(f"{top}/state")) as store:
            verdict = verify_file(f"{top}/log", store.kernel_signer().public_key)
        if verdict.problem:
            raise SandboxError(f"a trial run's log does not verify ({verdict.problem}); please report this")
    return "a confined command wrote to its workspace, was refused a file outside its grant, and left a whole log"
