"""Every message between the supervisor and the processes that set the sandbox up, in the order of a launch.

    supervisor -> anchor   Arguments
    anchor -> supervisor   Unshared
    supervisor -> anchor   IdmappedMount (any number), Proceed
    init -> supervisor     Started, Mounted, then the events in `confine.events`, and Filtered
    init -> anchor         BareView
    supervisor -> init     Runnable, then Signal and StartCommand
    supervisor -> anchor   Echo or Sync, each answered by Done

Any child may send Failed in place of its next message. The process that mounts a fork uses Unshared, Proceed
and Mounted. No worker ever holds a channel.

The seccomp back end's init waits for Arguments, Unshared and Runnable, sends Filtered for each command, and holds a
thread from each Paused until its Resume. `seccomp/builder.py` has the messages that make its namespaces.
"""

from chio_sandbox.confine.events import Event, Message


class Arguments(Message, frozen=True):
    """Carries the launch, as `afresh.start` packs it."""


class Unshared(Message, frozen=True):
    """The user namespace exists and needs its id maps. From the anchor, it carries the channel for Echo and Sync."""


class IdmappedMount(Message, frozen=True):
    path: bytes


class Proceed(Message, frozen=True):
    has_cgroup: bool = False


class Started(Message, frozen=True):
    """Brings init's pidfd."""


class Mounted(Message, frozen=True):
    """Brings /dev/fuse, or a fork's merged tree."""


class BareView(Message, frozen=True):
    """Carries the FUSE mount without its submounts, and the sandbox's /proc."""


class Filtered(Message, frozen=True):
    """Brings the listener of the worker's seccomp filter, if the host has one to spare."""


class Runnable(Message, frozen=True):
    """If programs are limited, it carries their paths, as `descriptors.packed`."""

    loaders: tuple[bytes, ...] = ()
    filters: tuple[bytes, ...] = ()  # for the seccomp back end's wall


class Signal(Message, frozen=True):
    number: int
    command: int | None = None  # one that has joined, or else the run's own


class StartCommand(Message, frozen=True):
    """Carries the job, and its caller's connection."""

    number: int


class Echo(Message, frozen=True):
    action: str
    path: bytes
    target: bytes
    kind_bits: int


class Sync(Message, frozen=True):
    pid: int
    locked: bytes


class Done(Message, frozen=True):
    pass


class Paused(Message, frozen=True):
    """A thread is about to make a traced call. With `result`, it has just made it."""

    thread: int
    call: int
    arguments: list[int]
    result: int | None = None


class Resume(Message, frozen=True):
    """For a program that may start, it carries the words that the program must get, as `descriptors.packed`."""

    thread: int
    error: int = 0
    program: bytes = b""  # the host's path to start in place of the call's own path and words, if those won't do
    mapped: tuple[bytes, ...] = ()  # the host's paths of the program and its loader, and no other file may be mapped


class Swapped(Message, frozen=True):
    """Linux loaded something other than the program that Resume named, so init killed the process."""

    program: bytes


class Failed(Message, frozen=True):
    step: bytes
    code: int
    detail: bytes


AnyMessage = (
    Arguments
    | Unshared
    | IdmappedMount
    | Proceed
    | Started
    | Mounted
    | BareView
    | Filtered
    | Runnable
    | Signal
    | StartCommand
    | Echo
    | Sync
    | Done
    | Paused
    | Resume
    | Swapped
    | Failed
) | Event
