"""Verify a log with nothing but its lines and the kernel's public key.

A log is whole when:
1. every line is in canonical form, and every receipt is intact and signed by that key;
2. the receipts belong to one run, count up from 1, and each holds the hash of the one before;
3. every checkpoint is signed by that key and describes exactly the receipts since the last one;
4. it ends with the run's exit receipt, then a checkpoint.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from chio_sandbox.errors import FormatError
from chio_sandbox.kernel.receipts import receipt_format
from chio_sandbox.kernel.receipts.canonical import Json, canonical, canonical_plain, parse, parse_plain, sha256_hex
from chio_sandbox.kernel.receipts.chain import LOG_VERSION, MAX_LINE_BYTES, Chain
from chio_sandbox.kernel.receipts.signing import is_public_key, signature_holds


class Audit(NamedTuple):
    run: str | None
    receipts: int
    head: str | None
    problem: str | None = None  # names the place
    unfinished: bool = False  # every line verifies, and only the end is missing


class ChainPosition(NamedTuple):
    """Where a receipt says that it belongs."""

    log_version: object
    run: Any
    seq: object
    prev: object
    is_exit: bool


def position_if_sound(line: bytes, public_key: str) -> ChainPosition | None:
    """The costly check (1), which needs no other line and so can run on any core.

    None for all but a good receipt of the usual kind. The auditor then takes a closer look, and says what is wrong.
    """
    receipt = parse_plain(without_end(line))
    if not isinstance(receipt, dict) or "body" in receipt or "algorithm" in receipt:
        return None
    return _position_of(receipt) if receipt_format.inspect(receipt, [public_key], canonical_plain).ok else None


def without_end(line: bytes) -> bytes:
    return line.removesuffix(b"\n").removesuffix(b"\r")  # a copy may have been pasted, or come by way of Windows


def _position_of(receipt: Json) -> ChainPosition:
    metadata = receipt.get("metadata")
    get = metadata.get if isinstance(metadata, dict) else {}.get
    is_exit = (receipt.get("tool_server"), receipt.get("tool_name")) == ("process", "exit")
    return ChainPosition(get("log_version"), get("run"), get("seq"), get("prev"), is_exit)


class Auditor:
    def __init__(self, public_key: str, lines_before: int = 0, heads: Mapping[int, set[str]] | None = None) -> None:
        self._lines_before = lines_before  # in the file that holds the log
        self._heads = heads or {}  # the hashes that a shared ledger was told of, by the receipt's number
        self.chain = Chain()
        self.good_bytes = 0  # the offset after the last valid line, without its line ending
        self._has_exit = False
        self._key = public_key
        self._run: str | None = None

    def check(self, lines: Iterable[tuple[bytes, ChainPosition | None]]) -> Audit:
        """Each line comes with what `position_if_sound` said of it, or with None.

        Lines keep their ends, since a last line without one may have been torn by a crash.
        """
        number, offset = self._lines_before, 0
        for number, (line, position) in enumerate(lines, self._lines_before + 1):
            text = without_end(line)
            if self._is_complete:
                if text:
                    return self._result(f"line {number}: something was added after the closing checkpoint")
                continue
            try:
                self._take(text, position)
                self.good_bytes, offset = offset + len(text), offset + len(line)
            except FormatError as error:
                if line.endswith(b"\n"):
                    return self._result(f"line {number}: {error}")
                if len(line) >= MAX_LINE_BYTES:
                    return self._result(f"line {number}: longer than any receipt")
                return self._result(f"line {number}: the log stops in the middle of this line", unfinished=True)
        if self._is_complete:
            return self._result(None)
        missing = "the closing checkpoint is" if self._has_exit else "the exit receipt and closing checkpoint are"
        return self._result(
            f"line {number + 1}: the log stops after receipt {self.chain.receipts}; {missing} missing",
            unfinished=True,
        )

    @property
    def _is_complete(self) -> bool:
        return self._has_exit and not self.chain.unsealed  # (4)

    def _result(self, problem: str | None, unfinished: bool = False) -> Audit:
        return Audit(self._run, self.chain.receipts, self.chain.head, problem, unfinished)

    def _take(self, line: bytes, position: ChainPosition | None) -> None:
        if position:
            self._take_in_order(position, line)
            return
        record = parse(line)
        if not isinstance(record, dict):
            raise FormatError("neither a receipt nor a checkpoint")
        if "body" not in record:
            self._check_signed(record)
        # Another spelling keeps the signature whole, yet can hide a receipt from a search or a listing.
        if canonical(record) != line:
            raise FormatError("the line was edited: it is no longer spelled as it was written")
        if "body" in record:
            self._take_checkpoint(record)
        else:
            self._take_in_order(_position_of(record), line)

    def _check_signed(self, receipt: Json) -> None:  # (1)
        report = receipt_format.inspect(receipt, [self._key])
        which = f"receipt {self.chain.receipts + 1}"
        if not (report.receipt_id_valid and report.parameter_hash_valid) or "algorithm" in receipt:
            raise FormatError(f"{which} was edited: its content does not match its id")
        if not report.signer_trusted and is_public_key(report.signer_key_hex):
            raise FormatError(f"{which} is signed by key {report.signer_key_hex}, not by {self._key}")
        if not report.ok:
            raise FormatError(f"{which} was edited: its signature does not hold")

    def _take_in_order(self, position: ChainPosition, line: bytes) -> None:  # (2)
        expected = self.chain.receipts + 1
        if position.log_version != LOG_VERSION:
            raise FormatError(f"not a receipt of log version {LOG_VERSION}", "a newer chio-sandbox may read it")
        self._run = self._run or position.run
        if position.run != self._run:
            raise FormatError(f"expected receipt {expected} of run {self._run}, found one of another run")
        if position.seq != expected:
            raise FormatError(
                f"expected receipt {expected}, found receipt {position.seq}: a receipt was removed, repeated or moved"
            )
        if position.prev != self.chain.head or self._has_exit:
            raise FormatError(f"receipt {expected} does not follow from the receipt before it")
        if self.chain.needs_checkpoint:
            raise FormatError(f"the checkpoint before receipt {expected} was removed or moved")
        if expected in self._heads and self._heads[expected] != {sha256_hex(line)}:
            raise FormatError(f"the log was rewritten: receipt {expected} is not the one that the ledger was told of")
        self.chain.add_receipt(line)
        self._has_exit = position.is_exit

    def _take_checkpoint(self, checkpoint: Json) -> None:  # (3)
        body = checkpoint["body"]
        which = f"the checkpoint after receipt {self.chain.receipts}"
        if checkpoint.keys() != {"body", "signature"} or not (
            isinstance(body, dict)
            and signature_holds("checkpoint", canonical(body), self._key, checkpoint["signature"])
        ):
            raise FormatError(f"{which} was edited, or is signed by another key")
        if not self.chain.unsealed or body != self.chain.checkpoint_body(self._key, body.get("issued_at", 0)):
            raise FormatError(
                f"{which} seals receipts {body.get('batch_start_seq')} to {body.get('batch_end_seq')}, "
                "which are not the ones before it: a line was removed or moved"
            )
        self.chain.add_checkpoint(body)
