"""Checking this host by building a real sandbox on it."""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from chio_sandbox.admin import auto_gc
from chio_sandbox.confine import backends, diagnosis
from chio_sandbox.confine.launch import AUTO, SECCOMP
from chio_sandbox.diagnostics import describe
from chio_sandbox.errors import ChioError, InputError, SandboxError
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.kernel import paths
from chio_sandbox.linux import cgroup, landlock, own_python
from chio_sandbox.planning import environment
from chio_sandbox.policy import workspace
from chio_sandbox.records.verify.verification import check_file
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.store.store import Store

_TRIAL_SECONDS = 60


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def checks(asked: str = AUTO) -> Iterator[Check]:
    """Each missing piece has a check of its own, so that one visit gives every remedy."""
    backend = backends.choose(asked)
    steps: dict[str, Callable[[], str]] = {
        "linux": _linux,
        "seccomp": _libseccomp,
        "back end": lambda: _backend(backend),
        "sandbox": lambda: _trial_run(backend),
        "memory": _memory,
        "state": _state,
        "forks": lambda: _trial_fork(backend),
        **({"ledger": _ledger} if os.environ.get("CHIO_LEDGER") else {}),
    }
    failures: dict[str, str] = {}
    for name, step in steps.items():
        try:
            if name == "forks" and (needed := [each for each in ("sandbox", "state") if each in failures]):
                raise SandboxError("not tried", f"fix '{needed[0]}' first")
            yield Check(name, True, step())
            continue
        except ChioError as error:
            detail = str(error)
        except OSError as error:
            detail = f"{error}; check TMPDIR, its permissions and the free disk space"
        same = next((earlier for earlier, said in failures.items() if said == detail), None)
        failures[name] = detail
        yield Check(name, False, f"can't be built; fix '{same}' first" if same else detail)


def command_for(module: str) -> list[str]:
    return own_python.command(f"chio_sandbox.cli.{module}")


def _linux() -> str:
    diagnosis.require_linux()
    return f"Linux {os.uname().release}, Landlock version {landlock.version()}"


def _libseccomp() -> str:
    diagnosis.require_libseccomp()
    return "libseccomp is installed"


def _backend(name: str) -> str:
    if name == SECCOMP:
        diagnosis.require_tracing()
    elif obstacle := backends.obstacle():
        raise obstacle
    return backends.described(name)


def _memory() -> str:
    limiter = "cgroup" if cgroup.is_delegated() else "polling watchdog"
    return f"a run may use {describe.free_memory()}; --memory uses a {limiter}"


def _state() -> str:
    with Store(StateDir.from_environment(os.environ)) as store:
        store.check_integrity()
        kept = auto_gc.described(store.host.retention())
        return f"{store.directory.path}, where {kept}; key {store.kernel_signer().public_key}"


def _ledger() -> str:
    with Store(StateDir.from_environment(os.environ)) as store:
        assert store.fleet
        return store.fleet.described(store.kernel_signer().public_key)


def _trial_run(backend: str) -> str:
    with tempfile.TemporaryDirectory(prefix="chio-doctor-") as top:
        for directory in ("workspace", "private"):
            os.mkdir(f"{top}/{directory}")
        with open(f"{top}/private/canary", "w") as canary:
            canary.write("canary")
        script = "echo written > proof && ! cat /private/canary 2> /dev/null"
        _confine(top, f"{top}/state", script, backend, "--resource", "/private=../private", "--receipts", "../log")
        if not os.path.exists(f"{top}/workspace/proof"):
            raise SandboxError("what a trial run wrote is missing", "please report this")
        with Store(StateDir(f"{top}/state")) as store:
            (verdict,) = check_file(f"{top}/log", store.kernel_signer().public_key)
        if verdict.problem:
            raise SandboxError(f"a trial run's log does not verify ({verdict.problem})", "please report this")
    return "a confined command wrote to its workspace, was refused a file outside its grant, and left a whole log"


def _trial_fork(backend: str) -> str:
    """Its state lies inside the real state directory: the file system there is what decides, and no history is left."""
    directory = StateDir.from_environment(os.environ).path
    with suppress(InputError):  # the current directory needn't be in a workspace
        root = workspace.find(workspace.current_dir(), home_dir(os.environ))
        if paths.overlap(directory, root):
            raise SandboxError(
                f"the state directory {directory} overlaps this workspace, {root}, so --fork fails here",
                "set CHIO_HOME to a directory outside it",
            )
    with (
        tempfile.TemporaryDirectory(prefix="chio-doctor-") as top,
        tempfile.TemporaryDirectory(prefix="doctor-", dir=directory) as state,
    ):
        os.makedirs(f"{top}/workspace/old")
        try:
            _confine(top, state, "echo written > proof && rmdir old", backend, "--fork")
        except SandboxError as error:
            raise SandboxError(error.cause.replace(state, directory), error.remedy) from None
        untouched = os.listdir(f"{top}/workspace")
        _call(top, state, "ctl", "apply", "last")
        if (untouched, os.listdir(f"{top}/workspace")) != (["old"], ["proof"]):
            raise SandboxError("a trial fork's changes came too early, or not at all", "please report this")
    return "a fork kept in the state directory left its project untouched until it was applied"


def _confine(top: str, state: str, script: str, backend: str, *flags: str) -> None:
    common = ("-q", "--workspace", ".", "--backend", backend, "--timeout", str(_TRIAL_SECONDS))
    _call(top, state, "start", *common, *flags, "--", "/bin/sh", "-c", script)


def _call(top: str, state: str, module: str, *arguments: str) -> None:
    trial = subprocess.run(
        [*command_for(module), *arguments],
        cwd=f"{top}/workspace",
        env={**environment.for_the_host(os.environ, WorkerWritable([top])), "CHIO_HOME": state, "XDG_CONFIG_HOME": top},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if trial.returncode:
        said = trial.stderr.strip().removeprefix("chio-run: ").removeprefix("chioctl: ")
        raise SandboxError(said or f"a trial ended with status {trial.returncode}; please report this")
