"""Setting a private network up so that it holds each outgoing TCP connection, which `held_connections` answers.

Foreign addresses get a route to the loopback device, but are not local. Linux then neither resets a SYN to one nor lets
a server on 0.0.0.0 accept it, and a raw socket gets a copy. So no netfilter, tun or other module is needed.
"""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress

_V4, _V6 = socket.AF_INET, socket.AF_INET6
_LOOPBACK_DEVICE = 1
_NEW_ADDRESS, _NEW_ROUTE, _NEW_RULE, _CREATE_AND_ACKNOWLEDGE = 20, 24, 32, 0x405
_OWN_ADDRESS, _LIFETIMES, _HOST_SCOPE = 2, 6, 254
_DESTINATION, _DEVICE, _PRIORITY, _SOURCE, _PROTOCOL = 1, 4, 6, 7, 22
_MAIN_TABLE, _LOCAL_TABLE, _STATIC, _LINK_SCOPE = 254, 255, 4, 253
_UNICAST = _TO_TABLE = 1
_ANYCAST, _UNREACHABLE = 4, 7
_SIOCADDRT, _UP_AND_ANYCAST = 0x890B, 0x100001
_ATTACH_FILTER, _IP_TRANSPARENT, _IPV6_TRANSPARENT = 26, 19, 75
_SYN, _ACK = 0x02, 0x10
# Classic BPF.
_LOAD_WORD, _LOAD_BYTE, _LOAD_HEADER_LENGTH, _LOAD_PAST_HEADER, _JUMP_IF, _RETURN = 0x20, 0x30, 0xB1, 0x50, 0x15, 0x06
_AND, _IP_HEADER = 0x54, 0xFFF00000
_KEEP, _DROP = (_RETURN, 0, 0, 256), (_RETURN, 0, 0, 0)


def hold_all(taken_from_loopback: Sequence[str]) -> list[int]:
    """Set the current network up. Returns the raw sockets. `taken_from_loopback` are addresses in 127.0.0.0/8."""
    taken = [socket.inet_aton(address) for address in taken_from_loopback]
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as netlink:
        way = {_DEVICE: struct.pack("I", _LOOPBACK_DEVICE), _SOURCE: socket.inet_aton("127.0.0.1")}
        for table, address in ((_MAIN_TABLE, b""), *((_LOCAL_TABLE, each) for each in taken)):
            route = (_V4, 8 * len(address), 0, 0, table, _STATIC, _LINK_SCOPE, _UNICAST)
            _change(netlink, _NEW_ROUTE, route, way | ({_DESTINATION: address} if address else {}))
        watchers = [_watcher(netlink, _V4, taken)]
        _seem_configured(netlink, _V4, "127.255.255.254")
        with suppress(OSError), socket.socket(_V6, socket.SOCK_DGRAM) as handle:  # this Linux may have no IPv6
            # IPv6 rejects a plain route to the loopback device, and only this older call can make an anycast one.
            default = struct.pack("48xIHHILIi", _ANYCAST, 0, 0, 1, 0, _UP_AND_ANYCAST, _LOOPBACK_DEVICE)
            fcntl.ioctl(handle, _SIOCADDRT, default)
            watchers.append(_watcher(netlink, _V6, ()))
            _seem_configured(netlink, _V6, "fe80::1")
    return watchers


def _seem_configured(netlink: socket.socket, family: socket.AddressFamily, text: str) -> None:
    """With AI_ADDRCONFIG, glibc finds no name in a family whose only address is localhost."""
    address = socket.inet_pton(family, text)
    deprecated = struct.pack("II8x", 0, 0xFFFFFFFF)  # so that no connection takes it for its source
    header = (family, 8 * len(address), 0, _HOST_SCOPE)
    _change(netlink, _NEW_ADDRESS, header, {_OWN_ADDRESS: address, _LIFETIMES: deprecated}, _LOOPBACK_DEVICE)


def _watcher(netlink: socket.socket, family: socket.AddressFamily, taken: Sequence[bytes]) -> int:
    with suppress(OSError):  # without routing rules, UDP is lost where it would fail at once
        tcp = {_PRIORITY: struct.pack("I", 1), _PROTOCOL: bytes([socket.IPPROTO_TCP])}
        _change(netlink, _NEW_RULE, (family, 0, 0, 0, _MAIN_TABLE, 0, 0, _TO_TABLE), tcp)
        _change(netlink, _NEW_RULE, (family, 0, 0, 0, 0, 0, 0, _UNREACHABLE), {_PRIORITY: struct.pack("I", 2)})
    # Only a SYN to a foreign address passes. An IPv6 socket's data starts at the TCP header.
    flags = (
        [(_LOAD_HEADER_LENGTH, 0, 0, 0), (_LOAD_PAST_HEADER, 0, 0, 13)] if family == _V4 else [(_LOAD_BYTE, 0, 0, 13)]
    )
    program = [*flags, (_AND, 0, 0, _SYN | _ACK), (_JUMP_IF, 1, 0, _SYN), _DROP]
    program.append((_LOAD_WORD, 0, 0, _IP_HEADER + (16 if family == _V4 else 24)))
    for address in taken:
        program += [(_JUMP_IF, 0, 1, int.from_bytes(address)), _KEEP]
    program += [(_AND, 0, 0, 0xFF000000), (_JUMP_IF, 0, 1, 127 << 24)] if family == _V4 else [(_JUMP_IF, 0, 1, 0)]
    program += [_DROP, _KEEP]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    with socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        raw.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)  # a SYN that is dropped comes again a second later
        if family == _V4:
            raw.setsockopt(socket.IPPROTO_IP, _IP_TRANSPARENT, 1)
        else:
            raw.setsockopt(socket.IPPROTO_IPV6, _IPV6_TRANSPARENT, 1)
            raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        return raw.detach()


def _change(
    netlink: socket.socket, kind: int, header: tuple[int, ...], attributes: dict[int, bytes], last_field: int = 0
) -> None:
    body = bytes(header) + struct.pack("I", last_field)
    for name, value in attributes.items():
        body += struct.pack("HH", 4 + len(value), name) + value + bytes(-len(value) % 4)
    netlink.send(struct.pack("IHH8x", 16 + len(body), kind, _CREATE_AND_ACKNOWLEDGE) + body)
    if code := -struct.unpack_from("i", netlink.recv(4096), 16)[0]:
        raise OSError(code, os.strerror(code))
