"""The supervisor's loop: serve the worker's calls, pass signals on, and end the run when a limit says so."""

import errno
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from chio_sandbox.brokers.files.disk_reserve import DISK_RESERVE
from chio_sandbox.confine import events
from chio_sandbox.confine.launch import SESSION, Limits
from chio_sandbox.confine.streams import StreamPlan
from chio_sandbox.errors import ChioError
from chio_sandbox.supervisor.control import ControlServer
from chio_sandbox.supervisor.gateways import Gateways
from chio_sandbox.supervisor.live_socket import CATCH_UP
from chio_sandbox.supervisor.outcome import ENDING_OF, KILLED, STATUS_OF, Ending, Outcome
from chio_sandbox.supervisor.programs import UNRECORDED, Programs
from chio_sandbox.supervisor.session import Authority
from chio_sandbox.supervisor.stdio.relay import Relay

if TYPE_CHECKING:
    from chio_sandbox.confine.backend import Confinement, FileServer
    from chio_sandbox.supervisor.joining import Joining

_TICK_SECONDS = 0.05
_IDLE_TICK_SECONDS = 0.4
_LOCK_RETRY_SECONDS = 0.005
_MAX_WAITING_RECEIPT_BYTES = 4096
_SECONDS_TO_DIE = 2
_SECONDS_FOR_A_READER = 2
_SECONDS_FOR_THE_DATABASE = 1  # once the worker has gone
_ENDING = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)
PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
_ABOUT_THE_TERMINAL = (signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)


