"""Each target takes any bytes, and raises only if the product did something that it promises not to do.

It returns whether the product accepted the input, which shows that the seeds reach past the first check.
"""

import io
import struct
from collections.abc import Callable
from typing import NamedTuple

from chio_sandbox.config import config_file
from chio_sandbox.errors import FormatError, InputError
from chio_sandbox.kernel.receipts import receipt_format
from chio_sandbox.kernel.receipts.canonical import canonical, parse
from chio_sandbox.kernel.tokens import token_format
from chio_sandbox.linux import fuse
from chio_sandbox.store.logs import read_lines
from support.kernel_bench import ISSUER, Bench, audit, grant, read, token, whole_log

_TOKENS = [
    token(),
    token(
        grant("*", "/workspace", "/workspace/a", max_invocations=3),
        grant("write", "/%FF", max_total_cost={"units": 200, "currency": "USD"}, dpop_required=False),
        aggregate_invocation_budget={"scope": "capability", "max_invocations": 9},
    ),
]
_LOG = b"".join(whole_log(1))
_CONFIGURATION = b"""
[resources]
"/secrets" = "../secrets"

[grant]
resources = { "/workspace/src" = ["read", "write"], "/secrets" = ["read"] }
budget = "$2.00"
expires = "1h30m"
max_calls = 100

[limits]
memory = "1.5G"
pids = 64
timeout = 90

[run]
agent = "coder"
command = ["pytest", "-q"]
env = ["TERM", "A=b"]
read = ["~/data"]
no_guards = ["secrets"]

[[rules]]
name = "tests-are-evidence"
deny = ["write"]
paths = ["/workspace/tests", "/workspace/**/*.lock"]
"""


def feed_fuse(data):
    # A wrong length ends the decoding at once, so the same bytes are also tried with the right one.
    _decode_fuse(struct.pack("=I", len(data)) + data[4:])
    return _decode_fuse(data)


def _decode_fuse(message):
    try:
        request = fuse.decode(message)
    except fuse.ProtocolError:
        return False
    if request.op == fuse.Op.INIT:
        assert len(fuse.init_reply(request)) == 64
    if request.op == fuse.Op.BATCH_FORGET:
        assert len(fuse.forgotten_nodes(request)) == len(request.data) // 16
    assert message.endswith(request.data)
    return True


def feed_token(data):
    try:
        wire = parse(data)
    except FormatError:
        return False
    is_admitted = _admits(wire)
    if is_admitted:
        assert token_format.decode({**wire, "algorithm": None}) in map(token_format.decode, _TOKENS), (
            "a forgery was admitted"
        )
    try:
        token_format.chain_shape_valid(token_format.decode(wire))
    except FormatError:
        return False
    _admits(token_format.sign(wire, ISSUER))  # no fuzzer finds a signature, and the scope lies behind it
    return is_admitted


def _admits(wire):
    bench = Bench([] if wire is None else wire)
    reason = bench.refusal(read())
    assert receipt_format.inspect(bench.last, [ISSUER.public_key]).ok
    return reason is None


def feed_receipts(data):
    result = audit(read_lines(io.BytesIO(data)), ISSUER.public_key)
    if result.problem is None:
        assert data.decode("utf-8-sig").replace("\r\n", "\n").encode() == _LOG, "a changed log was verified"
    else:
        assert result.problem.startswith("line ") and result.problem.isprintable()
    return result.problem is None


def feed_configuration(data):
    try:
        config_file.parse(data, "/project/chio.toml", "/home/user")
    except InputError as error:
        assert str(error).startswith("/project/chio.toml: "), str(error)
        return False
    return True


def _fuse_request(op):
    body = bytes(range(1, 97)) + b"name\0caf\xe9\0data"
    return struct.pack("=IIQQIII4x", 40 + len(body), op, 2, 1, 0, 0, 7) + body


class Target(NamedTuple):
    feed: Callable[[bytes], bool]
    seeds: list[bytes]


TARGETS = {
    "fuse": Target(feed_fuse, [_fuse_request(op) for name, op in vars(fuse.Op).items() if name.isupper()]),
    "tokens": Target(feed_token, [canonical(wire) for wire in _TOKENS]),
    "receipts": Target(feed_receipts, [_LOG]),
    "configuration": Target(feed_configuration, [_CONFIGURATION]),
}
