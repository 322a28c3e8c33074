"""Messages between the supervisor and the processes that set the sandbox up. No worker ever holds this."""

import json
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

_MAX_BYTES = 1 << 16
_MAX_DESCRIPTORS = 253  # the most that Linux passes at once


class Message(Struct, frozen=True):
    kind: str
    details: dict[str, Any]
    fds: list[int]


class StepFailed(Exception):
    def __init__(self, step: str, code: int, detail: str) -> None:
        super().__init__(f"{step}: {detail}")
        self.step, self.code, self.detail = step, code, detail


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(first), cls(second)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, kind: str, fds: Sequence[int] = (), **details: object) -> None:
        socket.send_fds(self._socket, [json.dumps([kind, details]).encode()], fds)

    def receive(self) -> Message | None:
        """None once the other side has gone."""
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, _MAX_BYTES, _MAX_DESCRIPTORS)
        except ConnectionResetError:
            return None
        for fd in fds:
            os.set_inheritable(fd, False)
        if not data:
            return None
        kind, details = json.loads(data)
        return Message(kind, details, fds)

    @contextmanager
    def ending_process(self) -> Iterator[None]:
        """The whole life of a forked child: it reports any failure, and never returns into its parent's code."""
        try:
            yield
            os._exit(0)
        except StepFailed as failure:
            self.send("failed", step=failure.step, code=failure.code, detail=failure.detail)
        except BaseException as error:
            self.send("failed", step="set the sandbox up", code=0, detail=repr(error))
        finally:
            os._exit(125)


@contextmanager
def step(name: str) -> Iterator[None]:
    """A failure here ends the launch, and is reported as "can't NAME"."""
    try:
        yield
    except OSError as error:
        raise StepFailed(name, error.errno or 0, error.strerror or str(error)) from None
