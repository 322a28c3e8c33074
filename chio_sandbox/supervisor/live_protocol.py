"""What `chioctl allow` and a supervisor say to each other: one request and one reply on each connection."""

import json
import socket
from typing import Any

import msgspec
from msgspec import Struct

from chio_sandbox.brokers.credentials.credential import Unlocked
from chio_sandbox.config.options import RunOptions
from chio_sandbox.errors import InputError
from chio_sandbox.linux import descriptors

_MAX_BYTES = 128 << 10


class AllowRequest(Struct, frozen=True, tag=True):
    options: RunOptions  # with `cwd`
    home: str
    by: str
    question: str | None = None  # if set, what that question asks for takes the place of the options
    once: bool = False
    credentials: dict[str, Unlocked] = {}  # with their keys, for the network broker
    met: "Needs | None" = None  # it comes with two descriptors for each directory, and then the listeners


class Needs(Struct, frozen=True, tag=True):
    """What a confined supervisor can't do for itself. It comes with init's pidfd, and nothing has changed."""

    directories: list[str]  # to write in
    ports: list[int]  # to listen on, in the sandbox


class Granted(Struct, frozen=True, tag=True):
    """It comes with init's pidfd, and with what is still to be made in the sandbox."""

    grant_id: str
    places: dict[str, bool]
    symlinks: dict[str, str]
    seconds_cached: float  # how long Linux may still take a new name for absent


class Failure(Struct, frozen=True, tag=True):
    kind: str  # the name of a ChioError's class
    cause: str
    remedy: str | None


Reply = Needs | Granted | Failure


def send(connection: socket.socket, message: AllowRequest | Reply, fds: list[int]) -> None:
    # msgspec's own JSON refuses the surrogates that stand for a file name's undecodable bytes.
    data = json.dumps(msgspec.to_builtins(message)).encode()
    if len(data) > _MAX_BYTES or len(fds) > descriptors.MAX_PASSED:
        raise InputError("that is too much for one grant", "name fewer paths and hosts at a time")
    socket.send_fds(connection, [data], fds, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket, kind: Any) -> tuple[Any, list[int]]:
    data, fds = descriptors.receive(connection, _MAX_BYTES)
    try:
        return msgspec.convert(json.loads(data), kind), fds
    except (ValueError, msgspec.ValidationError):  # the other side has gone, or is of another version
        raise ConnectionAbortedError from None
