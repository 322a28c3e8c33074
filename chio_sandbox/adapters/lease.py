"""One sandbox's life in a harness: a fork, a session in it, and the end of both."""

import atexit
import logging
import threading
from collections.abc import Mapping
from typing import Any

import anyio

from chio_sandbox import AsyncSession, Fork, InputError, Session
from chio_sandbox.adapters.settings import ChioSettings

MAX_OUTPUT = 10 << 20  # of a stream, where the harness has no limit of its own
_MAX_LABEL = 256


def shell_status(returncode: int) -> int:
    """Harnesses expect a signal as a container's shell reports it."""
    return 128 - returncode if returncode < 0 else returncode


class Lease:
    """It ends with this program at the latest."""

    fork: Fork
    session: Session

    def __init__(
        self, settings: ChioSettings, labels: Mapping[str, object], *, keep: bool, logger: str = "chio_sandbox"
    ) -> None:
        self.keep = keep if settings.keep is None else settings.keep
        self._settings, self._logger = settings, logging.getLogger(logger)
        self._labels = {key: _as_label(value) for key, value in labels.items()}
        self._lock = threading.Lock()
        self._is_open = self.is_kept = False

    def open(self, fork_id: str | None = None) -> Session:
        """In that fork, or else a new one."""
        with self._lock:
            fork = self._settings.find_fork(fork_id) if fork_id else self._settings.computer().fork()
            if fork is None:
                raise InputError(
                    f"the project has no fork {fork_id}, which held this session's files",
                    "if it was applied or discarded, set the state's fork to None to go on in a new one",
                )
            self.fork = fork
            arguments: dict[str, Any] = {"environ": self._settings.environ(fork.computer.path)}
            arguments |= self._settings.model_extra or {}
            try:
                arguments["labels"] = {**self._labels, **arguments.get("labels", {})}
                self.session = self.fork.session(grant=self._settings.grant, **arguments)
            except BaseException:
                if not fork_id:
                    self.fork.discard()
                raise
            self._is_open = True
            atexit.register(self.close)
            return self.session

    def close(self) -> None:
        with self._lock:
            was_open, self._is_open = self._is_open, False
            if not was_open:
                return
            self.session.close()
            try:
                self.is_kept = self.keep and bool(self.fork.changes())
                if not self.is_kept:
                    self.fork.discard()
            except InputError as error:  # a person has removed it or is using it, which should fail no sample
                self._logger.warning("chio: %s", error, extra={"markup": False})
            for line in self.summary():
                self._logger.info("chio: %s", line, extra={"markup": False})  # a worker chose the paths in it
            atexit.unregister(self.close)  # only now, so that an exit waits for another thread's close

    async def open_async(self, fork_id: str | None = None) -> AsyncSession:
        try:
            return await AsyncSession(lambda: self.open(fork_id)).open()
        except BaseException:  # a cancelled thread goes on, and `close` waits for it
            await self.close_async()
            raise

    async def close_async(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.close)

    def summary(self) -> list[str]:
        """For the person, once it is closed. The model isn't told, since a refusal shows that a hidden name exists."""
        return [line for line in self.session.messages if self.is_kept or f"chioctl diff {self.fork.id}" not in line]


def _as_label(value: object) -> str:
    return "".join(each if each.isprintable() else "?" for each in str(value)).strip()[:_MAX_LABEL] or "?"
