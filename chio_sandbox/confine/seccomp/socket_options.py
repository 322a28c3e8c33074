"""The options that a Unix socket lacks, or would give away that it is one. They are kept, and have no other effect."""

import errno
import socket
import struct
from collections.abc import Callable

from chio_sandbox.brokers.files.host import error
from chio_sandbox.confine.seccomp import addresses
from chio_sandbox.confine.seccomp.interfaces import Answer, Caller, Continue
from chio_sandbox.confine.seccomp.switchboard import Socket

_PLAIN, _IP, _TCP = socket.SOL_SOCKET, socket.IPPROTO_IP, socket.IPPROTO_TCP
_LEVELS = (_IP, _TCP, socket.IPPROTO_UDP, socket.IPPROTO_IPV6)
_MOST_OPTIONS, _MOST_BYTES = 64, 256
_DEFAULTS = {
    (_IP, socket.IP_TTL): struct.pack("i", 64),
    (_IP, socket.IP_OPTIONS): b"",
    (_TCP, socket.TCP_MAXSEG): struct.pack("i", 32768),
    (_TCP, socket.TCP_KEEPIDLE): struct.pack("i", 7200),
    (_TCP, socket.TCP_KEEPINTVL): struct.pack("i", 75),
    (_TCP, socket.TCP_KEEPCNT): struct.pack("i", 9),
    (_TCP, socket.TCP_INFO): b"\1".ljust(104, b"\0"),  # established, with no statistics
}


class SocketOptions:
    """Linux may carry out the rest, since the option is in a register, and none that the wall passes reaches out."""

    def __init__(self, find: Callable[[Caller, int], Socket | None]) -> None:
        self._find = find
        self.handlers: dict[str, Callable[..., Answer]] = {"get_option": self._get, "set_option": self._set}

    def _get(self, caller: Caller, fd: int, level: int, name: int, at: int, length_at: int) -> Answer:
        if not (found := self._find(caller, fd)) or (value := _value(found, level, name)) is None:
            return Continue()
        caller.write(at, value := value[: addresses.room(caller, length_at)])
        caller.write(length_at, struct.pack("i", len(value)))
        return 0

    def _set(self, caller: Caller, fd: int, level: int, name: int, at: int, length: int) -> Answer:
        """SO_SNDBUF is among them, since connecting and resetting rely on the buffer's size."""
        if not (found := self._find(caller, fd)) or not isinstance(found.own, addresses.IpAddress):
            return Continue()
        if not 0 <= length <= _MOST_BYTES or len(found.options.keys() - {(level, name)}) >= _MOST_OPTIONS:
            raise error(errno.EINVAL)
        found.options[level, name] = caller.read(at, length)
        return 0


def _value(found: Socket, level: int, name: int) -> bytes | None:
    is_ip = isinstance(found.own, addresses.IpAddress)
    if is_ip and (level in _LEVELS or (level, name) == (_PLAIN, socket.SO_REUSEPORT)):
        return found.options.get((level, name), _DEFAULTS.get((level, name), bytes(4)))
    facts = {socket.SO_DOMAIN: found.family, socket.SO_TYPE: found.kind}
    if is_ip:
        facts[socket.SO_PROTOCOL] = _TCP if found.kind == socket.SOCK_STREAM else socket.IPPROTO_UDP
    if (level, name) == (_PLAIN, socket.SO_ERROR) and found.failure:
        facts[name], found.failure = found.failure, 0
    return struct.pack("i", facts[name]) if level == _PLAIN and name in facts else None
