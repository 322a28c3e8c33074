"""A run's log: receipts that each name the one before, and checkpoints over batches of them."""

from collections.abc import Callable

from chio_sandbox.kernel import receipts
from chio_sandbox.kernel.calls import Call
from chio_sandbox.kernel.canonical import Json, canonical_plain, encoder_for, sha256_hex
from chio_sandbox.kernel.merkle import MerkleTree
from chio_sandbox.kernel.signing import Signer

LOG_VERSION = 1
CHECKPOINT_SCHEMA = "chio.checkpoint_statement.v2"
RECEIPTS_PER_CHECKPOINT = 1000  # part of the log's version: the verifier allows no longer batch


class Chain:
    """What the next line of a log must say. The writer and the verifier share it, so they can't drift."""

    def __init__(self) -> None:
        self.receipts = 0
        self.head: str | None = None
        self._batch = MerkleTree()
        self._checkpoints = MerkleTree()
        self._last_checkpoint: str | None = None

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
    """Signs receipts into a log. `append` stores one whole line or raises; only then does the chain move."""

    def __init__(
        self, signer: Signer, append: Callable[[bytes], None], *, run: str, agent: str, policy_hash: str
    ) -> None:
        self.chain = Chain()
        self._signer = signer
        self._append = append
        self._run = run
        self._metadata = {"log_version": LOG_VERSION, "run": run, "agent": agent}
        self._members = {
            **receipts.CONSTANT_MEMBERS,
            "kernel_key": signer.public_key,
            "policy_hash": policy_hash,
        }

    def record(self, call: Call, decision: Json, *, capability_id: str, now: int, notes: Json) -> None:
        # Parameters carry a worker's values, and none of those may yield a line that the verifier refuses.
        encode = encoder_for(call.parameters, depth=2)
        if self.chain.needs_checkpoint:
            self.seal(now)
        seq = self.chain.receipts + 1
        metadata = {**notes, **self._metadata, "seq": seq, "chio_receipt_signing_nonce": f"{self._run}:{seq}"}
        if self.chain.head:
            metadata["prev"] = self.chain.head
        body = {
            **self._members,
            "timestamp": now,
            "capability_id": capability_id,
            "tool_server": call.server,
            "tool_name": call.tool,
            "action": {
                "parameters": call.parameters,
                "parameter_hash": sha256_hex(encode(call.parameters)),
            },
            "decision": decision,
            "metadata": metadata,
        }
        line = receipts.sign(body, self._signer, encode)
        self._append(line)
        self.chain.add_receipt(line)

    def seal(self, now: int) -> None:
        body = self.chain.checkpoint_body(self._signer.public_key, now)
        signature = self._signer.sign("checkpoint", canonical_plain(body))
        self._append(canonical_plain({"body": body, "signature": signature}))
        self.chain.add_checkpoint(body)
