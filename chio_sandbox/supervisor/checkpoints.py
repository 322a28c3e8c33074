"""Telling the shared ledger how far a log has come, so that its machine can't rewrite it unnoticed."""

import time
from contextlib import suppress

from chio_sandbox.errors import StateError
from chio_sandbox.store.fleet import Checkpoint, FleetStore

CHECKPOINT_SECONDS = 10.0


class Checkpoints:
    """Only a log's start must arrive, so that no run goes unheard of."""

    def __init__(self, ledger: FleetStore, run: str, key: str) -> None:
        self._ledger, self._run, self._key = ledger, run, key
        self._told, self._due_at = 0, 0.0
        ledger.record([Checkpoint(run, key, 0, "")])

    def tell(self, receipts: int, head: str, is_last: bool = False) -> None:
        """Only of what is on the disk, or a power cut would look like tampering."""
        if is_last or (receipts > self._told and time.monotonic() >= self._due_at):
            self._due_at = time.monotonic() + CHECKPOINT_SECONDS
            with suppress(StateError):  # whoever first verifies the log records its end
                self._ledger.record([Checkpoint(self._run, self._key, receipts, head, is_last)])
                self._told = receipts
