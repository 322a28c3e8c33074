"""The launcher starts programs and connects to Unix sockets for our confined processes, and ends those programs.

It does only what its tables list, and the supervisor wrote those before the worker began. Each client has a socket and
a table of its own. A table's keys are patterns, and a request is only matched against them. The answer is an errno, or
0 with descriptors. The launcher ends once Linux has closed every client's socket.
"""

import contextlib
import errno
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from msgspec import Struct

from chio_sandbox.linux import descriptors, files, landlock, orphans, process, seccomp, syscall_policy

_TERM_AFTER, _KILL_AFTER, _GIVE_UP_AFTER = 0.3, 0.6, 10  # seconds
_REAP_EVERY_MILLISECONDS = 5000
_MAX_REQUEST = 8192


class Program(Struct, frozen=True):
    """The groups of its pattern are further arguments. The answer has its three standard streams, and its pidfd."""

    command: Sequence[str]
    variables: dict[str, str]
    cwd: str | None = "/"
    job: bytes = b""  # it gets this in a file, whose descriptor is a further argument
    takes_descriptors: bool = False  # those that came with the request follow the job's
    has_sockets: bool = False  # for its streams, in place of pipes
    at_once: int = 0  # with none, a start ends the earlier one
    seconds_to_end: float | None = None  # after which it is killed at the end; by default it first gets SIGTERM


class UnixSocket(Struct, frozen=True):
    """The answer has a connection, or is EAGAIN while the server is busy."""

    real: str
    identity: tuple[int, int] | None


Table = dict[bytes, Program | UnixSocket]
_Children = list["subprocess.Popen[bytes]"]


def ask(launcher: socket.socket, request: bytes, fds: Sequence[int] = ()) -> list[int]:
    """The client's side. Raises OSError."""
    socket.send_fds(launcher, [request], fds)
    answer, given = descriptors.receive(launcher, 1)
    if code := answer[0] if answer else errno.EPIPE:
        raise OSError(code, os.strerror(code))
    return given


def main() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    orphans.adopt_orphans()
    tables: dict[int, Table] = pickle.loads(descriptors.take(int(sys.argv[1])))
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())
    _confine(tables)
    started: dict[int, tuple[Program, _Children]] = {}
    try:
        _serve(tables, started)
    finally:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, signal.SIG_IGN)
        _end_all({child.pid: row.seconds_to_end for row, children in started.values() for child in children})


def _confine(tables: dict[int, Table]) -> None:
    """A program would inherit any limit, so there are limits only if none is listed."""
    if not any(isinstance(row, Program) for table in tables.values() for row in table.values()):
        seccomp.library()
        process.keep_only_capability(process.DAC_OVERRIDE)  # root may have granted another user's socket
        landlock.restrict({"/": landlock.READ_DIR | landlock.RESOLVE_UNIX})
        seccomp.allow_only(syscall_policy.CONNECTING_LAUNCHER)


def _serve(tables: dict[int, Table], started: dict[int, tuple[Program, _Children]]) -> None:
    clients, poller = {fd: socket.socket(fileno=fd) for fd in tables}, select.poll()
    for fd in clients:
        poller.register(fd, select.POLLIN)
    while clients:
        for fd, _ in poller.poll(_REAP_EVERY_MILLISECONDS):
            try:
                _answer(clients[fd], tables[fd], started)
            except (EOFError, OSError):
                poller.unregister(fd)
                clients.pop(fd).close()
        orphans.reap()


def _answer(client: socket.socket, table: Table, started: dict[int, tuple[Program, _Children]]) -> None:
    """A client that asks for what isn't listed, or doesn't take its answers, is served no more."""
    request, given = descriptors.receive(client, _MAX_REQUEST)
    with contextlib.ExitStack() as opened:
        for fd in given:
            opened.callback(os.close, fd)
        if not (found := next(filter(None, (re.fullmatch(pattern, request) for pattern in table)), None)):
            raise EOFError
        code, fds = 0, []
        try:
            if isinstance(row := table[found.re.pattern], UnixSocket):
                fds = [_connect(row, opened)]
            else:
                _, children = started.setdefault(id(row), (row, []))
                fds = _start(row, found.groups(), given if row.takes_descriptors else [], children, opened)
        except (OSError, ValueError) as error:  # the latter is for a NUL in the settings
            code = getattr(error, "errno", None) or errno.EINVAL
        client.setblocking(False)
        socket.send_fds(client, [bytes([code])], fds)


def _connect(row: UnixSocket, opened: contextlib.ExitStack) -> int:
    opened.callback(os.close, pinned := files.pin_exact(row.real))
    status = os.fstat(pinned)
    if row.identity not in (None, (status.st_dev, status.st_ino)):
        raise OSError(errno.ESTALE, "")
    connection = opened.enter_context(socket.socket(socket.AF_UNIX))
    connection.setblocking(False)
    connection.connect(files.by_descriptor(pinned))
    return connection.fileno()


def _start(
    row: Program, words: Sequence[bytes], given: list[int], children: _Children, opened: contextlib.ExitStack
) -> list[int]:
    children[:] = [child for child in children if child.poll() is None]
    if not row.at_once:  # the last start is asked to end, and those before it are killed, so no restarts pile up
        for child in children:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGTERM if child is children[-1] else signal.SIGKILL)
    elif len(children) >= row.at_once:
        raise OSError(errno.EAGAIN, "")
    ends: list[int] = []
    for _ in range(3):
        for fd in [end.detach() for end in socket.socketpair()] if row.has_sockets else os.pipe():
            opened.callback(os.close, fd)
            ends.append(fd)
    stdin, to_stdin, from_stdout, stdout, from_stderr, stderr = ends
    passed = [opened.enter_context(descriptors.holding("job", row.job)), *given] if row.job else given
    command = [*row.command, *map(os.fsdecode, words), *map(str, passed)]
    child = subprocess.Popen(
        command,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=passed,
        env=row.variables,
        cwd=row.cwd,
        start_new_session=True,
    )
    children.append(child)
    opened.callback(os.close, pidfd := descriptors.of_process(child.pid))
    return [to_stdin, from_stdout, from_stderr, pidfd]


def _end_all(seconds_for: dict[int, float | None]) -> None:
    """A program first has a moment to leave by itself, since its input has closed. Each death hands us its children."""
    start, warned = time.monotonic(), set[int]()
    while orphans.reap() and (elapsed := time.monotonic() - start) < _GIVE_UP_AFTER:
        for child in orphans.children():
            seconds = seconds_for.get(child)
            with contextlib.suppress(OSError):  # one that has become another user
                if elapsed >= (_KILL_AFTER if seconds is None else seconds):
                    os.kill(child, signal.SIGKILL)
                elif seconds is None and elapsed > _TERM_AFTER and child not in warned:
                    warned.add(child)
                    os.kill(child, signal.SIGTERM)
        time.sleep(0.01)
