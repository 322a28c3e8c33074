"""The supervisor's side of this back end: it starts init, and joins the parts of the dispatcher.

    supervisor -- anchor, if there is a pid namespace -- init -- each command

Init dies with the supervisor, and Linux kills all that init traces when init dies.
"""

import errno
import os
import resource
import select
import signal
import socket
from collections import deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import partial

from chio_sandbox.brokers.files.layers import Layers
from chio_sandbox.brokers.files.service import FileService
from chio_sandbox.confine import afresh, diagnosis, events, kept_home
from chio_sandbox.confine.init_line import InitLine
from chio_sandbox.confine.launch import BindDevice, Launch
from chio_sandbox.confine.messages import Failed, Filtered, Paused, Resume, Runnable, Started, Swapped
from chio_sandbox.confine.seccomp import builder, calls, init, inside, wall
from chio_sandbox.confine.seccomp.attributes import AttributeCalls
from chio_sandbox.confine.seccomp.caller import Thread
from chio_sandbox.confine.seccomp.dispatcher import Dispatcher
from chio_sandbox.confine.seccomp.heartbeat import Heartbeat
from chio_sandbox.confine.seccomp.interfaces import CallFamily
from chio_sandbox.confine.seccomp.listings import ListingCalls
from chio_sandbox.confine.seccomp.looking import LookingCalls
from chio_sandbox.confine.seccomp.mounts import Mounts
from chio_sandbox.confine.seccomp.naming import NamingCalls
from chio_sandbox.confine.seccomp.neighbours import Neighbours
from chio_sandbox.confine.seccomp.opening import OpeningCalls
from chio_sandbox.confine.seccomp.programs import Starts
from chio_sandbox.confine.seccomp.run_dir import RunDir
from chio_sandbox.confine.seccomp.scratch import Scratch
from chio_sandbox.confine.seccomp.sockets import Sockets
from chio_sandbox.confine.seccomp.spaces import Spaces
from chio_sandbox.confine.seccomp.walk import Walker
from chio_sandbox.confine.seccomp.watches import InotifyCalls
from chio_sandbox.confine.seccomp.writers import Writers
from chio_sandbox.linux import cgroup, descriptors, landlock
from chio_sandbox.linux.syscall_policy import NOT_FOR_THE_SUPERVISOR, Calls, When
from chio_sandbox.store.state_dir import StateDir
from chio_sandbox.text import shown

_MILLISECONDS_TO_END = 1000
_FAMILIES = 64  # Linux has no more
_SWAPPED = (
    "since Linux loaded another program or other arguments than its receipt names; start it again once its file has "
    "stopped changing, or use --backend namespaces"
)


class SeccompBackend:
    def __init__(self, state: StateDir) -> None:
        self._state = state

    def open_fork(self, state: StateDir, fork_id: str, say: Callable[[str], None]) -> AbstractContextManager[Layers]:
        from chio_sandbox.confine import open_forks

        return open_forks.opened(state, fork_id, None, say)  # Linux starts no program by path in a detached mount

    def launch(self, launch: Launch) -> "SeccompConfinement":
        return SeccompConfinement(launch, self._state)


