"""The worker's network, which is a loopback device. Init sets it up, and the brokers hold every way out of it."""

import socket
from contextlib import suppress

from chio_sandbox.confine import events
from chio_sandbox.confine.channel import Channel, step
from chio_sandbox.confine.launch import Launch
from chio_sandbox.linux import holding_routes, network


def hand_over(launch: Launch, channel: Channel) -> socket.socket:
    """Send the brokers' sockets to the supervisor without keeping a copy. Returns the socket for `supply`."""
    made = []
    with step("set up the sandbox's network"):
        for name, port in launch.listeners:
            made.append((name, network.listening(socket.AF_INET, ("127.0.0.1", port))))
            if name == "forward":
                with suppress(OSError):  # this Linux may have no IPv6
                    made.append((name, network.listening(socket.AF_INET6, ("::1", port))))
        made += [("held", watcher) for watcher in holding_routes.hold_all(launch.foreign_addresses)]
        names = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        names.bind(("127.0.0.1", 53))
        ours, brokers = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        made += [("names", names.detach()), ("supply", brokers.detach())]
        channel.hand_over(events.BrokerSockets(tuple(name for name, _ in made), fds=tuple(fd for _, fd in made)))
    return ours


def supply(broker: socket.socket) -> bool:
    """Send the network broker a new TCP socket, which only a process in here can make. False once it has gone."""
    try:
        if not (family := broker.recv(1)):
            return False
        try:
            made = socket.socket(family[0])
        except OSError:
            broker.send(b"\0")
        else:
            with made:
                socket.send_fds(broker, [b"\0"], [made.fileno()])
    except OSError:
        return False
    return True
