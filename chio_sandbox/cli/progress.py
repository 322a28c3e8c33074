"""A progress bar, shown only on a terminal, and only once the work has proved long."""

import os
import sys
import time
from contextlib import suppress
from typing import Self

import click

_SECONDS_BEFORE_SHOWN = 0.7
_SECONDS_BETWEEN_FRAMES = 0.1
_WIDEST_BAR = 30


class ProgressBar:
    def __init__(self, label: str) -> None:
        self._label = label
        is_wanted = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._next_at = time.monotonic() + _SECONDS_BEFORE_SHOWN if is_wanted else float("inf")
        self._is_shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() < self._next_at or not total:
            return
        columns = 80
        with suppress(OSError):
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or columns
        width = max(min(_WIDEST_BAR, columns - len(self._label) - 9), 0)  # a line that wraps can't be redrawn
        filled = width * done // total
        bar = "#" * filled + "." * (width - filled)
        click.echo(f"\r{self._label} [{bar}] {100 * done // total:3}%", nl=False, err=True)
        self._next_at, self._is_shown = time.monotonic() + _SECONDS_BETWEEN_FRAMES, True

    def clear(self) -> None:
        """Before anything else is printed."""
        if self._is_shown:
            click.echo("\r\x1b[K", nl=False, err=True)
            self._is_shown = False
