"""Socket addresses, as a worker spells them."""

import errno
import socket
import struct
from typing import NamedTuple

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.seccomp.interfaces import Caller

_MAPPED = bytes(10) + b"\xff\xff"
ANY_4, ANY_6 = _MAPPED + bytes(4), bytes(16)
LOCAL_4, LOCAL_6 = _MAPPED + b"\x7f\0\0\1", bytes(15) + b"\1"
_SIZES: dict[int, tuple[int, int]] = {socket.AF_UNIX: (2, 110), socket.AF_INET: (16, 128), socket.AF_INET6: (24, 128)}


class IpAddress(NamedTuple):
    ip: bytes  # as IPv6 has it, also for IPv4
    port: int

    @property
    def is_v4(self) -> bool:
        return self.ip.startswith(_MAPPED)

    @property
    def is_loopback(self) -> bool:
        return self.ip == LOCAL_6 or self.ip.startswith(LOCAL_4[:13])

    @property
    def host(self) -> str:
        return socket.inet_ntoa(self.ip[12:]) if self.is_v4 else socket.inet_ntop(socket.AF_INET6, self.ip)


Address = IpAddress | bytes  # the latter is all that follows the family, such as a path


def read(caller: Caller, family: int, at: int, length: int) -> Address:
    """Once, so no other thread can change what has been judged."""
    least, most = _SIZES[family]
    if not least <= length <= most:
        raise error(errno.EINVAL)
    raw = caller.read(at, length)
    if raw[:2] != struct.pack("H", family):
        raise error(errno.EINVAL if family == socket.AF_UNIX else errno.EAFNOSUPPORT)
    if family == socket.AF_UNIX:
        return raw[2:] if raw[2:3] == b"\0" else raw[2:].partition(b"\0")[0]
    return IpAddress(_MAPPED + raw[4:8] if family == socket.AF_INET else raw[8:24], int.from_bytes(raw[2:4]))


def write(caller: Caller, family: int, address: Address, at: int, length_at: int) -> None:
    if isinstance(address, bytes):
        rest = address + b"\0" * (address[:1] > b"\0")
    elif family == socket.AF_INET:
        rest = struct.pack("!H4s8x", address.port, address.ip[12:])
    else:
        rest = struct.pack("!H4x16s4x", address.port, address.ip)
    caller.write(at, (raw := struct.pack("H", family) + rest)[: room(caller, length_at)])
    caller.write(length_at, struct.pack("i", len(raw)))


def room(caller: Caller, length_at: int) -> int:
    if (length := int(struct.unpack("i", caller.read(length_at, 4))[0])) < 0:
        raise error(errno.EINVAL)
    return length
