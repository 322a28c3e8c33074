"""Calls that are on record but not signed yet, and the journal that lets them outlive a crash.

A signature costs more than all the checks on a call, so a file call need not wait for its own. Each line of the
journal has a tag that only the holder of the kernel's key can make, so nobody else can get an entry signed on recovery.
"""

from collections import deque
from collections.abc import Iterable
from hashlib import blake2b
from typing import Protocol

import msgspec

from chio_sandbox.kernel.receipts.canonical import Json
from chio_sandbox.kernel.receipts.signing import Signer

MAX_JOURNAL_LINE_BYTES = 2046
_TAG_BYTES = 16


class JournalEntry(msgspec.Struct, array_like=True):
    """All of a receipt that is not the same throughout a run, and doesn't depend on the receipt before it."""

    seq: int
    now: int
    capability_id: str
    server: str
    tool: str
    parameters: Json
    decision: Json
    notes: Json


class CallJournal(Protocol):
    def add(self, line: bytes) -> None:
        """Store one whole line or raise."""

    def release_oldest(self, count: int) -> None:
        """That many more lines have reached the log, and their slots may be used again."""


class UnsignedCalls:
    def __init__(self, signer: Signer, run: str, journal: CallJournal, entries: deque[bytes]) -> None:
        self._entries = entries
        self._keyed = _keyed_hash(signer, run)
        self._journal = journal

    def take(self, entry: JournalEntry) -> bool:
        """Write the entry to the journal. Returns False if it is too long."""
        encoded = msgspec.json.encode(entry)
        line = _tag(self._keyed, encoded) + encoded
        if len(line) > MAX_JOURNAL_LINE_BYTES:
            return False
        self._journal.add(line)
        self._entries.append(encoded)
        return True

    def drop_oldest(self, count: int) -> None:
        for _ in range(count):
            self._entries.popleft()
        self._journal.release_oldest(count)


def authentic_entries(lines: Iterable[bytes], signer: Signer, run: str) -> dict[int, JournalEntry]:
    """The journal's entries by sequence number, without torn or forged lines or those of another run."""
    from hmac import compare_digest

    keyed, entries = _keyed_hash(signer, run), {}
    for line in lines:
        tag, encoded = line[: 2 * _TAG_BYTES], line[2 * _TAG_BYTES :].removesuffix(b"\n")
        if compare_digest(tag, _tag(keyed, encoded)):
            entry = msgspec.json.decode(encoded, type=JournalEntry)
            entries[entry.seq] = entry
    return entries


def _keyed_hash(signer: Signer, run: str) -> blake2b:
    # The MAC key is a signature over a label that is not JSON. Ed25519 is deterministic, and published signatures
    # cover only JSON, so none of them can equal it.
    key = bytes.fromhex(signer.sign("receipt", b"journal key, version 1, of run " + run.encode()))
    return blake2b(key=key, digest_size=_TAG_BYTES)


def _tag(keyed: blake2b, encoded: bytes) -> bytes:
    state = keyed.copy()
    state.update(encoded)
    return state.hexdigest().encode()
