"""What passes between the caller, Ray's driver and the nodes."""

from typing import Any, Literal

from msgspec import Struct

from chio_sandbox.tasks.task import Task

STOP, GIVE_UP = "stop", "give up"  # from the caller; after the first, running tasks still bring back their work
STDOUT, STDERR, DIFF, LOG = FILES = "stdout", "stderr", "changes.patch", "log.jsonl"


class Batch(Struct, frozen=True):
    """What all the tasks of one call share. It holds no key: each node has its own."""

    id: str
    grant: str
    is_shared: bool  # the grant is in a ledger that several machines use
    settings: tuple[dict[str, Any], str] | None
    cpus: float
    attempts: int


class Assignment(Struct, frozen=True):
    batch: Batch
    task: Task
    key: str  # names one attempt at one task


class Attempt(Struct):
    """A node's word. An "unfit" node can't take the task, and a "refused" task is more likely at fault itself."""

    key: str
    outcome: Literal["ran", "lost", "unfit", "refused"] = "lost"
    reason: str = ""
    machine: str = ""
    fork: str | None = None  # reported before the launch, so without it nothing was spent
    run: str | None = None
    commit: str | None = None
    was_stopped: bool = False
    messages: list[str] = []
    files: dict[str, bytes] = {}


class Finished(Struct, frozen=True):
    number: int
    attempts: list[Attempt]
    was_stopped: bool
