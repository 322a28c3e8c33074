"""`run_tasks`, on the caller's side. Nothing here imports Ray."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from typing import Any

from chio_sandbox.api.arguments import Path
from chio_sandbox.api.computer import _as_setting
from chio_sandbox.api.grant import Grant
from chio_sandbox.api.typecheck import checking
from chio_sandbox.config import config_file
from chio_sandbox.config.toml_reading import document_in
from chio_sandbox.errors import AuthorityError, ChioError, InputError, StateError
from chio_sandbox.linux import own_python
from chio_sandbox.policy.workspace import supervisor_variables
from chio_sandbox.store.state_dir import StateDir, home_dir
from chio_sandbox.tasks.keeping import ResultsDir
from chio_sandbox.tasks.local_ray import LOCAL
from chio_sandbox.tasks.messages import GIVE_UP, STOP, Batch, Finished
from chio_sandbox.tasks.progress import TaskProgress
from chio_sandbox.tasks.result import Status, TaskResult
from chio_sandbox.tasks.task import Task

_GRANT_SECONDS = 1
_CLOSING_SECONDS = 30


class TasksInterrupted(KeyboardInterrupt):
    """Ctrl-C, raised once every task has a result."""

    def __init__(self, results: list[TaskResult]) -> None:
        super().__init__(f"the results are in {results[0].directory.parent}")
        self.results = results


@checking
def run_tasks(
    tasks: Iterable[Task],
    *,
    grant: Grant,
    config: Path | Mapping[str, Any] | None = None,
    out: Path | None = None,
    address: str | None = None,
    cpus: int | float = 1,
    attempts: int = 3,
    progress: bool = True,
) -> list[TaskResult]:
    """Run each task in a new fork, under one fleet grant. Returns a result for each, in the tasks' order.

    It uses the Ray at `address`, else the one that this program is connected to, else $RAY_ADDRESS, else a private one.
    Results are also kept in the new directory `out` as they arrive. `cpus` is each task's share of a node.
    """
    tasks = list(tasks)
    if not find_spec("ray"):
        raise InputError("running tasks needs Ray", "install chio-sandbox[ray]")
    if not 0.01 <= cpus <= 1024 or (cpus > 1 and cpus % 1):
        raise InputError(f"cpus: {cpus} is not usable", "give a fraction from 0.01 to 1, or a whole number")
    if attempts < 1:
        raise InputError(f"attempts: {attempts} is too few", "give 1 or more")
    if not grant.is_fleet:
        raise InputError(f"grant {grant.id} holds in one project only", "issue one with 'chioctl grant --fleet'")
    if grant.status != "live":
        raise AuthorityError(f"grant {grant.id} is {grant.status}", "issue another with 'chioctl grant --fleet'")
    if not tasks:
        return []
    name = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(4).hex()}"
    batch = Batch(name, grant.id, grant.is_shared, _settings(config), cpus, attempts)
    kept = ResultsDir(out, batch, grant, tasks)
    return _Mapping(batch, grant, tasks, kept, TaskProgress(len(tasks), progress)).run(address)


class _Mapping:
    """The work is done in a thread, so that Ctrl-C can't land between a result's arrival and its keeping."""

    def __init__(self, batch: Batch, grant: Grant, tasks: list[Task], kept: ResultsDir, progress: TaskProgress) -> None:
        self._batch, self._grant, self._tasks, self._kept, self._progress = batch, grant, tasks, kept, progress
        self._results: dict[int, TaskResult] = {}
        self._interrupts = 0
        self._stopped_as: Status | None = None

    def run(self, address: str | None) -> list[TaskResult]:
        ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                self._work(address)
                ended.put(None)
            except BaseException as error:
                ended.put(error)

        threading.Thread(target=work, daemon=True).start()
        while True:
            try:
                failure = ended.get()
                break
            except KeyboardInterrupt:
                self._interrupts += 1
        if failure:
            raise failure
        results = [self._results[number] for number in range(len(self._tasks))]
        if self._interrupts:
            raise TasksInterrupted(results)
        return results

    def _work(self, address: str | None) -> None:
        with _driver(address, self._grant._state) as driver:
            failure = self._receive(driver)
        if failure and not self._results and not self._stopped_as:
            raise failure
        for number in sorted(set(range(len(self._tasks))) - self._results.keys()):
            self._take(Finished(number, [], False), failure or ChioError("Ray did not answer"))
        self._kept.summarise(sorted(self._results.values(), key=lambda result: result.number))
        self._progress.finish(self._kept.path)

    def _receive(self, driver: Connection) -> ChioError | None:
        check_at, leave_at, passed_on = time.monotonic() + _GRANT_SECONDS, float("inf"), 0
        try:
            with suppress(ConnectionError):  # it may have left an error to read
                driver.send((self._batch, self._tasks))
            while len(self._results) < len(self._tasks) and time.monotonic() < leave_at:
                if self._interrupts > passed_on:
                    passed_on = self._interrupts
                    self._progress.say("stopping; press Ctrl-C again not to wait for the tasks that are running")
                    self._stopped_as = self._stopped_as or "cancelled"
                    driver.send(STOP if passed_on == 1 else GIVE_UP)
                    leave_at = leave_at if passed_on == 1 else min(leave_at, time.monotonic() + _CLOSING_SECONDS)
                if not self._stopped_as and time.monotonic() >= check_at:
                    self._stop_if_grant_ended(driver)
                    check_at = time.monotonic() + _GRANT_SECONDS
                if driver.poll(0.1):
                    message = driver.recv()
                    if isinstance(message, ChioError):
                        return message
                    self._progress.say(message) if isinstance(message, str) else self._take(message)
        except (EOFError, ConnectionError):
            return ChioError("the connection to Ray was lost", "check the cluster with 'ray status'")
        return None

    def _stop_if_grant_ended(self, driver: Connection) -> None:
        """The nodes end their runs by themselves. This spares them the tasks that have yet to begin."""
        with suppress(StateError):
            if (status := self._grant.status) != "live":
                self._stopped_as = "revoked" if status == "revoked" else "expired"
                self._progress.say(f"the grant is {status}, so no further task begins")
                driver.send(STOP)

    def _take(self, finished: Finished, failure: ChioError | None = None) -> None:
        result = self._kept.keep(finished, self._stopped_as if finished.was_stopped else None, failure)
        self._results[finished.number] = result
        self._progress.note(result)


@contextmanager
def _driver(address: str | None, state: StateDir) -> Iterator[Connection]:
    """The other end of the connection is `dispatching.serve`."""
    ours, theirs = Pipe()
    if address is None and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        from chio_sandbox.tasks.dispatching import serve

        thread = threading.Thread(target=serve, args=(theirs,), daemon=True)
        thread.start()
        try:
            yield ours
        finally:
            with ours, suppress(OSError):
                ours.send(GIVE_UP)
                thread.join(_CLOSING_SECONDS)
        return
    address = address or os.environ.get("RAY_ADDRESS") or LOCAL
    with theirs:
        process = subprocess.Popen(
            [*own_python.command("chio_sandbox.tasks.connecting"), str(theirs.fileno()), address],
            env=supervisor_variables(state),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    try:
        yield ours
    finally:
        ours.close()
        process.wait()


def _settings(config: Path | Mapping[str, Any] | None) -> tuple[dict[str, Any], str] | None:
    """Checked here, and sent with each task, so that the nodes need no copy."""
    if config is None:
        return None
    if isinstance(config, Mapping):
        name, base, document = "config", os.getcwd(), json.loads(json.dumps(config, default=_as_setting))
    else:
        name = os.path.abspath(os.path.expanduser(config))
        base, document = os.path.dirname(name), document_in(config_file.read_bytes(name), name)
    config_file.from_document(document, name, base, home_dir(os.environ))
    return document, base