class SeccompConfinement(InitLine):
    def __init__(self, launch: Launch, state: StateDir) -> None:
        self.gone = -1  # init's pidfd
        devices = (each.path for each in launch.operations if isinstance(each, BindDevice))
        # We open these for a worker, and write to a worker's memory by /proc. We never open our own terminal.
        self.writable = list(filter(os.path.exists, {"/proc", "/dev/ptmx", "/dev/pts", *devices} - {"/dev/tty"}))
        self.forbidden = _not_for_the_dispatcher()
        self._launch, self._state = launch, state
        self._inherited = init.Inherited(resource.getrlimit(resource.RLIMIT_NOFILE), cgroup.own_hierarchy())
        self._init = 0
        self._neighbours: Neighbours | None = None
        self._listed: tuple[Collection[str], Collection[str]] | None = None
        self._held = ExitStack()
        self._spaces = Spaces(launch.limits.scratch)
        self._held.callback(self._spaces.close)
        self._sources = self._held.enter_context(select.epoll())
        self._queued: deque[events.Event] = deque()  # those that arise in this process
        self._bell, self._ringing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # it holds a byte while any is queued
        self._held.callback(os.close, self._bell)
        self._held.callback(os.close, self._ringing)
        self._sources.register(self._bell, select.EPOLLIN)

    def start(self) -> None:
        self._run_dir = RunDir(self._state, self._launch.variables["CHIO_RUN"])
        self._held.callback(self._run_dir.close)
        cgroup.remove_abandoned(self._inherited.cgroups)  # which our Landlock would keep init from doing
        self.namespaces = self._spaces.await_built()
        self._limit_memory(self._launch.limits.memory, *filter(None, [self._spaces.builder]))
        self._spaces.has_cgroup = self.has_cgroup
        if home := self._launch.kept_home:
            try:
                kept_home.prepare(home, os.geteuid(), os.getegid())
            except OSError as error:
                raise diagnosis.explain("make the kept home", error.errno or 0, error.strerror or "") from None

    def await_ready(self) -> None:
        if self._spaces.root:  # Landlock finds no state directory above these, in the sandbox's root
            self.writable += self._spaces.root + builder.OWN, self._run_dir.standins

    def begin(self) -> None:
        """Only now, since Landlock lets us read the memory of no process that began outside our domain."""
        landlock.restrict_connecting([f"{self._run_dir.path}/net"], self._spaces.root or "/")
        arguments = os.getpid(), self.has_cgroup, self._inherited, self.namespaces
        self._init, self._channel = afresh.start(init.__name__, self._launch, *arguments)
        self._held.callback(self._channel.close)
        self.gone = descriptors.of_process(self._init)
        self._sources.register(self._channel.fileno(), select.EPOLLIN)
        if self._cgroup:
            self._cgroup.admit(self._init)
        self._spaces.hand_over(self._channel)

    def serve_files(self, service: FileService, after_receipt: Callable[[], None]) -> Dispatcher:
        launch, run_dir = self._launch, self._run_dir
        mounts = Mounts(launch, service, run_dir, self._spaces)
        mounts.keep_as_they_are(path for paths in self._listed or () for path in paths)
        self._held.callback(os.close, changes := os.open(self._state.changes, os.O_RDONLY))
        heartbeat = Heartbeat(note := self._held.enter_context(descriptors.holding("heartbeat", b"")), changes)
        with descriptors.packed(map(os.fsencode, executable := mounts.fill_root())) as listed:
            filters = wall.filters_for("ipc" in self.namespaces, "pid" in self.namespaces)
            self._send(Runnable(filters=filters, fds=(listed, note, run_dir.suspended)))
        self._neighbours = neighbours = Neighbours(self._init, mounts.notes, self._queue)
        self._paths = paths = Walker(mounts, service, neighbours)
        rescued = f"{self._state.path}/rescued/{launch.variables['CHIO_RUN']}"
        writers = Writers(service, paths, neighbours, rescued, mounts.notes)
        self._held.callback(writers.close)
        counted = {path for path, each in mounts.table.items() if each.source.startswith(f"{run_dir.path}/scratch/")}
        self._scratch = scratch = Scratch(counted, launch.limits.scratch, neighbours)
        self._held.callback(scratch.close)
        opening = OpeningCalls(service, paths, writers, scratch, self._spaces.root + run_dir.standins)
        naming, attributes = (
            NamingCalls(service, paths, scratch),
            AttributeCalls(service, paths, writers, scratch, self._spaces),
        )
        self._sockets = sockets = Sockets(launch, run_dir.net, paths, naming, neighbours, mounts.notes)
        self._held.callback(sockets.close)
        for copying in (opening.handlers, naming.handlers, attributes.handlers):
            writers.readers.follow(copying)
        families: list[CallFamily] = [
            sockets,
            neighbours,
            opening,
            naming,
            attributes,
            LookingCalls(service, paths),
            ListingCalls(service, paths),
        ]
        self._dispatcher = dispatcher = Dispatcher(
            service, families, after_receipt, writers.drain, paths.follow_view, mounts.notes
        )
        dispatcher.add(InotifyCalls(dispatcher, service, paths))
        dispatcher.each_tick(opening.tick)
        dispatcher.each_tick(watch_disks := partial(self._watch_disks, writers))
        dispatcher.between_ticks(watch_disks, writers.may_soon_fill_a_disk)
        self._held.callback(dispatcher.close)
        self._starts = Starts(dispatcher, service, paths, self._resume, executable, run_dir.standins)
        self._starts.listed = self._listed
        dispatcher.each_tick(lambda: self._queue(*self._starts.retry()))
        dispatcher.each_tick(self._watch_scratch)
        dispatcher.each_tick(lambda: heartbeat.renew(service.kernel.judge.ended))
        needs_a_tick = service.kernel.why_ended, opening.has_revocable, writers.has_filled_a_disk, scratch.exceeds
        service.host.on_long_work = lambda: heartbeat.prolong(needs_a_tick)
        self._held.callback(setattr, service.host, "on_long_work", lambda: None)  # some follows the sandbox's end
        dispatcher.also_read(sockets.events.fileno(), sockets.take_event)
        dispatcher.also_read(sockets.exits.ports.fileno(), sockets.exits.let_in)
        self._queue(events.WritingFixed(), *sockets.exits.open(), *mounts.first_events)
        return dispatcher

    def fileno(self) -> int:
        return self._sources.fileno()

    def next_event(self) -> events.Event | None:
        if self._queued:
            if len(self._queued) == 1:
                os.read(self._bell, 1)
            return self._queued.popleft()
        message = self._channel.receive()
        match message := self._spaces.from_init(message) if isinstance(message, Paused) else message:
            case None:
                self._sources.unregister(self._channel.fileno())
            case Started(fds=(token,)) if self._neighbours:
                self._neighbours.init = inside.owner_of(token)
            case Filtered(fds=(listener,)):
                self._spaces.dismiss_builder()
                self._dispatcher.listen(listener)
            case Paused(result=None):
                return self._starts.take(message)
            case Paused(thread, _, arguments, int(connection)):
                self._resume(Resume(thread, self._take_connection(thread, arguments, connection)))
            case Swapped(program):
                self._note_swap(program)
            case Failed():
                return events.SetupFailed(str(diagnosis.explain_failure(message)))
            case events.StreamEnds(names, fds=fds):
                if "terminal" in names:
                    self._paths.adopt_terminal(fds[names.index("terminal")])
                return message
            case events.Exited(status) if status and self._neighbours:
                self._neighbours.note_failure()
                return message
            case _ if isinstance(message, events.Event):
                return message
        return None

    def limit_programs(self, files: Collection[str] | None, loaders: Collection[str]) -> None:
        self._listed = None if files is None else (files, loaders)

    def forward(self, ports: list[int], is_granted: bool) -> list[int]:
        self._sockets.exits.forward(ports, is_granted)
        return []

    def is_waiting(self, start: events.Starting) -> bool:
        return True

    def answer(self, start: events.Starting, error: int) -> None:
        self._starts.answer(start, error)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            if self.gone >= 0:
                descriptors.send_signal(self.gone, inside.END)

    def close(self) -> None:
        if self._init:
            self.kill()
            (ending := select.poll()).register(self.gone, select.POLLIN)
            if self.gone < 0 or not ending.poll(_MILLISECONDS_TO_END):
                os.kill(self._init, signal.SIGKILL)
            os.waitpid(self._init, 0)
            self._init = 0
        self._held.close()
        if self.gone >= 0:
            os.close(self.gone)
        if self._cgroup:
            self._cgroup.remove()

    def _queue(self, *happened: events.Event) -> None:
        if happened and not self._queued:
            os.write(self._ringing, b".")
        self._queued += happened

    def _resume(self, answer: Resume) -> None:
        self._send(self._spaces.for_init(answer))

    def _watch_disks(self, writers: Writers) -> None:
        if writers.has_filled_a_disk():
            self._queue(events.LimitExceeded("disk"))

    def _watch_scratch(self) -> None:
        if self._scratch.exceeds():
            self._queue(events.LimitMet("scratch", self._launch.limits.pids), events.LimitExceeded("disk"))

    def _take_connection(self, thread: int, registers: list[int], connection: int) -> int:
        """Returns the errno that the thread's accept is to get."""
        arguments = calls.arguments_for(calls.TRACED["accept"], registers)
        try:
            with Thread(thread, "accept") as caller:
                self._dispatcher.attempt(self._sockets.accepted, caller, [*arguments, connection])
        except OSError as failure:
            return failure.errno or errno.EIO
        return 0

    def _note_swap(self, program: bytes) -> None:
        if not any(note.endswith(_SWAPPED) for note in self._dispatcher.notes):
            self._dispatcher.notes.append(
                f"a process was killed as it started {shown(os.fsdecode(program))}, {_SWAPPED}"
            )


def try_namespaces() -> str:
    with closing(Spaces(1)) as spaces:
        kinds = " ".join(sorted(spaces.await_built()))
    if not kinds:
        return "with no namespaces"
    return f"with the namespaces {kinds}" + (spaces.obstacle and f" only, since it {spaces.obstacle}")


def _not_for_the_dispatcher() -> Calls:
    """It makes and connects a worker's sockets, but none is of another family than Unix."""
    making, families = ("socket", "socketpair"), set(range(_FAMILIES)) - {socket.AF_UNIX}
    return [
        *(call for call in NOT_FOR_THE_SUPERVISOR if call not in ("connect", *making)),
        *(When(call, 0, family) for call in making for family in families),
    ]
