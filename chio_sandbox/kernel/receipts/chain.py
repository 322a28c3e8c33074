"""A run's log: receipts that each name the one before, and checkpoints over batches of them."""

import threading
from collections import deque
from collections.abc import Callable
from hashlib import sha256
from itertools import islice

from msgspec import Struct, field, json

from chio_sandbox.kernel.calls import Call
from chio_sandbox.kernel.receipts import receipt_format
from chio_sandbox.kernel.receipts.call_journal import CallJournal, JournalEntry, UnsignedCalls
from chio_sandbox.kernel.receipts.canonical import Json, canonical_plain, encoder_for, sha256_hex
from chio_sandbox.kernel.receipts.signing import Signer

# A launch receipt holds a command line, which Linux caps at 6 MiB, and JSON can swell a byte to six.
MAX_LINE_BYTES = 40 << 20
LOG_VERSION = 1
CHECKPOINT_SCHEMA = "chio.checkpoint_statement.v2"
RECEIPTS_PER_CHECKPOINT = 1000  # part of the log's version: the verifier allows no longer batch
MAX_UNSIGNED = 512


class MerkleTree(Struct):
    """RFC 6962 tree hashes, built leaf by leaf in logarithmic space."""

    size: int = 0
    _peaks: list[bytes] = field(default_factory=list)  # roots of the perfect subtrees, largest first

    def add(self, data: bytes) -> None:
        node = sha256(b"\0" + data).digest()
        filled = self.size
        while filled & 1:
            node = sha256(b"\1" + self._peaks.pop() + node).digest()
            filled >>= 1
        self._peaks.append(node)
        self.size += 1

    def copy(self) -> "MerkleTree":
        return MerkleTree(self.size, self._peaks.copy())

    def root(self) -> str:
        *left_peaks, node = self._peaks
        for left in reversed(left_peaks):
            node = sha256(b"\1" + left + node).digest()
        return "0x" + node.hex()


class Chain(Struct):
    """What the next line of a log must say. The writer and the verifier share it, so they can't drift."""

    receipts: int = 0
    head: str | None = None
    _batch: MerkleTree = field(default_factory=MerkleTree)
    _checkpoints: MerkleTree = field(default_factory=MerkleTree)
    _last_checkpoint: str | None = None

    @property
    def lines(self) -> int:
        return self.receipts + self._checkpoints.size

    @property
    def unsealed(self) -> int:
        return self._batch.size

    @property
    def needs_checkpoint(self) -> bool:
        return self._batch.size >= RECEIPTS_PER_CHECKPOINT

    def add_receipt(self, line: bytes) -> None:
        self.receipts += 1
        self.head = sha256_hex(line)
        self._batch.add(line)

    def checkpoint_body(self, kernel_key: str, issued_at: int) -> Json:
        leaf = self._checkpoint_leaf()
        checkpoints = self._checkpoints.copy()
        checkpoints.add(canonical_plain(leaf))
        body = {
            **leaf,
            "schema": CHECKPOINT_SCHEMA,
            "issued_at": issued_at,
            "kernel_key": kernel_key,
            "tree_size": self._batch.size,
            "chain_root": checkpoints.root(),
        }
        if self._last_checkpoint:
            body["previous_checkpoint_sha256"] = self._last_checkpoint
        return body

    def add_checkpoint(self, body: Json) -> None:
        self._checkpoints.add(canonical_plain(self._checkpoint_leaf()))
        self._last_checkpoint = sha256_hex(canonical_plain(body))
        self._batch = MerkleTree()

    def _checkpoint_leaf(self) -> Json:
        return {
            "checkpoint_seq": self._checkpoints.size + 1,
            "batch_start_seq": self.receipts - self._batch.size + 1,
            "batch_end_seq": self.receipts,
            "merkle_root": self._batch.root(),
        }


