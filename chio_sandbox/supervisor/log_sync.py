"""Flushing a live run's log to the disk, so that a power cut loses only its last moments."""

import threading
from collections.abc import Callable

from chio_sandbox.errors import StateError
from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.store.lengths import LengthWriter
from chio_sandbox.store.logs import LogWriter

SYNC_SECONDS = 1.0


class Syncing:
    """Syncs the log in its own thread, so that no call waits for the disk and no long request delays a sync."""

    def __init__(
        self, recorder: Recorder, log: LogWriter, length: LengthWriter, tell: Callable[[int, str], None] | None = None
    ) -> None:
        self.failure: StateError | None = None
        self._recorder, self._log, self._length = recorder, log, length
        self._stopped = threading.Event()
        self._synced = 0, ""
        self._threads = [threading.Thread(target=self._sync_until_stopped, daemon=True)]
        if tell:  # in a thread of its own, so that a slow ledger delays no sync
            self._threads.append(threading.Thread(target=self._tell_until_stopped, args=[tell], daemon=True))
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._stopped.set()
        for thread in self._threads:
            thread.join()

    def _tell_until_stopped(self, tell: Callable[[int, str], None]) -> None:
        while not self._stopped.wait(SYNC_SECONDS):
            tell(*self._synced)

    def _sync_until_stopped(self) -> None:
        try:
            while not self._stopped.wait(SYNC_SECONDS):
                self._recorder.sign_all()
                if (position := self._recorder.position()) > self._synced:
                    self._log.sync()
                    self._length.note_synced(position[0])
                    self._synced = position
        except StateError as error:
            self.failure = error
