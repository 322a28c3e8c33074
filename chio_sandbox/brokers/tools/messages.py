"""What the supervisor and the connector say to each other: one line of JSON each."""

import json
from typing import Literal

from msgspec import Raw, Struct, convert, to_builtins

from chio_sandbox.brokers.tools.servers import ToolServer

MAX_RESULT = 32 << 20
MAX_LINE = MAX_RESULT + (1 << 20)
NOTHING = Raw(b"null")


class Setup(Struct):
    """The first line to the connector."""

    servers: list[ToolServer]
    variables: dict[str, str]  # those that the servers name, and HOME

    # The standard library's JSON, because paths and variables need not be UTF-8.
    def encode(self) -> bytes:
        return json.dumps(to_builtins(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> "Setup":
        return convert(json.loads(line), cls)


class Order(Struct):
    verb: Literal["describe", "list", "call", "cancel"]
    server: str = ""
    tool: str = ""
    arguments: Raw = NOTHING
    id: int = 0


class Report(Struct):
    id: int
    kind: Literal["result", "progress", "failure", "notice"]  # a failure is for the worker, a notice for the user
    content: dict[str, Raw] = {}
    text: str = ""


class Failure(Exception):
    """Why a server gave no result, in words that the worker may see."""
