"""The supervisor's handle on the launcher, which is `brokers/launcher.py`."""

import pickle
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from chio_sandbox.brokers import launcher
from chio_sandbox.linux import descriptors, own_python

_SECONDS_TO_END = 10  # confined tool servers seal their logs


class LauncherProcess:
    """Create this before the supervisor is confined. `sockets` has the client's end for each table."""

    def __init__(self, tables: Mapping[str, launcher.Table], variables: Mapping[str, str]) -> None:
        self.sockets: dict[str, socket.socket] = {}
        self._turn = threading.Lock()
        by_descriptor = {}
        with ExitStack() as theirs:
            for name, table in tables.items():
                self.sockets[name], end = socket.socketpair(type=socket.SOCK_SEQPACKET)
                by_descriptor[theirs.enter_context(end).fileno()] = table
            given = theirs.enter_context(descriptors.holding("tables", pickle.dumps(by_descriptor)))
            self.process = subprocess.Popen(
                [*own_python.command(launcher.__name__), str(given)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[given, *by_descriptor],
                env=variables,
                start_new_session=True,  # away from the terminal and its signals
            )

    def start(self, name: str, fds: Sequence[int] = ()) -> list[int]:
        """Start a program of the supervisor's own table. Raises OSError."""
        with self._turn:
            return launcher.ask(self.sockets["supervisor"], name.encode(), fds)

    def close(self) -> None:
        """Call it once the brokers have gone."""
        for each in self.sockets.values():
            each.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_SECONDS_TO_END)
