"""One attempt at a task, on the node that Ray chose: a new fork, a confined run, and what there is to bring back."""

import os
import pathlib
import selectors
import socket
import subprocess
import time
import warnings
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from chio_sandbox.admin import manage_grants
from chio_sandbox.api.computer import Computer, Fork
from chio_sandbox.api.fleet import Fleet
from chio_sandbox.api.process import Process
from chio_sandbox.changes.forks import fork_commands
from chio_sandbox.errors import ChioError, InputError
from chio_sandbox.records import exporting
from chio_sandbox.store.store import Store
from chio_sandbox.tasks import checkouts, local_ray
from chio_sandbox.tasks.messages import DIFF, LOG, STDERR, STDOUT, Assignment, Attempt
from chio_sandbox.tasks.outages import LedgerPatience
from chio_sandbox.tasks.task import OWN_LABEL

MAX_OUTPUT, MAX_DIFF, MAX_LOG = 4 << 20, 64 << 20, 1 << 30  # each passes through the caller's memory
_REPORT_SECONDS = 1
_ENDING_SECONDS = 10
_LEDGER_SECONDS = 30  # enough for a restart; meanwhile this slot can't fail task after task
_ABOUT_THE_FORK = ("the project is untouched", "to go on")  # advice that won't hold once it is discarded

Report = Callable[[Attempt], bool | None]  # whether to go on, or None if the caller can't be reached


class _Stopped(Exception):
    pass


def carry_out(assignment: Assignment, report: Report) -> Attempt:
    local_ray.restore_in_worker()
    return _Attempting(assignment, report).carry_out()


