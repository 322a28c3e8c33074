"""The server name in the first message of a TLS client."""

_HANDSHAKE, _CLIENT_HELLO, _SERVER_NAME = 22, 1, 0
_RECORD_TYPES = range(20, 25)
_MAX_HELLO = 1 << 16
_MAX_RECORDS = 64


class Incomplete(Exception):
    """More bytes are needed."""


def server_names(opening: bytes) -> list[str]:
    """Empty if a stream that starts so is not TLS, or names no server. Raises ValueError for malformed TLS."""
    if not opening or opening[0] not in _RECORD_TYPES or opening[1:2] not in (b"", b"\3"):
        return []
    hello = _Fields(_client_hello(opening))
    hello.take(2 + 32)  # the version and the random bytes
    for width in (1, 2, 1):  # the session, the ciphers and the compression methods
        hello.vector(width)
    extensions = _Fields(hello.vector(2) if hello else b"")
    names = []
    while extensions:
        kind, content = int.from_bytes(extensions.take(2)), extensions.vector(2)
        entries = _Fields(_Fields(content).vector(2) if kind == _SERVER_NAME else b"")
        while entries:
            entries.take(1)
            names.append(entries.vector(2).decode("latin-1"))
    return names


def _client_hello(opening: bytes) -> bytes:
    """It may be spread over several records."""
    message, start = b"", 0
    for _ in range(_MAX_RECORDS):
        end = start + 5 + int.from_bytes(opening[start + 3 : start + 5])
        if end > _MAX_HELLO or opening[start : start + 1] not in (b"", bytes([_HANDSHAKE])):
            break
        if len(opening) < end:
            raise Incomplete
        message, start = message + opening[start + 5 : end], end
        if len(message) >= 4 + (length := int.from_bytes(message[1:4])):
            if message[0] != _CLIENT_HELLO:
                break
            return message[4 : 4 + length]
    raise ValueError("not a ClientHello")


class _Fields:
    def __init__(self, content: bytes) -> None:
        self._content, self._position = content, 0

    def __bool__(self) -> bool:
        return self._position < len(self._content)

    def take(self, count: int) -> bytes:
        self._position += count
        if self._position > len(self._content):
            raise ValueError("a field runs past its end")
        return self._content[self._position - count : self._position]

    def vector(self, width: int) -> bytes:
        return self.take(int.from_bytes(self.take(width)))
