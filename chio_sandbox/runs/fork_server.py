"""The main of a Python program's fork server, which loads our modules once and forks a supervisor for each run.

It has one thread, and all that it ever reads from its caller is a byte. For each, it forks a spare supervisor and hands
the caller a line to that. The job goes down the line, so no key, variable or setting of a run is ever in the server.
The supervisor sends its status back on the line, or we do if it was killed. So a server that has been replaced stays
until its runs have ended, or its caller has. `api/forking.py` is the other end.
"""

import gc
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import msgspec

from chio_sandbox.config.options import RunOptions
from chio_sandbox.confine import afresh, backends
from chio_sandbox.confine.launch import SESSION
from chio_sandbox.kernel.tokens.token_format import Token
from chio_sandbox.linux import descriptors, inheritance, process
from chio_sandbox.runs import spawned, spawning
from chio_sandbox.supervisor.outcome import SANDBOX_FAILED

# What most runs would load late.
_LATE = (
    *("supervisor.serving", "changes.undo.keeping", "planning.caches.build_caches", "guards.secret_text"),
    *("policy.trust", "policy.git.hidden_history"),
)
_SECONDS_FOR_THE_SPARE = 1


def main() -> None:
    gc.disable()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, no status could be had
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # we are in the caller's process group
    caller = int(sys.argv[1])
    caller_gone = descriptors.of_process(caller)
    if os.getppid() != caller:
        return
    rights = inheritance.rights_of(caller)
    _load()
    requests = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    os.dup2(1, 2)
    if os.fork():  # a caller may wait until it has no child left
        os._exit(0)
    children: dict[int, tuple[int, int]] = {}  # by pidfd: the pid, and its end of the line
    spare, poller = -1, select.poll()
    for fd in (caller_gone, requests.fileno()):
        poller.register(fd, select.POLLIN)

    def report(ready: dict[int, int]) -> None:
        for ended in ready.keys() & children:
            poller.unregister(ended)
            _report(ended, *children.pop(ended))

    with suppress(ConnectionError):
        socket.send_fds(requests, [b"%d" % os.getpid()], [own := descriptors.of_process(os.getpid())])
        os.close(own)
        while caller_gone not in (ready := dict(poller.poll())):
            report(ready)
            if requests.fileno() not in ready:
                continue
            if not (request := requests.recv(1)):
                break
            line, theirs = (end.detach() for end in socket.socketpair())
            if not (pid := os.fork()):
                requests.close()
                process.close_all_but(0, 1, 2, line, caller_gone)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                _stand_by(
                    socket.socket(fileno=line), request, caller_gone, lambda: inheritance.rights_of(caller) == rights
                )
            children[spare := descriptors.of_process(pid)] = pid, line
            poller.register(spare, select.POLLIN)
            try:
                socket.send_fds(requests, [b"%d" % pid], [theirs, spare])
            finally:
                os.close(theirs)
    poller.unregister(requests)
    requests.close()
    while children and caller_gone not in (ready := dict(poller.poll())):
        report(ready)
    if spare in children and spawning.readable([spare], _SECONDS_FOR_THE_SPARE):  # a container's pid 1 may reap nothing
        _report(spare, *children[spare])
    os._exit(0)


def _load() -> None:
    """Nothing here may look at the host, since each run must do that for itself."""
    for name in _LATE:
        import_module(f"chio_sandbox.{name}")
    import_module("nacl.bindings")
    backends.preload()
    spawning.decode(spawning.encode(spawning.RunJob(RunOptions(), {}, False)), spawning.RunJob)  # msgspec learns it
    msgspec.json.Decoder(Token)  # and this
    gc.freeze()


def _report(pidfd: int, pid: int, line: int) -> None:
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        os.write(line, b"%d\n" % status)
    os.close(line)
    os.close(pidfd)


def _stand_by(line: socket.socket, request: bytes, caller_gone: int, has_kept_rights: Callable[[], bool]) -> NoReturn:
    """Wait for a job, and become what a supervisor would be if the caller had started it just then."""
    status = SANDBOX_FAILED
    try:
        afresh.fork_early(backends.ANCHOR)  # now, while we have no key or variable for it to inherit
        if request == spawning.QUICK:
            inheritance.unshare_memory()
        has_job = caller_gone not in spawning.readable([line.fileno(), caller_gone])
        fds = descriptors.receive(line, 1)[1] if has_job else []
        if fds and has_kept_rights():  # a caller that gave up root must not get it back from us
            while signal.sigtimedwait(signal.sigpending(), 0):  # they were for the caller's group, before this run
                pass
            *streams, directory, job_file, reports, wakeups = fds
            for number, fd in enumerate(streams):
                os.dup2(fd, number)
                os.close(fd)
            os.fchdir(directory)
            os.close(directory)
            job = spawning.decode(descriptors.take(job_file), spawning.RunJob)
            if job.options.command == SESSION:  # Ctrl-C must reach only its owner, who may want to go on
                os.setsid()
            os.environ.pop("LC_ALL", None)  # it may be one that the caller had only as it started
            os.environ.update(job.variables | dict(os.environ))  # ours are among them, unless Python set a locale
            time.tzset()
            status = spawned.carry_out(job, reports, wakeups, caller_gone)
        afresh.discard_early()
        # Linux takes milliseconds to end a process that has used inotify. So let go of everything, and tell first.
        with suppress(OSError):
            os.chdir("/")
            process.close_all_but(line.fileno(), caller_gone)
            line.send(b"%d\n" % status)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    except BaseException as error:
        status = 1
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        os._exit(status)
