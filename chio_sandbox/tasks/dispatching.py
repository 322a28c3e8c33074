"""Handing tasks to Ray, which decides where and when they run, and handing in again those that came to nothing."""

import itertools
import pickle
import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from chio_sandbox import __version__
from chio_sandbox.errors import ChioError
from chio_sandbox.tasks import checkouts
from chio_sandbox.tasks.messages import GIVE_UP, STOP, Assignment, Attempt, Batch, Finished
from chio_sandbox.tasks.roll import Roll
from chio_sandbox.tasks.task import Task

_ANSWER_SECONDS = 120
_STOPPING_SECONDS = 60
_SECONDS_WITHOUT_NODES = 600  # an autoscaler may be starting one
_MAX_FALSE_STARTS = 10
_SPARE_PENDING = 4


def serve(caller: Connection) -> None:
    """Takes a batch and its tasks. Sends notices and a `Finished` for each task, or else an error."""
    with caller, suppress(EOFError, ConnectionError):
        try:
            _Dispatcher(caller, *caller.recv()).run()
        except ChioError as error:
            caller.send(error)
        except RayError as error:
            caller.send(ChioError(f"Ray failed: {_in_brief(error)}", "check the cluster with 'ray status'"))


class _Dispatcher:
    def __init__(self, caller: Connection, batch: Batch, tasks: list[Task]) -> None:
        self._caller, self._batch, self._tasks = caller, batch, tasks
        self._events: queue.SimpleQueue[str | tuple[int, str]] = queue.SimpleQueue()
        self._unsent, self._slots = deque(range(len(tasks))), 0.0
        self._pending: dict[int, tuple[str, Any]] = {}  # by task, its present attempt's key and reference
        self._attempts: dict[int, list[Attempt]] = defaultdict(list)
        self._shunned: dict[int, set[str]] = {}  # by task, the nodes that turned it down
        self._used, self._nodes, self._last_gone = set[str](), set[str](), set[str]()
        self._serials = itertools.count(1)
        self._stop_by: float | None = None
        self._had_nodes_at, self._has_warned = time.monotonic(), False
        self._on_node = ray.remote(num_cpus=batch.cpus, max_retries=0)(_portable())
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._roll: Any = ray.remote(Roll).options(num_cpus=0, scheduling_strategy=here).remote()

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        _answer(self._roll.strike_off.remote([]))  # so that no task waits for it to start
        try:
            check_at = 0.0
            while self._pending or self._unsent:
                if time.monotonic() >= check_at:
                    self._review_nodes()
                    check_at = time.monotonic() + 1
                # With a short queue at Ray, a task that is handed in again doesn't wait for all the others.
                while self._unsent and len(self._pending) < 2 * self._slots + _SPARE_PENDING:
                    self._submit(self._unsent.popleft())
                with suppress(queue.Empty):
                    self._take(self._events.get(timeout=1))
        finally:
            ray.kill(self._roll)  # which stops any attempt that is left
            self._remove_checkouts()

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._events.put(self._caller.recv())
        self._events.put(GIVE_UP)

    def _submit(self, number: int) -> None:
        key = f"{self._batch.id}/{number + 1}/{next(self._serials)}"
        avoided = ",".join(sorted(self._shunned.get(number, set()) | self._last_gone))
        placed = self._on_node.options(label_selector={"ray.io/node-id": f"!in({avoided})"} if avoided else None)
        reference = placed.remote(pickle.dumps(Assignment(self._batch, self._tasks[number], key)), self._roll)
        self._pending[number] = key, reference
        reference.future().add_done_callback(lambda _: self._events.put((number, key)))

    def _take(self, event: str | tuple[int, str]) -> None:
        if isinstance(event, str):
            self._stop_by = time.monotonic() + (_STOPPING_SECONDS if event == STOP else 0)
            waiting = [number for number, attempt in self._strike_off(self._pending, "") if attempt is None]
            for number in (*waiting, *self._unsent):
                self._finish(number)
            self._unsent.clear()
        elif self._pending.get(event[0], [None])[0] == event[1]:
            self._collect(*event)

    def _collect(self, number: int, key: str) -> None:
        try:
            node, answer = _answer(self._pending[number][1])
        except RayError as error:
            reason = f"its node or Ray's worker was lost ({_in_brief(error)})"
            ((_, attempt),) = self._strike_off([number], reason)
            self._note(number, attempt or Attempt(key, reason=reason))
        else:
            attempt = Attempt(key, "unfit", answer, f"node {node[:8]}") if isinstance(answer, str) else answer
            self._used.add(node)
            if attempt.outcome in ("unfit", "refused"):
                self._shunned.setdefault(number, set()).add(node)
            self._note(number, attempt)

    def _note(self, number: int, attempt: Attempt) -> None:
        (attempts := self._attempts[number]).append(attempt)
        failures = [each for each in attempts if each.outcome != "unfit"]
        counted = sum(bool(each.fork) or each.outcome == "refused" for each in failures)
        is_used_up = counted >= self._batch.attempts or len(failures) - counted >= _MAX_FALSE_STARTS
        if attempt.outcome == "ran" or is_used_up or self._stop_by is not None:
            self._finish(number)
        else:
            if attempt.outcome == "lost" and attempt.fork:
                self._caller.send(f"task {number + 1} is run again, since on {attempt.machine} {attempt.reason}")
            self._submit(number)

    def _review_nodes(self) -> None:
        """Ray waits for ever on a task that no node can take, and for minutes on a node that fell silent."""
        now, cpus = time.monotonic(), self._batch.cpus
        slots = {node["NodeID"]: node["Resources"].get("CPU", 0) // cpus for node in ray.nodes() if node["Alive"]}
        nodes = {node for node, count in slots.items() if count}
        gone, self._nodes, self._slots = self._nodes - nodes, nodes, sum(slots.values())
        if self._stop_by is not None and now >= self._stop_by:
            self._take_back("it had not answered when the batch was stopped", ())
        elif gone:
            self._last_gone = gone  # naming them also puts tasks in a new queue, and not behind the stuck ones
            self._take_back("its node was lost", nodes)
        shunned_by_all = [number for number, shunned in self._shunned.items() if nodes and nodes <= shunned]
        for number in shunned_by_all:
            self._finish(number)
        if nodes:
            self._had_nodes_at, self._has_warned = now, False
        elif now - self._had_nodes_at > _SECONDS_WITHOUT_NODES:
            raise ChioError(f"no node had the CPUs for a task ({cpus:g})", "start one, or ask for fewer")
        elif not self._has_warned:
            self._caller.send(f"no node has the CPUs for a task ({cpus:g}); waiting ten minutes for one")
            self._has_warned = True

    def _take_back(self, reason: str, but_on: Collection[str]) -> None:
        for number, attempt in self._strike_off(self._pending, reason, but_on):
            ray.cancel(self._pending[number][1])
            if attempt:
                self._note(number, attempt)
            else:
                self._submit(number)

    def _strike_off(
        self, numbers: Iterable[int], reason: str, but_on: Collection[str] = ()
    ) -> list[tuple[int, Attempt | None]]:
        """Each with its attempt, as a lost one, or None if that has not begun and now never will."""
        by_key = {self._pending[number][0]: number for number in numbers}
        reports = _answer(self._roll.strike_off.remote(list(by_key), but_on))
        return [
            (by_key[key], report and replace(pickle.loads(report), outcome="lost", reason=reason))
            for key, report in reports.items()
        ]

    def _finish(self, number: int) -> None:
        if pending := self._pending.pop(number, None):
            ray.cancel(pending[1])  # if it is still in Ray's queue
        self._shunned.pop(number, None)
        self._caller.send(Finished(number, self._attempts.pop(number, []), self._stop_by is not None))

    def _remove_checkouts(self) -> None:
        if any(checkouts.is_url(task.project) for task in self._tasks):
            remove = ray.remote(num_cpus=0, max_retries=0)(checkouts.remove)
            places = (NodeAffinitySchedulingStrategy(node, soft=False) for node in self._used & self._nodes)
            removals = [remove.options(scheduling_strategy=place).remote(self._batch.id) for place in places]
            for removal in removals:
                ray.wait([removal], timeout=_STOPPING_SECONDS)


def _portable() -> Callable[[bytes, Any], tuple[str, Attempt | str]]:
    """An inner function is sent whole, so it can answer even from a node that lacks this package."""
    version, patience = __version__, _ANSWER_SECONDS

    def chio_task(assignment: bytes, roll: Any) -> tuple[str, Attempt | str]:
        def report(attempt: Attempt) -> bool | None:
            with suppress(RayError):
                return bool(ray.get(roll.report.remote(attempt.key, node, pickle.dumps(attempt)), timeout=patience))
            return None

        node = ray.get_runtime_context().get_node_id()
        with suppress(ImportError):
            from chio_sandbox import __version__ as installed
            from chio_sandbox.tasks.attempting import carry_out

            if installed == version:
                return node, carry_out(pickle.loads(assignment), report)
        return node, f"it lacks chio-sandbox {version}; install that beside its Ray"

    return chio_task


def _answer(reference: Any) -> Any:
    return ray.get(reference, timeout=_ANSWER_SECONDS)


def _in_brief(error: RayError) -> str:
    """Ray's own errors come with pages of advice, so they are only named."""
    cause = getattr(error, "cause", None)
    return f"{type(cause).__name__}: {cause}"[:500] if cause else type(error).__name__
