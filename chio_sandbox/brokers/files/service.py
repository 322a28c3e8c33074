"""The file broker as a back end gets it, whichever way that back end hears of the worker's calls."""

import errno
from typing import Protocol

from msgspec import Struct

from chio_sandbox.brokers.files.access import Host
from chio_sandbox.brokers.files.host import error
from chio_sandbox.brokers.files.provenance import Provenance
from chio_sandbox.brokers.files.view import LateEntries
from chio_sandbox.kernel.admission import Kernel


class UnsignedReceipts(Protocol):
    """Calls that are on record, and whose receipts are still to be signed."""

    def keep_bounded(self) -> None:
        """Comes after each new receipt."""

    def sign_next(self) -> bool:
        """False if none was waiting."""


class FileService(Struct, frozen=True):
    """A back end hands this to the classes in `operations/`, and calls those."""

    host: Host
    provenance: Provenance
    kernel: Kernel
    late_entries: LateEntries
    unsigned: UnsignedReceipts

    def __post_init__(self) -> None:
        self.host.require_live = self.require_live

    def require_live(self) -> None:
        if self.kernel.why_ended():
            raise error(errno.EACCES)
        self.host.on_long_work()
