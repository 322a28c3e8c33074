"""What the supervisor's parts of this back end ask of each other."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, Protocol

from msgspec import Struct

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.target import Target
from chio_sandbox.confine.seccomp.caller import Thread

Caller = Thread  # the one that waits in a call


class Give(Struct, frozen=True):
    """The call returns a copy of this descriptor. The dispatcher closes ours."""

    fd: int
    closes_on_exec: bool


class Continue(Struct, frozen=True):
    """Linux makes the call. Only for a decision that registers alone have settled."""


class Wait(Struct, frozen=True):
    """`work` runs in a thread of its own, and touches no shared state. Then `finish` runs in the dispatcher's."""

    work: Callable[[], int]
    finish: Callable[[int], "Answer"]
    cancel: Callable[[], None]  # makes `work` end, since a signal has interrupted the call


Answer = int | Give | Continue | Wait
Handler = Callable[..., Answer]  # takes a Caller, then its row's arguments; raises OSError, Refused or Undecided


class CallFamily(Protocol):
    @property
    def handlers(self) -> Mapping[str, Handler]: ...


class Place(Target, kw_only=True):
    """Something that exists in the worker's view. Only what is served goes through `operations/`.

    What is served and has no resource is the made-up frame: reading `pinned` takes no admission, and changing it does.
    """

    shown: str  # its path in the view
    kind: Literal["served", "writable", "read-only", "device", "proc", "nameless"]
    mount: str  # links and renames stay within one
    pinned: Pinned  # with O_PATH; the caller's `held` closes it
    is_fixed: bool = False  # a mount point, or on the way to one: removing, moving or replacing it gives EBUSY
    most_access: int = os.R_OK | os.W_OK  # for what is nameless, that of the descriptor which led to it


class Processes(Protocol):
    def is_ours(self, pid: int) -> bool: ...

    def pids(self) -> Iterable[int]: ...
