"""What a worker learns when it asks for network devices: one loopback device, and nothing of the host's."""

import errno
import os
import socket
import struct
from collections.abc import Iterator

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.seccomp.interfaces import Caller

_PORT_ID = _INDEX = 1
OWN_ADDRESS = struct.pack("=2xII", _PORT_ID, 0)
_NAME, _UP_LOOPBACK_RUNNING, _HARDWARE, _MTU = b"lo\0", 0x49, 772, 65536
# With AI_ADDRCONFIG, glibc finds no name in a family whose only address is localhost.
_ADDRESSES = (("127.0.0.1", 8), ("127.255.255.254", 32), ("::1", 128), ("fe80::1", 128))
_HEADER = struct.Struct("IHHII")
_ERROR, _DONE, _NEW_LINK, _GET_LINK, _NEW_ADDRESS, _GET_ADDRESS = 2, 3, 16, 18, 20, 22
_MULTIPART, _DUMP, _PERMANENT, _HOST_SCOPE = 2, 0x300, 0x80, 254
_GET_NAME, _GET_ALL, _GET_ADDRESS_OF = 0x8910, 0x8912, 0x8915
_FACTS = {
    0x8913: struct.pack("H", _UP_LOOPBACK_RUNNING),
    _GET_ADDRESS_OF: struct.pack("H2x4B8x", socket.AF_INET, 127, 0, 0, 1),
    0x8919: struct.pack("H14x", socket.AF_INET),  # the broadcast address
    0x891B: struct.pack("H2xB11x", socket.AF_INET, 255),  # the mask
    0x8921: struct.pack("i", _MTU),
    0x8927: struct.pack("H14x", _HARDWARE),
    0x8933: struct.pack("i", _INDEX),
}


def answer_ioctl(caller: Caller, request: int, at: int) -> int:
    if request == _GET_ALL:
        room, table_at = struct.unpack("iP", caller.read(at, 16))
        row = struct.pack("16s24s", _NAME, _FACTS[_GET_ADDRESS_OF])
        if table_at and room >= len(row):
            caller.write(table_at, row)
        caller.write(at, struct.pack("i", 0 if table_at and room < len(row) else len(row)))
    elif request != _GET_NAME and request not in _FACTS:
        raise error(errno.ENOTTY)
    elif request == _GET_NAME and caller.read(at + 16, 4) == struct.pack("i", _INDEX):
        caller.write(at, _NAME)
    elif request != _GET_NAME and caller.read(at, len(_NAME)) == _NAME:
        caller.write(at + 16, _FACTS[request])
    else:
        raise error(errno.ENODEV)
    return 0


def pose_as_linux(far: socket.socket) -> None:
    """Read as a netlink address, this name has Linux's own port, which is 0. Nobody can connect to a pair's end."""
    far.setblocking(False)
    far.bind(bytes(6) + os.urandom(4))


def answer_netlink(far: socket.socket) -> None:
    """Raises OSError if the worker has closed its end, or reads no answers."""
    if len(request := far.recv(256)) <= _HEADER.size:
        raise error(errno.EINVAL)
    _, asked, flags, sequence, _ = _HEADER.unpack_from(request)
    parts = [(_ERROR, struct.pack("i", -errno.EOPNOTSUPP) + request[: _HEADER.size])]
    if flags & _DUMP == _DUMP:
        parts = [*_dump(asked, request[_HEADER.size]), (_DONE, bytes(4))]
    for kind, body in parts:
        head = _HEADER.pack(_HEADER.size + len(body), kind, _MULTIPART * (kind != _ERROR), sequence, _PORT_ID)
        far.send(head + body, socket.MSG_NOSIGNAL)


def _dump(asked: int, wanted_family: int) -> Iterator[tuple[int, bytes]]:
    if asked == _GET_LINK:
        head = struct.pack("2xHiI4x", _HARDWARE, _INDEX, _UP_LOOPBACK_RUNNING)
        yield _NEW_LINK, head + _attributes({3: _NAME, 4: struct.pack("I", _MTU), 1: bytes(6), 2: bytes(6)})
    for text, prefix in _ADDRESSES if asked == _GET_ADDRESS else ():
        if wanted_family in (0, family := socket.AF_INET6 if ":" in text else socket.AF_INET):
            address, head = socket.inet_pton(family, text), bytes((family, prefix, _PERMANENT, _HOST_SCOPE))
            named = {2: address, 3: _NAME} if family == socket.AF_INET else {}
            yield _NEW_ADDRESS, head + struct.pack("I", _INDEX) + _attributes({1: address} | named)


def _attributes(values: dict[int, bytes]) -> bytes:
    each = (struct.pack("HH", 4 + len(value), name) + value for name, value in values.items())
    return b"".join(attribute + bytes(-len(attribute) % 4) for attribute in each)
