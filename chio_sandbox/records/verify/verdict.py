"""What verifying says of one log."""

from typing import Literal, NamedTuple

# "unfinished" is for a log that stops early or is missing, where nothing shows whether it was interrupted or cut.
Status = Literal["ok", "tampered", "interrupted", "unfinished", "running"]


class LogVerdict(NamedTuple):
    log: str
    run: str | None
    status: Status
    receipts: int
    problem: str | None
    machine: str | None = None  # the name in the fleet of whoever signed it
