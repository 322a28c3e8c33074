"""Signing the journal's entries, so that a call need not wait for its signature.

A quiet run signs them while the worker computes, and a busy one starts `signer_process.py`. No call waits for that:
the recorder itself signs whatever is overdue. So if the signer is slow, stopped or killed, only speed is lost.
"""

import fcntl
import os
from contextlib import suppress
from time import monotonic

from chio_sandbox.kernel.receipts.chain import Recorder
from chio_sandbox.linux import own_python
from chio_sandbox.store.logs import LogWriter

RECEIPTS_PER_DISK_CHECK = 128
_BUSY_SECONDS = 0.25  # for that many receipts
_IDLE_SECONDS = 3
_RECEIPTS_PER_EXCHANGE = 8
_SMALLEST_JOB, _LARGEST_JOB = 24, 128
_PIPE_BYTES = 256 << 10


class DeferredSigning:
    def __init__(self, recorder: Recorder, log: LogWriter) -> None:
        self._recorder, self._log = recorder, log
        self._waiting = recorder.waiting
        self._receipts = 0
        self._signer: _SignerProcess | None = None
        self._may_start = len(os.sched_getaffinity(0)) > 1
        self._checked_at = monotonic()

    def keep_bounded(self) -> None:
        self._receipts += 1
        if self._receipts % _RECEIPTS_PER_EXCHANGE:
            return
        try:
            if self._receipts % RECEIPTS_PER_DISK_CHECK == 0:
                # On a full disk, a change's receipt would stay in the journal until someone made room.
                self._recorder.changes_may_wait = self._log.has_ample_room()
                earlier, self._checked_at = self._checked_at, monotonic()
                if self._may_start and not self._signer and self._checked_at - earlier < _BUSY_SECONDS:
                    self._signer = _SignerProcess()
            if self._signer:
                self._exchange(self._signer)
        except (OSError, EOFError):
            self._may_start = False
            self.stop()

    def sign_next(self) -> bool:
        """Once a signer is at work, the supervisor's loop signs what a long pause leaves waiting."""
        if (self._signer and self._signer.has_answered) or not self._waiting:
            return False
        self._recorder.sign_next()
        return True

    def stop_if_idle(self) -> None:
        if monotonic() - self._checked_at > _IDLE_SECONDS:
            self.stop()

    def stop(self) -> None:
        if signer := self._signer:
            self._signer = None
            signer.end()

    def _exchange(self, signer: "_SignerProcess") -> None:
        if signer.has_job and (done := signer.result()):
            self._recorder.accept(done)
        if not signer.has_job and len(self._waiting) >= _SMALLEST_JOB:
            signer.give(self._recorder.job(_LARGEST_JOB))


class _SignerProcess:
    def __init__(self) -> None:
        from subprocess import DEVNULL, PIPE, Popen

        # With our umask of 0, a __pycache__ would be writable by all.
        command = own_python.command("chio_sandbox.supervisor.signer_process", "-B", without=("typing_extensions",))
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, cwd="/", env={}, start_new_session=True)
        assert self._process.stdin
        assert self._process.stdout
        self._jobs, self._results = self._process.stdin.fileno(), self._process.stdout.fileno()
        for fd in (self._jobs, self._results):
            os.set_blocking(fd, False)
            with suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self.has_job = self.has_answered = False
        self._unsent = self._received = b""

    def give(self, job: bytes) -> None:
        self.has_job, self._unsent = True, job + b"\0"
        self._send()

    def result(self) -> bytes | None:
        """None until all of it has come."""
        self._send()
        try:
            piece = os.read(self._results, _PIPE_BYTES)
        except BlockingIOError:
            return None
        if not piece:
            raise EOFError
        self.has_answered = True
        done, end, _ = (self._received + piece).partition(b"\0")
        self.has_job, self._received = not end, b"" if end else done
        return done if end else None

    def end(self) -> None:
        with self._process:
            self._process.kill()

    def _send(self) -> None:
        if self._unsent:
            with suppress(BlockingIOError):
                self._unsent = self._unsent[os.write(self._jobs, self._unsent) :]
