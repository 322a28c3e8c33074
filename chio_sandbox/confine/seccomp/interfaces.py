"""What the supervisor's parts of this back end ask of each other."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Literal, Protocol

from msgspec import Struct

from chio_sandbox.brokers.files.host import Pinned
from chio_sandbox.brokers.files.operations.target import Resolver, Target
from chio_sandbox.confine.seccomp.caller import Thread

Caller = Thread  # the one that waits in a call


class Give(Struct, frozen=True):
    """The call returns a copy of this descriptor. The door closes ours."""

    fd: int
    closes_on_exec: bool


class Proceed(Struct, frozen=True):
    """Linux makes the call. Only for a decision that registers alone have settled."""


class Wait(Struct, frozen=True):
    """`work` runs in a thread of its own, and touches no shared state. Then `finish` runs in the door's."""

    work: Callable[[], int]
    finish: Callable[[int], "Answer"]
    cancel: Callable[[], None]  # makes `work` end, since a signal has interrupted the call


Answer = int | Give | Proceed | Wait
Handler = Callable[..., Answer]  # takes a Caller, then its row's arguments; raises OSError, Refused or Undecided


class Family(Protocol):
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


class Paths(Resolver[Place], Protocol):
    """`at` is a descriptor of the caller's, or AT_FDCWD."""

    def find(self, caller: Caller, at: int, path: str, follows: bool = True) -> Place:
        """An empty path means `at` itself."""

    def find_name(self, caller: Caller, at: int, path: str, follows: bool = False) -> tuple[Place, str, Place | None]:
        """The directory, the last name, and what has that name. The name is "." where the path ends in no name.

        With a slash at the end, what is found is a directory. If nothing is, only a directory may get the name.
        A directory in a resource comes with no pin, since the operations make their own.
        """

    def name_again(self, held: list[int], fd: int) -> Place:
        """Where the file behind one of the supervisor's own descriptors is now. It may be nameless."""

    def require_access(self, place: Place, access: int) -> None:
        """Must precede each use of what isn't served, since the door may have rights that the worker lacks.

        It checks the mode bits and `most_access`, and gives EROFS for writing to what is read-only.
        """

    def link_text(self, caller: Caller, link: Place) -> bytes: ...

    def as_orphan(self, place: Place) -> Place:
        """A deleted file as what it last was, to be judged by that path. Any other place is returned as it is."""

    def note_link(self, existing: Place, made: Place) -> None: ...

    def open_dir(self, directory: Place) -> int:
        """A descriptor that the worker may hold."""

    def admit_listing(self, directory: Place) -> None:
        """At the open of one that is served, ahead of one call of `entries`."""

    def entries(self, caller: Caller, directory: Place) -> Iterable[tuple[str, int, int]]:
        """As `host.list_dir` but lazy, with mounts and without masks. It admits the listing of what is served."""

    def is_runtime_dir(self, shown: str) -> bool:
        """Whether a walk has just found that path to be a directory, where no worker can change it."""

    def number_above(self, caller: Caller, directory: Place) -> int:
        """The inode number of its ".."."""

    def open_special(self, caller: Caller, place: Place, flags: int) -> Give | Wait:
        """For a FIFO, a device, or anything in /proc or nameless."""

    def stand_in(self, status: os.stat_result, place: Place) -> None:
        """The worker is about to get this other file as that place."""


class Making(Protocol):
    def make_node(self, caller: Caller, at: int, path: str, mode: int) -> Place:
        """As mknod."""
