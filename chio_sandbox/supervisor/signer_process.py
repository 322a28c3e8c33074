"""The signer: a new Python that signs a busy run's receipts on another core. It can use nothing but its two pipes."""

import os
import sys

from chio_sandbox.kernel.receipts.chain import do_job
from chio_sandbox.kernel.receipts.signing import Signer
from chio_sandbox.linux import process, seccomp

_CALLS = ("read", "write", "brk", "mmap", "mremap", "munmap", "madvise", "futex", "exit_group")


def main() -> None:
    process.die_with_parent()
    process.forbid_inspection()
    Signer(bytes(32))  # this loads libsodium, while files are in reach
    process.forbid_new_privileges()
    seccomp.allow_only(list(_CALLS))
    _serve()


def _serve() -> None:
    """A NUL ends each job and each result, since JSON has none."""
    job = b""
    while piece := os.read(0, 1 << 18):
        if (job := job + piece).endswith(b"\0"):
            sys.stdout.buffer.write(do_job(job[:-1]) + b"\0")
            sys.stdout.buffer.flush()
            job = b""
