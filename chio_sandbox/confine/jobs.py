"""What is said about one command that joins a live run, on a connection of its own to the live socket.

    caller -> supervisor     Join, then any SendSignal; hanging up ends the command's tree
    keeper -> caller         Begun or NotBegun, then perhaps Executed
    supervisor -> caller     Ended

No command inherits the connection.
"""

import socket
from typing import Literal

from msgspec import Struct, msgpack

from chio_sandbox.confine.streams import StreamPlan
from chio_sandbox.linux import descriptors

_MAX_BYTES = 1 << 13

Action = Literal["run", "read", "write", "enter"]


class Job(Struct, frozen=True):
    """The two transfers copy the file `words[0]` to standard output, or from standard input, and exit with an errno."""

    action: Action
    words: list[bytes]
    streams: StreamPlan
    cwd: bytes = b""  # from the run's own
    variables: dict[bytes, bytes] = {}  # beside the run's own
    tells_of_start: bool = False  # with an Executed, even if all goes well


class Join(Struct, frozen=True, tag=True):
    """It carries the Job, as `descriptors.holding`."""

    timeout: float | None


class SendSignal(Struct, frozen=True, tag=True):
    number: int


class Begun(Struct, frozen=True, tag=True):
    """It carries the caller's ends of the streams."""

    names: list[str]
    cwd: bytes  # the run's own


class NotBegun(Struct, frozen=True, tag=True):
    errno: int
    is_about_cwd: bool = False


class Executed(Struct, frozen=True, tag=True):
    errno: int  # 0 once it takes signals; a failure may still follow


class Ended(Struct, frozen=True, tag=True):
    code: int  # negative for a signal
    timed_out: bool
    log: tuple[int, int]  # the bytes that the run's log gained meanwhile
    spent: int  # nano-dollars


Said = Join | SendSignal | Begun | NotBegun | Executed | Ended
_DECODER: "msgpack.Decoder[Said]" = msgpack.Decoder(Said)


def send(connection: socket.socket, message: Said, *fds: int) -> None:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, b"".join(fd.to_bytes(4, "little") for fd in fds))]
    connection.sendmsg([msgpack.encode(message)], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Said | None, list[int]]:
    """None once the other side has gone."""
    try:
        data, fds = descriptors.receive(connection, _MAX_BYTES)
    except ConnectionResetError:  # it left something unread; Linux says that once, before its last messages
        return receive(connection)
    return (_DECODER.decode(data) if data else None), fds
