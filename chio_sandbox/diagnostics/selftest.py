"""Running the bundled no-bypass probes against this installation, on this host."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from chio_sandbox.config import bundled
from chio_sandbox.confine import backends
from chio_sandbox.confine.launch import AUTO
from chio_sandbox.diagnostics import doctor
from chio_sandbox.errors import InputError, SandboxError
from chio_sandbox.linux import own_python
from chio_sandbox.store.state_dir import xdg_dir
from chio_sandbox.text import plural, shown


class ProbeResult(NamedTuple):
    probe: str
    status: str  # held, moot, breached, unrecorded or broken
    promise: str
    detail: str

    @property
    def ok(self) -> bool:
        return self.status in ("held", "moot")

    def row(self) -> str:
        note = "" if self.status == "held" else f" [{self.detail}]"
        return shown(f"{self.status if self.ok else self.status.upper():10} {self.probe:46} {self.promise}{note}")


def run(words: Sequence[str] = (), chio_run: Sequence[str] = (), backend: str = AUTO) -> Iterator[ProbeResult]:
    """The probes whose names hold any of `words`, or all. `chio_run` is the command under test."""
    trial = next(check for check in doctor.checks(backend) if check.name == "sandbox")
    if not trial.ok:
        raise SandboxError(trial.detail)
    count = 0
    with tempfile.TemporaryDirectory(prefix="chio-selftest-", dir=_parent_dir()) as top:
        order = {
            "top": os.path.realpath(top),
            "backend": backends.choose(backend),
            "words": list(words),
            "chio_run": list(chio_run) or _installed("chio-run", "start"),
            "chioctl": _installed("chioctl", "ctl"),
        }
        command = own_python.command("probes.harness", "-B", further_dir=bundled.directory("fixtures"))
        command.append(json.dumps(order))
        with subprocess.Popen(command, cwd=top, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as harness:
            for line in harness.stdout or ():
                count += 1
                yield ProbeResult(**json.loads(line))
    if harness.returncode:
        raise SandboxError(
            f"the self-test stopped after {count} probes (status {harness.returncode})", "please report this"
        )
    if not count:
        raise InputError(f"no probe's name holds {' or '.join(words)}", "run 'chioctl selftest' to see them all")


def conclusion(results: Sequence[ProbeResult]) -> Iterator[str]:
    """The failures again, since a long table has pushed them off the screen, and the counts."""
    if failures := [result.row() for result in results if not result.ok]:
        yield from ("", "Failures:", *failures)
    counts = Counter(result.status for result in results)
    yield f"{plural(len(results), 'probe')}: " + ", ".join(
        f"{count} {status}" for status, count in counts.most_common()
    )


def _parent_dir() -> str | None:
    """Not /tmp if we can help it: a worker has its own, which would hide canaries before the broker is asked."""
    with suppress(OSError):
        os.makedirs(cache := xdg_dir(os.environ, "CACHE", ".cache"), mode=0o700, exist_ok=True)
        return cache if os.access(cache, os.W_OK) else None
    return None


def _installed(script: str, module: str) -> list[str]:
    beside = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), script)
    if os.path.basename(sys.argv[0]) == "chioctl" and os.access(beside, os.X_OK):
        return [beside]
    return doctor.command_for(module)
