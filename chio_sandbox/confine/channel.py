"""A socket that carries the set-up messages, and their descriptors."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import msgpack
from msgspec.structs import replace

from chio_sandbox.confine.messages import AnyMessage, Failed
from chio_sandbox.linux import descriptors

_MAX_BYTES = 1 << 16
_DECODER: "msgpack.Decoder[AnyMessage]" = msgpack.Decoder(AnyMessage)


class StepFailed(Exception):
    def __init__(self, step: str, code: int, detail: str) -> None:
        super().__init__(f"{step}: {detail}")
        self.message = Failed(os.fsencode(step), code, os.fsencode(detail))


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(first), cls(second)

    @classmethod
    def of(cls, fd: int) -> "Channel":
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, message: AnyMessage) -> None:
        socket.send_fds(self._socket, [msgpack.encode(message)], message.fds)

    def hand_over(self, message: AnyMessage) -> None:
        """Send the message, then close our copies of its descriptors."""
        self.send(message)
        for fd in message.fds:
            os.close(fd)

    def receive(self) -> AnyMessage | None:
        """Return the next message, or None once the peer has closed its end."""
        try:
            data, fds = descriptors.receive(self._socket, _MAX_BYTES)
        except ConnectionResetError:  # the peer left something unread; Linux says that once, before its last messages
            return self.receive()
        return replace(_DECODER.decode(data), fds=tuple(fds)) if data else None

    @contextmanager
    def ending_process(self) -> Iterator[None]:
        """Wrap a forked child's work: report any failure, then _exit, so it never returns into its parent's code."""
        try:
            yield
            os._exit(0)
        except StepFailed as failure:
            self.send(failure.message)
        except BaseException as error:
            self.send(StepFailed("set the sandbox up", 0, repr(error)).message)
        finally:
            os._exit(125)


@contextmanager
def step(name: str) -> Iterator[None]:
    """A failure here ends the launch, and is reported as "can't NAME"."""
    try:
        yield
    except OSError as error:
        raise StepFailed(name, error.errno or 0, error.strerror or str(error)) from None
