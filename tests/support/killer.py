"""Run chio-run and chioctl on request, and SIGKILL the supervisor at a chosen step. One JSON line each way.

A step is the return from a built-in of os, socket, fcntl, select or sqlite3, so a moment is the same on a slow
machine as on a fast one. Each run is a fork of this process, which saves importing everything again.
"""

import ctypes
import gc
import importlib
import json
import os
import select
import signal
import sys
import tempfile
import time

from chio_sandbox.cli import ctl, start
from chio_sandbox.kernel.receipts.signing import Signer
from chio_sandbox.linux import seccomp

# A phase begins when the supervisor calls this function.
PHASES = {
    "supervise": "launch",
    "Watch.until_gone": "assembly",
    "Relay.__init__": "work",
    "Watch._take_result": "ending",
}
STEPPING = ("posix", "fcntl", "select", "_socket", "socket", "sqlite3")
LOADED_LATE = (
    "runs.running",
    "diagnostics.summary.summary",
    "cli.commands.records",
    "cli.commands.evidence",
    "store.keys",
    "supervisor.serving",
)
SET_CHILD_SUBREAPER = 36


def follow_steps(steps, kill_phase, kill_step):
    supervisor, phase = os.getpid(), None

    def follow(frame, event, function):
        nonlocal phase
        if os.getpid() != supervisor:
            sys.setprofile(None)
        elif event == "call" and (begun := PHASES.get(frame.f_code.co_qualname)) and begun not in steps:
            if phase and phase == kill_phase:  # this phase was shorter than when it was measured
                os.kill(supervisor, signal.SIGKILL)
            phase, steps[begun] = begun, 0
        elif event == "c_return" and phase and (function.__module__ or type(function.__self__).__module__) in STEPPING:
            steps[phase] += 1
            if phase == kill_phase and steps[phase] >= kill_step:
                os.kill(supervisor, signal.SIGKILL)

    sys.setprofile(follow)


def be_command(command, kill, output, counts):
    steps, status = {}, 99
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.argv = command
        if kill:
            follow_steps(steps, *kill)
        if command[0] == "chioctl":
            ctl.main()
        status = start.status()  # its main would exit before the steps are reported
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stdout.flush()
        if kill and kill[0] in steps:
            os.kill(os.getpid(), signal.SIGKILL)
        os.write(counts.fileno(), json.dumps(steps).encode())
        os._exit(status)


def have_all_gone():
    """Orphans come to us, so once we have no child, nothing of the run is left."""
    deadline = time.monotonic() + 60
    try:
        while time.monotonic() < deadline:
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                select.select([], [], [], 0.002)
    except ChildProcessError:
        return True
    return False


def main():
    gc.disable()  # as chio-run has it; and a collection in a fork would copy every page
    for name in LOADED_LATE:
        importlib.import_module(f"chio_sandbox.{name}")
    seccomp.compiled()
    Signer(bytes(32))  # which loads libsodium
    assert ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as counts:
            pid = os.fork()
            if pid == 0:
                be_command(**json.loads(line), output=output, counts=counts)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            all_gone = have_all_gone()
            output.seek(0)
            counts.seek(0)
            with open("/proc/self/mountinfo") as mounts:
                answer = {"pid": pid, "status": status, "all_gone": all_gone, "mounts": mounts.read()}
            print(
                json.dumps({**answer, "output": output.read(), "steps": json.loads(counts.read() or "{}")}), flush=True
            )


main()
