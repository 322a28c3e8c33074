"""Answering, from outside, a TCP connection that a private network holds (see `holding_routes`).

The answer is a SYN the other way, which TCP takes for a simultaneous open. So no port has a listener.
"""

import socket
import struct
from typing import NamedTuple

_IP_PKTINFO, _IP_TRANSPARENT = 8, 19
_TCP_REPAIR, _REPAIR_OFF_SILENTLY = 19, -1
_RESET, _ACK = 0x04, 0x10


class HeldConnection(NamedTuple):
    family: socket.AddressFamily
    address: str
    port: int
    source: str
    source_port: int
    sequence: int


def next_held(watcher: socket.socket) -> HeldConnection:
    """Linux itself made the packet, since nothing in that network can have a raw socket."""
    packet, extras, _, (source, *_) = watcher.recvmsg(256, 64)
    if watcher.family == socket.AF_INET:
        address, packet = packet[16:20], packet[4 * (packet[0] & 0xF) :]
    else:
        address = extras[0][2][:16]
    source_port, port, sequence = struct.unpack_from("!HHI", packet)
    family = watcher.family
    return HeldConnection(family, socket.inet_ntop(family, address), port, source, source_port, sequence)


def pose_as_server(held: HeldConnection, answer: socket.socket) -> None:
    """Bind a new socket of that network. Connecting it to the source then completes the held connection.

    The user who made a namespace has every capability over it, also from outside.
    """
    _bind_for_repair(held, answer)
    answer.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, _REPAIR_OFF_SILENTLY)
    answer.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that a later server can bind this port


def end_time_wait(held: HeldConnection, twin: socket.socket) -> None:
    """Free the port for the worker's servers. Close `twin`, a new socket of that network, afterwards.

    It takes the place of a connection that has ended, and sends nothing. While that one lasts, this raises OSError.
    """
    _bind_for_repair(held, twin)
    twin.connect((held.source, held.source_port))


def _bind_for_repair(held: HeldConnection, answer: socket.socket) -> None:
    answer.setsockopt(socket.IPPROTO_IP, _IP_TRANSPARENT, 1)
    answer.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)  # so that a server on 0.0.0.0 is no obstacle
    answer.bind((held.address, held.port))


def refuse(held: HeldConnection, watcher: socket.socket) -> None:
    """Its connect() fails with ECONNREFUSED."""
    address, source = (socket.inet_pton(held.family, each) for each in (held.address, held.source))
    acknowledged = (held.sequence + 1) % 2**32
    head = struct.pack("!HH4xIBB2x", held.port, held.source_port, acknowledged, 5 << 4, _RESET | _ACK)
    checksum = -(int.from_bytes(address + source + head) + socket.IPPROTO_TCP + 20) % 0xFFFF
    if held.family == socket.AF_INET:
        sender = socket.IPPROTO_IP, _IP_PKTINFO, bytes(4) + address + bytes(4)
    else:
        sender = socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, address + bytes(4)
    watcher.sendmsg([head, checksum.to_bytes(2), bytes(2)], [sender], 0, (held.source, 0))
