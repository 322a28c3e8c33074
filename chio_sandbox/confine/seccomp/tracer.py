"""Init traces every thread in the sandbox. So it knows them all, and Linux kills them when it ends.

It signals only a thread whose end it has yet to collect, so it never hits a process that has got an old id.
"""

import errno
import os
import resource
import select
import signal
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from chio_sandbox.confine.channel import Channel
from chio_sandbox.confine.messages import Paused, Resume, Swapped
from chio_sandbox.confine.seccomp import aims, detours
from chio_sandbox.confine.seccomp.calls import AIMED, PARKED, TRACED
from chio_sandbox.confine.seccomp.detours import Tracee
from chio_sandbox.confine.seccomp.heartbeat import HeartbeatMonitor
from chio_sandbox.linux import descriptors, seccomp, tracing

_SHARES_MEMORY_UNTIL_EXEC = 0x4100  # CLONE_VM and CLONE_VFORK


class Tracer:
    def __init__(
        self,
        channel: Channel,
        heartbeat: HeartbeatMonitor,
        most: int,
        on_full: Callable[[], None],
        before_start: Callable[[int], object],
    ) -> None:
        """`most` bounds the threads, with those that have ended and that no parent has waited for."""
        self._channel, self._most, self._on_full, self._before_start = channel, most, on_full, before_start
        self._parked = set(map(seccomp.number, PARKED))
        self._traced = {seccomp.number(name): name for name in (*TRACED, *AIMED)}
        self._tracees: dict[int, Tracee] = {}
        self._forking: set[int] = set()
        self._zombies: set[int] = set()
        self._heirs: dict[int, int] = {}  # the first thread's id, for each other that has tried to start a program
        self._usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._aims = aims.Aims(self._tracees, self._zombies)
        self.pids = self._aims.pids
        self._aiming = 0  # the thread whose call names another process; nothing else happens meanwhile
        self._heartbeat, self._is_holding = heartbeat, False
        self._stops: dict[int, int] = {}  # collected, and still to be served
        self._answers: deque[Resume] = deque()
        self._unsent: deque[Paused | Swapped] = deque()
        self._room = select.poll()
        self._room.register(channel.fileno(), select.POLLOUT)

    def seize(self, child: int) -> None:
        tracing.seize(child)
        self._adopt(child)

    def signal_all(self, number: int) -> None:
        if number in (signal.SIGSTOP, signal.SIGCONT):  # a worker's timer could undo a real SIGSTOP
            self._heartbeat.is_suspended = number == signal.SIGSTOP
        for pid in filter(tracing.is_ours, self.pids()) if number != signal.SIGSTOP else ():
            os.kill(pid, number)

    def end_all(self) -> None:
        """Our exit would kill them too, but would leave their remains to a container's pid 1, which may never reap."""
        self.signal_all(signal.SIGKILL)
        with suppress(ChildProcessError):
            while True:
                thread, status = os.waitpid(-1, tracing.ALL_THREADS)
                if os.WIFSTOPPED(status):
                    os.kill(thread, signal.SIGKILL)

    def take(self, answer: Resume) -> None:
        self._answers.append(answer)

    def _act_on(self, answer: Resume) -> None:
        words = descriptors.take(answer.fds[0]) or b"\0" if answer.fds else None  # Linux gives an empty list one word
        # A thread that asks stops no further. So such a stop is a new program's, which has taken over its id.
        if (tracee := self._tracees.get(answer.thread)) and tracee.is_asking and answer.thread not in self._stops:
            tracee.is_asking, tracee.answer, tracee.words = False, answer, words
            with suppress(ProcessLookupError):
                self._advance(tracee)

    def changes(self) -> Iterator[tuple[int, int]]:
        """Serve the threads that have stopped. Yields as `FirstProcess._changes` does."""
        self._hold_if_unwatched()
        # Linux reports no end of a first thread while its process has others.
        if not self._aiming or tracing.has_changed(self._aiming) or aims.ids_of_zombie(self._aiming):
            self._aiming = 0
            yield from self._collect()
            yield from () if self._is_holding else self._serve_all()
        # If we blocked here, the supervisor might block in sending its answers, and neither would ever read.
        while self._unsent and self._room.poll(0):
            self._channel.send(self._unsent.popleft())

    def _hold_if_unwatched(self) -> None:
        if not self._is_holding and self._heartbeat.has_lapsed():
            self._is_holding = True
            # A newborn starts in a stop, and a suspended thread comes to one before it goes on.
            for thread in (each.thread for each in self._tracees.values() if not each.is_suspended):
                with suppress(ProcessLookupError):
                    tracing.interrupt(thread)
        self._is_holding = self._is_holding and not self._heartbeat.lets_go()

    def _collect(self) -> Iterator[tuple[int, int]]:
        """All stops are collected before any thread goes on, or the newest threads could keep the others waiting."""
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | tracing.ALL_THREADS))[0]:
                thread, status = found
                self._forking.discard(thread)
                self._stops.pop(thread, None)
                if os.WIFSTOPPED(status):
                    self._stops[thread] = status
                elif self._has_reaped(self._forget(thread)):
                    yield thread, status

    def _serve_all(self) -> Iterator[tuple[int, int]]:
        while self._answers:  # they wait for an aim too, since a thread that starts a program frees its id
            self._act_on(self._answers.popleft())
        while self._stops and not self._aiming:
            status = self._stops.pop(thread := next(iter(self._stops)))
            with suppress(ProcessLookupError):  # it has been killed since
                if self._serve(self._adopt(thread), os.WSTOPSIG(status), status >> 16):
                    yield thread, status

    def _has_reaped(self, ended: Tracee | None) -> bool:
        """Whether we heard of that end as the parent, for whom alone Linux adds up what a child has used."""
        before, self._usage = self._usage, resource.getrusage(resource.RUSAGE_CHILDREN)
        if ended and ended.is_leader and self._usage == before:  # its parent hears next
            self._zombies.add(ended.thread)
        return self._usage != before

    def _forget(self, thread: int) -> Tracee | None:
        """If an heir is killed as its program starts, Linux reports no end under its old id."""
        self._heirs.pop(thread, None)
        for heir in [heir for heir, leader in self._heirs.items() if leader == thread]:
            self._forget(heir)
        return self._tracees.pop(thread, None)

    def _adopt(self, thread: int) -> Tracee:
        if thread not in self._tracees:
            self._tracees[thread] = Tracee(thread, tracing.is_thread_of(thread, thread))
        return self._tracees[thread]

    def _serve(self, tracee: Tracee, number: int, event: int) -> bool:
        """Returns whether its process has been suspended."""
        thread = tracee.thread
        tracee.is_suspended = event == tracing.STOP and number != signal.SIGTRAP
        if tracee.is_suspended:
            tracing.leave_stopped(thread)
            return True
        if event == tracing.EXEC:
            self._check_start(thread)
        elif event == tracing.SECCOMP and not tracee.detour:
            tracee.detour = self._detour_for(tracee, tracing.stop_of(thread))
            self._advance(tracee)
        elif event == tracing.SECCOMP or number == tracing.AT_A_CALL:
            self._advance(tracee)
        elif event:
            if event != tracing.STOP and tracing.is_ours(child := tracing.other_thread(thread)):
                tracee.child = self._adopt(child)
            tracing.resume(thread, 0, bool(tracee.detour))
        elif not tracee.detour and (call := tracing.interrupted_call(thread)) and call[1] in self._parked:
            tracee.detour = detours.finish_first(tracee, *call)
            self._advance(tracee, number)  # Linux queues a blocked signal again
        else:
            tracing.resume(thread, number, bool(tracee.detour))
        return False

    def _advance(self, tracee: Tracee, passed_on: int = 0) -> None:
        try:
            question = next(tracee.detour) if tracee.detour else None
        except StopIteration:
            question = tracee.detour = None
        if question:
            tracee.is_asking = True
            self._unsent.append(question)
        else:
            tracing.resume(tracee.thread, passed_on, bool(tracee.detour) or tracee.thread == self._aiming)

    def _detour_for(self, tracee: Tracee, stop: tracing.Stop) -> detours.Steps[None] | None:
        match name := self._traced.get(stop.value):
            case "chdir":
                return detours.change_directory(tracee, stop)
            case "accept" | "accept4":
                return detours.accept(tracee, stop)
            case "execve" | "execveat":
                for pid in () if tracee.is_leader else self.pids():
                    if tracing.is_thread_of(pid, tracee.thread):
                        self._heirs[tracee.thread] = pid
                self._before_start(tracee.thread)
                return detours.execute(tracee, stop)
            case None:  # a filter of the worker's own asks for a tracer of its own
                detours.refuse(tracee, errno.ENOSYS)
            case _ if name in AIMED:
                self._aim(tracee, self._aims.judge(tracee.thread, name, detours.unsigned(stop.arguments)))
            case _ if self._is_full():
                self._on_full()
                detours.refuse(tracee, errno.EAGAIN)
            case _:
                self._forking.add(tracee.thread)
                if name == "vfork" or (name == "clone" and not ~stop.arguments[0] & _SHARES_MEMORY_UNTIL_EXEC):
                    return detours.follow_vfork(tracee)
        return None

    def _aim(self, tracee: Tracee, verdict: aims.Verdict) -> None:
        if isinstance(verdict, int):
            tracing.conclude(tracee.thread, tracing.registers_of(tracee.thread), verdict)
        elif verdict == aims.ALONE:
            self._aiming = tracee.thread

    def _is_full(self) -> bool:
        room = self._most - len(self._tracees) - len(self._forking)
        if len(self._zombies) >= room:
            self._zombies -= {pid for pid in self._zombies if not aims.ids_of_zombie(pid)}
        return len(self._zombies) >= room

    def _check_start(self, pid: int) -> None:
        """Whichever thread started the program, it now has the leader's id, and the others have gone."""
        tracee = self._tracees.pop(former := tracing.other_thread(pid))
        self._heirs.pop(former, None)
        self._tracees[pid] = tracee
        tracee.thread, tracee.is_leader, tracee.has_executed, tracee.detour = pid, True, True, None
        if not detours.has_started_as_allowed(tracee):
            tracing.stop_of(pid)  # which raises if something else has killed it, and so made it unreadable
            os.kill(pid, signal.SIGKILL)
            self._unsent.append(Swapped(tracee.answer.mapped[0] if tracee.answer.mapped else b""))
            return
        tracee.words = None
        detours.restore_signals(tracee)
        tracing.resume(pid, 0, False)
