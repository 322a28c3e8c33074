"""What a confinement back end must offer. `backends.choose` picks one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Literal, Protocol

from chio_sandbox.brokers.files.layers import Layers
from chio_sandbox.confine.events import Event, Starting
from chio_sandbox.confine.launch import Launch
from chio_sandbox.linux.syscall_policy import Calls
from chio_sandbox.store.state_dir import StateDir

if TYPE_CHECKING:
    from chio_sandbox.brokers.files.service import FileService


class FileServer(Protocol):
    """Brings the worker's file calls to the file broker. An error from any method must end the run."""

    @property
    def readers(self) -> Mapping[int, Callable[[], None]]:
        """What to call when each descriptor is readable. One that raises EOFError is finished."""

    @property
    def host_events(self) -> int:
        """The descriptor in `readers` for the host's edits. It may stay busy after the worker has exited."""

    @property
    def has_waiters(self) -> bool:
        """Whether a call waits for a lock, so that `retry` is due soon."""

    @property
    def notes(self) -> list[str]:
        """Lines for the run's summary."""

    def retry(self) -> None: ...

    def tick(self) -> None: ...

    def follow_view(self) -> None:
        """The view has gained a resource."""

    def await_freshness(self) -> None:
        """Returns once the worker can see the host's edits so far. Any other thread may call it."""


class Confinement(Protocol):
    """One worker's confinement. The command can't start before its files are served."""

    @property
    def has_cgroup(self) -> bool: ...

    @property
    def namespaces(self) -> Sequence[str]:
        """The worker's own, as /proc names them."""

    @property
    def gone(self) -> int:
        """A descriptor that is readable once every process in the sandbox has ended."""

    @property
    def writable(self) -> Sequence[str]:
        """What the supervisor must be able to write for this back end's sake."""

    @property
    def forbidden(self) -> Calls:
        """The calls that the supervisor can do without."""

    def start(self) -> None:
        """Build the sandbox, in the background. This and `await_ready` raise SandboxError."""

    def await_ready(self) -> None: ...

    def begin(self) -> None:
        """The supervisor is in its Landlock domain, has no filter yet, and has no other thread."""

    def serve_files(self, service: "FileService", after_receipt: Callable[[], None]) -> FileServer: ...

    def fileno(self) -> int:
        """Readable when `next_event` won't block."""

    def next_event(self) -> Event | None: ...

    def limit_programs(self, files: Collection[str] | None, loaders: Collection[str]) -> None:
        """Have Linux start only these files, or any for None. The command waits for this."""

    def forward(self, ports: list[int], is_granted: bool) -> list[int]:
        """Lead further ports of localhost to the network broker. Returns those that need `LateSetup.listeners`.

        Until they are granted it changes nothing, and only raises SandboxError if it could not.
        """

    def is_waiting(self, start: Starting) -> bool: ...

    def answer(self, start: Starting, error: int) -> None:
        """For 0, the program starts."""

    def send_signal(self, number: int) -> None: ...

    def start_command(self, number: int, job: int, caller: int) -> None:
        """Carry out a `jobs.Job` in a new process, confined as the worker is. `joined.py` has all but the forking.

        A CommandEnded follows. The two descriptors stay the supervisor's.
        """

    def signal_command(self, number: int, signal: int) -> None:
        """SIGKILL ends all that the command has started."""

    def oom_kill(self) -> Literal["limit", "shortage"] | None:
        """Why Linux has killed a process for memory. Without a cgroup, that may have been another program's."""

    def kill(self) -> None: ...

    def close(self) -> None:
        """Returns when every process has gone."""


class LateSetup(Protocol):
    """What `chioctl allow` does for a supervisor, with the user's authority. Each raises SandboxError."""

    def writable(self, directory: str, beneath: str, variables: dict[str, str]) -> list[int]: ...

    def listeners(self, init: int, ports: list[int], variables: dict[str, str]) -> list[int]: ...

    def show(self, init: int, places: dict[str, bool], symlinks: dict[str, str], variables: dict[str, str]) -> None: ...


class Backend(Protocol):
    """Call `open_fork` before loading any key, and both before starting any thread, since they may fork."""

    def open_fork(
        self, state: StateDir, fork_id: str, say: Callable[[str], None]
    ) -> AbstractContextManager[Layers]: ...

    def launch(self, launch: Launch) -> Confinement: ...