class _Attempting:
    def __init__(self, assignment: Assignment, report: Report) -> None:
        self._batch, self._task, self._report = assignment.batch, assignment.task, report
        self._attempt = Attempt(assignment.key, machine=socket.gethostname())
        self._ledger = LedgerPatience(_LEDGER_SECONDS, self._keep_on)

    def carry_out(self) -> Attempt:
        attempt = self._attempt
        try:
            self._keep_on()
            self._ledger.retrying(self._require_grant)
            fork = self._project().fork()
            try:
                process = self._ledger.retrying(lambda: self._launch(fork))
            except BaseException:
                _discard(fork)
                raise
        except _Stopped:
            attempt.reason = "it was stopped before it began"
        except (ChioError, OSError) as error:
            attempt.outcome, attempt.reason = "refused" if isinstance(error, InputError) else "unfit", str(error)
        else:
            self._follow(process)
            self._gather(fork, process)
        return attempt

    def _keep_on(self) -> None:
        if not self._report(self._attempt):
            raise _Stopped

    def _require_grant(self) -> None:
        if self._batch.is_shared:
            if not (machine := Fleet().this_machine) or machine.removed_at:
                raise ChioError("it is not in the fleet", "set CHIO_LEDGER for its Ray, and run 'chioctl fleet join'")
            self._attempt.machine = machine.name
        else:
            with Store(manage_grants.own_state()) as store:
                if not store.registry.token(self._batch.grant):
                    raise ChioError("its state directory lacks the grant", "set CHIO_LEDGER, and issue a new one")

    def _project(self) -> Computer:
        directory = self._task.project
        if checkouts.is_url(directory):
            directory, self._attempt.commit = checkouts.checkout(
                self._batch.id, directory, self._task.ref, self._keep_on
            )
        elif not os.path.isdir(directory):
            raise ChioError(f"it has no directory {directory}", "put the project there, or give a git URL")
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as warned:
            project = Computer.open(directory)
        self._attempt.messages += [str(each.message) for each in warned]
        project._options = replace(project._options, document=self._batch.settings)
        return project

    def _launch(self, fork: Fork) -> Process:
        task, attempt = self._task, self._attempt
        attempt.fork = fork.id
        try:
            self._keep_on()
            process = fork.start(
                task.command,
                grant=self._batch.grant,
                labels={**task.labels, OWN_LABEL: attempt.key},
                runner=task.runner,
                home=_home(fork) if task.runner else None,
                cwd=task.cwd,
                env=task.env,
                timeout=task.timeout,
                owned=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except BaseException:
            attempt.fork = None
            raise
        attempt.run = process.run
        return process

    def _follow(self, process: Process) -> None:
        """Keeps the end of each stream, and ends the run once the caller no longer wants it."""
        attempt, kept = self._attempt, {STDOUT: bytearray(), STDERR: bytearray()}
        dropped, report_at, kill_at = dict.fromkeys(kept, 0), 0.0, float("inf")
        with process, selectors.DefaultSelector() as streams:
            assert process.stdout and process.stderr
            streams.register(process.stdout, selectors.EVENT_READ, STDOUT)
            streams.register(process.stderr, selectors.EVENT_READ, STDERR)
            while process.poll() is None or streams.get_map():
                if time.monotonic() >= report_at and not attempt.was_stopped:
                    if not (is_wanted := self._report(attempt)):
                        attempt.was_stopped, kill_at = True, time.monotonic() + _ENDING_SECONDS
                        attempt.reason = "it lost touch with the caller" if is_wanted is None else ""
                        process.terminate()
                    report_at = time.monotonic() + _REPORT_SECONDS
                if time.monotonic() >= kill_at:
                    process.kill()
                for stream, _ in streams.select(_REPORT_SECONDS if streams.get_map() else 0.01):
                    if not (chunk := os.read(stream.fd, 1 << 16)):
                        streams.unregister(stream.fd)
                    (text := kept[stream.data]).extend(chunk)
                    dropped[stream.data] += (excess := max(len(text) - MAX_OUTPUT, 0))
                    del text[:excess]
        attempt.files = {name: bytes(text) for name, text in kept.items()}
        attempt.messages += [
            f"the first {count:,} bytes of {name} are left out" for name, count in dropped.items() if count
        ]
        said = (line for line in process.messages if line != process._explanation)
        attempt.messages += [line for line in said if not line.startswith(_ABOUT_THE_FORK)]

    def _gather(self, fork: Fork, process: Process) -> None:
        """Any reason makes the attempt a lost one."""
        attempt = self._attempt
        if any(receipt._listed.metadata.term == "ledger" for receipt in process.denied):
            attempt.reason = "it lost the ledger, and calls were refused"
        if not attempt.reason:
            try:
                if log := self._ledger.retrying(lambda: _bundle(process.run)):
                    attempt.files[LOG] = log
                else:
                    attempt.messages.append(
                        f"its log is over {MAX_LOG >> 30} GiB; run 'chioctl verify --run {process.run}' on its node"
                    )
            except (ChioError, OSError, _Stopped) as error:
                attempt.reason = f"it left no whole log: {str(error) or 'the ledger is away'}"
        if attempt.reason:
            _discard(fork)
            return
        attempt.outcome, attempt.reason = "ran", process._explanation or ""
        try:
            attempt.files[DIFF] = _patch(fork)
            _discard(fork)
        except (ChioError, OSError) as error:
            attempt.messages.append(f"the work stays in fork {fork.id} on {attempt.machine}: {error}")


def _home(fork: Fork) -> str:
    """In a runner's usual kept home, one attempt could leave something for the next."""
    return f"task-{fork.id}"


def _discard(fork: Fork) -> None:
    fork.discard()
    with suppress(InputError):  # there is none
        fork.computer.remove_home(_home(fork))


def _bundle(run: str) -> bytes | None:
    """None if it is too large."""
    exported = exporting.export([run], None, False, True, lambda *_: None)
    path = pathlib.Path(exported.path)
    try:
        if any(run in each for each in exported.not_whole):
            raise ChioError("its supervisor was killed")
        return path.read_bytes() if path.stat().st_size <= MAX_LOG else None
    finally:
        path.unlink()


def _patch(fork: Fork) -> bytes:
    patch = bytearray()
    for piece in fork_commands.stream_diff(fork._state, fork.id):
        patch += piece
        if len(patch) > MAX_DIFF:
            raise ChioError(f"its patch is over {MAX_DIFF >> 20} MiB", f"run 'chioctl diff {fork.id}' there")
    return bytes(patch)