class Watch:
    def __init__(
        self,
        sandbox: "Confinement",
        authority: Authority,
        limits: Limits,
        streams: StreamPlan,
        outcome: Outcome,
        signals: int,
        gateways: Gateways,
        control: ControlServer,
    ) -> None:
        self.relay: Relay | None = None
        self.cache_changes: dict[str, int] = {}  # for each build cache, the directory that takes the run's changes
        self.is_writing_fixed = False
        self.on_tick: Callable[[], None] = lambda: None
        self._joining: Joining | None = None
        self._files: FileServer | None = None  # while it serves
        self._is_session = authority.plan.spec.command == SESSION
        self._signals = signals
        self._gateways = gateways
        self._relayed: list[tuple[str, int]] = []
        self._control = control
        self._passed_on: set[int] = set()
        self._sandbox = sandbox
        self._authority = authority
        self._programs = Programs(sandbox, authority, outcome.notes)
        self._limits = limits
        self._streams = streams
        self._outcome = outcome
        self._deadline = time.monotonic() + limits.timeout if limits.timeout else None
        self._give_up_at: float | None = None
        self._activity = (0, 0)  # receipts and output, at the last look at the disks
        self._until_gone = ExitStack()
        self._poller = select.poll()
        self._readers: dict[int, Callable[[], None]] = {}
        self._deciding = threading.Lock()  # acquired, and never released, by whatever first ends the run

    def also_read(self, fd: int, read: Callable[[], None]) -> None:
        self._readers[fd] = partial(self._guarded, read)
        self._poller.register(fd, select.POLLIN)

    def stop_reading(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poller.unregister(fd)

    def take_callers(self, listener: socket.socket, answer: Callable[[socket.socket], None] | None) -> None:
        """A connection to the live socket brings a command, news of a revocation, or a JSON request for `answer`."""

        def accept() -> None:
            with suppress(OSError):
                connection = listener.accept()[0]
                self.also_read(connection.fileno(), partial(sort, connection))

        def sort(connection: socket.socket) -> None:
            self.stop_reading(connection.fileno())
            if (first := connection.recv(1, socket.MSG_PEEK)) == CATCH_UP:
                self._catch_up()
                if self._deciding.locked():
                    self._until_gone.enter_context(connection)
                else:
                    connection.close()
            elif first != b"{":
                from chio_sandbox.supervisor.joining import Joining

                self._joining = self._joining or Joining(self._sandbox, self._authority, self)
                self._joining.take(connection)
            elif answer:
                answer(connection)

        self.also_read(listener.fileno(), accept)

    def until_gone(self, files: "FileServer") -> None:
        # A thread keeps the time-out, since one request, such as the rename of a huge directory, can take long.
        timer = threading.Timer(self._limits.timeout or 0, self._end, ["timeout"])
        if self._limits.timeout:
            timer.start()
        self._authority.store.limit_call_waits(_TICK_SECONDS)
        DISK_RESERVE.keep(self._authority.store.directory.path, self._unasked_places(), self._limits.reserve)
        self._files = files
        try:
            with self._until_gone:
                self._serve_until_gone(files)
        finally:
            self._files = None
            self._authority.store.limit_waits(_SECONDS_FOR_THE_DATABASE)
            self._outcome.full_disk = DISK_RESERVE.met_at
            timer.cancel()
            if self._limits.timeout:
                timer.join()

    def _unasked_places(self) -> list[str | int]:
        """Where the run uses disk space without its own file broker: redirected output, and sub-workers' writes."""
        places: list[str | int] = [fd for fd in (1, 2) if os.path.isfile(fd)]
        if any(permit.is_delegable for permit in self._authority.kernel.judge.scope.permits):
            plan = self._authority.plan
            writable = (plan.view.holder_of(path) for path, ops in plan.spec.grant.items() if "write" in ops)
            places += {resource.host for resource in writable if resource}
        return places

    def _serve_until_gone(self, files: "FileServer") -> None:
        """Serves to the very end, since a dying process may still have pages to write back."""
        readers, gone = self._readers, self._sandbox.gone
        readers |= {fd: partial(self._serve, fd, read) for fd, read in files.readers.items()}
        readers[self._signals] = self._take_signals
        readers[self._sandbox.fileno()] = partial(self._guarded, partial(self._take_event, files))
        for fd in (*readers, gone):
            self._poller.register(fd, select.POLLIN)
        next_tick = busy_at = time.monotonic()
        while True:
            ready = self._poller.poll(1000 * (_LOCK_RETRY_SECONDS if files.has_waiters else self._pause(busy_at)))
            busy_at = time.monotonic() if ready else busy_at
            if {fd for fd, _ in ready} - {files.host_events} == {gone}:
                break
            if not ready:  # a withdrawn request may have left receipts unsigned
                self._guarded(self._authority.recorder.sign_all)
            for fd, read in [(fd, readers[fd]) for fd, _ in ready if fd in readers]:
                if readers.get(fd) is read:  # an earlier reader may have closed it, and another reused its number
                    read()
            if files.has_waiters:
                files.retry()
            if (now := time.monotonic()) >= next_tick:
                if self._give_up_at and now > self._give_up_at:
                    break
                self._guarded(self._authority.keep_up)
                self._check_limits()
                self._guarded(self.on_tick)
                self._guarded(files.tick)
                if self._joining:
                    self._guarded(self._joining.tick)
                if self.relay:  # no signal tells a running job that it has come to the foreground
                    self.relay.claim_terminal()
                next_tick = now + _TICK_SECONDS
        self._check_memory(was_killed=True)
        self._end("failure", "the sandbox's first process was killed from outside")

    def _pause(self, busy_at: float) -> float:
        """A machine may hold hundreds of idle sessions. Each call is still judged by the latest revocations."""
        is_idle = self._is_session and not (self._joining and self._joining.live) and time.monotonic() - busy_at > 1
        return _IDLE_TICK_SECONDS if is_idle else _TICK_SECONDS

    def drain(self) -> None:
        """Deliver the last output. A reader that has stalled can't outlast the time-out or a signal to end."""
        relay, outcome = self.relay, self._outcome
        if relay is None:
            return
        was_cut_short = outcome.ended_by != "exit" and (
            outcome.ended_by != "signal" or outcome.status - 128 in self._passed_on
        )
        progress, moved_at = relay.progress, time.monotonic()

        def keep_waiting() -> bool:
            nonlocal progress, moved_at
            now = time.monotonic()
            if relay.progress != progress:
                progress, moved_at = relay.progress, now
            for number in self._caught():
                if number == signal.SIGTSTP:  # a shell waits until all of a pipeline has stopped
                    self._suspend()
                elif number in _ENDING:
                    if not was_cut_short:
                        outcome.ended_by, outcome.status = "signal", 128 + number
                    return False
            if now - moved_at < _SECONDS_FOR_A_READER:
                return True
            if not was_cut_short and self._deadline and now >= self._deadline:
                outcome.ended_by, outcome.status = "timeout", STATUS_OF["timeout"]
                return False
            return not was_cut_short

        relay.finish(keep_waiting)
        outcome.kept_clipboard = relay.kept_clipboard
        outcome.clues.output_tails = list(relay.output_tails.values())
        if relay.failure:
            outcome.fail(f"some of the command's output was lost ({relay.failure.strerror}); check where it goes")

    def _serve(self, fd: int, read: Callable[[], None]) -> None:
        try:
            self._guarded(read)
        except EOFError:
            self._poller.unregister(fd)

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
            self.check_log()
        except EOFError:
            raise
        except ChioError as error:
            self._end("failure", str(error))
        except Exception as error:
            self._end("failure", f"the file broker failed ({error!r}); please report this")

    def _take_event(self, files: "FileServer") -> None:
        match event := self._sandbox.next_event():
            case events.RelayedSocket(fds=(listener,)):
                self._relayed.append(("socket", listener))
            case events.BrokerSockets(names, fds=fds):
                listeners = [*zip(names, fds, strict=True), *self._relayed]
                self._guarded(lambda: self._gateways.serve(listeners, self._authority, files.await_freshness))
            case events.ControlSocket(fds=(listener,)):
                os.set_blocking(listener, False)
                self._readers[listener] = partial(self._control.accept, socket.socket(fileno=listener))
                self._poller.register(listener, select.POLLIN)
            case events.CacheChanges(path, fds=(changes,)):
                self.cache_changes[os.fsdecode(path)] = changes
            case events.StreamEnds(names, fds=fds):
                self.relay = Relay(self._streams, dict(zip(names, fds, strict=True)), files.await_freshness)
            case events.Stopped() if self._streams.is_interactive:  # otherwise the worker can't stop us
                self._suspend()
            case events.Starting():
                self._guarded(partial(self._programs.decide, event))
            case events.CommandEnded() if self._joining:
                self._guarded(partial(self._joining.note_ended, event))
            case events.StartsUnseen():
                self._outcome.notes.append(UNRECORDED)
            case events.WritingFixed():
                self.is_writing_fixed = True
            case events.NestingRefused(program):
                self._outcome.clues.note_nesting(program)
            case events.LimitMet(limit, pids):
                self._outcome.met.add(limit)
                self._outcome.pids = pids
            case events.LimitExceeded(exceeded):
                self._outcome.met.add(exceeded)
                self._end("memory" if exceeded == "shortage" else exceeded)
            case events.SetupFailed(reason):
                self._end("failure", reason)
            case events.NoStart(code):
                self._end("no_start", os.strerror(code))
            case events.NoExec(code) | events.Exited(code):
                self._take_result(code, has_run=isinstance(event, events.Exited))

    def _take_result(self, code: int, has_run: bool) -> None:
        outcome = self._outcome
        if code:
            self._check_memory(was_killed=code in (-signal.SIGKILL, KILLED), has_failed=True)
        self._check_limits()
        if not self._deciding.acquire(blocking=False):
            return
        if not has_run:
            outcome.ended_by, outcome.detail = "no_exec", os.strerror(code)
            outcome.status = 127 if code == errno.ENOENT else 126
        else:
            outcome.ended_by, outcome.status = ("exit", code) if code >= 0 else ("signal", 128 - code)
        self._give_up_at = time.monotonic() + 10 * _SECONDS_TO_DIE

    def _caught(self) -> bytes:
        with suppress(BlockingIOError):
            return os.read(self._signals, 64)
        return b""

    def _take_signals(self) -> None:
        for number in self._caught():
            if number in PASSED_ON:
                self._passed_on.add(number)
                self._sandbox.send_signal(number)
            elif number == signal.SIGTSTP:
                self._suspend()
            elif number == signal.SIGCONT:  # the command may have stopped itself
                self._sandbox.send_signal(number)
            elif self.relay:
                self.relay.copy_size()

    def _suspend(self) -> None:
        self._sandbox.send_signal(signal.SIGSTOP)
        if self.relay:
            self.relay.release_terminal()
        # SIGTSTP, not SIGSTOP: where no shell could ever continue us, Linux ignores it.
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        if self.relay and self.relay.saw_suspend_key:  # Ctrl-Z would have stopped our whole process group
            self.relay.saw_suspend_key = False
            os.killpg(0, signal.SIGTSTP)
        else:
            signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, handler)
        if self.relay:
            self.relay.claim_terminal()
        self._guarded(self._catch_up)  # a grant may have been revoked meanwhile
        self._sandbox.send_signal(signal.SIGCONT)

    def _catch_up(self) -> None:
        if self._files:
            self._authority.keep_up()
            self._files.tick()
            self._check_limits()

    def _check_limits(self) -> None:
        self._check_memory()
        self._guarded(self.check_log)
        kernel = self._authority.kernel
        if kernel.why_ended() and (ended := kernel.judge.ended) and ended.term in ENDING_OF:
            self._end(ENDING_OF[ended.term], ended.reason)
        if self._gateways.failure:
            self._end("failure", self._gateways.failure)

    def check_log(self) -> None:
        """Check the refusal, log and disk limits. Runs after every receipt, as a worker can add megabytes per tick."""
        authority, limits = self._authority, self._limits
        if self._outcome.tally.refused >= limits.refusals:
            self._end("refusals")
        elif authority.stored_bytes + len(authority.recorder.waiting) * _MAX_WAITING_RECEIPT_BYTES >= limits.log:
            authority.recorder.sign_all()
            if authority.stored_bytes >= limits.log:
                self._end("log")
        activity = authority.kernel.receipts, self.relay.progress if self.relay else 0
        if activity != self._activity:  # a run that adds nothing is not to blame for a full disk
            self._activity = activity
            if DISK_RESERVE.is_spent():
                self._end("disk")

    def _check_memory(self, was_killed: bool = False, has_failed: bool = False) -> None:
        """End the run after an OOM kill. Without our own cgroup it may be another program's, so require a SIGKILL."""
        sandbox = self._sandbox
        if not (sandbox.has_cgroup or was_killed or has_failed) or self._deciding.locked():
            return
        if (cause := sandbox.oom_kill()) == "shortage":
            self._outcome.met.add("shortage")
        if cause and (sandbox.has_cgroup or was_killed):
            self._end("memory")

    def _end(self, why: Ending, detail: str = "") -> None:
        """Refuse, then kill. Refusing alone would leave cached pages and mappings readable."""
        outcome = self._outcome
        if self._deciding.acquire(blocking=False):
            outcome.ended_by, outcome.status, outcome.detail = why, STATUS_OF[why], detail
            outcome.tally.is_closed = True
            self._authority.kernel.end("the run is being ended")
            self._sandbox.kill()
            self._gateways.cut()
            self._give_up_at = time.monotonic() + _SECONDS_TO_DIE


@contextmanager
def signals_as_bytes() -> Iterator[int]:
    """Yield a pipe that gets one byte per signal. Signals that the caller ignores, as nohup does, stay ignored."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    caught = [number for number in (*PASSED_ON, *_ABOUT_THE_TERMINAL) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda *_: None) for number in caught}
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    try:
        yield reader
    finally:
        signal.set_wakeup_fd(-1)
        for number, handler in before.items():
            signal.signal(number, handler)
        os.close(reader)
        os.close(writer)
