"""How a run ended."""

from typing import Literal

from msgspec import Struct, field

from chio_sandbox.supervisor.tally import Tally

Ending = Literal[
    "exit",
    "signal",
    "no_exec",
    "no_start",
    "timeout",
    "expiry",
    "memory",
    "pids",
    "refusals",
    "log",
    "failure",
]

TIMED_OUT, SANDBOX_FAILED, KILLED = 124, 125, 137
STATUS_OF: dict[Ending, int] = {
    "timeout": TIMED_OUT,
    "expiry": TIMED_OUT,
    "memory": KILLED,
    "pids": KILLED,
    "refusals": KILLED,
    "log": KILLED,
    "no_start": SANDBOX_FAILED,
    "failure": SANDBOX_FAILED,
}


class Outcome(Struct):
    run: str
    log: str
    status: int = SANDBOX_FAILED
    ended_by: Ending | None = None
    detail: str = ""
    memory_limiter: str = "watchdog"
    met_pids: bool = False
    tally: Tally = field(default_factory=Tally)

    def fail(self, detail: str) -> None:
        """The first failure is the one to report."""
        if self.ended_by != "failure":
            self.ended_by, self.status, self.detail = "failure", SANDBOX_FAILED, detail
