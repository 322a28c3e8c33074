"""Waiting for a ledger that is away."""

import time
from collections.abc import Callable
from typing import TypeVar

from chio_sandbox.errors import LedgerLost

_Value = TypeVar("_Value")


class LedgerPatience:
    """It waits once in an outage, and not for each action. `meanwhile` is called each second."""

    def __init__(self, seconds: float, meanwhile: Callable[[], None] = lambda: None) -> None:
        self._seconds, self._meanwhile = seconds, meanwhile
        self._away_since: float | None = None

    def retrying(self, action: Callable[[], _Value]) -> _Value:
        while True:
            try:
                value, self._away_since = action(), None
                return value
            except LedgerLost:
                self._away_since = self._away_since or time.monotonic()
                if time.monotonic() - self._away_since > self._seconds:
                    raise
            self._meanwhile()
            time.sleep(1)