class Recorder:
    """Signs receipts into a log. `append` stores whole lines or raises; only then does the chain move.

    With a journal, an allowed read of a file is stored there instead, and so is an allowed change or program's
    start while `changes_may_wait`. They are signed by `sign_next` or as a `job`, and at the latest before any other.
    """

    def __init__(
        self,
        signer: Signer,
        append: Callable[[bytes], None],
        *,
        run: str,
        agent: str,
        policy_hash: str,
        journal: CallJournal | None = None,
        chain: Chain | None = None,
        on_recorded: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.chain = chain or Chain()
        self.waiting: deque[bytes] = deque()  # encoded entries that are in the journal, and not yet in the log
        self.changes_may_wait = False
        self._signer = signer
        self._append = append
        self._on_recorded = on_recorded
        self._backlog = UnsignedCalls(signer, run, journal, self.waiting) if journal else None
        self._lock = threading.Lock()  # waiting entries are signed from outside the kernel
        self._run = run
        self._names = {"run": run, "agent": agent, "policy_hash": policy_hash}
        self._metadata = {"log_version": LOG_VERSION, "run": run, "agent": agent}
        self._members = {
            **receipt_format.CONSTANT_MEMBERS,
            "kernel_key": signer.public_key,
            "policy_hash": policy_hash,
        }

    def record(self, call: Call, decision: Json, *, capability_id: str, now: int, notes: Json) -> None:
        # Parameters carry a worker's values, and none of those may yield a line that the verifier refuses.
        encode = encoder_for(call.parameters, depth=2)
        is_frequent = (call.server == "fs" or call.is_exec) and decision["verdict"] == "allow"
        may_wait = is_frequent and (call.tool == "read" or self.changes_may_wait)
        with self._lock:
            if len(self.waiting) >= MAX_UNSIGNED:
                self._sign_waiting(1)
            seq = self.chain.receipts + len(self.waiting) + 1
            entry = JournalEntry(seq, now, capability_id, call.server, call.tool, call.parameters, decision, notes)
            if not (may_wait and encode is canonical_plain and self._backlog and self._backlog.take(entry)):
                self._sign_waiting(len(self.waiting))
                self.sign(entry, encode)
            self._on_recorded(seq)

    def sign_next(self) -> None:
        with self._lock:
            self._sign_waiting(min(len(self.waiting), 1))

    def sign_all(self) -> None:
        with self._lock:
            self._sign_waiting(len(self.waiting))

    def job(self, most: int) -> bytes:
        """The oldest waiting entries, for `do_job` in another process. It holds the signing key."""
        with self._lock:
            start = json.encode((self._signer.seed, self._names, self.chain))
            return b"\n".join((start, *islice(self.waiting, most)))

    def accept(self, done: bytes) -> None:
        """Append a job's lines. Ed25519 is deterministic, so any that were signed here meanwhile are the same."""
        lines, _, last = done.rpartition(b"\n")
        chain, count = json.decode(last, type=tuple[Chain, int])
        with self._lock:
            if self._backlog and (missing := chain.lines - self.chain.lines) > 0:
                self._append(lines.split(b"\n", count - missing)[-1])
                self._backlog.drop_oldest(chain.receipts - self.chain.receipts)
                self.chain = chain

    def position(self) -> tuple[int, str]:
        """How many receipts are in the log, and the hash of the last."""
        with self._lock:
            return self.chain.receipts, self.chain.head or ""

    def seal(self, now: int) -> None:
        with self._lock:
            self._sign_waiting(len(self.waiting))
            self._checkpoint(now)

    def sign(self, entry: JournalEntry, encode: Callable[[Json], bytes] = canonical_plain) -> None:
        """`entry` must be the next in the log."""
        if self.chain.needs_checkpoint:
            self._checkpoint(entry.now)
        line = self._line(entry, encode)
        self._append(line)
        self.chain.add_receipt(line)

    def _line(self, entry: JournalEntry, encode: Callable[[Json], bytes]) -> bytes:
        nonce = f"{self._run}:{entry.seq}"
        metadata = {**entry.notes, **self._metadata, "seq": entry.seq, "chio_receipt_signing_nonce": nonce}
        if self.chain.head:
            metadata["prev"] = self.chain.head
        body = {
            **self._members,
            "timestamp": entry.now,
            "capability_id": entry.capability_id,
            "tool_server": entry.server,
            "tool_name": entry.tool,
            "action": {"parameters": entry.parameters, "parameter_hash": sha256_hex(encode(entry.parameters))},
            "decision": entry.decision,
            "metadata": metadata,
        }
        return receipt_format.sign(body, self._signer, encode)

    def _sign_waiting(self, count: int) -> None:
        if self._backlog:
            for _ in range(count):
                self.sign(json.decode(self.waiting[0], type=JournalEntry))
                self._backlog.drop_oldest(1)

    def _checkpoint(self, now: int) -> None:
        body = self.chain.checkpoint_body(self._signer.public_key, now)
        signature = self._signer.sign("checkpoint", canonical_plain(body))
        self._append(canonical_plain({"body": body, "signature": signature}))
        self.chain.add_checkpoint(body)


def do_job(job: bytes) -> bytes:
    """The log's next lines, and then one with their number and the chain as they leave it."""
    start, *entries = job.split(b"\n")
    seed, names, chain = json.decode(start, type=tuple[bytes, Json, Chain])
    lines: list[bytes] = []
    recorder = Recorder(Signer(seed), lines.append, chain=chain, **names)
    for entry in entries:
        recorder.sign(json.decode(entry, type=JournalEntry))
    return b"\n".join((*lines, json.encode((chain, len(lines)))))
