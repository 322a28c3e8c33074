"""Getting a supervisor from this process's fork server, whose main is `runs/fork_server.py`."""

import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress

from chio_sandbox.errors import SandboxError
from chio_sandbox.linux import descriptors, inheritance, own_python
from chio_sandbox.runs.spawning import SMALL, readable

# The loader, the C library, OpenSSL and Python read these as a process starts. None has a reason to hold a secret.
_READ_AT_START = """
    LD_LIBRARY_PATH LD_PRELOAD LD_AUDIT GLIBC_TUNABLES GCONV_PATH LOCPATH LANG LC_ALL LC_CTYPE
    OPENSSL_CONF OPENSSL_CONF_INCLUDE OPENSSL_MODULES OPENSSL_ENGINES
""".split()  # noqa: SIM905
_TRIES = 3
_P_PIDFD = 3


class Supervisor:
    """A child of the server. Any thread may use it."""

    def __init__(self, pid: int, line: int, pidfd: int) -> None:
        self.pid, self._line, self._pidfd = pid, socket.socket(fileno=line), pidfd
        self._line.setblocking(True)  # whatever the program's default time-out
        weakref.finalize(self, _close, self._line, pidfd).atexit = False

    def take(self, fds: Sequence[int]) -> bool:
        """Hand it a job. False if it has ended, as Ctrl-C makes a spare one do."""
        self.send_signal(signal.SIGCONT)  # it was stopped with our process group, if that ever was
        with suppress(ConnectionError):
            if not readable([self._pidfd, self._line.fileno()], 0):
                return bool(socket.send_fds(self._line, [b"\n"], fds, socket.MSG_NOSIGNAL))
        return False

    def status(self, seconds: float | None) -> int | None:
        """None if it has not ended within that time."""
        if not readable([self._line.fileno()], seconds):
            return None
        with suppress(ConnectionError, IndexError):
            return int(self._line.recv(32, socket.MSG_PEEK).split()[0])
        return -signal.SIGKILL  # some signal ended it, and its server had been killed

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            descriptors.send_signal(self._pidfd, number)


class _Server:
    def __init__(self, command: list[str], variables: dict[str, str], inherited: list[object]) -> None:
        self.start, self.pid = (command, variables, inherited), 0
        self.requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.requests.setblocking(True)
        self.requests.send(SMALL)  # so that one spare is always on its way
        with theirs:
            self._starter = subprocess.Popen(
                command,
                bufsize=0,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env=variables,
            )
        self.stop = weakref.finalize(self, _stop, self.requests, os.getpid())

    def await_start(self) -> bytes:
        """Returns what it said as it failed. Our child loads it, forks it and ends."""
        said = self._starter.communicate()[1]
        with suppress(ConnectionError):
            pid, fds = descriptors.receive(self.requests, 32)
            self.pid = int(pid or 0)
            _living.update(dict.fromkeys(fds, self.pid))
        return said

    def is_usable(self) -> bool:
        return self.pid in _living.values() and inheritance.is_within_reach(self.pid)

    def spare(self, next_kind: bytes) -> Supervisor | None:
        with suppress(ConnectionError):
            self.requests.send(next_kind, socket.MSG_NOSIGNAL)
            pid, fds = descriptors.receive(self.requests, 32)
            if len(fds) == 2:
                return Supervisor(int(pid), *fds)
            for fd in fds:  # we had room for only one
                os.close(fd)
        return None


_lock = threading.RLock()
_server: _Server | None = None
_living: dict[int, int] = {}  # each server's pid, by pidfd


def start(variables: Mapping[str, str], fds: Sequence[int], next_kind: bytes) -> Supervisor:
    """A fork inherits from the server. So if a child of this thread would now inherit anything else, start another."""
    global _server
    command = [*own_python.command("chio_sandbox.runs.fork_server"), str(os.getpid())]
    at_start = {name: variables[name] for name in _READ_AT_START if name in variables} | own_python.kept_locale()
    wanted = command, at_start, inheritance.of_this_thread()
    complaint = b""
    with _lock:
        for ended in readable(_living, 0):
            del _living[ended]
            with suppress(ChildProcessError):  # it is ours only if we adopt orphans, as a container's pid 1 does
                os.waitid(_P_PIDFD, ended, os.WEXITED)
            os.close(ended)
        for _ in range(_TRIES):
            if not (_server and _server.start == wanted and _server.is_usable()):
                if _server:
                    _server.stop()
                _server = _Server(*wanted)
                complaint = _server.await_start()
            if (supervisor := _server.spare(next_kind)) is None:
                _server.stop()
                _server = None
            elif supervisor.take(fds):
                return supervisor
    raise SandboxError(f"no supervisor could be started ({complaint[-2000:]!r})", "run 'chioctl doctor'")


def _close(line: socket.socket, pidfd: int) -> None:
    line.close()
    os.close(pidfd)


def _stop(requests: socket.socket, owner: int) -> None:
    """Its runs go on."""
    with requests:
        if os.getpid() == owner:
            requests.shutdown(socket.SHUT_RDWR)


def _forget() -> None:
    """A forked child gets a server of its own, and must keep no way to ours."""
    global _lock, _server
    if _server:
        _server.stop()
    while _living:
        os.close(_living.popitem()[0])
    _lock, _server = threading.RLock(), None


os.register_at_fork(after_in_child=_forget)
