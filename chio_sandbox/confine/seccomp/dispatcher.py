"""The supervisor's side of a parked call: take it, bring it to its handler, and answer it, at once or later."""

import errno
import os
import select
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from time import monotonic
from typing import TypeVar

from msgspec import Struct

from chio_sandbox.brokers.files.host import error
from chio_sandbox.brokers.files.pacing import Pacer
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine.seccomp import calls
from chio_sandbox.confine.seccomp.caller import Thread
from chio_sandbox.confine.seccomp.file_calls import Latest
from chio_sandbox.confine.seccomp.interfaces import Answer, CallFamily, Give, Handler, Wait
from chio_sandbox.kernel.calls import Refused, Undecided
from chio_sandbox.linux import notifications, seccomp

_Result = TypeVar("_Result")

_BURST_SECONDS = 0.005  # how long signals and messages can be kept waiting
_REPEATS = 3  # of a call whose path the host has changed meanwhile
_MAX_KNOWN_THREADS = 64


class _Waiting(Struct, eq=False):
    """A call that is answered later."""

    reason: Wait | Undecided
    again: Callable[[], None]
    is_cancelled: bool = False
    outcome: int | BaseException = 0  # of a Wait's work


class Dispatcher:
    """An error from any method must end the run."""

    host_events = -1  # nothing is cached, so the host's edits need no watching

    def __init__(
        self,
        service: FileService,
        families: Iterable[CallFamily],
        after_receipt: Callable[[], None],
        before_call: Callable[[], None],
        follow_view: Callable[[], None],
        notes: list[str],
    ) -> None:
        self.follow_view, self.notes = follow_view, notes
        self._kernel, self._unsigned = service.kernel, service.unsigned
        self._after_receipt, self._before_call = after_receipt, before_call
        self._receipts = self._kernel.receipts
        self._handlers: dict[str, Handler] = {}
        for family in families:
            self.add(family)
        self._names = {seccomp.number(call): call for call in calls.PARKED | calls.PARKED_RARELY}
        self._row_of = cache(self._read_row)
        self._epoll = select.epoll()
        self.readers = {self._epoll.fileno(): self._serve}
        self._pacer = Pacer(self._look, self._unsigned)
        self._ready: list[tuple[int, int]] = []
        self._burst_ends = 0.0
        self._listeners: set[int] = set()
        self._others: dict[int, Callable[[], None]] = {}
        self._ticking: list[Callable[[], None]] = []
        self._is_pressing: Callable[[], bool] = lambda: False
        self._pressing: Callable[[], None] = lambda: None
        self._known = Latest[int, Thread](_MAX_KNOWN_THREADS, Thread.close)  # none of which is left waiting
        self._changing_hands: set[int] = set()
        self._waiting: dict[Thread, _Waiting] = {}
        self._worked: list[Thread] = []
        self._woken, self._waking = os.pipe()
        self.also_read(self._woken, self._finish_work)

    def add(self, family: CallFamily) -> None:
        self._handlers |= family.handlers

    def listen(self, listener: int) -> None:
        """The dispatcher closes it, once no process can use it."""
        notifications.hand_over_directly(listener)
        self._listeners.add(listener)
        self._epoll.register(listener, select.EPOLLIN)

    def also_read(self, fd: int, read: Callable[[], None]) -> None:
        """Until `read` raises EOFError."""
        self._others[fd] = read
        self._epoll.register(fd, select.EPOLLIN)

    def stop_reading(self, fd: int) -> None:
        del self._others[fd]
        self._epoll.unregister(fd)

    def each_tick(self, work: Callable[[], None]) -> None:
        self._ticking.append(work)

    def between_ticks(self, work: Callable[[], None], is_pressing: Callable[[], bool]) -> None:
        self._pressing, self._is_pressing = work, is_pressing

    @property
    def has_waiters(self) -> bool:
        """Linux keeps the locks, so all that waits here is work that can't be left until the next tick."""
        return self._is_pressing()

    def retry(self) -> None:
        self._pressing()

    def await_freshness(self) -> None:
        pass

    def tick(self) -> None:
        for work in self._ticking:
            work()
        for caller, waiting in list(self._waiting.items()):
            if isinstance(waiting.reason, Wait):
                if not waiting.is_cancelled and (caller.is_signalled() or not caller.is_waiting()):
                    waiting.is_cancelled = True
                    waiting.reason.cancel()
            elif caller.is_signalled() or not caller.is_waiting():
                del self._waiting[caller]
                self._kernel.abandon(waiting.reason.call)
                self._answer(caller, errno.EINTR)
            elif waiting.reason.is_ready():  # it starts over, so it is judged on the files as they are by now
                del self._waiting[caller]
                waiting.again()

    def attempt(self, handler: Callable[..., _Result], caller: Thread, arguments: Sequence[int]) -> _Result:
        """Raises the OSError that the call is to get, or Undecided."""
        repeats = _REPEATS
        while True:
            try:
                self._before_call()
                return handler(caller, *arguments)
            except Refused:
                raise error(errno.EACCES) from None
            except OverflowError:
                raise error(errno.EINVAL) from None
            except OSError as failure:
                if failure.errno != errno.ESTALE or not repeats:
                    raise
                repeats -= 1
            finally:
                while caller.held:
                    os.close(caller.held.pop())

    def forget_memory(self, thread: int, process: int) -> None:
        """That thread may be about to start a program. If it does, it takes over the number of its process."""
        if thread != process:
            self._changing_hands.add(process)
        for number in (thread, process):
            if known := self._known.pop(number, None):
                known.close()

    def close(self) -> None:
        """The pipe stays open while a thread of ours may still write to it."""
        for waiting in self._waiting.values():
            if isinstance(waiting.reason, Wait) and not waiting.is_cancelled:
                waiting.reason.cancel()
        for caller in (*self._waiting, *self._known.values()):
            caller.close()
        for fd in (*self._listeners, *(() if self._waiting else (self._woken, self._waking))):
            os.close(fd)
        self._epoll.close()

    def _serve(self) -> None:
        """Answer calls for as long as they follow each other closely, but for one burst at most."""
        self._ready, self._burst_ends = self._epoll.poll(0, 1), monotonic() + _BURST_SECONDS
        while True:
            for fd, events in self._ready:
                if fd not in self._listeners:
                    self._read_other(fd)
                elif events & select.EPOLLIN:
                    self._take(fd)
                elif events & select.EPOLLHUP:
                    self._drop(fd)
            if self._kernel.receipts != self._receipts:
                self._receipts = self._kernel.receipts
                self._unsigned.keep_bounded()
                self._after_receipt()
            if not self._pacer.await_request() or not self._ready:
                return

    def _look(self, milliseconds: int = 0) -> object:
        """One descriptor at a time, so that none is stale. Linux has them take turns."""
        if monotonic() > self._burst_ends:  # none is served now, and a look at all costs none its turn
            self._ready = []
            return self._epoll.poll(milliseconds / 1000)
        self._ready = self._epoll.poll(milliseconds / 1000, 1)
        return self._ready

    def _read_other(self, fd: int) -> None:
        try:
            self._others[fd]()
        except EOFError:
            self.stop_reading(fd)

    def _drop(self, listener: int) -> None:
        for caller in self._waiting:
            if caller.listener == listener:
                caller.listener = -1
        self._listeners.remove(listener)
        self._epoll.unregister(listener)
        os.close(listener)

    def _read_row(self, number: int) -> tuple[str, Handler, Callable[[bytes], Sequence[int]]]:
        row = calls.PARKED.get(call := self._names[number]) or calls.PARKED_RARELY[call]
        return call, self._handlers.get(row.split()[0], _unknown), calls.reader_of(row)

    def _take(self, listener: int) -> None:
        if not (call := notifications.take(listener)):
            return
        notification, thread, number, registers = call
        name, handler, read = self._row_of(number)
        if (caller := self._known.get(thread)) and caller.is_alive():
            caller.call, caller.listener, caller.notification = name, listener, notification
        else:
            self.forget_memory(thread, thread)
            try:
                caller = Thread(thread, name, listener, notification)
            except OSError as failure:
                notifications.answer(listener, notification, failure.errno or errno.EIO)
                return
            if thread not in self._changing_hands:
                self._known.keep(thread, caller)
        self._carry_out(handler, caller, read(registers))

    def _carry_out(self, handler: Handler, caller: Thread, arguments: Sequence[int]) -> None:
        try:
            answer = self.attempt(handler, caller, arguments)
            if isinstance(answer, int):
                if notifications.MAY_REPEAT and caller.call not in calls.REPEATABLE and caller.listener >= 0:
                    notifications.keep_from_repeating(caller.listener, caller.notification, self._woken)
            elif isinstance(answer, Give):
                answer = _give(caller, answer)
        except Undecided as undecided:
            self._leave(caller, _Waiting(undecided, partial(self._carry_out, handler, caller, arguments)))
        except OSError as failure:
            self._answer(caller, failure.errno or errno.EIO)
        except BaseException:
            self._answer(caller, errno.EIO)
            raise
        else:
            if isinstance(answer, int):
                self._answer(caller, 0, answer)
            elif isinstance(answer, Wait):
                self._start_work(caller, answer)
            else:
                self._answer(caller, 0)

    def _answer(self, caller: Thread, code: int, result: int | None = None) -> None:
        if caller.listener >= 0:
            notifications.answer(caller.listener, caller.notification, code, result)
        if self._known.get(caller.thread) is not caller:
            caller.close()

    def _leave(self, caller: Thread, waiting: _Waiting) -> None:
        self._waiting[caller] = waiting
        if self._known.get(caller.thread) is caller:
            del self._known[caller.thread]

    def _start_work(self, caller: Thread, wait: Wait) -> None:
        def finish(_: Thread) -> Answer:
            if isinstance(waiting.outcome, int):
                return wait.finish(waiting.outcome)
            raise error(errno.EINTR) if waiting.is_cancelled else waiting.outcome

        def work() -> None:
            try:
                waiting.outcome = wait.work()
            except BaseException as failure:
                waiting.outcome = failure
            self._worked.append(caller)
            os.write(self._waking, b".")

        self._leave(caller, waiting := _Waiting(wait, partial(self._carry_out, finish, caller, ())))
        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:  # the host has no thread to spare, so the caller must try again
            waiting.is_cancelled = True
            wait.cancel()
            work()

    def _finish_work(self) -> None:
        os.read(self._woken, 1)
        self._waiting.pop(self._worked.pop(0)).again()


def _give(caller: Thread, given: Give) -> int:
    """Ours is closed before the worker goes on, so its own close is the last."""
    try:
        return caller.add(given.fd, given.closes_on_exec)
    finally:
        os.close(given.fd)


def _unknown(*_: object) -> int:
    raise error(errno.ENOSYS)
