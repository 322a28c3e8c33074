"""Copying bytes between the caller's streams and the worker's.

Each direction has a thread that spends its life in system calls, so a slow reader never stalls the file broker.
"""

import fcntl
import os
import select
import stat
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from chio_sandbox.confine.streams import StreamPlan
from chio_sandbox.linux import files, pipes

if TYPE_CHECKING:
    from chio_sandbox.supervisor.stdio.escapes import EscapeFilter
    from chio_sandbox.supervisor.stdio.terminal import Terminal

_CHUNK = 1 << 16
_PAGE = 4096
_HIDDEN_IN_A_PTY = 1 << 17  # more than a terminal holds beyond what it admits to
_LAST_BYTES = 1 << 14
_WAIT_SECONDS = 0.05
# Past this much, a worker is plainly reading its input to the end, and speed matters more than leftovers.
_TEE_UP_TO = 1 << 20


class Relay:
    def __init__(self, plan: StreamPlan, ends: dict[str, int], await_freshness: Callable[[], None]) -> None:
        self._await_freshness = await_freshness
        self.failure: OSError | None = None  # the caller's side would not take the worker's output
        self.progress = 0  # grows while the caller's side takes output
        self.saw_suspend_key = False
        self.output_tails: dict[int, bytes] = {}  # the end of each stream, in which a failure may name its cause
        self._plan = plan
        self._master = ends.get("terminal")
        self._screen = next((fd for fd in (1, 2, 0) if plan.kinds[fd] == "terminal"), 1)
        self._terminal: Terminal | None = None
        if plan.is_interactive:
            from chio_sandbox.supervisor.stdio import terminal

            self._terminal = terminal.Terminal()
        self._filters: list[EscapeFilter] = []
        self._showing = threading.Lock()  # two streams may lead to one terminal, and must not mix their sequences
        self._is_finishing = False
        self._stop, self._stopper = os.pipe()
        self._threads: list[threading.Thread] = []
        self.claim_terminal()
        self.copy_size()
        for number in (1, 2):
            if str(number) in ends:
                self._start_output(ends[str(number)], number)
        if self._master is not None:
            self._start_output(os.dup(self._master), self._screen)
        if plan.kinds[0] == "terminal":
            # Never joined: a pager can take the key that woke this thread, leaving it blocked in read().
            threading.Thread(target=self._copy_keys, args=[ends["terminal"]], daemon=True).start()
        elif "0" in ends:
            self._start(self._copy_input, ends["0"])

    @property
    def kept_clipboard(self) -> bool:
        """Whether the worker asked the terminal for its clipboard."""
        return any(each.met_clipboard for each in self._filters)

    def claim_terminal(self) -> None:
        with suppress(termios.error):
            if self._terminal and self._terminal.saved_modes is None and _is_foreground():
                # A job that began in the background may have copied the modes of the shell's line editor.
                modes = self._terminal.claim()
                is_stale = modes != self._plan.modes
                if is_stale and self._master is not None and termios.tcgetattr(self._master) == self._plan.modes:
                    termios.tcsetattr(self._master, termios.TCSANOW, modes)
                self.copy_size()

    def release_terminal(self) -> None:
        if self._terminal:
            self._terminal.release()

    def copy_size(self) -> None:
        with suppress(termios.error):
            if self._master is not None:
                termios.tcsetwinsize(self._master, termios.tcgetwinsize(self._screen))

    def finish(self, keep_waiting: Callable[[], bool]) -> None:
        """Call when the worker has gone. Returns once all that it wrote is delivered, or waiting is given up."""
        self._is_finishing = True
        os.close(self._stopper)
        try:
            for thread in self._threads:
                thread.join(_WAIT_SECONDS)
                while thread.is_alive():
                    if not keep_waiting():
                        return
                    thread.join(_WAIT_SECONDS)
        finally:
            if self._terminal:
                self._terminal.close(is_writable=_wait_for(1, select.POLLOUT, milliseconds=100))

    def _start(self, copy: Callable[..., None], *arguments: object) -> None:
        self._threads.append(threading.Thread(target=copy, args=arguments, daemon=True))
        self._threads[-1].start()

    def _start_output(self, source: int, target: int) -> None:
        if not os.isatty(target):
            return self._start(self._copy_output, source, target, None, nullcontext())
        from chio_sandbox.supervisor.stdio.escapes import EscapeFilter  # its patterns are slow to compile

        self._filters.append(EscapeFilter(sys.getfilesystemencoding()))
        return self._start(self._copy_output, source, target, self._filters[-1], self._showing)

    def _copy_output(
        self, source: int, target: int, escapes: "EscapeFilter | None", turn: AbstractContextManager[object]
    ) -> None:
        """Closing `source` early gives the worker its SIGPIPE, as in `chio-run -- yes | head`."""
        try:
            for data in self._chunks(source):
                self.output_tails[source] = (self.output_tails.get(source, b"") + data[-_LAST_BYTES:])[-_LAST_BYTES:]
                data = escapes.passed(data) if escapes else data
                if self._terminal and target == self._screen:
                    self._terminal.note(data)
                with turn:
                    while data:
                        _wait_for(target, select.POLLOUT)
                        with suppress(BlockingIOError):
                            data = data[os.write(target, data) :]
                        self.progress += 1
        except (BrokenPipeError, ConnectionResetError):
            pass
        except OSError as error:
            self.failure = error
        finally:
            os.close(source)

    def _chunks(self, source: int) -> Iterator[bytes]:
        """Once the command has ended, only what was written by then: something that it left running may write on."""
        os.set_blocking(source, False)
        left = None
        with suppress(OSError):  # a pty master gives EIO once its last slave is closed
            while left is None or left > 0:
                if left is None and self._is_finishing:
                    left = pipes.unread_bytes(source) + _HIDDEN_IN_A_PTY
                try:
                    if not (data := os.read(source, _CHUNK)):
                        return
                except BlockingIOError:
                    if left is not None:
                        return
                    self._is_ready(source, select.POLLIN)
                else:
                    left = None if left is None else left - len(data)
                    yield data

    def _copy_keys(self, master: int) -> None:
        os.set_blocking(master, False)
        with suppress(OSError):
            while self._is_ready(0, select.POLLIN):
                if not _is_foreground():  # a background read raises SIGTTIN, which would stop the file broker too
                    _wait_for(self._stop, select.POLLIN, milliseconds=100)
                    continue
                data = os.read(0, _CHUNK)
                saved_modes = self._terminal.saved_modes if self._terminal else None
                if not data and (saved_modes or not os.isatty(0)):
                    return
                if saved_modes and saved_modes[6][termios.VSUSP] in data:
                    self.saw_suspend_key = True
                self._feed(master, data or b"\x04")

    def _copy_input(self, pipe: int) -> None:
        """What the worker doesn't read is left for the next reader, as in `while read line; do chio-run ...`."""
        os.set_blocking(pipe, False)
        mode = os.fstat(0).st_mode
        unsent = 0
        with suppress(OSError):
            if stat.S_ISFIFO(mode) and not self._tee_input(pipe):
                return os.close(pipe)
            while not unsent and self._is_ready(0, select.POLLIN) and (data := os.read(0, _CHUNK)):
                unsent = self._feed(pipe, data)
            if stat.S_ISREG(mode):
                return self._close_and_rewind(pipe, unsent)
        return os.close(pipe)

    def _tee_input(self, pipe: int) -> bool:
        """Show the worker a copy of our input, and take from it only what was read. True if there is more."""
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PAGE)  # with room for one buffer, writable means empty
        consumed = 0
        while consumed < _TEE_UP_TO:
            if not self._is_ready(0, select.POLLIN):
                return False
            waiting = pipes.unread_bytes(0)  # later input may refer to a later change on the host
            self._await_freshness()
            if not waiting or not (size := pipes.tee(0, pipe, min(waiting, _PAGE))):
                return False
            is_running = self._is_ready(pipe, select.POLLOUT)
            if is_running and fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ) > os.sysconf("SC_PAGESIZE"):
                os.read(0, size)  # the worker has widened its pipe, so it means to read in bulk
                return True
            unread = pipes.unread_bytes(pipe)
            consumed += len(os.read(0, size - unread))
            if unread:
                return False
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _CHUNK)
        return True

    def _close_and_rewind(self, pipe: int, unsent: int) -> None:
        """Send the worker EOF. Once it has exited, seek our stdin back over what it did not read."""
        reader = files.reopen(pipe, os.O_RDONLY | os.O_NONBLOCK)
        os.close(pipe)
        _wait_for(self._stop, select.POLLIN)
        with suppress(OSError):
            os.lseek(0, -unsent - pipes.unread_bytes(reader), os.SEEK_CUR)
        os.close(reader)

    def _feed(self, target: int, data: bytes) -> int:
        """Write `data` to the worker. Returns how many bytes it did not take."""
        self._await_freshness()
        with suppress(BrokenPipeError):
            while data and self._is_ready(target, select.POLLOUT):
                with suppress(BlockingIOError):
                    data = data[os.write(target, data) :]
        return len(data)

    def _is_ready(self, fd: int, event: int) -> bool:
        """Wait for `event` on `fd`. Returns False if the run ended first."""
        poller = select.poll()
        poller.register(fd, event)
        poller.register(self._stop, select.POLLIN)
        return self._stop not in dict(poller.poll())


def _wait_for(fd: int, event: int, milliseconds: int | None = None) -> bool:
    poller = select.poll()
    poller.register(fd, event)
    return bool(poller.poll(milliseconds))


def _is_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:  # not our controlling terminal, so job control doesn't apply
        return True
