"""The owner's end of a link (`link_process.py`). It never waits longer than it is told to."""

import json
import os
import select
import socket
import subprocess
import sys
from typing import Any

from chio_sandbox.errors import BusyError, InputError, LedgerLost, StateError
from chio_sandbox.kernel import paths
from chio_sandbox.linux import own_python
from chio_sandbox.store.postgres import pulse
from chio_sandbox.store.postgres.address import Address

DIED = StateError("the link to the ledger died", "if nothing killed it, such as a lack of memory, please report this")
_SECONDS_TO_LOAD = 60
_ERRORS = {error.code: error for error in (BusyError, InputError, LedgerLost, StateError)}


class Link:
    def __init__(self, address: Address, state: str) -> None:
        self._name = address.name
        self._received, self._is_owed = bytearray(), False
        libraries = map(os.path.normpath, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        # libpq gets no PG* variable and no home, so it reads only the files that the URL names.
        variables = {"HOME": os.devnull}
        if needed := [path for path in libraries if paths.is_under_any(path, (sys.prefix, sys.base_prefix))]:
            variables["LD_LIBRARY_PATH"] = ":".join(needed)
        try:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._process = subprocess.Popen(
                    own_python.command("chio_sandbox.store.postgres.link_process"),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env=variables,
                    start_new_session=True,  # it goes on for the machine's other runs while its own is suspended
                )
        except OSError as error:
            raise StateError(
                f"can't start the link to the ledger ({error.strerror})", "check the limits on processes and memory"
            ) from None
        try:
            self.ask("open", [address.url, state], _SECONDS_TO_LOAD)
        except BaseException:
            self.end()
            raise

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None

    def end(self) -> None:
        self._socket.close()
        self._process.kill()
        self._process.wait()

    def ask(self, deed: str, detail: object, seconds: float) -> Any:
        """An answer that comes too late is dropped."""
        deadline = pulse.now() + seconds
        try:
            if self._is_owed:
                self._receive(deadline)
            self._is_owed = True
            self._socket.settimeout(seconds)
            self._socket.sendall(json.dumps([deed, detail]).encode() + b"\n", socket.MSG_NOSIGNAL)
            answer = self._receive(deadline)
        except (OSError, EOFError):
            raise StateError(DIED.cause, DIED.remedy) from None
        if "error" in answer:
            code, cause, remedy = answer["error"]
            raise _ERRORS[code](cause, remedy)
        return answer["result"]

    def _receive(self, deadline: float) -> Any:
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not self._received.endswith(b"\n"):
            if not poller.poll(max(deadline - pulse.now(), 0) * 1000):
                raise silence(self._name)
            if not (part := self._socket.recv(1 << 16)):
                raise EOFError
            self._received += part
        line, self._received, self._is_owed = self._received, bytearray(), False
        return json.loads(line)


def silence(name: str) -> LedgerLost:
    return LedgerLost(f"the ledger at {name} does not answer", "check its server, the network and CHIO_LEDGER")
