"""Verify a log with nothing but its lines and the kernel's public key.

A log is whole when:
1. every line is in canonical form, and every receipt is intact and signed by that key;
2. the receipts belong to one run, count up from 1, and each holds the hash of the one before;
3. every checkpoint is signed by that key and describes exactly the receipts since the last one;
4. it ends with the run's exit receipt, then a checkpoint.
"""

from collections.abc import Iterable
from typing import NamedTuple

from chio_sandbox.kernel import receipts
from chio_sandbox.kernel.canonical import Json, canonical, parse
from chio_sandbox.kernel.chain import LOG_VERSION, Chain
from chio_sandbox.kernel.errors import FormatError
from chio_sandbox.kernel.signing import is_public_key, signature_holds

# A launch receipt holds a command line, which Linux caps at 6 MiB, and JSON can swell a byte to six.
MAX_LINE_BYTES = 40 << 20


class Audit(NamedTuple):
    run: str | None
    receipts: int
    head: str | None
    problem: str | None = None  # names the place
    unfinished: bool = False  # all that is there holds, and only the end is missing


def audit(lines: Iterable[bytes], public_key: str) -> Audit:
    """`lines` keep their line ends: a last line without one may have been torn by a crash."""
    auditor = _Auditor(public_key)
    number = 0
    for number, line in enumerate(lines, 1):
        text = line.removesuffix(b"\n").removesuffix(b"\r")  # a copy may have been pasted, or come by way of Windows
        if auditor.is_complete:
            if text:
                return auditor.result(f"line {number}: something was added after the closing checkpoint")
            continue
        try:
            auditor.take(text)
        except FormatError as error:
            if line.endswith(b"\n"):
                return auditor.result(f"line {number}: {error}")
            if len(line) >= MAX_LINE_BYTES:
                return auditor.result(f"line {number}: longer than any receipt")
            return auditor.result(f"line {number}: the log stops in the middle of this line", unfinished=True)
    if auditor.is_complete:
        return auditor.result(None)
    missing = "the closing checkpoint is" if auditor.has_exit else "the exit receipt and closing checkpoint are"
    return auditor.result(
        f"line {number + 1}: the log stops after receipt {auditor.chain.receipts}; {missing} missing",
        unfinished=True,
    )


class _Auditor:
    def __init__(self, public_key: str) -> None:
        self.chain = Chain()
        self.has_exit = False
        self._key = public_key
        self._run: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.has_exit and not self.chain.unsealed  # (4)

    def result(self, problem: str | None, unfinished: bool = False) -> Audit:
        return Audit(self._run, self.chain.receipts, self.chain.head, problem, unfinished)

    def take(self, line: bytes) -> None:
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
            self._take_in_order(record, line)

    def _check_signed(self, receipt: Json) -> None:  # (1)
        report = receipts.inspect(receipt, [self._key])
        which = f"receipt {self.chain.receipts + 1}"
        if not (report.receipt_id_valid and report.parameter_hash_valid) or "algorithm" in receipt:
            raise FormatError(f"{which} was edited: its content does not match its id")
        if not report.signer_trusted and is_public_key(report.signer_key_hex):
            raise FormatError(f"{which} is signed by key {report.signer_key_hex}, not by {self._key}")
        if not report.ok:
            raise FormatError(f"{which} was edited: its signature does not hold")

    def _take_in_order(self, receipt: Json, line: bytes) -> None:  # (2)
        expected = self.chain.receipts + 1
        metadata = receipt.get("metadata")
        if not isinstance(metadata, dict) or metadata.get("log_version") != LOG_VERSION:
            raise FormatError(f"not a receipt of log version {LOG_VERSION}; a newer chio-sandbox may read it")
        self._run = self._run or metadata.get("run")
        if metadata.get("run") != self._run:
            raise FormatError(f"expected receipt {expected} of run {self._run}, found one of another run")
        if metadata.get("seq") != expected:
            raise FormatError(
                f"expected receipt {expected}, found receipt {metadata.get('seq')}: "
                "a receipt was removed, repeated or moved"
            )
        if metadata.get("prev") != self.chain.head or self.has_exit:
            raise FormatError(f"receipt {expected} does not follow from the receipt before it")
        if self.chain.needs_checkpoint:
            raise FormatError(f"the checkpoint before receipt {expected} was removed or moved")
        self.chain.add_receipt(line)
        self.has_exit = (receipt.get("tool_server"), receipt.get("tool_name")) == ("process", "exit")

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
