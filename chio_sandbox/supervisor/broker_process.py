"""The supervisor's handle on one HTTP broker's process.

Every run has a network broker, and most never use it. So what only a busy broker needs is imported late.
"""

import os
import select
import signal
import socket
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from chio_sandbox.errors import ChioError
from chio_sandbox.kernel.admission import Kernel
from chio_sandbox.linux import descriptors, own_python
from chio_sandbox.planning.broker_ports import HttpBroker
from chio_sandbox.planning.environment import for_python
from chio_sandbox.planning.plan import Plan
from chio_sandbox.policy.resources import writable_under

# A child of the confined supervisor could make no socket. So a shell starts early, and becomes the broker on a word.
_WAITING_SHELL = ("/bin/sh", "-c", 'cd / && unset PWD OLDPWD && read -r word && exec "$@"', "chio-broker")
_NOT_A_USE = ("supply", "ports")  # these become readable when the sandbox ends
_SECONDS_TO_STOP, _SECONDS_TO_LOAD = 1, 20
_SECONDS_TO_RECORD = 5  # the last request may be waiting for the database
_FOR_A_PROXY = ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY")


class BrokerProcess:
    """Create this on the main thread (PR_SET_PDEATHSIG follows the thread), before the supervisor is confined."""

    def __init__(self, broker: HttpBroker, plan: Plan, environ: Mapping[str, str], launcher: Mapping[str, int]) -> None:
        """`launcher` has its sockets to the launcher, which it takes over."""
        self.failure: str | None = None
        self._broker, self._plan = broker, plan
        self._settings = broker.settings(plan.spec)
        self._environ = _chosen(environ, [*broker.load_variables().host_variables(self._settings), *_FOR_A_PROXY])
        self._sockets = [*launcher.items(), *broker.host_listeners(plan.spec)]
        self._thread: threading.Thread | None = None
        self._is_cut = self._is_awake = False
        self._is_late = not broker.is_expected(plan.spec)  # and has yet to load
        self.news: socket.socket | None = None
        if "news" in broker.more_sockets:
            self.news, heard = socket.socketpair(type=socket.SOCK_SEQPACKET)
            self._sockets.append(("news", heard.detach()))
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._pid = _start_waiting(theirs, broker.module("server"), for_python(environ))
        self._process = open(descriptors.of_process(self._pid), "rb", 0)  # noqa: SIM115
        if not self._is_late:
            self._wake()

    def serve(
        self,
        listeners: Sequence[tuple[str, int]],
        kernel: Kernel,
        salt: str,
        await_freshness: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """Pass this broker its own listeners. Connections wait in the listen backlog while it loads."""
        own = (self._broker.name, *self._broker.more_sockets)
        self._sockets += [(name, fd) for name, fd in listeners if name in own]
        # Once the run is ending, nothing reads the host's events any more.
        arguments = kernel, salt, lambda: None if self._is_cut else await_freshness(), say
        self._thread = threading.Thread(target=self._answer_all, args=arguments, daemon=True)
        self._thread.start()

    def cut(self) -> None:
        """Tell the broker to reset its connections and settle its holds. Thread-safe, and does not wait."""
        if not self._is_cut:
            self._is_cut = True
            # What the worker asked of a broker that is still loading must get its receipt, so that one is told later.
            if not (self._is_late and (self._is_awake or self._readable(0))):
                self._signal(signal.SIGTERM)

    def close(self) -> None:
        """Stop the broker. The kernel charges in full any hold that the broker has not settled."""
        self.cut()
        if self._thread:
            self._thread.join(_SECONDS_TO_LOAD if self._is_late else _SECONDS_TO_STOP)
        self._signal(signal.SIGKILL)
        if self._pid:
            os.waitpid(self._pid, 0)
            self._pid = 0
        if self._thread:
            self._thread.join(_SECONDS_TO_RECORD)
        self._close_sockets()
        self._channel.close()
        self._process.close()
        if self.news:
            self.news.close()

    def _wake(self) -> None:
        self._is_awake = True
        self._channel.sendall(b"\n")

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, ValueError):  # the latter, once it is closed
            descriptors.send_signal(self._process.fileno(), number)

    def _readable(self, milliseconds: int | None) -> Collection[int]:
        poller = select.poll()
        for fd in (self._channel.fileno(), *(fd for name, fd in [*self._sockets] if name not in _NOT_A_USE)):
            poller.register(fd, select.POLLIN)
        return dict(poller.poll(milliseconds))

    def _answer_all(
        self, kernel: Kernel, salt: str, await_freshness: Callable[[], None], say: Callable[[str], None]
    ) -> None:
        subject = f"the {self._broker.package} broker"
        try:
            if not self._is_awake:
                if self._channel.fileno() in self._readable(None):
                    raise EOFError
                self._wake()
            import pickle

            from chio_sandbox.brokers.http import protocol
            from chio_sandbox.planning.worker_trust import added_by_host
            from chio_sandbox.supervisor.monitor import Monitor

            monitor = Monitor(self._broker.package, kernel, await_freshness, say)
            names, fds = zip(*self._sockets, strict=True)
            roots = added_by_host(os.environ, writable_under(self._plan.spec))
            setup = protocol.BrokerSetup(
                [*names], self._settings, self._environ, salt, self._plan.state_directory, roots
            )
            socket.send_fds(self._channel, [b"\0"], fds)
            protocol.send(self._channel, pickle.dumps(setup))
            self._close_sockets()
            request = protocol.receive(self._channel)
            self._is_late = False
            if self._is_cut:
                self._signal(signal.SIGTERM)
            while True:
                protocol.send(self._channel, pickle.dumps(monitor.answer(request)))
                request = protocol.receive(self._channel)
        except (EOFError, ConnectionError):
            if not self._is_cut:
                self.failure = f"{subject} died; if nothing killed it, such as a lack of memory, please report this"
        except ChioError as error:
            self.failure = str(error)
        except Exception as error:  # its text might quote a request
            self.failure = f"{subject}'s request failed ({type(error).__name__}); please report this"
        self._signal(signal.SIGKILL)

    def _close_sockets(self) -> None:
        while self._sockets:
            os.close(self._sockets.pop()[1])


def _start_waiting(stdin: socket.socket, module: str, variables: Mapping[str, str]) -> int:
    """What it becomes is a fresh Python, which has nothing of our memory and none of our other descriptors."""
    actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, stdin.fileno(), 0)]
    actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (1, 2)]  # libraries log what servers send
    actions += [(os.POSIX_SPAWN_CLOSE, fd) for fd in map(int, os.listdir("/proc/self/fd")) if fd > 2]
    command = [*_WAITING_SHELL, *own_python.command("chio_sandbox.brokers.http.main"), module, str(os.getpid())]
    # In a group of its own, it is away from the terminal's signals.
    return os.posix_spawn(  # noqa: TID251 (it needs no setsid, and subprocess is slow to load)
        command[0], command, variables, file_actions=actions, setpgroup=0, setsigmask=(), setsigdef=[signal.SIGTERM]
    )


def _chosen(environ: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    return {name: environ[name] for name in names if name in environ}
