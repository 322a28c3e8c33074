"""Cutting a stream of server-sent events at their borders. No client can use less than a whole event."""

import re

from chio_sandbox.brokers.models.endpoints import Fault

MAX_REPLY_BYTES = 64 << 20
_BORDER = re.compile(rb"\n\r?\n|\r\r")


class Splitter:
    def __init__(self) -> None:
        self.rest = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        """The events that `chunk` completes, each with its border."""
        searched = max(len(self.rest) - 2, 0)
        self.rest += chunk
        ends = [border.end() for border in _BORDER.finditer(self.rest, searched)]
        events = [bytes(self.rest[start:end]) for start, end in zip([0, *ends], ends, strict=False)]
        del self.rest[: ends[-1] if ends else 0]
        if len(self.rest) > MAX_REPLY_BYTES:
            raise Fault(f"the provider sent an event of more than {MAX_REPLY_BYTES >> 20} MiB; check base_url", 502)
        return events


def with_data(event: bytes, data: bytes) -> bytes:
    others = [line for line in event.splitlines() if line and not line.startswith(b"data:")]
    return b"\n".join([*others, b"data: " + data]) + b"\n\n"


def data_of(event: bytes) -> bytes:
    return b"\n".join(line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))
