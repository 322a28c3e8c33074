"""Setting up a new network namespace, and sockets in it."""

import _socket  # all that is needed here; `socket` would add 3 ms to every run
import fcntl
import struct
from _socket import AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, sethostname
from contextlib import closing

__all__ = ["AF_INET", "AF_INET6", "AF_NETLINK", "AF_UNIX", "bring_up_loopback", "listening", "sethostname"]

_SIOCSIFFLAGS = 0x8914
_UP_LOOPBACK_RUNNING = 0x49
_BACKLOG = 512


def bring_up_loopback() -> None:
    with closing(_socket.socket(AF_INET, _socket.SOCK_DGRAM)) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _UP_LOOPBACK_RUNNING))


def listening(family: int, address: str | tuple[str, int]) -> int:
    """The descriptor of a stream socket."""
    with closing(_socket.socket(family, _socket.SOCK_STREAM)) as listener:
        listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(_BACKLOG)
        return listener.detach()
