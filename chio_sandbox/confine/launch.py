"""A launch as a flat, typed value. `planning` makes it, and a back end carries it out without deciding anything."""

from typing import Literal

from msgspec import Struct

from chio_sandbox.confine.streams import StreamPlan

BACKENDS = AUTO, NAMESPACES, SECCOMP = "auto", "namespaces", "seccomp"
HOME = "/home/chio-worker"
SESSION = ("(session)",)  # in place of the command of a run that only others join
CONTROL_DIR = "/run/chio"
CONVERSATIONS = ".conversations"  # in a kept home, with a directory for each
SHARED_CONVERSATION = "shared"  # for runs that have none of their own, and for what 0.1.0 left
CONVERSATION_LINK = f"{CONTROL_DIR}/conversation"
TOOL_LISTS, TOOL_LISTS_LINK = ".tool-lists", f"{CONTROL_DIR}/tool-lists"  # the same, for files that list tools
LAST_TOOL_LISTS = "last"  # for a run that brings none


class Traits(Struct, frozen=True):
    """All that the rest of the package needs to know of how back ends differ."""

    has_mounts: bool  # its view is made of mounts, whose names Linux caches, and a live run can get more
    has_udp: bool
    ends_on_full_scratch: bool  # it may end such a run, where a tmpfs would only refuse the write


TRAITS = {
    NAMESPACES: Traits(has_mounts=True, has_udp=True, ends_on_full_scratch=False),
    SECCOMP: Traits(has_mounts=False, has_udp=False, ends_on_full_scratch=True),
}


class Identity(Struct, frozen=True):
    uid: int
    gid: int
    user: str
    group: str


class Limits(Struct, frozen=True):
    memory: int | None = None
    pids: int = 4096
    timeout: float | None = None
    scratch: int = 4 << 30
    log: int = 4 << 30
    reserve: int | None = None  # of each disk; None goes by the disk's size
    refusals: int = 20_000
    subworkers: int = 16  # at once


class HomeFile(Struct, frozen=True):
    path: str  # relative to the worker's HOME
    content: str
    replaces: bool  # whether it is written over one that a kept home has already
    copy_of: str = ""  # a host's file; such a copy lies in the control directory, where it is read-only
    lists_tools: bool = False  # so runs that share a kept home may each need another

    @property
    def control_name(self) -> str:
        return "home-" + self.path.replace("%", "%25").replace("/", "%2F")


class ResumeSettings(Struct, frozen=True):
    """How an agent continues a conversation, as [run.resume] says."""

    command: tuple[str, ...] = ()
    directory: str = ""  # where it keeps conversations, relative to the worker's HOME
    arguments: tuple[str, ...] = ()
    headless: tuple[str, ...] = ()  # in place of `arguments`, for a command with a word of `headless_if`
    headless_if: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # options with a value that carry over
    own: tuple[str, ...] = ("--continue", "--resume", "resume")  # words that ask the agent itself to continue


class Operation(Struct, frozen=True):
    """One step in building the worker's file system, on top of what the file broker serves."""

    path: str  # in the worker's view


class MakeDir(Operation, frozen=True):
    """This and the next two make a name in scratch space, unless it is there already."""


class MakeFile(Operation, frozen=True):
    pass


class MakeSymlink(Operation, frozen=True):
    target: bytes


class CopySymlink(Operation, frozen=True):
    """Cover one of the broker's with its like, since Linux asks the broker each time that it follows one."""

    target: bytes


class BindServed(Operation, frozen=True):
    """Show the file broker's own tree again, where scratch space covers it."""


class BindDevice(Operation, frozen=True):
    pass


class BindHome(Operation, frozen=True):
    source: str


class BindSocket(Operation, frozen=True):
    """A socket of the network broker's, which stands for the host's at that path."""


class MountPrivate(Operation, frozen=True):
    kind: Literal["proc", "devpts", "mqueue"]


class MountControl(Operation, frozen=True):
    """A read-only directory with these files, and the socket over which the worker asks its supervisor."""

    files: dict[str, bytes]
    symlinks: dict[str, str] = {}


class MountScratch(Operation, frozen=True):
    mode: int
    watched: tuple[str, ...] | None = None  # if set, its initial directories; the broker then sees failed look-ups


class HostMount(Operation, frozen=True):
    """Something of the host's that the worker reads with no receipt."""

    source: str
    idmapped: bool  # whether root's worker gets root's access to it


class BindFile(HostMount, frozen=True):
    pass


class MountReadOnly(HostMount, frozen=True):
    pass


class MountOverlay(HostMount, frozen=True):
    masks: dict[str, str | None]  # each path is hidden, or replaced by this text
    # Writes go to scratch space. Where overlayfs fails, a cache starts empty and an amendable directory is read-only.
    kind: Literal["read-only", "cache", "amendable"]
    needs_xattrs: bool = False
    reports_changes: bool = False


class BindBeneathMask(Operation, frozen=True):
    """Show one directory of an overlay's source that the overlay masks."""

    overlay: str


class Launch(Struct, frozen=True):
    command: tuple[str, ...]  # empty for a session, which lives until it is sent a signal to end
    cwd: str
    variables: dict[str, str]
    who: Identity
    limits: Limits
    expires: float  # seconds until the grant ends
    streams: StreamPlan
    operations: tuple[Operation, ...]  # parents come before their children
    writable: tuple[str, ...]  # where Landlock leaves every right
    listeners: tuple[tuple[str, int], ...]  # the name and port of each broker on the private loopback
    foreign_addresses: tuple[str, ...]  # granted addresses in 127.0.0.0/8, which are the host's and not the worker's
    home_files: tuple[HomeFile, ...]
    tool_settings: dict[str, str]  # files that are written unless the worker has changed them
    home_symlinks: dict[str, str]
    conversations_at: str = ""  # the path in HOME that is to lead to this run's conversation
    library_path: str = ""  # LD_LIBRARY_PATH for our own processes, without what a worker can write

    @property
    def kept_home(self) -> str | None:
        return next((each.source for each in self.operations if isinstance(each, BindHome)), None)
