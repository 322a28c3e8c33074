"""What a broker asks, what a guard is shown, and what a refusal says."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from chio_sandbox.errors import ChioError
from chio_sandbox.kernel import network, paths
from chio_sandbox.kernel.receipts.canonical import Json

Kind = Literal["file", "folder", "link", "special", "device"]  # public, as `Change.kind`
Access = Literal["read", "write"]


class Action(Enum):
    SEE = "see"  # learn that the name exists, and its attributes
    READ = "read"
    EDIT = "edit"  # change the bytes
    ALTER = "alter"  # change the mode, times or extended attributes
    REMOVE = "remove"
    PLACE = "place"  # make the name, or replace what it names
    ALIAS = "alias"  # make a hard link to the file


READING = (Action.READ, Action.SEE)


class Touch(Struct):
    """One thing that a call does to one path."""

    action: Action
    path: str
    kind: Kind | None = None  # PLACE: what comes to be there
    mode: int = 0  # the permission bits being set
    content: bytes | None = None  # PLACE: a symlink's target
    source: str | None = None  # PLACE by rename or hard link: the current path
    linked: bool = False  # PLACE: a hard link, so the source keeps its name
    moved: bool = False  # REMOVE: it lives on under another name

    @property
    def access(self) -> Access:
        return "read" if self.action in READING else "write"


class Cost(NamedTuple):
    """What a priced call asks the kernel to hold, in nano-dollars.

    The kernel holds up to `most`, but beyond `enough` it leaves others half of what `least` would leave them.
    With less than `enough` left, the call first waits for other holds to settle. Below `least` it is refused.
    """

    least: int
    enough: int
    most: int


class Call(Struct):
    server: str
    tool: str
    parameters: Json
    touches: tuple[Touch, ...] = ()
    cost: Cost | None = None
    defect: str | None = None  # why the broker can't carry it out safely; the kernel refuses with these words
    preview: str = ""  # shown to whoever is asked to approve it, and never recorded

    @property
    def is_exec(self) -> bool:
        """A program's start. No grant names it, so it is never counted, asked about or proved."""
        return self.tool == "exec" and self.server == "process"


class Hold(Struct, frozen=True):
    """Money that counts as spent until it is settled."""

    id: str
    amount: int  # nano-dollars
    call: Call


def resource_of(call: Call) -> str:
    """What grants call the thing that a call is about."""
    if call.touches:
        return call.touches[0].path
    if call.is_exec and call.parameters.get("file"):
        return paths.from_wire(call.parameters["file"])
    if call.server == "net":
        return f"/net/{network.show_target(call.parameters.get('host', ''), call.parameters.get('port'))}"
    return f"/{call.server.replace('.', '/', 1)}/{call.tool}"


def file_call(op: str, *touches: Touch, **details: object) -> Call:
    """The first touch names the call. One that also writes is a write."""
    tool = "read"
    for touch in touches:
        if touch.action not in READING:
            tool = "write"
    return Call("fs", tool, {"op": op, "path": paths.to_wire(touches[0].path), **details}, touches)


class Refusal(Struct, frozen=True):
    guard: str  # "kernel" for the kernel's own checks
    reason: str
    touch: Touch | None = None
    term: str = ""  # which of the terms of admission it failed
    needs: str = ""  # the tier or the further resource that stood in its way, for a remedy to name


class Refused(ChioError):
    """Raised once the deny receipt is in the log."""

    code = "refused"

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.reason)
        self.refusal = refusal


class Undecided(Exception):
    """The call waits for a person, or for money that others hold. Nothing is recorded yet.

    Bring the same call again once `is_ready()`, or give it up with `Kernel.abandon`.
    """

    def __init__(self, call: Call, is_ready: Callable[[], bool]) -> None:
        super().__init__("the call is waiting")
        self.call, self.is_ready = call, is_ready


class Files(Protocol):
    """Facts about protected files. No method follows a symlink, and one that can't tell raises."""

    def kind(self, path: str) -> Kind | None:
        """None if nothing is there."""

    def content(self, path: str) -> bytes:
        """A file's bytes or a symlink's target. Raises if the file is too large to judge."""

    def size(self, path: str) -> int: ...

    def piece(self, path: str, offset: int, size: int) -> bytes:
        """Read a byte range from a file of any size."""

    def walk(self, path: str) -> Iterator[tuple[str, Kind]]:
        """All that lies beneath a directory."""

    def is_tracked(self, path: str) -> bool:
        """Whether git's index holds exactly this content."""

    def is_in_history(self, path: str) -> bool:
        """Whether git's objects hold exactly this content."""

    def tracked_content(self, path: str) -> bytes:
        """What git's index holds under this name. Empty if nothing."""

    def is_own(self, path: str) -> bool:
        """Whether the worker was the last to write this file."""

    def is_linked(self, path: str) -> bool:
        """Whether the file has another hard link."""

    def is_locked_outside(self, path: str) -> bool:
        """Whether a process outside this run holds a lock on the file."""


def has_second_name(touch: Touch, files: Files) -> bool:
    """Whether the touch leaves a file at its path that can be reached by another name too."""
    return touch.action is Action.ALIAS or touch.linked or (touch.source is not None and files.is_linked(touch.source))


class Guard:
    """Objects to touches that the grant covers. A guard that raises has refused."""

    name: str
    hides = False  # whether it ever objects to Action.SEE; look-ups skip the others
    judges_reads = True  # whether it ever objects to Action.READ; reads skip the others
    by_path = False  # whether its verdict on a read depends on the path alone, and not on the file

    def objection(self, touch: Touch, files: Files) -> str | None:
        raise NotImplementedError

    def set_read_check(self, may_read: Callable[[str], bool]) -> None:
        """Receive a test of what the worker may read. A verdict based on an unreadable file would leak its content."""

    def withheld(self, path: str) -> Sequence[tuple[int, int]]:
        """For a file whose open was just admitted, the start and end of each part that must read as zeros, in order."""
        return ()

    def conclude(self, files: Files) -> Iterable[str]:
        """Called after the worker has exited. Returns lines for the summary."""
        return ()
