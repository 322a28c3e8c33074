"""Helpers for tests of the launcher and the supervisor."""

import contextlib
import os
import signal
import sys
import textwrap
import time
from pathlib import Path

from support.project import BIN, HAS_NAMESPACES, TIMEOUT, needs_namespaces

CHIO_RUN = BIN / "chio-run"
HELPERS = ["anchor", "init"] if HAS_NAMESPACES else ["init"]  # between the supervisor and the command


def on_altered_host(project, setup, *command, **options):
    """See altered_host.py for what `setup` can do."""
    needs_namespaces("to alter its view of the host")
    script = Path(__file__).with_name("altered_host.py")
    return project.native(sys.executable, "-I", script, textwrap.dedent(setup), *command, **options)


def shell(project, script, **options):
    """A native shell, for pipelines and redirections around chio-run."""
    return project.native("bash", "-c", textwrap.dedent(script), **options)


def limits(project, **values):
    """Flags for the limits that only a file can set."""
    lines = "".join(f"{name} = {value!r}\n" for name, value in values.items())
    return "--config", project.write("../limits.toml", f"[limits]\n{lines}")


def ending(project):
    """What the last run's exit receipt says."""
    return project.receipts()[-1]["action"]["parameters"]


def hear_all():
    """For preexec_fn: tests that were started in the background of a script inherit ignored signals."""
    for name in ("SIGINT", "SIGQUIT", "SIGHUP", "SIGTSTP", "SIGTTIN", "SIGTTOU"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)


def wait_until(condition, seconds=TIMEOUT):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def running(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


def descendants(pid):
    """Parents come before their children. The shell that stands by for the network broker is left out."""
    try:
        lists = [Path(f"/proc/{pid}/task/{thread}/children") for thread in os.listdir(f"/proc/{pid}/task")]
        children = [int(child) for each in lists for child in _listed(each)]
    except (FileNotFoundError, ProcessLookupError):
        return []
    return [found for child in children if not stands_by(child) for found in (child, *descendants(child))]


def is_stopped(pid):
    return status_of(pid)["State"][0] in "Tt"  # the latter if it is traced


def _listed(children):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has ended
        return children.read_text().split()
    return []


def stands_by(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[3:4] == [b"chio-broker"]
    return False


def status_of(pid):
    rows = (line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return {name: value.split() for name, value in rows}
