"""Telling the user that a question waits, without drawing into the screen of a command that has the terminal.

A confined supervisor can't reach tmux or the desktop, so the launcher starts a fixed command, with no worker's text.
"""

import os
import select
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from chio_sandbox.brokers.launcher import Program, Table
from chio_sandbox.errors import ChioError
from chio_sandbox.hostfs.symlinks import trace
from chio_sandbox.hostfs.worker_writable import WorkerWritable
from chio_sandbox.linux import own_python
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy import workspace
from chio_sandbox.policy.guards.quarantine_policy import trusted_program
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.supervisor.launcher_process import LauncherProcess

HOW = "chioctl approve --watch"
_ALERT = "A sandboxed run is waiting for your answer."


class Notifier:
    def __init__(self, plan: Plan, launchers: Sequence[LauncherProcess], say: Callable[[str], None]) -> None:
        """Create it before the supervisor is confined. `launchers` has the run's by the first question."""
        self._state, self._launchers = StateDir(plan.state_directory), launchers
        self._command: list[str] = []
        self._is_due = threading.Event()
        self._thread = threading.Thread(target=self._show_each, daemon=True)
        self._terminal = -1
        with suppress(OSError):  # one of our own, so that a terminal that takes no output can't hold the run up
            self._terminal = os.open("/dev/tty", os.O_WRONLY | os.O_NONBLOCK)
        tmux = trusted_program(plan, "tmux") if os.environ.get("TMUX") else None
        has_desktop = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
        if tmux:
            prompt = [*own_python.command("chio_sandbox.cli.ctl"), "approve", "--watch", "--until-none"]
            popup = ["display-popup", "-E", "-w", "80%", "-T", "chio", "-e", f"CHIO_HOME={plan.state_directory}"]
            self._command = [tmux, *popup, "-d", "/", *prompt]
        elif has_desktop and (desktop := trusted_program(plan, "notify-send")):
            self._command = [desktop, "chio-run", f"{_ALERT} Give it with: {HOW}"]
        where = "open a tmux popup; or answer" if tmux else "ring the bell; answer"
        say(f"questions will {where} them in another terminal with: {HOW}")

    def programs(self, environ: dict[str, str]) -> Table:
        return {b"notice": Program(self._command, environ, seconds_to_end=0)} if self._command else {}

    def notify(self, question: object) -> None:
        # Written on its own, this could end a title that the worker is just setting, and would do no other harm.
        with suppress(OSError):
            os.write(self._terminal, b"\a")
        self._is_due.set()
        if self._command and not self._thread.ident:
            self._thread.start()

    def _show_each(self) -> None:
        while self._is_due.wait():
            self._is_due.clear()
            with suppress(OSError, ChioError):
                self._show()

    def _show(self) -> None:
        # A further grant, or another run, may since have let a worker replace the program.
        if not WorkerWritable(workspace.read_past(self._state).writable).controls(trace(self._command[0])):
            stdin, *others = self._launchers[0].start("notice")
            os.close(stdin)
            ended = select.poll()
            ended.register(others[-1], select.POLLIN)
            ended.poll()
            for fd in others:
                os.close(fd)
