"""All that a back end tells the supervisor while a sandbox lives. Paths are bytes, since they need not be UTF-8."""

from typing import Literal

from msgspec import Struct


class Message(Struct, frozen=True, tag=True, kw_only=True):
    fds: tuple[int, ...] = ()  # the receiver owns them


class BrokerSockets(Message, frozen=True):
    names: tuple[str, ...]  # one for each listening socket


class RelayedSocket(Message, frozen=True):
    """The listener for the launch's next BindSocket. All of these come before BrokerSockets."""


class ControlSocket(Message, frozen=True):
    pass


class StreamEnds(Message, frozen=True):
    names: tuple[str, ...]  # one for each descriptor


class CacheChanges(Message, frozen=True):
    """The directory that takes the run's changes to one build cache."""

    path: bytes


class Stopped(Message, frozen=True):
    """The command was suspended from its terminal."""


class NestingRefused(Message, frozen=True):
    """A program asked for a namespace of its own."""

    program: str


class Starting(Message, frozen=True):
    """A program waits to start. It carries its words, as `descriptors.packed`.

    What Linux would not let us read is empty.
    """

    call: int
    name: bytes  # the last part of the path that was asked for
    file: bytes  # where that path leads
    cwd: bytes


class StartsUnseen(Message, frozen=True):
    """This host gives us no way to hear of the programs that start."""


class WritingFixed(Message, frozen=True):
    """The worker will never be able to write outside the places that it was launched with."""


class LimitMet(Message, frozen=True):
    limit: str
    pids: int  # the limit on processes that is in force


class LimitExceeded(Message, frozen=True):
    limit: Literal["memory", "shortage", "pids", "disk", "timeout", "expiry"]


class SetupFailed(Message, frozen=True):
    reason: str


class NoStart(Message, frozen=True):
    """The command's working directory could not be entered."""

    errno: int


class NoExec(Message, frozen=True):
    errno: int


class Exited(Message, frozen=True):
    code: int  # negative for a signal


class CommandEnded(Message, frozen=True):
    """A command that joined the run has ended. If it was killed by request, so has all that it started."""

    number: int
    code: int
    errno: int = 0  # why it got no process


Event = (
    BrokerSockets
    | RelayedSocket
    | ControlSocket
    | StreamEnds
    | CacheChanges
    | Stopped
    | NestingRefused
    | Starting
    | StartsUnseen
    | WritingFixed
    | LimitMet
    | LimitExceeded
    | SetupFailed
    | NoStart
    | NoExec
    | Exited
    | CommandEnded
)
